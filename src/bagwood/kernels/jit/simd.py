"""Portable 16-lane SIMD vectors, which LLVM lowers to the target CPU's instructions.

Operators are elementwise. A scalar operand is cast to the vector's dtype and broadcast. Every
operation is exact or rounds according to IEEE 754, in a fixed order, so results are identical on
all CPUs.

A comparison returns a *mask*: an int32 vector in which each lane is all ones or all zeros.

In an `@intrinsic`, the parameters are Numba types, and the docstring describes the compiled call.
"""

import functools
import operator
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, models, register_model

from bagwood.kernels.jit.decorators import inline_function, register_primitive
from bagwood.kernels.jit.pointer import PointerType, emit_address

type Vector = Any

VECTOR_LANES = 16
HALF_VECTOR_LANES = VECTOR_LANES // 2
_INT32 = ir.IntType(32)
_INT64 = ir.IntType(64)


class SIMDVectorType(types.Type):
    """The Numba type of a vector of `VECTOR_LANES` elements of `dtype`."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Vector({dtype})")


@register_model(SIMDVectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: SIMDVectorType) -> None:
        element_type = manager.lookup(vector_type.dtype).get_value_type()
        super().__init__(manager, vector_type, ir.VectorType(element_type, VECTOR_LANES))


_MASK_TYPE = SIMDVectorType(types.int32)


def has_cpu_feature(context: Any, feature_name: str) -> bool:
    """Return whether the target CPU of `context` supports `feature_name`, such as "avx2"."""
    return f"+{feature_name}" in context.codegen().magic_tuple()[2].split(",")


def _is_float(vector_type: SIMDVectorType) -> bool:
    return isinstance(vector_type.dtype, types.Float)


def emit_shuffle(builder: Any, first: Any, second: Any, lane_indices: Any) -> Any:
    """Emit a vector that selects `lane_indices` from the concatenation of `first` and `second`."""
    return builder.shuffle_vector(
        first, second, ir.VectorType(_INT32, len(lane_indices))(list(lane_indices))
    )


def _emit_broadcast(
    context: Any, builder: Any, value: Any, value_type: Any, vector_type: SIMDVectorType
) -> Any:
    """Emit the scalar `value` cast and broadcast to `vector_type`. A vector is returned as is."""
    if value_type == vector_type:
        return value
    zero_vector = context.get_value_type(vector_type)(None)
    scalar = context.cast(builder, value, value_type, vector_type.dtype)
    return emit_shuffle(
        builder,
        builder.insert_element(zero_vector, scalar, _INT32(0)),
        zero_vector,
        [0] * VECTOR_LANES,
    )


def call_llvm_intrinsic(builder: Any, name: str, return_type: Any, *args: Any) -> Any:
    """Emit a call to the LLVM intrinsic `name`, which is overloaded on the type of `args[0]`."""
    type_suffix = args[0].type.element.intrinsic_name
    function_type = ir.FunctionType(return_type, [value.type for value in args])
    name = f"llvm.{name}.v{VECTOR_LANES}{type_suffix}"
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), args)


def _find_vector_type(*numba_types: Any) -> SIMDVectorType | None:
    return next(
        (numba_type for numba_type in numba_types if isinstance(numba_type, SIMDVectorType)), None
    )


# Memory


@intrinsic
def load(_: Any, pointer: Any, index: Any) -> Any:
    """Return `pointer[index : index + VECTOR_LANES]` as a vector."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector_type = context.get_value_type(signature.return_type)
        return builder.load(
            emit_address(context, builder, args[0], args[1], vector_type.element, vector_type),
            align=1,
        )

    return SIMDVectorType(pointer.dtype)(pointer, types.intp), emit_code


@intrinsic
def store(_: Any, pointer: Any, index: Any, value: Any) -> Any:
    """Assign `value`, a vector or a scalar, to `pointer[index : index + VECTOR_LANES]`."""

    def emit_code(context: Any, builder: Any, _: Any, args: Any) -> None:
        vector = _emit_broadcast(context, builder, args[2], value, SIMDVectorType(pointer.dtype))
        destination = emit_address(
            context, builder, args[0], args[1], vector.type.element, vector.type
        )
        builder.store(vector, destination, align=1)

    return types.none(pointer, types.intp, value), emit_code


@intrinsic
def to_vector_pointer(_: Any, pointer: Any) -> Any:
    """Return `pointer` reinterpreted as a pointer whose elements are whole vectors."""
    return PointerType(SIMDVectorType(pointer.dtype))(
        pointer
    ), lambda context, builder, signature, args: args[0]


