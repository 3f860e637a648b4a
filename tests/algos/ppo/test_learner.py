import copy
import itertools
import math
import pickle

import gymnasium as gym
import numpy as np
import pytest
from scipy import stats

from ray_experiments.algos.common.columns import EPISODE_COLUMNS, summarize_episodes
from ray_experiments.algos.common.rollout import join_rollouts
from ray_experiments.algos.nn.mlp import get_unpadded_views
from ray_experiments.algos.ppo.config import PPOConfig
from ray_experiments.algos.ppo.learner import PPOLearner, PPOSampler
from ray_experiments.envs.control import catalog
from ray_experiments.envs.control.batched import RUNNING, TERMINATED, TRUNCATED
from ray_experiments.envs.control.factory import EnvDefinition

SMALL = {"batch_size": 100, "n_envs": 5, "minibatch_size": 50, "epochs": 2, "ep_len": 33}
SMALL |= {"normalize_observations": True, "normalize_rewards": True, "anneal": True}
ENVS = ["CartPole-v1", "Pendulum-v1", "MultiDiscrete", "Hopper-v4", "FrozenLake-v1"]


def train(learner, sample, iterations):
    """Return the log rows and the final policy, in a form that compares bit for bit."""
    rows = [repr(learner.iterate(sample)) for _ in range(iterations)]
    return rows, learner.get_policy().vector.tobytes()


def record_batches(learner, sampler, iterations):
    """Return each iteration's batch as it was sampled, with its log row."""
    batches = []

    def sample(request):
        rollout = sampler.sample(request)
        batches.append(copy.deepcopy(rollout.batch))
        return rollout

    rows = [learner.iterate(sample) for _ in range(iterations)]
    return list(zip(batches, rows, strict=True))


@pytest.mark.parametrize("env", ENVS)
def test_any_number_of_samplers_gives_the_same_run_even_if_one_is_replaced(create_run, env):
    learner, create_sampler = create_run(env, **SMALL)
    expected = train(learner, create_sampler().sample, 4)
    samplers = [create_sampler() for _ in range(3)]

    def sample(request):
        if request.iteration == 2:
            samplers[1] = create_sampler()
        parts = pickle.loads(pickle.dumps(request.split(3)))
        return join_rollouts(
            [sampler.sample(part) for sampler, part in zip(samplers, parts, strict=True)]
        )

    assert train(create_run(env, **SMALL)[0], sample, 4) == expected


@pytest.mark.parametrize("env", ENVS)
def test_a_run_resumes_exactly_from_its_saved_state(create_run, env):
    learner, create_sampler = create_run(env, **SMALL)
    sample = create_sampler().sample
    train(learner, sample, 3)
    state = learner.get_state()
    expected = train(learner, sample, 1)
    resumed, _ = create_run(env, **SMALL)
    resumed.load_state(state)
    assert train(resumed, create_sampler().sample, 1) == expected


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Acrobot-v1", "MountainCar-v0"])
def test_compiled_rollouts_are_gymnasiums_episodes_carried_over_between_batches(create_run, env_id):
    learner, create_sampler = create_run(env_id, batch_size=49, n_envs=2, ep_len=18)
    batches = [batch for batch, _ in record_batches(learner, create_sampler(), 8)]
    assert len(batches[0].rewards) == 50
    env, length, starts = gym.make(env_id).unwrapped, 0, set()
    env.reset(seed=0)
    for batch, row in itertools.product(batches, range(25, 50)):  # the second environment
        if length == 0:
            env.reset()
            observation, total = batch.observations[row], 0
            env.state = observation.astype(float)
            if env_id == "Acrobot-v1":
                env.state = np.array([*np.arcsin(env.state[[1, 3]]), *env.state[4:]])
            starts.add(observation.tobytes())
        np.testing.assert_allclose(batch.observations[row], observation, atol=1e-5)
        observation, reward, terminated, _, _ = env.step(int(batch.actions[row, 0]))
        length, total = length + 1, total + reward
        np.testing.assert_allclose(batch.next_observations[row], observation, atol=1e-5)
        assert (batch.rewards[row], batch.returns[row]) == (reward, total)
        if terminated or length == 18:
            assert batch.statuses[row] == (TERMINATED if terminated else TRUNCATED)
            length = 0
        else:
            assert batch.statuses[row] == RUNNING
    assert len(starts) >= 200 // 18


def test_the_log_has_the_raw_returns_of_the_episodes_that_ended(create_run):
    learner, create_sampler = create_run("Pendulum-v1", **SMALL | {"ep_len": 50})
    (_, first), (_, second), (batch, third), (_, fourth) = record_batches(
        learner, create_sampler(), 4
    )
    ended = batch.statuses != RUNNING
    expected = summarize_episodes(batch.returns[ended], batch.lengths[ended])
    assert ended.sum() == 5 and expected["AverageReturn"] < -50
    for name in EPISODE_COLUMNS:
        assert math.isnan(first[name]) and math.isnan(second[name])
        assert third[name] == fourth[name] == pytest.approx(expected[name])


