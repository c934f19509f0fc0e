"""Running one training in several presets, side by side."""

from mezzo.tools.compare.comparison import Comparison
from mezzo.tools.compare.contest import compare

__all__ = ["Comparison", "compare"]
