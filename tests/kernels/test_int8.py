import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mezzo.kernels import int8
from mezzo.kernels.reference import int8 as reference


def draws(size, dtype, seed=0, exponent=0):
    normal, spread = torch.randn(2, size, generator=torch.Generator().manual_seed(seed))
    largest = torch.finfo(dtype).max
    return (normal.double() * (3 * spread + exponent).double().exp2()).clamp(-largest, largest).to(dtype)


@given(st.integers(1, 40_000), st.sampled_from(reference.DTYPES), st.integers(0, 99), st.integers(-140, 127))
def test_the_operators_give_the_references_bits_at_any_size_and_magnitude(size, dtype, seed, exponent):
    values = draws(size + 1, dtype, seed, exponent)[1:]
    parts = int8.encode(values)
    expected = reference.encode(values)
    assert all(map(torch.equal, parts, expected))
    decoded = int8.decode(*parts, dtype)
    assert torch.equal(decoded, reference.decode(*expected, dtype))
    assert decoded.isfinite().all()
    assert torch.equal(decoded > 0, values > 0)
    assert not decoded[values == 0].any()


@pytest.mark.parametrize("dtype", reference.DTYPES)
def test_a_value_is_within_half_a_step_but_for_the_scales_own_rounding(dtype):
    blocks = draws(2**15, dtype).view(-1, 32)
    error = reference.decode(*reference.encode(blocks.flatten())).view(-1, 32).double() - blocks.double()
    steps = error / (blocks.double().abs().amax(1, keepdim=True) / 127)
    assert steps.abs().max() <= (0.5001 if dtype is torch.bfloat16 else 1)
    assert steps.mean().abs() < 0.01
    assert reference.INT8.nbytes(2**15) == 2**15 * 17 // 16


@pytest.mark.parametrize("fault", [torch.inf, -torch.inf, torch.nan])
def test_a_value_that_is_not_finite_stays_so_and_spoils_only_its_block(fault):
    values = torch.ones(96, dtype=torch.bfloat16)
    values[40] = fault
    assert int8.decode(*int8.encode(values), values.dtype).isnan().tolist() == [32 <= at < 64 for at in range(96)]


@pytest.mark.parametrize("dtype", reference.DTYPES)
def test_a_device_with_no_kernel_takes_the_reference_in_chunks(dtype, monkeypatch):
    monkeypatch.setattr(int8, "has_vectors", lambda: False)
    monkeypatch.setattr(int8, "_CHUNK", 4096)
    assert int8.compare_route(dtype, torch.device("cpu")) is None


def test_parts_that_do_not_belong_together_are_refused():
    codes, scales = int8.encode(torch.ones(64))
    with pytest.raises(ValueError, match="a bf16 scale for each 32"):
        int8.decode(codes, scales[:1], torch.float32)
    with pytest.raises(TypeError, match="float64"):
        int8.encode(torch.ones(64, dtype=torch.float64))


def test_the_fake_forms_agree_with_the_operators():
    checks = ("test_schema", "test_faketensor")
    values = torch.randn(5, 13).T
    torch.library.opcheck(int8.encode, (values,), test_utils=checks)
    torch.library.opcheck(int8.decode, (*int8.encode(values), torch.float16), test_utils=checks)
