import gc
from pathlib import Path

import pytest

from mezzo.cli import main
from tests.cli.conftest import Result
from tests.tools.doctor.support import write


@pytest.fixture(autouse=True)
def small_heap():
    """A lean optimiser's model is searched for among all objects, and a test process holds millions."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def mezzo_command(tmp_path, monkeypatch, capsys):
    """Write `source` to main.py in an empty folder, and run a command line there."""
    monkeypatch.chdir(tmp_path)

    def mezzo_command(source, line):
        write(Path("main.py"), source)
        return Result(main(line.split()), *capsys.readouterr())

    return mezzo_command
