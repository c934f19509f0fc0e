"""Accelerate around a prepared model. It keeps the loop's bookkeeping and DDP, and the policy decides the dtypes.

Accelerate has no plug-in for precision, so `install` wraps a few members of its classes. They do nothing to objects
that were never prepared.
"""

import functools
import gc
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch
from torch import nn

from mezzo._torch import hooks
from mezzo._torch.compiler import on_import
from mezzo._torch.modules import COMPILED_CHILD, uncompiled
from mezzo.distributed import users_ddp
from mezzo.engine import layers, lost_parameters, step
from mezzo.engine.names import plain_name
from mezzo.engine.optim.packed import with_values
from mezzo.engine.records import peek_all
from mezzo.errors import UsageError

_HOST = "accelerate.accelerator"
_SHARD = "Launch without it, and shard with mezzo.Runtime(strategy='fsdp') in a loop of your own."
_REFUSED = {
    "DEEPSPEED": f"DeepSpeed keeps its own copy of the weights and takes its own steps. {_SHARD}",
    "MEGATRON_LM": f"Megatron-LM builds its own model and optimiser. {_SHARD}",
    "FSDP": f"Accelerate's FSDP replaces the parameters and casts them by its own rules. {_SHARD}",
    "XLA": "XLA runs its ops where no policy reaches. Use the cpu, cuda or mps.",
}
_PARALLELISM = {"tp_enabled": "tensor", "cp_enabled": "context", "sp_enabled": "sequence"}

_accelerators: weakref.WeakSet[Any] = weakref.WeakSet()


def refuse_unsupported(accelerator: Any, device: torch.device | None = None) -> None:
    """Raise if this `Accelerator` cannot run a model that is prepared for `device`."""
    reason = _why_unsupported(accelerator)
    if reason is not None:
        raise UsageError(f"mezzo cannot run under this Accelerator: {reason}")
    if device is not None and accelerator.device_placement and not is_same_device(accelerator.device, device):
        raise UsageError(
            f"The Accelerator is on {accelerator.device}, but the runtime is on {device}. "
            "Use mezzo.Runtime(precision, device=accelerator.device)."
        )


def _why_unsupported(accelerator: Any) -> str | None:
    for flag, kind in _PARALLELISM.items():
        if getattr(accelerator.parallelism_config, flag, False):
            return f"Accelerate's {kind} parallelism splits the layers' work by its own rules. {_SHARD}"
    if accelerator.distributed_type.name in _REFUSED:
        return _REFUSED[accelerator.distributed_type.name]
    if accelerator.mixed_precision == "fp8" or accelerator.fp8_enabled:
        return "Accelerate's fp8 replaces the model's layers. Turn that off, and use mezzo.Runtime('fp8')."
    return None


def is_same_device(named: Any, device: torch.device) -> bool:
    """Accelerate may leave out a GPU's index, and gives the CPU one under several ranks."""
    other = torch.device(named)
    return other.type == device.type and (None in (other.index, device.index) or other.index == device.index)


def unwrapped(item: Any) -> Any:
    """The optimiser inside an `AcceleratedOptimizer`, or anything else as it is."""
    while _HOST in sys.modules and isinstance(item, sys.modules[_HOST].AcceleratedOptimizer):
        item = item.optimizer
    return item


def needs_nothing(item: object) -> bool:
    """Whether it is a scheduler or a data loader that `accelerator.prepare` has returned."""
    return not isinstance(item, (nn.Module, torch.optim.Optimizer)) and hasattr(item, "gradient_state")


@contextmanager
def preparing(given: Sequence[nn.Module], device: torch.device) -> Iterator[list[nn.Module]]:
    """Gives the models to prepare, whether Accelerate has had them already or will have them later."""
    models = [_original(model) for model in given]
    take_over(models, device)
    yield models
    for model in given:
        _follow_copies(model)


def _original(model: nn.Module) -> nn.Module:
    """Regional compilation returns a shallow copy of the model, which holds the original as a plain attribute."""
    original: nn.Module = vars(model).get(COMPILED_CHILD, model)
    return original


def _follow_copies(model: nn.Module) -> None:
    original = _original(model)
    if original is model:
        return
    modules = {plain_name(name): module for name, module in original.named_modules(remove_duplicate=False)}
    for name, copy in model.named_modules():
        module = modules.get(plain_name(name), copy)
        if copy is module or type(copy) is not type(module):
            continue
        layers.attach_to_copy(copy, module)
        if isinstance(copy, nn.parallel.DistributedDataParallel):
            users_ddp.follow_copy(copy, module)


def models_of(accelerator: Any) -> list[nn.Module]:
    """Those that it has prepared, of which it shows no list."""
    return list(getattr(accelerator, "_models", ()))


