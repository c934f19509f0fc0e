import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from mezzo.kernels.cpu import eligibility, simd
from mezzo.kernels.cpu.matmul import launch, operator, routes
from tests.support import HALF_DTYPES, OpLog, cpu_runtime, derivatives, integers, pretend_native, relative_error

pytestmark = pytest.mark.skipif(not eligibility.has_vectors(), reason="needs AVX2")

DTYPES = st.sampled_from(list(HALF_DTYPES.values()))
LAYOUTS = {
    "rows": lambda matrix: matrix,
    "columns": lambda matrix: matrix.T.contiguous().T,
    "rows, apart": lambda matrix: F.pad(matrix, (3, 5), value=torch.nan)[:, 3:-5],
    "columns, apart": lambda matrix: F.pad(matrix.T, (3, 5), value=torch.nan).contiguous()[:, 3:-5].T,
    "scattered": lambda matrix: torch.stack([matrix, matrix], -1)[..., 0],
    "one row": lambda matrix: matrix[:1].expand_as(matrix),
    "one column": lambda matrix: matrix[:, :1].contiguous().expand_as(matrix),
    "one value": lambda matrix: matrix[0, 0].expand_as(matrix),
}
ANY_LAYOUT = st.sampled_from(list(LAYOUTS))
NATIVE = sorted({False, eligibility.multiplies_pairs()})


def assert_exact(rows, inner, columns, dtype, layouts=("rows", "rows"), has_bias=True, native=False):
    inputs = LAYOUTS[layouts[0]](integers(rows, inner, dtype=dtype) * 4)
    weight = LAYOUTS[layouts[1]](integers(columns, inner, dtype=dtype))
    bias = integers(columns, 2, dtype=dtype)[:, 0] if has_bias else None
    found = operator.linear(inputs, weight, bias, native)
    assert found.is_contiguous()
    assert torch.equal(found, operator.reference(inputs, weight, bias))


@given(
    st.integers(1, 30),
    st.integers(1, 600),
    st.integers(1, 70),
    DTYPES,
    st.tuples(ANY_LAYOUT, ANY_LAYOUT),
    st.booleans(),
)
@example(530, 260, 790, torch.bfloat16, ("rows", "rows"), True)
@example(270, 513, 1540, torch.float16, ("columns", "columns, apart"), False)
def test_any_shape_and_layout_gives_the_references_bits(rows, inner, columns, dtype, layouts, has_bias):
    assert_exact(rows, inner, columns, dtype, layouts, has_bias)


@pytest.mark.skipif(not eligibility.multiplies_pairs(), reason="needs AVX-512 bf16")
@given(st.integers(1, 40), st.integers(1, 1700), st.integers(1, 140), st.tuples(ANY_LAYOUT, ANY_LAYOUT), st.booleans())
@example(1030, 1632, 790, ("rows, apart", "rows"), True)
@example(270, 801, 1540, ("columns, apart", "columns, apart"), False)
def test_so_does_the_avx512_bf16_kernel(rows, inner, columns, layouts, has_bias):
    assert_exact(rows, inner, columns, torch.bfloat16, layouts, has_bias, native=True)


@given(st.integers(1, 4), st.integers(1, 700), st.integers(1, 400), DTYPES, ANY_LAYOUT, st.booleans())
@example(4, 20_000, 9, torch.bfloat16, "rows", True)
def test_so_do_a_few_rows(rows, inner, columns, dtype, layout, has_bias):
    assert_exact(rows, inner, columns, dtype, ("rows, apart", layout), has_bias)


def test_so_do_the_tiles_of_the_other_vector_width(monkeypatch):
    other = 24 - simd.vector_width()
    monkeypatch.setattr(simd, "vector_width", lambda: other)
    monkeypatch.setattr(launch, "_plan", launch._plan.__wrapped__)
    monkeypatch.setattr(launch, "emitted", launch.emitted.__wrapped__)
    for rows, layouts in [(3, ("rows", "rows")), (395, ("rows", "columns")), (21, ("columns", "rows"))]:
        assert_exact(rows, 301, 135, torch.bfloat16, layouts)


@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize("layout", ["rows", "columns"])
@pytest.mark.parametrize("native", NATIVE)
def test_the_number_of_threads_changes_no_bit(rows, layout, native):
    inputs = torch.randn(rows, 900).bfloat16()
    weight = LAYOUTS[layout](torch.randn(500, 900).bfloat16())
    results = []
    before = torch.get_num_threads()
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append(operator.linear(inputs, weight, None, native))
    finally:
        torch.set_num_threads(before)
    assert torch.equal(*results)
    assert relative_error(results[0], inputs.double() @ weight.double().T) < 2**-8


