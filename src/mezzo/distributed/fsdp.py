"""Sharding a prepared model with FSDP2."""

import functools
import itertools
from collections.abc import Callable, Collection
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard

from mezzo._torch import fsdp as units
from mezzo.distributed.layout import Layout, gathered_narrow, modules_outside
from mezzo.distributed.world import World
from mezzo.engine.offloading import move
from mezzo.engine.optim import weights
from mezzo.errors import UsageError
from mezzo.policy import Policy
from mezzo.shards import local, rows_of, shard_of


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

    originals = {(m, name): p for m in model.modules() for name, p in m._parameters.items() if p in rows}
    empty = {
        p: nn.Parameter(torch.empty(shape, dtype=p.dtype, device="meta"), p.requires_grad)
        for p, shape in layout.shapes.items()
    }
    for (module, name), parameter in originals.items():
        module._parameters[name] = empty[parameter]
    options: dict[str, Any] = {
        "mesh": DeviceMesh.from_group(dist.distributed_c10d._get_default_group(), device.type),
        "mp_policy": MixedPrecisionPolicy(policy.compute, policy.reduce, cast_forward_inputs=False),
        "offload_policy": CPUOffloadPolicy(pin_memory=device.type == "cuda") if offload else OffloadPolicy(),
    }
    for unit, members in layout.units.items():
        fully_shard(unit, ignored_params={*unit.parameters()} - {empty[p] for p in members}, **options)
    for unit in layout.units:
        units.adopt(unit, originals, rows, narrowed, is_model=unit is model)

    blocks = layout.units.keys() - {model}
    layers = {*modules_outside(model, blocks), *blocks} - {model}
    units.enter_at_any_layer(model, [layer for layer in layers if next(layer.parameters(), None) is not None])
    for module in {module for module, _ in originals}:
        module.register_load_state_dict_pre_hook(_load_shards)
    vars(model)["_apply"] = functools.partial(_refuse_changes, model)


def _cut(parameter: Tensor, rows: slice) -> None:
    remainder, parameter.grad = weights.remainder_of(parameter), None
    parameter.data = parameter.data[rows].clone(memory_format=torch.contiguous_format)
    weights.set_remainder(parameter, None if remainder is None else remainder[rows].clone(), initial=True)


def _load_shards(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Let `load_state_dict` take whole tensors as well as sharded ones, and keep all 32 bits of a split weight."""
    for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
        shard, value = shard_of(parameter), state.get(prefix + name)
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
