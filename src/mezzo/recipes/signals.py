"""Ctrl-C and SIGTERM, held back until the loop reaches a point where it can save."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

# Wrappers such as `timeout` and `uv run` deliver one interruption twice in quick succession.
ECHO_SECONDS = 1.0


class StopRequest:
    def __init__(self) -> None:
        self.signal: int | None = None
        self._time = 0.0

    def receive(self, number: int, frame: FrameType | None) -> None:
        if self.signal is None:
            self.signal, self._time = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._time > ECHO_SECONDS:
            raise KeyboardInterrupt  # Asked twice: leave now. The last checkpoint stays whole.


@contextmanager
def deferred_stop() -> Iterator[StopRequest]:
    request = StopRequest()
    on_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if on_main_thread else ()
    previous = {number: signal.signal(number, request.receive) for number in numbers}
    try:
        yield request
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
