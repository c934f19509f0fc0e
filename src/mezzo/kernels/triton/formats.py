"""Reading and writing a tile in each of `mezzo.formats`, which explains the bits. A tile has a row for each block.

All arithmetic is in fp32 or on integers, so no result depends on how a GPU converts to bf16.
"""

import triton
import triton.language as tl

from mezzo import formats
from mezzo.kernels.triton.table import BLOCK, load, pointer, store, widen_bf16

MAGNITUDE = tl.constexpr(formats.MAGNITUDE)
SIGN = tl.constexpr(formats.SIGN)
INFINITY = tl.constexpr(formats.INFINITY)
NAN = tl.constexpr(formats.NAN)
MAX_SHIFT = tl.constexpr(formats.MAX_SHIFT)
SMALL_BLOCK = tl.constexpr(formats.SMALL_BLOCK)
LEAST_SMALL_SHIFT = tl.constexpr(formats.SMALL_SHIFTS[0])
MAX_SMALL_SHIFT = tl.constexpr(formats.SMALL_SHIFTS[-1])
LARGEST_MULTIPLE = tl.constexpr(formats.LARGEST_MULTIPLE)
UNIT_SHIFT = tl.constexpr(formats.UNIT_SHIFT)
LEAST_UNIT = tl.constexpr(formats.LEAST_UNIT)
LARGEST_UNIT = tl.constexpr(formats.LARGEST_UNIT)
NAN_CODE = tl.constexpr(formats.NAN_CODE)


@triton.jit
def scramble(counter: tl.tensor, first_seed: tl.tensor, second_seed: tl.tensor) -> tl.tensor:
    bits = (counter + first_seed).to(tl.uint32)
    bits = (bits ^ (bits >> 16)) * 0x21F0AAAD + second_seed.to(tl.uint32)
    bits = (bits ^ (bits >> 15)) * 0x735A2D97
    return (bits ^ (bits >> 16)).to(tl.int32)


@triton.jit
def read(
    parts: tl.tuple, start: tl.tensor, places: tl.tensor, mask: tl.tensor | None, FORMAT: tl.constexpr
) -> tl.tensor:
    """`parts` are the addresses of the format's two tensors. An operand that the rule lacks has no format."""
    if FORMAT == "fp32":
        values = load(parts[0], start, places, mask, tl.float32)
    elif FORMAT == "bf16":
        values = widen_bf16(load(parts[0], start, places, mask, tl.int16))
    elif FORMAT == "split":
        bits = load(parts[0], start, places, mask, tl.int16).to(tl.int32) << 16
        magnitude = tl.maximum((bits & MAGNITUDE) + load(parts[1], start, places, mask, tl.int16), 0)
        values = (magnitude | (bits & SIGN)).to(tl.float32, bitcast=True)
    elif FORMAT == "signed" or FORMAT == "unsigned":
        values = _read_packed(parts, start, places, mask, FORMAT == "signed")
    elif FORMAT == "signed4" or FORMAT == "unsigned4":
        values = _read_four_bit(parts, start, places, mask, FORMAT == "signed4")
    else:
        tl.static_assert(FORMAT == "", "This format has no Triton kernel.")
        values = tl.zeros(places.shape, tl.float32)
    return values


@triton.jit
def write(
    parts: tl.tuple,
    seeds: tl.tuple,
    start: tl.tensor,
    places: tl.tensor,
    mask: tl.tensor | None,
    values: tl.tensor,
    FORMAT: tl.constexpr,
) -> None:
    # Arithmetic gives only NaNs that show in their high 16 bits, and no rounding below carries into those.
    bits = values.to(tl.int32, bitcast=True)
    if FORMAT == "fp32":
        store(parts[0], start, places, mask, values)
    elif FORMAT == "bf16":
        rounded = tl.where((bits & MAGNITUDE) < INFINITY - 0x10000, bits + _noise(seeds, start, places), bits)
        store(parts[0], start, places, mask, (rounded >> 16).to(tl.int16))
    elif FORMAT == "split":
        rounded = tl.where((bits & MAGNITUDE) < INFINITY, bits + 0x8000, bits)
        store(parts[0], start, places, mask, (rounded >> 16).to(tl.int16))
        store(parts[1], start, places, mask, bits.to(tl.int16))
    elif FORMAT == "signed4" or FORMAT == "unsigned4":
        _write_four_bit(parts, seeds, start, places, mask, bits, FORMAT == "signed4")
    elif FORMAT != "":
        _write_packed(parts, _noise(seeds, start, places), start, places, mask, bits, FORMAT == "signed")


@triton.jit
def _noise(seeds: tl.tuple, start: tl.tensor, places: tl.tensor) -> tl.tensor:
    """The compiler finds that two neighbours share their word."""
    words = scramble(places >> 1, seeds[0] + (start >> 1).to(tl.int32), seeds[1])
    return tl.where((places & 1) == 0, words, words >> 16) & 0xFFFF