def take_over(models: Sequence[nn.Module], device: torch.device) -> None:
    """Undo what Accelerate has done for these models' precision, and keep it from doing that later."""
    install()
    if _HOST not in sys.modules:
        return
    modules = {module: name for model in models for name, module in model.named_modules()}
    for accelerator in list(_accelerators):
        held = (module for model in models_of(accelerator) for module in model.modules())
        # A new `TrainingArguments` wipes the settings of every earlier `Accelerator`.
        if any(module in modules for module in held) and accelerator.state.initialized:
            refuse_unsupported(accelerator, device)
    for module, name in modules.items():
        _refuse_dispatched(name or type(module).__name__, getattr(module, "_hf_hook", None), device)
    for module in modules:
        _remove_autocast(module)


def _refuse_dispatched(name: str, hook: Any, device: torch.device) -> None:
    """The hooks of a `device_map` would go on sending weights and inputs to the places that it names."""
    for part in getattr(hook, "hooks", [hook]):
        place = getattr(part, "execution_device", None)
        is_offloaded = getattr(part, "offload", False)
        if is_offloaded or (place is not None and not is_same_device(place, device)):
            fate = f"offloads {name}" if is_offloaded else f"runs {name} on {place}"
            raise UsageError(
                f"A device_map {fate}, but rt.prepare puts the whole model on {device}. Load it without "
                "device_map. If it does not fit, use a preset with 16-bit weights, or strategy='fsdp'."
            )


def _remove_autocast(module: nn.Module) -> None:
    """Accelerate's wrapper of `forward` would run inside the policy's, and so have the last word."""
    if "_original_forward" not in vars(module) or layers.record_in(module) is not None:
        return
    converter = sys.modules["accelerate.utils.operations"].ConvertOutputsToFp32
    outermost: Any = vars(module).get("forward")
    wrapper = outermost
    while wrapper is not None and not isinstance(wrapper, converter):
        wrapper = getattr(wrapper, "__wrapped__", None)
    if wrapper is None and outermost is not None:
        return  # Another library uses the same name.
    original = vars(module).pop("_original_forward")  # Or `unwrap_model` would peel off the policy too.
    if wrapper is None:
        return  # It is on `torch.compile`'s wrapper, and so outside the policy.
    if outermost.__wrapped__ is wrapper:
        is_own = getattr(original, "__func__", None) is type(module).forward
        layers.set_instance_forward(module, None if is_own else original)
    else:  # Another library has wrapped it since.
        wrapper.model_forward = wrapper.model_forward.__wrapped__


@functools.cache
def install() -> None:
    on_import(_HOST, _hook_into)


def _hook_into(host: ModuleType) -> None:
    hooks.before_method(host.Accelerator, "prepare", _check)
    hooks.around_method(host.Accelerator, "prepare_model", _prepare_model)
    hooks.after_method(host.Accelerator, "__init__", _accelerators.add)
    if sys.modules["accelerate.state"].is_initialized():
        _accelerators.update(found for found in gc.get_objects() if issubclass(type(found), host.Accelerator))
    hooks.around_method(host.AcceleratedOptimizer, "state_dict", lambda save, optimizer: with_values(save(optimizer)))
    overflowed = host.AcceleratedOptimizer.step_was_skipped.fget

    def step_was_skipped(optimizer: Any) -> bool:
        record = step.record_in(unwrapped(optimizer))
        return overflowed(optimizer) or (record is not None and record.guard.skips_in_a_row > 0)

    host.AcceleratedOptimizer.step_was_skipped = property(step_was_skipped, doc=overflowed.__doc__)


def _check(accelerator: Any, *objects: Any, **_: Any) -> None:
    models = [item for item in objects if isinstance(item, nn.Module)]
    records = peek_all(parameter for model in models for parameter in model.parameters())
    for device in {record.engine.device for record in records if record.engine is not None}:
        refuse_unsupported(accelerator, device)
    optimizers = [unwrapped(item) for item in objects if isinstance(item, torch.optim.Optimizer)]
    if optimizers and any(record.engine is not None for record in records):
        lost_parameters.check_prepared(models, optimizers, models_of(accelerator))


def _prepare_model(prepare: Callable[..., Any], accelerator: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """A model that carries a policy gets no autocast wrapper, so `unwrap_model` finds none to peel off."""
    _check(accelerator, model)
    is_ours = layers.record_in(users_ddp.unwrapped(model)) is not None
    layers.enclose_forward(uncompiled(model))
    wraps = accelerator.native_amp
    accelerator.native_amp = wraps and not is_ours
    try:
        prepared = prepare(accelerator, model, *args, **kwargs)
    finally:
        accelerator.native_amp = wraps
    if is_ours and prepared is not model:
        _follow_copies(prepared)
    return prepared
