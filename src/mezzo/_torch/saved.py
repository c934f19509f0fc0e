"""The tensors that a node of autograd's graph has saved, and replacing one after the node is made."""

import functools
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from mezzo._torch.autograd import Kept, Node, _rebuild, _saved_names
from mezzo._torch.tensors import version

_OPERATOR = re.compile(r"GeneratedBackwardFor_(\w+?)_default")


class Saved(NamedTuple):
    name: str
    """That of the op's argument or result. In a custom function, its place."""
    tensor: Tensor
    origin: Node | None
    """The node that made it."""
    slot: Any

    def replace(self, rebuild: Callable[[], Tensor]) -> None:
        """Let go of the tensor. Backward calls `rebuild` in its place, and no longer checks its version."""
        if isinstance(self.slot, Kept):
            self.slot.restore = rebuild
            self.slot.operand = None
        else:
            slot = [rebuild]  # The graph holds on to the hook, which must not keep what `release_saved_tensors` frees.
            self.slot.register_hooks(lambda _: slot, _rebuild)


def name_of(node: Node) -> str:
    """Such as "Mul" for `MulBackward0`. mezzo's own begin with "mezzo_", and no other custom function has a name."""
    return _name_of_kind(node.__class__)


@functools.lru_cache(maxsize=1024)
def _name_of_kind(kind: Any) -> str:
    name = re.sub(r"Backward\d*$", "", kind.__name__)
    if not issubclass(kind, BackwardCFunction):
        return name
    operator = _OPERATOR.fullmatch(name)
    if operator:
        return operator[1]
    return f"mezzo_{name.lstrip('_')}" if kind._forward_cls.__module__.startswith("mezzo.") else ""


def saved_by(node: Node) -> Iterator[Saved]:
    """Those that it holds itself, and that backward will accept. Unpacking one under a hook might recompute it."""
    if isinstance(node, BackwardCFunction):
        yield from _saved_by_function(node)
        return
    for raw_name in _saved_names(node.__class__):
        try:
            found = _saved_as(node, raw_name.removeprefix("_raw_saved_"))
        except RuntimeError:  # It has been freed, or changed in place.
            continue
        if found is not None:
            yield found


def _saved_as(node: Node, name: str) -> Saved | None:
    slot = getattr(node, f"_raw_saved_{name}")
    if type(slot) is tuple:
        return None
    if slot.unpack_hook is None:
        tensor = getattr(node, f"_saved_{name}")
        return None if tensor is None else Saved(name, tensor, tensor.grad_fn, slot)
    kept = slot.data[0] if slot.unpack_hook is _rebuild and slot.data else None
    if not isinstance(kept, Kept) or kept.operand is None:
        return None
    return Saved(name, kept.restore(), kept.operand.grad_fn, kept)


def _saved_by_function(node: Any) -> Iterator[Saved]:
    try:
        slots = node._raw_saved_tensors
        if any(slot.unpack_hook is not None for slot in slots):
            return
        # Another's function may be one that drops its tensors once they are read.
        tensors = node.saved_tensors if name_of(node) else [slot.data for slot in slots]
    except RuntimeError:
        return
    for place, tensor in enumerate(tensors):
        if tensor is not None:
            yield Saved(str(place), tensor, tensor.grad_fn, slots[place])


def has_hooks() -> bool:
    """Whether saved-tensor hooks are set here: a checkpoint's, or the user's own."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def result_size(node: Node) -> int:
    return int(torch.Size(node._input_metadata[0].shape).numel())


def exponent(node: Node) -> Any:
    """Of a power's node: a number, or None if it is a tensor."""
    return None if hasattr(type(node), "_raw_saved_exponent") else node._saved_exponent


def version_reader(tensor: Tensor) -> Callable[[], int]:
    """Tells how often a tensor has been written in place, without keeping its memory."""
    alias = tensor.detach()
    torch._C.TensorBase.data.__set__(alias, tensor.new_empty(0))  # type: ignore[attr-defined]
    return functools.partial(version, alias)
