import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.attention import SDPBackend, sdpa_kernel

from mezzo.kernels.reference import widened
from tests.support import HALF_DTYPES, OpLog, cpu_runtime, derivatives, pretend_native, relative_error

CASES = {
    "linear": (F.linear, [(3, 5, 16), (8, 16), (8,)]),
    "addmm": (torch.addmm, [(8,), (5, 16), (16, 8)]),
    "transposed": (lambda a, b: a.mT @ b.mT, [(2, 16, 5), (8, 16)]),
    "einsum": (lambda a, b: torch.einsum("bij,bkj->bik", a, b), [(2, 5, 16), (2, 7, 16)]),
    "conv2d": (lambda x, w: F.conv2d(x, w, padding=1, groups=2), [(2, 4, 6, 6), (6, 2, 3, 3)]),
    "conv_transpose1d": (F.conv_transpose1d, [(2, 4, 6), (4, 3, 3), (3,)]),
    "attention": (lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True), [(2, 9, 8)] * 3),
}


@pytest.fixture
def without_16_bit_hardware(monkeypatch, routes_small_matmuls):
    pretend_native(monkeypatch)


@pytest.mark.usefixtures("without_16_bit_hardware")
@pytest.mark.parametrize(("precision", "dtype"), HALF_DTYPES.items())
@pytest.mark.parametrize("case", CASES)
def test_values_and_two_derivatives_match_float64_with_every_kernel_in_fp32(case, precision, dtype):
    op, shapes = CASES[case]
    operands = [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]
    with sdpa_kernel(SDPBackend.MATH):  # PyTorch's fused attention has no second derivative.
        with OpLog() as log:
            found = derivatives(cpu_runtime(precision).autocast()(op), operands)
        exact = derivatives(op, [operand.detach().double().requires_grad_() for operand in operands])
    assert set(log.matmuls) == {torch.float32}
    assert {tensor.dtype for tensor in found} == {dtype}
    assert max(map(relative_error, found, exact)) < 2 * torch.finfo(dtype).eps


@given(*[st.integers(1, 40)] * 3, st.sampled_from(list(HALF_DTYPES.values())), st.booleans())
def test_a_matmul_is_rounded_once(rows, inner, columns, dtype, transposed):
    generator = torch.Generator().manual_seed(rows)
    a, b = (torch.randn(shape, generator=generator).to(dtype) for shape in ((rows, inner), (inner, columns)))
    b = b.T.contiguous().T if transposed else b
    exact = a.double() @ b.double()
    error = (widened.matmul(torch.mm, (a, b), {}, dtype).double() - exact).abs()
    # Half an ulp, plus the fp32 sum's own error.
    assert (error <= exact.abs() * torch.finfo(dtype).eps / 2 + 1e-5).all()


@pytest.mark.usefixtures("without_16_bit_hardware")
def test_fp16_overflows_as_it_would_on_a_tensor_core():
    with cpu_runtime("fp16").autocast():
        assert (torch.full((4, 4), 200.0) @ torch.full((4, 4), 200.0).half()).isinf().all()


def test_the_fp32_copies_are_not_kept_for_backward():
    copies = []

    def op(*operands):
        copies.extend(StorageWeakRef(operand.untyped_storage()) for operand in operands)
        return F.linear(*operands)

    x, weight = (torch.randn(shape).bfloat16().requires_grad_() for shape in ((2, 4, 8), (8, 8)))
    output = widened.matmul(op, (x, weight), {}, torch.bfloat16)
    assert [copy.expired() for copy in copies] == [True, True]
    with torch.no_grad():
        x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


@pytest.mark.usefixtures("without_16_bit_hardware")
def test_one_token_takes_the_native_kernel_only_in_inference():
    model = cpu_runtime("bf16").prepare(nn.Linear(64, 64))
    with OpLog() as log:
        with torch.no_grad():
            model(torch.randn(1, 1, 64)), model(torch.randn(1, 9, 64))
        model(torch.randn(1, 1, 64))
    assert log.matmuls == [torch.bfloat16, torch.float32, torch.float32]


@pytest.mark.usefixtures("without_16_bit_hardware")
@pytest.mark.parametrize("precision", ["tf32", "bf16"])
def test_per_sample_gradients_work(precision):
    model = cpu_runtime(precision).prepare(nn.Linear(8, 3))
    x = torch.randn(5, 4, 8)
    gradient = torch.func.grad(lambda weight, x: torch.func.functional_call(model, {"weight": weight}, x).sum())
    found = torch.vmap(gradient, in_dims=(None, 0))(model.weight.detach(), x)
    assert relative_error(found, x.sum(1, keepdim=True).expand(5, 3, 8)) < 2**-7


def test_tf32_rounds_under_a_transform_as_it_does_outside():
    model = cpu_runtime("tf32").prepare(nn.Linear(8, 8, bias=False))
    nn.init.eye_(model.weight)
    edges = torch.tensor([0, 1 + 2**-11, -1 - 2**-11, 2 - 2**-23, 2**-130])
    x = torch.cat([100 * torch.randn(4091), edges]).view(-1, 8)
    assert torch.equal(torch.func.vjp(model, x)[0], model(x))
    assert not torch.equal(model(x), x)
