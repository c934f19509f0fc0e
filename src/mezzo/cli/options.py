"""The arguments and flags that commands in several files share."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from mezzo.recipes import RECIPES

PRECISIONS = "A preset such as fp32, bf16 or fp16, or a policy's JSON file."

RecipeName = Annotated[str, Argument(metavar="RECIPE", help=f"One of: {', '.join(RECIPES)}.")]
Data = Annotated[str | None, Option(metavar="PATH", help="A file or folder to learn from. Default: embedded data.")]
Config = Annotated[Path | None, Option(metavar="FILE", help="TOML settings, or `original`. Flags win over it.")]
Device = Annotated[str | None, Option(metavar="D", help="cpu, cuda, cuda:1 or mps. Default: auto.")]
Strategy = Annotated[
    str | None, Option(metavar="NAME", help="ddp replicates the model on each process, and fsdp shards it.")
]
Seed = Annotated[int | None, Option(metavar="S", help="Seeds every random choice. Default: 0.")]


def given(**flags: Any) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value is not None}
