"""The noise schedule, and the loss of predicting the noise (Ho et al., 2020)."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mezzo.recipes.latent.text import Text

# B batch, C channels, H height, W width, T timesteps.

TIMESTEPS = 1000
# Stable Diffusion's schedule, in NumPy's 64 bits: a product of 1000 factors so near 1 gathers their rounding errors.
ALPHAS_CUMPROD_T = np.cumprod(1 - np.linspace(0.00085**0.5, 0.012**0.5, TIMESTEPS) ** 2)
_MIXES_T2 = torch.tensor([[alpha**0.5, (1 - alpha) ** 0.5] for alpha in ALPHAS_CUMPROD_T.tolist()])


def noise_losses(model: Callable[..., Tensor], clean_BCHW: Tensor, text: Text, generator: torch.Generator) -> Tensor:
    """Each example's mean squared error, at a random timestep."""
    device = clean_BCHW.device
    timesteps_B = torch.randint(TIMESTEPS, clean_BCHW.shape[:1], generator=generator)
    noise_BCHW = torch.randn(clean_BCHW.shape, generator=generator).to(device)
    signal_B111, spread_B111 = _MIXES_T2[timesteps_B].to(device).T[:, :, None, None, None]
    predicted_BCHW = model(signal_B111 * clean_BCHW + spread_B111 * noise_BCHW, timesteps_B.to(device), *text)
    return F.mse_loss(predicted_BCHW, noise_BCHW, reduction="none").mean((1, 2, 3))
