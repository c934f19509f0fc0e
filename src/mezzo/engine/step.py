"""What happens around every step of an optimiser that holds a prepared parameter, whether or not it was prepared.

The step changes nothing if a gradient is not finite. Otherwise it is the lean step on 16-bit weights, and the
optimiser's own on the rest, with no op lowered. On CUDA, a fused step is queued before the host knows which.
"""

import collections
import dataclasses
import functools
import math
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from mezzo import hardware
from mezzo._torch import hooks, tagging
from mezzo._torch.compiler import compile_only_callees, is_tracing, never_traced
from mezzo._torch.optimizers import (
    has_load_pre_hook,
    pending_found_inf,
    pending_grad_scale,
    scaling_on_device,
    takes_hooks,
)
from mezzo._torch.tensors import set_grad
from mezzo.engine import gradients, lost_parameters, region, weight_cache
from mezzo.engine.frozen import freezing
from mezzo.engine.guard import Guard, Measured, Pending, found_inf
from mezzo.engine.optim import fusing, lean, storage
from mezzo.engine.optim.borrowing import parameters_of, steps_each_parameter_alone, with_closure_in
from mezzo.engine.optim.lean import Lean
from mezzo.engine.records import RECORD, claim, peek, peek_all, peek_memory, record_of
from mezzo.errors import UsageError, warn
from mezzo.kernels import steps
from mezzo.kernels.operands import HALF, Args, Kwargs, widen

if TYPE_CHECKING:
    from mezzo.engine.core import Engine

# A key beside "state" and "param_groups" in an optimiser's state dict, where plain PyTorch passes over it.
LOSS_SCALE = "mezzo_loss_scale"


@dataclasses.dataclass(eq=False)
class OptimizerRecord:
    """What mezzo knows about an optimiser."""

    engine: "Engine"
    guard: Guard
    lean: Lean | None
    fused_groups: list[int]
    """Those whose `fused` mezzo sets, step by step."""


def record_in(optimizer: Optimizer) -> OptimizerRecord | None:
    record: OptimizerRecord | None = vars(optimizer).get(RECORD)
    return record


def adopt(optimizer: Optimizer, engine: "Engine", fuse: bool = False) -> OptimizerRecord:
    """Make the optimiser step as the engine's policy says, and convert the state that it already holds."""
    lean.check(optimizer, engine.policy)
    freezing.check_optimizer(optimizer)
    earlier = record_in(optimizer)
    if earlier is not None and earlier.lean is not None:
        earlier.lean.remove_hooks()
        optimizer.state.update({p: dict(state) for p, state in earlier.lean.saved(optimizer).items()})
    if engine.peers is not None:
        engine.peers.adopt(optimizer)
    with localised(optimizer, engine):
        _claim(parameters_of(optimizer), engine)
        record = OptimizerRecord(engine, Guard(engine), lean.adopt(optimizer, engine.policy), [])
        was_fused = earlier.fused_groups if earlier else []
        for index in was_fused:
            optimizer.param_groups[index]["fused"] = None
        if record.lean is None and (fuse or was_fused):
            record.fused_groups = fusing.choose(optimizer)
    vars(optimizer)[RECORD] = record
    if engine.loss_scale is not None and takes_hooks(optimizer) and not has_load_pre_hook(optimizer, _load_scale):
        optimizer.register_state_dict_post_hook(_save_scale)
        optimizer.register_load_state_dict_pre_hook(_load_scale)
    # PyTorch copies only an optimiser's groups and state, and the copy would take plain bf16 steps.
    vars(optimizer).pop("__reduce_ex__", None)
    if record.lean is not None:
        vars(optimizer)["__reduce_ex__"] = functools.partial(_reduce, weakref.ref(optimizer))
    engine.statistics.remember()
    return record


