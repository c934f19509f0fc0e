"""Random damage to a checkpoint, with its checksums made to match again, so that it reaches the code behind them."""

import copy
import json
import zlib

import torch

from mezzo.checkpoint import tensor_files
from tests.checkpoint.support import read_manifest, shard_files, write_manifest

HUGE = 2**40
JUNK = [None, True, -1, 0, 1, 3, HUGE, 2**64, 0.5, "", "x", "\0", "\ud800", [], {}, [[]], [0, 0], [HUGE, 0], [HUGE]]
JUNK += [{"float": "nan"}, {"int": "f" * 5000}, {"Size": [HUGE]}, {"lazy": ["UninitializedBuffer", "float32"]}]
JUNK += [{"dict": []}, {"tuple": []}, {"dtype": "bool"}, {"device": "meta"}, "F8_E8M0", "BOOL", "F64", "U8"]
TAGS = ["tensor", "int", "float", "tuple", "set", "Size", "dict", "OrderedDict", "Counter", "state_dict", "deque"]
TAGS += ["defaultdict", "complex", "bytes", "numpy", "lazy", "sparse_coo", "as_complex", "as_dtype"]
SHAPES = [(), (0,), (1,), (2,), (3, 2), (625,), (2, 1, 2)]


def slots(node):
    """Every (container, key) in a JSON document."""
    if isinstance(node, dict | list):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield node, key
            yield from slots(node[key])


def edit(document, rng):
    """Change one place in a JSON document."""
    places = list(slots(document))
    if not places:
        return
    parent, key = rng.choice(places)
    donor, donated = rng.choice(places)
    match rng.choice(["delete", "junk", "transplant", "wrap", "repeat"]):
        case "delete":
            del parent[key]
        case "junk":
            parent[key] = copy.deepcopy(rng.choice(JUNK))
        case "transplant":
            parent[key] = copy.deepcopy(donor[donated])
        case "wrap":
            parent[key] = {rng.choice(TAGS): rng.choice([parent[key], [parent[key]], [parent[key], None]])}
        case "repeat":
            parent[key] = copy.deepcopy(parent[key] * 2 if isinstance(parent[key], list) else [parent[key]] * 2)


def replace_tensor(folder, document, name, tensor):
    file = f"mezzo-{'0' * 16}-00000-{len(document['shards']):05}.safetensors"
    document["shards"][file], stored = tensor_files.write(folder / file, {name: tensor})
    document["tensors"] |= stored


def _edit_entries(folder, document, rng):
    edit(rng.choice(list(document["entries"].values())), rng)


def _edit_anything(folder, document, rng):
    edit(document, rng)


def _edit_tensor(folder, document, rng):
    """Random bytes, in another shape, another dtype or neither."""
    name, stored = rng.choice(list(document["tensors"].items()))
    shape = rng.choice([stored["shape"], rng.choice(SHAPES)])
    dtype = rng.choice([getattr(torch, stored["dtype"]), rng.choice(list(tensor_files.DTYPES))])
    generator = torch.Generator().manual_seed(rng.randrange(2**32))
    raw = torch.randint(256, (*shape, dtype.itemsize), dtype=torch.uint8, generator=generator)
    replace_tensor(folder, document, name, raw.view(dtype).reshape(shape))


def _edit_header(folder, document, rng):
    path = rng.choice(shard_files(folder))
    raw = path.read_bytes()
    end = 8 + int.from_bytes(raw[:8], "little")
    table = json.loads(raw[8:end])
    edit(table, rng)
    text = json.dumps(table).encode()
    _reseal(path, len(text).to_bytes(8, "little") + text + raw[end:], document)


def _edit_bytes(folder, document, rng):
    path = rng.choice(shard_files(folder))
    raw = bytearray(path.read_bytes())
    at = rng.randrange(rng.choice([8, len(raw)]))
    raw[at : at + rng.choice([0, 1, 1, 8, len(raw)])] = bytes([rng.randrange(256)]) * rng.choice([0, 1, 1, 8])
    _reseal(path, raw, document)


def _reseal(path, raw, document):
    path.write_bytes(raw)
    header = raw[: 8 + int.from_bytes(raw[:8], "little")]
    document["shards"][path.name] = {"size": len(raw), "header_crc32": zlib.crc32(header)}


def mutate(folder, rng):
    """Up to three changes. Those that keep the manifest well formed come first, since they need it to be."""
    document = read_manifest(folder)
    earlier = rng.choice([0, 0, 1, 2])
    for _ in range(earlier):
        _edit_tensor(folder, document, rng)
    last = [_edit_entries, _edit_entries, _edit_entries, _edit_anything, _edit_header, _edit_bytes]
    if not earlier or rng.random() < 0.3:
        rng.choice(last)(folder, document, rng)
    write_manifest(folder, document)
