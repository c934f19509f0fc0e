"""A replaced attribute as a value, so that a table of them can be read, applied and undone."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

_INHERITED = object()


@dataclasses.dataclass(frozen=True)
class Patch:
    owner: Any
    name: str
    make: Callable[[Any], Any]
    """Takes the attribute as it is, and returns its replacement."""


def around(owner: Any, name: str, call: Callable[..., Any]) -> Patch:
    """Send a function's calls to `call(original, *args, **kwargs)`."""

    def make(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def replacement(*args: Any, **kwargs: Any) -> Any:
            return call(original, *args, **kwargs)

        return replacement

    return Patch(owner, name, make)


@contextmanager
def applied(patches: Iterable[Patch]) -> Iterator[None]:
    with ExitStack() as undo:
        for patch in patches:
            own = vars(patch.owner).get(patch.name, _INHERITED)
            setattr(patch.owner, patch.name, patch.make(getattr(patch.owner, patch.name)))
            if own is _INHERITED:
                undo.callback(delattr, patch.owner, patch.name)
            else:
                undo.callback(setattr, patch.owner, patch.name, own)
        yield
