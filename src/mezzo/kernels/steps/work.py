"""How a pass over one parameter is described to the kernel and to the reference."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from mezzo.formats import PARTS, Format, Part


class Variant(NamedTuple):
    """What is compiled: a rule, and the formats of its source and then of its targets. The source is only read."""

    rule: str
    formats: tuple[Format, ...]

    @property
    def name(self) -> str:
        return "_".join((self.rule, *(stored.name.lower() for stored in self.formats)))

    @property
    def parts(self) -> list[Part]:
        return [part for stored in self.formats for part in PARTS[stored]]

    @property
    def source_parts(self) -> int:
        return len(PARTS[self.formats[0]])


class Work(NamedTuple):
    variant: Variant
    # One for each of the variant's parts.
    tensors: Sequence[Tensor]
    # Two for each target.
    seeds: Sequence[int]
    coefficients: Sequence[float] = ()
