import json
import math
import re
from html.parser import HTMLParser

from mezzo.tools.compare.results import Layer, Range, Run, Status
from tests.tools.compare.support import comparison, finished

NAME = '"><script>alert(1)</script>\x1b[2J\n\u202e\udc80'
SHOWN = '"><script>alert(1)</script>\\x1b[2J\\n\\u202e\\udc80'


class Page(HTMLParser):
    def __init__(self, result, path):
        super().__init__()
        self.elements = []
        self.texts = []
        result.save(path / "page.HTML")
        self.source = (path / "page.HTML").read_text("utf-8")
        self.feed(self.source)

    def handle_starttag(self, name, attributes):
        self.elements.append((name, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)

    def spans(self, kind):
        """From left to right, in percent, for the bars of the list of layers."""
        bars = [bar for name, bar in self.elements if name == "rect" and bar["class"] == kind and "%" in bar["x"]]
        return [(float(bar["x"][:-1]), float(bar["x"][:-1]) + float(bar["width"][:-1])) for bar in bars]


def test_names_stay_text_and_nothing_is_fetched(tmp_path):
    diverged = Run(seed=0, status=Status.DIVERGED, detail=NAME, losses=[9.0, 1e300, math.nan])
    result = comparison({"fp16": diverged}, finished(2.0, layers=[Layer(NAME, Range(1, 2))]), title=NAME)
    page = Page(result, tmp_path)
    assert "script" not in dict(page.elements)
    assert page.texts.count(SHOWN) == 4
    assert ("td", {"class": "name", "title": SHOWN}) in page.elements
    assert not re.search(r"https?:|src=|href=|url\(|@import|\bnan\b", page.source)
    assert str(result).count(SHOWN) == 2
    result.save(tmp_path / "result.json")
    assert json.loads((tmp_path / "result.json").read_text())["presets"][1]["losses"] == [9.0, 1e300, None]


def test_a_curve_goes_on_past_a_step_with_no_finite_loss(tmp_path):
    page = Page(comparison({"fp16": Run(seed=0, losses=[math.inf, 5.0, 4.0, 3.0, 2.0])}), tmp_path)
    lines = [line["points"].split() for name, line in page.elements if name == "polyline"]
    assert lines[1] == lines[0][1:]


def test_what_fp16_cannot_hold_is_drawn_outside_its_limits(tmp_path):
    layers = [Layer("safe", Range(1e-3, 10), Range(1e-6, 1)), Layer("wild", Range(1, 1e7), Range(1e-12, 1e-4))]
    page = Page(comparison({}, finished(2.0, layers=layers)), tmp_path)
    (over,) = page.spans("over")
    (under,) = page.spans("under")
    fp16 = page.spans("zone fp16")[0]
    assert math.isclose(under[1], fp16[0], abs_tol=0.2)
    assert math.isclose(over[0], fp16[1], abs_tol=0.2)
    decades = (over[1] - under[0]) / (fp16[1] - fp16[0]) * math.log10(65504 / 2**-24)
    assert math.isclose(decades, 19, abs_tol=0.1)
    assert "Of 2 layers, 1 reach above fp16's range and 0 below it." in page.texts
