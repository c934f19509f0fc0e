"""Reading autograd's graph, and asking where in a backward pass the caller stands."""

import collections
import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from torch._functorch.pyfunctorch import retrieve_current_functorch_interpreter
from torch.autograd import forward_ad
from torch.autograd.function import BackwardCFunction
from torch.utils.hooks import RemovableHandle

from mezzo._torch.modes import without_modes
from mezzo._torch.tensors import untracked_alias, version

Node = Any
Slot = list[Callable[[], Tensor]]
"""Holds the function that rebuilds a saved tensor, until `release_saved_tensors` empties it."""

_LAYOUT_OPS = ("Clone", "Expand", "Permute", "ReshapeAlias", "T", "Transpose", "UnsafeView", "Unsqueeze", "View")
LAYOUT_NODES = frozenset(f"{op}Backward0" for op in _LAYOUT_OPS)
CAST_NODES = frozenset({"ToCopyBackward0", "_CastBackward"})
DROPOUT_NODES = frozenset({"NativeDropoutBackward0", "MulBackward0"})

_ACCUMULATOR = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]

current_node: Callable[[], Node | None] = torch._C._current_autograd_node
"""The node that autograd is running on this thread, with its hooks."""
is_func_transforming: Callable[[], bool] = torch._C._are_functorch_transforms_active


@dataclasses.dataclass
class Graph:
    """All that a backward pass from some outputs can reach, but for what a custom function builds as it runs."""

    nodes: dict[Node, tuple[tuple[Node | None, int], ...]]
    """Each node, with the edges to those that it feeds. A leaf's node has none."""
    leaves: dict[Node, Tensor]

    def custom_nodes(self) -> list[Node]:
        """Those of an `autograd.Function`."""
        return [node for node in self.nodes if isinstance(node, BackwardCFunction)]

    def functions(self) -> list[type]:
        """The class of each of those."""
        return [node._forward_cls for node in self.custom_nodes()]


def graph_of(outputs: Iterable[Any]) -> Graph:
    """`outputs` are tensors or gradient edges."""
    waiting = [output.grad_fn if isinstance(output, Tensor) else output.node for output in outputs]
    nodes: dict[Node, Any] = {}
    while waiting:
        node = waiting.pop()
        if node is not None and node not in nodes:
            nodes[node] = edges = node.next_functions
            for following, _ in edges:
                waiting.append(following)
    return Graph(nodes, {node: node.variable for node in nodes if type(node) is _ACCUMULATOR})


def nearest_leaf(root: Node, most_nodes: int = 256) -> Tensor | None:
    """The first leaf that a search finds among so many nodes. It tries a node's last operand first."""
    waiting = [root]
    for _ in range(most_nodes):
        node = waiting.pop() if waiting else None
        if type(node) is _ACCUMULATOR:
            return node.variable  # type: ignore[no-any-return, union-attr]
        if node is not None:
            waiting += [following for following, _ in node.next_functions[-4:] if following is not None]
    return None


def gradient_dtype(node: Node, place: int) -> torch.dtype:
    """That of the gradients which a node takes at this place."""
    if type(node) is _ACCUMULATOR:
        return node.variable.dtype  # type: ignore[no-any-return]
    return node._input_metadata[place].dtype  # type: ignore[no-any-return]


def hook_edge(node: Node, place: int, hook: Callable[..., Any], is_last: bool = False) -> RemovableHandle:
    """As `register_hook` on the tensor that is this result of the node, without that tensor."""
    key = f"mezzo.hooks.{place}"
    if key not in node.metadata:
        with without_modes(), torch.enable_grad():  # The node reads no more than the hooks and the place from it.
            stand_in = torch.empty(place + 1, device="cpu", requires_grad=True).unbind()[place]
        stand_in._backward_hooks = node.metadata[key] = collections.OrderedDict()
        node._register_hook_dict(stand_in)
    hooks = node.metadata[key]
    handle = RemovableHandle(hooks)
    hooks[-1 - handle.id if is_last else handle.id] = hook
    for last in [number for number in hooks if number < 0]:
        hooks[last] = hooks.pop(last)
    return handle


