"""The most memory that this process has held, with stretches that do not count."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch


class Peak:
    """The allocator's on a GPU. On a CPU, resident memory above what the process held when this was made."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._highest = 0
        self._forget()
        self._start = self._high_water() if device.type == "cpu" else 0

    def read(self) -> int:
        self._highest = max(self._highest, self._high_water() - self._start)
        return self._highest

    @contextmanager
    def paused(self) -> Iterator[None]:
        self.read()
        try:
            yield
        finally:
            self._forget()

    def _high_water(self) -> int:
        if self._device.type == "cuda":
            return torch.cuda.max_memory_allocated(self._device)
        if self._device.type == "mps":  # It keeps no peak, but holds on to what it has taken.
            return torch.mps.driver_allocated_memory()
        return _resident_high_water()

    def _forget(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.init()
            torch.cuda.reset_peak_memory_stats(self._device)
        else:
            with suppress(OSError):  # Only Linux can.
                Path("/proc/self/clear_refs").write_text("5")


def _resident_high_water() -> int:
    """0 where the system does not say."""
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with suppress(OSError):
        found = re.search(rb"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_bytes())
        if found:
            return 1024 * int(found[1])
    return 0
