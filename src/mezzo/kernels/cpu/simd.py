"""Scalars and vectors whose operators emit LLVM code, with functions named after PyTorch's.

The code is generic, so LLVM fits a vector to whatever registers the CPU has. It has no fast-math flags, so the same
code gives the same bits on every CPU. Integers are signed and wrap, and addresses are 64-bit integers.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from llvmlite import ir

from mezzo import hardware
from mezzo.kernels.cpu import plain_builtins

with plain_builtins():
    from numba.core import cgutils

# The length of most vectors, which LLVM spreads over several registers.
LANES = 32
CACHE_LINE = 64

I1, I8, I16, I32, I64 = map(ir.IntType, (1, 8, 16, 32, 64))
F16 = ir.HalfType()
F32 = ir.FloatType()
Type = Any
# As `torch` names them, for the rules that run on either.
int32 = I32
float32 = F32


def vector_width() -> int:
    """How many fp32 values fit in one of this CPU's registers."""
    return 16 if "avx512_f" in hardware.cpu_features() else 8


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
    """In an operation, Python numbers take the type of the other operand, and scalars are broadcast to its lanes."""

    def __init__(self, builder: Any, raw: Any) -> None:
        self.builder = builder
        self.raw = raw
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
    equals = _comparison("==")

    def __invert__(self) -> "Value":
        return Value(self.builder, self.builder.not_(self.raw))

    def __neg__(self) -> "Value":
        return Value(self.builder, (self.builder.fneg if self.element == F32 else self.builder.neg)(self.raw))

    def constant(self, number: float, element: Type = None) -> "Value":
        """A scalar, of this value's type unless another is given."""
        return Value(self.builder, (element or self.element)(number))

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

    def broadcast(self, lanes: int) -> "Value":
        return Value(self.builder, _broadcast(self, lanes))

    def sum(self) -> "Value":
        """Add up the lanes by halving. Their number is a power of two."""
        if self.lanes is None or self.lanes == 1:
            return Value(self.builder, self.builder.extract_element(self.raw, I32(0)))
        low, high = self.split(2)
        return (low + high).sum()

    def amax(self) -> "Value":
        return _call("llvm.vector.reduce.smax", self.element, self)

    def amin(self) -> "Value":
        return _call("llvm.vector.reduce.smin", self.element, self)


class Variable:
    """A value that changes from one iteration of a loop to the next. LLVM keeps it in a register."""

    def __init__(self, initial: Value) -> None:
        self._builder = initial.builder
        self._slot = cgutils.alloca_once(initial.builder, initial.raw.type)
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
    return [_broadcast(each if isinstance(each, Value) else values[0].constant(each), lanes) for each in operands]


def _broadcast(value: Value, lanes: int | None) -> Any:
    if value.lanes == lanes:
        return value.raw
    vector = value.builder.insert_element(shaped(value.element, lanes)(None), value.raw, I32(0))
    return value.builder.shuffle_vector(vector, vector, shaped(I32, lanes)(None))


def _call(family: str, result: Type, *operands: Value) -> Value:
    aligned = [Value(operands[0].builder, raw) for raw in _align(*operands)]
    return intrinsic(f"{family}.v{aligned[0].lanes}{aligned[0].element.intrinsic_name}", result, *aligned)


def intrinsic(name: str, result: Type, *operands: Value) -> Value:
    """Signatures are those of LLVM 15, which later versions upgrade on reading."""
    builder = operands[0].builder
    arguments = [operand.raw for operand in operands]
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


def floor(vector: Value) -> Value:
    return _call("llvm.floor", vector.raw.type, vector)


def addcmul(vector: Value, first: Value, second: Value) -> Value:
    """`vector + first * second`, rounded once."""
    return _call("llvm.fma", vector.raw.type, first, second, vector)


def halves(words: Value) -> tuple[Value, Value]:
    """The low and the high 16 bits of each 32-bit lane."""
    both = words.view(I16, 2 * LANES)
    return shuffle(both, both, range(0, 2 * LANES, 2)), shuffle(both, both, range(1, 2 * LANES, 2))


def from_halves(low: Value | int, high: Value) -> Value:
    """The fp32 values with these low and high 16 bits."""
    return interleave(low, high).view(F32, LANES)


def interleave(even: Value | int, odd: Value) -> Value:
    lanes = odd.lanes or 1
    return shuffle(even, odd, [lane + side for lane in range(lanes) for side in (0, lanes)])


def shuffle(first: Value | int, second: Value, order: Sequence[int]) -> Value:
    indices = shaped(I32, len(order))(list(order))
    return Value(second.builder, second.builder.shuffle_vector(*_align(first, second), indices))


def transposed(vectors: list[Value]) -> list[Value]:
    """A square whose side is a power of two. Each round of shuffles rotates the bits of (row, column) by one."""
    side = len(vectors)
    half = side // 2
    orders = [[column + row for column in range(start, start + half) for row in (0, side)] for start in (0, half)]
    for _ in range(half.bit_length()):
        vectors = [shuffle(*two, order) for two in zip(vectors[:half], vectors[half:], strict=True) for order in orders]
    return vectors


