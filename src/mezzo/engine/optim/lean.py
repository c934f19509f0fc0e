"""Stepping bf16 weights without losing updates, through the user's own optimiser object.

bf16 parameters take the fused or the general route, and any others take the optimiser's own step, so groups, hooks
and schedulers work as before.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from mezzo import hardware
from mezzo._torch.optimizers import has_load_pre_hook, takes_hooks
from mezzo.engine.optim import borrowing, fused_route, fusing, general_route, moments, weights
from mezzo.engine.optim.loaded import is_count
from mezzo.engine.optim.noise import Noise
from mezzo.engine.optim.packed import PackedState
from mezzo.engine.records import RECORD, memories_of, peek_all
from mezzo.engine.shards import local
from mezzo.errors import UsageError
from mezzo.kernels import steps
from mezzo.kernels.operands import Args, Kwargs
from mezzo.policy import Policy

_REMAINDER_KEY = "remainder"


class Lean:
    def __init__(self, optimizer: Optimizer, policy: Policy) -> None:
        self.policy = policy = general_route.policy_for(optimizer, policy)
        self._noise = Noise(borrowing.parameters_of(optimizer))
        self._rounds = not policy.remainder or policy.moments is not torch.float32
        self._trimmer = general_route.Trimmer()
        self._handles = [
            *borrowing.load_without_casting(optimizer),
            optimizer.register_load_state_dict_post_hook(_after_load),
            optimizer.register_state_dict_post_hook(_save, prepend=True),
        ]

    def saved(self, optimizer: Optimizer) -> dict[Tensor, moments.State]:
        """The state of each bf16 parameter that has any, as a state dict holds it."""
        narrow = [p for p in borrowing.parameters_of(optimizer) if p.dtype is torch.bfloat16 and optimizer.state.get(p)]
        seeds = self._noise.saved(list(map(local, narrow)))
        states = {}
        for shown in narrow:
            parameter = local(shown)
            state = optimizer.state[shown]
            if self.policy.moments in moments.PACKED:
                states[shown] = moments.to_saved(state, parameter, self.policy.moments, self._key(parameter, state))
            else:
                states[shown] = {**state}
            if parameter in seeds:
                states[shown][moments.SEED] = seeds[parameter]
        return states

    def take_over(self, optimizer: Optimizer) -> None:
        """Bring the state, from whichever preset or state dict, to the form in which it is stepped."""
        states = {local(p): optimizer.state.get(p, {}) for p in borrowing.parameters_of(optimizer)}
        narrow = {parameter: state for parameter, state in states.items() if parameter.dtype is torch.bfloat16}
        if self._rounds:
            self._noise.load(narrow)
        for parameter, state in states.items():
            _leave_saved_form(state)
            general_route.place_statistics(optimizer, parameter, state)
            if parameter in narrow:
                moments.convert(state, parameter, self.policy.moments, self._noise.conversion_key(parameter))
            else:
                conform(parameter, state)
        if self.policy.moments in moments.PACKED:
            _show_values(optimizer, list(optimizer.state))

    def pack(self, optimizer: Optimizer) -> None:
        """Return to codes the moments that have been read, which would otherwise wait in bf16 for the next step."""
        for parameter, state in optimizer.state.items() if self.policy.moments in moments.PACKED else ():
            if parameter.dtype is torch.bfloat16:
                moments.convert(state, parameter, self.policy.moments, self._key(parameter, state))

    def _key(self, parameter: Tensor, state: moments.State) -> steps.Key:
        count: Any = state.get("step")
        return self._noise.conversion_key(parameter, int(count) if is_count(count) else 0)

    def remove_hooks(self) -> None:
        for handle in self._handles:
            handle.remove()

    def step(self, optimizer: Optimizer, own_step: Any, grad_factor: float, args: Args, kwargs: Kwargs) -> Any:
        """Step on the gradients times `grad_factor`. Scaling 16-bit ones in place would round them again."""
        parameters = borrowing.parameters_of(optimizer)
        if not borrowing.steps_each_parameter_alone(optimizer):
            _ready_wide(optimizer, parameters, grad_factor)
            narrow = [p for p in parameters if p.dtype is torch.bfloat16 and (p.requires_grad or p.grad is not None)]
            with (
                self._stepping(optimizer, narrow),
                general_route.widened(optimizer, narrow, self.policy, self._noise.next_key, grad_factor) as evaluate,
            ):
                if any(record.sync is not None and record.sync.is_foreign for record in peek_all(narrow)):
                    # DDP would reduce no copy's gradient.
                    args, kwargs = borrowing.with_closure_in(evaluate, args, kwargs)
                return own_step(optimizer, *args, **kwargs)
        loss = _evaluate(*args, **kwargs)
        narrow = [p for p in parameters if p.dtype is torch.bfloat16 and p.grad is not None]
        with torch.no_grad(), self._stepping(optimizer, narrow):
            for group in optimizer.param_groups:
                self._step_group(optimizer, group, own_step, grad_factor)
        return loss

    def skips_itself(self, optimizer: Optimizer, device: torch.device) -> bool:
        """Whether `step_fused` can take this step, and would leave no trace if it skipped."""
        stepped = [parameter for parameter in borrowing.parameters_of(optimizer) if parameter.grad is not None]
        if not (borrowing.is_adam_or_sgd(optimizer) and all(map(optimizer.state.get, stepped))):
            return False
        if not {(p.dtype, p.device) for p in stepped} <= {(torch.bfloat16, device), (torch.float32, device)}:
            return False
        if not _take_kernel([parameter for parameter in stepped if parameter.dtype is torch.float32]):
            return False
        narrow = [parameter for parameter in stepped if parameter.dtype is torch.bfloat16]
        return self.policy.remainder or False not in [memory.remainder is None for memory in memories_of(narrow)]

    @torch.no_grad()
    def step_fused(self, optimizer: Optimizer, grad_factor: float | Tensor, found_inf: Tensor) -> None:
        """As `step`, but the device may yet decide against it."""
        parameters = borrowing.parameters_of(optimizer)
        # Not `conform`, which may lay the moments out anew. A CUDA graph must find them where it leaves them.
        for parameter in [p for p in parameters if p.dtype is torch.float32 and p.grad is not None]:
            moments.convert(optimizer.state[parameter], parameter, torch.float32)
        with self._stepping(optimizer, [p for p in parameters if p.dtype is torch.bfloat16 and p.grad is not None]):
            for group, dtype in itertools.product(optimizer.param_groups, (torch.float32, torch.bfloat16)):
                alike = [p for p in group["params"] if p.dtype is dtype and p.grad is not None]
                self._step_in_kernels(optimizer, group, alike, grad_factor, found_inf)

    def _step_in_kernels(
        self,
        optimizer: Optimizer,
        group: dict[str, Any],
        parameters: Sequence[Tensor],
        grad_factor: float | Tensor,
        found_inf: float | Tensor = 0.0,
    ) -> None:
        """A weight in another layout, such as channels-last, is stepped on a copy, so few of those go at once."""
        contiguous = list(filter(Tensor.is_contiguous, parameters))
        others = list(itertools.filterfalse(Tensor.is_contiguous, parameters))
        for batch in filter(None, [contiguous, *general_route.batches(others)]):
            fused_route.step(optimizer, group, batch, self.policy, self._noise.next_keys, grad_factor, found_inf)

    @contextmanager
    def _stepping(self, optimizer: Optimizer, parameters: Sequence[Tensor]) -> Iterator[None]:
        if self._rounds:
            self._noise.begin_step(parameters, optimizer.state)
        with ExitStack() as stack:
            if self.policy.moments in moments.PACKED:
                states = _show_values(optimizer, parameters)
                for state in states if parameters and hardware.is_capturing(parameters[0].device) else ():
                    vars(state)["is_captured"] = True
                for place in moments.unpacked(states):
                    key = self._key(parameters[place], states[place])
                    stack.enter_context(
                        moments.packed_again(states[place], parameters[place], self.policy.moments, key)
                    )
            yield
        if self._rounds:
            self._noise.end_step(parameters)

    def _step_group(self, optimizer: Optimizer, group: dict[str, Any], own_step: Any, grad_factor: float) -> None:
        wide = _ready_wide(optimizer, group["params"], grad_factor)
        is_fused = borrowing.is_adam_or_sgd(optimizer)
        if wide and is_fused and steps.counts_on_device(wide[0].device) and _take_kernel(wide):
            self._step_in_kernels(optimizer, group, wide, 1.0)
        elif wide:
            with borrowing.only(optimizer, group, wide):
                own_step(optimizer)
        parameters = [p for p in group["params"] if p.dtype is torch.bfloat16 and p.grad is not None]
        if is_fused:
            self._step_in_kernels(optimizer, group, parameters, grad_factor)
            return
        for batch in general_route.batches(parameters):
            with (
                general_route.widened(optimizer, batch, self.policy, self._noise.next_key, grad_factor),
                borrowing.only(optimizer, group, batch),
                self._trimmer.watching(optimizer, batch),
            ):
                own_step(optimizer)
            self._trimmer.trim()


def _take_kernel(wide: Sequence[Tensor]) -> bool:
    """Whether these, which are not bf16, can be stepped as the bf16 ones are."""
    return all(p.dtype is torch.float32 and type(p.grad) is Tensor and not p.grad.is_sparse for p in wide)


def _show_values(optimizer: Optimizer, keys: Sequence[Any]) -> list[moments.State]:
    """Make each of these states, and any later one, a `PackedState`. The user may have put a dict in its place."""
    if isinstance(optimizer.state, defaultdict):
        optimizer.state.default_factory = PackedState
    states = [optimizer.state[key] for key in keys]
    for place, state in enumerate(states):
        if type(state) is not PackedState and isinstance(keys[place], Tensor):
            states[place] = optimizer.state[keys[place]] = PackedState(moments.held(state))
    return states


def of(optimizer: Optimizer) -> Lean | None:
    return getattr(vars(optimizer).get(RECORD), "lean", None)


def check_trains(policy: Policy) -> None:
    if not policy.trains:
        raise UsageError(
            f"{policy.name} is for inference: fp16 weights and moments would lose most updates. "
            "To train, use fp16, bf16, bf16-split, bf16-true, bf16-compact or bf16-minimal."
        )


def check(optimizer: Optimizer, policy: Policy) -> None:
    """Refuse an optimiser that cannot train under `policy`."""
    kind = type(optimizer).__name__
    check_trains(policy)
    if policy.weights is torch.float32:
        return
    if not (policy.moments.is_floating_point or borrowing.steps_each_parameter_alone(optimizer)):
        raise UsageError(
            f"{policy.name} packs the moments of torch.optim's optimisers other than LBFGS, and of transformers' "
            f"Adafactor, but not those of {kind}. Use bf16-true or bf16-split."
        )
    if not takes_hooks(optimizer):
        raise UsageError(f"{kind} wraps another optimiser, which {policy.name} cannot reach. Prepare that one instead.")
    for setting in ("differentiable",) if borrowing.is_adam_or_sgd(optimizer) else ("differentiable", "capturable"):
        if any(group.get(setting) for group in optimizer.param_groups):
            raise UsageError(f"{policy.name} cannot step {kind} with {setting}=True. Drop that setting, or use bf16.")


def adopt(optimizer: Optimizer, policy: Policy) -> Lean | None:
    """Ready the optimiser for `policy`'s steps, and convert the state that it already holds."""
    if policy.weights is not torch.float32:
        lean = Lean(optimizer, policy)
        lean.take_over(optimizer)
        return lean
    if takes_hooks(optimizer) and not has_load_pre_hook(optimizer, _from_lean):
        optimizer.register_load_state_dict_pre_hook(_from_lean)
    for parameter in borrowing.parameters_of(optimizer):
        conform(parameter, optimizer.state.get(parameter, {}))
        if type(optimizer.state.get(parameter)) is PackedState:
            optimizer.state[parameter] = dict(optimizer.state[parameter])
    if getattr(optimizer.state, "default_factory", None) is PackedState:
        optimizer.state.default_factory = dict
    return None


