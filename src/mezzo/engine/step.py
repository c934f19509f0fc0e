"""What happens around every step of an optimiser that holds a prepared parameter, whether or not it was prepared.

The step changes nothing if a gradient is not finite. Otherwise it is the lean step on 16-bit weights, and the
optimiser's own on the rest, with no op lowered.
"""

import collections
import dataclasses
import functools
import math
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from mezzo._torch import hooks, tagging
from mezzo._torch.compiler import compile_only_callees, is_tracing, never_traced
from mezzo._torch.optimizers import has_load_pre_hook, pending_grad_scale, takes_hooks
from mezzo._torch.tensors import is_dtensor, set_grad
from mezzo.engine import gradients, lost_parameters, region, weight_cache
from mezzo.engine.names import parameter_names, unique_labels
from mezzo.engine.optim import fusing, lean, storage
from mezzo.engine.optim.borrowing import parameters_of, steps_each_parameter_alone
from mezzo.engine.optim.lean import Lean
from mezzo.engine.records import RECORD, claim, peek, peek_all, peek_memory, record_of
from mezzo.engine.shards import has_unknown_peers
from mezzo.engine.statistics import Buffer
from mezzo.errors import MezzoError, UsageError, log, warn
from mezzo.kernels.operands import HALF, Args, Kwargs, widen

if TYPE_CHECKING:
    from mezzo.engine.core import Engine

# Long enough for the loss scale to fall from its ceiling to its floor, and for a burst of bad data to pass.
SKIP_LIMIT = 100
# A key beside "state" and "param_groups" in an optimiser's state dict, where plain PyTorch passes over it.
LOSS_SCALE = "mezzo_loss_scale"


class Peers(Protocol):
    """The other ranks, as far as a step needs them."""

    def adopt(self, optimizer: Optimizer) -> None: ...

    def localised(self, optimizer: Optimizer) -> AbstractContextManager[None]:
        """Have the optimiser hold this rank's shards in place of sharded parameters."""

    def on_shards(self, optimizer: Optimizer) -> AbstractContextManager[None]:
        """As `localised`, for gradients that the model's own parameters show."""

    def stepping(self, optimizer: Optimizer) -> AbstractContextManager[None]:
        """As `on_shards`, with every gradient reduced and the replicas' buffers alike."""

    def watched(self, optimizer: Optimizer, own_step: Callable[..., Any]) -> Callable[..., Any]:
        """`own_step`, which raises if it needs more of a weight than this rank's shard."""

    def part_of_norm(self, parameters: Sequence[Tensor]) -> list[Tensor]:
        """Those whose gradients this rank measures."""

    def gather(self, *numbers: float) -> list[tuple[float, ...]]: ...


class Check(NamedTuple):
    """What a step's one wait for the device has shown."""

    norm: float
    """Over all ranks. It is not finite if the step must be skipped."""
    overflowed: bool
    others: list[float]
    buffers: list[Buffer]
    buffers_norm: float


