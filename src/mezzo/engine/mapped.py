"""Giving back the memory of weights that are mapped from a file, as `from_pretrained` leaves them.

A page that was read stays resident until the file's last tensor is freed, and a norm's weight never is.
"""

import ctypes
import mmap
import re
import sys
from collections.abc import Iterable
from pathlib import Path

from torch import Tensor

from mezzo._torch.tensors import is_foreign
from mezzo.engine.records import has_own_memory

# An entry of /proc/self/smaps: its addresses, its file's inode, and its fields.
_MAPPING = re.compile(rb"^([0-9a-f]+)-([0-9a-f]+) \S+ \S+ \S+ (\d+).*\n((?:\w+:.*\n)*)", re.MULTILINE)
# A page that was written to in private counts as one of these, and the file does not have it.
_WRITTEN = re.compile(rb"^(?:Anonymous|Swap|Private_Hugetlb|Shared_Hugetlb): +[1-9]", re.MULTILINE)


class Mapped:
    """The weights in mappings that nobody has written to. Dropping those pages loses nothing, whoever views them."""

    def __init__(self, weights: Iterable[Tensor]) -> None:
        foreign = {w: _pages(w) for w in weights if w.is_cpu and has_own_memory(w) and is_foreign(w)}
        clean = _clean_mappings() if foreign else []
        inside = {w: span for w, span in foreign.items() if span and any(_holds(one, span) for one in clean)}
        # These keep the files mapped. Otherwise their addresses could come to be other tensors'.
        self._aliases = {weight: weight.detach() for weight in inside}
        self._runs: list[range] = []
        for span in sorted(inside.values(), key=lambda span: span.start):
            if self._runs and span.start <= self._runs[-1].stop:
                self._runs[-1] = range(self._runs[-1].start, max(span.stop, self._runs[-1].stop))
            else:
                self._runs.append(span)

    def give_back(self, weight: Tensor) -> None:
        """If it has left its file. Reading it brought in its neighbours' pages too, so all are dropped."""
        alias = self._aliases.get(weight)
        if alias is None or (has_own_memory(weight) and weight.data_ptr() == alias.data_ptr()):
            return
        if sys.platform == "linux":
            advise = ctypes.CDLL(None).madvise
            for run in self._runs:
                advise(ctypes.c_void_p(run.start), ctypes.c_size_t(len(run)), mmap.MADV_DONTNEED)


def _clean_mappings() -> list[range]:
    try:
        entries = _MAPPING.findall(Path("/proc/self/smaps").read_bytes())
    except OSError:  # Only Linux has it.
        return []
    return [
        range(int(start, 16), int(end, 16))
        for start, end, inode, fields in entries
        if inode != b"0" and b"Anonymous:" in fields and not _WRITTEN.search(fields)
    ]


def _pages(tensor: Tensor) -> range:
    if not (tensor.is_contiguous() and tensor.numel()):
        return range(0)
    start = tensor.data_ptr()
    stop = start + tensor.nbytes
    return range(start - start % mmap.PAGESIZE, stop + -stop % mmap.PAGESIZE)


def _holds(outer: range, inner: range) -> bool:
    return outer.start <= inner.start and inner.stop <= outer.stop
