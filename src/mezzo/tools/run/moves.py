"""Tensors that a script makes on CUDA, or moves there and back.

On a GPU a move is a copy, and scripts rely on that: a snapshot taken with `.cpu()`, a pinned buffer that is filled
again. So each tensor's memory remembers which side it was last put on, and a move to the other side copies it.
"""

import ast
import functools
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch
from torch import Tensor

from mezzo.tools.run.changes import caller, is_insider
from mezzo.tools.run.state import Run, is_plain, storage_record
from mezzo.tools.script import expressions
from mezzo.tools.script.places import Place

CPU = torch.device("cpu")


def names_cuda(device: object) -> bool:
    """A bare number is the index of a GPU."""
    if isinstance(device, torch.device):
        return device.type == "cuda"
    return type(device) is int or (isinstance(device, str) and device.startswith("cuda"))


class Moves:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._has_used_cuda = False
        # `x.device` answers with this very object, so `.to(x.device)` can be told from `.to("cpu")`.
        self._reported = torch.device(run.device)

    def device(self, device: Any) -> Any:
        """The device to use in place of the one that was named."""
        if not (self._run.redirects and names_cuda(device)):
            return device
        if not torch.compiler.is_compiling():
            self._has_used_cuda = True
            self._run.changes.note(f"cuda became {self._run.device.type}")
        return self._run.device

    def make(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run a factory that was given a CUDA device."""
        device = self.device(kwargs["device"])
        made = func(*args, **{**kwargs, "device": device})
        if not isinstance(made, Tensor):
            return made
        if func in (torch.as_tensor, torch.asarray):  # These share their argument's memory where they can.
            return self._copied(made, to_device=True)
        storage_record(made).is_on_device = True
        return made

    def move(self, tensor: Tensor, device: Any, options: dict[str, Any]) -> Tensor:
        """`tensor.to(device, **options)`."""
        to_device = self._run.redirects and names_cuda(device)
        moved = tensor.to(self.device(device), **options)
        if torch.compiler.is_compiling():
            return moved
        to_host = self._has_used_cuda and device is not self._reported and str(device) == "cpu"
        if not (to_device or to_host):
            return moved
        if moved is tensor:
            return self._copied(tensor, to_device)
        storage_record(moved).is_on_device = to_device
        return moved

    def _copied(self, tensor: Tensor, to_device: bool) -> Tensor:
        side = storage_record(tensor).is_on_device
        # The copy of a leaf would be no leaf, and no optimiser would take it.
        is_leaf = tensor.requires_grad and tensor.is_leaf and torch.is_grad_enabled()
        if side is to_device or not is_plain(tensor) or (is_leaf and not side):
            return tensor
        copy = tensor.clone()
        storage_record(copy).is_on_device = to_device
        storage_record(copy).is_lean_weight = storage_record(tensor).is_lean_weight
        return copy

    def reported_device(self, device: torch.device) -> torch.device:
        """A tensor's device is told truly, except to a check that would raise for want of CUDA."""
        if device != self._reported:
            return device
        return torch.device("cuda", 0) if self.is_demanded() else self._reported

    def is_demanded(self) -> bool:
        frame = caller()
        if is_insider(frame) or not _demands_cuda(frame.f_code.co_filename, frame.f_code, frame.f_lasti):
            return False
        self._run.changes.note("a check for CUDA was let pass")
        return True


@functools.lru_cache(maxsize=4096)
def _demands_cuda(file: str, code: CodeType, instruction: int) -> bool:
    """Whether this is inside `assert x.is_cuda`, `if not x.is_cuda: raise`, or the like with `x.device`."""
    place = Place.at(code, instruction)
    if "cuda" not in place.source or not place.source.lstrip().startswith(("assert", "if")):
        return False
    read = expressions.node_at(place)
    if not _reads_device(read):  # Such as `isinstance`, whose own code reads the device.
        return False
    match expressions.statement_at(place):
        case ast.Assert(test):
            return _needs_cuda_to_be(True, test, read)
        case ast.If(test, [ast.Raise()]):
            return _needs_cuda_to_be(False, test, read)
    return False


def _needs_cuda_to_be(wanted: bool, test: ast.expr, read: ast.AST | None) -> bool:
    """Whether the clause of `test` that holds `read` comes out as wanted only for a tensor on CUDA."""
    match test:
        case ast.UnaryOp(ast.Not(), operand):
            return _needs_cuda_to_be(not wanted, operand, read)
        case ast.BoolOp(_, clauses):
            return any(_needs_cuda_to_be(wanted, clause, read) for clause in clauses)
    nodes = list(ast.walk(test))
    is_negative = sum(isinstance(node, (ast.Not, ast.NotEq, ast.NotIn)) for node in nodes) % 2 == 1
    return read in nodes and _asks_for_cuda(test) and is_negative is not wanted


def _asks_for_cuda(node: ast.AST) -> bool:
    """How the tensor came about is no part of the question, as in `x.to("cuda").device == y.device`."""
    if isinstance(node, ast.Attribute) and _reads_device(node) and ast.unparse(node) != "torch.device":
        return node.attr == "is_cuda"
    if isinstance(node, ast.Constant):
        return isinstance(node.value, str) and names_cuda(node.value)
    return any(map(_asks_for_cuda, ast.iter_child_nodes(node)))


def _reads_device(node: ast.AST | None) -> bool:
    return isinstance(node, ast.Attribute) and node.attr in ("device", "is_cuda")
