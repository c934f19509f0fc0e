"""On CUDA the device counts, clips and skips a step, and the host waits once, after the step is queued."""

import contextlib
import functools
import math
import threading
import weakref

import pytest
import torch
from torch import nn

from mezzo import MezzoError, Runtime
from mezzo.engine import gradients
from mezzo.engine.optim import weights
from mezzo.kernels import steps, triton
from tests.distributed.cluster import Cluster
from tests.pretend_cuda.counters import kernels, waits
from tests.support import LEAN_PRESETS, flat

PRECISIONS = ("bf16", "fp16", *LEAN_PRESETS)
OPTIMIZERS = {
    "adamw": lambda parameters, **more: torch.optim.AdamW(parameters, **{"lr": 1e-2} | more),
    "sgd": lambda parameters, **more: torch.optim.SGD(parameters, 1e-2, momentum=0.9, dampening=0.1, **more),
}
UPDATERS = {
    "updater": {"clip_norm": 1.0},
    "released": {"release_gradients": True},
    "released and clipped": {"release_gradients": True, "clip_norm": 1.0},
}


def network(layers=2):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(layers)))
    model.scale = nn.Parameter(torch.ones(3))  # It stays in fp32.
    return model


class Run:
    """Its gradients are the same on any device, and exact in bf16."""

    def __init__(self, precision, device, loop, optimizer="adamw", layers=2, **settings):
        self.rt = Runtime(precision, device)
        model = network(layers)
        self.model, self.optimizer = self.rt.prepare(model, OPTIMIZERS[optimizer](model.parameters(), **settings))
        options = UPDATERS.get(loop)
        self.update = options and self.rt.updater(self.optimizer, **options)

    def loss(self, factor):
        return sum((parameter.float() * factor).sum() for parameter in self.model.parameters())

    def step(self, factor, **weight):
        if self.update:
            return self.update(self.loss(factor), **weight)
        self.loss(factor).backward()
        self.optimizer.step()
        return self.optimizer.zero_grad()

    def state(self):
        saved = [value for state in self.optimizer.state_dict()["state"].values() for value in state.values()]
        return flat([*self.model.parameters(), *(value.to(self.rt.device) for value in saved)]).cpu()


@pytest.mark.parametrize("loop", ["plain", *UPDATERS])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_skipped_step_leaves_no_trace_and_the_others_are_the_cpus(cuda, precision, optimizer, loop):
    factors = (0.25, 0.125, -0.25)
    on_cpu, undisturbed, disturbed = (Run(precision, device, loop, optimizer) for device in ("cpu", cuda, cuda))
    for factor in factors:
        on_cpu.step(factor)
        undisturbed.step(factor)
        result = disturbed.step(math.nan)
        assert result is None or (result.skipped, result.stepped) == (True, False)
        disturbed.step(factor)
    assert torch.equal(disturbed.state(), undisturbed.state())
    is_close = torch.isclose(flat(undisturbed.model.parameters()).cpu(), flat(on_cpu.model.parameters()), atol=1e-6)
    assert is_close.float().mean() > 0.99


@pytest.mark.parametrize("loop", ["plain", "updater", "released"])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("precision", ["bf16", *LEAN_PRESETS])
def test_the_one_wait_comes_after_the_step_is_queued(cuda, precision, optimizer, loop, monkeypatch):
    run = Run(precision, cuda, loop, optimizer)
    weight = {"weight": torch.tensor(3, device=cuda)} if run.update else {}
    run.step(0.25)
    at_the_wait = []
    read = gradients.read
    monkeypatch.setattr(gradients, "read", lambda *a: (at_the_wait.append(flat(run.model.parameters())), read(*a))[1])
    before = flat(run.model.parameters())
    with waits() as places:
        run.step(0.25, **weight)
    assert len(places) == 1, places
    assert torch.equal(at_the_wait[0], flat(run.model.parameters()))
    assert not torch.equal(at_the_wait[0], before)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_two_passes_wait_once(cuda, precision):
    run = Run(precision, cuda, "released and clipped")
    run.step(0.25)
    weight = torch.tensor(3, device=cuda)
    with waits() as places:
        assert run.step(0.25, weight=weight).stepped
    assert len(places) == 1, places


@pytest.mark.parametrize("precision", ["bf16", "bf16-split", "bf16-true"])
def test_an_optimiser_with_no_fused_pass_waits_once_and_skips(cuda, precision):
    model = network()
    Runtime(precision, cuda).prepare(model, optimizer := torch.optim.RMSprop(model.parameters()))
    for factor in (1.0, 1.0, math.nan):
        before = flat(model.parameters())
        optimizer.zero_grad()
        sum((parameter * factor).sum() for parameter in model.parameters()).backward()
        with waits() as places:
            optimizer.step()
        assert torch.equal(flat(model.parameters()), before) is math.isnan(factor)
        assert len(places) == 1 or factor == 1.0 == optimizer.state[model.scale]["step"], places


