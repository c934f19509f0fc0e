"""A chart's frame: from values to places, with grid lines and labels."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from mezzo.tools.compare.page.markup import Content, Markup, tag

HEIGHT = 270
LEFT, TOP, BOTTOM = 54, 8, 230
_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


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
        low, high = ordered[0], ordered[-1]
        room = margin * (high - low) if high > low else abs(high) / 10 or 1
        low, high = low - room if low else min(0, high - room), high + room
        rough = max((high - low) / 6, whole)
        step = next(s for m in (1, 2, 5, 10) if (s := m * 10.0 ** math.floor(math.log10(rough))) >= rough)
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
        across, up = self.across, self.up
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
