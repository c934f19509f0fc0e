"""Block-scaled int8 as two operators, which take the fastest route on any device."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from mezzo.kernels import triton
from mezzo.kernels.cpu import pages
from mezzo.kernels.cpu.eligibility import has_vectors
from mezzo.kernels.reference import int8 as reference
from mezzo.kernels.reference.int8 import BLOCK
from mezzo.kernels.steps import checks

Kernel = Callable[[Tensor, Tensor, Tensor], None]
"""Of (values, codes, scales), all contiguous. It fills the first, or the other two."""

# The reference takes so many values at a time, since its fp32 temporaries are ten times their size.
_CHUNK = 2**20


def axes_in_memory(strides: Sequence[int]) -> list[int]:
    """From the outermost to the innermost."""
    return sorted(range(len(strides)), key=strides.__getitem__, reverse=True)


def inverse_of(axes: Sequence[int]) -> list[int]:
    return sorted(range(len(axes)), key=axes.__getitem__)


def _empty_parts(values: Tensor) -> tuple[Tensor, Tensor]:
    codes = values.new_empty(values.shape, dtype=torch.int8)
    return codes, values.new_empty((values.numel() + BLOCK - 1) // BLOCK, dtype=torch.bfloat16)


def _empty_values(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    return codes.new_empty(codes.shape, dtype=dtype)


def _encode(values: Tensor) -> tuple[Tensor, Tensor]:
    _check_dtype(values.dtype)
    codes, scales = _empty_parts(values)
    if values.numel():
        _route(values.device, values.dtype)[0](values.contiguous(), pages.advised(codes), scales)
    return codes, scales


def _decode(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    _check_dtype(dtype)
    size = codes.numel()
    if codes.nbytes != size or scales.nbytes != 2 * -(-size // BLOCK) or codes.device != scales.device:
        raise ValueError(f"Expected int8 codes, and on their device a bf16 scale for each {BLOCK}.")
    values = pages.advised(_empty_values(codes, scales, dtype))
    if size:
        _route(codes.device, dtype)[1](values, codes.contiguous(), scales.contiguous())
    return values


def _check_dtype(dtype: torch.dtype) -> None:
    if dtype not in reference.DTYPES:
        raise TypeError(f"Block-scaled int8 holds bf16, fp16 or fp32 values, not {dtype}.")


def _route(device: torch.device, dtype: torch.dtype) -> tuple[Kernel, Kernel]:
    if device.type == "cpu" and has_vectors():
        from mezzo.kernels.cpu import int8 as on_cpu

        return on_cpu.encode, on_cpu.decode
    if triton.is_usable(device):
        from mezzo.kernels.triton import int8 as on_gpu

        checks.require(compare, (on_gpu.encode, on_gpu.decode), dtype, device)
        return on_gpu.encode, on_gpu.decode
    return _encode_plainly, _decode_plainly


def _chunks(values: Tensor, codes: Tensor, scales: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    return zip(values.view(-1).split(_CHUNK), codes.view(-1).split(_CHUNK), scales.split(_CHUNK // BLOCK), strict=True)


def _encode_plainly(*operands: Tensor) -> None:
    for values, *parts in _chunks(*operands):
        for part, encoded in zip(parts, reference.encode(values), strict=True):
            part.copy_(encoded)


def _decode_plainly(*operands: Tensor) -> None:
    for values, codes, scales in _chunks(*operands):
        values.copy_(reference.decode(codes, scales, values.dtype))


def sample(dtype: torch.dtype) -> Tensor:
    """Blocks of many magnitudes, one of zeros, one with a NaN, one with an inf, and a short one."""
    generator = torch.Generator().manual_seed(0)
    draws = torch.randn(3, 601, BLOCK, generator=generator, dtype=torch.float32, device="cpu")
    values = draws[0] * draws[1].exp2() * (2 * draws[2, :, :1]).exp2()
    values[1] = 0
    values[2, 3] = torch.nan
    values[3, 31] = -torch.inf
    return values.flatten()[:-5].to(dtype)


def compare(kernels: tuple[Kernel, Kernel], dtype: torch.dtype, device: torch.device) -> str | None:
    """Run an encoder and a decoder on the device and the reference on the CPU, and say how they differ."""
    values = sample(dtype)
    expected = reference.encode(values)
    parts = _empty_parts(values.to(device))
    kernels[0](values.to(device), *parts)
    if not all(torch.equal(part.cpu(), wanted) for part, wanted in zip(parts, expected, strict=True)):
        return "its int8 codes or scales differ"
    decoded = torch.empty_like(values, device=device)
    kernels[1](decoded, *parts)
    is_same = decoded.cpu().isclose(reference.decode(*expected, dtype), rtol=0, atol=0, equal_nan=True)
    return None if is_same.all() else f"{int((~is_same).sum())} of the {len(values)} values decoded from int8 differ"


def compare_route(dtype: torch.dtype, device: torch.device) -> str | None:
    return compare(_route(device, dtype), dtype, device)


_library = torch.library.Library("mezzo", "FRAGMENT")
for _schema, _run, _empty in (
    ("to_int8(Tensor values) -> (Tensor, Tensor)", _encode, _empty_parts),
    ("from_int8(Tensor codes, Tensor scales, ScalarType dtype) -> Tensor", _decode, _empty_values),
):
    _name = _library.define(_schema)
    _library.impl(_name, _run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"mezzo::{_name}", _empty, lib=_library)

encode = torch.ops.mezzo.to_int8.default
"""The codes of a tensor, in its shape, and the scales of its blocks in row-major order."""
decode = torch.ops.mezzo.from_int8.default
"""Of (codes, scales, dtype): the contiguous tensor that they stand for."""
