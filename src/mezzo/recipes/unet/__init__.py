"""`unet`: text to image by latent diffusion. This file has its objective and sampler, and joins it into a recipe."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mezzo.recipes import sheets
from mezzo.recipes.latent.models import Autoencoder
from mezzo.recipes.latent.task import Parts, latent_recipe
from mezzo.recipes.latent.text import Text
from mezzo.recipes.unet.data import load_images
from mezzo.recipes.unet.model import UNet, decoder, encoder
from mezzo.recipes.unet.settings import SAMPLERS, TIMESTEPS, UNetSampleSettings, UNetSettings

# B batch, C channels, H height, W width, T timesteps.

# Stable Diffusion's schedule, in NumPy's 64 bits: a product of 1000 factors so near 1 gathers their rounding errors.
ALPHAS_CUMPROD_T = np.cumprod(1 - np.linspace(0.00085**0.5, 0.012**0.5, TIMESTEPS) ** 2)
_MIXES_T2 = torch.tensor([[alpha**0.5, (1 - alpha) ** 0.5] for alpha in ALPHAS_CUMPROD_T.tolist()])


def noise_losses(model: Callable[..., Tensor], clean_BCHW: Tensor, text: Text, generator: torch.Generator) -> Tensor:
    """Each example's mean squared error in predicting the noise, at a random timestep (Ho et al., 2020)."""
    device = clean_BCHW.device
    timesteps_B = torch.randint(TIMESTEPS, clean_BCHW.shape[:1], generator=generator)
    noise_BCHW = torch.randn(clean_BCHW.shape, generator=generator).to(device)
    signal_B111, spread_B111 = _MIXES_T2[timesteps_B].to(device).T[:, :, None, None, None]
    predicted_BCHW = model(signal_B111 * clean_BCHW + spread_B111 * noise_BCHW, timesteps_B.to(device), *text)
    return F.mse_loss(predicted_BCHW, noise_BCHW, reduction="none").mean((1, 2, 3))


def spaced_timesteps(steps: int) -> list[int]:
    """Evenly spaced from the last timestep down, since only the last is close to the pure noise that sampling gets."""
    return [TIMESTEPS - 1 - step * TIMESTEPS // steps for step in range(steps)]


def denoise(denoiser: Callable[[Tensor, Tensor], Tensor], noise: Tensor, settings: UNetSampleSettings) -> Tensor:
    return SAMPLERS[settings.sampler](denoiser, noise, ALPHAS_CUMPROD_T, spaced_timesteps(settings.steps))


def build_autoencoder(settings: UNetSettings) -> Autoencoder:
    widths = settings.autoencoder_widths
    channels = settings.latent_channels
    return Autoencoder(encoder(widths, channels), decoder(widths, channels), channels)


def build_unet(settings: UNetSettings) -> UNet:
    return UNet(
        channels=settings.latent_channels,
        width=settings.width,
        multipliers=settings.multipliers,
        blocks=settings.blocks,
        heads=settings.heads,
        attention_levels=settings.attention_levels,
        text_width=settings.text_width,
        checkpointing=settings.checkpointing,
    )


RECIPE = latent_recipe(
    Parts(
        train_settings=UNetSettings,
        sample_settings=UNetSampleSettings,
        load_data=load_images,
        build_autoencoder=build_autoencoder,
        build_denoiser=build_unet,
        losses=noise_losses,
        denoise=denoise,
        sheet=sheets.png,
        suffix=".png",
    )
)
