"""Widening a block of a 16-bit matrix into panels of fp32, which a tile of the product reads straight through.

A panel holds `width` rows of the matrix, with the values of each step of the sum side by side.
"""

from typing import NamedTuple

import torch

from mezzo.kernels import halves, lanes
from mezzo.kernels.lanes import I16, Value

SQUARE = 8
# Steps of the sum in one block: a panel of the weights then takes half of the first-level cache.
DEPTH = 256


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
    start = block.rows.constant(0)
    with lanes.either(block.is_along_the_sum()) as (along_the_sum, across_the_sum):
        with along_the_sum, lanes.loop(start, block.rows, width) as row, lanes.loop(start, block.depth, SQUARE) as step:
            _pack_squares(target, block, row, step, width, dtype, transposing=True)
        with (
            across_the_sum,
            lanes.loop(start, block.depth, SQUARE) as step,
            lanes.loop(start, block.rows, width) as row,
        ):
            _pack_squares(target, block, row, step, width, dtype, transposing=False)


def _pack_squares(
    target: Value, block: Block, row: Value, step: Value, width: int, dtype: torch.dtype, transposing: bool
) -> None:
    panel, square = target + (row * DEPTH + step * width) * 4, (SQUARE, SQUARE)
    for offset in range(0, width, SQUARE):
        corner = block.address + (row + offset) * block.stride + step * block.step
        rows, steps = block.rows - (row + offset), block.depth - step
        if transposing:
            vectors = lanes.transposed(
                read_lines(corner, block.stride, square, rows, steps, ahead=block.stride * width)
            )
        else:
            vectors = read_lines(corner, block.step, square, steps, rows, ahead=block.step * SQUARE)
        for index, vector in enumerate(vectors):
            lanes.store(
                panel + (index * width + offset) * 4, halves.widen(vector, dtype).first(min(SQUARE, width - offset))
            )


def read_lines(
    corner: Value, stride: Value, shape: tuple[int, int], lines: Value, length: Value, ahead: Value
) -> list[Value]:
    """`shape` lines by values. At the edge of the block they come from a copy that is filled up with zeros."""
    count, width = shape
    padded, is_short = lanes.stack_buffer(corner, 2 * count * width), (lines < count) | (length < width)
    with lanes.rarely(is_short):
        lanes.zero_bytes(padded, 2 * count * width)
        with lanes.loop(lines.constant(0), lanes.minimum(lines, count)) as line:
            size = lanes.maximum(lanes.minimum(length, width), 0) * 2
            lanes.copy_bytes(padded + line * 2 * width, corner + line * stride, size)
    for index in range(count):
        lanes.prefetch(corner + stride * index + ahead)
    corner, stride = lanes.where(is_short, padded, corner), lanes.where(is_short, 2 * width, stride)
    return [lanes.load(corner + stride * index, I16, width) for index in range(count)]
