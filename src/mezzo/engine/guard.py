"""Deciding whether a step is taken, from the gradients' norm, with one wait for the device.

On CUDA the device decides too, by the same numbers. A step that can skip itself there is queued ahead of the wait.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from mezzo._torch.tensors import is_dtensor
from mezzo.engine import gradients
from mezzo.engine.names import parameter_names, unique_labels
from mezzo.engine.shards import has_unknown_peers
from mezzo.engine.statistics import Buffer
from mezzo.errors import MezzoError, log
from mezzo.kernels import steps

if TYPE_CHECKING:
    from mezzo.engine.core import Engine

# Long enough for the loss scale to fall from its ceiling to its floor, and for a burst of bad data to pass.
SKIP_LIMIT = 100


class Peers(Protocol):
    """The other ranks, as far as a step needs them."""

    def adopt(self, optimizer: Optimizer) -> None: ...

    def localised(self, optimizer: Optimizer) -> AbstractContextManager[None]:
        """Have the optimiser hold this rank's shards in place of sharded parameters."""

    def on_shards(self, optimizer: Optimizer) -> AbstractContextManager[None]:
        """As `localised`, for gradients that the model's own parameters show."""

    def stepping(self, optimizer: Optimizer) -> AbstractContextManager[None]:
        """As `on_shards`, with every gradient reduced and the replicas' buffers alike."""

    def watched(self, optimizer: Optimizer, own_step: Callable[..., Any]) -> Callable[..., Any]:
        """`own_step`, which raises if it needs more of a weight than this rank's shard."""

    def part_of_norm(self, parameters: Sequence[Tensor]) -> list[Tensor]:
        """Those whose gradients this rank measures."""

    def gather(self, *numbers: float) -> list[tuple[float, ...]]: ...

    def sum(self, tensor: Tensor) -> Tensor: ...


class Pending(NamedTuple):
    """A step's decision, which the device has and the host has not waited for."""

    found_inf: Tensor
    """One in fp32 if the step is to be skipped, and otherwise zero."""
    grad_factor: float | Tensor
    wait: Callable[[], float | None]
    """For a step that cannot skip itself: the factor, or None to skip. Only the first call waits."""


def found_inf(norm: Tensor) -> Tensor:
    return (norm * 0).ne(0).float()  # Half the kernels of `isfinite`.


class Measured(NamedTuple):
    """What a step must know, with its tensors still on the device."""

    norm: Tensor | float
    overflow: Tensor | float
    buffers: list[Buffer]
    buffers_norm: Tensor | float


class Check(NamedTuple):
    """What a step's one wait for the device has shown."""

    norm: float
    """Over all ranks. It is not finite if the step must be skipped."""
    overflowed: bool
    others: list[float]
    buffers: list[Buffer]
    buffers_norm: float


