import dataclasses
import functools
import json
import pickle

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.spaces import Discrete, MultiDiscrete
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from scipy import special, stats

from ray_experiments.algos.pg import sampler
from ray_experiments.algos.pg.episodes import EpisodeBatch, compute_log_columns
from ray_experiments.algos.pg.sampler import EpisodeRequest, EpisodeSampler
from ray_experiments.envs.control import catalog
from ray_experiments.envs.control.batched import TERMINATED, TRUNCATED
from ray_experiments.envs.control.factory import COURSE_LANDER, EnvDefinition
from ray_experiments.envs.control.spaces import (
    ActionSpace,
    deserialize_space,
    serialize_space,
)
from ray_experiments.errors import InputError


def sample_serial_batch(run):
    """The definition of a batch: one episode after another, until there are enough steps."""
    episodes = []
    while sum(episode.steps for episode in episodes) < run.config.batch_size:
        request = EpisodeRequest(run.learner.get_policy(), run.seed, 0, [len(episodes)], steps=1)
        episodes.append(run.samplers[0].sample(request))
    return EpisodeBatch.join(episodes)


def assert_batches_equal(left, right):
    np.testing.assert_equal(dataclasses.asdict(left), dataclasses.asdict(right))


@pytest.fixture
def five_envs(monkeypatch):
    """Step five copies of the test environment in a batch, as the batched tasks do."""
    monkeypatch.setattr(catalog, "make_batched", functools.partial(catalog.make_batched, width=5))


def test_no_step_leaks_across_a_reset(countdown, make_run, five_envs):
    batch = make_run(countdown, batch_size=100).sample_batch()
    assert batch.observations[:, 0].tolist() == [0, 1, 2] * 34
    assert batch.final_observations[:, 0].tolist() == [3] * 34
    assert compute_log_columns(batch) == {
        **dict.fromkeys(["AverageReturn", "MaxReturn", "MinReturn", "EpLenMean"], 3),
        **dict.fromkeys(["StdReturn", "EpLenStd"], 0),
        "TimestepsThisBatch": 102,
    }


def test_short_episodes_are_not_favoured(countdown, make_run, five_envs):
    run = make_run(countdown, {"lengths": (2, 50)}, n_samplers=2, batch_size=20)
    run.mean_length = 2  # a bad guess, so that many episodes start at once
    assert_batches_equal(run.sample_batch(), sample_serial_batch(run))
    # A batch lacks a long episode only after ten short ones in a row: 1 time in 1,024.
    batches = [run.sample_batch(iteration).lengths for iteration in range(200)]
    assert sum(50 not in lengths for lengths in batches) <= 2
    assert stats.binomtest(sum(lengths[0] == 50 for lengths in batches), 200).pvalue > 0.001


@settings(
    max_examples=60,
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    lengths=st.lists(st.integers(1, 60), min_size=1, max_size=3),
    batch_size=st.integers(1, 300),
    ep_len=st.none() | st.integers(1, 40),
    n_samplers=st.integers(1, 4),
    mean_length=st.none() | st.floats(1, 100),
)
def test_any_schedule_gives_the_serial_batch(
    countdown, make_run, five_envs, lengths, batch_size, ep_len, n_samplers, mean_length
):
    run = make_run(
        countdown, {"lengths": lengths}, n_samplers, batch_size=batch_size, ep_len=ep_len
    )
    run.mean_length = mean_length
    batch = run.sample_batch()
    assert batch.steps - batch.lengths[-1] < batch_size <= batch.steps
    assert_batches_equal(batch, sample_serial_batch(run))


@pytest.mark.parametrize("env_id", ["CartPole-v0", "Walker2d-v4", COURSE_LANDER])
def test_batched_tasks_give_the_serial_batch(make_run, env_id):
    run = make_run(env_id, n_samplers=2, batch_size=1000)
    assert_batches_equal(run.sample_batch(), sample_serial_batch(run))


