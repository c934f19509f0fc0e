"""A script's backward passes: the mode inside them, and under fp16 a loss scale that the script never sees.

Each leaf's gradient is divided by the scale on its way in. So `.grad` is always in true units, and the script may
clip it, log it or add to it as it did in fp32.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from mezzo._torch import tf32_switches
from mezzo.engine import gradients
from mezzo.engine.loss_scale import FLOOR, LossScale
from mezzo.engine.optim.weights import set_grad
from mezzo.kernels.operands import HALF, widen
from mezzo.shards import held
from mezzo.tools.run.mode import ScriptMode
from mezzo.tools.script.patches import Patch, around
from mezzo.training.skips import Skips

# A loss that ends in a constant factor is scaled by hand if that is a power of two, and at least this.
_HAND_SCALE = 128


class Backward:
    def __init__(self, mode: ScriptMode) -> None:
        self._mode, self._run = mode, mode.run
        self._skips, self._grad_scale = Skips(LossScale()), LossScale()
        self._script_scales = False
        self._unscaling: tuple[float, dict[Tensor, None], ExitStack] | None = None
        self._spoiled: dict[int, object] = {}  # For each leaf that lost a gradient, a stamp of what it has now.
        self._is_unchecked = self._overflowed_early = False
        self._skipped = 0

    def patches(self) -> list[Patch]:
        return [around(torch.autograd, "_engine_run_backward", self._engine), around(GradScaler, "scale", self._scale)]

    def must_skip(self, parameters: Sequence[Tensor]) -> bool:
        """Whether the step that is about to be taken on these has lost its gradient to an overflow."""
        if self._is_unchecked:
            self._check(parameters, is_loss_finite=True)
        spoiled = [self._spoiled.pop(key) for key in map(id, parameters) if key in self._spoiled]
        if spoiled:
            self._skipped += 1
            self._run.changes.remark("skips", f"steps skipped while the scale was too high: {self._skipped}")
        return bool(spoiled)

    def _scale(self, original: Callable[..., Any], scaler: GradScaler, /, *args: Any, **kwargs: Any) -> Any:
        self._script_scales |= scaler.is_enabled()
        return original(scaler, *args, **kwargs)

    def _engine(self, original: Callable[..., Any], outputs: Any, *args: Any, **kwargs: Any) -> Any:
        run, policy = self._run, self._run.overriding
        is_nested = torch._C._current_graph_task_id() != -1

        def engine(outputs: Any, *args: Any) -> Any:
            # `Tensor.backward` came through the mode, which is therefore off. Recomputation needs it on again.
            outer, run.position.in_backward = run.position.in_backward, True
            try:
                with self._mode.present(), ExitStack() as stack:
                    if policy is not None:
                        stack.enter_context(tf32_switches.setting.held((run.device.type, run.native_tf32)))
                    return original(outputs, *args, **kwargs)
            finally:
                run.position.in_backward = outer

        with self._mode.present(False):
            accumulates = bool(kwargs.get("accumulate_grad"))
            if policy is not None and policy.weights in HALF and accumulates and not _has_peers():
                _sum_in_fp32(outputs)
            if is_nested and self._unscaling is not None and accumulates:
                self._unscale_at(leaf for leaf in _leaves(outputs) if not self._run.hidden_scale.is_relay(leaf))
            if is_nested or not self._lacks_scale(outputs, args[0]):
                return engine(outputs, *args)
            run.changes.note("the loss was scaled")
            return (self._accumulate if accumulates else self._differentiate)(engine, outputs, args)

    def _lacks_scale(self, outputs: Sequence[Any], seeds: Sequence[Any]) -> bool:
        policy = self._run.overriding
        if (
            policy is None
            or not policy.scale_loss
            or self._script_scales
            or torch._C._are_functorch_transforms_active()
        ):
            return False
        if not all(isinstance(output, Tensor) and output.is_floating_point() and output.grad_fn for output in outputs):
            return False
        if any(hasattr(type(output), "_mode_key") for output in outputs):
            return False  # The compiler is tracing a backward pass, which will be scaled when it runs.
        is_batched = any(seed is not None and torch._C._functorch.is_legacy_batchedtensor(seed) for seed in seeds)
        self._script_scales = any(map(_is_scaled_by_hand, outputs))
        return not (is_batched or self._script_scales)

    def _accumulate(self, engine: Callable[..., Any], outputs: Sequence[Tensor], args: tuple[Any, ...]) -> Any:
        inner = [wanted for wanted in args[3] if isinstance(wanted, Tensor) and not wanted.is_leaf]
        for wanted in inner:  # The engine retains these by itself.
            wanted.retain_grad()
            self._run.hidden_scale.retain(wanted)
        found = list(_leaves(outputs))
        if not (self._run.has_optimizer or _has_peers() or any(map(_is_stepped_in_backward, found))):
            return self._until_finite(engine, outputs, args, [*found, *inner])
        leaves = self._pass(engine, outputs, args, found)
        self._spoiled.update((id(leaf), _stamp(leaf)) for leaf in leaves if id(leaf) in self._spoiled)
        # Ranks agree on an overflow only once their gradients have been reduced, so they check at the step.
        self._is_unchecked = _has_peers() and self._run.has_optimizer
        if not self._is_unchecked:
            self._check(leaves, _are_finite(outputs))
        return ()

    def _until_finite(
        self, engine: Callable[..., Any], outputs: Sequence[Tensor], args: tuple[Any, ...], found: list[Tensor]
    ) -> Any:
        """With no optimiser there is no step to skip, and perhaps no second pass: a saliency map needs this one."""
        earlier = {leaf: leaf.grad for leaf in found}
        while True:
            gradients.clear(found)
            self._spoiled.clear()
            found = [*dict.fromkeys([*found, *self._pass(engine, outputs, (args[0], True, *args[2:]), found)])]
            if not _are_finite(outputs) or self._skips.scale <= FLOOR:
                break
            self._check(found, is_loss_finite=True)
            if not self._spoiled:
                break
        for leaf, grad in earlier.items():
            if grad is not None:
                leaf.grad = grad if leaf.grad is None else grad + leaf.grad if args[2] else grad.add_(leaf.grad)
        return ()

    def _pass(
        self, engine: Callable[..., Any], outputs: Sequence[Tensor], args: tuple[Any, ...], found: list[Tensor]
    ) -> list[Tensor]:
        """Returns the leaves that it reached. A reentrant checkpoint shows some only as it runs."""
        scale, leaves = self._skips.scale, dict[Tensor, None]()
        with ExitStack() as hooks, self._run.hidden_scale.applied(scale):
            self._unscaling = scale, leaves, hooks
            try:
                self._unscale_at(found)
                engine(_scaled(outputs, scale), *args)
            finally:
                self._unscaling = None
        return list(leaves)

    def _unscale_at(self, found: Iterable[Tensor]) -> None:
        assert self._unscaling is not None
        scale, leaves, hooks = self._unscaling
        for leaf in found:
            if leaf.is_leaf and leaf not in leaves:
                if self._spoiled.get(id(leaf), (None,)) != _stamp(leaf):
                    self._spoiled.pop(id(leaf), None)  # The script has thrown that gradient away, as a GAN does.
                leaves[leaf] = None
                hooks.enter_context(leaf.register_hook(functools.partial(self._unscale, leaf, scale)))

    def _unscale(self, leaf: Tensor, scale: float, grad: Tensor | None) -> Tensor | None:
        if grad is not None and _is_stepped_in_backward(leaf) and not gradients.is_finite(grad):
            self._spoiled[id(leaf)], self._overflowed_early = None, True  # Its step comes before any check at the end.
            return torch.zeros_like(grad)
        return None if grad is None else grad * (1 / scale)

    @torch.no_grad()
    def _check(self, leaves: Sequence[Tensor], is_loss_finite: bool) -> None:
        """Zeros, and not NaN, are left after an overflow, so that a hand-written step does no harm either."""
        grads = [leaf.grad for leaf in leaves if leaf.grad is not None]
        parts = [held(grad.coalesce() if grad.is_sparse else grad) for grad in grads]
        norm = gradients.total_norm([torch.view_as_real(p) if p.is_complex() else p for p in parts], self._run.device)
        if any(part is not grad and not grad.is_sparse for part, grad in zip(parts, grads, strict=True)):
            dist.all_reduce(norm)  # Each rank holds a part of a sharded gradient.
        overflowed_early, self._overflowed_early = self._overflowed_early, False
        if math.isfinite(norm.item()) and not overflowed_early:
            self._skips.count_success()
            return
        faulty = [
            f"of shape {list(part.shape)}" for part in parts if not part.is_complex() and not gradients.is_finite(part)
        ]
        for grad in grads:
            grad.zero_()
        self._spoiled.update((id(leaf), _stamp(leaf)) for leaf in leaves)
        self._skips.count_skip(iter(faulty), scale_to_blame=is_loss_finite)

    def _differentiate(self, engine: Callable[..., Any], outputs: Sequence[Tensor], args: tuple[Any, ...]) -> Any:
        """`autograd.grad` has no step to skip, so it keeps its graph and tries again at a lower scale."""
        seeds, _, *rest = args
        while True:
            scale = self._grad_scale.value
            with self._run.hidden_scale.applied(scale):
                grads = engine(_scaled(outputs, scale), seeds, True, *rest)
            is_sound = all(grad is None or bool(gradients.is_finite(grad.detach().abs())) for grad in grads)
            if is_sound or scale <= FLOOR or not _are_finite(outputs):
                break
            self._grad_scale.overflowed()
        self._grad_scale.succeeded()
        return tuple(None if grad is None else (widen(grad) / scale).to(grad.dtype) for grad in grads)


def _are_finite(outputs: Sequence[Tensor]) -> bool:
    return all(bool(output.isfinite().all()) for output in outputs)


def _is_stepped_in_backward(leaf: Tensor) -> bool:
    return bool(leaf._post_accumulate_grad_hooks)


def _stamp(leaf: Tensor) -> object:
    return leaf.grad is not None and (id(leaf.grad), leaf.grad._version)


def _scaled(outputs: Sequence[Tensor], scale: float) -> tuple[Tensor, ...]:
    with torch.enable_grad():
        return tuple(output * scale for output in outputs)


def _is_scaled_by_hand(output: Tensor) -> bool:
    node: Any = output.grad_fn
    if node.name() != "MulBackward0" or node.next_functions[1][0] is not None:
        return False
    factor = node._saved_other
    size = abs(factor.item()) if factor is not None and factor.numel() == 1 else 0
    return size >= _HAND_SCALE and math.log2(size).is_integer()


def _leaves(outputs: Sequence[Any]) -> Iterator[Tensor]:
    waiting = [output.grad_fn if isinstance(output, Tensor) else output.node for output in outputs]
    seen = {None, *waiting}
    while waiting:
        if (node := waiting.pop()) is None:
            continue
        if hasattr(node, "variable") and not node.next_functions:
            yield node.variable
        fresh = {following for following, _ in node.next_functions} - seen
        seen |= fresh
        waiting += fresh


def _sum_in_fp32(outputs: Sequence[Any]) -> None:
    """A 16-bit gradient that is about to be added to is widened first. A long sum in bf16 stops growing."""
    for leaf in _leaves(outputs):
        if (grad := leaf.grad) is not None and grad.dtype in HALF and type(grad) is Tensor and grad.any():
            set_grad(leaf, grad.float())


def _has_peers() -> bool:
    return dist.is_available() and dist.is_initialized()