def conform(parameter: Tensor, state: moments.State) -> None:
    """Bring the state of a parameter that takes its optimiser's own step, from whichever preset, to its format."""
    _leave_saved_form(state)
    if parameter.dtype is torch.float32:
        moments.convert(state, parameter, torch.float32)
        general_route.forget_count(state)
        if state and not parameter.is_contiguous():  # A lean step keeps its moments in row-major order.
            fusing.match_layout(parameter, state)
    else:
        moments.unpack_exactly(state)


def _leave_saved_form(state: moments.State) -> None:
    moments.join_parts(state)
    state.pop(moments.SEED, None)


@torch.enable_grad()
def _evaluate(closure: Callable[[], Any] | None = None) -> Any:
    return None if closure is None else closure()


def _ready_wide(optimizer: Optimizer, parameters: Sequence[Tensor], factor: float) -> list[Tensor]:
    """Return the parameters that are not bf16, such as those kept in fp32, ready for the optimiser's own step."""
    wide = [p for p in parameters if p.dtype is not torch.bfloat16 and p.grad is not None]
    for parameter in wide:
        conform(parameter, optimizer.state.get(parameter, {}))  # It may have been bf16 until now.
    for parameter in wide if factor != 1 else ():
        parameter.grad.mul_(factor)  # type: ignore[union-attr]
    return wide


