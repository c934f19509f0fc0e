"""The layout that several processes would write, read by one."""

import pytest
import torch

from mezzo.checkpoint import tensor_files
from mezzo.errors import UsageError
from tests.checkpoint.support import Holder, fingerprint, load, read_manifest, save, write_manifest

WHOLE = torch.arange(20.0).reshape(4, 5)
# Each rank's corner and shard. Uneven sharding leaves the last with nothing.
SHARDS = [([0, 0], WHOLE[:3]), ([3, 0], WHOLE[3:, :2]), ([3, 2], WHOLE[3:, 2:]), ([4, 0], WHOLE[4:])]


def save_in_shards(folder, shards):
    save(folder, weight=WHOLE)
    document = read_manifest(folder) | {"ranks": len(shards), "shards": {}}
    chunks = document["tensors"]["weight"]["chunks"] = []
    for rank, (offset, shard) in enumerate(shards):
        name = f"mezzo-{'0' * 16}-{rank:05}-00000.safetensors"
        document["shards"][name], stored = tensor_files.write(folder / name, {"shard": shard})
        chunks.append(stored["shard"]["chunks"][0] | {"offset": offset})
    write_manifest(folder, document)


def test_chunks_are_assembled(tmp_path):
    save_in_shards(tmp_path, SHARDS)
    assert fingerprint(load(tmp_path)["weight"]) == fingerprint(WHOLE)


@pytest.mark.parametrize(
    "first",
    [[], [([1, 0], WHOLE[:3])], [([2, 0], WHOLE[:3])], [([-4, 0], WHOLE[:3])]],
    ids=["gap", "overlap", "outside", "negative"],
)
def test_chunks_must_fill_the_tensor_once(tmp_path, first):
    save_in_shards(tmp_path, first + SHARDS[1:])
    with pytest.raises(UsageError, match="the chunks of 'weight' do not make up its shape"):
        load(tmp_path)


def test_per_rank_state_is_stored_as_rank_0_of_1(tmp_path):
    source, target = Holder({"per_rank": {"sum": WHOLE}, "scale": 2.0}), Holder()
    save(tmp_path, update=source, epoch=1)
    load(tmp_path, update=target)
    assert fingerprint(target.state) == fingerprint(source.state)

    document = read_manifest(tmp_path)
    entry = document["entries"]["update"]
    assert (document["ranks"], list(document["tensors"])) == (1, ["update/per_rank/0/sum"])
    assert entry["per_rank"] == [{"dict": [["sum", {"tensor": "update/per_rank/0/sum"}]]}]

    entry["per_rank"] *= 2
    write_manifest(tmp_path, document | {"ranks": 2})
    with pytest.raises(UsageError, match=r"'update'.*state of 2 processes"):
        load(tmp_path, update=target)
    assert load(tmp_path) == {"epoch": 1}
