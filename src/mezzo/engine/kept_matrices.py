"""Keeping a matrix's matmuls in fp32 under `torch.compile`, whichever module computes them.

The rules know a kept matrix by its record, which the compiler's fake tensors lack. Dynamo does see it, and it traces
function modes. So this one is on the stack wherever a model with a kept matrix may be compiled, and only there.
"""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mezzo._torch.compiler import constant_when_compiled, leave_uncompiled, traced_base
from mezzo._torch.modes import call_from_mode
from mezzo.engine.op_table import is_matmul_function
from mezzo.engine.records import RECORD
from mezzo.engine.region import Region
from mezzo.engine.rules import Rules, Scope
from mezzo.kernels.operands import Args, Kwargs, Op, map_tensors, tensors_in

_IS_KEPT_VIEW = "_mezzo_is_kept_view"
_VIEW_NAMES = """
    T mT H mH numpy_T matrix_H t transpose swapaxes permute movedim view view_as reshape flatten unflatten squeeze
    unsqueeze expand narrow select getitem chunk split unbind contiguous
"""
_VIEWS = set(_VIEW_NAMES.split())


class KeptMatrices(TorchFunctionMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._fp32 = Scope(Rules(device, torch.float32, in_model=True))

    @leave_uncompiled
    def __torch_function__(self, func: Op, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        kwargs = kwargs or {}
        role = _role_of(func) if torch.compiler.is_dynamo_compiling() else None
        if role is None or not any(_is_kept(operand) for operand in tensors_in(args, kwargs)):
            return call_from_mode(func, args, kwargs)
        if role == "view":
            return map_tensors(_mark, call_from_mode(func, args, kwargs))
        with Region(self._fp32):
            return func(*args, **kwargs)


@constant_when_compiled
def _role_of(func: Any) -> str | None:
    owner = func.__self__ if getattr(func, "__name__", "") == "__get__" else func  # A property, such as `T`.
    name = getattr(owner, "__name__", "").strip("_")
    if name in _VIEWS:
        return "view"
    return "matmul" if is_matmul_function(func) else None


def _is_kept(tensor: Tensor) -> bool:
    """Some releases show `weight.T` to no mode, but know its base."""
    return hasattr(tensor, _IS_KEPT_VIEW) or _is_kept_matrix(tensor) or _is_kept_matrix(traced_base(tensor))


def _is_kept_matrix(tensor: Tensor | None) -> bool:
    return hasattr(tensor, RECORD) and getattr(getattr(tensor, RECORD), "is_kept_matrix", False)


def _mark(view: Tensor) -> Tensor:
    view = view.view_as(view)  # Dynamo would look for the mark on the real `weight.T`, which is new each time.
    setattr(view, _IS_KEPT_VIEW, True)
    return view
