"""The user's own `optimizer.step()`."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import LBFGS, SGD, AdamW, RMSprop

from mezzo import MezzoError, Runtime
from mezzo.engine.guard import SKIP_LIMIT
from mezzo.engine.records import peek
from tests.pretend_cuda.counters import waits
from tests.support import LEAN_PRESETS, TRAINING_PRESETS, Call, flat, relative_error, small_network


def train(model, optimizer, batches, accumulate=1):
    for number, (x, y) in enumerate(batches, 1):
        (F.mse_loss(model(x), y) / accumulate).backward()
        if number % accumulate == 0:
            nn.utils.clip_grad_norm_(model.parameters(), 0.25)
            optimizer.step()
            optimizer.zero_grad()


def batches_on(device, count):
    return [(torch.randn(16, 8, device=device), torch.ones(16, 4, device=device)) for _ in range(count)]


@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize("precision", TRAINING_PRESETS)
def test_a_plain_loop_follows_float64(device, precision, accumulate):
    model = small_network().to(device)
    exact = copy.deepcopy(model).double()
    start = flat(exact.parameters())
    batches = batches_on(device, 12 * accumulate)
    train(exact, SGD(exact.parameters(), 0.2, 0.5), [(x.double(), y.double()) for x, y in batches], accumulate)

    rt = Runtime(precision, device)
    train(*rt.prepare(model, SGD(model.parameters(), 0.2, 0.5)), batches, accumulate)
    change = flat(rt.full_state_dict(model).values()).to(device) - start
    tolerance = {"fp32": 1e-5, "tf32": 2**-8, "fp16": 2**-8, "bf16-minimal": 2**-3}.get(precision, 2**-4)
    assert relative_error(change, flat(exact.parameters()) - start) < tolerance


@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("kind", [AdamW, SGD])
@pytest.mark.parametrize("precision", TRAINING_PRESETS)
def test_a_step_on_a_non_finite_gradient_changes_nothing_and_says_so(device, caplog, precision, kind, poison):
    rt = Runtime(precision, device)
    model = small_network()
    model, optimizer = rt.prepare(model, kind(model.parameters(), weight_decay=0.1))
    batches = batches_on(device, 2)
    train(model, optimizer, batches)
    before = rt.full_state_dict(model), copy.deepcopy(optimizer.state_dict()["state"])

    model(batches[0][0]).mean().backward()
    model[2].bias.grad[0] = poison
    caplog.clear()
    optimizer.step()
    torch.testing.assert_close((rt.full_state_dict(model), optimizer.state_dict()["state"]), before, rtol=0, atol=0)
    assert caplog.messages == ["Skipped a step, as its gradient is not finite."]

    optimizer.zero_grad()
    train(model, optimizer, batches)
    assert not torch.equal(rt.full_state_dict(model)["2.bias"], before[0]["2.bias"])


@pytest.mark.parametrize("precision", ["bf16", "fp16", "bf16-true"])
def test_a_long_run_of_skips_is_an_error_that_names_a_parameter(precision):
    model = small_network()
    model, optimizer = Runtime(precision, "cpu").prepare(model, AdamW(model.parameters()))
    model[2].bias.grad = torch.full_like(model[2].bias, math.nan)
    for _ in range(SKIP_LIMIT - 1):
        optimizer.step()
    with pytest.raises(MezzoError, match=r"100 steps in a row.* 2\.bias\."):
        optimizer.step()


def after_overflows(device, set_to_none):
    layer = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(layer.weight)
    layer, optimizer = Runtime("fp16", device).prepare(layer, SGD(layer.parameters(), lr=1))
    weights = []
    for gradient in (2**-4, 2, 2, 2, 2):
        (layer(torch.ones(1, device=device)) * gradient).sum().backward()
        nn.utils.clip_grad_value_(layer.parameters(), 8)
        optimizer.step()
        optimizer.zero_grad(set_to_none)
        weights.append(-layer.weight.item() - 2**-4)
    return weights, peek(layer.weight).engine.loss_scale.value


def test_an_overflow_in_a_sum_skips_steps_until_the_scale_fits_whatever_clamps_it(device, caplog):
    assert after_overflows(device, set_to_none=False) == ([0, 0, 0, 2, 4], 2**14)
    assert "overflowed fp16. The loss scale is now 16384." in caplog.messages[-1]


def test_an_overflow_in_a_pass_of_its_own_loses_no_step_while_the_scale_halves(device):
    assert after_overflows(device, set_to_none=True) == ([0, 2, 4, 6, 8], 2**14)


@pytest.mark.parametrize("precision", LEAN_PRESETS)
def test_an_optimizer_that_was_never_prepared_takes_the_lean_step(device, precision):
    rt = Runtime(precision, device)
    layer = nn.Linear(64, 64, bias=False)
    nn.init.ones_(layer.weight)
    optimizer = AdamW(rt.prepare(layer).parameters(), lr=1e-4, weight_decay=0)
    for _ in range(50):  # Each update is a twentieth of what bf16 can hold beside 1.
        layer(torch.ones(64, device=device)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert 1 - rt.full_state_dict(layer)["weight"].double().mean().item() == pytest.approx(50e-4, rel=0.1)


def test_an_optimizer_of_a_model_that_was_never_prepared_steps_on_anything():
    Runtime("bf16-true", "cpu").prepare(small_network())
    layer = nn.Linear(2, 2).bfloat16()
    layer.weight.grad = torch.full_like(layer.weight, math.nan)
    SGD(layer.parameters()).step()
    assert layer.weight.isnan().all()


@pytest.mark.parametrize("kind", [RMSprop, LBFGS])
@pytest.mark.parametrize("precision", ["bf16", "fp16", "bf16-split"])
def test_a_closure_trains_and_a_non_finite_one_changes_nothing(device, precision, kind):
    def closure():
        optimizer.zero_grad()
        loss = F.mse_loss(model(x), y)
        loss.backward()
        return loss

    model = small_network()
    model, optimizer = Runtime(precision, device).prepare(model, kind(model.parameters(), lr=0.01))
    ((x, y),) = batches_on(device, 1)
    losses = [optimizer.step(closure).item() for _ in range(8)]
    assert losses[-1] < losses[0] / 2
    before = flat(model.parameters())
    x[0] = math.nan
    assert optimizer.step(closure).isnan()
    assert torch.equal(flat(model.parameters()), before)


@pytest.mark.parametrize("precision", TRAINING_PRESETS)
def test_a_plain_loop_waits_for_the_device_once_a_step(cuda, precision):
    model = small_network()
    model, optimizer = Runtime(precision, cuda).prepare(model, AdamW(model.parameters()))
    batches = batches_on(cuda, 3)
    for _ in range(3):  # Under fp16 it takes two steps to learn that this is training.
        with waits() as places:
            train(model, optimizer, batches, accumulate=3)
    assert len(places) == 1, places


def test_a_clamped_overflow_reaches_neither_of_two_optimizers(device):
    model = Runtime("fp16", device).prepare(small_network())
    optimizers = [SGD(model[0].parameters()), SGD(model[2].parameters())]
    for optimizer in optimizers:
        optimizer.step()
    before = flat(model.parameters())
    model[0].bias.grad = torch.zeros_like(model[0].bias)  # A pass that adds to gradients is not repeated.
    model(torch.ones(8, device=device)).sum().mul(1e3).backward()
    for parameter in model.parameters():
        parameter.grad.nan_to_num_().clamp_(-1, 1)
    for optimizer in optimizers:
        optimizer.step()
    assert torch.equal(flat(model.parameters()), before)


SIZES = [8, 1024]  # Each is the width of a square layer.


def sum_by_backward(rt, layer, losses):
    for loss in losses:
        loss().backward()


def sum_with_named_inputs(rt, layer, losses):
    for loss in losses:
        torch.autograd.backward(loss(), inputs=[layer.weight])


def sum_over_one_graph(rt, layer, losses):
    loss = losses[0]()
    for _ in losses:
        loss.backward(retain_graph=True)


def sum_after_zeroing_in_a_region(rt, layer, losses):
    losses[0]().backward()
    layer.zero_grad(set_to_none=False)
    with rt.autocast(), rt.no_sync(layer):
        sum_by_backward(rt, layer, losses)


@pytest.mark.parametrize(
    ("add_up", "width"),
    [
        *((add_up, 8) for add_up in (sum_with_named_inputs, sum_over_one_graph, sum_after_zeroing_in_a_region)),
        *((sum_by_backward, width) for width in SIZES),
    ],
)
def test_a_sum_over_micro_batches_keeps_growing(add_up, width):
    rt = Runtime("bf16-true", "cpu")
    layer = rt.prepare(nn.Linear(width, width, bias=False))
    add_up(rt, layer, [lambda: layer(torch.ones(width)).sum()] * 300)  # In bf16, 256 + 1 is 256.
    assert layer.weight.grad.unique().tolist() == [300]
    assert layer.weight.dtype is torch.bfloat16


def with_an_added_group(layer):
    optimizer = AdamW([nn.Parameter(torch.ones(1))], lr=1e-4, weight_decay=0)
    optimizer.add_param_group({"params": layer.parameters()})
    return optimizer


LATE_OPTIMIZERS = {
    "SGD": lambda layer: SGD(layer.parameters(), lr=1e-4),
    "fused": lambda layer: AdamW(layer.parameters(), lr=1e-4, weight_decay=0, fused=True),
    "named": lambda layer: torch.optim.Adamax(layer.named_parameters(), lr=1e-4),
    "added group": with_an_added_group,
}


@pytest.mark.parametrize(("late", "width"), [*((late, 128) for late in LATE_OPTIMIZERS), ("fused", 1024)])
@pytest.mark.parametrize("precision", ["bf16-split", "bf16-true"])
def test_an_optimizer_that_is_made_late_loses_no_update(precision, late, width):
    rt = Runtime(precision, "cpu")
    layer = nn.Linear(width, width, bias=False)
    nn.init.ones_(layer.weight)
    optimizer = LATE_OPTIMIZERS[late](rt.prepare(layer))
    for _ in range(10):
        layer(torch.ones(width)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert 1 - rt.full_state_dict(layer)["weight"].double().mean().item() == pytest.approx(10e-4, rel=0.1)
    assert layer.weight.dtype is torch.bfloat16


class Preconditioned(torch.optim.Optimizer):
    """Its matmuls take the weight itself, and gradients whose products fp16 would flush to zero."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            gram = parameter.grad @ parameter.grad.T
            parameter.sub_(gram @ parameter / gram.norm())


