"""Finding text files, and reading them in chunks of bounded size."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from mezzo import files
from mezzo.errors import UsageError
from mezzo.recipes.data import list_files, refuse_unreadable

SUFFIXES = (".txt", ".text", ".md", ".rst")
CHUNK_CHARACTERS = 2**18


def embedded_text() -> str:
    """Python's own reference manual: about 465,000 characters of English that need no download."""
    from pydoc_data.topics import topics

    return "\n".join(topics[name] for name in sorted(topics))


def find_text_files(path: Path) -> list[Path]:
    """`path` itself, or the text files below it in an order that is the same on every system."""
    if path.is_file():
        return [path]
    if not path.is_dir():
        problem = "is not a regular file or a folder" if path.exists() else "does not exist"
        raise UsageError(f"The data {path} {problem}. Give --data a text file or a folder of them.")
    texts = list_files(path, SUFFIXES)
    if not texts:
        raise UsageError(f"{path} holds no text files ({', '.join(SUFFIXES)}), nor train.bin and val.bin.")
    return texts


def read_chunks(paths: Iterable[Path]) -> Iterator[str]:
    """The files' text, with a line end between two files if the first lacks one."""
    separator = ""
    for path in paths:
        last = ""
        for chunk in _cut_between_words(_decode(path)):
            yield chunk if last else separator + chunk
            last = chunk
        if last:
            separator = "" if last.endswith("\n") else "\n"


def _decode(path: Path) -> Iterator[str]:
    try:
        with path.open("rb") as raw:
            yield from files.decode(raw, path, "data", CHUNK_CHARACTERS)
    except OSError as error:
        refuse_unreadable(error)


def _cut_between_words(chunks: Iterable[str]) -> Iterator[str]:
    """Move each cut to the end of a word, where a subword tokenizer would start a new token anyway."""
    held = ""
    for chunk in chunks:
        if held:
            head = held[: held.rfind(" ") + 1].rstrip() or held
            yield head
            chunk = held[len(head) :] + chunk
        held = chunk
    if held:
        yield held
