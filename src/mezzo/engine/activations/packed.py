"""One saved tensor in 8 bits. However many ops save the same values, in whatever view, they share one copy."""

import dataclasses
import weakref
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from mezzo._torch.autograd import Node
from mezzo._torch.saved import Saved, name_of, version_reader
from mezzo._torch.tensors import has_memory, version
from mezzo.engine.activations.table import MIN_ELEMENTS
from mezzo.kernels import int8
from mezzo.kernels.masks import is_dropout_mask
from mezzo.kernels.reference.int8 import DTYPES

_COPIES = "_mezzo_int8_copies"
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


@dataclasses.dataclass(slots=True, weakref_slot=True)
class _Copy:
    values: Tensor
    scales: Tensor | None = None
    """If there are any, the values are codes, or a mask with one scale."""

    def decode(self, dtype: torch.dtype) -> Tensor:
        if self.scales is None:
            return self.values
        if self.values.dtype is torch.bool:
            return self.values.view(torch.uint8).to(dtype).mul_(self.scales)
        return int8.decode(self.values, self.scales, dtype)  # type: ignore[no-any-return]


class _Copies:
    """Those of one storage's values. The storage holds this, and the nodes hold the copies."""

    def __init__(self) -> None:
        self.is_exact = False
        self.by_place: weakref.WeakValueDictionary[Hashable, _Copy] = weakref.WeakValueDictionary()


class Packed:
    """Calling it rebuilds the tensor."""

    __slots__ = ("_axes", "_copy", "_dtype", "_memory_format", "_read_version", "_shape", "_version")

    def __init__(self, tensor: Tensor, copy: _Copy, axes: list[int], is_channels_last: bool = False) -> None:
        self._copy = copy
        self._axes = axes
        self._dtype = tensor.dtype
        self._shape = tensor.shape
        self._memory_format = _CHANNELS_LAST.get(tensor.ndim) if is_channels_last else None
        self._version = version(tensor)
        self._read_version: Callable[[], int] = version_reader(tensor)

    def __call__(self) -> Tensor:
        if self._read_version() != self._version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace "
                f"operation: a {self._dtype} tensor of shape {list(self._shape)}"
            )
        stored = self._copy.decode(self._dtype).view([self._shape[axis] for axis in self._axes])
        tensor = stored.permute(int8.inverse_of(self._axes))
        return tensor if self._memory_format is None else tensor.contiguous(memory_format=self._memory_format)


def _copies_of(tensor: Tensor) -> _Copies:
    attributes = vars(tensor.untyped_storage())
    copies: _Copies = attributes.get(_COPIES) or attributes.setdefault(_COPIES, _Copies())
    return copies


def _capacity(tensor: Tensor) -> int:
    return tensor.untyped_storage().nbytes() // tensor.itemsize


def is_large_and_plain(tensor: Tensor) -> bool:
    is_plain = type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested
    return is_plain and tensor.dtype in DTYPES and tensor.numel() >= MIN_ELEMENTS and has_memory(tensor)


def keep_exact(tensor: Tensor) -> None:
    """Some op holds this memory as it is, so a copy would only add to it."""
    _copies_of(tensor).is_exact = True


def is_slice(tensor: Tensor) -> bool:
    return tensor.numel() < _capacity(tensor)


def cut_out(tensor: Tensor) -> Packed | None:
    """An exact copy of a slice, so that the memory around it can go. None if some op holds that."""
    if _copies_of(tensor).is_exact:
        return None
    axes = int8.axes_in_memory(tensor.stride())
    return Packed(tensor, _Copy(tensor.detach().permute(axes).clone(memory_format=torch.contiguous_format)), axes)


def replace_dropout_mask(node: Node, saved: Saved) -> bool:
    """If this is one. A CPU's dropout fills a tensor in place with 0 and 1 / (1 - p), which bools hold exactly."""
    tensor = saved.tensor
    is_constant_factor = name_of(node) == "Mul" and not tensor.requires_grad and tensor.numel() == _capacity(tensor)
    if not (is_constant_factor and tensor.is_cpu and version(tensor) > 0 and is_dropout_mask(tensor)):
        return False
    axes = int8.axes_in_memory(tensor.stride())
    stored = tensor.permute(axes)
    place = torch.bool, stored.shape, stored.stride(), version(tensor)
    copy = _copies_of(tensor).by_place.setdefault(place, _Copy(stored.bool().contiguous(), stored.max()))
    saved.replace(Packed(tensor, copy, axes))
    return True


def pack(tensor: Tensor, by_channel: bool = False) -> Packed | None:
    """None if packing would free nothing. Blocks follow memory, or with `by_channel` they run along one channel."""
    copies = _copies_of(tensor)
    if copies.is_exact:
        return None
    axes = list(range(tensor.ndim)) if by_channel else int8.axes_in_memory(tensor.stride())
    stored = tensor.detach().permute(axes)
    layout = tensor.numel() if stored.is_contiguous() else (stored.shape, stored.stride())
    place = tensor.storage_offset(), layout, tensor.dtype, version(tensor)
    copy = copies.by_place.get(place)
    if copy is None:
        # Views that overlap, as windows and broadcasts do, would come to more than the memory beneath them.
        if sum(other.values.numel() for other in copies.by_place.values()) + tensor.numel() > _capacity(tensor):
            copies.is_exact = True
            return None
        copy = copies.by_place[place] = _Copy(*int8.encode(stored))
    return Packed(tensor, copy, axes, is_channels_last=by_channel and tensor.stride(1) == 1)
