"""Averaging gradients over ranks with PyTorch's DDP, which buckets them and overlaps the traffic with backward.

DDP wraps stand-ins for the parameters, not the model. So the model stays the user's object, any of its methods may make
the loss, the choice to communicate waits until backward, and the buckets are fp32 whatever the weights are.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel


class _Reach(torch.autograd.Function):
    """A number whose backward visits some leaves and adds nothing to their gradients."""

    @staticmethod
    def forward(ctx: Any, *leaves: Tensor) -> Tensor:
        return leaves[0].new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)


class _StandIns(nn.Module):
    """Parameters of the right shapes that take no memory."""

    def __init__(self, parameters: Sequence[Tensor], least: torch.dtype) -> None:
        super().__init__()
        self.leaves = nn.ParameterList(
            p.new_empty((), dtype=torch.promote_types(p.dtype, least)).expand(p.shape) for p in parameters
        )
        self.spare = nn.ParameterList([parameters[0].new_empty(1, dtype=least)])  # DDP warns unless one is unused.

    def forward(self) -> Tensor:
        reached: Tensor = _Reach.apply(*self.leaves)
        return reached


class Reducer:
    """One round is `begin`, then any amount of `overlapping`, then `finish`."""

    def __init__(self, parameters: Sequence[Tensor], dtype: torch.dtype) -> None:
        self.parameters = list(parameters)
        stand_ins = _StandIns(parameters, dtype)
        self._stand_ins: dict[Tensor, Tensor] = dict(zip(parameters, stand_ins.leaves, strict=True))
        # Finding unused parameters also fixes the buckets. DDP would otherwise rearrange them after the first step,
        # which changes the order of its sums, so that a resumed run would not repeat an undisturbed one.
        self._ddp = DistributedDataParallel(
            stand_ins, init_sync=False, find_unused_parameters=True, gradient_as_bucket_view=True
        )
        self._unsent: dict[Tensor, Tensor] = {}

    @torch.enable_grad()
    def begin(self) -> None:
        self._ddp()
        self._unsent = dict(self._stand_ins)

    @contextmanager
    def overlapping(self) -> Iterator[None]:
        """Send each `.grad` as backward completes it."""
        with ExitStack() as hooks:
            for parameter in self.parameters:
                hooks.enter_context(parameter.register_post_accumulate_grad_hook(self._arrive))
            yield

    def _arrive(self, parameter: Tensor) -> None:
        if self._takes(parameter, parameter.grad):
            self._send(parameter, parameter.grad)
            parameter.grad = None

    def finish(self, gradients: dict[Tensor, Tensor]) -> dict[Tensor, Tensor]:
        """Send what is left, and return the mean of each gradient that any rank sent.

        What DDP cannot take stays in `gradients`: sparse ones, and late parts from reentrant checkpointing.
        """
        for parameter in reversed(list(self._unsent)):
            taken = self._takes(parameter, gradients.get(parameter))
            self._send(parameter, gradients.pop(parameter) if taken else None)
        means = {p: _laid_out_as(p, leaf.grad) for p, leaf in self._stand_ins.items() if leaf.grad is not None}
        for leaf in self._stand_ins.values():
            leaf.grad = None
        return means

    def _takes(self, parameter: Tensor, gradient: Tensor | None) -> bool:
        return parameter in self._unsent and gradient is not None and not gradient.is_sparse

    @torch.enable_grad()
    def _send(self, parameter: Tensor, gradient: Tensor | None) -> None:
        leaf = self._unsent.pop(parameter)
        leaf.grad = None if gradient is None else gradient.to(leaf.dtype).contiguous()
        _Reach.apply(leaf).backward()


def _laid_out_as(parameter: Tensor, mean: Tensor) -> Tensor:
    """Fused steps walk raw memory, so a channels-last weight needs a channels-last gradient."""
    return mean if parameter.is_contiguous() else torch.empty_like(parameter, dtype=mean.dtype).copy_(mean)
