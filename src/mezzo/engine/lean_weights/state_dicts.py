"""A module's `state_dict` and `load_state_dict`, with every bit of the weights that have a remainder."""

from typing import Any

import torch
from torch import Tensor, nn

from mezzo._torch import tagging
from mezzo._torch.modules import has_load_pre_hook, has_save_hook
from mezzo.engine.lean_weights.arithmetic import is_lean
from mezzo.engine.optim import sharing, weights
from mezzo.engine.records import has_own_memory, peek

# In a module's metadata: the weights that had a remainder though their preset gives none. A resumed run needs them.
_PENDING = "remainders"
# Likewise, those that trained with one. A run that unfreezes as it goes loads them while they are frozen again.
_TRAINED = "trained_remainders"


def hook_into(module: nn.Module) -> None:
    if not has_save_hook(module, save):
        module.register_state_dict_post_hook(save)
    if not has_load_pre_hook(module, load):
        module.register_load_state_dict_pre_hook(load)
        module.register_load_state_dict_post_hook(after_load)


def save(module: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any]) -> None:
    for name, weight in module.named_parameters(recurse=False, remove_duplicate=False):
        value = state.get(prefix + name)
        if value is weight or not isinstance(value, Tensor) or not is_lean(weight):
            continue
        engine = peek(weight).engine
        has_remainder = weights.remainder_of(weight) is not None
        if has_remainder and engine is not None:
            is_presets = engine.policy.remainder and weight.requires_grad
            metadata.setdefault(_TRAINED if is_presets else _PENDING, []).append(name)
        if tagging.is_suspended() or not sharing.shares_memory(value, weight):
            continue
        if has_remainder:
            value = state[prefix + name] = weights.export(weight)
        if tagging.is_ignoring():  # As with `.data`, what follows is the user's arithmetic even in `forward`.
            tagging.tag(value, always=True)


def load(module: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: Any) -> None:
    if metadata.get("assign_to_params_buffers"):
        return
    for name, weight in module.named_parameters(recurse=False, remove_duplicate=False):
        value = state.get(prefix + name)
        record = peek(weight)
        if weight.dtype is not torch.bfloat16 or record.narrow is None:
            continue
        is_split = record.engine is not None and record.engine.policy.remainder
        if name in metadata.get(_PENDING, ()) or (is_split and name in metadata.get(_TRAINED, ())):
            weights.remainder_or_zeros(weight)
        if record.shard is None and isinstance(value, Tensor) and has_own_memory(value) and value.shape == weight.shape:
            value = weights.best(value)
            weights.make_room_for(weight, value, is_overwrite=True)
            weights.write(weight, value)
            state[prefix + name] = weight.detach()  # PyTorch would break ties the other way.


def after_load(module: nn.Module, mismatches: Any) -> None:
    """PyTorch has copied each weight onto itself, which is no write of the model's."""
    for weight in module.parameters(recurse=False):
        narrow = peek(weight).narrow
        if narrow is not None:
            weights.mark_written(narrow)
