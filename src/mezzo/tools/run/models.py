"""A script's models under the policy: how their weights are stored, and which layers stay in fp32."""

import dataclasses
import functools
import gc
import itertools
import weakref
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from mezzo import integrations
from mezzo._torch.compiler import compile_only_callees, leave_uncompiled
from mezzo._torch.modes import without_function_modes
from mezzo._torch.modules import child_table, is_initialised, without_state_dict_hooks
from mezzo._torch.patch_points import module_call, show_module_call_to_compiler
from mezzo.engine import fp8
from mezzo.engine.core import Engine
from mezzo.engine.frozen import choosing, freezing, packing
from mezzo.engine.frozen import state_dicts as packed_state_dicts
from mezzo.engine.keep import Kept, find_kept, matches
from mezzo.engine.layers import instance_forward, set_instance_forward, widen_inputs
from mezzo.engine.lean_weights import state_dicts
from mezzo.engine.mapped import Mapped
from mezzo.engine.optim import storage
from mezzo.engine.outputs import widen_outputs
from mezzo.engine.records import claim, record_of
from mezzo.engine.region import Region
from mezzo.hardware import Format
from mezzo.kernels.operands import HALF, tensors_in
from mezzo.policy import PRESETS, Policy
from mezzo.tools.run import casts, methods
from mezzo.tools.run.mode import ScriptMode
from mezzo.tools.run.state import storage_record
from mezzo.tools.script.patches import Patch, around

# In inference these take a fused path, which any function mode turns off, and which rounds differently.
_FUSED_IN_INFERENCE = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)


