import math
from pathlib import Path

import pytest
import torch

from mezzo import Policy
from mezzo.recipes.folder import RunFolder
from mezzo.recipes.gpt import LanguageModelling
from tests.cli.inspection import assert_same_run, metrics, snapshot, summary


@pytest.mark.parametrize(
    ("precision", "dtype"), [("fp32", torch.float32), ("bf16", torch.bfloat16), ("fp16", torch.float16)]
)
def test_it_learns_in_the_precision_asked_for(train, precision, dtype):
    matmul_dtypes = set()

    def record(module, inputs, output):
        if isinstance(module, torch.nn.Linear):
            matmul_dtypes.add(output.dtype)

    with torch.nn.modules.module.register_module_forward_hook(record):
        result = train("--precision", precision, "--steps", "62")
    assert result.code == 0
    assert matmul_dtypes == {dtype}
    report, rows = summary("run"), metrics("run")
    assert (report["recipe"], report["precision"], report["steps"]) == ("gpt", precision, 62)
    assert report["val_loss"] == rows[-1]["val_loss"] < 0.6 * rows[0]["train_loss"]
    assert report["quality"] == {"name": "perplexity", "value": pytest.approx(math.exp(report["val_loss"]))}
    assert [row["step"] for row in rows if "val_loss" in row] == [*range(4, 62, 4), 62]
    assert "step  4/62  train loss" in result.out
    assert "\x1b" not in result.out


def test_no_flags_means_embedded_text_and_a_default_folder(cli):
    assert cli("train", "gpt", "--steps", "1").code == 0
    assert summary("runs/gpt")["steps"] == 1


def test_a_runs_config_repeats_it_and_a_seed_changes_it(cli, train):
    train("--seed", "5", "--steps", "6")
    cli("train", "gpt", "--config", "run/config.toml", "--out", "again")
    assert_same_run("run", "again")
    train("--steps", "6", out="other")
    assert metrics("other") != metrics("run")


def test_accumulating_equals_a_larger_batch(train, configure):
    train()
    configure(batch_size=2, accumulate=2)
    train(out="halves")
    for whole, halves in zip(metrics("run"), metrics("halves"), strict=True):
        assert halves["train_loss"] == pytest.approx(whole["train_loss"], rel=1e-3)
        assert halves["grad_norm"] == pytest.approx(whole["grad_norm"], rel=1e-3)


def test_evaluating_and_saving_do_not_disturb_training(train, configure):
    configure(dropout=0.2)
    train()
    configure(dropout=0.2, eval_every=99, checkpoint_every=99)
    train(out="quiet")
    assert metrics("run")[-1] == metrics("quiet")[-1]


@pytest.mark.parametrize("change", [{"dropout": 0.2}, {"clip_norm": 0}, {"weight_decay": 0}, {"betas": [0, 0.9]}])
def test_settings_take_effect(train, configure, change):
    train()
    configure(**change)
    train(out="changed")
    assert summary("changed")["val_loss"] != summary("run")["val_loss"]


def test_the_compiled_model_is_the_one_that_trains(train, configure, monkeypatch):
    graphs, compile_ = [], torch.compile

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda model: compile_(model, backend=backend, fullgraph=True))
    train()
    configure(compile=True)
    assert train(out="compiled").code == 0
    assert len(graphs) == 1
    assert summary("compiled")["val_loss"] == pytest.approx(summary("run")["val_loss"], rel=1e-4)


def test_a_skipped_step_is_logged_and_holds_the_schedule(train, monkeypatch):
    loss = LanguageModelling.loss

    def poisoned(self, model, batch):
        value, weight = loss(self, model, batch)
        return value * (math.nan if batch == 3 else 1), weight

    monkeypatch.setattr(LanguageModelling, "loss", poisoned)
    assert train().code == 0
    before, skipped, after = metrics("run")[2:5]
    assert (skipped["skipped"], skipped["train_loss"], summary("run")["skipped_steps"]) == (True, None, 1)
    assert before["learning_rate"] > skipped["learning_rate"] == after["learning_rate"]
    assert summary("run")["train_loss"] > 0


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "does not exist"),
        (b"", "is empty"),
        (b"\xef\xbb\xbf", "is empty"),
        (b"a few words", "too short"),
        (b"\x89PNG\r\n\x1a\n" * 99, "binary"),
        (b"text" * 2000 + b"\0", "binary"),
        ("café ".encode("latin-1") * 99, "Save it as UTF-8"),
    ],
    ids=["missing", "empty", "only a mark", "short", "image", "late zero", "latin-1"],
)
def test_bad_data_is_one_line_and_leaves_no_folder(train, content, message):
    if content is not None:
        Path("bad.txt").write_bytes(content)
    assert train("--data", "bad.txt", out="new/run").refused(message)
    assert not Path("new").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--precision", "bf61"], "Unknown precision 'bf61'"),
        (["--device", "cuda:99"], "not available"),
        (["--steps", "-1"], "'steps' must be"),
        (["--steps", "many"], "'--steps'"),
        (["--stesp", "1"], "--steps"),
        (["--config", "absent.toml"], "absent.toml"),
        (["--data", ""], "'data' must be"),
        (["--out", "text.txt"], "Cannot train in text.txt"),
        (["--resume"], "holds no run"),
    ],
)
def test_bad_flags_are_one_line_and_leave_no_folder(train, flags, message):
    assert train(*flags).refused(message)
    assert not Path("run").exists()


def test_running_out_of_memory_is_explained(train, monkeypatch):
    monkeypatch.setattr("mezzo.recipes.gpt.build_model", lambda *_: torch.empty(2**60))
    assert train().refused("Out of memory", code=1)
    assert not Path("run").exists()


def test_a_run_is_never_overwritten(train):
    train()
    before = snapshot("run")
    assert train().refused("already holds a run")
    assert snapshot("run") == before


def test_other_files_are_neither_overwritten_nor_cleaned_up(train):
    Path("run").mkdir()
    Path("run/config.toml").write_text("mine")
    assert train().refused("would overwrite")
    Path("run/config.toml").rename("run/notes.txt")
    assert train("--data", "absent").code == 2
    assert [path.name for path in Path("run").iterdir()] == ["notes.txt"]
    assert train().code == 0
    assert Path("run/notes.txt").read_text() == "mine"


def test_a_folder_has_one_trainer_at_a_time(train, resume):
    with RunFolder(Path("run")).create():
        assert train().refused("Another process")
    train()
    with RunFolder(Path("run")).hold():
        assert resume("--steps", "20").refused("Another process")


def test_a_policy_file_travels_with_the_run(train, cli):
    policy = Policy.parse("bf16").replace(keep_fp32="lm_head")
    policy.save("mine.json")
    train("--precision", "mine.json")
    Path("mine.json").unlink()
    Path("run").rename("moved")
    assert Policy.parse("moved/policy.json") == policy
    result = cli("sample", "moved", "--tokens", "2")
    assert result.code == 0
    assert "saved under" not in result.err
