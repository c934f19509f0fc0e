"""The program that a run's process executes."""

import os
import pickle
import sys
import threading
from pathlib import Path

import torch

from mezzo import files
from mezzo.tools.compare.processes import FUNCTION, RESULT, TRIAL, kill_with_workers
from mezzo.tools.compare.records import Run
from mezzo.tools.compare.running import record_error, run_here


def main(folder: Path) -> None:
    threading.Thread(target=_leave_with_parent, args=[os.dup(0)], daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # Or a prompt would wait for ever.
    trial, sys.argv, threads = pickle.loads((folder / TRIAL).read_bytes())
    torch.set_num_threads(threads)
    try:
        train = pickle.loads((folder / FUNCTION).read_bytes())
    except Exception as error:
        record_error(run := Run(seed=trial.seed), error)
    else:
        run = run_here(train, trial)
    files.write_bytes(folder / RESULT, pickle.dumps(run))
    os._exit(0)  # A thread that the function left running must not hold up the next run.


def _leave_with_parent(pipe: int) -> None:
    """The pipe closes however the parent ends, even by `kill -9`."""
    os.read(pipe, 1)
    kill_with_workers(os.getpid())


if __name__ == "__main__":
    main(Path(sys.argv[1]))
