"""The matmul for a CPU with AVX-512 bf16, whose dot product takes the steps in pairs.

It is so fast that copying and waiting for memory would take a good part of the time. So the inputs are read in place
if their layout allows, a panel of the weights is packed just before its use, and its tiles prefetch the next.
"""

import torch

from mezzo.kernels.cpu import halves, simd
from mezzo.kernels.cpu.matmul.tiles import Block, Job, Tiling, Unpack, locate, read_lines
from mezzo.kernels.cpu.simd import CACHE_LINE, F32, I1, I16, I32, Value, Variable
from mezzo.kernels.cpu.threads import read_job

# The 32-bit words and the bf16 values in one register.
WORDS = 16
VALUES = 32
# A tile has 16 registers of sums, which hides the instruction's latency, and needs 8 reads for 16 multiplications.
HEIGHT = 4
WIDTH = 4 * WORDS
# Steps in one block. It is an odd number of cache lines, so that packed rows do not evict each other.
DEPTH = 25 * VALUES
_TILE_BYTES = 4 * HEIGHT * WIDTH

Tile = list[Variable]
# Cache lines to fetch during one tile: where they start, and how many bytes further they lie at each step.
Stream = tuple[Value, Value | int]


def tiling(inputs_are_row_major: bool) -> Tiling:
    """Inputs that must be packed stay in the L2 cache, beside the sums."""
    if inputs_are_row_major:
        return Tiling((HEIGHT, WIDTH), largest_task=(512, 512), packing_costs=(3, 10), slack=0.3)
    return Tiling((HEIGHT, WIDTH), largest_task=(256, 768), packing_costs=(20, 10), slack=0.2)


def scratch_bytes(task_rows: int, task_columns: int) -> int:
    return 2 * DEPTH * (WIDTH + task_rows + VALUES) + 4 * task_rows * task_columns


