from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from mezzo.errors import MezzoError
from mezzo.kernels import frozen_on_gpu as routes
from mezzo.kernels.reference import frozen as reference

pytest.importorskip("triton")
from mezzo.kernels.triton import frozen as kernels

pytestmark = pytest.mark.triton

WIDTHS = st.sampled_from([4, 8])
DTYPES = st.sampled_from([torch.bfloat16, torch.float16, torch.float32])
COLUMNS = st.integers(1, 100) | st.sampled_from([1024, 1025, 2048, 2080])


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def packed(place, bits, *shape):
    """Codes and scales on the device, and their values on the CPU."""
    codes, scales = reference.pack(random(*shape), bits)
    return codes.to(place), scales.to(place), reference.unpack(codes, scales, shape[-1], torch.float64)


def assert_near(found, exact, dtype):
    assert (found.dtype, found.shape) == (dtype, exact.shape)
    tolerance = max(torch.finfo(dtype).eps / 2, 1e-5) * exact.abs().max()
    assert (found.cpu() - exact).abs().max() <= 1.01 * tolerance


@settings(max_examples=10)
@given(WIDTHS, DTYPES, st.lists(st.integers(1, 3), max_size=2), COLUMNS)
def test_unpacking_gives_the_references_bits(place, bits, dtype, leading, columns):
    codes, scales, exact = packed(place, bits, *leading, columns)
    assert torch.equal(routes.unpack(codes, scales, columns, dtype).cpu(), exact.to(dtype))


@settings(max_examples=10)
@given(WIDTHS, DTYPES, st.integers(1, routes.FEW_ROWS), st.integers(1, 6), COLUMNS, st.booleans())
def test_few_rows_are_rounded_once_and_unpack_nothing(place, bits, dtype, count, rows, columns, has_bias):
    codes, scales, matrix = packed(place, bits, rows, columns)
    inputs = random(columns, count).to(dtype).T
    bias = random(rows, 2).to(dtype)[:, 0] * has_bias
    with mock.patch.object(routes, "unpack", None):
        found = routes.linear(inputs.to(place), codes, scales, bias.to(place) if has_bias else None)
    assert_near(found, F.linear(inputs.double(), matrix, bias.double()), dtype)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("has_bias", [False, True])
def test_a_large_matrix_is_unpacked_a_tile_at_a_time(place, monkeypatch, bits, has_bias):
    sizes = []

    def unpack(values, codes, scales):  # Hundreds of programs would take the interpreter too long.
        sizes.append(values.numel())
        values.copy_(reference.unpack(codes, scales, values.size(1), values.dtype))

    monkeypatch.setattr(routes, "_kernel", lambda *variant: unpack)
    monkeypatch.setattr(routes, "TILE", 128 * 300)
    codes, scales, matrix = packed(place, bits, 290, 275)
    inputs, grads, bias = random(2, 3, 275), random(2, 3, 290), random(290) * has_bias
    found = routes.linear(inputs.to(place), codes, scales, bias.to(place) if has_bias else None)
    assert_near(found, F.linear(inputs.double(), matrix, bias.double()), torch.float32)
    assert_near(routes.matmul(grads.to(place), codes, scales, 275), grads.double() @ matrix, torch.float32)
    assert sizes == [128 * 275, 128 * 275, 34 * 275, 128 * 290, 128 * 290, 19 * 290]
    assert [routes.unpacked_values(6, 290, 275, is_linear) for is_linear in (True, False)] == [sizes[0], sizes[3]]


@pytest.mark.parametrize("bits", [4, 8])
def test_some_columns_of_a_matrix_and_codes_at_an_odd_address_unpack(place, bits):
    codes, scales, exact = packed(place, bits, 3, 128)
    found = routes.unpack(codes[:, 8 * bits :], scales[:, 2:], 64, torch.float32)
    assert torch.equal(found.cpu(), exact[:, 64:].float())
    shifted = torch.cat([codes[0, :1], codes.flatten()])[1:].view(codes.shape)
    assert torch.equal(routes.unpack(shifted, scales, 128, torch.float64).cpu(), exact)


@pytest.mark.parametrize("bits", [4, 8])
def test_a_nan_or_an_inf_reaches_its_own_row_alone(place, bits):
    codes, scales, _ = packed(place, bits, 2, 40)
    inputs = random(3, 40).bfloat16()
    inputs[1, 0] = torch.nan
    inputs[2, 0] = torch.inf
    finite = routes.linear(inputs.to(place), codes, scales, None).isfinite()
    assert finite.tolist() == [[True, True], [False, False], [False, False]]


def test_no_rows_give_no_results(place):
    codes, scales, _ = packed(place, 4, 2, 40)
    assert routes.linear(torch.ones(0, 40, device=place), codes, scales, None).shape == (0, 2)
    assert routes.unpack(codes[:0], scales[:0], 40, torch.float32).shape == (0, 40)


def test_operands_that_do_not_match_are_refused(place):
    codes, scales, _ = packed(place, 4, 2, 64)
    inputs = torch.ones(1, 64, device=place)
    for operands in (
        (inputs.repeat(1, 2), codes, scales, None),
        (inputs, codes, scales[:1], None),
        (inputs, codes, scales.half(), None),
        (inputs, codes, scales, inputs[0, :1]),
    ):
        with pytest.raises(RuntimeError, match=r"no packed matrix|bias of 2 values"):
            routes.linear(*operands)


@pytest.mark.parametrize("name", ["unpack", "linear"])
def test_a_wrong_kernel_is_refused_at_its_first_use(place, monkeypatch, name):
    sound = getattr(kernels, name)

    def wrong(results, *operands):
        sound(results, *operands)
        results[-1, -1] += 0.25

    monkeypatch.setattr(kernels, name, wrong)
    with pytest.raises(MezzoError, match=f"{name} of int4 in torch.bfloat16 disagrees with its reference: 1 of"):
        routes._kernel.__wrapped__(name, 4, torch.bfloat16, place)


@pytest.mark.real_gpu("CUDA graphs")
@pytest.mark.parametrize("count", [1, 64])
def test_a_graph_replays_a_layer_on_new_inputs(place, count):
    codes, scales, _ = packed(place, 4, 512, 4096)
    inputs = random(count, 4096).bfloat16().to(place)
    expected = routes.linear(inputs, codes, scales, None)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = routes.linear(inputs, codes, scales, None)
    inputs.mul_(2)
    graph.replay()
    assert torch.equal(found, 2 * expected)
