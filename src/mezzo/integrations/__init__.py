"""The only code that knows other libraries' classes."""

import functools
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch
from torch import nn

from mezzo.distributed.layout import Blocks
from mezzo.distributed.placing import Placement
from mezzo.errors import UsageError
from mezzo.integrations import (
    accelerate,
    diffusers,
    lightning_modules,
    logits,
    peft,
    trainer,
    trainer_logits,
    trainer_releasing,
    transformers,
)
from mezzo.integrations.accelerate import needs_nothing, unwrapped

__all__ = ["find", "needs_nothing", "prepare", "unwrapped"]


def prepare(
    items: Sequence[Any],
    placement: Placement,
    *,
    offload: bool,
    blocks: Blocks | None,
    weights: str | os.PathLike[str] | None,
    logits: bool | None,
    release_gradients: bool | None,
) -> None:
    """Place the models, pipelines and trainers among `items`, with what each library needs around that."""
    _install()
    with trainer_releasing.choosing(items, release_gradients), _choosing_logits(items, logits):
        models = [item for item in items if isinstance(item, nn.Module)]
        device = placement.engine.device
        home = torch.device("cpu") if offload else device
        with accelerate.preparing(models, device) as originals, lightning_modules.preparing(originals, home):
            placement.place_models(originals, offload, blocks, weights)
        for item in items:
            if integration := find(item):
                integration.prepare(item, placement, offload, blocks)


@functools.cache
def _install() -> None:
    """Hook each library once it is imported. The hooks leave alone a model that was never prepared."""
    transformers.install()
    peft.install()
    trainer.install()
    trainer_logits.install()


def find(item: object) -> ModuleType | None:
    """The module whose `prepare` takes this object. A plain module needs none."""
    if isinstance(item, nn.Module):
        return None
    if trainer.is_trainer(item):
        return trainer
    if transformers.is_pipeline(item):
        return transformers
    return diffusers if diffusers.is_pipeline(item) else None


@contextmanager
def _choosing_logits(items: Sequence[Any], wanted: bool | None) -> Iterator[None]:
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
