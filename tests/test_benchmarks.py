import re
import sys
from pathlib import Path

import pytest
import torch

from benchmarks import record

ROOT = Path(__file__).parent.parent


@pytest.fixture
def store(tmp_path, monkeypatch):
    """Record a command that prints its first argument, and exits with its second."""
    (tmp_path / "speed").mkdir()
    monkeypatch.setattr(record, "BENCHMARKS", tmp_path)
    monkeypatch.setattr(record, "git", lambda command, *_: "abc1234" if command == "rev-parse" else "")

    def store(text, *flags, code=0):
        program = "import sys; print(sys.argv[1]); sys.exit(int(sys.argv[2]))"
        command = ["python", "-c", program, text, str(code), "-m", "benchmarks.speed.steps"]
        monkeypatch.setattr(sys, "argv", ["record", *flags, "mine", *command])
        record.main()
        return (tmp_path / "speed/results/steps.mine.txt").read_text()

    return store


def test_a_result_is_headed_by_how_it_was_made(store):
    header, output = store("12 ms").split("\n\n")
    fields = dict(line.split(": ", 1) for line in header.splitlines())
    assert fields["command"].endswith("-m benchmarks.speed.steps")
    assert "cores" in fields["cpu"]
    assert (fields["torch"], fields["commit"], output) == (torch.__version__, "abc1234", "12 ms\n")


def test_a_result_is_replaced_or_added_to_but_never_by_a_failure(store):
    store("first")
    assert "first" not in store("second")
    with pytest.raises(SystemExit, match="nothing was stored"):
        store("third", code=3)
    assert re.findall(r"^[a-z]+$", store("fourth", "--append"), re.MULTILINE) == ["second", "fourth"]


def test_each_command_in_the_docs_has_a_script_and_each_result_a_command():
    pages = "".join(page.read_text() for page in (ROOT / "docs").rglob("*.md"))
    named = set(re.findall(r"-m benchmarks\.(\w+)\.(\w+)", pages))
    assert [name for name in named if not ROOT.joinpath("benchmarks", *name).with_suffix(".py").exists()] == []
    stored = {(file.parts[-3], file.name.partition(".")[0]) for file in ROOT.glob("benchmarks/*/results/*.txt")}
    assert stored <= named
