"""What went wrong when everything in Mochi 1 was set to bf16: each fault in plain PyTorch, and its absence in mezzo."""

from itertools import pairwise

import pytest
import torch

from mezzo.recipes.latent.settings import LatentSampleSettings
from mezzo.recipes.video import denoise, flow_losses, linear_quadratic_sigmas
from mezzo.recipes.video.model import Rotary
from mezzo.sampling import guided
from tests.recipes.video.support import busy_transformer, some_latents, some_text
from tests.support import cpu_runtime, relative_error

SIGMAS = linear_quadratic_sigmas(64)
SAMPLING = LatentSampleSettings(steps=64, guidance=6.0)


@pytest.mark.parametrize("precision", ["bf16", "bf16-true", "fp16-true"])
def test_rotary_frequencies_and_buffers_stay_exact(precision):
    def model():
        transformer = busy_transformer()
        transformer.rotary = Rotary((28, 30, 53), heads=1, head_width=12)  # Mochi's grid of tokens.
        return transformer

    exact, plain, prepared = model().double(), model().bfloat16(), cpu_runtime(precision).prepare(model())
    sines = exact.rotary().sines_NHK
    assert (plain.rotary().sines_NHK - sines).abs().max() > 8 * 2**-8  # Far more than rounding the sines.
    assert (prepared.rotary().sines_NHK - sines).abs().max() < 1e-5
    # The noise level's frequencies are a buffer, and meet levels of up to 1000.
    assert 1000 * (plain.level.frequencies_H - exact.level.frequencies_H).abs().max() > 0.1
    assert all(torch.equal(a.double(), b) for a, b in zip(prepared.buffers(), exact.buffers(), strict=True))


def test_the_loss_is_reduced_in_fp32():
    clean, velocity, text = some_latents(16), some_latents(16, seed=1).bfloat16(), some_text(1)
    squares = (velocity - clean.bfloat16()).square().flatten(1)
    assert relative_error(squares.mean(1), squares.double().mean(1)) > 2**-10

    def losses(velocity, clean):
        return flow_losses(lambda *_: velocity, clean, text, torch.Generator().manual_seed(0))

    with cpu_runtime("bf16-true").autocast():
        reduced = losses(velocity, clean)
    assert relative_error(reduced, losses(velocity.double(), clean.double())) < 1e-6


def test_gradients_are_reduced_in_fp32():
    shares, latents, sigmas, (embeddings, mask) = 48, some_latents(1), torch.tensor([0.5]), some_text(3)

    def gradient(model):
        return model.blocks[0].video_inputs.qkv.weight.grad

    # Equal shares, so that their mean should be each of them.
    plain = busy_transformer(layers=1).bfloat16()
    for share in range(shares):
        plain(latents.bfloat16(), sigmas.bfloat16(), embeddings.bfloat16(), mask).square().mean().backward()
        if share == 0:
            single = gradient(plain).clone()
    assert relative_error(gradient(plain).double() / shares, single) > 2**-7

    def reduced(shares):
        rt, model, seen = cpu_runtime("bf16-true"), busy_transformer(layers=1), []
        model, optimizer = rt.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
        update = rt.updater(optimizer, accumulate=shares, before_step=lambda: seen.append(gradient(model).clone()))
        for _ in range(shares):
            update(model(latents, sigmas, embeddings, mask).square().mean())
        return seen[0]

    assert relative_error(reduced(shares), reduced(1)) < 2**-16


@pytest.fixture(scope="module")
def visits():
    """The latents and sigmas that reach a bf16-true model at each step of sampling."""
    model, seen, text = cpu_runtime("bf16-true").prepare(busy_transformer(layers=1)), [], some_text(3)
    model.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[:2]))
    denoise(lambda x, sigmas: model(x, sigmas, *text), some_latents(1), SAMPLING)
    return seen


def test_the_first_33_sigmas_stay_apart(visits):
    assert len(torch.tensor(SIGMAS[:33]).bfloat16().unique()) == 7
    assert len({sigmas.item() for _, sigmas in visits[:33]}) == 33


def test_latents_move_in_the_first_32_steps(visits):
    model, (embeddings, mask) = busy_transformer(layers=1).bfloat16(), some_text(3)
    x = start = some_latents(1).bfloat16()
    for sigma, following in pairwise(SIGMAS[:33]):  # Even with exact sigmas.
        x = x + (following - sigma) * model(x, torch.tensor([sigma]).bfloat16(), embeddings.bfloat16(), mask)
    assert (x == start).double().mean() > 0.6
    assert (visits[32][0] != visits[0][0]).all()


def test_guidance_adds_no_rounding_of_its_own():
    model = cpu_runtime("bf16-true").prepare(busy_transformer())
    latents, sigmas = some_latents(2), torch.tensor([0.9, 0.5])
    denoisers = [lambda x, sigmas, text=text: model(x, sigmas, *text) for text in (some_text(3, 4), some_text(1, 1))]
    wanted, baseline = (denoiser(latents, sigmas) for denoiser in denoisers)
    exact = baseline.double() + 6 * (wanted.double() - baseline.double())
    # The scale magnifies what rounding took from the two velocities, beyond bf16's own half ulp.
    assert relative_error(baseline.bfloat16() + 6 * (wanted.bfloat16() - baseline.bfloat16()), exact) > 2**-8
    assert relative_error(guided(*denoisers, 6.0)(latents, sigmas), exact) < 2**-22


@pytest.mark.parametrize("precision", ["bf16", "bf16-true"])
def test_offloading_casts_nothing(precision):
    def values(model):
        return {name: tensor.detach().clone() for name, tensor in (*model.named_parameters(), *model.named_buffers())}

    plain = busy_transformer()
    before = values(plain)
    plain.to("cpu", torch.bfloat16).to("cpu")  # To its stage and back, by hand.
    assert {tensor.dtype for tensor in values(plain).values()} == {torch.bfloat16}
    assert not torch.equal(plain.float().rotary.frequencies, before["rotary.frequencies"])

    rt = cpu_runtime(precision)
    model = rt.prepare(busy_transformer(), offload=True)
    prepared = values(model)
    with rt.on_device(model):
        model(some_latents(1), torch.tensor([0.5]), *some_text(3))
    torch.testing.assert_close(values(model), prepared, rtol=0, atol=0)
    assert torch.equal(model.rotary.frequencies, before["rotary.frequencies"])
