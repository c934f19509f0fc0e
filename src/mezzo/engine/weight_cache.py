"""One 16-bit copy of each weight per outermost region, dropped as soon as the weight may have changed.

Autocast's own cache is never dropped, so a region around a training loop would not see an optimiser step.
"""

import dataclasses
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from mezzo._torch.autograd import is_func_transforming
from mezzo._torch.tensors import version
from mezzo.kernels.cpu import pages


@dataclasses.dataclass(slots=True)
class _Entry:
    weight: Tensor
    """Holding it keeps its id from being used again."""
    stamp: tuple[Any, ...]
    shared: Tensor | None
    """The copy of an fp32 weight. For a 16-bit one, from its second use on, where its gradients meet."""


class _Current(threading.local):
    entries: dict[int, _Entry] | None = None


_current = _Current()
# Those of all threads, since any of them may write to a weight.
_caches: dict[int, dict[int, _Entry]] = {}


class _Reuse(torch.autograd.Function):
    """Share a copy's memory but not its gradient, so that the uses of a weight add up in the weight's dtype."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, copy: Tensor) -> Tensor:
        return copy.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


class _Fp32Sum(torch.autograd.Function):
    """An fp32 tensor with a 16-bit weight's shape and no memory, so that autograd sums gradients for it in fp32."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> Tensor:
        return weight.new_zeros((), dtype=torch.float32).expand(weight.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def cast(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """`weight.to(dtype)`. However often a weight is used, it is narrowed once, and its gradients add up in fp32."""
    trains = weight.requires_grad and torch.is_grad_enabled()
    stored = weight.dtype
    is_wide = stored is torch.float32
    if stored is dtype and (is_wide or not trains):
        return weight
    entries = _current.entries
    if (
        entries is None
        or not (is_wide or trains)
        or weight.is_inference()
        or weight.layout is not torch.strided
        or is_func_transforming()
        # A CUDA graph must record the cast, or it would replay the weights of today.
        or (weight.is_cuda and torch.cuda.is_current_stream_capturing())
    ):
        return pages.cast(weight, dtype)

    stamp = version(weight), weight.data_ptr(), is_wide and dtype, torch.is_inference_mode_enabled()
    entry = entries.get(id(weight))
    if entry is None or entry.stamp != stamp:
        if stored is dtype:
            result = weight
        elif weight.is_cpu and 4 * weight.numel() >= pages.LARGE_BYTES:
            result = pages.cast(weight, dtype)
        else:
            result = weight.to(dtype=dtype)
        entries[id(weight)] = _Entry(weight, stamp, result if is_wide else None)
        return result
    if entry.shared is None:
        entry.shared = _Fp32Sum.apply(weight)
    if is_wide:
        copy = entry.shared.detach() if entry.shared.requires_grad else entry.shared
        return _Reuse.apply(weight, copy) if trains else copy
    return pages.cast(_Reuse.apply(entry.shared, weight.detach()), dtype)


def forget(weight: Tensor) -> None:
    for entries in list(_caches.values()):
        entries.pop(id(weight), None)


def clear() -> None:
    for entries in list(_caches.values()):
        entries.clear()


@contextmanager
def lifetime() -> Iterator[None]:
    """Cache copies until the outermost of these blocks ends."""
    if _current.entries is not None:
        yield
        return
    _current.entries = _caches[threading.get_ident()] = {}
    try:
        yield
    finally:
        _current.entries = None
        del _caches[threading.get_ident()]
