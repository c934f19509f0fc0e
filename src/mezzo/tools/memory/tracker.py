"""The bytes that live tensors hold, by what they are for, and the most that they have held."""

import dataclasses
import enum
import weakref
from collections import Counter
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from mezzo._torch.ops import TO_COPY, OpOverload
from mezzo._torch.tensors import inner_tensors, storage_key


class Use(enum.Enum):
    WEIGHTS = enum.auto()
    GRADIENTS = enum.auto()
    OPTIMIZER_STATE = enum.auto()
    EMA = enum.auto()
    CAST_COPIES = enum.auto()
    ACTIVATIONS = enum.auto()
    TEMPORARIES = enum.auto()


@dataclasses.dataclass(slots=True)
class _Entry:
    size: int
    use: Use
    watch: weakref.ref[Any]


class MemoryTracker:
    """Follows storages rather than tensors, so that views and tied weights count once."""

    def __init__(self) -> None:
        self.default_use = Use.TEMPORARIES
        self.peak = 0
        self.most: Counter[Use] = Counter()
        self._total = 0
        self._held: Counter[Use] = Counter()
        self._entries: dict[int, _Entry] = {}

    def __contains__(self, tensor: Tensor) -> bool:
        return storage_key(tensor) in self._entries

    def record(self, op: OpOverload, operands: list[Tensor], results: list[Tensor]) -> None:
        new = {storage_key(result): result for result in results if result not in self}
        if new:
            use = self._use_of_result(op, operands)
            for result in new.values():
                self._add(result, use)

    def _use_of_result(self, op: OpOverload, operands: list[Tensor]) -> Use:
        entries = (self._entries.get(storage_key(operand)) for operand in operands)
        sources = {entry and entry.use for entry in entries}
        if self.default_use is Use.ACTIVATIONS and sources and sources <= {Use.WEIGHTS, Use.CAST_COPIES}:
            return Use.CAST_COPIES
        if op is TO_COPY and sources == {Use.GRADIENTS}:
            return Use.GRADIENTS
        return self.default_use

    def _add(self, tensor: Tensor, use: Use) -> None:
        storage = tensor.untyped_storage()
        key = storage_key(tensor)
        self._entries[key] = _Entry(storage.nbytes(), use, weakref.ref(storage, lambda _: self._remove(key)))
        self._count(use, storage.nbytes())

    def _remove(self, key: int) -> None:
        entry = self._entries.pop(key)
        self._count(entry.use, -entry.size)

    def _count(self, use: Use, change: int) -> None:
        self._total += change
        self._held[use] += change
        if change > 0:
            self.peak = max(self.peak, self._total)
            self.most[use] = max(self.most[use], self._held[use])

    def hold_briefly(self, size: int) -> None:
        """For what an op makes and frees before it returns."""
        self.peak = max(self.peak, self._total + size)

    def label(self, tensors: Iterable[Tensor], use: Use) -> None:
        for tensor in tensors:
            inner = inner_tensors(tensor)
            if inner is not None:
                self.label(inner, use)
            elif tensor in self:
                self._move(self._entries[storage_key(tensor)], use)

    def relabel(self, old: Use, new: Use) -> None:
        for entry in list(self._entries.values()):
            if entry.use is old:
                self._move(entry, new)

    def _move(self, entry: _Entry, use: Use) -> None:
        self._count(entry.use, -entry.size)
        entry.use = use
        self._count(use, entry.size)

    def forget_peaks(self) -> None:
        self.peak = self._total
        self.most = self._held.copy()
