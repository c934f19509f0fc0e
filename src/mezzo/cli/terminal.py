"""Printing text that may have come from a user's files, arguments or model."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

from mezzo.errors import log, one_line, printable


def leads() -> bool:
    """Whether this is the only process, or the first of those that torchrun started."""
    return os.environ.get("WORLD_SIZE", "1") == "1" or os.environ.get("RANK", "0") == "0"


def say(text: str, stream: TextIO | None = None) -> None:
    if leads():
        _write(stream or sys.stdout, text)


def warn(text: str) -> None:
    """One line on standard error."""
    _write(sys.stderr, one_line(text))


def _write(stream: TextIO, text: str) -> None:
    encoding = stream.encoding or "utf-8"
    stream.write(printable(text).encode(encoding, "backslashreplace").decode(encoding) + "\n")
    stream.flush()


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if leads():
            warn(f"note: {record.getMessage()}")


@contextmanager
def showing_notices() -> Iterator[None]:
    handler = _Notices()
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
