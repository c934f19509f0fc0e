"""Look up each element's bits in a table: of results, or of slopes to multiply a gradient by."""

from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor

from mezzo.kernels.cpu import halves, simd
from mezzo.kernels.cpu.simd import F32, I16, I64, Value
from mezzo.kernels.cpu.threads import emitted, read_job

_TASK_SIZE = 2**14
_LANES = 8


class _Job(NamedTuple):
    size: Any
    result: Any
    table: Any
    inputs: Any
    grad: Any


def run(result: Tensor, table: NDArray[Any], inputs: Tensor, grad: Tensor | None = None) -> Tensor:
    """All but the table are contiguous, and alike in shape and dtype."""
    grad_address = 0 if grad is None else grad.data_ptr()
    job = _Job(inputs.numel(), result.data_ptr(), table.ctypes.data, inputs.data_ptr(), grad_address)
    emitted(_emit_task, inputs.dtype).run(job, -(-job.size // _TASK_SIZE))
    return result


def _emit_task(dtype: torch.dtype, address: Value, task: Value, scratch: Value) -> None:
    job = read_job(_Job, address)
    first = task * _TASK_SIZE
    end = simd.minimum(first + _TASK_SIZE, job.size)
    with simd.either(job.grad > 0) as (backward, forward):
        with forward, simd.loop(first, end) as index:
            bits = simd.load(job.inputs + index * 2, I16)
            simd.store(job.result + index * 2, simd.load(job.table + bits.to(I64) * 2, I16))
        with backward, simd.loop(first, end, _LANES) as index:
            inputs = simd.readable(job.inputs + index * 2, 2 * _LANES, (end - index) * 2)
            entries = (simd.load(inputs + 2 * lane, I16).to(I64) for lane in range(_LANES))
            slopes = simd.stack([simd.load(job.table + entry * 4, F32) for entry in entries])
            grad = halves.load_first(job.grad + index * 2, dtype, _LANES, end - index)
            halves.store_first(job.result + index * 2, grad * slopes, dtype, end - index)
