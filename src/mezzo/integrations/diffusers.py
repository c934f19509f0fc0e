"""Keeping a diffusers pipeline's own arithmetic in fp32, around models that carry a policy.

A pipeline gives its latents, timesteps and embeddings the `dtype` of one of its models. So while a prepared pipeline
runs, its models answer it with the dtype that they take and return, fp32, however their weights are stored.
"""

import functools
from typing import Any

from torch import nn

from mezzo._torch.modules import uncompiled
from mezzo.distributed.layout import Blocks
from mezzo.distributed.placing import Placement
from mezzo.engine.layers import is_prepared, widen_inputs
from mezzo.integrations.dtypes import answering_fp32


def is_pipeline(value: object) -> bool:
    return callable(value) and not isinstance(value, nn.Module) and isinstance(getattr(value, "components", None), dict)


def models_of(pipeline: Any) -> nn.Module:
    """A module that holds the pipeline's models under their names in it, and without `torch.compile`'s wrappers."""
    models = nn.Module()
    for name, part in pipeline.components.items():
        if isinstance(part, nn.Module):
            models.add_module(name, uncompiled(part))
    return models


def prepare(pipeline: Any, placement: Placement, offload: bool, blocks: Blocks | None) -> None:
    models = models_of(pipeline)
    configs = {name: getattr(model, "config", None) for name, model in models.named_children()}
    # An autoencoder says so if its activations overflow fp16.
    in_fp32 = [name for name, config in configs.items() if getattr(config, "force_upcast", False)]
    placement.place_parts(models, in_fp32, offload, blocks)
    # Python looks for `__call__` on the class alone, so the pipeline moves to a subclass of the same name.
    kind: type = type(pipeline)
    pipeline.__class__ = _subclass(vars(kind).get("_mezzo_base", kind))


@functools.cache
def _subclass(base: type) -> type:
    @functools.wraps(base.__call__)
    def call(pipeline: Any, /, *args: Any, **kwargs: Any) -> Any:
        models = models_of(pipeline)
        modules = {module for model in filter(is_prepared, models.children()) for module in model.modules()}
        # That also leaves the caller's region, which would round the matmuls that some schedulers blend steps with.
        with answering_fp32(modules):
            args, kwargs = widen_inputs(args, kwargs)
            return base.__call__(pipeline, *args, **kwargs)

    def reduce(pipeline: Any) -> tuple[Any, ...]:
        return _blank, (base,), vars(pipeline)

    names = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    return type(base.__name__, (base,), {**names, "__call__": call, "__reduce__": reduce, "_mezzo_base": base})


def _blank(base: type) -> object:
    """Pickle would find the base under the subclass's name."""
    return object.__new__(_subclass(base))
