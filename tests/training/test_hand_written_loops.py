"""Whole training runs, against the loops that people write without mezzo."""

import copy

import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.optim import SGD

from tests.support import cpu_runtime, flat, relative_error, small_network


def critic_loss(critic, real, fake, grad):
    mixed = ((real + fake) / 2).requires_grad_()
    (slope,) = grad(critic(mixed).sum(), mixed)
    return critic(fake).mean() - critic(real).mean() + (slope.norm(dim=1) - 1).square().mean()


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("bf16", 2**-5), ("fp16", 2**-8)])
def test_a_gan_with_a_gradient_penalty(precision, tolerance):
    models = nn.ModuleList([small_network(), nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1))])
    twins, start = copy.deepcopy(models).double(), flat(models.parameters())
    batches = [(torch.randn(32, 8), torch.randn(32, 4) + 1) for _ in range(6)]

    generator, critic = twins
    generator_sgd, critic_sgd = (SGD(model.parameters(), lr=0.02, momentum=0.5) for model in twins)
    for noise, real in batches:
        fake = generator(noise.double())
        critic_sgd.zero_grad()
        critic_loss(
            critic, real.double(), fake.detach(), lambda y, x: torch.autograd.grad(y, x, create_graph=True)
        ).backward()
        critic_sgd.step()
        generator_sgd.zero_grad()
        critic(fake).mean().neg().backward()
        generator_sgd.step()

    rt = cpu_runtime(precision)
    generator, critic = rt.prepare(*models)
    update_generator, update_critic = (
        rt.updater(rt.prepare(SGD(m.parameters(), lr=0.02, momentum=0.5))) for m in models
    )
    for noise, real in batches:
        # A batch is repeated while fp16 finds its scale, so that both loops take the same steps.
        with rt.autocast():
            while update_critic(critic_loss(critic, real, generator(noise).detach(), update_critic.grad)).skipped:
                pass
            while update_generator(critic(generator(noise)).mean().neg()).skipped:
                pass
    assert relative_error(flat(models.parameters()) - start, flat(twins.parameters()) - start) < tolerance


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_lora_on_a_bf16_base(precision):
    config = LoraConfig(r=2, target_modules=["0", "2"], init_lora_weights=False)
    model = get_peft_model(small_network().bfloat16(), config, autocast_adapter_dtype=False)
    twin, x, y = copy.deepcopy(model).double(), torch.randn(24, 8), torch.randn(24, 4)
    base = [p for p in model.parameters() if not p.requires_grad]
    base_before, start = flat(base), flat(model.parameters())

    # So small a rate would move no adapter that stayed in bf16.
    by_hand = SGD(twin.parameters(), lr=1e-3)
    for _ in range(5):
        by_hand.zero_grad()
        F.mse_loss(twin(x.double()), y.double()).backward()
        nn.utils.clip_grad_norm_(twin.parameters(), 0.1)
        by_hand.step()

    rt = cpu_runtime(precision)
    model, optimizer = rt.prepare(model, SGD(model.parameters(), lr=1e-3))
    update = rt.updater(optimizer, accumulate=2, clip_norm=0.1)
    steps = 0
    while steps < 5:
        for rows in (slice(0, 16), slice(16, 24)):
            with rt.autocast():
                steps += update(F.mse_loss(model(x[rows]), y[rows]), weight=len(x[rows])).stepped
    assert flat(base).dtype is torch.bfloat16
    assert torch.equal(flat(base), base_before)
    assert relative_error(flat(model.parameters()) - start, flat(twin.parameters()) - start) < 2**-5
