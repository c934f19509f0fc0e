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
    code = codes & (0x7F if SIGNED else 0xFF)
    gap = _power_of_two(16 + shift)
    bits = tl.where(code > 0, code * gap + base * gap, 0)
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
    LARGEST: tl.constexpr = 0x7F if SIGNED else 0xFF
    magnitude = tl.minimum(bits & MAGNITUDE, NAN)
    top = (tl.max(magnitude, 1, keep_dims=True) + 0xFFFF) >> 16
    below = tl.min((magnitude - 1).to(tl.uint32), 1, keep_dims=True)  # A zero wraps round, and so is left out.
    bottom = (tl.minimum(below, MAGNITUDE - 1).to(tl.int32) + 1) >> 16
    shift = tl.zeros_like(top)
    for trial in tl.static_range(MAX_SHIFT):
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
    store(parts[0], start, places, mask, code.to(tl.uint8))
    _write_scales(parts[1], start, mask, base, shift)
