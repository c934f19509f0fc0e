"""Preparing a model, or each of a pipeline's: its device, its weights' format and the rules it carries."""

import itertools
import warnings
import weakref
from collections.abc import Iterator

import torch
from torch import nn

from mezzo.engine import fp8, rounded_weights
from mezzo.engine.carry import carry, is_prepared, own_modules
from mezzo.engine.keep import Kept, find_kept
from mezzo.engine.offloading import move
from mezzo.engine.optim import storage
from mezzo.engine.rules import Rules
from mezzo.errors import UsageError
from mezzo.integrations import diffusers
from mezzo.kernels.operands import HALF
from mezzo.policy import Policy

_FOLLOWS_PIPELINE = "_mezzo_follows_pipeline"


class PreparedModels:
    """A runtime's models in the order of preparing, without keeping any alive."""

    def __init__(self) -> None:
        self._models: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()

    def add(self, model: nn.Module) -> None:
        self._models[id(model)] = model

    def __iter__(self) -> Iterator[nn.Module]:
        return iter(list(self._models.values()))


def inner_model(model: nn.Module) -> nn.Module:
    """The module inside torch.compile's wrapper."""
    return dict(model.named_children()).get("_orig_mod", model)


def prepare_model(model: nn.Module, policy: Policy, device: torch.device, offload: bool = False) -> None:
    model = inner_model(model)
    _refuse_unusable(model)
    kept = find_kept(model, policy.keep_fp32)
    _refuse_unstorable(model, policy, kept)
    _convert(model, policy, kept, device, offload)
    _warn_of_surprises(model, kept)
    vars(model).pop(_FOLLOWS_PIPELINE, None)


def prepare_pipeline(pipeline: object, policy: Policy, device: torch.device, offload: bool = False) -> list[nn.Module]:
    """Prepare and return the pipeline's models, less any that the user prepared as a model of its own."""
    parts = diffusers.PipelineModels(pipeline)
    models = {name: m for name, m in parts.named_children() if not is_prepared(m) or _FOLLOWS_PIPELINE in vars(m)}
    kept = find_kept(parts, policy.keep_fp32, whole=[name for name, m in models.items() if diffusers.forces_upcast(m)])
    for name, model in models.items():
        _refuse_unusable(model, name)
        _refuse_unstorable(model, policy, kept, name)
    for model in models.values():
        _convert(model, policy, kept, device, offload)
        _warn_of_surprises(model, kept)
        vars(model)[_FOLLOWS_PIPELINE] = True
    diffusers.keep_latents_in_fp32(pipeline)
    return list(models.values())


def _convert(model: nn.Module, policy: Policy, kept: Kept, device: torch.device, offload: bool) -> None:
    home = torch.device("cpu") if offload else device
    elsewhere = any(tensor.device != home for tensor in itertools.chain(model.parameters(), model.buffers()))
    wide = {name: p for name, p in model.named_parameters() if p.dtype is torch.float32}
    for module in own_modules(model):
        storage.store_module(module, policy, home, kept.parameters)
    if elsewhere:
        move(model, home)  # For the buffers, now that the weights have gone ahead in their smaller format.
    for name, parameter in wide.items():
        if parameter.dtype in HALF:
            rounded_weights.mark(parameter, name)
    fp8.apply(model, policy.fp8, kept, device)
    carry(model, Rules(device, policy.compute, policy.tf32), Rules(device, torch.float32), kept)


def _refuse_unusable(model: nn.Module, prefix: str = "") -> None:
    if isinstance(model, (nn.DataParallel, torch.jit.ScriptModule)):
        raise UsageError(
            f"A {type(model).__name__} runs its layers where no policy reaches. Prepare the plain module instead."
        )
    for name, tensor in itertools.chain(model.named_parameters(prefix), model.named_buffers(prefix)):
        if tensor.is_meta:
            raise UsageError(
                f"{name} is on the meta device and has no values. Load the weights before rt.prepare, give it "
                "weights=, or use strategy='fsdp', which initialises a block at a time."
            )


def _refuse_unstorable(model: nn.Module, policy: Policy, kept: Kept, prefix: str = "") -> None:
    own = {parameter for module in own_modules(model) for parameter in module.parameters(recurse=False)}
    for name, parameter in model.named_parameters(prefix):
        if parameter in own and policy.weights in HALF:
            if nn.parameter.is_lazy(parameter):
                raise UsageError(f"{name} has no values for {policy.name} to store yet. Run the model once first.")
            storage.check_range(name, parameter, policy, parameter in kept.parameters)


def _warn_of_surprises(model: nn.Module, kept: Kept) -> None:
    own, elsewhere, narrow = set(own_modules(model)), [], []
    for name, module in model.named_modules():
        mean = module._buffers.get("running_mean")
        if module not in own and module in kept.modules:
            elsewhere.append(name)
        elif mean is not None and mean.dtype in HALF and any(p.requires_grad for p in module.parameters()):
            narrow.append(name)
    if elsewhere:
        warnings.warn(
            f"keep_fp32 does not reach {elsewhere[0]!r}, which was prepared as a model of its own. "
            "Put the glob in that model's policy.",
            stacklevel=5,
        )
    if narrow:
        warnings.warn(
            f"The running statistics of {narrow[0]!r} arrived in 16 bits, where an average stalls short of its "
            "target, and buffers are never cast. Call .float() on the norm layers before rt.prepare.",
            stacklevel=5,
        )
