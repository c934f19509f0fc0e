"""A copy of a model whose weights are hollow, so that the user's own is never run or changed."""

import copy
import itertools
from typing import Any

import torch
from torch import Tensor, nn

from mezzo.errors import UsageError
from mezzo.tools.memory.dry_run import DryRun
from mezzo.tools.memory.shapes import CPU


def hollow_twin(model: nn.Module, dry_run: DryRun) -> nn.Module:
    stand_ins: dict[int, Any] = {}
    with dry_run, torch.no_grad():
        for prefix, module in model.named_modules():
            members = itertools.chain(module._parameters.items(), module._buffers.items(), vars(module).items())
            for name, tensor in members:
                if nn.parameter.is_lazy(tensor):
                    raise UsageError(f"{prefix}.{name} is lazy and has no shape yet. Call the model once first.")
                if isinstance(tensor, Tensor) and id(tensor) not in stand_ins:
                    stand_ins[id(tensor)] = _stand_in(tensor, dry_run)
    try:
        return copy.deepcopy(model, stand_ins)
    except (TypeError, RuntimeError) as error:
        raise UsageError(
            f"Cannot predict memory: the model cannot be copied ({error}). Remove that attribute for the prediction."
        ) from error


def _stand_in(tensor: Tensor, dry_run: DryRun) -> Tensor:
    twin = tensor.detach().to(CPU, copy=True)
    if not isinstance(tensor, nn.Parameter):
        return twin
    dry_run.forget_values(twin)  # Those of small weights too, or what can be traced would depend on a model's size.
    return nn.Parameter(twin, tensor.requires_grad)
