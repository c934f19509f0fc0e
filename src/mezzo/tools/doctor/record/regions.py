"""The autocast regions that are open. Autocast's own switches read as off from inside an op."""

import dataclasses
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch

from mezzo.tools.doctor.record.sites import Site, Sites
from mezzo.tools.script.patches import Patch, around


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Region:
    site: Site
    device: str
    dtype: torch.dtype
    asked: bool
    """Whether the script wanted it on. PyTorch turns it off for a device that is missing."""
    enabled: bool
    outer: "Region | None"

    def outwards(self) -> list["Region"]:
        return [self, *(self.outer.outwards() if self.outer else ())]

    def lowering(self, device: str) -> "Region | None":
        """The region that lowers products on `device` here, if any does."""
        nearest = next((region for region in self.outwards() if region.device == device), None)
        return nearest if nearest is not None and nearest.enabled else None


class Regions:
    """The patches are of functions that `torch.autocast` calls, since TorchScript compiles the class's own source."""

    def __init__(self, sites: Sites) -> None:
        self._sites = sites
        self._refused: weakref.WeakSet[Any] = weakref.WeakSet()
        self.by_thread: dict[int, Region] = {}

    @property
    def innermost(self) -> Region | None:
        return self.by_thread.get(threading.get_ident())

    def patches(self) -> list[Patch]:
        return [
            around(torch, "autocast_increment_nesting", self._enter),
            around(torch, "autocast_decrement_nesting", self._leave),
            around(torch.cuda.amp.common, "amp_definitely_not_available", self._ask),
        ]

    def _ask(self, original: Callable[[], bool]) -> bool:
        if (autocast := _calling_autocast()) is not None:
            self._refused.add(autocast)
        return original()

    def _enter(self, original: Callable[[], int]) -> int:
        if (autocast := _calling_autocast()) is not None:
            enabled = bool(autocast._enabled)
            asked = enabled or autocast in self._refused
            site = self._sites.here("autocast")
            region = Region(site, autocast.device, autocast.fast_dtype, asked, enabled, self.innermost)
            self.by_thread[threading.get_ident()] = region
        return original()

    def _leave(self, original: Callable[[], int]) -> int:
        if _calling_autocast() is not None and (region := self.by_thread.pop(threading.get_ident(), None)):
            self.by_thread.update({threading.get_ident(): region.outer} if region.outer else {})
        return original()


def _calling_autocast() -> Any:
    frame = sys._getframe()
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith("mezzo."):
        frame = frame.f_back
    caller = frame.f_locals.get("self") if frame.f_code.co_name in ("__init__", "__enter__", "__exit__") else None
    return caller if isinstance(caller, torch.autocast) else None
