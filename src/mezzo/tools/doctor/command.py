"""`mezzo doctor`: one script, examined from start to end, however it ends."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from mezzo.errors import MezzoError
from mezzo.tools.doctor import ranks
from mezzo.tools.doctor.examination import Examination, Terminated
from mezzo.tools.doctor.report import Report
from mezzo.tools.run.command import explained
from mezzo.tools.run.table import Launch
from mezzo.tools.script.running import CannotStart, Script, exit_code

_INTERRUPTIONS: dict[type, int] = {KeyboardInterrupt: 130, Terminated: 143}


def examine(script: Script, json: Path | None, steps: int | None, launch: Launch | None) -> int:
    """Print the report, and return the exit code: 1 for a fault or a failed script, or else a signal's."""
    # The script may move to another folder, and send standard error to a log.
    json, terminal, process = json and json.absolute(), sys.stderr, os.getpid()
    own = Report()
    examination, ending = Examination(own, steps), None
    with script.as_main():
        try:
            with _ending_on_sigterm(), examination.running(), launch.applied() if launch else nullcontext():
                script.run()
        except CannotStart:
            raise
        except BaseException as error:
            if os.getpid() != process:
                raise
            ending = explained(error, launch) if launch else error
        code = _INTERRUPTIONS.get(type(ending)) or (1 if isinstance(ending, MezzoError) else exit_code(ending))
    with suppress(ValueError, OSError):  # It may also have closed standard output.
        sys.stdout.flush()
    report = ranks.merged(own, failed=code != 0) if os.getpid() == process else None
    if report is not None:
        if launch is not None:
            print(launch.summary(), file=terminal)
        report.show(terminal)
        if json is not None:
            report.save(ranks.json_path(json))
    if isinstance(ending, MezzoError):
        raise ending from None
    if report is not None and report.faults:
        return 1
    return code if code in (0, *_INTERRUPTIONS.values()) else 1


@contextmanager
def _ending_on_sigterm() -> Iterator[None]:
    """A scheduler's time limit, or torchrun after another rank has failed, still gets its report."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    process = os.getpid()

    def interrupt(number: int, frame: object) -> None:
        if os.getpid() == process:
            raise Terminated
        signal.signal(number, signal.SIG_DFL)  # A forked child dies as it would have.
        os.kill(os.getpid(), number)

    previous = signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
