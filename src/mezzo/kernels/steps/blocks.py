"""Code that reads, rounds and writes one block of each format. `reference` gives the reason for each operation."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from mezzo.kernels.steps import lanes
from mezzo.kernels.steps.formats import BLOCK, INFINITY, MAGNITUDE, MAX_SHIFT, NAN, SIGN, Format, largest_code
from mezzo.kernels.steps.lanes import F32, I8, I16, I32, LANES, Value
from mezzo.kernels.steps.noise import scramble


@dataclass
class Block(ABC):
    """One operand's part of a block. It is read and written `LANES` values at a time, from the `offset`-th on."""

    addresses: Sequence[Value]
    first_element: Value
    seeds: Sequence[Value]
    # Room for the block in fp32.
    scratch: Value

    @abstractmethod
    def read(self, offset: Value) -> Value: ...

    @abstractmethod
    def write(self, offset: Value, values: Value) -> None: ...

    def _round(self, offset: Value, bits: Value, shift: Value) -> Value:
        pairs = lanes.arange(((self.first_element + offset) >> 1).to(I32), LANES // 2)
        noise = scramble(pairs, *self.seeds).view(I16, LANES).to(I32)
        noise = ((noise * 2 + 1) << shift) >> 1
        stays_finite = (bits & MAGNITUDE) < shift.constant(INFINITY) - (shift.constant(0x10000) << shift)
        return lanes.where(stays_finite, bits + noise, bits) >> (shift + 16)


def _bits(values: Value) -> Value:
    return lanes.where(values.isnan(), NAN, values.view(I32))


class Fp32Block(Block):
    def read(self, offset: Value) -> Value:
        return lanes.load(self.addresses[0] + offset * 4, F32, LANES)

    def write(self, offset: Value, values: Value) -> None:
        lanes.store(self.addresses[0] + offset * 4, values)


class Bf16Block(Block):
    def read(self, offset: Value) -> Value:
        return (lanes.load(self.addresses[0] + offset * 2, I16, LANES).to(I32) << 16).view(F32)

    def write(self, offset: Value, values: Value) -> None:
        bits = _bits(values)
        lanes.store(self.addresses[0] + offset * 2, self._round(offset, bits, bits.constant(0)).to(I16))


class SplitBlock(Block):
    def read(self, offset: Value) -> Value:
        weight, remainder = (lanes.load(address + offset * 2, I16, LANES) for address in self.addresses)
        bits = weight.to(I32) << 16
        return (lanes.maximum((bits & MAGNITUDE) + remainder.to(I32, signed=True), 0) | (bits & SIGN)).view(F32)

    def write(self, offset: Value, values: Value) -> None:
        bits = _bits(values)
        for address, half in zip(self.addresses, ((bits + 0x8000) >> 16, bits), strict=True):
            lanes.store(address + offset * 2, half.to(I16))


class PackedBlock(Block):
    """Its scales depend on all of its values, so `write` only sets them aside for `pack`."""

    signed: bool

    def read(self, offset: Value) -> Value:
        base, shift = (lanes.load(self.addresses[1] + byte, I16).to(I32) for byte in (0, 2))
        codes = lanes.load(self.addresses[0] + offset, I8, LANES).to(I32)
        code = codes & largest_code(self.signed)
        magnitude = lanes.where(code > 0, (base + code) << (shift + 16), 0)
        return (magnitude | ((codes << 24) & SIGN) if self.signed else magnitude).view(F32)

    def write(self, offset: Value, values: Value) -> None:
        lanes.store(self.scratch + offset * 4, _bits(values))

    def choose_scales(self) -> tuple[Value, Value]:
        codes = largest_code(self.signed)
        magnitude = lanes.load(self.scratch, I32, BLOCK) & MAGNITUDE
        top = (magnitude.amax() + 0xFFFF) >> 16
        bottom = lanes.where(magnitude > 0, magnitude, MAGNITUDE).amin() >> 16
        shift = top.constant(0)
        for trial in range(MAX_SHIFT):
            shift += (-(-top >> trial) - (bottom >> trial) >= codes).to(I32)
        return lanes.maximum(-(-top >> shift) - codes, 0), shift

    def pack(self, base: Value, shift: Value) -> None:
        lanes.store(self.addresses[1], base.to(I16))
        lanes.store(self.addresses[1] + 2, shift.to(I16))
        with lanes.loop(self.scratch.constant(0), BLOCK, LANES) as offset:
            bits = lanes.load(self.scratch + offset * 4, I32, LANES)
            magnitude = bits & MAGNITUDE
            code = self._round(offset, magnitude, shift) - base
            if self.signed:
                code = lanes.maximum(code, 0) | ((bits >> 24) & 0x80)
            else:
                code = lanes.where(magnitude > 0, lanes.maximum(code, 1), 0)
            lanes.store(self.addresses[0] + offset, code.to(I8))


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
