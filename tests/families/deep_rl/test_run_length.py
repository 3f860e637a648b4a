"""Runs of the built-in learners end near `total_steps`, and captions state the steps that ran."""

import numpy as np
import pytest

from ray_experiments.results.summary import build_summary

SMALL_NETWORK = {"n_layers": 1, "size": 8}


def get_batch_sizes(results):
    """Map each instance's `batch_size` to the sizes of the batches that its one run sampled."""
    curves = results.curves()
    return curves.groupby("batch_size")["TimestepsThisBatch"].agg(list).to_dict()


@pytest.mark.parametrize("env", ["CartPole-v1", "FrozenLake-v1"])
def test_ppo_shortens_a_last_batch_that_would_exceed_total_steps_by_over_5_percent(stored, env):
    grid = SMALL_NETWORK | {"batch_size": [100, 300, 350, 2000], "n_envs": 5, "epochs": 1}
    results = stored({"env": env, "total_steps": 1000, "algorithms": {"PPO": grid}})
    assert get_batch_sizes(results) == {
        100: [100] * 10,
        300: [300, 300, 300, 100],
        350: [350, 350, 350],
        2000: [1000],
    }
    assert build_summary(results).length == "1,000 to 1,050 steps"


def test_pg_shortens_a_last_batch_to_the_fewest_episodes_that_reach_total_steps(stored):
    grid = SMALL_NETWORK | {"batch_size": [300, 350, 2000], "ep_len": 50}
    results = stored({"env": "MountainCar-v0", "total_steps": 1000, "algorithms": {"PG": grid}})
    assert get_batch_sizes(results) == {
        300: [300, 300, 300, 100],
        350: [350, 350, 350],
        2000: [1000],
    }
    assert build_summary(results).length == "1,000 to 1,050 steps"


@pytest.mark.parametrize("algorithm", ["PG", "PPO"])
def test_a_shortened_first_batch_equals_a_batch_of_that_size(stored, algorithm):
    grid = SMALL_NETWORK | {"batch_size": [400, 4000]}
    results = stored({"env": "CartPole-v1", "total_steps": 400, "algorithms": {algorithm: grid}})
    first, second = (results.policy([key]).vector for key in results.instances.index)
    np.testing.assert_array_equal(first, second)
