"""`MezzoPrecision`, the precision plug-in for Lightning's `Trainer` and for Fabric."""

import functools
import gc
import inspect
import os
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from importlib import import_module
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from mezzo import integrations
from mezzo._torch import hooks
from mezzo.engine import layers, lost_parameters, offloading, region, step
from mezzo.engine.core import Engine
from mezzo.engine.optim import lean
from mezzo.engine.optim.borrowing import parameters_of, steps_each_parameter_alone
from mezzo.engine.optim.packed import with_values
from mezzo.engine.outputs import widen_outputs
from mezzo.engine.rules import Rules, Scope
from mezzo.errors import UsageError
from mezzo.extras import import_extra
from mezzo.integrations import lightning_releasing
from mezzo.integrations.lightning_modules import FABRICS, TRAINERS
from mezzo.policy import Policy
from mezzo.runtime import Runtime
from mezzo.training import Updater, arguments

__all__ = ["MezzoPrecision"]

_SHARD_INSTEAD = "Use strategy='ddp', or shard with mezzo.Runtime(strategy='fsdp') in a loop of your own."
_NO_XLA = "mezzo runs on CUDA, MPS and the CPU, not on XLA. Use Lightning's own precision= there."
_REFUSED = {
    "DeepSpeedStrategy": f"it keeps weights and takes steps of its own. {_SHARD_INSTEAD}",
    "FSDPStrategy": f"it casts and flattens the weights itself. {_SHARD_INSTEAD}",
    "ModelParallelStrategy": f"it shards the weights before a plug-in can convert them. {_SHARD_INSTEAD}",
    "DataParallelStrategy": "it runs copies of the layers where no policy reaches. Use strategy='ddp'.",
    "XLAStrategy": _NO_XLA,
    "XLAFSDPStrategy": _NO_XLA,
    "SingleDeviceXLAStrategy": _NO_XLA,
}


def _installed_hosts() -> dict[str, Any]:
    """Each package has classes of its own, and takes only a plug-in that derives from its own `Precision`."""
    hosts = {}
    for name in (*TRAINERS, *FABRICS):
        with suppress(ImportError, AttributeError):  # One that the program does not use may be too old, or broken.
            if import_module(f"{name}.plugins").Precision:
                hosts[name] = import_module(name)
    return hosts or {TRAINERS[0]: import_extra(TRAINERS[0], "MezzoPrecision")}


_HOSTS = _installed_hosts()
_BASES: Any = tuple(import_module(f"{name}.plugins").Precision for name in _HOSTS)
_engines: weakref.WeakSet[Engine] = weakref.WeakSet()  # Those of all plug-ins.


