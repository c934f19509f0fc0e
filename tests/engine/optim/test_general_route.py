"""Muon, Adafactor and the rest of torch.optim on bf16 weights: their own steps, a bucket at a time."""

import copy
import io
import math

import pytest
import torch
from torch import nn, optim
from transformers.optimization import Adafactor as HubAdafactor

import mezzo
from mezzo import MezzoError, Runtime
from mezzo.engine.optim import general_route
from mezzo.kernels.cpu import pages
from mezzo.tools.memory.tracker import MemoryTracker
from tests.pretend_cuda.counters import waits
from tests.support import LEAN_PRESETS, OpLog, flat, pretend_native, relative_error

OPTIMIZERS = {
    "Muon": optim.Muon,
    "Adafactor": optim.Adafactor,
    "transformers": lambda p, lr: HubAdafactor(p, lr, scale_parameter=False, relative_step=False),  # As in Trainer.
    "transformers with momentum": lambda p, lr: HubAdafactor(p, lr, beta1=0.9, relative_step=False),
}
# Muon takes matrices alone. The single row gives one of Adafactor's factors its parameter's shape.
SHAPES = [(48, 64), (64, 32), (1, 200), (200,), (4, 6, 8)]
FACTORS = {"row_var", "col_var", "exp_avg_sq_row", "exp_avg_sq_col"}

every_optimizer = pytest.mark.parametrize("name", OPTIMIZERS)
every_preset = pytest.mark.parametrize("precision", LEAN_PRESETS)


class Run:
    """Its first weights and its gradients are exact in bf16, and the gradients point the same way on average."""

    def __init__(self, precision, name, lr=1e-2, shapes=SHAPES, device="cpu"):
        torch.manual_seed(0)
        shapes = [shape for shape in shapes if len(shape) == 2 or name != "Muon"]
        self.model = nn.ParameterList([torch.randn(shape).bfloat16().float() for shape in shapes])
        self.means = [torch.randn(shape) for shape in shapes]
        self.rt = Runtime(precision, device) if precision else None
        self.optimizer = OPTIMIZERS.get(name, name)(self.model.parameters(), lr)
        if precision:
            self.rt.prepare(self.model, self.optimizer)
        self.start = self.weights()

    def gradients(self, step):
        generator = torch.Generator().manual_seed(step + 1)
        return [(mean + torch.randn(mean.shape, generator=generator)).bfloat16() for mean in self.means]

    def give(self, step):
        for parameter, grad in zip(self.model, self.gradients(step), strict=True):
            parameter.grad = grad.to(parameter.device, parameter.dtype)

    def feed(self, steps):
        for step in steps:
            self.give(step)
            self.optimizer.step()
        return self

    def loss(self, step):
        return sum((p * grad).sum() for p, grad in zip(self.model, self.gradients(step), strict=True))

    def weights(self):
        return flat(self.model.state_dict().values()).double().cpu()

    def change(self):
        return self.weights() - self.start

    def states(self):
        return copy.deepcopy(self.optimizer.state_dict()["state"])

    def take(self, other, route, folder):
        if route == "rt.save":
            other.rt.save(folder / "saved", model=other.model, optimizer=other.optimizer)
            self.rt.load(folder / "saved", model=self.model, optimizer=self.optimizer)
            return
        file = io.BytesIO()
        torch.save([other.model.state_dict(), other.optimizer.state_dict()], file)
        file.seek(0)
        for part, state in zip((self.model, self.optimizer), torch.load(file, map_location="cpu"), strict=True):
            part.load_state_dict(state)


def assert_same(one, other):
    assert torch.equal(one.weights(), other.weights())
    torch.testing.assert_close(one.states(), other.states(), rtol=0, atol=0)


def projection(change, exact):
    return (change @ exact / (exact @ exact)).item()


@pytest.fixture
def small_buckets(monkeypatch):
    monkeypatch.setattr(general_route, "_BATCH_ELEMENTS", 2**12)


@every_optimizer
@pytest.mark.usefixtures("small_buckets")
def test_split_takes_fp32s_steps_bit_for_bit(name):
    assert torch.equal(*(Run(precision, name).feed(range(6)).weights() for precision in ("bf16-split", "fp32")))


@every_optimizer
@every_preset
def test_updates_far_below_one_ulp_arrive_on_average(precision, name):
    lr = 2e-3 if name == "Muon" else 3e-4
    exact, plain = Run(None, name, lr), Run(None, name, lr)
    exact.model.double()
    plain.model.bfloat16()
    found, exact, plain = (run.feed(range(40)).change() for run in (Run(precision, name, lr), exact, plain))
    assert projection(found, exact) == pytest.approx(1, abs=0.05)
    assert projection(plain, exact) < 0.5


