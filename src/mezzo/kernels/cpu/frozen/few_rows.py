"""The linear layer of a few rows, as when sampling, straight from the codes. Nothing is rounded below fp32."""

from typing import Any, NamedTuple

import torch

from mezzo.kernels.cpu import simd
from mezzo.kernels.cpu.frozen import codes
from mezzo.kernels.cpu.frozen.codes import Group, Matrix
from mezzo.kernels.cpu.simd import F32, LANES, Value, Variable
from mezzo.kernels.cpu.threads import read_job
from mezzo.kernels.reference.frozen import BLOCK

# The lines of the matrix that are read at once. They lie far apart, so that each is a stream that the CPU can follow.
_LINES = 4
_PREFETCHED_BYTES = 1024


class Job(NamedTuple):
    result: Any
    bias: Any
    """Its address, or 0."""
    inputs: Any
    codes: Any
    scales: Any
    blocks: Any
    rows: Any
    inner: Any
    columns: Any
    task_columns: Any


def scratch_bytes(bits: int, rows: int, blocks: int, task_columns: int) -> int:
    """The shuffled inputs, and then a task's sums."""
    return 4 * rows * ((blocks + codes.group(bits).blocks) * BLOCK + task_columns)


def emit(bits: int, dtype: torch.dtype, address: Value, task: Value, inputs: Value) -> None:
    """A line has at least one group of blocks."""
    job = read_job(Job, address)
    matrix = Matrix(job.codes, job.scales, job.blocks)
    group = codes.group(bits)
    width = simd.vector_width()
    start = task.constant(0)
    row_bytes = (job.blocks + group.blocks) * (4 * BLOCK)
    with simd.loop(start, job.rows) as row:
        _shuffle_inputs(job, group, dtype, job.inputs + row * job.inner * dtype.itemsize, inputs + row * row_bytes)

    sums = inputs + job.rows * row_bytes
    first = task * job.task_columns
    columns = simd.minimum(job.columns - first, job.task_columns)
    apart = (columns + _LINES - 1) // _LINES
    with simd.loop(start, apart) as column, simd.loop(start, job.rows) as row:
        # Past the last column it is read again, which gives the same sum.
        lines = [simd.minimum(column + apart * stream, columns - 1) for stream in range(_LINES)]
        totals = [Variable(simd.zeros(start, F32, width)) for _ in lines]
        with simd.loop(start, job.blocks, group.blocks) as block:
            source = inputs + row * row_bytes + block * (4 * BLOCK)
            factors = [simd.load(source + 4 * width * index, F32, width) for index in range(len(group.columns))]
            for total, line in zip(totals, lines, strict=True):
                weights, scales = matrix.locate(bits, first + line, _within(job, group, block))
                simd.prefetch(weights + _PREFETCHED_BYTES)
                total.set(simd.addcmul(total.get(), _dot(group.decode(weights), factors), group.read_scales(scales)))
        for total, line in zip(totals, lines, strict=True):
            simd.store(sums + (row * job.task_columns + line) * 4, total.get().sum())

    with simd.loop(start, job.rows) as row, simd.loop(start, columns, LANES) as column:
        values = simd.load(sums + (row * job.task_columns + column) * 4, F32, LANES)
        _write(job, dtype, row, first + column, values)


def _within(job: Job, group: Group, block: Value) -> Value:
    """A last group that is short starts early, and takes zeros for the inputs of the blocks that it repeats."""
    return block if group.blocks == 1 else simd.minimum(block, job.blocks - group.blocks)


def _shuffle_inputs(job: Job, group: Group, dtype: torch.dtype, source: Value, target: Value) -> None:
    count = group.blocks * BLOCK
    with simd.loop(source.constant(0), job.blocks, group.blocks) as block:
        first = _within(job, group, block) * BLOCK
        values = codes.load_first(source + first * dtype.itemsize, dtype, count, job.inner - first)
        repeated = (block * BLOCK - first).to(simd.I32)
        for index, columns in enumerate(group.columns):
            is_new = simd.stack([repeated.constant(column // BLOCK * BLOCK) for column in columns]) >= repeated
            vector = simd.where(is_new, simd.shuffle(values, values, columns), 0.0)
            simd.store(target + (block * BLOCK + index * len(columns)) * 4, vector)


def _dot(weights: list[Value], factors: list[Value]) -> Value:
    total = weights[0] * factors[0]
    for vector, factor in zip(weights[1:], factors[1:], strict=True):
        total = simd.addcmul(total, vector, factor)
    return total


def _write(job: Job, dtype: torch.dtype, row: Value, column: Value, sums: Value) -> None:
    valid = job.columns - column
    total = Variable(sums)
    with simd.rarely(job.bias > 0):
        total.set(sums + codes.load_first(job.bias + column * dtype.itemsize, dtype, LANES, valid))
    codes.store_first(job.result + (row * job.columns + column) * dtype.itemsize, total.get(), dtype, valid)
