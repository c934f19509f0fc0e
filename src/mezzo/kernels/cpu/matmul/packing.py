"""Widening a block of a 16-bit matrix into panels of fp32, which a tile of the product reads straight through.

A panel holds `width` rows of the matrix, with the values of each step of the sum side by side.
"""

from typing import NamedTuple

import torch

from mezzo.kernels.cpu import halves, simd
from mezzo.kernels.cpu.simd import I16, I32, Value

_LINES = 8


def panel_depth() -> int:
    """Steps of the sum in one block. A panel of the weights then stays in the first-level cache."""
    return 256 if halves.register_lanes() == 8 else 128


class Block(NamedTuple):
    """Part of a matrix. Either its stride or its step is one element."""

    address: Value
    stride: Value
    step: Value
    rows: Value
    depth: Value

    def is_along_the_sum(self) -> Value:
        return (self.step > 0) & (self.step <= 2)


def pack(target: Value, block: Block, width: int, dtype: torch.dtype) -> None:
    """Rows past the last are zeros. Either way round, the loops follow the matrix's own layout."""
    start, side = block.rows.constant(0), max(_LINES, min(width, halves.register_lanes()))
    # AVX-512 shuffles across a whole register at no extra cost, so there two steps move as one word.
    steps_at_once = 2 * side if halves.register_lanes() > _LINES else side

    def write(row: Value, step: Value, offset: int, vectors: list[Value]) -> None:
        corner = target + (row * panel_depth() + step * width + offset) * 4
        for index, vector in enumerate(vectors):
            simd.store(corner + 4 * index * width, halves.widen(vector, dtype).first(min(side, width - offset)))

    def locate(row: Value, step: Value) -> tuple[Value, Value, Value]:
        return block.address + row * block.stride + step * block.step, block.rows - row, block.depth - step

    with simd.either(block.is_along_the_sum()) as (along, across):
        with along, simd.loop(start, block.rows, width) as row, simd.loop(start, block.depth, steps_at_once) as step:
            for offset in range(0, width, side):
                corner, rows, steps = locate(row + offset, step)
                lines = read_lines(corner, block.stride, (side, steps_at_once), rows, steps, block.stride * width)
                write(row, step, offset, _as_steps(lines))
        with across, simd.loop(start, block.depth, _LINES) as step, simd.loop(start, block.rows, width) as row:
            for offset in range(0, width, side):
                corner, rows, steps = locate(row + offset, step)
                lines = read_lines(corner, block.step, (_LINES, side), steps, rows, block.step * _LINES)
                write(row, step, offset, lines)


def _as_steps(rows: list[Value]) -> list[Value]:
    """Transpose a square of values, or of words."""
    if rows[0].lanes == len(rows):
        return simd.transposed(rows)
    words = simd.transposed([row.view(I32, len(rows)) for row in rows])
    return [step.to(I16) for pair in words for step in (pair, pair.shift_unsigned(16))]


def read_lines(
    corner: Value, stride: Value, shape: tuple[int, int], lines: Value, length: Value, ahead: Value
) -> list[Value]:
    """`shape` lines by values. At the edge of the block they come from a copy that is filled up with zeros."""
    count, width = shape
    padded, is_short = simd.stack_buffer(corner, 2 * count * width), (lines < count) | (length < width)
    with simd.rarely(is_short):
        simd.zero_bytes(padded, 2 * count * width)
        with simd.loop(lines.constant(0), simd.minimum(lines, count)) as line:
            size = simd.maximum(simd.minimum(length, width), 0) * 2
            simd.copy_bytes(padded + line * 2 * width, corner + line * stride, size)
    for index in range(count):
        simd.prefetch(corner + stride * index + ahead)
    corner, stride = simd.where(is_short, padded, corner), simd.where(is_short, 2 * width, stride)
    return [simd.load(corner + stride * index, I16, width) for index in range(count)]
