"""Running one training in several presets, side by side."""

from mezzo.comparing.comparison import Comparison
from mezzo.comparing.contest import compare

__all__ = ["Comparison", "compare"]
