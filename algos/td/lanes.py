"""A Numba type of several float64 lanes, one instance in each, and arithmetic on it.

The functions here are called by name from generated kernels, and only work in compiled code. Each
is a Numba `intrinsic`: a few LLVM instructions, which its `emit` function writes.

Numba's own vectoriser keeps state in memory and gives up on long loop bodies. With an explicit
type, a small rule's whole state stays in SIMD registers from one step to the next.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from ray_experiments.jit import has_avx512

# Two registers of AVX-512 or of AVX2, so that one works while the other waits for a result.
WIDTH = 16 if has_avx512() else 8
_VECTOR = ir.VectorType(ir.DoubleType(), WIDTH)
_ZEROS, _ONES = (ir.Constant(_VECTOR, [value] * WIDTH) for value in (0.0, 1.0))
# Fused multiply-add is the only fast-math flag, so infinities and NaN behave as in NumPy.
_FLAGS = ("contract",)


class LanesType(types.Type):
    """The Numba type. `_LanesModel` maps it to an LLVM vector."""

    def __init__(self) -> None:
        super().__init__(name="Lanes")


lanes = LanesType()


@register_model(LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: LanesType) -> None:
        super().__init__(manager, numba_type, _VECTOR)


def _make_unary(emit: Callable[..., Any], result: Any = lanes) -> Any:
    return intrinsic(lambda _, a: (result(lanes), _make_lowering(emit)))


def _make_binary(emit: Callable[..., Any]) -> Any:
    return intrinsic(lambda _, a, b: (lanes(lanes, lanes), _make_lowering(emit)))


def _make_lowering(emit: Callable[..., Any]) -> Callable[..., Any]:
    """Adapt `emit(builder, *arguments)` to Numba's code generator signature."""
    return lambda context, builder, signature, arguments: emit(builder, *arguments)


def _make_llvm_call(name: str) -> Callable[..., Any]:
    """Return an emitter of calls to the LLVM intrinsic `name`."""

    def emit(builder: ir.IRBuilder, *arguments: Any) -> Any:
        signature = ir.FunctionType(_VECTOR, [_VECTOR] * len(arguments))
        symbol = f"llvm.{name}.v{WIDTH}f64"
        function = cgutils.get_or_insert_function(builder.module, signature, symbol)
        return builder.call(function, arguments)

    return emit


def _make_comparison(operator: str) -> Any:
    """Return a comparison that gives 1.0 or 0.0. Only != holds for NaN."""

    def emit(builder: ir.IRBuilder, a: Any, b: Any) -> Any:
        compare = builder.fcmp_unordered if operator == "!=" else builder.fcmp_ordered
        return builder.select(compare(operator, a, b), _ONES, _ZEROS)

    return _make_binary(emit)


def _make_extremum(operator: str) -> Any:
    """Return an intrinsic that gives a if `a operator b`, and otherwise b. NaN propagates."""

    def emit(builder: ir.IRBuilder, a: Any, b: Any) -> Any:
        unless_nan = builder.select(builder.fcmp_ordered(operator, a, b), a, b)
        return builder.select(builder.fcmp_unordered("uno", a, a), a, unless_nan)

    return _make_binary(emit)


def _emit_sign(builder: ir.IRBuilder, a: Any) -> Any:
    """Emit −1 or 1, or the value itself for 0 and NaN."""
    signed_one = _make_llvm_call("copysign")(builder, _ONES, a)
    return builder.select(builder.fcmp_ordered("!=", a, _ZEROS), signed_one, a)


def _emit_none_finite(builder: ir.IRBuilder, a: Any) -> Any:
    """Emit whether every lane is infinite or NaN: the only values for which a − a is not 0."""
    not_finite = builder.fcmp_unordered("!=", builder.fsub(a, a), _ZEROS)
    mask = ir.IntType(WIDTH)
    return builder.icmp_signed("==", builder.bitcast(not_finite, mask), mask(-1))


