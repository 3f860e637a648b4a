"""Evaluation episodes of any function from an observation to an action."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ray_experiments.envs.control.factory import EnvDefinition, get_step_limit, make_env
from ray_experiments.envs.control.gymnasium_batch import convert_reward, seed_global_generators
from ray_experiments.envs.control.probe import preserve_global_generators

DEFAULT_EVALUATION_STEP_LIMIT = 10_000  # A greedy policy may never end an episode.


def get_evaluation_step_limit(definition: EnvDefinition, ep_len: int | None = None) -> int:
    return ep_len or get_step_limit(definition) or DEFAULT_EVALUATION_STEP_LIMIT


def compute_episode_returns(
    policy: Callable[[Any], Any], definition: EnvDefinition, seeds: Sequence[int]
) -> np.ndarray:
    """Return one episode's undiscounted return per seed, in a new environment.

    The global random generators are seeded for each episode, and restored afterwards.
    """
    returns, limit = np.zeros(len(seeds)), get_evaluation_step_limit(definition)
    with preserve_global_generators(), make_env(definition) as env:
        for episode, seed in enumerate(seeds):
            seed_global_generators(seed)
            observation, _ = env.reset(seed=seed)
            for _ in range(limit):
                observation, reward, terminated, truncated, _ = env.step(policy(observation))
                returns[episode] += convert_reward(reward)
                if terminated or truncated:
                    break
    return returns
