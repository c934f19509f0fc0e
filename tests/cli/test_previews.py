"""The plot and the samples that a run writes as it goes."""

import sys
from pathlib import Path

import pytest
from PIL import Image

from mezzo import MezzoError
from mezzo.recipes import plot
from mezzo.recipes.gpt import LanguageModelling
from tests.cli.inspection import metrics


@pytest.fixture
def plotting():
    """Left on."""


def test_the_plot_and_samples_appear_while_training(train, monkeypatch):
    loss, seen = LanguageModelling.loss, {}

    def watching(self, model, batch):
        seen[batch] = {path.name: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
        return loss(self, model, batch)

    monkeypatch.setattr(LanguageModelling, "loss", watching)
    monkeypatch.setattr(plot, "PAUSE_SECONDS", 0)
    train()
    assert {"loss.png", "step-000004.txt"} <= seen[4].keys() - seen[3].keys()
    assert sorted(path.name for path in Path("run/samples").iterdir()) == [f"step-{n:06}.txt" for n in (4, 8, 12)]
    assert Path("run/loss.png").read_bytes() != seen[4]["loss.png"]
    with Image.open("run/loss.png") as picture:
        assert picture.size == (700, 400)


def test_a_users_own_plot_is_left_alone(train):
    Path("run").mkdir()
    Path("run/loss.png").write_text("Mine.")
    result = train()
    assert (result.code, result.err.count("No loss plot")) == (0, 1)
    assert Path("run/loss.png").read_text() == "Mine."


def test_gpt_trains_without_the_extra_and_says_what_it_lacks(train, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    result = train()
    assert (result.code, result.err.count("'recipes' extra: pip install")) == (0, 1)


def test_a_failed_preview_does_not_end_the_run(train, monkeypatch):
    def overflowing(self, model):
        raise MezzoError("Not finite.")

    monkeypatch.setattr(LanguageModelling, "preview", overflowing)
    result = train()
    assert result.code == 0
    assert "No samples at step 4. Not finite." in result.err


def test_an_average_evaluates_and_samples_but_does_not_touch_training(cli, train, configure):
    train(out="plain")
    configure(ema_decay=0.99)
    train()
    plain, averaged = metrics("plain"), metrics("run")
    assert [row["train_loss"] for row in averaged] == [row["train_loss"] for row in plain]
    assert averaged[-1]["val_loss"] != plain[-1]["val_loss"]
    assert cli("sample", "run", "--tokens", "32").out == Path("run/samples/step-000012.txt").read_text()


@pytest.mark.parametrize("out", ["book/runs/gpt", "book"])
def test_what_a_run_writes_inside_its_data_is_not_data(train, resume, out):
    Path("book").mkdir()
    Path("text.txt").rename("book/text.txt")
    assert train("--data", "book", out=out).code == 0
    assert resume("--steps", "13", out=out)[::2] == (0, "")
