"""Run a command with the pretend device. Where that cannot be built, say why and run the command without it."""

import os
import sys
from pathlib import Path

from tests.pretend_cuda import REASON_VARIABLE, build


def main(command: list[str]) -> None:
    if not command:
        sys.exit("Usage: python -m tests.pretend_cuda COMMAND...")
    try:
        environment = build.environment_with(build.library())
    except build.UnavailableError as error:
        print(f"No pretend CUDA device: {error}", file=sys.stderr, flush=True)
        environment = os.environ | {REASON_VARIABLE: str(error)}
    # The library fits this environment's torch alone, so `python` and `pytest` must be this environment's too.
    environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        sys.exit(f"Cannot run {command[0]}: {error.strerror}.")


if __name__ == "__main__":
    main(sys.argv[1:])
