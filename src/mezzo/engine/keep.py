"""Which modules and parameters stay in fp32: those that `keep_fp32` names, or that the model uses in fp32."""

import dataclasses
from collections.abc import Iterable
from fnmatch import fnmatchcase

import torch
from torch import nn

from mezzo.engine.autocast_off import weights_used_in_fp32
from mezzo.engine.names import plain_name
from mezzo.errors import suggest, warn
from mezzo.policy import Policy

_STRICT_LIST = "_keep_in_fp32_modules_strict"


@dataclasses.dataclass(frozen=True)
class Kept:
    modules: frozenset[nn.Module]
    """Their own ops run in fp32."""
    parameters: frozenset[nn.Parameter]
    """They are stored in fp32."""
    matrices: frozenset[nn.Parameter]
    """The matmuls that take one of these run in fp32, whichever module computes them."""


def _is_matrix(parameter: nn.Parameter) -> bool:
    return nn.parameter.is_lazy(parameter) or parameter.ndim > 1


def find_kept(model: nn.Module, policy: Policy, whole: Iterable[str] = ()) -> Kept:
    """Match the policy's globs, and the model's own lists, against its names. Keep the modules `whole` too."""
    # A tied weight or a shared module answers to each of its names.
    modules = {plain_name(name): module for name, module in model.named_modules(remove_duplicate=False)}
    parameters = {plain_name(name): p for name, p in model.named_parameters(remove_duplicate=False)}
    names = [*modules, *parameters]

    matched = set(whole)
    for glob in policy.keep_fp32:
        hits = [name for name in names if matches(name, glob)]
        if not hits:
            warn(
                f"keep_fp32: {glob!r} matches no module or parameter of {type(model).__name__}."
                f"{suggest(glob, names)} The names are those of model.named_parameters()."
            )
        matched.update(hits)
    for prefix, module in modules.items():
        for entry in own_list(module, policy):
            inside = (name for name in names if not prefix or name.startswith(f"{prefix}."))
            matched.update(name for name in inside if matches(name, entry))

    kept_modules = {inner for name in matched & modules.keys() for inner in modules[name].modules()}
    kept_parameters = {p for module in kept_modules for p in module.parameters(recurse=False)}
    for name in matched & parameters.keys():
        kept_parameters.add(parameters[name])
        # Its module may scale or mask a matrix first, and the matmul would then round the result.
        if _is_matrix(parameters[name]):
            kept_modules.add(modules[name.rpartition(".")[0]])
    matrices = frozenset(filter(_is_matrix, kept_parameters))
    for module in model.modules():  # A weight that arrived in 16 bits has no others to keep.
        kept_parameters.update(p for p in weights_used_in_fp32(module) if p.dtype is torch.float32)
    return Kept(frozenset(kept_modules), frozenset(kept_parameters), matrices)


def matches(name: str, glob: str) -> bool:
    """A glob matches a whole name or its dotted tail, so that it survives wrapping the model in another.

    One that starts with `^` matches only a whole name.
    """
    if glob.startswith("^"):
        return fnmatchcase(name, glob[1:])
    return fnmatchcase(name, glob) or fnmatchcase(name, f"*.{glob}")


def own_list(module: nn.Module, policy: Policy) -> list[str]:
    """A class with two lists, as in transformers, has the plain one for fp16's range alone.

    One with no strict list, as in diffusers, means the plain one for every format.
    """
    plain = getattr(module, "_keep_in_fp32_modules", None) or ()
    if not hasattr(module, _STRICT_LIST):
        return list(plain)
    return [*(plain if policy.compute is torch.float16 else ()), *(getattr(module, _STRICT_LIST) or ())]
