"""A linear layer and the cross-entropy of its logits, all of which it holds. Autocast must be off."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mezzo import hardware
from mezzo.kernels.cpu import matmul, pages
from mezzo.kernels.operands import HALF, widen
from mezzo.kernels.reference import widened

# N tokens, D width, V vocabulary.


class Options(NamedTuple):
    dtype: torch.dtype
    """That of the matmuls' operands, and of the logits."""
    ignore_index: int = -100
    label_smoothing: float = 0.0
    scale: float = 1.0
    soft_cap: float | None = None


def losses(
    hidden_ND: Tensor, weight_VD: Tensor, bias_V: Tensor | None, targets_N: Tensor, options: Options, reduction: str
) -> Tensor:
    bias_V = None if bias_V is None else bias_V.to(options.dtype)
    logits_NV = widen(linear(hidden_ND.to(options.dtype), pages.cast(weight_VD, options.dtype), bias_V))
    if options.scale != 1:
        logits_NV = logits_NV * options.scale
    if options.soft_cap is not None:
        logits_NV = torch.tanh(logits_NV / options.soft_cap) * options.soft_cap
    smoothing = options.label_smoothing
    ignored = options.ignore_index
    return F.cross_entropy(logits_NV, targets_N, ignore_index=ignored, reduction=reduction, label_smoothing=smoothing)


def is_native(operand: Tensor) -> bool:
    return hardware.Format.of(operand.dtype, False) in hardware.native_formats(operand.device)


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` on operands of one dtype, by the route that the op rules would take."""
    if inputs.dtype not in HALF:
        return F.linear(inputs, weight, bias)
    op = torch.ops.aten.linear.default
    args = inputs, weight, bias
    native = is_native(inputs)
    result = matmul.attempt(op, args, {}, native) if hardware.routes_of(inputs.device) == "cpu" else None
    if result is None:
        result = F.linear(*args) if native else widened.matmul(op, args, {}, inputs.dtype)
    return result
