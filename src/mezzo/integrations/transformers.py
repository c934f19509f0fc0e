"""transformers' pipelines, `save_pretrained` and hub kernels, for prepared models.

The first two take a model's `dtype`, which is that of its first weight, for more than it is: a pipeline for the dtype
of the inputs, and `save_pretrained` for the dtype of the whole file.
"""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import nn

from mezzo._torch import hooks
from mezzo._torch.compiler import on_import
from mezzo._torch.modules import uncompiled
from mezzo.distributed.layout import Blocks
from mezzo.distributed.placing import Placement
from mezzo.engine.core import Engine
from mezzo.engine.frozen import state_dicts
from mezzo.engine.frozen.tensor import PackedWeight
from mezzo.engine.layers import record_in, replacing_forwards
from mezzo.engine.optim.weights import remainder_of
from mezzo.integrations.dtypes import answering_fp32
from mezzo.kernels.operands import HALF

_MODELS = "transformers.modeling_utils"
_PIPELINES = "transformers.pipelines.base"


def install() -> None:
    on_import(_MODELS, _hook_models)
    on_import(_PIPELINES, _hook_pipelines)


def is_pipeline(value: object) -> bool:
    return _PIPELINES in sys.modules and isinstance(value, sys.modules[_PIPELINES].Pipeline)


def models_of(pipeline: Any) -> nn.ModuleList:
    """Its model, and any that drafts tokens for it."""
    return nn.ModuleList(uncompiled(part) for part in vars(pipeline).values() if isinstance(part, nn.Module))


def prepare(pipeline: Any, placement: Placement, offload: bool, blocks: Blocks | None) -> None:
    placement.place_models(list(models_of(pipeline)), offload, blocks, None)
    pipeline.device = placement.engine.device


def _engine_of(model: object) -> Engine | None:
    """That of a transformers model, also inside a wrapper such as peft's or the compiler's."""
    if not isinstance(model, nn.Module) or _MODELS not in sys.modules:
        return None
    kind = sys.modules[_MODELS].PreTrainedModel
    record = record_in(next((module for module in model.modules() if isinstance(module, kind)), model))
    return None if record is None else record.scope.engine


def _hook_models(module: ModuleType) -> None:
    hooks.around_method(module.PreTrainedModel, "save_pretrained", _save)
    for name in ("set_use_kernels", "reset_kernels", "kernelize"):
        if hasattr(module.PreTrainedModel, name):
            hooks.around_method(module.PreTrainedModel, name, _choose_kernels)


def _choose_kernels(plain: Callable[..., Any], model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """With `kernels` installed, `train()` and `eval()` replace the `forward` of norms, experts and more."""
    with replacing_forwards(model):
        return plain(model, *args, **kwargs)


def _hook_pipelines(module: ModuleType) -> None:
    stored = module.Pipeline.dtype

    def dtype(pipeline: Any) -> Any:
        """A prepared model takes fp32, and the layer that reads pixels or audio may be kept in it."""
        found = stored.fget(pipeline)
        return torch.float32 if found in HALF and _engine_of(pipeline.model) else found

    module.Pipeline.dtype = stored.getter(dtype)
    hooks.around_method(module.Pipeline, "__init__", _build_pipeline)


def _build_pipeline(plain: Callable[..., None], pipeline: Any, /, *args: Any, **kwargs: Any) -> None:
    """By default a pipeline moves its model to the first GPU, where the policy of another device does not apply."""
    model = args[0] if args else kwargs.get("model")
    engine = _engine_of(model)
    is_placed = kwargs.get("device") is not None or getattr(model, "hf_device_map", None) is not None
    if engine is not None and not is_placed and len(args) <= 2:  # Further arguments may hold a device.
        kwargs["device"] = engine.device
    plain(pipeline, *args, **kwargs)


def _save(plain: Callable[..., Any], model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """`from_pretrained` casts every weight to the dtype in the config, so that must be the widest in the file."""
    if kwargs.get("state_dict") is None and any(map(_is_packed_on_device, model.parameters())):
        kwargs["state_dict"] = state_dicts.with_packed_on_cpu(model.state_dict())
    if record_in(model) is None or not _saves_fp32(model, kwargs.get("state_dict")):
        return plain(model, *args, **kwargs)
    with answering_fp32({model}):
        return plain(model, *args, **kwargs)


def _is_packed_on_device(weight: torch.Tensor) -> bool:
    """Saving unpacks every weight at once, and the device may have no room for that."""
    return isinstance(weight, PackedWeight) and not (weight.is_cpu or weight.is_meta)


def _saves_fp32(model: nn.Module, state_dict: dict[str, Any] | None) -> bool:
    weights = [(state_dict or {}).get(name, parameter) for name, parameter in model.named_parameters()]
    return any(weight.dtype is torch.float32 or remainder_of(weight) is not None for weight in weights)
