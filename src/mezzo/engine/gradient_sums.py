"""Summing in fp32 the gradients of a 16-bit tensor that one graph uses many times.

Autograd adds them up in the tensor's own dtype, where a sum stops growing after a few hundred terms.
"""

import collections
import functools
import itertools
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mezzo._torch import autograd
from mezzo._torch.autograd import Graph, Node
from mezzo.engine.records import NO_RECORD, peek
from mezzo.kernels.operands import HALF

Edge = tuple[Node, int]

# Fewer terms lose about as much as rounding their sum once or twice.
_MANY_USES = 16
# Smaller graphs are soon walked, and two of them could well have one length.
_SHORTEST_REMEMBERED = 128


class Fingerprint(NamedTuple):
    """Nodes are numbered as they are made, so the distance between two passes' roots is the length of a forward."""

    length: int
    owner: object
    """Stands for the leaf that is nearest to the root, which tells one model from another."""
    dtype: torch.dtype


class History:
    """Spares a training loop the walk through its graph, which takes a few percent of a step that Python bounds."""

    def __init__(self) -> None:
        self._latest_root = -1
        self.without_sums: collections.deque[Fingerprint] = collections.deque(maxlen=32)

    def fingerprint(self, outputs: Sequence[Any]) -> Fingerprint | None:
        """Each pass asks once. None if it cannot be told from others."""
        roots = [output.grad_fn for output in outputs if getattr(output, "grad_fn", None) is not None]
        if not roots or autograd.is_in_backward():
            return None
        number = max(map(autograd.sequence_number, roots))
        length = number - self._latest_root
        self._latest_root = number
        leaf = autograd.nearest_leaf(roots[0]) if length >= _SHORTEST_REMEMBERED else None
        if leaf is None:
            return None
        record = peek(leaf)
        return Fingerprint(length, id(leaf) if record is NO_RECORD else weakref.ref(record), leaf.dtype)

    def remember(self, graph: Graph, fingerprint: Fingerprint) -> None:
        """Only if that one forward made the whole graph."""
        numbers = list(map(autograd.sequence_number, graph.nodes.keys() - graph.leaves.keys()))
        if max(numbers) - min(numbers) < fingerprint.length:
            self.without_sums.append(fingerprint)


def long_sums(graph: Graph) -> dict[Edge, int]:
    """The 16-bit tensors that many nodes send a gradient to, and how many do."""
    uses = collections.Counter(itertools.chain.from_iterable(graph.nodes.values()))
    many = {edge: count for edge, count in uses.items() if count >= _MANY_USES and edge[0] is not None}
    return {edge: count for edge, count in many.items() if autograd.gradient_dtype(*edge) in HALF}


def summing_in_fp32(graph: Graph, uses: dict[Edge, int]) -> ExitStack:
    """A context manager for the pass through `graph`."""
    stack = ExitStack()
    sums = {edge: _Sum(count) for edge, count in uses.items()}
    for node, edges in graph.nodes.items() if sums else ():
        places = {place: sums[edge] for place, edge in enumerate(edges) if edge in sums}
        if places:
            stack.enter_context(node.register_hook(functools.partial(_collect, places)))
    for (node, place), total in sums.items():
        stack.enter_context(node.register_prehook(functools.partial(_complete, place, total)))
    return stack


class _Sum:
    """The first gradient goes on its way. The rest are held, and leave as one with the last."""

    def __init__(self, terms: int) -> None:
        self._terms = terms
        self._arrived = 0
        self._has_sent = False
        self.held: Tensor | None = None

    def add(self, grad: Tensor | None) -> Tensor | None:
        """Return what autograd gets in its place."""
        self._arrived += 1
        is_last = self._arrived == self._terms
        is_first = not self._has_sent
        self._has_sent = not is_last and (self._has_sent or grad is not None)
        self._arrived %= self._terms  # The pass may be repeated.
        if grad is None or is_first or grad.is_sparse:
            return grad
        self.held = grad.float() if self.held is None else self.held + grad
        return self.release().to(grad.dtype) if is_last else None

    def release(self) -> Tensor:
        held = self.held
        assert held is not None
        self.held = None
        return held


def _collect(places: dict[int, _Sum], sent: tuple[Any, ...], received: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(places[place].add(grad) if place in places else grad for place, grad in enumerate(sent))


def _complete(place: int, total: _Sum, received: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """For when the last node had no gradient to send, since a hook cannot put one in the place of None."""
    if total.held is None:
        return None
    grad = received[place]
    return (*received[:place], (total.release() + grad).to(grad.dtype), *received[place + 1 :])
