"""The kernel's numbers, against float64."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from mezzo.kernels.cpu import attention
from mezzo.kernels.reference import attention as reference

# B batch, H heads, L queries, S keys, E head size.

builtin = F.scaled_dot_product_attention
needs_kernel = pytest.mark.skipif(not attention.supported(), reason="needs AVX2, without AMX")

# Rounding to bf16 moves a value by at most this fraction. A result is rounded twice: as weights, and at last.
ROUNDING = 2**-8


def draw(*shapes):
    return [torch.randn(shape).bfloat16() for shape in shapes]


def run(function, operands, grad_output, *arguments, dtype=torch.bfloat16, **options):
    """The output and the three gradients."""
    operands = [x.detach().to(dtype).requires_grad_() for x in operands]
    output = function(*operands, *arguments, **options)
    return output, *torch.autograd.grad(output, operands, grad_output.to(dtype))


def in_float64(query, key, value, mask=None, **options):
    return builtin(query, key, value, mask if mask is None or mask.dtype == torch.bool else mask.double(), **options)


def assert_rounded(results, exact_results):
    for result, exact in zip(results, exact_results, strict=True):
        assert result.shape == exact.shape
        # The second term is fp32's rounding, which is all there is where a gradient cancels to zero.
        assert (result - exact).norm() <= 2 * ROUNDING * exact.norm() + 1e-5 * math.sqrt(exact.numel())


def assert_matches_float64(operands, grad_output, *mask, **options):
    exact = run(in_float64, operands, grad_output, *mask, dtype=torch.float64, **options)
    assert_rounded(run(attention.attend, operands, grad_output, *mask, **options), exact)


def amid_nan(values, order):
    """The same values with their axes stored in `order`, and NaN wherever a stray read would land."""
    stored = values.permute(order)
    frame = stored.new_full([size + 2 for size in stored.shape], math.nan)
    inside = frame[1:-1, 1:-1, 1:-1, 1:-1].copy_(stored)
    return inside.permute([order.index(axis) for axis in range(4)])


@st.composite
def calls(draw_from):
    def size(*edges):
        return draw_from(st.one_of(st.sampled_from(edges), st.integers(2, edges[-1])))

    torch.manual_seed(draw_from(st.integers(0, 999)))
    batch, key_heads, group = (draw_from(st.integers(1, 3)) for _ in range(3))
    queries, keys = (size(1, 31, 32, 33, 64, 65, 150) for _ in range(2))
    key_size, value_size = (size(7, 32, 33, 64, 80) for _ in range(2))
    heads = key_heads * group
    tensors = draw(
        (batch, heads, queries, key_size),
        (batch, key_heads, keys, key_size),
        (batch, key_heads, keys, value_size),
        (batch, heads, queries, value_size),
    )
    orders = st.sampled_from([(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3), (0, 1, 3, 2)])
    *operands, grad_output = (amid_nan(x, draw_from(orders)) for x in tensors)
    scale = draw_from(st.sampled_from([key_size**-0.5, -0.1, 0.0]))
    return operands, grad_output, scale


@st.composite
def masks(draw_from, operands):
    full_shape = (*operands[0].shape[:3], operands[1].size(2))
    shape = [size if draw_from(st.booleans()) else 1 for size in full_shape][draw_from(st.integers(0, 2)) :]
    visible = torch.rand(shape) < 0.7
    dtype = draw_from(st.sampled_from([torch.bool, torch.bfloat16, torch.float32]))
    mask = visible if dtype == torch.bool else (torch.randn(shape) + visible.log()).to(dtype)
    return mask.mT.contiguous().mT if draw_from(st.booleans()) else mask


@given(calls(), st.data())
def test_reference_is_pytorchs_attention(call, data):
    operands, grad_output, scale = call
    is_causal = data.draw(st.booleans())
    mask = None if is_causal else data.draw(masks(operands))
    options = {"is_causal": is_causal, "scale": scale, "dtype": torch.float64}
    torch.testing.assert_close(
        run(reference.attention, operands, grad_output, mask, None, 0.0, **options),
        run(in_float64, operands, grad_output, mask, enable_gqa=True, **options),
    )


def test_dropout_is_unbiased_and_independent():
    shape = torch.Size((4, 4, 128, 128))
    dropout_p = 0.3
    centred, other = (
        (reference.kept(shape, reference.draw_seed(), dropout_p).float() - 0.7) / math.sqrt(0.3 * 0.7) for _ in range(2)
    )
    neighbours = [centred.roll(1, axis) for axis in range(4)]
    corners = neighbours[2] * neighbours[3] * centred.roll((1, 1), (2, 3))
    for factor in (1, other, corners, *neighbours):
        assert (centred * factor).mean().abs() < 4 / math.sqrt(shape.numel())


@needs_kernel
class TestKernel:
    @given(calls(), st.booleans())
    def test_any_shape_and_layout(self, call, is_causal):
        operands, grad_output, scale = call
        assert_matches_float64(operands, grad_output, is_causal=is_causal, scale=scale, enable_gqa=True)

    @given(calls(), st.data())
    def test_any_mask(self, call, data):
        operands, grad_output, scale = call
        assert_matches_float64(operands, grad_output, data.draw(masks(operands)), scale=scale, enable_gqa=True)

    @given(calls(), st.booleans(), st.sampled_from([0.1, 0.5, 0.9]))
    def test_dropout_follows_the_reference(self, call, is_causal, dropout_p):
        operands, grad_output, scale = call
        options = {"dropout_p": dropout_p, "is_causal": is_causal, "scale": scale}
        with torch.random.fork_rng(devices=[]):
            seed = reference.draw_seed()
        exact = run(reference.attention, operands, grad_output, None, seed, dtype=torch.float64, **options)
        assert_rounded(run(attention.attend, operands, grad_output, enable_gqa=True, **options), exact)

    @pytest.mark.parametrize("spread", [0.1, 1, 8, 64])
    @pytest.mark.parametrize("offset", [0, 8], ids=["centred", "offset"])
    @pytest.mark.parametrize("is_causal", [False, True])
    # PyTorch takes its fused kernel for equal sizes, and its more accurate fp32 route for unequal ones.
    @pytest.mark.parametrize("value_size", [64, 48], ids=["fused", "fp32"])
    def test_error_is_at_most_twice_pytorchs(self, spread, offset, is_causal, value_size):
        query, key, value, grad_output = draw(*[(2, 2, 200, 64)] * 2, *[(2, 2, 200, value_size)] * 2)
        call = ((query * spread, key + offset, value + offset), grad_output)
        exact = run(builtin, *call, is_causal=is_causal, dtype=torch.float64)
        ours, theirs = (run(f, *call, is_causal=is_causal) for f in (attention.attend, builtin))
        for our, their, truth in zip(ours, theirs, exact, strict=True):
            assert (our - truth).norm() <= 2 * (their - truth).norm()

    def test_many_keys(self):
        query, key, value, grad_output = draw((1, 1, 40, 16), (1, 1, 20_000, 16), (1, 1, 20_000, 16), (1, 1, 40, 16))
        assert_matches_float64((query, key, value), grad_output)

    def test_three_axes(self):
        *operands, grad_output = draw((6, 40, 16), (3, 50, 16), (3, 50, 16), (6, 40, 16))
        assert_matches_float64(operands, grad_output, torch.rand(6, 1, 50) < 0.5, enable_gqa=True)

    def test_expanded_operands(self):
        query, key, grad_output = draw((2, 3, 40, 16), (1, 1, 40, 16), ())
        assert_matches_float64((query, key.expand_as(query), key.expand_as(query)), grad_output.expand_as(query))

    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
    def test_a_row_of_lowest_values_attends_evenly(self, dtype):
        *operands, grad_output = draw(*[(1, 2, 45, 16)] * 4)
        mask_LS = torch.full((45, 45), torch.finfo(dtype).min, dtype=dtype).triu()
        # PyTorch's fused backward loses the row's total beside so large a maximum, even in float64.
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            assert_matches_float64(operands, grad_output, mask_LS)

    def test_a_fully_masked_row_gives_zeros(self):
        *operands, grad_output = draw(*[(1, 2, 45, 16)] * 4)
        output, grad_query, *others = run(attention.attend, operands, grad_output, torch.ones(45, 45).tril(-1) > 0)
        assert not output[:, :, 0].any()
        assert not grad_query[:, :, 0].any()
        assert all(x.isfinite().all() for x in (output, grad_query, *others))

    @pytest.mark.parametrize("fault", [math.nan, math.inf, -math.inf])
    @pytest.mark.parametrize("position", range(5), ids=["query", "key", "value", "grad_output", "mask"])
    @pytest.mark.parametrize("dropout_p", [0.0, 0.5])
    def test_non_finite_values_show_where_the_reference_shows_them(self, fault, position, dropout_p):
        tensors = draw(*[(1, 2, 45, 16)] * 4, (1, 2, 45, 45))
        tensors[position][0, 1, 37, 5] = fault
        call = (tensors[:3], *tensors[3:])
        with torch.random.fork_rng(devices=[]):
            seed = reference.draw_seed()
        expected = run(reference.attention, *call, seed, dropout_p, False, 0.25)
        for result, truth in zip(run(attention.attend, *call, dropout_p), expected, strict=True):
            assert not result[~truth.isfinite()].isfinite().any()
            assert result[:, 0].isfinite().all()

    @pytest.mark.parametrize("dropout_p", [0.0, 0.2])
    def test_second_derivatives(self, dropout_p):
        def penalty_gradients(function, tensors):
            query, shared = (x.requires_grad_() for x in tensors)
            output = function(query, shared, shared)
            gradients = torch.autograd.grad(output.square().sum(), (query, shared), create_graph=True)
            return torch.autograd.grad(sum(x.square().sum() for x in gradients), (query, shared))

        tensors = draw(*[(2, 2, 40, 16)] * 2)
        with torch.random.fork_rng(devices=[]):
            seed = reference.draw_seed()
        exact = penalty_gradients(
            lambda *x: reference.attention(*x, None, seed, dropout_p, True, 0.25),
            [x.double() for x in tensors],
        )
        with torch.autocast("cpu"):
            results = penalty_gradients(lambda *x: attention.attend(*x, None, dropout_p, True), tensors)
        for result, truth in zip(results, exact, strict=True):
            # The output, its gradient and the first derivatives are each rounded on the way.
            assert (result - truth).norm() <= 4 * ROUNDING * truth.norm()
