"""A fault, as one detector sees it at one site, and a finding, as the report gives it."""

import dataclasses
from collections.abc import Sequence
from typing import Literal

from mezzo.tools.doctor.fixes import Fix
from mezzo.tools.doctor.record.sites import Site
from mezzo.tools.script.places import Place, short_path

Severity = Literal["error", "warning", "note"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "note")


@dataclasses.dataclass(frozen=True)
class Fault:
    site: Site
    message: str
    fix: Fix
    severity: Severity = "warning"
    cause: Site | None = None
    damage: Site | None = None
    """Other sites to show. Any other fault at the damaged one is a consequence of this one."""


@dataclasses.dataclass(frozen=True)
class Excerpt:
    role: str
    file: str
    line: int
    source: str
    columns: tuple[int, int]

    @classmethod
    def of(cls, role: str, place: Place) -> "Excerpt":
        raw, columns = place.source.encode(), (0, 0)
        if place.span is not None:
            last, start, end = place.span
            end = end if last == place.line else len(raw)
            columns = len(raw[:start].decode(errors="ignore")), len(raw[:end].decode(errors="ignore"))
        return cls(role, place.file, place.line, place.source, columns)


@dataclasses.dataclass(frozen=True)
class Finding:
    """One fault at one line of the user's. These six fields are public, and are what the JSON file holds."""

    kind: str
    severity: Severity
    file: str
    line: int
    _evidence: str
    _fix: Fix
    _modules: tuple[str, ...]
    _excerpts: tuple[Excerpt, ...]
    """The finding's own line, then the others that it involves."""
    _is_consequence: bool = False
    _ranks: tuple[int, ...] = ()

    @property
    def message(self) -> str:
        places = (f" {e.role.capitalize()} {short_path(e.file)}:{e.line}." for e in self._excerpts[1:])
        where = f"In {list_names(self._modules)}: " if self._modules else ""
        return f"{where}{self._evidence}{''.join(places)}"

    @property
    def fix(self) -> str:
        return self._fix.advice if self._fix.code is None else f"{self._fix.advice}\n{self._fix.code}"

    def __repr__(self) -> str:
        return f"<{self.severity} {self.kind} at {short_path(self.file)}:{self.line}>"


def list_names(names: Sequence[str]) -> str:
    shown = names if len(names) <= 3 else [*names[:2], f"{len(names) - 2} more"]
    return shown[0] if len(shown) == 1 else f"{', '.join(shown[:-1])} and {shown[-1]}"
