import contextlib
import copy
import os
import random
import re
import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mezzo.checkpoint import manifest
from mezzo.errors import MezzoError, UsageError
from tests.checkpoint import sample_run
from tests.checkpoint.mutation import HUGE, mutate, replace_tensor, slots
from tests.checkpoint.support import (
    Holder,
    load,
    network,
    read_manifest,
    save,
    shard_files,
    states,
    trained,
    write_manifest,
)


@pytest.mark.parametrize("damaged", ["manifest", "shard"])
def test_a_flipped_bit_in_any_byte_is_caught(tmp_path, damaged):
    save(tmp_path, epoch=3, rate=1e-5, weight=torch.randn(3), mask=torch.tensor([True]))
    path = tmp_path / manifest.NAME if damaged == "manifest" else shard_files(tmp_path)[0]
    with path.open("r+b", buffering=0) as file:
        for position, byte in enumerate(path.read_bytes()):
            file.seek(position)
            file.write(bytes([byte ^ 1 << position % 8]))
            with pytest.raises(UsageError, match=re.escape(path.name)):
                load(tmp_path)
            file.seek(position)
            file.write(bytes([byte]))
    assert load(tmp_path)["epoch"] == 3


def test_plain_pytorch_loads_a_flipped_bit(tmp_path):
    weight = torch.randn(3)
    path = tmp_path / "weight.pt"
    torch.save(weight, path)
    raw = bytearray(path.read_bytes())
    raw[raw.index(weight.numpy().tobytes())] ^= 1
    path.write_bytes(raw)
    assert not torch.equal(torch.load(path), weight)


def rewrite(change):
    return lambda path: path.write_bytes(change(path.read_bytes()))


@pytest.mark.parametrize("damaged", ["manifest", "shard"])
@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.unlink(),
        lambda path: (path.unlink(), path.mkdir()),
        lambda path: (path.unlink(), os.mkfifo(path)),
        rewrite(lambda raw: b""),
        rewrite(lambda raw: raw[:-1]),
        rewrite(lambda raw: raw + b" "),
        rewrite(lambda raw: raw[:-1] + b"\xff"),
        rewrite(lambda raw: b"[" * len(raw)),
        rewrite(lambda raw: b'{"name": "a web app"}'),
    ],
    ids=["missing", "folder", "pipe", "empty", "truncated", "longer", "last byte", "brackets", "other json"],
)
def test_a_damaged_file_is_named_and_changes_nothing(tmp_path, damaged, damage):
    model, optimizer = trained()
    save(tmp_path, model=model, optimizer=optimizer)
    path = tmp_path / manifest.NAME if damaged == "manifest" else shard_files(tmp_path)[0]
    damage(path)
    model, optimizer = trained()
    before = states(model, optimizer)
    with pytest.raises(UsageError, match=re.escape(path.name)):
        load(tmp_path, model=model, optimizer=optimizer)
    assert states(model, optimizer) == before


def test_what_is_not_a_checkpoint_is_refused(tmp_path):
    torch.save(network().state_dict(), tmp_path / "model.pt")
    for path in (tmp_path, tmp_path / "model.pt", tmp_path / "absent"):
        with pytest.raises(UsageError, match=f"{re.escape(str(path))} is not a checkpoint"):
            load(path, model=network())


def test_a_newer_version_asks_for_an_upgrade(tmp_path):
    save(tmp_path, epoch=1)
    write_manifest(tmp_path, read_manifest(tmp_path) | {"version": 4})
    with pytest.raises(UsageError, match=r"has version 4.*Upgrade mezzo"):
        load(tmp_path)


@pytest.mark.parametrize("absolute", [True, False])
def test_a_manifest_cannot_point_outside_its_folder(tmp_path, absolute):
    folder = tmp_path / "run"
    save(folder, weight=torch.ones(2))
    [shard] = shard_files(folder)
    outside = shard.rename(tmp_path / shard.name)
    name = str(outside) if absolute else f"../{shard.name}"
    document = read_manifest(folder)
    document["shards"] = {name: document["shards"][shard.name]}
    document["tensors"]["weight"]["chunks"][0]["file"] = name
    write_manifest(folder, document)
    with pytest.raises(UsageError, match="not the name of a shard in its folder"):
        load(folder)


