import itertools

import numpy as np
import pytest
import torch
from gymnasium.spaces import Discrete
from hypothesis import given, settings
from hypothesis import strategies as st

from ray_experiments.algos.pg.config import PGConfig
from ray_experiments.algos.pg.episodes import (
    EpisodeBatch,
    compute_discounted_returns,
    compute_generalized_advantages,
    standardize,
)
from ray_experiments.algos.pg.learner import PGLearner
from ray_experiments.envs.control.batched import TERMINATED, TRUNCATED
from ray_experiments.envs.control.catalog import EnvInfo
from ray_experiments.envs.control.spaces import ActionSpace, ObservationSpace

quick = settings(max_examples=30, derandomize=True, deadline=None)
lengths = st.lists(st.integers(1, 8), min_size=1, max_size=5)
fractions = st.floats(0, 1)


def create_episodes(lengths, status=TERMINATED, rewards=None):
    steps, count = sum(lengths), len(lengths)
    rewards = np.random.default_rng(0).normal(size=steps) if rewards is None else rewards
    blank, numbers, statuses = np.zeros((steps, 1)), np.arange(count), np.full(count, status)
    return EpisodeBatch(
        blank, blank, np.float64(rewards), numbers, np.array(lengths), statuses, blank[:count]
    )


def test_returns_by_hand():
    batch = create_episodes([3, 1], TRUNCATED, rewards=[1, 2, 4, 8])
    assert compute_discounted_returns(batch, 0.5, reward_to_go=True).tolist() == [3, 4, 4, 8]
    assert compute_discounted_returns(batch, 0.5, reward_to_go=False).tolist() == [3, 3, 3, 8]


@quick
@given(lengths, fractions, st.sampled_from([TERMINATED, TRUNCATED]))
def test_gae_at_one_is_reward_to_go_minus_baseline(lengths, discount, status):
    batch, rng = create_episodes(lengths, status), np.random.default_rng(1)
    values, finals = rng.normal(size=batch.steps), rng.normal(size=len(lengths))
    expected = compute_discounted_returns(batch, discount, reward_to_go=True) - values
    if status == TRUNCATED:
        steps_left = np.concatenate([np.arange(length, 0, -1) for length in lengths])
        expected += discount**steps_left * np.repeat(finals, lengths)
    actual = compute_generalized_advantages(batch, values, finals, discount, 1)
    np.testing.assert_allclose(actual, expected, atol=1e-12)


@quick
@given(st.integers(1, 8), fractions, fractions)
def test_gae_is_the_weighted_mean_of_n_step_advantages(length, discount, lmbda):
    batch = create_episodes([length], TRUNCATED)
    values = np.random.default_rng(1).normal(size=length + 1)
    n_step = [
        batch.rewards[:n] @ discount ** np.arange(n) + discount**n * values[n] - values[0]
        for n in range(1, length + 1)
    ]
    weights = lmbda ** np.arange(length) * np.append(np.full(length - 1, 1 - lmbda), 1)
    actual = compute_generalized_advantages(batch, values[:-1], values[-1:], discount, lmbda)
    assert actual[0] == pytest.approx(weights @ n_step, abs=1e-12)


def test_standardize():
    assert standardize(np.array([1.0, 5.0])).tolist() == [-1, 1]
    assert standardize(np.array([7.0]), reference=np.array([1.0, 5.0])).tolist() == [2]
    assert standardize(np.full(3, 0.1)).tolist() == [0, 0, 0]  # their computed mean is not 0.1


def test_a_state_dependent_baseline_adds_no_bias():
    """Sum over all 64 trajectories of an MDP with two states, two actions and three steps."""
    rng = np.random.default_rng(0)
    start, transitions = rng.dirichlet([1, 1]), rng.dirichlet([1, 1], (2, 2))
    reward_table, baseline = rng.normal(size=(2, 2)), 10 * rng.normal(size=(2, 2))
    learner = PGLearner(
        PGConfig(n_layers=1, size=3),
        EnvInfo(ObservationSpace(Discrete(2)), ActionSpace(Discrete(2))),
        seed=0,
    )
    paths = np.array(list(itertools.product([0, 1], repeat=6))).reshape(64, 3, 2)
    states, actions = paths[..., 0], paths[..., 1]
    batch = create_episodes([3] * 64, rewards=reward_table[states, actions].ravel())
    dynamics = start[states[:, 0]] * transitions[
        states[:, :-1], actions[:, :-1], states[:, 1:]
    ].prod(1)

    def compute_gradient(objective):
        """Differentiate `objective(log π of each step, probability of each trajectory)`."""
        policy = learner.get_distribution(torch.eye(2)[states.ravel()])
        log_pi = policy.compute_log_probability(torch.tensor(actions.reshape(-1, 1)))
        log_pi = log_pi.reshape(64, 3).double()
        learner.networks["policy"].gradient.zero_()
        objective(log_pi, torch.tensor(dynamics) * log_pi.sum(1).exp()).backward()
        return learner.networks["policy"].gradient.numpy().copy()

    def compute_expected_estimate(advantages):
        weights = torch.tensor(advantages.reshape(64, 3))
        return compute_gradient(
            lambda log_pi, probability: probability.detach() @ (log_pi * weights).sum(1)
        )

    exact = compute_gradient(
        lambda _, probability: probability @ torch.tensor(reward_table[states, actions].sum(1))
    )
    assert np.abs(exact).max() > 0.05
    for reward_to_go in (False, True):
        returns = compute_discounted_returns(batch, 1.0, reward_to_go)
        for subtracted in (0, baseline[states, 0].ravel()):
            np.testing.assert_allclose(
                compute_expected_estimate(returns - subtracted), exact, atol=1e-5
            )
    # One that sees the action does add bias.
    assert (
        np.abs(compute_expected_estimate(returns - baseline[states, actions].ravel()) - exact).max()
        > 0.1
    )
