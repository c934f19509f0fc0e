"""Running backward more than once through one graph, with the effects of a single pass.

Each pass starts from the same random state and buffers, since a checkpoint's recomputation draws from the one and
writes to the other. Only the last leaves gradients on tensors that the updater does not own.
"""

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from mezzo._torch import autograd, compiler
from mezzo._torch.autograd import Graph, Node
from mezzo._torch.hooks import BackwardCall
from mezzo._torch.modules import buffer_table
from mezzo._torch.tensors import put_grad, set_grad
from mezzo.engine import backward
from mezzo.engine.core import Engine
from mezzo.engine.output_gradients import retained_in
from mezzo.errors import UsageError
from mezzo.training import gradient_hooks, random_state
from mezzo.training.gradient_hooks import GradientHooks, Hook

_PART_OF = "mezzo.repeat"

_engines: weakref.WeakSet[Engine] = weakref.WeakSet()


def expect(engine: Engine) -> None:
    """Before the forward passes, of this engine's models, whose backward will be repeated."""
    _install()
    _engines.add(engine)


@functools.cache
def _install() -> None:
    compiler.stop_donating_buffers(_will_repeat)
    gradient_hooks.install()


def _will_repeat(inputs: list[Tensor]) -> bool:
    """Whether a graph takes the weights of such a model, or what was computed from them."""
    weights = {weight for engine in _engines for model in engine.models for weight in model.parameters()}
    return not weights.isdisjoint([*inputs, *autograd.graph_of(inputs).leaves.values()])


class Repeat:
    def __init__(self, graph: Graph, parameters: Sequence[Tensor], engine: Engine) -> None:
        if not all(map(compiler.may_retain_graph, graph.functions())):
            raise UsageError(
                "Clipping released gradients runs backward twice, but this model was compiled to overwrite its "
                "activations in backward. Make the updater before the model's first call, or call "
                "torch.compiler.reset() after making it."
            )
        for function in graph.functions():
            compiler.allow_retaining(function)
        self._graph = graph
        self._mark = mark = object()
        self.hooks = GradientHooks(lambda node: node in graph.nodes or node.metadata.get(_PART_OF) is mark)
        self._own = set(parameters)
        self._plain = {parameter: parameter.grad for parameter in parameters if parameter.grad is not None}
        self._device = engine.device
        self._random = random_state.capture(engine.device)
        self._buffers = _Buffers(engine)
        self._has_run = False

    @contextmanager
    def early_pass(self) -> Iterator[None]:
        self._rewind()
        for parameter, plain in self._plain.items():
            set_grad(parameter, plain.clone())
        with self._running(is_last=False):
            yield

    @contextmanager
    def last_pass(self) -> Iterator[None]:
        self._rewind()
        while self._plain:
            set_grad(*self._plain.popitem())
        with self._running(is_last=True):
            yield

    def _rewind(self) -> None:
        if self._has_run:
            random_state.restore(self._random, self._device)
            self._buffers.restore()
        self._has_run = True

    @contextmanager
    def _running(self, is_last: bool) -> Iterator[None]:
        with ExitStack() as undo:

            def on_inner_pass(node: Node, call: BackwardCall) -> None:
                if self.hooks.owns(node):  # Such as a reentrant checkpoint, which has only now built its graph.
                    self.hooks.inner_passes += 1
                    graph = autograd.graph_of(call.outputs)
                    for inner in graph.nodes:
                        inner.metadata[_PART_OF] = self._mark
                    self._meet(graph, undo, is_last)

            for parameter in self._own:
                before, after = autograd.hook_tables(parameter)
                _wrap_hooks(before, self.hooks.on_tensor, undo)
                _wrap_hooks(after, self.hooks.after_accumulation, undo)
            self._meet(self._graph, undo, is_last)
            backward.inner_pass_hooks.append(on_inner_pass)
            undo.callback(backward.inner_pass_hooks.remove, on_inner_pass)
            gradient_hooks.running.append(self.hooks)
            undo.callback(gradient_hooks.running.remove, self.hooks)
            yield

    def _meet(self, graph: Graph, undo: ExitStack, is_last: bool) -> None:
        """See to the tensors that get a gradient, other than the updater's parameters."""
        others = [leaf for leaf in graph.leaves.values() if leaf not in self._own]
        for leaf in others:
            before, after = autograd.hook_tables(leaf)
            _wrap_hooks(before, self.hooks.on_tensor, undo)
            if not is_last:
                _wrap_hooks(after, lambda hook: lambda leaf: None, undo)
        for tensor in () if is_last else [*others, *retained_in(graph)]:
            if tensor is not None:
                # Weakly, or each checkpoint's input would keep its gradient to the end of the pass.
                undo.callback(_put_back, weakref.ref(tensor), tensor.grad)
                put_grad(tensor, None)


def _wrap_hooks(table: dict[int, Any], wrap: Callable[[Hook], Hook], undo: ExitStack) -> None:
    """Their handles still remove them."""
    if table:
        plain = dict(table)
        table.update({key: wrap(hook) for key, hook in plain.items()})
        undo.callback(lambda: table.update({key: hook for key, hook in plain.items() if key in table}))


def _put_back(reference: "weakref.ref[Tensor]", grad: Tensor | None) -> None:
    tensor = reference()
    if tensor is not None:
        set_grad(tensor, grad)


class _Buffers:
    """The running statistics and the counters of an engine's models, as they stand."""

    def __init__(self, engine: Engine) -> None:
        statistics = {buffer.stamp[0] for buffer in engine.statistics.buffers()}
        self._places = [
            (module, name, buffer)
            for module in (_modules_of(engine.models) if statistics else ())
            for name, buffer in buffer_table(module).items()
            if buffer is not None and (id(buffer) in statistics or (buffer.ndim == 0 and not buffer.is_inference()))
        ]
        # Through `.data`, since the graph may hold the buffer. A list of one dtype is copied in one launch.
        self._live: dict[torch.dtype, list[Tensor]] = {}
        for _, _, buffer in self._places:
            self._live.setdefault(buffer.dtype, []).append(buffer.data)
        self._copies = [list(map(torch.empty_like, live)) for live in self._live.values()]
        for copies, live in zip(self._copies, self._live.values(), strict=True):
            torch._foreach_copy_(copies, live)

    def restore(self) -> None:
        for module, name, buffer in self._places:
            buffer_table(module)[name] = buffer
        for copies, live in zip(self._copies, self._live.values(), strict=True):
            torch._foreach_copy_(live, copies)


def _modules_of(models: Iterable[nn.Module]) -> list[nn.Module]:
    return [module for model in models for module in model.modules()]
