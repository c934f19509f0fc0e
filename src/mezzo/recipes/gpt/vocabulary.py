"""The three ways between text and tokens: characters, a subword tokenizer, or bare token numbers."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from mezzo.errors import UsageError
from mezzo.extras import import_extra

Tokens = NDArray[np.integer[Any]]


class Vocabulary(Protocol):
    size: int

    def encode(self, text: str) -> Tokens: ...

    def decode(self, tokens: Sequence[int]) -> str: ...

    def opening(self) -> int:
        """The token that a sample without a prompt follows."""

    def to_json(self) -> dict[str, Any]: ...


class Characters:
    def __init__(self, alphabet: str) -> None:
        self.alphabet = alphabet
        self.size = len(alphabet)
        self._token_of = np.full(sys.maxunicode + 1, -1, dtype=np.int32)
        self._token_of[_code_points(alphabet)] = np.arange(self.size)

    @classmethod
    def found_in(cls, chunks: Iterable[str]) -> "Characters":
        seen = np.zeros(sys.maxunicode + 1, dtype=bool)
        for chunk in chunks:
            seen[_code_points(chunk)] = True
        return cls("".join(map(chr, np.flatnonzero(seen))))

    def encode(self, text: str) -> Tokens:
        tokens = self._token_of.take(_code_points(text))
        if (tokens < 0).any():
            unknown = ", ".join(map(repr, sorted(set(text) - set(self.alphabet))[:10]))
            raise UsageError(
                f"The model has no token for {unknown}. Use only characters from the data it was trained on."
            )
        return tokens

    def decode(self, tokens: Sequence[int]) -> str:
        return "".join(self.alphabet[token] for token in tokens)

    def opening(self) -> int:
        return max(self.alphabet.find("\n"), 0)

    def to_json(self) -> dict[str, Any]:
        return {"kind": "characters", "alphabet": self.alphabet}


class Subwords:
    """A Hugging Face tokenizer, given as the text of its tokenizer.json."""

    def __init__(self, tokenizer: str) -> None:
        self._definition = tokenizer
        self._tokenizer = import_extra("tokenizers", "A pretrained tokenizer").Tokenizer.from_str(tokenizer)
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self.size: int = self._tokenizer.get_vocab_size()

    def encode(self, text: str) -> Tokens:
        return np.array(self._tokenizer.encode(text, add_special_tokens=False).ids, dtype=np.int32)

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=False))

    def opening(self) -> int:
        return int(next(iter(self.encode("\n")), 0))

    def to_json(self) -> dict[str, Any]:
        return {"kind": "subwords", "tokenizer": self._definition}


class Numbers:
    """For tokens that came without a tokenizer: text is their numbers, with spaces between."""

    def __init__(self, size: int) -> None:
        self.size = size

    def encode(self, text: str) -> Tokens:
        words = text.split()
        if not all(word.isdecimal() and len(word) < 10 and int(word) < self.size for word in words):
            raise UsageError(
                f"This run has no tokenizer, so a prompt is token numbers below {self.size}, like '0 1 0'."
            )
        return np.array([int(word) for word in words], dtype=np.int32)

    def decode(self, tokens: Sequence[int]) -> str:
        return " ".join(map(str, tokens))

    def opening(self) -> int:
        return 0

    def to_json(self) -> dict[str, Any]:
        return {"kind": "numbers", "size": self.size}


def from_json(fields: dict[str, Any]) -> Vocabulary:
    try:
        match fields:
            case {"kind": "characters", "alphabet": str(alphabet)} if alphabet:
                return Characters(alphabet)
            case {"kind": "subwords", "tokenizer": str(tokenizer)}:
                return Subwords(tokenizer)
            case {"kind": "numbers", "size": int(size)} if 0 < size <= 2**16:
                return Numbers(size)
    except UsageError:
        raise
    except Exception:  # The tokenizers package raises no narrower type.
        pass
    raise UsageError("The vocabulary in the run's run.json is damaged. Restore that file from a copy.")


def _code_points(text: str) -> NDArray[np.uint32]:
    return np.frombuffer(text.encode("utf-32-le"), dtype="<u4")
