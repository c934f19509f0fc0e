"""Rotary positions over time, rows and columns, with learned frequencies (Heo et al., 2024)."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

# B batch, N video tokens, H heads, K head width, P = K / 2 pairs, A the three axes.


class Rotation(NamedTuple):
    cosines_NHK: Tensor
    sines_NHK: Tensor
    """Negative in the first half of a head, whose channels pair with those of the second."""

    def turn(self, x_BNHK: Tensor) -> Tensor:
        return torch.addcmul(x_BNHK * self.cosines_NHK, x_BNHK.roll(x_BNHK.shape[-1] // 2, -1), self.sines_NHK)


class Rotary(nn.Module):
    positions_NA: Tensor

    def __init__(self, grid: Sequence[int], heads: int, head_width: int) -> None:
        super().__init__()
        self.heads, pairs = heads, head_width // 2
        centred = (torch.arange(size) - (size - 1) / 2 for size in grid)
        self.register_buffer("positions_NA", torch.cartesian_prod(*centred), persistent=False)
        # Each pair starts on one axis, between a quarter turn a token and a fraction of one across the clip.
        speeds_P = math.pi / 2 * (4 * max(grid)) ** -(torch.arange(pairs) / pairs)
        axes_HP = (torch.arange(heads)[:, None] + torch.arange(pairs)) % len(grid)
        frequencies_AHP = (axes_HP == torch.arange(len(grid))[:, None, None]) * speeds_P
        # Flat, since weight decay falls on matrices, and frequencies near zero would tell no places apart.
        self.frequencies = nn.Parameter(frequencies_AHP.flatten())

    def forward(self) -> Rotation:
        tokens, axes = self.positions_NA.shape
        angles_NHP = (self.positions_NA @ self.frequencies.view(axes, -1)).view(tokens, self.heads, -1)
        cosines_NHP, sines_NHP = angles_NHP.cos(), angles_NHP.sin()
        return Rotation(torch.cat([cosines_NHP, cosines_NHP], -1), torch.cat([-sines_NHP, sines_NHP], -1))
