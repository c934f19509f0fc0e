"""Which of a model's weights are packed, in how many bits and along which axes.

Only shapes and kinds of module are read, so the model may be on the meta device.
"""

import math
from collections.abc import Collection, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from mezzo._torch.modules import CONVOLUTION
from mezzo.engine.frozen.tensor import PackedWeight
from mezzo.engine.records import peek
from mezzo.kernels.operands import HALF
from mezzo.kernels.reference.frozen import BLOCK
from mezzo.policy import Policy

# A layer with fewer outputs saves next to nothing, and is most often a gate, a score or a model's last.
_FEWEST_OUTPUTS = 16
_NOT_EXPERTS = ("pos", "emb", "table", "bias", "codebook")


class Packing(NamedTuple):
    bits: int
    column_axes: int = 1
    is_transposed: bool = False


def choose(model: nn.Module, policy: Policy, kept: Collection[Tensor]) -> dict[Tensor, Packing]:
    """For each weight that the policy packs."""
    if policy._frozen_bits is None:
        return {}
    modules = dict(model.named_modules())
    exempt = {weight for module in modules.values() for weight in _exempt(module)}
    found = [
        (module, weight, packing)
        for module in modules.values()
        for name, weight in module.named_parameters(recurse=False)
        if weight not in exempt and (packing := _packing(module, name, weight, policy._frozen_bits))
    ]
    outputs = {weight: _sizes(weight, packing)[0] for module, weight, packing in found if _is_linear(module, weight)}
    # A head is the last layer with an output for each row of a table.
    vocabularies = {module.num_embeddings for module in modules.values() if isinstance(module, nn.Embedding)}
    heads = set({size: weight for weight, size in outputs.items() if size in vocabularies}.values())
    routers = {router for path in modules for router in _routers(modules, path, outputs)} - heads
    chosen: dict[Tensor, Packing] = {}
    for _, weight, packing in found:
        if _is_frozen(weight) and weight not in kept and weight not in routers:
            own = packing._replace(bits=8) if weight in heads else packing
            chosen[weight] = max(own, chosen.get(weight, own))
    return chosen


def _is_frozen(weight: Tensor) -> bool:
    """Another library's quantised weight is a subclass or holds integers, and float64 is the user's own choice."""
    is_ordinary = type(weight) in (nn.Parameter, PackedWeight) and weight.dtype in (torch.float32, *HALF)
    return is_ordinary and weight.layout is torch.strided and not (weight.requires_grad or peek(weight).holds_adapter)


def _exempt(module: nn.Module) -> Iterator[Tensor]:
    """A table with `max_norm` is written to as it is read, and so is a merged layer. An adapter may train again."""
    is_written = getattr(module, "max_norm", None) is not None or vars(module).get("merged_adapters")
    if is_written or isinstance(module, (ParametrizationList, nn.EmbeddingBag)):
        yield from module.parameters()
    adapters = (*getattr(type(module), "adapter_layer_names", ()), "prompt_encoder")
    for name, child in module.named_children():
        if name in adapters:
            yield from child.parameters()


def _packing(module: nn.Module, name: str, weight: Tensor, bits: int) -> Packing | None:
    if nn.parameter.is_lazy(weight) or weight.is_nested:
        return None
    if is_table(module):
        is_large = name == "weight" and weight.ndim == 2 and len(weight) > BLOCK
        packing = Packing(8) if is_large else None
    elif isinstance(module, CONVOLUTION):
        packing = Packing(bits, column_axes=weight.ndim - 1) if name == "weight" else None
    elif _is_linear(module, weight) and name.endswith("weight"):
        packing = Packing(bits, is_transposed=_is_transposed(module, weight))
    elif _is_stack(module, name, weight):
        packing = Packing(bits, is_transposed=bool(getattr(module, "is_transposed", False)))
    else:
        packing = None
    if packing is None:
        return None
    outputs, inputs = _sizes(weight, packing)
    return packing if outputs >= _FEWEST_OUTPUTS and inputs >= BLOCK else None


def _sizes(weight: Tensor, packing: Packing) -> tuple[int, int]:
    """The rows and the columns of one matrix."""
    if packing.is_transposed:
        return weight.size(-1), weight.size(-2)
    return weight.size(-packing.column_axes - 1), math.prod(weight.shape[-packing.column_axes :])


def is_table(module: nn.Module) -> bool:
    return isinstance(module, nn.Embedding) or (
        "Embed" in type(module).__name__ and not isinstance(module, CONVOLUTION)
    )


def _is_linear(module: nn.Module, weight: Tensor) -> bool:
    return weight.ndim == 2 and not is_table(module) and "Norm" not in type(module).__name__


def _is_transposed(module: nn.Module, weight: Tensor) -> bool:
    """A bias is as long as the outputs. A wrong guess about a square matrix would only choose the slower kernel."""
    bias = getattr(module, "bias", None)
    return not hasattr(module, "in_features") and isinstance(bias, Tensor) and bias.shape == weight.shape[1:]


def _is_stack(module: nn.Module, name: str, weight: Tensor) -> bool:
    if nn.parameter.is_lazy(weight) or weight.ndim != 3 or isinstance(module, (CONVOLUTION, ParametrizationList)):
        return False
    is_other = "Norm" in type(module).__name__ or any(word in name for word in _NOT_EXPERTS)
    return len(weight) > 1 and min(weight.shape[1:]) >= BLOCK and not is_other


def _routers(modules: dict[str, nn.Module], path: str, outputs: dict[Tensor, int]) -> list[Tensor]:
    """If the module at this path holds experts: the layers nearest to it that have an output for each."""
    holder = modules[path]
    counts = {len(weight) for name, weight in holder.named_parameters(recurse=False) if _is_stack(holder, name, weight)}
    experts: set[Tensor] = set()
    if isinstance(holder, (nn.ModuleList, nn.ModuleDict)) and len(holder) >= _FEWEST_OUTPUTS:
        counts.add(len(holder))
        experts.update(holder.parameters())
    while counts:
        named = modules[path].named_parameters()
        depths = {weight: name.count(".") for name, weight in named if weight in outputs and weight not in experts}
        fitting = [weight for weight in depths if outputs[weight] in counts]
        if depths or not path:
            return [weight for weight in fitting if depths[weight] == min(map(depths.__getitem__, fitting))]
        path = path.rpartition(".")[0]
    return []
