"""Code that reads, rounds and writes one block of each format.

It gives the values of `reference`, which explains them, but mostly works on the low and high halves of each fp32
pattern, since twice as many of those fit in a register.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from mezzo import formats
from mezzo.formats import BLOCK, MAX_SHIFT, Format, largest_code
from mezzo.kernels.cpu import simd
from mezzo.kernels.cpu.simd import F32, I8, I16, I32, LANES, Value
from mezzo.kernels.reference.noise import scramble

# Room for a block in any format, or for the three 16-bit numbers that `PackedBlock` keeps of each value.
BUFFER_BYTES = 6 * BLOCK
# High halves of fp32 patterns.
MAGNITUDE, SIGN = formats.MAGNITUDE >> 16, formats.SIGN >> 16
INFINITY, NAN = formats.INFINITY >> 16, formats.NAN >> 16


@dataclass
class Block(ABC):
    """One operand's part of a block. It is read and written `LANES` values at a time, from the `offset`-th on."""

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
    """Its scales depend on all of its values, so `write` only sets them aside for `pack`."""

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
        low, _, magnitude = self._set_aside(self.buffer.constant(0), BLOCK)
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
            low, high, magnitude = self._set_aside(offset, LANES)
            code = _round(low, magnitude, self._noise(offset), shift) - base
            if self.signed:
                code = simd.maximum(code, 0) | ((high >> 8) & 0x80)
            else:
                code = simd.where((magnitude | low).is_below(1), 0, simd.maximum(code, 1))
            simd.store(self.addresses[0] + offset, code.to(I8))

    def _set_aside(self, offset: Value, count: int) -> list[Value]:
        return [simd.load(self.buffer + (offset + row * BLOCK) * 2, I16, count) for row in range(3)]


def _round(low: Value, magnitude: Value, noise: Value, shift: Value) -> Value:
    step = shift.constant(1) << shift
    low_noise = (noise << shift) | (step >> 1)
    # In two moves, because a move by all 16 bits is undefined.
    high_noise = noise.shift_unsigned(1).shift_unsigned(-shift + 15)
    carry = (low + low_noise).is_below(low).to(I16)
    return simd.where(magnitude < -step + INFINITY, magnitude + high_noise + carry, magnitude) >> shift


class SignedBlock(PackedBlock):
    signed = True


class UnsignedBlock(PackedBlock):
    signed = False


BLOCKS: dict[Format, type[Block]] = {
    Format.FP32: Fp32Block,
    Format.BF16: Bf16Block,
    Format.SPLIT: SplitBlock,
    Format.SIGNED: SignedBlock,
    Format.UNSIGNED: UnsignedBlock,
}