@intrinsic
def bit_length(_: Any, value: Any) -> Any:
    """Return the bit length of the non-negative scalar `value`, like `int.bit_length`."""

    def emit_code(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.sub(_INT64(64), builder.ctlz(args[0], cgutils.false_bit))

    return types.intp(types.intp), emit_code


@inline_function
def count_vectors(element_count: int) -> int:
    """Return the number of vectors needed for `element_count` elements, rounded up."""
    return (element_count + VECTOR_LANES - 1) >> 4


# Construction and conversion


@intrinsic
def splat(_: Any, value: Any, dtype: Any) -> Any:
    """Broadcast the scalar `value` to a vector of `dtype`. Such a vector is returned as is."""
    vector_type = SIMDVectorType(dtype.instance_type)
    return vector_type(value, dtype), lambda context, builder, signature, args: _emit_broadcast(
        context, builder, args[0], value, vector_type
    )


@intrinsic
def make_lane_indices(_: Any) -> Any:
    """Return the int32 vector 0, 1, ..., 15."""
    return SIMDVectorType(types.int32)(), lambda *_: ir.VectorType(_INT32, VECTOR_LANES)(
        list(range(VECTOR_LANES))
    )


@intrinsic
def convert_lanes(_: Any, vector: Any, dtype: Any) -> Any:
    """Cast each lane of `vector` to `dtype`, as in C. A float must fit an integer `dtype`."""
    source_dtype = vector.dtype
    target_dtype = dtype.instance_type
    is_widening = target_dtype.bitwidth > source_dtype.bitwidth
    if isinstance(source_dtype, types.Float):
        resize_instruction = "fpext" if is_widening else "fptrunc"
        instruction = resize_instruction if isinstance(target_dtype, types.Float) else "fptosi"
    else:
        resize_instruction = ("sext" if source_dtype.signed else "zext") if is_widening else "trunc"
        to_float_instruction = "sitofp" if source_dtype.signed else "uitofp"
        instruction = (
            to_float_instruction if isinstance(target_dtype, types.Float) else resize_instruction
        )

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return getattr(builder, instruction)(args[0], context.get_value_type(signature.return_type))

    return SIMDVectorType(target_dtype)(vector, dtype), emit_code


@intrinsic
def bitcast_lanes(_: Any, vector: Any, dtype: Any) -> Any:
    """Reinterpret the bits of `vector` as `dtype`, which must have the same size."""
    vector_type = SIMDVectorType(dtype.instance_type)
    return vector_type(vector, dtype), lambda context, builder, signature, args: builder.bitcast(
        args[0], context.get_value_type(vector_type)
    )


@intrinsic
def round_lanes(_: Any, vector: Any) -> Any:
    """Round each lane of the float `vector` to the nearest integer, keeping its dtype."""
    return vector(vector), lambda context, builder, signature, args: call_llvm_intrinsic(
        builder, "rint", args[0].type, args[0]
    )


# Elementwise operations


def emit_native_mask(builder: Any, mask: Any) -> Any:
    """Emit `mask` as LLVM's native mask type, which has one bit per lane."""
    return builder.icmp_signed("<", mask, mask.type(None))


def _emit_invert(builder: Any, value: Any) -> Any:
    return builder.xor(value, value.type([-1] * VECTOR_LANES))


def _needs_wide_masks(context: Any, vector_type: SIMDVectorType) -> bool:
    """Return whether masks for `vector_type` must be forced to stay 32 bits per lane.

    Without AVX-512 mask registers, LLVM would pack each mask into bytes and unpack it at every use.
    """
    return vector_type.dtype.bitwidth == 32 and not has_cpu_feature(context, "avx512f")


def _emit_comparison_mask(
    context: Any, builder: Any, symbol: str, vector_type: SIMDVectorType, *operands: Any
) -> Any:
    """Emit the int32 mask of the comparison `symbol` between the two `operands`."""
    mask = builder.sext(
        _emit_comparison(symbol, builder, vector_type, *operands),
        context.get_value_type(_MASK_TYPE),
    )
    if not _needs_wide_masks(context, vector_type):
        return mask
    # The fence stops LLVM from recognizing the vector as a mask.
    float_mask = builder.bitcast(mask, ir.VectorType(ir.FloatType(), VECTOR_LANES))
    return builder.bitcast(
        call_llvm_intrinsic(builder, "arithmetic.fence", float_mask.type, float_mask), mask.type
    )


@intrinsic
def where(_: Any, mask: Any, if_true: Any, if_false: Any) -> Any:
    """Select `if_true` where `mask` is set and `if_false` elsewhere. One may be a scalar."""
    vector_type: Any = _find_vector_type(if_true, if_false)

    def emit_code(context: Any, builder: Any, _: Any, args: Any) -> Any:
        mask_value = args[0]
        true_vector = _emit_broadcast(context, builder, args[1], if_true, vector_type)
        false_vector = _emit_broadcast(context, builder, args[2], if_false, vector_type)
        if not _needs_wide_masks(context, vector_type):
            return builder.select(emit_native_mask(builder, mask_value), true_vector, false_vector)
        # Unlike a blend, this simplifies to one instruction if either operand is zero.
        true_bits = builder.and_(builder.bitcast(true_vector, mask_value.type), mask_value)
        false_bits = builder.and_(
            builder.bitcast(false_vector, mask_value.type), _emit_invert(builder, mask_value)
        )
        return builder.bitcast(builder.or_(true_bits, false_bits), true_vector.type)

    return vector_type(mask, if_true, if_false), emit_code


def _emit_comparison(
    symbol: str, builder: Any, vector_type: SIMDVectorType, left: Any, right: Any
) -> Any:
    """Emit the comparison `left <symbol> right`, with one bit per lane."""
    if not _is_float(vector_type):
        return builder.icmp_signed(symbol, left, right)
    return (builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered)(symbol, left, right)


def _emit_min_or_max(
    symbol: str, builder: Any, vector_type: SIMDVectorType, left: Any, right: Any
) -> Any:
    """Emit the minimum (`symbol` "<") or maximum (">"). If `right` is NaN, select `left`."""
    return builder.select(_emit_comparison(symbol, builder, vector_type, right, left), right, left)


def _emit_arithmetic(
    instruction_names: tuple[str, str], builder: Any, vector_type: SIMDVectorType, *operands: Any
) -> Any:
    """Emit one of `instruction_names`, an (integer, float) pair, according to `vector_type`."""
    return getattr(builder, instruction_names[_is_float(vector_type)])(*operands)


def _define_elementwise(function: Any, emit_operation: Any) -> None:
    """Register `function` for vectors. `emit_operation` receives operands that are broadcast."""

    def resolve_call(*operand_types: Any) -> Any:
        vector_type = _find_vector_type(*operand_types)
        if vector_type is None:
            return None

        def emit_code(context: Any, builder: Any, _: Any, args: Any) -> Any:
            typed_operands = zip(args, operand_types, strict=True)
            return emit_operation(
                builder,
                vector_type,
                *(
                    _emit_broadcast(context, builder, *operand, vector_type)
                    for operand in typed_operands
                ),
            )

        return vector_type(*operand_types), emit_code

    register_primitive(function, resolve_call)


def _define_comparison(function: Any, symbol: str, opposite: str | None = None) -> None:
    """Register `function` as the comparison `symbol`. Integers negate `opposite`, if given."""

    def resolve_call(left: Any, right: Any) -> Any:
        vector_type = _find_vector_type(left, right)
        if vector_type is None:
            return None

        def emit_code(context: Any, builder: Any, _: Any, args: Any) -> Any:
            typed_operands = zip(args, (left, right), strict=True)
            vectors = [
                _emit_broadcast(context, builder, *operand, vector_type)
                for operand in typed_operands
            ]
            if opposite is None or _is_float(vector_type):
                return _emit_comparison_mask(context, builder, symbol, vector_type, *vectors)
            # CPUs implement only `opposite`, and the next operation can often absorb the inversion.
            return _emit_invert(
                builder, _emit_comparison_mask(context, builder, opposite, vector_type, *vectors)
            )

        return _MASK_TYPE(left, right), emit_code

    register_primitive(function, resolve_call)


def minimum(left: Vector, right: Vector) -> Vector:
    """Return the elementwise minimum of `left` and `right`, or `left` where `right` is NaN."""


def maximum(left: Vector, right: Vector) -> Vector:
    """Return the elementwise maximum of `left` and `right`, or `left` where `right` is NaN."""


_define_elementwise(minimum, functools.partial(_emit_min_or_max, "<"))
_define_elementwise(maximum, functools.partial(_emit_min_or_max, ">"))
_define_elementwise(operator.invert, lambda builder, _, value: _emit_invert(builder, value))
_define_comparison(operator.lt, "<")
_define_comparison(operator.gt, ">")
_define_comparison(operator.eq, "==")
_define_comparison(operator.le, "<=", ">")
_define_comparison(operator.ge, ">=", "<")
_define_comparison(operator.ne, "!=", "==")
for _name, _instructions in {
    "add": ("add", "fadd"),
    "sub": ("sub", "fsub"),
    "mul": ("mul", "fmul"),
    "truediv": ("", "fdiv"),
    "lshift": ("shl", ""),
    "rshift": ("lshr", ""),  # A logical shift, even for signed types.
    "and": ("and_", ""),
    "or": ("or_", ""),
    "xor": ("xor", ""),
}.items():
    for _form in (f"__{_name}__", f"__i{_name}__"):
        _define_elementwise(
            getattr(operator, _form), functools.partial(_emit_arithmetic, _instructions)
        )


@inline_function
def compare_in_range(values: Vector, low: int | Vector, high: int | Vector) -> Vector:
    """Return the mask of `low <= values <= high` for int32 `values`, using one comparison.

    Requires `high >= low - 1`.
    """
    bias = splat(-(2**31), np.int32) - low
    return values + bias < bias + high + 1


# Cross-lane operations


def _make_reduction(llvm_reduction: str, emit_combine: Any) -> Any:
    """Return an intrinsic that reduces a vector to a scalar.

    Integers use LLVM's `vector.reduce.<llvm_reduction>`. Floats use `emit_combine` in a fixed
    order.
    """

    def reduce_vector(_: Any, vector_type: Any) -> Any:
        def emit_code(context: Any, builder: Any, _: Any, args: Any) -> Any:
            (vector,) = args
            if not _is_float(vector_type):
                return call_llvm_intrinsic(
                    builder, f"vector.reduce.{llvm_reduction}", vector.type.element, vector
                )
            for lane_distance in (8, 4, 2, 1):
                swapped = emit_shuffle(
                    builder, vector, vector, [lane ^ lane_distance for lane in range(VECTOR_LANES)]
                )
                vector = emit_combine(builder, vector_type, vector, swapped)
            return builder.extract_element(vector, _INT32(0))

        return vector_type.dtype(vector_type), emit_code

    return intrinsic(reduce_vector)


sum_lanes = _make_reduction("add", functools.partial(_emit_arithmetic, ("add", "fadd")))
reduce_min = _make_reduction("smin", functools.partial(_emit_min_or_max, "<"))
reduce_max = _make_reduction("smax", functools.partial(_emit_min_or_max, ">"))


@intrinsic
def compute_prefix_sums(_: Any, vector: Any, previous_sums: Any) -> Any:
    """Return the inclusive prefix sums of the integer `vector`, plus `previous_sums`' last lane."""

    def emit_code(context: Any, builder: Any, _: Any, args: Any) -> Any:
        sums = args[0]
        zero = args[0].type(None)
        # Scan within groups of four lanes, then across groups: most CPUs shuffle per group.
        for lane_distance in (1, 2):
            lane_indices = [
                lane - lane_distance if lane % 4 >= lane_distance else VECTOR_LANES
                for lane in range(VECTOR_LANES)
            ]
            sums = builder.add(sums, emit_shuffle(builder, sums, zero, lane_indices))
        for group_size in (4, 8):
            lane_indices = [
                lane // group_size * group_size - 1 if lane & group_size else VECTOR_LANES
                for lane in range(VECTOR_LANES)
            ]
            sums = builder.add(sums, emit_shuffle(builder, sums, zero, lane_indices))
        return builder.add(
            sums, emit_shuffle(builder, args[1], zero, [VECTOR_LANES - 1] * VECTOR_LANES)
        )

    return vector(vector, vector), emit_code


def emit_half_bitmasks(builder: Any, mask: Any) -> list[Any]:
    """Emit two bytes, one for each half of `mask`, with one bit per lane."""
    halves = (
        emit_shuffle(builder, mask, mask, range(first_lane, first_lane + HALF_VECTOR_LANES))
        for first_lane in (0, HALF_VECTOR_LANES)
    )
    return [
        builder.bitcast(emit_native_mask(builder, half), ir.IntType(HALF_VECTOR_LANES))
        for half in halves
    ]


@intrinsic
def to_bitmask(_: Any, mask: Any) -> Any:
    """Return an integer whose bit `i` is set if lane `i` of `mask` is set."""

    def emit_code(context: Any, builder: Any, _: Any, args: Any) -> Any:
        if has_cpu_feature(context, "avx512f"):
            return builder.zext(
                builder.bitcast(emit_native_mask(builder, args[0]), ir.IntType(VECTOR_LANES)),
                _INT64,
            )
        low_bits, high_bits = (
            builder.zext(bits, _INT64) for bits in emit_half_bitmasks(builder, args[0])
        )
        return builder.or_(low_bits, builder.shl(high_bits, _INT64(HALF_VECTOR_LANES)))

    return types.intp(mask), emit_code


@intrinsic
def count_set_bits(_: Any, bits: Any) -> Any:
    return types.intp(types.intp), lambda context, builder, signature, args: builder.ctpop(args[0])


@intrinsic
def count_trailing_zeros(_: Any, bits: Any) -> Any:
    """Return the index of the lowest set bit of `bits`."""
    return types.intp(types.intp), lambda context, builder, signature, args: builder.cttz(
        args[0], cgutils.false_bit
    )


@inline_function
def any_true(mask: Vector) -> bool:
    return to_bitmask(mask) != 0


@inline_function
def count_true(mask: Vector) -> int:
    return count_set_bits(to_bitmask(mask))


@inline_function
def find_first_true(mask: Vector) -> int:
    """Return the index of the first set lane of `mask`, or `VECTOR_LANES` if none is set."""
    return count_trailing_zeros(to_bitmask(mask) | 1 << VECTOR_LANES)