add = _make_binary(lambda builder, a, b: builder.fadd(a, b, flags=_FLAGS))
subtract = _make_binary(lambda builder, a, b: builder.fsub(a, b, flags=_FLAGS))
multiply = _make_binary(lambda builder, a, b: builder.fmul(a, b, flags=_FLAGS))
divide = _make_binary(lambda builder, a, b: builder.fdiv(a, b))
power = _make_binary(_make_llvm_call("pow"))
minimum = _make_extremum("<")
maximum = _make_extremum(">")
less = _make_comparison("<")
less_equal = _make_comparison("<=")
equal = _make_comparison("==")
not_equal = _make_comparison("!=")
negative = _make_unary(lambda builder, a: builder.fneg(a))
absolute = _make_unary(_make_llvm_call("fabs"))
sqrt = _make_unary(_make_llvm_call("sqrt"))
exp = _make_unary(_make_llvm_call("exp"))
log = _make_unary(_make_llvm_call("log"))
tanh = _make_unary(_make_llvm_call("tanh"))
sign = _make_unary(_emit_sign)
none_finite = _make_unary(_emit_none_finite, result=types.boolean)


@intrinsic
def where(_: Any, condition: Any, a: Any, b: Any) -> Any:
    """In each lane, select `a` if `condition` is not 0, and otherwise `b`."""

    def emit(builder: ir.IRBuilder, condition: Any, a: Any, b: Any) -> Any:
        return builder.select(builder.fcmp_unordered("!=", condition, _ZEROS), a, b)

    return lanes(lanes, lanes, lanes), _make_lowering(emit)


@intrinsic
def splat(_: Any, value: Any) -> Any:
    """Broadcast `value` to every lane."""

    def emit(builder: ir.IRBuilder, value: Any) -> Any:
        first = builder.insert_element(_ZEROS, value, ir.IntType(32)(0))
        zero_mask = ir.Constant(ir.VectorType(ir.IntType(32), WIDTH), None)
        return builder.shuffle_vector(first, first, zero_mask)

    return lanes(types.float64), _make_lowering(emit)


@intrinsic(prefer_literal=True)
def on_stack(_: Any, length: Any) -> Any:
    """Allocate `length` uninitialised vectors. LLVM moves a short array to registers."""

    def emit(builder: ir.IRBuilder, _: Any) -> Any:
        with builder.goto_entry_block():
            return builder.alloca(_VECTOR, size=length.literal_value)

    return types.CPointer(lanes)(length), _make_lowering(emit)


def _get_row_pointer(builder: ir.IRBuilder, pointer: Any, index: Any) -> Any:
    return builder.gep(builder.bitcast(pointer, _VECTOR.as_pointer()), [index])


@intrinsic
def load(_: Any, pointer: Any, index: Any) -> Any:
    """Read row `index` of a float64 array whose last axis is the lanes."""

    def emit(builder: ir.IRBuilder, pointer: Any, index: Any) -> Any:
        return builder.load(_get_row_pointer(builder, pointer, index), align=8)

    return lanes(pointer, types.intp), _make_lowering(emit)


@intrinsic
def store(_: Any, pointer: Any, index: Any, value: Any) -> Any:
    """Write `value` to the row that `load` reads."""

    def emit(builder: ir.IRBuilder, pointer: Any, index: Any, value: Any) -> None:
        builder.store(value, _get_row_pointer(builder, pointer, index), align=8)

    return types.void(pointer, types.intp, lanes), _make_lowering(emit)


@intrinsic
def align_stack(_: Any) -> Any:
    """Align the stack to 64 bytes, so that no spilled register straddles two cache lines."""

    def emit(builder: ir.IRBuilder) -> None:
        with builder.goto_entry_block():
            slot = builder.alloca(_VECTOR)
        slot.align = 64
        # An empty instruction that uses the slot keeps it from being optimised away.
        builder.asm(ir.FunctionType(ir.VoidType(), [slot.type]), "", "r", [slot], side_effect=True)

    return types.void(), _make_lowering(emit)


@intrinsic
def reload_constants(_: Any) -> Any:
    """Stop LLVM from hoisting loads out of a loop and then spilling each as a whole vector."""

    def emit(builder: ir.IRBuilder) -> None:
        builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)

    return types.void(), _make_lowering(emit)
