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
from typing import TYPE_CHECKING, Any, BinaryIO

from mezzo.errors import MezzoError, UsageError

if TYPE_CHECKING:
    from charset_normalizer import CharsetMatch

SETTINGS_LIMIT = 2**20

# No legacy code page is a candidate: a short text fits many of them, and the library would have to guess.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "utf_16_le", "utf_16_be"]
_HEAD_BYTES = 4096
_LONGEST_CHARACTER_BYTES = 4
_MOST_CHAOS = 0.3  # The library's own limit for text is 0.2, which a long line of Japanese reaches.
# Almost any bytes pass for Chinese in UTF-16. These take bytes that no 8-bit text holds, and show the byte order:
# a space, a line end, CJK punctuation, or two characters from the alphabets between Latin and Arabic.
_SIGN_OF_UTF_16 = re.compile("[ \n\u3001\u3002\uff0c]|[!-\u06ff]{2}")
# A Cyrillic, Hebrew, Arabic or Thai word in UTF-16 can be valid UTF-8, with one of these for every second byte.
_CONTROL_CHARACTER = re.compile("[\x01-\x06\x0e]")


def find_encoding(head: bytes) -> str | None:
    """Name the Unicode codec for a file that starts with `head`, or None. The codec drops any byte-order mark."""
    import charset_normalizer  # Here, so that a command that reads no file does not wait for it.

    for cut in range(_LONGEST_CHARACTER_BYTES):  # The head may end inside a character.
        # No threshold, since valid UTF-8 is text however odd it looks. The library ranks some of it below UTF-16.
        matches = charset_normalizer.from_bytes(head[: _HEAD_BYTES - cut], cp_isolation=_ENCODINGS, threshold=math.inf)
        for match in sorted(matches, key=lambda match: match.encoding != "utf_8"):
            if _is_sure(match):
                return "utf_8_sig" if match.encoding == "utf_8" else match.encoding
    return None


def _is_sure(match: "CharsetMatch") -> bool:
    text = str(match)
    if "\0" in text:
        return False
    if match.bom or match.encoding == "utf_8" or text.isascii():
        return True
    return match.chaos < _MOST_CHAOS and _SIGN_OF_UTF_16.search(text) is not None


def decode(file: BinaryIO, path: Path, what: str, characters: int = -1) -> Iterator[str]:
    """Yield a seekable file's text, so many `characters` at a time, with "\\n" for line ends."""
    encoding = find_encoding(file.read(_HEAD_BYTES))
    if encoding is None:
        raise _not_text(path, what)
    file.seek(0)
    try:
        with io.TextIOWrapper(file, encoding, newline=None) as text:
            for chunk in iter(lambda: text.read(characters), ""):
                if "\0" in chunk:
                    raise _not_text(path, what)
                yield chunk
    except UnicodeError:
        raise _not_text(path, what) from None


def _not_text(path: Path, what: str) -> UsageError:
    return UsageError(
        f"The {what} {path} is not UTF-8 text: it is binary, in a legacy encoding, "
        "or UTF-16 that cannot be told without a byte-order mark. Save it as UTF-8."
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
    values = dict(items)
    if len(values) < len(items):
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
