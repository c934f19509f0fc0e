"""The settings of any text-conditioned latent model."""

import dataclasses
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from mezzo.errors import UsageError, log
from mezzo.recipes.latent.text import t5_width
from mezzo.recipes.settings import Chance, Count, OptionalName, Positive, Real, SampleSettings, Switch, TrainSettings


@dataclass(frozen=True, kw_only=True)
class LatentSettings(TrainSettings, ABC):
    text_encoder: OptionalName = None
    text_width: Count = 64
    text_length: Count = 32
    caption_dropout: Chance = 0.1
    latent_channels: Count = 4
    autoencoder_steps: Count = 500
    autoencoder_batch_size: Count = 32
    autoencoder_learning_rate: Positive = 3e-3
    kl_weight: Real = 1e-5
    sample_steps: Count = 50
    guidance: Real = 3.0
    eval_samples: Count = 200

    # It may move, since it is known by its weights.
    ADJUSTABLE: ClassVar = (*TrainSettings.ADJUSTABLE, "text_encoder")
    PATHS: ClassVar = TrainSettings.PATHS | {"text_encoder": os.path.isdir}

    @property
    @abstractmethod
    def pixel_shape(self) -> tuple[int, ...]:
        """One example's, with the three colour channels first."""

    @property
    @abstractmethod
    def latent_shape(self) -> tuple[int, ...]:
        """One example's, with `latent_channels` first."""

    @classmethod
    def for_new_run(cls, values: Mapping[str, Any]) -> Self:
        """A T5 brings its own width, and a short trial does not wait for a long autoencoder."""
        settings = cls.parse(values)
        if settings.autoencoder_batch_size * math.prod(settings.latent_shape[1:]) == 1:
            raise UsageError("A batch of one latent cell has no variance. Raise 'autoencoder_batch_size'.")
        if settings.text_encoder and "text_width" not in values:
            settings = dataclasses.replace(settings, text_width=t5_width(settings.text_encoder))
        if settings.steps < settings.autoencoder_steps and "autoencoder_steps" not in values:
            log.warning(
                "The autoencoder gets only %d steps too, and --resume adds none. Set 'autoencoder_steps' for more.",
                settings.steps,
            )
            settings = dataclasses.replace(settings, autoencoder_steps=settings.steps)
        return settings

    def for_autoencoder(self) -> TrainSettings:
        return TrainSettings(
            seed=self.seed,
            compile=self.compile,
            steps=self.autoencoder_steps,
            batch_size=self.autoencoder_batch_size,
            learning_rate=self.autoencoder_learning_rate,
            warmup_steps=self.autoencoder_steps // 20,
            min_lr_ratio=0.02,
            weight_decay=0.0,
            eval_every=self.eval_every,
            checkpoint_every=self.checkpoint_every,
        )


@dataclass(frozen=True, kw_only=True)
class LatentSampleSettings(SampleSettings):
    count: Count = 8
    steps: Count
    guidance: Real
    offload: Switch = False

    @classmethod
    def for_run(cls, trained: LatentSettings, values: Mapping[str, Any]) -> Self:
        return cls.parse({"steps": trained.sample_steps, "guidance": trained.guidance, **values})