def test_a_fused_step_with_a_parameter_on_the_cpu_waits_before_it_starts(cuda, monkeypatch):
    """PyTorch would copy the device's decision to the CPU with `non_blocking=True`, and read it at once."""
    run = Run("bf16", cuda, "plain", fused=True)
    temperature = nn.Parameter(torch.ones(()))
    run.optimizer.add_param_group({"params": [temperature]})
    at_the_wait = []
    read = gradients.read
    monkeypatch.setattr(gradients, "read", lambda *a: (at_the_wait.append(temperature.item()), read(*a))[1])
    for _ in range(2):
        temperature.grad = torch.ones(())
        run.step(0.25)
    assert [*at_the_wait, temperature.item()] == pytest.approx([1.0, 0.99, 0.98], abs=1e-3)


def test_gradients_that_are_released_on_two_devices_are_stepped_in_turn(cuda):
    """Each device's backward has a thread of its own."""
    run = Run("bf16", cuda, "plain")
    temperature = nn.Parameter(torch.ones(()))
    run.optimizer.add_param_group({"params": [temperature]})
    update = run.rt.updater(run.optimizer, release_gradients=True)
    meeting = threading.Barrier(2, timeout=0.3)
    met = []

    def meet(*_):
        with contextlib.suppress(threading.BrokenBarrierError):
            met.append(meeting.wait())

    run.optimizer.register_step_pre_hook(meet)
    assert update(run.loss(0.25) + temperature.to(cuda)).stepped
    assert met == []
    assert [len(group["params"]) for group in run.optimizer.param_groups] == [5, 1]


@pytest.mark.parametrize("loop", UPDATERS)
@pytest.mark.parametrize("precision", ["bf16", "bf16-true"])
def test_a_weight_on_the_device_that_is_zero_or_negative_moves_nothing(cuda, precision, loop):
    run = Run(precision, cuda, loop)
    run.step(0.25)
    before = run.state()
    result = run.step(0.25, weight=torch.tensor(0, device=cuda))
    assert (result.stepped, result.skipped) == (False, False)
    with pytest.raises(MezzoError, match="weight is the number"):
        run.step(0.25, weight=torch.tensor(-1, device=cuda))
    assert torch.equal(run.state(), before)


@pytest.mark.parametrize("precision", LEAN_PRESETS)
def test_a_run_goes_on_from_one_device_to_the_other_with_the_same_noise(cuda, precision, tmp_path):
    whole = Run(precision, "cpu", "plain", "sgd")
    for device in (cuda, "cpu", cuda):
        part = Run(precision, device, "plain", "sgd")
        if (tmp_path / "last").exists():
            part.rt.load(tmp_path / "last", model=part.model, optimizer=part.optimizer)
        for run in (whole, part):
            run.step(0.25)
            run.step(math.nan)
        part.rt.save(tmp_path / "last", model=part.model, optimizer=part.optimizer)
    assert torch.isclose(flat(part.model.parameters()).cpu(), flat(whole.model.parameters())).float().mean() > 0.99


