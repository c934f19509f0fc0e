"""Which modules and parameters `keep_fp32` names."""

import dataclasses
import warnings
from fnmatch import fnmatchcase

from torch import nn

from mezzo.errors import suggest
from mezzo.names import plain_name


@dataclasses.dataclass(frozen=True)
class Kept:
    modules: frozenset[nn.Module]
    """Their own ops run in fp32."""
    parameters: frozenset[nn.Parameter]
    """They are stored in fp32."""


def find_kept(model: nn.Module, globs: tuple[str, ...]) -> Kept:
    """Match `globs`, and the model's own lists, against the names of its modules and parameters."""
    # A tied weight or a shared module answers to each of its names.
    modules = {plain_name(name): module for name, module in model.named_modules(remove_duplicate=False)}
    parameters = {plain_name(name): p for name, p in model.named_parameters(remove_duplicate=False)}
    names = [*modules, *parameters]

    matched: set[str] = set()
    for glob in globs:
        hits = [name for name in names if _matches(name, glob)]
        if not hits:
            warnings.warn(
                f"keep_fp32: {glob!r} matches no module or parameter of {type(model).__name__}."
                f"{suggest(glob, names)} The names are those of model.named_parameters().",
                stacklevel=4,
            )
        matched.update(hits)
    for prefix, module in modules.items():
        for entry in _own_list(module):
            inside = (name for name in names if not prefix or name.startswith(f"{prefix}."))
            matched.update(name for name in inside if _matches(name, entry))

    kept_modules = {inner for name in matched & modules.keys() for inner in modules[name].modules()}
    kept_parameters = {p for module in kept_modules for p in module.parameters(recurse=False)}
    for name in matched & parameters.keys():
        kept_parameters.add(parameters[name])
        # A matrix would be rounded by the product it enters, unless its module multiplies in fp32.
        if nn.parameter.is_lazy(parameters[name]) or parameters[name].ndim > 1:
            kept_modules.add(modules[name.rpartition(".")[0]])
    return Kept(frozenset(kept_modules), frozenset(kept_parameters))


def _matches(name: str, glob: str) -> bool:
    """A glob matches a whole name or its dotted tail, so that it survives wrapping the model in another."""
    return fnmatchcase(name, glob) or fnmatchcase(name, f"*.{glob}")


def _own_list(module: nn.Module) -> list[str]:
    lists = (
        getattr(module, name, None) for name in ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict")
    )
    return [entry for entries in lists for entry in entries or ()]
