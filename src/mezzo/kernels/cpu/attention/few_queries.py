"""The kernel for a few queries, as when sampling with cached keys. A task is one query of one head.

It reads the keys and values in 16 bits. Widening them would copy the whole cache for every token.
"""

import math
from array import array
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mezzo.kernels.cpu import halves, simd
from mezzo.kernels.cpu.simd import F32, I8, I16, I32, Value, Variable
from mezzo.kernels.cpu.threads import emitted, read_job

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
        offset: Value = batch * self.batch_stride + head * self.head_stride + row * self.row_stride
        address: Value = self.address + offset * item_bytes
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
    batch, heads, queries, size = query.shape
    _, key_heads, keys, _ = key.shape
    scale_bits = int.from_bytes(array("f", [scale]), "little")
    item_bytes = 0 if mask is None else mask.element_size()
    job = [heads, heads // key_heads, queries, keys, scale_bits, item_bytes]
    for operand in (output, query, key, value):
        job += operand.data_ptr(), *operand.stride()
    job += (0, 0, 0, 0, 0) if mask is None else (mask.data_ptr(), *mask.expand(batch, heads, queries, keys).stride())
    emitted(_emit_query, query.dtype, size).run(tuple(job), batch * heads * queries, 4 * keys)


def _emit_query(dtype: torch.dtype, size: int, address: Value, task: Value, scores: Value) -> None:
    job = read_job(_Job, address)
    start = task.constant(0)
    records = (address + 8 * (len(_Job._fields) + index * len(_Operand._fields)) for index in range(5))
    output, query, key, value, mask = (read_job(_Operand, record) for record in records)
    batch = task // job.queries // job.heads
    head = task // job.queries % job.heads
    row = task % job.queries
    mask_row = mask.locate(batch, head, row, job.mask_item_bytes)
    mask_step = mask.column_stride * job.mask_item_bytes

    def read(operand: _Operand, head: Value, row: Value) -> Value:
        return halves.widen(simd.load(operand.locate(batch, head, row), I16, size), dtype)

    wide_query = read(query, head, row)
    scale = job.scale_bits.to(I32).view(F32)
    top = Variable(scale.constant(-math.inf))
    with simd.loop(start, job.keys) as index:
        score = _sum(wide_query * read(key, head // job.group, index)) * scale
        score = _masked(score, mask_row + index * mask_step, job.mask_item_bytes, dtype)
        simd.store(scores + index * 4, score)
        top.set(simd.maximum(top.get(), score))

    # A query that sees no key gets weights of zero, where softmax would give 0 / 0.
    shift = simd.where(top.get() > -math.inf, top.get(), 0.0)
    total = Variable(scale.constant(0))
    with simd.loop(start, job.keys) as index:
        logarithm = simd.load(scores + index * 4, F32) - shift
        weight = simd.where(logarithm < _SMALLEST_LOGARITHM, 0.0, simd.intrinsic("llvm.exp.f32", F32, logarithm))
        simd.store(scores + index * 4, weight)
        total.set(total.get() + weight)

    # Each weight is divided first, or a sum of large values could overflow where their mean does not.
    factor = scale.constant(1) / simd.maximum(total.get(), 1.0)
    mean = Variable(simd.zeros(start, F32, size))
    with simd.loop(start, job.keys) as index:
        weight = simd.load(scores + index * 4, F32) * factor
        mean.set(simd.addcmul(mean.get(), read(value, head // job.group, index), weight))
    simd.store(output.locate(batch, head, row), halves.narrow(mean.get(), dtype))


def _sum(terms: Value) -> Value:
    """Add up any number of lanes, zero-padded to a power of two."""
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
