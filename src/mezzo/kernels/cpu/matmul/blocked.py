"""The product for a CPU with no 16-bit unit (after Goto and van de Geijn, 2008).

Any fast product copies its operands into panels first. This one widens them as it does so, and rounds as it writes the
result, so no tensor is ever held in fp32.
"""

import functools

import torch

from mezzo.kernels.cpu import halves, simd
from mezzo.kernels.cpu.emitting import emitted, read_job
from mezzo.kernels.cpu.matmul.job import Job, locate, read_bias, write_run
from mezzo.kernels.cpu.matmul.packing import Block, pack, panel_depth
from mezzo.kernels.cpu.matmul.tiling import Tiling
from mezzo.kernels.cpu.simd import F32, Value, Variable
from mezzo.kernels.cpu.threads import Kernel

_UNROLLED = 4


def tile_shape() -> tuple[int, int]:
    """The sums fill three quarters of the registers, so that few reads compete with the multiplications."""
    return (6, 16) if halves.register_lanes() == 8 else (8, 48)


def tiling() -> Tiling:
    """A task's panels of inputs stay in the second-level cache, and its sums in the third."""
    if halves.register_lanes() == 8:
        return Tiling(tile_shape(), largest_task=(264, 768), packing_costs=(8, 8))
    return Tiling(tile_shape(), largest_task=(384, 768), packing_costs=(8, 8), slack=0.2)


def scratch_bytes(task_rows: int, task_columns: int) -> int:
    return 4 * (panel_depth() * (task_rows + task_columns) + task_rows * task_columns)


def build(dtype: torch.dtype, result_dtype: torch.dtype) -> Kernel:
    """The result is in `dtype` or fp32."""
    return _build(halves.kernel_name(f"blocked_to_{result_dtype.itemsize}_bytes", dtype), dtype, result_dtype)


@functools.cache
def _build(name: str, dtype: torch.dtype, result_dtype: torch.dtype) -> Kernel:
    return emitted(name, functools.partial(_emit_task, dtype, result_dtype))


def _emit_task(dtype: torch.dtype, result_dtype: torch.dtype, address: Value, task: Value, scratch: Value) -> None:
    job, (height, width), start = read_job(Job, address), tile_shape(), task.constant(0)
    first_row, first_column, rows, columns = locate(job, task)
    most_steps, input_panels = panel_depth(), scratch
    weight_panels = input_panels + job.task_rows * (4 * most_steps)
    all_sums = weight_panels + job.task_columns * (4 * most_steps)

    with simd.loop(start, job.inner, most_steps) as first_step:
        depth = simd.minimum(job.inner - first_step, most_steps)
        is_last = first_step + depth >= job.inner
        inputs = job.inputs + first_row * job.inputs_stride + first_step * job.inputs_step
        weight = job.weight + first_column * job.weight_stride + first_step * job.weight_step
        pack(input_panels, Block(inputs, job.inputs_stride, job.inputs_step, rows, depth), height, dtype)
        pack(weight_panels, Block(weight, job.weight_stride, job.weight_step, columns, depth), width, dtype)
        with simd.loop(start, columns, width) as column, simd.loop(start, rows, height) as row:
            sums = all_sums + (column * job.task_rows + row * width) * 4
            for line in range(height):
                simd.prefetch(sums + 4 * line * width)
            with simd.rarely(is_last):  # The result's rows lie far apart, so the CPU would not fetch them itself.
                for line in range(height):
                    place = (first_row + row + line) * job.columns + first_column + column
                    simd.prefetch(job.result + place * result_dtype.itemsize)
            tile = _multiply(input_panels + row * (4 * most_steps), weight_panels + column * (4 * most_steps), depth)
            _add_to_sums(sums, tile, is_first=first_step < 1)
            with simd.rarely(is_last):
                _write_tile(job, sums, first_row + row, first_column + column, dtype, result_dtype)


def _multiply(input_panel: Value, weight_panel: Value, depth: Value) -> list[Variable]:
    """One tile, row by row. The panels are filled up with zeros, so the loop may run past `depth`."""
    height, width = tile_shape()
    count = halves.register_lanes()
    tile = [Variable(simd.zeros(depth, F32, count)) for _ in range(height * width // count)]
    with simd.loop(depth.constant(0), depth, _UNROLLED) as first:
        inputs, weights = input_panel + first * (4 * height), weight_panel + first * (4 * width)
        for step in range(_UNROLLED):
            line = [simd.load(weights + 4 * (step * width + start), F32, count) for start in range(0, width, count)]
            totals = iter(tile)
            for row in range(height):
                factor = simd.load(inputs + 4 * (step * height + row), F32)
                for values, total in zip(line, totals, strict=False):
                    total.set(simd.addcmul(total.get(), values, factor))
    return tile


def _add_to_sums(sums: Value, tile: list[Variable], is_first: Value) -> None:
    count = halves.register_lanes()
    for index, total in enumerate(tile):
        place = sums + 4 * index * count
        simd.store(place, simd.where(is_first, total.get(), total.get() + simd.load(place, F32, count)))


def _write_tile(
    job: Job, sums: Value, first_row: Value, column: Value, dtype: torch.dtype, result_dtype: torch.dtype
) -> None:
    height, width = tile_shape()
    bias = read_bias(job, dtype, column, width)
    with simd.loop(sums.constant(0), simd.minimum(job.rows - first_row, height)) as row:
        values = simd.load(sums + row * (4 * width), F32, width) + bias
        write_run(job, result_dtype, first_row + row, column, values)