@contextlib.contextmanager
def as_if_capturing(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        yield


@pytest.mark.parametrize("precision", ["bf16", *LEAN_PRESETS])
def test_a_capturable_step_never_waits_reads_its_rate_on_the_device_and_skips(cuda, precision, monkeypatch):
    rate = torch.tensor(1e-2, device=cuda)
    run, expected = Run(precision, cuda, "plain", capturable=True, lr=rate), Run(precision, cuda, "plain")
    run.step(0.25)
    with as_if_capturing(monkeypatch), waits() as places:
        rate.mul_(0.5)
        run.step(math.nan)
        run.step(-0.5)
    assert places == []
    expected.step(0.25)
    expected.optimizer.param_groups[0]["lr"] = 5e-3
    expected.step(-0.5)
    assert torch.isclose(flat(run.model.parameters()), flat(expected.model.parameters())).float().mean() > 0.99


def test_a_first_lean_step_cannot_be_captured(cuda, monkeypatch):
    run = Run("bf16-true", cuda, "plain", capturable=True)
    with as_if_capturing(monkeypatch), pytest.raises(MezzoError, match="first step outside the graph"):
        run.step(0.25)


def held_tensors(optimizer):
    """A graph goes on reading and writing their memory."""
    values = [value for state in optimizer.state.values() for value in dict.values(state)]
    parts = [part for value in values for part in (value if isinstance(value, tuple) else [value])]
    return [weakref.ref(part) for part in parts if isinstance(part, torch.Tensor)]


def test_a_captured_step_keeps_the_moments_of_an_fp32_weight_in_another_layout(cuda, monkeypatch):
    run = Run("bf16-true", cuda, "plain", capturable=True)
    run.model.table = nn.Parameter(torch.ones(3, 2, device=cuda).t())
    run.optimizer.add_param_group({"params": [run.model.table]})
    run.step(0.25)
    held = held_tensors(run.optimizer)
    with as_if_capturing(monkeypatch):
        run.step(0.25)
    assert run.model.table.dtype is torch.float32
    assert all(reference() is not None for reference in held)


def test_reading_an_8_bit_moment_leaves_it_where_a_graph_steps_it(cuda, monkeypatch):
    run = Run("bf16-compact", cuda, "plain", capturable=True)
    run.step(0.25)
    with as_if_capturing(monkeypatch):
        run.step(0.25)
    held = held_tensors(run.optimizer)
    moment = run.optimizer.state[run.model[0].weight]["exp_avg"]
    assert moment.float().mean().item() == pytest.approx(0.25 * 0.19, rel=0.02)
    assert all(reference() is not None for reference in held)
    with pytest.raises(RuntimeError, match="Inplace update"):  # It would reach no step.
        moment.zero_()


def test_a_state_dict_has_the_weights_that_a_replay_has_left(cuda, monkeypatch):
    run = Run("bf16-split", cuda, "plain", capturable=True)
    run.step(0.25)
    earlier = run.model.state_dict()
    before = earlier["0.weight"].clone()
    with as_if_capturing(monkeypatch), monkeypatch.context() as patch:
        patch.setattr(weights, "mark_stepped", lambda _: None)  # A replay runs no Python.
        run.step(0.25)
    assert torch.allclose(run.model.state_dict()["0.weight"], before - 0.01, atol=1e-4)


def test_a_graph_writes_to_no_state_dict_which_may_be_freed_before_it(cuda, monkeypatch):
    run = Run("bf16-split", cuda, "plain", capturable=True)
    run.step(0.25)
    earlier = run.model.state_dict()["0.weight"]
    before = earlier.clone()
    with as_if_capturing(monkeypatch):
        run.step(0.25)
    assert torch.equal(earlier, before)


@pytest.mark.real_gpu("CUDA graphs")
@pytest.mark.parametrize("precision", ["bf16", *LEAN_PRESETS])
def test_a_replayed_step_is_the_eager_step(cuda, precision):
    captured, eager = (Run(precision, cuda, "plain", capturable=True) for _ in range(2))
    factor = torch.tensor(0.25, device=cuda)
    with torch.cuda.stream(torch.cuda.Stream()):
        for run in (captured, eager):
            run.step(factor)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured.loss(factor).backward()
        captured.optimizer.step()
    for value in (0.5, math.nan, -0.25, 0.125):
        factor.fill_(value)
        graph.replay()
        eager.step(factor)
    assert torch.equal(captured.state(), eager.state())


@pytest.mark.parametrize("precision", ["bf16", *LEAN_PRESETS])
def test_more_parameters_launch_no_more_kernels_for_the_average(cuda, precision):
    launches = []
    for layers in (2, 12):
        run = Run(precision, cuda, "plain", layers=layers)
        ema = run.rt.ema(run.model, 0.9)
        with kernels() as launched, waits() as places:
            ema.update()
        launches.append((launched, places))
    assert launches[0] == (launches[1][0], [])


def run_on_a_rank(precision, loop, on_device):
    """The pretend device has no collectives, so the CPU stands in for a device that decides."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(steps, "counts_on_device", lambda device: on_device)
        run = Run(precision, "cpu", loop)
        for factors in ((0.25, 0.5), (0.25, math.inf), (-0.5, 0.25)):
            run.step(factors[run.rt.rank])
        return flat(run.model.parameters())


def test_ranks_that_decide_on_the_device_decide_alike():
    cluster = Cluster(2)
    try:
        for precision, loop in (("bf16-true", "plain"), ("bf16-compact", "updater"), ("fp16", "updater")):
            first, second = cluster.call(run_on_a_rank, precision, loop, True)
            assert torch.equal(first, second)
            assert torch.isclose(first, cluster.call(run_on_a_rank, precision, loop, False)[0]).float().mean() > 0.99
    finally:
        cluster.stop()


@pytest.mark.parametrize("missing", ["triton", "compiler"])
def test_with_no_triton_or_no_c_compiler_the_step_runs_in_plain_pytorch_and_says_so(cuda, missing, monkeypatch, caplog):
    def fail(name):
        raise ImportError(f"No module named {name!r}") if missing == "triton" else RuntimeError("Failed to find cc.")

    monkeypatch.setattr(triton, "import_module", fail)
    monkeypatch.setattr(triton, "why_unusable", functools.cache(triton.why_unusable.__wrapped__))
    runs = [Run("bf16-compact", device, "plain") for device in (cuda, "cpu")]
    for run in runs:
        run.step(0.25)
        run.step(0.5)
    assert torch.isclose(*(flat(run.model.parameters()).cpu() for run in runs)).float().mean() > 0.99
    assert len([message for message in caplog.messages if "Triton cannot run" in message]) == 1
