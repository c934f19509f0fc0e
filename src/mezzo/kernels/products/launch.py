"""From tensors to a running kernel: choose one, and cut the result into tasks.

The cut depends on the number of threads, but the order of each sum does not.
"""

import functools

import numpy as np
import torch
from torch import Tensor

from mezzo.errors import UsageError
from mezzo.kernels.products import blocked, few_rows
from mezzo.kernels.products.job import Job
from mezzo.kernels.products.operator import FEW_ROWS


def run(result: Tensor, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    (rows, inner), (columns, weight_inner), dtype = inputs.shape, weight.shape, result.dtype
    # The kernels work on bare addresses, so a wrong operand would not fail but read stray memory.
    fits = bias is None or (bias.dtype is dtype and bias.shape == (columns,))
    if not (fits and inner == weight_inner and inputs.dtype is weight.dtype is dtype and rows * columns * inner):
        raise UsageError("The product kernels need operands of one 16-bit dtype, whose shapes agree and are not empty.")
    inputs, weight, bias = _dense(inputs), _dense(weight), None if bias is None else _dense(bias).contiguous()
    threads = torch.get_num_threads()
    if rows <= FEW_ROWS:
        inputs, by_columns = inputs.contiguous(), weight.stride(1) != 1
        kernel = few_rows.build(dtype, by_columns)
        task_rows, task_columns = rows, few_rows.task_columns(columns, by_columns, threads)
        scratch_bytes = few_rows.scratch_bytes(rows, task_columns, inner)
    else:
        kernel = blocked.build(dtype)
        task_rows, task_columns = _cut(rows, columns, threads, *blocked.tile_shape())
        scratch_bytes = blocked.scratch_bytes(task_rows, task_columns)
    job = Job(
        result.data_ptr(),
        0 if bias is None else bias.data_ptr(),
        *_describe(inputs),
        *_describe(weight),
        *(rows, columns, inner, task_rows, task_columns),
    )
    kernel.run(np.array(job, np.int64), -(-rows // task_rows) * -(-columns // task_columns), scratch_bytes)


def _dense(tensor: Tensor) -> Tensor:
    """With neighbours along some axis, and with no negation left to apply."""
    tensor = tensor.resolve_neg() if tensor.is_neg() else tensor
    return tensor if 1 in tensor.stride() else tensor.clone(memory_format=torch.contiguous_format)


def _describe(matrix: Tensor) -> tuple[int, int, int]:
    stride, step = matrix.stride()
    return matrix.data_ptr(), 2 * stride, 2 * step


@functools.lru_cache(maxsize=1024)
def _cut(rows: int, columns: int, threads: int, tile_rows: int, tile_columns: int) -> tuple[int, int]:
    """The shape of a task, in whole tiles, at which the slowest thread finishes first."""

    def sizes(total: int, tile: int, most: int) -> set[int]:
        fewest = -(-total // most)
        return {-(-total // (parts * tile)) * tile for parts in range(fewest, fewest + threads)}

    def time(shape: tuple[int, int]) -> int:
        tasks = -(-rows // shape[0]) * -(-columns // shape[1])
        # Packing an element costs about as much as 8 multiplications.
        return -(-tasks // threads) * (shape[0] * shape[1] + 8 * sum(shape))

    heights, widths = sizes(rows, tile_rows, blocked.MOST_ROWS), sizes(columns, tile_columns, blocked.MOST_COLUMNS)
    return min(((height, width) for height in sorted(heights) for width in sorted(widths)), key=time)
