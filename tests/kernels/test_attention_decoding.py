"""Attention of a few queries on a CPU."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func

from mezzo.kernels.cpu import attention, eligibility
from mezzo.kernels.cpu.attention import decoding
from mezzo.kernels.reference import attention as reference
from tests.support import HALF_DTYPES, OpLog, cpu_runtime, pretend_native

pytestmark = pytest.mark.skipif(not eligibility.has_vectors(), reason="needs AVX2")

BF16 = torch.bfloat16
FP16 = torch.float16
MASKS = {
    "none": lambda batch, heads, queries, keys, dtype: None,
    "flags": lambda batch, heads, queries, keys, dtype: torch.rand(batch, 1, 1, keys) < 0.5,
    "flags, apart": lambda batch, heads, queries, keys, dtype: (torch.rand(queries, keys, 3) < 0.5)[..., 1],
    "whole heads": lambda batch, heads, queries, keys, dtype: torch.rand(heads, 1, 1) < 0.5,
    "numbers": lambda batch, heads, queries, keys, dtype: (40 * torch.randn(batch, heads, queries, keys)).to(dtype),
}


@pytest.fixture(autouse=True, scope="module")
def at_any_size():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(decoding, "MIN_KEY_VALUES", 0)
        yield


def operands(batch=2, key_heads=2, group=1, queries=1, keys=9, size=64, dtype=BF16):
    """Views, as a projection and a cache with room to spare give them."""
    query = torch.randn(batch, queries, 3, key_heads * group, size).to(dtype)[:, :, 1].transpose(1, 2)
    cache = torch.full((2, batch, keys + 2, key_heads, size + 1), torch.nan, dtype=dtype)
    return query, *cache[:, :, 1:-1, :, 1:].normal_().transpose(2, 3)


@torch.no_grad()
def assert_matches_float64(query, key, value, mask=None, scale=None):
    found = attention.decode(query, key, value, mask, scale=scale, enable_gqa=True)
    scale = query.size(-1) ** -0.5 if scale is None else scale
    exact = reference.attention(query.double(), key.double(), value.double(), mask, None, 0.0, False, scale)
    assert found.dtype is query.dtype
    torch.testing.assert_close(found.double(), exact, rtol=torch.finfo(query.dtype).eps / 2, atol=1e-4, equal_nan=True)
    return found


@given(
    st.tuples(st.integers(1, 3), st.integers(1, 3), st.integers(1, 3), st.integers(1, 4), st.integers(1, 300)),
    st.sampled_from([(64, BF16), (24, FP16), (80, BF16)]),
    st.sampled_from(list(MASKS)),
    st.sampled_from([None, 1, -0.3, 0.0]),
)
def test_any_shape_and_mask_is_rounded_once(shape, head, mask, scale):
    batch, key_heads, group, queries, keys = shape
    _, dtype = head
    torch.manual_seed(keys)
    mask = MASKS[mask](batch, key_heads * group, queries, keys, dtype)
    assert_matches_float64(*operands(*shape, *head), mask, scale)


@pytest.mark.parametrize("layout", [lambda query: query, torch.Tensor.contiguous], ids=["projected", "contiguous"])
def test_the_result_has_pytorchs_layout(layout):
    query, key, value = operands(queries=3)
    found = assert_matches_float64(layout(query), key, value)
    assert found.stride() == F.scaled_dot_product_attention(layout(query), key, value).stride()


@pytest.mark.parametrize("operand", range(3))
@pytest.mark.parametrize("number", [torch.nan, torch.inf, -torch.inf])
def test_what_is_not_finite_reaches_only_its_own_head(operand, number):
    inputs = operands()
    inputs[operand][0, 1, 0, 5] = number
    found = assert_matches_float64(*inputs, torch.arange(9)[None] > 0)
    assert found[1].isfinite().all()


def test_the_mean_of_the_largest_values_does_not_overflow():
    query, key, value = operands(keys=256)
    assert assert_matches_float64(query * 0, key, value.fill_(3e38)).isfinite().all()


DECLINED = {
    "five queries": lambda q, k, v: {"query": q.expand(-1, -1, 5, -1)},
    "causal": lambda q, k, v: {"is_causal": True},
    "dropout": lambda q, k, v: {"dropout_p": 0.1},
    "mixed dtypes": lambda q, k, v: {"key": k.half()},
    "a shorter value": lambda q, k, v: {"value": v[..., :8]},
    "columns apart": lambda q, k, v: {"key": k.mT.contiguous().mT},
    "groups not asked for": lambda q, k, v: {"key": k[:, :1], "value": v[:, :1]},
    "a mask in fp32": lambda q, k, v: {"attn_mask": torch.zeros(1, 9)},
    "a mask too short": lambda q, k, v: {"attn_mask": torch.ones(1, 8, dtype=torch.bool)},
}


@pytest.mark.parametrize("change", DECLINED.values(), ids=DECLINED)
def test_other_calls_are_left_to_pytorch(change):
    arguments = dict(zip(("query", "key", "value"), operands(), strict=True))
    assert attention.decode(**arguments) is None, "it has no backward"
    with torch.no_grad():
        assert attention.decode(**arguments) is not None
        assert attention.decode(**arguments | change(*arguments.values())) is None


@pytest.mark.parametrize(("precision", "size"), [("bf16", 64), ("fp16", 24)])
@pytest.mark.usefixtures("routes_small_matmuls")
def test_a_region_takes_it_and_a_dispatch_mode_sees_the_same_bits(monkeypatch, precision, size):
    pretend_native(monkeypatch)
    query, key, value = operands(size=size, dtype=HALF_DTYPES[precision])
    with torch.inference_mode(), cpu_runtime(precision).autocast():
        unwatched = F.scaled_dot_product_attention(query, key, value)
        assert torch.equal(F.scaled_dot_product_attention(query, key, value._neg_view()), -unwatched)
        with OpLog() as log:
            assert torch.equal(F.scaled_dot_product_attention(query, key, value), unwatched)
    assert set(log.dtypes("attention_of_few_queries")) == {query.dtype}


@pytest.mark.parametrize("has_amx", [False, True])
@pytest.mark.usefixtures("routes_small_matmuls")
def test_with_native_bf16_only_amx_keeps_pytorchs_kernel(monkeypatch, has_amx):
    monkeypatch.setattr(attention, "supported", lambda: not has_amx)
    with torch.no_grad(), OpLog() as log:
        result = attention.attempt(True, *operands(size=64, dtype=torch.bfloat16))
    assert (result is None) is has_amx
    assert has_amx or log.dtypes("attention_of_few_queries")


@pytest.mark.usefixtures("routes_small_matmuls")
def test_one_compiled_graph_gives_the_same_bits_for_a_cache_that_grows(monkeypatch):
    pretend_native(monkeypatch)
    attend = cpu_runtime("bf16").autocast()(F.scaled_dot_product_attention)
    graphs = []
    backend = aot_autograd(fw_compiler=lambda graph, inputs: graphs.append(graph.code) or make_boxed_func(graph))
    compiled = torch.compile(lambda *inputs: attend(*inputs), backend=backend, fullgraph=True, dynamic=True)
    with torch.no_grad():
        for keys in (9, 10, 300):
            inputs = *operands(keys=keys), torch.rand(2, 1, 1, keys) < 0.8
            assert torch.equal(compiled(*inputs), attend(*inputs))
    assert ["attention_of_few_queries" in code for code in graphs] == [True]
