"""From the detectors' faults to findings: repeats merged, and consequences ranked below their cause."""

from collections.abc import Iterable

from mezzo.tools.doctor.findings import SEVERITIES, Excerpt, Fault, Finding
from mezzo.tools.doctor.record.sites import Phase, Site
from mezzo.tools.script.places import Owner, Place

Group = list[tuple[str, Fault]]


def gather(faults: Iterable[tuple[str, Fault]]) -> list[Finding]:
    """`faults` are pairs of a kind and a fault."""
    groups = _merged(faults)
    return [_finding(groups[index], is_consequence) for index, is_consequence in _ranked(groups).items()]


def _merged(faults: Iterable[tuple[str, Fault]]) -> list[Group]:
    """Faults of one kind are one finding if they share a line, or a cause and its fix. The gravest come first."""
    groups: dict[int, Group] = {}
    keys: dict[object, int] = {}
    for kind, fault in sorted(faults, key=lambda pair: (SEVERITIES.index(pair[1].severity), pair[1].site.order)):
        library = fault.site.library
        # PyTorch's optimisers spread one update over several lines, and one call stands for them all.
        line = library if library is not None and library.owner is Owner.LIBRARY else fault.site.place
        key = keys.setdefault((kind, line), len(groups))
        if fault.cause is not None and fault.cause.place != fault.site.place and key == len(groups):
            key = keys[kind, line] = keys.setdefault((kind, fault.cause.place, fault.fix), key)
        groups.setdefault(key, []).append((kind, fault))
    return list(groups.values())


def _ranked(groups: list[Group]) -> dict[int, bool]:
    """Each group's index, and whether it is a consequence. A cause moves up to just before its first consequence."""
    ranked: dict[int, bool] = {}

    def add(index: int, is_consequence: bool) -> None:
        ranked[index] = is_consequence
        for other, group in enumerate(groups):
            if other not in ranked and _leads_to(groups[index], group):
                add(other, is_consequence=True)

    for index in range(len(groups)):
        path = [index]
        while causes := [i for i, group in enumerate(groups) if i not in path and _leads_to(group, groups[path[-1]])]:
            path.append(causes[0])
        for position in reversed(path):
            if position not in ranked:
                add(position, is_consequence=False)
    return ranked


def _leads_to(causes: Group, consequences: Group) -> bool:
    cause, consequence = causes[0][1], consequences[0][1]
    if "note" in (cause.severity, consequence.severity):
        return False
    if _line(cause.site) == _line(consequence.site):  # One line with faults of two kinds: the graver or the earlier.
        return _precedence(cause) < _precedence(consequence)
    damaged = {_line(fault.damage) for _, fault in causes if fault.damage is not None}
    if _line(consequence.site) in damaged and consequence.damage is None:
        return True
    if consequence.cause is not None and _line(consequence.cause) == _line(cause.site):
        return cause.cause is None
    return consequence.damage is not None and _line(consequence.damage) in damaged and _explains(causes[0][0])


def _precedence(fault: Fault) -> tuple[int, bool, int]:
    return SEVERITIES.index(fault.severity), fault.cause is not None and fault.damage is None, fault.site.order


def _explains(kind: str) -> bool:
    """Misuse of a tool is why the numbers or the dtypes went wrong, where both show at one place."""
    return kind.endswith("-misuse")


def _line(site: Site) -> tuple[Place, Place | None]:
    return site.place, site.library


def _finding(group: Group, is_consequence: bool) -> Finding:
    kind, fault = group[0]
    excerpts = [Excerpt.of("at", fault.site.place)]
    others = [("inside", fault.site.library)]
    for role, site in (("caused at", fault.cause), ("shows at", fault.damage)):
        if site is not None:
            others += [(role, site.place), (role if site.place == fault.site.place else "inside", site.library)]
    others += [("also at", place) for place in dict.fromkeys(other.site.place for _, other in group)][1:4]
    for role, place in others:
        if place is not None and place.line and all((e.file, e.line) != (place.file, place.line) for e in excerpts):
            excerpts.append(Excerpt.of(role, place))
    modules = tuple(dict.fromkeys(other.site.module for _, other in group if other.site.module))
    when = {Phase.BACKWARD: "In backward, ", Phase.RECOMPUTATION: "In a recomputation, "}.get(fault.site.phase, "")
    evidence = when + fault.message if when else fault.message[0].upper() + fault.message[1:]
    place = fault.site.place
    return Finding(
        kind, fault.severity, place.file, place.line, evidence, fault.fix, modules, tuple(excerpts), is_consequence
    )
