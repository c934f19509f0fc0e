"""The parts of a model that the search keeps or lowers as one."""

import dataclasses
import re
from collections.abc import Iterator

from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from mezzo.names import plain_name

# These pass values on and round nothing.
_INERT = (nn.Identity, nn.Flatten, nn.Unflatten, nn.modules.dropout._DropoutNd, nn.ReLU)
CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)


@dataclasses.dataclass(frozen=True, eq=False)
class Unit:
    """A layer, or a weight that a larger module holds itself. Layers that share a weight are one unit."""

    names: tuple[str, ...]
    weights: int
    has_matrix: bool

    @property
    def role(self) -> str:
        """What it is in whichever block: `blocks.*.mlp.down`."""
        return starred(self.names[0])


def starred(name: str) -> str:
    """A name with its block's number left open. A later number says which layer of the block it is."""
    return re.sub(r"(?<![^.])\d+(?=\.)", "*", name, count=1)


def find_units(model: nn.Module) -> list[Unit]:
    groups: list[tuple[list[str], dict[Tensor, None]]] = []
    for name, parameters in _parts(model, ""):
        names, shared = [plain_name(name)], dict.fromkeys(p for p in parameters if p.is_floating_point())
        tied = [group for group in groups if not shared.keys().isdisjoint(group[1])]
        for other_names, other in tied:
            names, shared = other_names + names, other | shared
        groups = [group for group in groups if not any(group is other for other in tied)] + [(names, shared)]
    return [
        Unit(tuple(names), sum(p.numel() for p in shared), any(p.ndim > 1 for p in shared)) for names, shared in groups
    ]


def _parts(module: nn.Module, name: str) -> Iterator[tuple[str, list[Tensor]]]:
    children = [(key, child) for key, child in module._modules.items() if child is not None]
    own: list[Tensor] = list(module.parameters(recurse=False))
    has_weighted_child = any(next(child.parameters(), None) is not None for _, child in children)
    if name and is_parametrized(module):  # Its weight is computed from several, which must agree in dtype.
        yield name, list(module.parameters())
        return
    if name and not has_weighted_child and not isinstance(module, CONTAINERS):
        if not isinstance(module, _INERT):
            yield name, own
        return
    prefix = f"{name}." if name else ""
    for key, weight in module.named_parameters(recurse=False):
        yield prefix + key, [weight]
    for key, child in children:
        yield from _parts(child, prefix + key)
