"""Matrix products for numba, for matrices of about 64 x 64 that are in the L2 cache.

Unlike a BLAS call, they pack nothing, and they prefetch their caller's next operands while they compute.
"""

import itertools
from typing import Any

import llvmlite.binding
from numba import types
from numba.core import cgutils

from crafter_engine.jit import intrinsic, jit
from crafter_kernels.vectors import INT64, LANE_COUNT, ZERO, RowAccessor, multiply_add, prefetch_line

# A block of 6 rows takes 24 of AVX-512's 32 registers, 12 of AVX2's 16, or 24 of NEON's 32.
WIDE_VECTOR_COUNT = 4 if llvmlite.binding.get_host_cpu_features().get("avx512f") else 1
NARROW_ROW_COUNT = 8  # for column counts that the wide block does not divide
UNROLL_COUNT = 2


def make_block_product(row_count: int, vector_count: int, is_gradient: bool) -> Any:
    """Return a function that computes the block of a product at (`row`, `column`) in registers.

    Rows beyond the last repeat the last. Block `index` of `block_count` prefetches its part of each of `ranges`.
    """

    @intrinsic
    def multiply_block(
        _: Any, left: Any, right: Any, product: Any, row: Any, column: Any, ranges: Any, index: Any, block_count: Any
    ) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            lefts, rights, products = (RowAccessor(context, builder, signature.args[i], arguments[i]) for i in range(3))
            first_row, first_column, memory_ranges, block_index, total_block_count = arguments[3:]
            rows = [builder.add(first_row, INT64(i)) for i in range(row_count)]
            columns = [builder.add(first_column, INT64(j * LANE_COUNT)) for j in range(vector_count)]
            totals = {}
            for i, j in itertools.product(range(row_count), range(vector_count)):
                initial_value = products.load_vector(rows[i], columns[j]) if is_gradient else ZERO
                totals[i, j] = cgutils.alloca_once_value(builder, initial_value)

            def add_outer_product(k: Any) -> None:
                vectors = [rights.load_vector(k, offset, is_in_bounds=True) for offset in columns]
                for i in range(row_count):
                    position = (k, rows[i]) if is_gradient else (rows[i], k)
                    factor = lefts.broadcast_element(*position, is_in_bounds=is_gradient)
                    for j, vector in enumerate(vectors):
                        builder.store(multiply_add(builder, factor, vector, builder.load(totals[i, j])), totals[i, j])

            iteration_count = builder.udiv(rights.shape[0], INT64(UNROLL_COUNT))
            step_count = builder.add(builder.mul(total_block_count, iteration_count), INT64(1))
            with cgutils.for_range(builder, iteration_count) as loop:
                step = builder.add(builder.mul(block_index, iteration_count), loop.index)
                for memory_range in cgutils.unpack_tuple(builder, memory_ranges):
                    address, byte_count = cgutils.unpack_tuple(builder, memory_range)
                    increment = builder.add(builder.udiv(byte_count, step_count), INT64(1))
                    prefetch_line(builder, builder.add(address, builder.mul(step, increment)))
                for offset in range(UNROLL_COUNT):
                    add_outer_product(builder.add(builder.mul(loop.index, INT64(UNROLL_COUNT)), INT64(offset)))
            remainder_start = builder.mul(iteration_count, INT64(UNROLL_COUNT))
            with cgutils.for_range(builder, rights.shape[0], start=remainder_start) as loop:
                add_outer_product(loop.index)
            for (i, j), total in totals.items():
                products.store_vector(rows[i], columns[j], builder.load(total))

        return types.void(left, right, product, types.int64, types.int64, ranges, types.int64, types.int64), generate

    return multiply_block


def make_product(row_count: int, is_gradient: bool) -> Any:
    """Return a function for `product = left @ right` or, if `is_gradient`, for `product += left.T @ right`.

    Rows are contiguous, and their lengths are multiples of LANE_COUNT.
    `ranges` is a tuple of the (address, byte count) of memory to prefetch.
    """
    multiply_wide = make_block_product(row_count, WIDE_VECTOR_COUNT, is_gradient)
    multiply_narrow = make_block_product(NARROW_ROW_COUNT, 1, is_gradient)

    @jit
    def multiply(left: Any, right: Any, product: Any, ranges: Any) -> None:
        column_count = right.shape[1]
        is_wide = column_count % (WIDE_VECTOR_COUNT * LANE_COUNT) == 0
        block_width = WIDE_VECTOR_COUNT * LANE_COUNT if is_wide else LANE_COUNT
        block_height = row_count if is_wide else NARROW_ROW_COUNT
        block_count = -(-len(product) // block_height) * (column_count // block_width)
        index = 0
        for column in range(0, column_count, block_width):
            for row in range(0, len(product), block_height):
                if is_wide:
                    multiply_wide(left, right, product, row, column, ranges, index, block_count)
                else:
                    multiply_narrow(left, right, product, row, column, ranges, index, block_count)
                index += 1

    return multiply


store_product = make_product(6, is_gradient=False)
add_transposed_product = make_product(4, is_gradient=True)  # its rows are channels, which 6 does not divide
