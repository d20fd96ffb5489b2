"""SIMD operations for numba, on tuples of 16-float vectors. LLVM splits a vector to fit narrower registers.

numba's auto-vectorizer uses half of an AVX-512 register, and cannot keep a block of a matrix product in registers.

The `array` of a load or a store is float32, and contiguous apart from its first axis. `offset` counts floats from the
start of a row, and is a multiple of LANE_COUNT. Only the row index is checked against the array's bounds.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numba.extending
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from crafter_engine.jit import intrinsic

LANE_COUNT = 16  # one cache line
FLOAT = ir.FloatType()
INT32 = ir.IntType(32)
INT64 = ir.IntType(64)
VECTOR = ir.VectorType(FLOAT, LANE_COUNT)
ZERO = ir.Constant(VECTOR, None)
PREFETCH_DISTANCE = 512  # bytes


class VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__("Vector")


@numba.extending.register_model(VectorType)
class VectorModel(numba.extending.models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: VectorType) -> None:
        super().__init__(manager, numba_type, VECTOR)


def multiply_add(builder: Any, left: Any, right: Any, addend: Any) -> Any:
    return builder.fadd(builder.fmul(left, right, flags=["contract"]), addend, flags=["contract"])


def prefetch_line(builder: Any, address: Any) -> None:
    """Start loading the cache line at the integer `address` into the L2 cache. Any address is safe."""
    function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, INT32, INT32, INT32])
    function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
    builder.call(function, [builder.inttoptr(address, cgutils.voidptr_t), INT32(0), INT32(2), INT32(1)])


class RowAccessor:
    """Generates the address computations for the rows of an array."""

    def __init__(self, context: Any, builder: Any, array_type: types.Array, value: Any) -> None:
        array = context.make_array(array_type)(context, builder, value)
        self.builder = builder
        self.base_address = builder.bitcast(array.data, cgutils.voidptr_t)
        self.shape = cgutils.unpack_tuple(builder, array.shape)
        self.strides = cgutils.unpack_tuple(builder, array.strides)

    def has_row(self, row: Any) -> Any:
        return self.builder.icmp_unsigned("<", row, self.shape[0])  # a negative index wraps to a large one

    def get_address(self, row: Any, offset: Any, is_in_bounds: bool = False) -> Any:
        """A `row` that is out of bounds is replaced by the last row, unless `is_in_bounds` rules that out."""
        builder = self.builder
        if not is_in_bounds:
            row = builder.select(self.has_row(row), row, builder.sub(self.shape[0], INT64(1)))
        row_address = builder.gep(self.base_address, [builder.mul(row, self.strides[0])])
        return builder.gep(row_address, [builder.mul(offset, INT64(4))])

    def load_vector(self, row: Any, offset: Any, is_in_bounds: bool = False) -> Any:
        pointer = self.builder.bitcast(self.get_address(row, offset, is_in_bounds), VECTOR.as_pointer())
        return self.builder.load(pointer, align=4)

    def broadcast_element(self, row: Any, offset: Any, is_in_bounds: bool) -> Any:
        pointer = self.builder.bitcast(self.get_address(row, offset, is_in_bounds), FLOAT.as_pointer())
        vector = self.builder.insert_element(ZERO, self.builder.load(pointer), INT32(0))
        return self.builder.shuffle_vector(vector, ZERO, ir.Constant(ir.VectorType(INT32, LANE_COUNT), None))

    def store_vector(self, row: Any, offset: Any, vector: Any, is_streaming: bool = False) -> None:
        pointer = self.builder.bitcast(self.get_address(row, offset), VECTOR.as_pointer())
        store = self.builder.store(vector, pointer, align=4 * LANE_COUNT if is_streaming else 4)
        if is_streaming:
            store.set_metadata("nontemporal", self.builder.module.add_metadata([INT32(1)]))


def make_row_loader(row_count: int, is_streaming: bool = False) -> Any:
    """Return `load(array, first_row, offset)`, which gives a vector from each row, or zeros for rows out of bounds.

    `is_streaming` prefetches, for long rows that are not in the cache.
    """

    @intrinsic
    def load_rows(_: Any, array: types.Array, first_row: Any, offset: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            accessor = RowAccessor(context, builder, array, arguments[0])
            vectors = []
            for index in range(row_count):
                row = builder.add(arguments[1], INT64(index))
                vectors.append(builder.select(accessor.has_row(row), accessor.load_vector(row, arguments[2]), ZERO))
                if is_streaming:
                    address = builder.ptrtoint(accessor.get_address(row, arguments[2]), INT64)
                    prefetch_line(builder, builder.add(address, INT64(PREFETCH_DISTANCE)))
            return cgutils.pack_array(builder, vectors)

        return types.UniTuple(VectorType(), row_count)(array, types.int64, types.int64), generate

    return load_rows


def make_row_storer(is_streaming: bool = False) -> Any:
    """Return `store(array, first_row, offset, vectors)`, which skips rows that are out of bounds.

    `is_streaming` bypasses the cache. It needs 64-byte alignment, and `fence_stores` before another thread reads.
    """

    @intrinsic
    def store_rows(_: Any, array: types.Array, first_row: Any, offset: Any, vectors: types.UniTuple) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            accessor = RowAccessor(context, builder, array, arguments[0])
            for index, vector in enumerate(cgutils.unpack_tuple(builder, arguments[3])):
                row = builder.add(arguments[1], INT64(index))
                with builder.if_then(accessor.has_row(row), likely=True):
                    accessor.store_vector(row, arguments[2], vector, is_streaming)

        return types.void(array, types.int64, types.int64, vectors), generate

    return store_rows


@intrinsic
def fence_stores(_: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), generate


def make_linear_map(*matrices: np.ndarray) -> Any:
    """Return a function that multiplies a tuple of vectors by each of `matrices` in turn. Zeros cost nothing."""

    def combine_vectors(builder: Any, coefficients: np.ndarray, vectors: Sequence[Any]) -> Any:
        total = ir.Constant(VECTOR, [-0.0] * LANE_COUNT)  # the identity of addition, which LLVM removes
        for coefficient, vector in zip(coefficients.astype(np.float32).tolist(), vectors, strict=True):
            if coefficient:
                total = multiply_add(builder, ir.Constant(VECTOR, [coefficient] * LANE_COUNT), vector, total)
        return total

    @intrinsic
    def apply_matrices(_: Any, inputs: types.UniTuple) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            vectors = cgutils.unpack_tuple(builder, arguments[0])
            for matrix in matrices:
                vectors = [combine_vectors(builder, coefficients, vectors) for coefficients in matrix]
            return cgutils.pack_array(builder, vectors)

        return types.UniTuple(VectorType(), len(matrices[-1]))(inputs), generate

    return apply_matrices


def make_elementwise(operation: Callable[[Any, Any, Any], Any]) -> Any:
    """Turn `operation(builder, left, right)` into a function of two tuples. A right tuple of one vector is repeated."""

    @intrinsic
    def apply_operation(_: Any, left: types.UniTuple, right: types.UniTuple) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            lefts, rights = (cgutils.unpack_tuple(builder, argument) for argument in arguments)
            pairs = zip(lefts, rights * (len(lefts) // len(rights)), strict=True)
            return cgutils.pack_array(builder, [operation(builder, *pair) for pair in pairs])

        return left(left, right), generate

    return apply_operation


@make_elementwise
def add_vectors(builder: Any, left: Any, right: Any) -> Any:
    return builder.fadd(left, right)


@make_elementwise
def keep_where_positive(builder: Any, value: Any, condition: Any) -> Any:
    """ReLU, or its gradient. As in torch, a NaN `condition` keeps the value."""
    return builder.select(builder.fcmp_unordered(">", condition, ZERO), value, ZERO)
