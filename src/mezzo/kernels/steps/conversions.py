"""From fp32 to each format and back. Results are contiguous, and outside autograd."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mezzo.formats import Format, Packed, count_blocks
from mezzo.kernels.reference import noise
from mezzo.kernels.reference.noise import Key
from mezzo.kernels.steps import dispatch
from mezzo.kernels.steps.work import Variant, Work


def split(values: Tensor) -> tuple[Tensor, Tensor]:
    """The nearest bf16, and the int16 remainder from which `join` restores every bit.

    Ties go away from zero: with ties to even, a remainder would need 65,537 values.
    """
    parts = _empty(values, torch.bfloat16), _empty(values, torch.int16)
    _copy(Format.FP32, [values], Format.SPLIT, parts)
    return parts


def join(weight: Tensor, remainder: Tensor) -> Tensor:
    """Undo `split`. A remainder left from another weight moves this one by at most half a bf16 step."""
    return _widen(Format.SPLIT, weight, remainder)


def round_stochastically(values: Tensor, key: Key, stream: int) -> Tensor:
    """Round to one of the two nearest bf16 numbers, without bias. A finite value stays finite."""
    rounded = _empty(values, torch.bfloat16)
    _copy(Format.FP32, [values], Format.BF16, [rounded], noise.seeds(key, stream))
    return rounded


def pack(values: Tensor, signed: bool, key: Key, stream: int) -> Packed:
    """Round to 8 bits without bias, over 31 octaves below a block's largest magnitude, or 63 if unsigned.

    Further down, signed values become zero and unsigned ones are raised, so that an Adam step can only shrink.
    """
    packed = packed_zeros(values.shape, values.device, signed)
    _copy(Format.FP32, [values], _packed_format(signed), packed, noise.seeds(key, stream))
    return packed


def unpack(packed: Packed, signed: bool) -> Tensor:
    return _widen(_packed_format(signed), *packed)


def packed_zeros(shape: Sequence[int], device: torch.device | str, signed: bool) -> Packed:
    """A moment of zeros, which has the same bytes whether signed or not."""
    codes = torch.zeros(shape, dtype=torch.uint8, device=device)
    return Packed(codes, torch.zeros(count_blocks(codes.numel()), 2, dtype=torch.int16, device=device))


def _packed_format(signed: bool) -> Format:
    return Format.SIGNED if signed else Format.UNSIGNED


def _empty(like: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.empty_like(like, dtype=dtype, memory_format=torch.contiguous_format)


def _widen(stored: Format, *parts: Tensor) -> Tensor:
    values = _empty(parts[0], torch.float32)
    _copy(stored, parts, Format.FP32, [values])
    return values


def _copy(
    source: Format,
    source_parts: Sequence[Tensor],
    target: Format,
    target_parts: Sequence[Tensor],
    seeds: Sequence[int] = (0, 0),
) -> None:
    tensors = [*(part.detach().contiguous() for part in source_parts), *target_parts]
    dispatch.run([Work(Variant("copy", (source, target)), tensors, seeds)])
