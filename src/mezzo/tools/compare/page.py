"""A comparison as one HTML file, which needs no network and no script."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import resources

import torch

from mezzo.tools.compare import charts, results
from mezzo.tools.compare.charts import LEFT, Axis, Content, Frame, Markup, tag
from mezzo.tools.compare.results import Layer, Range, Row, Verdict

_META = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
)
# Room at the right of a chart for the bars of the formats, as a share of the layers' width.
_GUTTER = 0.17


def render(verdict: Verdict, title: str, device: str) -> str:
    style = Markup((resources.files("mezzo.tools.compare") / "page.css").read_text("utf-8"))
    head = tag("head", _META, tag("title", f"{title}: precisions compared"), tag("style", style))
    body = tag(
        "main",
        tag("h1", title, tag("small", f"Precisions compared over {results.extent(verdict, device)}")),
        tag(
            "div.card.advice" if verdict.best else "div.card.advice.none",
            tag("strong", f"Recommended: {verdict.best.label}" if verdict.best else "No recommendation"),
            tag("p", verdict.reason),
        ),
        _table(verdict),
        tag("p.note", results.seed_summary(verdict), " A final loss is the mean over the last fifth of the steps."),
        _presets(verdict),
        _ranges(verdict),
    )
    return f"<!doctype html>\n{tag('html', head, tag('body', body), lang='en')}\n"


def _table(verdict: Verdict) -> Markup:
    head = tag("thead", tag("tr", (tag("th", heading) for heading in results.HEADINGS)))
    return tag("div.card.wide", tag("table.presets", head, tag("tbody", (_row(row, verdict) for row in verdict.rows))))


def _row(row: Row, verdict: Verdict) -> Markup:
    if row.run.finished:
        mood = "" if row is verdict.rows[0] else {True: ".good", False: ".doubt", None: ""}[row.within_spread]
        figures: Content = (tag("td", cell) for cell in results.cells(row, verdict))
        badges = [tag(f"span.badge{mood}", results.standing(row, verdict))]
        badges += [tag("span.badge", remark) for remark in results.remarks(row)]
    else:
        figures = tag("td.detail", results.shortened(row.run.detail, 300), colspan=5)
        badges = [tag("span.badge.bad", row.run.status)]
    return tag("tr.best" if row is verdict.best else "tr", tag("th", _key(row, verdict)), figures, tag("td", badges))


def _presets(verdict: Verdict) -> Content:
    keys = [_key(row, verdict) for row in verdict.rows if row.run.losses]
    window = charts.steps_per_point(verdict)
    smoothed = f"Each point is the mean of {window} steps." if window > 1 else "At each step."
    return (
        tag("h2", "Training"),
        tag("p.legend", keys, tag("span.key.band", "fp32 over its seeds")),
        tag(
            "div.figures",
            _figure("Loss", smoothed, charts.losses(verdict)),
            _figure(
                "Distance from fp32", "In the shade, a preset matters less than a seed.", charts.distances(verdict)
            ),
            _figure(
                "Speed against memory",
                "Up and left is better. Unfilled: outside the spread.",
                charts.speed_and_memory(verdict),
            ),
        ),
    )


def _ranges(verdict: Verdict) -> Content:
    row = next((row for row in verdict.rows if row.run.layers), None)
    if row is None:
        return ()
    seen = row.run.layers
    axis = _magnitudes(seen)
    keys = {"span": "a layer's range", "under": "below fp16's smallest", "over": "above fp16's largest"}
    return (
        tag("h2", "Ranges of the layers"),
        tag(
            "p.note",
            f"Measured in {row.label}. A bar runs from the 1st percentile of the nonzero magnitudes to the "
            "largest, for a layer's output and for the gradient that reaches it. No scale is applied: fp16's loss "
            "scale lifts all gradients by one factor, and fp8 (e4m3 forward, e5m2 backward) scales each tensor, so "
            "for those a bar's length matters more than its place. bf16 reaches from 9e-41 to 3e+38.",
        ),
        tag("p.legend", (tag(f"span.key.{kind}", text) for kind, text in keys.items())),
        tag(
            "div.figures",
            (_figure(side.field.capitalize(), _summary(seen, side), _overview(seen, side, axis)) for side in SIDES),
        ),
        _listing(seen, axis),
    )


def _figure(title: str, caption: str, chart: Markup) -> Markup:
    return tag("figure.card", tag("figcaption", tag("strong", title), caption), chart)


def _key(row: Row, verdict: Verdict) -> Markup:
    return tag(f"span.key.{charts.colour(row, verdict)}", results.shortened(row.label, 40), title=str(row.policy))


def _limits(dtype: torch.dtype) -> Range:
    """From the smallest subnormal to the largest finite value."""
    info = torch.finfo(dtype)
    return Range(info.smallest_normal * info.eps, info.max)


FP16 = _limits(torch.float16)


@dataclass(frozen=True)
class Side:
    field: str
    fp8: torch.dtype

    def of(self, layer: Layer) -> Range | None:
        found: Range | None = getattr(layer, self.field)
        return found

    @property
    def formats(self) -> dict[str, Range]:
        return {"fp8": _limits(self.fp8), "fp16": FP16, "bf16": _limits(torch.bfloat16)}


SIDES = (Side("activations", torch.float8_e4m3fn), Side("gradients", torch.float8_e5m2))


def _magnitudes(layers: Sequence[Layer]) -> Axis:
    """Powers of ten that cover the layers and fp16. bf16's 79 decades would leave no room for either."""
    spans = [FP16, *(span for side in SIDES for span in map(side.of, layers) if span)]
    low = math.floor(math.log10(min(span.low for span in spans))) - 1
    high = math.ceil(math.log10(max(span.high for span in spans))) + 1
    return Axis.powers("magnitude", low, high)


def _summary(layers: Sequence[Layer], side: Side) -> str:
    spans = [span for span in map(side.of, layers) if span]
    above = sum(span.high > FP16.high for span in spans)
    below = sum(span.low < FP16.low for span in spans)
    return f"Of {len(spans):,} layers, {above:,} reach above fp16's range and {below:,} below it."


def _overview(layers: Sequence[Layer], side: Side, up: Axis) -> Markup:
    count = len(layers)
    ticks = {tick - 0.5: text for tick, text in Axis.around("", [0, count], whole=True).ticks.items() if tick > 0}
    frame = Frame(Axis("layer, in the order of running", 0, count * (1 + _GUTTER), ticks), up, width=580)
    pitch = frame.x(1) - LEFT
    width = min(0.7 * pitch, 14) if pitch > 3 else max(pitch, 1.1)  # Under a pixel, a bar can vanish.

    def column(kind: str, x: float, width: float, span: Range, *content: Markup) -> Markup:
        top = frame.y(math.log10(span.high))
        bottom = frame.y(math.log10(span.low))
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


def _listing(layers: Sequence[Layer], axis: Axis) -> Markup:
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
    start = axis.share(math.log10(span.low))
    end = axis.share(math.log10(span.high))
    return tag(f"rect.{kind}", x=f"{start:.1%}", width=f"{max(end - start, 0.006):.1%}", **place)


def _percent(axis: Axis, power: float) -> str:
    return f"{axis.share(power):.1%}"
