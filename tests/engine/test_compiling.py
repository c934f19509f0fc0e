import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

from tests.support import Call, cpu_runtime, flat, pretend_native, relative_error, small_network


@torch.compiler.allow_in_graph
class MarkedLinear(nn.Linear):
    pass


class Awkward(nn.Module):
    """Every feature that takes a special path through the rules."""

    def __init__(self, graph_break=False):
        super().__init__()
        self.first, self.kept = MarkedLinear(32, 32), nn.Linear(32, 32)
        self.attention = nn.MultiheadAttention(32, 1, batch_first=True)
        self.norm = nn.BatchNorm1d(64)
        self.graph_break = graph_break

    def block(self, x):
        x = self.kept(self.first(x).softmax(-1) ** 2) + x
        return self.attention(x, x, x, need_weights=False)[0]

    def forward(self, x):
        x = self.norm(checkpoint(self.block, x, use_reentrant=False) + x)
        tied = x @ self.kept.weight.T
        if self.graph_break:
            torch._dynamo.graph_break()
        else:
            tied[x[:, :, 0] > 0] = x.new_zeros(32, dtype=torch.float16)
        with torch.autocast("cpu", enabled=False):
            return {"y": x.float() @ self.first.weight, "tied": tied}


class OwnBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight.T

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        heads = grad.expand(1, 1, -1, -1)
        alike = F.scaled_dot_product_attention(heads, heads, heads)[0, 0]  # The mean of equal rows.
        return grad @ weight.to(grad.dtype), alike.T @ x.to(grad.dtype)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)

    def forward(self, x):
        return x + self.layer(x)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def loss_and_gradients(model, loss):
    return flat([loss, *torch.autograd.grad(loss, list(model.parameters()))])


@pytest.mark.parametrize(
    ("precision", "compiled"),
    [
        ("bf16", "before"),
        ("bf16", "after"),
        ("bf16", "step"),
        ("fp16", "step"),
        ("tf32", "after"),
        ("fp32", "step"),
        ("bf16-split", "after"),
    ],
)
def test_one_graph_gives_the_eager_result(precision, compiled):
    rt, model, x = cpu_runtime(precision, ("kept",)), Awkward(), torch.randn(2, 64, 32)
    counter = CompileCounterWithBackend("aot_eager")
    options = {"backend": counter, "fullgraph": True}

    def step(model):
        with rt.autocast():
            return F.mse_loss(*model(x).values())

    if compiled == "before":
        wrapped = rt.prepare(torch.compile(model, **options))
    else:
        wrapped = torch.compile(rt.prepare(model), **options)
    run = torch.compile(lambda: step(model), **options) if compiled == "step" else lambda: step(wrapped)
    # Eager attention with no native format keeps its output rounded for backward, and a compiled one need not.
    for _ in range(2):
        assert relative_error(loss_and_gradients(model, run()), loss_and_gradients(model, step(model))) < 2e-5
    assert counter.frame_count == 1


@pytest.mark.parametrize(("precision", "native"), [("bf16", ()), ("bf16", ("bf16",)), ("tf32", ())])
def test_a_matmul_in_a_users_own_backward_breaks_no_graph(monkeypatch, precision, native):
    pretend_native(monkeypatch, *native)
    rt, x, weight = cpu_runtime(precision), torch.randn(2, 16), torch.randn(8, 16, requires_grad=True)

    def step():
        with rt.autocast():
            return OwnBackward.apply(x, weight).sum()

    (found,) = torch.autograd.grad(torch.compile(step, backend="aot_eager", fullgraph=True)(), weight)
    assert relative_error(found, x.double().sum(0).expand(8, 16)) < 2**-7


def test_a_graph_break_costs_no_more_graphs_than_under_plain_autocast():
    def graphs(model):
        torch.compiler.reset()
        counter = CompileCounterWithBackend("eager")
        with torch.autocast("cpu"):
            torch.compile(model, backend=counter)(torch.randn(2, 64, 32))
        return counter.frame_count

    assert graphs(cpu_runtime("bf16", ("kept",)).prepare(Awkward(True))) == graphs(Awkward(True)) == 2


def test_a_model_made_of_built_in_modules_is_really_compiled():
    counter = CompileCounterWithBackend("eager")
    torch.compile(cpu_runtime("bf16").prepare(small_network()), backend=counter)(torch.randn(3, 8))
    assert counter.frame_count == 1


def test_repeated_blocks_share_their_graphs():
    model = cpu_runtime("bf16").prepare(nn.Sequential(*(Block() for _ in range(12))))
    counter = CompileCounterWithBackend("eager")
    for block in model:
        block.compile(backend=counter, fullgraph=True)
    model(torch.randn(3, 8, requires_grad=True))
    assert counter.frame_count == 1


def test_a_compiled_step_may_hold_the_updater():
    rt, model, x = cpu_runtime("fp16"), small_network(), torch.randn(3, 8)
    update = rt.updater(rt.prepare(model, torch.optim.AdamW(model.parameters()))[1], accumulate=2)
    counter = CompileCounterWithBackend("aot_eager")

    @torch.compile(backend=counter)
    def step():
        with rt.autocast():
            loss = model(x).square().mean()
        return update(loss)

    assert [step().stepped for _ in range(4)] == [False, True, False, True]
    assert counter.frame_count == 1


@pytest.mark.parametrize("native", [(), ("bf16",)])
def test_inductor_keeps_the_rounding(monkeypatch, native):
    pretend_native(monkeypatch, *native)
    model, x = cpu_runtime("bf16").prepare(nn.Linear(32, 32, bias=False)), torch.randn(16, 32)
    eager = model(x)
    assert relative_error(torch.compile(model)(x), eager) < relative_error(x @ model.weight.T, eager) / 10


@pytest.mark.parametrize("turn", [lambda w: w.T, lambda w: w.t(), lambda w: w.transpose(0, 1)])
def test_a_view_of_a_kept_matrix_stays_fp32(turn):
    model = Call(lambda self, x: x @ turn(self.table.weight), table=nn.Embedding(16, 32))
    x = torch.randn(8, 32)
    exact = model(x)
    cpu_runtime("bf16", keep_fp32=("table",)).prepare(model)
    assert torch.equal(torch.compile(model, backend="aot_eager", fullgraph=True)(x), exact)


def test_a_masked_write_casts_its_values():
    rt = cpu_runtime("bf16")

    def write(x, fill):
        with rt.autocast():
            hidden = x @ x.T
            hidden[x[:, 0] > 0] = fill
        return hidden

    arguments = torch.randn(8, 4), torch.randn(8)
    assert torch.equal(torch.compile(write, backend="aot_eager", fullgraph=True)(*arguments), write(*arguments))
