"""The matmul inside attention: bf16 operands, summed in fp32, a tile of registers at a time.

Its operands are pairs (see `halves`). Without AVX-512 bf16, each pair is split into two fp32 values as it is read.

The rows of one head lie far apart, which defeats the CPU's own prefetcher: waiting for them took a quarter of the time
at 256 tokens. So a task queues the cache lines that its successor needs, and each tile prefetches a few. The queue is
two addresses, of its next entry and of its end, and then the entries.
"""

from numba import types
from numba.core import cgutils

from mezzo.kernels.cpu import halves, simd
from mezzo.kernels.cpu.attention import vectors
from mezzo.kernels.cpu.attention.layout import Record, matrix
from mezzo.kernels.cpu.attention.vectors import FLOATS_BYTES, REGISTER_LANES, Float, Int, Void, compiled
from mezzo.kernels.cpu.simd import CACHE_LINE, F32, I8, I32, I64, LANES, Value, Variable

# A tile is 8 rows of two registers: 16 independent sums, which hide the instruction's latency.
TILE_ROWS = 8
_REGISTER_OFFSETS = (0, FLOATS_BYTES // 2)

# More would push this task's own data out of the L2 cache.
_MOST_LINES = 4096
_LINES_PER_TILE = 8
_ENTRY = 8
_HEADER = 2 * _ENTRY
QUEUE_BYTES = _HEADER + (_MOST_LINES + _LINES_PER_TILE) * _ENTRY

_Two = types.UniTuple(Int, 2)
_Three = types.UniTuple(Int, 3)


@vectors.instruction(Void, _Two, _Three, _Two, _Three, Float, types.boolean, Int)
def matmul(out: Value, left: Value, right: Value, shape: Value, factor: Value, accumulate: Value, queue: Value) -> None:
    """Set `out` to `factor * left @ right`, or add that to it.

    out:   (address, stride of rows), of fp32.
    left:  (address, stride of rows, stride along the sum), of pairs.
    right: (address, stride along the sum), of pairs, with its columns adjacent.
    shape: (rows, columns, pairs in each sum). Rows are rounded up to 8, and columns to 32.
    queue: the cache lines to prefetch meanwhile.
    """
    out, out_stride = _unpack(out)
    left, left_stride, left_step = _unpack(left)
    right, right_step = _unpack(right)
    rows, columns, pairs = _unpack(shape)
    out, left, right = map(simd.pointer, (out, left, right))
    start = rows.constant(0)
    with simd.loop(start, rows, TILE_ROWS) as row, simd.loop(start, columns, LANES) as column:
        out_column = _advance(out, column * 4)
        _prefetch_queued(queue)
        # With many keys their sums outgrow the cache, and waiting for them would double the time.
        with simd.when(accumulate):
            for later_row in _tile_rows(out_column, row + TILE_ROWS, out_stride):
                for offset in _REGISTER_OFFSETS:
                    simd.prefetch(_advance(later_row, offset), level=2)
        left_rows = _tile_rows(left, row, left_stride)
        sums = _sum_tile(left_rows, left_step, _advance(right, column * 4), right_step, pairs, columns - column)
        out_rows = _tile_rows(out_column, row, out_stride)
        targets = [_advance(out_row, offset) for out_row in out_rows for offset in _REGISTER_OFFSETS]
        factors = factor.broadcast(REGISTER_LANES)
        results = [total.get() * factors for total in sums]
        with simd.either(accumulate) as (adding, setting):
            with adding:
                for result, target in zip(results, targets, strict=True):
                    simd.store(target, result + simd.load(target, F32, REGISTER_LANES, aligned=True), aligned=True)
            with setting:
                for result, target in zip(results, targets, strict=True):
                    simd.store(target, result, aligned=True)


def _sum_tile(
    left_rows: list[Value], left_step: Value, right: Value, right_step: Value, pairs: Value, columns: Value
) -> list[Variable]:
    """Emit the innermost loop, and return the tile's sums row by row."""
    sums = [[Variable(simd.zeros(pairs, F32, REGISTER_LANES)) for _ in _REGISTER_OFFSETS] for _ in left_rows]

    def sum_part(rows: range, sides: list[int], count: Value) -> None:
        with simd.loop(count.constant(0), count) as step:
            right_row = _advance(right, step * right_step)
            registers = [_advance(right_row, _REGISTER_OFFSETS[side]) for side in sides]
            right_pairs = [simd.load(register, I32, REGISTER_LANES, aligned=True) for register in registers]
            for row in rows:
                left_pair = simd.load(_advance(left_rows[row], step * left_step), I32, aligned=True)
                left_pairs = left_pair.broadcast(REGISTER_LANES)
                for side, side_pairs in zip(sides, right_pairs, strict=True):
                    sums[row][side].set(_dot_pairs(sums[row][side].get(), left_pairs, side_pairs))

    if simd.vector_width() == REGISTER_LANES:
        sum_part(range(TILE_ROWS), [0, 1], pairs)
    else:
        # With AVX2, a quarter of the tile takes eight registers, which leaves as many for the operands.
        height = TILE_ROWS // 2
        for side in (0, 1):
            is_padding = columns <= side * REGISTER_LANES
            for first in (0, height):
                sum_part(range(first, first + height), [side], simd.where(is_padding, 0, pairs))
    return [total for row_sums in sums for total in row_sums]


def _dot_pairs(total: Value, left: Value, right: Value) -> Value:
    if vectors.HAS_AVX512_BF16:
        return halves.dot_pairs_avx512(total, right, left)
    for factors in zip(_widen_pairs(left), _widen_pairs(right), strict=True):
        total = simd.addcmul(total, *factors)
    return total


def _widen_pairs(pairs: Value) -> tuple[Value, Value]:
    return (pairs & -(2**16)).view(F32), (pairs << 16).view(F32)


def _unpack(fields: Value) -> list[Value]:
    return [Value(fields.builder, raw) for raw in cgutils.unpack_tuple(fields.builder, fields.raw)]


def _advance(pointer: Value, size: Value | int) -> Value:
    offset = size.raw if isinstance(size, Value) else I64(size)
    return Value(pointer.builder, pointer.builder.gep(pointer.raw, [offset]))


def _tile_rows(start: Value, first_row: Value, stride: Value) -> list[Value]:
    first = _advance(start, first_row * stride)
    return [_advance(first, stride * row) for row in range(TILE_ROWS)]


@compiled
def clear_queue(queue: int) -> None:
    _store_address(queue, queue + _HEADER)
    _store_address(queue + _ENTRY, queue + _HEADER)


@compiled
def enqueue(queue: int, tensor: Record, batch: int, head: int) -> None:
    """Queue one head of a tensor, if it fits. The head need not exist, since a prefetch never faults."""
    address, stride, rows, columns = matrix(tensor, batch, head, 0, tensor.rows)
    end = _load_address(queue + _ENTRY)
    lines_per_row = (address % CACHE_LINE + 2 * columns + CACHE_LINE - 1) // CACHE_LINE
    if end + rows * lines_per_row * _ENTRY > queue + _HEADER + _MOST_LINES * _ENTRY:
        return
    for line in range(lines_per_row):
        for row in range(rows):
            _store_address(end + (row * lines_per_row + line) * _ENTRY, address + row * stride + line * CACHE_LINE)
    _store_address(queue + _ENTRY, end + rows * lines_per_row * _ENTRY)


def _prefetch_queued(queue: Value) -> None:
    entry = simd.load(queue, I64)
    end = simd.load(queue + _ENTRY, I64)
    with simd.when(entry < end):
        for index in range(_LINES_PER_TILE):
            simd.prefetch(simd.load(entry + index * _ENTRY, I8.as_pointer()), level=2)
        simd.store(queue, entry + _LINES_PER_TILE * _ENTRY)


@vectors.instruction(Int, Int)
def _load_address(address: Value) -> Value:
    return simd.load(address, I64)


@vectors.instruction(Void, Int, Int)
def _store_address(address: Value, value: Value) -> None:
    simd.store(address, value)
