"""Steppers and guidance, as functions over a denoiser.

A denoiser is `denoise(x, level)`. It gets the latents in fp32 and a level for each of them: a sigma in fp32, or a
timestep as an integer. It may answer in any precision.
"""

import math
import numbers
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mezzo.errors import UsageError
from mezzo.kernels.operands import widen

Denoiser = Callable[[Tensor, Tensor], Tensor]
Prediction = Literal["noise", "velocity", "clean"]
Numbers = Tensor | np.ndarray | Sequence[float]

# Adams-Bashforth weights for one to four estimates of the noise, the newest first.
_MULTISTEP = ((1,), (3 / 2, -1 / 2), (23 / 12, -16 / 12, 5 / 12), (55 / 24, -59 / 24, 37 / 24, -9 / 24))


class Level(NamedTuple):
    """At this timestep, `x = signal * clean + noise * epsilon`."""

    timestep: int
    signal: float
    noise: float


def guided(conditional: Denoiser, unconditional: Denoiser, scale: float) -> Denoiser:
    """Classifier-free guidance (Ho and Salimans, 2022).

    Args:
        conditional: The denoiser with the prompt or label.
        unconditional: The denoiser without it.
        scale: How far to go from the unconditional prediction towards the conditional one. 1 calls only `conditional`.

    Returns:
        A denoiser that combines the two predictions in fp32 or wider.

    Example:
        >>> denoise = mezzo.sampling.guided(lambda x, level: x + 1, lambda x, level: x, scale=7.5)
        >>> denoise(torch.zeros(1, 2), torch.ones(1))
        tensor([[7.5000, 7.5000]])
    """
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
    """Take `x` from the first sigma to the last, in one Euler step for each pair.

    Args:
        denoise: Called as `denoise(x, sigma)`, with a sigma for each latent.
        x: The latents at the first sigma, batch first.
        sigmas: The noise levels, in fp32 or wider. The last is usually 0, and no other may be.
        predicts: What `denoise` returns. The "velocity" of a rectified flow, `x = (1 - sigma) * clean + sigma * noise`,
            is `noise - clean`. A denoiser of `x = clean + sigma * noise` (Karras et al., 2022) predicts the "noise".
            Either kind may predict the "clean" sample.

    Returns:
        The latents at the last sigma, in fp32 or wider.

    Example:
        >>> def denoise(x, sigma):
        ...     return torch.ones_like(x, dtype=torch.bfloat16)
        >>> mezzo.sampling.euler(denoise, torch.zeros(1, 2), [1.0, 0.5, 0.0], predicts="clean")
        tensor([[1., 1.]])
    """
    _check_prediction(predicts)
    x = _latents(x)
    for sigma, following in pairwise(_read_sigmas(sigmas)):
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

    Args:
        denoise: Called as `denoise(x, timestep)`, with an int64 timestep for each latent.
        x: The latents at the first timestep, batch first.
        alphas_cumprod: The training schedule, `(1 - betas).cumprod(0)`, in fp32 or wider.
        timesteps: The indices into it to visit, noisiest first.
        predicts: What `denoise` returns: the "noise", the "velocity" or the "clean" sample.
        eta: From 0, which draws nothing, to 1, which adds as much fresh noise as DDPM does.
        generator: The fresh noise is drawn on its device.

    Returns:
        The clean sample, in fp32 or wider.

    Example:
        >>> def denoise(x, timestep):
        ...     return torch.ones_like(x, dtype=torch.bfloat16)
        >>> alphas_cumprod = (1 - torch.linspace(1e-4, 0.02, 1000)).cumprod(0)
        >>> mezzo.sampling.ddim(denoise, torch.randn(1, 2), alphas_cumprod, range(950, -1, -50), predicts="clean")
        tensor([[1., 1.]])
    """
    _check_prediction(predicts)
    if not (isinstance(eta, (float, numbers.Real)) and 0 <= eta <= 1):
        raise UsageError(f"eta must be from 0 to 1, not {eta!r}.")
    x = _latents(x)
    for now, then in pairwise(_read_levels(alphas_cumprod, timesteps, needs_signal=predicts == "noise")):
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
    """Denoise `x` by DDIM's steps along a blend of the last four estimates of the noise (Liu et al., 2022).

    Args:
        denoise: Called as `denoise(x, timestep)`, with an int64 timestep for each latent.
        x: The latents at the first timestep, batch first.
        alphas_cumprod: The training schedule, `(1 - betas).cumprod(0)`, in fp32 or wider.
        timesteps: Evenly spaced indices into it, noisiest first.
        predicts: What `denoise` returns: the "noise", the "velocity" or the "clean" sample.

    Returns:
        The clean sample, in fp32 or wider.

    Example:
        >>> def denoise(x, timestep):
        ...     return torch.ones_like(x, dtype=torch.bfloat16)
        >>> alphas_cumprod = (1 - torch.linspace(1e-4, 0.02, 1000)).cumprod(0)
        >>> x = mezzo.sampling.plms(denoise, torch.randn(1, 2), alphas_cumprod, range(950, -1, -50), predicts="clean")
        >>> x.round(decimals=2)
        tensor([[1., 1.]])
    """
    _check_prediction(predicts)
    x = _latents(x)
    history: list[Tensor] = []
    for now, then in pairwise(_read_levels(alphas_cumprod, timesteps, needs_signal=True)):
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


def _read_sigmas(sigmas: Numbers) -> list[float]:
    values = _read("sigmas", sigmas)
    if len(values) < 2 or min(values[:-1]) <= 0 or values[-1] < 0:
        raise UsageError("sigmas must be two or more numbers above 0, of which the last may be 0.")
    return values


def _read_levels(alphas_cumprod: Numbers, timesteps: Numbers, needs_signal: bool) -> list[Level]:
    """A level for each timestep, and then the clean one."""
    alphas = _read("alphas_cumprod", alphas_cumprod)
    steps = _read("timesteps", timesteps)
    if not (steps and all(t.is_integer() and 0 <= t < len(alphas) for t in steps) and _falling(steps)):
        raise UsageError(f"timesteps must be whole numbers that fall, between {len(alphas) - 1} and 0.")
    chosen = [alphas[int(t)] for t in steps]
    if chosen[0] < 0 or not _falling([1.0, *reversed(chosen)]):
        raise UsageError("alphas_cumprod must fall from below 1 towards 0, as `(1 - betas).cumprod(0)` does.")
    if needs_signal and chosen[0] == 0:
        raise UsageError(
            f"Timestep {steps[0]:.0f} is pure noise, from which a noise estimate says nothing about the sample. "
            "Start at a later one, or use ddim with a denoiser that predicts 'velocity' or 'clean'."
        )
    levels = [Level(int(t), math.sqrt(alpha), math.sqrt(1 - alpha)) for t, alpha in zip(steps, chosen, strict=True)]
    return [*levels, Level(-1, 1.0, 0.0)]


def _falling(values: Sequence[float]) -> bool:
    return all(a > b for a, b in pairwise(values))


def _read(name: str, schedule: Numbers) -> list[float]:
    """A schedule in Python's 64-bit floats."""
    dtype = getattr(schedule, "dtype", None)
    if str(dtype).endswith("float16"):
        raise UsageError(f"{name} is in {dtype}, where neighbouring levels collide. Compute it in fp32 or wider.")
    try:
        values = [float(number) for number in (schedule.tolist() if isinstance(schedule, Tensor) else schedule)]
    except (TypeError, ValueError):
        values = [math.nan]
    if not all(map(math.isfinite, values)):
        raise UsageError(f"{name} must be a flat list or tensor of finite numbers.")
    return values
