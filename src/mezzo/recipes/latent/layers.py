"""Layers that both denoisers use."""

import torch
from torch import Tensor, nn

# B batch, D width, H half of it.


class LevelEmbedding(nn.Module):
    """Sines and cosines of a noise level from 0 to 1000, through a small MLP."""

    frequencies_H: Tensor

    def __init__(self, waves: int, width: int) -> None:
        super().__init__()
        # A buffer, which no preset narrows: bf16 has only 64 values between 750 and 1000.
        self.register_buffer("frequencies_H", 10_000 ** -(torch.arange(waves) / waves), persistent=False)
        self.mlp = nn.Sequential(nn.Linear(2 * waves, width), nn.SiLU(), nn.Linear(width, width))

    def forward(self, levels_B: Tensor) -> Tensor:
        angles_BH = levels_B[:, None] * self.frequencies_H
        embedding_BD: Tensor = self.mlp(torch.cat([angles_BH.cos(), angles_BH.sin()], -1))
        return embedding_BD
