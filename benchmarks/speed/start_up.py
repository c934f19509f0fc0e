"""How long the command line takes to answer --help, and what importing mezzo adds to importing torch.

python -m benchmarks.speed.start_up

Each run is a new process. A help's time is the whole process's. An import is timed inside a process that has already
imported torch, since torch's own second varies by more than mezzo takes.
"""

import argparse
import compileall
import functools
import os
import statistics
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

import typer

import mezzo
from mezzo.cli.commands import app

IMPORTS = ("import torch", "import mezzo", "mezzo.Runtime", "mezzo.Runtime(device='cpu')")


def time_help(clock, *command):
    def now():
        return time.perf_counter() if clock == "wall" else os.times().children_user + os.times().children_system

    line, start = " ".join(["mezzo", *command, "--help"]), now()
    program = Path(sysconfig.get_path("scripts"), "mezzo")
    subprocess.run([program, *command, "--help"], check=True, stdout=subprocess.DEVNULL)
    return {line: now() - start}


def time_imports(clock):
    now = "time.perf_counter()" if clock == "wall" else "time.process_time()"
    script = "import time\n" + "".join(f"start = {now}\n{line}\nprint({now} - start)\n" for line in IMPORTS)
    seconds = map(float, subprocess.check_output([sys.executable, "-c", script]).split())
    return {f"then {line}" if place else line: next(seconds) for place, line in enumerate(IMPORTS)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--clock", choices=["wall", "cpu"], default="wall", help="cpu suits a busy machine")
    options = parser.parse_args()
    compileall.compile_dir(Path(mezzo.__file__).parent, quiet=1)  # As pip does when it installs a wheel.
    commands = [(), *((name,) for name in typer.main.get_command(app).commands)]
    trials = [functools.partial(time_help, options.clock, *command) for command in commands]
    trials.append(functools.partial(time_imports, options.clock))

    print("| Start-up | Median, s | Slowest, s |\n|---|---|---|")
    for trial in trials:
        _, *rounds = (trial() for _ in range(1 + options.rounds))  # The first fills the file cache.
        for name in rounds[0]:
            seconds = [each[name] for each in rounds]
            print(f"| {name} | {statistics.median(seconds):.3f} | {max(seconds):.3f} |")


if __name__ == "__main__":
    main()
