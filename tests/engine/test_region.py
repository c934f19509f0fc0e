import functools
import subprocess
import sys
import threading

import pytest
import torch
import torch.utils.checkpoint
from torch import backends, nn
from torch.utils.checkpoint import checkpoint

from mezzo._torch import tf32_switches
from tests.support import HALF_DTYPES, PRESETS, Call, OpLog, cpu_runtime, flat, pretend_native, small_network


def global_state():
    return (
        torch.overrides._get_current_function_mode_stack(),
        torch.is_autocast_enabled("cpu"),
        torch.get_autocast_dtype("cpu"),
        torch.is_autocast_cache_enabled(),
        torch.utils.checkpoint._checkpoint_without_reentrant_generator,
        torch.utils.checkpoint.CheckpointFunction.forward,
        torch._functorch.config.backward_pass_autocast,
        switches(),
    )


def switches():
    def older(read):
        try:
            return read()
        except RuntimeError:
            return "raises"

    newer = (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul)
    return (
        older(torch.get_float32_matmul_precision),
        older(lambda: backends.cuda.matmul.allow_tf32),
        older(lambda: backends.cudnn.allow_tf32),
        *(switch.fp32_precision for switch in newer),
    )


@pytest.mark.parametrize("precision", PRESETS)
def test_nothing_outlives_a_region_even_after_an_interrupt(precision):
    def interrupted(self):
        raise KeyboardInterrupt

    rt, before = cpu_runtime(precision), global_state()
    model = rt.prepare(Call(interrupted))
    with pytest.raises(KeyboardInterrupt), rt.autocast():
        model()
    assert global_state() == before


def test_regions_nest_decorate_and_can_be_used_again():
    x = torch.randn(8, 8, requires_grad=True)
    half, full = cpu_runtime("fp16").autocast(), cpu_runtime("fp32").autocast()
    in_bf16 = cpu_runtime("bf16").autocast()(lambda: (x @ x).dtype)
    for _ in range(2):
        with half, torch.device("cpu"):
            with full:
                inner = (x @ x).dtype
            assert (inner, in_bf16(), (x @ x).dtype) == (torch.float32, torch.bfloat16, torch.float16)
    assert (x @ x).dtype is torch.float32


def test_regions_on_two_threads_overlap_without_leaking():
    x, before, seen = torch.randn(8, 8, requires_grad=True), global_state(), []
    entered, released = threading.Event(), threading.Event()

    def other():
        with cpu_runtime("fp16").autocast():
            entered.set()
            released.wait(30)
            seen.append((x @ x).dtype)

    thread = threading.Thread(target=other)
    with cpu_runtime("bf16").autocast():
        thread.start()
        entered.wait(30)
        seen.append((x @ x).dtype)
    released.set()
    thread.join()
    assert (seen, global_state()) == ([torch.bfloat16, torch.float16], before)


@pytest.fixture(params=["untouched", "older API", "newer API"])
def user_switches(request):
    if request.param == "older API":
        torch.set_float32_matmul_precision("medium")
    if request.param == "newer API":
        backends.cuda.matmul.fp32_precision = "tf32"
    yield
    torch.set_float32_matmul_precision("highest")
    backends.cuda.matmul.fp32_precision = backends.mkldnn.matmul.fp32_precision = "none"


@pytest.mark.usefixtures("user_switches")
@pytest.mark.parametrize("tf32", [False, True])
def test_both_tf32_apis_agree_inside_and_are_put_back(tf32):
    before = switches()
    with tf32_switches.setting.held(("cuda", tf32)):
        assert switches()[2:6] == (tf32, *["tf32" if tf32 else "ieee"] * 3)
        assert switches()[1] == tf32 or switches() == before
    assert switches() == before


@pytest.mark.usefixtures("user_switches")
def test_fp32_on_a_cpu_is_exact_whatever_the_switches_say():
    before = switches()
    with cpu_runtime("fp32").autocast():
        assert backends.mkldnn.matmul.fp32_precision in ("ieee", "none")
    assert switches() == before


def step_through_updater(rt, model, optimizer):
    rt.updater(optimizer)(model(torch.ones(2, 8)).sum() / 100)


def step_by_hand(rt, model, optimizer):
    model(torch.ones(2, 8)).sum().backward()
    optimizer.step()


def write_through_data(rt, model, optimizer):
    model[0].weight.data.add_(1)


def load_other_weights(rt, model, optimizer):
    model.load_state_dict(small_network().state_dict())


@pytest.mark.parametrize("change", [step_through_updater, step_by_hand, write_through_data, load_other_weights])
def test_a_region_around_the_loop_sees_each_change_of_the_weights(change):
    rt, model, x = cpu_runtime("bf16"), small_network(), torch.randn(3, 8)
    model, optimizer = rt.prepare(model, torch.optim.AdamW(model.parameters(), lr=0.1))
    with rt.autocast():
        before = model(x)
        change(rt, model, optimizer)
        after = model(x)
    assert torch.equal(after, model(x))
    assert not torch.equal(after, before)


def flat_buffer(weight):
    buffer = weight.detach().flatten().clone()
    weight.data = buffer.view_as(weight)
    return lambda: buffer.add_(1)


def numpy_array(weight):
    array = weight.detach().numpy().copy()
    weight.data = torch.from_numpy(array)
    return lambda: array.__iadd__(1)


