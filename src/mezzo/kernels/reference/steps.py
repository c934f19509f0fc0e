"""Reading, rounding and writing each format in plain PyTorch. This defines what the kernel computes.

Tensors here have one axis, scales excepted. A bf16 tensor arrives as int16, since the compiler holds bf16 values in
fp32 registers, where their bits are not the stored ones.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from mezzo.formats import BLOCK, INFINITY, MAGNITUDE, MAX_SHIFT, NAN, PARTS, SIGN, Format, largest_code
from mezzo.kernels.reference.noise import scramble
from mezzo.kernels.reference.update_rules import RULES


def apply(rule: str, formats: Sequence[Format], tensors: Sequence[Tensor], seeds: Tensor, coefficients: Tensor) -> None:
    operands, start = [], 0
    for stored in formats:
        operands.append((stored, tensors[start : start + len(PARTS[stored])]))
        start += len(PARTS[stored])
    results = RULES[rule](torch, coefficients.unbind(), *[_read(stored, parts) for stored, parts in operands])
    for index, (stored, parts) in enumerate(operands[1:]):
        for part, new in zip(parts, _encode(stored, results[index], seeds[2 * index : 2 * index + 2]), strict=True):
            part.copy_(new)


def _read(stored: Format, parts: Sequence[Tensor]) -> Tensor:
    if stored == Format.FP32:
        return parts[0]
    if stored == Format.BF16:
        bits = parts[0].int() << 16
    elif stored == Format.SPLIT:
        bits = _join(parts[0], parts[1])
    else:
        bits = _unpack(parts[0], parts[1], signed=stored == Format.SIGNED)
    return bits.view(torch.float32)


def _encode(stored: Format, values: Tensor, seeds: Tensor) -> tuple[Tensor, ...]:
    if stored == Format.FP32:
        return (values,)
    # Rounding would turn some NaN patterns into infinity or zero.
    bits = torch.where(values.isnan(), NAN, values.view(torch.int32))
    if stored == Format.SPLIT:
        weight = (bits + 0x8000) >> 16
        return weight, bits - (weight << 16)
    noise = _noise(_indices(values), seeds)
    if stored == Format.BF16:
        return (_round(bits, noise, 0),)
    return _pack(bits, noise, signed=stored == Format.SIGNED)


def _indices(values: Tensor) -> Tensor:
    return torch.arange(values.size(0), device=values.device)


def _noise(indices: Tensor, seeds: Tensor) -> Tensor:
    """Sixteen random bits for each element."""
    words: Tensor = scramble((indices >> 1).int(), seeds[0], seeds[1])
    return torch.where((indices & 1) == 0, words, words >> 16) & 0xFFFF


def _round(bits: Tensor, noise: Tensor, shift: Tensor | int) -> Tensor:
    """Drop the low `16 + shift` bits, and carry with a probability in proportion to them."""
    # Where more bits are dropped than the noise has, it is centred in the gap that it leaves.
    noise = ((2 * noise + 1) << shift) >> 1
    stays_finite = (bits & MAGNITUDE) < INFINITY - (0x10000 << shift)
    return torch.where(stays_finite, bits + noise, bits) >> (16 + shift)


def _join(weight: Tensor, remainder: Tensor) -> Tensor:
    bits = weight.int() << 16
    # A stale negative remainder under a weight of zero would wrap round to NaN.
    return ((bits & MAGNITUDE) + remainder).clamp(min=0) | (bits & SIGN)


def _unpack(codes: Tensor, scales: Tensor, signed: bool) -> Tensor:
    base, shift = scales.int()[_indices(codes) // BLOCK].unbind(1)
    code = codes.int() & largest_code(signed)
    magnitude = torch.where(code > 0, (base + code) << (16 + shift), 0)
    return magnitude | ((codes.int() << 24) & SIGN) if signed else magnitude


def _pack(bits: Tensor, noise: Tensor, signed: bool) -> tuple[Tensor, Tensor]:
    magnitude = bits & MAGNITUDE
    scales = _choose_scales(magnitude, largest_code(signed))
    base, shift = scales[_indices(bits) // BLOCK].unbind(1)
    code = _round(magnitude, noise, shift) - base
    if signed:
        return code.clamp(min=0) | ((bits >> 24) & 0x80), scales
    return torch.where(magnitude > 0, code.clamp(min=1), 0), scales


def _choose_scales(magnitude: Tensor, codes: int) -> Tensor:
    size = magnitude.size(0)
    # Repeating the last value fills the last block without changing its extremes, or adding a case to compile.
    padded = torch.arange((size + BLOCK - 1) // BLOCK * BLOCK, device=magnitude.device).clamp(max=size - 1)
    blocks = magnitude[padded.view(-1, BLOCK)]
    # The extremes as bf16 bit patterns, rounded outwards.
    top = (blocks.amax(1) + 0xFFFF) >> 16
    bottom = torch.where(blocks > 0, blocks, MAGNITUDE).amin(1) >> 16
    shift = torch.zeros_like(top)
    for trial in range(MAX_SHIFT):
        shift = shift + (-(-top >> trial) - (bottom >> trial) >= codes)
    return torch.stack([(-(-top >> shift) - codes).clamp(min=0), shift], dim=1)
