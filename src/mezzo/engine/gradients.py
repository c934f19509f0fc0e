"""Norms and scaling over lists of gradients, dense or sparse, without waiting for the device."""

from collections.abc import Iterable

import torch
from torch import Tensor

from mezzo.kernels.cpu import norms
from mezzo.kernels.operands import HALF, widen

# The CPU's fp32 norm is one running sum, which ends 0.3% short over 40M elements.
_NORM_CHUNK = 2**20


def _values(gradient: Tensor) -> Tensor:
    return gradient._values() if gradient.is_sparse else gradient


def total_norm(tensors: Iterable[Tensor], device: torch.device) -> Tensor:
    """The L2 norm over all of `tensors`, not finite if any element is not. Sparse ones must be coalesced."""
    values = list(map(_values, tensors))
    if not values:
        return torch.zeros((), device=device)
    narrow, wide = [v for v in values if v.dtype in HALF], [v for v in values if v.dtype not in HALF]
    parts = [*(_norms_in_fp32(narrow) if narrow else ()), *(torch._foreach_norm(_chunks(wide)) if wide else ())]
    norm: Tensor = torch.linalg.vector_norm(torch.stack([part.to(device) for part in parts])).float()
    return norm


def _chunks(tensors: Iterable[Tensor]) -> list[Tensor]:
    chunks: list[Tensor] = []
    for tensor in tensors:
        large = tensor.is_cpu and tensor.numel() > _NORM_CHUNK
        chunks.extend(tensor.reshape(-1).split(_NORM_CHUNK) if large else (tensor,))
    return chunks


def _norms_in_fp32(tensors: list[Tensor]) -> Iterable[Tensor]:
    """The norm of a 16-bit tensor would itself be rounded to 16 bits."""
    if (norm := norms.attempt(tensors)) is not None:
        return [norm]
    chunks = _chunks(tensors)
    if not all(chunk.is_cpu for chunk in chunks):
        return torch._foreach_norm(chunks, dtype=torch.float32)
    # The CPU's kernel would widen each chunk into new memory. malloc then puts the small result in the hole
    # that this leaves, where the next copy no longer fits, and the heap grows by up to 4 bytes per parameter.
    buffer = chunks[0].new_empty(max(chunk.numel() for chunk in chunks), dtype=torch.float32)
    return [torch.linalg.vector_norm(buffer[: chunk.numel()].copy_(chunk.reshape(-1))) for chunk in chunks]


def multiply(gradients: Iterable[Tensor], factor: float | Tensor) -> None:
    values = [_values(gradient) for gradient in gradients]
    if values and (isinstance(factor, Tensor) or factor != 1):
        torch._foreach_mul_(values, factor)


def zero_unless(condition: Tensor, gradient: Tensor | None) -> Tensor | None:
    """`gradient` where `condition` holds. Multiplying by zero instead would keep a NaN."""
    if gradient is None:
        return None
    if not gradient.is_sparse:
        return torch.where(condition, gradient, 0)
    gradient = gradient.clone()
    gradient._values().masked_fill_(~condition, 0)
    return gradient


def clear(parameters: Iterable[Tensor]) -> None:
    for parameter in parameters:
        parameter.grad = None


def take(parameters: Iterable[Tensor], as_sums: bool) -> dict[Tensor, Tensor]:
    """Move the gradients out of `.grad`, each into memory of its own, and in fp32 if more will be added."""
    taken, addresses = {}, set()
    for parameter in parameters:
        if (gradient := parameter.grad) is not None:
            gradient = widen(gradient) if as_sums else gradient
            # Autograd gives `a[None] + b[None]` one gradient twice, which would then be scaled twice.
            address = _values(gradient).data_ptr()
            taken[parameter], parameter.grad = gradient.clone() if address in addresses else gradient, None
            addresses.add(address)
    return taken


def is_finite(gradient: Tensor) -> bool:
    return bool(total_norm([gradient], gradient.device).isfinite())
