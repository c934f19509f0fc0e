"""A recurrent layer's weights in the one buffer that cuDNN reads.

Given weights that lie apart, as their casts and lean weights do, cuDNN warns, packs them at each call, and keeps each
call's buffer for backward. Here they are cast and packed in one pass, once in a region.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from mezzo._torch import cudnn, tagging
from mezzo._torch.autograd import is_transformed
from mezzo._torch.compiler import is_tracing
from mezzo._torch.dispatcher import name_of
from mezzo._torch.tensors import storage_key
from mezzo.engine import weight_cache
from mezzo.kernels.operands import HALF, Args, Op

OPS = {
    getattr(getattr(torch.ops.aten, name), overload)
    for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")
    for overload in ("input", "data")
}


def with_packed_weights(op: Op, args: Args, dtype: Any) -> Args:
    """The arguments of one of `OPS`, with weights in `dtype`, wherever cuDNN would have had to pack them."""
    place = 2 if isinstance(args[3], bool) else 3  # A packed sequence's batch sizes come before.
    weights = args[place]
    is_plain = all(
        type(w) in (Tensor, nn.Parameter) and w.is_cuda and w.dtype in (torch.float32, *HALF) for w in weights
    )
    if not (is_plain and cudnn.packs_weights()) or is_tracing() or is_transformed():
        return args
    if weights[0].dtype is dtype and len(set(map(storage_key, weights))) == 1:
        return args
    has_biases, layers, _, _, is_bidirectional = args[place + 1 : place + 6]
    shapes = tuple(weight.shape for weight in weights)
    layout = cudnn.layout(name_of(op), shapes, has_biases, layers, is_bidirectional, dtype.itemsize, weights[0].device)
    packed = weight_cache.cast_together(weights, dtype, functools.partial(_pack, weights, layout, dtype))
    return (*args[:place], packed, *args[place + 1 :])


@tagging.as_stored
@torch.no_grad()
def _pack(weights: list[Tensor], layout: cudnn.Layout, dtype: torch.dtype) -> list[Tensor]:
    # Zeros, since cuDNN adds biases to a layer that has none.
    buffer = torch.zeros(layout.size, dtype=dtype, device=weights[0].device)
    pairs = zip(weights, layout.offsets, strict=True)
    copies = [buffer[offset : offset + weight.numel()].view(weight.shape).detach() for weight, offset in pairs]
    torch._foreach_copy_(copies, weights)
    return copies
