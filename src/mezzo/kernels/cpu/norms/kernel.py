"""Sum the squares of each chunk of elements in fp32, and the chunks in float64, in an order that no thread affects."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from mezzo.kernels.cpu import halves, simd
from mezzo.kernels.cpu.simd import F32, I64, LANES, Value, Variable
from mezzo.kernels.cpu.threads import emitted

_TASK_SIZE = 2**16
_TASK = np.dtype([("address", np.int64), ("size", np.int64), ("squares", np.float32)], align=True)


def run(tensors: Sequence[Tensor]) -> float:
    """The L2 norm of contiguous tensors of one dtype."""
    chunks = [
        (tensor.data_ptr() + 2 * first, min(_TASK_SIZE, tensor.numel() - first), 0.0)
        for tensor in tensors
        for first in range(0, tensor.numel(), _TASK_SIZE)
    ]
    tasks = np.array(chunks, _TASK)
    emitted(_emit_task, tensors[0].dtype).run(tasks, len(tasks))
    return math.sqrt(tasks["squares"].sum(dtype=np.float64))


def _emit_task(dtype: torch.dtype, job: Value, task: Value, scratch: Value) -> None:
    record = job + task * _TASK.itemsize
    address = simd.load(record, I64)
    size = simd.load(record + 8, I64)
    total = Variable(simd.zeros(size, F32, LANES))
    with simd.loop(size.constant(0), size, LANES) as index:
        values = halves.load_first(address + index * 2, dtype, LANES, size - index)
        total.set(simd.addcmul(total.get(), values, values))
    simd.store(record + 16, total.get().sum())
