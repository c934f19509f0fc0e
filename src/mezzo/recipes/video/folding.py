"""Turning blocks of a clip into vectors, and back."""

from torch import Tensor

# B batch, C channels, F frames, H height, W width; f, h and w count blocks, each of V values.


def fold(x_BCFHW: Tensor, time: int, space: int) -> Tensor:
    B, C, F, H, W = x_BCFHW.shape
    blocks = x_BCFHW.reshape(B, C, F // time, time, H // space, space, W // space, space)
    return blocks.permute(0, 2, 4, 6, 1, 3, 5, 7).flatten(4)


def unfold(x_BfhwV: Tensor, time: int, space: int) -> Tensor:
    B, f, h, w, _ = x_BfhwV.shape
    blocks = x_BfhwV.reshape(B, f, h, w, -1, time, space, space)
    return blocks.permute(0, 4, 1, 5, 2, 6, 3, 7).reshape(B, -1, f * time, h * space, w * space)
