"""Euler steps on the linear-then-quadratic schedule of Mochi 1, which comes from Polyak et al. (2024)."""

from collections.abc import Callable

from torch import Tensor

from mezzo.recipes.latent.settings import LatentSampleSettings
from mezzo.sampling import euler

LINEAR_SPAN = 0.025


def linear_quadratic_sigmas(steps: int) -> list[float]:
    """From 1 to 0. The first half of the steps covers `LINEAR_SPAN`, and a parabola joins on smoothly for the rest."""
    linear = steps // 2
    slope = LINEAR_SPAN / max(1, linear)
    curve = (1 - slope * steps) / (steps - linear) ** 2
    return [1 - slope * step - curve * max(0, step - linear) ** 2 for step in range(steps)] + [0.0]


def denoise(velocity: Callable[[Tensor, Tensor], Tensor], noise: Tensor, settings: LatentSampleSettings) -> Tensor:
    return euler(velocity, noise, linear_quadratic_sigmas(settings.steps))
