"""Products and transposes of small float32 matrices, for compiled code.

BLAS is not used, for two reasons. At these sizes it spends much of its time copying its operands.
And its last bits depend on its threads and on how many rows it is given, whereas here each entry
is summed in one fixed order, so a row of the result does not depend on the other rows.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ray_experiments.algos.nn.simd import (
    LANES,
    LLVM_VECTOR,
    emit_address,
    emit_broadcast,
    emit_llvm_call,
    emit_shuffle,
    load_first_lanes,
    store,
)
from ray_experiments.jit import compile_helper, compile_inline, has_avx512

TILE_ROWS = 4
TILE_DEPTH = 128  # terms summed at a time, so that the part of `b` in use stays in the L1 cache
MAX_TILE_VECTORS = (
    4 if has_avx512() else 1
)  # in vectors. A wider one would not stay in the registers.


@compile_helper
def multiply(
    a: np.ndarray,
    b: np.ndarray,
    out: np.ndarray,
    rows: int,
    depth: int,
    columns: int,
    add: bool,
    tile_depth: int = TILE_DEPTH,
) -> None:
    """Set out[:rows, :columns] = a[:rows, :depth] @ b[:depth, :columns], or add to it if `add`.

    The arrays must be padded: whole tiles are computed, of TILE_ROWS rows and LANES columns.
    The last bits depend on `tile_depth`.
    """
    column = 0
    while column < columns:
        vectors = min(MAX_TILE_VECTORS, (columns - column + LANES - 1) // LANES)
        for start in range(0, depth, tile_depth):
            stop = min(start + tile_depth, depth)
            for row in range(0, rows, TILE_ROWS):
                _multiply_tile(a, b, out, (row, column, vectors, start, stop), add or start > 0)
        column += vectors * LANES


@compile_helper
def transpose(matrix: np.ndarray, out: np.ndarray, rows: int, columns: int) -> None:
    """Set out[:columns, :rows] = matrix[:rows, :columns].T, in blocks of LANES × LANES."""
    for row in range(0, rows, LANES):
        for column in range(0, columns, LANES):
            _transpose_square(matrix, out, row, column)


@compile_inline
def copy_row(
    source: np.ndarray, source_row: int, out: np.ndarray, out_row: int, columns: int
) -> None:
    """Set out[out_row, :columns] = source[source_row, :columns], zero-padded to whole vectors."""
    for column in range(0, columns, LANES):
        values = load_first_lanes(source, (source_row, column), columns - column)
        store(out, (out_row, column), values)


class MatrixEmitter:
    """An emitter of loads and stores at `[row + row_offset, column + column_offset]`."""

    def __init__(self, context: Any, builder: ir.IRBuilder, array_type: Any, array: Any) -> None:
        self._builder = builder
        self._array = (context, builder, array_type, array)

    def emit_address(
        self, row: Any, column: Any, row_offset: int = 0, column_offset: int = 0
    ) -> Any:
        add = self._builder.add
        index = [add(row, row.type(row_offset)), add(column, column.type(column_offset))]
        return emit_address(*self._array, index)

    def load(self, *offset: Any) -> Any:
        return self._builder.load(self._emit_vector_address(*offset), align=4)

    def store(self, value: Any, *offset: Any) -> None:
        self._builder.store(value, self._emit_vector_address(*offset), align=4)

    def _emit_vector_address(self, *offset: Any) -> Any:
        return self._builder.bitcast(self.emit_address(*offset), LLVM_VECTOR.as_pointer())


@intrinsic
def _multiply_tile(_: Any, a: Any, b: Any, out: Any, tile: Any, add: Any) -> Any:
    """Sum terms `start` to `stop` for TILE_ROWS rows and `vectors` vectors of the product.

    The sums stay in registers throughout, and each number loaded takes part in several of them.
    """

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        a, b, out = (
            MatrixEmitter(context, builder, signature.args[i], values[i]) for i in range(3)
        )
        row, column, vectors, start, stop = cgutils.unpack_tuple(builder, values[3])

        def emit_tile(column_offsets: range) -> None:
            offsets = [
                (row_offset, column_offset)
                for row_offset in range(TILE_ROWS)
                for column_offset in column_offsets
            ]
            sums = {offset: cgutils.alloca_once(builder, LLVM_VECTOR) for offset in offsets}
            for offset in offsets:
                builder.store(LLVM_VECTOR(None), sums[offset])
            with cgutils.for_range(builder, stop, start) as term:
                from_b = {
                    column_offset: b.load(term.index, column, 0, column_offset)
                    for column_offset in column_offsets
                }
                for row_offset in range(TILE_ROWS):
                    from_a = emit_broadcast(
                        builder, builder.load(a.emit_address(row, term.index, row_offset))
                    )
                    for column_offset in column_offsets:
                        partial_sum = builder.load(sums[row_offset, column_offset])
                        updated = emit_llvm_call(
                            builder, "fmuladd", from_a, from_b[column_offset], partial_sum
                        )
                        builder.store(updated, sums[row_offset, column_offset])
            with builder.if_then(values[4]):
                for offset in offsets:
                    added = builder.fadd(builder.load(sums[offset]), out.load(row, column, *offset))
                    builder.store(added, sums[offset])
            for offset in offsets:
                out.store(builder.load(sums[offset]), row, column, *offset)

        for count in range(1, MAX_TILE_VECTORS + 1):
            with builder.if_then(builder.icmp_signed("==", vectors, vectors.type(count))):
                emit_tile(range(0, count * LANES, LANES))

    return types.void(a, b, out, tile, add), lower


@intrinsic
def _transpose_square(_: Any, matrix: Any, out: Any, row: Any, column: Any) -> Any:
    """Transpose the 16 × 16 block at `row`, `column`.

    A square of four blocks is transposed by swapping the two that are off its diagonal, and then
    transposing each block. Here the blocks have sides of 8, 4, 2 and 1.
    """

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        matrix, out = (
            MatrixEmitter(context, builder, signature.args[i], values[i]) for i in range(2)
        )
        row, column = values[2:]
        rows = [matrix.load(row, column, row_offset) for row_offset in range(LANES)]
        for side in (8, 4, 2, 1):
            # Lanes from LANES on are the lower row's.
            upper_lanes = [LANES + i - side if i & side else i for i in range(LANES)]
            lower_lanes = [lane + side for lane in upper_lanes]
            for i in range(LANES):
                if not i & side:
                    upper, lower = rows[i], rows[i + side]
                    rows[i] = emit_shuffle(builder, upper, lower, upper_lanes)
                    rows[i + side] = emit_shuffle(builder, upper, lower, lower_lanes)
        for row_offset, transposed_row in enumerate(rows):
            out.store(transposed_row, column, row, row_offset)

    return types.void(matrix, out, row, column), lower


@intrinsic
def get_matrix_view(_: Any, flat: Any, layout: Any) -> Any:
    """Return a matrix view into `flat`. `layout` begins with its start, rows and columns."""
    matrix_type = types.Array(flat.dtype, 2, "C")

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
        start, rows, columns = (
            builder.load(emit_address(context, builder, layout, values[1], [cgutils.intp_t(i)]))
            for i in range(3)
        )
        itemsize = columns.type(4)
        matrix = context.make_array(matrix_type)(context, builder)
        context.populate_array(
            matrix,
            data=emit_address(context, builder, flat, values[0], [start]),
            shape=[rows, columns],
            strides=[builder.mul(columns, itemsize), itemsize],
            itemsize=itemsize,
            meminfo=None,
        )
        return matrix._getvalue()

    return matrix_type(flat, layout), lower
