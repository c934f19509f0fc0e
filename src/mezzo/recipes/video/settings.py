"""The `video` recipe's own settings. The defaults learn moving digits on a CPU."""

from dataclasses import dataclass
from typing import ClassVar

from mezzo.errors import UsageError
from mezzo.recipes.latent.settings import LatentSettings
from mezzo.recipes.settings import Chance, Count, Positive, Ratio, Real, Switch


@dataclass(frozen=True, kw_only=True)
class VideoSettings(LatentSettings):
    frames: Count = 9
    frame_height: Count = 32
    frame_width: Count = 32
    embedded_clips: Count = 4096
    space_compression: Count = 4
    time_compression: Count = 4
    autoencoder_width: Count = 48
    autoencoder_layers: Count = 2
    patch: Count = 2
    layers: Count = 3
    heads: Count = 4
    width: Count = 64
    text_stream_width: Count = 32
    checkpointing: Switch = False

    steps: Count = 4500
    batch_size: Count = 16
    learning_rate: Positive = 8e-3
    min_lr_ratio: Ratio = 0.02
    eval_every: Count = 750
    caption_dropout: Chance = 0.2
    autoencoder_steps: Count = 1500
    autoencoder_batch_size: Count = 4
    autoencoder_learning_rate: Positive = 6e-3
    kl_weight: Real = 2e-3
    sample_steps: Count = 64
    guidance: Real = 6.0

    ADJUSTABLE: ClassVar = (*LatentSettings.ADJUSTABLE, "checkpointing")

    def __post_init__(self) -> None:
        super().__post_init__()
        extra = (self.frames - 1) % self.time_compression
        if extra:
            raise UsageError(
                f"'frames' ({self.frames}) must be 1 more than a multiple of 'time_compression' "
                f"({self.time_compression}), such as {self.frames - extra + self.time_compression}."
            )
        cell = self.space_compression * self.patch
        for name, size in (("frame_height", self.frame_height), ("frame_width", self.frame_width)):
            if size % cell:
                raise UsageError(f"{name!r} ({size}) must be a multiple of 'space_compression' times 'patch' ({cell}).")
        if self.width % (2 * self.heads):
            raise UsageError(
                f"'width' ({self.width}) must be a multiple of twice 'heads' ({self.heads}), "
                "since positions turn a head's channels in pairs."
            )

    @property
    def pixel_shape(self) -> tuple[int, ...]:
        return 3, self.frames, self.frame_height, self.frame_width

    @property
    def latent_shape(self) -> tuple[int, ...]:
        frames = 1 + (self.frames - 1) // self.time_compression
        space = self.space_compression
        return self.latent_channels, frames, self.frame_height // space, self.frame_width // space
