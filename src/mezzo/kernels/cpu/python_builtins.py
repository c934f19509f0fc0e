"""Python's own builtins, for while numba loads or compiles. It knows them by identity, and scripts replace them."""

import builtins
import gc
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


def _originals() -> dict[str, Any]:
    if inspect.isbuiltin(print):
        return dict(vars(builtins))
    # The script came first. The interpreter keeps a copy of the table as it made it.
    tables = (found for found in gc.get_referrers(globals) if type(found) is dict)
    return dict(next((table for table in tables if inspect.isbuiltin(table.get("print"))), vars(builtins)))


_ORIGINALS = {name: value for name, value in _originals().items() if callable(value) and not name.startswith("_")}


@contextmanager
def plain_builtins() -> Iterator[None]:
    table = vars(builtins)
    replaced = {name: table[name] for name in _ORIGINALS if name in table and table[name] is not _ORIGINALS[name]}
    table.update({name: _ORIGINALS[name] for name in replaced})
    try:
        yield
    finally:
        table.update(replaced)
