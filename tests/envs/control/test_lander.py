import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from ray_experiments.envs.control.factory import COURSE_LANDER, EnvDefinition, make_env

pytestmark = pytest.mark.filterwarnings("ignore:builtin type .* has no __module__")


def select_heuristic_action(observation, rng=None):
    tilt = (
        min(max(0.5 * (observation[0] - observation[8]) + observation[2], -0.4), 0.4)
        - observation[4]
        - 2 * observation[5]
    )
    side = 0 if tilt > 0.1 else 2 if tilt < -0.1 else 1
    return side + 3 * (observation[3] < -0.15 - 0.4 * observation[1])


def test_passes_gymnasiums_checks():
    check_env(gym.make(COURSE_LANDER, render_mode="rgb_array").unwrapped)


@pytest.mark.parametrize("seed", range(5))
def test_with_the_pad_in_the_middle_it_moves_as_gymnasiums_lander_does(seed):
    actual = make_env(EnvDefinition(COURSE_LANDER))
    reference = make_env(EnvDefinition("LunarLanderContinuous-v3"))
    observation, _ = actual.reset(seed=seed, options={"pad": 5})
    expected, _ = reference.reset(seed=seed)
    done = False
    while not done:
        np.testing.assert_allclose(observation[:8], expected * [1, 2 / 3, *[1] * 6], atol=1e-6)
        action = select_heuristic_action(observation)
        observation, _, done, _, _ = actual.step(action)
        expected, *_ = reference.step(
            np.array([0.75 if action >= 3 else -0.75, 0.75 * (action % 3 - 1)])
        )
    assert observation[6] or observation[7], "the comparison should include a touchdown"


def test_the_pad_is_flat_and_has_nine_positions():
    env = make_env(EnvDefinition(COURSE_LANDER)).unwrapped
    centres = set()
    for seed in range(100):
        centres.add(round(float(env.reset(seed=seed)[0][8]), 3))
        on_pad = [y for x, y in env.terrain if env.pad[0] <= x <= env.pad[1]]
        assert on_pad == pytest.approx([3.3] * 3)
    assert sorted(centres) == pytest.approx(np.linspace(-0.8, 0.8, 9))


# Measured on the course's own file: episodes, return and length with their standard errors, and
# the share of episodes that end with +100.
COURSE = {
    "random": (lambda observation, rng: rng.integers(6), 2000, (-293.1, 3.3), (115.4, 0.8), 0.022),
    "coasting": (lambda observation, rng: 1, 2000, (-183.8, 1.4), (69.9, 0.3), 0.040),
    "controller": (select_heuristic_action, 1000, (167.2, 1.8), (256.1, 3.3), 0.727),
}


@pytest.mark.parametrize("fraction", [0.15, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", COURSE)
def test_statistics_match_the_courses_lander(name, fraction):
    policy, episodes, returns, lengths, landed = COURSE[name]
    env, rng = make_env(EnvDefinition(COURSE_LANDER)), np.random.default_rng(0)
    outcomes = []
    for seed in range(round(fraction * episodes)):
        observation, _ = env.reset(seed=seed)
        rewards, done = [], False
        while not done:
            observation, reward, terminated, truncated, _ = env.step(policy(observation, rng))
            rewards.append(reward)
            done = terminated or truncated
        outcomes.append((sum(rewards), len(rewards), reward == 100))

    landings = (landed, np.sqrt(landed * (1 - landed) / episodes))
    for actual, (mean, error) in zip(
        np.transpose(outcomes), (returns, lengths, landings), strict=True
    ):
        error_of_difference = np.hypot(error, actual.std(ddof=1) / np.sqrt(len(actual)))
        assert abs(actual.mean() - mean) < 3 * error_of_difference