def release_saved_tensors(nodes: Iterable[Node]) -> None:
    """Free what a pass with `retain_graph=True` has kept, as one without it would have."""
    for node in nodes:
        for name in _saved_names(node.__class__):
            try:
                saved = getattr(node, name)
            except RuntimeError:  # They have been freed.
                continue
            for tensor in saved if type(saved) is tuple else (saved,):
                # `suppress` would double the time, over a step's thousands of tensors.
                try:
                    if tensor.unpack_hook is _rebuild:
                        tensor.data.clear()
                    elif tensor.unpack_hook is None and tensor.data is not None:
                        tensor.register_hooks(type, _refuse_second_pass)  # `type` keeps nothing, and is no Python call.
                except (RuntimeError, AttributeError):  # It is absent, or has been freed.
                    pass


def may_replace_saved_tensors() -> bool:
    autograd: Any = torch._C._autograd
    return torch.is_grad_enabled() and autograd._saved_tensors_hooks_is_enabled() and not is_func_transforming()


def saved_tensors(node: Node) -> list[Tensor]:
    """Those that it holds as they are. Unpacking the others could start a checkpoint's recomputation."""
    return [saved.data for saved in _raw_saved(node) if isinstance(saved.data, Tensor)]


def _raw_saved(node: Node) -> list[Any]:
    found: list[Any] = []
    for name in _saved_names(node.__class__):
        with suppress(RuntimeError):  # They have been freed.
            saved = getattr(node, name)
            found += saved if type(saved) is tuple else (saved,)
    return [saved for saved in found if saved is not None]


def has_checkpoints(graph: Graph) -> bool:
    """Whether its backward pass recomputes, with either kind of `torch.utils.checkpoint`."""
    makers = [*graph.functions(), *(saved.unpack_hook for node in graph.nodes for saved in _raw_saved(node))]
    return any(getattr(maker, "__module__", None) == "torch.utils.checkpoint" for maker in makers)


def call_with_empty_slots(
    op: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Any, list[tuple[Slot, Tensor]]]:
    """The op's result, and a slot for each tensor that it would have saved. The caller must fill each."""
    slots: list[tuple[Slot, Tensor]] = []

    def pack(tensor: Tensor) -> Slot:
        slots.append(([], tensor))
        return slots[-1][0]

    try:
        with torch.autograd.graph.saved_tensors_hooks(pack, _rebuild):
            return op(*args, **kwargs), slots.copy()
    finally:
        slots.clear()  # The graph holds on to `pack`.


@dataclasses.dataclass(slots=True)
class Kept:
    """A tensor that is kept for backward in another form than the op saved it in. Calling it gives the op's form."""

    restore: Callable[[], Tensor]
    convert: Callable[[Tensor], Tensor] | None
    operand: Tensor | None = None
    """What is kept, with its history, if that is one of the op's operands and no hook has taken it."""

    def __call__(self) -> Tensor:
        return self.restore() if self.convert is None else self.convert(self.restore().detach())


def keep(tensor: Tensor, convert: Callable[[Tensor], Tensor] | None = None, is_operand: bool = False) -> Kept:
    """Save a tensor as autograd would here, through a checkpoint's hooks or any others."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    if hooks is not None:
        pack, unpack = hooks
        with torch.no_grad():
            return Kept(functools.partial(unpack, pack(tensor)), convert)
    # A node that held the tensor itself would never be freed, once that was its result or was written from it.
    restore = functools.partial(_unchanged, tensor.detach(), None if tensor.is_inference() else version(tensor))
    return Kept(restore, convert, untracked_alias(tensor) if is_operand and tensor.grad_fn is not None else None)


def _unchanged(tensor: Tensor, saved_version: int | None) -> Tensor:
    """Autograd skips its own check for tensors that went through a hook."""
    if saved_version is not None and version(tensor) != saved_version:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace "
            f"operation: a {tensor.dtype} operand of shape {list(tensor.shape)}"
        )
    return tensor


def replace_saved_result(node: Node, pack: Callable[[Tensor], Callable[[], Tensor]]) -> None:
    """Have a node keep a function that rebuilds its result, unless hooks have that, or it is freed or overwritten."""
    saved = node._raw_saved_result
    if saved.unpack_hook is None and saved.data is not None and version(saved.data) == 0:
        slot = [pack(saved.data)]
        saved.register_hooks(lambda _: slot, _rebuild)


def kind_of(node: Node) -> str:
    return type(node).__name__


def skip_nodes(node: Node | None, kinds: frozenset[str]) -> Node | None:
    """The first node of another kind, going back along first operands."""
    while type(node).__name__ in kinds:
        node = node.next_functions[0][0]  # type: ignore[union-attr]
    return node


def _rebuild(packed: Slot) -> Tensor:
    return packed[0]() if packed else _refuse_second_pass(None)


@functools.cache
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def _refuse_second_pass(_: None) -> Tensor:
    raise RuntimeError("Trying to backward through the graph a second time. Specify retain_graph=True the first time.")


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work, or a portable graph is recorded."""
    return (
        is_func_transforming()
        or forward_ad._current_level >= 0
        or torch._C._is_tracing()
        or torch.compiler.is_exporting()
    )


