"""What a check reports, and the two measures that its rows share: the error, and which code ran."""

import dataclasses
import enum
import math
import sys
from collections.abc import Callable, Iterable
from types import FrameType

from torch import Tensor

from mezzo.errors import first_line


class Status(enum.StrEnum):
    OK = "ok"
    MISMATCH = "mismatch"
    ERROR = "error"
    SKIPPED = "skipped"


@dataclasses.dataclass(frozen=True)
class Outcome:
    status: Status
    detail: str
    """What ran and how it did, or why nothing did."""
    figures: dict[str, float] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Row:
    section: str
    name: str
    outcome: Outcome

    @property
    def has_failed(self) -> bool:
        return self.outcome.status in (Status.MISMATCH, Status.ERROR)

    def __str__(self) -> str:
        status = self.outcome.status.upper() if self.has_failed else self.outcome.status
        return f"  {self.name:<22}{status:<10}{self.outcome.detail}"

    def as_json(self) -> dict[str, object]:
        figures = {name: value if math.isfinite(value) else None for name, value in self.outcome.figures.items()}
        return {"section": self.section, "name": self.name, **vars(self.outcome), "figures": figures}


def failure(error: Exception) -> Outcome:
    return Outcome(Status.ERROR, f"{type(error).__name__}: {first_line(error)}")


def relative_error(found: Tensor, exact: Tensor) -> float:
    """In the L2 norm, or at the worst element against the largest, since a norm would hide one wrong element."""
    difference = found.detach().cpu().double() - exact.detach()
    errors = [(difference.norm() / exact.norm()).item(), (difference.abs().max() / exact.abs().max()).item()]
    return worst(errors)


def worst(errors: Iterable[float]) -> float:
    """`max` could pass over a NaN."""
    return max(math.inf if math.isnan(error) else error for error in errors)


def functions_called(work: Callable[[], object]) -> set[str]:
    """Their dotted names. Do the work once before, since a kernel that compiles in here takes far longer."""
    names = set()

    def note(frame: FrameType, event: str, argument: object) -> None:
        if event == "call":
            names.add(f"{frame.f_globals.get('__name__')}.{frame.f_code.co_qualname}")

    previous = sys.getprofile()
    sys.setprofile(note)
    try:
        work()
    finally:
        sys.setprofile(previous)
    return names
