"""An optimiser's state, keyed by parameter name and restored in the dtypes that it was saved in."""

from collections.abc import Mapping
from typing import Any, TypedDict

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from mezzo.checkpoint import stepping
from mezzo.checkpoint.deferred import Deferred, resolve
from mezzo.checkpoint.restore import Restore, check_same_names
from mezzo.checkpoint.tensors import check_range, is_dense, map_tensors, placed_like
from mezzo.engine import step
from mezzo.engine.loss_scale import LossScale
from mezzo.engine.names import unique_labels
from mezzo.engine.optim import lean, moments
from mezzo.engine.optim.borrowing import load_without_casting, parameters_of
from mezzo.engine.optim.loaded import FLOATS
from mezzo.engine.shards import Shard, held, shard_of, whole_shape
from mezzo.errors import UsageError
from mezzo.kernels.operands import HALF

# These describe this process's parameters and kernels, not the run, so the live optimiser keeps its own.
_LOCAL_SETTINGS = ("params", "param_names", "fused", "foreach", "capturable")
# Scalars that PyTorch holds on the CPU, unless the step is fused or capturable.
_HOST_SCALARS = ("step", "mu_product")
# The optimisers that have a fused step, and what it walks in memory alongside each parameter.
_FUSABLE = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD, torch.optim.Adagrad)
_WALKED = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer", "sum")


class Parameter(TypedDict):
    dtype: torch.dtype
    shape: torch.Size | None  # None until a lazy module has run.
    state: dict[Any, Any] | None


class Group(TypedDict):
    settings: dict[str, Any]
    params: dict[str, Parameter]


class OptimizerState(TypedDict):
    groups: list[Group]
    # What third-party optimisers add: state that belongs to no parameter, and further top-level keys.
    shared: dict[Any, Any]
    extra: dict[Any, Any]


def _labelled(optimizer: Optimizer, names: Mapping[Tensor, str]) -> list[dict[str, Tensor]]:
    """Each group's parameters by label."""
    labels = unique_labels(parameters_of(optimizer), names)
    return [{labels[param]: param for param in group["params"]} for group in optimizer.param_groups]


def capture(optimizer: Optimizer, names: Mapping[Tensor, str]) -> OptimizerState:
    extra = dict(optimizer.state_dict())
    states = dict(extra.pop("state"))
    groups = []
    for group, params in zip(extra.pop("param_groups"), _labelled(optimizer, names), strict=True):
        records = {
            label: Parameter(dtype=param.dtype, shape=_shape(param), state=_to_store(states.pop(index, None), param))
            for index, (label, param) in zip(group["params"], params.items(), strict=True)
        }
        settings = {key: value for key, value in group.items() if key not in _LOCAL_SETTINGS}
        groups.append(Group(settings=settings, params=records))
    scale = _loss_scale(optimizer)
    if scale is not None:  # A third party's `state_dict` may run no hooks.
        extra[step.LOSS_SCALE] = scale.state_dict() | {"overflow": 0.0}
    return OptimizerState(groups=groups, shared=states, extra=extra)


def _loss_scale(optimizer: Optimizer) -> LossScale | None:
    record = step.record_in(optimizer)
    return None if record is None else record.engine.loss_scale


def _to_store(state: dict[Any, Any] | None, param: Tensor) -> dict[Any, Any] | None:
    # A checkpoint holds whole fp32 weights, so their lower halves are not stored again here.
    state = state and lean.without_remainder(state)
    if not state:
        return state
    state = moments.held(state)
    moments.join_parts(state)
    shard = shard_of(param)
    if shard is None:
        return moments.in_parts(state, codes_suffix="")
    moments.unpack_exactly(state)  # A shard's blocks of codes are not the whole tensor's.
    return {key: shard.spread(value) if _has_shape(key, value, param.shape) else value for key, value in state.items()}


def _for_shard(state: dict[Any, Any], shard: Shard) -> dict[Any, Any]:
    def read(key: Any, value: Any) -> Any:
        in_rows = key not in moments.SCALARS and f"{str(key).removesuffix('_shape')}_scales" not in state
        return (
            held(value.like(shard.whole if in_rows else None)) if isinstance(value, Deferred) else resolve(value, None)
        )

    state = {key: read(key, value) for key, value in state.items()}
    moments.join_parts(state)
    for key in moments.unpack_exactly(state):
        state[key] = shard.cut(state[key]).clone()
    return state


def _has_shape(key: Any, value: object, shape: torch.Size) -> bool:
    return key not in moments.SCALARS and isinstance(value, Tensor) and value.shape == shape


def _shape(param: Tensor) -> torch.Size | None:
    return None if is_lazy(param) else torch.Size(whole_shape(param))


