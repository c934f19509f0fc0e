"""The only code that knows other libraries' classes."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from torch import nn

from mezzo.errors import UsageError
from mezzo.integrations import diffusers, logits, peft, trainer, trainer_logits, transformers


@functools.cache
def install() -> None:
    """Hook each library once it is imported. The hooks leave alone a model that was never prepared."""
    transformers.install()
    peft.install()
    trainer.install()
    trainer_logits.install()


def declare_optimizers() -> None:
    """Tell the engine which of these libraries' optimisers can be stepped a few parameters at a time."""
    transformers.declare_optimizers()


def find(item: object) -> ModuleType | None:
    """The module whose `prepare` takes this object."""
    if trainer.is_trainer(item):
        return trainer
    if transformers.is_pipeline(item):
        return transformers
    return diffusers if diffusers.is_pipeline(item) else None


@contextmanager
def choosing_logits(items: Sequence[Any], wanted: bool | None) -> Iterator[None]:
    """Around the preparing of these objects. With None, each model stays as it is."""
    trainers = list(filter(trainer.is_trainer, items))
    models = [item for item in items if isinstance(item, nn.Module)] + [each.model for each in trainers]
    if wanted is None or wanted:
        yield
        for model in models if wanted else ():
            logits.restore(model)
        return
    if not models:
        raise UsageError("logits=False is for a transformers model or a trainer. Give rt.prepare one of those.")
    for each in trainers:
        trainer_logits.check(each)
    with logits.dropping(models):
        yield