class Guard:
    """Decides whether a step is taken, and draws the consequences: for the loss scale, and for running statistics."""

    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self.skips_in_a_row = 0

    def own_norm(self, parameters: Sequence[Tensor]) -> Tensor:
        peers = self._engine.peers
        grads = gradients.of(parameters if peers is None else peers.part_of_norm(parameters))
        norm = gradients.total_norm(grads, self._engine.device)
        if peers is None and True in [type(grad) is not Tensor and is_dtensor(grad) for grad in grads]:
            dist.all_reduce(norm.square_())  # Under the user's own FSDP, each rank holds a part of every gradient.
            norm.sqrt_()
        return norm

    def measure(self, own_norm: Tensor | float) -> Measured:
        """Where the device decides, the norm is the one that `read` will give."""
        engine = self._engine
        scale = engine.loss_scale
        buffers = engine.statistics.buffers()
        buffers_norm = gradients.total_norm([buffer.live for buffer in buffers], engine.device) if buffers else 0.0
        norm = own_norm
        overflow = scale.overflow if scale else 0.0
        if scale is not None:
            scale.overflow = 0.0
        if steps.counts_on_device(engine.device):
            norm = self._on_device(norm)
            if engine.peers is not None:
                totals = engine.peers.sum(torch.stack([norm.double().square(), self._on_device(overflow).double()]))
                norm = totals[0].sqrt().float()
                overflow = totals[1].float()
            if scale is not None and self._heeds_overflow():
                norm = torch.where(self._on_device(overflow).ne(0) & norm.isfinite(), math.inf, norm)
        return Measured(norm, overflow, buffers, buffers_norm)

    def _on_device(self, number: Tensor | float) -> Tensor:
        device = self._engine.device
        return number if isinstance(number, Tensor) else torch.full((), number, dtype=torch.float32, device=device)

    def _heeds_overflow(self) -> bool:
        """Clamping turns inf into a number. But ranks that mezzo does not join agree only on the reduced gradient."""
        return self._engine.peers is not None or not has_unknown_peers()

    def read(self, measured: Measured, *others: Tensor | float) -> Check:
        """`others` are read in the same wait."""
        engine = self._engine
        scale = engine.loss_scale
        numbers = gradients.read(engine.device, measured.norm, measured.buffers_norm, measured.overflow, *others)
        norm, buffers_norm, overflow, *rest = numbers
        if engine.peers is not None:
            norms, overflows, fitted = engine.peers.gather(norm, overflow, scale.fitted if scale else 0.0)
            norm = norm if steps.counts_on_device(engine.device) else math.sqrt(sum(part * part for part in norms))
            overflow = sum(overflows)
            if scale is not None:
                scale.fitted = min(fitted)
        if overflow and math.isfinite(norm) and self._heeds_overflow():
            norm = math.inf
        return Check(norm, bool(overflow), rest, measured.buffers, buffers_norm)

    def drop(self, check: Check) -> None:
        """For batches that count for nothing."""
        self._engine.statistics.settle(check.buffers, check.buffers_norm, dropped=True)

    def conclude(self, check: Check, faulty: Iterator[str], had_bad_batch: bool | None = None) -> None:
        """Count a step or a skip. `faulty` names the parameters with a non-finite gradient, and is seldom read.

        `had_bad_batch` says whether a loss was not finite, if that is known.
        """
        scale = self._engine.loss_scale
        is_skipped = not math.isfinite(check.norm)
        # An overflow of the gradient alone has spoilt nothing in forward.
        is_harmless = check.overflowed and had_bad_batch is False
        dropped = bool(had_bad_batch) or (is_skipped and not is_harmless)
        self._engine.statistics.settle(check.buffers, check.buffers_norm, dropped)
        if scale is not None and check.overflowed:
            scale.overflowed()
        elif scale is not None and not is_skipped:
            scale.succeeded()
        if not is_skipped:
            self.skips_in_a_row = 0
            return
        cause = (
            f"overflowed fp16. The loss scale is now {scale.value:g}" if scale and check.overflowed else "is not finite"
        )
        log.warning(f"Skipped a step, as its gradient {cause}.")
        self.skips_in_a_row += 1
        if self.skips_in_a_row >= SKIP_LIMIT:
            self.skips_in_a_row = 0
            first = next(faulty, None)
            culprit = "Their norm overflows fp32" if first is None else f"The first parameter with one is {first}"
            advice = "use bf16, or keep the layer that overflows in fp32" if scale else "lower the learning rate"
            raise MezzoError(
                f"{SKIP_LIMIT} steps in a row were skipped for non-finite gradients. {culprit}. "
                f"Check the data for NaN, or {advice}. `mezzo doctor` names the line."
            )

    def labels(self, parameters: Sequence[Tensor]) -> dict[Tensor, str]:
        return unique_labels(parameters, parameter_names(self._engine.models))

    def faulty(self, parameters: Sequence[Tensor]) -> Iterator[str]:
        for parameter, label in self.labels(parameters).items():
            if parameter.grad is not None and not gradients.is_finite(parameter.grad):
                yield label
