"""Each op has the same dtypes on a CPU as on CUDA, where PyTorch's autocast has other lists beneath the rules."""

import functools
import inspect
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mezzo import Runtime
from mezzo._torch import dispatcher
from mezzo.engine.op_table import RULES
from tests.engine.test_rules import OPS
from tests.support import HALF_DTYPES, pretend_native

SHAPES = [(4, 4), (2, 4, 4), (1, 2, 4, 4), (1, 2, 4, 4, 4)]
PATTERNS = {
    "x": lambda f, x: f(x),
    "x, 1": lambda f, x: f(x, 1),
    "x, 2": lambda f, x: f(x, 2),
    "x, x": lambda f, x: f(x, x),
    "x, wide": lambda f, x: f(x, x.float()),
    "x, dtype": lambda f, x: f(x, dtype=x.dtype),
}
MODES = ["area", "nearest", "nearest-exact", "linear", "bilinear", "bicubic", "trilinear"]
# Layouts and casts, which differ between the devices' kernels and change no value that the rules have chosen.
COPIES = ("_to_copy", "copy_", "clone", "empty")


def calls():
    yield from OPS.items()
    for mode in MODES:
        for size in (1, 2):
            yield f"interpolate({mode}, {size})", functools.partial(F.interpolate, size=size, mode=mode)
    for order in ("fro", "nuc", 1, 2):
        yield f"matrix_norm({order})", functools.partial(torch.linalg.matrix_norm, ord=order)
    for mode in ("reflect", "replicate", "circular"):
        yield f"pad({mode})", lambda x, mode=mode: F.pad(x, (1, 1) * (x.ndim - 2), mode)
    yield "fake_quantize", lambda x: torch.fake_quantize_per_tensor_affine(x, 0.1, 0, 0, 255)
    yield "grid_sampler_2d", lambda x: torch.grid_sampler_2d(x, x[..., :2], 0, 0, False)
    overridable = torch.overrides.get_overridable_functions()
    methods = [
        f for f in overridable[torch.Tensor] if hasattr(torch.ops.aten, f.__name__) and hasattr(torch, f.__name__)
    ]
    spaces = [vars(space).items() for space in (F, torch.linalg, torch.special, torch.fft)]
    for name, f in [*((f.__name__, f) for f in methods), *(member for space in spaces for member in space)]:
        is_op = inspect.isroutine(f) and not name.startswith(("_", "has_", "handle_")) and not name.endswith("_")
        for pattern, call in PATTERNS.items() if is_op else ():
            yield f"{getattr(f, '__module__', 'Tensor')}.{name}({pattern})", functools.partial(call, f)


class Results(TorchDispatchMode):
    """The floating dtypes that each kernel has returned."""

    def __init__(self):
        super().__init__()
        self.dtypes = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if not op.is_view and op.overloadpacket.__name__ not in COPIES:
            self.dtypes.setdefault(op, set()).update(dtypes_of(result)[:1])
        return result


def dtypes_of(result):
    return [leaf.dtype for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]


def sweep(precision, device):
    found = {}
    operands = [torch.rand(shape).to(device, HALF_DTYPES[precision]) for shape in SHAPES]
    with Runtime(precision, device).autocast(), warnings.catch_warnings(action="ignore"):
        for name, call in calls():
            for x in operands if "Tensor" not in name else operands[:1]:
                try:
                    with Results() as results:
                        found[name, x.ndim] = dtypes_of(call(x.clone())), results.dtypes
                except Exception:  # Most functions take other arguments.
                    continue
    return found


@pytest.mark.parametrize("precision", HALF_DTYPES)
def test_a_sweep_of_ops_has_the_same_dtypes_on_both_devices_inside_and_out(cuda, monkeypatch, precision):
    pretend_native(monkeypatch, "bf16", "fp16")
    on_cpu = sweep(precision, "cpu")
    on_cuda = sweep(precision, cuda)
    shared = on_cpu.keys() & on_cuda.keys()
    assert len(shared) > 1500
    differing = {}
    for call in shared:
        (result, kernels), (cuda_result, cuda_kernels) = on_cpu[call], on_cuda[call]
        if result != cuda_result or any(kernels[op] != cuda_kernels[op] for op in kernels.keys() & cuda_kernels.keys()):
            differing[call] = on_cpu[call], on_cuda[call]
    assert differing == {}


def test_no_public_op_is_left_to_cpu_autocast():
    """`cat` and `stack` promote, with it or without."""
    public = {name for name in dispatcher.autocast_names("CPU") if not name.startswith(("_", "mkldnn"))}
    assert public - RULES.keys() == {"cat", "stack"}


@pytest.mark.parametrize("norm", [torch.linalg.vector_norm, torch.linalg.norm, torch.linalg.matrix_norm, torch.norm])
def test_a_norm_gives_the_16_bit_dtype_that_it_is_asked_for(device, norm):
    x = torch.ones(4, 4, dtype=torch.bfloat16, device=device)
    with Runtime("bf16", device).autocast():
        result = norm(x, dtype=x.dtype)
    assert (result.item(), result.dtype) == (4, x.dtype)
