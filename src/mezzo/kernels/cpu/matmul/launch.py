"""From tensors to a running kernel: choose one, and cut the result into tasks.

The cut depends on the number of threads, but the order of each sum does not.
"""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from mezzo.kernels.cpu.matmul import blocked, few_rows, paired
from mezzo.kernels.cpu.matmul.operator import FEW_ROWS
from mezzo.kernels.cpu.threads import Kernel

Sizes = tuple[int, ...]


class _Plan(NamedTuple):
    kernel: Kernel
    sizes: tuple[int, ...]
    """The fields of the job that follow its addresses."""
    tasks: int
    scratch_bytes: int
    partial_sums: int


def run(result: Tensor, inputs: Tensor, weight: Tensor, bias: Tensor | None, in_pairs: bool) -> None:
    """`result` and `bias` are contiguous, and each matrix has neighbours along one of its axes.

    Unless the product is `in_pairs`, `result` may be fp32.
    """
    strides = inputs.stride() + weight.stride()
    plan = _plan(inputs.dtype, result.dtype, inputs.shape, strides, weight.shape[0], in_pairs, torch.get_num_threads())
    parts = result.new_empty(plan.partial_sums, dtype=torch.float32) if plan.partial_sums else None
    addresses = [0 if tensor is None else tensor.data_ptr() for tensor in (result, bias, inputs, weight, parts)]
    plan.kernel.run((*addresses, *plan.sizes), plan.tasks, plan.scratch_bytes)


@functools.lru_cache(maxsize=4096)
def _plan(
    dtype: torch.dtype,
    result_dtype: torch.dtype,
    shape: Sizes,
    strides: Sizes,
    columns: int,
    in_pairs: bool,
    threads: int,
) -> _Plan:
    (rows, inner), (_, inputs_step, _, weight_step), shares_sums = shape, strides, False
    if in_pairs and (rows > FEW_ROWS or inputs_step != 1):
        kernel, task = paired.build(), (*paired.tiling(inputs_step == 1).cut(rows, columns, threads), inner)
        scratch_bytes = paired.scratch_bytes(*task[:2])
    elif rows > FEW_ROWS or inputs_step != 1 or result_dtype is not dtype:
        kernel, task = blocked.build(dtype, result_dtype), (*blocked.tiling().cut(rows, columns, threads), inner)
        scratch_bytes = blocked.scratch_bytes(*task[:2])
    elif weight_step == 1:
        kernel, task = few_rows.build(dtype, by_columns=False), (rows, few_rows.TASK_COLUMNS, inner)
        scratch_bytes = few_rows.scratch_bytes(rows, inner)
    else:
        kernel, shares_sums = few_rows.build(dtype, by_columns=True), True
        task = rows, columns + -columns % few_rows.RUN, few_rows.task_steps(inner)
        scratch_bytes = few_rows.scratch_bytes(rows, task[2])
    tasks = math.prod(-(-total // size) for total, size in zip((rows, columns, inner), task, strict=True))
    sizes = *(2 * stride for stride in strides), rows, inner, columns, *task, 0
    return _Plan(kernel, sizes, tasks, scratch_bytes, tasks * rows * task[1] if shares_sums else 0)
