"""SVG charts that set the presets side by side: their losses, and their speed against their memory."""

import html
import itertools
import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from mezzo.errors import one_line
from mezzo.tools.compare.results import Row, Verdict, shortened

HEIGHT = 270
LEFT = 54
TOP = 8
BOTTOM = 230
_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")
COLOURS = 8
MAX_POINTS = 40
_LINE_HEIGHT = 14
_LETTER_WIDTH = 6.5

Curve = dict[float, float]


class Markup(str):
    pass


Content = str | Iterable["Content"]


def tag(name: str, /, *content: Content, **attributes: str | float) -> Markup:
    """`name` is an element with its classes, as in "td.number". In attributes, `_` stands for `-`."""
    element, *classes = name.split(".")
    named = {"class": " ".join(classes)} if classes else {}
    pairs = "".join(f' {key.replace("_", "-")}="{_text(value)}"' for key, value in (named | attributes).items())
    return Markup(f"<{element}{pairs}>{_joined(content)}</{element}>")


def _joined(content: Content) -> str:
    if isinstance(content, str):
        return content if isinstance(content, Markup) else _text(content)
    return "".join(map(_joined, content))


def _text(value: str | float) -> str:
    return html.escape(one_line(value)) if isinstance(value, str) else f"{round(value, 1):g}"


@dataclass(frozen=True)
class Axis:
    title: str
    low: float
    high: float
    ticks: Mapping[float, str]

    @classmethod
    def around(cls, title: str, values: Iterable[float], margin: float = 0.0, whole: bool = False) -> "Axis":
        """Covers `values`, with ticks at round numbers."""
        ordered = sorted(values)
        low = ordered[0]
        high = ordered[-1]
        room = margin * (high - low) if high > low else abs(high) / 10 or 1
        low = low - room if low else min(0, high - room)
        high = high + room
        rough = max((high - low) / 6, whole)
        decade = 10.0 ** math.floor(math.log10(rough))
        step = next(multiple * decade for multiple in (1, 2, 5, 10) if multiple * decade >= rough)
        ticks = (step * count for count in range(math.ceil(low / step), math.floor(high / step) + 1))
        return cls(title, low, high, {tick: f"{tick:g}" for tick in ticks})

    @classmethod
    def powers(cls, title: str, low: int, high: int) -> "Axis":
        """For values that are exponents of ten."""
        step = math.ceil((high - low) / 7)
        inner = [power for power in range(low + 1, high) if power % step == 0] or [low, high]
        return cls(title, low, high, {power: f"10{str(power).translate(_SUPERSCRIPTS)}" for power in inner})

    def share(self, value: float) -> float:
        return min(max((value - self.low) / (self.high - self.low), 0), 1)


@dataclass(frozen=True)
class Frame:
    across: Axis
    up: Axis
    width: int = 380

    @property
    def right(self) -> int:
        return self.width - 10

    def x(self, value: float) -> float:
        return LEFT + (self.right - LEFT) * self.across.share(value)

    def y(self, value: float) -> float:
        return BOTTOM - (BOTTOM - TOP) * self.up.share(value)

    def points(self, pairs: Iterable[tuple[float, float]]) -> str:
        return " ".join(f"{self.x(x):.1f},{self.y(y):.1f}" for x, y in pairs)

    def draw(self, *marks: Content) -> Markup:
        across = self.across
        up = self.up
        return tag(
            "svg.chart",
            (tag("line.grid", x1=LEFT, x2=self.right, y1=self.y(tick), y2=self.y(tick)) for tick in up.ticks),
            (tag("text.end", text, x=LEFT - 8, y=self.y(tick) + 4) for tick, text in up.ticks.items()),
            (tag("text.middle", text, x=self.x(tick), y=BOTTOM + 17) for tick, text in across.ticks.items()),
            tag("line.axis", x1=LEFT, x2=self.right, y1=BOTTOM, y2=BOTTOM),
            tag("text.middle", across.title, x=(LEFT + self.right) / 2, y=HEIGHT - 6),
            tag("text.middle", up.title, transform=f"translate(10 {(TOP + BOTTOM) / 2}) rotate(-90)"),
            marks,
            viewBox=f"0 0 {self.width} {HEIGHT}",
            role="img",
            aria_label=f"{up.title} against {across.title}",
        )


def colour(row: Row, verdict: Verdict) -> str:
    place = verdict.rows.index(row)
    return f"c{(place - 1) % COLOURS + 1}" if place else "c0"


def steps_per_point(verdict: Verdict) -> int:
    return max(1, math.ceil(max(len(row.run.losses) for row in verdict.rows) / MAX_POINTS))


def losses(verdict: Verdict) -> Markup:
    curves, seeds = _curves(verdict)
    framed = _framed(curves, seeds)
    if not framed:
        return tag("p.empty", "No losses to draw.")
    return _draw(verdict, Axis.around("loss", framed, 0.05), curves, seeds)


def distances(verdict: Verdict) -> Markup:
    """The losses themselves often coincide, while their distances from fp32's differ by powers of ten."""
    ((_, origin), *others), seeds = _curves(verdict)
    curves = [(row, _log_distance(curve, origin)) for row, curve in others]
    seeds = [_log_distance(curve, origin) for curve in seeds[1:]]
    framed = _framed(curves, seeds)
    if not framed:
        return tag("p.empty", "No distances to draw.")
    up = Axis.powers("distance from fp32's loss", math.floor(min(framed) - 0.1), math.ceil(max(framed) + 0.1))
    floor = dict.fromkeys(origin, up.low)
    return _draw(verdict, up, curves, [floor, *(floor | curve for curve in seeds)])


def _curves(verdict: Verdict) -> tuple[list[tuple[Row, Curve]], list[Curve]]:
    """Each preset's, and fp32's on each seed."""
    window = steps_per_point(verdict)
    presets = [(row, _curve(row.run.losses, window)) for row in verdict.rows]
    return presets, [_curve(run.losses, window) for run in verdict.fp32_runs if run.finished]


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
        x = frame.x(memory)
        y = frame.y(speed)
        label = shortened(row.label, 20)
        place = _free_place(x, y, _LETTER_WIDTH * len(label), frame.right, taken)
        taken.append(place)
        on_right = place[0] > x
        unfilled = "" if row.within_spread else ".unfilled"
        anchor = place[0] if on_right else place[1]
        marks.append(
            tag(
                f"g.{colour(row, verdict)}",
                tag("line.leader", x1=x, y1=y, x2=anchor, y2=place[2]) if place[2] != y else (),
                tag("circle.ring", cx=x, cy=y, r=9) if row is verdict.best else (),
                tag(f"circle{unfilled}", cx=x, cy=y, r=5),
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
