import gymnasium as gym
import numpy as np
import pytest

from ray_experiments.envs.control.batched import RUNNING, TERMINATED
from ray_experiments.envs.control.classic.batch import ClassicBatch

# Gymnasium does part of the arithmetic of these two in single precision.
TOLERANCES = {"MountainCarContinuous-v0": 2e-5, "Acrobot-v1": 2e-5}


def select_pumping_action(env_id, observation, rng):
    """Mostly pushes along the motion, which reaches goals, walls and speed limits."""
    direction = np.sign(observation[-1]) if rng.random() < 0.9 else rng.choice([-1, 0, 1])
    if env_id.startswith("CartPole"):
        return int(direction > 0)
    if env_id in ("Acrobot-v1", "MountainCar-v0"):
        return int(direction + 1)
    return np.float32([direction * rng.uniform(0.5, 3)])  # often beyond the limits


@pytest.mark.parametrize(
    "env_id",
    ["CartPole-v1", "Acrobot-v1", "MountainCar-v0", "MountainCarContinuous-v0", "Pendulum-v1"],
)
def test_matches_gymnasium_step_for_step(env_id):
    env, rng = gym.make(env_id).unwrapped, np.random.default_rng(0)
    batch, slots = ClassicBatch(env.spec.name, width=3), np.array([1])
    tolerance, terminations = TOLERANCES.get(env_id, 0), 0
    for seed in range(8):
        batch.reset(1, seed)
        observation = env.reset(seed=seed)[0]
        np.testing.assert_allclose(batch.observations[1], observation, rtol=0, atol=tolerance)
        for _ in range(200):
            batch.actions[1] = action = select_pumping_action(env_id, observation, rng)
            batch.step(slots)
            if isinstance(env.action_space, gym.spaces.Box):
                action = np.clip(action, env.action_space.low, env.action_space.high)
            observation, reward, terminated, _, _ = env.step(action)
            np.testing.assert_allclose(batch.observations[1], observation, rtol=0, atol=tolerance)
            assert batch.rewards[1] == pytest.approx(reward, abs=1e-8)
            assert batch.statuses[1] == (TERMINATED if terminated else RUNNING)
            if terminated:
                terminations += 1
                break
    assert terminations > 0 or env_id == "Pendulum-v1"
    assert not batch.observations[[0, 2]].any()