@triton.jit
def _power_of_two(exponent: tl.tensor) -> tl.tensor:
    """By way of a float, or the compiler would turn each multiply-add into a shift and a sum on its busiest unit."""
    return ((exponent + 127) << 23).to(tl.float32, bitcast=True).to(tl.int32)


@triton.jit
def _read_scales(address: tl.tensor, start: tl.tensor, places: tl.tensor, mask: tl.tensor | None) -> tl.tuple:
    """Each block's base and shift. In an aligned tile the two are one word."""
    blocks = tl.arange(0, places.shape[0])[:, None]
    if mask is None:
        words = tl.load(pointer(address, start // BLOCK, tl.int32, False) + blocks)
        base = words & 0xFFFF
        shift = words >> 16
    else:
        exists = tl.max(mask.to(tl.int32), 1, keep_dims=True) > 0
        base = load(address, start // BLOCK * 2, 2 * blocks, exists, tl.int16).to(tl.int32)
        shift = load(address, start // BLOCK * 2, 2 * blocks + 1, exists, tl.int16).to(tl.int32)
    return base, shift


@triton.jit
def _write_scales(
    address: tl.tensor, start: tl.tensor, mask: tl.tensor | None, base: tl.tensor, shift: tl.tensor
) -> None:
    blocks = tl.arange(0, base.shape[0])[:, None]
    if mask is None:
        tl.store(pointer(address, start // BLOCK, tl.int32, False) + blocks, base | (shift << 16))
    else:
        exists = tl.max(mask.to(tl.int32), 1, keep_dims=True) > 0
        store(address, start // BLOCK * 2, 2 * blocks, exists, base.to(tl.int16))
        store(address, start // BLOCK * 2, 2 * blocks + 1, exists, shift.to(tl.int16))


@triton.jit
def _read_packed(
    parts: tl.tuple, start: tl.tensor, places: tl.tensor, mask: tl.tensor | None, SIGNED: tl.constexpr
) -> tl.tensor:
    base, shift = _read_scales(parts[1], start, places, mask)
    codes = load(parts[0], start, places, mask, tl.uint8).to(tl.int32)
    bits = _from_grid(codes & (0x7F if SIGNED else 0xFF), base, shift)
    if SIGNED:
        bits |= (codes << 24) & SIGN
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _write_packed(
    parts: tl.tuple,
    noise: tl.tensor,
    start: tl.tensor,
    places: tl.tensor,
    mask: tl.tensor | None,
    bits: tl.tensor,
    SIGNED: tl.constexpr,
) -> None:
    code, base, shift = _onto_grid(bits, noise, 0x7F if SIGNED else 0xFF, 0, MAX_SHIFT, SIGNED)
    store(parts[0], start, places, mask, code.to(tl.uint8))
    _write_scales(parts[1], start, mask, base, shift)


@triton.jit
def _from_grid(code: tl.tensor, base: tl.tensor, shift: tl.tensor) -> tl.tensor:
    gap = _power_of_two(16 + shift)
    return tl.where(code > 0, code * gap + base * gap, 0)


@triton.jit
def _onto_grid(
    bits: tl.tensor,
    noise: tl.tensor,
    LARGEST: tl.constexpr,
    FIRST_SHIFT: tl.constexpr,
    LAST_SHIFT: tl.constexpr,
    SIGNED: tl.constexpr,
) -> tl.tuple:
    """The codes, and each row's base and shift."""
    magnitude = tl.minimum(bits & MAGNITUDE, NAN)
    top = (tl.max(magnitude, 1, keep_dims=True) + 0xFFFF) >> 16
    below = tl.min((magnitude - 1).to(tl.uint32), 1, keep_dims=True)  # A zero wraps round, and so is left out.
    bottom = (tl.minimum(below, MAGNITUDE - 1).to(tl.int32) + 1) >> 16
    shift = tl.zeros_like(top) + FIRST_SHIFT
    for trial in tl.static_range(FIRST_SHIFT, LAST_SHIFT):
        shift += (-(-top >> trial) - (bottom >> trial) >= LARGEST).to(tl.int32)
    base = tl.maximum(-(-top >> shift) - LARGEST, 0)

    spread = _power_of_two(shift)
    noise = noise * spread + (spread >> 1)
    stays_finite = magnitude < INFINITY - (0x10000 << shift)
    code = (tl.where(stays_finite, magnitude + noise, magnitude) >> (16 + shift)) - base
    if SIGNED:  # noqa: SIM108
        code = tl.maximum(code, 0) | ((bits >> 24) & 0x80)
    else:
        code = tl.where(magnitude > 0, tl.maximum(code, 1), 0)
    return code, base, shift


@triton.jit
def _small_blocks(places: tl.tensor) -> tl.tuple:
    """The places of a tile's 4-bit scales and of its bytes of codes, with a row for each small block."""
    blocks = tl.arange(0, places.numel // SMALL_BLOCK)[:, None]
    return blocks, blocks * (SMALL_BLOCK // 2) + tl.arange(0, SMALL_BLOCK // 2)


@triton.jit
def _read_four_bit(
    parts: tl.tuple, start: tl.tensor, places: tl.tensor, mask: tl.tensor | None, SIGNED: tl.constexpr
) -> tl.tensor:
    blocks, pairs = _small_blocks(places)
    if mask is None:
        codes = load(parts[0], start >> 1, pairs, None, tl.uint8).to(tl.int32)
        scales = tl.load(pointer(parts[1], start // SMALL_BLOCK, tl.int16, False) + blocks).to(tl.int32)
    else:
        size = tl.sum(mask.to(tl.int32))
        codes = load(parts[0], start >> 1, pairs, 2 * pairs < size, tl.uint8).to(tl.int32)
        scales = load(parts[1], start // SMALL_BLOCK, blocks, blocks * SMALL_BLOCK < size, tl.int16).to(tl.int32)
    nibbles = tl.interleave(codes & 15, codes >> 4)
    if SIGNED:
        code = nibbles & 7
        magnitude = ((code * (code + 1)) >> 1).to(tl.float32) * widen_bf16(scales)
        bits = tl.where(nibbles == NAN_CODE, NAN, magnitude.to(tl.int32, bitcast=True) | ((nibbles << 28) & SIGN))
    else:
        bits = _from_grid(nibbles, scales >> 3, scales & 7)
    return bits.to(tl.float32, bitcast=True).reshape(places.shape)


@triton.jit
def _write_four_bit(
    parts: tl.tuple,
    seeds: tl.tuple,
    start: tl.tensor,
    places: tl.tensor,
    mask: tl.tensor | None,
    bits: tl.tensor,
    SIGNED: tl.constexpr,
) -> None:
    blocks, pairs = _small_blocks(places)
    bits = bits.reshape(blocks.shape[0], SMALL_BLOCK)
    noise = _noise(seeds, start, blocks * SMALL_BLOCK + tl.arange(0, SMALL_BLOCK))
    if SIGNED:
        nibbles, scales = _in_units(bits, noise, _noise(seeds, start, blocks * SMALL_BLOCK))
    else:
        nibbles, base, shift = _onto_grid(bits, noise, 15, LEAST_SMALL_SHIFT, MAX_SMALL_SHIFT, False)
        scales = (base << 3) | shift
    low, high = nibbles.reshape(pairs.shape[0], pairs.shape[1], 2).split()
    codes = (low | (high << 4)).to(tl.uint8)
    if mask is None:
        store(parts[0], start >> 1, pairs, None, codes)
        tl.store(pointer(parts[1], start // SMALL_BLOCK, tl.int16, False) + blocks, scales.to(tl.int16))
    else:
        size = tl.sum(mask.to(tl.int32))
        store(parts[0], start >> 1, pairs, 2 * pairs < size, codes)
        store(parts[1], start // SMALL_BLOCK, blocks, blocks * SMALL_BLOCK < size, scales.to(tl.int16))


@triton.jit
def _in_units(bits: tl.tensor, noise: tl.tensor, first_noise: tl.tensor) -> tl.tuple:
    """The signed 4-bit codes, and each row's unit."""
    is_finite = (bits & MAGNITUDE) < INFINITY
    magnitude = tl.where(is_finite, bits & MAGNITUDE, 0)
    top = tl.max(magnitude, 1, keep_dims=True).to(tl.float32, bitcast=True)
    multiple = tl.full(top.shape, LARGEST_MULTIPLE, tl.float32)
    unit_noise = (((first_noise & 0xFF) << 9) | 1) << (UNIT_SHIFT - 1)
    unit = ((tl.div_rn(top, multiple).to(tl.int32, bitcast=True) + unit_noise) >> (16 + UNIT_SHIFT)) << UNIT_SHIFT
    is_kept = unit >= LEAST_UNIT
    twice_units = magnitude.to(tl.float32, bitcast=True) * tl.where(is_kept, tl.div_rn(2 * multiple, top), 0)
    centred = ((noise << 7) | 0x3F800040).to(tl.float32, bitcast=True) - 1.5
    code = (tl.sqrt_rn(centred * centred + twice_units) - centred).to(tl.int32)
    code = tl.where(code > 0, code | ((bits >> 28) & 8), 0)
    return tl.where(is_finite, code, NAN_CODE), tl.where(is_kept, tl.minimum(unit, LARGEST_UNIT), 0)
