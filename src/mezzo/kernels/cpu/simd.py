"""Scalars and vectors whose operators emit LLVM code, with functions named after PyTorch's.

The code is generic, so LLVM fits a vector to whatever registers the CPU has. It has no fast-math flags, so the same
code gives the same bits on every CPU. Integers are signed and wrap, and addresses are 64-bit integers.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from llvmlite import ir
from numba.core import cgutils

LANES = 32

I8, I16, I32, I64, F32 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
I1, VOID = ir.IntType(1), ir.VoidType()
Type = Any


def _arithmetic(on_integers: str, on_floats: str = "") -> Callable[["Value", "Value | float"], "Value"]:
    def emit(left: "Value", right: "Value | float") -> "Value":
        instruction = getattr(left.builder, on_floats if left.element == F32 else on_integers)
        return Value(left.builder, instruction(*_align(left, right)))

    return emit


def _comparison(symbol: str) -> Callable[["Value", "Value | float"], "Value"]:
    def emit(left: "Value", right: "Value | float") -> "Value":
        compare = left.builder.fcmp_ordered if left.element == F32 else left.builder.icmp_signed
        return Value(left.builder, compare(symbol, *_align(left, right)))

    return emit


class Value:
    """In an operation, Python numbers take the type of the other operand, and scalars spread over its lanes."""

    def __init__(self, builder: Any, raw: Any) -> None:
        self.builder, self.raw = builder, raw
        is_vector = isinstance(raw.type, ir.VectorType)
        self.element: Type = raw.type.element if is_vector else raw.type
        self.lanes: int | None = raw.type.count if is_vector else None

    __add__ = _arithmetic("add", "fadd")
    __sub__ = _arithmetic("sub", "fsub")
    __mul__ = _arithmetic("mul", "fmul")
    __truediv__ = _arithmetic("", "fdiv")
    __floordiv__ = _arithmetic("sdiv")
    __mod__ = _arithmetic("srem")
    __and__ = _arithmetic("and_")
    __or__ = _arithmetic("or_")
    __xor__ = _arithmetic("xor")
    __lshift__ = _arithmetic("shl")
    __rshift__ = _arithmetic("ashr")
    shift_unsigned = _arithmetic("lshr")
    __lt__ = _comparison("<")
    __le__ = _comparison("<=")
    __gt__ = _comparison(">")
    __ge__ = _comparison(">=")

    def __neg__(self) -> "Value":
        return Value(self.builder, (self.builder.fneg if self.element == F32 else self.builder.neg)(self.raw))

    def constant(self, number: float) -> "Value":
        """A scalar of this value's type."""
        return Value(self.builder, self.element(number))

    def isnan(self) -> "Value":
        return Value(self.builder, self.builder.fcmp_unordered("uno", self.raw, self.raw))

    def is_below(self, other: "Value | int") -> "Value":
        """Compare as unsigned integers."""
        return Value(self.builder, self.builder.icmp_unsigned("<", *_align(self, other)))

    def view(self, element: Type, lanes: int | None = None) -> "Value":
        return Value(self.builder, self.builder.bitcast(self.raw, shaped(element, lanes or self.lanes)))

    def to(self, element: Type) -> "Value":
        """Widen an integer with zeros, or keep its low bits."""
        convert = self.builder.trunc if element.width < self.element.width else self.builder.zext
        return Value(self.builder, convert(self.raw, shaped(element, self.lanes)))

    def first(self, count: int) -> "Value":
        return self if count == self.lanes else shuffle(self, self, range(count))

    def split(self, parts: int) -> list["Value"]:
        size = (self.lanes or 1) // parts
        return [shuffle(self, self, range(part * size, (part + 1) * size)) for part in range(parts)]

    def spread(self, lanes: int) -> "Value":
        return Value(self.builder, _spread(self, lanes))

    def sum(self) -> "Value":
        """Add up a power of two of lanes, half to half."""
        if self.lanes is None or self.lanes == 1:
            return Value(self.builder, self.builder.extract_element(self.raw, I32(0)))
        low, high = self.split(2)
        return (low + high).sum()

    def amax(self) -> "Value":
        return _call("llvm.vector.reduce.smax", self.element, self)

    def amin(self) -> "Value":
        return _call("llvm.vector.reduce.smin", self.element, self)


