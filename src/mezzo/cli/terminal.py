"""Printing: text that may have come from a user's files, arguments or model, and a training run's progress."""

import logging
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, TextIO

from mezzo.errors import log, one_line, printable

if TYPE_CHECKING:  # --help loads neither rich nor torch.
    from rich.progress import Progress as Bar

    from mezzo import Runtime
    from mezzo.recipes.loop import Progress
    from mezzo.recipes.recipe import Evaluation

QUIET_SECONDS = 30


def leads() -> bool:
    """Whether this is the only process, or the first of those that torchrun started."""
    return os.environ.get("WORLD_SIZE", "1") == "1" or os.environ.get("RANK", "0") == "0"


def say(text: str, stream: TextIO | None = None) -> None:
    if leads():
        _write(stream or sys.stdout, text)


def warn(text: str) -> None:
    """One line on standard error."""
    _write(sys.stderr, one_line(text))


def _write(stream: TextIO, text: str) -> None:
    encoding = stream.encoding or "utf-8"
    stream.write(printable(text).encode(encoding, "backslashreplace").decode(encoding) + "\n")
    stream.flush()


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if leads():
            warn(f"note: {record.getMessage()}")


@contextmanager
def showing_notices() -> Iterator[None]:
    handler = _Notices()
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)


class Display:
    """A training run as it goes: a bar on a terminal, plain lines anywhere else."""

    def __init__(self, bar: "Bar | None") -> None:
        self._bar = bar
        self._steps = 0
        self._last_line = time.monotonic()

    def begin(self, rt: "Runtime", stage: str | None, parameters: int, step: int, steps: int) -> None:
        self._steps = steps
        resumed = f", from step {step}" if step else ""
        ranks = f", as {rt.world_size} processes" if rt.world_size > 1 else ""
        whose = f"the {stage}'s " if stage else ""
        say(f"Training {whose}{parameters:,} parameters in {rt.policy} on {rt.device}{ranks}{resumed}.")
        if self._bar is not None:
            for earlier in self._bar.task_ids:
                self._bar.remove_task(earlier)
            self._bar.add_task("", total=steps, completed=step)
            self._bar.start()

    def advance(self, progress: "Progress", evaluation: "Evaluation | None") -> None:
        losses = f"train loss {progress.train_loss:.4f}"
        if self._bar is not None:
            self._bar.update(self._bar.task_ids[0], completed=progress.step, description=losses)
        overdue = self._bar is None and time.monotonic() - self._last_line > QUIET_SECONDS
        if evaluation or overdue:
            held_out = f"  val loss {evaluation.loss:.4f}" if evaluation else ""
            say(f"step {progress.step:>{len(str(self._steps))}}/{self._steps}  {losses}{held_out}")
            self._last_line = time.monotonic()


@contextmanager
def showing_progress() -> Iterator[Display]:
    from rich import progress as bars
    from rich.console import Console

    console = Console()
    if not (leads() and sys.stdout.isatty() and console.is_interactive):
        yield Display(None)
        return
    columns = (bars.BarColumn(), bars.MofNCompleteColumn(), "{task.description}", bars.TimeRemainingColumn())
    bar = bars.Progress(
        *columns, console=console, transient=True, refresh_per_second=4, redirect_stderr=sys.stderr.isatty()
    )
    try:
        yield Display(bar)
    finally:
        if bar.live.is_started:
            bar.stop()
