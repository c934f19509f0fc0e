"""Packed weights under Accelerate's hooks that bring in a layer at a time, as in diffusers' sequential offloading."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from mezzo._torch import hooks
from mezzo._torch.compiler import on_import
from mezzo._torch.modules import parameter_table
from mezzo.engine.frozen.state_dicts import packed_in
from mezzo.engine.frozen.tensor import PackedWeight
from mezzo.engine.records import RECORD


def install() -> None:
    on_import("accelerate.hooks", _hook)


def _hook(module: ModuleType) -> None:
    hooks.around_method(module, "set_module_tensor_to_device", _place)


def _place(
    plain: Callable[..., None], root: nn.Module, name: str, device: Any, value: Tensor | None = None, **options: Any
) -> None:
    """Accelerate would call the weight's class as if it were `nn.Parameter`."""
    # It knows tied weights by their address. That of a packed one is 0, as is that of every tensor on the meta device.
    (options.get("tied_params_map") or {}).pop(0, None)
    path, _, leaf = name.rpartition(".")
    table = parameter_table(root.get_submodule(path))
    old = table.get(leaf)
    if not isinstance(old, PackedWeight):
        return plain(root, name, device, value, **options)
    packed = old if value is None else packed_in(value)
    if packed is None:  # From the disk, where it was written as plain values.
        table[leaf] = nn.Parameter(torch.empty(old.shape, dtype=old.dtype, device="meta"), requires_grad=False)
        plain(root, name, device, value, **options)
    else:
        table[leaf] = nn.Parameter(packed.to(device), requires_grad=False)
    if RECORD in vars(old):
        vars(table[leaf])[RECORD] = vars(old)[RECORD]
    return None