@pytest.mark.parametrize("dtype", HALF_DTYPES.values())
@pytest.mark.parametrize("rows", [2, 7])
@pytest.mark.parametrize("layout", ["rows", "columns"])
@pytest.mark.parametrize("native", NATIVE)
def test_overflow_and_nan_reach_only_their_own_results(dtype, rows, layout, native):
    inputs = torch.ones(rows, 37, dtype=dtype)
    weight = torch.ones(19, 37, dtype=dtype)
    inputs[1, 36] = torch.inf
    weight[18, 36] = torch.nan
    weight[3] = torch.finfo(dtype).max
    weight[4] = 2**-24
    found = operator.linear(inputs, LAYOUTS[layout](weight), None, native and dtype is torch.bfloat16)
    torch.testing.assert_close(found, operator.reference(inputs, weight, None), rtol=0, atol=0, equal_nan=True)
    assert found[0].isfinite().sum() == 17


CALLS = {
    "linear": (F.linear, [(3, 5, 16), (8, 16), (8,)]),
    "vector": (F.linear, [(16,), (8, 16)]),
    "addmm": (torch.addmm, [(8,), (5, 16), (16, 8)]),
    "matmul": (lambda a, b: a.transpose(0, 1) @ b, [(2, 5, 16), (16, 8)]),
    "mm": (lambda a, b: a.mm(b.T).relu_(), [(5, 16), (8, 16)]),
}


@pytest.fixture(params=[(), ("bf16",)], ids=["widened", "native"])
def at_any_size(request, monkeypatch, routes_small_matmuls):
    pretend_native(monkeypatch, *request.param)
    for limit in ("MIN_MULTIPLICATIONS", "MIN_WEIGHTS", "MIN_ALWAYS_FAULTED"):
        monkeypatch.setattr(routes, limit, 0)


@pytest.mark.usefixtures("at_any_size")
@pytest.mark.parametrize("call", CALLS)
def test_values_and_two_derivatives_match_float64(call):
    op, shapes = CALLS[call]
    operands = [torch.randn(shape).bfloat16().requires_grad_() for shape in shapes]
    with OpLog() as log:
        found = derivatives(cpu_runtime("bf16").autocast()(op), operands)
    assert (log.matmuls, set(log.dtypes("linear"))) == ([], {torch.bfloat16})
    exact = derivatives(op, [operand.detach().double().requires_grad_() for operand in operands])
    assert max(map(relative_error, found, exact)) < 2**-6


@pytest.mark.usefixtures("at_any_size")
def test_other_forms_of_these_ops_keep_their_meaning():
    a = torch.ones(6, 4, dtype=torch.bfloat16)
    b = torch.ones(4, 5)
    c = torch.ones(6, 5)
    with cpu_runtime("bf16").autocast():
        assert torch.addmm(c[0], a, b, alpha=2).unique().item() == 9
        assert torch.addmm(c, a, b).unique().item() == 5
        assert (a @ b[:, 0]).shape == (6,)
        assert F.linear(a[:0], b.T).shape == (0, 5)
        for wrong in (lambda: a @ c, lambda: torch.mm(a[None], b), lambda: F.linear(a, b.T, c[:, 0])):
            with pytest.raises(RuntimeError):
                wrong()


@pytest.mark.usefixtures("at_any_size")
def test_checkpointing_and_the_compiler_repeat_the_same_bits():
    model = cpu_runtime("bf16").prepare(nn.Linear(16, 8))
    x = torch.randn(9, 16)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    runs = [model, lambda x: checkpoint(model, x, use_reentrant=False), compiled]
    plain, *others = (torch.autograd.grad(run(x).square().sum(), model.weight)[0] for run in runs)
    assert all(torch.equal(plain, other) for other in others)
    with torch.no_grad():
        assert torch.equal(compiled(x), model(x))


@pytest.mark.usefixtures("at_any_size")
def test_a_frozen_layer_keeps_no_activations():
    model = cpu_runtime("bf16-true").prepare(nn.Linear(16, 8).requires_grad_(False))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.shape) or t, lambda t: t):
        model(torch.randn(9, 16, requires_grad=True))
    assert saved == [(8, 16)]


@pytest.mark.parametrize(
    ("native", "rows", "inner", "trains", "takes_it"),
    [
        ((), 64, 256, True, True),
        ((), 8, 256, True, False),
        ((), 8, 512, True, True),
        ((), 1, 256, False, True),
        (("bf16",), 1, 512, False, True),
        (("bf16",), 64, 512, True, False),
        (("bf16",), 512, 512, True, eligibility.multiplies_pairs()),
    ],
)
def test_the_route_follows_the_hardware_and_the_shapes(monkeypatch, native, rows, inner, trains, takes_it):
    pretend_native(monkeypatch, *native)
    model = cpu_runtime("bf16").prepare(nn.Linear(inner, 512))
    with OpLog() as log, torch.set_grad_enabled(trains):
        model(torch.randn(rows, inner))
    assert bool(log.matmuls) != takes_it
