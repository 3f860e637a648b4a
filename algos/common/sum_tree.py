"""A sum tree, which samples an index in proportion to its priority in logarithmic time.

A node is always recomputed from its children, so the tree is a function of its leaves, and
rounding errors do not accumulate.
"""

from typing import NamedTuple

import numpy as np

from ray_experiments.algos.nn.rng import draw_uniform
from ray_experiments.algos.nn.simd import round_up
from ray_experiments.jit import compile_helper, compile_inline

FAN_OUT = 8  # A node's children fill one cache line.


class SumTree(NamedTuple):
    """All levels in one array, from the leaves to the root's FAN_OUT children."""

    nodes: np.ndarray
    level_starts: np.ndarray


def create_sum_tree(leaf_count: int) -> SumTree:
    """Create a tree whose priorities are all zero."""
    sizes = [round_up(max(leaf_count, 1), FAN_OUT)]
    while sizes[-1] > FAN_OUT:
        sizes.append(round_up(sizes[-1] // FAN_OUT, FAN_OUT))
    return SumTree(np.zeros(sum(sizes)), np.cumsum([0, *sizes[:-1]]))


def recompute_sums(tree: SumTree) -> None:
    """Recompute every level from the leaves, in the same order of additions as `set_priority`."""
    for start, stop in zip(tree.level_starts[:-1], tree.level_starts[1:], strict=True):
        sums = sum(tree.nodes[start:stop].reshape(-1, FAN_OUT).T)
        tree.nodes[stop : stop + (stop - start) // FAN_OUT] = sums


@compile_helper
def set_priority(tree: SumTree, index: int, priority: float) -> None:
    nodes, level_starts = tree
    nodes[index] = priority
    for level in range(1, len(level_starts)):
        index //= FAN_OUT
        first_child = level_starts[level - 1] + index * FAN_OUT
        nodes[level_starts[level] + index] = _sum_children(nodes, first_child)


@compile_helper
def sample_indices(tree: SumTree, key: int, indices: np.ndarray, offsets: np.ndarray) -> None:
    """Fill `indices` with leaves, one from each of that many equal parts of the total priority.

    `offsets` is a working array of the same length. All samples descend one level at a time, so
    that their cache misses overlap.
    """
    nodes, level_starts = tree
    stratum = _sum_children(nodes, level_starts[-1]) / len(indices)
    for i in range(len(indices)):
        indices[i], offsets[i] = 0, (i + draw_uniform(key, i)) * stratum
    for level in range(len(level_starts) - 1, -1, -1):
        for i in range(len(indices)):
            first_index = indices[i] * FAN_OUT
            first_child = np.uint64(level_starts[level] + first_index)
            remaining, chosen, offset = offsets[i], 0, 0.0
            for child in range(FAN_OUT):
                priority = nodes[first_child + np.uint64(child)]
                # Rounding may put the offset past the last child. An empty child is never chosen.
                if (remaining >= 0) & (priority > 0):
                    chosen, offset = child, remaining
                remaining -= priority
            indices[i], offsets[i] = first_index + chosen, offset


@compile_inline
def _sum_children(nodes: np.ndarray, first_child: int) -> float:
    total = 0.0
    for child in range(FAN_OUT):
        total += nodes[np.uint64(first_child + child)]
    return total
