"""What every part of a run shares: what was asked for, what has been changed, and where each thread stands."""

import dataclasses
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mezzo._torch.tensors import has_storage, is_func_wrapper
from mezzo.engine import region
from mezzo.engine.core import Engine
from mezzo.engine.records import RECORD
from mezzo.kernels.operands import HALF
from mezzo.policy import Policy
from mezzo.tools.run.changes import Changes


class Position(threading.local):
    in_model = False


@dataclasses.dataclass(eq=False)
class Run:
    device: torch.device
    engine: Engine | None
    """None lets the script's own choices stand."""
    changes: Changes = dataclasses.field(default_factory=Changes)
    position: Position = dataclasses.field(default_factory=Position)
    has_optimizer: bool = False
    has_runtime: bool = False
    """The script has made a `mezzo.Runtime`, which applies the policy from then on."""

    @property
    def policy(self) -> Policy | None:
        return None if self.engine is None else self.engine.policy

    @property
    def redirects(self) -> bool:
        return self.device.type != "cuda"

    @property
    def overriding(self) -> Policy | None:
        return None if self.has_runtime else self.policy

    @property
    def lowers(self) -> bool:
        return self.overriding is not None and self.overriding.compute in HALF

    @property
    def is_as_written(self) -> bool:
        """Whether no policy lowers the arithmetic here, as in an optimiser's step or beneath `call_as_written`."""
        rules = region.active_key()
        return rules is None or rules[1] is None

    def call_as_written(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with region.outside_regions() if self.engine is None else region.as_written(self.engine):
            return function(*args, **kwargs)


@dataclasses.dataclass
class StorageRecord:
    """What a run knows about a tensor's memory. Its views share it, and no checkpoint stores it."""

    is_on_device: bool | None = None
    """The side that it was last put on, if any."""
    is_lean_weight: bool = False
    """It trains in 16 bits."""


def storage_record(holder: Tensor | torch.UntypedStorage) -> StorageRecord:
    """For a tensor with no memory of its own, one that nobody keeps."""
    if isinstance(holder, Tensor) and not is_plain(holder):
        return StorageRecord()
    storage = holder.untyped_storage() if isinstance(holder, Tensor) else holder
    record: StorageRecord = vars(storage).setdefault(RECORD, StorageRecord())
    return record


def is_plain(tensor: Tensor) -> bool:
    return (
        not torch.compiler.is_compiling()
        and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
        and tensor.layout is torch.strided
        and not is_func_wrapper(tensor)
        and has_storage(tensor)
    )
