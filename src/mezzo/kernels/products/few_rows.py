"""The product of a few rows, as when sampling. It reads each weight once, in the order in which they are stored."""

import functools

import torch

from mezzo.kernels import halves, lanes
from mezzo.kernels.emitting import emitted, read_job
from mezzo.kernels.lanes import F32, Value, Variable
from mezzo.kernels.products.job import Job
from mezzo.kernels.threads import Kernel

# One cache line of weights, from each of several lines of the matrix at once.
_RUN, _LINES = 32, 4
_TASK_COLUMNS, _MOST_TASK_COLUMNS = 128, 2048


def task_columns(columns: int, by_columns: bool, threads: int) -> int:
    """Stored by columns, a task reads a piece of every line, so the pieces are made as long as they can be."""
    return min(_MOST_TASK_COLUMNS, -(-columns // (threads * _RUN)) * _RUN) if by_columns else _TASK_COLUMNS


def scratch_bytes(rows: int, columns: int, inner: int) -> int:
    """The fp32 sums, and then the widened inputs."""
    return 4 * rows * (columns + inner + 2 * _RUN)


@functools.cache
def build(dtype: torch.dtype, by_columns: bool) -> Kernel:
    name = halves.kernel_name("few_rows_by_columns" if by_columns else "few_rows", dtype)
    return emitted(name, functools.partial(_emit_task, dtype, by_columns))


def _emit_task(dtype: torch.dtype, by_columns: bool, address: Value, task: Value, sums: Value) -> None:
    job, start = read_job(Job, address), task.constant(0)
    first = task * job.task_columns
    columns = lanes.minimum(job.columns - first, job.task_columns)
    inputs = sums + job.rows * job.task_columns * 4
    with lanes.loop(start, job.rows) as row, lanes.loop(start, job.inner + _LINES, _RUN) as step:
        values = halves.load_first(job.inputs + row * job.inputs_stride + step * 2, dtype, _RUN, job.inner - step)
        lanes.store(_row_of(inputs, job, row) + step * 4, values)
    with lanes.loop(start, job.rows * job.task_columns, _RUN) as place:
        lanes.store(sums + place * 4, lanes.zeros(sums, F32, _RUN))

    (_add_lines if by_columns else _take_dots)(job, dtype, inputs, job.weight + first * job.weight_stride, sums, columns)

    with lanes.loop(start, job.rows) as row, lanes.loop(start, columns, _RUN) as column:
        total = Variable(lanes.load(sums + (row * job.task_columns + column) * 4, F32, _RUN))
        with lanes.rarely(job.bias > 0):
            total.set(total.get() + halves.load_first(job.bias + (first + column) * 2, dtype, _RUN, columns - column))
        halves.store_first(job.result + (row * job.columns + first + column) * 2, total.get(), dtype, columns - column)


def _row_of(inputs: Value, job: Job, row: Value) -> Value:
    return inputs + row * (job.inner + 2 * _RUN) * 4


def _take_dots(job: Job, dtype: torch.dtype, inputs: Value, weight: Value, sums: Value, columns: Value) -> None:
    """Each line of the matrix is one column's weights."""
    start, count = sums.constant(0), halves.register_lanes()
    with lanes.loop(start, columns, _LINES) as column, lanes.loop(start, job.rows) as row:
        # Past the last column it is read again, and those sums are never written out.
        lines = [weight + lanes.minimum(column + line, columns - 1) * job.weight_stride for line in range(_LINES)]
        totals = [Variable(lanes.zeros(sums, F32, 2 * count)) for _ in lines]
        with lanes.loop(start, job.inner, 2 * count) as step:
            factors = lanes.load(_row_of(inputs, job, row) + step * 4, F32, 2 * count)
            for total, line in zip(totals, lines, strict=True):
                lanes.prefetch(line + step * 2 + job.weight_stride * _LINES)
                values = halves.load_first(line + step * 2, dtype, 2 * count, job.inner - step)
                total.set(lanes.addcmul(total.get(), values, factors))
        for line, total in enumerate(totals):
            lanes.store(sums + (row * job.task_columns + column + line) * 4, total.get().sum())


def _add_lines(job: Job, dtype: torch.dtype, inputs: Value, weight: Value, sums: Value, columns: Value) -> None:
    """Each line of the matrix is one step of every column's sum."""
    start = sums.constant(0)
    with lanes.loop(start, job.inner, _LINES) as step, lanes.loop(start, job.rows) as row:
        factors = [lanes.load(_row_of(inputs, job, row) + (step + line) * 4, F32) for line in range(_LINES)]
        lengths = [lanes.where(step + line < job.inner, columns, 0) for line in range(_LINES)]
        with lanes.loop(start, columns, _RUN) as column:
            place = sums + (row * job.task_columns + column) * 4
            total = lanes.load(place, F32, _RUN)
            for line, (factor, length) in enumerate(zip(factors, lengths, strict=True)):
                run = weight + (step + line) * job.weight_step + column * 2
                lanes.prefetch(run + job.weight_step * _LINES)
                total = lanes.addcmul(total, halves.load_first(run, dtype, _RUN, length - column), factor)
            lanes.store(place, total)