def is_finite_throughout(tensors: Sequence[Tensor]) -> bool:
    """Of all that `torch.func` or `is_grads_batched` hides in these tensors: every batch member, and every tangent."""
    functorch = torch._C._functorch
    if not is_func_transforming():
        levels = torch._C._vmapmode_increment_nesting()
        torch._C._vmapmode_decrement_nesting()
        for level in reversed(range(1, levels)):
            tensors = [torch._remove_batch_dim(tensor, level, 1, 0) for tensor in tensors]
        return all(bool(tensor.to_dense().isfinite().all()) for tensor in tensors)
    transform = retrieve_current_functorch_interpreter()
    if transform.key() == functorch.TransformType.Jvp:
        tensors = [part for tensor in tensors for part in forward_ad.unpack_dual(tensor) if part is not None]
    inner = [functorch.get_unwrapped(t) if functorch.maybe_get_level(t) == transform.level() else t for t in tensors]
    with transform.lower():
        return is_finite_throughout(inner)


def nodes_of(tensor: Tensor) -> list[Node]:
    """Its `grad_fn`. Under `torch.func`, it has one for each transform that differentiates."""
    nodes = [tensor.grad_fn]
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
        nodes.append(tensor.grad_fn)
    return [node for node in nodes if node is not None]


def wrap_hooks(leaf: Tensor, wrap: Callable[[Any], Any]) -> None:
    """Put `wrap(hook)` in place of each hook that is on the leaf. Their handles still remove them."""
    hooks: Any = leaf._backward_hooks or {}
    hooks.update({key: wrap(hook) for key, hook in hooks.items()})


def hook_tables(leaf: Tensor) -> tuple[dict[int, Any], dict[int, Any]]:
    """Its hooks from before and from after accumulation, each in the table that autograd reads."""
    before: Any = leaf._backward_hooks
    after: Any = leaf._post_accumulate_grad_hooks
    return before or {}, after or {}


def has_hooks(leaf: Tensor) -> bool:
    return bool(leaf._backward_hooks)


def with_hooks(leaves: dict[Node, Tensor]) -> set[Node]:
    return {node for node, leaf in leaves.items() if leaf._backward_hooks}


has_post_accumulate_hooks: Callable[[Tensor], object] = operator.attrgetter("_post_accumulate_grad_hooks")


sequence_number: Callable[[Node], int] = operator.methodcaller("_sequence_nr")
"""Each thread numbers the nodes that it makes from 0, so nodes from two threads may share a number."""


def latest_sequence_number() -> int:
    """That of the last node which this thread made, or -1."""
    return int(torch._C._autograd._get_sequence_nr()) - 1


@contextmanager
def around_custom_backward(node: Any, hook: Callable[..., Any]) -> Iterator[None]:
    """Have autograd call `hook(backward, *gradients)` at this node."""
    vars(node)["apply"] = functools.partial(hook, node.apply)
    try:
        yield
    finally:
        del vars(node)["apply"]


def custom_backward(node: Any) -> Callable[..., Any]:
    """The function that the user wrote for an `autograd.Function`'s node, as `backward` or as `vjp`."""
    function = node._forward_cls
    written: Callable[..., Any] = function.backward if function.vjp is torch.autograd.Function.vjp else function.vjp
    return written
