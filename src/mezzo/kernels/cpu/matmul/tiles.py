"""What the matmul kernels share: the job that describes a call, its division into tasks, and reading the operands.

The *inner* axis is the one that is summed, and a *step* is a position along it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from mezzo.kernels.cpu import halves, simd
from mezzo.kernels.cpu.simd import F32, I16, I32, Value, Variable


class Job(NamedTuple):
    """`result[row, column] = sum(inputs[row, :] * weight[column, :]) + bias[column]`.

    Its fields are integers in Python, and emitted values inside a kernel. Strides are in bytes.
    """

    result: Any
    bias: Any
    """Its address, or 0."""
    inputs: Any
    weight: Any
    partial_sums: Any
    """Memory for them, where tasks split the inner axis."""
    inputs_stride: Any
    inputs_inner_stride: Any
    weight_stride: Any
    weight_inner_stride: Any
    rows: Any
    inner: Any
    columns: Any
    task_rows: Any
    task_columns: Any
    task_steps: Any
    finished: Any
    """Tasks that split the inner axis count themselves here."""


class Tiling(NamedTuple):
    """Each pair is for the rows and for the columns."""

    tile: tuple[int, int]
    largest_task: tuple[int, int]
    packing_costs: tuple[int, int]
    """How many multiplications take as long as packing one element."""
    slack: float = 0
    """The share of a task's time by which threads finish apart. It favours more and smaller tasks."""

    def task_shape(self, rows: int, columns: int, threads: int) -> tuple[int, int]:
        """The shape, in whole tiles, at which the slowest thread finishes first."""
        row_cost, column_cost = self.packing_costs

        def sizes(total: int, axis: int) -> list[int]:
            tile = self.tile[axis]
            fewest = -(-total // self.largest_task[axis])
            most = fewest + threads * (8 if self.slack else 1)
            return sorted({-(-total // (parts * tile)) * tile for parts in range(fewest, most)})

        def time(shape: tuple[int, int]) -> float:
            height, width = shape
            tasks = -(-rows // height) * -(-columns // width)
            return (-(-tasks // threads) + self.slack) * (height * width + row_cost * height + column_cost * width)

        return min(((height, width) for height in sizes(rows, 0) for width in sizes(columns, 1)), key=time)


class Block(NamedTuple):
    """Part of a matrix, `depth` steps long. One of its two strides is one element."""

    address: Value
    stride: Value
    inner_stride: Value
    rows: Value
    depth: Value

    def is_row_major(self) -> Value:
        return (self.inner_stride > 0) & (self.inner_stride <= 2)


# For weights that are stored in another form. It writes out some columns and steps, each as a start and a length.
Unpack = Callable[[Value, Value, Value, Value], Block]


def locate(job: Job, task: Value) -> tuple[Value, Value, Value, Value]:
    """The first row and column of a task's part of the result, and how many of each it has."""
    bands = (job.rows + job.task_rows - 1) // job.task_rows
    row = task % bands * job.task_rows
    column = task // bands * job.task_columns
    rows = simd.minimum(job.rows - row, job.task_rows)
    columns = simd.minimum(job.columns - column, job.task_columns)
    return row, column, rows, columns


def read_lines(
    corner: Value, stride: Value, shape: tuple[int, int], lines: Value, length: Value, ahead: Value
) -> list[Value]:
    """`shape` lines by values, of which `lines` by `length` exist. At the edge they come from a zero-padded copy."""
    count, width = shape
    padded = simd.stack_buffer(corner, 2 * count * width)
    is_short = (lines < count) | (length < width)
    with simd.rarely(is_short):
        simd.zero_bytes(padded, 2 * count * width)
        with simd.loop(lines.constant(0), simd.minimum(lines, count)) as line:
            size = simd.maximum(simd.minimum(length, width), 0) * 2
            simd.copy_bytes(padded + line * 2 * width, corner + line * stride, size)
    for index in range(count):
        simd.prefetch(corner + stride * index + ahead)
    corner = simd.where(is_short, padded, corner)
    stride = simd.where(is_short, 2 * width, stride)
    return [simd.load(corner + stride * index, I16, width) for index in range(count)]


def read_bias(job: Job, dtype: torch.dtype, column: Value, count: int) -> Value:
    """Zeros, if there is none."""
    bias = Variable(simd.zeros(column, F32, count))
    with simd.rarely(job.bias > 0):
        bias.set(halves.load_first(job.bias + column * 2, dtype, count, job.columns - column))
    return bias.get()


def write_result(job: Job, dtype: torch.dtype, row: Value, column: Value, values: Value) -> None:
    address = job.result + (row * job.columns + column) * dtype.itemsize
    valid = job.columns - column
    if dtype is torch.float32:
        simd.store_first(address, values.view(I32), valid * 4)
    else:
        halves.store_first(address, values, dtype, valid)
