from pathlib import Path
from typing import NamedTuple

import pytest

from mezzo.cli import main
from mezzo.recipes.plot import LossPlot

TEXT = "".join(f"{n} green bottles, hanging on the wall.\n" for n in range(60, 0, -1))
TINY = {
    "data": "text.txt",
    "device": "cpu",
    "precision": "fp32",
    "layers": 1,
    "heads": 2,
    "width": 16,
    "context": 8,
    "batch_size": 4,
    "steps": 12,
    "warmup_steps": 2,
    "learning_rate": 0.02,
    "eval_every": 4,
    "checkpoint_every": 5,
}


class Result(NamedTuple):
    code: int
    out: str
    err: str

    def refused(self, message, code=2):
        """Whether the command gave just one line, an error that holds `message`."""
        return (self.code, self.out, self.err.count("\n")) == (code, "", 1) and message in self.err


@pytest.fixture
def configure(tmp_path, monkeypatch):
    """Work in an empty folder with text.txt, and write tiny.toml there with the given changes."""
    monkeypatch.chdir(tmp_path)
    Path("text.txt").write_text(TEXT)

    def configure(**changes):
        lines = (f"{name} = {value!r}\n".replace("True", "true") for name, value in (TINY | changes).items())
        Path("tiny.toml").write_text("".join(lines))

    configure()
    return configure


@pytest.fixture
def plotting(monkeypatch):
    """A plot takes longer than a tiny run, so only `test_previews.py`, which overrides this fixture, draws any."""
    monkeypatch.setattr(LossPlot, "refresh", lambda self, last: None)


@pytest.fixture
def cli(configure, plotting, capsys):
    return lambda *arguments: Result(main(arguments), *capsys.readouterr())


@pytest.fixture
def train(cli):
    return lambda *flags, out="run": cli("train", "gpt", "--config", "tiny.toml", "--out", out, *flags)


@pytest.fixture
def resume(cli):
    return lambda *flags, out="run": cli("train", "gpt", "--out", out, "--resume", *flags)
