"""What saving and loading need to know about PyTorch's modules, state dicts, schedulers and sparse tensors."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

# What a scheduler reads beside its constructor's arguments.
SCHEDULER_PROGRESS = frozenset({"last_epoch", "_step_count", "base_lrs", "_milestones", "T_cur", "T_i"})


def has_custom_loaded_buffer(module: nn.Module, name: str) -> bool:
    """Whether `name` is a buffer of a module that has loading code or loading hooks of its own."""
    overridden = type(module)._load_from_state_dict is not nn.Module._load_from_state_dict
    return name in module._buffers and (overridden or bool(module._load_state_dict_pre_hooks))


def is_extra_state(key: str) -> bool:
    """Whether this key of a state dict holds what `get_extra_state` returned."""
    return key.endswith("_extra_state")


def has_metadata(state: Mapping[str, Any]) -> bool:
    return hasattr(state, "_metadata")


def metadata_of(state: Mapping[str, Any]) -> Any:
    """The version of each submodule, which `state_dict` attaches to its result."""
    return getattr(state, "_metadata", {})


def with_metadata(values: Mapping[str, Any], metadata: Any) -> OrderedDict[str, Any]:
    state = OrderedDict(values)
    vars(state)["_metadata"] = metadata
    return state


def inner_schedulers(owner: object) -> Sequence[object]:
    """Those that `SequentialLR` and `ChainedScheduler` hold, or any object that lists them under the same name."""
    listed = getattr(owner, "__dict__", {}).get("_schedulers")  # A user's __getattr__ may raise anything.
    return listed if isinstance(listed, list | tuple) else ()


def uncoalesced_parts(sparse: Tensor) -> tuple[Tensor, Tensor]:
    """The indices and the values of a COO tensor as they are stored, which the public accessors refuse to give."""
    return sparse._indices(), sparse._values()
