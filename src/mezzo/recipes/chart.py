"""Drawing a run's losses. `python chart.py LOG TITLE` writes the picture to its output, and imports no torch."""

import io
import json
import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

_COLUMNS = 600


def draw(metrics: Path, title: str) -> bytes:
    with metrics.open("rb") as lines:
        rows = ((row["step"], row["train_loss"], row.get("val_loss")) for row in map(json.loads, lines))
        steps, train, held_out = np.fromiter(rows, (float, 3)).T  # A null becomes NaN, which is left blank.
    evaluated = np.isfinite(held_out)

    figure = Figure(figsize=(7, 4), dpi=100)
    axes = figure.add_axes((0.12, 0.12, 0.85, 0.8), xlabel="step", ylabel="loss")
    axes.set_title(title, parse_math=False)
    axes.plot(*envelope(steps, train), color="#7aa6c2", linewidth=0.8, label="training")
    axes.plot(steps[evaluated], held_out[evaluated], "o-", color="#c8503c", markersize=4, label="held out")
    positive = train[train > 0]
    if len(positive) and positive.max() > 30 * positive.min():
        axes.set_yscale("log")
    axes.locator_params(axis="x", integer=True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.legend(frameon=False, loc="upper right")
    picture = io.BytesIO()
    figure.savefig(picture, format="png", metadata={"Software": "mezzo"})
    return picture.getvalue()


def envelope(
    steps: NDArray[np.float64], losses: NDArray[np.float64]
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The least and the greatest loss in each column of pixels. It looks the same, and is quicker to draw."""
    if len(steps) <= 2 * _COLUMNS:
        return steps, losses
    starts = np.arange(_COLUMNS) * len(steps) // _COLUMNS
    extremes = np.fmax.reduceat(losses, starts), np.fmin.reduceat(losses, starts)
    return steps[starts].repeat(2), np.stack(extremes, axis=1).ravel()


if __name__ == "__main__":
    sys.stdout.buffer.write(draw(Path(sys.argv[1]), sys.argv[2]))
