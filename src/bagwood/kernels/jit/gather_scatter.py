"""SIMD gather, scatter-add and compress-store operations."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from bagwood.kernels.jit.pointer import emit_address
from bagwood.kernels.jit.simd import (
    HALF_VECTOR_LANES,
    VECTOR_LANES,
    SIMDVectorType,
    call_llvm_intrinsic,
    emit_half_bitmasks,
    emit_native_mask,
    emit_shuffle,
    has_cpu_feature,
)

_INT32 = ir.IntType(32)
_INT64 = ir.IntType(64)

# For each 8-bit mask, the permutation that puts the set lanes first and the others after them.
_COMPRESS_PERMUTATIONS = np.argsort(
    ~np.arange(2**HALF_VECTOR_LANES)[:, None] >> np.arange(HALF_VECTOR_LANES) & 1, kind="stable"
)


def _emit_paired_loads(context: Any, builder: Any, pointer: Any) -> Iterator[Any]:
    """Emit `VECTOR_LANES` int32 values from `pointer`, each zero-extended to int64.

    Each load reads two values, because load throughput is the bottleneck.
    """
    for pair_index in range(HALF_VECTOR_LANES):
        pair_address = emit_address(context, builder, pointer, _INT64(pair_index), _INT64, _INT64)
        pair = builder.load(pair_address, align=1)
        yield builder.and_(pair, _INT64(2**32 - 1))
        yield builder.lshr(pair, _INT64(32))


def _emit_indexed_loads(context: Any, builder: Any, args: Any, access_type: Any) -> Iterator[Any]:
    """Emit one load of `access_type` per lane. `args` is (pointer, indices, stride in bytes)."""
    pointer, indices, stride = args
    for lane in range(VECTOR_LANES):
        index_address = emit_address(context, builder, indices, _INT64(lane), _INT32, _INT32)
        # Atomic only to force a load. LLVM would otherwise extract lanes from a just-stored vector.
        byte_offset = builder.mul(
            builder.zext(builder.load_atomic(index_address, "monotonic", 4), _INT64), stride
        )
        yield builder.load(
            emit_address(context, builder, pointer, byte_offset, ir.IntType(8), access_type),
            align=1,
        )


def _emit_gather(
    context: Any, builder: Any, args: Any, element_type: Any, elements_per_load: int
) -> Any:
    """Emit loads of `elements_per_load` elements at 16 offsets, concatenated into one vector."""
    load_type = ir.VectorType(element_type, elements_per_load)
    vectors = list(_emit_indexed_loads(context, builder, args, load_type))
    while len(vectors) > 1:
        lane_indices = range(2 * vectors[0].type.count)
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [emit_shuffle(builder, *pair, lane_indices) for pair in pairs]
    return vectors[0]


@intrinsic
def gather(_: Any, pointer: Any, indices: Any, stride: Any) -> Any:
    """Return a vector whose lane `i` is the value `indices[i] * stride` *bytes* past `pointer`.

    `indices` points to `VECTOR_LANES` int32 values. This uses scalar loads, which are faster than
    the gather instruction on AMD and on patched Intel CPUs.
    """

    def emit_code(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return _emit_gather(context, builder, args, context.get_value_type(pointer.dtype), 1)

    return SIMDVectorType(pointer.dtype)(pointer, indices, types.intp), emit_code


@intrinsic
def gather_indirect(
    _: Any, table: Any, index_mask: Any, pointer: Any, indices: Any, stride: Any
) -> Any:
    """Return `table[gather(pointer, indices, stride) & index_mask]`, for int32 values.

    No intermediate vector is built.
    """

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        result = context.get_value_type(signature.return_type)(None)
        for lane, gathered in enumerate(_emit_indexed_loads(context, builder, args[2:], _INT32)):
            index = builder.zext(gathered, _INT64)
            entry_address = emit_address(
                context, builder, args[0], builder.and_(index, args[1]), _INT32, _INT32
            )
            result = builder.insert_element(result, builder.load(entry_address), _INT32(lane))
        return result

    return SIMDVectorType(types.int32)(table, types.intp, pointer, indices, types.intp), emit_code


@intrinsic
def gather_pairs(_: Any, pointer: Any, indices: Any, stride: Any) -> Any:
    """Return `gather(pointer, indices, stride)` and a vector of the element after each of those.

    Each pair is read in a single load.
    """

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        interleaved = _emit_gather(context, builder, args, context.get_value_type(pointer.dtype), 2)
        vectors = [
            emit_shuffle(builder, interleaved, interleaved, range(first_lane, 2 * VECTOR_LANES, 2))
            for first_lane in (0, 1)
        ]
        return context.make_tuple(builder, signature.return_type, vectors)

    return types.UniTuple(SIMDVectorType(pointer.dtype), 2)(pointer, indices, types.intp), emit_code


@intrinsic
def scatter_add(_: Any, pointer: Any, indices: Any, increments: Any) -> Any:
    """Do `pointer[indices[i]] += increments[i]` in order, for `VECTOR_LANES` int32 `indices`."""

    def emit_code(context: Any, builder: Any, _: Any, args: Any) -> None:
        element_type = context.get_value_type(pointer.dtype)
        if element_type == _INT32:
            addends = (
                builder.trunc(addend, _INT32)
                for addend in _emit_paired_loads(context, builder, args[2])
            )
        else:
            addend_addresses = (
                emit_address(context, builder, args[2], _INT64(lane), element_type, element_type)
                for lane in range(VECTOR_LANES)
            )
            addends = (builder.load(addend_address, align=1) for addend_address in addend_addresses)
        for index, addend in zip(
            _emit_paired_loads(context, builder, args[1]), addends, strict=True
        ):
            destination = emit_address(context, builder, args[0], index, element_type, element_type)
            builder.store(
                builder.add(builder.load(destination, align=1), addend), destination, align=1
            )

    return types.none(pointer, indices, pointer), emit_code


def _emit_compress_store_avx2(
    context: Any, builder: Any, pointer: Any, index: Any, values: Any, mask: Any
) -> None:
    """Emit `compress_store` with a table of permutations.

    AVX2 has no compress instruction, and LLVM's fallback stores one lane at a time.
    """
    half_type = ir.VectorType(_INT32, HALF_VECTOR_LANES)
    entry_type = ir.VectorType(ir.IntType(8), HALF_VECTOR_LANES)
    permutation_table = context.insert_const_bytes(
        builder.module, _COMPRESS_PERMUTATIONS.astype(np.uint8).tobytes(), "set_first"
    )
    function_type = ir.FunctionType(half_type, [half_type, half_type])
    permute = cgutils.get_or_insert_function(builder.module, function_type, "llvm.x86.avx2.permd")
    for first_lane, half_bitmask in zip(
        (0, HALF_VECTOR_LANES), emit_half_bitmasks(builder, mask), strict=True
    ):
        lane_indices = range(first_lane, first_lane + HALF_VECTOR_LANES)
        bits = builder.zext(half_bitmask, _INT64)
        permutation = builder.load(
            builder.gep(builder.bitcast(permutation_table, entry_type.as_pointer()), [bits]),
            align=1,
        )
        compressed = builder.call(
            permute,
            [
                emit_shuffle(builder, values, values, lane_indices),
                builder.zext(permutation, half_type),
            ],
        )
        builder.store(
            compressed, emit_address(context, builder, pointer, index, _INT32, half_type), align=1
        )
        index = builder.add(index, builder.ctpop(bits))


@intrinsic
def compress_store(_: Any, pointer: Any, index: Any, values: Any, mask: Any) -> Any:
    """Store the int32 lanes of `values` that `mask` selects, contiguously from `pointer[index]`.

    Their order is preserved. The rest of `pointer[index : index + VECTOR_LANES]` is left undefined.
    """

    def emit_code(context: Any, builder: Any, _: Any, args: Any) -> None:
        if has_cpu_feature(context, "avx2") and not has_cpu_feature(context, "avx512f"):
            _emit_compress_store_avx2(context, builder, *args)
            return
        vector_type = args[2].type
        selected_lanes = emit_native_mask(builder, args[3])
        compressed = call_llvm_intrinsic(
            builder,
            "experimental.vector.compress",
            vector_type,
            args[2],
            selected_lanes,
            vector_type(ir.Undefined),
        )
        builder.store(
            compressed,
            emit_address(context, builder, args[0], args[1], _INT32, vector_type),
            align=1,
        )

    return types.none(pointer, types.intp, values, mask), emit_code
