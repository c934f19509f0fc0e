"""Each layer's range against the limits of the formats: all at a glance, and then one by one."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from mezzo.tools.compare.page.axes import LEFT, Axis, Frame
from mezzo.tools.compare.page.markup import Markup, tag
from mezzo.tools.compare.records import Layer, Range

# Room at the right of a chart for the bars of the formats, as a share of the layers' width.
_GUTTER = 0.17


def limits(dtype: torch.dtype) -> Range:
    """From the smallest subnormal to the largest finite value."""
    info = torch.finfo(dtype)
    return Range(info.smallest_normal * info.eps, info.max)


FP16 = limits(torch.float16)


@dataclass(frozen=True)
class Side:
    field: str
    fp8: torch.dtype

    def of(self, layer: Layer) -> Range | None:
        found: Range | None = getattr(layer, self.field)
        return found

    @property
    def formats(self) -> dict[str, Range]:
        return {"fp8": limits(self.fp8), "fp16": FP16, "bf16": limits(torch.bfloat16)}


SIDES = (Side("activations", torch.float8_e4m3fn), Side("gradients", torch.float8_e5m2))


def magnitudes(layers: Sequence[Layer]) -> Axis:
    """Powers of ten that cover the layers and fp16. bf16's 79 decades would leave no room for either."""
    spans = [FP16, *(span for side in SIDES for span in map(side.of, layers) if span)]
    low = math.floor(math.log10(min(span.low for span in spans))) - 1
    high = math.ceil(math.log10(max(span.high for span in spans))) + 1
    return Axis.powers("magnitude", low, high)


def summary(layers: Sequence[Layer], side: Side) -> str:
    spans = [span for span in map(side.of, layers) if span]
    above, below = sum(span.high > FP16.high for span in spans), sum(span.low < FP16.low for span in spans)
    return f"Of {len(spans):,} layers, {above:,} reach above fp16's range and {below:,} below it."


def overview(layers: Sequence[Layer], side: Side, up: Axis) -> Markup:
    count = len(layers)
    ticks = {tick - 0.5: text for tick, text in Axis.around("", [0, count], whole=True).ticks.items() if tick > 0}
    frame = Frame(Axis("layer, in the order of running", 0, count * (1 + _GUTTER), ticks), up, width=580)
    pitch = frame.x(1) - LEFT
    width = min(0.7 * pitch, 14) if pitch > 3 else max(pitch, 1.1)  # Under a pixel, a bar can vanish.

    def column(kind: str, x: float, width: float, span: Range, *content: Markup) -> Markup:
        top, bottom = frame.y(math.log10(span.high)), frame.y(math.log10(span.low))
        return tag(f"rect.{kind}", content, x=f"{x:.2f}", y=top, width=f"{width:.2f}", height=max(bottom - top, 1.5))

    marks = []
    for place, (name, span) in enumerate(side.formats.items()):
        x = frame.right - 20 * (3 - place)
        turned = f"translate({x + 12} {frame.y(0):.1f}) rotate(-90)"
        marks += [column(f"format.{name}", x, 17, span), tag("text.middle.label", name, transform=turned)]
        for power in filter(lambda power: up.low < power < up.high, map(math.log10, (span.low, span.high))):
            marks.append(tag(f"line.limit.{name}", x1=LEFT, x2=x, y1=frame.y(power), y2=frame.y(power)))
    bars = (
        column(kind, frame.x(place + 0.5) - width / 2, width, part, tag("title", layer.name))
        for place, layer in enumerate(layers)
        for kind, part in _parts(side.of(layer))
    )
    return frame.draw(bars, marks)


def listing(layers: Sequence[Layer], axis: Axis) -> Markup:
    head = tag(
        "tr", tag("th", "layer", colspan=2), (tag("th", side.field, _ruler(side, axis), colspan=2) for side in SIDES)
    )
    rows = (
        tag(
            "tr",
            tag("td.place", str(place)),
            tag("td.name", tag("bdi", layer.name), title=layer.name),
            (_cells(layer, side, axis) for side in SIDES),
        )
        for place, layer in enumerate(layers, 1)
    )
    columns = tag("colgroup", Markup('<col class="place"><col class="name">' + '<col><col class="figures">' * 2))
    return tag("div.scroll.card", tag("table.layers", columns, tag("thead", head), tag("tbody", rows)), tabindex=0)


def _ruler(side: Side, axis: Axis) -> Markup:
    bars = (
        (
            _bar(f"format.{name}", span, axis, y=4 + 14 * place, height=12),
            tag("text.middle.label", name, x=_percent(axis, 0), y=13.5 + 14 * place),
        )
        for place, (name, span) in enumerate(reversed(side.formats.items()))
    )
    ticks = (tag("text.middle", text, x=_percent(axis, power), y=59) for power, text in axis.ticks.items())
    return tag("svg.ruler", bars, ticks)


def _cells(layer: Layer, side: Side, axis: Axis) -> list[Markup]:
    span = side.of(layer)
    zones = (_bar(f"zone.{name}", side.formats[name], axis, height=20) for name in ("fp16", "fp8"))
    bars = (_bar(kind, part, axis, y=6, height=8) for kind, part in _parts(span))
    figures = tag("td.figures", f"{span.low:.1e} to {span.high:.1e}" if span else "none")
    if side is SIDES[0] and not layer.finite:
        figures = tag("td.figures.bad", "not finite")
    return [tag("td", tag("svg", zones, bars)), figures]


def _parts(span: Range | None) -> Iterator[tuple[str, Range]]:
    """The whole, and on top of it whatever fp16 cannot hold."""
    if span:
        yield "span", span
        if span.low < FP16.low:
            yield "under", Range(span.low, min(span.high, FP16.low))
        if span.high > FP16.high:
            yield "over", Range(max(span.low, FP16.high), span.high)


def _bar(kind: str, span: Range, axis: Axis, **place: float) -> Markup:
    start, end = axis.share(math.log10(span.low)), axis.share(math.log10(span.high))
    return tag(f"rect.{kind}", x=f"{start:.1%}", width=f"{max(end - start, 0.006):.1%}", **place)


def _percent(axis: Axis, power: float) -> str:
    return f"{axis.share(power):.1%}"
