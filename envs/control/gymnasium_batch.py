"""Ordinary Gymnasium environments behind the batched interface."""

import random
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from ray_experiments.envs.control.batched import (
    RUNNING,
    TERMINATED,
    TRUNCATED,
    UNSTABLE,
    BatchedEnv,
)
from ray_experiments.envs.control.factory import get_instability_slice, get_mujoco_data
from ray_experiments.envs.control.spaces import ActionSpace, ObservationSpace


class GymnasiumBatch(BatchedEnv):
    """Gymnasium environments that are stepped sequentially.

    Args:
        envs: Copies of one environment.
        clip: Whether Box actions are clipped to the space.
        seed_globals: Whether a reset also seeds `random` and `numpy.random`, from which many
            environments draw.
    """

    def __init__(self, envs: Sequence[gym.Env], clip: bool, seed_globals: bool = True) -> None:
        self._envs, self._clip, self._seed_globals = envs, clip, seed_globals
        self._observation_space = ObservationSpace(envs[0].observation_space)
        self._action_space = ActionSpace(envs[0].action_space)
        # The shape of an observation that needs no flattening, if there is one.
        is_vector = self._observation_space.is_vector
        self._flat_shape = (self._observation_space.size,) if is_vector else None
        self._instabilities = [_get_instability_counts(env) for env in envs]
        super().__init__(len(envs), self._observation_space.size, self._action_space.columns)

    def reset(self, env_index: int, seed: int) -> None:
        if self._seed_globals:
            seed_global_generators(seed)
        observation = self._envs[env_index].reset(seed=seed)[0]
        self.observations[env_index] = self._observation_space.flatten(observation)

    def step(self, env_indices: np.ndarray) -> None:
        # A cheap simulator's step takes microseconds, so the usual cases skip their conversions.
        actions = self._action_space.from_rows(self.actions.take(env_indices, axis=0), self._clip)
        flat_shape = self._flat_shape
        for env_index, action in zip(env_indices.tolist(), actions, strict=True):
            observation, reward, terminated, truncated, _ = self._envs[env_index].step(action)
            if type(observation) is not np.ndarray or observation.shape != flat_shape:
                observation = self._observation_space.flatten(observation)
            self.observations[env_index] = observation
            self.rewards[env_index] = reward if type(reward) is float else convert_reward(reward)
            counts = self._instabilities[env_index]
            if counts is not None and any(counts.tolist()):
                self.statuses[env_index] = UNSTABLE
            elif terminated:
                self.statuses[env_index] = TERMINATED
            elif truncated:
                self.statuses[env_index] = TRUNCATED
            else:
                self.statuses[env_index] = RUNNING

    def close(self) -> None:
        for env in self._envs:
            env.close()


def seed_global_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002


def convert_reward(reward: Any) -> float:
    """Convert a reward of any numeric type, or of any shape with one element, to a float."""
    if isinstance(reward, float):
        return reward
    return float(np.asarray(reward).item())


def _get_instability_counts(env: gym.Env) -> np.ndarray | None:
    """Return a view of MuJoCo's instability warning counters, or None for another simulator."""
    data = get_mujoco_data(env)
    return None if data is None else data.warning.number[get_instability_slice()]