class Models:
    def __init__(self, mode: ScriptMode) -> None:
        self._mode = mode
        self._run = mode.run
        self._scope = mode.run.model_scope
        self._known: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._narrowed: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._packed: dict[int, int] = {}

    def patches(self) -> list[Patch]:
        def replicate(
            original: Callable[..., Any], wrapper: Any, /, module: nn.Module, *args: Any, **kwargs: Any
        ) -> Any:
            self._adopt(module, is_trained=True)  # Its buckets take the dtypes that the weights have now.
            return original(wrapper, module, *args, **kwargs)

        def compile_(original: Callable[..., Any], /, model: Any = None, **kwargs: Any) -> Any:
            if self._run.lowers and not isinstance(model, nn.Module):  # The models that it calls start in its graph.
                show_module_call_to_compiler()
            return original(model, **kwargs)

        def reduce(original: Callable[..., Any], module: nn.Module, protocol: int) -> Any:
            """A model that is saved whole must load without mezzo. A copy gets the hooks again when it is stored."""
            parts = original(module, protocol)
            if self._run.has_runtime or len(parts) < 3 or not isinstance(parts[2], dict):
                return parts
            return *parts[:2], without_state_dict_hooks(parts[2], state_dicts.__name__), *parts[3:]

        return [
            around(nn.Module, "__reduce_ex__", reduce),
            around(*module_call(), self._call),
            around(torch, "compile", compile_),
            around(nn.parallel.DistributedDataParallel, "__init__", replicate),
        ]

    def hooked(self) -> AbstractContextManager[Any]:
        return register_module_parameter_registration_hook(functools.partial(casts.narrow_new_weight, self._run))

    def train(self, parameters: Collection[Tensor]) -> None:
        """An optimiser has been made. It is given no model, so the models that hold its weights are searched for."""
        self._run.has_optimizer = True
        self._widen_again()
        policy = self._run.overriding
        if policy is None or not _needs_names(policy, parameters):
            return
        wanted = set(map(id, parameters))
        modules = [found for found in gc.get_objects() if issubclass(type(found), nn.Module) and is_initialised(found)]
        children = {id(child) for module in modules for child in child_table(module).values()}
        for module in modules:
            if id(module) not in children and not wanted.isdisjoint(map(id, nn.Module.parameters(module))):
                self._adopt(module, is_trained=True)
        for parameter in parameters:  # Of no model, as a soft prompt is.
            if storage.loses_updates(parameter, policy):
                parameter.data = parameter.data.float()

    def _widen_again(self) -> None:
        """The script trains after all, so a layer that only ran until now may be stepped by hand, or averaged into."""
        with self._mode.present(False):
            for module in list(self._narrowed.values()):
                storage.store_module(module, PRESETS["fp32"], next(module.parameters(recurse=False)).device, ())
        self._narrowed.clear()

    @compile_only_callees
    def _call(self, original: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        run = self._run
        if torch.compiler.is_compiling():
            if run.in_model or not run.lowers or run.is_as_written or not torch.is_autocast_enabled(run.device.type):
                return original(module, *args, **kwargs)
            with Region(self._scope):
                result = original(module, *args, **kwargs)
            return widen_outputs(result)
        if not run.in_model and run.may_enter_model:
            return self._call_outermost(original, module, args, kwargs)
        if type(module) in _FUSED_IN_INFERENCE and not (module.training or torch.is_grad_enabled()):
            is_plain = not torch.is_autocast_enabled(run.device.type) and not (run.policy and run.policy.tf32)
            if is_plain and all(weight.dtype is torch.float32 for weight in module.parameters()):
                with self._mode.present(False):
                    return original(module, *args, **kwargs)
        return original(module, *args, **kwargs)

    @compile_only_callees
    def _call_outermost(self, original: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        leave = self._enter(module)
        try:
            result = self._call(original, module, *args, **kwargs)
        finally:
            leave()
        return self._returned(result, module, args)

    @leave_uncompiled  # After a graph break the compiler is at work here, and is wanted only for the model.
    def _enter(self, module: nn.Module) -> Callable[[], None]:
        run = self._run
        if self._narrowed and _may_train(module):
            self._widen_again()
        if id(module) not in self._known and run.policy is not None:
            self._adopt(_whole_model(module), is_trained=False)
        run.last_source = None
        region = run.as_model()
        region.__enter__()

        @leave_uncompiled
        def leave() -> None:
            region.__exit__(None, None, None)

        return leave

    @leave_uncompiled
    def _returned(self, result: Any, module: nn.Module, args: Any) -> Any:
        """A model returns fp32, so that the script's sums and draws start from it."""
        widened = widen_outputs(result) if self._run.lowers else result
        with without_function_modes():
            outputs = _tensors_within(widened)
            for narrow, wide in zip(_tensors_within(result), outputs, strict=False):
                if wide is not narrow:
                    storage_record(wide).is_widened = True
            operands = [*tensors_in(args, {}), *itertools.islice(module.parameters(), 1)]
            if self._mode.moves.keeps_sides and operands:
                self._mode.moves.follow(outputs, operands)
        return widened

    def _adopt(self, model: nn.Module, is_trained: bool) -> None:
        engine = self._run.engine
        if engine is None or self._run.has_runtime:
            return
        policy = engine.policy
        with self._mode.present(False):
            is_new = id(model) not in self._known
            self._known.update((id(module), module) for module in model.modules())
            names = [*dict(model.named_modules()), *dict(model.named_parameters())]
            globs = tuple(glob for glob in policy.keep_fp32 if any(matches(name, glob) for name in names))
            kept = find_kept(model, policy.replace(keep_fp32=globs))
            # Beside a model in training, another may be its moving average, whose small steps 16 bits would lose.
            only_runs = not (self._run.has_optimizer or _may_train(model))
            if policy.frozen:
                self._pack(model, policy, kept, only_runs and not is_trained)
            if is_trained or only_runs or policy.compute is torch.float32:
                self._store(model, policy, kept, is_trained)
            for parameter in model.parameters():
                claim(parameter, engine)
            if is_new:
                engine.models.add(model)
            if is_new and self._run.lowers:
                self._keep(model, kept, engine)
            if is_new and policy.fp8 and any(isinstance(module, nn.Linear) for module in model.modules()):
                fp8.apply(model, policy, kept, self._run.device)

    def _pack(self, model: nn.Module, policy: Policy, kept: Kept, only_runs: bool) -> None:
        if only_runs and not freezing.has_frozen_layer(model, policy):
            freezing.freeze(model)
        chosen = choosing.choose(model, policy, {*kept.parameters, *storage.store_shared(model)})
        mapped = Mapped(chosen)
        with torch.inference_mode(False):  # Or no later backward could pass through them.
            for weight, how in chosen.items():
                if not weight.is_meta:
                    packing.store(weight, how, policy, weight.device)
                    mapped.give_back(weight)
                    self._packed[id(weight)] = weight.numel()
        for module in model.modules():
            packed_state_dicts.hook_into(module)
        if chosen:  # Other libraries merge into packed weights, move them and save them.
            integrations.install()
        count = sum(self._packed.values())
        text = f"{count:,} frozen parameters were packed" if count else "nothing was frozen, so nothing was packed"
        self._run.changes.remark("packed", text)

    def _store(self, model: nn.Module, policy: Policy, kept: Kept, is_trained: bool) -> None:
        stored = dataclasses.replace(policy, remainder=False) if torch.is_inference_mode_enabled() else policy
        staying_wide = {*kept.parameters, *storage.store_shared(model)}
        for prefix, module in model.named_modules():
            weights = dict(module.named_parameters(prefix, recurse=False))
            if not weights or any(w.is_meta or nn.parameter.is_lazy(w) for w in weights.values()):
                continue
            # A mixed policy widens what is trained, and has no reason to widen a model that only runs.
            if policy.weights is torch.float32 and self._run.lowers and not is_trained and module not in kept.modules:
                continue
            before = [(weight.dtype, storage_record(weight)) for weight in weights.values()]
            for name, weight in weights.items():
                storage.check_range(name, weight, policy, weight in kept.parameters)
            first = next(iter(weights.values()))
            with torch.inference_mode(first.is_inference()):
                storage.store_module(module, stored, first.device, staying_wide)
            was_wide = any(dtype is torch.float32 for dtype, _ in before)
            if not (is_trained or first.is_inference()) and was_wide and policy.weights in HALF:
                self._narrowed[id(module)] = module
            for weight, (dtype, record) in zip(weights.values(), before, strict=True):
                storage_record(weight).is_on_device = record.is_on_device
                if record.cast is not None:
                    steps = self._run.steps if record.cast.steps is None else record.cast.steps
                    storage_record(weight).cast = dataclasses.replace(record.cast, held=weight.dtype, steps=steps)
                if weight.dtype is not dtype:
                    self._run.changes.note(f"{Format.of(dtype)} weights became {Format.of(weight.dtype)}")

    def _keep(self, model: nn.Module, kept: Kept, engine: Engine) -> None:
        for matrix in kept.matrices:
            record_of(matrix).is_kept_matrix = True
            engine.watch_kept_matrices()
        for name, module in model.named_modules():
            if module in kept.modules and not isinstance(instance_forward(module), InFp32):
                set_instance_forward(module, InFp32(module, self._run.device.type))
                self._run.changes.remark("kept", f"some layers were kept in fp32, such as {name or 'the model'}")


class InFp32:
    """A kept layer's `forward`. It is an object, so that a copy of the layer gets one of its own."""

    def __init__(self, module: nn.Module, device_type: str) -> None:
        self._module = module
        self._device_type = device_type
        self._forward = instance_forward(module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = widen_inputs(args, kwargs)
        with torch.autocast(self._device_type, enabled=False):
            if self._forward is not None:
                return self._forward(*args, **kwargs)
            return type(self._module).forward(self._module, *args, **kwargs)


def _whole_model(module: nn.Module) -> nn.Module:
    """The model whose method has called this part of it, if any. A policy names layers from there."""
    holders = [model for model in methods.running_modules() if any(part is module for part in model.modules())]
    return holders[-1] if holders else module


def _tensors_within(output: Any) -> list[Tensor]:
    return tensors_in(tuple(output.values()) if isinstance(output, dict) else (output,), {})


def _needs_names(policy: Policy, parameters: Collection[Tensor]) -> bool:
    return policy.weights in HALF or any(parameter.dtype in HALF for parameter in parameters)


def _may_train(model: nn.Module) -> bool:
    return model.training and torch.is_grad_enabled() and any(weight.requires_grad for weight in model.parameters())
