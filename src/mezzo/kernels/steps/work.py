"""How a pass over many parameters is described to the kernel and to the routes in plain PyTorch."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from mezzo.formats import Format, Part
from mezzo.kernels.reference.steps import Settings


class Variant(NamedTuple):
    """What is compiled: a rule, and the formats of its source and then of its targets. The source is only read."""

    rule: str
    formats: tuple[Format, ...]

    def __str__(self) -> str:
        return "_".join((self.rule, *(stored.name for stored in self.formats)))

    @property
    @functools.cache  # noqa: B019
    def parts(self) -> Sequence[Part]:
        return tuple(part for stored in self.formats for part in stored.parts)

    @property
    @functools.cache  # noqa: B019
    def full_part(self) -> int:
        """The place of a part that has an element for each value, and so tells their number."""
        return next((place for place, part in enumerate(self.parts) if part.span == 1), 0)

    @property
    def source_parts(self) -> int:
        return len(self.formats[0].parts)

    @property
    def is_stochastic(self) -> bool:
        return True in [stored.is_stochastic for stored in self.formats[1:]]


class Counters(NamedTuple):
    """A step whose coefficients and seeds are worked out on the device, which also moves these counters."""

    settings: Settings
    steps: Sequence[Tensor]
    """For each parameter, in fp32."""
    draws: Sequence[Tensor]
    """For each parameter, in int32. A variant that draws no noise has none."""


class Work(NamedTuple):
    """The arguments of a variant for some parameters on one device. Each field has a row for each parameter."""

    variant: Variant
    tensors: Sequence[Sequence[Tensor]]
    """A column for each of the variant's parts."""
    seeds: NDArray[np.int32]
    """Of shape [parameters, targets, 2]. With counters, these are the streams that seeds are drawn from."""
    coefficients: NDArray[np.float32]
    counters: Counters | None = None
