"""The linear layer of a few rows, as when sampling, straight from the codes. Nothing is rounded below fp32."""

import itertools
from typing import Any, NamedTuple

import torch

from mezzo.kernels.cpu import halves, simd
from mezzo.kernels.cpu.frozen import codes
from mezzo.kernels.cpu.frozen.codes import Group, Matrix
from mezzo.kernels.cpu.simd import F32, I16, I32, LANES, Value, Variable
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


def height(rows: int) -> int:
    """How many rows share each decoding of the codes."""
    return rows if rows <= 2 else 4


def scratch_bytes(group: Group, rows: int, blocks: int, task_columns: int) -> int:
    """The shuffled inputs, and then a task's sums."""
    return 4 * rows * ((blocks + group.blocks) * BLOCK + task_columns)


def emit(
    bits: int, dtype: torch.dtype, in_pairs: bool, height: int, address: Value, task: Value, inputs: Value
) -> None:
    """A line has at least one group of blocks."""
    job = read_job(Job, address)
    group = codes.group(bits, in_pairs)
    start = task.constant(0)
    row_bytes = (job.blocks + group.blocks) * (4 * BLOCK)
    with simd.loop(start, job.rows) as row:
        _shuffle_inputs(job, group, dtype, job.inputs + row * job.inner * dtype.itemsize, inputs + row * row_bytes)

    sums = inputs + job.rows * row_bytes
    first = task * job.task_columns
    columns = simd.minimum(job.columns - first, job.task_columns)
    streams = min(_LINES, simd.vector_width() // height)  # The sums take at most half the registers.
    apart = (columns + streams - 1) // streams
    with simd.loop(start, apart) as column, simd.loop(start, job.rows, height) as first_row:
        # Past the last column or row, that one is read again, which gives the same sum.
        lines = [simd.minimum(column + apart * stream, columns - 1) for stream in range(streams)]
        rows = [simd.minimum(first_row + row, job.rows - 1) for row in range(height)]
        tile = _multiply(job, group, bits, [first + line for line in lines], [inputs + row * row_bytes for row in rows])
        for total, (line, row) in zip(tile, itertools.product(lines, rows), strict=True):
            simd.store(sums + (row * job.task_columns + line) * 4, total.get().sum())

    with simd.loop(start, job.rows) as row, simd.loop(start, columns, LANES) as column:
        values = simd.load(sums + (row * job.task_columns + column) * 4, F32, LANES)
        _write(job, dtype, row, first + column, values)


def _multiply(job: Job, group: Group, bits: int, lines: list[Value], rows: list[Value]) -> list[Variable]:
    """The sums of these lines of the matrix with the shuffled rows at these addresses, line by line."""
    matrix = Matrix(job.codes, job.scales, job.blocks)
    width = simd.vector_width()
    tile = [Variable(simd.zeros(job.blocks, F32, width)) for _ in range(len(lines) * len(rows))]
    with simd.loop(job.blocks.constant(0), job.blocks, group.blocks) as block:
        totals = iter(tile)
        for line in lines:
            words, scales = matrix.locate(bits, line, _within(job, group, block))
            simd.prefetch(words + _PREFETCHED_BYTES)
            simd.prefetch(scales + _PREFETCHED_BYTES // 4)
            weights = group.decode(simd.load(words, I32, width))
            for row, total in zip(rows, totals, strict=False):
                dot = _dot(weights, row + _offset(group, block))
                total.set(simd.addcmul(total.get(), dot, group.read_scales(scales)))
    return tile


def _within(job: Job, group: Group, block: Value) -> Value:
    """A last group that is short starts early, and takes zeros for the inputs of the blocks that it repeats."""
    return block if group.blocks == 1 else simd.minimum(block, job.blocks - group.blocks)


def _offset(group: Group, block: Value) -> Value:
    """In a shuffled row, of the group that starts with this block."""
    return block * (4 * simd.vector_width() * len(group.columns) // group.blocks)


def _shuffle_inputs(job: Job, group: Group, dtype: torch.dtype, source: Value, target: Value) -> None:
    width = simd.vector_width()
    with simd.loop(source.constant(0), job.blocks, group.blocks) as block:
        first = _within(job, group, block)
        valid = job.inner - first * BLOCK
        values = codes.load_first(source + first * (BLOCK * dtype.itemsize), dtype, group.blocks * BLOCK, valid)
        values = values.view(I32).shift_unsigned(16).to(I16) if len(group.columns[0]) > width else values * group.unit
        is_new = simd.arange(first.constant(0, I32), width) >= (block - first).to(I32) * (width // group.blocks)
        for index, columns in enumerate(group.columns):
            vector = simd.where(is_new, simd.shuffle(values, values, columns).view(I32, width), 0)
            simd.store(target + _offset(group, block) + 4 * width * index, vector)


def _dot(weights: list[Value], factors: Value) -> Value:
    width = simd.vector_width()
    total = simd.zeros(factors, F32, width)
    for index, vector in enumerate(weights):
        other = simd.load(factors + 4 * width * index, F32, width)
        if vector.element == F32:
            total = simd.addcmul(total, vector, other)
        else:
            total = halves.dot_pairs_avx512(total, vector.view(I32, width), other.view(I32))
    return total


def _write(job: Job, dtype: torch.dtype, row: Value, column: Value, sums: Value) -> None:
    valid = job.columns - column
    total = Variable(sums)
    with simd.rarely(job.bias > 0):
        total.set(sums + codes.load_first(job.bias + column * dtype.itemsize, dtype, LANES, valid))
    codes.store_first(job.result + (row * job.columns + column) * dtype.itemsize, total.get(), dtype, valid)
