"""Sampling from a run's folder into a file."""

import dataclasses
import itertools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mezzo import MezzoError, files
from mezzo.errors import UsageError
from mezzo.recipes import find_recipe
from mezzo.recipes.folder import RunFolder
from mezzo.recipes.ranks import everyone, runtime
from mezzo.recipes.runs import explain_memory_errors

PICTURE_SUFFIXES = (".png", ".gif", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff", ".mp4", ".webm", ".svg", ".pdf")


def sample(run: Path, flags: Mapping[str, Any], out: Path | None) -> str:
    """Sample from the checkpoint in `run` into `out`, and return what to print. A picture always gets a file."""
    # Only errors raised on purpose are shared: after any other, the rest may be waiting in FSDP's messages.
    with explain_memory_errors(), everyone().together(shares=MezzoError):
        return _sample(run, flags, out)


def _sample(run: Path, flags: Mapping[str, Any], out: Path | None) -> str:
    folder = RunFolder(run)
    manifest, trained = folder.read_trained()
    recipe = find_recipe(manifest.recipe)
    if foreign := sorted(flags.keys() - {field.name for field in dataclasses.fields(recipe.sample_settings)}):
        raise UsageError(f"--{foreign[0].replace('_', '-')} does not apply to {manifest.recipe}. Leave it out.")
    settings = recipe.sample_settings.for_run(trained, flags)
    is_picture = recipe.suffix in PICTURE_SUFFIXES
    if out is not None:
        _check_destination(out, folder)
        if is_picture and out.suffix.lower() in {*PICTURE_SUFFIXES, ".txt", ".json"} - {recipe.suffix}:
            raise UsageError(f"A sample of {manifest.recipe} is a {recipe.suffix} file. End --out with that.")
    sharding = settings.strategy == "auto" and everyone().size > 1  # Replicas would only repeat each other's work.
    rt = runtime(settings.precision or trained.precision, settings.device, "fsdp" if sharding else settings.strategy)
    result = recipe.sample(trained, settings, rt, run, manifest.assets)
    if out is None and is_picture:
        out = next(itertools.filterfalse(os.path.lexists, folder.sample_paths(recipe.suffix)))
    if out is not None and rt.rank == 0:
        files.write_bytes(out.resolve(), result.content)
    return f"{result.text} Saved in {out}." if is_picture else result.text


def _check_destination(out: Path, folder: RunFolder) -> None:
    if out.exists() and not out.is_file():
        raise UsageError(f"{out} is not a regular file. Give --out the path of a file to write.")
    stages = (RunFolder(metrics.parent) for metrics in folder.path.glob(f"*/{folder.metrics.name}"))
    if any(out.resolve().is_relative_to(path.resolve()) for run in (folder, *stages) for path in run.contents):
        raise UsageError(f"{out} belongs to the run. Choose another --out.")
