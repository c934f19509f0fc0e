"""One saved tensor in 8 bits. However many ops save the same values, in whatever view, they share one copy."""

import dataclasses
import weakref
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from mezzo._torch.saved import version_reader
from mezzo._torch.tensors import version
from mezzo.kernels import int8

_COPIES = "_mezzo_int8_copies"


@dataclasses.dataclass(slots=True, weakref_slot=True)
class _Copy:
    codes: Tensor
    scales: Tensor


class _Copies:
    """Those of one storage's values. The storage holds this, and the nodes hold the copies."""

    def __init__(self) -> None:
        self.is_exact = False
        self.by_place: weakref.WeakValueDictionary[Hashable, _Copy] = weakref.WeakValueDictionary()


@dataclasses.dataclass(slots=True)
class Packed:
    """Calling it rebuilds the tensor."""

    copy: _Copy
    dtype: torch.dtype
    shape: torch.Size
    axes: list[int]
    """The order in which its axes are stored."""
    memory_format: torch.memory_format | None
    saved_version: int
    current_version: Callable[[], int]

    def __call__(self) -> Tensor:
        if self.current_version() != self.saved_version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace "
                f"operation: a {self.dtype} tensor of shape {list(self.shape)}"
            )
        stored: Tensor = int8.decode(self.copy.codes, self.copy.scales, self.dtype)
        tensor = stored.view([self.shape[axis] for axis in self.axes]).permute(int8.inverse_of(self.axes))
        return tensor if self.memory_format is None else tensor.contiguous(memory_format=self.memory_format)


def _copies_of(tensor: Tensor) -> _Copies:
    attributes = vars(tensor.untyped_storage())
    copies: _Copies = attributes.get(_COPIES) or attributes.setdefault(_COPIES, _Copies())
    return copies


def keep_exact(tensor: Tensor) -> None:
    """Some op holds this memory as it is, so a copy would only add to it."""
    _copies_of(tensor).is_exact = True


def pack(tensor: Tensor, by_channel: bool = False) -> Packed | None:
    """None if packing would free nothing. Blocks follow memory, or with `by_channel` they run along one channel."""
    copies = _copies_of(tensor)
    if copies.is_exact:
        return None
    strides = tensor.stride()
    is_reordered = by_channel and tensor.stride(1) == 1
    axes = list(range(tensor.ndim)) if by_channel else int8.axes_in_memory(strides)
    stored = tensor.detach().permute(axes)
    layout = tensor.numel() if stored.is_contiguous() else (stored.shape, stored.stride())
    place = tensor.storage_offset(), layout, tensor.dtype, version(tensor)
    copy = copies.by_place.get(place)
    if copy is None:
        # Views that overlap, as windows and broadcasts do, would come to more than the memory beneath them.
        held = sum(other.codes.numel() for other in copies.by_place.values())
        if held + tensor.numel() > tensor.untyped_storage().nbytes() // tensor.itemsize:
            copies.is_exact = True
            return None
        copy = copies.by_place[place] = _Copy(*int8.encode(stored))
    memory_format = {4: torch.channels_last, 5: torch.channels_last_3d}.get(tensor.ndim) if is_reordered else None
    return Packed(copy, tensor.dtype, tensor.shape, axes, memory_format, version(tensor), version_reader(tensor))
