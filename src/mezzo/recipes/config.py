"""Settings as TOML files, and as a file and flags together."""

import dataclasses
import json
import re
import reprlib
import tomllib
import unicodedata
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Any

from mezzo import files
from mezzo.errors import UsageError, log
from mezzo.recipes import RECIPES, find_recipe
from mezzo.recipes.settings import TrainSettings

SIZE_LIMIT = 2**16
MOST_DOTS = 256
_WINDOWS_PATHS = r"Put a Windows path in single quotes, as in data = 'books\new.txt'."


def given_settings(name: str, config: Path | None, flags: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that the user spelled out. Flags win over the file."""
    kind = find_recipe(name).train_settings
    if config == Path("original") and not config.is_file():
        config = Path(str(resources.files(RECIPES[name]) / "original.toml"))
    from_file = read_config(config, name, kind) if config else {}
    return kind.anchor_paths({**from_file, **flags}, Path())


def read_config(path: Path, recipe: str, kind: type[TrainSettings]) -> dict[str, Any]:
    """The values that a TOML file gives, not yet checked."""
    text = files.read_text(path, "config file", SIZE_LIMIT)
    try:
        # tomllib's time and memory grow with the square of the parts in a dotted key.
        if any(line.count(".") > MOST_DOTS for line in text.split("\n")):
            raise ValueError(f"a line has over {MOST_DOTS} dots")
        values = tomllib.loads(text)
        repr(values)  # Fails on a number too long to print, as the error that refuses it would.
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {error}. {_advice(text, str(error))}") from None
    meant_for = values.pop("recipe", recipe)
    if meant_for != recipe:
        raise UsageError(f"{path} is for the recipe {reprlib.repr(meant_for)}, not {recipe!r}. Use another file.")
    for name in kind.PATHS:
        value = values.get(name)
        if isinstance(value, str) and re.search(r"[\b\t\n\f\r]", value):
            log.warning("A backslash in %r in %s stands for a control character. %s", name, path, _WINDOWS_PATHS)
    return kind.anchor_paths(values, path.parent)


def _advice(text: str, fault: str) -> str:
    place = re.search(r"at line (\d+)", fault)
    line = text.split("\n")[int(place[1]) - 1] if place else text.rstrip().rpartition("\n")[2]
    odd = re.search(r"[^\S \t]|[\u200b\u2018\u2019\u201c\u201d\ufeff]", line)
    if odd:  # As pasted from a web page.
        return f"Replace the {unicodedata.name(odd[0], 'control character').lower()} there with plain spaces or quotes."
    if "\\" in line:
        return _WINDOWS_PATHS
    return "Write one `name = value` a line, with text in quotes, and true or false in lower case."


def format_config(recipe: str, settings: TrainSettings) -> str:
    """TOML that `read_config` reads back to the same settings."""
    values = {"recipe": recipe, **dataclasses.asdict(settings)}
    lines = (f"{name} = {json.dumps(v, ensure_ascii=False)}\n" for name, v in values.items() if v is not None)
    # JSON's scalars and arrays are also TOML's, except that TOML forbids a bare DEL.
    return "".join(lines).replace("\x7f", "\\u007f")
