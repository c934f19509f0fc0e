"""The layer groups that the search keeps or lowers as one, and the few globs that a person would write for them."""

import dataclasses
import glob
import re
import string
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from mezzo._torch.modules import DROPOUT, own_children
from mezzo.engine.names import plain_name

# These pass values on and round nothing.
_INERT = (nn.Identity, nn.Flatten, nn.Unflatten, DROPOUT, nn.ReLU)
CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)


@dataclasses.dataclass(frozen=True, eq=False)
class LayerGroup:
    """A layer, or a weight that a larger module holds itself. Layers that share a weight are one group."""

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


def find_layer_groups(model: nn.Module) -> list[LayerGroup]:
    groups: list[tuple[list[str], dict[Tensor, None]]] = []
    for name, parameters in _parts(model, ""):
        names = [plain_name(name)]
        shared = dict.fromkeys(p for p in parameters if p.is_floating_point())
        tied = [group for group in groups if not shared.keys().isdisjoint(group[1])]
        for other_names, other in tied:
            names = other_names + names
            shared = other | shared
        groups = [group for group in groups if not any(group is other for other in tied)] + [(names, shared)]
    return [
        LayerGroup(tuple(names), sum(p.numel() for p in shared), any(p.ndim > 1 for p in shared))
        for names, shared in groups
    ]


def _parts(module: nn.Module, name: str) -> Iterator[tuple[str, list[Tensor]]]:
    children = own_children(module)
    own: list[Tensor] = list(module.parameters(recurse=False))
    has_weighted_child = any(next(child.parameters(), None) is not None for child in children.values())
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
    for key, child in children.items():
        yield from _parts(child, prefix + key)


class Globs:
    def __init__(self, model: nn.Module, groups: Sequence[LayerGroup]) -> None:
        self._modules = {plain_name(name): module for name, module in model.named_modules(remove_duplicate=False)}
        self._weighted: dict[str, set[LayerGroup]] = defaultdict(set)
        for group in groups:
            for name in group.names if group.weights else ():
                for parent in _parents(name):
                    self._weighted[parent].add(group)
        self._matched: dict[str, set[str]] = defaultdict(set)
        for name in (*self._modules, *(plain_name(n) for n, _ in model.named_parameters(remove_duplicate=False))):
            for pattern in _patterns(name):
                self._matched[pattern].add(name)

    def of(self, kept: Collection[LayerGroup]) -> dict[str, list[LayerGroup]]:
        """Each glob, with the groups that it stands for."""
        tops: dict[str, list[LayerGroup]] = defaultdict(list)
        all_kept = set(kept)
        for group in kept:
            for name in group.names:
                tops[self._top(name, all_kept)].append(group)

        def is_exact(pattern: str) -> bool:
            return all(name in tops or not tops.keys().isdisjoint(_parents(name)) for name in self._matched[pattern])

        found: dict[str, list[LayerGroup]] = defaultdict(list)
        for name, groups in tops.items():
            exact = filter(is_exact, (s for s in _patterns(name) if s[0] not in "*0123456789" or s == starred(name)))
            best = max(exact, key=lambda pattern: len(self._matched[pattern]), default=None)
            found[f"^{glob.escape(name)}" if best is None else self._written(best)] += groups
        return _with_numbers_joined(found)

    def _top(self, name: str, kept: set[LayerGroup]) -> str:
        """The outermost module that is kept throughout. Its own matmuls, such as attention's, are then kept too."""
        for parent in _parents(name):
            inside = self._weighted.get(parent)
            if inside and inside <= kept and (len(inside) > 1 or not isinstance(self._modules[parent], CONTAINERS)):
                return parent
        return name

    def _written(self, pattern: str) -> str:
        parts = (part if part == "*" else glob.escape(part) for part in pattern.split("."))
        is_tail_of_many = len(self._matched[pattern]) > 1 and pattern not in self._matched[pattern]
        return "*." * ("*" not in pattern and is_tail_of_many) + ".".join(parts)


def _parents(name: str) -> list[str]:
    """Outermost first."""
    return [name[: dot.start()] for dot in re.finditer(r"\.", name)]


def _patterns(name: str) -> Iterator[str]:
    """The globs that match a name, shortest first. A glob also matches as a dotted tail."""
    for whole in dict.fromkeys((starred(name), name)):
        parts = whole.split(".")
        yield from (".".join(parts[start:]) for start in reversed(range(len(parts))))


def _with_numbers_joined(found: dict[str, list[LayerGroup]]) -> dict[str, list[LayerGroup]]:
    """`h.2.mlp` and `h.5.mlp` become `h.[25].mlp`."""
    families: dict[tuple[str, str], dict[str, list[LayerGroup]]] = defaultdict(dict)
    for pattern, groups in found.items():
        match = re.fullmatch(r"(.*?(?<![^.^])\d*?)(\d)((?:\..*)?)", pattern)
        start, digit, end = match.groups() if match else (pattern, "", "")
        families[start, end][digit] = groups
    joined = {}
    for (start, end), members in families.items():
        digits = "".join(sorted(members))
        digits = f"{digits[0]}-{digits[-1]}" if len(digits) > 3 and digits in string.digits else digits
        joined[f"{start}[{digits}]{end}" if len(digits) > 1 else start + digits + end] = sum(members.values(), [])  # noqa: RUF017
    return joined
