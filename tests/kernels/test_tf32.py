import math

import torch
from hypothesis import given
from hypothesis import strategies as st

from mezzo.kernels.reference.tf32 import round_to_tf32
from tests.support import cpu_runtime, relative_error


@given(st.floats(2.0**-120, 2.0**120, width=32), st.sampled_from([-1, 1]))
def test_rounding_keeps_eleven_significant_bits(size, sign):
    fraction, exponent = math.frexp(size)
    expected = sign * math.ldexp(math.floor(fraction * 2**11 + 0.5), exponent - 11)
    assert round_to_tf32(torch.tensor(sign * size)).item() == expected


def test_nan_and_infinity_survive():
    values = torch.tensor([0x7FFFFFFF, -1, 0x7F800000], dtype=torch.int32).view(torch.float32)
    assert str(round_to_tf32(values).tolist()) == "[nan, nan, inf]"


def test_forward_and_backward_multiply_rounded_operands():
    a, b, grad = (torch.randn(16, 16, requires_grad=True) for _ in range(3))
    with cpu_runtime("tf32").autocast():
        output = a @ b
    output.backward(grad)
    rounded_a, rounded_b, rounded_grad = (round_to_tf32(t.detach()).double() for t in (a, b, grad))
    assert relative_error(output, rounded_a @ rounded_b) < 1e-6 < relative_error(output, a @ b) / 50
    assert relative_error(a.grad, rounded_grad @ rounded_b.T) < 1e-6


def test_torch_func_rounds_where_autograd_does():
    a, b, grad = torch.randn(3, 16, 16)
    multiply = cpu_runtime("tf32").autocast()(lambda a: a @ b)
    output, pull_back = torch.func.vjp(multiply, a)
    expected = multiply(a.requires_grad_())
    assert torch.equal(output, expected)
    assert torch.equal(*pull_back(grad), *torch.autograd.grad(expected, a, grad))


def test_what_is_only_added_is_not_rounded():
    x = torch.zeros(1, 2, 2)
    bias = torch.tensor([1000.2, torch.finfo(torch.float32).min])
    with cpu_runtime("tf32").autocast():
        sums = torch.baddbmm(bias, x, x), torch.nn.functional.linear(x, x[0], bias=bias)
    assert [torch.equal(total[0, 0], bias) for total in sums] == [True, True]