def _save_scale(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    scale = vars(optimizer)[RECORD].engine.loss_scale
    if scale is not None:
        # An overflow that awaits its step belongs to the gradients, which a state dict does not hold.
        state_dict[LOSS_SCALE] = scale.state_dict() | {"overflow": 0.0}


def _load_scale(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    scale = vars(optimizer)[RECORD].engine.loss_scale
    if scale is not None and LOSS_SCALE in state_dict:
        scale.load_state_dict(state_dict[LOSS_SCALE] | {"overflow": scale.overflow})


def _claim(parameters: Sequence[Tensor], engine: "Engine") -> None:
    for parameter in parameters:
        claim(parameter, engine)
        record = record_of(parameter)
        record.has_optimizer = True
        record.has_updater = False


def localised(optimizer: Optimizer, engine: "Engine") -> AbstractContextManager[None]:
    return nullcontext() if engine.peers is None else engine.peers.localised(optimizer)


@never_traced
def current_record(optimizer: Optimizer) -> OptimizerRecord | None:
    """Its record, which follows its parameters: they may have been prepared, or prepared anew, since the last step."""
    record = record_in(optimizer)
    engines = [engine for engine in dict.fromkeys([r.engine for r in peek_all(parameters_of(optimizer))]) if engine]
    if not engines and tagging.is_registered():  # Such as `nn.Parameter(weight.data)`.
        engines = list(filter(None, [peek_memory(parameter).engine for parameter in parameters_of(optimizer)]))
    engines = [engine for engine in engines if engine.is_lean] or engines
    if not engines or (record is not None and record.engine in engines):
        return record
    return adopt(optimizer, engines[0])


def _reduce(reference: "weakref.ref[Any]", protocol: int) -> tuple[Any, ...]:
    optimizer: Any = reference()
    record = vars(optimizer)[RECORD]
    state = collections.defaultdict(dict, optimizer.state | record.lean.saved(optimizer))
    return rebuild, (type(optimizer), optimizer.__getstate__() | {"state": state}, record.engine)


def rebuild(kind: type[Optimizer], state: dict[str, Any], engine: "Engine") -> Optimizer:
    optimizer = kind.__new__(kind)
    optimizer.__setstate__(state)
    adopt(optimizer, engine)
    return optimizer


class _Stepping(threading.local):
    is_checked = False
    """The gradients have passed a guard, so a step that begins now is a part of the one under way."""
    grad_factor: float | Pending = 1.0
    optimizer: Optimizer | None = None
    around: Callable[[Optimizer], AbstractContextManager[Any]] = nullcontext


_stepping = _Stepping()


@contextmanager
def checked(
    grad_factor: float | Pending = 1.0,
    optimizer: Optimizer | None = None,
    is_checked: bool = True,
    around: Callable[[Optimizer], AbstractContextManager[Any]] = nullcontext,
) -> Iterator[None]:
    """Steps in this block ask no guard, and are on the gradients times `grad_factor`. A lean one multiplies in fp32.

    `around(optimizer)` encloses the step itself, and not its hooks.
    """
    outer = dict(vars(_stepping))
    vars(_stepping).update(is_checked=is_checked, grad_factor=grad_factor, optimizer=optimizer, around=around)
    try:
        yield
    finally:
        vars(_stepping).clear()
        vars(_stepping).update(outer)


def install() -> None:
    hooks.around_step(_on_step)
    hooks.before_method(Optimizer, "load_state_dict", lambda optimizer, *_, **__: current_record(optimizer))
    hooks.before_unscaling(_widen_for_scaler)


@compile_only_callees
def _on_step(own_step: Callable[..., Any], optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
    record = current_record(optimizer)
    try:
        if record is None or _stepping.optimizer is optimizer:  # The second is a subclass's `super().step()`.
            return own_step(optimizer, *args, **kwargs)
        return _guarded_step(record, own_step, optimizer, args, kwargs)
    finally:
        weight_cache.clear()  # A fused step moves no version counter.


class _SkipError(Exception):
    """Carries the loss out of a step whose closure has made a non-finite gradient."""


@never_traced
def _guarded_step(record: OptimizerRecord, own_step: Any, optimizer: Optimizer, args: Args, kwargs: Kwargs) -> Any:
    if _stepping.is_checked or is_tracing():
        with _stepping.around(optimizer):
            return _apply(record, own_step, optimizer, args, kwargs, _stepping.grad_factor)
    closure = kwargs.get("closure", args[0] if args else None)
    if callable(closure) and not steps_each_parameter_alone(optimizer):
        return _step_with_closure(record, own_step, optimizer, args, kwargs)
    loss = None
    if callable(closure):
        with torch.enable_grad():
            loss = closure()
        args = ()
        kwargs = {}
    peers = record.engine.peers
    with region.outside_regions(), nullcontext() if peers is None else peers.stepping(optimizer):
        result = _step_unless_skipped(record, own_step, optimizer, args, kwargs)
    return loss if callable(closure) else result


def _step_unless_skipped(
    record: OptimizerRecord, own_step: Any, optimizer: Optimizer, args: Args, kwargs: Kwargs
) -> Any:
    measured = _measure(record, optimizer)
    if not steps.counts_on_device(record.engine.device):
        is_skipped = _decide(record, optimizer, measured) is None
        return None if is_skipped else _apply(record, own_step, optimizer, args, kwargs, 1.0)
    wait = functools.cache(functools.partial(_decide, record, optimizer, measured))
    pending = Pending(found_inf(measured.norm), 1.0, wait)  # type: ignore[arg-type]
    result = _apply(record, own_step, optimizer, args, kwargs, pending)
    if not hardware.is_capturing(record.engine.device):
        wait()
    elif record.engine.loss_scale is not None:
        warn("A CUDA graph replays fp16's loss scale as it stands, so steps that overflow go on being skipped.")
    return result


def _step_with_closure(record: OptimizerRecord, own_step: Any, optimizer: Optimizer, args: Args, kwargs: Kwargs) -> Any:
    """The optimiser may call it many times, as in a line search. The gradient of the first call decides."""
    if record.engine.peers is not None:
        raise UsageError(
            f"{type(optimizer).__name__} may call its closure more often on one rank than on another. "
            "Call backward first and then step(), or use strategy='single'."
        )
    callers_region = region.snapshot()
    is_first = True

    def evaluate(closure: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        nonlocal is_first
        with region.outside_regions(), callers_region(), checked(is_checked=False):
            loss = closure(*args, **kwargs)
        if is_first and _decide(record, optimizer, _measure(record, optimizer)) is None:
            raise _SkipError(loss)
        is_first = False
        return loss

    args, kwargs = with_closure_in(evaluate, args, kwargs)
    try:
        return _apply(record, own_step, optimizer, args, kwargs, 1.0)
    except _SkipError as skip:
        return skip.args[0]


def _measure(record: OptimizerRecord, optimizer: Optimizer) -> Measured:
    parameters = parameters_of(optimizer)
    for known in peek_all(parameters):
        known.has_updater = False  # The user steps it now.
    norm = record.guard.own_norm(parameters)
    found = pending_found_inf(optimizer)
    if found is not None:  # Clamping may have turned what the scaler found into a number since.
        norm = torch.where(found.to(norm.device).reshape(()) > 0, math.inf, norm)
    return record.guard.measure(norm)


def _decide(record: OptimizerRecord, optimizer: Optimizer, measured: Measured) -> float | None:
    """Wait for the device, and return the gradients' factor, or None to skip."""
    if hardware.is_capturing(record.engine.device):
        if record.lean is not None:
            raise UsageError(
                "This step must wait for the device, which a CUDA graph cannot hold. On 16-bit weights, capture Adam, "
                "AdamW or SGD, after a first step outside the graph."
            )
        warn("In a CUDA graph, only a fused Adam, AdamW or SGD can skip a step with a non-finite gradient.")
        return 1.0
    parameters = parameters_of(optimizer)
    check = record.guard.read(measured)
    if check.norm == 0:
        lost_parameters.check_idle(optimizer)
    record.guard.conclude(check, record.guard.faulty(parameters))
    if check.overflowed:
        _spoil_others(record.engine, set(parameters))
    return 1.0 if math.isfinite(check.norm) else None


def _spoil_others(engine: "Engine", own: set[Tensor]) -> None:
    """One step reads the flag of an overflow, and clamping may have hidden that from another optimiser's too."""
    others = [p for model in engine.models for p in model.parameters() if p not in own and peek(p).has_optimizer]
    gradients.multiply(gradients.of(others), math.nan)


def _apply(
    record: OptimizerRecord, own_step: Any, optimizer: Optimizer, args: Args, kwargs: Kwargs, factor: float | Pending
) -> Any:
    engine = record.engine
    own_step = own_step if engine.peers is None else engine.peers.watched(optimizer, own_step)
    if tagging.is_registered() and not steps_each_parameter_alone(optimizer):
        own_step = tagging.heeding()(own_step)  # It may update a teacher too, or step through an alias.
    parameters = parameters_of(optimizer)
    _claim([p for p, known in zip(parameters, peek_all(parameters), strict=True) if not known.has_optimizer], engine)
    with tagging.suspended(), region.as_written(engine), checked(optimizer=optimizer):
        if record.lean is None:
            return _own_step(record, own_step, optimizer, args, kwargs, factor)
        user_scale = pending_grad_scale(optimizer)
        if user_scale is not None:
            # In place, as PyTorch's fused step does. A power of two rounds nothing.
            gradients.multiply(gradients.of(parameters), user_scale.reciprocal().reshape(()))
            vars(optimizer)["grad_scale"] = None
        if not isinstance(factor, Pending):
            return record.lean.step(optimizer, own_step, factor, args, kwargs)
        if record.lean.skips_itself(optimizer, factor.found_inf.device):
            return record.lean.step_fused(optimizer, factor.grad_factor, factor.found_inf)
        known = factor.wait()
        return None if known is None else record.lean.step(optimizer, own_step, known, args, kwargs)


def _own_step(
    record: OptimizerRecord, own_step: Any, optimizer: Optimizer, args: Args, kwargs: Kwargs, factor: float | Pending
) -> Any:
    storage.widen_unfrozen(optimizer, record.engine.policy)
    with fusing.stepping(optimizer, record.fused_groups, has_closure=any((*args, *kwargs.values()))):
        if isinstance(factor, Pending) and fusing.skips_itself(optimizer, factor.found_inf.device):
            with scaling_on_device(optimizer, factor.grad_factor, factor.found_inf):
                return own_step(optimizer, *args, **kwargs)
        known = factor.wait() if isinstance(factor, Pending) else factor
        if known is None:
            return None
        if known != 1:
            gradients.multiply(gradients.of(parameters_of(optimizer)), known)
        return own_step(optimizer, *args, **kwargs)


def _widen_for_scaler(optimizer: Optimizer) -> None:
    """On a GPU, the `GradScaler` has no kernel for bf16."""
    parameters = parameters_of(optimizer)
    for parameter, record in zip(parameters, peek_all(parameters), strict=True):
        grad = parameter.grad
        if record.narrow is not None and grad is not None and grad.dtype in HALF and not grad.is_cpu:
            set_grad(parameter, widen(grad))
