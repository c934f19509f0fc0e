"""`assert x.dtype == dtype` inside a model tests the script's own casts, which a policy has overridden.

So it is let pass, unless it expects the policy's dtype: a check that the precision took hold must be able to fail.
The bytecode is read, and not the source, since models that are pickled with their code have none.
"""

import dis
import functools
from types import CodeType

import torch

from mezzo._torch.autograd import is_in_backward
from mezzo.kernels.operands import HALF
from mezzo.tools.run.changes import caller, is_insider
from mezzo.tools.run.state import Run

_CHOSEN_BY_POLICY = (torch.float32, *HALF)
_IDLE = ("EXTENDED_ARG", "NOP", "NOT_TAKEN", "TO_BOOL")


class _AnyFormat:
    """Equals its own dtype, and each that the policy has overridden. It lives for one comparison."""

    def __init__(self, run: Run, dtype: torch.dtype) -> None:
        self._run = run
        self.dtype = dtype

    def __eq__(self, other: object) -> bool:
        other = other.dtype if isinstance(other, _AnyFormat) else other
        is_overridden = other in _CHOSEN_BY_POLICY and self._run.policy and other is not self._run.policy.compute
        if is_overridden and other is not self.dtype:
            self._run.changes.note("an assertion about a dtype was let pass")
        return bool(is_overridden) or other is self.dtype

    def __hash__(self) -> int:
        return hash(self.dtype)


def reported(run: Run, dtype: torch.dtype) -> object:
    if run.overriding is None or dtype not in _CHOSEN_BY_POLICY or torch.compiler.is_compiling():
        return dtype
    if not (run.position.in_model or is_in_backward()):
        return dtype
    frame = caller()
    return dtype if is_insider(frame) or frame.f_lasti not in _asserted(frame.f_code) else _AnyFormat(run, dtype)


@functools.lru_cache(maxsize=4096)
def _asserted(code: CodeType) -> frozenset[int]:
    """The offsets at which a `.dtype` is read only for an `==` or an `in` whose failure fails an assertion."""
    steps = list(dis.get_instructions(code))
    failures = {step.offset for step in steps if "ASSERTION" in step.opname or step.argrepr == "AssertionError"}
    steps = [step for step in steps if step.opname not in _IDLE]
    reads = [index for index, step in enumerate(steps) if step.opname == "LOAD_ATTR" and step.argval == "dtype"]
    return frozenset(steps[index].offset for index in reads if _fails_if_unequal(steps[index + 1 :], failures))


def _fails_if_unequal(steps: list[dis.Instruction], failures: set[int]) -> bool:
    above = 0  # How many values lie on the stack above the dtype.
    for step, jump, following in zip(steps, steps[1:], steps[2:], strict=False):
        is_equality = step.opname == "COMPARE_OP" and step.argval == "==" and above <= 1
        if is_equality or (step.opname, step.arg, above) == ("CONTAINS_OP", 0, 1):
            if_unequal = jump.argval if jump.opname.endswith("FALSE") else following.offset
            return jump.opname.startswith("POP_JUMP") and if_unequal in failures
        uses_it = above == 0 and step.opname.startswith(("BUILD_", "LOAD_ATTR", "LOAD_METHOD"))
        if uses_it or not step.opname.startswith(("LOAD_", "BUILD_")):
            return False
        above += dis.stack_effect(step.opcode, step.arg)
        if above < 1:
            return False
    return False
