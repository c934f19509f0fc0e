"""The gradient of a hidden state that a model returns.

The caller gets an fp32 copy, while the model's later layers read the 16-bit original. So hooks, `retain_grad` and
`autograd.grad` on the copy are sent to the original, where the gradients of both meet.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.autograd.graph import GradientEdge

from mezzo._torch import autograd, hooks
from mezzo._torch.autograd import Graph, Node
from mezzo._torch.compiler import leave_uncompiled
from mezzo._torch.hooks import BackwardCall
from mezzo._torch.tensors import is_func_wrapper
from mezzo.engine.records import peek
from mezzo.engine.rules import current, mark_with_engine
from mezzo.kernels.operands import HALF

_WIDENS = "mezzo.widens_an_output"
_RETAINED = "mezzo.retained"


def widen(output: Tensor) -> Tensor:
    wide = output.float()
    if output.grad_fn is not None and wide.grad_fn is not None and not is_func_wrapper(wide):
        wide.grad_fn.metadata[_WIDENS] = True  # type: ignore[index]
        mark_with_engine(wide)
    return wide


def has_outputs(graph: Graph) -> bool:
    """Whether a prepared model has returned a tensor of this graph."""
    return any(_WIDENS in node.metadata for node in graph.nodes)


def original_of(tensor: Any) -> GradientEdge | None:
    """None unless this is the copy of an output."""
    node = getattr(tensor, "grad_fn", None)
    return GradientEdge(*node.next_functions[0]) if node is not None and _WIDENS in node.metadata else None


def retained_in(graph: Graph) -> list[Tensor | None]:
    """The tensors, other than leaves, whose `.grad` a pass through this graph adds to."""
    return [reference() for node in graph.nodes for reference in node.metadata.get(_RETAINED, ())]


def with_originals(call: BackwardCall, run: Callable[[BackwardCall], Any]) -> Any:
    """Run a pass that may name such copies as its inputs."""
    originals = [original_of(wanted) for wanted in call.inputs]
    if not any(originals):
        return run(call)
    if call.accumulate_grad:
        for wanted in call.inputs:
            if original_of(wanted):
                wanted.retain_grad()
    else:
        # Where no later layer reads the original, the copy's own gradient is the whole, and is not rounded.
        edges = [edge for edges in autograd.graph_of(call.outputs).nodes.values() for edge in edges]
        reached = {getattr(output, "grad_fn", None) for output in call.outputs} | {node for node, _ in edges}
        for place, (wanted, original) in enumerate(zip(call.inputs, originals, strict=True)):
            if original and wanted.grad_fn in reached and edges.count(original[:2]) == 1:
                originals[place] = None
    inputs = tuple(original or wanted for wanted, original in zip(call.inputs, originals, strict=True))
    result = run(call._replace(inputs=inputs))
    if call.accumulate_grad:
        return result
    return tuple(g.float() if original and g is not None else g for g, original in zip(result, originals, strict=True))


@leave_uncompiled
def _register_hook(register: Callable[..., Any], tensor: Tensor, hook: Callable[[Tensor], Tensor | None]) -> Any:
    original = original_of(tensor)
    if original is None:
        is_lowered = tensor.dtype in HALF and (current.scope is not None or peek(tensor).narrow is not None)
        return register(tensor, keeping_dtype(hook) if is_lowered else hook)

    def in_fp32(grad: Tensor | None) -> Tensor | None:
        if grad is None:
            return hook(grad)  # type: ignore[arg-type]
        wide = grad.float()
        changed = hook(wide)
        return (wide if changed is None else changed).to(grad.dtype)

    return autograd.hook_edge(original.node, original.output_nr, in_fp32)


def keeping_dtype(hook: Callable[[Tensor], Tensor | None]) -> Callable[[Tensor], Tensor | None]:
    """A hook that multiplies by an fp32 mask returns fp32, which PyTorch refuses for a 16-bit gradient."""

    @leave_uncompiled
    @functools.wraps(hook, updated=())
    def cast_back(grad: Tensor) -> Tensor | None:
        changed = hook(grad)
        return changed if changed is None or grad is None else changed.to(grad.dtype)

    return cast_back


@leave_uncompiled
def _retain_grad(retain: Callable[[Tensor], None], tensor: Tensor) -> None:
    is_new = tensor.grad_fn is not None and not tensor.retains_grad
    retain(tensor)
    if not is_new:
        return
    original = original_of(tensor)
    node: Node = tensor.grad_fn if original is None else original.node
    reference = weakref.ref(tensor)
    node.metadata.setdefault(_RETAINED, []).append(reference)
    if original is None:
        return
    # PyTorch adds the copy's own share to `.grad` first. The whole then takes its place.
    before_share: list[Tensor | None] = []

    def note(share: Tensor | None) -> None:
        before_share[:] = [getattr(reference(), "grad", None)]

    def add(whole: Tensor | None) -> None:
        holder = reference()
        if holder is not None and whole is not None:
            earlier = before_share.pop() if before_share else holder.grad
            holder.grad = whole.float() if earlier is None else earlier + whole

    autograd.hook_edge(tensor.grad_fn, 0, note)
    autograd.hook_edge(original.node, original.output_nr, add, is_last=True)


def install() -> None:
    hooks.around_method(Tensor, "register_hook", _register_hook)
    hooks.around_method(Tensor, "retain_grad", _retain_grad)
