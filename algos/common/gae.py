"""Generalised advantage estimation (Schulman et al. 2016, arXiv 1506.02438)."""

import numpy as np

from ray_experiments.jit import njit


@njit
def fill_advantages(
    rewards: np.ndarray,
    values: np.ndarray,
    next_values: np.ndarray,
    last_steps: np.ndarray,
    discount: float,
    lmbda: float,
    advantages: np.ndarray,
) -> None:
    """Compute A[t] = δ[t] + γλ A[t + 1], where δ[t] = r[t] + γ V'[t] − V[t].

    All arrays have one entry per step, with segments of consecutive steps concatenated.

    Args:
        next_values: V', the value of the state that the step led to: 0 after a termination, but
            not after a time limit or at the end of a batch.
        last_steps: True at the last step of each segment, where the recursion restarts.
        advantages: Receives the result.
    """
    decay = discount * lmbda
    advantage = 0.0
    for t in range(len(rewards) - 1, -1, -1):
        if last_steps[t]:
            advantage = 0.0
        td_error = rewards[t] + discount * next_values[t] - values[t]
        advantage = td_error + decay * advantage
        advantages[t] = advantage
