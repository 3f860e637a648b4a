import random

import gymnasium as gym
import numpy as np
import pytest

from ray_experiments.envs.control.catalog import describe_env
from ray_experiments.envs.control.factory import EnvDefinition, WrapperDefinition
from ray_experiments.errors import InputError


class Dice(gym.Env):
    """Shows `size` random numbers, for four steps."""

    action_space = gym.spaces.Discrete(2)

    def __init__(self, size=3):
        self.size = size
        self.observation_space = gym.spaces.Box(0, 1, (size,))

    def draw_observation(self):
        return self.np_random.random(self.size)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return self.draw_observation(), {}

    def step(self, action):
        self.age += 1
        return self.draw_observation(), 1.0, self.age == 4, False, {}


def create_modified_env(reset=lambda result: result, step=lambda result: result):
    """Return a subclass of Dice that maps the results of `reset` and `step`."""

    class Changed(Dice):
        def reset(self, *, seed=None, options=None):
            return reset(super().reset(seed=seed))

        def step(self, action):
            return step(super().step(action))

    return Changed


class TakesNoSeed(Dice):
    def reset(self):
        return super().reset()


WITHOUT_INFO = create_modified_env(reset=lambda result: result[0])
OLD_STEP = create_modified_env(step=lambda result: (*result[:3], {}))


@pytest.mark.parametrize(
    ("definition", "message"),
    [
        (EnvDefinition(WITHOUT_INFO), r"reset returns no info.*\(observation, info\)"),
        (EnvDefinition(WITHOUT_INFO, {"size": 2}), "reset returns no info"),
        (EnvDefinition(OLD_STEP), "4 values, as the old Gym API did.*terminated, truncated"),
        (EnvDefinition(OLD_STEP, {"max_episode_steps": 9}), "terminated, truncated"),
        (EnvDefinition(TakesNoSeed), "Gymnasium requires reset"),
        (
            EnvDefinition(create_modified_env(reset=lambda result: (0.5, {}))),
            "reset.*3 numbers, not 1",
        ),
        (
            EnvDefinition(create_modified_env(step=lambda result: ([1, 2], *result[1:]))),
            "step.*3 numbers, not 2",
        ),
        (
            EnvDefinition(
                create_modified_env(step=lambda result: (None, *result[1:])), {"size": 1}
            ),
            "it is None",
        ),
        (EnvDefinition(create_modified_env(step=lambda result: None)), "step returns a NoneType"),
    ],
)
def test_an_api_violation_is_reported(definition, message):
    with pytest.raises(InputError, match=message):
        describe_env(definition)


@pytest.mark.parametrize(
    "definition",
    [
        EnvDefinition(WITHOUT_INFO, {"size": 1}),  # its first entry is still the whole observation
        EnvDefinition(create_modified_env(reset=lambda result: [result[0].tolist(), None])),
        EnvDefinition(create_modified_env(reset=lambda result: (result[0].reshape(3, 1), {}))),
        EnvDefinition(
            create_modified_env(step=lambda result: [result[0], 1, int(result[2]), 0, []])
        ),
    ],
)
def test_unambiguous_api_deviations_are_accepted(definition):
    assert describe_env(definition).independent


class IgnoresItsSeed(Dice):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=None)


class GetsHarder(Dice):
    episodes = 0

    def step(self, action):
        observation, _, terminated, _, _ = super().step(action)
        self.episodes += terminated
        return observation, float(self.episodes < 10), terminated, False, {}


class OneAtATime(Dice):
    is_open = False

    def __init__(self):
        assert not OneAtATime.is_open
        OneAtATime.is_open = True
        super().__init__()

    def close(self):
        OneAtATime.is_open = False


class FailsLate(Dice):
    """It suits a study whose `ep_len` is at most 50."""

    def step(self, action):
        assert self.age < 50
        return *super().step(action)[:2], False, False, {}


class UsesGlobals(Dice):
    def draw_observation(self):
        return np.random.random(self.size) * random.random()  # noqa: NPY002


@pytest.mark.parametrize(
    ("definition", "repeatable", "independent"),
    [
        (EnvDefinition(Dice), True, True),
        (EnvDefinition("Taxi-v3"), True, True),
        (EnvDefinition(UsesGlobals), True, False),
        (EnvDefinition(OneAtATime), True, False),
        (EnvDefinition(FailsLate), True, True),
        (EnvDefinition(IgnoresItsSeed), False, False),
        (EnvDefinition(GetsHarder), False, False),
        (
            EnvDefinition(Dice, {}, (WrapperDefinition("gymnasium.wrappers.NormalizeReward"),)),
            False,
            False,
        ),
    ],
)
def test_repeatability_and_independence_are_detected(definition, repeatable, independent):
    before = random.getstate()
    info = describe_env(definition)
    assert (info.repeatable, info.independent) == (repeatable, independent)
    assert random.getstate() == before
