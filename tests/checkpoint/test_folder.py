"""Whatever stops a save, the last complete checkpoint loads."""

import itertools
import os
import signal
import stat

import pytest
import torch

from mezzo.checkpoint import manifest, tensor_files
from mezzo.errors import MezzoError, UsageError
from tests.checkpoint import support
from tests.checkpoint.support import fingerprint, load, numbered, save, shard_files
from tests.distributed.cluster import fork_server

resource = pytest.importorskip("resource", reason="needs POSIX signals and limits")


def killed(save_function, path, at_call):
    child = fork_server().Process(target=support.save_and_die, args=(save_function, path, at_call))
    child.start()
    child.join()
    assert child.exitcode in (0, -signal.SIGKILL)
    return child.exitcode != 0


def test_a_kill_at_any_step_leaves_a_whole_checkpoint(tmp_path):
    survivors = []
    for at_call in itertools.count(1):
        save(tmp_path, **numbered(1))
        assert len(list(tmp_path.iterdir())) == 2, "the files of the killed save are cleared away"
        if not killed(support.save_with_mezzo, tmp_path, at_call):
            break
        loaded = load(tmp_path)
        assert fingerprint(loaded) == fingerprint(numbered(loaded["number"]))
        survivors.append(loaded["number"])
    assert survivors == sorted(survivors)
    assert survivors.count(1) >= 10
    assert survivors.count(2) >= 2


def test_a_kill_destroys_a_plain_pytorch_checkpoint(tmp_path):
    path = tmp_path / "last.pt"
    torch.save(numbered(1), path)
    assert killed(support.save_with_torch, path, at_call=1)
    with pytest.raises((RuntimeError, OSError, EOFError)):
        torch.load(path)


@pytest.mark.parametrize("large", [torch.ones(2**20), "x" * 2**22], ids=["shard", "manifest"])
def test_a_full_disk_keeps_the_last_checkpoint_and_leaves_nothing(tmp_path, large):
    save(tmp_path, **numbered(1))
    files = set(tmp_path.iterdir())
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**21, limits[1]))
    try:
        with pytest.raises(MezzoError, match=r"File too large\. Free some space") as raised:
            save(tmp_path, **numbered(2), large=large)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not isinstance(raised.value, UsageError)
    assert set(tmp_path.iterdir()) == files
    assert fingerprint(load(tmp_path)) == fingerprint(numbered(1))


def test_data_reaches_the_disk_before_the_commit_and_the_commit_before_any_deletion(tmp_path, monkeypatch):
    save(tmp_path, **numbered(1))
    events = []

    def record(name, describe):
        real = getattr(os, name)
        monkeypatch.setattr(os, name, lambda *args: (real(*args), events.append(describe(*args))))

    record("fsync", lambda file: "sync-folder" if stat.S_ISDIR(os.fstat(file).st_mode) else "sync-file")
    record("replace", lambda *paths: "commit")
    record("unlink", lambda path: "delete")
    save(tmp_path, **numbered(2))
    order = " ".join(event for event, _ in itertools.groupby(events))
    assert order.endswith("sync-file sync-folder sync-file commit sync-folder delete")


def test_an_interrupt_just_after_the_commit_keeps_the_new_checkpoint(tmp_path, monkeypatch):
    def replace_then_interrupt(*paths, replace=os.replace):
        replace(*paths)
        raise KeyboardInterrupt

    save(tmp_path, **numbered(1))
    monkeypatch.setattr(os, "replace", replace_then_interrupt)
    with pytest.raises(KeyboardInterrupt):
        save(tmp_path, **numbered(2))
    assert fingerprint(load(tmp_path)) == fingerprint(numbered(2))


def test_other_files_in_the_folder_are_left_alone(tmp_path):
    others = [tmp_path / name for name in ("manifest.json", "model.safetensors", "mezzo-best.safetensors")]
    for path in others:
        path.write_text("mine")
    save(tmp_path / "inner", **numbered(0))
    save(tmp_path, **numbered(1))
    save(tmp_path, **numbered(2))
    assert [path.read_text() for path in others] == ["mine"] * 3
    assert load(tmp_path / "inner")["number"] == 0
    with pytest.raises(UsageError, match="a file is in the way"):
        save(others[0], epoch=1)


def test_a_second_save_is_refused_while_one_is_under_way(tmp_path, monkeypatch):
    def write_then_save_again(*arguments, write=tensor_files.write):
        written = write(*arguments)
        with pytest.raises(MezzoError, match="Another save"):
            save(tmp_path, number=2)
        return written

    monkeypatch.setattr(tensor_files, "write", write_then_save_again)
    save(tmp_path, **numbered(1))
    assert fingerprint(load(tmp_path)) == fingerprint(numbered(1))


@pytest.mark.parametrize(("owner", "step", "survivor"), [(manifest, "loads", 2), (tensor_files, "Reader", 1)])
def test_a_load_survives_a_save_that_overtakes_it(tmp_path, monkeypatch, owner, step, survivor):
    real = getattr(owner, step)

    def overtaken(*arguments):
        result = real(*arguments)
        monkeypatch.undo()
        save(tmp_path, **numbered(2))
        return result

    save(tmp_path, **numbered(1))
    monkeypatch.setattr(owner, step, overtaken)
    assert fingerprint(load(tmp_path)) == fingerprint(numbered(survivor))


def test_a_large_state_is_split_into_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(tensor_files, "SHARD_BYTES", 100)
    tensors = [torch.randn(size) for size in (10, 10, 10, 100, 10)]
    save(tmp_path, tensors=tensors)
    assert len(shard_files(tmp_path)) == 4
    assert fingerprint(load(tmp_path)["tensors"]) == fingerprint(tensors)


def test_saving_copies_one_tensor_at_a_time(tmp_path):
    # Transposed, so that each must be copied to be written.
    tensors = [torch.randn(256, 256).T for _ in range(16)]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as run:
        save(tmp_path, tensors=tensors)
    changes = [event.self_cpu_memory_usage for event in sorted(run.events(), key=lambda e: e.time_range.start)]
    assert max(itertools.accumulate(changes)) == tensors[0].nbytes
