"""A comparison as one HTML file, which needs no network and no script."""

from mezzo.tools.compare.page.document import render

__all__ = ["render"]