def _save(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    states = of(optimizer).saved(optimizer)  # type: ignore[union-attr]
    for index, parameter in borrowing.by_index(optimizer, state_dict).items():
        if index in state_dict["state"] and parameter in states:
            state_dict["state"][index] = states[parameter]
        elif type(state_dict["state"].get(index)) is PackedState:
            state_dict["state"][index] = dict(state_dict["state"][index])


def _after_load(optimizer: Optimizer) -> None:
    for parameter in borrowing.parameters_of(optimizer):
        state = optimizer.state.get(parameter, {})
        saved = state.pop(_REMAINDER_KEY, None)
        live = weights.remainder_of(parameter)
        if saved is not None and live is not None:
            live.copy_(saved)
    of(optimizer).take_over(optimizer)  # type: ignore[union-attr]


def _from_lean(optimizer: Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
    """Let an optimiser of fp32 weights load a lean one's state. PyTorch would take codes for values."""
    if of(optimizer) is not None:
        return state_dict
    states = dict(state_dict["state"])
    for index in borrowing.by_index(optimizer, state_dict):
        if index in states:
            states[index] = without_remainder(states[index])
            _leave_saved_form(states[index])
            moments.unpack_exactly(states[index])
    return state_dict | {"state": states}


def without_remainder(state: moments.State) -> moments.State:
    return {
        name: value
        for name, value in state.items()
        if name != _REMAINDER_KEY or getattr(value, "dtype", None) is not torch.int16
    }
