"""`video`: text to video, after Mochi 1. This file has its objective and sampler, and joins it into a recipe."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from mezzo.recipes import sheets
from mezzo.recipes.latent.settings import LatentSampleSettings
from mezzo.recipes.latent.task import Parts, latent_recipe
from mezzo.recipes.latent.text import Text
from mezzo.recipes.video.autoencoder import build_autoencoder
from mezzo.recipes.video.data import load_data
from mezzo.recipes.video.model import VideoTransformer
from mezzo.recipes.video.settings import VideoSettings
from mezzo.sampling import euler

# B batch; C, f, h and w the latent's shape.

# Neighbouring frames repeat each other, so only heavy noise hides a clip's layout and motion (Esser et al., 2024).
SHIFT = 3
LINEAR_SPAN = 0.025


def flow_losses(model: Callable[..., Tensor], clean_BCfhw: Tensor, text: Text, generator: torch.Generator) -> Tensor:
    """Rectified flow (Liu et al., 2023): predict the velocity along the line from clean latents to noise."""
    B = len(clean_BCfhw)
    device = clean_BCfhw.device
    # One draw from each of B equal slices, which steadies a small batch's gradient.
    uniform_B = (torch.randperm(B, generator=generator) + torch.rand(B, generator=generator)) / B
    sigmas_B = (SHIFT * uniform_B / (1 + (SHIFT - 1) * uniform_B)).to(device)
    velocity_BCfhw = torch.randn(clean_BCfhw.shape, generator=generator).to(device) - clean_BCfhw
    noisy_BCfhw = clean_BCfhw + sigmas_B.view(B, 1, 1, 1, 1) * velocity_BCfhw
    return F.mse_loss(model(noisy_BCfhw, sigmas_B, *text), velocity_BCfhw, reduction="none").flatten(1).mean(1)


def linear_quadratic_sigmas(steps: int) -> list[float]:
    """Mochi 1's schedule from 1 to 0 (Polyak et al., 2024).

    The first half of the steps covers `LINEAR_SPAN`, and a parabola joins on smoothly for the rest.
    """
    linear = steps // 2
    slope = LINEAR_SPAN / max(1, linear)
    curve = (1 - slope * steps) / (steps - linear) ** 2
    return [1 - slope * step - curve * max(0, step - linear) ** 2 for step in range(steps)] + [0.0]


def denoise(velocity: Callable[[Tensor, Tensor], Tensor], noise: Tensor, settings: LatentSampleSettings) -> Tensor:
    return euler(velocity, noise, linear_quadratic_sigmas(settings.steps))


PARTS = Parts(
    train_settings=VideoSettings,
    sample_settings=LatentSampleSettings,
    load_data=load_data,
    build_autoencoder=build_autoencoder,
    build_denoiser=VideoTransformer,
    losses=flow_losses,
    denoise=denoise,
    sheet=sheets.gif,
    suffix=".gif",
)
RECIPE = latent_recipe(PARTS)