def test_actions_follow_the_policy(create_run):
    learner, create_sampler = create_run("Pendulum-v1", batch_size=100_000, epochs=1, log_std=1)
    means = learner.get_policy().compute_outputs
    ((batch, _),) = record_batches(learner, create_sampler(), 1)
    noise = ((batch.actions - means(batch.observations)) / math.e).ravel()
    assert stats.kstest(noise, "norm").pvalue > 0.001
    assert abs(np.corrcoef(noise[1:], noise[:-1])[0, 1]) < 0.015
    assert batch.actions.max() > 2, "actions are recorded before they are clipped"

    learner, create_sampler = create_run("MultiDiscrete", batch_size=5000, epochs=1)
    parts = [[0.3, 0.7], [0.1, 0.2, 0.3, 0.15, 0.25], [0.5, 0.4, 0.1]]
    *_, matrix, biases = get_unpadded_views(learner.actor, learner.actor.weights)
    matrix[:], biases[:] = 0, np.log(np.concatenate(parts)) + 100
    ((batch, _),) = record_batches(learner, create_sampler(), 1)
    counts = np.bincount(np.ravel_multi_index(batch.actions.T.astype(int), (2, 5, 3)))
    assert stats.chisquare(counts, 5000 * np.einsum("i,j,k", *parts).ravel()).pvalue > 0.001


def test_the_stored_policy_is_the_one_that_samples(create_run):
    learner, create_sampler = create_run("Box", **SMALL, log_std=-15, activation="relu")
    sampler = create_sampler()
    learner.optimizer = learner.optimizer._replace(actor_rate=0.0)
    get_unpadded_views(learner.actor, learner.actor.weights)[-2][:] *= 100
    record_batches(learner, sampler, 1)
    policy = learner.get_policy()
    ((batch, _),) = record_batches(learner, sampler, 1)
    assert policy.normalizer[0].all()
    np.testing.assert_allclose(batch.actions, policy.compute_outputs(batch.observations), atol=1e-5)


class Faulty(gym.Env):
    observation_space, action_space = gym.spaces.Box(-9, 9, (1,)), gym.spaces.Discrete(2)
    resets = itertools.count()

    def __init__(self, observation=0.0, reward=0.0):
        self.observation, self.reward = observation, reward

    def reset(self, *, seed=None, options=None):
        self.shift = next(self.resets)
        return np.zeros(1), {}

    def step(self, action):
        return np.array([self.observation + self.shift]), self.reward, False, False, {}


def create_faulty_run(**arguments):
    info, config = catalog.describe_env(EnvDefinition(Faulty)), PPOConfig(**SMALL)
    definition = EnvDefinition(Faulty, arguments)
    return PPOLearner(config, info, 1, 4), lambda: PPOSampler(definition, info, config)


@pytest.mark.parametrize("fault", [{"observation": math.inf}, {"reward": math.nan}])
def test_numbers_that_are_not_finite_end_the_run(fault):
    learner, create_sampler = create_faulty_run(**fault)
    learner.iterate(create_sampler().sample)
    assert learner.diverged


def test_a_huge_learning_rate_ends_the_run(create_run):
    learner, create_sampler = create_run("Pendulum-v1", **SMALL, learning_rate=1e30)
    learner.iterate(create_sampler().sample)
    assert learner.diverged


def test_an_episode_that_does_not_replay_is_dropped():
    learner, create_sampler = create_faulty_run(reward=1.0)
    learner.iterate(create_sampler().sample)
    ((batch, _),) = record_batches(learner, create_sampler(), 1)
    assert batch.returns[:20].tolist() == list(range(1, 21))


def test_it_learns_cartpole_and_pendulum(create_run):
    for env, min_return, parameters in (
        ("CartPole-v1", 400, {}),
        ("Pendulum-v1", -400, {"discount": 0.9, "learning_rate": 0.001}),
    ):
        learner, create_sampler = create_run(env, batch_size=2048, minibatch_size=64, **parameters)
        sample = create_sampler().sample
        returns = [learner.iterate(sample)["AverageReturn"] for _ in range(50)]
        assert np.mean(returns[-5:]) > min_return


def test_initial_weights_are_orthogonal_with_the_standard_gains(create_run):
    learner, _ = create_run("Box", size=20, log_std=-0.5)
    for network, last_gain in ((learner.actor, 0.01), (learner.critic, 1.0)):
        views = get_unpadded_views(network, network.weights)
        for matrix, gain in zip(views[::2], [2**0.5, 2**0.5, last_gain], strict=True):
            np.testing.assert_allclose(np.linalg.svdvals(matrix), gain, rtol=1e-5)
    assert learner.get_policy().vector[-6:].tolist() == [0, 0, 0, -0.5, -0.5, -0.5]
