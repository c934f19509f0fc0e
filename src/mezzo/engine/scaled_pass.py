"""A backward pass under fp16, with a loss scale that nobody sees.

The seeds are multiplied by the scale, and it is divided out on each edge that ends at a leaf. So `.grad`, a leaf's
hooks, DDP and `autograd.grad` all get true units. Hooks on other tensors and on modules, and retained gradients,
are converted. Only a custom function that may compute in 16 bits, and whatever pass it starts, works in scaled units.

An optimiser can skip a step that overflowed. A saliency map, a Fisher estimate or a hand-written step cannot, and a
plain `backward()` does not say which it is for. So a pass keeps its graph, and is repeated at a lower scale, unless it
is clearly a part of training, or `call_sites` has seen that it is.
"""

import functools
import itertools
import math
import operator
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, nullcontext
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from mezzo import hardware
from mezzo._torch import autograd, compiler, hooks
from mezzo._torch.autograd import Graph, Node
from mezzo._torch.hooks import BackwardCall
from mezzo._torch.tensors import is_batched_gradient, put_grad, set_grad, unscale_and_check
from mezzo.engine import call_sites, gradients
from mezzo.engine.custom_functions import takes_true_units
from mezzo.engine.loss_scale import FLOOR, INITIAL, RETREAT, LossScale
from mezzo.engine.output_gradients import retained_in
from mezzo.engine.records import GradientSync, peek, peek_all
from mezzo.errors import log
from mezzo.kernels.operands import map_tensors, tensors_in, widen

if TYPE_CHECKING:
    from mezzo.engine.core import Engine

Hook = Callable[[Tensor], Tensor | None]
Gradients = tuple[Tensor | None, ...]

_LARGE_LOSS = 2.0**12
_SCALED_BY_USER = "mezzo.scaled_by_user"
_node_of_edge = operator.itemgetter(0)

_running: list["ScaledPass"] = []


def applies(graph: Graph) -> bool:
    """A `GradScaler`'s loss has its scale already."""
    return True not in [_SCALED_BY_USER in node.metadata for node in graph.nodes]


class _Hooks:
    are_new = False
    """The user has put one on an activation or a module since the last pass began."""


class _OverflowError(Exception):
    """Ends a pass that will be repeated, before a hook of the user's sees a gradient that is not finite."""


def _adds_to_sums(graph: Graph) -> bool:
    return False in [leaf.grad is None for leaf in graph.leaves.values()]


