"""Packing a frozen matrix: what the formats keep of it, and the CPU's search against the reference's."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from mezzo.kernels import frozen
from mezzo.kernels.reference import frozen as reference
from mezzo.kernels.reference.frozen import BLOCK, DIVISORS, LARGEST_CODE, LEAST_PEAK, LEVELS

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
widths = pytest.mark.parametrize("bits", [8, 4])
routes = pytest.mark.parametrize("pack", [frozen.pack, reference.pack], ids=["operator", "reference"])


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def student(*shape, seed=0):
    """With 5 degrees of freedom."""
    draws = normal(6, *shape, seed=seed)
    return draws[0] / draws[1:].square().mean(0).sqrt()


@st.composite
def matrices(draw):
    shape = *draw(st.lists(st.integers(1, 5), max_size=2)), draw(st.integers(1, 130))
    values = draw(st.sampled_from([normal, student]))(*shape, seed=draw(st.integers(0, 999)))
    if draw(st.booleans()):
        values = values.round()  # Zeros, ties between scales, and extremes of both signs.
    dtype = draw(st.sampled_from(DTYPES))
    exponent = draw(st.integers(-12, 8) if dtype is torch.float16 else st.integers(-90, 115))
    return (values * 2.0**exponent).to(dtype)


def values_of(parts, columns, dtype=torch.float32):
    return reference.unpack(*parts, columns, dtype)


def in_blocks(matrix):
    return F.pad(matrix.double(), (0, -matrix.size(-1) % BLOCK)).reshape(-1, BLOCK)


def assert_same_bits(found, expected):
    assert torch.equal(found[0].cpu(), expected[0])
    assert torch.equal(found[1].cpu().view(torch.int16), expected[1].view(torch.int16))


def least_errors(blocks, scales, bits):
    """In float64, each block's squared error at its nearest levels."""
    levels = torch.tensor(LEVELS if bits == 4 else range(-LARGEST_CODE, LARGEST_CODE + 1))
    return (blocks[:, :, None] - scales.double()[:, None, None] * levels).square().amin(2).sum(1)


@widths
@given(matrix=matrices())
def test_no_candidate_scale_and_no_other_codes_come_closer_in_float64(bits, matrix):
    blocks = in_blocks(matrix)
    errors = (in_blocks(values_of(frozen.pack(matrix, bits), matrix.size(-1))) - blocks).square().sum(1)
    extreme = blocks.amax(1).where(blocks.amax(1) >= -blocks.amin(1), blocks.amin(1))
    candidates = [(extreme.float() / divisor).bfloat16() for divisor in DIVISORS[bits]]
    least = torch.stack([least_errors(blocks, scales, bits) for scales in candidates]).amin(0)
    # The search knows a miss to 2**-16 of a step, as it computes in fp32.
    assert (errors.sqrt() <= least.sqrt() + extreme.abs() * 2**-20).all()


@widths
@given(matrix=matrices())
def test_the_cpu_kernel_gives_the_bits_of_the_reference(bits, matrix):
    assert_same_bits(frozen.pack(matrix, bits), reference.pack(matrix, bits))


@widths
@given(values=st.lists(st.floats(width=32), min_size=1, max_size=70))
def test_they_agree_on_any_floats(bits, values):
    matrix = torch.tensor([values])
    assert_same_bits(frozen.pack(matrix, bits), reference.pack(matrix, bits))


@widths
def test_they_agree_on_many_blocks_on_any_number_of_threads(bits):
    matrix = student(301, 1000).bfloat16()
    expected = reference.pack(matrix, bits)
    threads = torch.get_num_threads()
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            assert_same_bits(frozen.pack(matrix, bits), expected)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.gpu
@widths
def test_a_gpu_packs_to_the_bits_of_a_cpu(bits):
    matrix = student(64, 1000).bfloat16()
    assert_same_bits(frozen.pack(matrix.cuda(), bits), frozen.pack(matrix, bits))


