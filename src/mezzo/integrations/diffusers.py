"""Keeping a diffusers pipeline's own arithmetic in fp32, around models that carry a policy.

A pipeline gives its latents, timesteps and embeddings the `dtype` of one of its models. So while a prepared pipeline
runs, its models answer it with the dtype that they take and return, fp32, however their weights are stored.
"""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn

from mezzo._torch.modules import uncompiled
from mezzo._torch.shared_setting import SharedSetting
from mezzo.distributed.layout import Blocks
from mezzo.distributed.placing import Placement
from mezzo.engine.layers import is_prepared, widen_inputs
from mezzo.engine.region import active_key, outside_regions
from mezzo.kernels.operands import HALF

_running: ContextVar[frozenset[nn.Module]] = ContextVar("running", default=frozenset())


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
        with ExitStack() as stack:
            stack.callback(_running.reset, _running.set(_running.get() | modules))
            for cls in set(map(_dtype_owner, set(map(type, modules)))) - {None}:
                stack.enter_context(_dtype_property(cls).held(None))
            # Some schedulers blend their steps with matmuls, which the caller's region would round.
            stack.enter_context(outside_regions())
            args, kwargs = widen_inputs(args, kwargs)
            return base.__call__(pipeline, *args, **kwargs)

    def reduce(pipeline: Any) -> tuple[Any, ...]:
        return _blank, (base,), vars(pipeline)

    names = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    return type(base.__name__, (base,), {**names, "__call__": call, "__reduce__": reduce, "_mezzo_base": base})


def _blank(base: type) -> object:
    """Pickle would find the base under the subclass's name."""
    return object.__new__(_subclass(base))


def _dtype_owner(kind: type) -> type | None:
    """The class that gives this kind of module its `dtype` property, if it has one."""
    return next((cls for cls in kind.__mro__ if isinstance(vars(cls).get("dtype"), property)), None)


@functools.cache
def _dtype_property(cls: Any) -> SharedSetting[None]:
    """A property cannot be shadowed on an instance, so it is replaced on the class while any pipeline runs."""
    original = vars(cls)["dtype"]
    read = original.fget

    def dtype(model: nn.Module) -> Any:
        stored = read(model)
        # The model's own code runs in a region, and is told what it would be told without a pipeline.
        asked_by_pipeline = active_key() is None and model in _running.get()
        return torch.float32 if asked_by_pipeline and stored in HALF else stored

    replacement = original.getter(dtype)

    def install(_: None) -> Callable[[], None]:
        cls.dtype = replacement
        return lambda: setattr(cls, "dtype", original)

    return SharedSetting(install)
