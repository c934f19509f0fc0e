"""The CPU kernel for optimiser steps: one task applies a rule to a range of blocks of one parameter."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from mezzo.formats import BLOCK, Part
from mezzo.kernels.cpu import simd
from mezzo.kernels.cpu.formats import BLOCKS, Block, PackedBlock
from mezzo.kernels.cpu.simd import CACHE_LINE, F32, I32, I64, LANES, Value
from mezzo.kernels.cpu.threads import emitted
from mezzo.kernels.reference.steps import COEFFICIENT_COUNTS, RULES
from mezzo.kernels.steps.work import Variant, Work

_TASK_SIZE = 128 * BLOCK
_PREFETCH_BLOCKS = 2
# Room for a block in any format, or for the three 16-bit numbers that `EightBitBlock` keeps of each value.
_BUFFER_BYTES = 6 * BLOCK


def run(work: Work) -> None:
    """The job is an array with, for each task, the address of its parameter's record."""
    variant = work.variant
    records = np.empty(len(work.tensors), _record_type(variant))
    records["size"] = [tensors[variant.full_part].numel() for tensors in work.tensors]
    records["addresses"].flat[:] = [tensor.data_ptr() for tensors in work.tensors for tensor in tensors]
    records["seeds"] = work.seeds.reshape(len(records), -1)
    records["coefficients"] = work.coefficients
    task_counts = -(-records["size"] // _TASK_SIZE)
    records["first_task"] = task_counts.cumsum() - task_counts
    addresses = records.ctypes.data + records.itemsize * np.arange(len(records), dtype=np.int64)
    job = addresses.repeat(task_counts)
    emitted(_emit_task, variant).run(job, len(job), _scratch_bytes(variant))


@functools.cache
def _record_type(variant: Variant) -> np.dtype[Any]:
    fields = [
        ("first_task", np.int64, ()),
        ("size", np.int64, ()),
        ("addresses", np.int64, (len(variant.parts),)),
        ("seeds", np.int32, (2 * (len(variant.formats) - 1),)),
        ("coefficients", np.float32, (COEFFICIENT_COUNTS[variant.rule],)),
    ]
    return np.dtype(fields, align=True)


def _scratch_bytes(variant: Variant) -> int:
    """A buffer for each part, to pad a short block, and then one for each operand."""
    return (len(variant.parts) + len(variant.formats)) * _BUFFER_BYTES


def _read_field(variant: Variant, record: Value, name: str, element: simd.Type) -> list[Value]:
    fields: Any = _record_type(variant).fields
    field, start = fields[name]
    return [simd.load(record + (start + byte), element) for byte in range(0, field.itemsize, field.base.itemsize)]


def _emit_task(variant: Variant, job: Value, task: Value, scratch: Value) -> None:
    field = functools.partial(_read_field, variant, simd.load(job + task * 8, I64))
    (first_task,) = field("first_task", I64)
    (size,) = field("size", I64)
    starts = field("addresses", I64)
    seeds = field("seeds", I32)
    coefficients = field("coefficients", F32)
    parts = variant.parts
    buffers = [scratch + byte for byte in range(0, _scratch_bytes(variant), _BUFFER_BYTES)]
    padded = buffers[: len(parts)]
    spare = buffers[len(parts) :]

    begin = (task - first_task) * _TASK_SIZE
    with simd.loop(begin, simd.minimum(begin + _TASK_SIZE, size), BLOCK) as first_element:
        originals = [
            start + first_element // BLOCK * part.nbytes(BLOCK) for start, part in zip(starts, parts, strict=True)
        ]

        # A parameter's last block may be short. It is then worked on in a copy, padded with zeros.
        left = size - first_element
        is_short = left < BLOCK
        counts = [_short_bytes(part, left) for part in parts]
        copies = list(zip(originals, padded, counts, strict=True))
        with simd.rarely(is_short):
            for original, copy, count in copies:
                simd.zero_bytes(copy, _BUFFER_BYTES)
                simd.copy_bytes(copy, original, count)

        addresses = (simd.where(is_short, copy, original) for original, copy, _ in copies)
        operand_seeds = [[], *(seeds[index : index + 2] for index in range(0, len(seeds), 2))]
        blocks = [
            BLOCKS[stored]([next(addresses) for _ in stored.parts], first_element, own_seeds, buffer)
            for stored, own_seeds, buffer in zip(variant.formats, operand_seeds, spare, strict=True)
        ]
        _emit_block(variant, coefficients, blocks)

        with simd.rarely(is_short):
            for original, copy, count in copies[variant.source_parts :]:
                simd.copy_bytes(original, copy, count)


def _short_bytes(part: Part, size: Value) -> Value:
    """`part.nbytes(size)`, for a size of at most one block."""
    if part.span == BLOCK:
        return size.constant(part.nbytes(BLOCK))
    return (size + (part.span - 1)) // part.span * part.nbytes(1)


def _emit_block(variant: Variant, coefficients: Sequence[Value], blocks: Sequence[Block]) -> None:
    source, *targets = blocks
    with simd.loop(source.first_element.constant(0), BLOCK, LANES) as offset:
        _prefetch(variant, blocks, offset)
        results = RULES[variant.rule](simd, coefficients, *[block.read(offset) for block in blocks])
        for target, values in zip(targets, results, strict=True):
            target.write(offset, values)
    # Choosing scales is one long chain of dependent instructions, so those of all moments are made to overlap.
    chosen = [(target, target.choose_scales()) for target in targets if isinstance(target, PackedBlock)]
    for packed, scales in chosen:
        packed.pack(*scales)


def _prefetch(variant: Variant, blocks: Sequence[Block], offset: Value) -> None:
    addresses = [address for block in blocks for address in block.addresses]
    for address, part in zip(addresses, variant.parts, strict=True):
        if part.span <= 2:
            ahead = address + (offset + _PREFETCH_BLOCKS * BLOCK) * part.dtype.itemsize // part.span
            for line in range(0, part.nbytes(LANES), CACHE_LINE):
                simd.prefetch(ahead + line)
