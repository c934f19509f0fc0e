"""Models inside a `DistributedDataParallel` of the user's, or of a trainer's. It reduces them, and mezzo does not."""

import functools
import gc
import inspect
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from mezzo._torch import hooks
from mezzo._torch.ddp import ignoring, rebuild_reducer, share_reducer
from mezzo._torch.modules import uncompiled
from mezzo._torch.tensors import set_grad
from mezzo.distributed import syncs
from mezzo.engine import backward
from mezzo.engine.core import Engine
from mezzo.engine.frozen.tensor import PackedWeight
from mezzo.engine.optim import weights
from mezzo.engine.records import NO_RECORD, peek, record_of
from mezzo.errors import UsageError
from mezzo.kernels.operands import HALF

_wrappers: weakref.WeakKeyDictionary[nn.Module, "UsersSync | None"] = weakref.WeakKeyDictionary()


class UsersSync:
    """DDP takes gradients in the weights' dtype, so a sum that is kept in fp32 has to be fitted round its rounds."""

    is_sharded = False

    def __init__(self, wrapper: nn.Module) -> None:
        self.order = next(syncs.orders)
        self._wrapper = weakref.ref(wrapper)
        self._will_reduce = False
        self._is_unreduced = False
        wrapper.register_forward_pre_hook(see_forward)
        backward.foreign_syncs.add(self)

    def wrapper(self) -> Any:
        return self._wrapper()

    @property
    def is_foreign(self) -> bool:
        return self._wrapper() is not None

    @property
    def takes_fp32_sums(self) -> bool:
        return not self._will_reduce

    def see_forward(self) -> None:
        """DDP decides during forward whether the next backward pass is reduced."""
        if torch.is_grad_enabled():
            self._will_reduce = self.wrapper().require_backward_grad_sync

    @contextmanager
    def around_backward(self, *, reduce: bool, overlap: bool) -> Iterator[None]:
        reduced: dict[Tensor, Tensor] = {}
        for parameter in self.wrapper().parameters() if self._will_reduce else ():
            grad = parameter.grad
            if parameter.dtype not in HALF or grad is None:
                continue
            if self._is_unreduced:
                parameter.grad = grad.to(parameter.dtype)  # The whole sum is rounded once, to be sent.
            else:  # It is the same on all ranks, so it can wait in fp32 while DDP reduces the new part alone.
                reduced[parameter] = grad.float()
                parameter.grad = None
        try:
            yield
        finally:
            self._is_unreduced = not self._will_reduce
            self._will_reduce = False
            for parameter, total in reduced.items():
                set_grad(parameter, total if parameter.grad is None else total.add_(parameter.grad))

    def accumulators(self) -> list[Tensor]:
        return []

    def on_any_rank(self, condition: bool) -> bool:
        return condition


def see_forward(wrapper: nn.Module, args: Any = ()) -> None:
    sync = _wrappers.get(wrapper)
    if sync is not None:
        sync.see_forward()


@functools.cache
def install() -> None:
    """Find the wrappers that exist, and hear of each new one."""
    hooks.around_method(DistributedDataParallel, "__init__", _wrap_packed)
    hooks.after_method(DistributedDataParallel, "__init__", _on_wrapper)
    if dist.is_available() and dist.is_initialized():
        _wrappers.update(
            {found: None for found in gc.get_objects() if issubclass(type(found), DistributedDataParallel)}
        )


def _wrap_packed(plain: Callable[..., None], wrapper: Any, /, module: nn.Module, *args: Any, **kwargs: Any) -> None:
    """DDP would write rank 0's values to each packed weight. Its codes and scales are sent in their place."""
    named = module.named_parameters() if isinstance(module, nn.Module) else ()
    packed = {name: weight for name, weight in named if isinstance(weight, PackedWeight)}
    if not packed:
        plain(wrapper, module, *args, **kwargs)
        return
    is_synced = inspect.signature(plain).bind(wrapper, module, *args, **kwargs).arguments.get("init_sync", True)
    with ignoring(module, packed) as ignored_by_user:
        plain(wrapper, module, *args, **kwargs)
    for name, weight in packed.items():
        for part in (weight.codes, weight.scales) if is_synced and name not in ignored_by_user else ():
            dist.broadcast(part.view(torch.uint8), group=wrapper.process_group, group_src=0)


def _on_wrapper(wrapper: nn.Module) -> None:
    _wrappers[wrapper] = None
    _assign(wrapper)
    _copy_remainders(wrapper)


def _copy_remainders(wrapper: Any) -> None:
    """DDP has sent rank 0's weights to the others. One that filled a bucket alone went without its remainder."""
    for name, parameter in wrapper.module.named_parameters():
        engine = peek(parameter).engine
        remainder = weights.remainder_of(parameter) if engine is not None and engine.policy.remainder else None
        if remainder is not None and parameter.requires_grad and name not in wrapper.parameters_to_ignore:
            bits = remainder.contiguous()
            dist.broadcast(bits.view(-1).view(torch.uint8), group=wrapper.process_group, group_src=0)
            remainder.copy_(bits)


def _assign(wrapper: nn.Module) -> None:
    for parameter in wrapper.parameters():
        if peek(parameter) is not NO_RECORD:
            if peek(parameter).shard is not None:
                raise UsageError("This model is sharded by strategy='fsdp', so it cannot be wrapped in DDP as well.")
            _wrappers[wrapper] = record_of(parameter).sync = _wrappers[wrapper] or UsersSync(wrapper)


def _around(model: nn.Module) -> list[nn.Module]:
    parameters = set(model.parameters()) if _wrappers else set()
    return [wrapper for wrapper in list(_wrappers) if not parameters.isdisjoint(wrapper.parameters())]


def unwrapped(model: nn.Module) -> nn.Module:
    """The user's module, inside DDP's wrapper and the compiler's in either order."""
    model = uncompiled(model)
    return unwrapped(model.module) if isinstance(model, DistributedDataParallel) else model


def check(model: nn.Module, engine: Engine, is_sharding: bool) -> None:
    """DDP has been told its device, and would send the inputs there whatever became of the weights."""
    if not _around(model):
        return
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and (is_sharding or engine.device != parameter.device):
            change = "be sharded" if is_sharding else f"move to {engine.device}"
            raise UsageError(
                f"{name} is inside a DistributedDataParallel on {parameter.device}, so it cannot {change}. "
                "Give the runtime that device and strategy='ddp', or prepare the model without its wrapper."
            )


@contextmanager
def converting(model: nn.Module) -> Iterator[None]:
    """DDP holds each weight's dtype, and would silently stop reducing one whose dtype had changed."""
    before = {wrapper: _trained_dtypes(wrapper) for wrapper in _around(model)}
    yield
    for wrapper, dtypes in before.items():
        if _trained_dtypes(wrapper) != dtypes:
            rebuild_reducer(wrapper)


def _trained_dtypes(wrapper: nn.Module) -> list[torch.dtype]:
    return [parameter.dtype for parameter in wrapper.parameters() if parameter.requires_grad]


def take_over(model: nn.Module) -> None:
    """For a model that has been prepared inside its wrapper."""
    for wrapper in _around(model):
        _assign(wrapper)


def follow_copy(copy: nn.Module, wrapper: nn.Module) -> None:
    """For a shallow copy of a wrapper, which runs in its place and has a `no_sync` of its own."""
    share_reducer(copy, wrapper)
    _wrappers.setdefault(copy, None)
    _assign(copy)
