"""What each run leaves behind, the verdict against fp32's spread over seeds, and that verdict as a table."""

import enum
import math
import statistics
import textwrap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import SupportsFloat

import torch

from mezzo.errors import one_line
from mezzo.policy import Policy
from mezzo.runtime import Runtime
from mezzo.tools.memory.sizes import format_size, format_table

Train = Callable[[Runtime, int], Iterable[SupportsFloat]]

# Times and peaks that are within this factor of each other differ by about as much from run to run.
ABOUT_EQUAL = 1.05
HEADINGS = ("precision", "step", "speed", "peak memory", "final loss", "from fp32", "")
_LABEL_WIDTH = 40
_LINE_WIDTH = 110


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


Entry = tuple[str, Policy, Run]


@dataclass(frozen=True)
class Row:
    """A preset's run beside fp32's on the same seed. A figure is None if either did not finish."""

    label: str
    policy: Policy
    run: Run
    speedup: float | None = None
    memory_share: float | None = None
    distance: float | None = None
    within_spread: bool | None = None


@dataclass(frozen=True)
class Verdict:
    rows: list[Row]
    """fp32's is first."""
    fp32_runs: list[Run]
    """fp32 on each seed."""
    spread: float | None
    best: Row | None
    reason: str


def judge(entries: Sequence[Entry], fp32_runs: Sequence[Run]) -> Verdict:
    finals = [run.final_loss for run in fp32_runs if run.finished]
    spread = max(finals) - min(finals) if len(finals) > 1 else None
    rows = [_row(entry, fp32_runs[0], spread) for entry in entries]
    if spread is None:
        broken = next(run for run in fp32_runs if not run.finished)
        reason = (
            f"fp32 did not finish with seed {broken.seed} ({broken.status}), so there is no spread to judge by. "
            "Compare with a smaller model or a lower learning rate."
        )
        return Verdict(rows, list(fp32_runs), None, None, reason)
    close = [row for row in rows if row.within_spread]
    quick = [row for row in close if _seconds(row) <= ABOUT_EQUAL * min(map(_seconds, close))]
    # fp32 keeps its place against a saving that is only noise.
    best = min(quick, key=lambda row: (_bytes(row) / (ABOUT_EQUAL if row is rows[0] else 1), _seconds(row)))
    return Verdict(rows, list(fp32_runs), spread, best, _reason(best, rows, close, quick, spread))


def _row(entry: Entry, reference: Run, spread: float | None) -> Row:
    run = entry[2]
    if not (run.finished and reference.finished):
        return Row(*entry)
    distance = run.final_loss - reference.final_loss
    speedup = _ratio(reference.step_seconds, run.step_seconds)
    share = _ratio(run.peak_bytes, reference.peak_bytes)
    return Row(*entry, speedup, share, distance, None if spread is None else abs(distance) <= spread)


def _reason(best: Row, rows: Sequence[Row], close: Sequence[Row], quick: Sequence[Row], spread: float) -> str:
    if not any(row.run.finished for row in rows[1:]):
        return "No other preset finished." if rows[1:] else "Nothing else ran. Name a preset to compare it with."
    if len(close) == 1:
        ignored = "" if spread else " The spread is zero, so check that train uses its seed."
        return f"No other preset ends within fp32's spread over seeds.{ignored}"
    if best is rows[0] and best.run.step_seconds is None:
        return "No preset within its spread over seeds is smaller, and the runs were too short to time."
    if best is rows[0]:
        return "No preset within its spread over seeds is faster, or as fast and smaller."
    if best.speedup is None:
        merit = "the smallest, and the runs were too short to time"
    else:
        merit = "the fastest" if len(quick) == 1 else "the smallest of those that are about equally fast"
    gains = [f"{best.speedup:.2f} times fp32's speed"] if best.speedup else []
    gains += [f"{best.memory_share:.0%} of fp32's memory"] if best.memory_share else []
    figures = f": {' and '.join(gains)}" if gains else ""
    return (
        f"Its final loss is {abs(best.distance or 0):.2g} from fp32's, within the {spread:.2g} that seeds alone make. "
        f"Of the presets that close, it is {merit}{figures}."
    )


def _seconds(row: Row) -> float:
    return row.run.step_seconds or math.inf


def _bytes(row: Row) -> float:
    return row.run.peak_bytes or math.inf


def _ratio(above: float | None, below: float | None) -> float | None:
    return above / below if above and below else None


def shortened(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width - 3]}..."


def cells(row: Row, verdict: Verdict) -> list[str]:
    """The figures of a run that finished."""
    run = row.run
    return [
        "-" if run.step_seconds is None else f"{1000 * run.step_seconds:,.{2 if run.step_seconds < 0.01 else 1}f} ms",
        "-" if row.speedup is None else f"{row.speedup:.2f}x",
        "-" if run.peak_bytes is None else format_size(run.peak_bytes),
        f"{run.final_loss:#.5g}",
        "-" if row.distance is None or row is verdict.rows[0] else f"{row.distance:+.2g}",
    ]


def standing(row: Row, verdict: Verdict) -> str:
    if row is verdict.rows[0]:
        return "reference"
    return {True: "within spread", False: "outside spread", None: "not judged"}[row.within_spread]


def remarks(row: Row) -> list[str]:
    return ["emulated"] * row.run.emulated + [f"{row.run.skipped_steps} skipped"] * bool(row.run.skipped_steps)


def seed_summary(verdict: Verdict) -> str:
    finals = ", ".join(
        f"{run.final_loss:#.5g}" if run.finished else f"none ({run.status})" for run in verdict.fp32_runs
    )
    spread = "" if verdict.spread is None else f": a spread of {verdict.spread:.2g}"
    return f"fp32's final loss on each seed is {finals}{spread}."


def extent(verdict: Verdict, device: str) -> str:
    steps = max(len(row.run.losses) for row in verdict.rows)
    return f"{steps:,} step{'' if steps == 1 else 's'} on {device}"


def as_text(verdict: Verdict, title: str, device: str) -> str:
    rows = [(HEADINGS[0], list(HEADINGS[1:-1]), "")]
    for row in verdict.rows:
        label = shortened(one_line(row.label), _LABEL_WIDTH)
        if row.run.finished:
            rows.append((label, cells(row, verdict), ", ".join([standing(row, verdict), *remarks(row)])))
        else:
            rows.append((label, [], f"{row.run.status}: {shortened(one_line(row.run.detail), 300)}"))
    lines = [f"{one_line(title)}: {extent(verdict, device)}", *format_table(rows)]
    choice = f"Recommended: {one_line(verdict.best.label)}." if verdict.best else "No recommendation."
    advice = textwrap.wrap(f"{choice} {verdict.reason}", _LINE_WIDTH, break_on_hyphens=False, break_long_words=False)
    return "\n".join([*lines, "", seed_summary(verdict), *advice])
