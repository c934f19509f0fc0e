"""The choices that PyTorch makes by a tensor's device, made for CPU tensors as they are for CUDA's.

Some of the ops that this leads to have no CPU kernel, so it serves only where shapes alone are worked out.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mezzo._torch.ops import OpOverload, call_composite

aten = torch.ops.aten

_ALIGNMENT = 16  # The bytes that the fused kernels read at once.
_WIDEST_FLASH_HEAD = 256


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """Flash attention, else the memory-efficient kernel, else the plain formula, which keeps every score."""
    if mask is not None and mask.dtype is torch.bool:
        mask = query.new_zeros(()).where(mask, -torch.inf)
    width = query.shape[-1]
    is_regular = query.ndim == key.ndim == value.ndim == 4 and len(query) == len(key) == len(value)
    has_all_heads = is_regular and query.shape[1] == key.shape[1] == value.shape[1]
    is_flash = (
        torch.backends.cuda.flash_sdp_enabled()
        and (has_all_heads or (is_regular and enable_gqa))
        and query.itemsize == 2
        and mask is None
        and width == value.shape[-1] <= _WIDEST_FLASH_HEAD
        and not (is_causal and query.shape[-2] != key.shape[-2])
    )
    if is_flash:
        missing = -width % (_ALIGNMENT // query.itemsize)
        operands = [F.pad(operand, (0, missing)) if missing else operand for operand in (query, key, value)]
        output = aten._scaled_dot_product_flash_attention(*operands, dropout, is_causal, scale=scale)[0]
        return output[..., :width] if missing else output
    is_efficient = (
        torch.backends.cuda.mem_efficient_sdp_enabled()
        and has_all_heads
        and query.itemsize <= 4
        and not any(operand.shape[-1] * operand.itemsize % _ALIGNMENT for operand in (query, value))
    )
    if is_efficient:
        bias = None if mask is None else mask.expand(*query.shape[:-1], key.shape[-2])
        has_backward = torch.is_grad_enabled() and any(operand.requires_grad for operand in (query, key, value))
        efficient = aten._scaled_dot_product_efficient_attention
        return efficient(query, key, value, bias, has_backward, dropout, is_causal, scale=scale)[0]
    plain = aten._scaled_dot_product_attention_math
    return plain(query, key, value, mask, dropout, is_causal, scale=scale, enable_gqa=enable_gqa)[0]


def _dropout(input: Tensor, p: float, train: bool) -> Any:
    """Its mask has a byte for each element."""
    if train and 0 < p < 1:
        return torch.native_dropout(input, p, train)[0]
    return call_composite(aten.dropout.default, input, p, train)


def _rms_norm(input: Tensor, shape: list[int], weight: Tensor | None = None, eps: float | None = None) -> Any:
    """It is one kernel, which keeps what a layer norm does, but for the mean."""
    if weight is None or weight.dtype is input.dtype:
        return torch.native_layer_norm(input, shape, weight, None, eps or 0.0)[0]
    return call_composite(aten.rms_norm.default, input, shape, weight, eps)


_KERNELS: dict[OpOverload, Callable[..., Any]] = {
    aten.scaled_dot_product_attention.default: _attention,
    aten.dropout.default: _dropout,
    aten.rms_norm.default: _rms_norm,
}


def install(is_wanted: Callable[[Tensor | None], bool]) -> Callable[[], None]:
    """Choose as for CUDA wherever `is_wanted` holds of an op's first operand, or of None for an optimiser's step.

    Returns the function that undoes it.
    """

    def kernel(op: OpOverload, first: Tensor, *args: Any, **kwargs: Any) -> Any:
        return _KERNELS[op](first, *args, **kwargs) if is_wanted(first) else call_composite(op, first, *args, **kwargs)

    library: Any = torch.library.Library("aten", "IMPL")
    for op in _KERNELS:
        library.impl(op, functools.partial(kernel, op), "AutogradCPU")
    optimizers: Any = sys.modules[torch.optim.Optimizer.__module__]
    devices = optimizers._get_foreach_kernels_supported_devices
    optimizers._get_foreach_kernels_supported_devices = lambda: [*devices(), *(["cpu"] if is_wanted(None) else [])]

    def undo() -> None:
        optimizers._get_foreach_kernels_supported_devices = devices
        library._destroy()

    return undo
