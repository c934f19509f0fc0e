"""The kernels' memory: the record that describes a call, a thread's scratch buffers, and packing operands into them.

A matrix is `(address, stride of rows, rows, columns)`. Packed, its columns are zero-padded to a multiple of 32:
as *rows* it is otherwise unchanged, as *pairs* each two rows are interleaved, and as *columns* it is
transposed in 32-bit words, so that each lane of a vector holds one of 32 rows.
"""

from typing import Any

import numpy as np

from mezzo.kernels.cpu import simd
from mezzo.kernels.cpu.attention import vectors
from mezzo.kernels.cpu.attention.vectors import FLOATS_BYTES, REGISTER_LANES, Int, Void, compiled
from mezzo.kernels.cpu.simd import F32, LANES, Value

# A record inside compiled code, with its fields as attributes.
Record = Any
Matrix = tuple[int, int, int, int]

# Keys whose bf16 weights are made and multiplied at once, while they are still in the L1 cache.
KEY_BLOCK = 64


def _integers(*names: str) -> list[tuple[str, Any]]:
    return [(name, np.int64) for name in names]


# Strides are in bytes, and 0 along a broadcast axis. Only in a mask may the columns be apart.
TENSOR = np.dtype(_integers("address", "batch_stride", "head_stride", "row_stride", "column_stride", "rows", "columns"))
TENSORS = ("query", "key", "value", "mask", "output", "grad_output", "grad_query", "grad_key", "grad_value")

# Where each buffer starts in a thread's scratch memory. `launch` gives their shapes.
BUFFERS = (
    "prefetch_queue",
    "staging",
    "scores",
    "query_columns",
    "key_rows",
    "value_pairs",
    "weight_pairs",
    "output_sums",
    "grad_weights",
    "grad_output_columns",
    "grad_output_pairs",
    "query_pairs",
    "key_pairs",
    "value_rows",
    "weight_rows",
    "grad_score_rows",
    "grad_score_pairs",
    "remainder_rows",
    "remainder_pairs",
    "grad_query_sums",
    "grad_key_sums",
    "grad_value_sums",
)

JOB = np.dtype(
    [
        *((name, TENSOR) for name in TENSORS),
        ("offsets", _integers(*BUFFERS)),
        *_integers("key_heads", "group", "parts", "mask_item_bytes", "is_causal", "keeps_remainder"),
        *_integers("drop_threshold", "query_seed", "key_seed"),
        ("keep_factor", np.float32),
        ("scale", np.float32),
    ]
)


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
def _transpose_square(target: Value, source: Value, source_stride: Value) -> None:
    rows = [simd.load(source + source_stride * row, F32, REGISTER_LANES) for row in range(REGISTER_LANES)]
    # Each round rotates the 8 bits of (row, column) by one place, so four of them swap the two.
    for _ in range(4):
        rows = [half for two in zip(rows[:8], rows[8:], strict=True) for half in simd.interleave(*two).split(2)]
    for index, row in enumerate(rows):
        simd.store(target + index * FLOATS_BYTES, row)


@vectors.instruction(Void, Int, Int)
def clear(address: Value, size: Value) -> None:
    simd.zero_bytes(address, size)