def plan(optimizer: Optimizer, saved: OptimizerState, names: Mapping[Tensor, str]) -> Restore:
    earlier = optimizer.state_dict()
    earlier_groups = optimizer.param_groups
    if len(saved["groups"]) != len(earlier_groups):
        raise UsageError(
            f"the checkpoint has {len(saved['groups'])} parameter groups and the optimiser has "
            f"{len(earlier_groups)}. Build the optimiser as it was when saved."
        )
    groups = []
    states = []
    for number, params in enumerate(_labelled(optimizer, names)):
        live = earlier["param_groups"][number]
        group = saved["groups"][number]
        records = _match(group["params"], params, number, ordered=isinstance(optimizer, torch.optim.LBFGS))
        groups.append(live | placed_like(resolve(group["settings"], None), live))
        for index, (label, param), record in zip(live["params"], params.items(), records, strict=True):
            state = _converted(optimizer, label, record, param)
            if state is not None:
                if type(optimizer) in _FUSABLE or live.get("fused"):
                    _check_moments(label, state, record["shape"] if is_lazy(param) else param.shape)
                if type(optimizer) in _FUSABLE and (live.get("fused") or lean.of(optimizer) is not None):
                    _suit_fused_step(state, param)
                states.append((index, param, state, live))

    extra = resolve(saved["extra"], None)
    shared = resolve(saved["shared"], None)
    saved_scale = extra.pop(step.LOSS_SCALE, None)
    scale = _loss_scale(optimizer)
    earlier_scale = None if scale is None else scale.state_dict()

    def apply() -> None:
        # Placed only now, since loading a lazy module is what gives its parameters a layout.
        placed = {index: _placed(state, param, group) for index, param, state, group in states}
        _load_uncast(optimizer, {**extra, "state": shared | placed, "param_groups": groups})
        stepping.check(optimizer, earlier["param_groups"], unique_labels(parameters_of(optimizer), names))
        if scale is not None and saved_scale is not None:
            scale.load_state_dict(saved_scale)

    def undo() -> None:
        if scale is not None:
            scale.load_state_dict(earlier_scale)
        _load_uncast(optimizer, earlier)
        optimizer.param_groups = earlier_groups

    return Restore(apply, undo)


def _match(saved: dict[str, Parameter], live: dict[str, Tensor], number: int, ordered: bool) -> list[Parameter]:
    """The saved records in the live order: by name, or by position where one side has no names."""
    if len(saved) == len(live) and all(
        there == here or there.startswith("#") or here.startswith("#") for there, here in zip(saved, live, strict=True)
    ):
        return list(saved.values())
    check_same_names(saved, live, f"group {number} of the optimiser")
    if ordered:
        raise UsageError("its state is one vector over all parameters. Give them in the order that was saved.")
    return [saved[label] for label in live]


def _converted(optimizer: Optimizer, label: str, record: Parameter, param: Tensor) -> dict[Any, Any] | None:
    """Check a parameter's state, and convert it if it was saved under another precision."""
    there = record["shape"]
    here = _shape(param)
    if there is not None and here is not None and there != here:
        raise UsageError(
            f"{label!r} is of shape {tuple(there)} in the checkpoint and {tuple(here)} in the optimiser. "
            "Build the model as it was when saved."
        )
    shard = shard_of(param)
    state = _for_shard(record["state"], shard) if record["state"] and shard else resolve(record["state"], None)
    if state is None or (lean.of(optimizer) is not None and param.dtype is torch.bfloat16):
        return state  # A lean optimiser converts what it loads.
    if record["dtype"] == param.dtype:
        return state
    lean.conform(param, state)

    def follow(tensor: Tensor) -> Tensor:
        if tensor.dtype != record["dtype"] or not (tensor.is_floating_point() or tensor.is_complex()):
            return tensor
        check_range(f"{label}/{key}", tensor, param.dtype)
        return tensor.to(param.dtype)

    for key in state:
        if key not in moments.SCALARS:
            state[key] = map_tensors(state[key], follow)
    return state


def _check_moments(label: str, state: dict[Any, Any], shape: torch.Size | None) -> None:
    """PyTorch's fused CPU steps do not compare sizes, so a short moment would have them write past its end."""
    for key in _WALKED:
        moment = state.get(key)
        if f"{key}_shape" in state and f"{key}_scales" in state:
            continue  # 4-bit codes, which are flat. Only mezzo's kernels read them, and those compare sizes.
        if moment is not None and not (isinstance(moment, Tensor) and moment.shape == shape):
            raise UsageError(f"the {key} of {label!r} does not have its shape. Load an earlier checkpoint.")


def _suit_fused_step(state: dict[Any, Any], param: Tensor) -> None:
    """It takes one dtype. The moments have another if the run cast its model between the last step and the save."""
    # A 16-bit weight's fp32 moments are left whole, for the preset to round.
    others = (torch.float64,) if param.dtype in HALF else FLOATS
    for key in _WALKED:
        moment = state.get(key)
        if moment is not None and moment.dtype in others and param.dtype in FLOATS:
            state[key] = moment.to(torch.promote_types(param.dtype, torch.float32))


def _placed(state: dict[Any, Any], param: Tensor, group: Mapping[str, Any]) -> dict[Any, Any]:
    def beside_parameter(tensor: Tensor) -> Tensor:
        if is_dense(tensor) and is_dense(param) and tensor.shape == param.shape and not param.is_contiguous():
            # Fused steps walk raw memory, so a channels-last parameter needs channels-last moments.
            return torch.empty_like(param, dtype=tensor.dtype).copy_(tensor)
        return tensor.to(param.device)

    placed = {}
    for key, value in state.items():
        if key not in _HOST_SCALARS or not isinstance(value, Tensor):
            value = map_tensors(value, beside_parameter)
        elif group.get("fused") or group.get("capturable"):
            value = value.to(param.device, torch.float32 if group.get("fused") else value.dtype)
        placed[key] = value
    return placed


def _load_uncast(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    before, after = load_without_casting(optimizer)
    with before, after:
        optimizer.load_state_dict(state_dict)
