"""What mezzo knows about a parameter, as one record that rides on it.

Modules have theirs in `layers`, and optimisers in `step`.
"""

import dataclasses
import weakref
from collections import OrderedDict
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Protocol

from torch import Tensor

from mezzo.kernels.operands import HALF

if TYPE_CHECKING:
    from mezzo.engine.core import Engine
    from mezzo.engine.optim.noise import Stream
    from mezzo.engine.optim.weights import Remainder
    from mezzo.engine.shards import Shard

RECORD = "_mezzo"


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
    narrow: Tensor | None = None
    """The parameter itself, if it trains in 16 bits."""
    is_kept_matrix: bool = False
    """Matmuls that take it run in fp32."""
    rounded_as: str | None = None
    """The glob that names it, if it was rounded to 16 bits from fp32."""
    remainder: "Remainder | None" = None
    streams: "dict[int, Stream]" = dataclasses.field(default_factory=dict)
    """The latest that have rounded its steps, by seed."""
    stepped_version: int | None = None
    """As the last of those steps left it."""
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
    """Have `engine` look after the parameter's gradient and its steps."""
    record = record_of(parameter)
    record.engine = engine
    if engine.is_lean and parameter.dtype in HALF:
        record.narrow = parameter
        narrow_records.add(record)
    else:
        record.narrow = None
        narrow_records.discard(record)