class Guard:
    """Decides whether a step is taken, and draws the consequences: for the loss scale, and for running statistics."""

    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self.skips_in_a_row = 0

    def own_norm(self, parameters: Sequence[Tensor]) -> Tensor:
        peers = self._engine.peers
        grads = gradients.of(parameters if peers is None else peers.part_of_norm(parameters))
        norm = gradients.total_norm(grads, self._engine.device)
        if peers is None and True in [type(grad) is not Tensor and is_dtensor(grad) for grad in grads]:
            dist.all_reduce(norm.square_())  # Under the user's own FSDP, each rank holds a part of every gradient.
            norm.sqrt_()
        return norm

    def check(self, own_norm: Tensor | float, *others: Tensor | float) -> Check:
        """`others` are read in the same wait."""
        engine = self._engine
        scale = engine.loss_scale
        buffers = engine.statistics.buffers()
        buffers_norm = gradients.total_norm([buffer.live for buffer in buffers], engine.device) if buffers else 0.0
        numbers = gradients.read(engine.device, own_norm, buffers_norm, scale.overflow if scale else 0.0, *others)
        norm, buffers_norm, overflow, *rest = numbers
        if engine.peers is not None:
            norms, overflows, fitted = engine.peers.gather(norm, overflow, scale.fitted if scale else 0.0)
            norm = math.sqrt(sum(part * part for part in norms))
            overflow = sum(overflows)
            if scale is not None:
                scale.fitted = min(fitted)
        if scale is not None:
            scale.overflow = 0.0
        # Clamping turns inf into a number. But ranks that mezzo does not join agree only on the reduced gradient.
        if overflow and math.isfinite(norm) and (engine.peers is not None or not has_unknown_peers()):
            norm = math.inf
        return Check(norm, bool(overflow), rest, buffers, buffers_norm)

    def drop(self, check: Check) -> None:
        """For batches that count for nothing."""
        self._engine.statistics.settle(check.buffers, check.buffers_norm, dropped=True)

    def conclude(self, check: Check, faulty: Iterator[str], had_bad_batch: bool | None = None) -> None:
        """Count a step or a skip. `faulty` names the parameters with a non-finite gradient, and is seldom read.

        `had_bad_batch` says whether a loss was not finite, if that is known.
        """
        scale = self._engine.loss_scale
        is_skipped = not math.isfinite(check.norm)
        # An overflow of the gradient alone has spoilt nothing in forward.
        is_harmless = check.overflowed and had_bad_batch is False
        dropped = bool(had_bad_batch) or (is_skipped and not is_harmless)
        self._engine.statistics.settle(check.buffers, check.buffers_norm, dropped)
        if scale is not None and check.overflowed:
            scale.overflowed()
        elif scale is not None and not is_skipped:
            scale.succeeded()
        if not is_skipped:
            self.skips_in_a_row = 0
            return
        cause = (
            f"overflowed fp16. The loss scale is now {scale.value:g}" if scale and check.overflowed else "is not finite"
        )
        log.warning(f"Skipped a step, as its gradient {cause}.")
        self.skips_in_a_row += 1
        if self.skips_in_a_row >= SKIP_LIMIT:
            self.skips_in_a_row = 0
            first = next(faulty, None)
            culprit = "Their norm overflows fp32" if first is None else f"The first parameter with one is {first}"
            advice = "use bf16, or keep the layer that overflows in fp32" if scale else "lower the learning rate"
            raise MezzoError(
                f"{SKIP_LIMIT} steps in a row were skipped for non-finite gradients. {culprit}. "
                f"Check the data for NaN, or {advice}. `mezzo doctor` names the line."
            )

    def labels(self, parameters: Sequence[Tensor]) -> dict[Tensor, str]:
        return unique_labels(parameters, parameter_names(self._engine.models))

    def faulty(self, parameters: Sequence[Tensor]) -> Iterator[str]:
        for parameter, label in self.labels(parameters).items():
            if parameter.grad is not None and not gradients.is_finite(parameter.grad):
                yield label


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
    grad_factor = 1.0
    optimizer: Optimizer | None = None
    around: Callable[[Optimizer], AbstractContextManager[Any]] = nullcontext


_stepping = _Stepping()


