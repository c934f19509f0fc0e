"""The `gpt` recipe's own settings. The defaults train a small character model on two CPU cores."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from mezzo.errors import UsageError
from mezzo.recipes.gpt.model import read_gpt2_shape
from mezzo.recipes.settings import Chance, Count, OptionalName, Real, SampleSettings, TrainSettings, Whole, check_heads

FINE_TUNING_RATE = 5e-5


@dataclass(frozen=True, kw_only=True)
class GPTSettings(TrainSettings):
    layers: Count = 4
    heads: Count = 4
    width: Count = 128
    context: Count = 64
    dropout: Chance = 0.0
    pretrained: OptionalName = None
    tokenizer: OptionalName = None
    eval_tokens: Count = 1_000_000

    PATHS: ClassVar = TrainSettings.PATHS | {"pretrained": os.path.isdir, "tokenizer": os.path.isdir}

    def __post_init__(self) -> None:
        super().__post_init__()
        check_heads(self.width, self.heads)

    @classmethod
    def for_new_run(cls, values: Mapping[str, Any]) -> Self:
        """A pretrained model brings its own shape, and a rate low enough to keep what it knows."""
        source = cls(pretrained=values.get("pretrained")).pretrained
        if source is None:
            return cls.parse(values)
        shape = read_gpt2_shape(source)
        positions = shape.pop("context")
        for name, size in shape.items():
            if values.get(name, size) != size:
                raise UsageError(f"{source} has {name} = {size}, not {values[name]!r}. Leave {name!r} out.")
        implied = {**shape, "context": min(cls.context, positions), "learning_rate": FINE_TUNING_RATE}
        settings = cls.parse({**implied, **values})
        if settings.context > positions:
            raise UsageError(f"{source} has only {positions} positions. Set 'context' to that or less.")
        return settings


@dataclass(frozen=True, kw_only=True)
class GPTSampleSettings(SampleSettings):
    tokens: Count = 500
    temperature: Real = 0.8
    top_k: Whole = 200
