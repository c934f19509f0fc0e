"""Attention that is written out by hand: backward keeps its weights once, in 16 bits.

A softmax cannot know what it is for, so its result is fp32. Only when a batched matmul takes that result does it show
itself as attention's. The matmul reads it rounded, and from then on so does the softmax's backward.
"""

import functools

import torch
from torch import Tensor

from mezzo._torch import autograd, saved
from mezzo.engine.activations import packed

_AXIS = "mezzo.softmax_axis"
_ON_THE_WAY = autograd.CAST_NODES | autograd.LAYOUT_NODES | autograd.DROPOUT_NODES


def mark(probabilities: Tensor, axis: int) -> Tensor:
    """Of a softmax that the rules have widened. One that the model runs in fp32 is left as it is."""
    if probabilities.grad_fn is not None:
        probabilities.grad_fn.metadata[_AXIS] = axis  # type: ignore[index]
    return probabilities


def keep_rounded(operand: Tensor) -> None:
    """If this 16-bit operand of a matmul has come from such a softmax."""
    softmax = autograd.skip_nodes(operand.grad_fn, _ON_THE_WAY) if operand.ndim > 2 else None
    if softmax is None or autograd.kind_of(softmax) != "SoftmaxBackward0" or _AXIS not in softmax.metadata:
        return
    axis = softmax.metadata.pop(_AXIS)
    is_plain_cast = autograd.skip_nodes(operand.grad_fn, autograd.CAST_NODES) is softmax

    def pack(probabilities: Tensor) -> autograd.Kept:
        rounded = operand if is_plain_cast else probabilities.to(operand.dtype)
        if packed.is_large_and_plain(rounded):
            packed.keep_exact(rounded)  # Or the matmul would keep an int8 copy beside it.
        return autograd.keep(rounded, functools.partial(_normalised, axis))

    autograd.replace_saved_result(softmax, pack)
    # On a CPU, a dropout's mask has the weights' dtype, which is fp32.
    if operand.is_cpu and not is_plain_cast and not autograd.is_transformed():
        dropout = autograd.skip_nodes(operand.grad_fn, autograd.CAST_NODES | autograd.LAYOUT_NODES)
        for each in saved.saved_by(dropout):
            if packed.is_large_and_plain(each.tensor):
                packed.replace_dropout_mask(dropout, each)


def _normalised(axis: int, rounded: Tensor) -> Tensor:
    # Backward subtracts a mean under these weights. Unless they sum to 1, little is left of a confident row's gradient.
    return rounded / rounded.sum(axis, keepdim=True, dtype=torch.float32)
