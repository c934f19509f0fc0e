"""The factor that lifts fp16 gradients clear of underflow."""

import dataclasses
import math
from typing import Any

from mezzo.engine.optim.loaded import is_number, require

# Every scale is a power of two, so that scaling and unscaling round nothing.
INITIAL = 2.0**16
FLOOR = 2.0**-8
CEILING = 2.0**32
GROWTH_INTERVAL = 2000
# Real gradients seldom outgrow the scale by this many doublings at once; a burst of bad batches does.
BURST = 8


@dataclasses.dataclass
class LossScale:
    """Halves on an overflow, and doubles after a long run without one."""

    value: float = INITIAL
    good_steps: int = 0
    overflows_in_a_row: int = 0
    before_overflows: float = INITIAL
    recovering: bool = False

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> "LossScale":
        scale = cls(**state)
        for name, value in vars(scale).items():
            require(is_number(value), f"the loss scale's {name}", value, "a number")
        require(0 < scale.value < math.inf, "the loss scale", scale.value, "a number above 0")
        return scale

    def overflowed(self) -> None:
        if self.overflows_in_a_row == 0:
            self.before_overflows = self.value
        self.overflows_in_a_row += 1
        self.recovering = self.overflows_in_a_row >= BURST
        self.value = max(self.value / 2, FLOOR)
        self.good_steps = 0

    def succeeded(self) -> None:
        self.overflows_in_a_row = 0
        self.good_steps += 1
        # After a burst, waiting out the interval for each doubling would flush gradients to zero for an age.
        self.recovering = self.recovering and self.value < self.before_overflows
        if self.recovering or self.good_steps >= GROWTH_INTERVAL:
            self.value = min(self.value * 2, CEILING)
            self.good_steps = 0
