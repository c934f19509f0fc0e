"""Splitting, stochastic rounding and 8-bit packing, through the CPU kernel, the batched route and the reference."""

import hashlib
import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode

from mezzo.kernels import steps
from mezzo.kernels.cpu import steps as cpu_steps
from mezzo.kernels.steps import Key, batched, plain

KEY = Key(seed=1, step=2, parameter=3)
BF16_MAX = torch.finfo(torch.bfloat16).max
FP32_MAX = torch.finfo(torch.float32).max
NANS = torch.tensor([0x7F800001, 0x7FC00000, 0x7FFFFFFF, -1, -0x7FFFFF], dtype=torch.int32).view(torch.float32)


def use_reference(monkeypatch):
    monkeypatch.setattr(cpu_steps, "run", plain.run)


@pytest.fixture(params=["kernel", "batched", "reference"])
def route(request, monkeypatch):
    if request.param == "batched":
        monkeypatch.setattr(cpu_steps, "run", batched.run)
    if request.param == "reference":
        use_reference(monkeypatch)


def bits(tensor):
    return tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[tensor.element_size()])


def every_bf16_with(low_halves):
    """Every high half that makes a number, with each of these low halves."""
    high = torch.arange(-(2**15), 2**15, dtype=torch.int32) << 16
    values = (high[:, None] | torch.tensor(low_halves, dtype=torch.int32)).view(torch.float32).flatten()
    return values[~values.isnan()]


def repacked(values, signed, key=KEY):
    return steps.unpack(steps.pack(values, signed, key, 1), signed)


def test_splitting_loses_no_bit_and_gives_the_nearest_bf16(route):
    values = every_bf16_with([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    weight, remainder = steps.split(values)
    assert torch.equal(bits(steps.join(weight, remainder)), bits(values))
    is_tie = (bits(values) & 0xFFFF) == 0x8000
    assert torch.equal(weight[~is_tie], values[~is_tie].bfloat16())
    assert (weight[is_tie].abs() > values[is_tie].abs()).all()


@pytest.mark.parametrize("stale", [-(2**15), -1, 2**15 - 1])
def test_a_stale_remainder_moves_a_weight_by_at_most_half_a_step(route, stale):
    weight = every_bf16_with([0]).bfloat16()
    weight = weight[weight.isfinite()]
    joined = steps.join(weight, torch.full_like(weight, stale, dtype=torch.int16))
    torch.testing.assert_close(joined.double(), weight.double(), rtol=2**-8, atol=2**-134)


@pytest.mark.parametrize(
    "convert",
    [
        lambda values: steps.split(values)[0],
        lambda values: steps.join(*steps.split(values)),
        lambda values: steps.round_stochastically(values, KEY, 0),
        lambda values: repacked(values, signed=True),
        lambda values: repacked(values, signed=False),
    ],
)
def test_nan_and_infinity_survive_and_do_not_spread(route, convert):
    values = torch.cat([NANS, torch.tensor([math.inf, 1.0, 0.0])]).repeat(100)
    converted = convert(values)
    assert torch.equal(converted.isnan(), values.isnan())
    assert torch.equal(converted.isposinf(), values.isposinf())


def test_finite_values_never_round_to_infinity(route):
    values = torch.tensor([FP32_MAX, -FP32_MAX, BF16_MAX * 1.001, 3e38, 1.0]).repeat(1000)
    assert values.bfloat16().isinf().any()
    assert steps.round_stochastically(values, KEY, 0).isfinite().all()
    assert all(repacked(values, signed).isfinite().all() for signed in (True, False))


def test_rounding_leaves_bf16_numbers_alone(route):
    values = every_bf16_with([0])
    assert torch.equal(bits(steps.round_stochastically(values, KEY, 0).float()), bits(values))


@pytest.mark.parametrize("excess", [2**-23, 2e-6, 2**-8, 2**-7 - 2**-23])
@pytest.mark.parametrize("sign", [1, -1])
def test_rounding_is_unbiased_down_to_the_last_bit(excess, sign):
    values = torch.full((2**22,), sign * (1 + excess))
    rounded = steps.round_stochastically(values, KEY, 0)
    up, down = ((rounded == sign * neighbour).sum().item() for neighbour in (1 + 2**-7, 1))
    chance = (abs(values[0].item()) - 1) * 2**7
    assert up + down == len(values)
    assert abs(up - chance * len(values)) < 4 * math.sqrt(len(values) * chance * (1 - chance))


def test_draws_are_uncorrelated_across_keys_streams_and_elements():
    halfway = torch.full((2**16,), 1 + 2**-8)
    sources = itertools.product([Key(0, 1, 2), Key(1, 1, 2), Key(0, 2, 2), Key(0, 1, 3), Key(0, 2, 1)], range(3))
    draws = torch.stack([steps.round_stochastically(halfway, *source) > 1 for source in sources]) * 2.0 - 1
    spectra = torch.fft.rfft(draws)
    # Every pair at every lag, in standard deviations. The largest of these 15 million is expected near 5.5.
    correlations = torch.fft.irfft(spectra[:, None] * spectra.conj()) / math.sqrt(len(halfway))
    correlations[:, :, 0].fill_diagonal_(0)
    assert correlations[~torch.eye(len(draws), dtype=torch.bool)].abs().max() < 6.5
    assert correlations[:, :, :4096].abs().max() < 6.5
    # Within one draw, elements a multiple of 8192 apart can correlate by a few percent, as the hash has two rounds.
    assert correlations.abs().max() / math.sqrt(len(halfway)) < 0.05


def test_rounding_follows_row_major_order_and_leaves_the_random_state_alone(route):
    values = torch.randn(37, 21).t()
    state = torch.get_rng_state()
    rounded = steps.round_stochastically(values, KEY, 0)
    assert torch.equal(rounded, steps.round_stochastically(values.flatten(), KEY, 0).view(21, 37))
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("signed", [True, False])
@pytest.mark.parametrize("outlier", [1, 1e4, 1e8])
def test_packing_is_unbiased_beside_an_outlier(signed, outlier):
    block = (torch.rand(128) + 0.5) * (torch.randn(128).sign() if signed else 1)
    block[0] *= outlier if signed else outlier**2
    ratios = repacked(block.repeat(4096, 1), signed).double() / block
    gap = 2**-6 if outlier == 1 else 2**-2
    assert (ratios - 1).abs().max() < gap
    assert (ratios.mean(0) - 1).abs().max() < 4 * (gap / 2) / math.sqrt(len(ratios))


def test_beyond_a_blocks_range_second_moments_rise_and_first_moments_vanish(route):
    values = torch.tensor([1e10, 1e-12, 1e-44, 0])
    unsigned = repacked(values, signed=False)
    assert (unsigned[1:3] > values[1:3]).all()
    assert unsigned[3] == 0
    assert not repacked(values, signed=True)[1:].any()
    assert repacked(torch.full((128,), 1e-44), signed=False).all()


def test_the_stored_layout(route):
    codes = torch.zeros(130, dtype=torch.uint8)
    codes[[0, 1, 128, 129]] = torch.tensor([1, 0x81, 4, 0xFF], dtype=torch.uint8)
    packed = steps.Packed(codes, torch.tensor([[0x3F7F, 0], [(0x3F80 >> 5) - 1, 5]], dtype=torch.int16))
    assert steps.unpack(packed, signed=True)[[0, 1, 2, 128, 129]].tolist() == [1, -1, 0, 1.75, -1.5 * 2**31]
    assert steps.unpack(packed, signed=False)[[0, 1, 2, 128, 129]].tolist() == [1, 2, 0, 1.75, 1.5 * 2**63]


def test_the_random_bits_stay_the_same_so_that_saved_runs_resume_exactly(route):
    values = torch.arange(1, 1000) * 0.1
    tensors = (steps.round_stochastically(values, KEY, 0), *steps.pack(values, False, KEY, 2).parts)
    assert hashlib.sha256(b"".join(bits(t).numpy().tobytes() for t in tensors)).hexdigest()[:16] == "39ce32a8f2ef127e"


@st.composite
def awkward_values(draw):
    size = draw(st.sampled_from([0, 1, 2, 127, 128, 129, 1000, 16385]))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**32)))
    octaves = draw(st.sampled_from([0.1, 1, 3, 10, 40]))
    centre = draw(st.integers(-140, 127))
    signs, exponents = torch.randn(2, size, generator=generator)
    values = signs.sign() * (exponents * octaves + centre).exp2()
    return values.masked_fill(torch.rand(size, generator=generator) < draw(st.sampled_from([0, 0.5, 1])), 0)


