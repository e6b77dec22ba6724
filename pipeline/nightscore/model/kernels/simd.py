"""Sixteen-lane vectors for Numba, as portable LLVM IR.

Lanes are uint32, float32 or float64. Vectors support the usual operators, with a vector or a scalar
on the right. A comparison returns uint32 lanes of all ones or all zeros. LLVM selects the
instructions. Offsets index `array.flat`, and no function checks bounds.
"""

import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.cgutils import alloca_once, get_or_insert_function
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANES = 16

INT8 = ir.IntType(8)
INT32 = ir.IntType(32)
INT64 = ir.IntType(64)


class Vector(types.Type):
    def __init__(self, dtype: types.Type) -> None:
        self.dtype = dtype
        super().__init__(f"Vector({dtype})")


WORDS = Vector(types.uint32)


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        lane_type = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(lane_type, LANES))


def emit_shuffle(builder: Any, first: Any, second: Any, order: Iterable[int]) -> Any:
    """Emit the vector of the lanes `order` of the concatenation of `first` and `second`."""
    indices = list(order)
    return builder.shuffle_vector(first, second, ir.VectorType(INT32, len(indices))(indices))


def emit_splat(builder: Any, scalar: Any, lane_count: int) -> Any:
    """Emit a vector of `lane_count` copies of `scalar`."""
    first = builder.insert_element(ir.VectorType(scalar.type, lane_count)(None), scalar, INT32(0))
    return emit_shuffle(builder, first, first, [0] * lane_count)


def emit_address(context: Any, builder: Any, signature: Any, args: Any, index: int = 0) -> Any:
    """Emit the address of `array.flat[offset]`, which are arguments `index` and `index + 1`."""
    data = context.make_array(signature.args[index])(context, builder, args[index]).data
    offset = context.cast(builder, args[index + 1], signature.args[index + 1], types.intp)
    return builder.gep(data, [offset])


def emit_load(builder: Any, address: Any, lane_type: Any, lane_count: int) -> Any:
    """Emit a load of `lane_count` lanes of `lane_type` from `address`, which may be unaligned."""
    vector = ir.VectorType(lane_type, lane_count)
    return builder.load(builder.bitcast(address, vector.as_pointer()), typ=vector, align=4)


def emit_call(builder: Any, name: str, result_type: Any, args: list[Any]) -> Any:
    """Emit a call of the LLVM intrinsic `name` with `args`."""
    function_type = ir.FunctionType(result_type, [argument.type for argument in args])
    return builder.call(get_or_insert_function(builder.module, function_type, name), args)


def emit_fence(builder: Any, vector: Any) -> Any:
    """Emit the same `vector`, such that LLVM does not merge the operations before and after it."""
    floats = vector
    if isinstance(vector.type.element, ir.IntType):
        count = vector.type.count * vector.type.element.width // 32
        floats = builder.bitcast(vector, ir.VectorType(ir.FloatType(), count))
    name = f"llvm.arithmetic.fence.v{floats.type.count}{floats.type.element.intrinsic_name}"
    return builder.bitcast(emit_call(builder, name, floats.type, [floats]), vector.type)


def _emit_vector(context: Any, builder: Any, value: Any, value_type: Any, vector: Vector) -> Any:
    if isinstance(value_type, Vector):
        return value
    return emit_splat(builder, context.cast(builder, value, value_type, vector.dtype), LANES)


@intrinsic
def load(_: Any, array: Any, offset: Any) -> Any:
    """Return `array.flat[offset : offset + LANES]` as a vector."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = emit_address(context, builder, signature, args)
        return emit_load(builder, address, context.get_value_type(array.dtype), LANES)

    return Vector(array.dtype)(array, offset), emit


@intrinsic
def store(_: Any, array: Any, offset: Any, value: Any) -> Any:
    """Set `array.flat[offset : offset + LANES]` to `value`, a vector or a scalar."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        vector = _emit_vector(context, builder, args[2], value, Vector(array.dtype))
        address = emit_address(context, builder, signature, args)
        builder.store(vector, builder.bitcast(address, vector.type.as_pointer()), align=4)

    return types.void(array, offset, value), emit


@intrinsic
def load_scalar(_: Any, array: Any, offset: Any) -> Any:
    """Return `array.flat[offset]`, without Python's handling of a negative `offset`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(emit_address(context, builder, signature, args))

    return array.dtype(array, offset), emit


@intrinsic
def prefetch(_: Any, array: Any, offset: Any) -> Any:
    """Start loading the cache line of `array.flat[offset]`. Any `offset` is safe."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = emit_address(context, builder, signature, args)
        pointer = builder.bitcast(address, INT8.as_pointer())
        # The constants select a read, into every cache level, of data.
        emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), [pointer, *map(INT32, (0, 3, 1))])

    return types.void(array, offset), emit


