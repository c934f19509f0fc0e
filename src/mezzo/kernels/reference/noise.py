"""The counter-based generator behind stochastic rounding.

A key and a stream give two seeds. Elements `2i` and `2i + 1` take the low and the high half of `scramble(i, seeds)`.
"""

import hashlib
import struct
from typing import Any, NamedTuple

_TWO_WORDS = struct.Struct("<2i")


class Key(NamedTuple):
    """What the random bits for one parameter in one step depend on."""

    seed: int
    step: int
    parameter: int


def seeds(key: Key, stream: int) -> tuple[int, ...]:
    return _TWO_WORDS.unpack(hashlib.blake2s(b"%d %d %d %d" % (*key, stream), digest_size=8).digest())


def scramble(counter: Any, first_seed: Any, second_seed: Any) -> Any:
    """Hash int32 tensors or lanes, whose products wrap. The masks undo the sign extension of `>>`."""
    bits = counter + first_seed
    # With the first seed alone, every stream would be a shifted copy of one sequence.
    bits = (bits ^ ((bits >> 16) & 0xFFFF)) * 0x21F0AAAD + second_seed
    bits = (bits ^ ((bits >> 15) & 0x1FFFF)) * 0x735A2D97
    return bits ^ ((bits >> 16) & 0xFFFF)
