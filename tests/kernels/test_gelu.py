import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from mezzo.kernels.cpu import eligibility, gelu
from tests.support import HALF_DTYPES, OpLog, cpu_runtime, derivatives, relative_error

pytestmark = pytest.mark.skipif(not eligibility.has_vectors(), reason="needs AVX2")


@pytest.mark.parametrize("approximate", ["none", "tanh"])
@pytest.mark.parametrize(("precision", "dtype"), HALF_DTYPES.items())
def test_every_input_gives_pytorchs_bits_and_a_gradient_that_is_rounded_once(precision, dtype, approximate):
    every = torch.randperm(2**16).to(torch.int16).view(dtype).requires_grad_()
    grad = torch.randn(2**16).to(dtype)
    with OpLog() as log, cpu_runtime(precision).autocast():
        found = F.gelu(every, approximate=approximate)
    assert found.grad_fn.name().count("mezzo_gelu") == len(log.dtypes("gelu")) == 1
    torch.testing.assert_close(found, F.gelu(every, approximate=approximate), rtol=0, atol=0, equal_nan=True)
    exact = torch.ops.aten.gelu_backward(grad.double(), every.double(), approximate=approximate)
    # Outside the region, where no loss scale is applied.
    error = (torch.autograd.grad(gelu.attempt(every, approximate), every, grad)[0] - exact).abs()
    # Half an ulp, plus the fp32 slope's own error.
    assert (error <= exact.abs() * torch.finfo(dtype).eps / 2 + 1e-5)[every.abs() < 6e4].all()


@given(st.integers(1, 40), st.integers(1, 900), st.sampled_from(["whole", "half", "transposed", "repeated"]))
def test_any_size_and_layout_gives_pytorchs_values_and_strides(rows, columns, layout):
    whole = torch.randn(rows, 2 * columns, generator=torch.Generator().manual_seed(rows)).bfloat16().requires_grad_()
    x = {"whole": whole, "half": whole[:, columns:], "transposed": whole.T, "repeated": whole[:1].expand(3, -1)}[layout]
    with pytest.MonkeyPatch.context() as patch, cpu_runtime("bf16").autocast():
        patch.setattr(gelu, "MIN_ELEMENTS", 0)
        found = F.gelu(x)
    expected = F.gelu(x)
    assert found.is_contiguous() == expected.is_contiguous()
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x)[0] for y in (found, expected)))


def test_it_has_a_second_derivative():
    x = torch.randn(gelu.MIN_ELEMENTS).bfloat16().requires_grad_()
    found = derivatives(cpu_runtime("bf16").autocast()(F.gelu), [x])
    assert max(map(relative_error, found, derivatives(F.gelu, [x.detach().double().requires_grad_()]))) < 2**-6
