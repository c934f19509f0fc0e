"""Sharding a prepared model with FSDP2."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard

from mezzo._torch import fsdp, tagging
from mezzo._torch.modules import intercept_conversions, parameter_table
from mezzo.distributed.layout import Layout, gathered_narrow, modules_outside
from mezzo.distributed.world import World
from mezzo.engine import weight_cache
from mezzo.engine.lean_weights import attributes
from mezzo.engine.offloading import move
from mezzo.engine.optim import weights
from mezzo.engine.preparing import glob_for
from mezzo.engine.records import RECORD, claim_again, record_of
from mezzo.engine.shards import Shard, local, rows_of, shard_of
from mezzo.errors import UsageError
from mezzo.policy import Policy


@dataclasses.dataclass
class _Member:
    shard: Shard
    is_gathered_narrow: bool

    def on_gathered(self, gathered: Tensor) -> None:
        _share_record(self.shard.local, gathered)
        self.shard.gathered = gathered
        if gathered.dtype is torch.float16:
            gathered.grad_dtype = torch.float32  # In true units it would underflow.

    def sends(self, has_gradient: bool) -> bool:
        is_sent = has_gradient and not self.shard.is_muted
        self.shard.reached |= is_sent
        return is_sent

    def on_freed(self, gathered: Tensor) -> None:
        weight_cache.forget(gathered)  # Or a region would come to hold a 16-bit copy of the whole model.


def _share_record(local: Tensor, other: Tensor) -> None:
    """The shard, the model's `DTensor` and the gathered weight are one parameter."""
    vars(other)[RECORD] = record_of(local)


def _claim_shard(shard: Shard, remainder: Tensor | None) -> None:
    """FSDP has given the shard new memory, and the model a `DTensor` of it."""
    weights.set_remainder(shard.local, remainder)
    claim_again(shard.local)
    if tagging.is_tagged(shard.local):
        attributes.install_for_shards()
        tagging.tag(shard.whole)


def shard(
    model: nn.Module,
    layout: Layout,
    already_cut: Collection[Tensor],
    policy: Policy,
    device: torch.device,
    world: World,
    offload: bool,
) -> None:
    """Each of the user's parameter objects becomes its own shard, so that whoever holds one holds no whole copy."""
    rows = {parameter: rows_of(shape, world.rank, world.size) for parameter, shape in layout.shapes.items()}
    narrowed = gathered_narrow(model, policy)
    for parameter in rows:
        _cut(parameter, slice(None) if parameter in already_cut else rows[parameter])
    move(model, device, staying=rows if offload else ())
    remainders = {parameter: weights.remainder_of(parameter) for parameter in rows}

    originals = {(m, name): p for m in model.modules() for name, p in parameter_table(m).items() if p in rows}
    empty = {
        p: nn.Parameter(torch.empty(shape, dtype=p.dtype, device="meta"), p.requires_grad)
        for p, shape in layout.shapes.items()
    }
    for (module, name), parameter in originals.items():
        parameter_table(module)[name] = empty[parameter]
    dtypes = MixedPrecisionPolicy(policy.compute, policy.reduce, cast_forward_inputs=False)
    options: dict[str, Any] = {
        "mesh": DeviceMesh.from_group(fsdp.default_group(), device.type),
        "mp_policy": dtypes,
        "offload_policy": CPUOffloadPolicy(pin_memory=device.type == "cuda") if offload else OffloadPolicy(),
    }

    def make_member(local: Tensor, whole: Tensor) -> _Member:
        record = record_of(local)
        record.shard = Shard(local, whole, rows[local])
        if local in narrowed:
            record.rounded_as = glob_for(narrowed[local])
        _share_record(local, whole)
        _claim_shard(record.shard, remainders.pop(local))
        return _Member(record.shard, local in narrowed)

    for block, members in layout.groups.items():
        fully_shard(block, ignored_params={*block.parameters()} - {empty[p] for p in members}, **options)
    for block in layout.groups:
        fsdp.take_over(block, dtypes, originals, make_member, is_model=block is model)

    blocks = layout.groups.keys() - {model}
    layers = {*modules_outside(model, blocks), *blocks} - {model}
    fsdp.enter_at_any_layer(model, [layer for layer in layers if next(layer.parameters(), None) is not None])
    for module in {module for module, _ in originals}:
        module.register_load_state_dict_pre_hook(_load_shards)
    intercept_conversions(model, functools.partial(_refuse_changes, model))


def _cut(parameter: Tensor, rows: slice) -> None:
    remainder = weights.remainder_of(parameter)
    parameter.grad = None
    parameter.data = parameter.data[rows].clone(memory_format=torch.contiguous_format)
    weights.set_remainder(parameter, None if remainder is None else remainder[rows])


def _load_shards(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Let `load_state_dict` take whole tensors as well as sharded ones, and keep all 32 bits of a split weight."""
    for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
        shard = shard_of(parameter)
        value = state.get(prefix + name)
        if shard and isinstance(value, Tensor) and value.shape == shard.whole.shape:
            rows = shard.cut(value)
            if rows.device != shard.local.device or not rows.is_set_to(shard.local):
                weights.write(shard.local, rows)
            state[prefix + name] = shard.whole


def _refuse_changes(model: nn.Module, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
    """Stands in for the method beneath `to`, `cuda` and `half`, which would part the model from its shards."""
    if any(convert(t) is not t for t in itertools.chain(map(local, model.parameters()), model.buffers())):
        raise UsageError(
            "A sharded model cannot be moved or cast. Do that before rt.prepare, or export it with rt.full_state_dict."
        )
    return model
