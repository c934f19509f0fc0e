"""A run's losses as a picture."""

import gc
import io
import json
import time
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from mezzo import files
from mezzo.errors import UsageError, log
from mezzo.extras import import_extra

PAUSE_SECONDS = 10
_SOFTWARE = "mezzo"
_COLUMNS = 600


class LossPlot:
    def __init__(self, path: Path, metrics: Path, title: str) -> None:
        self._path, self._metrics, self._title = path, metrics, title
        self._due = time.monotonic() + PAUSE_SECONDS
        self._given_up = False

    def refresh(self, *, last: bool) -> None:
        """Draw the log as it stands, unless that was done a moment ago and will be done again."""
        started = time.monotonic()
        if self._given_up or (started < self._due and not last):
            return
        try:
            self._refuse_to_overwrite()
            files.write_bytes(self._path, self._draw())
        except UsageError as obstacle:  # No reason to lose the run.
            log.warning("%s", obstacle)
            self._given_up = True
        if not last:
            gc.collect()  # A figure is a reference cycle of 2 MiB, and Python would let dozens pile up.
        # A long log takes longer to read, so drawing is held to 2% of the time.
        self._due = started + max(PAUSE_SECONDS, 50 * (time.monotonic() - started))

    def _refuse_to_overwrite(self) -> None:
        if self._path.exists() and not (
            self._path.is_file() and f"Software\0{_SOFTWARE}".encode() in self._path.read_bytes()
        ):
            raise UsageError(f"No loss plot is drawn, since {self._path} is not one of mezzo's. Move it to get one.")

    def _draw(self) -> bytes:
        figure = import_extra("matplotlib.figure", "The loss plot").Figure(figsize=(7, 4), dpi=100)
        with self._metrics.open("rb") as lines:
            rows = ((row["step"], row["train_loss"], row.get("val_loss")) for row in map(json.loads, lines))
            steps, train, held_out = np.fromiter(rows, (float, 3)).T  # A null becomes NaN, which is left blank.
        evaluated = np.isfinite(held_out)

        axes = figure.add_axes((0.12, 0.12, 0.85, 0.8), xlabel="step", ylabel="loss")
        axes.set_title(self._title, parse_math=False)
        axes.plot(*envelope(steps, train), color="#7aa6c2", linewidth=0.8, label="training")
        axes.plot(steps[evaluated], held_out[evaluated], "o-", color="#c8503c", markersize=4, label="held out")
        if len(positive := train[train > 0]) and positive.max() > 30 * positive.min():
            axes.set_yscale("log")
        axes.xaxis.get_major_locator().set_params(integer=True)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        axes.legend(frameon=False, loc="upper right")
        figure.savefig(picture := io.BytesIO(), format="png", metadata={"Software": _SOFTWARE})
        return picture.getvalue()


def envelope(
    steps: NDArray[np.float64], losses: NDArray[np.float64]
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The least and the greatest loss in each column of pixels. It looks the same, and its memory does not grow."""
    if len(steps) <= 2 * _COLUMNS:
        return steps, losses
    starts = np.arange(_COLUMNS) * len(steps) // _COLUMNS
    extremes = np.fmax.reduceat(losses, starts), np.fmin.reduceat(losses, starts)
    return steps[starts].repeat(2), np.stack(extremes, axis=1).ravel()
