"""The product for a CPU with AVX-512 bf16.

That unit is so fast that copying and waiting for memory would take a good part of the time. So the inputs are read
in place if their layout allows, a panel of the weights is packed just before its use, and its tiles fetch the next.
"""

import functools

from mezzo.kernels.cpu import pairs, simd
from mezzo.kernels.cpu.emitting import emitted, read_job
from mezzo.kernels.cpu.matmul.job import Job, locate
from mezzo.kernels.cpu.matmul.packing import Block
from mezzo.kernels.cpu.matmul.pair_packing import pack
from mezzo.kernels.cpu.matmul.tiling import Tiling
from mezzo.kernels.cpu.pairs import VALUES, WORDS
from mezzo.kernels.cpu.simd import F32, I32, Value, Variable
from mezzo.kernels.cpu.threads import CACHE_LINE, Kernel

# A tile has 16 registers of sums, which hides the instruction's latency, and needs 8 reads for 16 multiplications.
HEIGHT, WIDTH = 4, 4 * WORDS
# Steps of the sum in one block. It is an odd number of cache lines, so that packed rows do not evict each other.
_DEPTH = 25 * VALUES
_TILE_BYTES = 4 * HEIGHT * WIDTH

Tile = list[Variable]
# Cache lines to fetch during one tile: where they start, and how many bytes on they lie for each step of the sum.
Stream = tuple[Value, Value | int]


def tiling(inputs_are_by_rows: bool) -> Tiling:
    """Inputs that must be packed stay in the second-level cache, beside the sums."""
    if inputs_are_by_rows:
        return Tiling((HEIGHT, WIDTH), largest_task=(512, 512), packing_costs=(3, 10), slack=0.3)
    return Tiling((HEIGHT, WIDTH), largest_task=(256, 768), packing_costs=(20, 10), slack=0.2)


def scratch_bytes(task_rows: int, task_columns: int) -> int:
    return 2 * _DEPTH * (WIDTH + task_rows + VALUES) + 4 * task_rows * task_columns


@functools.cache
def build() -> Kernel:
    return emitted("paired", _emit_task)


def _emit_task(address: Value, task: Value, panel: Value) -> None:
    job, start = read_job(Job, address), task.constant(0)
    first_row, first_column, rows, columns = locate(job, task)
    packed_inputs = panel + 2 * _DEPTH * WIDTH
    all_sums = packed_inputs + (job.task_rows + VALUES) * (2 * _DEPTH)

    with simd.loop(start, job.inner, _DEPTH) as first_step:
        depth = simd.minimum(job.inner - first_step, _DEPTH)
        is_last = first_step + depth >= job.inner
        corner = job.inputs + first_row * job.inputs_stride + first_step * job.inputs_step
        source = Block(corner, job.inputs_stride, job.inputs_step, rows, depth)
        inputs = _as_whole_rows(source, packed_inputs)
        with simd.loop(start, columns, WIDTH) as column:
            corner = job.weight + (first_column + column) * job.weight_stride + first_step * job.weight_step
            weight = Block(corner, job.weight_stride, job.weight_step, simd.minimum(columns - column, WIDTH), depth)
            pack(panel, 4 * WIDTH, weight, by_rows=False)
            beside, deeper = weight.stride * WIDTH, weight.step * _DEPTH - weight.stride * column
            upcoming = weight._replace(
                address=corner + simd.where((column + WIDTH < columns) | is_last, beside, deeper)
            )
            with simd.loop(start, rows, HEIGHT) as row:
                sums = all_sums + (column * job.task_rows + row * WIDTH) * 4
                result = job.result + ((first_row + row) * job.columns + first_column + column) * 2
                for line in range(2 * HEIGHT):
                    place = result + job.columns * (line // 2 * 2) + line % 2 * CACHE_LINE
                    simd.prefetch(simd.where(is_last, place, sums))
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
    needs_copy = simd.where(inputs.is_along_the_sum(), inputs.depth % VALUES, 1) > 0
    with simd.rarely(needs_copy):
        pack(spare, 2 * _DEPTH, inputs, by_rows=True)
    return inputs._replace(
        address=simd.where(needs_copy, spare, inputs.address),
        stride=simd.where(needs_copy, 2 * _DEPTH, inputs.stride),
    )


def _resume(sums: Value, first_step: Value) -> Tile:
    tile = [Variable(simd.zeros(sums, F32, WORDS)) for _ in range(HEIGHT * WIDTH // WORDS)]
    with simd.rarely(first_step > 0):
        for index, total in enumerate(tile):
            total.set(simd.load(sums + 4 * index * WORDS, F32, WORDS))
    return tile


def _share_of_next_block(inputs: Block, tile: Value) -> Stream:
    """For inputs stored by columns, the streams of as many tiles as there are rows cover it."""
    turn = simd.where(tile < inputs.rows, tile, 0)
    return inputs.address + inputs.step * (turn % VALUES + _DEPTH) + turn // VALUES * CACHE_LINE, inputs.step


def _share_of_panel(panel: Block, tile: Value) -> list[Stream]:
    """Those of 32 tiles cover it. An unaligned panel's first lines came with the panel before."""
    turn = tile % VALUES
    starts = (
        simd.where(panel.is_along_the_sum(), (turn * 2 + side) * panel.stride, turn * panel.step + side * CACHE_LINE)
        for side in (0, 1)
    )
    return [(panel.address + start + (CACHE_LINE - 1), panel.step) for start in starts]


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
                    total.set(pairs.multiply_add(total.get(), words, factors))


def _write_tile(job: Job, tile: Tile, result: Value, rows: Value, column: Value) -> None:
    for first in range(0, WIDTH, VALUES):
        mask, has_bias = pairs.first_lanes(job.columns - column - first), job.bias > 0
        # A masked read of no page at all is slow, so with no bias it points at the result.
        bias = simd.where(has_bias, job.bias + column * 2, result) + 2 * first
        low, high = pairs.widen(pairs.load(bias, simd.where(has_bias, mask, 0)))
        for row in range(HEIGHT):
            index = (row * WIDTH + first) // WORDS
            values = pairs.narrow(tile[index].get() + low, tile[index + 1].get() + high)
            pairs.store(result + job.columns * (2 * row) + 2 * first, values, simd.where(rows > row, mask, 0))
