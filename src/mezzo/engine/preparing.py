"""Preparing a model: its device, its weights' format and the rules that it carries."""

import itertools
import re
from collections.abc import Collection

import torch
from torch import nn

from mezzo._torch import dispatcher
from mezzo._torch.modules import uncompiled
from mezzo.engine import fp8
from mezzo.engine.core import Engine
from mezzo.engine.frozen import packing
from mezzo.engine.frozen.tensor import PackedWeight
from mezzo.engine.keep import Kept, find_kept
from mezzo.engine.layers import attach, own_modules, record_in
from mezzo.engine.names import plain_name
from mezzo.engine.offloading import move
from mezzo.engine.optim import storage
from mezzo.engine.records import record_of
from mezzo.errors import UsageError, warn
from mezzo.kernels.operands import HALF
from mezzo.policy import Policy


def prepare_model(model: nn.Module, engine: Engine, offload: bool = False) -> None:
    model = uncompiled(model)
    _refuse_unusable(model)
    kept = find_kept(model, engine.policy)
    _refuse_unstorable(model, engine.policy, kept)
    _convert(model, engine, kept, offload)
    _warn_of_surprises(model, kept)


def prepare_parts(parts: nn.Module, in_fp32: Collection[str], engine: Engine, offload: bool) -> list[nn.Module]:
    """Prepare and return a pipeline's models, less any that the user prepared as a model of its own."""
    records = {name: record_in(model) for name, model in parts.named_children()}
    names = [name for name, record in records.items() if not (record and record.is_model) or record.follows_pipeline]
    models = {name: parts.get_submodule(name) for name in names}
    kept = find_kept(parts, engine.policy, whole=[name for name in names if name in in_fp32])
    for name, model in models.items():
        _refuse_unusable(model, name)
        _refuse_unstorable(model, engine.policy, kept, name)
    for model in models.values():
        _convert(model, engine, kept, offload)
        _warn_of_surprises(model, kept)
        record_in(model).follows_pipeline = True  # type: ignore[union-attr]
    return list(models.values())


def _convert(model: nn.Module, engine: Engine, kept: Kept, offload: bool) -> None:
    home = torch.device("cpu") if offload else engine.device
    elsewhere = any(tensor.device != home for tensor in itertools.chain(model.parameters(), model.buffers()))
    wide = {name: p for name, p in model.named_parameters() if p.dtype is torch.float32}
    staying_wide = {*kept.parameters, *storage.store_shared(model, home)}
    packings = packing.choose(model, engine.policy, staying_wide)
    for module in own_modules(model):
        for parameter in module.parameters(recurse=False):
            if parameter in packings:
                packing.store(parameter, packings[parameter], engine.policy, home)
            elif isinstance(parameter, PackedWeight):
                packing.unpack(parameter)
        storage.store_module(module, engine.policy, home, staying_wide)
    if elsewhere:
        move(model, home)  # For buffers and quantised weights. The others have gone ahead in their smaller format.
    for name, parameter in wide.items():
        record_of(parameter).rounded_as = glob_for(name) if parameter.dtype in HALF else None
    _widen_statistics(model)
    # A frozen table in bf16 gives bf16 activations under fp16 too, and the other way round.
    if engine.device.type == "cpu" and {engine.policy.compute, *(p.dtype for p in model.parameters())} >= set(HALF):
        dispatcher.let_cpu_autocast_join_any_dtypes()
    fp8.apply(model, engine.policy, kept, engine.device)
    attach(model, engine, kept)


def glob_for(name: str) -> str:
    """One glob for this parameter in every block."""
    return re.sub(r"(?<=\.)\d+(?=\.)", "*", plain_name(name))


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


def _widen_statistics(model: nn.Module) -> None:
    """In 16 bits, a norm layer's average would stall short of its target."""
    for module in own_modules(model):
        for buffer in module.buffers(recurse=False) if getattr(module, "track_running_stats", False) else ():
            if buffer.dtype in HALF:
                buffer.data = buffer.data.float()


def _warn_of_surprises(model: nn.Module, kept: Kept) -> None:
    own = set(own_modules(model))
    elsewhere = [name for name, module in model.named_modules() if module not in own and module in kept.modules]
    if elsewhere:
        warn(
            f"keep_fp32 does not reach {elsewhere[0]!r}, which was prepared as a model of its own. "
            "Put the glob in that model's policy."
        )
