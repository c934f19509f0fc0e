"""What a run has redirected or overridden, and at which lines."""

import sys
from types import CodeType, FrameType

import torch

from mezzo.tools.script.places import Owner, Place, owner_of, short_path

_MOST_SHOWN = 4
_MOST_KEPT = 200
_PASSING = (__package__, "mezzo.tools.script")


class Changes:
    def __init__(self) -> None:
        self._places: dict[str, dict[tuple[CodeType, int] | None, None]] = {}
        self._remarks: dict[str, str] = {}

    def note(self, what: str) -> None:
        """Record a change at the script's line that led here."""
        if not torch.compiler.is_compiling():
            places = self._places.setdefault(what, {})
            frame = user_frame()
            if len(places) < _MOST_KEPT:
                places[None if frame is None else (frame.f_code, frame.f_lasti)] = None

    def remark(self, topic: str, text: str) -> None:
        """A line with no place. A later one on the same topic replaces it."""
        self._remarks[topic] = text

    def lines(self) -> list[str]:
        changes = [f"{what}{_where([key for key in keys if key])}" for what, keys in list(self._places.items())]
        return [*changes, *self._remarks.values()]


def _where(keys: list[tuple[CodeType, int]]) -> str:
    places = list(dict.fromkeys(Place.at(*key) for key in keys))
    by_file: dict[str, list[int]] = {}
    for place in places[:_MOST_SHOWN]:
        by_file.setdefault(short_path(place.file), []).append(place.line)
    shown = "; ".join(f"{file}:{', '.join(map(str, sorted(lines)))}" for file, lines in by_file.items())
    more = f" and {len(places) - _MOST_SHOWN} more" if len(places) > _MOST_SHOWN else ""
    return f", at {shown}{more}" if places else ""


def user_frame() -> FrameType | None:
    """The innermost frame of the user's, or else of a library's."""
    frame: FrameType | None = sys._getframe()
    library = None
    while frame is not None:
        owner = owner_of(frame.f_code.co_filename)
        if owner is Owner.USER:
            return frame
        library = library or (frame if owner is Owner.LIBRARY else None)
        frame = frame.f_back
    return library


def caller(*passing: str) -> FrameType:
    """The frame that called into this package, or that called the files whose names end with one of `passing`."""
    frame = sys._getframe()
    while frame.f_back is not None and (
        frame.f_globals.get("__package__") in _PASSING or frame.f_code.co_filename.endswith(passing)
    ):
        frame = frame.f_back
    return frame


def is_insider(frame: FrameType) -> bool:
    """Whether the frame is PyTorch's or mezzo's, which must always be told the truth and be obeyed to the letter."""
    return str(frame.f_globals.get("__name__")).partition(".")[0] in ("torch", "mezzo")
