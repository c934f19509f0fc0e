"""Finding the least that must stay in fp32, in tens of runs.

Groups of layers are lowered alone, with all else in fp32, and halved while it pays. That ranks them, and shows each
of several faults though any one would spoil the result. The ranking then proposes policies, and whole trials decide.
"""

import dataclasses
import math
from collections.abc import Callable, Collection, Sequence

import torch

from mezzo.policy import Policy
from mezzo.tools.tune.layers import Unit
from mezzo.tools.tune.trials import Trials

MOST_RUNS = 60
# Other inputs reach further than the calibration batches, so a layer needs this much room to count as safe.
_HEADROOM = 2
# One glob for a role is worth this share of the weights, so a smaller role is not split into its blocks.
_NEGLIGIBLE = 0.005


@dataclasses.dataclass(eq=False)
class Group:
    units: list[Unit]
    alone: float
    """The error with only these lowered."""
    is_measured: bool = True
    reason: str | None = None

    @property
    def weights(self) -> int:
        return sum(unit.weights for unit in self.units)

    @property
    def cost(self) -> float:
        """Independent errors add in squares, so this is the price of each weight that lowering it saves."""
        return self.alone**2 / max(self.weights, 1)


class Search:
    def __init__(
        self, trials: Trials, units: Sequence[Unit], policy_for: Callable[[Collection[Unit]], Policy], tolerance: float
    ) -> None:
        self._trials, self._units, self._policy_for, self._tolerance = trials, units, policy_for, tolerance
        self._total = sum(unit.weights for unit in units)
        self._overflowing: list[Group] = []
        self._closest: tuple[float, list[Group]] = math.inf, []
        # Two are set aside for timing the result, and each batch needs a few whatever their number.
        self.most_runs = max(MOST_RUNS, 6 * trials.batches) - 2

    def run(self) -> list[Group]:
        """The groups to keep. If none meet the tolerance, those that came closest."""
        if (error := self._judge([])) <= self._tolerance:
            return []
        self._overflowing = self._find_overflowing()
        free = [unit for unit in self._units if not any(unit in group.units for group in self._overflowing)]
        if self._overflowing and free and (error := self._judge([])) <= self._tolerance:
            return self._overflowing
        kept = self._fewest(self._rank(Group(free, error))) if free else None
        return self._closest[1] if kept is None else [*self._overflowing, *self._trim(kept)]

    def _find_overflowing(self) -> list[Group]:
        """The fp32 run has shown these already, so they cost no search."""
        limit, groups = torch.finfo(self._policy_for(()).compute).max, []
        for unit in self._units:
            peak = max(self._trials.peaks.get(name, 0.0) for name in unit.names)
            if unit.has_matrix and peak > limit / _HEADROOM:
                reason = f"reaches {peak:.3g}, {'past' if peak > limit else 'too near'} the format's {limit:g}"
                groups.append(Group([unit], peak, reason=reason))
        return groups

    def _rank(self, whole: Group) -> list[Group]:
        """Split whichever of the groups that would be kept holds the most weights, while there are runs for it."""
        groups = [whole]
        while self._has_runs(2 + 2 * self._trials.batches + 4):
            splittable = [group for group in groups[self._affordable(groups) :] if self._halves(group)]
            if not splittable:
                break
            largest = max(splittable, key=lambda group: group.weights)
            groups = sorted([*(g for g in groups if g is not largest), *self._split(largest)], key=lambda g: g.cost)
        return groups

    def _split(self, group: Group) -> list[Group]:
        first, second = self._halves(group) or ([], [])
        alone = self._alone(first)
        if 3 * alone < group.alone < math.inf:  # Then the other half has nearly all of it.
            return [Group(first, alone), Group(second, math.sqrt(group.alone**2 - alone**2), is_measured=False)]
        return [Group(first, alone), Group(second, self._alone(second))]

    def _halves(self, group: Group) -> tuple[list[Unit], list[Unit]] | None:
        """By role first, since a kind of layer is most often sensitive in every block. Then by block."""
        roles = list(dict.fromkeys(unit.role for unit in group.units))
        if len(roles) > 1:
            first = [unit for unit in group.units if unit.role in roles[: len(roles) // 2]]
        elif len(group.units) > 1 and group.weights > _NEGLIGIBLE * self._total:
            first = group.units[: len(group.units) // 2]
        else:
            return None
        return first, [unit for unit in group.units if unit not in first]

    def _affordable(self, groups: list[Group]) -> int:
        """How many of the cheapest groups should fit the tolerance together."""
        total = 0.0
        for count, group in enumerate(groups):
            if (total := total + group.alone**2) > self._tolerance**2:
                return count
        return len(groups)

    def _fewest(self, groups: list[Group]) -> list[Group] | None:
        """Start from what the ranking promises, and keep more until a whole trial passes."""
        lowered, stride = min(max(self._affordable(groups), 1), len(groups) - 1), 1
        while lowered > 0 and self._has_runs(self._trials.batches):
            if self._judge(groups[lowered:]) <= self._tolerance:
                return groups[lowered:]
            lowered, stride = max(lowered - stride, min(lowered - 1, 1)), 2 * stride
        return None

    def _trim(self, kept: list[Group]) -> list[Group]:
        """Errors need not add up as the ranking has it, so each kept group gets a last chance, half by half."""
        waiting = [group for group in kept if not group.is_measured or group.alone <= 1.25 * self._tolerance]
        while waiting and self._has_runs(self._trials.batches):
            group = waiting.pop(0)
            others = [other for other in kept if other is not group]
            if (error := self._judge(others)) <= self._tolerance:
                kept = others
                continue
            group.reason = f"lowering it too gives {describe(error)}"
            if (halves := self._halves(group)) is not None:
                parts = [Group(units, group.alone, False, f"{group.reason}, with its neighbours") for units in halves]
                kept, waiting = [*others, *parts], [*waiting, *parts]
        return kept

    def _alone(self, lowered: Collection[Unit]) -> float:
        return self._trials.screen(self._policy_for([unit for unit in self._units if unit not in lowered]))

    def _judge(self, kept: list[Group]) -> float:
        kept = [*self._overflowing, *kept]
        error = self._trials.judge(self._policy_for([unit for group in kept for unit in group.units]), self._tolerance)
        if error < self._closest[0]:
            self._closest = error, kept
        return error

    def _has_runs(self, count: int) -> bool:
        return self._trials.count + count <= self.most_runs


def describe(error: float) -> str:
    return f"an error of {error:.3g}" if math.isfinite(error) else "no finite result"
