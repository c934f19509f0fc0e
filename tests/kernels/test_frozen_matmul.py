"""The kernels that read a packed matrix. Small integers times powers of two add up exactly, in any order."""

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from mezzo.kernels import frozen
from mezzo.kernels.cpu import eligibility, simd
from mezzo.kernels.cpu.frozen import launch
from mezzo.kernels.reference import frozen as reference
from mezzo.kernels.reference import tiled
from tests.support import integers, relative_error

needs_vectors = pytest.mark.skipif(not eligibility.has_vectors(), reason="needs AVX2")

# Each pair compiles kernels of its own, so fp16 and fp32 take one width each.
FORMATS = [(8, torch.bfloat16), (4, torch.bfloat16), (4, torch.float16), (8, torch.float32)]
ANY_FORMAT = st.sampled_from(FORMATS)


def exact_parts(rows, columns, bits):
    """Every code occurs, in the padding too."""
    blocks = -(-columns // reference.BLOCK)
    codes = torch.randint(256, (rows, blocks * reference.BLOCK * bits // 8), dtype=torch.uint8)
    scales = 2.0 ** torch.randint(-3, 0, (rows, blocks)) * (torch.randint(2, (rows, blocks)) * 2 - 1)
    return codes.view(reference.CODE_DTYPES[bits]), scales.bfloat16()


def assert_exact(rows, inner, columns, bits, dtype, has_bias=True):
    parts = exact_parts(columns, inner, bits)
    inputs = integers(rows, inner, dtype=dtype)
    bias = integers(columns, 2, dtype=dtype)[:, 0] if has_bias else None
    grad = integers(columns, rows, dtype=dtype).T
    assert torch.equal(frozen.linear(inputs, *parts, bias), reference.linear(inputs, *parts, bias))
    assert torch.equal(frozen.matmul(grad, *parts, inner), reference.matmul(grad, *parts, inner))


@given(st.integers(1, 40), st.integers(1, 700), st.integers(1, 300), ANY_FORMAT, st.booleans())
@example(530, 1700, 70, (4, torch.bfloat16), True)
@example(30, 900, 1700, (8, torch.bfloat16), False)
@example(30, 900, 1700, (4, torch.float16), True)
@example(3, 20_001, 9, (4, torch.bfloat16), True)
def test_any_shape_gives_the_references_bits(rows, inner, columns, format, has_bias):
    assert_exact(rows, inner, columns, *format, has_bias)


@given(st.lists(st.integers(1, 40), max_size=2), st.integers(1, 200), ANY_FORMAT)
def test_unpacking_rounds_as_the_reference_does_whatever_the_scales(leading, columns, format):
    bits, dtype = format
    codes, scales = (part.view(*leading, -1) for part in exact_parts(torch.Size(leading).numel(), columns, bits))
    scales = torch.randint(-(2**15), 2**15, scales.shape, dtype=torch.int16).view(torch.bfloat16)
    found = frozen.unpack(codes, scales, columns, dtype)
    assert found.is_contiguous()
    torch.testing.assert_close(found, reference.unpack(codes, scales, columns, dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize(("bits", "dtype"), FORMATS)
def test_results_are_close_to_float64_and_alike_on_any_number_of_threads(rows, bits, dtype):
    parts = reference.pack(torch.randn(700, 1000), bits)
    inputs = torch.randn(rows, 1000).to(dtype)
    grad = torch.randn(rows, 700).to(dtype)
    matrix = reference.unpack(*parts, 1000, torch.float64)
    found = []
    before = torch.get_num_threads()
    for threads in (1, 3):
        torch.set_num_threads(threads)
        found.append((frozen.linear(inputs, *parts, None), frozen.matmul(grad, *parts, 1000)))
    torch.set_num_threads(before)
    tolerance = max(torch.finfo(dtype).eps, 1e-6)
    assert relative_error(found[0][0], inputs.double() @ matrix.T) < tolerance
    assert relative_error(found[0][1], grad.double() @ matrix) < tolerance
    if launch.multiply(grad, *parts, None, 1000) is not None:  # PyTorch's own kernels make no such promise.
        assert all(map(torch.equal, *found))


@needs_vectors
@pytest.mark.skipif(simd.vector_width() == 8, reason="the other tests run these kernels")
def test_the_kernels_for_avx2_give_the_same_bits(monkeypatch):
    monkeypatch.setattr(simd, "vector_width", lambda: 8)
    monkeypatch.setattr(launch, "multiplies_pairs", lambda: False)
    monkeypatch.setattr(launch, "_plan", launch._plan.__wrapped__)
    monkeypatch.setattr(launch, "emitted", launch.emitted.__wrapped__)
    for bits in (8, 4):
        parts = exact_parts(75, 150, bits)
        inputs = integers(3, 150, dtype=torch.bfloat16)
        assert torch.equal(launch.multiply(inputs, *parts, None, None), reference.linear(inputs, *parts, None))


@pytest.mark.parametrize(("bits", "dtype"), FORMATS)
def test_without_the_kernels_only_a_tile_is_unpacked_at_a_time(bits, dtype, monkeypatch):
    parts = exact_parts(70, 200, bits)
    inputs = integers(2, 3, 200, dtype=dtype)
    bias = integers(70, dtype=dtype)
    grad = integers(2, 3, 70, dtype=dtype)
    expected = [
        reference.linear(inputs, *parts, bias),
        reference.matmul(grad, *parts, 200),
        reference.unpack(*parts, 200, dtype),
    ]
    sizes = []
    unpack = reference.unpack
    monkeypatch.setattr(frozen, "has_vectors", lambda: False)
    monkeypatch.setattr(tiled, "TILE", 5000)
    monkeypatch.setattr(reference, "unpack", lambda *args: sizes.append(args[1].numel()) or unpack(*args))
    found = frozen.linear(inputs, *parts, bias), frozen.matmul(grad, *parts, 200), frozen.unpack(*parts, 200, dtype)
    assert all(map(torch.equal, found, expected))
    assert max(sizes) * reference.BLOCK <= 5000 * 224 / 200


@pytest.mark.parametrize("rows", [3, 30])
def test_a_value_that_is_not_finite_stays_in_its_row_or_column(rows):
    codes, scales = exact_parts(40, 160, 4)
    inputs = integers(rows, 160, dtype=torch.bfloat16)
    inputs[1, 100] = torch.inf
    scales[7, 0] = torch.nan
    expected = reference.linear(inputs, codes, scales, None)
    torch.testing.assert_close(frozen.linear(inputs, codes, scales, None), expected, rtol=0, atol=0, equal_nan=True)


def test_empty_batches_and_parts_with_gaps():
    codes, scales = (part[::2] for part in exact_parts(20, 130, 4))
    for shape in [(0, 130), (130,), (2, 0, 130), (2, 2, 130)]:
        inputs = integers(*shape, dtype=torch.bfloat16)
        found = frozen.linear(inputs, codes, scales, None)
        assert torch.equal(found, reference.linear(inputs, codes, scales, None))
        assert frozen.matmul(found, codes, scales, 130).shape == shape


@pytest.mark.parametrize("rows", [1, 30])
@pytest.mark.parametrize("inner", [96, 129, 256])
def test_inputs_of_the_wrong_width_are_refused(rows, inner):
    parts = exact_parts(8, 128, 4)
    inputs = torch.ones(rows, inner, dtype=torch.bfloat16)
    with pytest.raises(RuntimeError):
        frozen.linear(inputs, *parts, None)
    with pytest.raises(RuntimeError):
        frozen.matmul(inputs, *parts, 128)
