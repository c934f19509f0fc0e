import pickle

import pytest

from mezzo.tools.compare import processes
from mezzo.tools.compare.running import run_here


@pytest.fixture
def started(monkeypatch):
    """The trials so far. They run in this process, since a new one takes seconds to import torch."""
    trials = []

    def run_in_child(packed, trial):
        trials.append((str(trial.policy), trial.seed))
        return run_here(pickle.loads(packed), trial)

    monkeypatch.setattr(processes, "run_in_child", run_in_child)
    return trials
