"""Preparing a `LightningModule`, and a prepared model's way through Lightning. This file imports no Lightning."""

import functools
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch
from torch import nn

from mezzo._torch import hooks
from mezzo._torch.compiler import on_import
from mezzo._torch.modules import child_table, uncompiled
from mezzo.distributed import users_ddp
from mezzo.engine import layers, offloading
from mezzo.errors import UsageError

TRAINERS = ("lightning.pytorch", "pytorch_lightning")
FABRICS = ("lightning.fabric", "lightning_fabric")
# The plug-ins that cast a module, or replace its layers.
_CONVERTING = (
    "HalfPrecision",
    "DoublePrecision",
    "FSDPPrecision",
    "DeepSpeedPrecision",
    "BitsandbytesPrecision",
    "TransformerEnginePrecision",
)


@contextmanager
def preparing(models: Sequence[nn.Module], device: torch.device) -> Iterator[None]:
    """Around the preparing of any models. A `LightningModule` is a loop as well as a model.

    So its steps and hooks stay outside the policy, as a loop's own code does, and its metrics stay in fp32.
    """
    _watch_hosts()
    kinds = tuple(sys.modules[name].LightningModule for name in TRAINERS if sys.modules.get(name))
    loops = [model for model in map(uncompiled, models) if isinstance(model, kinds)]
    metrics = [found for loop in loops for found in _metrics_in(loop)]
    for children, name, _ in metrics:
        children[name] = None
    try:
        yield
    finally:
        for children, name, metric in metrics:
            children[name] = metric.to(device)
    for loop in loops:
        layers.treat_as_loop(loop)
        offloading.follow_moves(loop)  # A Trainer moves it to the CPU after each run.


def _metrics_in(model: nn.Module) -> list[tuple[dict[str, Any], str, nn.Module]]:
    metrics = sys.modules.get("torchmetrics")
    kinds = () if metrics is None else (metrics.Metric, metrics.MetricCollection)
    tables = map(child_table, model.modules())
    return [(table, name, child) for table in tables for name, child in table.items() if isinstance(child, kinds)]


@functools.cache
def _watch_hosts() -> None:
    for name in (*TRAINERS, *FABRICS):
        on_import(f"{name}.plugins", _hook_into_plugins)
    for name in TRAINERS:
        on_import(f"{name}.strategies", _hook_into_strategies)


def _hook_into_plugins(plugins: ModuleType) -> None:
    hooks.before_method(plugins.Precision, "convert_module", _follow_host)
    for name in _CONVERTING:
        if hasattr(plugins, name):
            hooks.before_method(getattr(plugins, name), "convert_module", _refuse_prepared)


def _hook_into_strategies(strategies: ModuleType) -> None:
    hooks.before_method(strategies.DDPStrategy, "pre_backward", _before_backward)
    hooks.before_method(strategies.Strategy, "save_checkpoint", _before_saving)


def _follow_host(plugin: Any, module: nn.Module) -> None:
    if any(map(layers.is_prepared, module.modules())):
        offloading.follow_moves(module)  # The host's device need not be the runtime's.


def _refuse_prepared(plugin: Any, module: nn.Module) -> None:
    if any(map(layers.is_prepared, module.modules())):
        raise UsageError(
            f"Lightning's {type(plugin).__name__} (precision={getattr(plugin, 'precision', None)!r}) would convert a "
            "model that mezzo has prepared. Drop that setting, or replace it with plugins=[MezzoPrecision(...)], from "
            "mezzo.integrations.lightning."
        )


def _before_backward(strategy: Any, *args: Any, **kwargs: Any) -> None:
    """In manual optimisation Lightning readies DDP for each backward pass, where DDP itself does so in forward."""
    if not strategy.lightning_module.automatic_optimization:
        users_ddp.see_forward(strategy.model)


def _before_saving(strategy: Any, checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
    """`save_hyperparameters` keeps a network that the constructor was given, and its pickle would need mezzo."""
    loop = strategy.lightning_module
    saved: Any = {} if loop is None else checkpoint.get(loop.CHECKPOINT_HYPER_PARAMS_KEY)
    names = [name for name, value in saved.items() if _carries_policy(value)] if isinstance(saved, dict) else []
    initial = loop.hparams_initial if names else {}  # A copy from before it was prepared.
    for name in names:
        plain = initial.get(name)
        if isinstance(plain, nn.Module) and not _carries_policy(plain) and _take_values(plain, saved[name]):
            saved[name] = plain


def _carries_policy(value: object) -> bool:
    return isinstance(value, nn.Module) and any(map(layers.record_in, value.modules()))


def _take_values(plain: nn.Module, live: nn.Module) -> bool:
    """Unless the layers have changed since. Weights that are stored in fp32 are shared, and so written once."""
    targets, values = plain.state_dict(keep_vars=True), live.state_dict()
    kinds = [[type(module) for module in model.modules()] for model in (plain, live)]
    if kinds[0] != kinds[1] or targets.keys() != values.keys():
        return False
    for name, target in targets.items():
        if not isinstance(target, torch.Tensor) or nn.parameter.is_lazy(target) or target.shape != values[name].shape:
            return False
        target.data = values[name].to(target.dtype)
    return True