@intrinsic(prefer_literal=True)
def allocate_on_stack(_: Any, array: Any, size: Any) -> Any:
    """Return (1, `size`) zeros of the dtype of `array`. `size` is a constant."""
    if not isinstance(size, types.IntegerLiteral):
        return None

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        item_type = context.get_data_type(array.dtype)
        items = alloca_once(builder, ir.ArrayType(item_type, size.literal_value), zfill=True)
        result = context.make_array(signature.return_type)(context, builder)
        item_size = context.get_abi_sizeof(item_type)
        context.populate_array(
            result,
            data=builder.bitcast(items, item_type.as_pointer()),
            shape=[INT64(1), INT64(size.literal_value)],
            strides=[INT64(size.literal_value * item_size), INT64(item_size)],
            itemsize=item_size,
            meminfo=None,
        )
        return result._getvalue()

    return types.Array(array.dtype, 2, "C")(array, size), emit


@intrinsic
def broadcast_word(_: Any, scalar: Any) -> Any:
    """Return a uint32 vector with `scalar` in every lane."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _emit_vector(context, builder, args[0], scalar, WORDS)

    return WORDS(scalar), emit


@intrinsic
def clear_sign(_: Any, vector: Any) -> Any:
    """Return the absolute values of a float `vector`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        name = f"llvm.fabs.v{LANES}f{vector.dtype.bitwidth}"
        return emit_call(builder, name, args[0].type, [args[0]])

    return vector(vector), emit


@intrinsic
def multiply_add(_: Any, left: Any, right: Any, addend: Any) -> Any:
    """Return `left * right + addend` for float vectors, fused if the CPU supports that."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        operands = [*args[:2], _emit_vector(context, builder, args[2], addend, left)]
        name = f"llvm.fmuladd.v{LANES}f{left.dtype.bitwidth}"
        return emit_call(builder, name, args[0].type, operands)

    return left(left, right, addend), emit


@intrinsic
def mask_with_nan(_: Any, vector: Any, bits: Any) -> Any:
    """Return a float `vector` with NaN in each lane whose bit in the integer `bits` is 0."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lane_bits = context.cast(builder, args[1], bits, types.uint16)
        is_valid = builder.bitcast(lane_bits, ir.VectorType(ir.IntType(1), LANES))
        masked = builder.select(is_valid, args[0], args[0].type([math.nan] * LANES))
        return emit_fence(builder, masked)  # or LLVM emits a masked store, which is slow on AMD

    return vector(vector, bits), emit


def _define_operator(
    symbol: Any, emit: Callable[[Any, Any, Any], Any], result_type: Vector | None
) -> None:
    @type_callable(symbol)
    def infer_type(_: Any) -> Any:
        return lambda left, right: (result_type or left) if isinstance(left, Vector) else None

    @lower_builtin(symbol, Vector, Vector)
    @lower_builtin(symbol, Vector, types.Number)
    def lower_operator(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        left, right = signature.args
        return emit(builder, args[0], _emit_vector(context, builder, args[1], right, left))


def _emit_add(builder: Any, left: Any, right: Any) -> Any:
    return (builder.add if left.type.element == INT32 else builder.fadd)(left, right)


def _make_comparison(relation: str) -> Callable[[Any, Any, Any], Any]:
    """Return an emitter that compares floats. The result is false where either side is NaN."""
    return lambda builder, left, right: builder.sext(
        builder.fcmp_ordered(relation, left, right), ir.VectorType(INT32, LANES)
    )


_define_operator(operator.add, _emit_add, None)
_define_operator(operator.mul, ir.IRBuilder.fmul, None)
_define_operator(operator.sub, ir.IRBuilder.sub, WORDS)
_define_operator(operator.and_, ir.IRBuilder.and_, WORDS)
_define_operator(operator.or_, ir.IRBuilder.or_, WORDS)
_define_operator(operator.xor, ir.IRBuilder.xor, WORDS)
_define_operator(operator.lshift, ir.IRBuilder.shl, WORDS)
_define_operator(operator.rshift, ir.IRBuilder.lshr, WORDS)
_define_operator(operator.ge, _make_comparison(">="), WORDS)
_define_operator(operator.gt, _make_comparison(">"), WORDS)