class ScaledPass:
    def __init__(self, call: BackwardCall, graph: Graph, engine: "Engine", is_updaters: bool) -> None:
        assert engine.loss_scale is not None
        assert engine.call_sites is not None
        self._call = call
        self._graph = graph
        self._nodes = set(graph.nodes)
        self._device = engine.device
        self._loss_scale: LossScale = engine.loss_scale
        self._sites = engine.call_sites
        self._scale = self._loss_scale.value
        self._may_wait = not hardware.is_capturing(engine.device)
        self.is_in_hook = False
        # Under `torch.func` and for a batch of gradients, no hook can write to a flag. Only the results are checked.
        is_batched = any(seed is not None and is_batched_gradient(seed) for seed in call.seeds)
        self._is_transformed = is_batched or autograd.is_func_transforming()
        records = peek_all(graph.leaves.values())
        stepped = [record.engine is engine and record.has_optimizer for record in records]
        self._has_step = call.accumulate_grad and (any(stepped) or not stepped)
        self._can_skip = call.accumulate_grad and all(stepped)
        # A repeat would hold the sum of micro-batches twice, or keep gradients from leaving for other ranks.
        is_training = is_updaters or bool({record.sync for record in records} - {None}) or _adds_to_sums(graph)
        is_watched = not is_updaters and (_Hooks.are_new or bool(retained_in(graph)))
        _Hooks.are_new = False
        # The first steps would be skipped one after another while the scale came down.
        may_skip = self._can_skip and self._loss_scale.has_stepped and not is_watched
        self._site = None
        if may_skip and not (is_training or autograd.with_hooks(graph.leaves)):
            self._site = call_sites.current_site(engine.models)
            is_training = self._sites.is_training(self._site)
        wants_repeats = self._may_wait and not (may_skip and is_training)
        self._may_give_up = False
        self.may_repeat = wants_repeats and _is_repeatable(call, graph, trusts_any_function=not self._can_skip)
        # What `.grad` held before this pass: of leaves in case it is repeated, and of tensors that get scaled units.
        self._earlier: dict[Tensor, Tensor | None] = {}
        self._scaled_holders: list[tuple[weakref.ref[Tensor], Tensor | None]] = []

    def run(self, syncs: Sequence[GradientSync]) -> Any:
        _running.append(self)
        try:
            if not self.may_repeat:
                if self._may_wait and not self._loss_scale.has_stepped:
                    self._fit_to_loss()
                result = self._attempt(self._call)
                self._report(self._overflow)
                return result
            return self._until_finite(syncs)
        finally:
            _running.remove(self)
            for leaf, earlier in self._earlier.items():
                if earlier is not None:
                    set_grad(leaf, _sum(earlier, leaf.grad))

    def _fit_to_loss(self) -> None:
        """A loss that the script has scaled by hand would otherwise cost a skipped step for each halving."""
        losses = self._losses()
        if losses and self._call.accumulate_grad and not self._is_transformed:
            (size,) = gradients.read(self._device, gradients.total_norm(losses, self._device))
            if _LARGE_LOSS < size < math.inf:  # It gets the scaled size that a loss of 1 to 2 starts with.
                fitting = max(INITIAL / 2 ** math.floor(math.log2(size)), FLOOR)
                self._scale = self._loss_scale.value = min(self._scale, fitting)

    def _until_finite(self, syncs: Sequence[GradientSync]) -> Any:
        call = self._call._replace(retain_graph=True)
        if call.accumulate_grad:
            self._set_aside(self._graph.leaves.values(), syncs)
        result = self._try(call, is_alone=not syncs)
        while True:
            (overflow,) = gradients.read(self._device, self._overflow)
            if not any([bool(overflow), *(sync.on_any_rank(bool(overflow)) for sync in syncs)]):
                self._report_fit()
                break
            if self._scale <= FLOOR:  # No scale helps, so the gradient is not finite in fp32 either.
                break
            spoilt = {leaf: leaf.grad for leaf in self._earlier} if self._graph.functions() else {}
            gradients.clear(self._earlier)
            self._scale = max(self._scale / RETREAT, FLOOR)
            try:
                result = self._try(call, is_alone=not syncs)
            except Exception:
                if not self._graph.functions():
                    raise
                for leaf, grad in spoilt.items():  # A custom function has thrown away what it would need again.
                    set_grad(leaf, grad)
                self._report(1.0)
                break
        if not self._call.retain_graph:
            autograd.release_saved_tensors(self._graph.nodes)
        return result

    def _report_fit(self) -> None:
        if self._site is not None:
            self._sites.watch(self._site, self._scale)
        elif self._has_step:
            self._loss_scale.fitted = self._scale

    def _try(self, call: BackwardCall, is_alone: bool) -> Any:
        """An attempt that another will follow if it overflows. Other ranks would wait for one that gave up."""
        self._may_give_up = is_alone and self._scale > FLOOR and not self._is_transformed
        checks_for_nan = torch.is_anomaly_enabled() and torch.is_anomaly_check_nan_enabled()
        is_muted = checks_for_nan and self._may_give_up and bool(self._has_finite_losses())
        try:
            with torch.autograd.set_detect_anomaly(True, check_nan=False) if is_muted else nullcontext():
                return self._attempt(call)
        except _OverflowError:
            return None
        finally:
            self._may_give_up = False

    def _give_up_if_overflowed(self) -> None:
        if self._may_give_up and bool(self._overflow * self._has_finite_losses()):
            raise _OverflowError

    def _has_finite_losses(self) -> Tensor:
        """The scale is not to blame for a loss that is not finite."""
        return gradients.total_norm(self._losses(), self._device).isfinite()

    def _losses(self) -> list[Tensor]:
        return [output.detach() for output in tensors_in(tuple(self._call.outputs), {}) if output.numel() == 1]

    def _report(self, overflow: Tensor | float) -> None:
        """Leave an overflow for the step to find. With no step to come, lower the scale for the next pass."""
        if self._has_step:
            self._loss_scale.note(overflow)
        elif self._may_wait and gradients.read(self._device, overflow) != [0]:
            self._loss_scale.overflowed()
            log.warning("A gradient overflowed fp16 in a backward pass that cannot be repeated, and is not finite.")

    def _attempt(self, call: BackwardCall) -> Any:
        self._overflow: Any = torch.zeros((), dtype=torch.float32, device=self._device)
        self._inverse = torch.full((), 1 / self._scale, dtype=torch.float32, device=self._device)
        with torch.set_grad_enabled(call.create_graph):
            seeds = tuple(
                seed if seed is None or self._is_leaf(output) else seed * self._scale
                for output, seed in zip(call.outputs, call.seeds, strict=True)
            )
        inner = [wanted for wanted in call.inputs if not self._is_leaf(wanted)]
        retained = retained_in(self._graph)
        self._hold_scaled([*retained, *(inner if call.accumulate_grad else ())])
        try:
            with self._unscaling(self._graph, self._graph.leaves):
                result = call._replace(seeds=seeds).run()
        finally:
            self._unscale_holders()
        if inner and not call.accumulate_grad:
            with torch.set_grad_enabled(call.create_graph):
                pairs = zip(call.inputs, result, strict=True)
                result = tuple(g if g is None or self._is_leaf(w) else self._unscaled(widen(g)) for w, g in pairs)
        if self._is_transformed:
            self._overflow = float(self._may_wait and not autograd.is_finite_throughout(tensors_in((result,), {})))
            return result
        self._overflow *= self._has_finite_losses()
        return result

    def run_inside(self, call: BackwardCall, graph: Graph, syncs: Sequence[GradientSync]) -> Any:
        """Its seeds are scaled already, and so is what it hands back to the custom function that started it."""
        ends = {}
        if call.accumulate_grad:
            ends = {node: leaf for node, leaf in graph.leaves.items() if self._is_final(node, leaf)}
            # The others are most likely a checkpoint's detached inputs, whose `.grad` it is about to pass on.
            self._hold_scaled(leaf for node, leaf in graph.leaves.items() if node not in ends)
            if self.may_repeat:
                self._set_aside(ends.values(), syncs)
        fresh = graph.nodes.keys() - self._nodes
        self._nodes |= fresh
        try:
            with self._unscaling(Graph({node: graph.nodes[node] for node in fresh}, {}), ends):
                return call.run()
        finally:
            self._nodes -= fresh

    def _is_final(self, node: Node, leaf: Tensor) -> bool:
        is_known = isinstance(leaf, nn.Parameter) or peek(leaf).engine is not None or node in self._graph.leaves
        return is_known or autograd.has_hooks(leaf)

    def _is_leaf(self, wanted: Any) -> bool:
        return wanted.is_leaf if isinstance(wanted, Tensor) else wanted.node in self._graph.leaves

    def _unscaling(self, graph: Graph, ends: dict[Node, Tensor]) -> ExitStack:
        stack = ExitStack()
        hooked = autograd.with_hooks(ends) if self._may_give_up else set()
        for node, edges in graph.nodes.items():
            if not ends.keys().isdisjoint(map(_node_of_edge, edges)):
                places = list(itertools.compress(itertools.count(), map(ends.__contains__, map(_node_of_edge, edges))))
                are_new = getattr(node, "sends_new_tensors", False)
                stack.enter_context(node.register_hook(functools.partial(self._unscale_edges, places, are_new)))
                if hooked and not hooked.isdisjoint(map(_node_of_edge, edges)):
                    stack.enter_context(node.register_hook(lambda *_: self._give_up_if_overflowed()))
        for node in graph.custom_nodes():
            if takes_true_units(autograd.custom_backward(node)):
                stack.enter_context(autograd.around_custom_backward(node, self._run_in_true_units))
        return stack

    def _run_in_true_units(self, backward: Callable[..., Any], *grads: Tensor | None) -> Any:
        true = [g if g is None or not g.is_floating_point() else self._unscaled(widen(g)) for g in grads]
        return map_tensors(lambda grad: widen(grad) * self._scale, backward(*true))

    def _unscale_edges(
        self, places: list[int], are_new: bool, sent: tuple[Any, ...], received: tuple[Any, ...]
    ) -> tuple[Any, ...]:
        results = list(sent)
        is_cast = len(sent) == len(received) == 1 and getattr(received[0], "dtype", None) is torch.float16
        for place in places:
            grad = sent[place]
            if grad is None:
                continue
            is_plain = type(grad) is Tensor and grad.dtype is torch.float32 and grad.layout is torch.strided
            is_plain = is_plain and not (self._is_transformed or grad.requires_grad)
            if (is_cast or are_new) and is_plain and grad.device == self._device and grad.is_contiguous():
                unscale_and_check([grad], self._overflow, self._inverse)  # A weight's own new copy, so in place.
            else:
                results[place] = self._unscaled(grad)
        return tuple(results)

    def _unscaled(self, grad: Tensor) -> Tensor:
        """The check comes before any hook, since clamping would turn an overflow into a number."""
        result = grad * (1 / self._scale)
        if not self._is_transformed:
            self._overflow += ~gradients.total_norm([result.detach()], self._device).isfinite()
        return result

    def _set_aside(self, leaves: Iterable[Tensor], syncs: Sequence[GradientSync]) -> None:
        for leaf in [*leaves, *(tensor for sync in syncs for tensor in sync.accumulators())]:
            if leaf not in self._earlier:
                self._earlier[leaf] = leaf.grad
                put_grad(leaf, None)

    def _hold_scaled(self, tensors: Iterable[Any]) -> None:
        """These get scaled units during the pass, and true ones at its end."""
        held = {id(tensor()) for tensor, _ in self._scaled_holders}
        for tensor in tensors:
            if isinstance(tensor, Tensor) and id(tensor) not in held:
                held.add(id(tensor))
                if not tensor.is_leaf:
                    tensor.retain_grad()
                if self.may_repeat and not tensor.is_leaf:
                    self._set_aside([tensor], ())
                self._scaled_holders.append((weakref.ref(tensor), tensor.grad))
                tensor.grad = None

    def _unscale_holders(self) -> None:
        while self._scaled_holders:
            reference, earlier = self._scaled_holders.pop()
            tensor = reference()
            if tensor is not None:
                # In fp32, or the division would flush what the scale has saved.
                grad = None if tensor.grad is None else self._unscaled(widen(tensor.grad))
                if self.may_repeat:
                    self._earlier.setdefault(tensor, earlier)
                set_grad(tensor, grad if self.may_repeat else _sum(earlier, grad))

    def call_in_true_units(self, hook: Callable[..., Any], *gradient_tuples: Gradients) -> Gradients:
        """`hook` may change the first of its tuples, in place or by returning another."""
        true = [tuple(g if g is None else self._unscaled(widen(g)) for g in grads) for grads in gradient_tuples]
        self._give_up_if_overflowed()
        self.is_in_hook = True
        try:
            changed = hook(*true)
        finally:
            self.is_in_hook = False
        pairs = zip(true[0] if changed is None else changed, gradient_tuples[0], strict=True)
        return tuple(new if new is None or old is None else (new * self._scale).to(old.dtype) for new, old in pairs)

    def owns(self, node: Node) -> bool:
        return node in self._nodes and not self.is_in_hook


