"""Norms and scaling over lists of gradients, dense or sparse. Only `read` and `have_values` wait for the device."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from mezzo import hardware
from mezzo._torch.tensors import has_storage, local_part, put_grad, sparse_values
from mezzo.kernels import triton
from mezzo.kernels.cpu import norms
from mezzo.kernels.operands import HALF, in_memory_order
from mezzo.kernels.steps import checks

# The CPU's fp32 norm is one running sum, which ends 0.3% short over 40M elements.
_NORM_CHUNK = 2**20
_MOST_SMALL = 2**14


def of(parameters: Iterable[Tensor]) -> list[Tensor]:
    return [grad for grad in [parameter.grad for parameter in parameters] if grad is not None]


def _dense_parts(gradients: Iterable[Tensor]) -> list[Tensor]:
    """The values of a sparse tensor, and this rank's part of a `DTensor`."""
    parts = [gradient if type(gradient) is Tensor else local_part(gradient) for gradient in gradients]
    return [sparse_values(part) if part.is_sparse else part for part in parts]


def total_norm(tensors: Iterable[Tensor], device: torch.device) -> Tensor:
    """The L2 norm over all of `tensors`, not finite if any element is not. It is exact if sparse ones are coalesced."""
    values = _dense_parts(tensors)
    norm = _norm_in_triton(values, device) if values and triton.is_usable(device) else None
    if norm is not None:
        return norm
    narrow = [value for value in values if value.dtype in HALF]
    wide = [value for value in values if value.dtype not in HALF]
    parts = [*(_norms_in_fp32(narrow) if narrow else ()), *(torch._foreach_norm(_chunks(wide)) if wide else ())]
    if not parts:
        return torch.zeros((), dtype=torch.float32, device=device)
    stacked = torch.stack([part if part.device == device else part.to(device) for part in parts])
    total: Tensor = torch.linalg.vector_norm(stacked).float()
    return total


def _norm_in_triton(tensors: Sequence[Tensor], device: torch.device) -> Tensor | None:
    from mezzo.kernels.triton import norms as kernel

    kinds = {(type(tensor), tensor.device, tensor.dtype) for tensor in tensors}
    if not kinds <= {(Tensor, device, dtype) for dtype in kernel.DTYPES} or not all(map(has_storage, tensors)):
        return None
    dense = [tensor if tensor.is_contiguous() else in_memory_order(tensor).contiguous() for tensor in tensors]
    for _, _, dtype in kinds:
        checks.require(checks.compare_norm, kernel.run, dtype, device)
    return kernel.run(dense)


def _chunks(tensors: Iterable[Tensor]) -> list[Tensor]:
    chunks: list[Tensor] = []
    for tensor in tensors:
        is_large = tensor.is_cpu and tensor.numel() > _NORM_CHUNK
        chunks.extend(tensor.reshape(-1).split(_NORM_CHUNK) if is_large else (tensor,))
    return chunks


def _norms_in_fp32(tensors: list[Tensor]) -> Iterable[Tensor]:
    """The norm of a 16-bit tensor would itself be rounded to 16 bits."""
    norm = norms.attempt(tensors)
    if norm is not None:
        return [norm]
    chunks = _chunks(tensors)
    sizes = [chunk.numel() for chunk in chunks]
    if max(sizes) <= _MOST_SMALL or False in [chunk.is_cpu for chunk in chunks]:
        return torch._foreach_norm(chunks, dtype=torch.float32)
    # The CPU's kernel would widen each chunk into new memory. malloc then puts the small result in the hole
    # that this leaves, where the next copy no longer fits, and the heap grows by up to 4 bytes per parameter.
    buffer = chunks[0].new_empty(max(sizes), dtype=torch.float32)
    return [torch.linalg.vector_norm(buffer[: chunk.numel()].copy_(chunk.reshape(-1))) for chunk in chunks]


def read(device: torch.device, *numbers: float | Tensor) -> list[float]:
    """Bring some numbers to the host at once, with one wait for the device."""
    tensors = [number.to(device, torch.float32) for number in numbers if isinstance(number, Tensor)]
    values = iter(torch.stack(tensors).tolist() if tensors else ())
    return [next(values) if isinstance(number, Tensor) else number for number in numbers]


def have_values(gradients: Sequence[Tensor]) -> list[bool]:
    """Whether each has an element that is not zero. A CUDA graph cannot ask, and takes it that none has."""
    if gradients and hardware.is_capturing(gradients[0].device):
        return [False] * len(gradients)
    parts = [part if part.numel() else part.new_zeros(1) for part in _dense_parts(gradients)]
    largest = read(parts[0].device, *torch._foreach_norm(parts, math.inf)) if parts else []
    return [value != 0 for value in largest]


def is_finite(gradient: Tensor) -> bool:
    return bool(total_norm([gradient], gradient.device).isfinite())


def multiply(gradients: Iterable[Tensor], factor: float | Tensor) -> None:
    values = _dense_parts(gradients) if isinstance(factor, Tensor) or factor != 1 else []
    if values:
        torch._foreach_mul_(values, factor)


def clear(parameters: Iterable[Tensor]) -> None:
    for parameter in parameters:
        put_grad(parameter, None)
