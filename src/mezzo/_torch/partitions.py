"""The two graphs into which AOTAutograd splits a compiled function, and what passes from one to the other."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from mezzo._torch.hooks import unsupported


@dataclasses.dataclass
class Partition:
    forward: GraphModule
    backward: GraphModule
    saved: dict[Node, Node]
    """Each tensor that forward saves, and the input of backward that takes it."""
    data: list[Node]
    """The tensors among forward's inputs, less weights and buffers."""
    result_count: int

    def save_instead(self, node: Node, parts: Sequence[Node]) -> list[Node]:
        """Have forward save `parts` in place of `node`. Returns their inputs in backward, beside the one to erase."""
        output = self.forward.graph.output_node()
        outputs = list(output.args[0])  # type: ignore[arg-type]
        place = outputs.index(node, self.result_count)
        outputs[place : place + 1] = parts
        output.args = (tuple(outputs),)
        with self.backward.graph.inserting_before(self.saved[node]):
            inputs = [self.backward.graph.placeholder(f"{node.name}_part_{index}") for index in range(len(parts))]
        for taken, part in zip(inputs, parts, strict=True):
            taken.meta["val"] = part.meta["val"]
        return inputs


@functools.cache
def after_partition(rewrite: Callable[[Partition], None]) -> None:
    """Have it change each pair of graphs before they are compiled. This is where PyTorch inlines saved-tensor hooks."""
    from torch._functorch._aot_autograd import graph_compile

    inline = getattr(graph_compile, "maybe_inline_graph_saved_tensors_hooks", None)
    if inline is None:
        raise unsupported("what a compiled graph saves for backward")

    def inline_and_rewrite(forward: GraphModule, backward: GraphModule, count: int, meta: Any, *others: Any) -> None:
        inline(forward, backward, count, meta, *others)
        taken = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
        outputs: Any = forward.graph.output_node().args[0]
        saved = {node: taken[node.name] for node in outputs[count:] if _is_tensor(node) and node.name in taken}
        inputs = enumerate(forward.graph.find_nodes(op="placeholder"))
        data = [node for place, node in inputs if _is_tensor(node) and place not in meta.static_input_indices]
        rewrite(Partition(forward, backward, saved, data, count))
        forward.recompile()
        backward.recompile()

    graph_compile.maybe_inline_graph_saved_tensors_hooks = inline_and_rewrite  # type: ignore[assignment]


def _is_tensor(node: Any) -> bool:
    return isinstance(node, Node) and isinstance(node.meta.get("val"), Tensor)


def call_before(place: Node, op: Callable[..., Any], *args: Any) -> Node:
    """Add a node, with the fake result that a compiler expects."""
    with place.graph.inserting_before(place):
        node = place.graph.call_function(op, args)
    values = torch.fx.map_arg(args, lambda operand: operand.meta["val"])
    with torch._guards.detect_fake_mode(values):  # type: ignore[union-attr]
        node.meta["val"] = op(*values)
    return node


def source_op(node: Node) -> Any:
    """The op that the node is a part of, from before the compiler broke that up."""
    return node.meta.get("original_aten", node.target)


def autograd_number(node: Node) -> int:
    """That of the last autograd node that had been made when this one was traced."""
    return int(node.meta.get("seq_nr", -1))


def is_checkpointed(node: Node) -> bool:
    return "ac_graph_id" in node.meta and "RECOMPUTE" in str(node.meta.get("recompute"))


def gradient_inputs(backward: GraphModule) -> list[Node]:
    return [node for node in backward.graph.find_nodes(op="placeholder") if node.name.startswith("tangents")]


def hint(size: Any) -> int | None:
    """What a size was as the graph was traced, read without narrowing the graph to it. None if it depends on values."""
    return size if isinstance(size, int) else size.node.hint
