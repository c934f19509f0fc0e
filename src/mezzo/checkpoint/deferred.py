"""Stored tensors that are read only once it is known whether this rank needs all of one, or some rows."""

import dataclasses
from collections.abc import Callable
from typing import Any

from torch import Tensor

from mezzo._torch.tensors import dtensor_like
from mezzo.checkpoint.tensor_files import Reader
from mezzo.engine.shards import is_spread, own_rows


@dataclasses.dataclass(frozen=True)
class Deferred:
    reader: Reader
    name: str
    fetch: Callable[[str], Tensor]

    def like(self, live: Any) -> Tensor:
        """Sharded as `live` is, if that is a sharded tensor of the same shape, and otherwise whole."""
        if is_spread(live) and self.reader.shape(self.name) == list(live.shape):
            return dtensor_like(live, self.reader.rows(self.name, own_rows(live)))
        return self.fetch(self.name)


def resolve(saved: Any, live: object) -> Any:
    """Read each deferred tensor in `saved` to fit what is at the same place in `live`."""
    if isinstance(saved, Deferred):
        return saved.like(live)
    if isinstance(saved, dict):
        for key, value in saved.items():
            saved[key] = resolve(value, live.get(key) if isinstance(live, dict) else None)
    elif type(saved) in (list, tuple):
        partners = [*(live if isinstance(live, (list, tuple)) else ()), *[None] * len(saved)]
        return type(saved)(map(resolve, saved, partners))
    return saved
