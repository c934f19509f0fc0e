"""Judging each preset against fp32's own spread over seeds, and recommending one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from mezzo.policy import Policy
from mezzo.tools.compare.records import Run

# Times and peaks that are within this factor of each other differ by about as much from run to run.
ABOUT_EQUAL = 1.05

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
    yardstick: list[Run]
    """fp32 on each seed."""
    spread: float | None
    best: Row | None
    reason: str


def judge(entries: Sequence[Entry], yardstick: Sequence[Run]) -> Verdict:
    finals = [run.final_loss for run in yardstick if run.finished]
    spread = max(finals) - min(finals) if len(finals) > 1 else None
    rows = [_row(entry, yardstick[0], spread) for entry in entries]
    if spread is None:
        broken = next(run for run in yardstick if not run.finished)
        reason = (
            f"fp32 did not finish with seed {broken.seed} ({broken.status}), so there is no spread to judge by. "
            "Compare with a smaller model or a lower learning rate."
        )
        return Verdict(rows, list(yardstick), None, None, reason)
    close = [row for row in rows if row.within_spread]
    quick = [row for row in close if _seconds(row) <= ABOUT_EQUAL * min(map(_seconds, close))]
    # fp32 keeps its place against a saving that is only noise.
    best = min(quick, key=lambda row: (_bytes(row) / (ABOUT_EQUAL if row is rows[0] else 1), _seconds(row)))
    return Verdict(rows, list(yardstick), spread, best, _reason(best, rows, close, quick, spread))


def _row(entry: Entry, reference: Run, spread: float | None) -> Row:
    run = entry[2]
    if not (run.finished and reference.finished):
        return Row(*entry)
    distance = run.final_loss - reference.final_loss
    speedup, share = _ratio(reference.step_seconds, run.step_seconds), _ratio(run.peak_bytes, reference.peak_bytes)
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
