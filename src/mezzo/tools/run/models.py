"""A script's models under the policy: how their weights are stored, and which layers stay in fp32."""

import dataclasses
import gc
import weakref
from collections.abc import Callable, Collection
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from mezzo._torch.compiler import compile_only_callees
from mezzo._torch.modules import child_table, is_initialised
from mezzo._torch.patch_points import module_call
from mezzo.engine import fp8
from mezzo.engine.core import Engine
from mezzo.engine.keep import Kept, find_kept, matches
from mezzo.engine.layers import instance_forward, set_instance_forward, widen_inputs
from mezzo.engine.optim import storage
from mezzo.engine.records import claim, record_of
from mezzo.engine.region import around_model
from mezzo.hardware import Format
from mezzo.kernels.operands import HALF
from mezzo.policy import PRESETS, Policy
from mezzo.tools.run.mode import ScriptMode
from mezzo.tools.run.state import storage_record
from mezzo.tools.script.patches import Patch, around

# In inference these take a fused path, which any function mode turns off, and which rounds differently.
_FUSED_IN_INFERENCE = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)


class Models:
    def __init__(self, mode: ScriptMode) -> None:
        self._mode = mode
        self._run = mode.run
        self._known: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._narrowed: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()

    def patches(self) -> list[Patch]:
        def replicate(
            original: Callable[..., Any], wrapper: Any, /, module: nn.Module, *args: Any, **kwargs: Any
        ) -> Any:
            self._adopt(module, is_trained=True)  # Its buckets take the dtypes that the weights have now.
            return original(wrapper, module, *args, **kwargs)

        return [
            around(*module_call(), self._call),
            around(nn.parallel.DistributedDataParallel, "__init__", replicate),
        ]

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
        if torch.compiler.is_compiling():
            return original(module, *args, **kwargs)
        run = self._run
        if not run.position.in_model:
            return self._call_outermost(original, module, args, kwargs)
        if type(module) in _FUSED_IN_INFERENCE and not (module.training or torch.is_grad_enabled()):
            is_plain = not torch.is_autocast_enabled(run.device.type) and not (run.policy and run.policy.tf32)
            if is_plain and all(weight.dtype is torch.float32 for weight in module.parameters()):
                with self._mode.present(False):
                    return original(module, *args, **kwargs)
        return original(module, *args, **kwargs)

    @compile_only_callees
    def _call_outermost(self, original: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        run = self._run
        if self._narrowed and _may_train(module):
            self._widen_again()
        if id(module) not in self._known and not run.is_as_written:
            self._adopt(module, is_trained=False)
        with nullcontext() if run.has_runtime else around_model(run.engine):
            run.position.in_model = True
            try:
                return self._call(original, module, *args, **kwargs)
            finally:
                run.position.in_model = False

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
            kept = find_kept(model, globs)
            # Beside a model in training, another may be its moving average, whose small steps 16 bits would lose.
            only_runs = not (self._run.has_optimizer or _may_train(model))
            if is_trained or only_runs or policy.compute is torch.float32:
                self._store(model, policy, kept, is_trained)
            for parameter in model.parameters():
                claim(parameter, engine)
            if is_new:
                engine.models.add(model)
            if is_new and self._run.lowers:
                self._keep(model, kept, engine)
            if is_new and policy.fp8 and any(isinstance(module, nn.Linear) for module in model.modules()):
                fp8.apply(model, True, kept, self._run.device)

    def _store(self, model: nn.Module, policy: Policy, kept: Kept, is_trained: bool) -> None:
        stored = dataclasses.replace(policy, remainder=False) if torch.is_inference_mode_enabled() else policy
        for prefix, module in model.named_modules():
            weights = dict(module.named_parameters(prefix, recurse=False))
            if not weights or any(w.is_meta or nn.parameter.is_lazy(w) for w in weights.values()):
                continue
            # A mixed policy widens what is trained, and has no reason to widen a model that only runs.
            if policy.weights is torch.float32 and self._run.lowers and not is_trained and module not in kept.modules:
                continue
            before = [weight.dtype for weight in weights.values()]
            for name, weight in weights.items():
                storage.check_range(name, weight, policy, weight in kept.parameters)
            first = next(iter(weights.values()))
            with torch.inference_mode(first.is_inference()):
                storage.store_module(module, stored, first.device, kept.parameters)
            if not (is_trained or first.is_inference()) and torch.float32 in before and policy.weights in HALF:
                self._narrowed[id(module)] = module
            for weight, dtype in zip(weights.values(), before, strict=True):
                storage_record(weight).is_lean_weight = is_trained and weight.requires_grad and weight.dtype in HALF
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


def _needs_names(policy: Policy, parameters: Collection[Tensor]) -> bool:
    return policy.weights in HALF or any(parameter.dtype in HALF for parameter in parameters)


def _may_train(model: nn.Module) -> bool:
    return model.training and torch.is_grad_enabled() and any(weight.requires_grad for weight in model.parameters())
