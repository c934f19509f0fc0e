"""The arguments and flags that commands in several files share."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from mezzo.recipes import RECIPES

RecipeName = Annotated[str, Argument(metavar="RECIPE", help=f"One of: {', '.join(RECIPES)}.")]
Data = Annotated[str | None, Option(metavar="PATH", help="A file or folder to learn from. Default: embedded data.")]
Config = Annotated[Path | None, Option(metavar="FILE", help="TOML settings, or `original`. Flags win over it.")]
Device = Annotated[str | None, Option(metavar="D", help="cpu, cuda, cuda:1 or mps. Default: auto.")]


def given(**flags: Any) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value is not None}
