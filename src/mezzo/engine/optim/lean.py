"""Stepping bf16 weights without losing updates, through the user's own optimiser object.

bf16 parameters take the fused or the general route, and any others take the optimiser's own step, so groups, hooks
and schedulers work as before.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from mezzo._torch.optimizers import has_load_pre_hook, takes_hooks
from mezzo.engine.optim import borrowing, fused_route, general_route, moments, weights
from mezzo.engine.records import RECORD, peek_all
from mezzo.errors import UsageError
from mezzo.kernels import steps
from mezzo.kernels.operands import Args, Kwargs
from mezzo.policy import Policy

_REMAINDER_KEY = "remainder"
# Fixed, so that replicas round alike however each of them seeded PyTorch.
_SEED = 0x6D657A7A


class Lean:
    def __init__(self, optimizer: Optimizer, policy: Policy) -> None:
        self.policy = policy
        self._numbers = {parameter: number for number, parameter in enumerate(borrowing.parameters_of(optimizer))}
        self._handles = [
            *borrowing.load_without_casting(optimizer),
            optimizer.register_load_state_dict_post_hook(_after_load),
            optimizer.register_state_dict_post_hook(_add_remainders),
        ]

    def keys_of(self, parameters: Sequence[Tensor], counts: Sequence[int]) -> list[steps.Key]:
        """What seeds the rounding of each parameter, in its step of this count."""
        keys = []
        for parameter, record, count in zip(parameters, peek_all(parameters), counts, strict=True):
            # The shards of a weight are different elements, and so get different bits.
            seed = _SEED + (record.shard.rows.start if record.shard else 0)
            keys.append(steps.Key(seed, count, self._numbers.setdefault(parameter, len(self._numbers))))
        return keys

    def key_of(self, parameter: Tensor, count: int) -> steps.Key:
        return self.keys_of([parameter], [count])[0]

    def remove_hooks(self) -> None:
        for handle in self._handles:
            handle.remove()

    def step(self, optimizer: Optimizer, own_step: Any, grad_factor: float, args: Args, kwargs: Kwargs) -> Any:
        """Step on the gradients times `grad_factor`. Scaling 16-bit ones in place would round them again."""
        if not borrowing.steps_each_parameter_alone(optimizer):
            parameters = borrowing.parameters_of(optimizer)
            _ready_wide(optimizer, parameters, grad_factor)
            with general_route.widened(optimizer, _narrow(parameters), self.policy, self.key_of, grad_factor):
                return own_step(optimizer, *args, **kwargs)
        loss = _evaluate(*args, **kwargs)
        with torch.no_grad():
            for group in optimizer.param_groups:
                self._step_group(optimizer, group, own_step, grad_factor)
        return loss

    def _step_group(self, optimizer: Optimizer, group: dict[str, Any], own_step: Any, grad_factor: float) -> None:
        wide = _ready_wide(optimizer, group["params"], grad_factor)
        if wide:
            with borrowing.only(optimizer, group, wide):
                own_step(optimizer)
        parameters = [p for p in group["params"] if p.dtype is torch.bfloat16 and p.grad is not None]
        if parameters and fused_route.covers(optimizer):
            fused_route.step(optimizer, group, parameters, self.policy, self.keys_of, grad_factor)
            return
        for batch in general_route.batches(parameters):
            with (
                general_route.widened(optimizer, batch, self.policy, self.key_of, grad_factor),
                borrowing.only(optimizer, group, batch),
            ):
                own_step(optimizer)


def of(optimizer: Optimizer) -> Lean | None:
    return getattr(vars(optimizer).get(RECORD), "lean", None)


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
    if not takes_hooks(optimizer):
        raise UsageError(f"{kind} wraps another optimiser, which {policy.name} cannot reach. Prepare that one instead.")
    for setting in ("differentiable", "capturable"):
        if any(group.get(setting) for group in optimizer.param_groups):
            raise UsageError(f"{policy.name} cannot step {kind} with {setting}=True. Drop that setting, or use bf16.")


def adopt(optimizer: Optimizer, policy: Policy) -> Lean | None:
    """Ready the optimiser for `policy`'s steps, and convert the state that it already holds."""
    lean = None if policy.weights is torch.float32 else Lean(optimizer, policy)
    if lean is None and takes_hooks(optimizer) and not has_load_pre_hook(optimizer, _from_lean):
        optimizer.register_load_state_dict_pre_hook(_from_lean)
    for parameter in borrowing.parameters_of(optimizer):
        conform(lean, parameter, optimizer.state.get(parameter, {}))
    return lean


def conform(lean: Lean | None, parameter: Tensor, state: moments.State) -> None:
    """Bring one parameter's state, from whichever preset, to the format in which it is stepped."""
    if lean is not None and parameter.dtype is torch.bfloat16:
        moments.convert(state, parameter, lean.policy.moments, lean.key_of(parameter, 0))
    elif parameter.dtype is torch.float32:
        moments.convert(state, parameter, torch.float32)
        general_route.forget_count(state)


def _narrow(parameters: Sequence[Tensor]) -> list[Tensor]:
    return [p for p in parameters if p.dtype is torch.bfloat16 and (p.requires_grad or p.grad is not None)]


@torch.enable_grad()
def _evaluate(closure: Callable[[], Any] | None = None) -> Any:
    return None if closure is None else closure()


def _ready_wide(optimizer: Optimizer, parameters: Sequence[Tensor], factor: float) -> list[Tensor]:
    """Return the parameters that are not bf16, such as those kept in fp32, ready for the optimiser's own step."""
    wide = [p for p in parameters if p.dtype is not torch.bfloat16 and p.grad is not None]
    for parameter in wide:
        conform(None, parameter, optimizer.state.get(parameter, {}))  # It may have been bf16 until now.
    for parameter in wide if factor != 1 else ():
        parameter.grad.mul_(factor)  # type: ignore[union-attr]
    return wide


def _add_remainders(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    """`model.state_dict()` has only the bf16 halves, so a hand-made checkpoint needs the others from here."""
    for index, parameter in borrowing.by_index(optimizer, state_dict).items():
        remainder = weights.remainder_of(parameter)
        if state_dict["state"].get(index) and remainder is not None:
            state_dict["state"][index] = {**state_dict["state"][index], _REMAINDER_KEY: remainder}


def _after_load(optimizer: Optimizer) -> None:
    for parameter in borrowing.parameters_of(optimizer):
        state = optimizer.state.get(parameter, {})
        saved = state.pop(_REMAINDER_KEY, None)
        live = weights.remainder_of(parameter)
        if saved is not None and live is not None:
            live.copy_(saved)
        conform(of(optimizer), parameter, state)


def _from_lean(optimizer: Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
    """Let an optimiser of fp32 weights load a lean one's state. PyTorch would take 8-bit codes for values."""
    if of(optimizer) is not None:
        return state_dict
    states = dict(state_dict["state"])
    for index, parameter in borrowing.by_index(optimizer, state_dict).items():
        if index in states:
            states[index] = without_remainder(states[index])
            if any(f"{name}_scales" in states[index] for name in states[index]):
                conform(None, parameter, states[index])
    return state_dict | {"state": states}


def without_remainder(state: moments.State) -> moments.State:
    return {
        name: value
        for name, value in state.items()
        if name != _REMAINDER_KEY or getattr(value, "dtype", None) is not torch.int16
    }
