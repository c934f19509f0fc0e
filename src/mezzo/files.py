"""Files: read as people really save them, and written whole or not at all."""

import errno
import io
import json
import math
import os
import re
import reprlib
import stat
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from mezzo.errors import MezzoError, UsageError

SETTINGS_LIMIT = 2**20

# UTF-16 and UTF-32 are told by their byte-order marks. Given any other candidate, even UTF-16 with no mark, the
# library has to guess, and it then misreads some short texts, valid UTF-8 among them.
_ENCODINGS = ["utf_8", "utf_16", "utf_32"]
_HEAD_BYTES = 64
_LONGEST_CHARACTER_BYTES = 4
# A Cyrillic, Hebrew, Arabic or Thai word in UTF-16 can be valid UTF-8, with one of these for every second byte.
_CONTROL_CHARACTER = re.compile("[\x01-\x06\x0e]")


def find_encoding(head: bytes) -> str | None:
    """Name the Unicode codec for a file that starts with `head`, or None. The codec drops any byte-order mark."""
    import charset_normalizer  # Here, so that a command that reads no file does not wait for it.

    for cut in range(_LONGEST_CHARACTER_BYTES):  # The head may end inside a character.
        # No threshold, since valid text is text however odd it looks.
        matches = charset_normalizer.from_bytes(head[: _HEAD_BYTES - cut], cp_isolation=_ENCODINGS, threshold=math.inf)
        if match := matches.best():
            return "utf_8_sig" if match.encoding == "utf_8" else match.encoding
    return None


def decode(file: BinaryIO, path: Path, what: str, characters: int = -1) -> Iterator[str]:
    """Yield a seekable file's text, so many `characters` at a time, with "\\n" for line ends."""
    encoding = find_encoding(file.read(_HEAD_BYTES))
    if encoding is None:
        raise _not_text(path, what)
    file.seek(0)
    try:
        with io.TextIOWrapper(file, encoding, newline=None) as text:
            while piece := text.read(characters):
                if "\0" in piece:
                    raise _not_text(path, what)
                yield piece
    except UnicodeError:
        raise _not_text(path, what) from None


def _not_text(path: Path, what: str) -> UsageError:
    return UsageError(
        f"The {what} {path} is not UTF-8 text: it is binary, in a legacy encoding, "
        "or UTF-16 with no byte-order mark. Save it as UTF-8."
    )


def read_text(path: Path, what: str, limit: int = SETTINGS_LIMIT) -> str:
    """Read a file of at most `limit` bytes, with "\\n" for line ends. `what` names its kind in errors."""
    try:
        with path.open("rb") as file:
            raw = file.read(limit + 1)
    except (OSError, ValueError) as error:  # The second is for a name that no file can have.
        reason = getattr(error, "strerror", error)
        raise UsageError(f"Cannot read the {what} {path}: {reason}. Check the path.") from None
    if len(raw) > limit:
        raise UsageError(f"{path} is over the {limit:,} bytes that a {what} may have. Check the path.")
    text = "".join(decode(io.BytesIO(raw), path, what))
    if _CONTROL_CHARACTER.search(text):
        raise _not_text(path, what)
    return text


def read_json(path: Path, what: str, advice: str, limit: int = SETTINGS_LIMIT) -> Any:
    """`advice` ends the error for a file that is not JSON."""
    text = read_text(path, what, limit)
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON: {error}. {advice}") from None


def _without_repeats(items: list[tuple[str, Any]]) -> dict[str, Any]:
    """`json` would keep the last of a repeated key, and drop the others without a word."""
    if len(values := dict(items)) < len(items):
        ((key, _),) = Counter(key for key, _ in items).most_common(1)
        raise ValueError(f"the key {reprlib.repr(key)} comes twice in one object")
    return values


def open_regular(path: Path) -> BinaryIO:
    """Open a file to read. A pipe or a device in its place could block, or never end."""
    if not stat.S_ISREG(path.stat().st_mode):
        raise OSError(errno.EINVAL, "Not a regular file", str(path))
    return path.open("rb")


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_bytes(path: Path, content: bytes) -> None:
    """Replace `path` in one step, so that a kill or a full disk leaves the old file or the new one."""
    draft = path.with_name(f".{path.name}.draft")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise MezzoError(f"Cannot write {path}: {error.strerror}. Free some space or choose another path.") from None
