"""Casts and factories that take their dtype from another tensor, as `y.to(x.dtype)` does. They only pass it on."""

import ast
import dataclasses
import functools
import linecache
import re
import sys
from collections.abc import Callable
from types import FrameType

from torch import Tensor

from mezzo.kernels.operands import HALF
from mezzo.tools.doctor.record.ops import Op
from mezzo.tools.doctor.record.sites import Site
from mezzo.tools.doctor.record.traces import OriginKind, Trace
from mezzo.tools.script import expressions
from mezzo.tools.script.places import Place


def follow(op: Op, trace: Trace, trace_of: Callable[[Tensor], Trace | None]) -> None:
    """Complete the trace of a new result. Only 16 bits are followed, since fp32 is seldom anyone's choice."""
    for operand in op.read:
        narrowing = operand.trace.narrowing
        if narrowing is not None and (trace.narrowing is None or narrowing[1].time > trace.narrowing[1].time):
            trace.narrowing = narrowing
    origin = trace.origin
    if trace.dtype not in HALF or origin is None:
        return
    if origin.site is op.site and origin.kind in (OriginKind.CAST, OriginKind.MADE):
        lender = _lender_of(op, trace_of)
        source = (lender.dtype, lender.origin) if lender else trace.narrowing if _restores_dtype(op.site) else None
        if source is not None and source[0] is trace.dtype and source[1] is not None:
            trace.origin = origin = dataclasses.replace(origin, lender=source[1].lender or source[1])
    trace.narrowing = trace.dtype, origin


def _lender_of(op: Op, trace_of: Callable[[Tensor], Trace | None]) -> Trace | None:
    """The trace of the tensor whose dtype this op was given, if its line tells."""
    lender = _lender_at(op.site)
    frame = None if lender is None else _frame_at(op.site.places[0])
    if lender is None or frame is None:
        return None
    try:
        value = expressions.value_of(lender, frame)
    except LookupError:
        return None
    return trace_of(value) if isinstance(value, Tensor) else None


@functools.lru_cache(maxsize=4096)
def _restores_dtype(site: Site) -> bool:
    """Whether it casts to a dtype that an earlier line took from a tensor, as after `dtype = x.dtype`."""
    names = [argument.id for argument in _dtype_arguments(site) if isinstance(argument, ast.Name)]
    source = "".join(linecache.getlines(site.places[0].file)) if names else ""
    return any(re.search(rf"^\s*{name} = (?!self\.)\w+\.dtype\b", source, re.MULTILINE) for name in names)


@functools.lru_cache(maxsize=4096)
def _lender_at(site: Site) -> ast.expr | None:
    arguments = _dtype_arguments(site)
    dtypes = [node.value for node in arguments if isinstance(node, ast.Attribute) and node.attr == "dtype"]
    return next(iter(dtypes or arguments), None)


def _dtype_arguments(site: Site) -> list[ast.expr]:
    match expressions.node_at(site.places[0]) if site.places else None:
        case ast.Call(keywords=keywords) if any(keyword.arg == "dtype" for keyword in keywords):
            return [keyword.value for keyword in keywords if keyword.arg == "dtype"]
        case ast.Call(ast.Attribute(attr="to" | "type" | "type_as"), arguments):
            return arguments
    return []


def _frame_at(place: Place) -> FrameType | None:
    frame: FrameType | None = sys._getframe()
    while frame is not None and (frame.f_code.co_filename, frame.f_lineno) != (place.file, place.line):
        frame = frame.f_back
    return frame
