"""Keeping a run's picture of its losses up to date."""

import subprocess
import sys
import time
from pathlib import Path

from mezzo import files
from mezzo.errors import UsageError, log
from mezzo.extras import import_extra

PAUSE_SECONDS = 10
_SIGNATURE = b"Software\0mezzo"


class LossPlot:
    def __init__(self, path: Path, metrics: Path, title: str) -> None:
        self._path = path
        self._metrics = metrics
        self._title = title
        self._due = time.monotonic() + PAUSE_SECONDS
        self._given_up = False

    def refresh(self, *, last: bool) -> None:
        """Draw the log as it stands, unless that was done a moment ago and will be done again."""
        started = time.monotonic()
        if self._given_up or (started < self._due and not last):
            return
        try:
            self._refuse_to_overwrite()
            files.write_bytes(self._path, (None if last else self._draw_apart()) or self._draw_here())
        except UsageError as obstacle:  # No reason to lose the run.
            log.warning("%s", obstacle)
            self._given_up = True
        # A long log takes longer to read, so drawing is held to 2% of the time.
        self._due = started + max(PAUSE_SECONDS, 50 * (time.monotonic() - started))

    def _refuse_to_overwrite(self) -> None:
        if self._path.exists() and not (self._path.is_file() and _SIGNATURE in self._path.read_bytes()):
            raise UsageError(f"No loss plot is drawn, since {self._path} is not one of mezzo's. Move it to get one.")

    def _draw_here(self) -> bytes:
        import_extra("matplotlib.figure", "The loss plot")
        from mezzo.recipes import chart

        return chart.draw(self._metrics, self._title)

    def _draw_apart(self) -> bytes | None:
        """In a process of its own, since drawing leaves holes in malloc's heap that a step's tensors do not fit."""
        if not Path(sys.executable or "").name.lower().startswith("python"):  # It is a program that embeds Python.
            return None
        command = [sys.executable, "-P", str(Path(__file__).with_name("chart.py")), str(self._metrics), self._title]
        try:
            drawn = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True, timeout=120)
        except (OSError, subprocess.SubprocessError):
            return None
        return drawn.stdout if drawn.stdout.startswith(b"\x89PNG") else None
