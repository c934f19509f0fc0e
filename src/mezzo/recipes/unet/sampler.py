"""From pure noise to clean latents, by DDIM or PLMS."""

from collections.abc import Callable

from torch import Tensor

from mezzo.recipes.unet.objective import ALPHAS_CUMPROD_T, TIMESTEPS
from mezzo.recipes.unet.settings import SAMPLERS, UNetSampleSettings


def spaced_timesteps(steps: int) -> list[int]:
    """Evenly spaced from the last timestep down, since only the last is close to the pure noise that sampling gets."""
    return [TIMESTEPS - 1 - step * TIMESTEPS // steps for step in range(steps)]


def denoise(denoiser: Callable[[Tensor, Tensor], Tensor], noise: Tensor, settings: UNetSampleSettings) -> Tensor:
    return SAMPLERS[settings.sampler](denoiser, noise, ALPHAS_CUMPROD_T, spaced_timesteps(settings.steps))
