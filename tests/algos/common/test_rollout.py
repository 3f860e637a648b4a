"""Rollouts with action selections other than PPO's, whose tests are in `tests/algos/ppo`."""

import numpy as np
import pytest

from ray_experiments.algos.common.normalization import NO_NORMALIZER
from ray_experiments.algos.common.rollout import (
    RolloutRequest,
    RolloutSampler,
    create_episode_states,
)
from ray_experiments.algos.nn.mlp import create_mlp, get_unpadded_views
from ray_experiments.envs.control.catalog import describe_env
from ray_experiments.envs.control.factory import EnvDefinition
from ray_experiments.jit import compile_inline


@compile_inline
def select_greedy_action(outputs, row, action, parameters):
    action[0] = outputs[1, row] > outputs[0, row]
    return 0.0


@compile_inline
def select_constant_action(outputs, row, action, parameters):
    action[0] = parameters[0]
    return -1.0


def sample_batch(env_kwargs, select_action, parameter):
    """Roll out CartPole with a linear actor whose second output is the pole's angle."""
    definition = EnvDefinition("CartPole-v1", env_kwargs)
    env_info = describe_env(definition, play=False)
    actor = create_mlp(4, 2, n_layers=0, size=1, activation="relu")
    get_unpadded_views(actor, actor.weights)[0][2, 1] = 1
    request = RolloutRequest(
        iteration=0,
        steps_per_env=50,
        weights=actor.weights.copy(),
        normalizer=NO_NORMALIZER,
        selection_parameters=np.array([parameter]),
        episodes=create_episode_states(np.arange(3), env_info),
        actions_so_far=[np.zeros((0, 1), np.float32)] * 3,
    )
    return RolloutSampler(definition, env_info, actor, select_action).sample(request).batch


@pytest.mark.parametrize(
    "env_kwargs", [{}, {"sutton_barto_reward": False}], ids=["compiled", "gymnasium"]
)
def test_each_sampler_uses_its_own_action_selection(env_kwargs):
    batch = sample_batch(env_kwargs, select_greedy_action, parameter=0)
    np.testing.assert_array_equal(batch.actions[:, 0], batch.observations[:, 2] > 0)
    assert 0 < batch.actions.mean() < 1

    for action in (0, 1):
        batch = sample_batch(env_kwargs, select_constant_action, parameter=action)
        assert (batch.actions == action).all()
        assert (batch.log_probabilities == -1).all()
        accelerations = (batch.next_observations - batch.observations)[:, 1]
        assert ((accelerations > 0) == action).all()