def test_env_kwargs_take_the_ordinary_path_to_the_same_episodes(make_run):
    ordinary = make_run("CartPole-v0", {"sutton_barto_reward": False}, batch_size=300)
    assert_batches_equal(
        ordinary.sample_batch(), make_run("CartPole-v0", batch_size=300).sample_batch()
    )
    changed = make_run("CartPole-v0", {"sutton_barto_reward": True}, batch_size=300)
    assert compute_log_columns(changed.sample_batch())["AverageReturn"] == -1


def test_an_environment_that_uses_the_global_generator_repeats(countdown, make_run):
    env_kwargs = {"lengths": range(1, 20), "global_rng": True}
    assert_batches_equal(
        *(make_run(countdown, env_kwargs, n, batch_size=200).sample_batch() for n in (1, 3))
    )


@pytest.mark.parametrize(("batch_size", "steps_per_sampler"), [(1200, [600, 600]), (20, [30, 0])])
def test_fixed_lengths_take_one_round_and_waste_nothing(make_run, batch_size, steps_per_sampler):
    run = make_run("HalfCheetah-v4", n_samplers=2, batch_size=batch_size, ep_len=30)
    run.mean_length = 30
    run.sample_batch()
    assert (run.rounds, [worker.steps_simulated for worker in run.samplers]) == (
        1,
        steps_per_sampler,
    )


def test_varying_lengths_waste_little(make_run):
    run = make_run("CartPole-v0", n_samplers=2, batch_size=10_000)
    kept = sum(run.sample_batch(iteration).steps for iteration in range(10))
    assert sum(worker.steps_simulated for worker in run.samplers) < 1.02 * kept
    assert run.rounds <= 22


def test_ep_len_may_exceed_the_environments_limit(make_run):
    batch = make_run(
        "Pendulum-v1", {"g": 9}, batch_size=1, ep_len=250
    ).sample_batch()  # its own limit is 200
    assert (batch.lengths.tolist(), batch.statuses.tolist()) == ([250], [TRUNCATED])


def test_ending_on_the_last_allowed_step_is_a_termination(countdown, make_run):
    assert make_run(countdown, batch_size=1, ep_len=3).sample_batch().statuses.tolist() == [
        TERMINATED
    ]


def test_an_endless_episode_is_an_error_not_a_hang(countdown, make_run, monkeypatch):
    monkeypatch.setattr(sampler, "MAX_UNLIMITED_STEPS", 5000)
    with pytest.raises(InputError, match="Set ep_len"):
        make_run(countdown, {"lengths": [10**9]}).sample_batch()


def test_seeds_and_iterations_give_different_episodes(make_run):
    batches = [make_run("CartPole-v0", seed=s).sample_batch(i) for s in (1, 2) for i in (1, 2)]
    starts = np.concatenate([batch.observations[batch.starts] for batch in batches])
    assert len(np.unique(starts, axis=0)) == len(starts)


def test_a_request_can_be_sent_and_retried(make_run):
    request = EpisodeRequest(
        make_run("CartPole-v0").learner.get_policy(), 1, 0, range(1, 99, 2), 200
    )
    response = EpisodeSampler(EnvDefinition("CartPole-v0")).sample(
        pickle.loads(pickle.dumps(request))
    )
    assert_batches_equal(
        pickle.loads(pickle.dumps(response)),
        EpisodeSampler(EnvDefinition("CartPole-v0")).sample(request),
    )


def test_discrete_actions_follow_the_softmax(countdown, make_run):
    run = make_run(countdown, {"lengths": [5], "action_space": Discrete(4)}, batch_size=5000)
    batch, policy, rng = run.sample_batch(), run.learner.get_policy(), np.random.default_rng(0)
    expected = special.softmax(np.float64(policy.compute_outputs(batch.observations)), axis=1).sum(
        0
    )
    assert expected.max() > 1.5 * expected.min()
    for actions in (
        batch.actions[:, 0],
        [policy(observation, rng) for observation in batch.observations],
    ):
        assert stats.chisquare(np.bincount(np.int64(actions)), expected).pvalue > 0.001


