"""`mezzo compare`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from mezzo.cli.options import Config, Data, Device, RecipeName, given
from mezzo.cli.terminal import say, warn


def compare(
    recipe: RecipeName,
    precision: Annotated[
        list[str] | None,
        Option(metavar="P", help="A preset or a policy's JSON file. May be repeated. Default: those that train here."),
    ] = None,
    data: Data = None,
    config: Config = None,
    steps: Annotated[int | None, Option(metavar="N", help="Optimiser steps in each run. Default: 100.")] = None,
    seed: Annotated[int | None, Option(metavar="S", help="The seed that all presets share. Default: 0.")] = None,
    seeds: Annotated[
        int, Option(metavar="N", help="How many seeds fp32 runs on, for its spread. Default: 3.", show_default=False)
    ] = 3,
    device: Device = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Where the JSON and the page go. Default: runs/compare-RECIPE.")
    ] = None,
) -> None:
    """Train a recipe briefly in several precisions, and recommend one."""
    from mezzo.recipes import comparing

    out = out or Path("runs", f"compare-{recipe}")
    flags = given(data=data, steps=steps, seed=seed, device=device)
    comparison = comparing.compare(recipe, out, config, flags, precision or None, seeds, warn)
    say(str(comparison))
    comparison.save(out / comparing.JSON)
    comparison.save(out / comparing.PAGE)
    say(f"Saved {out / comparing.JSON} and {out / comparing.PAGE}.")
