"""The matmul of a few rows, as when sampling. A task reads one stretch of the weights' memory, once and in order."""

from collections.abc import Callable

import torch

from mezzo.kernels.cpu import halves, simd
from mezzo.kernels.cpu.matmul.tiles import Job, read_bias, write_result
from mezzo.kernels.cpu.simd import F32, Value, Variable
from mezzo.kernels.cpu.threads import read_job

# One cache line of weights.
CHUNK = 32
# The lines of the matrix that are read at once. They lie far apart, so that each is a stream that the CPU can follow.
_LINES = 4
TASK_COLUMNS = 128
_MOST_PARTS = 8
_PREFETCHED_BYTES = 1024


def task_steps(inner: int) -> int:
    """Column-major weights are split along the inner axis. That orders the sum, so it ignores the thread count."""
    return -(-inner // (_MOST_PARTS * CHUNK)) * CHUNK


def scratch_bytes(rows: int, inner: int) -> int:
    """The widened inputs, and then a task's sums."""
    return 4 * rows * (inner + CHUNK + TASK_COLUMNS)


def emit_row_major(dtype: torch.dtype, address: Value, task: Value, scratch: Value) -> None:
    """Each line of the matrix is one column's weights."""
    job = read_job(Job, address)
    start = task.constant(0)
    count = 2 * simd.vector_width()
    inputs = _widen_inputs(job, dtype, scratch, start, job.inner)
    sums = scratch + job.rows * (job.inner + CHUNK) * 4
    first = task * TASK_COLUMNS
    columns = simd.minimum(job.columns - first, TASK_COLUMNS)
    apart = (columns + _LINES - 1) // _LINES
    with simd.loop(start, apart) as column, simd.loop(start, job.rows) as row:
        # Past the last column it is read again, which gives the same sum.
        lines = [simd.minimum(column + apart * stream, columns - 1) for stream in range(_LINES)]
        totals = [Variable(simd.zeros(sums, F32, count)) for _ in lines]
        with simd.loop(start, job.inner, count) as step:
            factors = simd.load(inputs(row, step), F32, count)
            for total, line in zip(totals, lines, strict=True):
                weights = job.weight + (first + line) * job.weight_stride + step * 2
                total.set(simd.addcmul(total.get(), _read(weights, dtype, count, job.inner - step), factors))
        for total, line in zip(totals, lines, strict=True):
            simd.store(sums + (row * TASK_COLUMNS + line) * 4, total.get().sum())
    with simd.loop(start, job.rows) as row, simd.loop(start, columns, CHUNK) as column:
        _write(job, dtype, row, first + column, simd.load(sums + (row * TASK_COLUMNS + column) * 4, F32, CHUNK))


def emit_column_major(dtype: torch.dtype, address: Value, task: Value, scratch: Value) -> None:
    """Each line of the matrix is one step of every column's sum. The last task to finish adds up the parts."""
    job = read_job(Job, address)
    start = task.constant(0)
    first = task * job.task_steps
    steps = simd.minimum(job.inner - first, job.task_steps)
    inputs = _widen_inputs(job, dtype, scratch, first, steps)
    apart = (steps + _LINES - 1) // _LINES

    def sums(part: Value, row: Value, column: Value) -> Value:
        address: Value = job.partial_sums + ((part * job.rows + row) * job.task_columns + column) * 4
        return address

    with simd.loop(start, apart) as step, simd.loop(start, job.rows) as row:
        lines = [step + apart * stream for stream in range(_LINES)]
        factors = [simd.where(line < steps, simd.load(inputs(row, line), F32), 0.0) for line in lines]
        lengths = [simd.where(line < steps, job.columns, 0) for line in lines]
        with simd.loop(start, job.columns, CHUNK) as column:
            total = simd.where(step > 0, simd.load(sums(task, row, column), F32, CHUNK), 0.0)
            for line, factor, length in zip(lines, factors, lengths, strict=True):
                weights = job.weight + (first + line) * job.weight_inner_stride + column * 2
                total = simd.addcmul(total, _read(weights, dtype, CHUNK, length - column), factor)
            simd.store(sums(task, row, column), total)

    parts = (job.inner + job.task_steps - 1) // job.task_steps
    is_last = simd.atomic_increment(address + 8 * Job._fields.index("finished")) >= parts
    with simd.rarely(is_last), simd.loop(start, job.rows) as row, simd.loop(start, job.columns, CHUNK) as column:
        whole = Variable(simd.zeros(start, F32, CHUNK))
        with simd.loop(start, parts) as part:
            whole.set(whole.get() + simd.load(sums(part, row, column), F32, CHUNK))
        _write(job, dtype, row, column, whole.get())


def _widen_inputs(
    job: Job, dtype: torch.dtype, scratch: Value, first: Value, steps: Value
) -> Callable[[Value, Value], Value]:
    """Copy these steps of every row, with zeros after them. Return the address of a row's step."""

    def address(row: Value, step: Value) -> Value:
        return scratch + (row * (steps + CHUNK) + step) * 4

    with simd.loop(first.constant(0), job.rows) as row, simd.loop(first.constant(0), steps, CHUNK) as step:
        source = job.inputs + row * job.inputs_stride + (first + step) * 2
        simd.store(address(row, step), halves.load_first(source, dtype, CHUNK, steps - step))
    return address


def _read(weights: Value, dtype: torch.dtype, count: int, valid: Value) -> Value:
    simd.prefetch(weights + _PREFETCHED_BYTES)
    return halves.load_first(weights, dtype, count, valid)


def _write(job: Job, dtype: torch.dtype, row: Value, column: Value, sums: Value) -> None:
    write_result(job, dtype, row, column, sums + read_bias(job, dtype, column, CHUNK))
