"""The factor that lifts fp16 gradients clear of underflow."""

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor

from mezzo.engine.optim.loaded import is_number, require

# Every scale is a power of two, so that scaling and unscaling round nothing.
INITIAL = 2.0**16
FLOOR = 2.0**-8
CEILING = 2.0**32
GROWTH_INTERVAL = 2000
# Real gradients seldom outgrow the scale by this many doublings at once; a burst of bad batches does.
BURST = 8
# A repeat costs a whole pass, so it goes further down than the halving after a skipped step.
RETREAT = 16


@dataclasses.dataclass
class LossScale:
    """Halves on an overflow, and doubles after a long run without one. Checkpoints store these fields."""

    value: float = INITIAL
    good_steps: int = 0
    overflows_in_a_row: int = 0
    before_overflows: float = INITIAL
    recovering: bool = False
    has_stepped: bool = False
    """Until then, even a pass of training that overflows is repeated at a lower scale."""
    fitted: float = CEILING
    """The scale on which the latest pass that could be repeated has ended, since the last step."""
    overflow: Tensor | float = 0.0
    """Above zero if a pass since the last step overflowed. It stays on the device until that step reads it."""

    def note(self, overflow: Tensor | float) -> None:
        self.overflow = overflow + self.overflow

    def overflowed(self) -> None:
        if self.overflows_in_a_row == 0:
            self.before_overflows = self.value
        self.overflows_in_a_row += 1
        self.recovering = self.overflows_in_a_row >= BURST
        self.value = max(self.value / 2, FLOOR)
        self.good_steps = 0

    def succeeded(self) -> None:
        if not self.has_stepped:
            self.value = min(self.value, self.fitted)
        elif self.fitted < self.value:  # It may have been one large batch, so the scale only halves.
            self.value = max(self.value / 2, FLOOR)
            self.good_steps = 0
        self.fitted = CEILING
        self.has_stepped = True
        self.overflows_in_a_row = 0
        self.good_steps += 1
        # After a burst, waiting out the interval for each doubling would flush gradients to zero for an age.
        self.recovering = self.recovering and self.value < self.before_overflows
        if self.recovering or self.good_steps >= GROWTH_INTERVAL:
            self.value = min(self.value * 2, CEILING)
            self.good_steps = 0

    def state_dict(self) -> dict[str, Any]:
        return vars(self) | {"overflow": float(self.overflow)}

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        """None is the state of a precision with no scale. One with no `has_stepped` was found by skipping steps."""
        loaded = LossScale() if state is None else LossScale(**{"has_stepped": True, **state})
        for name, value in vars(loaded).items():
            require(is_number(value), f"the loss scale's {name}", value, "a number")
        for value in (loaded.value, loaded.fitted):
            require(0 < value < math.inf, "the loss scale", value, "a number above 0")
        loaded.overflow = float(torch.as_tensor(loaded.overflow))
        vars(self).update(vars(loaded))
