"""Tensors that a script makes on CUDA, or moves there and back.

On a GPU a move is a copy, and scripts rely on that: a snapshot taken with `.cpu()`, a pinned buffer that is filled
again. A move to where a tensor is gives that tensor, and they rely on that too. So a tensor's memory remembers its
side, and what is computed from it is on the same one. Inside a model all is taken to be on the device, at no cost.
"""

import ast
import functools
from collections.abc import Sequence
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn

from mezzo._torch.autograd import is_in_backward
from mezzo._torch.patch_points import default_device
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
        self.has_cuda_type = False
        """The default tensor type is one of CUDA's."""
        self.keeps_sides = run.device.type == "cpu"
        """The host is the device, so that PyTorch itself would copy nothing."""
        # `x.device` answers with one of these equal objects, so `.to(x.device)` knows the side that it moves to.
        self._reported = {True: run.device, False: torch.device(CPU), None: torch.device(run.device)}

    def device(self, device: Any) -> Any:
        """The device to use in place of the one that was named."""
        if not (self._run.redirects and names_cuda(device)):
            return device
        if not torch.compiler.is_compiling():
            self._has_used_cuda = True
            self._run.changes.note(f"cuda became {self._run.device.type}")
        return self._run.device

    def is_reported(self, device: object) -> bool:
        return any(device is reported for reported in self._reported.values())

    def side(self, tensor: Tensor) -> bool | None:
        """Whether it is on the device. None if no op that was followed made it."""
        side = storage_record(tensor).is_on_device
        if side is False and self._run.has_runtime and self._has_used_cuda:
            return None  # A `Runtime` sees nothing to move.
        if side is not None or not is_plain(tensor):
            return side
        if not (self._has_used_cuda and tensor.untyped_storage().resizable()):  # NumPy's memory is not.
            return False
        is_models = isinstance(tensor, nn.Parameter) or tensor.grad_fn is not None
        return True if is_models or self._run.in_model or is_in_backward() else None

    def side_of_result(self, operands: Sequence[Tensor], device: object = None) -> bool | None:
        """For an op on these operands, which may have been given a `device`."""
        if device is None and operands:
            sides = [self.side(operand) for operand in operands]
            return True if True in sides else None if None in sides else False
        if device is None:
            device = "cuda" if self.has_cuda_type else default_device() or CPU
        if names_cuda(device) or (device is self._run.device and self._has_used_cuda):
            return True
        return False if device is not self._reported[None] and str(device) == "cpu" else None

    def follow(self, results: Sequence[Tensor], operands: Sequence[Tensor], device: object = None) -> None:
        """Note the side of an op's results."""
        new = [record for record in map(storage_record, results) if record.is_on_device is None]
        side = self.side_of_result(operands, device) if new else None
        for record in new:
            record.is_on_device = side

    def move(self, tensor: Tensor, device: Any, options: dict[str, Any]) -> Tensor:
        """`tensor.to(device, **options)`."""
        return self.arrived(tensor.to(self.device(device), **options), tensor, device)

    def arrived(self, moved: Tensor, source: object, device: object) -> Tensor:
        """What PyTorch gave for `source` on `device`, or a copy if a GPU would have made one."""
        if torch.compiler.is_compiling() or not (self.keeps_sides and is_plain(moved)):
            return moved
        wanted = self.side_of_result((), device)
        is_shared = moved is source or storage_record(moved).is_on_device is not None
        if not is_shared and moved.untyped_storage().resizable():
            self.follow([moved], [source] if isinstance(source, Tensor) else (), None if wanted is None else device)
            return moved
        side = self.side(moved)
        if wanted is None or side is wanted:
            return moved
        # The copy of a leaf would be no leaf, and no optimiser would take it.
        is_leaf = moved.requires_grad and moved.is_leaf and torch.is_grad_enabled()
        copy = moved if is_leaf and not side else moved.to(moved.device, copy=True)
        storage_record(copy).is_on_device = wanted
        return copy

    def reported_device(self, tensor: Tensor, device: torch.device) -> torch.device:
        """A tensor's device is told truly, except to a check that would raise for want of CUDA."""
        if device != self._run.device:
            return device
        return torch.device("cuda", 0) if self.is_demanded() else self.device_of(tensor)

    def device_of(self, tensor: Tensor) -> torch.device:
        return self._reported[self.side(tensor)] if self.keeps_sides and tensor.is_cpu else tensor.device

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