@pytest.mark.parametrize(
    ("kind", "width"), [(torch.optim.Adafactor, 8), (torch.optim.Adafactor, 1024), (Preconditioned, 8)]
)
@pytest.mark.parametrize("region", ["rt.autocast", "a model's method"])
@pytest.mark.parametrize("precision", ["bf16", "fp16", "bf16-split"])
def test_an_optimizers_own_maths_is_fp32_inside_a_region(precision, region, kind, width):
    rt = Runtime(precision, "cpu")
    layer = nn.Linear(width, width, bias=False)
    exact = copy.deepcopy(layer)
    start = flat(layer.parameters())
    model = rt.prepare(Call(lambda model: optimizer.step(), layer=layer))
    optimizer = kind(layer.parameters())
    exact.weight.grad = (1e-5 * torch.randn(width, width)).bfloat16().float()
    layer.weight.grad = exact.weight.grad.to(layer.weight.dtype, copy=True)
    kind(exact.parameters()).step()
    (rt.autocast()(optimizer.step) if region == "rt.autocast" else model)()
    assert relative_error(flat(rt.full_state_dict(layer).values()) - start, flat(exact.parameters()) - start) < 1e-4
    assert layer.weight.dtype is rt.policy.weights


@pytest.mark.parametrize("unscales", [False, True])
@pytest.mark.parametrize(("fused", "width"), [(False, 8), (True, 8), (True, 1024)])
@pytest.mark.parametrize("kind", [SGD, AdamW])
def test_a_lean_step_under_the_users_grad_scaler_is_fp32s(kind, fused, width, unscales):
    moves = []
    for precision in ("fp32", "bf16-split"):
        torch.manual_seed(0)
        rt = Runtime(precision, "cpu")
        layer = rt.prepare(nn.Linear(width, width, bias=False))
        optimizer = kind(layer.parameters(), lr=0.1, weight_decay=0.1, fused=fused)
        scaler = torch.amp.GradScaler("cpu")
        start = rt.full_state_dict(layer)["weight"]
        for poison in (1, math.inf, 2):
            optimizer.zero_grad()
            scaler.scale(layer(torch.ones(width)).sum() * poison).backward()
            if unscales:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
        assert (layer.weight.grad.unique().tolist(), scaler.get_scale()) == ([2], 2**15)
        moves.append(rt.full_state_dict(layer)["weight"] - start)
    assert relative_error(*moves) < 1e-5
    assert layer.weight.dtype is torch.bfloat16


@pytest.mark.parametrize("precision", ["bf16", "bf16-true"])
def test_an_overflow_that_the_users_scaler_found_skips_a_fused_step_though_it_was_clamped(precision, device):
    layer = Runtime(precision, device).prepare(nn.Linear(8, 8))
    optimizer = AdamW(layer.parameters(), lr=0.1, fused=True)
    scaler = torch.amp.GradScaler(device.type)
    for factor in (1, math.inf):
        before = flat(layer.parameters())
        optimizer.zero_grad()
        scaler.scale(layer(torch.ones(8, device=device)).sum() * factor).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_value_(layer.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        assert torch.equal(flat(layer.parameters()), before) is math.isinf(factor)
