"""`mezzo.linear_cross_entropy`: its arguments, and the dtype in which the head would have run."""

import math
from typing import Any, Literal

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from mezzo._torch import tagging
from mezzo._torch.tensors import is_dtensor
from mezzo.engine.records import RECORD, ParameterRecord
from mezzo.engine.region import active_key
from mezzo.engine.rules import mark_with_engine
from mezzo.engine.shards import shard_of
from mezzo.errors import UsageError
from mezzo.kernels import linear_cross_entropy as kernel
from mezzo.kernels.operands import HALF
from mezzo.kernels.reference.linear_cross_entropy import Options

_REDUCTIONS = ("mean", "sum", "none")


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    reduction: Literal["mean", "sum", "none"] = "mean",
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    soft_cap: float | None = None,
) -> Tensor:
    """The cross-entropy of `F.linear(hidden, weight, bias)`, without ever holding all those logits.

    The matmuls run in the dtype that the head would: that of the region around the call, or else of the weight's
    prepared model. The softmax, the loss and the sum of the weight's gradient are fp32.

    Args:
        hidden: The head's input, with any leading axes.
        weight: The head's matrix, with a row for each class.
        targets: A class for each of `hidden`'s vectors, in the shape of its leading axes.
        bias: The head's bias.
        ignore_index: A target that adds nothing, and that the mean does not count.
        reduction: "mean", "sum" or "none". The last computes the logits again in backward, and so is slower.
        label_smoothing: The share of each target that is spread over all classes.
        logit_scale: A factor on the logits.
        soft_cap: Bound the scaled logits, as `soft_cap * tanh(logits / soft_cap)`.

    Returns:
        The loss, or with no reduction one for each target.

    Example:
        >>> head = mezzo.Runtime("bf16-true", "cpu").prepare(torch.nn.Linear(16, 1000, bias=False))
        >>> hidden, targets = torch.randn(2, 8, 16), torch.randint(1000, (2, 8))
        >>> mezzo.linear_cross_entropy(hidden, head.weight, targets).backward()
    """
    options = Options(head_dtype(hidden, weight), ignore_index, label_smoothing, logit_scale, soft_cap)
    return loss_with(hidden, weight, bias, targets, options, reduction)


def loss_with(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, options: Options, reduction: str
) -> Tensor:
    _check_tensors(hidden, weight, bias, targets)
    _check_options(options, reduction)
    rows = hidden.reshape(targets.numel(), hidden.shape[-1])
    bias = None if bias is None else _gathered(bias)
    result = kernel.loss(rows, _gathered(weight), bias, targets.reshape(-1).long(), options, reduction)
    if options.dtype is torch.float16 and not is_dynamo_compiling():
        mark_with_engine(result)
    return result.view(targets.shape) if reduction == "none" else result


def head_dtype(hidden: Tensor, weight: Tensor) -> torch.dtype:
    promoted = torch.promote_types(hidden.dtype, weight.dtype)
    record = getattr(weight, RECORD, None)
    record = record if isinstance(record, ParameterRecord) else None
    if promoted is torch.float64 or (record is not None and record.is_kept_matrix):
        return torch.promote_types(promoted, torch.float32)
    rules = active_key()
    compute = None if rules is None else rules[1]
    device = hidden.device.type
    if device != "meta" and torch.is_autocast_enabled(device) and compute is not torch.float32:
        dtype = torch.get_autocast_dtype(device)
        return compute if compute is not None and dtype in HALF else dtype
    if compute is not None:
        return torch.float32
    return promoted if record is None or record.engine is None else record.engine.policy.compute


def _gathered(parameter: Any) -> Any:
    """Outside its model's forward, a weight is sharded. FSDP keeps those of no block gathered until backward."""
    if not is_dtensor(parameter):
        return parameter
    shard = shard_of(parameter)
    gathered = None if shard is None else shard.gathered
    if torch.is_grad_enabled() and gathered is not None and gathered.untyped_storage().nbytes():
        return gathered
    if torch.is_grad_enabled() and parameter.requires_grad:
        raise UsageError(
            "The head is sharded, and FSDP does not hold it gathered here. "
            "Call mezzo.linear_cross_entropy in the forward of the module that owns it."
        )
    with tagging.suspended():
        return parameter.full_tensor()


def _check_tensors(hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor) -> None:
    if not (hidden.is_floating_point() and weight.is_floating_point()):
        raise UsageError(f"hidden and weight must be floating, but are {hidden.dtype} and {weight.dtype}.")
    if weight.ndim != 2 or hidden.shape[-1:] != weight.shape[1:]:
        raise UsageError(
            f"hidden has the shape {list(hidden.shape)} and weight {list(weight.shape)}. "
            "Give the weight as nn.Linear holds it: a row for each class, as long as hidden's last axis."
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise UsageError(f"bias has the shape {list(bias.shape)}. Give one number for each of {len(weight)} classes.")
    if targets.is_floating_point() or targets.dtype is torch.bool or targets.shape != hidden.shape[:-1]:
        raise UsageError(
            f"targets are {targets.dtype} in the shape {list(targets.shape)}. "
            f"Give the classes as integers, in the shape of hidden's leading axes, {list(hidden.shape[:-1])}."
        )


def _check_options(options: Options, reduction: str) -> None:
    if reduction not in _REDUCTIONS:
        raise UsageError(f"Unknown reduction {reduction!r}. Use 'mean', 'sum' or 'none'.")
    if not 0 <= options.label_smoothing <= 1:
        raise UsageError(f"label_smoothing must be from 0 to 1, not {options.label_smoothing}.")
    if isinstance(options.scale, Tensor):
        raise UsageError("logit_scale takes a number. To train a scale, multiply hidden by it.")
    if options.soft_cap is not None and not 0 < options.soft_cap < math.inf:
        raise UsageError(f"soft_cap must be a number above 0, or None, not {options.soft_cap}.")
