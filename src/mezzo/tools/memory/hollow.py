"""Hollow tensors: ordinary CPU tensors over address space that is never written, and so takes no memory.

Fake and meta tensors have another type or device. mezzo's routes, the optimisers and transformers all test for
that, and would take paths that keep other tensors than a real run does. Nothing can tell a hollow tensor apart.
"""

import itertools
import mmap
import sys
import weakref

import torch
from torch import Tensor, UntypedStorage

from mezzo.tools.memory.shapes import CPU, Output

# All tensors overlap, but each starts at an address of its own, since code compares addresses.
_ALIGNMENT, _STARTS = 64, 2**22


class HollowMemory:
    def __init__(self) -> None:
        self._space = _reserve(1)
        self._starts = itertools.count()
        self._storages: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()

    def tensor(self, like: Output) -> Tensor:
        start = next(self._starts) % _STARTS * _ALIGNMENT
        size = max(like.storage_bytes, 1)
        if start + size > len(self._space):
            self._space = _reserve(size + _STARTS * _ALIGNMENT)
        storage = torch.frombuffer(self._space, dtype=torch.uint8, count=size, offset=start).untyped_storage()
        self._storages.add(storage)
        return torch.empty(0, dtype=like.dtype, device=CPU).set_(storage, 0, like.shape, like.strides)

    def __contains__(self, storage: UntypedStorage) -> bool:
        return storage in self._storages


def _reserve(size: int) -> mmap.mmap:
    if sys.platform == "linux":
        # Without this flag, which Python names from 3.13 on, Linux refuses a mapping larger than its memory.
        return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0x4000))
    return mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
