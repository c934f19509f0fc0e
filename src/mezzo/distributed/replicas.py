"""Keeping what every rank holds in full the same on all of them."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor, nn

from mezzo._torch.modules import buffer_table, unsaved_buffers
from mezzo._torch.tensors import copy_from_flat
from mezzo.distributed.world import World
from mezzo.engine.frozen.tensor import PackedWeight
from mezzo.engine.optim import weights
from mezzo.engine.records import peek, record_of
from mezzo.engine.shards import local
from mezzo.errors import UsageError
from mezzo.policy import Policy


def mark(parameters: Iterable[Tensor], shared: bool) -> None:
    for parameter in parameters:
        record_of(parameter).is_on_all_ranks = shared


def is_marked(parameter: Tensor) -> bool:
    return peek(parameter).is_on_all_ranks


def check_alike(models: Sequence[nn.Module], policy: Policy, world: World) -> None:
    """Ranks that disagree would pair the wrong tensors in a collective, and hang or add up nonsense."""
    described = [f"the precision {policy}"]
    for model in models:
        for name, tensor in itertools.chain(model.named_parameters(), model.named_buffers()):
            if nn.parameter.is_lazy(tensor):
                raise UsageError(f"{name} is lazy, so the ranks have no values to share. Run the model once first.")
            state = "" if tensor.requires_grad or not isinstance(tensor, nn.Parameter) else "frozen "
            described.append(f"{name}, {state}{tensor.dtype} of shape {list(tensor.shape)}")
    first, *others = world.exchange(described)
    for rank, other in enumerate(others, 1):
        for ours, theirs in itertools.zip_longest(first, other, fillvalue="nothing more"):
            if ours != theirs:
                raise UsageError(
                    f"Rank 0 prepares {ours}, but rank {rank} {theirs}. Prepare the same models on every rank, and "
                    "give one that only some ranks use a Runtime with strategy='single'."
                )


def copy_from_rank_0(tensors: Iterable[Tensor], world: World) -> None:
    world.broadcast(part for tensor in tensors for part in _parts(tensor))


def is_plain(tensor: Tensor) -> bool:
    return type(tensor.data) is Tensor and tensor.layout is torch.strided


def _parts(tensor: Tensor) -> Iterator[Tensor]:
    if isinstance(tensor, PackedWeight):
        yield from (tensor.codes, tensor.scales)
    elif is_plain(tensor):
        yield tensor
        remainder = weights.remainder_of(tensor)
        if remainder is not None:
            yield remainder


class Owners:
    """The models that hold some parameters. They are kept alive, since ranks collect garbage at different times."""

    def __init__(self, candidates: Iterable[nn.Module]) -> None:
        self._candidates = candidates
        self._parameters: set[Tensor] = set()
        self._models: list[nn.Module] = []

    def of(self, parameters: Iterable[Tensor]) -> list[nn.Module]:
        wanted = set(map(local, parameters))
        if wanted != self._parameters:
            self._parameters = wanted
            self._models = [m for m in self._candidates if not wanted.isdisjoint(map(local, m.parameters()))]
        return self._models


def merge_buffers(models: Iterable[nn.Module], share: float, world: World) -> None:
    """Average running statistics, this rank's counting for `share`. Other saved buffers follow rank 0, as under DDP."""
    found = {
        buffer: name
        for model in models
        for module in model.modules()
        for name, buffer in buffer_table(module).items()
        if buffer is not None and name not in unsaved_buffers(module) and not buffer.is_inference()
    }
    running = {buffer: None for buffer, name in found.items() if name in ("running_mean", "running_var")}
    copy_from_rank_0((buffer for buffer in found if buffer not in running), world)
    if running:
        # In float64, a statistic that no rank changed comes back to the bit.
        values = [buffer.data for buffer in running]
        own = torch.cat([value.flatten().to(values[0].device) for value in values]).double()
        means = world.sum(own * share if share else own.zero_())  # An empty batch's statistics are NaN.
        copy_from_flat(values, means)


def average_by_hand(
    parameters: Sequence[Tensor], gradients: dict[Tensor, Tensor], world: World
) -> dict[Tensor, Tensor]:
    """The mean over ranks of each gradient that any rank has, one collective at a time."""
    layouts = [0 if p not in gradients else 1 if gradients[p].is_sparse else 2 for p in parameters]
    means = {}
    for parameter, layout in zip(parameters, map(max, world.gather(*layouts)), strict=True):
        if layout:
            total = torch.zeros_like(parameter, dtype=torch.promote_types(parameter.dtype, torch.float32))
            if parameter in gradients:
                total += gradients[parameter].to(total.dtype)
            mean = world.sum(total) / world.size
            means[parameter] = mean.to_sparse(1) if layout == 1 else mean  # NCCL sends nothing sparse.
    return means
