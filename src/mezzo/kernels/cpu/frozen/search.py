"""The search for each block's scale and codes, with the bits of `reference.frozen.search`. One vector is one block.

It uses no instruction of a particular CPU, so it runs on any.
"""

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mezzo.formats import MAGNITUDE
from mezzo.kernels.cpu import halves, simd
from mezzo.kernels.cpu.simd import F32, I8, I32, Value
from mezzo.kernels.cpu.threads import emitted, read_job
from mezzo.kernels.reference.frozen import BLOCK, DIVISORS, LEAST_PEAK, LEVELS

_BLOCKS_PER_TASK = 256
# A number that is added to this is rounded to an integer, which is then the sum's low bits.
_ROUNDER = 1.5 * 2**23
_MIDPOINTS = [(low + high) / 2 for low, high in itertools.pairwise(LEVELS)]


class _Job(NamedTuple):
    count: Any
    blocks: Any
    codes: Any
    scales: Any


def search(blocks: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    codes = torch.empty_like(blocks, dtype=torch.int8)
    scales = blocks.new_empty(len(blocks), dtype=torch.bfloat16)
    job = _Job(len(blocks), blocks.data_ptr(), codes.data_ptr(), scales.data_ptr())
    emitted(_emit_search, bits).run(job, -(-job.count // _BLOCKS_PER_TASK))
    return codes, scales


def _emit_search(bits: int, address: Value, task: Value, scratch: Value) -> None:
    job = read_job(_Job, address)
    first = task * _BLOCKS_PER_TASK
    with simd.loop(first, simd.minimum(first + _BLOCKS_PER_TASK, job.count)) as index:
        block = simd.load(job.blocks + index * (4 * BLOCK), F32, BLOCK)
        peak = (block.view(I32) & MAGNITUDE).amax().view(F32)
        is_usable = (peak >= LEAST_PEAK) & (peak < torch.inf)
        block = simd.where(is_usable, block, 0)
        extreme = peak if bits == 8 else simd.where(block.view(I32).amax().equals(peak.view(I32)), peak, -peak)
        scale = _best_scale(block, simd.where(is_usable, extreme, 1), bits)
        simd.store(job.codes + index * BLOCK, _codes(block * (scale.constant(1) / scale), bits).to(I8))
        simd.store(job.scales + index * 2, halves.narrow(simd.where(is_usable, scale, peak * 0), torch.bfloat16))


def _best_scale(block: Value, extreme: Value, bits: int) -> Value:
    divisors = simd.stack([extreme.constant(divisor) for divisor in DIVISORS[bits]])
    candidates = halves.widen(halves.narrow(extreme / divisors, torch.bfloat16), torch.bfloat16)
    count = len(DIVISORS[bits])
    table = simd.stack_buffer(block, 12 * count)
    rows = [table + 4 * count * row for row in range(3)]
    relative = candidates / extreme
    simd.store(rows[0], candidates)
    simd.store(rows[1], extreme.constant(1) / candidates)
    simd.store(rows[2], relative * relative)

    best, least = simd.Variable(extreme), simd.Variable(extreme.constant(torch.inf))
    with simd.loop(table.constant(0), 4 * count, 4) as offset:
        scale, inverse, unit = (simd.load(row + offset, F32) for row in rows)
        steps = block * inverse
        misses = steps - _nearest(steps, bits)
        error = (misses * misses).sum() * unit
        best.set(simd.where(error < least.get(), scale, best.get()))
        least.set(simd.minimum(error, least.get()))
    return best.get()


def _nearest(steps: Value, bits: int) -> Value:
    if bits == 8:
        return steps + _ROUNDER - _ROUNDER
    levels = steps.constant(LEVELS[0])
    for midpoint, level in zip(_MIDPOINTS, LEVELS[1:], strict=True):
        levels = simd.where(steps > midpoint, level, levels)
    return levels


def _codes(steps: Value, bits: int) -> Value:
    if bits == 8:
        return (steps + _ROUNDER).view(I32)
    codes = steps.constant(0, I32)
    for code, midpoint in enumerate(_MIDPOINTS, 1):
        codes = simd.where(steps > midpoint, code, codes)
    return codes
