"""`make gpu`: `mezzo check`, the GPU tests and the GPU benchmarks, in under ten minutes.

Each stage is a process with a time limit, and writes to a file of its own as it goes. One that fails stops no other.
On the pretend device this is a rehearsal, at toy sizes.
"""

import argparse
import contextlib
import importlib.util
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks import record
from benchmarks.gpu.common import REHEARSAL, SKIPPED
from tests import pretend_cuda

ROOT = Path(__file__).resolve().parents[2]
# Leaves room within ten minutes for starting, and for the summary.
SECONDS = 570
# What an interrupted stage is given to report, before it is killed.
GRACE_SECONDS = 12
# Each holds a CUDA context, and imports every test file.
MOST_TEST_WORKERS = 8
# `mezzo check --device cuda --json FILE`, on a machine whose typer may be missing or too old for the command line.
CHECK = (
    "import pathlib, sys; from mezzo.tools.check.command import check; "
    'sys.exit(check("cuda", pathlib.Path(sys.argv[1]), print))'
)


class Stage(NamedTuple):
    name: str
    seconds: float
    arguments: list[str]
    """Python's."""
    needs: tuple[str, ...] = ()


class Result(NamedTuple):
    name: str
    status: str
    seconds: float
    last_line: str

    @property
    def has_failed(self):
        return self.status not in ("passed", "skipped")

    def __str__(self):
        return f"{self.name:16}{self.status:12}{self.seconds:5.0f} s  {self.last_line[:150]}"


def stages(out, is_rehearsal):
    """The most valuable first. Few will use all of their time, so their limits add up to more than there is."""
    toy = ["--rehearse", "--rounds", "2"] if is_rehearsal else []
    training = ["-m", "benchmarks.gpu.training", *toy]
    check = ["-c", CHECK, str(out / "check.json")]
    tests = ["-m", "pytest", "-m", "gpu or triton", "-p", "tests.missing_packages", "--continue-on-collection-errors"]
    tests += ["-v", "-rfEs", "--tb=short", "-p", "no:cacheprovider"]
    workers = min(MOST_TEST_WORKERS, os.cpu_count() // 2)
    if workers > 1 and importlib.util.find_spec("xdist"):
        tests += ["--numprocesses", str(workers), "--dist", "worksteal"]
    return [
        Stage("check", 150, check),
        Stage("step", 60, ["-m", "benchmarks.gpu.step", *toy]),
        Stage("llama-eager", 60, [*training, "1b"]),
        Stage("frozen", 45, ["-m", "benchmarks.gpu.frozen", *toy]),
        Stage("tests", 180, tests, ("pytest",)),
        Stage("llama-compiled", 120, [*training, "1b", "--compile"]),
        Stage("fp8", 150, [*training, "wide", "--compile"]),
    ]


def run_stage(stage, seconds, file, heading):
    with file.open("w", encoding="utf-8") as log:
        log.write(f"{heading}{record.header(['python', *stage.arguments])}\n")
        missing = [package for package in stage.needs if importlib.util.find_spec(package) is None]
        if missing or seconds <= 0:
            reason = f"it needs {', '.join(missing)}" if missing else "no time was left"
            log.write(f"Not run: {reason}\n")
            return Result(stage.name, "skipped" if missing else "NOT RUN", 0, reason)
    start = time.monotonic()
    with file.open("a") as log, file.open(encoding="utf-8", errors="replace") as reader:
        reader.read()
        code = _run(stage.arguments, log, start + seconds, lambda: print(reader.read(), end="", flush=True))
    status = {0: "passed", SKIPPED: "skipped", None: "TIMED OUT"}.get(code, f"FAILED ({code})")
    last_line = file.read_text(encoding="utf-8", errors="replace").strip().splitlines()[-1]
    return Result(stage.name, status, time.monotonic() - start, last_line.strip("= "))


def _run(arguments, log, deadline, echo):
    """The exit code, or None at the deadline. Output goes straight to the file, so a crash loses none of it."""
    environment = os.environ | {"PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1", "PYTHONIOENCODING": "utf-8"}
    streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
    process = subprocess.Popen([sys.executable, *arguments], cwd=ROOT, env=environment, process_group=0, **streams)
    try:
        while process.poll() is None and time.monotonic() < deadline:
            time.sleep(0.1)
            echo()
        return process.returncode
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGINT)  # Python shows where it was, and pytest what has failed so far.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(GRACE_SECONDS)
        # Its workers too, which would hold the GPU's memory.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        echo()


def run(chosen, out, seconds, heading=""):
    """Return the exit code. A stage's limit grows with `seconds`."""
    out.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + seconds
    results = []
    for stage in chosen:
        print(f"\n{heading}== {stage.name}", flush=True)
        limit = min(stage.seconds * max(1, seconds / SECONDS), deadline - time.monotonic())
        results.append(run_stage(stage, limit, out / f"{stage.name}.txt", heading))
        summary = heading + "".join(f"{result}\n" for result in results)
        (out / "summary.txt").write_text(summary, encoding="utf-8")
    failed = [result.name for result in results if result.has_failed]
    print(f"\n{summary}{'Failed: ' + ', '.join(failed) if failed else 'Nothing failed'}. The results are in {out}.")
    return int(bool(failed))


def main():
    parser = argparse.ArgumentParser(prog="make gpu", description=__doc__)
    parser.add_argument("--out", type=Path, help="default: a new folder in runs/")
    parser.add_argument("--only", nargs="+", metavar="STAGE", choices=[stage.name for stage in stages(ROOT, False)])
    parser.add_argument("--seconds", type=float, default=SECONDS, help="the time for all stages together")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("There is no CUDA device. `make gpu-rehearsal` runs on the pretend one.")
    is_rehearsal = pretend_cuda.is_active()
    name = f"{'gpu-rehearsal' if is_rehearsal else 'gpu'}-{time.strftime('%Y%m%d-%H%M%S')}"
    out = (options.out or ROOT / "runs" / name).resolve()
    chosen = [stage for stage in stages(out, is_rehearsal) if not options.only or stage.name in options.only]
    # A stage is in a process group of its own, so only this process can end it.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    # A shell's background job ignores SIGINT, and its stages would too.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.exit(run(chosen, out, options.seconds, f"{REHEARSAL}\n" if is_rehearsal else ""))


if __name__ == "__main__":
    main()
