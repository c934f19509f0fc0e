import os
import signal
import subprocess
import sys

import pytest

from mezzo.tools.compare import processes
from tests.tools.compare.support import regression, run, trial

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Needs POSIX signals.")

SCRIPT = """
import os
from tests.tools.compare.support import regression

def making(steps):
    def train(rt, seed):
        print("Not for the table.")
        return [os.getpid(), *regression(rt, seed, steps)]
    return train
"""


def before_waiting(monkeypatch, action):
    children = []
    wait = subprocess.Popen.wait

    def act_then_wait(child, timeout=None):
        if not children:
            children.append(child)
            action(child)
        return wait(child, timeout)

    monkeypatch.setattr(subprocess.Popen, "wait", act_then_wait)
    return children


def test_a_closure_from_a_script_runs_in_another_process(capfd):
    script = {"__name__": "__main__"}
    exec(SCRIPT, script)
    found = processes.run_in_child(processes.pack(script["making"](8)), trial(seed=5))
    assert found.finished, found.traceback
    assert found.losses[0] != os.getpid()
    assert found.losses[1:] == run(regression, seed=5).losses
    assert capfd.readouterr().out == ""
    assert (found.peak_bytes or 0) < 2**23  # The code of PyTorch's that a first step pages in is more than this.


def test_a_killed_process_ran_out_of_memory(monkeypatch):
    before_waiting(monkeypatch, subprocess.Popen.kill)
    assert processes.run_in_child(processes.pack(regression), trial()).status == "out of memory"


def test_a_process_that_dies_is_known_by_its_last_line(monkeypatch):
    start = subprocess.Popen.__init__
    dying = [sys.executable, "-c", "raise SystemExit('first\\nlast')"]
    monkeypatch.setattr(subprocess.Popen, "__init__", lambda child, _, **options: start(child, dying, **options))
    found = processes.run_in_child(processes.pack(regression), trial())
    assert (found.status, found.detail) == ("failed", "Its process exited with code 1. It last printed: last")


def test_ctrl_c_leaves_no_child(monkeypatch):
    children = before_waiting(monkeypatch, lambda child: signal.default_int_handler(signal.SIGINT, None))
    with pytest.raises(KeyboardInterrupt):
        processes.run_in_child(processes.pack(regression), trial())
    assert children[0].returncode == -signal.SIGKILL
