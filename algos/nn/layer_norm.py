"""Layer normalization (Ba et al., arXiv 1607.06450), as `torch.nn.LayerNorm` computes it.

    y = scale · (x − mean(x)) / √(variance(x) + EPSILON) + shift, over the units of one row

A layer's parameters are the last rows of its matrix of weights. See `mlp.MLP`.
"""

import math

import numpy as np

from ray_experiments.algos.nn.simd import LANES, full, keep_first_lanes, load, store, sum_lanes
from ray_experiments.jit import compile_helper

EPSILON = 1e-5

# Rows of a hidden layer's matrix, relative to its end.
SCALES, SHIFTS, BIASES = -3, -2, -1


@compile_helper
def normalize_rows(
    values: np.ndarray, weights: np.ndarray, normalized: np.ndarray, row_count: int, width: int
) -> None:
    """Add the biases to `values[:row_count, :width]`, then normalize and scale them in place.

    The caller adds the shifts. `normalized` receives the values before scaling, and in its last
    column each row's 1 / standard deviation.
    """
    biases, scales = len(weights) + BIASES, len(weights) + SCALES
    inverse_width = np.float32(1 / width)
    # Separate loops let the processor overlap the latencies of several rows.
    for row in range(row_count):
        summed = full(0)
        for column in range(0, width, LANES):
            summed += load(values, (row, column)) + load(weights, (biases, column))
        normalized[row, -1] = sum_lanes(summed) * inverse_width
    for row in range(row_count):
        mean, squares = normalized[row, -1], full(0)
        for column in range(0, width, LANES):
            value = load(values, (row, column)) + load(weights, (biases, column))
            deviation = keep_first_lanes(value - mean, width - column)
            store(normalized, (row, column), deviation)
            squares += deviation * deviation
        variance = sum_lanes(squares) * inverse_width
        normalized[row, -1] = np.float32(1) / math.sqrt(variance + np.float32(EPSILON))
    for row in range(row_count):
        inverse_std = normalized[row, -1]
        for column in range(0, width, LANES):
            value = load(normalized, (row, column)) * inverse_std
            store(normalized, (row, column), value)
            store(values, (row, column), value * load(weights, (scales, column)))


@compile_helper
def backpropagate_normalization(
    deltas: np.ndarray,
    weights: np.ndarray,
    gradient: np.ndarray,
    normalized: np.ndarray,
    row_count: int,
    width: int,
    accumulate: bool,
) -> None:
    """Turn `deltas`, gradients with respect to y, into gradients with respect to x, in place.

    If `accumulate`, also add to the `gradient` of the scales and of the biases.
    """
    biases, scales = len(weights) + BIASES, len(weights) + SCALES
    inverse_width = np.float32(1 / width)
    for row in range(row_count):
        summed = projected = full(0)
        for column in range(0, width, LANES):
            delta = load(deltas, (row, column))
            product = delta * load(normalized, (row, column))
            summed += delta * load(weights, (scales, column))
            projected += product * load(weights, (scales, column))
            if accumulate:
                store(gradient, (scales, column), load(gradient, (scales, column)) + product)
        mean, projection = sum_lanes(summed) * inverse_width, sum_lanes(projected) * inverse_width
        inverse_std = normalized[row, -1]
        for column in range(0, width, LANES):
            delta = load(deltas, (row, column)) * load(weights, (scales, column))
            delta = (delta - mean - projection * load(normalized, (row, column))) * inverse_std
            delta = keep_first_lanes(delta, width - column)
            store(deltas, (row, column), delta)
            if accumulate:
                store(gradient, (biases, column), load(gradient, (biases, column)) + delta)
