"""`assert x.dtype == dtype` tests the script's own casts, which a policy has overridden. So does `if ...: raise`.

Such a check is let pass, unless it expects the policy's dtype: a check that the precision took hold must be able to
fail. The bytecode is read, and not the source, since models that are pickled with their code have none.
"""

import ast
import dis
import functools
from types import CodeType, FrameType

import torch
from torch import Tensor

from mezzo._torch.autograd import is_in_backward
from mezzo.kernels.operands import HALF
from mezzo.tools.run import methods
from mezzo.tools.run.changes import caller, is_insider
from mezzo.tools.run.state import Run, storage_record
from mezzo.tools.script import expressions
from mezzo.tools.script.places import Owner, Place, owner_of

_CHOSEN_BY_POLICY = frozenset({torch.float32, *HALF})
_IDLE = ("EXTENDED_ARG", "NOP", "NOT_TAKEN", "TO_BOOL")


class _AnyFormat:
    """Equals its own dtype, and each that is let pass. It lives for one comparison."""

    def __init__(self, run: Run, dtype: torch.dtype, passing: frozenset[torch.dtype]) -> None:
        self._run = run
        self._passing = passing
        self.dtype = dtype

    def __eq__(self, other: object) -> bool:
        other = other.dtype if isinstance(other, _AnyFormat) else other
        is_let_pass = isinstance(other, torch.dtype) and other in self._passing and other is not self.dtype
        if is_let_pass:
            self._run.changes.note("an assertion about a dtype was let pass")
        return is_let_pass or other is self.dtype

    def __hash__(self) -> int:
        return hash(self.dtype)


def reported(run: Run, tensor: Tensor, dtype: torch.dtype) -> object:
    if run.overriding is None or torch.compiler.is_compiling() or dtype not in _CHOSEN_BY_POLICY:
        return dtype
    frame = caller()
    comparison = None if is_insider(frame) else _checks(frame.f_code).get(frame.f_lasti)
    if comparison is None:
        return dtype
    overridden = _CHOSEN_BY_POLICY - {run.overriding.compute}
    if run.in_model or is_in_backward():
        passing = overridden
    elif next(methods.running_modules(), None) is not None:  # Its layers have returned fp32 to it.
        passing = _CHOSEN_BY_POLICY if dtype is torch.float32 else overridden
    elif owner_of(frame.f_code.co_filename) is Owner.USER:
        passing = _CHOSEN_BY_POLICY if storage_record(tensor).is_widened else overridden - {torch.float32}
    else:
        return dtype
    answer = _AnyFormat(run, dtype, passing)
    if comparison != "IS_OP":
        return answer
    return next((expected for expected in _dtypes_named(frame) if answer == expected), dtype)


def _dtypes_named(frame: FrameType) -> list[torch.dtype]:
    """What the dtype that this frame reads is compared with. No object can stand in for both under `is`."""
    place = Place.at(frame.f_code, frame.f_lasti)
    read = expressions.node_at(place)
    for node in ast.walk(expressions.statement_at(place) or ast.Pass()):
        if isinstance(node, ast.Compare) and read in (node.left, *node.comparators):
            sides = [side for side in (node.left, *node.comparators) if side is not read]
            named = [value for side in sides for value in expressions.objects_named(side, frame)]
            return [value for value in named if isinstance(value, torch.dtype)]
    return []


@functools.lru_cache(maxsize=4096)
def _checks(code: CodeType) -> dict[int, str]:
    """The offsets at which a `.dtype` is read only for a comparison that raises on a mismatch, and that comparison."""
    steps = list(dis.get_instructions(code))
    failures = _failures(steps)
    steps = [step for step in steps if step.opname not in _IDLE]
    reads = [index for index, step in enumerate(steps) if step.opname == "LOAD_ATTR" and step.argval == "dtype"]
    found = {steps[index].offset: _failing_comparison(steps[index + 1 :], failures) for index in reads}
    return {offset: comparison for offset, comparison in found.items() if comparison is not None}


def _failures(steps: list[dis.Instruction]) -> set[int]:
    """The offsets from which the code runs straight to a `raise`."""
    failures = set()
    raises = False
    for step in reversed(steps):
        leaves = "JUMP" in step.opname or step.opname.startswith(
            ("RETURN_", "RERAISE", "FOR_ITER", "POP_TOP", "STORE_")
        )
        raises = step.opname == "RAISE_VARARGS" or (raises and not leaves)
        if raises or "ASSERTION" in step.opname or step.argrepr == "AssertionError":
            failures.add(step.offset)
    return failures


def _failing_comparison(steps: list[dis.Instruction], failures: set[int]) -> str | None:
    above = 0  # How many values lie on the stack above the dtype.
    for step, jump, following in zip(steps, steps[1:], steps[2:], strict=False):
        is_equality = step.opname == "IS_OP" or (step.opname == "COMPARE_OP" and step.argval in ("==", "!="))
        if (is_equality and above <= 1) or (step.opname, above) == ("CONTAINS_OP", 1):
            is_negated = step.argval in ("!=", 1)
            if_unequal = jump.argval if jump.opname.endswith("FALSE") is not is_negated else following.offset
            return step.opname if jump.opname.startswith("POP_JUMP") and if_unequal in failures else None
        uses_it = above == 0 and step.opname.startswith(("BUILD_", "LOAD_ATTR", "LOAD_METHOD"))
        if uses_it or not step.opname.startswith(("LOAD_", "BUILD_")):
            return None
        above += dis.stack_effect(step.opcode, step.arg)
        if above < 1:
            return None
    return None
