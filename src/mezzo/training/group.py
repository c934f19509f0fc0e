"""One accumulation group: the gradient of a weighted mean, built up one micro-batch at a time."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from mezzo._torch.tensors import put_grad, set_grad, sparse_values
from mezzo.engine import gradients
from mezzo.engine.optim.loaded import FLOATS, is_count, is_number, require
from mezzo.engine.records import peek_all
from mezzo.errors import UsageError
from mezzo.kernels.operands import HALF, widen

Number = float | Tensor
Backward = Callable[[Tensor], None]

_TINY = torch.finfo(torch.float32).tiny
_GRADIENTS = ("sums", "plain")
_NOT_FIELDS = (*_GRADIENTS, "scale", "scaled_in_forward")


@dataclasses.dataclass
class Group:
    """Holds the sum of `weight / largest * gradient` over its micro-batches.

    The total weight is unknown until the end, so each loss counts relative to the largest weight so far. That
    factor is at most 1 whatever the weights count, so it cannot overflow fp16. A weight given as a tensor stays
    one, because reading it would wait for the device.
    """

    calls: int = 0
    largest: Number = 0.0
    total: Number = 0.0
    loss_sum: Number = 0.0
    """Only whether it is finite matters: if it is not, a batch may have spoilt the running statistics."""
    sums: dict[Tensor, Tensor] = dataclasses.field(default_factory=dict)
    """Kept out of `.grad` between calls, where another loss's backward could add to them."""
    plain: dict[Tensor, Tensor] = dataclasses.field(default_factory=dict)
    """What the user's own backward passes have left in `.grad`. It is added to the mean, and has no weight."""

    def take_plain(self, parameters: Sequence[Tensor]) -> None:
        for parameter in [parameter for parameter in parameters if parameter.grad is not None]:
            grad: Any = parameter.grad
            put_grad(parameter, None)
            # A copy, since it may be a view of a bucket that the user's own DDP is about to overwrite.
            wide = grad.detach().to(torch.promote_types(grad.dtype, torch.float32), copy=True)
            self.plain[parameter] = _plus(wide, self.plain.get(parameter))

    def join_plain(self) -> None:
        """Make the sums the whole gradient, with no factor left to apply."""
        for parameter, total in self.sums.items():
            self.sums[parameter] = widen(total)
        gradients.multiply(self.sums.values(), self.mean_factor())
        for parameter, plain in self.plain.items():
            self.sums[parameter] = _plus(self.sums[parameter], plain) if parameter in self.sums else plain.clone()

    def add(self, loss: Tensor, weight: Number, parameters: Sequence[Tensor], backward: Backward, alone: bool) -> None:
        """Run backward. `alone` says that this micro-batch is the whole group."""
        share = self.share(weight)
        with ExitStack() as hooks:
            if isinstance(weight, Tensor):
                # A negative weight must show in the total, where it is refused, and not cancel another.
                weight = torch.where(weight < 0, -torch.inf, weight)
                if not alone:  # The mean over no items is NaN, and only the device knows whether there were any.
                    _zero_unless(weight > 0, parameters, hooks)
            self._run(backward, loss * share, parameters, alone)
        self.total = self.total + weight
        self.loss_sum = self.loss_sum + loss.detach()

    def add_nothing(self, loss: Tensor, parameters: Sequence[Tensor], backward: Backward, alone: bool) -> None:
        """Run backward for a batch with no weight, because other ranks need this one's part in their messages."""
        pairs = zip(parameters, peek_all(parameters), strict=True)
        receiving = [p for p, record in pairs if record.shard or (record.sync and record.sync.is_foreign)]
        try:
            with _zero_unless(loss.new_zeros((), dtype=torch.bool), receiving, ExitStack()):
                self._run(backward, loss * 0, receiving, alone)
        finally:
            gradients.clear(parameters)
        self.loss_sum = self.loss_sum + loss.detach()

    def _run(self, backward: Backward, loss: Tensor, parameters: Sequence[Tensor], alone: bool) -> None:
        self.attach(parameters)
        try:
            backward(loss)
        finally:
            self.sums |= _take(parameters, as_sums=not alone)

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

    def mean_factor(self) -> Number:
        """The factor that turns the sums into the weighted mean."""
        if isinstance(self.total, Tensor):
            return self.largest / self.total.clamp(min=_TINY)
        return self.largest / self.total if self.total else 1.0

    def coalesce(self) -> None:
        """The repeated rows of a sparse gradient must add up before they are squared."""
        self.sums = {p: total.coalesce() if total.is_sparse else total for p, total in self.sums.items()}

    def attach(self, parameters: Sequence[Tensor]) -> None:
        """Move the sums into `.grad`."""
        for parameter in parameters:
            total = self.sums.pop(parameter, None)
            if total is not None and total.dtype is parameter.dtype:
                put_grad(parameter, total)
            elif total is not None or parameter.grad is not None:
                set_grad(parameter, total)

    def state_dict(self, labels: Mapping[Tensor, str]) -> dict[str, Any]:
        state = {**vars(self), "scale": 1.0}
        for name in _GRADIENTS:
            state[name] = {label: state[name][p] for p, label in labels.items() if p in state[name]}
        if not self.plain:
            del state["plain"]
        return state

    @classmethod
    def from_state_dict(cls, state: dict[str, Any], labels: Mapping[Tensor, str], device: torch.device) -> "Group":
        """A checkpoint's sums carry its factor `scale`, which may be a loss scale."""
        fields = {name: value for name, value in state.items() if name not in _NOT_FIELDS}
        fields = {name: value.to(device) if isinstance(value, Tensor) else value for name, value in fields.items()}
        group = cls(**fields)
        group._check(state["scale"])
        parameters = {label: parameter for parameter, label in labels.items()}
        group.sums = _restored(state["sums"], parameters)
        group.plain = _restored(state.get("plain", {}), parameters)
        gradients.multiply(group.sums.values(), 1 / state["scale"])
        return group

    def _check(self, scale: Any) -> None:
        require(is_count(self.calls), "the group's calls", self.calls, "a count")
        for name in ("largest", "total", "loss_sum"):
            value = getattr(self, name)
            # A step stacks those that are tensors, to read them all at once.
            stacks = not isinstance(value, Tensor) or (value.ndim == 0 and value.dtype in FLOATS)
            require(is_number(value) and stacks, f"the group's {name}", value, "a number")
        require(is_number(scale) and 0 < scale < math.inf, "the group's loss scale", scale, "a number above 0")


