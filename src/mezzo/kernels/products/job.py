"""How Python describes a product to the kernels: integers there, and emitted values inside a kernel."""

from typing import Any, NamedTuple


class Job(NamedTuple):
    """`result[row, column] = sum(inputs[row, :] * weight[column, :]) + bias[column]`. Strides are in bytes."""

    result: Any
    bias: Any
    """Its address, or 0."""
    inputs: Any
    inputs_stride: Any
    inputs_step: Any
    """A step is the stride along the sum."""
    weight: Any
    weight_stride: Any
    weight_step: Any
    rows: Any
    columns: Any
    inner: Any
    task_rows: Any
    task_columns: Any
