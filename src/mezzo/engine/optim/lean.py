"""Stepping bf16 weights without losing updates, through the user's own optimiser object.

Its `step` is shadowed on the instance. bf16 parameters take the fused or the general route, and any others take
the optimiser's own step, so groups, hooks and schedulers work as before.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from mezzo._torch.compiler import never_traced
from mezzo.engine.optim import borrowing, fused_route, general_route, moments, weights
from mezzo.errors import UsageError
from mezzo.kernels import steps
from mezzo.policy import Policy
from mezzo.shards import shard_of

_LEAN = "_mezzo_lean"
_REMAINDER_KEY = "remainder"
# Fixed, so that replicas round alike however each of them seeded PyTorch.
_SEED = 0x6D657A7A


class Lean:
    def __init__(self, optimizer: Optimizer, policy: Policy) -> None:
        self.policy = policy
        self.grad_factor = 1.0
        self._numbers = {parameter: number for number, parameter in enumerate(borrowing.parameters_of(optimizer))}
        self._handles = [
            *borrowing.load_without_casting(optimizer),
            optimizer.register_load_state_dict_post_hook(_after_load),
            optimizer.register_state_dict_post_hook(_add_remainders),
        ]

    def key_of(self, parameter: Tensor, step: int) -> steps.Key:
        # The shards of a sharded weight are different elements, and so get different bits.
        seed = _SEED + (shard.rows.start if (shard := shard_of(parameter)) else 0)
        return steps.Key(seed, step, self._numbers.setdefault(parameter, len(self._numbers)))

    def remove_hooks(self) -> None:
        for handle in self._handles:
            handle.remove()


def of(optimizer: Optimizer) -> Lean | None:
    lean: Lean | None = vars(optimizer).get(_LEAN)
    return lean


def check(optimizer: Optimizer, policy: Policy) -> None:
    """Refuse an optimiser that cannot train under `policy`."""
    kind = type(optimizer).__name__
    if not policy.trains:
        raise UsageError(
            f"{policy.name} is for inference: fp16 weights and moments would lose most updates. "
            "To train, use fp16, bf16, bf16-split, bf16-true or bf16-compact."
        )
    if policy.weights is torch.float32:
        return
    if policy.moments is moments.PACKED and not fused_route.covers(optimizer):
        raise UsageError(
            f"{policy.name} has 8-bit moments for Adam, AdamW and SGD only, not {kind}. Use bf16-true or bf16-split."
        )
    if not borrowing.takes_hooks(optimizer):
        raise UsageError(f"{kind} wraps another optimiser, which {policy.name} cannot reach. Prepare that one instead.")
    for setting in ("differentiable", "capturable"):
        if any(group.get(setting) for group in optimizer.param_groups):
            raise UsageError(f"{policy.name} cannot step {kind} with {setting}=True. Drop that setting, or use bf16.")


def adopt(optimizer: Optimizer, policy: Policy) -> None:
    """Make the optimiser step as `policy` says, and convert the state that it already holds."""
    if (previous := of(optimizer)) is not None:
        previous.remove_hooks()
        del vars(optimizer)[_LEAN], vars(optimizer)["step"], vars(optimizer)["__reduce_ex__"]
    if policy.weights is not torch.float32:
        vars(optimizer).update({_LEAN: Lean(optimizer, policy), "step": MethodType(_step, optimizer)})
        vars(optimizer)["__reduce_ex__"] = MethodType(_reduce, optimizer)
    elif borrowing.takes_hooks(optimizer) and _from_lean not in optimizer._optimizer_load_state_dict_pre_hooks.values():
        optimizer.register_load_state_dict_pre_hook(_from_lean)
    for parameter in borrowing.parameters_of(optimizer):
        conform(optimizer, parameter, optimizer.state.get(parameter, {}))


def conform(optimizer: Optimizer, parameter: Tensor, state: moments.State) -> None:
    """Bring one parameter's state, from whichever preset, to the format in which `optimizer` steps it."""
    lean = of(optimizer)
    if lean is not None and parameter.dtype is torch.bfloat16:
        moments.convert(state, parameter, lean.policy.moments, lean.key_of(parameter, 0))
    elif parameter.dtype is torch.float32:
        moments.convert(state, parameter, torch.float32)
        general_route.forget_count(state)


@contextmanager
def scaling_gradients(optimizer: Optimizer, factor: float) -> Iterator[None]:
    """Have a lean step multiply the gradients itself, in fp32. Scaling them in place would round them again."""
    lean = of(optimizer)
    if lean is not None:
        lean.grad_factor = factor
    try:
        yield
    finally:
        if lean is not None:
            lean.grad_factor = 1.0