def _restored(gradients: Mapping[str, Tensor], parameters: Mapping[str, Tensor]) -> dict[Tensor, Tensor]:
    restored = {}
    for key, saved in gradients.items():
        parameter = parameters.get(key)
        if parameter is None or parameter.shape != saved.shape:
            raise UsageError(
                f"The saved updater holds a gradient of shape {list(saved.shape)} for parameter {key}, which "
                "this optimiser lacks. Build the same optimiser, or leave the updater out of rt.load."
            )
        dtype = torch.promote_types(parameter.dtype, torch.float32)
        if saved.is_sparse:
            restored[parameter] = saved.to(parameter.device, dtype, copy=True)
        else:  # In the parameter's own layout, as autograd would have made it.
            restored[parameter] = torch.empty_like(parameter, dtype=dtype).copy_(saved)
    return restored


def _plus(total: Tensor, other: Tensor | None) -> Tensor:
    """In place, unless only `other` is dense."""
    if other is None:
        return total
    return other + total if total.is_sparse and not other.is_sparse else total.add_(other)


def _zero_unless(condition: Tensor, parameters: Iterable[Tensor], hooks: ExitStack) -> ExitStack:
    """Let gradients through only if `condition` holds. Multiplying by zero instead would keep a NaN."""

    def zeroed(gradient: Tensor | None) -> Tensor | None:
        if gradient is None or not gradient.is_sparse:
            return None if gradient is None else torch.where(condition, gradient, 0)
        gradient = gradient.clone()
        sparse_values(gradient).masked_fill_(~condition, 0)
        return gradient

    for parameter in parameters:
        if parameter.requires_grad:
            hooks.enter_context(parameter.register_hook(zeroed))
    return hooks


def _take(parameters: Iterable[Tensor], as_sums: bool) -> dict[Tensor, Tensor]:
    """Move the gradients out of `.grad`, each into memory of its own, and in fp32 if more will be added."""
    taken = {}
    addresses = set()
    for parameter in parameters:
        gradient = parameter.grad
        if gradient is not None:
            put_grad(parameter, None)
            gradient = gradient.float() if as_sums and gradient.dtype in HALF else gradient
            # Autograd gives `a[None] + b[None]` one gradient twice, which would then be scaled twice.
            address = (sparse_values(gradient) if gradient.is_sparse else gradient).data_ptr()
            taken[parameter] = gradient.clone() if address in addresses else gradient
            addresses.add(address)
    return taken
