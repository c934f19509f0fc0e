"""Which random bits round each step of a parameter.

Noise that repeats is a fixed threshold, below which every update is lost. Yet replicas must round alike, and a resumed
run as an undisturbed one. So a parameter with no optimiser state draws a seed from the weights' own bits, and a seed
that it has had before goes on from the count that it had reached.
"""

import dataclasses
import hashlib
import struct
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mezzo._torch.tensors import is_dtensor, version
from mezzo.engine.optim import moments
from mezzo.engine.records import ParameterRecord, peek, peek_all, record_of
from mezzo.engine.shards import has_unknown_peers, shard_of
from mezzo.kernels import steps

# For rounding that belongs to no stream.
_FIXED_SEED = 0x6D657A7A
# As bytes, which keep their values when an optimiser that is not yet prepared casts them to a floating dtype.
_SAVED = struct.Struct("<4Q")
_CHECKSUM_WIDTH = 256
# The weights of a tiny model can come back to bits that they had a few steps ago.
_MOST_REMEMBERED = 16


@dataclasses.dataclass(eq=False)
class Stream:
    seed: int
    count: int | Tensor


class Noise:
    """The streams of one optimiser's parameters."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._numbers = {parameter: number for number, parameter in enumerate(parameters)}
        self._streams: dict[ParameterRecord, Stream] = {}
        # Of parameters whose steps round nothing, unless the user narrows a moment.
        self._unseeded: defaultdict[ParameterRecord, Stream] = defaultdict(lambda: Stream(_FIXED_SEED, 0))
        # A digest of all the weights, since a small one may not have moved since the last process started from it.
        self._salt: int | None = None
        # The seed, count and digest of each parameter, from a load until the next step.
        self._loaded: dict[Tensor, Sequence[int] | None] = {}

    def begin_step(self, parameters: Sequence[Tensor], states: Mapping[Tensor, Any]) -> None:
        """Draw a stream for each of `parameters` that has none, or whose state has been cleared."""
        self._follow_load()
        self._loaded = {}
        pairs = zip(parameters, peek_all(parameters), strict=True)
        fresh = [p for p, record in pairs if record not in self._streams or not states.get(p)]
        if fresh and (self._salt is None or not any(states.values())):
            self._salt = _salt_of([p for p in self._numbers if p.dtype is torch.bfloat16])
        for parameter, digest in zip(fresh, _common_digests(fresh), strict=True):
            self._take(parameter, _hash(self._salt, digest), 0)

    def end_step(self, parameters: Sequence[Tensor]) -> None:
        for record, stepped in zip(peek_all(parameters), _versions(parameters), strict=True):
            record.stepped_version = stepped

    def _take(self, parameter: Tensor, seed: int, count: int) -> None:
        record = record_of(parameter)
        stream = record.streams.pop(seed, None) or Stream(seed, count)
        stream.count = max(int(stream.count), count)
        self._streams[record] = record.streams[seed] = stream
        if len(record.streams) > _MOST_REMEMBERED:
            del record.streams[next(iter(record.streams))]

    def next_keys(self, parameters: Sequence[Tensor], on_device: bool = False) -> list[steps.Key]:
        """What seeds the rounding of each parameter in this step. A count `on_device` is left for the step to move."""
        keys = []
        for parameter, record in zip(parameters, peek_all(parameters), strict=True):
            stream = self._streams.get(record) or self._unseeded[record]
            if not on_device:
                stream.count = int(stream.count) + 1
            elif not (isinstance(stream.count, Tensor) and stream.count.device == parameter.device):
                stream.count = parameter.new_full((), int(stream.count), dtype=torch.int32)
            seed = stream.seed + (record.shard.rows.start if record.shard else 0)  # Shards get different bits.
            keys.append(steps.Key(seed, stream.count, self._numbers.setdefault(parameter, len(self._numbers))))
        return keys

    def next_key(self, parameter: Tensor) -> steps.Key:
        return self.next_keys([parameter])[0]

    def conversion_key(self, parameter: Tensor, count: int = 0) -> steps.Key:
        """For moments that are narrowed between steps. It leaves the stream where it is."""
        shard = shard_of(parameter)
        number = self._numbers.setdefault(parameter, len(self._numbers))
        return steps.Key(_FIXED_SEED + (shard.rows.start if shard else 0), count, number)

    def saved(self, parameters: Sequence[Tensor]) -> dict[Tensor, Tensor]:
        """For each that has a stream: the salt, the seed, the count, and the digest of the weight as it stands."""
        self._follow_load()
        drawn = [parameter for parameter in parameters if peek(parameter) in self._streams]
        found = {}
        for parameter, digest in zip(drawn, _common_digests(drawn), strict=True):
            stream = self._streams[peek(parameter)]
            numbers = _SAVED.pack(self._salt or 0, stream.seed, int(stream.count), digest)
            found[parameter] = torch.tensor(list(numbers), dtype=torch.uint8, device="cpu")
        return found

    def load(self, states: Mapping[Tensor, moments.State]) -> None:
        """Take what `saved` returned out of each parameter's state."""
        self._streams = {}
        self._salt = None
        self._loaded = {}
        for parameter, state in states.items():
            saved = state.pop(moments.SEED, None)
            if isinstance(saved, Tensor) and saved.shape == (_SAVED.size,):
                self._salt, *self._loaded[parameter] = _SAVED.unpack(bytes(saved.to(torch.uint8).tolist()))
            else:
                self._loaded[parameter] = None
        self._follow_load()

    def _follow_load(self) -> None:
        """A load is a resume only if the weights have been put back too, which may be before it or after it."""
        if not self._loaded:
            return
        parameters = list(self._loaded)
        seeded = [parameter for parameter, saved in self._loaded.items() if saved is not None]
        digests = dict(zip(seeded, _common_digests(seeded), strict=True))
        for parameter, live in zip(parameters, _versions(parameters), strict=True):
            saved = self._loaded[parameter]
            if saved is not None and saved[2] not in (0, digests[parameter]):
                continue
            record = record_of(parameter)
            if live != record.stepped_version:
                record.streams.clear()
            if saved is not None:
                self._take(parameter, saved[0], saved[1])


