"""The Triton build of each task, against Gymnasium."""

import math

import gymnasium as gym
import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from ray_experiments.algos.gpu.dynamics import get_dynamics
from ray_experiments.algos.gpu.learner import get_device
from ray_experiments.algos.gpu.shapes import TASKS
from tests.envs.control.test_classic_tasks import select_pumping_action

STEP_COUNT = tl.constexpr(1024)


@triton.jit
def apply_dynamics(table, start: tl.constexpr, observe: tl.constexpr, step: tl.constexpr):
    """A row's 32 columns hold 9 inputs, two observations of up to 6, a reward and an ending."""
    rows = table + 32 * tl.arange(0, STEP_COUNT)
    uniform, state = (), ()
    for index in tl.static_range(4):
        uniform += (tl.load(rows + index),)
        state += (tl.load(rows + 4 + index),)
    state, reward, terminated = step(state, tl.load(rows + 8))
    initial_observation, next_observation = observe(start(uniform)), observe(state)
    for index in tl.static_range(len(next_observation)):
        tl.store(rows + 9 + index, initial_observation[index])
        tl.store(rows + 15 + index, next_observation[index])
    tl.store(rows + 21, reward)
    tl.store(rows + 22, tl.where(terminated, 1.0, 0.0))


@pytest.mark.parametrize("env_id", [env_id for env_id in TASKS if env_id != "CartPole-v0"])
def test_matches_gymnasium_step_for_step(env_id):
    """Every step starts from Gymnasium's state, since rounding errors grow along a trajectory."""
    env, rng, size = gym.make(env_id), np.random.default_rng(0), TASKS[env_id].observation_size
    expected, ended = np.zeros((STEP_COUNT.value, 32), np.float32), True
    for index, row in enumerate(expected):
        if ended:
            uniform = np.random.default_rng(index).random(4)
            observation = initial_observation = env.reset(seed=index)[0]
        state = list(env.unwrapped.state)
        if env_id == "Pendulum-v1":  # Gymnasium's angle is unbounded, and the GPU's is wrapped.
            state = [math.remainder(state[0], math.tau), state[1], *observation[:2]]
        action = select_pumping_action(env_id, observation, rng)
        row[:4], row[9 : 9 + size] = uniform, initial_observation
        row[4:8], row[8:9] = [*state, 0, 0][:4], action
        if isinstance(env.action_space, gym.spaces.Box):
            action = np.clip(action, env.action_space.low, env.action_space.high)
        observation, reward, terminated, truncated, _ = env.step(action)
        row[15 : 15 + size], row[21], row[22] = observation, reward, terminated
        ended = terminated or truncated

    table = torch.tensor(expected, device=get_device())
    table[:, 9:] = 0
    apply_dynamics[(1,)](table, *get_dynamics(TASKS[env_id].name))
    tolerance = 2e-4 if env_id == "Acrobot-v1" else 2e-6  # Acrobot's step amplifies rounding.
    np.testing.assert_allclose(table.cpu(), expected, rtol=1e-6, atol=tolerance)
    assert expected[:, 22].any() or env_id == "Pendulum-v1"
