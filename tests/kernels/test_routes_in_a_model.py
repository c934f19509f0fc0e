"""A model that takes every CPU route, among the rest of PyTorch. The same model in plain fp32 is the reference."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import mezzo
from mezzo.kernels.cpu import eligibility, gelu, pages
from mezzo.kernels.cpu.matmul import routes
from tests.support import Call, cpu_runtime, flat, pretend_native, relative_error

pytestmark = pytest.mark.skipif(not eligibility.has_vectors(), reason="needs AVX2")

TOKENS = torch.tensor([3, 1, 4, 1, 5, 9, 2, 6])


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(10, 16)
        self.hidden = nn.Linear(16, 16)
        self.head = nn.Linear(16, 10)

    def forward(self, tokens):
        return F.cross_entropy(self.head(F.gelu(self.hidden(self.table(tokens)))), tokens, reduction="none")


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch, routes_small_matmuls):
    pretend_native(monkeypatch)
    for module, limit in ((routes, "MIN_MULTIPLICATIONS"), (gelu, "MIN_ELEMENTS"), (pages, "LARGE_BYTES")):
        monkeypatch.setattr(module, limit, 0)


def gradient(model, losses, weights=None, **options):
    weights = torch.ones(8) if weights is None else weights
    return torch.autograd.grad(losses, list(model.parameters()), weights, retain_graph=True, **options)


def batched_second_derivative(model):
    rows = gradient(model, model(TOKENS), torch.eye(8), is_grads_batched=True, create_graph=True)
    return gradient(model, sum(row.square().sum() for row in rows), torch.tensor(1.0))


def mapped_backward(model):
    losses = model(TOKENS)
    return torch.vmap(lambda weights: gradient(model, losses, weights))(torch.eye(8))


def dual_backward(model):
    losses = model(TOKENS)
    with forward_ad.dual_level():
        duals = gradient(model, losses, forward_ad.make_dual(torch.ones(8), torch.arange(8.0)))
        return [forward_ad.unpack_dual(dual).tangent for dual in duals]


def compiled(model):
    return gradient(model, torch.compile(model, backend="aot_eager", fullgraph=True)(TOKENS))


def compiled_backward(model):
    loss = model(TOKENS).sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    return [parameter.grad for parameter in model.parameters()]


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize(
    "use", [batched_second_derivative, mapped_backward, dual_backward, compiled, compiled_backward]
)
def test_it_gives_plain_pytorchs_gradients(use):
    plain = Model()
    found = use(cpu_runtime("bf16").prepare(copy.deepcopy(plain)))
    assert relative_error(flat(found), flat(use(plain))) < 2**-5


def test_a_compiled_table_of_bf16_keeps_its_norm_limit():
    table = cpu_runtime("bf16-true").prepare(nn.Embedding(10, 16, max_norm=0.5))
    torch.compile(table, backend="eager")(TOKENS)
    assert table.weight[TOKENS].float().norm(dim=1).max() < 0.51


@pytest.mark.parametrize("native", [(), ("bf16",)])
def test_no_route_narrows_the_sizes_that_a_graph_allows(monkeypatch, native):
    pretend_native(monkeypatch, *native)
    monkeypatch.setattr(routes, "MIN_MULTIPLICATIONS", 2**20)
    torch.compiler.reset()

    def attend(self, x):
        return F.scaled_dot_product_attention(*self.qkv(x).unflatten(-1, (3, 4, 8)).permute(2, 0, 3, 1, 4))

    model = cpu_runtime("bf16").prepare(Call(attend, qkv=nn.Linear(32, 96)))
    x = torch.randn(2, 80, 32)
    torch._dynamo.mark_dynamic(x, 1, min=2, max=2**20)
    assert relative_error(torch.compile(model, backend="aot_eager", fullgraph=True)(x), model(x)) < 2**-7


def test_no_gradient_stays_none_and_does_not_become_zeros():
    class Stop(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: None)

    model = cpu_runtime("bf16").prepare(Model())
    Stop.apply(model(TOKENS)).sum().backward()
    assert [parameter.grad for parameter in model.parameters()] == [None] * 5


def test_it_can_be_traced_symbolically():
    model = Model()
    with cpu_runtime("bf16").autocast():
        traced = torch.fx.symbolic_trace(model)
    assert torch.equal(traced(TOKENS), model(TOKENS))


def test_its_operations_are_counted():
    model = cpu_runtime("bf16").prepare(Model())
    with FlopCounterMode(display=False) as counter:
        model(TOKENS).sum().backward()
    assert counter.get_total_flops() == 3 * 2 * 8 * 16 * (16 + 10)


def test_a_lazily_negated_operand_keeps_its_sign(monkeypatch):
    monkeypatch.setattr(routes, "MIN_WEIGHTS", 0)
    ones = torch.ones(3, 3, dtype=torch.bfloat16)
    with torch.no_grad(), cpu_runtime("bf16").autocast():
        assert F.linear(ones, ones, torch._neg_view(ones[0])).unique().item() == 2


def test_the_doctor_sees_an_underflow_inside_the_matmul():
    layer = cpu_runtime("fp16").prepare(nn.Linear(16, 64, bias=False))
    nn.init.normal_(layer.weight, std=1e-5)
    with mezzo.diagnose() as report, torch.no_grad():
        for _ in range(4):
            layer(torch.randn(32, 16) * 1e-4)
    assert [finding.kind for finding in report.faults] == ["underflow"]
