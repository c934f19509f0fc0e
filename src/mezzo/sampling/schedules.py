"""Checking a noise schedule, and reading it into Python's 64-bit floats."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from torch import Tensor

from mezzo.errors import UsageError

Numbers = Tensor | np.ndarray | Sequence[float]


class Level(NamedTuple):
    """At this timestep, `x = signal * clean + noise * epsilon`."""

    timestep: int
    signal: float
    noise: float


def read_sigmas(sigmas: Numbers) -> list[float]:
    values = _read("sigmas", sigmas)
    if len(values) < 2 or min(values[:-1]) <= 0 or values[-1] < 0:
        raise UsageError("sigmas must be two or more numbers above 0, of which the last may be 0.")
    return values


def read_levels(alphas_cumprod: Numbers, timesteps: Numbers, needs_signal: bool) -> list[Level]:
    """A level for each timestep, and then the clean one."""
    alphas, steps = _read("alphas_cumprod", alphas_cumprod), _read("timesteps", timesteps)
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


def _read(name: str, numbers: Numbers) -> list[float]:
    dtype = getattr(numbers, "dtype", None)
    if str(dtype).endswith("float16"):
        raise UsageError(f"{name} is in {dtype}, where neighbouring levels collide. Compute it in fp32 or wider.")
    try:
        values = [float(number) for number in (numbers.tolist() if isinstance(numbers, Tensor) else numbers)]
    except (TypeError, ValueError):
        values = [math.nan]
    if not all(map(math.isfinite, values)):
        raise UsageError(f"{name} must be a flat list or tensor of finite numbers.")
    return values