def test_several_choices_are_independent_and_each_follows_its_softmax(countdown, make_run):
    run = make_run(
        countdown, {"lengths": [5], "action_space": MultiDiscrete([2, 3])}, batch_size=5000
    )
    batch, policy, rng = run.sample_batch(), run.learner.get_policy(), np.random.default_rng(0)
    logits = np.float64(policy.compute_outputs(batch.observations))
    expected = special.softmax(logits[:, :2], axis=1).T @ special.softmax(logits[:, 2:], axis=1)
    for actions in (
        batch.actions,
        [policy(observation, rng) for observation in batch.observations],
    ):
        pairs = np.bincount(np.int64(actions) @ [3, 1], minlength=6)
        assert stats.chisquare(pairs, expected.ravel()).pvalue > 0.001


def test_continuous_actions_are_independent_gaussians(make_run):
    policy = dataclasses.replace(make_run("HalfCheetah-v4").learner.get_policy(), clip=False)
    policy.vector[-6:] = log_stds = np.linspace(-1, 0.5, 6)
    batch = EpisodeSampler(EnvDefinition("HalfCheetah-v4"), ep_len=20).sample(
        EpisodeRequest(policy, 1, 0, range(100), 2000)
    )
    rng = np.random.default_rng(0)
    for actions in (
        batch.actions,
        [policy(observation, rng) for observation in batch.observations],
    ):
        noise = (actions - policy.compute_outputs(batch.observations)) / np.exp(log_stds)
        assert stats.kstest(noise.ravel(), "norm").pvalue > 0.001
        with_neighbours = np.hstack([noise[20:], noise[19:-1], noise[:-20]])  # step and episode
        assert np.abs(np.corrcoef(with_neighbours.T) - np.eye(18)).max() < 0.1


@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(3, start=-1),
        spaces.Box(-np.inf, np.inf, (2, 3), np.float64),
        spaces.Box(0, 0.1, (2,)),
        spaces.Box(0, 1, ()),
        spaces.Box(0, 3, (2,), np.uint8),
        spaces.Box(-np.inf, np.inf, (2,), np.int64),
        spaces.MultiDiscrete([[2, 3], [4, 1]], start=[[-1, 0], [5, 7]]),
        spaces.MultiBinary([2, 2]),
    ],
    ids=str,
)
def test_actions_arrive_in_the_environments_own_space(countdown, make_run, space):
    # The environment asserts that they do.
    run = make_run(countdown, {"action_space": space}, clip_actions=True, batch_size=60)
    assert run.train([0])[0]["AverageReturn"] == 3

    stored = json.loads(json.dumps(serialize_space(space, bounds=True), allow_nan=False))
    policy = dataclasses.replace(
        run.learner.get_policy(), actions=ActionSpace(deserialize_space(stored))
    )
    rng = np.random.default_rng(0)
    assert all(policy([1, 3], rng) in space for _ in range(30))


@pytest.mark.parametrize("reward", [2, np.int8(2), np.float16(2), [2], np.full((1, 1), 2.0)])
def test_a_reward_is_any_one_number(countdown, make_run, reward):
    assert make_run(countdown, {"reward": reward}, batch_size=1).train([0])[0]["MaxReturn"] == 6


@pytest.mark.parametrize("env_id", ["FrozenLake-v1", "Blackjack-v1", "Pendulum-v1"])
def test_other_gymnasium_environments_train(make_run, env_id):
    run = make_run(env_id, batch_size=300, nn_baseline=True)
    before = run.learner.get_policy().vector
    run.train(range(3))
    assert not run.learner.diverged
    assert (run.learner.get_policy().vector != before).any()