@contextmanager
def checked(
    grad_factor: float = 1.0,
    optimizer: Optimizer | None = None,
    is_checked: bool = True,
    around: Callable[[Optimizer], AbstractContextManager[Any]] = nullcontext,
) -> Iterator[None]:
    """Steps in this block ask no guard. A lean one multiplies the gradients by `grad_factor`, in fp32.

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
            return _apply(record, own_step, optimizer, args, kwargs)
    closure = kwargs.get("closure", args[0] if args else None)
    if callable(closure) and not steps_each_parameter_alone(optimizer):
        return _step_with_closure(record, own_step, optimizer, args, kwargs, closure)
    loss = None
    if callable(closure):
        with torch.enable_grad():
            loss = closure()
        args = ()
        kwargs = {}
    peers = record.engine.peers
    with region.outside_regions(), nullcontext() if peers is None else peers.stepping(optimizer):
        result = _apply(record, own_step, optimizer, args, kwargs) if _may_step(record, optimizer) else None
    return loss if callable(closure) else result


def _step_with_closure(
    record: OptimizerRecord, own_step: Any, optimizer: Optimizer, args: Args, kwargs: Kwargs, closure: Any
) -> Any:
    """The optimiser may call it many times, as in a line search. The gradient of the first call decides."""
    if record.engine.peers is not None:
        raise UsageError(
            f"{type(optimizer).__name__} may call its closure more often on one rank than on another. "
            "Call backward first and then step(), or use strategy='single'."
        )
    callers_region = region.snapshot()
    is_first = True

    def evaluate(*args: Any, **kwargs: Any) -> Any:
        nonlocal is_first
        with region.outside_regions(), callers_region(), checked(is_checked=False):
            loss = closure(*args, **kwargs)
        if is_first and not _may_step(record, optimizer):
            raise _SkipError(loss)
        is_first = False
        return loss

    args, kwargs = (args, {**kwargs, "closure": evaluate}) if "closure" in kwargs else ((evaluate, *args[1:]), kwargs)
    try:
        return _apply(record, own_step, optimizer, args, kwargs)
    except _SkipError as skip:
        return skip.args[0]


def _may_step(record: OptimizerRecord, optimizer: Optimizer) -> bool:
    if record.engine.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        warn("A step in a CUDA graph cannot be skipped for a non-finite gradient.")
        return True
    parameters = parameters_of(optimizer)
    for known in peek_all(parameters):
        known.has_updater = False  # The user steps it now.
    check = record.guard.check(record.guard.own_norm(parameters))
    if check.norm == 0:
        lost_parameters.check_idle(optimizer)
    record.guard.conclude(check, record.guard.faulty(parameters))
    if check.overflowed:
        _spoil_others(record.engine, set(parameters))
    return math.isfinite(check.norm)


def _spoil_others(engine: "Engine", own: set[Tensor]) -> None:
    """One step reads the flag of an overflow, and clamping may have hidden that from another optimiser's too."""
    others = [p for model in engine.models for p in model.parameters() if p not in own and peek(p).has_optimizer]
    gradients.multiply(gradients.of(others), math.nan)


def _apply(record: OptimizerRecord, own_step: Any, optimizer: Optimizer, args: Args, kwargs: Kwargs) -> Any:
    engine = record.engine
    factor = _stepping.grad_factor
    own_step = own_step if engine.peers is None else engine.peers.watched(optimizer, own_step)
    if tagging.is_registered() and not steps_each_parameter_alone(optimizer):
        own_step = tagging.heeding()(own_step)  # It may update a teacher too, or step through an alias.
    parameters = parameters_of(optimizer)
    _claim([p for p, known in zip(parameters, peek_all(parameters), strict=True) if not known.has_optimizer], engine)
    with tagging.suspended(), region.as_written(engine), checked(optimizer=optimizer):
        if record.lean is None:
            storage.widen_unfrozen(optimizer, engine.policy)
            with fusing.stepping(optimizer, record.fused_groups, has_closure=any((*args, *kwargs.values()))):
                return own_step(optimizer, *args, **kwargs)
        user_scale = pending_grad_scale(optimizer)
        if user_scale is not None:
            # In place, as PyTorch's fused step does. A power of two rounds nothing.
            gradients.multiply(gradients.of(parameters), 1 / user_scale.item())
            vars(optimizer)["grad_scale"] = None
        return record.lean.step(optimizer, own_step, factor, args, kwargs)


def _widen_for_scaler(optimizer: Optimizer) -> None:
    """On a GPU, the `GradScaler` has no kernel for bf16."""
    parameters = parameters_of(optimizer)
    for parameter, record in zip(parameters, peek_all(parameters), strict=True):
        grad = parameter.grad
        if record.narrow is not None and grad is not None and grad.dtype in HALF and not grad.is_cpu:
            set_grad(parameter, widen(grad))
