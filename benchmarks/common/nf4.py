"""NF4, the 4-bit format of QLoRA (Dettmers et al., 2023), from its published levels: a peer for mezzo's `int4`."""

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

BLOCK = 64
BYTES_PER_VALUE = 0.5 + 4 / BLOCK  # Each block has an fp32 scale.
_NEGATIVE = (-1.0, -0.6961928, -0.5250731, -0.3949175, -0.2844414, -0.1847734, -0.0910500)
_POSITIVE = (0.0795803, 0.1609302, 0.2461123, 0.3379152, 0.4407098, 0.5626170, 0.7229568, 1.0)
LEVELS = torch.tensor([*_NEGATIVE, 0.0, *_POSITIVE])


def rounded(matrix):
    """The values that NF4 stores for a matrix."""
    blocks = matrix.float().reshape(-1, BLOCK)
    peaks = blocks.abs().amax(1, keepdim=True)
    codes = torch.bucketize((blocks / peaks).nan_to_num(), (LEVELS[1:] + LEVELS[:-1]) / 2)
    return (LEVELS[codes] * peaks).view(matrix.shape)


def layer_matrices(model):
    """Views with a row for each output, of the linear layers but the head: those that QLoRA packs."""
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Linear | Conv1D)]
    layers.remove(model.get_output_embeddings())
    return [layer.weight.detach().T if isinstance(layer, Conv1D) else layer.weight.detach() for layer in layers]


def round_layers(model):
    for matrix in layer_matrices(model):
        matrix.copy_(rounded(matrix))