class MezzoPrecision(*_BASES):  # type: ignore[misc]
    """Runs a Lightning `Trainer` or a `Fabric` in one of mezzo's precisions, on the device that it chooses.

    Args:
        precision: A preset's name such as "bf16-true", a `torch.dtype`, a `Policy`, or the path of a policy file.
        release_gradients: Have a `Trainer` step as `Runtime.updater` does with that setting.

    Example:
        >>> import lightning
        >>> trainer = lightning.Trainer(plugins=[MezzoPrecision("bf16-true")])
        >>> fabric = lightning.Fabric(plugins=[MezzoPrecision("bf16-true")])
    """

    def __init__(
        self, precision: str | os.PathLike[str] | torch.dtype | Policy = "auto", *, release_gradients: bool = False
    ) -> None:
        self._policy = precision if isinstance(precision, Policy) else Policy.parse(precision)  # type: ignore[arg-type]
        self._release_gradients = release_gradients
        self._update: Updater | None = None  # In a run that releases its gradients.
        self._strategy: Any = None
        self._plain: Any = _BASES[0]()
        self._runtime: Runtime | None = None
        self._device: torch.device | None = None
        self._converted: list[nn.Module] = []  # In the run under way.
        self._trained: set[torch.Tensor] = set()  # By the optimisers that Fabric is setting up.

    @property
    def runtime(self) -> Runtime:
        """The runtime on this process's device. `print` says what runs and why."""
        if self._strategy is None:
            raise UsageError("This MezzoPrecision has no device yet. Give it to a Trainer or a Fabric, in plugins=.")
        # It is made late, since a launcher has each rank's device only once it has started the processes.
        device = self._strategy.root_device
        if self._runtime is None or device != self._device:
            self._runtime = Runtime(self._policy, device, "single")  # The host joins the ranks.
            self._device = device
            _engines.add(self._runtime._engine)
        return self._runtime

    @property
    def _engine(self) -> Engine:
        return self.runtime._engine

    @property
    def precision(self) -> str:
        """Lightning's word for the nearest of its own precisions, which `trainer.precision` gives."""
        policy = self._policy if self._runtime is None else self._runtime.policy
        width = {torch.float32: "32", torch.float16: "16", torch.bfloat16: "bf16"}[policy.compute]
        return f"{width}-{'true' if policy.weights is policy.compute else 'mixed'}"

    # The model

    def convert_module(self, module: nn.Module) -> nn.Module:
        trainer = self._trainer()
        self._take_over_parts(module)
        if trainer is None:
            # Fabric may have been told to leave it on the CPU.
            offload = all(parameter.is_cpu for parameter in module.parameters())
            integrations.prepare([module], self.runtime._placement, trained=self._trained, offload=offload)
            self._trained = set()
            offloading.follow_moves(module)
            return module
        if trainer.state.fn == "fit":
            lean.check_trains(self.runtime.policy)
            if self._release_gradients:
                lightning_releasing.check_trainer(trainer)
        parts = list(module.modules())
        if list(map(id, parts)) != list(map(id, self._converted)):
            if trainer.world_size > 1:
                gc.collect()  # An earlier run's DDP wrapper would still claim the weights.
            trained = set(module.parameters() if trainer.state.fn == "fit" else ())
            integrations.prepare([module], self.runtime._placement, trained=trained)
            self._converted = parts
        return module

    def _take_over_parts(self, module: nn.Module) -> None:
        """A part that the user prepared keeps its policy. One that only has an earlier run's gets this run's."""
        own = self._engine
        for record in filter(None, map(layers.record_in, module.modules())):
            if record.module is not module and record.scope.engine is not own and record.scope.engine in _engines:
                record.is_model = False

    def teardown(self) -> None:
        self._converted = []
        self._update = None

    def _trainer(self) -> Any:
        module = getattr(self._strategy, "lightning_module", None)
        return None if module is None else module.trainer

    def forward_context(self) -> AbstractContextManager[None]:
        return self.runtime.autocast()

    def convert_output(self, data: Any) -> Any:
        return widen_outputs(data)

    def train_step_context(self) -> AbstractContextManager[None]:
        """A step is the body of a loop: its models carry the policy, and its losses and metrics stay in fp32."""
        engine = self._engine
        if engine.policy.weights is torch.float16:  # Only the rules widen such a weight for the step's own matmuls.
            return region.Region(Scope(Rules(engine.device, torch.float32), engine))
        return region.holding_tf32(engine.scope.rules)

    val_step_context = test_step_context = predict_step_context = train_step_context

    # Backward and the step, which the engine hooks. Trainer and Fabric differ in them, so each runs its own.

    pre_backward = property(lambda self: self._plain.pre_backward)
    # Fabric would forbid `loss.backward()` if this were a method.
    backward = property(lambda self: self._plain.backward if self._update is None else self._release)
    post_backward = property(lambda self: self._plain.post_backward)

    def connect(self, model: nn.Module, optimizers: list[Optimizer], lr_schedulers: list[Any]) -> tuple[Any, ...]:
        if optimizers and self._trainer().state.fn == "fit":
            self.runtime.prepare(optimizers)
            if self._release_gradients:
                arguments.check_releasable(optimizers[0])
                clip_norm = lightning_releasing.clip_norm(self._trainer())
                self._update = self.runtime.updater(optimizers, clip_norm=clip_norm, release_gradients=True)
        return model, optimizers, lr_schedulers

    def _release(self, loss: torch.Tensor, *_: Any) -> None:
        assert self._update is not None
        if self._trainer().accumulate_grad_batches > 1:  # A callback may have set it since the start.
            raise arguments.needs_all_gradients("accumulate_grad_batches")
        self._update(loss)

    def optimizer_step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if self._update is not None:
            return kwargs["closure"]()  # Its backward pass clips and steps.
        trainer = self._trainer()
        if trainer is None or not (trainer.lightning_module.automatic_optimization and _steps_widened(optimizer)):
            return self._plain.optimizer_step(optimizer, *args, **kwargs)
        return self._step_after_closure(optimizer, *args, **kwargs)

    def _step_after_closure(self, optimizer: Optimizer, model: Any, closure: Callable[[], Any], **kwargs: Any) -> Any:
        """Inside the step, forward and backward would run on fp32 copies of all weights, which DDP does not know."""
        evaluate = functools.partial(self._plain._wrap_closure, model, optimizer, closure)
        losses = [evaluate()]
        return optimizer.step(closure=lambda: losses.pop() if losses else evaluate(), **kwargs)

    # Checkpoints

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["optimizer_states"] = list(map(with_values, checkpoint["optimizer_states"]))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_runtime": None, "_update": None}  # Unpickling it would open this process's device.

    def __repr__(self) -> str:
        return f"MezzoPrecision({self._policy!r}{', release_gradients=True' * self._release_gradients})"


