"""A corpus as memory-mapped tokens, and the order in which its windows are visited."""

import functools
import hashlib
import mmap
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from mezzo.errors import UsageError, log
from mezzo.recipes.gpt import text
from mezzo.recipes.gpt.vocabulary import Characters, Numbers, Tokens, Vocabulary

# B batch, W window: the context plus the one token that only serves as a target.

HELD_OUT_SHARE = 0.1
CHUNK_TOKENS = 2**22
BIN_NAMES = ("train.bin", "val.bin")


@dataclass(eq=False)
class TokenFile:
    """A stretch of a memory-mapped file of tokens."""

    _mapping: mmap.mmap
    _tokens: Tokens

    @classmethod
    def map(cls, file: IO[bytes], dtype: np.dtype[Any]) -> "TokenFile":
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return cls(mapping, np.frombuffer(mapping, dtype))

    def __len__(self) -> int:
        return len(self._tokens)

    def __getitem__(self, part: slice) -> "TokenFile":
        return TokenFile(self._mapping, self._tokens[part])

    def windows(self, starts: Sequence[int], length: int) -> Tensor:
        windows_BW = np.stack([self._tokens[start : start + length] for start in starts], dtype=np.int64)
        self._release_pages()
        return torch.from_numpy(windows_BW)

    def chunks(self) -> Iterator[Tokens]:
        for start in range(0, len(self), CHUNK_TOKENS):
            yield self._tokens[start : start + CHUNK_TOKENS]
            self._release_pages()

    def _release_pages(self) -> None:
        # Each page ever touched would stay in this process's resident memory, and so in time the whole file.
        if hasattr(mmap, "MADV_DONTNEED"):
            self._mapping.madvise(mmap.MADV_DONTNEED)


@dataclass(frozen=True)
class Corpus:
    train: TokenFile
    held_out: TokenFile
    vocabulary: Vocabulary

    def digest(self) -> str:
        digest = hashlib.sha256(str(len(self.train)).encode())
        if isinstance(self.vocabulary, Characters):  # Other letters can make the same numbers.
            digest.update(self.vocabulary.alphabet.encode())
        for part in (self.train, self.held_out):
            for chunk in part.chunks():
                digest.update(chunk.data)
        return digest.hexdigest()


def load_corpus(data: str | None, tokenizer: Vocabulary | None, context: int, scratch: Path) -> Corpus:
    """Open `data`, or the embedded text. Without a `tokenizer`, each character of a text is a token."""
    name = data or "embedded in mezzo"
    folder = _bin_folder(data)
    if folder:
        corpus = _open_bins(folder, tokenizer)
    else:
        read = _reader(data)
        corpus = _tokenise(name, read(), tokenizer or Characters.found_in(read()), scratch)
    if min(len(corpus.train), len(corpus.held_out)) <= context:
        raise UsageError(
            f"The data {name} is too short: it has {len(corpus.train):,} tokens to train on and "
            f"{len(corpus.held_out):,} held out, and each part needs more than 'context' ({context}). "
            "Add data, or lower 'context'."
        )
    return corpus


def find_vocabulary(data: str | None, tokenizer: Vocabulary | None) -> Vocabulary:
    """The vocabulary that `load_corpus` would arrive at, without tokenising."""
    folder = _bin_folder(data)
    if folder:
        return _open_bins(folder, tokenizer).vocabulary
    read = _reader(data)
    vocabulary = tokenizer or Characters.found_in(read())
    if data and not vocabulary.size:
        raise _empty(data)
    return vocabulary


def _reader(data: str | None) -> Callable[[], Iterable[str]]:
    """A function that gives the text in chunks, from its start each time."""
    if data is None:
        return lambda: [text.embedded_text()]
    return functools.partial(text.read_chunks, text.find_text_files(Path(data)))


def _empty(name: str) -> UsageError:
    return UsageError(f"The data {name} is empty. Give --data some text to learn from.")


