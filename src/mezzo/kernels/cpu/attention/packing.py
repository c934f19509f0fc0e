"""Copies between tensors and the zero-padded layouts that `products.multiply` reads.

A matrix is `(address, stride of rows, rows, columns)`. Packed, its columns are padded to a multiple of 32:
as *rows* it is otherwise unchanged, as *pairs* each two rows are interleaved, and as *columns* it is
transposed in 32-bit words, so that each lane of a vector holds one of 32 rows.
"""

from numba.core import cgutils

from mezzo.kernels.cpu.attention import vectors
from mezzo.kernels.cpu.attention.job import Record
from mezzo.kernels.cpu.attention.vectors import (
    FLOATS_BYTES,
    I64,
    LANES,
    REGISTER,
    REGISTER_LANES,
    Builder,
    Int,
    Value,
    Void,
    compiled,
)

Matrix = tuple[int, int, int, int]


@compiled
def round_up(count: int, multiple: int) -> int:
    return (count + multiple - 1) // multiple * multiple


@compiled
def matrix(tensor: Record, batch: int, head: int, first_row: int, most_rows: int) -> Matrix:
    address = tensor.address + batch * tensor.batch_stride + head * tensor.head_stride
    rows = min(most_rows, tensor.rows - first_row)
    return address + first_row * tensor.row_stride, tensor.row_stride, rows, tensor.columns


@compiled
def pack_rows(target: int, source: Matrix, padded_rows: int) -> None:
    address, stride, rows, columns = source
    for row in range(padded_rows):
        for column in range(0, columns, LANES):
            count = columns - column if row < rows else 0
            vectors.store_halves(target, vectors.load_first_halves(address + row * stride + 2 * column, count))
            target += vectors.HALVES_BYTES


@compiled
def pack_pairs(target: int, source: Matrix, padded_rows: int) -> None:
    address, stride, rows, columns = source
    for row in range(0, padded_rows, 2):
        for column in range(0, columns, LANES):
            start = address + row * stride + 2 * column
            even = vectors.load_first_halves(start, columns - column if row < rows else 0)
            odd = vectors.load_first_halves(start + stride, columns - column if row + 1 < rows else 0)
            vectors.store_pairs(target, even, odd)
            target += FLOATS_BYTES


@compiled
def pack_columns(target: int, source: Matrix, staging: int) -> None:
    words = round_up(source[3], LANES) // 2
    pack_rows(staging, source, LANES)
    transpose(target, staging, words)


@compiled
def unpack(target: Matrix, sums: int, factor: float) -> None:
    """Write `factor` times the padded rows of fp32 at `sums` to a tensor."""
    address, stride, rows, columns = target
    for row in range(rows):
        for column in range(0, columns, LANES):
            halves = vectors.narrow(vectors.load(sums) * vectors.splat(factor))
            vectors.store_first_halves(address + row * stride + 2 * column, halves, columns - column)
            sums += FLOATS_BYTES


@compiled
def transpose(target: int, source: int, words: int) -> None:
    """Turn 32 rows of `words` 32-bit words, a multiple of 16, into `words` rows of 32."""
    for row in range(0, LANES, REGISTER_LANES):
        for word in range(0, words, REGISTER_LANES):
            _transpose_square(target + word * FLOATS_BYTES + 4 * row, source + 4 * (row * words + word), 4 * words)


@vectors.instruction(Void, Int, Int, Int)
def _transpose_square(builder: Builder, target: Value, source: Value, source_stride: Value) -> None:
    addresses = (builder.add(source, builder.mul(source_stride, I64(row))) for row in range(REGISTER_LANES))
    rows = [vectors.read(builder, address, REGISTER) for address in addresses]
    # Each riffle rotates the 8 bits of (row, column) by one place, so four of them swap the two.
    for _ in range(4):
        riffled = (vectors.interleave(builder, *two) for two in zip(rows[:8], rows[8:], strict=True))
        rows = [half for vector in riffled for half in vectors.split(builder, vector)]
    for index, row in enumerate(rows):
        vectors.write(builder, builder.add(target, I64(index * FLOATS_BYTES)), row)


@vectors.instruction(Void, Int, Int)
def clear(builder: Builder, address: Value, size: Value) -> None:
    cgutils.memset(builder, builder.inttoptr(address, vectors.I8.as_pointer()), size, 0)
