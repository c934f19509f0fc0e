"""HTML and SVG in which every string is text, unless `tag` made it."""

import html
from collections.abc import Iterable

from mezzo.errors import one_line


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
