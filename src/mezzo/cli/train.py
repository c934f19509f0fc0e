"""`mezzo train`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from mezzo.cli.options import PRECISIONS, Config, Data, Device, RecipeName, Seed, Strategy, given
from mezzo.cli.terminal import leads, say, warn


def train(
    recipe: RecipeName,
    data: Data = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="The run's folder. Default: runs/RECIPE.")] = None,
    precision: Annotated[str | None, Option(metavar="P", help=f"{PRECISIONS} Default: auto.")] = None,
    device: Device = None,
    strategy: Strategy = None,
    steps: Annotated[int | None, Option(metavar="N", help="How many optimiser steps in all.")] = None,
    seed: Seed = None,
    config: Config = None,
    resume: Annotated[bool, Option("--resume", help="Continue the run in --out.")] = False,
) -> None:
    """Train a recipe. Ctrl-C saves and exits."""
    from mezzo.cli.progress import showing_progress
    from mezzo.recipes import runs
    from mezzo.recipes.loop import Stopped

    out = out or Path("runs", recipe)
    flags = given(data=data, precision=precision, device=device, strategy=strategy, steps=steps, seed=seed)
    try:
        with showing_progress() as display:
            summary = (runs.resume if resume else runs.start)(recipe, out, config, flags, display)
    except Stopped as stopped:
        whose = f" of the {stopped.stage}" if stopped.stage else ""
        if leads():
            warn(f"Stopped at step {stopped.step}{whose} and saved in {out}. Add --resume to continue.")
        raise typer.Exit(128 + stopped.signal) from None
    quality = summary["quality"]
    say(
        f"Finished {summary['steps']} steps in {summary['seconds']:.0f} s: val loss "
        f"{_figure(summary['val_loss'])}, {quality['name']} {_figure(quality['value'])}. Saved in {out}."
    )


def _figure(value: float | None) -> str:
    return "not finite" if value is None else f"{value:.4f}"
