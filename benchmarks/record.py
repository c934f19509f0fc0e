"""Run a benchmark, and store what it prints in benchmarks/FOLDER/results/SCRIPT.MACHINE.txt.

python -m benchmarks.record zen4 python -m benchmarks.speed.steps --rounds 20
python -m benchmarks.record zen3 torchrun --nproc-per-node 2 -m benchmarks.ranks.step
python -m benchmarks.record --append zen4 env MALLOC_MMAP_THRESHOLD_=65536 python -m benchmarks.memory.predicted

The file is headed by the command, the hardware, the version of torch and the commit. A run that fails stores nothing.
"""

import argparse
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import torch

from mezzo import hardware

BENCHMARKS = Path(__file__).parent


def git(*arguments):
    command = ["git", *arguments]
    return subprocess.check_output(command, cwd=BENCHMARKS.parent, stderr=subprocess.DEVNULL, text=True).strip()


def commit():
    try:
        name = git("rev-parse", "--short", "HEAD")
    except (OSError, subprocess.CalledProcessError):
        return "unknown, as this is no git checkout"
    return f"{name}, with uncommitted changes" if git("status", "--porcelain", "--", "src", "benchmarks/*.py") else name


def header(command):
    fields = {"command": shlex.join(command)}
    for device in hardware.devices():
        native = ", ".join(sorted(hardware.native_formats(device)))
        fields[str(device)] = f"{hardware.device_name(device)}, with native {native}"
    fields["cpu"] += f"; {os.cpu_count()} cores"
    fields["torch"] = torch.__version__
    fields["commit"] = commit()
    return "".join(f"{name}: {value}\n" for name, value in fields.items())


def run(command):
    """Show the command's output as it comes, and return it."""
    # So that `python` and `torchrun` are those of the environment that the header describes.
    path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    environment = os.environ | {"PATH": path, "PYTHONUNBUFFERED": "1"}
    lines = []
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, encoding="utf-8") as process:
        for line in process.stdout:
            print(line, end="", flush=True)
            lines.append(line.rstrip())
    if process.returncode:
        sys.exit(f"The command exited with {process.returncode}, so nothing was stored.")
    return "\n".join(lines).strip("\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--append", action="store_true", help="keep what the file holds, for a run with other flags")
    parser.add_argument("machine", help="a short name for the file, such as zen4 or h100")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    script = re.search(r"-m benchmarks\.(\w+)\.(\w+)", " ".join(options.command))
    if not (script and re.fullmatch(r"[\w-]+", options.machine)):
        parser.error("Give a machine's name, then a command that holds -m benchmarks.FOLDER.SCRIPT.")
    if "--rehearse" in options.command:
        parser.error("A rehearsal measures nothing, so it is never stored.")

    result = f"{header(options.command)}\n{run(options.command)}\n"
    file = BENCHMARKS / script[1] / "results" / f"{script[2]}.{options.machine}.txt"
    if options.append and file.exists():
        result = f"{file.read_text(encoding='utf-8')}\n{result}"
    file.parent.mkdir(exist_ok=True)
    file.write_text(result, encoding="utf-8")
    print(f"Stored in {file}.")


if __name__ == "__main__":
    main()
