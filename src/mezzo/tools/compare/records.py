"""What one run is asked to do, and what it leaves behind."""

import enum
import math
import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import SupportsFloat

import torch

from mezzo.policy import Policy
from mezzo.runtime import Runtime

Train = Callable[[Runtime, int], Iterable[SupportsFloat]]


@dataclass(frozen=True)
class Trial:
    policy: Policy
    seed: int
    device: torch.device


class Status(enum.StrEnum):
    FINISHED = "finished"
    DIVERGED = "diverged"
    OUT_OF_MEMORY = "out of memory"
    REFUSED = "refused"
    FAILED = "failed"


@dataclass(frozen=True)
class Range:
    """Magnitudes. Zeros are left out, since every format holds them."""

    low: float
    high: float

    def including(self, other: "Range | None") -> "Range":
        return self if other is None else Range(min(self.low, other.low), max(self.high, other.high))


@dataclass
class Layer:
    name: str
    activations: Range | None = None
    gradients: Range | None = None
    finite: bool = True
    """Whether all of its output was."""


@dataclass(kw_only=True)
class Run:
    seed: int
    status: Status = Status.FINISHED
    detail: str = ""
    """Why it did not finish, in one line."""
    traceback: str = ""
    losses: list[float] = field(default_factory=list)
    step_seconds: float | None = None
    peak_bytes: int | None = None
    skipped_steps: int = 0
    emulated: bool = False
    layers: list[Layer] = field(default_factory=list)
    unmatched: list[str] = field(default_factory=list)
    """The warnings about globs of `keep_fp32` that matched nothing."""

    @property
    def finished(self) -> bool:
        return self.status is Status.FINISHED

    @property
    def final_loss(self) -> float:
        """The mean over the last fifth of the steps, since one batch's loss is mostly noise."""
        return statistics.mean(filter(math.isfinite, self.losses[-math.ceil(len(self.losses) / 5) :]))