def _sum(earlier: Tensor | None, later: Tensor | None) -> Tensor | None:
    if earlier is None or later is None:
        return later if earlier is None else earlier
    is_differentiable = earlier.requires_grad or later.requires_grad
    return later + earlier if is_differentiable or earlier.is_sparse else earlier.add_(later)


def _is_repeatable(call: BackwardCall, graph: Graph, trusts_any_function: bool) -> bool:
    """Whether running the pass twice does no more than compute the gradients twice."""
    leaves = list(graph.leaves.values()) if call.accumulate_grad else []
    syncs = {record.sync for record in peek_all([leaf for leaf in leaves if isinstance(leaf, nn.Parameter)])}
    if any(map(autograd.has_post_accumulate_hooks, leaves)) or any(sync and sync.is_foreign for sync in syncs):
        return False
    functions = graph.functions()
    if not all(map(compiler.may_retain_graph, functions)):
        return False
    packages = {function.__module__.partition(".")[0] for function in functions}
    if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        if None in syncs:  # The user's own code may send these gradients as they arrive.
            return False
        if not any(sync and sync.is_sharded for sync in syncs):
            return packages <= {"mezzo"}  # Any other, such as SyncBatchNorm's, may wait for ranks that do not repeat.
    return trusts_any_function or packages <= {"mezzo", "torch"}


