"""Bring the next task's operands into the cache while this task multiplies.

The rows of one head lie far apart, which defeats the CPU's own prefetcher: waiting for them took a quarter
of the time at 256 tokens. So a task lists the cache lines that its successor needs, and each tile of a
product fetches a few. The list is two addresses, of its next entry and of its end, and then the entries.
"""

from mezzo.kernels.cpu.attention import packing, vectors
from mezzo.kernels.cpu.attention.job import Record
from mezzo.kernels.cpu.attention.vectors import I8, I32, I64, Builder, Int, Value, Void, compiled
from mezzo.kernels.cpu.threads import CACHE_LINE

# More would push this task's own data out of the second-level cache.
_MOST_LINES = 4096
_LINES_PER_TILE = 8
_ENTRY = 8
_HEADER = 2 * _ENTRY
LIST_BYTES = _HEADER + (_MOST_LINES + _LINES_PER_TILE) * _ENTRY

_FOR_READING, _SECOND_LEVEL, _DATA = I32(0), I32(2), I32(1)


@compiled
def start_list(lines: int) -> None:
    _store_address(lines, lines + _HEADER)
    _store_address(lines + _ENTRY, lines + _HEADER)


@compiled
def add_head(lines: int, tensor: Record, batch: int, head: int) -> None:
    """List one head of a tensor, if it fits. The head need not exist, since a prefetch never faults."""
    address, stride, rows, columns = packing.matrix(tensor, batch, head, 0, tensor.rows)
    end = _load_address(lines + _ENTRY)
    lines_per_row = (address % CACHE_LINE + 2 * columns + CACHE_LINE - 1) // CACHE_LINE
    if end + rows * lines_per_row * _ENTRY > lines + _HEADER + _MOST_LINES * _ENTRY:
        return
    for line in range(lines_per_row):
        for row in range(rows):
            _store_address(end + (row * lines_per_row + line) * _ENTRY, address + row * stride + line * CACHE_LINE)
    _store_address(lines + _ENTRY, end + rows * lines_per_row * _ENTRY)


def emit_fetch(builder: Builder, pointer: Value) -> None:
    vectors.call(builder, "llvm.prefetch.p0", vectors.VOID, pointer, _FOR_READING, _SECOND_LEVEL, _DATA)


def emit_fetch_listed(builder: Builder, lines: Value) -> None:
    """Emit the code that takes a few lines off the list and prefetches them."""
    entry, end = (vectors.read(builder, builder.add(lines, I64(offset)), I64) for offset in (0, _ENTRY))
    with builder.if_then(builder.icmp_signed("<", entry, end)):
        for index in range(_LINES_PER_TILE):
            line = vectors.read(builder, builder.add(entry, I64(index * _ENTRY)), I8.as_pointer())
            emit_fetch(builder, line)
        vectors.write(builder, lines, builder.add(entry, I64(_LINES_PER_TILE * _ENTRY)))


@vectors.instruction(Int, Int)
def _load_address(builder: Builder, address: Value) -> Value:
    return vectors.read(builder, address, I64)


@vectors.instruction(Void, Int, Int)
def _store_address(builder: Builder, address: Value, value: Value) -> None:
    vectors.write(builder, address, value)
