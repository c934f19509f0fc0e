"""A process-wide setting that regions on any thread hold, and that the last one to leave puts back."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

Value = TypeVar("Value")


class SharedSetting(Generic[Value]):
    """`apply(value)` changes the setting and returns the function that undoes it. The newest holder wins."""

    def __init__(self, apply: Callable[[Value], Callable[[], None]]) -> None:
        self._apply = apply
        self._lock = threading.RLock()
        self._holders: dict[object, Value] = {}
        self._applied: tuple[Value, Callable[[], None]] | None = None

    @contextmanager
    def held(self, value: Value) -> Iterator[None]:
        holder = object()
        try:
            with self._lock:
                self._holders[holder] = value
                self._settle()
            yield
        finally:
            with self._lock:
                self._holders.pop(holder, None)
                self._settle()

    def _settle(self) -> None:
        wanted = list(self._holders.values())[-1:]
        if self._applied is not None and [self._applied[0]] != wanted:
            self._applied[1]()
            self._applied = None
        if self._applied is None and wanted:
            self._applied = wanted[0], self._apply(wanted[0])
