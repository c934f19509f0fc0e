"""Telling the parts of an activation function from a probability or a loss.

A probability needs fp32: bf16 rounds it to 1 from a logit of about 6, and `log(1 - p)` is then infinite. A gate, as in
`x * torch.sigmoid(x)`, needs no more bits than its activation, and fp32 would double what backward keeps of it.
Only the line that calls the sigmoid shows which it is. In doubt it is a probability.

Likewise a power is fp32, as a loss or a variance needs, unless it is a term of a polynomial inside a `tanh`, as in
GELU's approximation. There fp32 would spread to every later step of the function.
"""

import dis
import functools
import inspect
import itertools
from types import CodeType, FrameType

from torch import Tensor, nn

from mezzo._torch.modules import CONVOLUTION, child_table
from mezzo.kernels.operands import HALF

_PLUMBING = ("torch.", "mezzo.engine.", "mezzo.tools.", "mezzo._torch.")

Span = tuple[tuple[int, int], tuple[int, int]]
Step = tuple[dis.Instruction, Span]


def is_gate() -> bool:
    """Whether the call that is running is multiplied at once by a 16-bit variable, or by a layer's result."""
    frame = _caller()
    names = () if frame is None else _other_factor(frame.f_code, frame.f_lasti)
    if frame is None or not names:
        return False
    value = frame.f_locals.get(names[0])
    if len(names) == 1:
        return isinstance(value, Tensor) and value.dtype in HALF
    return isinstance(value, nn.Module) and isinstance(child_table(value).get(names[1]), (nn.Linear, CONVOLUTION))


def is_term_of_activation() -> bool:
    """Whether the call that is running is a term of a sum, which is the argument of a `tanh`."""
    frame = _caller()
    return frame is not None and _is_term_in_tanh(frame.f_code, frame.f_lasti)


def _caller() -> FrameType | None:
    frame = inspect.currentframe()
    while frame is not None and str(frame.f_globals.get("__name__")).startswith(_PLUMBING):
        frame = frame.f_back
    return frame


@functools.lru_cache(maxsize=1024)
def _is_term_in_tanh(code: CodeType, offset: int) -> bool:
    _, steps, around = _expression(code, offset)
    arithmetic = list(itertools.takewhile(lambda found: found[0].opname == "BINARY_OP", around))
    if len(arithmetic) == len(around) or "+" not in [step.argrepr for step, _ in arithmetic]:
        return False
    argument = arithmetic[-1][1]
    call = around[len(arithmetic)][1]
    rest = [
        step for step, span in steps if _encloses(call, span) and not (span == argument or _encloses(argument, span))
    ]
    return [step.argval for step in rest if step.opname.startswith("LOAD_")][-1:] == ["tanh"]


def _expression(code: CodeType, offset: int) -> tuple[Span | None, list[Step], list[Step]]:
    """The span of the call at `offset`, all of the code's steps, and the later ones around the call, inmost first."""
    call = _span(dis.Positions(*next(itertools.islice(code.co_positions(), offset // 2, None))))
    steps = [(step, span) for step in dis.get_instructions(code) if (span := _span(step.positions))]
    around = [(step, span) for step, span in steps if step.offset > offset and call and _encloses(span, call)]
    return call, steps, around


@functools.lru_cache(maxsize=1024)
def _other_factor(code: CodeType, offset: int) -> tuple[str, ...]:
    """For a call that is a factor: `("x",)` if the other is `x`, and `("self", "up")` if it is `self.up(...)`."""
    call, steps, around = _expression(code, offset)
    if not (call and around) or around[0][0].opname != "BINARY_OP" or around[0][0].argrepr != "*":
        return ()
    product = around[0][1]
    other = [step for step, span in steps if _encloses(product, span) and span != call and not _encloses(call, span)]
    match [step.opname for step in other]:
        case [load] if load.startswith("LOAD_FAST"):
            return (other[0].argrepr.partition(",")[0],)  # Some releases load two variables in one step.
        case [load, "LOAD_METHOD" | "LOAD_ATTR", *inner, "CALL"] if (
            load.startswith("LOAD_FAST") and "CALL" not in inner
        ):
            return other[0].argval, other[1].argval
    return ()


def _span(positions: dis.Positions | None) -> Span | None:
    match positions:
        case (int(first), int(last), int(start), int(end)):
            return (first, start), (last, end)
    return None


def _encloses(outer: Span, inner: Span) -> bool:
    return outer != inner and outer[0] <= inner[0] and inner[1] <= outer[1]
