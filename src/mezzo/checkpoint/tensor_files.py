"""Tensors in safetensors files: written as a stream, and read back checked and assembled from chunks."""

import contextlib
import copy
import json
import math
import os
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from mezzo import files
from mezzo.buckets import as_bytes, in_buckets
from mezzo.checkpoint.manifest import NAME, Chunk, Manifest, Shard, StoredTensor, damaged
from mezzo.checkpoint.resharding import box, overlaps
from mezzo.checkpoint.tensors import dtype_name
from mezzo.errors import UsageError

SHARD_BYTES = 2**32
_HEADER_BYTES = 10**8  # The most that safetensors reads.

DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


def split(tensors: Mapping[str, Tensor]) -> Iterator[dict[str, Tensor]]:
    """Group tensors into shards of at most `SHARD_BYTES`. A larger tensor has a shard to itself."""
    return map(dict, in_buckets(tensors.items(), lambda item: item[1].nbytes, SHARD_BYTES))


def write(path: Path, tensors: Mapping[str, Tensor]) -> tuple[Shard, dict[str, StoredTensor]]:
    """Write one shard through to the disk, and return the manifest's records of it and of its tensors.

    The library's writer needs every tensor contiguous on the CPU at once. This one copies at most one.
    """
    # Widest first, so that each tensor is aligned without the padding that the format forbids.
    tensors = dict(sorted(tensors.items(), key=lambda item: -item[1].itemsize))
    header = _header(tensors)
    stored: dict[str, StoredTensor] = {}
    with path.open("xb") as file:
        file.write(header)
        for name, tensor in tensors.items():
            data = _bytes(tensor)
            shape = list(tensor.shape)
            file.write(data)
            whole = Chunk(file=path.name, key=name, offset=[0] * len(shape), shape=shape, crc32=zlib.crc32(data))
            stored[name] = StoredTensor(dtype=dtype_name(tensor.dtype), shape=shape, chunks=[whole])
            del data  # Before the next copy is made.
        file.flush()
        os.fsync(file.fileno())
        return Shard(size=file.tell(), header_crc32=zlib.crc32(header)), stored


def _header(tensors: Mapping[str, Tensor]) -> bytes:
    table = {}
    end = 0
    for name, tensor in tensors.items():
        start = end
        end += tensor.nbytes
        table[name] = {"dtype": DTYPES[tensor.dtype], "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(table).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _bytes(tensor: Tensor) -> memoryview:
    return as_bytes(tensor.cpu()).numpy().data


class Reader:
    """A checkpoint's tensors by name. Every shard is mapped at once, so a later save cannot take it away."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self._folder = folder
        self._stored = manifest["tensors"]
        self._shards = {name: _open(folder / name, shard) for name, shard in manifest["shards"].items()}
        self._records = manifest["shards"]
        self._checked: dict[str, Tensor] = {}
        self._rows: dict[str, Tensor] = {}

    def shape(self, name: str) -> list[int]:
        return self._stored[name]["shape"]

    def rows(self, name: str, rows: slice) -> Tensor:
        """This rank's rows, in memory of their own. Only the chunks that hold some of them are read."""
        if name not in self._rows:
            stored = self._stored[name]
            shard = torch.empty(rows.stop - rows.start, *stored["shape"][1:], dtype=self.outline(name).dtype)
            filled = torch.zeros_like(shard, dtype=torch.bool)
            for number, there, here in overlaps(stored, rows):
                shard[here] = self._read(stored["chunks"][number], stored["dtype"])[there]
                filled[here] = True
            if not filled.all() or sum(math.prod(c["shape"]) for c in stored["chunks"]) != math.prod(stored["shape"]):
                raise self._misfit(name)
            self._rows[name] = shard
        return self._rows[name]

    def _misfit(self, name: str) -> UsageError:
        return damaged(self._folder / NAME, f"the chunks of {name!r} do not make up its shape")

    def view(self, name: str) -> Tensor:
        """The checked tensor, which may be a view into a shard. Clone it to keep it."""
        if name not in self._checked:
            self._checked[name] = self._assemble(name, self._stored[name])
        return self._checked[name]

    def visit(self, name: str) -> Tensor:
        """As `view`, in a mapping of its own, so that the pages which were read are freed with the tensor."""
        reader = copy.copy(self)
        reader._shards = dict(self._shards)
        for file in {chunk["file"] for chunk in self._stored[name]["chunks"]}:
            with contextlib.suppress(UsageError):  # A later save has deleted it, and the first mapping serves.
                reader._shards[file] = _open(self._folder / file, self._records[file])
        return reader._assemble(name, self._stored[name])

    def outline(self, name: str) -> Tensor:
        """Its shape and dtype, on the meta device."""
        (dtype,) = (dtype for dtype in DTYPES if dtype_name(dtype) == self._stored[name]["dtype"])
        return torch.empty(self.shape(name), dtype=dtype, device="meta")

    def _assemble(self, name: str, stored: StoredTensor) -> Tensor:
        chunks = stored["chunks"]
        shape = stored["shape"]
        parts = [self._read(chunk, stored["dtype"]) for chunk in chunks]
        if len(chunks) == 1 and chunks[0]["shape"] == shape and not any(chunks[0]["offset"]):
            return parts[0]
        misfit = self._misfit(name)
        if not parts or sum(part.numel() for part in parts) != math.prod(shape):
            raise misfit
        whole = parts[0].new_empty(shape)
        filled = torch.zeros_like(whole, dtype=torch.bool)
        for chunk, part in zip(chunks, parts, strict=True):
            place = box(chunk["offset"], part.shape)
            if any(at < 0 for at in chunk["offset"]) or whole[place].shape != part.shape:
                raise misfit
            whole[place] = part
            filled[place] = True
        if not filled.all():
            raise misfit
        return whole

    def _read(self, chunk: Chunk, dtype: str) -> Tensor:
        path = self._folder / chunk["file"]
        key = chunk["key"]
        try:
            part: Tensor = self._shards[chunk["file"]].get_tensor(key)
        except SafetensorError:
            raise damaged(path, f"it does not hold {key!r}") from None
        if (dtype_name(part.dtype), list(part.shape)) != (dtype, chunk["shape"]):
            raise damaged(path, f"{key!r} does not have the dtype and shape in the manifest")
        if zlib.crc32(_bytes(part)) != chunk["crc32"]:
            raise damaged(path, f"the checksum of {key!r} does not match")
        return part


def _open(path: Path, shard: Shard) -> safe_open:
    try:
        with files.open_regular(path) as file:
            size = os.fstat(file.fileno()).st_size
            if size != shard["size"]:
                raise damaged(path, f"it has {size:,} bytes instead of {shard['size']:,}")
            prefix = file.read(8)
            header = prefix + file.read(min(int.from_bytes(prefix, "little"), size, _HEADER_BYTES))
        if zlib.crc32(header) != shard["header_crc32"]:
            raise damaged(path, "the checksum of its header does not match")
        return safe_open(path, framework="pt", device="cpu")
    except (OSError, RuntimeError, SafetensorError) as error:
        reason = getattr(error, "strerror", None) or error
        raise UsageError(
            f"Cannot read {path}: {reason}. Copy the checkpoint's whole folder again, or load an earlier one."
        ) from None
