import gc
import weakref

import matplotlib.figure
import numpy as np
import pytest

from mezzo.recipes import plot


def test_no_figure_outlives_its_drawing(tmp_path, monkeypatch):
    figures, save = [], matplotlib.figure.Figure.savefig

    def watch(figure, *args, **kwargs):
        figures.append(weakref.ref(figure))
        gc.collect(1)  # As in a long run, it reaches the generation that Python seldom collects.
        save(figure, *args, **kwargs)

    monkeypatch.setattr(matplotlib.figure.Figure, "savefig", watch)
    monkeypatch.setattr(plot, "PAUSE_SECONDS", 0)
    (tmp_path / "log").write_text('{"step": 1, "train_loss": 2.0}\n{"step": 2, "train_loss": null, "val_loss": 1.5}\n')
    plot.LossPlot(tmp_path / "loss.png", tmp_path / "log", "title").refresh(last=False)
    assert [figure() for figure in figures] == [None]


def test_a_long_run_is_drawn_with_few_points_and_keeps_its_spikes():
    losses = np.ones(50_000)
    losses[[7, 8, 31_415, -1]] = np.nan, 9, 0.5, 3
    steps, drawn = plot.envelope(np.arange(50_000.0), losses)
    assert len(steps) == len(drawn) == 1200
    assert drawn[drawn != 1].tolist() == [9, 0.5, 3]
    assert steps[drawn == 0.5] == pytest.approx(31_415, abs=84)
