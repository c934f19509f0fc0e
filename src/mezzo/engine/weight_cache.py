"""One 16-bit copy of each weight per outermost region, dropped as soon as the weight may have changed.

Autocast's own cache is never dropped, so a region around a training loop would not see an optimiser step. A write
through another tensor on the same memory leaves no trace, so while there is one, each use brings the copy up to date.
"""

import collections
import dataclasses
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from mezzo import hardware
from mezzo._torch.autograd import is_func_transforming
from mezzo._torch.compiler import leave_uncompiled
from mezzo._torch.tensors import USERS_WITH_NO_ALIAS, has_memory, is_foreign, storage_address, storage_users, version
from mezzo.engine.records import has_own_memory
from mezzo.kernels.cpu import pages

_WAS_ALIASED = "_mezzo_was_aliased"


@dataclasses.dataclass(slots=True)
class _Entry:
    weight: Tensor
    """Holding it keeps its id from being used again."""
    stamp: tuple[Any, ...]
    copy: Tensor
    model_call: object
    had_alias: bool
    """When the copy was last written."""


class _Current(threading.local):
    entries: dict[int, _Entry] | None = None
    model_call: object = None
    """Stands for the outermost call of a model that is running."""
    outlives_call = False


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


@leave_uncompiled
def cast(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """`weight.to(dtype)`. However often an fp32 weight is used, it has one copy, and its gradients add up in fp32."""
    if weight.dtype is dtype:
        return weight
    entries = _current.entries
    if (
        entries is None
        or weight.dtype is not torch.float32
        or weight.is_inference()
        or weight.layout is not torch.strided
        or is_func_transforming()
        # A CUDA graph must record the cast, or it would replay the weights of today.
        or (weight.is_cuda and torch.cuda.is_current_stream_capturing())
    ):
        return pages.cast(weight, dtype)

    stamp = version(weight), weight.data_ptr(), dtype, torch.is_inference_mode_enabled()
    entry = entries.get(id(weight))
    call = _current.model_call
    has_alias = False
    if entry is not None or _current.outlives_call:
        storage = weight.untyped_storage()
        has_alias = storage_users(storage_address(storage)) > USERS_WITH_NO_ALIAS
        has_alias |= vars(storage).pop(_WAS_ALIASED, False)
    if entry is None or entry.stamp != stamp:
        is_large = weight.is_cpu and 4 * weight.numel() >= pages.LARGE_BYTES
        result = pages.cast(weight, dtype) if is_large else weight.to(dtype=dtype)
        entries[id(weight)] = _Entry(weight, stamp, result, call, has_alias)
        return result
    # A NumPy view may have come and gone since the model's last call.
    if has_alias or entry.had_alias or (not (call and call is entry.model_call) and is_foreign(weight)):
        entry.copy.data.copy_(weight.detach())  # As the write that it follows, it moves no version counter.
        entry.model_call = call
        entry.had_alias = has_alias
    copy = entry.copy.detach() if entry.copy.requires_grad else entry.copy
    return _Reuse.apply(weight, copy) if weight.requires_grad and torch.is_grad_enabled() else copy


def cast_together(weights: Sequence[Tensor], dtype: torch.dtype, make: Callable[[], list[Tensor]]) -> list[Tensor]:
    """As `cast`, for weights whose copies `make` puts into one buffer, outside autograd."""
    entries = _current.entries
    is_cached = all(type(weight) is nn.Parameter and not weight.is_inference() for weight in weights)
    if entries is None or not is_cached or hardware.is_capturing(weights[0].device):
        entries = {}
        stamp: tuple[Any, ...] = ()
    else:
        stamp = (*map(version, weights), *map(Tensor.data_ptr, weights), dtype, torch.is_inference_mode_enabled())
    has_alias = _have_alias(weights)
    found = [entries.get(id(weight)) for weight in weights]
    copies = [entry.copy for entry in found if entry and entry.stamp == stamp and not entry.had_alias]
    if has_alias or len(copies) < len(weights):
        copies = make()
        for weight, copy in zip(weights, copies, strict=True):
            entries[id(weight)] = _Entry(weight, stamp, copy, _current.model_call, has_alias)
    pairs = zip(weights, copies, strict=True)
    return [_Reuse.apply(w, copy) if w.requires_grad and torch.is_grad_enabled() else copy for w, copy in pairs]


def _have_alias(weights: Sequence[Tensor]) -> bool:
    """Beside each other, for they may lie in one buffer."""
    storages = [weight.untyped_storage() for weight in weights]
    were_aliased = [vars(storage).pop(_WAS_ALIASED, False) for storage in storages]
    counts = collections.Counter(map(storage_address, storages))
    return any(were_aliased) or any(storage_users(at) > USERS_WITH_NO_ALIAS + count - 1 for at, count in counts.items())


def is_in_model() -> bool:
    return _current.model_call is not None


def forget(weight: Tensor) -> None:
    for entries in list(_caches.values()):
        entries.pop(id(weight), None)


def expect_write(tensor: Tensor) -> None:
    """To a weight or to a view of one, through an alias that may be gone by the weight's next use."""
    if _caches and type(tensor) is Tensor and has_own_memory(tensor) and has_memory(tensor):
        vars(tensor.untyped_storage())[_WAS_ALIASED] = True
    forget(tensor)


def clear() -> None:
    for entries in list(_caches.values()):
        entries.clear()


@contextmanager
def lifetime(in_model: bool = False) -> Iterator[None]:
    """Cache copies until the outermost of these blocks ends."""
    is_outermost = _current.entries is None
    outer_call = _current.model_call
    if is_outermost:
        _current.entries = _caches[threading.get_ident()] = {}
        _current.outlives_call = not in_model
    _current.model_call = outer_call or (object() if in_model else None)
    try:
        yield
    finally:
        _current.model_call = outer_call
        if is_outermost:
            _current.entries = None
            del _caches[threading.get_ident()]