def _steps_widened(optimizer: Optimizer) -> bool:
    """Whether it steps on fp32 copies of lean weights, and can do so from gradients that are there already."""
    if lean.of(optimizer) is None or steps_each_parameter_alone(optimizer):
        return False
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is None or closure.default is None


# A plug-in is told neither its strategy nor its device, so these hooks tell it. They leave other plug-ins alone.


def _on_assignment(host: Any, assign: Callable[[Any, Any], None], strategy: Any, plugin: Any) -> None:
    if isinstance(plugin, MezzoPrecision):
        for name, reason in _REFUSED.items():
            if isinstance(strategy, getattr(host.strategies, name, ())):
                raise UsageError(f"MezzoPrecision cannot run under {type(strategy).__name__}: {reason}")
        if plugin._release_gradients:
            lightning_releasing.check_strategy(strategy, host)
        plugin._strategy = strategy
        plugin._plain = host.plugins.Precision()
    assign(strategy, plugin)


def _before_run(strategy: Any, *args: Any, **kwargs: Any) -> None:
    if isinstance(strategy.precision_plugin, MezzoPrecision):
        strategy.precision_plugin = strategy.precision_plugin  # Another Trainer may have been given it since.


def _before_loading(strategy: Any, *args: Any, **kwargs: Any) -> None:
    """A Trainer loads before it converts, which would round away the remainders that the checkpoint holds."""
    plugin = strategy.precision_plugin
    if isinstance(plugin, MezzoPrecision):
        plugin.convert_module(strategy.lightning_module)


def _after_loading_optimizers(strategy: Any) -> None:
    """Lightning has read each moment to move it, and a resumed run must fit the memory that the first one did."""
    for optimizer in strategy.optimizers if isinstance(strategy.precision_plugin, MezzoPrecision) else ():
        stepper = lean.of(optimizer)
        if stepper is not None:
            stepper.pack(optimizer)


def _before_setup(fabric: Any, module: nn.Module, *optimizers: Optimizer, **_: Any) -> None:
    """What cannot train is refused before the weights are rounded."""
    plugin = fabric.strategy.precision
    if isinstance(plugin, MezzoPrecision):
        for optimizer in optimizers:
            lean.check(optimizer, plugin.runtime.policy)
        lost_parameters.check_prepared([module], optimizers)
        plugin._trained = {parameter for optimizer in optimizers for parameter in parameters_of(optimizer)}


def _prepare_optimizer(strategy: Any, optimizer: Optimizer) -> None:
    """Fabric shows a plug-in no optimiser until its first step. Its parameters stay where Fabric has left them."""
    if isinstance(strategy.precision, MezzoPrecision) and step.current_record(optimizer) is None:
        step.adopt(optimizer, strategy.precision._engine)


def _clip_norm(clip: Callable[..., Any], strategy: Any, *args: Any, **kwargs: Any) -> Any:
    """Fabric raises for a norm that is not finite. Under a loss scale that is routine, and the step skips."""
    if isinstance(strategy.precision, MezzoPrecision) and strategy.precision.runtime.policy.scale_loss:
        kwargs["error_if_nonfinite"] = False
    return clip(strategy, *args, **kwargs)


def _optimizer_state(get: Callable[..., Any], strategy: Any, optimizer: Optimizer) -> dict[str, Any]:
    state: dict[str, Any] = get(strategy, optimizer)
    return with_values(state) if isinstance(strategy.precision, MezzoPrecision) else state


def _install() -> None:
    for name, host in _HOSTS.items():
        attribute = "precision_plugin" if name in TRAINERS else "precision"
        for kind in filter(inspect.isclass, vars(host.strategies).values()):
            if isinstance(vars(kind).get(attribute), property):
                hooks.around_property(kind, attribute, None, functools.partial(_on_assignment, host))
        if name in TRAINERS:
            hooks.before_method(host.strategies.Strategy, "connect", _before_run)
            hooks.before_method(host.strategies.Strategy, "load_model_state_dict", _before_loading)
            hooks.after_method(host.strategies.Strategy, "load_optimizer_state_dict", _after_loading_optimizers)
        else:
            hooks.before_method(host.Fabric, "setup", _before_setup)
            hooks.before_method(host.strategies.Strategy, "setup_optimizer", _prepare_optimizer)
            hooks.around_method(host.strategies.Strategy, "clip_gradients_norm", _clip_norm)
            hooks.around_method(host.strategies.Strategy, "get_optimizer_state", _optimizer_state)


_install()
