"""The `unet` recipe's own settings. The defaults learn to draw coloured digits on two CPU cores."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, ClassVar

from torch import Tensor

from mezzo.errors import UsageError, log
from mezzo.recipes.latent.settings import LatentSampleSettings, LatentSettings
from mezzo.recipes.settings import Chance, Count, Positive, Real, Rule, Switch, check_heads, is_between, whole_number
from mezzo.sampling import ddim, plms

SAMPLERS: dict[str, Callable[..., Tensor]] = {"ddim": ddim, "plms": plms}
TIMESTEPS = 1000
SIZE_LIMIT = 4096
FEWEST_PLMS_STEPS = 15


def _is_list(value: object, least: int) -> bool:
    return isinstance(value, tuple) and all(is_between(entry, least, 2**16) for entry in value)


Side = Annotated[int, whole_number(8, SIZE_LIMIT)]
Steps = Annotated[int, whole_number(1, TIMESTEPS)]
Sizes = Annotated[
    tuple[int, ...],
    Rule("a list of 1 to 8 whole numbers from 1 to 65536", lambda value: _is_list(value, 1) and 1 <= len(value) <= 8),
]
Levels = Annotated[tuple[int, ...], Rule("a list of levels, like [0, 1]", lambda value: _is_list(value, 0))]
Sampler = Annotated[str, Rule(" or ".join(SAMPLERS), lambda value: value in list(SAMPLERS))]


@dataclass(frozen=True, kw_only=True)
class UNetSettings(LatentSettings):
    image_size: Side = 32
    autoencoder_widths: Sizes = (16, 32)
    width: Count = 32
    multipliers: Sizes = (1, 2)
    blocks: Count = 1
    heads: Count = 2
    attention_levels: Levels = (1,)
    checkpointing: Switch = False

    steps: Count = 1000
    batch_size: Count = 32
    learning_rate: Positive = 3e-3
    weight_decay: Real = 0.01
    ema_decay: Chance = 0.9999
    sample_steps: Steps = 25

    ADJUSTABLE: ClassVar = (*LatentSettings.ADJUSTABLE, "checkpointing")

    def __post_init__(self) -> None:
        super().__post_init__()
        levels = len(self.multipliers)
        shrinkage = 2 ** (len(self.autoencoder_widths) + levels - 1)
        if self.image_size % shrinkage:
            raise UsageError(
                f"'image_size' ({self.image_size}) must be a multiple of {shrinkage}, since each of "
                "'autoencoder_widths' halves it, and so does each of 'multipliers' after the first."
            )
        if self.width < 4:
            raise UsageError(f"'width' ({self.width}) must be 4 or more.")
        check_heads(self.width, self.heads)
        if max(self.attention_levels, default=0) >= levels:
            raise UsageError(
                f"'attention_levels' has {max(self.attention_levels)}, but the levels of 'multipliers' "
                f"run from 0 to {levels - 1}. List only those."
            )

    @property
    def pixel_shape(self) -> tuple[int, ...]:
        return 3, self.image_size, self.image_size

    @property
    def latent_shape(self) -> tuple[int, ...]:
        side = self.image_size >> len(self.autoencoder_widths)
        return self.latent_channels, side, side


@dataclass(frozen=True, kw_only=True)
class UNetSampleSettings(LatentSampleSettings):
    steps: Steps
    sampler: Sampler = "ddim"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.sampler == "plms" and self.steps < FEWEST_PLMS_STEPS:
            log.warning("PLMS extrapolates, and overshoots in under %d steps. Use more, or ddim.", FEWEST_PLMS_STEPS)