keys = st.builds(Key, st.integers(-(2**63), 2**64), st.integers(0, 2**40), st.integers(0, 10**6))


@given(awkward_values(), keys, st.booleans())
def test_the_kernel_gives_the_bits_of_the_reference(values, key, signed):
    def convert():
        packed = steps.pack(values, signed, key, 2)
        return (
            *steps.split(values),
            steps.round_stochastically(values, key, 1),
            *packed.parts,
            steps.unpack(packed, signed),
        )

    results = convert()
    with pytest.MonkeyPatch.context() as monkeypatch:
        use_reference(monkeypatch)
        assert all(torch.equal(bits(a), bits(b)) for a, b in zip(results, convert(), strict=True))


@given(awkward_values(), keys, st.booleans())
def test_packing_what_was_unpacked_changes_no_value(values, key, signed):
    once = repacked(values, signed)
    assert torch.equal(repacked(once, signed, key), once)


@pytest.mark.parametrize("shape", [(), (0, 3), (5, 77)])
def test_packed_zeros(route, shape):
    packed = steps.packed_zeros(shape, "cpu")
    assert torch.equal(steps.unpack(packed, signed=True), torch.zeros(shape))
    assert packed.scales.nbytes == 4 * math.ceil(math.prod(shape) / 128)


def test_tensors_without_memory_are_converted_too():
    assert steps.split(torch.empty(2**20, 2**15, device="meta"))[1].shape == (2**20, 2**15)
    with FakeTensorMode():
        assert steps.pack(torch.empty(2**20, 2**15), True, KEY, 1).scales.shape == (2**28, 2)
