"""Normalization of observations and rewards by their running mean and variance."""

import numpy as np

from ray_experiments.envs.control import batched
from ray_experiments.jit import compile_helper, compile_kernel, njit

EPSILON = 1e-8
MAX_NORMALIZED = 10.0  # Normalized values are clipped to ± this.
NO_NORMALIZER = np.zeros((2, 0), np.float32)  # leaves observations unchanged


def create_statistics(size: int) -> np.ndarray:
    """Return (3, size): the initial count, mean and variance of each component.

    As in Gymnasium and Stable-Baselines3, they start as a tiny weight on mean 0 and variance 1.
    """
    return np.repeat([[1e-4], [0.0], [1.0]], size, axis=1)


@njit(error_model="numpy")
def update_statistics(statistics: np.ndarray, rows: np.ndarray) -> None:
    """Add `rows`, (n, size), to the statistics in place, one at a time (Welford's method)."""
    for row in range(len(rows)):
        for i in range(rows.shape[1]):
            count, mean, variance = statistics[0, i], statistics[1, i], statistics[2, i]
            delta = rows[row, i] - mean
            weight = 1 / (count + 1)
            statistics[0, i] = count + 1
            statistics[1, i] = mean + weight * delta
            statistics[2, i] = (1 - weight) * (variance + weight * delta * delta)


@njit(error_model="numpy")
def compute_normalizer(statistics: np.ndarray) -> np.ndarray:
    """Return the normalizer, (2, size) float32: the means, and 1 / the standard deviations."""
    normalizer = np.empty((2, statistics.shape[1]), np.float32)
    for i in range(statistics.shape[1]):
        normalizer[0, i] = statistics[1, i]
        normalizer[1, i] = 1 / np.sqrt(statistics[2, i] + EPSILON)
    return normalizer


@compile_helper
def normalize_component(value: np.float32, normalizer: np.ndarray, i: int) -> np.float32:
    """Standardize and clip `value`, component `i` of an observation, if there is a `normalizer`."""
    if normalizer.size == 0:
        return value
    limit = np.float32(MAX_NORMALIZED)
    return min(max((value - normalizer[0, i]) * normalizer[1, i], -limit), limit)


@compile_kernel
def normalize_observations(observations: np.ndarray, normalizer: np.ndarray) -> None:
    """Normalize each row of `observations` in place."""
    for row in range(len(observations)):
        for i in range(observations.shape[1]):
            observations[row, i] = normalize_component(observations[row, i], normalizer, i)


@compile_kernel
def fill_discounted_returns(
    rewards: np.ndarray,
    statuses: np.ndarray,
    discount: float,
    running_returns: np.ndarray,
    out: np.ndarray,
) -> None:
    """Set out[t] = rewards[t] + discount · out[t − 1] within each episode.

    Rewards are scaled by the standard deviation of these sums. `running_returns` holds each
    environment's sum at the end of the previous batch, and is updated in place.
    """
    steps = len(rewards) // len(running_returns)
    for env in range(len(running_returns)):
        for row in range(env * steps, (env + 1) * steps):
            out[row, 0] = rewards[row] + discount * running_returns[env]
            running_returns[env] = out[row, 0] if statuses[row] == batched.RUNNING else 0.0
