"""A module's own tables, which PyTorch's public iterators copy, filter or walk too slowly for every step."""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

parameter_table: Callable[[nn.Module], dict[str, Any]] = operator.attrgetter("_parameters")
buffer_table: Callable[[nn.Module], dict[str, Any]] = operator.attrgetter("_buffers")
child_table: Callable[[nn.Module], dict[str, Any]] = operator.attrgetter("_modules")
unsaved_buffers: Callable[[nn.Module], set[str]] = operator.attrgetter("_non_persistent_buffers_set")

COMPILED_CHILD = "_orig_mod"
"""The name under which `torch.compile`'s wrapper holds the user's module."""
CONVOLUTION = nn.modules.conv._ConvNd
BATCH_NORM = nn.modules.batchnorm._BatchNorm
DROPOUT = nn.modules.dropout._DropoutNd
MODULE_TABLES = ("_parameters", "_buffers", "_modules")
"""The keys of a module's `__dict__` under which its registered attributes lie."""


def uncompiled(module: nn.Module) -> nn.Module:
    """The module inside `torch.compile`'s wrapper, or any other as it is."""
    inner: nn.Module = child_table(module).get(COMPILED_CHILD, module)
    return inner


def is_initialised(module: nn.Module) -> bool:
    return "_modules" in vars(module)


def convert_tensors(module: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    """What `to`, `cuda` and `half` do, with any function of a tensor."""
    module._apply(convert)


def intercept_conversions(module: nn.Module, replacement: Callable[..., nn.Module]) -> None:
    """Have `to`, `cuda` and `half` call `replacement(convert)` and change nothing."""
    vars(module)["_apply"] = replacement


def has_load_pre_hook(module: nn.Module, hook: Callable[..., Any]) -> bool:
    return any(getattr(wrapper, "hook", None) is hook for wrapper in module._load_state_dict_pre_hooks.values())


def has_save_hook(module: nn.Module, hook: Callable[..., Any]) -> bool:
    return hook in module._state_dict_hooks.values()


def without_state_dict_hooks(state: dict[str, Any], home: str) -> dict[str, Any]:
    """A module's pickled state, less the hooks on saving and loading that the Python module `home` defines."""
    kept = dict(state)
    for name in state.keys() & {"_state_dict_hooks", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"}:
        kept[name] = state[name].copy()
        for key, hook in state[name].items():
            if getattr(getattr(hook, "hook", hook), "__module__", None) == home:
                del kept[name][key]
    return kept


def own_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Its own parameters and buffers, under every name that they have."""
    members = {**module._parameters, **module._buffers}
    return {name: tensor for name, tensor in members.items() if tensor is not None}


def own_children(module: nn.Module) -> dict[str, nn.Module]:
    """Unlike `named_children`, this lists a shared child under every name that it has."""
    return {name: child for name, child in module._modules.items() if child is not None}


def drop_parameters(module: nn.Module) -> None:
    module._parameters.clear()


def stop_watching_weights(model: nn.Module) -> list[nn.RNNBase]:
    """Recurrent layers do so through weak references, which would forbid a change of device. A move renews them."""
    recurrent = [module for module in model.modules() if isinstance(module, nn.RNNBase)]
    for module in recurrent:
        module._flat_weight_refs = []
    return recurrent


@contextmanager
def replacing_values(model: nn.Module) -> Iterator[None]:
    recurrent = stop_watching_weights(model)
    try:
        yield
    finally:
        for module in recurrent:
            module._init_flat_weights()


def never_flatten(model: nn.Module) -> None:
    """On a GPU, a recurrent layer moves its weights into one buffer for cuDNN whenever they have been replaced."""
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            vars(module)["flatten_parameters"] = _leave_in_place


def _leave_in_place() -> None:
    pass
