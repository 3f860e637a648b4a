"""Adam (Kingma and Ba, arXiv 1412.6980), on a network's flat vector of weights."""

import math

import numpy as np

from ray_experiments.algos.nn.simd import LANES, absolute, full, load, sqrt, store, sum_lanes, where
from ray_experiments.jit import compile_helper

BETA_1, BETA_2, EPSILON = 0.9, 0.999, 1e-5

# A dead unit's moments decay towards subnormal numbers, on which many processors are very slow.
MIN_MOMENT = 1e-30


@compile_helper
def apply_adam_step(
    weights: np.ndarray,
    gradient: np.ndarray,
    moments: np.ndarray,
    step: int,
    learning_rate: float,
    scale: float,
    epsilon: float = EPSILON,
) -> None:
    """Take one Adam step on `weights` with `scale * gradient`, and reset `gradient` to zero.

    Args:
        moments: (2, weights), the running means of the gradient and of its square.
        step: The number of steps taken, including this one.
    """
    corrected_rate = learning_rate / (1 - math.pow(BETA_1, float(step)))
    square_correction = 1 / (1 - math.pow(BETA_2, float(step)))
    for i in range(0, len(weights), LANES):
        scaled_gradient = load(gradient, i) * scale
        mean = BETA_1 * load(moments, (0, i)) + (1 - BETA_1) * scaled_gradient
        square = BETA_2 * load(moments, (1, i)) + (1 - BETA_2) * scaled_gradient * scaled_gradient
        change = corrected_rate * mean / (sqrt(square * square_correction) + epsilon)
        store(weights, i, load(weights, i) - change)
        store(moments, (0, i), where(absolute(mean) < MIN_MOMENT, 0, mean))
        store(moments, (1, i), where(square < MIN_MOMENT, 0, square))
        store(gradient, i, full(0))


@compile_helper
def interpolate_weights(target: np.ndarray, weights: np.ndarray, tau: float) -> None:
    """Set target = (1 − tau) · target + tau · weights, which is Polyak averaging."""
    for i in range(0, len(weights), LANES):
        old, new = load(target, i), load(weights, i)
        store(target, i, new if tau == 1 else old + tau * (new - old))


@compile_helper
def compute_clip_factor(squared_norm: float, max_norm: float) -> float:
    """Return the factor that scales a gradient down to `max_norm`, as PyTorch computes it."""
    return min(1.0, max_norm / (math.sqrt(squared_norm) + 1e-6))


@compile_helper
def compute_squared_norm(gradient: np.ndarray) -> float:
    squares = full(0)
    for i in range(0, len(gradient), LANES):
        squares += load(gradient, i) * load(gradient, i)
    return np.float64(sum_lanes(squares))
