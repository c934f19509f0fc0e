"""Keeping NaN out of running statistics, which forward writes before any gradient can be checked."""

import dataclasses
import math
import weakref
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mezzo._torch.compiler import never_traced
from mezzo._torch.modules import buffer_table, child_table, unsaved_buffers
from mezzo._torch.tensors import version
from mezzo.engine.names import plain_name

# A larger buffer is a table and no statistic, and a copy of it at every step would cost real time.
_MOST_ELEMENTS = 2**24
_NORM_STARTS = {"running_mean": 0.0, "running_var": 1.0}


@dataclasses.dataclass(eq=False)
class _Copy:
    good: Tensor
    stamp: tuple[int, int]
    """The buffer's identity and version at that time."""
    moved: Tensor | None = None
    """The entries that the last write ahead of a forward pass took from one number to another."""


class Buffer(NamedTuple):
    key: str
    live: Tensor
    copy: _Copy
    stamp: tuple[int, int]


class RunningStatistics:
    """The last good values of the floating buffers of an engine's models, from its first optimiser on."""

    def __init__(self, models: Iterable[nn.Module]) -> None:
        self._models = models
        self._copies: weakref.WeakKeyDictionary[nn.Module, dict[str, _Copy]] = weakref.WeakKeyDictionary()
        self.awaits_forward = False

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
                        copy = self._copy_of(module, name, live)
                        # Through `.data`, since a graph that has yet to be used may hold the buffer.
                        found[live] = Buffer(plain_name(f"{prefix}.{name}"), live.data, copy, (id(live), version(live)))
        return list(found.values())

    def _copy_of(self, module: nn.Module, name: str, live: Tensor) -> _Copy:
        copies = self._copies.setdefault(module, {})
        copy = copies.get(name)
        good = None if copy is None else copy.good
        if good is None or (good.shape, good.dtype, good.device) != (live.shape, live.dtype, live.device):
            # A norm's statistic that is spoilt when first seen goes back to its start. Elsewhere NaN may be a mark.
            start = _NORM_STARTS.get(name, math.nan) if hasattr(module, "track_running_stats") else math.nan
            copies[name] = _Copy(live.data.nan_to_num(start, math.inf, -math.inf), (id(live), version(live)))
        return copies[name]

    def remember(self, only_norms: bool = False) -> None:
        for _, live, copy, _ in self.buffers(only_norms):
            copy.good.copy_(torch.where(live.isnan(), copy.good, live))
        self.awaits_forward = bool(self._copies)

    @never_traced
    def before_forward(self) -> None:
        """Keep the marks that the user has set since the last step. No batch has passed through the model yet.

        An entry that the user moves at every step is a statistic that is kept by hand, and a NaN there is no mark.
        """
        self.awaits_forward = False
        for module, copies in list(self._copies.items()):
            for name, copy in () if hasattr(module, "track_running_stats") else copies.items():
                live = dict(buffer_table(module).items()).get(name)
                if live is None or not _may_be_statistic(module, name, live) or (id(live), version(live)) == copy.stamp:
                    continue
                if self._copy_of(module, name, live) is copy:
                    is_finite = live.isfinite()
                    is_spoilt = torch.zeros_like(is_finite) if copy.moved is None else copy.moved & ~is_finite
                    copy.moved = is_spoilt | (is_finite & copy.good.isfinite() & (live != copy.good))
                    copy.good.copy_(torch.where(is_spoilt, copy.good, live.data))

    def refresh(self) -> None:
        """Follow a load. A half-finished group may have been saved with spoilt entries, which are left out."""
        for _, live, copy, _ in self.buffers() if self._copies else ():
            copy.good.copy_(torch.where(live.isfinite(), live, copy.good))

    def settle(self, buffers: list[Buffer], norm: float, dropped: bool) -> None:
        """Mend `buffers`, whose joint norm is `norm`, and remember them.

        If no batch was `dropped`, an infinity or a NaN may be deliberate, unless it is a NaN in a norm layer.
        """
        for key, live, copy, _ in () if math.isfinite(norm) else buffers:
            if dropped:
                live.copy_(torch.where(live.isfinite(), live, copy.good))
            elif key.rpartition(".")[2] in _NORM_STARTS:
                live.copy_(torch.where(live.isnan(), copy.good, live))
        for _, _, copy, stamp in buffers:
            copy.stamp = stamp
        if buffers:
            torch._foreach_copy_([buffer.copy.good for buffer in buffers], [buffer.live for buffer in buffers])
        self.awaits_forward = bool(buffers)

    def state_dict(self) -> dict[str, Tensor]:
        return {buffer.key: buffer.copy.good for buffer in self.buffers()}

    def load_state_dict(self, state: dict[str, Tensor], is_mid_group: bool) -> None:
        # The runtime may hold other models than the one that saved, such as a teacher added since.
        for key, _, copy, _ in self.buffers():
            if key in state and state[key].shape == copy.good.shape:
                copy.good.copy_(state[key])
        self.awaits_forward = bool(self._copies) and not is_mid_group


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
