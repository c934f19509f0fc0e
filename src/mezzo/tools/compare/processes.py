"""Giving each run a fresh process. Not `multiprocessing`, whose children run the user's script again."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

import cloudpickle  # type: ignore[import-untyped]
import torch

from mezzo import files
from mezzo.errors import UsageError
from mezzo.tools.compare.results import Run, Status, Train, Trial
from mezzo.tools.compare.running import record_error, run_here

IN_CHILD = "MEZZO_COMPARING"
_OUTPUT_TAIL = 2000


def pack(train: Train) -> bytes:
    """Functions of a script, a notebook or a closure go by value, with whatever they refer to."""
    try:
        return bytes(cloudpickle.dumps(train))
    except Exception as error:
        raise UsageError(
            f"train cannot be sent to another process: {error}. Make that object inside the function."
        ) from error


def run_in_child(packed: bytes, trial: Trial) -> Run:
    with tempfile.TemporaryDirectory(prefix="mezzo-compare-") as name, tempfile.TemporaryFile() as output:
        folder = Path(name)
        (folder / "function").write_bytes(packed)
        (folder / "trial").write_bytes(pickle.dumps((trial, sys.argv, torch.get_num_threads())))
        search_path = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
        with subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import child_main; child_main()", name],
            env=os.environ | {"PYTHONPATH": search_path, IN_CHILD: "1"},
            stdin=subprocess.PIPE,  # Never written: the child leaves when it closes.
            stdout=output,
            stderr=output,
            start_new_session=True,
        ) as child:
            try:
                child.wait()
            finally:
                _kill_with_workers(child.pid)
                child.wait()
        if (folder / "result").exists():
            run: Run = pickle.loads((folder / "result").read_bytes())
            return run
        output.seek(max(0, output.seek(0, os.SEEK_END) - _OUTPUT_TAIL))
        return _crashed_run(trial, child.returncode, output.read().decode(errors="replace"))


def _kill_with_workers(leader: int) -> None:
    with suppress(OSError):
        if sys.platform == "win32":
            os.kill(leader, signal.SIGTERM)
        else:
            os.killpg(leader, signal.SIGKILL)


def _crashed_run(trial: Trial, code: int, output: str) -> Run:
    if code == -9:
        detail = "Killed by SIGKILL, which the system sends when memory runs out."
        return Run(seed=trial.seed, status=Status.OUT_OF_MEMORY, detail=detail)
    cause = f"died of signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with code {code}"
    last_output = "".join(f" It last printed: {line}" for line in output.strip().splitlines()[-1:])
    return Run(seed=trial.seed, status=Status.FAILED, detail=f"Its process {cause}.{last_output}", traceback=output)


def child_main() -> None:
    """The program that a run's process executes."""
    folder = Path(sys.argv[1])
    threading.Thread(target=_leave_with_parent, args=[os.dup(0)], daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # Or a prompt would wait for ever.
    trial, sys.argv, threads = pickle.loads((folder / "trial").read_bytes())
    torch.set_num_threads(threads)
    try:
        train = pickle.loads((folder / "function").read_bytes())
    except Exception as error:
        run = Run(seed=trial.seed)
        record_error(run, error)
    else:
        run = run_here(train, trial)
    files.write_bytes(folder / "result", pickle.dumps(run))
    os._exit(0)  # A thread that the function left running must not hold up the next run.


def _leave_with_parent(pipe: int) -> None:
    """The pipe closes however the parent ends, even by `kill -9`."""
    os.read(pipe, 1)
    _kill_with_workers(os.getpid())