WRITERS = {
    "an earlier .data": lambda weight: functools.partial(weight.data.add_, 1),
    "one that is dropped at once": lambda weight: lambda views=[weight.data]: views.pop().add_(1).numel(),
    "an earlier NumPy view": lambda weight: functools.partial(weight.detach().numpy().__iadd__, 1),
    "a passing NumPy view": lambda weight: lambda: weight.detach().numpy().__iadd__(1).size,
    "a flat buffer": flat_buffer,
    "NumPy's own array": numpy_array,
}


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_region_sees_a_write_that_moves_no_version_counter(mode, writer):
    rt = cpu_runtime("bf16")
    model = rt.prepare(nn.Linear(1024, 1024))
    x = torch.ones(1, 1024)
    write = WRITERS[writer](model.weight)
    with rt.autocast(), mode():
        before = model(x)
        write()
        after = model(x)
    assert torch.equal(after, model(x))
    assert (after - before).min() > 1000


@pytest.mark.parametrize(
    "view", [lambda layer: layer.weight[0], lambda layer: layer.weight.detach(), lambda m: m.state_dict()["weight"]]
)
def test_a_write_through_a_passing_alias_is_seen(view):
    rt = cpu_runtime("bf16")
    layer = rt.prepare(nn.Linear(8, 1, bias=False))
    with rt.autocast():
        assert layer(torch.ones(8)) != 0
        view(layer).data.zero_()
        assert layer(torch.ones(8)) == 0


def test_a_models_own_loop_sees_writes_through_earlier_views():
    def walk(self, view, x):
        return [self.layer(x).sum().item() for _ in range(3) if view.add_(1) is view]

    model = cpu_runtime("bf16").prepare(Call(walk, layer=nn.Linear(8, 1, bias=False)))
    assert model(model.layer.weight.data.zero_(), torch.ones(8)) == [8, 16, 24]


def test_a_weight_used_often_is_cast_once_and_its_gradients_add_up_in_fp32(monkeypatch):
    pretend_native(monkeypatch, "bf16")
    layer, x = nn.Linear(1, 1, bias=False), torch.ones(1, 1, dtype=torch.bfloat16)
    with cpu_runtime("bf16").autocast():
        with OpLog() as log:
            outputs = [layer(x) for _ in range(600)]
        torch.stack(outputs).sum().backward()
    assert len(log.dtypes("_to_copy", "copy_")) == 1
    assert layer.weight.grad.item() == 600  # A sum in bf16 stops at 256.


def test_a_copy_made_without_gradients_does_not_cut_a_later_graph():
    rt, x = cpu_runtime("bf16"), torch.randn(3, 8)
    model = rt.prepare(small_network())
    for no_graph in (torch.no_grad, torch.inference_mode):
        with rt.autocast():
            with no_graph():
                model(x)
            assert all(grad.any() for grad in torch.autograd.grad(model(x).sum(), list(model.parameters())))


def block(self, x):
    x = self.first(x).softmax(-1)
    with torch.autocast("cpu", enabled=False):
        x = x @ self.first.weight
    return self.kept(x).exp() @ self.first.weight


def gradients_of(precision, forward):
    torch.manual_seed(0)
    model = Call(forward, first=nn.Linear(8, 8), kept=nn.Linear(8, 8))
    x = torch.randn(4, 8, requires_grad=True)
    cpu_runtime(precision, keep_fp32=("kept",)).prepare(model)(x).sum().backward()
    return flat(tensor.grad for tensor in (x, *model.parameters()))


@pytest.mark.parametrize("precision", PRESETS)
@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_repeats_the_dtypes_of_forward(precision, reentrant):
    def nested(self, x):
        inner = lambda x: checkpoint(block, self, x, use_reentrant=reentrant)  # noqa: E731
        return checkpoint(inner, x, use_reentrant=reentrant)

    assert torch.equal(gradients_of(precision, nested), gradients_of(precision, block))


class HandWrittenCheckpoint(torch.autograd.Function):
    """Knows nothing of autocast, like those in many diffusion code bases."""

    @staticmethod
    def forward(ctx, function, x):
        ctx.function, ctx.x = function, x
        return function(x)

    @staticmethod
    def backward(ctx, grad):
        x = ctx.x.detach().requires_grad_()
        with torch.enable_grad():
            ctx.function(x).backward(grad)
        return None, x.grad


@pytest.mark.parametrize("precision", HALF_DTYPES)
def test_a_hand_written_checkpoint_repeats_the_dtypes_of_its_layers(precision):
    def plain(self, x, run=lambda function, x: function(x)):
        return run(lambda x: self.kept(self.first(x).tanh()), self.first(x))

    found = gradients_of(precision, lambda self, x: plain(self, x, HandWrittenCheckpoint.apply))
    assert torch.equal(found, gradients_of(precision, plain))


SETTINGS = """
import sys, torch
from torch import backends
from mezzo._torch import tf32_switches

if sys.argv[1] == "regions":
    with tf32_switches.setting.held(("cuda", False)), backends.cudnn.flags(enabled=False):
        pass
for owner, name, value in [
    (backends, "fp32_precision", "ieee"),
    (backends, "fp32_precision", "none"),
    (backends.cudnn, "fp32_precision", "ieee"),
    (backends.cudnn, "fp32_precision", "none"),
    (backends.cudnn.conv, "fp32_precision", "tf32"),
    (backends, "fp32_precision", "ieee"),
    (backends, "fp32_precision", "none"),
    (backends.cudnn, "allow_tf32", False),
    (backends.cudnn, "fp32_precision", "none"),
]:
    for tf32 in (False, True) if sys.argv[1] == "regions" else ():
        with tf32_switches.setting.held(("cuda", tf32)):
            pass
    setattr(owner, name, value)
    print(backends.cudnn.conv.fp32_precision, backends.cudnn.rnn.fp32_precision)
"""


def test_after_a_region_cudnn_follows_the_users_switches_as_it_did_before():
    """In new processes, since nothing brings back the value that the switches start at."""
    plain, after = (subprocess.check_output([sys.executable, "-c", SETTINGS, kind]) for kind in ("none", "regions"))
    assert after == plain
