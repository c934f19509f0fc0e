"""Reading and writing a block in each of `mezzo.formats`, which explains the bits.

The code mostly works on the low and high halves of each fp32 pattern, since twice as many of those fit in a register.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from mezzo import formats
from mezzo.formats import BLOCK, LARGEST_MULTIPLE, MAX_SHIFT, NAN_CODE, SMALL_BLOCK, UNIT_SHIFT, Format, largest_code
from mezzo.kernels.cpu import simd
from mezzo.kernels.cpu.simd import F32, I8, I16, I32, LANES, Value
from mezzo.kernels.reference.steps import scramble

# Where each block of a 4-bit format starts. It is one vector long.
_SMALL_BLOCKS = range(0, BLOCK, SMALL_BLOCK)

# High halves of fp32 patterns.
MAGNITUDE = formats.MAGNITUDE >> 16
SIGN = formats.SIGN >> 16
INFINITY = formats.INFINITY >> 16
NAN = formats.NAN >> 16
# In a sum with this, a whole number is the low bits of the fp32 pattern.
_WHOLE = 2.0**23
_WHOLE_BITS = 0x4B000000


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
    """Its scales depend on its values, so `write` only buffers them for `pack`."""

    @abstractmethod
    def choose_scales(self) -> tuple[Value, Value]: ...

    @abstractmethod
    def pack(self, first: Value, second: Value, /) -> None:
        """Write the codes and the scales, given what `choose_scales` returned."""


class EightBitBlock(PackedBlock):
    signed: bool

    def read(self, offset: Value) -> Value:
        base, shift = (simd.load(self.addresses[1] + byte, I16) for byte in (0, 2))
        codes = simd.load(self.addresses[0] + offset, I8, LANES).to(I16)
        magnitude = _from_grid(codes & largest_code(self.signed), base, shift)
        return simd.from_halves(0, magnitude | ((codes << 8) & SIGN) if self.signed else magnitude)

    def write(self, offset: Value, values: Value) -> None:
        low, high = simd.halves(values)
        for row, kept in enumerate((low, high, simd.minimum(high & MAGNITUDE, NAN))):
            simd.store(self.buffer + (offset + row * BLOCK) * 2, kept)

    def choose_scales(self) -> tuple[Value, Value]:
        low, _, magnitude = self._buffered(self.buffer.constant(0), BLOCK)
        tops, bottoms = _extremes(low, magnitude)
        return _choose_grid(tops.amax(), bottoms.amin(), largest_code(self.signed), range(MAX_SHIFT + 1))

    def pack(self, base: Value, shift: Value) -> None:
        simd.store(self.addresses[1], base)
        simd.store(self.addresses[1] + 2, shift)
        with simd.loop(self.buffer.constant(0), BLOCK, LANES) as offset:
            low, high, magnitude = self._buffered(offset, LANES)
            noise = self._noise(offset)
            if self.signed:
                code = simd.maximum(_round(low, magnitude, noise, shift) - base, 0) | ((high >> 8) & 0x80)
            else:
                code = _onto_grid(low, magnitude, noise, base, shift)
            simd.store(self.addresses[0] + offset, code.to(I8))

    def _buffered(self, offset: Value, count: int) -> list[Value]:
        return [simd.load(self.buffer + (offset + row * BLOCK) * 2, I16, count) for row in range(3)]


def _extremes(low: Value, magnitude: Value) -> tuple[Value, Value]:
    """What each value offers as its block's top and bottom. A zero is no bottom."""
    rounded_up = simd.where(low.is_below(1), magnitude, magnitude + 1)
    return rounded_up, simd.where(rounded_up > 0, magnitude, MAGNITUDE)


def _choose_grid(top: Value, bottom: Value, codes: int, shifts: range) -> tuple[Value, Value]:
    top = top.to(I32)
    bottom = bottom.to(I32)
    shift = top.constant(shifts[0])
    for trial in shifts[:-1]:
        shift += (-(-top >> trial) - (bottom >> trial) >= codes).to(I32)
    return simd.maximum(-(-top >> shift) - codes, 0).to(I16), shift.to(I16)


def _onto_grid(low: Value, magnitude: Value, noise: Value, base: Value, shift: Value) -> Value:
    code = _round(low, magnitude, noise, shift) - base
    return simd.where((magnitude | low).is_below(1), 0, simd.maximum(code, 1))


def _from_grid(code: Value, base: Value, shift: Value) -> Value:
    return simd.where(code > 0, (base + code) << shift, 0)


def _round(low: Value, magnitude: Value, noise: Value, shift: Value) -> Value:
    step = shift.constant(1) << shift
    low_noise = (noise << shift) | (step >> 1)
    # In two shifts, because a shift by all 16 bits is undefined.
    high_noise = noise.shift_unsigned(1).shift_unsigned(-shift + 15)
    carry = (low + low_noise).is_below(low).to(I16)
    return simd.where(magnitude < -step + INFINITY, magnitude + high_noise + carry, magnitude) >> shift


class SignedBlock(EightBitBlock):
    signed = True


class UnsignedBlock(EightBitBlock):
    signed = False


