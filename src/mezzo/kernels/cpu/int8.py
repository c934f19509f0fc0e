"""Block-scaled int8, as `reference.int8` defines it. One vector is one block."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mezzo.formats import MAGNITUDE
from mezzo.kernels.cpu import halves, simd
from mezzo.kernels.cpu.simd import F32, I8, I16, I32, Value
from mezzo.kernels.cpu.threads import emitted, read_job
from mezzo.kernels.reference import int8
from mezzo.kernels.reference.int8 import BLOCK, INFINITE_SCALE, LARGEST_CODE, LEAST_SCALE, SLIGHT, SLIGHT_CODE

_TASK_SIZE = 2**14
# A number that is added to this is rounded to an integer, which is then the sum's low bits.
_ROUNDER = 1.5 * 2**23
_ROUNDER_BITS = 0x4B400000


class _Job(NamedTuple):
    size: Any
    values: Any
    codes: Any
    scales: Any


def encode(values: Tensor, codes: Tensor, scales: Tensor) -> None:
    _run(_emit_encode, values, codes, scales)


def decode(values: Tensor, codes: Tensor, scales: Tensor) -> None:
    _run(_emit_decode, values, codes, scales)


def _run(emit: Any, values: Tensor, codes: Tensor, scales: Tensor) -> None:
    job = _Job(values.numel(), values.data_ptr(), codes.data_ptr(), scales.data_ptr())
    emitted(emit, values.dtype).run(job, -(-job.size // _TASK_SIZE))


def _blocks(job: _Job, task: Value) -> Iterator[tuple[Value, Value]]:
    """Emits a task's loop. Gives each block's start, and how many values there are from it on."""
    first = task * _TASK_SIZE
    end = simd.minimum(first + _TASK_SIZE, job.size)
    whole = end & -BLOCK
    with simd.loop(first, whole, BLOCK) as start:
        yield start, start.constant(BLOCK)
    with simd.rarely(whole < end):
        yield whole, end - whole


def _emit_encode(dtype: torch.dtype, address: Value, task: Value, scratch: Value) -> None:
    job = read_job(_Job, address)
    for start, valid in _blocks(job, task):
        source = job.values + start * dtype.itemsize
        if dtype is torch.float32:
            values = simd.load(simd.readable(source, 4 * BLOCK, valid * 4), F32, BLOCK)
        else:
            values = halves.load_first(source, dtype, BLOCK, valid)
        top = simd.minimum(simd.maximum((values.view(I32) & MAGNITUDE).amax() >> 16, LEAST_SCALE), INFINITE_SCALE)
        scale = (top << 16).view(F32)
        codes = (values * (scale.constant(LARGEST_CODE) / scale) + _ROUNDER).view(I32) - _ROUNDER_BITS
        codes = simd.minimum(simd.maximum(codes, -LARGEST_CODE), LARGEST_CODE)
        codes = simd.where(codes.equals(0) & (values > 0), SLIGHT_CODE, codes)
        simd.store_first(job.codes + start, simd.where(top.equals(INFINITE_SCALE), 0, codes.to(I8)), valid)
        simd.store(job.scales + (start >> 4), top.to(I16))


def _emit_decode(dtype: torch.dtype, address: Value, task: Value, scratch: Value) -> None:
    job = read_job(_Job, address)
    for start, valid in _blocks(job, task):
        step = halves.widen(simd.load(job.scales + (start >> 4), I16), torch.bfloat16) * (1 / LARGEST_CODE)
        codes = simd.load(simd.readable(job.codes + start, BLOCK, valid), I8, BLOCK)
        numbers = Value(codes.builder, codes.builder.sitofp(codes.raw, simd.shaped(F32, BLOCK)))
        slight = simd.maximum(step * SLIGHT, int8.least_positive(dtype))
        values = simd.where(codes.equals(SLIGHT_CODE), slight, numbers * step)
        bits = values.view(I32) if dtype is torch.float32 else halves.narrow(values, dtype)
        simd.store_first(job.values + start * dtype.itemsize, bits, valid * dtype.itemsize)
