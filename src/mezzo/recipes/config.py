"""Settings as TOML files, and as a file and flags together."""

import dataclasses
import json
import tomllib
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Any

from mezzo import files
from mezzo.errors import UsageError
from mezzo.recipes import RECIPES, find_recipe
from mezzo.recipes.settings import TrainSettings


def given_settings(name: str, config: Path | None, flags: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that the user spelled out. Flags win over the file."""
    kind = find_recipe(name).train_settings
    if config == Path("original") and not config.is_file():
        config = Path(str(resources.files(RECIPES[name]) / "original.toml"))
    from_file = read_config(config, name, kind) if config else {}
    return kind.anchor_paths({**from_file, **flags}, Path())


def read_config(path: Path, recipe: str, kind: type[TrainSettings]) -> dict[str, Any]:
    """The values that a TOML file gives, not yet checked."""
    text = files.read_text(path, "config file")
    try:
        values = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {error}. Write one `name = value` a line.") from None
    if (meant_for := values.pop("recipe", recipe)) != recipe:
        raise UsageError(f"{path} is for the recipe {meant_for!r}, not {recipe!r}. Use another file.")
    return kind.anchor_paths(values, path.parent)


def format_config(recipe: str, settings: TrainSettings) -> str:
    """TOML that `read_config` reads back to the same settings."""
    values = {"recipe": recipe, **dataclasses.asdict(settings)}
    lines = (f"{name} = {json.dumps(v, ensure_ascii=False)}\n" for name, v in values.items() if v is not None)
    # JSON's scalars and arrays are also TOML's, except that TOML forbids a bare DEL.
    return "".join(lines).replace("\x7f", "\\u007f")