def zeros(beside: Value, element: Type, lanes: int) -> Value:
    return Value(beside.builder, shaped(element, lanes)(None))


def stack(scalars: Sequence[Value]) -> Value:
    builder = scalars[0].builder
    vector = shaped(scalars[0].element, len(scalars))(None)
    for lane, scalar in enumerate(scalars):
        vector = builder.insert_element(vector, scalar.raw, I32(lane))
    return Value(builder, vector)


def arange(start: Value, lanes: int) -> Value:
    return start + Value(start.builder, shaped(start.element, lanes)(list(range(lanes))))


def pointer(address: Value, target: Type = I8) -> Value:
    """From an integer or another pointer."""
    convert = address.builder.inttoptr if address.element == I64 else address.builder.bitcast
    return Value(address.builder, convert(address.raw, target.as_pointer()))


def load(address: Value, element: Type, lanes: int | None = None, *, aligned: bool = False) -> Value:
    source = pointer(address, shaped(element, lanes))
    return Value(address.builder, address.builder.load(source.raw, align=None if aligned else 1))


def store(address: Value, value: Value, *, aligned: bool = False) -> None:
    address.builder.store(value.raw, pointer(address, value.raw.type).raw, align=None if aligned else 1)


def masked_load(address: Value, element: Type, mask: Value) -> Value:
    """Zeros where the mask is clear, and that memory is not touched."""
    fill = zeros(address, element, mask.lanes or 1)
    operands = (pointer(address, fill.raw.type), address.constant(1, I32), mask, fill)
    return intrinsic(f"llvm.masked.load.v{mask.lanes}{element}.p0", fill.raw.type, *operands)


def masked_store(address: Value, value: Value, mask: Value) -> None:
    operands = (value, pointer(address, value.raw.type), address.constant(1, I32), mask)
    intrinsic(f"llvm.masked.store.v{mask.lanes}{value.element}.p0", ir.VoidType(), *operands)


def atomic_increment(address: Value) -> Value:
    """Add one to an int64 that threads share, and return it. What earlier callers wrote before is then visible."""
    earlier = address.builder.atomic_rmw("add", pointer(address, I64).raw, I64(1), "acq_rel")
    return Value(address.builder, earlier) + 1


def stack_buffer(beside: Value, size: int) -> Value:
    """The address of `size` bytes on the stack."""
    builder = beside.builder
    return Value(builder, builder.ptrtoint(cgutils.alloca_once(builder, ir.ArrayType(I8, size)), I64))


def copy_bytes(target: Value, source: Value, count: Value) -> None:
    cgutils.raw_memcpy(target.builder, pointer(target).raw, pointer(source).raw, count.raw, 1)


def zero_bytes(target: Value, count: Value | int) -> None:
    cgutils.memset(target.builder, pointer(target).raw, count.raw if isinstance(count, Value) else I64(count), 0)


def readable(address: Value, size: int, valid: Value) -> Value:
    """Where to read `size` bytes, if only `valid` exist at `address`. The rest are zeros."""
    padded = stack_buffer(address, size)
    is_short = valid < size
    with rarely(is_short):
        zero_bytes(padded, size)
        copy_bytes(padded, address, maximum(valid, 0))
    return where(is_short, padded, address)


def store_first(address: Value, value: Value, valid: Value) -> None:
    """Write no more than `valid` bytes of a vector of integers."""
    size = (value.lanes or 1) * value.element.width // 8
    padded = stack_buffer(address, size)
    is_short = valid < size
    store(where(is_short, padded, address), value)
    with rarely(is_short):
        copy_bytes(address, padded, maximum(valid, 0))


def prefetch(address: Value, level: int = 1) -> None:
    """Start to read a cache line into this level of the cache. The address need not be valid."""
    # LLVM's options: for reading, with a locality that is 3 for L1 and 2 for L2, of data.
    options = [address.constant(option, I32) for option in (0, 4 - level, 1)]
    intrinsic("llvm.prefetch.p0", ir.VoidType(), pointer(address), *options)


@contextmanager
def loop(start: Value, stop: Value | int, step: int = 1) -> Iterator[Value]:
    """Repeat the code emitted inside, for each index in a range."""
    with cgutils.for_range_slice(start.builder, *_align(start, stop, step)) as (index, _):
        yield Value(start.builder, index)


def when(condition: Value, likely: bool | None = None) -> AbstractContextManager[None]:
    """Run the code emitted inside only if the condition holds."""
    branch: AbstractContextManager[None] = condition.builder.if_then(condition.raw, likely=likely)
    return branch


def rarely(condition: Value) -> AbstractContextManager[None]:
    return when(condition, likely=False)


@contextmanager
def either(condition: Value) -> Iterator[tuple[AbstractContextManager[None], AbstractContextManager[None]]]:
    """Two blocks to emit code in: the first runs if the condition holds, and the second if not."""
    with condition.builder.if_else(condition.raw) as branches:
        yield branches
