import math

import pytest
import torch
from torch import nn

from mezzo import MezzoError
from tests.support import TRAINING_PRESETS, cpu_runtime, flat, relative_error, small_network


def setup(precision, decay, **settings):
    rt, model = cpu_runtime(precision), small_network()
    model, optimizer = rt.prepare(model, torch.optim.AdamW(model.parameters(), lr=0.01))
    ema = rt.ema(model, decay, **settings)
    update = rt.updater(optimizer, ema=ema, accumulate=2)

    def step(poison=1):
        return [update(model(torch.randn(4, 8)).square().mean() * poison / 8) for _ in range(2)][-1]

    return rt, model, ema, step, {"model": model, "optimizer": optimizer, "update": update}


def held(ema):
    return flat(ema.state_dict()["weights"].values())


@pytest.mark.parametrize("precision", TRAINING_PRESETS)
def test_the_average_follows_float64_at_a_decay_of_0_9999(precision):
    rt, model, ema, step, _ = setup(precision, 0.9999, device="cpu")
    start = exact = flat(rt.full_state_dict(model).values()).double()
    for index in range(60):
        if step(math.nan if index == 5 else 1).stepped:
            exact = exact.lerp(flat(rt.full_state_dict(model).values()).double(), 1e-4)
    assert relative_error(held(ema) - start, exact - start) < 1e-3
    narrow = start.bfloat16()
    assert (narrow.lerp(flat(model.parameters()).bfloat16(), 1e-4) == narrow).float().mean() > 0.9


@pytest.mark.parametrize("precision", TRAINING_PRESETS)
def test_applied_swaps_the_average_in_and_restores_exactly_even_after_an_error(precision):
    rt, model, ema, step, _ = setup(precision, 0.5)
    step(), step()
    x, before = torch.randn(8), flat(rt.full_state_dict(model).values())
    with rt.autocast():
        output = model(x)
        with pytest.raises(MezzoError, match="averaged weights"), ema.applied():  # noqa: PT012
            inside, averaged_output = flat(rt.full_state_dict(model).values()), model(x)
            step()
        assert torch.equal(model(x), output)
    assert not torch.equal(averaged_output, output)
    assert torch.equal(inside, held(ema).to(inside.dtype))
    assert torch.equal(flat(rt.full_state_dict(model).values()), before)


@pytest.mark.parametrize("through", ["update", "ema"])
def test_the_average_is_saved_with_the_rest(tmp_path, through):
    rt, _, ema, step, state = setup("bf16-true", 0.9)
    step()
    rt.save(tmp_path, **state, ema=ema)
    rt, _, loaded, _, state = setup("fp32", 0.9)
    rt.load(tmp_path, **{through: (state | {"ema": loaded})[through]})
    assert torch.equal(held(loaded), held(ema))


def test_a_difference_that_plain_fp32_would_round_away_is_followed():
    start = 0.5 + torch.rand(256) / 2
    model = nn.ParameterList([start.clone()])
    ema, plain = cpu_runtime("fp32").ema(model, 0.9999), start.clone()
    model[0].data += 2e-4
    for _ in range(2000):
        ema.update()
        plain.lerp_(model[0].data, 1e-4)
    assert torch.equal(plain, start)
    assert relative_error(held(ema) - start, (model[0] - start) * (1 - 0.9999**2000)) < 0.01


@pytest.mark.parametrize("warmup", [False, True])
def test_a_warmup_forgets_the_initial_weights_and_then_reaches_the_decay(warmup):
    model = nn.ParameterList([torch.ones(1)])
    ema, exact = cpu_runtime("fp32").ema(model, 0.8, warmup=warmup), 1.0
    for step in range(1, 60):  # The warm-up ends at step 36.
        model[0].data.fill_(step % 7)
        ema.update()
        exact += (step % 7 - exact) * (max(0.2, 9 / (step + 9)) if warmup else 0.2)
        assert held(ema).item() == pytest.approx(exact, rel=1e-5)


def test_a_warmup_goes_on_where_it_was_saved(tmp_path):
    rt, _, ema, step, state = setup("bf16-true", 0.9999, warmup=True)
    step(), step()
    rt.save(tmp_path, **state)
    step()
    rt, _, resumed, step, state = setup("bf16-true", 0.9999, warmup=True)
    rt.load(tmp_path, **state)
    step()
    assert torch.equal(held(resumed), held(ema))


def test_frozen_weights_are_averaged_only_once_they_train():
    model = nn.ParameterList([torch.zeros(1), torch.zeros(1)])
    model[1].requires_grad_(False)
    ema = cpu_runtime("fp32").ema(model, 0.5)
    assert list(ema.state_dict()["weights"]) == ["0"]
    model.requires_grad_()
    ema.update()
    assert list(ema.state_dict()["weights"]) == ["0", "1"]


@pytest.mark.parametrize("decay", [-0.1, 9999, math.nan, "0.9"])
def test_a_bad_decay_is_refused(decay):
    with pytest.raises(MezzoError, match="from 0 to 1"):
        cpu_runtime("fp32").ema(small_network(), decay)


def test_the_average_of_an_infinite_weight_stays_infinite():
    rt = cpu_runtime("bf16")
    ema = rt.ema(rt.prepare(nn.ParameterList([torch.tensor([-torch.inf, 1])])), decay=0.5)
    ema.update()
    assert ema.state_dict()["weights"]["0"].tolist() == pytest.approx([-torch.inf, 1])
