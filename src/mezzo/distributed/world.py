"""The processes of one job, and the few ways in which mezzo has them talk."""

import dataclasses
import hashlib
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from mezzo._torch.ddp import default_timeout
from mezzo.buckets import as_bytes, in_buckets
from mezzo.errors import MezzoError, UsageError, is_shared, shared

Value = TypeVar("Value")

_BROADCAST_BYTES = 2**26

_cpu_groups: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True)
class _Failure:
    kind: type[MezzoError]
    message: str


@dataclasses.dataclass(frozen=True)
class World:
    """Every rank must call each method, in the same order. With one process, none communicates."""

    rank: int = 0
    size: int = 1

    def exchange(self, value: Value) -> list[Value]:
        """Each rank's value. If another rank arrives here with an error instead, it is raised on all."""
        values = self._exchange(value)
        for rank, failure in enumerate(values):
            if isinstance(failure, _Failure):
                raise shared(failure.kind(f"{failure.message} (On rank {rank}.)" if rank else failure.message))
        return values

    @contextmanager
    def together(self, shares: type[Exception] = Exception) -> Iterator[None]:
        """Wait for every rank at the end of this block, and fail on all if it failed on any."""
        try:
            yield
        except shares as error:
            if self.size == 1 or is_shared(error) or is_lost_peer(error):
                raise
            kind = UsageError if isinstance(error, UsageError) else MezzoError
            message = str(error) if isinstance(error, MezzoError) else f"{type(error).__name__}: {error}"
            self._exchange(_Failure(kind, message))
            raise shared(error) from error.__cause__
        self.exchange(None)

    def _exchange(self, value: object) -> list[Any]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def gather(self, *numbers: float) -> list[tuple[float, ...]]:
        """For each of `numbers`, its value on every rank. All ranks get the same bits, and so decide alike."""
        return self.start_gathering(*numbers)()

    def start_gathering(self, *numbers: float) -> Callable[[], list[tuple[float, ...]]]:
        """Like `gather`, but only a call of the result waits for the other ranks."""
        if self.size == 1:
            return lambda: [(float(number),) for number in numbers]
        table = torch.zeros(self.size, len(numbers), dtype=torch.float64, device="cpu")
        table[self.rank] = torch.tensor(numbers, dtype=torch.float64, device="cpu")
        work: Any = dist.all_reduce(table, group=_group_for(table), async_op=True)

        def finish() -> list[tuple[float, ...]]:
            work.wait()
            return list(zip(*table.tolist(), strict=True))

        return finish

    def sum(self, tensor: Tensor) -> Tensor:
        """The sum over ranks, which may take the place of `tensor`."""
        if self.size == 1:
            return tensor
        total = tensor.contiguous()
        dist.all_reduce(total, group=_group_for(total))
        return total

    @torch.no_grad()
    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite each tensor with rank 0's, as bytes, since the backends lack some dtypes."""
        for batch in _batches(tensors) if self.size > 1 else ():
            message = torch.cat([as_bytes(tensor) for tensor in batch])
            dist.broadcast(message, 0, _group_for(message))
            for tensor, part in zip(batch, message.split([tensor.nbytes for tensor in batch]), strict=True):
                if self.rank:  # The clone aligns the bytes for the wider dtype.
                    tensor.data.copy_(part.clone().view(tensor.dtype).view(tensor.shape))


ALONE = World()


def _group_for(tensor: Tensor) -> Any:
    """A script's group may be NCCL's alone. To send a small message by the GPU is to wait for all the work before."""
    if not tensor.is_cpu or "cpu" in dist.get_backend_config():
        return None
    if dist.group.WORLD not in _cpu_groups:
        _cpu_groups[dist.group.WORLD] = dist.new_group(backend="gloo", timeout=default_timeout())
    return _cpu_groups[dist.group.WORLD]


def seed_from(generator_state: Tensor, rank: int) -> int:
    """A seed of its own for each rank, for a run that resumes on another number of them."""
    return int.from_bytes(hashlib.sha256(b"%d " % rank + generator_state.numpy().tobytes()).digest()[:7])


def _batches(tensors: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    for _, neighbours in itertools.groupby(filter(Tensor.numel, tensors), lambda tensor: tensor.device):
        yield from in_buckets(neighbours, lambda tensor: tensor.nbytes, _BROADCAST_BYTES)


def is_lost_peer(error: BaseException) -> bool:
    """Whether a collective failed. gloo raises a plain `RuntimeError`, which is known by the source file it names."""
    return isinstance(error, dist.DistError) or (type(error) is RuntimeError and "gloo/transport" in str(error))
