"""A search as it goes, on standard error: one line that is rewritten on a terminal, and a few lines anywhere else."""

import sys
import time

from mezzo.errors import one_line

_QUIET_SECONDS = 10


class Progress:
    def __init__(self, title: str) -> None:
        self._title, self._stream = one_line(title), sys.stderr
        self._last, self._width = time.monotonic(), 0

    def show(self, runs: int, most: int) -> None:
        line = f"{self._title}: run {runs} of at most {most}"
        if self._stream.isatty():
            self._width = len(line)
            print(f"\r{line}", end="", file=self._stream, flush=True)
        elif runs == 1 or time.monotonic() - self._last >= _QUIET_SECONDS:
            self._last = time.monotonic()
            print(line, file=self._stream, flush=True)

    def clear(self) -> None:
        if self._width:
            print(f"\r{' ' * self._width}\r", end="", file=self._stream, flush=True)
