"""How mezzo speaks up: its errors, its one-line notices and its spelling hints."""

import difflib
import itertools
import logging
import re
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from traceback import walk_stack

# With logging left unconfigured, Python prints a warning as one plain line on standard error.
log = logging.getLogger("mezzo")

_SHARED = "_mezzo_shared"
# Every control character but tab and line feed. A terminal would obey them rather than show them.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_ALLOCATOR_WORDS = ("allocate memory", "not enough memory", "out of memory")


class MezzoError(Exception):
    """The base of every error raised on purpose. The message names the cause and the fix.

    Example:
        >>> try:
        ...     mezzo.Runtime("bf61")
        ... except mezzo.MezzoError as error:
        ...     print(error)  # doctest: +ELLIPSIS
        Unknown precision 'bf61'. Did you mean 'bf16'? ...
    """


class UsageError(MezzoError, ValueError):
    """An argument, setting or file is wrong. The command line exits with 2 for these, and 1 for the rest."""


def warn(message: str) -> None:
    """Warn at the line that called into mezzo, however many of its frames, or PyTorch's, lie between."""
    packages = (str(frame.f_globals.get("__name__")).partition(".")[0] for frame, _ in walk_stack(sys._getframe()))
    inner_frames = list(itertools.takewhile({"mezzo", "torch", "contextlib"}.__contains__, packages))
    warnings.warn(message, stacklevel=len(inner_frames) + 1)


def shared(error: Exception) -> Exception:
    """Mark an error that every rank is raising, so that one of them can print it."""
    vars(error)[_SHARED] = True
    return error


def is_shared(error: BaseException) -> bool:
    return _SHARED in vars(error)


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA raises a type of its own. The other allocators raise a `RuntimeError`, which is known by its words."""
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":  # This file needs no torch.
        return True
    return isinstance(error, RuntimeError) and any(words in str(error) for words in _ALLOCATOR_WORDS)


@contextmanager
def muted() -> Iterator[None]:
    """For work that would repeat notices which have been given already."""
    was_disabled = log.disabled
    log.disabled = True
    try:
        yield
    finally:
        log.disabled = was_disabled


def printable(text: str) -> str:
    """Running text, such as a sample, with only what a terminal would obey spelled out."""
    return _CONTROLS.sub(lambda control: f"\\x{ord(control[0]):02x}", text)


def one_line(text: str) -> str:
    """A name, path or message, with all that cannot be seen spelled out: line ends, bidi marks, lone surrogates."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def first_line(error: BaseException) -> str:
    """Of another library's error, which may run to pages."""
    return str(error).strip().partition("\n")[0]


def suggest(word: str, valid: Iterable[str]) -> str:
    """Return " Did you mean 'x'?" for the valid word nearest to `word`, or "" if none is near."""
    nearest = difflib.get_close_matches(word, list(valid), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""
