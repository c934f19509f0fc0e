"""Unpacking a whole matrix, or each panel of it just as a dense matmul kernel is about to read that panel."""

from typing import Any, NamedTuple

import torch

from mezzo.kernels.cpu import halves, simd
from mezzo.kernels.cpu.frozen import codes
from mezzo.kernels.cpu.frozen.codes import Matrix
from mezzo.kernels.cpu.matmul import avx512_bf16, blocked, tiles
from mezzo.kernels.cpu.simd import Value
from mezzo.kernels.cpu.threads import read_job
from mezzo.kernels.reference.frozen import BLOCK

# A panel's lines are short and lie far apart, so the CPU would not fetch them itself.
_PREFETCHED_LINES = 16


class Job(NamedTuple):
    values: Any
    codes: Any
    scales: Any
    blocks: Any
    rows: Any
    columns: Any
    task_rows: Any


def emit(bits: int, dtype: torch.dtype, address: Value, task: Value, scratch: Value) -> None:
    job = read_job(Job, address)
    matrix = Matrix(job.codes, job.scales, job.blocks)
    first = task * job.task_rows
    with (
        simd.loop(first, simd.minimum(first + job.task_rows, job.rows)) as row,
        simd.loop(task.constant(0), job.blocks) as block,
    ):
        target = job.values + (row * job.columns + block * BLOCK) * dtype.itemsize
        values = codes.read_block(bits, *matrix.locate(bits, row, block))
        codes.store_first(target, values, dtype, job.columns - block * BLOCK)


def panel_bytes(columns: int, steps: int) -> int:
    """In either orientation. A line may start and end inside a block, and has an odd number of cache lines."""
    return 2 * (columns + 3 * BLOCK) * (steps + 3 * BLOCK)


def emit_matmul(
    bits: int, dtype: torch.dtype, in_pairs: bool, is_linear: bool, address: Value, task: Value, scratch: Value
) -> None:
    """The job is a dense kernel's, with the codes as its weight and the scales in place of its partial sums. After it
    come the blocks in a row, and where in the scratch a panel goes.

    The rows of the matrix are the result's columns if `is_linear`, and the steps of the sum if not.
    """
    job = read_job(tiles.Job, address)
    blocks, offset = (simd.load(address + 8 * (len(job) + index), simd.I64) for index in (0, 1))
    matrix = Matrix(job.weight, job.partial_sums, blocks)
    panel = scratch + offset

    def unpack(column: Value, columns: Value, step: Value, depth: Value) -> tiles.Block:
        if is_linear:
            corner, stride = _unpack_panel(bits, dtype, matrix, panel, (column, columns), (step, depth))
            return tiles.Block(corner, stride, stride.constant(2), columns, depth)
        corner, stride = _unpack_panel(bits, dtype, matrix, panel, (step, depth), (column, columns))
        return tiles.Block(corner, stride.constant(2), stride, columns, depth)

    if in_pairs:
        avx512_bf16.emit(address, task, scratch, unpack)
    else:
        blocked.emit(dtype, dtype, address, task, scratch, unpack)


def _unpack_panel(
    bits: int,
    dtype: torch.dtype,
    matrix: Matrix,
    target: Value,
    rows: tuple[Value, Value],
    columns: tuple[Value, Value],
) -> tuple[Value, Value]:
    """Each range is a start and a length. Returns the address of the first value, and the stride of the rows."""
    first_row, height = rows
    first_column, width = columns
    skipped = first_column % BLOCK
    blocks = (skipped + width + BLOCK - 1) // BLOCK
    stride = (blocks | 1) * (2 * BLOCK)  # An odd number of cache lines, so that rows do not evict each other.
    start = target.constant(0)
    with simd.loop(start, height) as row, simd.loop(start, blocks) as block:
        place = first_column // BLOCK + block
        for ahead in matrix.locate(bits, first_row + row + _PREFETCHED_LINES, place):
            simd.prefetch(ahead)
        values = codes.read_block(bits, *matrix.locate(bits, first_row + row, place))
        simd.store(target + row * stride + block * (2 * BLOCK), halves.narrow(values, dtype))
    return target + skipped * 2, stride
