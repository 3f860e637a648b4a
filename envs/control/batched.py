"""The interface of batched environments, which step several episodes in one call."""

from abc import ABC, abstractmethod

import numpy as np

# An episode's termination status after a step. UNSTABLE means that the simulation diverged.
RUNNING, TERMINATED, TRUNCATED, UNSTABLE = range(4)


class BatchedEnv(ABC):
    """`width` independent environments, each running one episode.

    The caller writes `actions` and reads the other arrays. All have one row per environment and are
    updated in place. A row of `actions` is as `ActionSpace` describes it, and stepping never
    changes it: only the simulator's copy is clipped. The caller applies time limits.
    """

    def __init__(self, width: int, observation_size: int, action_columns: int) -> None:
        self.width = width
        self.observations = np.zeros((width, observation_size), np.float32)
        self.actions = np.zeros((width, action_columns), np.float32)
        self.rewards = np.zeros(width)
        self.statuses = np.zeros(width, np.int8)

    @abstractmethod
    def reset(self, env_index: int, seed: int) -> None:
        """Start the episode that Gymnasium's `reset(seed=seed)` starts."""

    @abstractmethod
    def step(self, env_indices: np.ndarray) -> None:
        """Advance the environments `env_indices` (ascending int64) by one step."""

    def close(self) -> None:  # noqa: B027 - most tasks hold nothing but memory
        """Release the simulator's resources."""
