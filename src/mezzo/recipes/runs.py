"""Starting a run, resuming one, sampling from one and sizing one: from flags and files to a recipe at work."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from mezzo import MezzoError, Runtime, files, predict_memory
from mezzo.errors import UsageError
from mezzo.recipes import find_recipe
from mezzo.recipes.folder import Manifest, RunFolder, read_json
from mezzo.recipes.loop import Trainer, Watcher
from mezzo.recipes.recipe import Assets
from mezzo.recipes.settings import TrainSettings, read_config


def start(name: str, out: Path, config: Path | None, flags: Mapping[str, Any], watcher: Watcher) -> dict[str, Any]:
    """Train a new run in `out`, and return its summary."""
    settings = find_recipe(name).train_settings.for_new_run(_given(name, config, flags))
    folder = RunFolder(out)
    with folder.create(), _explain_memory_errors():
        trainer = _trainer(name, settings, folder, assets=None)
        task = trainer.task
        folder.write_config(name, settings, trainer.rt.policy)
        folder.write_manifest(
            Manifest(recipe=name, settings=settings.fixed(), data_digest=task.data_digest, assets=task.assets)
        )
        trainer.run(watcher)
        return read_json(folder.summary)


def resume(name: str, out: Path, config: Path | None, flags: Mapping[str, Any], watcher: Watcher) -> dict[str, Any]:
    """Continue the run in `out` from its checkpoint, and return its summary."""
    kind = find_recipe(name).train_settings
    folder = RunFolder(out)
    with folder.reopen() as manifest, _explain_memory_errors():
        settings = kind.parse(read_config(folder.config, name, kind) | _given(name, config, flags))
        _refuse_changes(kind.parse(manifest.settings), settings)
        # A run that was killed before its first checkpoint begins again.
        saved = folder.checkpoint.exists()
        trainer = _trainer(name, settings, folder, manifest.assets if saved else None)
        if trainer.task.data_digest != manifest.data_digest:
            raise UsageError(
                f"The data in {settings.data or 'the embedded default'} is not what {out} was trained on. "
                "Point --data at the original, or start a new run with another --out."
            )
        if saved:
            trainer.load()
        if settings.steps < (done := trainer.progress.step):
            raise UsageError(f"{out} has already trained for {done} steps. Set --steps to {done} or more.")
        if settings.steps > done or not folder.summary.exists():
            folder.summary.unlink(missing_ok=True)
            folder.write_config(name, settings, trainer.rt.policy)
            trainer.run(watcher)
        return read_json(folder.summary)


def sample(run: Path, flags: Mapping[str, Any], out: Path | None) -> str:
    """Sample from the checkpoint in `run`, and write the result to `out` if that is given."""
    folder = RunFolder(run)
    manifest = folder.read_manifest()
    recipe = find_recipe(manifest.recipe)
    kind = recipe.train_settings
    trained = kind.parse(read_config(folder.config, manifest.recipe, kind) | manifest.settings)
    settings = recipe.sample_settings.parse(flags)
    if not folder.checkpoint.exists():
        raise UsageError(f"{run} has no checkpoint yet. Wait for one, or continue training with --resume.")
    if out is not None:
        if out.exists() and not out.is_file():
            raise UsageError(f"{out} is not a regular file. Give --out the path of a file to write.")
        if any(out.resolve().is_relative_to(path.resolve()) for path in folder.contents):
            raise UsageError(f"{out} belongs to the run. Choose another --out.")
    rt = Runtime(settings.precision or trained.precision, settings.device)
    with _explain_memory_errors():
        text = recipe.sample(trained, settings, rt, folder.checkpoint, manifest.assets)
    if out is not None:
        files.write_text(out.resolve(), text + "\n")
    return text


def size(name: str, config: Path | None, flags: Mapping[str, Any], precisions: Sequence[str], fit: int | None) -> str:
    """The memory that a new run would take in each of `precisions`, or in every preset, as a table."""
    recipe = find_recipe(name)
    settings = recipe.train_settings.for_new_run(_given(name, config, flags))
    blueprint = recipe.blueprint(settings)
    prediction = predict_memory(
        blueprint.build_model,
        blueprint.loss,
        batch_size=settings.batch_size,
        precision=precisions,
        accumulate=settings.accumulate,
        fit=fit,
    )
    return str(prediction)


def _given(name: str, config: Path | None, flags: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that the user spelled out. Flags win over the file."""
    kind = find_recipe(name).train_settings
    from_file = read_config(config, name, kind) if config else {}
    return kind.anchor_paths({**from_file, **flags}, Path())


def _trainer(name: str, settings: TrainSettings, folder: RunFolder, assets: Assets | None) -> Trainer:
    rt = Runtime(settings.precision, settings.device)
    torch.manual_seed(settings.seed)
    return Trainer(name, find_recipe(name).task(settings, rt, folder.path, assets), settings, rt, folder)


def _refuse_changes(before: TrainSettings, after: TrainSettings) -> None:
    old, new = before.fixed(), after.fixed()
    if changes := [f"{name!r} from {old[name]} to {new[name]}" for name in old if old[name] != new[name]]:
        raise UsageError(
            f"A resumed run cannot change {', '.join(changes)}. Undo that, or train anew in another --out."
        )


@contextmanager
def _explain_memory_errors() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # Only accelerators raise a dedicated type; the CPU allocator's failure is known by its words.
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "allocate memory" not in str(error):
            raise
        raise MezzoError(
            "Out of memory. Lower 'batch_size' and raise 'accumulate' to match, or choose a smaller model."
        ) from error
