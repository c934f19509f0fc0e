"""The threads, data workers and processes that a script starts run as it does."""

import multiprocessing.spawn
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from mezzo._torch.patch_points import dataset_fetches
from mezzo.tools.run.state import Run
from mezzo.tools.script.patches import Patch, around
from mezzo.tools.script.places import Owner, owner_of


def patches(
    run: Run, in_thread: Callable[[], AbstractContextManager[Any]], inheritance: object, flags: list[str]
) -> list[Patch]:
    """Unpickling `inheritance` starts the same run in a new process. `flags` do so on the command line."""

    def thread(original: Callable[..., None], started: threading.Thread) -> None:
        with in_thread():
            original(started)

    def spawn(original: Callable[..., dict[str, Any]], name: str) -> dict[str, Any]:
        run.changes.note("a process that it spawned ran under mezzo too")
        return {**original(name), "mezzo": inheritance}  # The child unpickles this before it imports the script.

    def process(original: Callable[..., None], child: Any, /, args: Any, *more: Any, **kwargs: Any) -> None:
        start = _script_position(args)
        if start is not None:
            run.changes.note("a Python script that it started ran under mezzo too")
            args = [*args[:start], "-m", "mezzo", "run", *flags, *args[start:]]
        original(child, args, *more, **kwargs)

    return [
        around(threading.Thread, "_bootstrap_inner", thread),
        around(multiprocessing.spawn, "get_preparation_data", spawn),
        around(subprocess.Popen, "__init__", process),
        *(around(*fetch, run.call_as_written) for fetch in dataset_fetches()),
    ]


def _script_position(command: object) -> int | None:
    """Where the script's name stands in `python [-u] script.py ...`, as torchrun and Lightning start their ranks."""
    if not isinstance(command, (list, tuple)) or not command or str(command[0]) != sys.executable:
        return None
    position = 2 if command[1:2] in (["-u"], ("-u",)) else 1
    script = str(command[position]) if len(command) > position else ""
    is_users = script.lower().endswith(".py") and owner_of(os.path.abspath(script)) is Owner.USER  # noqa: PTH100
    return position if is_users else None
