"""Giving back the memory of weights that are mapped from a file, as `from_pretrained` leaves them.

A page that was read stays resident until the file's last tensor is freed, and a norm's weight never is.
"""

import ctypes
import mmap
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from torch import Tensor

from mezzo._torch.tensors import is_foreign
from mezzo.engine.records import has_own_memory

# An entry of /proc/self/smaps: its addresses, its file's inode, and how much of it was written to in private.
_MAPPING = re.compile(rb"^(\w+)-(\w+) \S+ \S+ \S+ (\d+).*?^Anonymous: +(\d+)", re.MULTILINE | re.DOTALL)


def among(tensors: Iterable[Tensor]) -> set[Tensor]:
    """Those in a mapping that nobody has written to. Dropping its pages loses nothing, whoever else views them."""
    foreign = [tensor for tensor in tensors if tensor.is_cpu and has_own_memory(tensor) and is_foreign(tensor)]
    if not foreign or sys.platform != "linux":
        return set()
    try:
        mappings = _MAPPING.findall(Path("/proc/self/smaps").read_bytes())
    except OSError:
        return set()
    clean = [range(int(start, 16), int(end, 16)) for start, end, inode, written in mappings if inode != b"0" == written]
    spans = {tensor: _span(tensor) for tensor in foreign}
    return {t for t, span in spans.items() if span and any(span[0] in one and span[-1] in one for one in clean)}


@contextmanager
def giving_back(tensor: Tensor) -> Iterator[None]:
    """Around the last reading of a tensor that `among` has found."""
    alias = tensor.detach()  # It keeps the file mapped, or the addresses could be another tensor's by the end.
    yield
    span = _span(alias)
    start = span.start - span.start % mmap.PAGESIZE
    if sys.platform == "linux":
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(span.stop - start), mmap.MADV_DONTNEED)


def _span(tensor: Tensor) -> range:
    return range(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes if tensor.is_contiguous() else 0)
