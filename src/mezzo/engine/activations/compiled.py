"""Packing what a compiled forward saves, in its graph. Backward decodes each tensor just before its first use.

The compiler has chosen what to save and what to recompute, so a tensor is judged by the ops that it reaches there.
"""

import collections
import math
import operator
import threading
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from mezzo._torch import partitions
from mezzo._torch.partitions import Partition, call_before, hint
from mezzo._torch.tensors import storage_key
from mezzo.engine.activations import table
from mezzo.kernels import int8
from mezzo.kernels.reference.int8 import BLOCK, DTYPES

_PERMUTE = torch.ops.aten.permute.default
_VIEW = torch.ops.aten.view.default


class _Traced(threading.local):
    def __init__(self) -> None:
        self.spans: dict[int, range] = {}


_traced = _Traced()


def pack_later(numbers: range) -> None:
    """Of the autograd nodes, in the graph that is being traced, whose results may be packed."""
    _traced.spans[numbers.start] = numbers
    partitions.after_partition(_rewrite)


def _rewrite(partition: Partition) -> None:
    spans = list(_traced.spans.values())
    _traced.spans.clear()
    from_data = _reached_from(partition.data)
    from_gradients = _reached_from(partitions.gradient_inputs(partition.backward))

    def may_pack(node: Node) -> bool:
        is_own = any(partitions.autograd_number(_origin(node)) in span for span in spans)
        return (
            is_own and node in from_data and _is_activation(node) and _tolerates(partition.saved[node], from_gradients)
        )

    by_storage = collections.defaultdict(list)
    for node in partition.saved if spans else ():
        if node.meta["val"].layout is torch.strided:
            by_storage[storage_key(node.meta["val"])].append(node)
    for nodes in by_storage.values():
        if all(map(may_pack, nodes)):  # One exact view would keep all of the memory.
            for alike in _copies(nodes):
                _pack(partition, alike)


def _reached_from(sources: Iterable[Node]) -> set[Node]:
    found = set()
    waiting = list(sources)
    while waiting:
        node = waiting.pop()
        if node not in found:
            found.add(node)
            waiting += node.users
    return found


def _name(node: Node) -> str:
    return str(getattr(partitions.source_op(node), "__name__", "")).partition(".")[0].removesuffix("_backward")


def _copies_values(node: Node) -> bool:
    if node.target is operator.getitem:
        return _copies_values(node.all_input_nodes[0])
    is_view = getattr(partitions.source_op(node), "is_view", False) and _name(node) != "as_strided"
    return is_view or _name(node) in table.COPYING_OPS


def _origin(node: Node) -> Node:
    while node.all_input_nodes and _copies_values(node):
        node = node.all_input_nodes[0]
    return node


def _size(value: Tensor) -> int:
    return hint(value.numel()) or 0


def _is_activation(node: Node) -> bool:
    value = node.meta["val"]
    if value.dtype not in DTYPES or _size(value) < table.MIN_ELEMENTS or None in map(hint, value.stride()):
        return False
    return _origin(node).op != "placeholder" and _name(_origin(node)) not in table.RELATIVE_OPS


def _tolerates(taken: Node, from_gradients: set[Node]) -> bool:
    """Follow the tensor through all that backward computes from it alone, up to where that meets a gradient."""
    value = taken.meta["val"]
    waiting = [(taken, True)]
    seen = set(waiting)
    for node, keeps_signs in waiting:
        for user in node.users:
            if partitions.is_checkpointed(user) or not _accepts(user, node, value, keeps_signs):
                return False
            following = user, keeps_signs and (_copies_values(user) or _name(user) in table.SIGN_OPS)
            if user not in from_gradients and following not in seen and not _is_size(user):
                seen.add(following)
                waiting.append(following)
    return True


def _is_size(node: Node) -> bool:
    return isinstance(node.meta.get("val"), int | torch.SymInt)


def _accepts(user: Node, operand: Node, saved: Tensor, keeps_signs: bool) -> bool:
    name = _name(user)
    places = [place for place, argument in enumerate(user.args) if argument is operand]
    if name == "attention" or name.startswith("_scaled_dot_product"):
        return operand not in user.args[:3] and _is_value_or_output(user, places)
    if name in table.BY_CHANNEL_OPS:
        return _axes(saved) == sorted(_axes(saved)) and (hint(math.prod(saved.shape[2:])) or 0) >= BLOCK
    if name in table.SIGN_OPS:
        return keeps_signs and (name != "threshold" or _compares_with_zero(user))
    if name == "pow":
        return all(isinstance(other, int | float) and other >= 1 for other in user.args[1:])
    if name == "div":
        return places == [0]
    if name in ("mul", "addcmul"):  # A factor that is broadcast is a statistic or a gate.
        return _size(user.meta["val"]) == _size(operand.meta["val"])
    return name in table.SMOOTH_OPS or _copies_values(user) or _is_size(user)


def _is_value_or_output(attention: Node, places: list[int]) -> bool:
    arguments = getattr(getattr(attention.target, "_schema", None), "arguments", ())
    return bool(arguments and places) and all(arguments[place].name in ("value", "out") for place in places)


def _compares_with_zero(node: Node) -> bool:
    return all(argument == 0 for argument in node.args if isinstance(argument, int | float))


def _axes(value: Tensor) -> list[int]:
    return int8.axes_in_memory([hint(stride) or 0 for stride in value.stride()])


def _copies(nodes: list[Node]) -> list[list[Node]]:
    """These views of one storage, by the copy that they would share. None, if the copies would outgrow the storage."""
    by_place = collections.defaultdict(list)
    for node in nodes:
        value = node.meta["val"]
        is_static = all(isinstance(size, int) for size in (*value.shape, *value.stride(), value.storage_offset()))
        is_dense = is_static and value.permute(_axes(value)).is_contiguous()
        by_place[(value.storage_offset(), value.numel(), value.dtype) if is_dense else node].append(node)
    values = [alike[0].meta["val"] for alike in by_place.values()]
    fits = sum(_size(value) * value.itemsize for value in values) <= (hint(values[0].untyped_storage().nbytes()) or 0)
    return list(by_place.values()) if fits else []


def _pack(partition: Partition, alike: list[Node]) -> None:
    first = alike[0]
    place = first.next
    encoded = call_before(place, int8.encode, call_before(place, _PERMUTE, first, _axes(first.meta["val"])))
    parts = [call_before(place, operator.getitem, encoded, index) for index in range(2)]
    inputs = partition.save_instead(first, parts)
    order = {node: index for index, node in enumerate(partition.backward.graph.nodes)}
    for node in alike:
        if node is not first:
            partition.save_instead(node, [])
        taken = partition.saved[node]
        if taken.users:
            place = min(taken.users, key=order.__getitem__)
            taken.replace_all_uses_with(_decode_before(place, inputs, node.meta["val"], is_reshaped=node is not first))
        partition.backward.graph.erase_node(taken)


def _decode_before(place: Node, parts: list[Node], like: Any, is_reshaped: bool) -> Node:
    axes = _axes(like)
    stored = call_before(place, int8.decode, *parts, like.dtype)
    if is_reshaped:
        stored = call_before(place, _VIEW, stored, [like.shape[axis] for axis in axes])
    return call_before(place, _PERMUTE, stored, int8.inverse_of(axes))
