"""From tensors to a running kernel: choose one, and divide the result into tasks.

The division depends on the number of threads, but the order of each sum does not.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from mezzo.kernels.cpu.matmul import avx512_bf16, blocked, few_rows
from mezzo.kernels.cpu.matmul.operator import FEW_ROWS
from mezzo.kernels.cpu.threads import Kernel, emitted

Sizes = tuple[int, ...]


class _Plan(NamedTuple):
    kernel: Kernel
    sizes: tuple[int, ...]
    """The fields of the job that follow its addresses."""
    tasks: int
    scratch_bytes: int
    partial_sums: int


def run(result: Tensor, inputs: Tensor, weight: Tensor, bias: Tensor | None, native: bool) -> None:
    """`result` and `bias` are contiguous, and each matrix has a stride of 1 along one of its axes.

    `native` allows AVX-512 bf16 instructions. Without it, `result` may be fp32.
    """
    strides = inputs.stride() + weight.stride()
    plan = _plan(inputs.dtype, result.dtype, inputs.shape, strides, weight.shape[0], native, torch.get_num_threads())
    sums = result.new_empty(plan.partial_sums, dtype=torch.float32) if plan.partial_sums else None
    addresses = [0 if tensor is None else tensor.data_ptr() for tensor in (result, bias, inputs, weight, sums)]
    plan.kernel.run((*addresses, *plan.sizes), plan.tasks, plan.scratch_bytes)


@functools.lru_cache(maxsize=4096)
def _plan(
    dtype: torch.dtype,
    result_dtype: torch.dtype,
    shape: Sizes,
    strides: Sizes,
    columns: int,
    native: bool,
    threads: int,
) -> _Plan:
    rows, inner = shape
    inputs_are_row_major = strides[1] == 1
    weight_is_row_major = strides[3] == 1
    has_few_rows = rows <= FEW_ROWS and inputs_are_row_major
    steps = inner
    partial_sums = 0
    if native and not has_few_rows:
        kernel = emitted(avx512_bf16.emit)
        height, width = avx512_bf16.tiling(inputs_are_row_major).task_shape(rows, columns, threads)
        scratch_bytes = avx512_bf16.scratch_bytes(height, width)
    elif not has_few_rows or result_dtype is not dtype:
        kernel = emitted(blocked.emit, dtype, result_dtype)
        height, width = blocked.tiling().task_shape(rows, columns, threads)
        scratch_bytes = blocked.scratch_bytes(height, width)
    elif weight_is_row_major:
        kernel = emitted(few_rows.emit_row_major, dtype)
        height = rows
        width = few_rows.TASK_COLUMNS
        scratch_bytes = few_rows.scratch_bytes(rows, steps)
    else:
        kernel = emitted(few_rows.emit_column_major, dtype)
        height = rows
        width = columns + -columns % few_rows.CHUNK
        steps = few_rows.task_steps(inner)
        scratch_bytes = few_rows.scratch_bytes(rows, steps)
        partial_sums = -(-inner // steps) * height * width
    tasks = -(-rows // height) * -(-columns // width) * -(-inner // steps)
    sizes = (*(2 * stride for stride in strides), rows, inner, columns, height, width, steps, 0)
    return _Plan(kernel, sizes, tasks, scratch_bytes, partial_sums)
