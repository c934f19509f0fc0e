"""Small files: read as people really save them, and written whole or not at all."""

import codecs
import errno
import json
import os
import reprlib
import stat
from collections import Counter
from pathlib import Path
from typing import Any, BinaryIO

from mezzo.errors import MezzoError, UsageError

SETTINGS_LIMIT = 2**20

# UTF-32 comes first because its little-endian mark begins with UTF-16's.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def detect_encoding(head: bytes) -> str:
    """Name the codec for a file that starts with `head`. The codec drops any byte-order mark."""
    for mark, encoding in _BYTE_ORDER_MARKS:
        if head.startswith(mark):
            return encoding
    # Unmarked UTF-16 of mostly Latin text has a zero in every second byte and none between.
    even, odd = head[0::2], head[1::2]
    for high, low, encoding in ((odd, even, "utf-16-le"), (even, odd, "utf-16-be")):
        if 2 * high.count(0) > len(high) and 0 not in low:
            return encoding
    return "utf-8-sig"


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
    try:
        text = raw.decode(detect_encoding(raw[:4096]))
    except UnicodeDecodeError:
        raise UsageError(f"The {what} {path} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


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
