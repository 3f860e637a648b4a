"""A tiny environment whose episodes are known in advance."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces


class Countdown(gym.Env):
    """Lasts one of `lengths` steps, pays `reward` for each, and shows its age and its length."""

    def __init__(self, lengths=(3,), reward=1.0, action_space=None, global_rng=False):
        self.lengths, self.reward, self.global_rng = lengths, reward, global_rng
        self.observation_space = spaces.Box(0, np.inf, (2,))
        self.action_space = spaces.Discrete(2) if action_space is None else action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        self.length = (np.random if self.global_rng else self.np_random).choice(self.lengths)
        return np.float32([0, self.length]), {}

    def step(self, action):
        assert self.age < self.length, "stepped after the end"
        assert action in self.action_space
        self.age += 1
        return np.float32([self.age, self.length]), self.reward, self.age == self.length, False, {}


@pytest.fixture
def countdown():
    gym.register("Countdown-v0", Countdown)
    yield "Countdown-v0"
    del gym.registry["Countdown-v0"]
