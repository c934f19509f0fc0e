"""One 16-bit copy of each weight per outermost region, dropped as soon as the weight may have changed.

Autocast's own cache is never dropped, so a region around a training loop would not see an optimiser step.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from mezzo.kernels.cpu import pages


class _Cache(threading.local):
    def __init__(self) -> None:
        # Holding the weight keeps its id from being used again.
        self.copies: dict[tuple[int, torch.dtype], tuple[Tensor, tuple[int, int, bool], Tensor]] | None = None
        # For each 16-bit weight used so far: its version, and from its second use on, where its gradients meet.
        self.uses: dict[Tensor, tuple[int, Tensor | None]] = {}


_cache = _Cache()


class _Reuse(torch.autograd.Function):
    """Share a copy's memory but not its gradient, so that the uses of a weight add up in the weight's dtype."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, copy: Tensor) -> Tensor:
        return copy.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


class _Meeting(torch.autograd.Function):
    """An fp32 tensor with a 16-bit weight's shape and no memory, so that autograd sums gradients for it in fp32."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> Tensor:
        return weight.new_zeros((), dtype=torch.float32).expand(weight.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def _is_tracked(tensor: Tensor) -> bool:
    return not (
        torch.compiler.is_compiling()
        or type(tensor) is not nn.Parameter
        or _cache.copies is None
        or tensor.is_inference()
        or tensor.layout is not torch.strided
        or torch._C._are_functorch_transforms_active()
        # A CUDA graph must record the cast, or it would replay the weights of today.
        or (tensor.is_cuda and torch.cuda.is_current_stream_capturing())
    )


def use(tensor: Tensor) -> Tensor:
    """A 16-bit tensor as it is. If it is a weight that is used again and again, its gradients will add up in fp32."""
    if not (tensor.requires_grad and torch.is_grad_enabled() and _is_tracked(tensor)):
        return tensor
    version, meeting = _cache.uses.get(tensor, (None, None))
    if version != tensor._version:
        _cache.uses[tensor] = tensor._version, None
        return tensor
    if meeting is None:
        _cache.uses[tensor] = version, (meeting := _Meeting.apply(tensor))
    reused: Tensor = _Reuse.apply(meeting, tensor.detach())
    return reused


def narrow(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor.to(dtype)`, from the cache if it is a weight."""
    if not _is_tracked(tensor) or (copies := _cache.copies) is None:
        return pages.cast(tensor, dtype)
    stamp = tensor._version, tensor.data_ptr(), torch.is_inference_mode_enabled()
    _, cached_stamp, copy = copies.get((id(tensor), dtype), (None, None, tensor))
    if cached_stamp == stamp:
        return _Reuse.apply(tensor, copy) if tensor.requires_grad and torch.is_grad_enabled() else copy
    copy = pages.cast(tensor, dtype)
    copies[id(tensor), dtype] = tensor, stamp, copy.detach()
    return copy


def clear() -> None:
    if not torch.compiler.is_compiling() and _cache.copies is not None:
        _cache.copies.clear()
        _cache.uses.clear()


@contextmanager
def lifetime() -> Iterator[None]:
    """Cache copies until the outermost of these blocks ends."""
    outer = _cache.copies
    if outer is None:
        _cache.copies = {}
    try:
        yield
    finally:
        if outer is None:
            clear()
        _cache.copies = outer
