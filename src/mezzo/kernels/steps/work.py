"""How a pass over one parameter is described to the kernel and to the reference."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from mezzo.formats import Format, Part


class Variant(NamedTuple):
    """What is compiled: a rule, and the formats of its source and then of its targets. The source is only read."""

    rule: str
    formats: tuple[Format, ...]

    def __str__(self) -> str:
        return "_".join((self.rule, *(stored.name for stored in self.formats)))

    @property
    def parts(self) -> list[Part]:
        return [part for stored in self.formats for part in stored.parts]

    @property
    def source_parts(self) -> int:
        return len(self.formats[0].parts)


class Work(NamedTuple):
    """The arguments of a variant for one parameter."""

    variant: Variant
    # One for each of the variant's parts.
    tensors: Sequence[Tensor]
    # Two for each target.
    seeds: Sequence[int]
    coefficients: Sequence[float] = ()