def test_any_manifest_loads_or_raises_a_mezzo_error(tmp_path):
    def build():
        model = torch.nn.Linear(2, 2)
        optimizer = torch.optim.Adam(model.parameters())
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        update = Holder({"sum": torch.eye(2).to_sparse(), "per_rank": b"seed"})
        return {"model": model, "optimizer": optimizer, "update": update}

    save(tmp_path, **build(), odd=(2**70, torch.ones(1, dtype=torch.cfloat), torch.ones(1).numpy()))
    original = read_manifest(tmp_path)
    parts = [parent[key] for parent, key in slots(original)]
    junk = st.sampled_from([None, True, -1, 0, 1, 2**64, 0.5, "", "x", [], {}, [[]], [0, 0], {"tuple": []}])
    # Parts of the manifest itself get further past the checks than junk does.
    edits = st.tuples(st.sampled_from(range(len(parts))), st.just(...) | junk | st.sampled_from(parts))

    @settings(max_examples=400, derandomize=True)
    @given(edits)
    def fuzz(edit):
        document = copy.deepcopy(original)
        position, replacement = edit
        parent, key = list(slots(document))[position]
        if replacement is ...:
            del parent[key]
        else:
            parent[key] = replacement
        write_manifest(tmp_path, document)
        live = build()
        before = states(*live.values())
        with contextlib.suppress(MezzoError):
            load(tmp_path, **live)
            return
        assert states(*live.values()) == before

    fuzz()


@pytest.mark.parametrize("precision", ["fp16", "bf16-compact", "bf16-minimal"])
def test_a_run_with_any_damage_behind_its_checksums_loads_or_is_refused(tmp_path, precision):
    sample_run.save(tmp_path / "sound", precision)

    @given(st.integers(0, 2**32))
    def fuzz(seed):
        folder = tmp_path / "damaged"
        shutil.rmtree(folder, ignore_errors=True)
        mutate(shutil.copytree(tmp_path / "sound", folder), random.Random(seed))
        runtime, run = sample_run.build(precision)
        before = states(run["model"], run["optimizer"], run["update"])
        with contextlib.suppress(MezzoError):
            runtime.load(folder, **run)
            return
        assert states(run["model"], run["optimizer"], run["update"]) == before

    fuzz()


def test_a_short_moment_never_reaches_a_fused_step(tmp_path):
    model, optimizer = trained(fused=True)
    save(tmp_path, model=model, optimizer=optimizer)
    document = read_manifest(tmp_path)
    replace_tensor(tmp_path, document, "optimizer/groups/0/params/0.weight/state/exp_avg", torch.zeros(1))
    write_manifest(tmp_path, document)
    with pytest.raises(UsageError, match=r"the exp_avg of '0\.weight' does not have its shape"):
        load(tmp_path, model=model, optimizer=optimizer)


def test_no_bytes_are_read_twice_to_fill_a_larger_tensor(tmp_path):
    save(tmp_path, weight=torch.ones(4))
    document = read_manifest(tmp_path)
    stored = document["tensors"]["weight"]
    stored |= {"shape": [8], "chunks": [stored["chunks"][0] | {"offset": [at]} for at in (0, 4)]}
    write_manifest(tmp_path, document)
    with pytest.raises(UsageError, match="two chunks name the same bytes"):
        load(tmp_path)


ROWS = {"tensor": "rows"}


@pytest.mark.parametrize(
    "state",
    [
        {"dict": [ROWS]},
        {"state_dict": [ROWS, None]},
        {"defaultdict": ["list", ROWS]},
        {"deque": [ROWS, None]},
        {"numpy": ["<f4", ROWS, {"bytes": ROWS}]},
        {"sparse_coo": [ROWS, ROWS, ROWS, False]},
    ],
    ids=lambda state: next(iter(state)),
)
def test_an_empty_tensor_of_endless_rows_is_never_taken_for_a_list(tmp_path, state):
    save(tmp_path, rows=torch.empty(HUGE, 0))
    document = read_manifest(tmp_path)
    document["entries"]["rows"]["state"] = state
    write_manifest(tmp_path, document)
    with pytest.raises(UsageError, match="'rows' cannot be decoded"):
        load(tmp_path)


def test_junk_from_another_number_of_ranks_is_refused(tmp_path):
    save(tmp_path, draws=torch.Generator())
    document = read_manifest(tmp_path)
    document["entries"]["draws"]["per_rank"] = [None, None]
    write_manifest(tmp_path, document)
    with pytest.raises(UsageError, match="Cannot load 'draws'"):
        load(tmp_path, draws=torch.Generator())
