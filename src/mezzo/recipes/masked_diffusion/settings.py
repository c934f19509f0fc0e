"""The `masked-diffusion` recipe's own settings. The defaults learn 6 by 6 quizzes on two CPU cores."""

import os
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Self

from mezzo.errors import UsageError, suggest
from mezzo.recipes.masked_diffusion.quizzes import GRIDS, LARGEST_SIZE, LAST, RULES, SMALLEST_SIZE
from mezzo.recipes.settings import (
    Betas,
    Chance,
    Count,
    OptionalName,
    Positive,
    Ratio,
    Real,
    SampleSettings,
    TrainSettings,
    check_heads,
    whole_number,
)

_GRID_WORDS = [name.lower() for name in GRIDS]
MOST_QUIZZES = 10_000
GridSize = Annotated[int, whole_number(SMALLEST_SIZE, LARGEST_SIZE)]
Steps = Annotated[int, whole_number(1, 1000)]
Quizzes = Annotated[int, whole_number(1, MOST_QUIZZES)]
OptionalQuizzes = Annotated[int | None, whole_number(1, MOST_QUIZZES, optional=True)]


@dataclass(frozen=True, kw_only=True)
class QuizSettings(TrainSettings):
    steps: Count = 5000
    batch_size: Count = 16
    learning_rate: Positive = 6e-3
    min_lr_ratio: Ratio = 0.01
    betas: Betas = (0.9, 0.98)
    weight_decay: Real = 0.05
    eval_every: Count = 500
    checkpoint_every: Count = 500

    grid_size: GridSize = 6
    layers: Count = 3
    heads: Count = 4
    width: Count = 64
    prompt_noise: Chance = 0.0
    inverse_share: Ratio = 0.1
    sample_steps: Steps = 8
    eval_quizzes: Quizzes = 500

    def __post_init__(self) -> None:
        super().__post_init__()
        check_heads(self.width, self.heads)


@dataclass(frozen=True, kw_only=True)
class QuizSampleSettings(SampleSettings):
    count: OptionalQuizzes = None
    steps: Steps
    temperature: Real = 0.5
    data: OptionalName = None

    @classmethod
    def for_run(cls, trained: QuizSettings, values: Mapping[str, Any]) -> Self:
        """A prompt that is a path means the same as `data`."""
        settings = cls.parse({"steps": trained.sample_steps, **values})
        if settings.prompt and settings.data:
            raise UsageError("--prompt and --data both choose what to solve. Leave one out.")
        strangers = [word for word in settings.words if word not in RULES and word not in _GRID_WORDS]
        if not strangers:
            return settings
        if os.path.exists(os.path.expanduser(settings.prompt)):  # noqa: PTH110, PTH111  (Path's raise on odd text)
            return cls.parse({"steps": trained.sample_steps, **values, "prompt": "", "data": settings.prompt})
        raise UsageError(
            f"The prompt {reprlib.repr(settings.prompt)} is not a rule, a grid or a path that exists."
            f"{suggest(strangers[0], RULES)} Name rules ({', '.join(RULES)}), "
            f"grids to generate ({', '.join(GRIDS)}), or a file or folder of ARC tasks."
        )

    @property
    def words(self) -> list[str]:
        return self.prompt.lower().replace(",", " ").split()

    @property
    def rules(self) -> list[str]:
        return [word for word in self.words if word in RULES] or list(RULES)

    @property
    def hidden(self) -> list[int]:
        return [_GRID_WORDS.index(word) for word in self.words if word in _GRID_WORDS] or [LAST]
