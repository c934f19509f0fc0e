"""Where cuDNN wants each weight of a recurrent layer. PyTorch tells that only by moving the weights there."""

import functools
from typing import NamedTuple

import torch
from torch.backends import cudnn

# The values of `cudnnRNNMode_t`.
_MODES = {"rnn_relu": 0, "rnn_tanh": 1, "lstm": 2, "gru": 3}


class Layout(NamedTuple):
    """In elements."""

    size: int
    offsets: tuple[int, ...]


def packs_weights() -> bool:
    """MIOpen, which takes cuDNN's place on ROCm, has no such buffer."""
    return bool(torch._use_cudnn_rnn_flatten_weight() and cudnn.enabled)


@functools.cache
@torch.no_grad()
def layout(
    op_name: str,
    shapes: tuple[torch.Size, ...],
    has_biases: bool,
    layers: int,
    is_bidirectional: bool,
    itemsize: int,
    device: torch.device,
) -> Layout:
    """Of the weights as the op lists them. fp16 stands for bf16, which some releases of cuDNN lack."""
    dtype = torch.float16 if itemsize == 2 else torch.float32
    weights = [torch.empty(shape, dtype=dtype, device=device) for shape in shapes]
    in_each_layer = len(shapes) // (layers * (2 if is_bidirectional else 1))
    is_projected = in_each_layer > (4 if has_biases else 2)
    projection, hidden = shapes[in_each_layer - 1] if is_projected else (0, shapes[1][1])
    with torch.cuda.device(device):
        buffer = torch._cudnn_rnn_flatten_weight(
            weights, in_each_layer, shapes[0][1], _MODES[op_name], hidden, projection, layers, False, is_bidirectional
        )
    return Layout(buffer.numel(), tuple(int(weight.storage_offset()) for weight in weights))
