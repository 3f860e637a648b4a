import functools

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete

from ray_experiments.algos.ppo.config import PPOConfig
from ray_experiments.algos.ppo.learner import PPOLearner, PPOSampler
from ray_experiments.envs.control import catalog
from ray_experiments.envs.control.factory import EnvDefinition

ACTION_SPACES = {
    "Discrete": Discrete(3, start=-1),
    "MultiDiscrete": MultiDiscrete([2, 5, 3]),
    "MultiBinary": MultiBinary(3),
    "Box": Box(-1, 1, (3,)),
    "integer Box": Box(-2, 2, (2, 1), np.int64),
}


class Drift(gym.Env):
    """A noisy walk that actions push. It terminates at random, and asserts valid actions."""

    observation_space = Box(-np.inf, np.inf, (5,))

    def __init__(self, actions):
        self.action_space = ACTION_SPACES[actions]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.np_random.normal(1, 2, 5)
        return self.position.astype(np.float32), {}

    def step(self, action):
        assert self.action_space.contains(action)
        push = float(np.sum(action))
        self.position = 0.9 * self.position + 0.1 * push + self.np_random.normal(0, 0.3, 5)
        terminated = self.np_random.random() < 0.06
        return self.position.astype(np.float32), push * self.position[0], terminated, False, {}


@functools.cache
def describe_test_env(env):
    definition = (
        EnvDefinition(Drift, {"actions": env}) if env in ACTION_SPACES else EnvDefinition(env)
    )
    return definition, catalog.describe_env(definition)


@pytest.fixture
def create_run():
    """A factory of (learner, sampler factory), for an id or a key of ACTION_SPACES."""

    def make(env, seed=1, iterations=4, **parameters):
        definition, info = describe_test_env(env)
        config = PPOConfig(**parameters)
        return PPOLearner(config, info, seed, iterations), lambda: PPOSampler(
            definition, info, config
        )

    return make
