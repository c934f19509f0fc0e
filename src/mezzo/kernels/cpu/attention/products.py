"""The matrix product of the kernel: bf16 operands, summed in fp32, a tile of registers at a time.

A bf16 unit multiplies pairs: 32-bit words that hold two bf16 values, neighbours along the axis that is summed.
With none, each word is split into two fp32 values as it is read.
"""

from numba import types
from numba.core import cgutils

from mezzo.kernels.cpu import halves
from mezzo.kernels.cpu.attention import prefetch, vectors
from mezzo.kernels.cpu.attention.vectors import I8, I32, I64, REGISTER, Bool, Builder, Float, Int, Value, Void

# A tile is 8 rows of two registers: 16 independent sums, which hide the instruction's latency.
TILE_ROWS = 8

_PAIRS = vectors.REGISTER_WORDS
_REGISTER_OFFSETS = (I64(0), I64(vectors.FLOATS_BYTES // 2))
_Two, _Three = types.UniTuple(Int, 2), types.UniTuple(Int, 3)


@vectors.instruction(Void, _Two, _Three, _Two, _Three, Float, Bool, Int)
def multiply(
    builder: Builder,
    out: Value,
    left: Value,
    right: Value,
    shape: Value,
    factor: Value,
    accumulate: Value,
    wanted_lines: Value,
) -> None:
    """Set `out` to `factor * left @ right`, or add that to it.

    out:   (address, stride of rows), of fp32.
    left:  (address, stride of rows, stride along the sum), of pairs.
    right: (address, stride along the sum), of pairs, with its columns adjacent.
    shape: (rows, columns, pairs in each sum). Rows are rounded up to 8, and columns to 32.
    wanted_lines: the list that `prefetch` works through meanwhile.
    """
    out_address, out_stride = cgutils.unpack_tuple(builder, out)
    left_address, left_stride, left_step = cgutils.unpack_tuple(builder, left)
    right_address, right_step = cgutils.unpack_tuple(builder, right)
    rows, columns, pairs = cgutils.unpack_tuple(builder, shape)
    out, left, right = (builder.inttoptr(x, I8.as_pointer()) for x in (out_address, left_address, right_address))
    with (
        cgutils.for_range_slice(builder, I64(0), rows, I64(TILE_ROWS)) as (row, _),
        cgutils.for_range_slice(builder, I64(0), columns, I64(vectors.LANES)) as (column, _),
    ):
        out_column = _advance(builder, out, column, I64(4))
        prefetch.emit_fetch_listed(builder, wanted_lines)
        # With many keys their sums outgrow the cache, and waiting for them would double the time.
        with builder.if_then(accumulate):
            for later_row in _tile_rows(builder, out_column, builder.add(row, I64(TILE_ROWS)), out_stride):
                for pointer in _registers(builder, later_row, I8):
                    prefetch.emit_fetch(builder, pointer)
        left_rows = _tile_rows(builder, left, row, left_stride)
        operands = (left_rows, left_step, _advance(builder, right, column, I64(4)), right_step, pairs)
        if halves.register_lanes() == vectors.REGISTER_LANES:
            sums = _sum_tile(builder, *operands)
        else:
            sums = _sum_tile_in_parts(builder, *operands, builder.sub(columns, column))
        out_rows = _tile_rows(builder, out_column, row, out_stride)
        targets = [target for out_row in out_rows for target in _registers(builder, out_row, REGISTER)]
        factors = vectors.broadcast(builder, factor, vectors.REGISTER_LANES)
        results = [builder.fmul(builder.load(total), factors) for total in sums]
        with builder.if_else(accumulate) as (adding, setting):
            with adding:
                for result, target in zip(results, targets, strict=True):
                    builder.store(builder.fadd(result, builder.load(target)), target)
            with setting:
                for result, target in zip(results, targets, strict=True):
                    builder.store(result, target)


def _sum_tile(
    builder: Builder, left_rows: list[Value], left_step: Value, right: Value, right_step: Value, pairs: Value
) -> list[Value]:
    """Emit the innermost loop. Return the tile's sums row by row, as variables to keep in registers."""
    sums = [[cgutils.alloca_once_value(builder, REGISTER(None)) for _ in _REGISTER_OFFSETS] for _ in left_rows]
    with cgutils.for_range(builder, pairs) as loop:
        right_row = _advance(builder, right, loop.index, right_step)
        right_pairs = [builder.load(pointer) for pointer in _registers(builder, right_row, _PAIRS)]
        for left_row, row_sums in zip(left_rows, sums, strict=True):
            left_pair = _spread_pair(builder, _advance(builder, left_row, loop.index, left_step))
            for total, right_pair in zip(row_sums, right_pairs, strict=True):
                _multiply_add(builder, total, left_pair, right_pair)
    return [total for row_sums in sums for total in row_sums]


def _sum_tile_in_parts(
    builder: Builder,
    left_rows: list[Value],
    left_step: Value,
    right: Value,
    right_step: Value,
    pairs: Value,
    columns: Value,
) -> list[Value]:
    """The same for AVX2. Each part has eight registers of sums, which leaves as many for the operands."""
    sums = [[cgutils.alloca_once_value(builder, REGISTER(None)) for _ in _REGISTER_OFFSETS] for _ in left_rows]
    height = TILE_ROWS // 2
    for side, offset in enumerate(_REGISTER_OFFSETS):
        is_padding = builder.icmp_signed("<=", columns, I64(side * vectors.REGISTER_LANES))
        for first in range(0, TILE_ROWS, height):
            with cgutils.for_range(builder, builder.select(is_padding, I64(0), pairs)) as loop:
                pointer = builder.gep(_advance(builder, right, loop.index, right_step), [offset])
                right_pair = builder.load(builder.bitcast(pointer, _PAIRS.as_pointer()))
                for row in range(first, first + height):
                    left_pair = _spread_pair(builder, _advance(builder, left_rows[row], loop.index, left_step))
                    _multiply_add(builder, sums[row][side], left_pair, right_pair)
    return [total for row_sums in sums for total in row_sums]


def _multiply_add(builder: Builder, variable: Value, left_pair: Value, right_pair: Value) -> None:
    total = builder.load(variable)
    if vectors.HAS_UNIT:
        total = vectors.call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", REGISTER, total, right_pair, left_pair)
    else:
        for factors in zip(_unpair(builder, left_pair), _unpair(builder, right_pair), strict=True):
            total = vectors.call(builder, "llvm.fma.v16f32", REGISTER, *factors, total)
    builder.store(total, variable)


def _spread_pair(builder: Builder, pointer: Value) -> Value:
    return vectors.broadcast(builder, builder.load(builder.bitcast(pointer, I32.as_pointer())), vectors.REGISTER_LANES)


def _unpair(builder: Builder, pairs: Value) -> list[Value]:
    words = builder.and_(pairs, vectors.constant(_PAIRS, -(2**16))), builder.shl(pairs, vectors.constant(_PAIRS, 16))
    return [builder.bitcast(word, REGISTER) for word in words]


def _advance(builder: Builder, pointer: Value, count: Value, stride: Value) -> Value:
    return builder.gep(pointer, [builder.mul(count, stride)])


def _tile_rows(builder: Builder, matrix: Value, first_row: Value, stride: Value) -> list[Value]:
    first = _advance(builder, matrix, first_row, stride)
    return [_advance(builder, first, I64(row), stride) for row in range(TILE_ROWS)]


def _registers(builder: Builder, row: Value, register: Value) -> list[Value]:
    return [builder.bitcast(builder.gep(row, [offset]), register.as_pointer()) for offset in _REGISTER_OFFSETS]
