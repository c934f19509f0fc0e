"""The page's sections, in order."""

from importlib import resources

from mezzo.tools.compare import table
from mezzo.tools.compare.page import charts, layers
from mezzo.tools.compare.page.markup import Content, Markup, tag
from mezzo.tools.compare.verdict import Row, Verdict

_META = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
)


def render(verdict: Verdict, title: str, device: str) -> str:
    style = Markup((resources.files("mezzo.tools.compare.page") / "style.css").read_text("utf-8"))
    head = tag("head", _META, tag("title", f"{title}: precisions compared"), tag("style", style))
    body = tag(
        "main",
        tag("h1", title, tag("small", f"Precisions compared over {table.extent(verdict, device)}")),
        tag(
            "div.card.advice" if verdict.best else "div.card.advice.none",
            tag("strong", f"Recommended: {verdict.best.label}" if verdict.best else "No recommendation"),
            tag("p", verdict.reason),
        ),
        _table(verdict),
        tag("p.note", table.yardstick(verdict), " A final loss is the mean over the last fifth of the steps."),
        _presets(verdict),
        _ranges(verdict),
    )
    return f"<!doctype html>\n{tag('html', head, tag('body', body), lang='en')}\n"


def _table(verdict: Verdict) -> Markup:
    head = tag("thead", tag("tr", (tag("th", heading) for heading in table.HEADINGS)))
    return tag("div.card.wide", tag("table.presets", head, tag("tbody", (_row(row, verdict) for row in verdict.rows))))


def _row(row: Row, verdict: Verdict) -> Markup:
    if row.run.finished:
        mood = "" if row is verdict.rows[0] else {True: ".good", False: ".doubt", None: ""}[row.within_spread]
        figures: Content = (tag("td", cell) for cell in table.cells(row, verdict))
        badges = [tag(f"span.badge{mood}", table.standing(row, verdict))]
        badges += [tag("span.badge", remark) for remark in table.remarks(row)]
    else:
        figures = tag("td.detail", table.shortened(row.run.detail, 300), colspan=5)
        badges = [tag("span.badge.bad", row.run.status)]
    return tag("tr.best" if row is verdict.best else "tr", tag("th", _key(row, verdict)), figures, tag("td", badges))


def _presets(verdict: Verdict) -> Content:
    keys = [_key(row, verdict) for row in verdict.rows if row.run.losses]
    window = charts.steps_a_point(verdict)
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
                "Up and left is better. Hollow: outside the spread.",
                charts.speed_and_memory(verdict),
            ),
        ),
    )


def _ranges(verdict: Verdict) -> Content:
    row = next((row for row in verdict.rows if row.run.layers), None)
    if row is None:
        return ()
    seen = row.run.layers
    axis = layers.magnitudes(seen)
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
            (
                _figure(side.field.capitalize(), layers.summary(seen, side), layers.overview(seen, side, axis))
                for side in layers.SIDES
            ),
        ),
        layers.listing(seen, axis),
    )


def _figure(title: str, caption: str, chart: Markup) -> Markup:
    return tag("figure.card", tag("figcaption", tag("strong", title), caption), chart)


def _key(row: Row, verdict: Verdict) -> Markup:
    return tag(f"span.key.{charts.colour(row, verdict)}", table.shortened(row.label, 40), title=str(row.policy))