@pytest.mark.parametrize(
    ("bits", "draw", "limit"), [(8, normal, 0.005), (8, student, 0.0063), (4, normal, 0.077), (4, student, 0.08)]
)
def test_the_relative_error_is_less_than_without_the_search(bits, draw, limit, monkeypatch):
    matrix = draw(256, 1024)
    searched = frozen.pack(matrix, bits)
    monkeypatch.setitem(DIVISORS, bits, (-LARGEST_CODE,))
    plain = reference.pack(matrix, bits)
    errors = [(values_of(parts, 1024).double() - matrix).norm() / matrix.norm() for parts in (searched, plain)]
    assert errors[0] < min(limit, 0.92 * errors[1])


def test_each_level_is_the_centroid_of_the_values_that_it_stands_for():
    """So a round of Lloyd's algorithm leaves them where they are."""
    blocks = student(20_000, BLOCK)
    codes, scales = frozen.pack(blocks, 4)
    levels = values_of((codes, torch.ones_like(scales)), BLOCK)
    scales = scales.double().expand_as(blocks)
    for level in LEVELS:
        members = levels == level
        centroid = (blocks * scales)[members].sum() / scales[members].square().sum()
        assert abs(centroid - level) < 1


@widths
@given(matrix=matrices())
def test_unpacked_values_pack_to_themselves(bits, matrix):
    values = values_of(frozen.pack(matrix, bits), matrix.size(-1))
    assert torch.equal(values_of(frozen.pack(values, bits), matrix.size(-1)), values)


@widths
@pytest.mark.parametrize("draw", [normal, student])
def test_unpacked_values_pack_to_their_codes(bits, draw):
    parts = frozen.pack(draw(256, 1024), bits)
    assert_same_bits(frozen.pack(values_of(parts, 1024), bits), parts)
    rounded, _ = frozen.pack(values_of(parts, 1024, torch.bfloat16), bits)
    assert (rounded != parts[0]).float().mean() < 0.01


@widths
@routes
@pytest.mark.parametrize("value", [torch.nan, -torch.nan, torch.inf, -torch.inf])
def test_a_value_that_is_not_finite_makes_its_block_nan_and_no_other(bits, pack, value):
    matrix = normal(2, 70)
    expected = values_of(pack(matrix, bits), 70)
    matrix[0, 40] = matrix[1, 69] = value
    expected[0, 32:64] = expected[1, 64:] = torch.nan
    torch.testing.assert_close(values_of(pack(matrix, bits), 70), expected, rtol=0, atol=0, equal_nan=True)


@widths
@routes
def test_zeros_stay_zeros_and_tiny_blocks_become_them(bits, pack):
    matrix = normal(4, 64).relu()
    matrix[1] = 0
    matrix[2] *= LEAST_PEAK / 8
    values = values_of(pack(matrix, bits), 64)
    assert (values[matrix == 0] == 0).all()
    assert (values[2] == 0).all()


@widths
@pytest.mark.parametrize("shape", [(40, 70), (3, 40, 70), (50, 2, 70), (1, 40, 70), (2, 1100)])
def test_chunks_are_small_and_do_not_change_the_result(bits, shape, monkeypatch):
    matrix = normal(*shape).mT.contiguous().mT
    expected = frozen.pack(matrix.contiguous(), bits)
    monkeypatch.setattr(reference, "CHUNK", 1000)
    sizes = []

    def search(blocks, bits):
        sizes.append(len(blocks))
        return reference.search(blocks, bits)

    assert_same_bits(reference.pack(matrix, bits, search), expected)
    assert max(sizes) <= max(1, 1000 // shape[-1]) * expected[1].size(-1)


@widths
@pytest.mark.parametrize("shape", [(0, 40), (3, 0)])
def test_an_empty_matrix(bits, shape):
    codes, scales = frozen.pack(torch.empty(shape), bits)
    assert (len(codes), len(scales), codes.numel(), scales.numel()) == (shape[0], shape[0], 0, 0)