class Variable:
    """A value that changes from one turn of a loop to the next. LLVM keeps it in a register."""

    def __init__(self, initial: Value) -> None:
        self._builder, self._slot = initial.builder, cgutils.alloca_once(initial.builder, initial.raw.type)
        self.set(initial)

    def get(self) -> Value:
        return Value(self._builder, self._builder.load(self._slot))

    def set(self, value: Value) -> None:
        self._builder.store(value.raw, self._slot)


def shaped(element: Type, lanes: int | None) -> Type:
    return element if lanes is None else ir.VectorType(element, lanes)


def _align(*operands: Value | float, lanes: int | None = None) -> list[Any]:
    values = [operand for operand in operands if isinstance(operand, Value)]
    lanes = next((value.lanes for value in values if value.lanes), lanes)
    return [_spread(each if isinstance(each, Value) else values[0].constant(each), lanes) for each in operands]


def _spread(value: Value, lanes: int | None) -> Any:
    if value.lanes == lanes:
        return value.raw
    vector = value.builder.insert_element(shaped(value.element, lanes)(None), value.raw, I32(0))
    return value.builder.shuffle_vector(vector, vector, shaped(I32, lanes)(None))


def _call(family: str, result: Type, *operands: Value) -> Value:
    aligned = [Value(operands[0].builder, raw) for raw in _align(*operands)]
    return intrinsic(f"{family}.v{aligned[0].lanes}{aligned[0].element.intrinsic_name}", result, *aligned)


def intrinsic(name: str, result: Type, *operands: Value) -> Value:
    """Signatures are those of LLVM 15, which later versions upgrade on reading."""
    builder, arguments = operands[0].builder, [operand.raw for operand in operands]
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return Value(builder, builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments))


def where(condition: Value, chosen: Value | float, otherwise: Value | float) -> Value:
    options = _align(chosen, otherwise, lanes=condition.lanes)
    return Value(condition.builder, condition.builder.select(condition.raw, *options))


def maximum(first: Value, second: Value | float) -> Value:
    larger = where(first > second, first, second)
    return where(first.isnan(), first, larger) if first.element == F32 else larger


def minimum(first: Value, second: Value | int) -> Value:
    return where(first < second, first, second)


def sqrt(vector: Value) -> Value:
    return _call("llvm.sqrt", vector.raw.type, vector)


def addcmul(vector: Value, first: Value, second: Value) -> Value:
    """`vector + first * second`, rounded once."""
    return _call("llvm.fma", vector.raw.type, first, second, vector)


def halves(words: Value) -> tuple[Value, Value]:
    """The low and the high 16 bits of each 32-bit lane."""
    both = words.view(I16, 2 * LANES)
    return shuffle(both, both, range(0, 2 * LANES, 2)), shuffle(both, both, range(1, 2 * LANES, 2))


def from_halves(low: Value | int, high: Value) -> Value:
    """The fp32 values with these low and high 16 bits."""
    return shuffle(low, high, [lane + side for lane in range(LANES) for side in (0, LANES)]).view(F32, LANES)


def shuffle(first: Value | int, second: Value, order: Sequence[int]) -> Value:
    indices = shaped(I32, len(order))(list(order))
    return Value(second.builder, second.builder.shuffle_vector(*_align(first, second), indices))


def transposed(vectors: list[Value]) -> list[Value]:
    """A square whose side is a power of two. Each riffle rotates the bits of (line, place) by one."""
    side, half = len(vectors), len(vectors) // 2
    orders = [[place + line for place in range(start, start + half) for line in (0, side)] for start in (0, half)]
    for _ in range(half.bit_length()):
        vectors = [shuffle(*two, order) for two in zip(vectors[:half], vectors[half:], strict=True) for order in orders]
    return vectors


