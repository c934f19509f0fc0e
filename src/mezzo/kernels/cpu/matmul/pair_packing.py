"""Copying a block of a bf16 matrix as pairs, a square of 32 rows and 32 steps at a time. Zeros fill up the squares."""

from mezzo.kernels.cpu import pairs, simd
from mezzo.kernels.cpu.matmul.packing import Block, read_lines
from mezzo.kernels.cpu.pairs import VALUES, WORDS
from mezzo.kernels.cpu.simd import I32, Value


def pack(target: Value, target_stride: int, block: Block, by_rows: bool) -> None:
    """A line of the target holds all pairs of one row, or else one pair of every row."""
    start = block.rows.constant(0)

    def write(row: Value, step: Value, square: list[Value], is_by_rows: bool) -> None:
        corner = target + (row * target_stride + step * 2 if by_rows else (step >> 1) * target_stride + row * 4)
        for index, words in enumerate(square if is_by_rows == by_rows else simd.transposed(square)):
            simd.store(corner + index * target_stride, words)

    # Either way round, the loops follow the matrix's own layout.
    with simd.either(block.is_along_the_sum()) as (along, across):
        with along, simd.loop(start, block.rows, WORDS) as row, simd.loop(start, block.depth, VALUES) as step:
            corner, ahead = block.address + row * block.stride + step * 2, block.stride * WORDS
            lines = read_lines(corner, block.stride, (WORDS, VALUES), block.rows - row, block.depth - step, ahead)
            write(row, step, [line.view(I32, WORDS) for line in lines], is_by_rows=True)
        with across, simd.loop(start, block.depth, VALUES) as step, simd.loop(start, block.rows, VALUES) as row:
            corner, ahead = block.address + step * block.step + row * 2, block.step * VALUES
            lines = read_lines(corner, block.step, (VALUES, VALUES), block.depth - step, block.rows - row, ahead)
            both = [pairs.interleave(*two).split(2) for two in zip(lines[::2], lines[1::2], strict=True)]
            for half in (0, 1):
                write(row + half * WORDS, step, [words[half] for words in both], is_by_rows=False)
