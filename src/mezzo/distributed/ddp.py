"""Averaging gradients over ranks with PyTorch's DDP, which buckets them and overlaps the traffic with backward.

DDP wraps stand-ins for the parameters, not the model. So the model stays the user's object, any of its methods may make
the loss, the choice to communicate waits until backward, and the buckets are fp32 whatever the weights are.

DDP waits for the device to learn whether another rank has used a parameter that this one has not. So every stand-in
gets a gradient, if only zeros, and the ranks count the real ones on the CPU.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from mezzo.distributed import replicas
from mezzo.distributed.world import World

# Gradients go to DDP this many bytes at a time, since each hand-over is a small backward pass of its own.
_BUCKET_BYTES = 2**22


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
    """One round is any amount of `overlapping`, and then `finish`."""

    def __init__(self, parameters: Sequence[Tensor], dtype: torch.dtype) -> None:
        self.parameters = list(parameters)
        stand_ins = _StandIns(parameters, dtype)
        self._stand_ins: dict[Tensor, Tensor] = dict(zip(parameters, stand_ins.leaves, strict=True))
        # Finding unused parameters also fixes the buckets. DDP would otherwise rearrange them after the first step,
        # which changes the order of its sums, so that a resumed run would not repeat an undisturbed one.
        self._ddp = DistributedDataParallel(
            stand_ins, init_sync=False, find_unused_parameters=True, gradient_as_bucket_view=True
        )
        self._ddp.register_comm_hook(None, _add_up)
        self._spare: Tensor = stand_ins.spare[0]
        self._spare.grad = torch.zeros_like(self._spare)
        self._sent: dict[Tensor, bool] = {}  # Whether each had a gradient.
        self._places: dict[Tensor, Tensor] = {}  # Each gradient's place in its bucket, once a round has shown it.

    @property
    def is_mid_round(self) -> bool:
        return bool(self._sent)

    @contextmanager
    def overlapping(self, factor: Callable[[], float | None]) -> Iterator[None]:
        """Send `.grad`s as backward completes them, times `factor()`, unless that is None."""
        bucket: dict[Tensor, Tensor] = {}

        def arrive(parameter: Tensor) -> None:
            gradient = parameter.grad
            if gradient is not None and self._takes(parameter, gradient):
                bucket[parameter] = gradient
            if sum(held.nbytes for held in bucket.values()) >= _BUCKET_BYTES:
                known = factor()
                if known is not None:
                    self._send(bucket, known)
                    for sent in bucket:
                        sent.grad = None
                bucket.clear()

        with ExitStack() as hooks:
            hooks.callback(bucket.clear)
            for parameter in self.parameters:
                hooks.enter_context(parameter.register_post_accumulate_grad_hook(arrive))
            yield

    def finish(self, gradients: dict[Tensor, Tensor], world: World) -> dict[Tensor, Tensor]:
        """Take this reducer's parameters out of `gradients`, and return the mean of each that any rank has sent.

        Most means are views of the buckets, which the next round overwrites.
        """
        for parameter in reversed([p for p in self.parameters if p not in self._sent]):
            taken = parameter in gradients and self._takes(parameter, gradients[parameter])
            self._send({parameter: gradients.pop(parameter) if taken else None})
        # DDP takes no sparse gradient, and no late part from a reentrant checkpoint.
        left = {p: gradients.pop(p) for p in self.parameters if p in gradients}
        counts = torch.tensor([len(left), *(self._sent[p] for p in self.parameters)], device="cpu")
        all_left, *senders = world.sum(counts).tolist()
        self._sent.clear()
        means = {}
        for (parameter, leaf), has_sender in zip(self._stand_ins.items(), senders, strict=True):
            assert leaf.grad is not None
            self._places[parameter] = leaf.grad
            leaf.grad = None
            if has_sender:
                means[parameter] = _laid_out_as(parameter, self._places[parameter])
        if all_left:
            for parameter, mean in replicas.average_by_hand(self.parameters, left, world).items():
                means[parameter] = means[parameter] + mean if parameter in means else mean
        return means

    def _takes(self, parameter: Tensor, gradient: Tensor) -> bool:
        return parameter not in self._sent and not gradient.is_sparse

    @torch.enable_grad()
    def _send(self, gradients: Mapping[Tensor, Tensor | None], factor: float = 1.0) -> None:
        if not self._sent:
            _Reach.apply(self._spare).backward()  # As under `no_sync`, this counts as a use.
            self._ddp()  # Its forward readies it for a backward.
        for parameter, gradient in gradients.items():
            self._sent[parameter] = gradient is not None
            leaf = self._stand_ins[parameter]
            place = self._places[parameter] if parameter in self._places else leaf.new_empty(leaf.shape)
            if gradient is None:
                leaf.grad = place.zero_()
            else:
                # One pass over memory copies and scales, where DDP would take two.
                leaf.grad = torch.mul(gradient.to(leaf.dtype), factor / dist.get_world_size(), out=place)
        _Reach.apply(*(self._stand_ins[parameter] for parameter in gradients)).backward()


def reducer_for(parameters: Sequence[Tensor], dtype: torch.dtype, earlier: Reducer | None) -> Reducer | None:
    """The `earlier` one if it still fits, and no error has cut its round short."""
    if earlier and not earlier.is_mid_round and list(map(id, earlier.parameters)) == list(map(id, parameters)):
        return earlier
    return Reducer(parameters, dtype) if parameters else None


def _add_up(state: None, bucket: Any) -> Any:
    work: Any = dist.all_reduce(bucket.buffer(), async_op=True)
    return work.get_future().then(lambda done: done.value()[0])


# DDP insists on these annotations or on none, and a build without it lacks the types.
_add_up.__annotations__ = {}


def _laid_out_as(parameter: Tensor, mean: Tensor) -> Tensor:
    """Fused steps walk raw memory, so a channels-last weight needs a channels-last gradient."""
    return mean if parameter.is_contiguous() else torch.empty_like(parameter, dtype=mean.dtype).copy_(mean)