@pytest.mark.parametrize("kind", ["Adadelta", "Adagrad", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop"])
def test_the_rest_of_torch_optim_follows_fp32_in_the_leanest_preset(kind):
    lr = {"Adadelta": 10.0, "Adagrad": 0.05, "RAdam": 0.1}.get(kind, 2e-2)
    found, exact = (Run(p, getattr(optim, kind), lr).feed(range(12)).change() for p in (LEAN_PRESETS[-1], None))
    assert relative_error(found, exact) < 0.1


@every_preset
def test_centred_rmsprop_takes_no_root_of_a_negative_variance(precision):
    runs = [Run(p, lambda ps, lr: optim.RMSprop(ps, lr, alpha=0.9, centered=True), 1e-3) for p in (precision, None)]
    for run in runs:
        run.feed([0] * 60)
    assert relative_error(*(run.change() for run in runs)) < 0.1


@every_optimizer
@every_preset
@pytest.mark.parametrize("route", ["rt.save", "state_dict"])
def test_a_run_resumes_exactly_and_keeps_the_optimisers_own_state(precision, name, route, tmp_path):
    first = Run(precision, name).feed(range(3))
    second = Run(precision, name)
    second.take(first, route, tmp_path)
    assert_same(first.feed(range(3, 6)), second.feed(range(3, 6)))
    plain = Run(None, name).feed(range(6))
    tolerance = 0.3 if precision == "bf16-minimal" else 0.1
    for parameter, twin in zip(second.model, plain.model, strict=True):
        state = second.optimizer.state[parameter]
        assert state.keys() - {general_route.COUNT} == plain.optimizer.state[twin].keys()
        for key, expected in plain.optimizer.state[twin].items():
            assert relative_error(torch.as_tensor(state[key]), torch.as_tensor(expected)) < tolerance
            if key in FACTORS:
                torch.testing.assert_close(state[key], expected, rtol=0, atol=0)
    assert_same(first.feed([6]), second.feed([6]))  # Reading the state has changed nothing.


@every_optimizer
@pytest.mark.parametrize("route", ["rt.save", "state_dict"])
def test_a_run_goes_on_through_every_preset(name, route, tmp_path):
    presets = ["fp32", *reversed(LEAN_PRESETS), *LEAN_PRESETS[1:], "fp32"]
    run = Run(presets[0], name, 0.05).feed([0])
    for step, precision in enumerate(presets[1:], 1):
        earlier, run = run, Run(precision, name, 0.05)
        run.take(earlier, route, tmp_path)
        run.feed([step])
    assert relative_error(run.change(), Run("fp32", name, 0.05).feed(range(len(presets))).change()) < 0.15


@every_optimizer
def test_state_from_plain_bf16_steps_is_taken_over(name):
    run = Run(None, name, 0.05)
    run.model.bfloat16()
    Runtime("bf16-compact", "cpu").prepare(run.feed([0]).model, run.optimizer)
    assert relative_error(run.feed([1, 2]).change(), Run(None, name, 0.05).feed(range(3)).change()) < 0.2
    assert all(state[key].dtype is torch.float32 for state in run.states().values() for key in FACTORS & set(state))


class Allocations(OpLog):
    """The most bytes that were held at once by tensors made in the block, beyond those that outlive it."""

    def __init__(self):
        super().__init__()
        self.tracker = MemoryTracker()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        old = [arg.untyped_storage() for arg in args if isinstance(arg, torch.Tensor)]
        if isinstance(result, torch.Tensor) and result.untyped_storage() not in old:
            self.tracker.record(func, [], [result])
        return result

    def passing(self):
        peak = self.tracker.peak
        self.tracker.forget_peaks()
        return peak - self.tracker.peak


@every_optimizer
@every_preset
@pytest.mark.usefixtures("small_buckets")
def test_no_step_and_no_load_holds_more_than_a_few_buckets(precision, name):
    run, resumed = (Run(precision, name, shapes=[(64, 64)] * 32) for _ in range(2))
    bucket = 4 * 2**12
    run.give(0)
    resumed.give(0)
    with Allocations() as allocations:
        for _ in range(2):
            run.optimizer.step()
            assert 2 * bucket <= allocations.passing() <= 8 * bucket
        resumed.optimizer.load_state_dict(run.optimizer.state_dict())
        resumed.optimizer.step()
        assert allocations.passing() <= 8 * bucket


@pytest.mark.parametrize(("name", "counts"), [("Muon", [4, 4]), ("Adafactor", [4, 4]), ("transformers", [4, 8])])
@pytest.mark.usefixtures("small_buckets")
def test_the_heap_is_trimmed_only_after_buckets_that_allocate_state(name, counts, monkeypatch):
    trims = []
    monkeypatch.setattr(pages, "trim_heap", lambda: trims.append(None))
    run = Run("bf16-compact", name, shapes=[(64, 64)] * 4)
    for step, count in enumerate(counts):
        run.feed([step])
        assert len(trims) == count


@every_optimizer
@every_preset
def test_released_gradients_take_the_same_steps(precision, name):
    runs = [Run(precision, name) for _ in range(2)]
    exact = Run("fp32", name).feed(range(4))
    for run, releases in zip(runs, (True, False), strict=True):
        update = run.rt.updater(run.optimizer, release_gradients=releases)
        for step in range(4):
            assert update(run.loss(step)).stepped
    assert all(parameter.grad is None for parameter in runs[0].model)
    assert projection(runs[0].change(), exact.change()) == pytest.approx(1, abs=0.05)
    if precision == "bf16-split":  # The others draw their rounding noise at different moments.
        assert_same(*runs)


@every_optimizer
@every_preset
def test_a_skipped_step_leaves_no_trace(precision, name):
    disturbed = Run(precision, name)
    for step in range(3):
        disturbed.give(step)
        disturbed.model[1].grad[0, 0] = math.nan
        disturbed.optimizer.step()
        disturbed.feed([step])
    assert_same(disturbed, Run(precision, name).feed(range(3)))


def muon_and_adamw(parameters):
    parameters = list(parameters)
    matrices, rest = ([p for p in parameters if (p.ndim == 2) is wanted] for wanted in (True, False))
    return [optim.Muon(matrices, 0.1), optim.AdamW(rest, 0.02)]


@every_preset
def test_one_updater_clips_and_skips_muon_and_adamw_together(precision):
    changes = []
    for preset in (precision, "fp32"):
        run = Run(preset, "Adafactor")
        update = run.rt.updater(muon_and_adamw(run.model), clip_norm=1.0)
        for step in range(4):
            before = run.weights()
            assert update(run.loss(step) + math.nan * run.model[3].sum()).skipped
            assert torch.equal(run.weights(), before)
            update(run.loss(step))
        changes.append(run.change())
    assert relative_error(*changes) < (1e-3 if precision == "bf16-split" else 0.15)


@pytest.mark.parametrize("precision", ["fp32", *LEAN_PRESETS])
@pytest.mark.parametrize("is_native", [True, False])
def test_newton_schulz_runs_in_bf16_only_where_that_is_native(precision, is_native, monkeypatch):
    pretend_native(monkeypatch, *["bf16"] * is_native)
    run = Run(precision, "Muon", shapes=[(64, 128)])
    with OpLog() as log:
        run.feed([0])
    assert log.matmuls == [torch.bfloat16 if is_native else torch.float32] * 15


class Rescaled(HubAdafactor):
    """Its step looks at all the gradients."""

    def step(self, closure=None):
        group = self.param_groups[0]
        group["lr"] = 1 / flat(p.grad for p in group["params"]).norm().item()
        return super().step(closure)


@pytest.mark.usefixtures("small_buckets")
def test_a_subclass_with_a_step_of_its_own_is_never_stepped_in_buckets():
    def make(parameters, lr):
        return Rescaled(parameters, lr, relative_step=False)

    assert torch.equal(*(Run(precision, make).feed(range(3)).weights() for precision in ("bf16-split", None)))
    with pytest.raises(MezzoError, match=r"not those of Rescaled\. Use bf16-true"):
        Run("bf16-compact", make)


@every_optimizer
@every_preset
def test_on_cuda_a_loaded_run_waits_once_beyond_the_optimisers_own_code(cuda, precision, name, tmp_path):
    first = Run(precision, name, device=cuda).feed([0])
    second = Run(precision, name, device=cuda)
    second.take(first, "state_dict", tmp_path)
    second.feed([1]).give(2)
    with waits() as places:
        second.optimizer.step()
    own = ("_adafactor.py", "optimization.py")
    assert len([place for place in places if not any(file in place for file in own)]) == 1, places
    assert_same(first.feed([1, 2]), second)


@pytest.mark.parametrize(
    ("make", "sizes"),
    [(muon_and_adamw, (2 + 4, 2, 1.03, 1.03)), (optim.Adafactor, (2, 0, 0, 0)), (HubAdafactor, (2, 0, 0, 0))],
    ids=["Muon", "Adafactor", "transformers"],
)
def test_a_prediction_sizes_the_state_and_the_buckets(make, sizes):
    """The remainders of bf16-split count as state."""
    width, layers = 2048, 12
    prediction = mezzo.predict_memory(
        lambda: nn.Sequential(*(nn.Linear(width, width) for _ in range(layers))),
        lambda model, size: model(torch.ones(size, width)).sum(),
        optimizer=make,
        precision=LEAN_PRESETS,
        device="cuda",
    )
    for found, size in zip(prediction.values(), sizes, strict=True):
        assert found.optimizer_state / (layers * width**2) == pytest.approx(size, abs=0.01)
        buckets = (found.peak - 2 * found.weights - found.optimizer_state) / 2**25  # The gradients are as large.
        assert 1 < buckets < 5
