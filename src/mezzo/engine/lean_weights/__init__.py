"""The user's own code on lean weights, which must give what it gives on fp32 ones."""

import functools

from mezzo.engine.lean_weights import arithmetic, attributes


@functools.cache
def install() -> None:
    """Before the first lean weight is made. A tensor that is none is left as it was."""
    arithmetic.install()
    attributes.install()
