"""The charts that set the presets side by side: their losses, and their speed against their memory."""

import itertools
import math
import statistics
from collections.abc import Sequence

from mezzo.tools.compare.page.axes import LEFT, Axis, Frame
from mezzo.tools.compare.page.markup import Markup, tag
from mezzo.tools.compare.table import shortened
from mezzo.tools.compare.verdict import Row, Verdict

COLOURS, MOST_POINTS = 8, 40
_LINE_HEIGHT, _LETTER_WIDTH = 14, 6.5

Curve = dict[float, float]


def colour(row: Row, verdict: Verdict) -> str:
    place = verdict.rows.index(row)
    return f"c{(place - 1) % COLOURS + 1}" if place else "c0"


def steps_a_point(verdict: Verdict) -> int:
    return max(1, math.ceil(max(len(row.run.losses) for row in verdict.rows) / MOST_POINTS))


def losses(verdict: Verdict) -> Markup:
    curves, seeds = _curves(verdict)
    if not (framed := _framed(curves, seeds)):
        return tag("p.empty", "No losses to draw.")
    return _draw(verdict, Axis.around("loss", framed, 0.05), curves, seeds)


def distances(verdict: Verdict) -> Markup:
    """The losses themselves often coincide, while their distances from fp32's differ by powers of ten."""
    ((_, origin), *others), seeds = _curves(verdict)
    curves = [(row, _log_distance(curve, origin)) for row, curve in others]
    seeds = [_log_distance(curve, origin) for curve in seeds[1:]]
    if not (framed := _framed(curves, seeds)):
        return tag("p.empty", "No distances to draw.")
    up = Axis.powers("distance from fp32's loss", math.floor(min(framed) - 0.1), math.ceil(max(framed) + 0.1))
    floor = dict.fromkeys(origin, up.low)
    return _draw(verdict, up, curves, [floor, *(floor | curve for curve in seeds)])


def _curves(verdict: Verdict) -> tuple[list[tuple[Row, Curve]], list[Curve]]:
    """Each preset's, and fp32's on each seed."""
    window = steps_a_point(verdict)
    presets = [(row, _curve(row.run.losses, window)) for row in verdict.rows]
    return presets, [_curve(run.losses, window) for run in verdict.yardstick if run.finished]


def _framed(curves: Sequence[tuple[Row, Curve]], seeds: Sequence[Curve]) -> list[float]:
    """The values that must fit. A run that diverged may leave the chart, or it would flatten all the others."""
    sound = [*(curve for row, curve in curves if row.run.finished), *seeds]
    return [value for curve in sound or (curve for _, curve in curves) for value in curve.values()]


def _draw(verdict: Verdict, up: Axis, curves: Sequence[tuple[Row, Curve]], band: Sequence[Curve]) -> Markup:
    frame = Frame(Axis.around("step", [0, *(len(row.run.losses) for row in verdict.rows)], whole=True), up)
    shared = [step for step in (band[0] if band else ()) if all(step in curve for curve in band)]
    upper, lower = ([(step, edge(curve[step] for curve in band)) for step in shared] for edge in (max, min))
    lines = (
        tag(f"polyline.{colour(row, verdict)}", tag("title", row.label), points=frame.points(curve.items()))
        for row, curve in curves
    )
    return frame.draw(tag("polygon.band", points=frame.points(upper + lower[::-1])), lines)


def speed_and_memory(verdict: Verdict) -> Markup:
    spots = [
        (row, row.run.peak_bytes / 2**20, 1 / row.run.step_seconds)
        for row in verdict.rows
        if row.run.finished and row.run.peak_bytes and row.run.step_seconds
    ]
    if not spots:
        return tag("p.empty", "No run was long enough to time.")
    frame = Frame(
        Axis.around("peak memory, MiB", [0, *(memory for _, memory, _ in spots)], 0.25),
        Axis.around("steps a second", [0, *(speed for _, _, speed in spots)], 0.15),
    )
    marks: list[Markup] = []
    taken = [(frame.x(memory) - 5, frame.x(memory) + 5, frame.y(speed)) for _, memory, speed in spots]
    for row, memory, speed in spots:
        x, y, label = frame.x(memory), frame.y(speed), shortened(row.label, 20)
        taken.append(place := _free_place(x, y, _LETTER_WIDTH * len(label), frame.right, taken))
        on_right, hollow = place[0] > x, "" if row.within_spread else ".hollow"
        anchor = place[0] if on_right else place[1]
        marks.append(
            tag(
                f"g.{colour(row, verdict)}",
                tag("line.leader", x1=x, y1=y, x2=anchor, y2=place[2]) if place[2] != y else (),
                tag("circle.ring", cx=x, cy=y, r=9) if row is verdict.best else (),
                tag(f"circle{hollow}", cx=x, cy=y, r=5),
                tag("text.label" if on_right else "text.label.end", label, x=anchor, y=place[2] + 4),
            )
        )
    return frame.draw(marks)


def _free_place(
    x: float, y: float, width: float, limit: float, taken: Sequence[tuple[float, float, float]]
) -> tuple[float, float, float]:
    """The left, right and middle of a label beside (x, y) that covers nothing in `taken`."""
    sides = [left for left in (x + 13, x - 13 - width) if left >= LEFT and left + width <= limit] or [x + 13]
    places = ((left, left + width, y + drop) for drop in itertools.count(0, _LINE_HEIGHT // 2) for left in sides)
    return next(
        (left, right, middle)
        for left, right, middle in places
        if not any(left < end and start < right and abs(middle - level) < _LINE_HEIGHT for start, end, level in taken)
    )


def _curve(losses: Sequence[float], window: int) -> Curve:
    ends = (min(start + window, len(losses)) for start in range(0, len(losses), window))
    finite = {end: list(filter(math.isfinite, losses[max(end - window, 0) : end])) for end in ends}
    return {end: statistics.mean(values) for end, values in finite.items() if values}


def _log_distance(curve: Curve, origin: Curve) -> Curve:
    gaps = {step: abs(loss - origin[step]) for step, loss in curve.items() if step in origin}
    return {step: math.log10(gap) for step, gap in gaps.items() if 0 < gap < math.inf}
