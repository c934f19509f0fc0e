"""`mezzo run` and `mezzo doctor`, which both take a script and its arguments."""

import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from mezzo.cli.options import PRECISIONS, Device
from mezzo.cli.terminal import say
from mezzo.errors import UsageError

ScriptName = Annotated[str, Argument(metavar="SCRIPT", help="A Python file, or with -m a module.")]
ScriptArguments = Annotated[list[str] | None, Argument(metavar="ARGS", help="All that follows is the script's.")]
ScriptPrecision = Annotated[str | None, Option(metavar="P", help=f"{PRECISIONS} Default: the script's own.")]
IsModule = Annotated[bool, Option("-m", help="SCRIPT is a module's name, as with `python -m`.")]


def run(
    context: typer.Context,
    script: ScriptName,
    arguments: ScriptArguments = None,
    module: IsModule = False,
    precision: ScriptPrecision = None,
    device: Device = None,
) -> None:
    """Run an unmodified script on any device, in any precision. Exits with the script's own code."""
    from mezzo.tools.script.running import Script

    (target := Script(script, arguments or (), module, owns_process=context.obj)).check()

    from mezzo.tools.run import command
    from mezzo.tools.run.table import Launch

    terminal = sys.stderr  # The script may send standard error to a log.
    raise typer.Exit(command.run(target, Launch(device, precision), lambda summary: say(summary, terminal)))


def doctor(
    context: typer.Context,
    script: ScriptName,
    arguments: ScriptArguments = None,
    module: IsModule = False,
    json: Annotated[Path | None, Option(metavar="FILE", help="Also write the findings there.")] = None,
    steps: Annotated[int | None, Option(metavar="N", min=1, help="Stop after N optimiser steps.")] = None,
    precision: ScriptPrecision = None,
    device: Annotated[str | None, Option(metavar="D", help="Redirect CUDA there, as `mezzo run` does.")] = None,
) -> None:
    """Run an unmodified script and name its precision faults. Exits with 1 if it has any."""
    from mezzo.tools.script.running import Script

    (target := Script(script, arguments or (), module, owns_process=context.obj)).check()
    if json is not None and (json.is_dir() or json.suffix.lower() == ".py"):
        raise UsageError(f"--json takes the file to write the report to, not {json}. Try --json report.json.")

    from mezzo.tools.doctor.command import examine
    from mezzo.tools.run.table import Launch

    launch = None if device is None and precision is None else Launch(device, precision)
    raise typer.Exit(examine(target, json, steps, launch))