def _versions(parameters: Sequence[Tensor]) -> list[int]:
    pairs = zip(parameters, peek_all(parameters), strict=True)
    return [version(p) + (version(record.shard.whole) if record.shard else 0) for p, record in pairs]


def _salt_of(parameters: Sequence[Tensor]) -> int:
    engine = peek(parameters[0]).engine if parameters else None
    peers = None if engine is None else engine.peers
    if peers is None and has_unknown_peers():
        return 0  # They may hold only some of these weights in common.
    own = _hash(*_digests(parameters))
    return _hash(*peers.gather(own)) if peers is not None and any(map(shard_of, parameters)) else own


def _common_digests(parameters: Sequence[Tensor]) -> list[int]:
    """The same on every rank, and so 0 for a sharded weight."""
    whole = [p for p in parameters if p.dtype is torch.bfloat16 and not (shard_of(p) or is_dtensor(p))]
    digests = dict(zip(whole, _digests(whole), strict=True))
    return [digests.get(parameter, 0) for parameter in parameters]


def _digests(parameters: Sequence[Tensor]) -> list[int]:
    """Of bf16 weights, with one wait for the device."""
    checksums = list(map(_checksum, parameters))
    rows = torch.stack([row.to(checksums[0].device) for row in checksums]).tolist() if checksums else []
    return [_hash(row) for row in rows]


def _checksum(weight: Tensor) -> Tensor:
    """Integer sums wrap, and so do not depend on their order. In a wider dtype they would copy the weight."""
    bits = weight.detach().reshape(-1).view(torch.int16)
    rest = len(bits) % _CHECKSUM_WIDTH
    sums = bits[rest:].view(-1, _CHECKSUM_WIDTH).sum(0, dtype=torch.int16)
    return sums + F.pad(bits[:rest], (0, _CHECKSUM_WIDTH - rest))


def _hash(*values: object) -> int:
    """48 bits, which pass between ranks as a float."""
    return int.from_bytes(hashlib.blake2s(repr(values).encode(), digest_size=6).digest())
