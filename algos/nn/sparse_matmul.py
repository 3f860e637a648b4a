"""Matrix products that skip the zeros of their left operand, of which ReLU leaves half or more.

The nonzero entries of BLOCK consecutive terms are the set bits of one int64 mask. Where there are
too few zeros to gain from, the dense product runs instead. Both sum the same terms in the same
order, so for finite operands the choice changes no bit of the result.

If `masks` is None, each function is `matmul.multiply`, and Numba compiles nothing else.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ray_experiments.algos.nn.matmul import TILE_ROWS, MatrixEmitter, multiply
from ray_experiments.algos.nn.simd import (
    LANES,
    LLVM_VECTOR,
    emit_broadcast,
    emit_llvm_call,
    find_nonzero_lanes,
    load,
)
from ray_experiments.jit import compile_helper, compile_inline, has_avx512

BLOCK = 64  # the terms in a mask, and the columns in a tile. That part of `b` fits the L1 cache.
MIN_TERMS = 16  # With fewer terms in each sum, finding the zeros costs more than it saves.

# A nonzero entry costs the latency of one multiply-add. In that time the dense product does this
# many multiply-adds of single numbers.
DENSE_OPERATIONS_PER_ENTRY = 160 if has_avx512() else 80


def create_masks(width: int) -> np.ndarray:
    """Return the working array for left operands of at most BLOCK rows and `width` columns."""
    return np.zeros((-(-width // BLOCK), BLOCK), np.int64)


@compile_helper
def multiply_sparse(
    a: np.ndarray,
    b: np.ndarray,
    out: np.ndarray,
    rows: int,
    depth: int,
    columns: int,
    masks: np.ndarray | None,
) -> None:
    """Set out[:rows, :columns] = a[:rows, :depth] @ b[:depth, :columns], for padded arrays."""
    if masks is None:
        multiply(a, b, out, rows, depth, columns, False)
    elif depth < MIN_TERMS or not _fill_masks(a, masks, rows, depth, columns):
        multiply(a, b, out, rows, depth, columns, False, BLOCK)
    else:
        for column in range(0, columns, BLOCK):
            vectors = (min(BLOCK, columns - column) + LANES - 1) // LANES
            for start in range(0, depth, BLOCK):
                for row in range(rows):
                    mask = masks[start // BLOCK, row]
                    _multiply_row(a, b, out, (row, column, vectors, start, mask), start > 0)


@compile_helper
def multiply_transposed_sparse(
    a: np.ndarray,
    b: np.ndarray,
    out: np.ndarray,
    rows: int,
    depth: int,
    columns: int,
    masks: np.ndarray | None,
) -> None:
    """Add a[:depth, :rows].T @ b[:depth, :columns] to `out`. `depth` is at most BLOCK."""
    transposed = a.T
    if masks is None:  # noqa: SIM114 - Numba prunes only a branch with this condition alone
        multiply(transposed, b, out, rows, depth, columns, True)
    elif min(rows, depth) < MIN_TERMS or not _fill_masks(a, masks, depth, rows, columns):
        multiply(transposed, b, out, rows, depth, columns, True)
    else:
        for first in range(0, rows, BLOCK):
            block_masks = masks[first // BLOCK]
            for term in range(depth, BLOCK):
                block_masks[term] = 0
            _transpose_bits(block_masks)
        for column in range(0, columns, BLOCK):
            vectors = (min(BLOCK, columns - column) + LANES - 1) // LANES
            for row in range(rows):
                mask = masks[row // BLOCK, row % BLOCK]
                if mask != 0:
                    _multiply_row(transposed, b, out, (row, column, vectors, 0, mask), True)


@compile_helper
def _fill_masks(a: np.ndarray, masks: np.ndarray, rows: int, width: int, columns: int) -> bool:
    """Mark the nonzeros of a[:rows, :width]. Return whether to skip zeros for `columns` columns.

    `a` must be zero from `width` to the next multiple of LANES.
    """
    nonzero_count = 0
    for start in range(0, width, BLOCK):
        block_masks, block_width = masks[start // BLOCK], width - start
        for row in range(rows):
            mask = 0
            for offset in range(0, BLOCK, LANES):
                if offset < block_width:
                    mask |= find_nonzero_lanes(load(a, (row, start + offset))) << offset
            block_masks[np.uint64(row)] = mask
            nonzero_count += _count_set_bits(mask)
    dense_operations = max(rows, TILE_ROWS) * width * min(columns, BLOCK)
    return nonzero_count * DENSE_OPERATIONS_PER_ENTRY < dense_operations


@compile_inline
def _transpose_bits(masks: np.ndarray) -> None:
    """Transpose a 64 × 64 matrix of bits, by swapping blocks as `matmul._transpose_square` does."""
    side, low_bits = 32, 0xFFFFFFFF  # The low half of each group of 2 · `side` bits is set.
    while side:
        for i in range(32):
            upper = np.uint64(i + (i & -side))
            lower = upper + np.uint64(side)
            difference = ((masks[upper] >> side) ^ masks[lower]) & low_bits
            masks[upper] ^= difference << side
            masks[lower] ^= difference
        side >>= 1
        low_bits ^= low_bits << side


@intrinsic
def _count_set_bits(_: Any, mask: Any) -> Any:
    return types.int64(mask), lambda context, builder, signature, values: builder.ctpop(values[0])


@intrinsic
def _multiply_row(_: Any, a: Any, b: Any, out: Any, tile: Any, add: Any) -> Any:
    """Sum the terms from `start` that `mask` marks, for `vectors` vectors of one row."""

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        a, b, out = (
            MatrixEmitter(context, builder, signature.args[i], values[i]) for i in range(3)
        )
        row, column, vectors, start, mask = cgutils.unpack_tuple(builder, values[3])

        def emit_row(offsets: range) -> None:
            sums = {
                offset: cgutils.alloca_once_value(builder, LLVM_VECTOR(None)) for offset in offsets
            }
            remaining = cgutils.alloca_once_value(builder, mask)
            with cgutils.for_range(builder, builder.ctpop(mask)):
                bits = builder.load(remaining)
                term = builder.add(start, builder.cttz(bits, cgutils.true_bit))
                builder.store(builder.and_(bits, builder.sub(bits, bits.type(1))), remaining)
                from_a = emit_broadcast(builder, builder.load(a.emit_address(row, term)))
                for offset, partial_sum in sums.items():
                    from_b = b.load(term, column, 0, offset)
                    updated = emit_llvm_call(
                        builder, "fmuladd", from_a, from_b, builder.load(partial_sum)
                    )
                    builder.store(updated, partial_sum)
            with builder.if_then(values[4]):
                for offset, total in sums.items():
                    added = builder.fadd(builder.load(total), out.load(row, column, 0, offset))
                    builder.store(added, total)
            for offset, total in sums.items():
                out.store(builder.load(total), row, column, 0, offset)

        for count in range(1, BLOCK // LANES + 1):
            with builder.if_then(builder.icmp_signed("==", vectors, vectors.type(count))):
                emit_row(range(0, count * LANES, LANES))

    return types.void(a, b, out, tile, add), lower
