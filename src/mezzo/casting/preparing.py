"""Preparing one model: its device, its weights' format and the rules it carries."""

import itertools

import torch
from torch import nn

from mezzo.casting.carry import carry, own_modules
from mezzo.casting.keep import find_kept
from mezzo.casting.rules import Rules
from mezzo.errors import UsageError
from mezzo.optim import storage
from mezzo.policy import Policy


def prepare_model(model: nn.Module, policy: Policy, device: torch.device) -> None:
    model = dict(model.named_children()).get("_orig_mod", model)  # The module inside torch.compile's wrapper.
    _refuse_unusable(model)
    kept = find_kept(model, policy.keep_fp32)
    if any(tensor.device != device for tensor in itertools.chain(model.parameters(), model.buffers())):
        model.to(device)
    for module in own_modules(model):
        storage.store(module.parameters(recurse=False), policy, device, kept.parameters)
    carry(model, Rules(device, policy.compute, policy.tf32), Rules(device, torch.float32), kept.modules)


def _refuse_unusable(model: nn.Module) -> None:
    if isinstance(model, (nn.DataParallel, torch.jit.ScriptModule)):
        raise UsageError(
            f"A {type(model).__name__} runs its layers where no policy reaches. Prepare the plain module instead."
        )
    for name, tensor in itertools.chain(model.named_parameters(), model.named_buffers()):
        if tensor.is_meta:
            raise UsageError(
                f"{name} is on the meta device and has no values. Load the weights before rt.prepare."
            )
