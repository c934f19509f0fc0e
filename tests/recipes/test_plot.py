import sys

import numpy as np
import pytest

from mezzo.recipes import chart, plot


@pytest.fixture
def loss_plot(tmp_path, monkeypatch):
    monkeypatch.setattr(plot, "PAUSE_SECONDS", 0)
    (tmp_path / "log").write_text('{"step": 1, "train_loss": 2.0}\n{"step": 2, "train_loss": null, "val_loss": 1.5}\n')
    return plot.LossPlot(tmp_path / "loss.png", tmp_path / "log", "-t $x$")


def test_a_run_that_goes_on_is_drawn_alike_by_another_process(loss_plot, tmp_path, monkeypatch):
    expected = chart.draw(tmp_path / "log", "-t $x$")
    monkeypatch.delattr(chart, "draw")
    loss_plot.refresh(last=False)
    assert (tmp_path / "loss.png").read_bytes() == expected


@pytest.mark.parametrize("program", [None, "python-absent", "python-with-a-banner", "application"])
def test_it_is_drawn_even_if_no_other_process_can(loss_plot, tmp_path, monkeypatch, program):
    for name, script in {"python-with-a-banner": "echo Welcome", "application": 'touch "$0.started"'}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setattr(sys, "executable", program and str(tmp_path / program))
    loss_plot.refresh(last=False)
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")
    assert not (tmp_path / "application.started").exists()


def test_a_long_run_is_drawn_with_few_points_and_keeps_its_spikes():
    losses = np.ones(50_000)
    losses[[7, 8, 31_415, -1]] = np.nan, 9, 0.5, 3
    steps, drawn = chart.envelope(np.arange(50_000.0), losses)
    assert len(steps) == len(drawn) == 1200
    assert drawn[drawn != 1].tolist() == [9, 0.5, 3]
    assert steps[drawn == 0.5] == pytest.approx(31_415, abs=84)
