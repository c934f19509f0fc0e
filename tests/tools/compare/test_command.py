import json
from pathlib import Path

import pytest

from mezzo.cli import main
from mezzo.recipes.latent.task import LatentDiffusion
from mezzo.recipes.loop import Trainer
from mezzo.training.releasing import Releaser

TINY = "layers = 1\nheads = 2\nwidth = 16\ncontext = 8\nbatch_size = 4\n"


@pytest.fixture
def command(started, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("tiny.toml").write_text(TINY)
    Path("text.txt").write_text("green bottles, hanging on the wall.\n" * 60)
    return lambda *flags: main(["compare", "gpt", "--config", "tiny.toml", "--data", "text.txt", *flags])


def test_the_command_prints_the_table_and_writes_both_files(command, started, capsys):
    assert command("--precision", "bf16", "--steps", "6", "--seed", "7", "--seeds", "2", "--device", "cpu") == 0
    assert started == [("fp32", 7), ("bf16", 7), ("fp32", 8)]
    saved = json.loads(Path("runs/compare-gpt/compare.json").read_text())
    assert [len(row["losses"]) for row in saved["presets"]] == [6, 6]
    assert abs(saved["presets"][1]["distance"]) < saved["spread"]
    assert f"Recommended: {saved['recommended']}." in capsys.readouterr().out
    assert "blocks.0" in Path("runs/compare-gpt/compare.html").read_text("utf-8")


@pytest.mark.parametrize(
    "flags",
    [("--data", "absent"), ("--steps", "0"), ("--out", "text.txt/below"), ("--seed", str(2**63 - 1))],
    ids=lambda flags: flags[0],
)
def test_bad_input_is_one_line_and_starts_nothing(command, started, capsys, flags):
    assert command(*flags) == 2
    assert capsys.readouterr().err.count("\n") == 1
    assert not started
    assert not Path("runs").exists()


def test_every_run_of_a_latent_recipe_learns_from_one_trained_autoencoder(started, tmp_path, monkeypatch):
    data = set()
    stages = []
    begin = LatentDiffusion.begin
    train_step = Trainer.train_step

    def noting_data(task):
        begin(task)
        data.add((task.train_latents.tobytes(), task.embed([""])[0].numpy().tobytes()))

    monkeypatch.setattr(LatentDiffusion, "begin", noting_data)
    monkeypatch.setattr(Trainer, "train_step", lambda trainer: stages.append(trainer.stage) or train_step(trainer))
    config = str(Path(__file__).parents[2] / "recipes/unet/tiny.toml")
    flags = ["--precision", "bf16", "--steps", "1", "--seeds", "2", "--device", "cpu", "--out", str(tmp_path)]
    assert main(["compare", "unet", "--config", config, *flags]) == 0
    assert stages == ["autoencoder"] * 4 + [None] * 3
    assert len(data) == 1


def test_the_setting_for_released_gradients_is_honoured(command, monkeypatch):
    Path("tiny.toml").write_text(TINY + "release_gradients = true\n")
    steps = []
    release = Releaser.__call__
    monkeypatch.setattr(Releaser, "__call__", lambda *given: (steps.append(release(*given)), steps[-1])[1])
    assert command("--precision", "fp32", "--steps", "6", "--seeds", "2", "--device", "cpu") == 0
    assert [step.stepped for step in steps] == [True] * 12
