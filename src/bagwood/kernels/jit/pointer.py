"""Raw pointers, through which compiled functions access arrays.

`pointer[i]` reads or writes an element, and `pointer + i` advances by `i` elements. A Numba array
would cost seven words per call and a negative-index test per access. With NUMBA_BOUNDSCHECK=1, a
pointer is the triple (address, array start, array end), and every access is checked.
"""

import operator
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, models, register_model

from bagwood.kernels.jit.decorators import BOUNDS_CHECKED, register_primitive

type Pointer = Any
"""A raw pointer. As a named tuple field, a contiguous array that `to_pointers` converts."""

_ADDRESS_TYPE = ir.IntType(64)
_BYTE_POINTER_TYPE = ir.IntType(8).as_pointer()
_MIN_FIELDS_FOR_STRUCT = 8


class PointerType(types.Type):
    """The Numba type of a pointer to elements of `dtype`."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Pointer({dtype})")


@register_model(PointerType)
class _PointerModel(models.PrimitiveModel):
    def __init__(self, manager: Any, pointer_type: PointerType) -> None:
        super().__init__(
            manager,
            pointer_type,
            ir.ArrayType(_BYTE_POINTER_TYPE, 3) if BOUNDS_CHECKED else _BYTE_POINTER_TYPE,
        )


class _StructTuple(types.NamedTuple):
    """A named tuple that is passed as one LLVM struct. By default Numba flattens it into fields."""


@register_model(_StructTuple)
class _StructTupleModel(models.TupleModel):
    def get_argument_type(self) -> Any:
        return self.get_value_type()

    def as_argument(self, builder: Any, value: Any) -> Any:
        return value

    def from_argument(self, builder: Any, value: Any) -> Any:
        return value


def _emit_data_pointer(builder: Any, pointer: Any) -> Any:
    """Emit the address in `pointer`, without its bounds."""
    return builder.extract_value(pointer, 0) if BOUNDS_CHECKED else pointer


def emit_address(
    context: Any, builder: Any, pointer: Any, index: Any, element_type: Any, access_type: Any
) -> Any:
    """Emit an LLVM pointer to `access_type`, `index` elements of `element_type` past `pointer`.

    With bounds checking, the emitted code raises IndexError if the access leaves the array.
    """
    target = builder.gep(
        builder.bitcast(_emit_data_pointer(builder, pointer), element_type.as_pointer()), [index]
    )
    if BOUNDS_CHECKED:
        access_start = builder.ptrtoint(target, _ADDRESS_TYPE)
        array_start, array_end = (
            builder.ptrtoint(builder.extract_value(pointer, i), _ADDRESS_TYPE) for i in (1, 2)
        )
        access_end = builder.add(access_start, _ADDRESS_TYPE(context.get_abi_sizeof(access_type)))
        is_out_of_bounds = builder.or_(
            builder.icmp_unsigned("<", access_start, array_start),
            builder.icmp_unsigned(">", access_end, array_end),
        )
        with cgutils.if_unlikely(builder, is_out_of_bounds):
            message = f"out of bounds in {builder.function.name}"
            context.call_conv.return_user_exc(builder, IndexError, (message,))
    return builder.bitcast(target, access_type.as_pointer())


def _to_pointer_type(numba_type: Any) -> Any:
    """Return `numba_type` with each array type, at any tuple depth, replaced by a pointer type."""
    if isinstance(numba_type, types.Array):
        return PointerType(numba_type.dtype)
    if isinstance(numba_type, types.BaseTuple):
        field_types = [_to_pointer_type(field_type) for field_type in numba_type]
        tuple_type = types.BaseTuple.from_types(
            field_types, getattr(numba_type, "instance_class", None)
        )
        is_struct = (
            type(tuple_type) is types.NamedTuple and len(field_types) >= _MIN_FIELDS_FOR_STRUCT
        )
        return _StructTuple(field_types, numba_type.instance_class) if is_struct else tuple_type
    return numba_type


def _emit_pointer_conversion(context: Any, builder: Any, numba_type: Any, value: Any) -> Any:
    """Emit `value`, of `numba_type`, with each array in it replaced by a pointer."""
    if isinstance(numba_type, types.Array):
        array = context.make_array(numba_type)(context, builder, value)
        array_start = builder.bitcast(array.data, _BYTE_POINTER_TYPE)
        if not BOUNDS_CHECKED:
            return array_start
        array_end = builder.gep(array_start, [builder.mul(array.nitems, array.itemsize)])
        return cgutils.pack_array(builder, [array_start, array_start, array_end])
    if isinstance(numba_type, types.BaseTuple):
        fields = zip(numba_type, cgutils.unpack_tuple(builder, value), strict=True)
        converted_fields = [_emit_pointer_conversion(context, builder, *field) for field in fields]
        return context.make_tuple(builder, _to_pointer_type(numba_type), converted_fields)
    return value


@intrinsic
def to_pointers(_: Any, value: Any) -> Any:
    """Convert `value`, an array or nested tuples, by replacing each array with its data pointer."""
    return _to_pointer_type(value)(
        value
    ), lambda context, builder, signature, args: _emit_pointer_conversion(
        context, builder, value, *args
    )


@intrinsic
def cast_pointer(_: Any, pointer: Any, dtype: Any) -> Any:
    """Return `pointer` reinterpreted as a pointer to the scalar type `dtype`."""
    return PointerType(dtype.instance_type)(
        pointer, dtype
    ), lambda context, builder, signature, args: args[0]


def _emit_element_address(
    context: Any, builder: Any, pointer_type: PointerType, pointer: Any, index: Any
) -> Any:
    element_type = context.get_data_type(pointer_type.dtype)
    return emit_address(context, builder, pointer, index, element_type, element_type)


def _resolve_getitem(pointer_type: Any, index: Any) -> Any:
    """Return the signature and emitter of `pointer[index]`, or None for other types."""

    def emit_code(context: Any, builder: Any, _: Any, args: Any) -> Any:
        element_address = _emit_element_address(context, builder, pointer_type, *args)
        return context.unpack_value(builder, pointer_type.dtype, element_address, align=1)

    return (
        (pointer_type.dtype(pointer_type, types.intp), emit_code)
        if isinstance(pointer_type, PointerType)
        else None
    )


def _resolve_setitem(pointer_type: Any, index: Any, value: Any) -> Any:
    """Return the signature and emitter of `pointer[index] = value`, or None for other types."""

    def emit_code(context: Any, builder: Any, _: Any, args: Any) -> Any:
        element_address = _emit_element_address(context, builder, pointer_type, *args[:2])
        cast_value = context.cast(builder, args[2], value, pointer_type.dtype)
        context.pack_value(builder, pointer_type.dtype, cast_value, element_address, align=1)
        return context.get_dummy_value()

    return (
        (types.none(pointer_type, types.intp, value), emit_code)
        if isinstance(pointer_type, PointerType)
        else None
    )


def _resolve_add(pointer_type: Any, offset: Any) -> Any:
    """Return the signature and emitter of `pointer + offset`, or None for other types."""

    def emit_code(context: Any, builder: Any, _: Any, args: Any) -> Any:
        element_pointer_type = context.get_data_type(pointer_type.dtype).as_pointer()
        new_address = builder.gep(
            builder.bitcast(_emit_data_pointer(builder, args[0]), element_pointer_type), [args[1]]
        )
        new_address = builder.bitcast(new_address, _BYTE_POINTER_TYPE)
        return builder.insert_value(args[0], new_address, 0) if BOUNDS_CHECKED else new_address

    return (
        (pointer_type(pointer_type, types.intp), emit_code)
        if isinstance(pointer_type, PointerType)
        else None
    )


register_primitive(operator.getitem, _resolve_getitem)
register_primitive(operator.setitem, _resolve_setitem)
register_primitive(operator.add, _resolve_add)


@intrinsic
def get_item_size(_: Any, pointer: Any) -> Any:
    """Return the size in bytes of one element of `pointer`."""
    byte_count = pointer.dtype.bitwidth // 8
    return types.intp(pointer), lambda context, *_: context.get_constant(types.intp, byte_count)
