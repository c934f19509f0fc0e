"""Which of a model's parameters FSDP gathers together, and which it leaves whole on every rank."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence

import torch
from torch import Tensor, nn

from mezzo._torch.modules import CONVOLUTION
from mezzo.distributed.replicas import is_plain
from mezzo.engine.keep import matches
from mezzo.engine.layers import kept_parameters, own_modules
from mezzo.engine.names import parameter_names, plain_name
from mezzo.errors import UsageError, suggest
from mezzo.kernels.operands import HALF
from mezzo.policy import Policy

Blocks = Sequence[str | type[nn.Module]]


@dataclasses.dataclass(frozen=True)
class Layout:
    groups: dict[nn.Module, list[Tensor]]
    """Each block's sharded parameters, and last the model's own."""
    shapes: dict[Tensor, torch.Size]
    """The whole shape of every sharded parameter."""


def lay_out(model: nn.Module, blocks: Blocks | None, shared: Collection[Tensor] = ()) -> Layout:
    """`shared` are also another model's. They stay whole, as does a weight that is tied between blocks only."""
    if type(model).forward is nn.Module.forward and isinstance(model, (nn.ModuleList, nn.ModuleDict)):
        raise UsageError(f"FSDP gathers weights in forward, which a {type(model).__name__} lacks. Prepare its members.")
    own = set(own_modules(model))
    found = [block for block in _find_blocks(model, blocks) if block in own]
    outside = {p for module in modules_outside(model, found) if module in own for p in module.parameters(False)}
    users = Counter(p for block in found for p in block.parameters())
    eligible = {p for module in own for p in module.parameters(False) if _is_shardable(p, module) and p not in shared}
    groups = {
        block: [p for p in block.parameters() if p in eligible and users[p] == 1 and p not in outside]
        for block in found
    }
    groups[model] = [p for p in model.parameters() if p in eligible and p in outside]
    return Layout(groups, {p: p.shape for parameters in groups.values() for p in parameters})  # type: ignore[arg-type]


def modules_outside(module: nn.Module, blocks: Collection[nn.Module]) -> Iterator[nn.Module]:
    if module not in blocks:
        yield module
        for child in module.children():
            yield from modules_outside(child, blocks)


def gathered_narrow(model: nn.Module, policy: Policy) -> dict[Tensor, str]:
    """The fp32 weights that only 16-bit matmuls read, by name. Sending those in 16 bits changes no result."""
    if policy.compute not in HALF or policy.fp8:  # fp8 rounds from fp32, and would round them twice.
        return {}
    kinds = (nn.Linear, CONVOLUTION, nn.MultiheadAttention)
    others = {
        parameter
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False)
        if not (isinstance(module, kinds) and name.endswith("weight"))  # Not `weight_v`, which is normalised first.
    }
    wide = kept_parameters(model) | others
    return {
        p: name
        for p, name in parameter_names([model]).items()
        if p.ndim > 1 and p.dtype is torch.float32 and p not in wide
    }


def _is_shardable(parameter: Tensor, owner: nn.Module) -> bool:
    ordinary = is_plain(parameter) and type(parameter) is nn.Parameter and parameter.dtype in (torch.float32, *HALF)
    return ordinary and parameter.ndim > 0 and parameter.numel() > 0 and not getattr(owner, "sparse", False)


def _find_blocks(model: nn.Module, blocks: Blocks | None) -> list[nn.Module]:
    if blocks is not None:
        for wanted in blocks:
            if not _outermost(model, lambda name, module: _is_named(name, module, wanted)):  # noqa: B023
                known = {text for name, m in model.named_modules() for text in (name, type(m).__name__)}
                raise UsageError(
                    f"blocks: {wanted!r} matches no layer of {type(model).__name__} that has a forward and weights."
                    f"{suggest(str(wanted), known)} Give classes, or globs over the names in model.named_modules()."
                )
        return _outermost(model, lambda name, module: any(_is_named(name, module, wanted) for wanted in blocks))
    declared = {name for module in model.modules() for name in getattr(module, "_no_split_modules", None) or ()}
    lists = (module for module in model.modules() if isinstance(module, (nn.ModuleList, nn.Sequential)))
    members = {member for container in lists for member in container.children()}
    kinds = Counter(type(member) for member in members)
    return _outermost(
        model, lambda _, module: type(module).__name__ in declared or (module in members and kinds[type(module)] > 1)
    )


def _is_named(name: str, module: nn.Module, wanted: str | type[nn.Module]) -> bool:
    if isinstance(wanted, str):
        return type(module).__name__ == wanted or matches(plain_name(name), wanted)
    return isinstance(module, wanted)


def _outermost(model: nn.Module, chosen: Callable[[str, nn.Module], bool], prefix: str = "") -> list[nn.Module]:
    found = []
    for name, child in model.named_children():
        runs = type(child).forward is not nn.Module.forward and next(child.parameters(), None) is not None
        found += [child] if runs and chosen(prefix + name, child) else _outermost(child, chosen, f"{prefix}{name}.")
    return list(dict.fromkeys(found))
