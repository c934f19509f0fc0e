"""The only code that knows other libraries' classes."""

import functools
import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from mezzo.distributed import users_ddp
from mezzo.distributed.layout import Blocks
from mezzo.distributed.placing import Placement
from mezzo.engine.core import Engine
from mezzo.engine.frozen import freezing
from mezzo.engine.layers import record_in
from mezzo.errors import UsageError
from mezzo.integrations import (
    accelerate,
    accelerate_offloading,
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
from mezzo.integrations.weights import source_for

__all__ = ["find", "install", "needs_nothing", "prepare", "unwrapped"]


def prepare(
    items: Sequence[Any],
    placement: Placement,
    *,
    trained: Collection[Tensor],
    offload: bool = False,
    blocks: Blocks | None = None,
    weights: str | os.PathLike[str] | None = None,
    logits: bool | None = None,
    release_gradients: bool | None = None,
) -> None:
    """Place the models, pipelines and trainers among `items`, with what each library needs around that.

    `trained` are the parameters that optimisers hold, or will.
    """
    install()
    with trainer_releasing.choosing(items, release_gradients), _choosing_logits(items, logits):
        models = [item for item in items if isinstance(item, nn.Module)]
        source = None
        if weights:
            with placement.world.together():
                source = source_for(weights, users_ddp.unwrapped(models[0]), trained)
        _settle_frozen(items, placement.engine, trained)
        device = placement.engine.device
        home = torch.device("cpu") if offload else device
        with accelerate.preparing(models, device) as originals, lightning_modules.preparing(originals, home):
            placement.place_models(originals, offload, blocks, source)
        for item in items:
            if integration := find(item):
                integration.prepare(item, placement, offload, blocks)


def _settle_frozen(items: Sequence[Any], engine: Engine, trained: Collection[Tensor]) -> None:
    """Pipelines are for inference, and so is a trainer with nothing to train on."""
    models = [item for item in items if isinstance(item, nn.Module)]
    trained = set(trained)
    for item in items:
        integration = find(item)
        if integration is trainer:
            models.append(item.model)
            trained.update(() if item.train_dataset is None else item.model.parameters())
        elif integration is transformers:
            models.extend(transformers.models_of(item))
        elif integration is diffusers:  # It leaves alone a part that was prepared as a model of its own.
            records = {part: record_in(part) for part in diffusers.models_of(item).children()}
            models.extend(part for part, own in records.items() if not (own and own.is_model) or own.follows_pipeline)
    freezing.settle(list(map(users_ddp.unwrapped, models)), engine.policy, trained, engine.models)


@functools.cache
def install() -> None:
    """Hook each library once it is imported. The hooks leave alone a model that was never prepared."""
    transformers.install()
    accelerate_offloading.install()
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
