"""The manifest: the one JSON file that says what a checkpoint holds and where each tensor's bytes are."""

import hashlib
import json
import re
import types
from pathlib import Path
from typing import Any, TypedDict, get_args, get_origin, is_typeddict

from mezzo.errors import UsageError

NAME = "mezzo-manifest.json"
FORMAT = "mezzo-checkpoint"
VERSION = 3
# Version 1 lacks only some fields of the loss scale, which have defaults. Version 3 adds 4-bit moments
# and packed weights.
_OPENS = (1, 2, VERSION)
# The save's random token, the rank and a count. Only files named so are ever opened or deleted.
SHARD_NAME = re.compile(r"mezzo-[0-9a-f]{16}-[0-9]{5}-[0-9]{5}\.safetensors")


class Shard(TypedDict):
    size: int
    header_crc32: int


class Chunk(TypedDict):
    """A box cut from a tensor, with its corner at `offset`, held under `key` in the shard `file`."""

    file: str
    key: str
    offset: list[int]
    shape: list[int]
    crc32: int


class StoredTensor(TypedDict):
    dtype: str
    shape: list[int]
    chunks: list[Chunk]


class Entry(TypedDict):
    """What one keyword of `save` held. `state` is common to all ranks; `per_rank` has one item for each."""

    kind: str
    type: str
    state: Any
    per_rank: list[Any] | None


class Manifest(TypedDict):
    precision: str
    ranks: int
    entries: dict[str, Entry]
    tensors: dict[str, StoredTensor]
    shards: dict[str, Shard]


def dumps(manifest: Manifest) -> str:
    document = {"format": FORMAT, "version": VERSION, **manifest}
    members = json.dumps(document, allow_nan=False).removeprefix("{")
    return _seal(members.encode()).decode()


def loads(raw: bytes, path: Path) -> Manifest:
    """Parse and check the bytes of the manifest at `path`."""
    try:
        document = json.loads(raw)
    except (ValueError, RecursionError):
        raise damaged(path, "it is not complete JSON") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise damaged(path, "it is not a checkpoint's manifest")
    version = document.get("version")
    if isinstance(version, int) and version > VERSION:
        raise UsageError(f"{path} has version {version}, and this release reads up to {VERSION}. Upgrade mezzo.")
    if raw != _seal(raw.partition(b", ")[2]):
        raise damaged(path, "its checksum does not match")
    if version not in _OPENS or not conforms(document, Manifest):
        raise damaged(path, "a field is missing or has the wrong type")
    for name in document["shards"]:
        if not SHARD_NAME.fullmatch(name):
            raise damaged(path, f"{name[:80]!r} is not the name of a shard in its folder")
    manifest: Manifest = document  # type: ignore[assignment]
    # Or a small file could ask for any amount of memory.
    sources = [(chunk["file"], chunk["key"]) for stored in manifest["tensors"].values() for chunk in stored["chunks"]]
    if len(set(sources)) < len(sources):
        raise damaged(path, "two chunks name the same bytes")
    return manifest


def _seal(members: bytes) -> bytes:
    """Open a JSON object with a checksum of the rest of its text."""
    return b'{"sha256": "%s", %s' % (hashlib.sha256(members).hexdigest().encode(), members)


def damaged(path: Path, reason: str) -> UsageError:
    return UsageError(f"{path} is damaged: {reason}. Copy the checkpoint again, or load an earlier one.")


def conforms(value: Any, hint: Any) -> bool:
    """Whether `value` has the type `hint`, which is built from TypedDicts, dicts, lists and unions."""
    origin = get_origin(hint)
    arguments = get_args(hint)
    if is_typeddict(hint):
        fields = hint.__annotations__.items()
        return isinstance(value, dict) and all(key in value and conforms(value[key], of) for key, of in fields)
    if origin is types.UnionType:
        return any(conforms(value, option) for option in arguments)
    if origin is dict:
        return isinstance(value, dict) and all(all(map(conforms, item, arguments)) for item in value.items())
    if origin is list:
        return isinstance(value, list) and all(conforms(item, arguments[0]) for item in value)
    return hint is Any or type(value) is hint
