"""Steppers and guidance, as functions over a denoiser.

A denoiser is `denoise(x, level)`. It gets the latents in fp32 and a level for each of them: a sigma in fp32, or a
timestep as an integer. It may answer in any precision.
"""

import math
import numbers
from collections.abc import Callable
from itertools import pairwise
from typing import Literal

import torch
from torch import Tensor

from mezzo.errors import UsageError
from mezzo.kernels.operands import widen
from mezzo.sampling.schedules import Level, Numbers, read_levels, read_sigmas

Denoiser = Callable[[Tensor, Tensor], Tensor]
Prediction = Literal["noise", "velocity", "clean"]

# Adams-Bashforth weights for one to four estimates of the noise, the newest first.
_MULTISTEP = ((1,), (3 / 2, -1 / 2), (23 / 12, -16 / 12, 5 / 12), (55 / 24, -59 / 24, 37 / 24, -9 / 24))


def guided(conditional: Denoiser, unconditional: Denoiser, scale: float) -> Denoiser:
    """Classifier-free guidance (Ho and Salimans, 2022). A `scale` of 1 is the conditional denoiser alone."""
    if not (isinstance(scale, (float, numbers.Real)) and math.isfinite(scale)):
        raise UsageError(f"scale must be a finite number, not {scale!r}.")

    def denoise(x: Tensor, level: Tensor) -> Tensor:
        wanted = _ask(conditional, x, level)
        if scale == 1:
            return wanted
        # The two nearly cancel, and `scale` then magnifies whatever the difference lost to rounding.
        baseline = _ask(unconditional, x, level)
        return torch.add(baseline, wanted - baseline, alpha=scale)

    return denoise


@torch.no_grad()
def euler(denoise: Denoiser, x: Tensor, sigmas: Numbers, *, predicts: Prediction = "velocity") -> Tensor:
    """Take `x` from the first sigma to the last, usually 0, in one step for each pair.

    The "velocity" of a rectified flow, `x = (1 - sigma) * clean + sigma * noise`, is `noise - clean`. A denoiser of
    `x = clean + sigma * noise` (Karras et al., 2022) predicts the "noise". Either kind may predict the "clean" sample.
    """
    _check_prediction(predicts)
    x = _latents(x)
    for sigma, following in pairwise(read_sigmas(sigmas)):
        output = _ask(denoise, x, x.new_full(x.shape[:1], sigma))
        x = torch.add(x, (x - output) / sigma if predicts == "clean" else output, alpha=following - sigma)
    return x


@torch.no_grad()
def ddim(
    denoise: Denoiser,
    x: Tensor,
    alphas_cumprod: Numbers,
    timesteps: Numbers,
    *,
    predicts: Prediction = "noise",
    eta: float = 0.0,
    generator: torch.Generator | None = None,
) -> Tensor:
    """Denoise `x` through the falling `timesteps` to a clean sample (Song et al., 2021).

    `eta` runs from 0, which draws nothing, to 1, which adds as much fresh noise as DDPM does.
    """
    _check_prediction(predicts)
    if not (isinstance(eta, (float, numbers.Real)) and 0 <= eta <= 1):
        raise UsageError(f"eta must be from 0 to 1, not {eta!r}.")
    x = _latents(x)
    for now, then in pairwise(read_levels(alphas_cumprod, timesteps, needs_signal=predicts == "noise")):
        clean, noise = _estimate(denoise, x, now, predicts)
        fresh = eta * then.noise / now.noise * math.sqrt(1 - (now.signal / then.signal) ** 2)
        x = then.signal * clean + math.sqrt(max(0.0, then.noise**2 - fresh**2)) * noise
        if fresh:
            drawn = torch.randn(x.shape, generator=generator, device=(generator or x).device, dtype=x.dtype)
            x += fresh * drawn.to(x.device)
    return x


@torch.no_grad()
def plms(
    denoise: Denoiser, x: Tensor, alphas_cumprod: Numbers, timesteps: Numbers, *, predicts: Prediction = "noise"
) -> Tensor:
    """DDIM's step along a blend of the last four estimates of the noise (Liu et al., 2022)."""
    _check_prediction(predicts)
    x = _latents(x)
    history: list[Tensor] = []
    for now, then in pairwise(read_levels(alphas_cumprod, timesteps, needs_signal=True)):
        history = [_estimate(denoise, x, now, predicts)[1], *history[:3]]
        noise = torch.zeros_like(x)
        for weight, estimate in zip(_MULTISTEP[len(history) - 1], history, strict=True):
            noise.add_(estimate, alpha=weight)
        if len(history) == 1 and then.noise:  # With no history yet, a look ahead keeps the step second order.
            noise = (noise + _estimate(denoise, _move(x, noise, now, then), then, predicts)[1]) / 2
        x = _move(x, noise, now, then)
    return x


def _move(x: Tensor, noise: Tensor, now: Level, then: Level) -> Tensor:
    gain = then.signal / now.signal
    return torch.add(gain * x, noise, alpha=then.noise - gain * now.noise)


def _estimate(denoise: Denoiser, x: Tensor, level: Level, predicts: Prediction) -> tuple[Tensor, Tensor]:
    """The clean sample and the noise that the denoiser sees in `x`."""
    output = _ask(denoise, x, x.new_full(x.shape[:1], level.timestep, dtype=torch.int64))
    if predicts == "noise":
        return (x - level.noise * output) / level.signal, output
    if predicts == "clean":
        return output, (x - level.signal * output) / level.noise
    return level.signal * x - level.noise * output, level.noise * x + level.signal * output


def _latents(x: object) -> Tensor:
    if not (isinstance(x, Tensor) and x.is_floating_point() and x.ndim):
        raise UsageError("x must be a floating-point tensor of latents, with the batch as its first axis.")
    return widen(x)  # In bf16, a step under 0.2% of a latent's size rounds to no step.


def _ask(denoise: Denoiser, x: Tensor, level: Tensor) -> Tensor:
    output: object = denoise(x, level)
    if not isinstance(output, Tensor):
        raise UsageError(f"The denoiser returned a {type(output).__name__}. Return the tensor, such as its `.sample`.")
    if output.shape != x.shape:
        raise UsageError(f"The denoiser returned the shape {list(output.shape)}. Return that of x, {list(x.shape)}.")
    return widen(output)


def _check_prediction(predicts: str) -> None:
    if predicts not in ("noise", "velocity", "clean"):
        raise UsageError(f"predicts must be 'noise', 'velocity' or 'clean', not {predicts!r}.")
