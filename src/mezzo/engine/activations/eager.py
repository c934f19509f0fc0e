"""After each matmul, go back through the nodes that are new in autograd's graph, and pack what they have saved.

A saved-tensor hook would not know which op is saving, and would displace the user's hooks and break `torch.func`.
Here the node is known. What follows a model's last matmul, its loss above all, is never reached.
"""

import functools
import math
import threading
from collections.abc import Callable, Iterator

from torch import Tensor

from mezzo._torch import autograd, saved
from mezzo._torch.autograd import Node
from mezzo._torch.dispatcher import without_autocast
from mezzo._torch.modes import without_function_modes
from mezzo._torch.saved import Saved, name_of
from mezzo._torch.tensors import storage_key
from mezzo.engine.activations import packed
from mezzo.engine.activations.packed import Packed
from mezzo.engine.activations.table import BY_CHANNEL, PACKED, POINTWISE, STEEP
from mezzo.kernels.reference.int8 import BLOCK

_SEEN = "mezzo.activations"


class _Current(threading.local):
    last_foreign = -1
    """The number of the last node that was made under other rules."""


_current = _Current()


def begin() -> None:
    """Leave alone the nodes that exist by now: they are another model's, the loop's, or a layer's kept in fp32."""
    _current.last_foreign = autograd.latest_sequence_number()


def own_nodes() -> range:
    """The numbers of the nodes that have been made since."""
    return range(_current.last_foreign + 1, autograd.latest_sequence_number() + 1)


def pack_up_to(result: Tensor) -> None:
    """Not inside a checkpoint, whose two passes must run the same ops, and whose second's tensors are used at once."""
    if result.grad_fn is None or autograd.is_in_backward() or autograd.is_transformed() or saved.has_hooks():
        return
    with without_function_modes(), without_autocast():
        nodes = _new_nodes(result.grad_fn)
        steep = _feeding_steep_ops(nodes)
        wanted = [pair for node in nodes for pair in _sort_saved(node, node in steep)]
        for each, make in wanted:  # Only now is it known what must stay as it is.
            rebuild = make(each.tensor)
            if rebuild is not None:
                each.replace(rebuild)


def _sort_saved(node: Node, is_steep: bool) -> Iterator[tuple[Saved, Callable[[Tensor], Packed | None]]]:
    """Mark those that stay exact, and give each of the others with what replaces it."""
    found = {each.name: each for each in saved.saved_by(node) if packed.is_large_and_plain(each.tensor)}
    for name, each in found.items():
        if not is_steep and _tolerates(node, each) and _is_activation(each.origin):
            yield each, functools.partial(packed.pack, by_channel=name_of(node) in BY_CHANNEL)
        elif _is_beside_values(node, found, name):
            yield each, packed.cut_out
        elif not packed.replace_dropout_mask(node, each):
            packed.keep_exact(each.tensor)


def _is_beside_values(node: Node, found: dict[str, Saved], name: str) -> bool:
    """Whether these are attention's queries or keys, which one matmul has made together with its values."""
    *others, values = ("0", "1", "2") if name_of(node) == "mezzo_attention" else ("query", "key", "value")
    if name not in others or values not in found or not packed.is_slice(found[name].tensor):
        return False
    return storage_key(found[name].tensor) == storage_key(found[values].tensor)


def _new_nodes(root: Node) -> dict[Node, list[Node | None]]:
    """Each with the nodes of its operands."""
    nodes: dict[Node, list[Node | None]] = {}
    waiting = [root]
    while waiting:
        node = waiting.pop()
        if node is None or autograd.sequence_number(node) <= _current.last_foreign:
            continue
        edges = node.next_functions
        if edges and _SEEN not in node.metadata:
            node.metadata[_SEEN] = True
            nodes[node] = [operand for operand, _ in edges]
            waiting += nodes[node]
    return nodes


def _feeding_steep_ops(nodes: dict[Node, list[Node | None]]) -> set[Node]:
    """In log(a * b), the gradient is `b / (a * b)`, so the product needs its small factors as they were."""
    waiting = []
    for node, operands in nodes.items():
        name = name_of(node)
        if name == "Div":
            waiting += operands[1:]
        elif name in STEEP or (name == "Pow" and not _is_gentle_power(node)):
            waiting += operands
    found = set()
    while waiting:
        node = waiting.pop()
        if node in nodes and node not in found and name_of(node) in POINTWISE:
            found.add(node)
            waiting += nodes[node]
    return found


def _is_gentle_power(node: Node) -> bool:
    exponent = saved.exponent(node)
    return isinstance(exponent, int | float) and exponent >= 2


def _is_activation(origin: Node | None) -> bool:
    """Whether its result is more than a weight that is cast, viewed or scaled. A constant has no node."""
    waiting = [origin]
    seen = set()
    for node in waiting:
        if node is not None and node not in seen and node.next_functions:
            if name_of(node) not in POINTWISE:
                return True
            seen.add(node)
            waiting += [operand for operand, _ in node.next_functions]
    return False


def _tolerates(node: Node, each: Saved) -> bool:
    name = name_of(node)
    if each.name not in PACKED.get(name, ()):
        return False
    if name == "Pow":
        return _is_gentle_power(node)
    if name in ("Mul", "Addcmul"):  # A factor that is broadcast is a statistic or a gate.
        return each.tensor.numel() == saved.result_size(node)
    return name not in BY_CHANNEL or math.prod(each.tensor.shape[2:]) >= BLOCK
