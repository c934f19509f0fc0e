"""Large CPU tensors on huge pages.

malloc hands a large block back to the system when it is freed, so every step pays for a page fault in each 4 KiB
of its largest tensors. That takes several times as long as writing them. NumPy asks for huge pages for the same reason.
"""

import ctypes
import mmap
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from mezzo._torch.tensors import has_storage
from mezzo.kernels.cpu.eligibility import PLAIN_TYPES, is_eager, is_last_gradient, is_plain

_HUGE_PAGE = 2**21
LARGE_BYTES = 2 * _HUGE_PAGE

_madvise = ctypes.CDLL(None).madvise if sys.platform == "linux" and hasattr(mmap, "MADV_HUGEPAGE") else None
if _madvise is not None:
    _madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def trim_heap() -> None:
    """Hand the heap's free pages back to the system. Only glibc needs asking."""
    if _malloc_trim is not None:
        _malloc_trim(ctypes.c_size_t(0))


def advised(fresh: Tensor) -> Tensor:
    """Ask for huge pages within a dense tensor that is about to be written whole. The system may decline."""
    if _madvise is None or is_dynamo_compiling() or type(fresh) is not Tensor or fresh.nbytes < LARGE_BYTES:
        return fresh
    if fresh.is_cpu and is_eager() and has_storage(fresh):
        first = fresh.data_ptr() + -fresh.data_ptr() % _HUGE_PAGE
        _madvise(first, (fresh.data_ptr() + fresh.nbytes - first) // _HUGE_PAGE * _HUGE_PAGE, mmap.MADV_HUGEPAGE)
    return fresh


def empty(like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    return advised(like.new_empty(shape, dtype=dtype))


def is_large(tensor: Tensor) -> bool:
    """Whether a route for huge pages should take this tensor, by its size in fp32."""
    if type(tensor) not in PLAIN_TYPES:
        return False
    size = tensor.numel()  # A tracer makes it a tensor.
    return type(size) is int and 4 * size >= LARGE_BYTES and is_plain(tensor) and is_eager()


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor.to(dtype)`, and likewise for its gradient."""
    if tensor.dtype is dtype or not is_large(tensor):
        return tensor.to(dtype=dtype)  # By keyword it is parsed sooner.
    result: Tensor = _Cast.apply(tensor, dtype)
    return result


class _Cast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.dtype = tensor.dtype
        ctx.set_materialize_grads(False)
        return advised(torch.empty_like(tensor, dtype=dtype)).copy_(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        if grad is None:
            return None, None
        return cast(grad, ctx.dtype) if is_last_gradient(grad) else grad.to(ctx.dtype), None
