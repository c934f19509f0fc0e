"""When, in a backward pass, a parameter's gradient is whole and its weight is no longer needed."""

import collections
import functools
import math
import threading
from collections.abc import Callable, Mapping, Sequence, Set
from contextlib import ExitStack, nullcontext

import torch
from torch import Tensor

from mezzo._torch import autograd, compiler
from mezzo._torch.autograd import Graph
from mezzo._torch.reads import Reads, is_in_users_hook
from mezzo._torch.tensors import has_memory, set_grad, storage_key
from mezzo.engine import gradients
from mezzo.errors import warn


class Arrivals:
    """Hands whole gradients to `take`, in buckets of at least `size` elements, and then frees them.

    `parts` says how many a gradient comes in, if not one. Those of `late` parameters wait for the end of the pass.
    """

    def __init__(
        self,
        parameters: Sequence[Tensor],
        take: Callable[[list[Tensor]], None],
        late: Set[Tensor],
        size: int = 0,
        parts: Mapping[Tensor, int] | None = None,
        reads: "LateReads | None" = None,
    ) -> None:
        self._parameters = parameters
        self._take = take if reads is None else functools.partial(reads.hand_over, take)
        self._reads = reads
        self._late = late
        self._size = size
        self._parts = parts or {}
        self._bucket: dict[Tensor, None] = {}
        self._elements = 0
        # Each device's backward has a thread of its own, and a step hides the other parameters from its optimiser.
        self._turn = threading.RLock()
        self.counts: dict[Tensor, int] = {}
        """The parts that have come."""

    def during(self, run: Callable[[], None]) -> None:
        with ExitStack() as stack:
            stack.callback(gradients.clear, self._parameters)
            for parameter in self._parameters:
                if parameter.requires_grad:
                    stack.enter_context(parameter.register_post_accumulate_grad_hook(self._arrive))
            with nullcontext() if self._reads is None else self._reads.mode:
                run()
            # Also those that only an earlier, plain backward pass has reached.
            for parameter in self._parameters:
                if parameter.grad is not None and parameter not in self._bucket:
                    self.counts.setdefault(parameter, 1)
                    self._add(parameter)
            if self._bucket:
                self._flush()

    def _arrive(self, parameter: Tensor) -> None:
        with self._turn:
            if parameter.grad is not None:
                count = self.counts[parameter] = self.counts.get(parameter, 0) + 1
                if count >= self._parts.get(parameter, 1) and parameter not in self._late:
                    self._add(parameter)

    def _add(self, parameter: Tensor) -> None:
        self._bucket[parameter] = None
        self._elements += parameter.numel()
        if self._elements >= self._size:
            self._flush()

    @torch.no_grad()
    def _flush(self) -> None:
        bucket = list(self._bucket)
        self._bucket = {}
        self._elements = 0
        for parameter in bucket:
            if parameter.grad is not None and parameter.grad.is_sparse:
                set_grad(parameter, parameter.grad.coalesce())  # Repeated rows must add up before they are squared.
        self._take(bucket)
        gradients.clear(bucket)


def needed_late(graph: Graph, parameters: Sequence[Tensor]) -> set[Tensor]:
    """Those that a node reads after their gradient has arrived, as it does if it used `weight.detach()`.

    Nodes run from the last that was made to the first.
    """
    arrives_at: dict[Tensor, float] = {}
    for node, edges in graph.nodes.items():
        for leaf in [graph.leaves[following] for following, _ in edges if following in graph.leaves]:
            arrives_at[leaf] = min(arrives_at.get(leaf, math.inf), autograd.sequence_number(node))
    owners = collections.defaultdict(list)
    for parameter in filter(_is_dense, parameters):
        owners[storage_key(parameter)].append(parameter)
    late = set()
    for node in graph.nodes:
        for saved in filter(_is_dense, autograd.saved_tensors(node)):
            for parameter in owners.get(storage_key(saved), ()):
                is_later = autograd.sequence_number(node) < arrives_at.get(parameter, math.inf)
                if is_later and _starts_in(parameter, saved):
                    late.add(parameter)
    return late


class LateReads:
    """Finds, as a pass runs, what `needed_late` cannot: a checkpoint's graph does not show what it will read."""

    def __init__(self) -> None:
        self.found: set[Tensor] = set()
        self._taken: dict[object, list[Tensor]] = {}
        self.mode = Reads(self._note)

    def hand_over(self, take: Callable[[list[Tensor]], None], bucket: list[Tensor]) -> None:
        with self.mode.paused():
            take(bucket)
            for parameter in filter(_is_dense, bucket):
                self._taken.setdefault(storage_key(parameter), []).append(parameter)

    def _note(self, operand: Tensor) -> None:
        for parameter in self._taken.get(storage_key(operand), ()) if _is_dense(operand) else ():
            if _starts_in(parameter, operand) and not is_in_users_hook():
                self.found.add(parameter)


def _starts_in(parameter: Tensor, alias: Tensor) -> bool:
    """Parameters may lie side by side in one storage."""
    return 0 <= alias.storage_offset() - parameter.storage_offset() < parameter.numel()


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and has_memory(tensor)


def warn_if_compiled_whole(graph: Graph, parameters: Sequence[Tensor]) -> None:
    own = {parameter for parameter in parameters if parameter.requires_grad}
    half = sum(parameter.numel() for parameter in own) / 2
    for node, function in zip(graph.custom_nodes(), graph.functions(), strict=True):
        reached = own.intersection(graph.leaves.get(following) for following, _ in graph.nodes[node])
        if compiler.is_compiled_function(function) and len(reached) > 2 and sum(p.numel() for p in reached) > half:
            warn(
                "A compiled graph makes all its gradients at once, and this one holds most of the model, so "
                "release_gradients=True saves little. Compile each block on its own, with block.compile()."
            )