def emit(address: Value, task: Value, panel: Value, unpack: Unpack | None = None) -> None:
    job = read_job(Job, address)
    start = task.constant(0)
    first_row, first_column, rows, columns = locate(job, task)
    packed_inputs = panel + 2 * DEPTH * WIDTH
    all_sums = packed_inputs + (job.task_rows + VALUES) * (2 * DEPTH)

    with simd.loop(start, job.inner, DEPTH) as first_step:
        depth = simd.minimum(job.inner - first_step, DEPTH)
        is_last = first_step + depth >= job.inner
        corner = job.inputs + first_row * job.inputs_stride + first_step * job.inputs_inner_stride
        source = Block(corner, job.inputs_stride, job.inputs_inner_stride, rows, depth)
        inputs = _as_whole_rows(source, packed_inputs)
        with simd.loop(start, columns, WIDTH) as column:
            corner = job.weight + (first_column + column) * job.weight_stride + first_step * job.weight_inner_stride
            width = simd.minimum(columns - column, WIDTH)
            weight = Block(corner, job.weight_stride, job.weight_inner_stride, width, depth)
            beside = weight.stride * WIDTH
            deeper = weight.inner_stride * DEPTH - weight.stride * column
            to_next = simd.where((column + WIDTH < columns) | is_last, beside, deeper)
            upcoming = weight._replace(address=corner + to_next)
            if unpack is not None:
                weight = upcoming = unpack(first_column + column, width, first_step, depth)
            _pack(panel, 4 * WIDTH, weight, by_rows=False)
            with simd.loop(start, rows, HEIGHT) as row:
                sums = all_sums + (column * job.task_rows + row * WIDTH) * 4
                result = job.result + ((first_row + row) * job.columns + first_column + column) * 2
                for line in range(2 * HEIGHT):
                    target = result + job.columns * (line // 2 * 2) + line % 2 * CACHE_LINE
                    simd.prefetch(simd.where(is_last, target, sums))
                tile = _resume(sums, first_step)
                later_inputs = _share_of_next_block(source, (column // WIDTH * rows + row) // HEIGHT)
                wanted = [(sums + _TILE_BYTES, 2), later_inputs, *_share_of_panel(upcoming, row // HEIGHT)]
                _multiply(tile, inputs, row, panel, wanted)
                with simd.either(is_last) as (finishing, going_on):
                    with finishing:
                        _write_tile(job, tile, result, rows - row, first_column + column)
                    with going_on:
                        for index, total in enumerate(tile):
                            simd.store(sums + 4 * index * WORDS, total.get())


def _as_whole_rows(inputs: Block, spare: Value) -> Block:
    """The block itself if its rows are whole registers of pairs, or else a copy whose rows are."""
    needs_copy = simd.where(inputs.is_row_major(), inputs.depth % VALUES, 1) > 0
    with simd.rarely(needs_copy):
        _pack(spare, 2 * DEPTH, inputs, by_rows=True)
    return inputs._replace(
        address=simd.where(needs_copy, spare, inputs.address),
        stride=simd.where(needs_copy, 2 * DEPTH, inputs.stride),
    )


def _resume(sums: Value, first_step: Value) -> Tile:
    tile = [Variable(simd.zeros(sums, F32, WORDS)) for _ in range(HEIGHT * WIDTH // WORDS)]
    with simd.rarely(first_step > 0):
        for index, total in enumerate(tile):
            total.set(simd.load(sums + 4 * index * WORDS, F32, WORDS))
    return tile


def _share_of_next_block(inputs: Block, tile: Value) -> Stream:
    """For column-major inputs, the streams of as many tiles as there are rows cover it."""
    turn = simd.where(tile < inputs.rows, tile, 0)
    start = inputs.address + inputs.inner_stride * (turn % VALUES + DEPTH) + turn // VALUES * CACHE_LINE
    return start, inputs.inner_stride


def _share_of_panel(panel: Block, tile: Value) -> list[Stream]:
    """Those of 32 tiles cover it. An unaligned panel's first lines came with the panel before."""
    turn = tile % VALUES
    streams: list[Stream] = []
    row_major = panel.is_row_major()
    for side in (0, 1):
        start = simd.where(row_major, (turn * 2 + side) * panel.stride, turn * panel.inner_stride + side * CACHE_LINE)
        streams.append((panel.address + start + (CACHE_LINE - 1), panel.inner_stride))
    return streams


def _multiply(tile: Tile, inputs: Block, row: Value, panel: Value, wanted: list[Stream]) -> None:
    """Meanwhile fetch the `wanted` streams and the next tile's rows. Past the last row, that one is read again."""
    rows = [inputs.address + simd.minimum(row + line, inputs.rows - 1) * inputs.stride for line in range(HEIGHT)]
    wanted = [*wanted, *((start + inputs.stride * HEIGHT, 2) for start in rows)]
    with simd.loop(row.constant(0), inputs.depth, VALUES) as step:
        for pair in range(WORDS):
            if pair % 2:
                start, pace = wanted[pair // 2]
                simd.prefetch(start + step * pace)
            line = panel + step * (2 * WIDTH) + 4 * pair * WIDTH
            weights = [simd.load(line + 4 * column, I32, WORDS) for column in range(0, WIDTH, WORDS)]
            totals = iter(tile)
            for start in rows:
                factors = simd.load(start + step * 2 + 4 * pair, I32)
                for words, total in zip(weights, totals, strict=False):
                    total.set(halves.dot_pairs_avx512(total.get(), words, factors.broadcast(WORDS)))


def _write_tile(job: Job, tile: Tile, result: Value, rows: Value, column: Value) -> None:
    for first in range(0, WIDTH, VALUES):
        # Bit `i` is set if the result has the `i`-th of these columns.
        mask = (column.constant(1) << simd.minimum(simd.maximum(job.columns - column - first, 0), VALUES)) - 1
        has_bias = job.bias > 0
        # A masked read of no page at all is slow, so with no bias it points at the result.
        bias = simd.where(has_bias, job.bias + column * 2, result) + 2 * first
        bits = simd.masked_load(bias, I16, _mask_if(has_bias, mask))
        low, high = (halves.widen(half, torch.bfloat16) for half in bits.split(2))
        for row in range(HEIGHT):
            index = (row * WIDTH + first) // WORDS
            values = halves.narrow_avx512(tile[index].get() + low, tile[index + 1].get() + high)
            simd.masked_store(result + job.columns * (2 * row) + 2 * first, values, _mask_if(rows > row, mask))


def _mask_if(condition: Value, bits: Value) -> Value:
    return simd.where(condition, bits, 0).to(I32).view(I1, VALUES)


def _pack(target: Value, target_stride: int, block: Block, by_rows: bool) -> None:
    """Copy a block in zero-padded squares. A line of the target holds one row's pairs, or one pair of every row."""
    start = block.rows.constant(0)

    def write(row: Value, step: Value, square: list[Value], is_by_rows: bool) -> None:
        corner = target + (row * target_stride + step * 2 if by_rows else (step >> 1) * target_stride + row * 4)
        for index, words in enumerate(square if is_by_rows == by_rows else simd.transposed(square)):
            simd.store(corner + index * target_stride, words)

    # The loops follow the matrix's own layout.
    with simd.either(block.is_row_major()) as (row_major, column_major):
        with row_major, simd.loop(start, block.rows, WORDS) as row, simd.loop(start, block.depth, VALUES) as step:
            corner = block.address + row * block.stride + step * 2
            ahead = block.stride * WORDS
            lines = read_lines(corner, block.stride, (WORDS, VALUES), block.rows - row, block.depth - step, ahead)
            write(row, step, [line.view(I32, WORDS) for line in lines], is_by_rows=True)
        with column_major, simd.loop(start, block.depth, VALUES) as step, simd.loop(start, block.rows, VALUES) as row:
            corner = block.address + step * block.inner_stride + row * 2
            ahead = block.inner_stride * VALUES
            steps = block.depth - step
            lines = read_lines(corner, block.inner_stride, (VALUES, VALUES), steps, block.rows - row, ahead)
            neighbours = zip(lines[::2], lines[1::2], strict=True)
            both = [simd.interleave(even, odd).view(I32, VALUES).split(2) for even, odd in neighbours]
            for half in (0, 1):
                write(row + half * WORDS, step, [words[half] for words in both], is_by_rows=False)
