"""The kernel for a few queries, as when sampling with cached keys. A task is one query of one head.

It reads the keys and values in 16 bits. Widening them would copy the whole cache for every token.
"""

import functools
import math
from array import array
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mezzo.kernels.cpu import halves, simd
from mezzo.kernels.cpu.emitting import emitted, read_job
from mezzo.kernels.cpu.simd import F32, I8, I16, I32, Value, Variable
from mezzo.kernels.cpu.threads import Kernel

# Smaller weights become zero: they add nothing beside the largest, which is 1, and subnormals are slow.
_SMALLEST_LOGARITHM = -70.0


class _Operand(NamedTuple):
    """Strides are in elements."""

    address: Any
    batch_stride: Any
    head_stride: Any
    row_stride: Any
    column_stride: Any

    def locate(self, batch: Value, head: Value, row: Value, item_bytes: Value | int = 2) -> Value:
        place: Value = batch * self.batch_stride + head * self.head_stride + row * self.row_stride
        address: Value = self.address + place * item_bytes
        return address


class _Job(NamedTuple):
    """Output, query, key, value and mask follow it, each as an `_Operand`."""

    heads: Any
    group: Any
    """How many heads share their keys."""
    queries: Any
    keys: Any
    scale_bits: Any
    mask_item_bytes: Any


def run(output: Tensor, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> None:
    (batch, heads, queries, size), (_, key_heads, keys, _) = query.shape, key.shape
    scale_bits, item_bytes = int.from_bytes(array("f", [scale]), "little"), 0 if mask is None else mask.element_size()
    job = [heads, heads // key_heads, queries, keys, scale_bits, item_bytes]
    for operand in (output, query, key, value):
        job += operand.data_ptr(), *operand.stride()
    job += (0, 0, 0, 0, 0) if mask is None else (mask.data_ptr(), *mask.expand(batch, heads, queries, keys).stride())
    _build(query.dtype, size).run(tuple(job), batch * heads * queries, 4 * keys)


@functools.cache
def _build(dtype: torch.dtype, size: int) -> Kernel:
    return emitted(halves.kernel_name(f"few_queries_{size}", dtype), functools.partial(_emit_query, dtype, size))


def _emit_query(dtype: torch.dtype, size: int, address: Value, task: Value, scores: Value) -> None:
    job, start = read_job(_Job, address), task.constant(0)
    places = (address + 8 * (len(_Job._fields) + index * len(_Operand._fields)) for index in range(5))
    output, query, key, value, mask = (read_job(_Operand, place) for place in places)
    batch, head, row = task // job.queries // job.heads, task // job.queries % job.heads, task % job.queries
    mask_row, mask_step = mask.locate(batch, head, row, job.mask_item_bytes), mask.column_stride * job.mask_item_bytes

    def read(operand: _Operand, head: Value, row: Value) -> Value:
        return halves.widen(simd.load(operand.locate(batch, head, row), I16, size), dtype)

    wide_query, scale = read(query, head, row), job.scale_bits.to(I32).view(F32)
    top = Variable(scale.constant(-math.inf))
    with simd.loop(start, job.keys) as index:
        score = _sum(wide_query * read(key, head // job.group, index)) * scale
        score = _masked(score, mask_row + index * mask_step, job.mask_item_bytes, dtype)
        simd.store(scores + index * 4, score)
        top.set(simd.maximum(top.get(), score))

    # A query that sees no key gets weights of zero, where softmax would give 0 / 0.
    shift, total = simd.where(top.get() > -math.inf, top.get(), 0.0), Variable(scale.constant(0))
    with simd.loop(start, job.keys) as index:
        logarithm = simd.load(scores + index * 4, F32) - shift
        weight = simd.where(logarithm < _SMALLEST_LOGARITHM, 0.0, simd.intrinsic("llvm.exp.f32", F32, logarithm))
        simd.store(scores + index * 4, weight)
        total.set(total.get() + weight)

    # Each weight is divided first, or a sum of large values could overflow where their mean does not.
    factor, mean = scale.constant(1) / simd.maximum(total.get(), 1.0), Variable(simd.zeros(start, F32, size))
    with simd.loop(start, job.keys) as index:
        weight = simd.load(scores + index * 4, F32) * factor
        mean.set(simd.addcmul(mean.get(), read(value, head // job.group, index), weight))
    simd.store(output.locate(batch, head, row), halves.narrow(mean.get(), dtype))


def _sum(terms: Value) -> Value:
    """Of any number of lanes. Zeros fill them up to a power of two."""
    count = terms.lanes or 1
    return simd.shuffle(0, terms, [count + i if i < count else 0 for i in range(1 << (count - 1).bit_length())]).sum()


def _masked(score: Value, entry: Value, item_bytes: Value, dtype: torch.dtype) -> Value:
    """Adding, unlike overwriting, lets a NaN show through the mask as it does in PyTorch."""
    masked = Variable(score)
    with simd.rarely(item_bytes > 0), simd.either(item_bytes < 2) as (flag, number):
        with flag:
            masked.set(simd.where(simd.load(entry, I8).to(I32) > 0, score, score - math.inf))
        with number:
            masked.set(score + halves.widen(simd.load(entry, I16), dtype))
    return masked.get()
