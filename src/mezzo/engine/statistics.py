"""Keeping NaN out of running statistics, which forward writes before any gradient can be checked."""

import math
import weakref
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mezzo._torch.modules import buffer_table, child_table, unsaved_buffers
from mezzo.engine.names import plain_name

# A larger buffer is a table and no statistic, and a copy of it at every step would cost real time.
_MOST_ELEMENTS = 2**24
_NORM_STARTS = {"running_mean": 0.0, "running_var": 1.0}


class Buffer(NamedTuple):
    key: str
    live: Tensor
    last_good: Tensor


class RunningStatistics:
    """The last good values of the floating buffers of an engine's models, from its first optimiser on."""

    def __init__(self, models: Iterable[nn.Module]) -> None:
        self._models = models
        self._last_good: weakref.WeakKeyDictionary[nn.Module, dict[str, Tensor]] = weakref.WeakKeyDictionary()

    def buffers(self, only_norms: bool = False) -> list[Buffer]:
        """Found anew each time, since lazy modules and `model.to` replace buffers."""
        found = {}
        for index, model in enumerate(self._models):
            if not _saves_buffers(model):
                continue
            for prefix, module in model.named_modules(prefix=str(index)):
                for name, live in buffer_table(module).items():
                    is_wanted = live is not None and (name in _NORM_STARTS or not only_norms)
                    if is_wanted and _may_be_statistic(module, name, live) and live not in found:
                        # Through `.data`, since a graph that has yet to be used may hold the buffer.
                        good = self._copy_of(module, name, live.data)
                        found[live] = Buffer(plain_name(f"{prefix}.{name}"), live.data, good)
        return list(found.values())

    def _copy_of(self, module: nn.Module, name: str, live: Tensor) -> Tensor:
        copies = self._last_good.setdefault(module, {})
        good = copies.get(name)
        if good is None or (good.shape, good.dtype, good.device) != (live.shape, live.dtype, live.device):
            # A norm's statistic that is spoilt when first seen goes back to its start. Elsewhere NaN may be a mark.
            copies[name] = good = live.nan_to_num(_NORM_STARTS.get(name, math.nan), math.inf, -math.inf)
        return good

    def remember(self, only_norms: bool = False) -> None:
        for _, live, good in self.buffers(only_norms):
            good.copy_(torch.where(live.isnan(), good, live))

    def refresh(self) -> None:
        """Follow a load. A half-finished group may have been saved with spoilt entries, which are left out."""
        for _, live, good in self.buffers() if self._last_good else ():
            good.copy_(torch.where(live.isfinite(), live, good))

    def settle(self, buffers: list[Buffer], norm: float, dropped: bool) -> None:
        """Mend `buffers`, whose joint norm is `norm`, and remember them.

        If no batch was `dropped`, an infinity or a NaN may be deliberate, unless it is a NaN in a norm layer.
        """
        for key, live, good in () if math.isfinite(norm) else buffers:
            if dropped:
                live.copy_(torch.where(live.isfinite(), live, good))
            elif key.rpartition(".")[2] in _NORM_STARTS:
                live.copy_(torch.where(live.isnan(), good, live))
        if buffers:
            torch._foreach_copy_([buffer.last_good for buffer in buffers], [buffer.live for buffer in buffers])

    def state_dict(self) -> dict[str, Tensor]:
        return {buffer.key: buffer.last_good for buffer in self.buffers()}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        # The runtime may hold other models than the one that saved, such as a teacher added since.
        for key, _, good in self.buffers():
            if key in state and state[key].shape == good.shape:
                good.copy_(state[key])


def _saves_buffers(model: nn.Module) -> bool:
    """Most transformers save none, and this walk is much faster than one that names each module."""
    seen: set[nn.Module | None] = {None}
    waiting = [model]
    for module in waiting:
        if module not in seen:
            seen.add(module)
            buffers = buffer_table(module)
            if buffers and not unsaved_buffers(module).issuperset(buffers):
                return True
            waiting += child_table(module).values()
    return False


def _may_be_statistic(module: nn.Module, name: str, buffer: Tensor) -> bool:
    if name in unsaved_buffers(module) or nn.parameter.is_lazy(buffer) or buffer.is_inference():
        return False
    ordinary = buffer.layout is torch.strided and buffer.is_floating_point() and buffer.element_size() > 1
    return ordinary and buffer.numel() <= _MOST_ELEMENTS
