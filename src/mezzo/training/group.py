"""One accumulation group: the gradient of a weighted mean, built up one micro-batch at a time."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from mezzo.engine import gradients
from mezzo.engine.optim.loaded import FLOATS, is_count, is_number, require
from mezzo.engine.optim.weights import set_grad
from mezzo.errors import UsageError
from mezzo.shards import shard_of

Number = float | Tensor

_TINY = torch.finfo(torch.float32).tiny


@dataclasses.dataclass
class Group:
    """Holds the sum of `scale * weight / largest * gradient` over its micro-batches.

    The total weight is unknown until the end, so each loss counts relative to the largest weight so far. That
    factor is at most 1 whatever the weights' unit, so it cannot overflow fp16. A weight given as a tensor stays
    one, because reading it would wait for the device.
    """

    calls: int = 0
    largest: Number = 0.0
    total: Number = 0.0
    loss_sum: Number = 0.0
    """Only whether it is finite matters: if it is not, the loss scale is not to blame."""
    scaled_in_forward: bool = False
    """A scaled gradient went into a loss, so the scale may be to blame after all."""
    sums: dict[Tensor, Tensor] = dataclasses.field(default_factory=dict)
    """Kept out of `.grad` between calls, where another loss's backward could add to them."""

    def add(
        self,
        loss: Tensor,
        weight: Number,
        scale: float,
        parameters: Sequence[Tensor],
        retain_graph: bool,
        alone: bool,
    ) -> None:
        """Run backward. `alone` says that this micro-batch is the whole group."""
        share = self.share(weight)
        counted, hooks = loss.detach(), []
        if isinstance(weight, Tensor):
            # A negative weight must show in the total, where it is refused, and not cancel another.
            weight = torch.where(weight < 0, -torch.inf, weight)
            if not alone:
                # The mean over no items is NaN, and only the device knows whether there were any.
                unless_empty = functools.partial(gradients.zero_unless, weight > 0)
                hooks = [p.register_hook(unless_empty) for p in parameters if p.requires_grad]
                counted = torch.where(weight > 0, counted, 0)
        self.attach(parameters)
        try:
            # No `inputs=` here: reentrant checkpointing would leave their gradients at None.
            (loss * (share * scale)).backward(retain_graph=retain_graph)
        finally:
            self.sums = gradients.take(parameters, as_sums=not alone)
            for hook in hooks:
                hook.remove()
        self.total = self.total + weight
        self.loss_sum = self.loss_sum + counted

    def add_nothing(self, loss: Tensor, parameters: Sequence[Tensor], retain_graph: bool, alone: bool) -> None:
        """Run backward for a batch with no weight, because other ranks need this one's part in their messages."""
        shards = [parameter for parameter in parameters if shard_of(parameter)]
        self.attach(shards)
        try:
            (loss * 0).backward(retain_graph=retain_graph)
        finally:
            self.sums |= gradients.take(shards, as_sums=not alone)
            gradients.clear(parameters)

    def share(self, weight: Number) -> Number:
        """Count `weight` towards the largest, rescale the sums to match, and return its ratio to the largest."""
        previous = self.largest
        if isinstance(previous, Tensor):
            self.largest = previous.clamp(min=weight)
        elif isinstance(weight, Tensor):
            self.largest = weight.clamp(min=max(previous, _TINY))
        else:
            self.largest = max(previous, weight)
        gradients.multiply(self.sums.values(), previous / self.largest)
        return weight / self.largest

    def unit(self) -> Number:
        """The factor that turns the sums into the weighted mean, loss scale aside."""
        if isinstance(self.total, Tensor):
            return self.largest / self.total.clamp(min=_TINY)
        return self.largest / self.total if self.total else 1.0

    def coalesce(self) -> None:
        """The repeated rows of a sparse gradient must add up before they are squared."""
        self.sums = {p: total.coalesce() if total.is_sparse else total for p, total in self.sums.items()}

    def attach(self, parameters: Sequence[Tensor]) -> None:
        """Move the sums into `.grad`, in place of whatever other backward passes left there."""
        for parameter in parameters:
            set_grad(parameter, self.sums.pop(parameter, None))

    def state_dict(self, labels: Mapping[Tensor, str], scale: float) -> dict[str, Any]:
        sums = {label: self.sums[parameter] for parameter, label in labels.items() if parameter in self.sums}
        return {**vars(self), "sums": sums, "scale": scale}

    @classmethod
    def from_state_dict(
        cls, state: dict[str, Any], labels: Mapping[Tensor, str], scale: float, device: torch.device
    ) -> "Group":
        """Rebuild a saved group under the loss scale `scale`, which another precision will have changed."""
        fields = {name: value for name, value in state.items() if name not in ("sums", "scale")}
        fields = {name: value.to(device) if isinstance(value, Tensor) else value for name, value in fields.items()}
        group = cls(**fields)
        group._check(state["scale"])
        parameters = {label: parameter for parameter, label in labels.items()}
        for key, saved in state["sums"].items():
            if key not in parameters or (parameter := parameters[key]).shape != saved.shape:
                raise UsageError(
                    f"The saved updater holds a gradient of shape {list(saved.shape)} for parameter {key}, which "
                    "this optimiser lacks. Build the same optimiser, or leave the updater out of rt.load."
                )
            dtype = torch.promote_types(parameter.dtype, torch.float32)
            if saved.is_sparse:
                group.sums[parameter] = saved.to(parameter.device, dtype, copy=True)
            else:  # In the parameter's own layout, as autograd would have made it.
                group.sums[parameter] = torch.empty_like(parameter, dtype=dtype).copy_(saved)
        gradients.multiply(group.sums.values(), scale / state["scale"])
        return group

    def _check(self, scale: Any) -> None:
        for name in ("calls", "scaled_in_forward"):
            require(is_count(value := getattr(self, name)), f"the group's {name}", value, "a count")
        for name in ("largest", "total", "loss_sum"):
            value = getattr(self, name)
            # A step stacks those that are tensors, to read them all at once.
            stacks = not isinstance(value, Tensor) or (value.ndim == 0 and value.dtype in FLOATS)
            require(is_number(value) and stacks, f"the group's {name}", value, "a number")
        require(is_number(scale) and 0 < scale < math.inf, "the group's loss scale", scale, "a number above 0")
