"""How Python describes a product to the kernels: integers there, and emitted values inside a kernel."""

from typing import Any, NamedTuple

import torch

from mezzo.kernels.cpu import halves, simd
from mezzo.kernels.cpu.simd import F32, I32, Value, Variable


class Job(NamedTuple):
    """`result[row, column] = sum(inputs[row, :] * weight[column, :]) + bias[column]`. Strides are in bytes."""

    result: Any
    bias: Any
    """Its address, or 0."""
    inputs: Any
    weight: Any
    parts: Any
    """Memory for partial sums, where tasks share a sum."""
    inputs_stride: Any
    inputs_step: Any
    """A step is the stride along the sum."""
    weight_stride: Any
    weight_step: Any
    rows: Any
    inner: Any
    columns: Any
    task_rows: Any
    task_columns: Any
    task_steps: Any
    finished: Any
    """Tasks that share a sum count themselves here."""


def locate(job: Job, task: Value) -> tuple[Value, Value, Value, Value]:
    """The first row and column of a task's part of the result, and how many of each it has."""
    bands = (job.rows + job.task_rows - 1) // job.task_rows
    row, column = task % bands * job.task_rows, task // bands * job.task_columns
    return (
        row,
        column,
        simd.minimum(job.rows - row, job.task_rows),
        simd.minimum(job.columns - column, job.task_columns),
    )


def read_bias(job: Job, dtype: torch.dtype, column: Value, count: int) -> Value:
    """Zeros, if there is none."""
    bias = Variable(simd.zeros(column, F32, count))
    with simd.rarely(job.bias > 0):
        bias.set(halves.load_first(job.bias + column * 2, dtype, count, job.columns - column))
    return bias.get()


def write_run(job: Job, dtype: torch.dtype, row: Value, column: Value, values: Value) -> None:
    address, valid = job.result + (row * job.columns + column) * dtype.itemsize, job.columns - column
    if dtype is torch.float32:
        simd.store_first(address, values.view(I32), valid * 4)
    else:
        halves.store_first(address, values, dtype, valid)
