"""The CPU kernel: one task applies a rule to a run of blocks of one parameter.

The job is an array with, for each task, the address of its parameter's record.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from mezzo.formats import BLOCK, PARTS
from mezzo.kernels.cpu import simd
from mezzo.kernels.cpu.emitting import emitted
from mezzo.kernels.cpu.simd import F32, I32, I64, LANES, Value
from mezzo.kernels.cpu.steps.blocks import BLOCKS, BUFFER_BYTES, Block, PackedBlock
from mezzo.kernels.cpu.threads import CACHE_LINE, Kernel
from mezzo.kernels.reference.update_rules import COEFFICIENT_COUNTS, RULES
from mezzo.kernels.steps.work import Variant

TASK_SIZE = 128 * BLOCK
_PREFETCH_BLOCKS = 2


@functools.cache
def record_type(variant: Variant) -> np.dtype[Any]:
    fields = [
        ("first_task", np.int64, ()),
        ("size", np.int64, ()),
        ("addresses", np.int64, (len(variant.parts),)),
        ("seeds", np.int32, (2 * (len(variant.formats) - 1),)),
        ("coefficients", np.float32, (COEFFICIENT_COUNTS[variant.rule],)),
    ]
    return np.dtype(fields, align=True)


def scratch_bytes(variant: Variant) -> int:
    """A buffer for each part, to pad a short block, and then one for each operand."""
    return (len(variant.parts) + len(variant.formats)) * BUFFER_BYTES


@functools.cache
def build(variant: Variant) -> Kernel:
    return emitted(variant.name, functools.partial(_emit_task, variant))


def _read_field(variant: Variant, record: Value, name: str, element: simd.Type) -> list[Value]:
    fields: Any = record_type(variant).fields
    field, start = fields[name]
    return [simd.load(record + (start + byte), element) for byte in range(0, field.itemsize, field.base.itemsize)]


def _emit_task(variant: Variant, job: Value, task: Value, scratch: Value) -> None:
    field = functools.partial(_read_field, variant, simd.load(job + task * 8, I64))
    (first_task,), (size,), starts = field("first_task", I64), field("size", I64), field("addresses", I64)
    seeds, coefficients = field("seeds", I32), field("coefficients", F32)
    parts = variant.parts
    buffers = [scratch + byte for byte in range(0, scratch_bytes(variant), BUFFER_BYTES)]
    padded, spare = buffers[: len(parts)], buffers[len(parts) :]

    begin = (task - first_task) * TASK_SIZE
    with simd.loop(begin, simd.minimum(begin + TASK_SIZE, size), BLOCK) as first_element:
        homes = [start + first_element // BLOCK * part.block_bytes for start, part in zip(starts, parts, strict=True)]

        # A parameter's last block may be short. It is then worked on in a copy, filled up with zeros.
        left = size - first_element
        is_short = left < BLOCK
        counts = [left.constant(part.block_bytes) if part.is_scales else left * part.dtype.itemsize for part in parts]
        copies = list(zip(homes, padded, counts, strict=True))
        with simd.rarely(is_short):
            for home, copy, count in copies:
                simd.zero_bytes(copy, BUFFER_BYTES)
                simd.copy_bytes(copy, home, count)

        addresses = (simd.where(is_short, copy, home) for home, copy, _ in copies)
        operand_seeds = [[], *(seeds[index : index + 2] for index in range(0, len(seeds), 2))]
        blocks = [
            BLOCKS[stored]([next(addresses) for _ in PARTS[stored]], first_element, own_seeds, buffer)
            for stored, own_seeds, buffer in zip(variant.formats, operand_seeds, spare, strict=True)
        ]
        _emit_block(variant, coefficients, blocks)

        with simd.rarely(is_short):
            for home, copy, count in copies[variant.source_parts :]:
                simd.copy_bytes(home, copy, count)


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
        if not part.is_scales:
            ahead = address + (offset + _PREFETCH_BLOCKS * BLOCK) * part.dtype.itemsize
            for line in range(0, LANES * part.dtype.itemsize, CACHE_LINE):
                simd.prefetch(ahead + line)
