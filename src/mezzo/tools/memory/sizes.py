"""Amounts of memory as text, and the tables that show them."""

import re
import reprlib
from collections.abc import Sequence
from fractions import Fraction

from mezzo.errors import UsageError

LARGEST = 16 * 2**40

_PREFIXES = "kmgt"
_SIZE = re.compile(rf"(\d{{1,20}}(?:\.\d{{0,20}})?|\.\d{{1,20}})\s*(?:([{_PREFIXES}])(i?b?)|b?)", re.ASCII)


def parse_size(size: object) -> int:
    """Bytes, from a number of them or from text. GB is a power of 1000, and GiB or G a power of 1024."""
    amount: float | Fraction = 0
    if isinstance(size, int | float) and not isinstance(size, bool):
        amount = size
    elif isinstance(size, str) and (match := _SIZE.fullmatch(size.strip().lower())):
        number, prefix, suffix = match.groups()
        power = _PREFIXES.index(prefix) + 1 if prefix else 0
        amount = Fraction(number) * (1000 if suffix == "b" else 1024) ** power
    if not 1 <= amount <= LARGEST:
        raise UsageError(
            f"Cannot fit {reprlib.repr(size)}. Give a size such as 24GiB, 24GB or 512M, up to {format_size(LARGEST)}."
        )
    return int(amount)


def format_size(size: int) -> str:
    if size < 1024:
        return f"{size} B"
    power = min((size.bit_length() - 1) // 10, len(_PREFIXES))
    return f"{size / 1024**power:.1f} {_PREFIXES[power - 1].upper()}iB"


def format_table(rows: Sequence[tuple[str, Sequence[str], str]]) -> list[str]:
    """A line for each row of a label, its figures and a remark. A row with no figures has the remark in their place."""
    margin = max(len(label) for label, _, _ in rows)
    widths = [max(map(len, column)) for column in zip(*(figures for _, figures, _ in rows if figures), strict=True)]
    return [
        "  ".join([label.ljust(margin), *map(str.rjust, figures, widths), remark]).rstrip()
        for label, figures, remark in rows
    ]
