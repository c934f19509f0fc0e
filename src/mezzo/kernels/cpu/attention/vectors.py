"""Vectors of 32 lanes as numba values, and the instructions on them.

With AVX-512, `Floats` holds fp32 in two registers, and `Halves` holds bf16 in one. Addresses and strides are integers,
in bytes. An `@instruction` is called from compiled code without its first argument, LLVM's builder.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_jitable, register_model, type_callable

from mezzo.kernels.cpu import halves as generic_halves
from mezzo.kernels.cpu import simd as generic
from mezzo.kernels.cpu.eligibility import multiplies_pairs
from mezzo.kernels.cpu.threads import Kernel

# If not, generic code stands in for the few instructions that only AVX-512 bf16 has.
HAS_UNIT = multiplies_pairs()
LANES = 32
REGISTER_LANES = 16
FLOATS_BYTES = 4 * LANES
HALVES_BYTES = 2 * LANES

I8, I16, I32, I64, F32 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
FLOATS, HALVES, WORDS = (ir.VectorType(element, LANES) for element in (F32, I16, I32))
REGISTER, REGISTER_WORDS = (ir.VectorType(element, REGISTER_LANES) for element in (F32, I32))
VOID = ir.VoidType()

# A value in LLVM's representation while code is emitted, or a vector inside compiled code.
Value = Any
Builder = Any
Function = TypeVar("Function", bound=Callable[..., Any])


class Vector(types.Type):  # type: ignore[misc]
    def __init__(self, representation: Any) -> None:
        self.representation = representation
        super().__init__(f"Vector[{representation.element}]")


class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, vector.representation)


register_model(Vector)(_VectorModel)
Floats, Halves, Words = Vector(FLOATS), Vector(HALVES), Vector(WORDS)
Int, Float, Bool, Void = types.int64, types.float32, types.boolean, types.void


def kernel(task: Callable[[Any, int, int], None]) -> Kernel:
    task.__name__ += "_avx512" if HAS_UNIT else "_generic"  # numba caches by name, and one CPU can run both.
    return Kernel(task)


def compiled(function: Function) -> Function:
    """Make a Python function callable from a kernel."""
    return cast(Function, register_jitable(error_model="numpy", no_cfunc_wrapper=True)(function))


def instruction(result: Any, *parameters: Any) -> Callable[[Callable[..., Value]], Callable[..., Any]]:
    """Make a function that emits LLVM code callable from a kernel, with these numba types."""

    def register(emit: Callable[..., Value]) -> Any:
        @functools.wraps(emit)
        def definition(typing_context: Any, *arguments: Any) -> Any:
            return result(*parameters), lambda context, builder, signature, values: emit(builder, *values)

        return intrinsic(definition)

    return register


def _define_operator(operation: Any, opcode: str) -> None:
    type_callable(operation)(lambda context: lambda a, b: Floats if a == b == Floats else None)
    lower_builtin(operation, Vector, Vector)(
        lambda context, builder, signature, values: getattr(builder, opcode)(*values)
    )


for _operation, _opcode in (
    (operator.add, "fadd"),
    (operator.sub, "fsub"),
    (operator.mul, "fmul"),
):
    _define_operator(_operation, _opcode)


def call(builder: Builder, name: str, result: Any, *arguments: Value) -> Value:
    """Call an LLVM intrinsic. Signatures are those of LLVM 15, which later versions upgrade on reading."""
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def constant(vector_type: Any, value: float) -> Value:
    return vector_type([value] * vector_type.count)


def shuffle(builder: Builder, first: Value, second: Value, lanes: Sequence[int]) -> Value:
    return builder.shuffle_vector(first, second, ir.VectorType(I32, len(lanes))(list(lanes)))


def broadcast(builder: Builder, scalar: Value, lanes: int = LANES) -> Value:
    vector = builder.insert_element(ir.VectorType(scalar.type, lanes)(None), scalar, I32(0))
    return shuffle(builder, vector, vector, [0] * lanes)


def interleave(builder: Builder, first: Value, second: Value) -> Value:
    lanes = first.type.count
    return shuffle(builder, first, second, [lane + side for lane in range(lanes) for side in (0, lanes)])


def split(builder: Builder, vector: Value) -> list[Value]:
    half = vector.type.count // 2
    return [shuffle(builder, vector, vector, range(start, start + half)) for start in (0, half)]


def read(builder: Builder, address: Value, value_type: Any) -> Value:
    return builder.load(builder.inttoptr(address, value_type.as_pointer()), align=1)


def write(builder: Builder, address: Value, value: Value) -> None:
    builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=1)


def _first_lanes(builder: Builder, count: Value) -> Value:
    return builder.icmp_signed("<", WORDS(list(range(LANES))), broadcast(builder, builder.trunc(count, I32)))


def _read_first(builder: Builder, address: Value, count: Value, element: Any) -> Value:
    """Read `count` elements and fill up with zeros. Memory beyond them is not touched."""
    vector = ir.VectorType(element, LANES)
    if not HAS_UNIT:  # AVX2 has no masks for 8 or 16 bits, so LLVM would branch on every lane.
        start, valid = generic.Value(builder, address), generic.Value(builder, count)
        return read(
            builder, generic.readable(start, LANES * element.width // 8, valid * (element.width // 8)).raw, vector
        )
    pointer = builder.inttoptr(address, vector.as_pointer())
    name = f"llvm.masked.load.v{LANES}{element}.p0"
    return call(builder, name, vector, pointer, I32(1), _first_lanes(builder, count), vector(None))


@instruction(Floats, Float)
def splat(builder: Builder, scalar: Value) -> Value:
    return broadcast(builder, scalar)


@instruction(Floats, Int)
def load(builder: Builder, address: Value) -> Value:
    return read(builder, address, FLOATS)


@instruction(Float, Int)
def load_scalar(builder: Builder, address: Value) -> Value:
    return read(builder, address, F32)


@instruction(Floats, Int, Int)
def load_first_floats(builder: Builder, address: Value, count: Value) -> Value:
    return builder.bitcast(_read_first(builder, address, count, I32), FLOATS)


@instruction(Halves, Int, Int)
def load_first_halves(builder: Builder, address: Value, count: Value) -> Value:
    return _read_first(builder, address, count, I16)


@instruction(Floats, Int, Int)
def load_first_flags(builder: Builder, address: Value, count: Value) -> Value:
    """Read booleans as their logarithms: 0 for true and -inf for false."""
    flags = _read_first(builder, address, count, I8)
    is_set = builder.icmp_unsigned("!=", flags, flags.type(None))
    return builder.select(is_set, FLOATS(None), constant(FLOATS, -math.inf))


@instruction(Void, Int, Floats)
def store(builder: Builder, address: Value, floats: Value) -> None:
    write(builder, address, floats)


@instruction(Void, Int, Halves)
def store_halves(builder: Builder, address: Value, halves: Value) -> None:
    write(builder, address, halves)


@instruction(Void, Int, Halves, Int)
def store_first_halves(builder: Builder, address: Value, halves: Value, count: Value) -> None:
    if not HAS_UNIT:
        start, bits, valid = (generic.Value(builder, raw) for raw in (address, halves, count))
        generic.store_first(start, bits, valid * 2)
        return
    pointer = builder.inttoptr(address, HALVES.as_pointer())
    lanes = _first_lanes(builder, count)
    call(builder, f"llvm.masked.store.v{LANES}i16.p0", VOID, halves, pointer, I32(1), lanes)


@instruction(Void, Int, Halves, Halves)
def store_pairs(builder: Builder, address: Value, even: Value, odd: Value) -> None:
    write(builder, address, interleave(builder, even, odd))


@instruction(Halves, Floats)
def narrow(builder: Builder, floats: Value) -> Value:
    """Round to the nearest bf16, ties to even."""
    if not HAS_UNIT:
        return generic_halves.narrow(generic.Value(builder, floats), torch.bfloat16).raw
    low, high = split(builder, floats)
    return call(builder, "llvm.x86.avx512bf16.cvtne2ps2bf16.512", HALVES, high, low)


@instruction(Floats, Halves)
def widen(builder: Builder, halves: Value) -> Value:
    return builder.bitcast(builder.shl(builder.zext(halves, WORDS), constant(WORDS, 16)), FLOATS)


@instruction(Floats, Floats, Floats)
def maximum(builder: Builder, candidate: Value, best: Value) -> Value:
    """The larger of each two lanes. A NaN candidate is passed over."""
    return builder.select(builder.fcmp_ordered(">", candidate, best), candidate, best)


@instruction(Floats, Floats)
def reciprocal_or_zero(builder: Builder, floats: Value) -> Value:
    is_zero = builder.fcmp_ordered("==", floats, FLOATS(None))
    return builder.select(is_zero, floats, builder.fdiv(constant(FLOATS, 1.0), floats))


@instruction(Floats, Floats, Int)
def hide_first(builder: Builder, scores: Value, count: Value) -> Value:
    return builder.select(_first_lanes(builder, count), constant(FLOATS, -math.inf), scores)
