"""What an updater learns from steps that it had to skip: a lower loss scale, or that training is stuck."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from mezzo.engine.loss_scale import LossScale
from mezzo.errors import MezzoError

# Long enough for the loss scale to fall from its ceiling to its floor, and for a burst of bad data to pass.
SKIP_LIMIT = 100


@dataclasses.dataclass
class Skips:
    loss_scale: LossScale | None
    in_a_row: int = 0

    @property
    def scale(self) -> float:
        return 1.0 if self.loss_scale is None else self.loss_scale.value

    def count_success(self) -> None:
        self.in_a_row = 0
        if self.loss_scale is not None:
            self.loss_scale.succeeded()

    def count_skip(self, faulty: Iterator[str], scale_to_blame: bool) -> None:
        """`faulty` names the parameters with a non-finite gradient. It is read only for the error."""
        if self.loss_scale is not None and scale_to_blame:
            self.loss_scale.overflowed()
        self.in_a_row += 1
        if self.in_a_row < SKIP_LIMIT:
            return
        self.in_a_row = 0
        first = next(faulty, None)
        culprit = "Their norm overflows fp32" if first is None else f"The first parameter with one is {first}"
        stage = "The loss is finite, so look at backward" if scale_to_blame else "The loss is not finite either"
        advice = "use bf16, or keep the layer that overflows in fp32" if self.loss_scale else "lower the learning rate"
        raise MezzoError(
            f"{SKIP_LIMIT} steps in a row were skipped for non-finite gradients. {culprit}. "
            f"{stage}: check the data for NaN, or {advice}."
        )

    def state_dict(self) -> dict[str, Any]:
        loss_scale = None if self.loss_scale is None else dataclasses.asdict(self.loss_scale)
        return {"loss_scale": loss_scale, "skips_in_a_row": self.in_a_row}

    def restored(self, state: dict[str, Any]) -> "Skips":
        """The saved state under this precision, which may scale the loss where the saved one did not."""
        loss_scale = self.loss_scale and LossScale.from_state_dict(state["loss_scale"] or {})
        return Skips(loss_scale, int(state["skips_in_a_row"]))
