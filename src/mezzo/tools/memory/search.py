"""The largest batch that fits, found in a few traces since memory is close to linear in the batch size."""

from collections.abc import Callable

from mezzo.errors import UsageError
from mezzo.tools.memory.report import Footprint


def largest_batch(measure: Callable[[int], Footprint], budget: int, batch: int, footprint: Footprint) -> int:
    """Search from `batch`, which has this `footprint`. The answer and the size above it have both been traced."""
    if footprint.weights + footprint.optimizer_state + footprint.ema > budget:
        return 0
    fits, too_large = 0, None
    per_example = footprint.activations / batch
    while True:
        if footprint.peak <= budget:
            fits = batch
        else:
            too_large = batch
        if too_large == fits + 1:
            return fits
        guess = max(fits + 1, batch + int((budget - footprint.peak) // max(per_example, 1)))
        guess = guess if too_large is None else min(guess, too_large - 1)
        found = measure(guess)
        if too_large is None and guess >= 2 * batch and found.activations <= footprint.activations:
            raise UsageError(
                f"The loss takes no more memory for a batch of {guess} than of {batch}, so none is the largest. "
                "Make it build a batch of the size that it is given."
            )
        # While gradients set the peak it hardly grows, and its slope would throw the next guess far too high.
        per_example = max((found.peak - footprint.peak) / (guess - batch), found.activations / guess / 2)
        batch, footprint = guess, found
