"""Finding the least that must stay in fp32, in tens of runs.

Subsets of the layer groups are lowered alone, with all else in fp32, and halved while it pays. That ranks them, and
shows each of several faults though any one would spoil the result. The ranking then proposes policies, and trials on
all the batches decide.
"""

import dataclasses
import math
from collections.abc import Callable, Collection, Sequence

import torch

from mezzo.policy import Policy
from mezzo.tools.tune.layers import LayerGroup
from mezzo.tools.tune.trials import Trials

MAX_RUNS = 60
# Other inputs reach further than the calibration batches, so a layer needs this much room to count as safe.
_HEADROOM = 2
# One glob for a role is worth this share of the weights, so a smaller role is not split into its blocks.
_NEGLIGIBLE = 0.005


@dataclasses.dataclass(eq=False)
class Subset:
    groups: list[LayerGroup]
    alone: float
    """The error with only these lowered."""
    is_measured: bool = True
    reason: str | None = None

    @property
    def weights(self) -> int:
        return sum(group.weights for group in self.groups)

    @property
    def cost(self) -> float:
        """Independent errors add in squares, so this is the price of each weight that lowering it saves."""
        return self.alone**2 / max(self.weights, 1)


class Search:
    def __init__(
        self,
        trials: Trials,
        groups: Sequence[LayerGroup],
        policy_for: Callable[[Collection[LayerGroup]], Policy],
        tolerance: float,
    ) -> None:
        self._trials = trials
        self._groups = groups
        self._policy_for = policy_for
        self._tolerance = tolerance
        self._total = sum(group.weights for group in groups)
        self._overflowing: list[Subset] = []
        self._closest: tuple[float, list[Subset]] = math.inf, []
        # Two are set aside for timing the result, and each batch needs a few whatever their number.
        self.max_runs = max(MAX_RUNS, 6 * trials.batches) - 2

    def run(self) -> list[Subset]:
        """The subsets to keep. If none meet the tolerance, those that came closest."""
        error = self._judge([])
        if error <= self._tolerance:
            return []
        self._overflowing = self._find_overflowing()
        free = [group for group in self._groups if not any(group in subset.groups for subset in self._overflowing)]
        if self._overflowing and free:
            error = self._judge([])
            if error <= self._tolerance:
                return self._overflowing
        kept = self._fewest(self._rank(Subset(free, error))) if free else None
        return self._closest[1] if kept is None else [*self._overflowing, *self._trim(kept)]

    def _find_overflowing(self) -> list[Subset]:
        """The fp32 run has shown these already, so they cost no search."""
        limit = torch.finfo(self._policy_for(()).compute).max
        subsets = []
        for group in self._groups:
            peak = max(self._trials.peaks.get(name, 0.0) for name in group.names)
            if group.has_matrix and peak > limit / _HEADROOM:
                reason = f"reaches {peak:.3g}, {'past' if peak > limit else 'too near'} the format's {limit:g}"
                subsets.append(Subset([group], peak, reason=reason))
        return subsets

    def _rank(self, whole: Subset) -> list[Subset]:
        """Split whichever of the subsets that would be kept holds the most weights, while there are runs for it."""
        subsets = [whole]
        while self._has_runs(2 + 2 * self._trials.batches + 4):
            splittable = [subset for subset in subsets[self._affordable(subsets) :] if self._halves(subset)]
            if not splittable:
                break
            largest = max(splittable, key=lambda subset: subset.weights)
            subsets = sorted([*(s for s in subsets if s is not largest), *self._split(largest)], key=lambda s: s.cost)
        return subsets

    def _split(self, subset: Subset) -> list[Subset]:
        first, second = self._halves(subset) or ([], [])
        alone = self._alone(first)
        if 3 * alone < subset.alone < math.inf:  # Then the other half has nearly all of it.
            return [Subset(first, alone), Subset(second, math.sqrt(subset.alone**2 - alone**2), is_measured=False)]
        return [Subset(first, alone), Subset(second, self._alone(second))]

    def _halves(self, subset: Subset) -> tuple[list[LayerGroup], list[LayerGroup]] | None:
        """By role first, since a kind of layer is most often sensitive in every block. Then by block."""
        roles = list(dict.fromkeys(group.role for group in subset.groups))
        if len(roles) > 1:
            first = [group for group in subset.groups if group.role in roles[: len(roles) // 2]]
        elif len(subset.groups) > 1 and subset.weights > _NEGLIGIBLE * self._total:
            first = subset.groups[: len(subset.groups) // 2]
        else:
            return None
        return first, [group for group in subset.groups if group not in first]

    def _affordable(self, subsets: list[Subset]) -> int:
        """How many of the cheapest subsets should fit the tolerance together."""
        total = 0.0
        for count, subset in enumerate(subsets):
            total += subset.alone**2
            if total > self._tolerance**2:
                return count
        return len(subsets)

    def _fewest(self, subsets: list[Subset]) -> list[Subset] | None:
        """Start from what the ranking promises, and keep more until a whole trial passes."""
        lowered = min(max(self._affordable(subsets), 1), len(subsets) - 1)
        stride = 1
        while lowered > 0 and self._has_runs(self._trials.batches):
            if self._judge(subsets[lowered:]) <= self._tolerance:
                return subsets[lowered:]
            lowered = max(lowered - stride, min(lowered - 1, 1))
            stride *= 2
        return None

    def _trim(self, kept: list[Subset]) -> list[Subset]:
        """Errors need not add up as the ranking has it, so each kept subset gets a last chance, half by half."""
        waiting = [subset for subset in kept if not subset.is_measured or subset.alone <= 1.25 * self._tolerance]
        while waiting and self._has_runs(self._trials.batches):
            subset = waiting.pop(0)
            others = [other for other in kept if other is not subset]
            error = self._judge(others)
            if error <= self._tolerance:
                kept = others
                continue
            subset.reason = f"lowering it too gives {describe(error)}"
            halves = self._halves(subset)
            if halves is not None:
                reason = f"{subset.reason}, with its neighbours"
                parts = [Subset(half, subset.alone, False, reason) for half in halves]
                kept = [*others, *parts]
                waiting += parts
        return kept

    def _alone(self, lowered: Collection[LayerGroup]) -> float:
        return self._trials.screen(self._policy_for([group for group in self._groups if group not in lowered]))

    def _judge(self, kept: list[Subset]) -> float:
        kept = [*self._overflowing, *kept]
        policy = self._policy_for([group for subset in kept for group in subset.groups])
        error = self._trials.judge(policy, self._tolerance)
        if error < self._closest[0]:
            self._closest = error, kept
        return error

    def _has_runs(self, count: int) -> bool:
        return self._trials.count + count <= self.max_runs


def describe(error: float) -> str:
    return f"an error of {error:.3g}" if math.isfinite(error) else "no finite result"