class FourBitBlock(PackedBlock):
    """It holds four small blocks, whose scales are chosen together, as the lanes of a vector."""

    def read(self, offset: Value) -> Value:
        codes = simd.load(self.addresses[0] + (offset >> 1), I8, LANES // 2).to(I32)
        nibbles = ((codes | (codes << 12)) & 0x000F000F).view(I16, LANES)
        return self._decode(nibbles, simd.load(self.addresses[1] + offset // SMALL_BLOCK * 2, I16))

    @abstractmethod
    def _decode(self, nibbles: Value, scale: Value) -> Value: ...

    def _store(self, first: int, nibbles: Value) -> None:
        pairs = nibbles.view(I32, LANES // 2)
        simd.store(self.addresses[0] + first // 2, (pairs | (pairs >> 12)).to(I8))


class Unsigned4Block(FourBitBlock):
    def _decode(self, nibbles: Value, scale: Value) -> Value:
        return simd.from_halves(0, _from_grid(nibbles, scale >> 3, scale & 7))

    def write(self, offset: Value, values: Value) -> None:
        low, high = simd.halves(values)
        simd.store(self.buffer + offset * 2, low)
        simd.store(self.buffer + (offset + BLOCK) * 2, simd.minimum(high & MAGNITUDE, NAN))

    def choose_scales(self) -> tuple[Value, Value]:
        tops, bottoms = zip(*[_extremes(*self._buffered(first)) for first in _SMALL_BLOCKS], strict=True)
        return _choose_grid(_of_each(simd.maximum, tops), _of_each(simd.minimum, bottoms), 15, formats.SMALL_SHIFTS)

    def pack(self, base: Value, shift: Value) -> None:
        simd.store(self.addresses[1], (base << 3) | shift)
        for first in _SMALL_BLOCKS:
            noise = self._noise(self.buffer.constant(first))
            self._store(first, _onto_grid(*self._buffered(first), noise, _spread(base, first), _spread(shift, first)))

    def _buffered(self, first: int) -> tuple[Value, Value]:
        return simd.load(self.buffer + first * 2, I16, LANES), simd.load(self.buffer + (first + BLOCK) * 2, I16, LANES)


class Signed4Block(FourBitBlock):
    def _decode(self, nibbles: Value, scale: Value) -> Value:
        code = nibbles & 7
        multiple = (((code * (code + 1)) >> 1).to(I32) | _WHOLE_BITS).view(F32) - _WHOLE
        _, magnitude = simd.halves(multiple * (scale.to(I32) << 16).view(F32))
        return simd.from_halves(0, simd.where(nibbles.equals(NAN_CODE), NAN, magnitude | ((nibbles << 12) & SIGN)))

    def write(self, offset: Value, values: Value) -> None:
        simd.store(self.buffer + offset * 4, values)

    def choose_scales(self) -> tuple[Value, Value]:
        """The units, and what turns a magnitude into twice its number of them."""
        top = _of_each(simd.maximum, [self._finite_magnitude(first) for first in _SMALL_BLOCKS])
        pairs = simd.arange(top.constant(0), len(_SMALL_BLOCKS)) * (SMALL_BLOCK // 2) + (self.first_element >> 1).to(
            I32
        )
        noise = (((scramble(pairs, *self.seeds) & 0xFF) << 9) | 1) << (UNIT_SHIFT - 1)
        unit = (((top.view(F32) / LARGEST_MULTIPLE).view(I32) + noise) >> (16 + UNIT_SHIFT)) << UNIT_SHIFT
        is_kept = unit >= formats.LEAST_UNIT
        factor = top.constant(2 * LARGEST_MULTIPLE, F32) / top.view(F32)
        return simd.where(is_kept, simd.minimum(unit, formats.LARGEST_UNIT), 0), simd.where(is_kept, factor, 0.0)

    def pack(self, unit: Value, factor: Value) -> None:
        simd.store(self.addresses[1], unit.to(I16))
        for first in _SMALL_BLOCKS:
            # Noise in the fraction of 1.0, with the half that centres it.
            centred = ((self._noise(self.buffer.constant(first)).to(I32) << 7) | 0x3F800040).view(F32) - 1.5
            twice_units = self._finite_magnitude(first).view(F32) * _spread(factor, first)
            code, _ = simd.halves(simd.floor(simd.sqrt(centred * centred + twice_units) - centred) + _WHOLE)
            _, high = simd.halves(simd.load(self.buffer + first * 4, F32, LANES))
            code = simd.where(code > 0, code | ((high >> 12) & 8), 0)
            self._store(first, simd.where((high & MAGNITUDE) < INFINITY, code, NAN_CODE))

    def _finite_magnitude(self, first: int) -> Value:
        magnitude = simd.load(self.buffer + first * 4, I32, LANES) & formats.MAGNITUDE
        return simd.where(magnitude < formats.INFINITY, magnitude, 0)


def _of_each(combine: Callable[[Value, Value], Value], vectors: Sequence[Value]) -> Value:
    """Reduce each vector to a lane of the result. Two of them share the instructions of every round."""
    width = LANES
    while width > 1:
        pairs = list(zip(vectors[::2], vectors[1::2], strict=True)) if len(vectors) > 1 else [(vectors[0], vectors[0])]
        lanes = (vectors[0].lanes or 1) * min(len(vectors), 2)
        halves = [[lane for lane in range(lanes) if (lane % width < width // 2) is is_low] for is_low in (True, False)]
        vectors = [combine(*[simd.shuffle(*pair, half) for half in halves]) for pair in pairs]
        width //= 2
    return vectors[0]


def _spread(scales: Value, first: int) -> Value:
    """The scale of the values from `first` on, in every lane."""
    return simd.shuffle(scales, scales, [first // SMALL_BLOCK] * LANES)


BLOCKS: dict[Format, type[Block]] = {
    formats.FP32: Fp32Block,
    formats.BF16: Bf16Block,
    formats.SPLIT: SplitBlock,
    formats.SIGNED: SignedBlock,
    formats.UNSIGNED: UnsignedBlock,
    formats.SIGNED4: Signed4Block,
    formats.UNSIGNED4: Unsigned4Block,
}
