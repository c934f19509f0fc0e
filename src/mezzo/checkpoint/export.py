"""Weights as plain CPU tensors, for use without mezzo."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from mezzo.checkpoint import modules
from mezzo.checkpoint.tensors import check_range, identity, is_dense, map_tensors
from mezzo.errors import UsageError
from mezzo.shards import held, is_spread, spread_as


def full_state_dict(
    model: nn.Module, dtype: torch.dtype | None = None, trainable_only: bool = False
) -> dict[str, Tensor]:
    """Copy the model's state to the CPU, under its original keys and with its ties.

    `dtype` casts floating parameters, never buffers. `trainable_only` leaves frozen parameters out.
    """
    if not isinstance(model, nn.Module):
        raise UsageError(f"full_state_dict takes a torch.nn.Module, not a {type(model).__name__}.")
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise UsageError(f"dtype must be a floating torch.dtype, such as torch.bfloat16, not {dtype!r}.")
    values = modules.capture(model, trainable_only)["values"]
    for key, value in values.items():
        if isinstance(value, Tensor) and (is_lazy(value) or value.is_meta):
            raise UsageError(f"{key!r} has no values yet. Run the model once, or load its weights, first.")

    if any(map(is_spread, values.values())):
        values = _gathered(model, values)

    casts: dict[Hashable, torch.dtype] = {}
    if dtype is not None:
        for key in modules.parameters_by_key(model, values):
            if values[key].is_floating_point():
                check_range(key, values[key], dtype)
                casts[identity(values[key])] = dtype

    def export(tensor: Tensor) -> Tensor:
        copied = tensor.to("cpu", casts.get(identity(tensor), tensor.dtype), copy=True)
        return copied.contiguous() if is_dense(copied) else copied  # As safetensors requires.

    exported: dict[str, Tensor] = map_tensors(values, export)
    return exported


def _gathered(model: nn.Module, values: dict[str, Any]) -> dict[str, Any]:
    """Make each sharded weight whole, one at a time, so that the device never holds them all."""
    wholes: dict[Tensor, Tensor] = {}
    parameters = modules.parameters_by_key(model, values)
    # Ties go by parameter, since a rank with no rows has no address to go by.
    for key, parameter in parameters.items():
        if is_spread(value := values[key]) and parameter not in wholes:
            on_device: Any = spread_as(value, held(value).to(value.device_mesh.device_type))
            wholes[parameter] = on_device.full_tensor().cpu()
    return values | {key: wholes[parameter] for key, parameter in parameters.items() if parameter in wholes}
