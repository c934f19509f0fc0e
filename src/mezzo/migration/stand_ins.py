"""What takes the place of an earlier release's objects while they are unpickled, and turns them into records."""

import functools
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from mezzo._torch.modules import parameter_table
from mezzo.engine import step
from mezzo.engine.core import Engine
from mezzo.engine.layers import ModuleRecord, own_modules, record_in
from mezzo.engine.lean_weights import state_dicts
from mezzo.engine.optim import weights
from mezzo.engine.records import RECORD, claim, peek, record_of
from mezzo.engine.rules import Rules, Scope
from mezzo.policy import PRESETS, Policy


class Fields:
    """An object of which only the attributes matter."""


class Carrier:
    """One module's rules. The module's `forward` is pickled as an attribute of this, and comes back as the record's."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        module = state["_module"]
        old = state["_rules"]
        # A file from a GPU may have been loaded with `map_location="cpu"`, on a machine that has none.
        device = old.device_type if torch.get_device_module(old.device_type).is_available() else "cpu"
        self._record = ModuleRecord(
            module,
            Scope(Rules(device, old.compute, old.tf32, in_model=True)),
            is_model=state["_is_model"],
            is_kept=state["_kept"],
            overrides=state["_overrides"],
        )
        # The module is still empty. Pickle fills it next, through whatever the instance has under this name.
        vars(module)["__setstate__"] = functools.partial(_fill, self._record)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_record"), name)


def _fill(record: ModuleRecord, state: dict[str, Any]) -> None:
    module = record.module
    del vars(module)["__setstate__"]
    module.__setstate__(state)
    del vars(module)["_mezzo_carrier"]
    vars(module).pop("_mezzo_fp8", None)
    record.follows_pipeline = vars(module).pop("_mezzo_follows_pipeline", False)
    vars(module)[RECORD] = record
    for parameter in module.parameters(recurse=False):
        _convert(parameter)
    _share_engine(module)


def _convert(parameter: Tensor) -> None:
    """Move its attributes to its record. A tied one comes by again, with none left."""
    attributes = vars(parameter)
    record = record_of(parameter)
    record.is_kept_matrix = attributes.pop("_mezzo_kept", record.is_kept_matrix)
    record.rounded_as = attributes.pop("_mezzo_rounded", record.rounded_as)
    attributes.pop("_mezzo_among_ranks", None)  # A copy is this rank's alone.
    remainder = attributes.pop("_mezzo_remainder", None)
    if remainder is not None and remainder.bits.shape == parameter.shape:
        weights.set_remainder(parameter, remainder.bits)


def _share_engine(top: nn.Module) -> None:
    """Put `top` and its layers under one engine. Each layer does so in turn, since a file may hold only a part."""
    records = list(filter(None, map(record_in, own_modules(top))))
    parameters = [parameter for record in records for parameter in record.module.parameters(recurse=False)]
    rules = min(records, key=lambda record: record.is_kept).scope.rules
    devices = (parameter.device for parameter in parameters if parameter.device.type == rules.device_type)
    device = next(devices, torch.device(rules.device_type))
    # A lean optimiser that came earlier in the file has brought the policy itself.
    engines = (known.engine for known in map(peek, parameters) if known.has_optimizer)
    engine = next(engines, None) or Engine(_policy_of(rules, parameters), device)

    scope = Scope(Rules(device, rules.compute, rules.tf32, in_model=True, is_lean=engine.is_lean), engine)
    kept_scope = Scope(Rules(device, torch.float32, in_model=True), engine)
    for record in records:
        record.scope = kept_scope if record.is_kept else scope
    if engine.policy.weights is torch.bfloat16 and parameter_table(top):
        state_dicts.hook_into(top)
    for parameter in parameters:
        claim(parameter, engine)
        if peek(parameter).is_kept_matrix:
            engine.watch_kept_matrices()


def _policy_of(rules: Rules, parameters: Collection[Tensor]) -> Policy:
    """A pickled model names no policy, so this is the first preset that computes and stores as it does."""
    is_lean = any(p.dtype is rules.compute and (p.requires_grad or peek(p).rounded_as) for p in parameters)
    has_remainders = any(weights.remainder_of(parameter) is not None for parameter in parameters)
    stored = rules.compute if is_lean else torch.float32
    found = (rules.compute, rules.tf32, stored, has_remainders and stored is torch.bfloat16)
    presets = (policy for policy in PRESETS.values() if not policy.candidates)
    return next(
        policy for policy in presets if (policy.compute, policy.tf32, policy.weights, policy.remainder) == found
    )


def rebuild_optimizer(kind: type[Optimizer], state: dict[str, Any], policy: Policy) -> Optimizer:
    parameters = [parameter for group in state["param_groups"] for parameter in group["params"]]
    for parameter in parameters:
        _convert(parameter)
    return step.rebuild(kind, state, Engine(policy, parameters[0].device))
