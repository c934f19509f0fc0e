"""On CUDA the device counts, clips and skips a step, and the host waits once, after the step is queued."""

import contextlib
import functools
import math

import pytest
import torch
from torch import nn

from mezzo import MezzoError, Runtime
from mezzo.engine import gradients
from mezzo.kernels import steps, triton
from tests.distributed.cluster import Cluster
from tests.pretend_cuda.counters import kernels, waits
from tests.support import LEAN_PRESETS, flat

PRECISIONS = ("bf16", "fp16", *LEAN_PRESETS)
OPTIMIZERS = {
    "adamw": lambda parameters, **more: torch.optim.AdamW(parameters, **{"lr": 1e-2} | more),
    "sgd": lambda parameters, **more: torch.optim.SGD(parameters, 1e-2, momentum=0.9, dampening=0.1, **more),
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
        options = {"updater": {"clip_norm": 1.0}, "released": {"release_gradients": True}}.get(loop)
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


@pytest.mark.parametrize("loop", ["plain", "updater", "released"])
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


@pytest.mark.parametrize("loop", ["updater", "released"])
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