def _narrow(parameters: Sequence[Tensor]) -> list[Tensor]:
    return [p for p in parameters if p.dtype is torch.bfloat16 and (p.requires_grad or p.grad is not None)]


@never_traced
@Optimizer.profile_hook_step
def _step(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
    lean: Lean = vars(optimizer)[_LEAN]
    vars(optimizer)["_opt_called"] = True  # Schedulers look for this.
    own_step: Any = type(optimizer).step
    own_step = own_step.__wrapped__ if getattr(own_step, "hooked", False) else own_step  # The hooks have run.
    if not borrowing.steps_each_parameter_alone(optimizer):
        parameters = borrowing.parameters_of(optimizer)
        _ready_wide(optimizer, parameters, lean.grad_factor)
        with general_route.widened(optimizer, _narrow(parameters), lean.policy, lean.key_of, lean.grad_factor):
            return own_step(optimizer, *args, **kwargs)

    loss = _evaluate(*args, **kwargs)
    with torch.no_grad():
        for group in optimizer.param_groups:
            _step_group(optimizer, group, lean, own_step)
    return loss


vars(_step)["_wrapped_by_lr_sched"] = True  # Or a scheduler would warn that `step` was replaced.


@torch.enable_grad()
def _evaluate(closure: Callable[[], Any] | None = None) -> Any:
    return None if closure is None else closure()


def _step_group(optimizer: Optimizer, group: dict[str, Any], lean: Lean, own_step: Callable[[Optimizer], Any]) -> None:
    if wide := _ready_wide(optimizer, group["params"], lean.grad_factor):
        with borrowing.only(optimizer, group, wide):
            own_step(optimizer)
    parameters = [parameter for parameter in _narrow(group["params"]) if parameter.grad is not None]
    if parameters and fused_route.covers(optimizer):
        fused_route.step(optimizer, group, parameters, lean.policy, lean.key_of, lean.grad_factor)
        return
    for batch in general_route.batches(parameters):
        with (
            general_route.widened(optimizer, batch, lean.policy, lean.key_of, lean.grad_factor),
            borrowing.only(optimizer, group, batch),
        ):
            own_step(optimizer)


def _ready_wide(optimizer: Optimizer, parameters: Sequence[Tensor], factor: float) -> list[Tensor]:
    """Return the parameters that are not bf16, such as those kept in fp32, ready for the optimiser's own step."""
    wide = [p for p in parameters if p.dtype is not torch.bfloat16 and p.grad is not None]
    for parameter in wide:
        conform(optimizer, parameter, optimizer.state.get(parameter, {}))  # It may have been bf16 until now.
    for parameter in wide if factor != 1 else ():
        parameter.grad.mul_(factor)  # type: ignore[union-attr]
    return wide


def _add_remainders(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    """`model.state_dict()` has only the bf16 halves, so a hand-made checkpoint needs the others from here."""
    for index, parameter in borrowing.by_index(optimizer, state_dict).items():
        if state_dict["state"].get(index) and (remainder := weights.remainder_of(parameter)) is not None:
            state_dict["state"][index] = {**state_dict["state"][index], _REMAINDER_KEY: remainder}


def _after_load(optimizer: Optimizer) -> None:
    for parameter in borrowing.parameters_of(optimizer):
        state = optimizer.state.get(parameter, {})
        saved, live = state.pop(_REMAINDER_KEY, None), weights.remainder_of(parameter)
        if saved is not None and live is not None:
            live.copy_(saved)
        conform(optimizer, parameter, state)


def _from_lean(optimizer: Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
    """Let an optimiser of fp32 weights load a lean one's state. PyTorch would take 8-bit codes for values."""
    if of(optimizer) is not None:
        return state_dict
    states = dict(state_dict["state"])
    for index, parameter in borrowing.by_index(optimizer, state_dict).items():
        if index in states:
            states[index] = without_remainder(states[index])
            if any(f"{name}_scales" in states[index] for name in states[index]):
                conform(optimizer, parameter, states[index])
    return state_dict | {"state": states}


def without_remainder(state: moments.State) -> moments.State:
    return {
        name: value
        for name, value in state.items()
        if name != _REMAINDER_KEY or getattr(value, "dtype", None) is not torch.int16
    }


def _reduce(optimizer: Optimizer, protocol: int) -> tuple[Any, ...]:
    """PyTorch copies only an optimiser's groups and state, and the copy would take plain bf16 steps."""
    return _rebuild, (type(optimizer), optimizer.__getstate__(), vars(optimizer)[_LEAN].policy)


def _rebuild(kind: type[Optimizer], state: dict[str, Any], policy: Policy) -> Optimizer:
    optimizer = kind.__new__(kind)
    optimizer.__setstate__(state)
    adopt(optimizer, policy)
    return optimizer
