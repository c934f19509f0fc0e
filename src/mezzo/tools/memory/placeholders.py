"""Placeholder tensors: ordinary CPU tensors over address space that is never written, and so takes no memory.

Fake and meta tensors have another type or device. mezzo's routes, the optimisers and transformers all test for
that, and would take paths that keep other tensors than a real run does. Nothing can tell a placeholder apart, so
fake tensors only supply its shape.
"""

import itertools
import mmap
import sys
import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from mezzo._torch import tracing
from mezzo._torch.ops import OpOverload
from mezzo.kernels.operands import Args, Kwargs, map_arguments, tensors_in

CPU = torch.device("cpu")
# All tensors overlap, but each starts at an address of its own, since code compares addresses.
_ALIGNMENT = 64
_STARTS = 2**22


class Output(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    storage_bytes: int
    operand: int | None
    """The position, among the op's tensors, of the one whose memory this output uses."""


class Result(NamedTuple):
    leaves: list[Any]
    """An `Output` for each tensor, and anything else as it is."""
    structure: tracing.TreeSpec

    @property
    def outputs(self) -> list[Output]:
        return [leaf for leaf in self.leaves if isinstance(leaf, Output)]


class Shapes:
    """What an op would return, worked out on fake tensors and cached, since layers repeat."""

    def __init__(self) -> None:
        self._fake = tracing.fake_tensor_mode()
        self._known: dict[Hashable, Result | None] = {}

    def result(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Result | None:
        """None if the operands' shapes do not settle it."""
        key = op, _describe(args), _describe(tuple(kwargs.items()))
        if key not in self._known:
            self._known[key] = self._infer(op, args, kwargs)
        return self._known[key]

    def _infer(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Result | None:
        with self._fake:
            args, kwargs = map_arguments(_fake_like, args, kwargs | ({"device": CPU} if "device" in kwargs else {}))
            try:
                returned = op(*args, **kwargs)
            except tracing.FAKE_TENSOR_ERRORS:
                return None
        operands = {operand.untyped_storage(): place for place, operand in enumerate(tensors_in(args, kwargs))}

        def output(tensor: Tensor) -> Output:
            storage = tensor.untyped_storage()
            return Output(tensor.shape, tensor.stride(), tensor.dtype, storage.nbytes(), operands.get(storage))

        leaves, structure = tracing.tree_flatten(returned)
        if any(isinstance(leaf, Tensor) and leaf.layout is not torch.strided for leaf in leaves):
            return None
        return Result([output(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves], structure)


def _fake_like(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=CPU)


def _describe(value: Any) -> tuple[Any, ...]:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, (list, tuple)):
        return tuple([_describe(item) for item in value])
    return type(value), value  # 1, 1.0 and True are equal, but promote differently.


class PlaceholderMemory:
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