def _tokenise(name: str, chunks: Iterable[str], vocabulary: Vocabulary, scratch: Path) -> Corpus:
    dtype = np.min_scalar_type(vocabulary.size).newbyteorder("<")
    # A nameless file goes away even after a kill. It is not in the system's temporary folder,
    # which is often held in memory.
    with tempfile.TemporaryFile(dir=scratch) as file:
        for chunk in chunks:
            file.write(vocabulary.encode(chunk).astype(dtype).data)
        file.flush()
        if file.tell() == 0:
            raise _empty(name)
        tokens = TokenFile.map(file, dtype)
    cut = int(len(tokens) * (1 - HELD_OUT_SHARE))
    return Corpus(tokens[:cut], tokens[cut:], vocabulary)


def _bin_folder(data: str | None) -> Path | None:
    if data is None:
        return None
    path = Path(data)
    if path.name in BIN_NAMES and path.is_file():
        return path.parent
    return path if any(os.path.lexists(path / name) for name in BIN_NAMES) else None


def _open_bins(folder: Path, tokenizer: Vocabulary | None) -> Corpus:
    train, held_out = (_open_bin(folder / name) for name in BIN_NAMES)
    size = 1 + max(int(chunk.max()) for part in (train, held_out) for chunk in part.chunks())
    if tokenizer is None:
        # A meta.pkl beside the files may hold the alphabet, but unpickling it could run any code.
        log.warning("No 'tokenizer' is set for the tokens in %s, so samples will be token numbers.", folder)
    elif size > tokenizer.size:
        raise UsageError(
            f"{folder} holds the token {size - 1}, but the tokenizer has only {tokenizer.size}. "
            "Set 'tokenizer' to the one that made the files."
        )
    return Corpus(train, held_out, tokenizer or Numbers(size))


def _open_bin(path: Path) -> TokenFile:
    if not path.is_file():
        raise UsageError(f"{path} is missing. Tokenised data needs both train.bin and val.bin.")
    size = path.stat().st_size
    if size == 0 or size % 2:
        problem = "has an odd number of bytes" if size else "is empty"
        raise UsageError(f"{path} {problem}. It should hold 16-bit tokens: write it again.")
    try:
        with path.open("rb") as file:
            return TokenFile.map(file, np.dtype("<u2"))
    except OSError as error:
        raise UsageError(f"Cannot read the data {path}: {error.strerror}. Check its permissions.") from None


class ShuffledWindows:
    """Training batches, each a function of its number and the seed.

    An epoch cuts the text into windows from a random offset and visits each once. Drawing windows
    independently instead would leave 37% of the text unseen after the same number of steps.
    """

    def __init__(self, tokens: TokenFile, context: int, batch_size: int, seed: int) -> None:
        self.tokens = tokens
        self.context = context
        self.batch_size = batch_size
        self.seed = seed
        self.per_epoch = max(1, len(tokens) // context - 1)  # One fewer than fit, to make room for the offset.
        self._epoch = -1
        self._starts = np.empty(0, dtype=np.int64)

    def __getitem__(self, batch: int) -> Tensor:
        first = batch * self.batch_size
        starts = [self._start(window) for window in range(first, first + self.batch_size)]
        return self.tokens.windows(starts, self.context + 1)

    def _start(self, window: int) -> int:
        epoch, place = divmod(window, self.per_epoch)
        if epoch != self._epoch:
            rng = np.random.default_rng([self.seed, epoch])
            offset = rng.integers(len(self.tokens) - self.per_epoch * self.context)
            self._epoch = epoch
            self._starts = offset + self.context * np.arange(self.per_epoch)
            rng.shuffle(self._starts)
        return int(self._starts[place])


def held_out_batches(tokens: TokenFile, context: int, batch_size: int, limit: int) -> Iterator[Tensor]:
    """Windows in which each token but the first is a target once, or `limit` targets evenly spread."""
    whole, rest = divmod(len(tokens) - 1, context)
    count = min(whole, max(1, limit // context))
    starts = [index * whole // count * context for index in range(count)]
    for first in range(0, count, batch_size):
        yield tokens.windows(starts[first : first + batch_size], context + 1)
    if rest and len(tokens) - 1 <= limit:
        yield tokens.windows([whole * context], rest + 1)
