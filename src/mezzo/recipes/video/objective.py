"""Rectified flow (Liu et al., 2023): predict the velocity along the straight line from clean latents to noise."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from mezzo.recipes.latent.text import Text

# B batch; C, f, h and w the latent's shape.

# Neighbouring frames repeat each other, so only heavy noise hides a clip's layout and motion (Esser et al., 2024).
SHIFT = 3


def flow_losses(model: Callable[..., Tensor], clean_BCfhw: Tensor, text: Text, generator: torch.Generator) -> Tensor:
    B, device = len(clean_BCfhw), clean_BCfhw.device
    # One draw from each of B equal slices, which steadies a small batch's gradient.
    uniform_B = (torch.randperm(B, generator=generator) + torch.rand(B, generator=generator)) / B
    sigmas_B = (SHIFT * uniform_B / (1 + (SHIFT - 1) * uniform_B)).to(device)
    velocity_BCfhw = torch.randn(clean_BCfhw.shape, generator=generator).to(device) - clean_BCfhw
    noisy_BCfhw = clean_BCfhw + sigmas_B.view(B, 1, 1, 1, 1) * velocity_BCfhw
    return F.mse_loss(model(noisy_BCfhw, sigmas_B, *text), velocity_BCfhw, reduction="none").flatten(1).mean(1)
