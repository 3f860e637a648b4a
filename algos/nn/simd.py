"""A Numba type for SIMD vectors of sixteen float32 values.

Vectors support elementwise `+ - * /` and comparisons, with each other or with scalars. One vector
fills an AVX-512 register; on other processors LLVM splits it over several. The only deviation from
strict floating-point arithmetic is the fused multiply-add.

Callers need only the public functions' docstrings. The rest maps operations to LLVM instructions.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANES = 16
LLVM_VECTOR = ir.VectorType(ir.FloatType(), LANES)

Vector = Any
"""For annotations. Vectors exist only inside compiled code."""


def round_up(count: int, multiple: int = LANES) -> int:
    """Round `count` up to a multiple of `multiple`."""
    return math.ceil(count / multiple) * multiple


def create_aligned_zeros(*shape: int) -> np.ndarray:
    """Return float32 zeros that start on a cache line, so that no vector spans two lines."""
    size = math.prod(shape)
    memory = np.zeros(size + LANES, np.float32)
    offset = -(memory.ctypes.data // memory.itemsize) % LANES
    return memory[offset : offset + size].reshape(shape)


class VectorType(types.Type):
    """The Numba type of LANES floats, or of the LANES booleans that a comparison returns."""

    def __init__(self, name: str, llvm_type: ir.VectorType) -> None:
        super().__init__(name)
        self.llvm_type = llvm_type


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: VectorType) -> None:
        super().__init__(manager, numba_type, numba_type.llvm_type)


vector = VectorType("Float32Vector", LLVM_VECTOR)
mask = VectorType("BooleanVector", ir.VectorType(ir.IntType(1), LANES))


def emit_shuffle(builder: ir.IRBuilder, a: Any, b: Any, lanes: list[int]) -> Any:
    """Emit a vector of the `lanes` of `a` and `b`, indexed as if the two were concatenated."""
    return builder.shuffle_vector(a, b, ir.VectorType(ir.IntType(32), len(lanes))(lanes))


def emit_broadcast(builder: ir.IRBuilder, number: Any) -> Any:
    """Emit a vector with the float32 `number` in every lane."""
    first = builder.insert_element(LLVM_VECTOR(None), number, ir.IntType(32)(0))
    return emit_shuffle(builder, first, first, [0] * LANES)


def emit_llvm_call(builder: ir.IRBuilder, name: str, *operands: Any) -> Any:
    """Emit a call to the LLVM intrinsic `name`, whose operands and result are vectors."""
    signature = ir.FunctionType(LLVM_VECTOR, [LLVM_VECTOR] * len(operands))
    symbol = f"llvm.{name}.v{LANES}f32"
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, symbol), operands)


def emit_address(
    context: Any, builder: ir.IRBuilder, array_type: Any, array: Any, index: Any
) -> Any:
    """Emit the address of `array[index]`."""
    fields = context.make_array(array_type)(context, builder, array)
    return cgutils.get_item_pointer(context, builder, array_type, fields, index)


def _lower_elementwise(emit: Callable[..., Any]) -> Callable[..., Any]:
    """Return a lowering that calls `emit(builder, *vectors)`, with scalars broadcast to vectors."""

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
        operands = []
        for value, numba_type in zip(values, signature.args, strict=True):
            if not isinstance(numba_type, VectorType):
                value = emit_broadcast(
                    builder, context.cast(builder, value, numba_type, types.float32)
                )
            operands.append(value)
        return emit(builder, *operands)

    return lower


def _define_operator(functions: list[Any], result: VectorType, emit: Callable[..., Any]) -> None:
    def make_typer(context: Any) -> Any:
        return lambda a, b: result if vector in (a, b) else None

    for function in functions:
        type_callable(function)(make_typer)
        lower_builtin(function, VectorType, types.Any)(_lower_elementwise(emit))
        lower_builtin(function, types.Number, VectorType)(_lower_elementwise(emit))


def _create_arithmetic_emitter(instruction: str) -> Callable[..., Any]:
    return lambda builder, a, b: getattr(builder, instruction)(a, b, flags=["contract"])


def _create_comparison_emitter(symbol: str) -> Callable[..., Any]:
    return lambda builder, a, b: builder.fcmp_ordered(symbol, a, b)


_define_operator([operator.add, operator.iadd], vector, _create_arithmetic_emitter("fadd"))
_define_operator([operator.sub, operator.isub], vector, _create_arithmetic_emitter("fsub"))
_define_operator([operator.mul], vector, _create_arithmetic_emitter("fmul"))
_define_operator([operator.truediv], vector, _create_arithmetic_emitter("fdiv"))
_define_operator([operator.lt], mask, _create_comparison_emitter("<"))
_define_operator([operator.gt], mask, _create_comparison_emitter(">"))
_define_operator([operator.eq], mask, _create_comparison_emitter("=="))


def _define_unary_function(name: str) -> Any:
    lower = _lower_elementwise(lambda builder, a: emit_llvm_call(builder, name, a))
    return intrinsic(lambda _, a: (vector(a), lower))


def _define_extremum(symbol: str) -> Any:
    """Define the minimum ("<") or maximum (">") of `a` and `b`, which is NaN where `a` is."""

    def emit(builder: ir.IRBuilder, a: Any, b: Any) -> Any:
        return builder.select(builder.fcmp_ordered(symbol, b, a), b, a)

    return intrinsic(lambda _, a, b: (vector(a, b), _lower_elementwise(emit)))


absolute, exp, log, sqrt = (
    _define_unary_function("fabs"),
    _define_unary_function("exp"),
    _define_unary_function("log"),
    _define_unary_function("sqrt"),
)
minimum, maximum = _define_extremum("<"), _define_extremum(">")


@intrinsic
def full(_: Any, number: Any) -> Any:
    """Return a vector with `number` in every lane."""
    return vector(number), _lower_elementwise(lambda builder, filled: filled)


@intrinsic
def where(_: Any, condition: Any, a: Any, b: Any) -> Any:
    """Return `a` in the lanes where `condition` is true, and `b` in the others."""
    return vector(condition, a, b), _lower_elementwise(ir.IRBuilder.select)


def _emit_first_lanes_mask(builder: ir.IRBuilder, count: Any) -> Any:
    return builder.fcmp_ordered("<", LLVM_VECTOR([float(lane) for lane in range(LANES)]), count)


@intrinsic
def keep_first_lanes(_: Any, a: Any, count: Any) -> Any:
    """Return the first `count` lanes of `a`, and zero in the others."""

    def emit(builder: ir.IRBuilder, a: Any, count: Any) -> Any:
        return builder.select(_emit_first_lanes_mask(builder, count), a, LLVM_VECTOR(None))

    return vector(a, count), _lower_elementwise(emit)


@intrinsic
def clamp(_: Any, a: Any, limit: Any) -> Any:
    """Clamp `a` to ±`limit`. Bits are compared as integers, so NaN also becomes ±`limit`."""

    def emit(builder: ir.IRBuilder, a: Any, limit: Any) -> Any:
        integers = ir.VectorType(ir.IntType(32), LANES)
        bits, high, low = (builder.bitcast(x, integers) for x in (a, limit, builder.fneg(limit)))
        # A float's bits grow with its size. As signed integers, negative floats lie below `high`,
        # and as unsigned ones, positive floats lie below `low`.
        bits = builder.select(builder.icmp_signed("<", bits, high), bits, high)
        bits = builder.select(builder.icmp_unsigned("<", bits, low), bits, low)
        return builder.bitcast(bits, LLVM_VECTOR)

    return vector(a, limit), _lower_elementwise(emit)


@intrinsic
def sum_lanes(_: Any, a: Any) -> Any:
    """Sum the lanes, in the same order on every processor."""

    def emit(builder: ir.IRBuilder, a: Any) -> Any:
        for half in (8, 4, 2, 1):
            lower = emit_shuffle(builder, a, a, list(range(half)))
            upper = emit_shuffle(builder, a, a, list(range(half, 2 * half)))
            a = builder.fadd(lower, upper)
        return builder.extract_element(a, ir.IntType(32)(0))

    return types.float32(a), _lower_elementwise(emit)


@intrinsic
def find_nonzero_lanes(_: Any, a: Any) -> Any:
    """Return an int64 whose bit i is set if lane i of `a` is not zero."""

    def emit(builder: ir.IRBuilder, a: Any) -> Any:
        is_nonzero = builder.fcmp_unordered("!=", a, LLVM_VECTOR(None))
        return builder.zext(builder.bitcast(is_nonzero, ir.IntType(LANES)), ir.IntType(64))

    return types.int64(a), _lower_elementwise(emit)


def _emit_vector_address(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
    index = [values[1]]
    if isinstance(signature.args[1], types.BaseTuple):
        index = cgutils.unpack_tuple(builder, values[1])
    address = emit_address(context, builder, signature.args[0], values[0], index)
    return builder.bitcast(address, LLVM_VECTOR.as_pointer())


@intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    """Load LANES values from `array[index]` along the last axis, without a bounds check."""

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
        return builder.load(_emit_vector_address(context, builder, signature, values), align=4)

    return vector(array, index), lower


@intrinsic
def load_first_lanes(_: Any, array: Any, index: Any, count: Any) -> Any:
    """Load like `load`, but read at most `count` values. The other lanes are zero."""

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
        count = context.cast(builder, values[2], signature.args[2], types.float32)
        operands = [
            _emit_vector_address(context, builder, signature, values),
            ir.IntType(32)(4),  # the alignment
            _emit_first_lanes_mask(builder, emit_broadcast(builder, count)),
            LLVM_VECTOR(None),
        ]
        function_type = ir.FunctionType(LLVM_VECTOR, [operand.type for operand in operands])
        symbol = f"llvm.masked.load.v{LANES}f32.p0"
        function = cgutils.get_or_insert_function(builder.module, function_type, symbol)
        return builder.call(function, operands)

    return vector(array, index, count), lower


@intrinsic
def store(_: Any, array: Any, index: Any, value: Any) -> Any:
    """Store the vector `value` where `load(array, index)` reads."""

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        builder.store(values[2], _emit_vector_address(context, builder, signature, values), align=4)

    return types.void(array, index, vector), lower