def _in_true_units(hook: Hook) -> Hook:
    _Hooks.are_new = True

    @compiler.leave_uncompiled
    @functools.wraps(hook, updated=())
    def unscaled(grad: Tensor) -> Tensor | None:
        scaled = _current_pass()
        if scaled is None or grad is None:
            return hook(grad)

        def call(grads: Any) -> Gradients | None:
            changed = hook(*grads)
            return None if changed is None else (changed,)

        return scaled.call_in_true_units(call, (grad,))[0]

    return unscaled


def _module_hook_in_true_units(hook: Callable[..., Any]) -> Callable[..., Any]:
    _Hooks.are_new = True

    def unscaled(module: nn.Module, *grads: Gradients) -> Any:
        scaled = _current_pass()
        if scaled is None:
            return hook(module, *grads)
        changed = scaled.call_in_true_units(functools.partial(hook, module), *grads)
        return changed if any(grad is not None for grad in changed) else None

    return unscaled


def _current_pass() -> ScaledPass | None:
    node = autograd.current_node()
    return next((running for running in list(_running) if running.owns(node)), None)


def _note_scaler(scaler: torch.amp.GradScaler, outputs: Any) -> None:
    for output in tensors_in((outputs,), {}) if scaler.is_enabled() else ():
        if output.grad_fn is not None:
            output.grad_fn.metadata[_SCALED_BY_USER] = True  # type: ignore[index]


@functools.cache
def install() -> None:
    hooks.wrap_tensor_hooks(_in_true_units)
    hooks.wrap_module_hooks(_module_hook_in_true_units)
    hooks.before_method(torch.amp.GradScaler, "scale", _note_scaler)
