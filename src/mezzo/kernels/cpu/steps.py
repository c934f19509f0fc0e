"""The CPU kernel for optimiser steps: one task applies a rule to a range of blocks of one parameter.

Each `Block` gives the bits of its format in `mezzo.formats`, which explains them, but mostly works on the low and high
halves of each fp32 pattern, since twice as many of those fit in a register.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mezzo import formats
from mezzo.formats import BLOCK, MAX_SHIFT, Format, Part, largest_code
from mezzo.kernels.cpu import simd
from mezzo.kernels.cpu.simd import CACHE_LINE, F32, I8, I16, I32, I64, LANES, Value
from mezzo.kernels.cpu.threads import emitted
from mezzo.kernels.reference.steps import COEFFICIENT_COUNTS, RULES, scramble
from mezzo.kernels.steps.work import Variant, Work

_TASK_SIZE = 128 * BLOCK
_PREFETCH_BLOCKS = 2
# Room for a block in any format, or for the three 16-bit numbers that `PackedBlock` keeps of each value.
_BUFFER_BYTES = 6 * BLOCK

# High halves of fp32 patterns.
MAGNITUDE = formats.MAGNITUDE >> 16
SIGN = formats.SIGN >> 16
INFINITY = formats.INFINITY >> 16
NAN = formats.NAN >> 16


@dataclass
class Block(ABC):
    """One block of an operand, which is read and written `LANES` values at a time, starting at `offset`."""

    addresses: Sequence[Value]
    first_element: Value
    seeds: Sequence[Value]
    buffer: Value

    @abstractmethod
    def read(self, offset: Value) -> Value: ...

    @abstractmethod
    def write(self, offset: Value, values: Value) -> None: ...

    def _noise(self, offset: Value) -> Value:
        pairs = simd.arange(((self.first_element + offset) >> 1).to(I32), LANES // 2)
        words: Value = scramble(pairs, *self.seeds)
        return words.view(I16, LANES)


class Fp32Block(Block):
    def read(self, offset: Value) -> Value:
        return simd.load(self.addresses[0] + offset * 4, F32, LANES)

    def write(self, offset: Value, values: Value) -> None:
        simd.store(self.addresses[0] + offset * 4, values)


class Bf16Block(Block):
    def read(self, offset: Value) -> Value:
        return (simd.load(self.addresses[0] + offset * 2, I16, LANES).to(I32) << 16).view(F32)

    def write(self, offset: Value, values: Value) -> None:
        _, high = simd.halves(values)
        _, rounded = simd.halves(values.view(I32) + self._noise(offset).to(I32))
        simd.store(self.addresses[0] + offset * 2, simd.where((high & MAGNITUDE) < INFINITY - 1, rounded, high))


class SplitBlock(Block):
    def read(self, offset: Value) -> Value:
        weight, remainder = (simd.load(address + offset * 2, I16, LANES) for address in self.addresses)
        remainder = simd.where((weight & MAGNITUDE) > 0, remainder, simd.maximum(remainder, 0))
        return simd.from_halves(remainder, weight + (remainder >> 15))

    def write(self, offset: Value, values: Value) -> None:
        low, high = simd.halves(values)
        weight = simd.where((high & MAGNITUDE) < INFINITY, high - (low >> 15), high)
        simd.store(self.addresses[0] + offset * 2, weight)
        simd.store(self.addresses[1] + offset * 2, low)


class PackedBlock(Block):
    """Its scales depend on all of its values, so `write` only buffers them for `pack`."""

    signed: bool

    def read(self, offset: Value) -> Value:
        base, shift = (simd.load(self.addresses[1] + byte, I16) for byte in (0, 2))
        codes = simd.load(self.addresses[0] + offset, I8, LANES).to(I16)
        code = codes & largest_code(self.signed)
        magnitude = simd.where(code > 0, (base + code) << shift, 0)
        return simd.from_halves(0, magnitude | ((codes << 8) & SIGN) if self.signed else magnitude)

    def write(self, offset: Value, values: Value) -> None:
        low, high = simd.halves(values)
        for row, kept in enumerate((low, high, simd.minimum(high & MAGNITUDE, NAN))):
            simd.store(self.buffer + (offset + row * BLOCK) * 2, kept)

    def choose_scales(self) -> tuple[Value, Value]:
        codes = largest_code(self.signed)
        low, _, magnitude = self._buffered(self.buffer.constant(0), BLOCK)
        rounded_up = simd.where(low.is_below(1), magnitude, magnitude + 1)
        top = rounded_up.amax().to(I32)
        bottom = simd.where(rounded_up > 0, magnitude, MAGNITUDE).amin().to(I32)
        shift = top.constant(0)
        for trial in range(MAX_SHIFT):
            shift += (-(-top >> trial) - (bottom >> trial) >= codes).to(I32)
        return simd.maximum(-(-top >> shift) - codes, 0).to(I16), shift.to(I16)

    def pack(self, base: Value, shift: Value) -> None:
        simd.store(self.addresses[1], base)
        simd.store(self.addresses[1] + 2, shift)
        with simd.loop(self.buffer.constant(0), BLOCK, LANES) as offset:
            low, high, magnitude = self._buffered(offset, LANES)
            code = _round(low, magnitude, self._noise(offset), shift) - base
            if self.signed:
                code = simd.maximum(code, 0) | ((high >> 8) & 0x80)
            else:
                code = simd.where((magnitude | low).is_below(1), 0, simd.maximum(code, 1))
            simd.store(self.addresses[0] + offset, code.to(I8))

    def _buffered(self, offset: Value, count: int) -> list[Value]:
        return [simd.load(self.buffer + (offset + row * BLOCK) * 2, I16, count) for row in range(3)]


def _round(low: Value, magnitude: Value, noise: Value, shift: Value) -> Value:
    step = shift.constant(1) << shift
    low_noise = (noise << shift) | (step >> 1)
    # In two shifts, because a shift by all 16 bits is undefined.
    high_noise = noise.shift_unsigned(1).shift_unsigned(-shift + 15)
    carry = (low + low_noise).is_below(low).to(I16)
    return simd.where(magnitude < -step + INFINITY, magnitude + high_noise + carry, magnitude) >> shift


class SignedBlock(PackedBlock):
    signed = True


class UnsignedBlock(PackedBlock):
    signed = False


BLOCKS: dict[Format, type[Block]] = {
    formats.FP32: Fp32Block,
    formats.BF16: Bf16Block,
    formats.SPLIT: SplitBlock,
    formats.SIGNED: SignedBlock,
    formats.UNSIGNED: UnsignedBlock,
}


def run(work: Work) -> None:
    """The job is an array with, for each task, the address of its parameter's record."""
    variant = work.variant
    records = np.empty(len(work.tensors), _record_type(variant))
    records["size"] = [tensors[0].numel() for tensors in work.tensors]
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
        if part.span == 1:
            ahead = address + (offset + _PREFETCH_BLOCKS * BLOCK) * part.dtype.itemsize
            for line in range(0, LANES * part.dtype.itemsize, CACHE_LINE):
                simd.prefetch(ahead + line)
