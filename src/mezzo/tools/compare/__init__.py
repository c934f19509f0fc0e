"""Running one training in several presets, side by side."""

from mezzo.tools.compare.comparison import Comparison, compare

__all__ = ["Comparison", "compare"]
