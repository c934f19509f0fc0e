"""A recipe as the model and loss of a memory prediction."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mezzo import predict_memory
from mezzo.recipes import find_recipe
from mezzo.recipes.config import given_settings


def size(
    name: str, config: Path | None, flags: Mapping[str, Any], precisions: Sequence[str], fit: int | None, ranks: int
) -> str:
    """The memory that a new run would take in each of `precisions`, or in every preset, as a table."""
    recipe = find_recipe(name)
    settings = recipe.train_settings.for_new_run(given_settings(name, config, flags))
    blueprint = recipe.blueprint(settings)
    prediction = predict_memory(
        blueprint.build_model,
        blueprint.loss,
        batch_size=settings.batch_size,
        precision=precisions,
        accumulate=settings.accumulate,
        ema=bool(settings.ema_decay),
        fit=fit,
        strategy=settings.strategy,
        ranks=ranks,
    )
    return str(prediction)
