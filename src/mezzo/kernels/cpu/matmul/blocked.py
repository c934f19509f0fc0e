"""The matmul for a CPU with no native 16-bit instructions (after Goto and van de Geijn, 2008).

Any fast matmul packs its operands into panels first. This one widens them as it does so, and rounds as it writes the
result, so no tensor is ever held in fp32. A panel holds a tile's rows, with the values of each step side by side.
"""

import torch

from mezzo.kernels.cpu import halves, simd
from mezzo.kernels.cpu.matmul.tiles import Block, Job, Tiling, Unpack, locate, read_bias, read_lines, write_result
from mezzo.kernels.cpu.simd import F32, I16, I32, Value, Variable
from mezzo.kernels.cpu.threads import read_job

_UNROLLED = 4
_LINES = 8


def panel_depth() -> int:
    """Steps in one block. A panel of the weights then stays in the L1 cache."""
    return 256 if simd.vector_width() == 8 else 128


def _tile_shape() -> tuple[int, int]:
    """The sums fill three quarters of the registers, so that few reads compete with the multiplications."""
    return (6, 16) if simd.vector_width() == 8 else (8, 48)


def tiling() -> Tiling:
    """A task's panels of inputs stay in the L2 cache, and its sums in L3."""
    if simd.vector_width() == 8:
        return Tiling(_tile_shape(), largest_task=(264, 768), packing_costs=(8, 8))
    return Tiling(_tile_shape(), largest_task=(384, 768), packing_costs=(8, 8), slack=0.2)


def scratch_bytes(task_rows: int, task_columns: int) -> int:
    return 4 * (panel_depth() * (task_rows + task_columns) + task_rows * task_columns)


def emit(
    dtype: torch.dtype,
    result_dtype: torch.dtype,
    address: Value,
    task: Value,
    input_panels: Value,
    unpack: Unpack | None = None,
) -> None:
    """The result is in `dtype` or fp32."""
    job = read_job(Job, address)
    height, width = _tile_shape()
    start = task.constant(0)
    first_row, first_column, rows, columns = locate(job, task)
    most_steps = panel_depth()
    weight_panels = input_panels + job.task_rows * (4 * most_steps)
    all_sums = weight_panels + job.task_columns * (4 * most_steps)

    with simd.loop(start, job.inner, most_steps) as first_step:
        depth = simd.minimum(job.inner - first_step, most_steps)
        is_last = first_step + depth >= job.inner
        inputs = job.inputs + first_row * job.inputs_stride + first_step * job.inputs_inner_stride
        weight = job.weight + first_column * job.weight_stride + first_step * job.weight_inner_stride
        _pack(input_panels, Block(inputs, job.inputs_stride, job.inputs_inner_stride, rows, depth), height, dtype)
        weights = Block(weight, job.weight_stride, job.weight_inner_stride, columns, depth)
        if unpack is not None:
            weights = unpack(first_column, columns, first_step, depth)
        _pack(weight_panels, weights, width, dtype)
        with simd.loop(start, columns, width) as column, simd.loop(start, rows, height) as row:
            sums = all_sums + (column * job.task_rows + row * width) * 4
            for line in range(height):
                simd.prefetch(sums + 4 * line * width)
            with simd.rarely(is_last):  # The result's rows lie far apart, so the CPU would not fetch them itself.
                for line in range(height):
                    offset = (first_row + row + line) * job.columns + first_column + column
                    simd.prefetch(job.result + offset * result_dtype.itemsize)
            tile = _multiply(input_panels + row * (4 * most_steps), weight_panels + column * (4 * most_steps), depth)
            _add_to_sums(sums, tile, is_first=first_step < 1)
            with simd.rarely(is_last):
                _write_tile(job, sums, first_row + row, first_column + column, dtype, result_dtype)


def _multiply(input_panel: Value, weight_panel: Value, depth: Value) -> list[Variable]:
    """One tile, row by row. The panels are padded with zeros, so the loop may run past `depth`."""
    height, width = _tile_shape()
    count = simd.vector_width()
    tile = [Variable(simd.zeros(depth, F32, count)) for _ in range(height * width // count)]
    with simd.loop(depth.constant(0), depth, _UNROLLED) as first:
        inputs = input_panel + first * (4 * height)
        weights = weight_panel + first * (4 * width)
        for step in range(_UNROLLED):
            line = [simd.load(weights + 4 * (step * width + start), F32, count) for start in range(0, width, count)]
            totals = iter(tile)
            for row in range(height):
                factor = simd.load(inputs + 4 * (step * height + row), F32)
                for values, total in zip(line, totals, strict=False):
                    total.set(simd.addcmul(total.get(), values, factor))
    return tile


def _add_to_sums(sums: Value, tile: list[Variable], is_first: Value) -> None:
    count = simd.vector_width()
    for index, total in enumerate(tile):
        address = sums + 4 * index * count
        simd.store(address, simd.where(is_first, total.get(), total.get() + simd.load(address, F32, count)))


def _write_tile(
    job: Job, sums: Value, first_row: Value, column: Value, dtype: torch.dtype, result_dtype: torch.dtype
) -> None:
    height, width = _tile_shape()
    bias = read_bias(job, dtype, column, width)
    with simd.loop(sums.constant(0), simd.minimum(job.rows - first_row, height)) as row:
        values = simd.load(sums + row * (4 * width), F32, width) + bias
        write_result(job, result_dtype, first_row + row, column, values)


def _pack(target: Value, block: Block, width: int, dtype: torch.dtype) -> None:
    """Rows past the last are zeros. The loops follow the matrix's own layout."""
    start = block.rows.constant(0)
    side = max(_LINES, min(width, simd.vector_width()))
    # AVX-512 shuffles across a whole register at no extra cost, so there two steps move as one word.
    steps_at_once = 2 * side if simd.vector_width() > _LINES else side

    def write(row: Value, step: Value, offset: int, vectors: list[Value]) -> None:
        corner = target + (row * panel_depth() + step * width + offset) * 4
        for index, vector in enumerate(vectors):
            simd.store(corner + 4 * index * width, halves.widen(vector, dtype).first(min(side, width - offset)))

    def rest(row: Value, step: Value) -> tuple[Value, Value, Value]:
        return block.address + row * block.stride + step * block.inner_stride, block.rows - row, block.depth - step

    with simd.either(block.is_row_major()) as (row_major, column_major):
        with (
            row_major,
            simd.loop(start, block.rows, width) as row,
            simd.loop(start, block.depth, steps_at_once) as step,
        ):
            for offset in range(0, width, side):
                corner, rows, steps = rest(row + offset, step)
                lines = read_lines(corner, block.stride, (side, steps_at_once), rows, steps, block.stride * width)
                write(row, step, offset, _as_steps(lines))
        with column_major, simd.loop(start, block.depth, _LINES) as step, simd.loop(start, block.rows, width) as row:
            for offset in range(0, width, side):
                corner, rows, steps = rest(row + offset, step)
                lines = read_lines(corner, block.inner_stride, (_LINES, side), steps, rows, block.inner_stride * _LINES)
                write(row, step, offset, lines)


def _as_steps(rows: list[Value]) -> list[Value]:
    """Transpose a square of values, or of words."""
    if rows[0].lanes == len(rows):
        return simd.transposed(rows)
    words = simd.transposed([row.view(I32, len(rows)) for row in rows])
    return [step.to(I16) for pair in words for step in (pair, pair.shift_unsigned(16))]
