"""Look up each element's bits in a table: of results, or of slopes to multiply a gradient by."""

import functools
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor

from mezzo.kernels.cpu import halves, simd
from mezzo.kernels.cpu.emitting import emitted, read_job
from mezzo.kernels.cpu.simd import F32, I16, Value
from mezzo.kernels.cpu.threads import Kernel

_TASK_SIZE, _RUN = 2**14, 8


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
    _build(inputs.dtype).run(job, -(-job.size // _TASK_SIZE))
    return result


@functools.cache
def _build(dtype: torch.dtype) -> Kernel:
    return emitted(halves.kernel_name("look_up", dtype), functools.partial(_emit_task, dtype))


def _emit_task(dtype: torch.dtype, address: Value, task: Value, scratch: Value) -> None:
    job, first = read_job(_Job, address), task * _TASK_SIZE
    end = simd.minimum(first + _TASK_SIZE, job.size)
    with simd.either(job.grad > 0) as (backward, forward):
        with forward, simd.loop(first, end) as place:
            bits = simd.load(job.inputs + place * 2, I16)
            simd.store(job.result + place * 2, simd.load(job.table + bits.to(simd.I64) * 2, I16))
        with backward, simd.loop(first, end, _RUN) as place:
            inputs = simd.readable(job.inputs + place * 2, 2 * _RUN, (end - place) * 2)
            places = (simd.load(inputs + 2 * lane, I16).to(simd.I64) for lane in range(_RUN))
            slopes = simd.stack([simd.load(job.table + entry * 4, F32) for entry in places])
            grad = halves.load_first(job.grad + place * 2, dtype, _RUN, end - place)
            halves.store_first(job.result + place * 2, grad * slopes, dtype, end - place)
