"""From flags and files to a recipe at work: starting a run, resuming one, and sampling from it."""

import dataclasses
import itertools
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch

from mezzo import MezzoError, Runtime, files
from mezzo.errors import UsageError, is_out_of_memory
from mezzo.recipes import find_recipe
from mezzo.recipes.config import given_settings, read_config
from mezzo.recipes.folder import Manifest, RunFolder, damaged
from mezzo.recipes.loop import Trainer, Watcher, everyone
from mezzo.recipes.recipe import Assets
from mezzo.recipes.settings import TrainSettings

PICTURE_SUFFIXES = (".png", ".gif", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff", ".mp4", ".webm", ".svg", ".pdf")


def start(name: str, out: Path, config: Path | None, flags: Mapping[str, Any], watcher: Watcher) -> dict[str, Any]:
    """Train a new run in `out`, and return its summary. Of several processes, rank 0 alone holds and writes it."""
    world = everyone()
    folder = RunFolder(out)
    with ExitStack() as holding, explain_memory_errors():
        with world.together():
            settings = find_recipe(name).train_settings.for_new_run(given_settings(name, config, flags))
            holding.enter_context(folder.create() if world.rank == 0 else nullcontext())
        with world.together():
            trainer = _trainer(name, settings, folder, assets=None)
            task = trainer.task
            stage = folder.stage(task.earlier.name, new=True) if task.earlier else None
            if world.rank == 0:  # The manifest first: with it, even a run that is killed here can be resumed.
                folder.write_manifest(
                    Manifest(recipe=name, settings=settings.fixed(), data_digest=task.data_digest, assets=task.assets)
                )
                folder.write_config(name, settings, trainer.rt.policy)
        _finish_earlier_stage(trainer, stage, watcher)
        trainer.run(watcher)
        return folder.read_summary()


def resume(name: str, out: Path, config: Path | None, flags: Mapping[str, Any], watcher: Watcher) -> dict[str, Any]:
    """Continue the run in `out` from its checkpoint, and return its summary."""
    world = everyone()
    folder = RunFolder(out)
    if _may_restart() and not world.exchange(os.path.lexists(folder.manifest))[0]:
        return start(name, out, config, flags, watcher)
    with ExitStack() as holding, explain_memory_errors():
        with world.together():
            kind = find_recipe(name).train_settings
            manifest = folder.read_manifest()
            holding.enter_context(folder.hold() if world.rank == 0 else nullcontext())
            # A run that was killed before its first checkpoint begins again.
            saved = folder.checkpoint.exists()
            has_config = saved or folder.config.exists() or manifest.recipe != name
            stored = read_config(folder.config, name, kind) if has_config else manifest.settings
            settings = kind.parse(stored | given_settings(name, config, flags))
            _refuse_changes(kind.parse(manifest.settings), settings)
        with world.together():
            trainer = _trainer(name, settings, folder, manifest.assets if saved else None)
            if trainer.task.data_digest != manifest.data_digest:
                raise UsageError(
                    f"The data in {settings.data or 'the embedded default'} is not what {out} was trained on. "
                    "Point --data at the original, or start a new run with another --out."
                )
            if saved:
                trainer.load()
            done = trainer.progress.step
            if settings.steps < done:
                raise UsageError(f"{out} has already trained for {done} steps. Set --steps to {done} or more.")
            if world.exchange(settings.steps == done and folder.summary.exists())[0]:
                return folder.read_summary()
            stage = folder.stage(trainer.task.earlier.name, new=False) if trainer.task.earlier else None
            if stage and saved and not stage.checkpoint.exists():
                raise damaged(stage.path)  # One trained afresh would not be what the model learned from.
            if world.rank == 0:
                folder.summary.unlink(missing_ok=True)
                folder.write_config(name, settings, trainer.rt.policy)
        _finish_earlier_stage(trainer, stage, watcher)
        trainer.run(watcher)
        return folder.read_summary()


def _trainer(name: str, settings: TrainSettings, folder: RunFolder, assets: Assets | None) -> Trainer:
    rt = _runtime(settings.precision, settings.device, settings.strategy)
    torch.manual_seed(settings.seed)
    task = find_recipe(name).task(settings, rt, folder.path, assets)
    if len(set(everyone().exchange(task.data_digest))) > 1:
        raise UsageError(
            f"The ranks found different data in {settings.data}. Put the same at that path on each machine."
        )
    trainer = Trainer(name, task, settings, rt, folder)
    if rt.rank:  # Or every rank would draw the same dropout masks.
        torch.manual_seed(settings.seed + rt.rank)
    return trainer


def _finish_earlier_stage(main: Trainer, folder: RunFolder | None, watcher: Watcher) -> None:
    """Train what is left of it, or just load it."""
    stage = main.task.earlier
    if not (folder and stage):
        return
    # Whether this trains or loads must leave no trace on the main model's draws, loss scale or statistics.
    with torch.random.fork_rng(devices=[]):
        rt = Runtime(main.rt.policy, main.rt.device)  # Replicated at most, since it is small.
        trainer = Trainer(main.recipe, stage.task, stage.settings, rt, folder, stage.name)
        if folder.checkpoint.exists():
            trainer.load()
        if trainer.progress.step < stage.settings.steps or not folder.summary.exists():
            trainer.run(watcher)


def _refuse_changes(before: TrainSettings, after: TrainSettings) -> None:
    old, new = before.fixed(), after.fixed()
    changes = [f"{name!r} from {old[name]} to {new[name]}" for name in old if old[name] != new[name]]
    if changes:
        raise UsageError(
            f"A resumed run cannot change {', '.join(changes)}. Undo that, or train anew in another --out."
        )


@contextmanager
def explain_memory_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise MezzoError(
            "Out of memory. Lower 'batch_size' and raise 'accumulate' to match, or choose a smaller model."
        ) from error


def sample(run: Path, flags: Mapping[str, Any], out: Path | None) -> str:
    """Sample from the checkpoint in `run` into `out`, and return what to print. A picture always gets a file."""
    # Only errors raised on purpose are shared: after any other, the rest may be waiting in FSDP's messages.
    with explain_memory_errors(), everyone().together(shares=MezzoError):
        return _sample(run, flags, out)


def _sample(run: Path, flags: Mapping[str, Any], out: Path | None) -> str:
    folder = RunFolder(run)
    manifest, trained = folder.read_trained()
    recipe = find_recipe(manifest.recipe)
    foreign = sorted(flags.keys() - {field.name for field in dataclasses.fields(recipe.sample_settings)})
    if foreign:
        raise UsageError(f"--{foreign[0].replace('_', '-')} does not apply to {manifest.recipe}. Leave it out.")
    settings = recipe.sample_settings.for_run(trained, flags)
    is_picture = recipe.suffix in PICTURE_SUFFIXES
    if out is not None:
        _check_destination(out, folder)
        if is_picture and out.suffix.lower() in {*PICTURE_SUFFIXES, ".txt", ".json"} - {recipe.suffix}:
            raise UsageError(f"A sample of {manifest.recipe} is a {recipe.suffix} file. End --out with that.")
    sharding = settings.strategy == "auto" and everyone().size > 1  # Replicas would only repeat each other's work.
    rt = _runtime(settings.precision or trained.precision, settings.device, "fsdp" if sharding else settings.strategy)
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


def _runtime(precision: str, device: str, strategy: str) -> Runtime:
    rt = Runtime(precision, device, strategy)
    if rt.world_size != everyone().size:
        raise UsageError("With the strategy 'single', every process would write the same files. Use ddp or fsdp.")
    return rt


def _may_restart() -> bool:
    """Whether torchrun repeats this command if it fails, so that one command has to both begin and continue a run."""
    return os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"