def zeros(beside: Value, element: Type, lanes: int) -> Value:
    return Value(beside.builder, shaped(element, lanes)(None))


def stack(scalars: Sequence[Value]) -> Value:
    builder, vector = scalars[0].builder, shaped(scalars[0].element, len(scalars))(None)
    for lane, scalar in enumerate(scalars):
        vector = builder.insert_element(vector, scalar.raw, I32(lane))
    return Value(builder, vector)


def arange(start: Value, lanes: int) -> Value:
    return start + Value(start.builder, shaped(start.element, lanes)(list(range(lanes))))


def load(address: Value, element: Type, lanes: int | None = None) -> Value:
    pointer = address.builder.inttoptr(address.raw, shaped(element, lanes).as_pointer())
    return Value(address.builder, address.builder.load(pointer, align=1))


def store(address: Value, value: Value) -> None:
    address.builder.store(value.raw, address.builder.inttoptr(address.raw, value.raw.type.as_pointer()), align=1)


def count_up(address: Value) -> Value:
    """Add one to an int64 that threads share, and return it. What earlier counters wrote before is then visible."""
    builder = address.builder
    return (
        Value(builder, builder.atomic_rmw("add", builder.inttoptr(address.raw, I64.as_pointer()), I64(1), "acq_rel"))
        + 1
    )


def stack_buffer(beside: Value, size: int) -> Value:
    """The address of `size` bytes on the stack."""
    builder = beside.builder
    return Value(builder, builder.ptrtoint(cgutils.alloca_once(builder, ir.ArrayType(I8, size)), I64))


def _pointer(address: Value) -> Any:
    return address.builder.inttoptr(address.raw, I8.as_pointer())


def copy_bytes(target: Value, source: Value, count: Value) -> None:
    cgutils.raw_memcpy(target.builder, _pointer(target), _pointer(source), count.raw, 1)


def zero_bytes(target: Value, count: int) -> None:
    cgutils.memset(target.builder, _pointer(target), I64(count), 0)


def readable(address: Value, size: int, valid: Value) -> Value:
    """Where to read `size` bytes, if only `valid` exist at `address`. Zeros fill up the rest."""
    padded, is_short = stack_buffer(address, size), valid < size
    with rarely(is_short):
        zero_bytes(padded, size)
        copy_bytes(padded, address, maximum(valid, 0))
    return where(is_short, padded, address)


def store_first(address: Value, value: Value, valid: Value) -> None:
    """Write no more than `valid` bytes of a vector of integers."""
    size = (value.lanes or 1) * value.element.width // 8
    padded, is_short = stack_buffer(address, size), valid < size
    store(where(is_short, padded, address), value)
    with rarely(is_short):
        copy_bytes(address, padded, maximum(valid, 0))


def prefetch(address: Value) -> None:
    """Start to read a cache line. The address need not be valid."""
    builder, pointer = address.builder, _pointer(address)
    signature = ir.FunctionType(ir.VoidType(), [pointer.type, I32, I32, I32])
    function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
    for_reading, into_every_level, data = I32(0), I32(3), I32(1)
    builder.call(function, [pointer, for_reading, into_every_level, data])


@contextmanager
def loop(start: Value, stop: Value | int, step: int = 1) -> Iterator[Value]:
    """Repeat the code emitted inside, for each index in a range."""
    with cgutils.for_range_slice(start.builder, *_align(start, stop, step)) as (index, _):
        yield Value(start.builder, index)


def rarely(condition: Value) -> AbstractContextManager[None]:
    """Run the code emitted inside only if the condition holds."""
    branch: AbstractContextManager[None] = condition.builder.if_then(condition.raw, likely=False)
    return branch


@contextmanager
def either(condition: Value) -> Iterator[tuple[AbstractContextManager[None], AbstractContextManager[None]]]:
    """Two blocks to emit code in: the first runs if the condition holds, and the second if not."""
    with condition.builder.if_else(condition.raw) as branches:
        yield branches
