"""What `save` and `load` are given: a path, options, and keywords of several kinds."""

import enum
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from mezzo._torch.optimizers import takes_hooks
from mezzo.checkpoint.restore import listing
from mezzo.engine import step
from mezzo.engine.names import parameter_names
from mezzo.errors import UsageError, suggest

_OPTIONS = ("trainable_only",)
PER_RANK = "per_rank"


class Kind(enum.StrEnum):
    """What a keyword holds, in the order of restoring: each kind may depend on those above it."""

    MODULE = "module"
    OPTIMIZER = "optimizer"
    OBJECT = "object"
    GENERATOR = "generator"
    VALUE = "value"

    @classmethod
    def of(cls, value: object) -> "Kind":
        if isinstance(value, nn.Module):
            return cls.MODULE
        # Wrappers that skip Optimizer.__init__ lay out their state in their own way.
        if isinstance(value, Optimizer) and takes_hooks(value):
            return cls.OPTIMIZER
        if isinstance(value, torch.Generator):
            return cls.GENERATOR
        stateful = all(callable(getattr(value, method, None)) for method in ("state_dict", "load_state_dict"))
        return cls.OBJECT if stateful and not isinstance(value, type) else cls.VALUE


def checked_folder(path: object) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "\0" in str(path):
        raise UsageError(f"A checkpoint's path must name a folder, such as 'runs/last', not {path!r:.80}.")
    return Path(path).expanduser()


def trainable_only_in(options: object) -> bool:
    if options is None:
        return False
    if not isinstance(options, Mapping):
        raise UsageError(f"options must be a dict such as {{'trainable_only': True}}, not {options!r:.80}.")
    for key, value in options.items():
        if key not in _OPTIONS:
            raise UsageError(f"Unknown option {key!r}.{suggest(str(key), _OPTIONS)} Use {listing(_OPTIONS)}.")
        if not isinstance(value, bool):
            raise UsageError(f"The option {key!r} must be True or False, not {value!r:.80}.")
    return bool(options.get("trainable_only"))


def names_in(state: Mapping[str, object], models: Sequence[nn.Module]) -> dict[Tensor, str]:
    # Prepared models come first, so that names do not depend on which keywords a call has.
    return parameter_names([*models, *(item for item in state.values() if isinstance(item, nn.Module))])


def seeing_shards(state: Mapping[str, object]) -> ExitStack:
    stack = ExitStack()
    for optimizer in dict.fromkeys(value for value in state.values() if isinstance(value, Optimizer)):
        record = step.current_record(optimizer) if takes_hooks(optimizer) else step.record_in(optimizer)
        if record is not None:
            stack.enter_context(step.localised(optimizer, record.engine))
    return stack
