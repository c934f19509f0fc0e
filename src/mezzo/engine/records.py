"""What mezzo knows about a parameter, and about a lean weight's memory, as one record that rides on each.

Modules have theirs in `layers`, and optimisers in `step`.
"""

import dataclasses
import weakref
from collections import OrderedDict
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor

from mezzo._torch import tagging
from mezzo._torch.tensors import has_storage, is_dtensor, version
from mezzo.kernels.operands import HALF

if TYPE_CHECKING:
    from mezzo.engine.core import Engine
    from mezzo.engine.optim.noise import Stream
    from mezzo.engine.rules import Scope
    from mezzo.engine.shards import Shard

RECORD = "_mezzo"
_MEMORY = "_mezzo_memory"


class GradientSync(Protocol):
    """How the gradients of one model are reduced over ranks. `distributed` has the kinds."""

    @property
    def order(self) -> int:
        """Ranks must communicate in one order, which is that of preparing."""

    @property
    def is_foreign(self) -> bool:
        """The user's own DDP reduces them."""

    @property
    def is_sharded(self) -> bool:
        """Every rank takes part in every backward pass."""

    @property
    def takes_fp32_sums(self) -> bool:
        """Whether a 16-bit weight's `.grad` may be fp32 during the coming pass."""

    def around_backward(self, *, reduce: bool, overlap: bool) -> AbstractContextManager[None]:
        """Without `reduce`, the caller sees to that. With `overlap`, gradients may leave as they are completed."""

    def accumulators(self) -> list[Tensor]:
        """The tensors outside the graph whose `.grad` a pass adds to."""

    def on_any_rank(self, condition: bool) -> bool:
        """Whether it holds on any of the ranks that must repeat a pass together."""


@dataclasses.dataclass(eq=False)
class ParameterRecord:
    engine: "Engine | None" = None
    scope: "Scope | None" = None
    """That of the model which it was prepared in, and may have left since."""
    narrow: Tensor | None = None
    """The parameter itself, if it trains in 16 bits."""
    is_stray: bool = False
    """It trains through a prepared model, but is in none. Its own layer would not ignore a tag."""
    is_kept_matrix: bool = False
    """Matmuls that take it run in fp32."""
    is_for_inference: bool = False
    """It was frozen by mezzo, to be packed, and not by the user."""
    holds_adapter: bool = False
    """It was unpacked for an adapter to be merged into it, which packing would round away."""
    rounded_as: str | None = None
    """The glob that names it, if it was rounded to 16 bits from fp32."""
    version: int | None = None
    """That of a bf16 `narrow` after the last write that mezzo saw."""
    streams: "dict[int, Stream]" = dataclasses.field(default_factory=dict)
    """The latest that have rounded its steps, by seed."""
    stepped_version: int | None = None
    """As the last of those steps left it."""
    zeroed: tuple[int, int] | None = None
    """The identity and version of `narrow`'s gradient, as `zero_grad` last left it."""
    has_optimizer: bool = False
    """A step that skips on a non-finite gradient looks after it."""
    has_updater: bool = False
    """The latest optimiser to take it belongs to an updater."""
    shard: "Shard | None" = None
    sync: GradientSync | None = None
    is_on_all_ranks: bool = False
    """The ranks hold it in common, whole or in shards."""

    def __reduce__(self) -> tuple[Any, ...]:
        # A parameter is pickled with its attributes, and must still load with `weights_only=True` and without mezzo.
        return OrderedDict, ()


NO_RECORD = ParameterRecord()
"""Stands for a tensor that mezzo has never seen. It is only read."""

narrow_records: weakref.WeakSet[ParameterRecord] = weakref.WeakSet()
"""Of all parameters that train in 16 bits. A weak reference to a tensor itself would forbid `swap_tensors`."""


def peek(tensor: Tensor | None) -> ParameterRecord:
    record = getattr(tensor, RECORD, None)
    return record if type(record) is ParameterRecord else NO_RECORD


def peek_all(tensors: Iterable[Tensor | None]) -> list[ParameterRecord]:
    """As `peek` on each, without a Python call for each."""
    found = [getattr(tensor, RECORD, None) for tensor in tensors]
    return [record if type(record) is ParameterRecord else NO_RECORD for record in found]


def record_of(parameter: Tensor) -> ParameterRecord:
    """The record, to write to."""
    record = peek(parameter)
    if record is NO_RECORD:
        record = vars(parameter)[RECORD] = ParameterRecord()
    return record


def claim(parameter: Tensor, engine: "Engine") -> None:
    """Have `engine` look after the parameter's gradient and its steps, and after the user's arithmetic on it."""
    record = record_of(parameter)
    record.engine = engine
    record.version = None
    if engine.is_lean and parameter.dtype in HALF:
        record.narrow = parameter
        narrow_records.add(record)
    else:
        record.narrow = None
        narrow_records.discard(record)
    if not has_own_memory(parameter):
        return
    if parameter.dtype is engine.policy.weights is torch.bfloat16 and not record.is_stray:
        tagging.tag(parameter)
        memory = memory_of(parameter)
        memory.owners.add(record)
        memory.is_shared = len(memory.owners) > 1
        memory.engine = engine
        record.version = None if parameter.is_inference() else version(parameter)
    else:
        tagging.untag(parameter)


def claim_again(parameter: Tensor) -> None:
    """After it has been given new memory."""
    engine = peek(parameter).engine
    if engine is not None:
        claim(parameter, engine)


def has_own_memory(tensor: Tensor) -> bool:
    """Whether it is dense, has values, and is no wrapper such as a `DTensor` or a quantised weight."""
    is_plain = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__ and not torch.nn.parameter.is_lazy(tensor)
    is_dense = is_plain and tensor.layout is torch.strided and not tensor.is_nested
    return is_dense and has_storage(tensor) and not tensor.is_meta


@dataclasses.dataclass(eq=False)
class Memory:
    """Of the storage of a lean weight, which its views share. No copy of the storage has it."""

    engine: "Engine | None" = None
    owners: weakref.WeakSet[ParameterRecord] = dataclasses.field(default_factory=weakref.WeakSet)
    is_shared: bool = False
    remainder: Tensor | None = None
    """An int16 for each element of the storage."""
    writes: int = 0
    was_read: bool = False
    """The user's code has computed something from it since it was last given a new value."""
    lost_change: bool = False
    """Rounding would have lost a change that the user's arithmetic once made to it."""
    export: "weakref.ref[torch.UntypedStorage] | None" = None
    """Its fp32 copy in a state dict."""
    source: torch.UntypedStorage | None = None
    """For such a copy, the weight's storage."""
    cast_from: "weakref.ref[Memory] | None" = None
    """For the result of `weight.float()`, which on an fp32 weight would be the weight itself."""


NO_MEMORY = Memory()
"""Stands for memory that mezzo has never seen. It is only read."""


def peek_memory(tensor: Tensor) -> Memory:
    is_held = has_storage(tensor) and not (is_dtensor(tensor) or torch.nn.parameter.is_lazy(tensor))
    return getattr(tensor.untyped_storage(), _MEMORY, NO_MEMORY) if is_held else NO_MEMORY


def memories_of(weights: Iterable[Tensor]) -> list[Memory]:
    """As `peek_memory` on each dense tensor, without a Python call for each."""
    return [getattr(weight.untyped_storage(), _MEMORY, NO_MEMORY) for weight in weights]


def memory_of(tensor: Tensor) -> Memory:
    """The record, to write to."""
    memory = peek_memory(tensor)
    if memory is NO_MEMORY:
        memory = vars(tensor.untyped_storage())[_MEMORY] = Memory()
    return memory
