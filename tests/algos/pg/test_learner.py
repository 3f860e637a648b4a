import dataclasses
import pickle
from itertools import pairwise

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

from ray_experiments.algos.common.policy import Policy
from ray_experiments.algos.pg import learner as learner_module
from ray_experiments.algos.pg.config import PGConfig
from ray_experiments.algos.pg.episodes import (
    compute_discounted_returns,
    compute_generalized_advantages,
)
from ray_experiments.algos.pg.learner import PGLearner
from ray_experiments.envs.control.catalog import EnvInfo
from ray_experiments.envs.control.factory import COURSE_LANDER
from ray_experiments.envs.control.spaces import ActionSpace, ObservationSpace
from ray_experiments.errors import InputError

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def compute_reference_outputs(vector, widths, rows, activation="tanh"):
    """Compute a forward pass in double precision, sharing no code with the product."""
    for layer, (inputs, outputs) in enumerate(pairwise(widths)):
        matrix, biases, vector = np.split(vector, [inputs * outputs, (inputs + 1) * outputs])
        if layer:
            rows = np.tanh(rows) if activation == "tanh" else np.maximum(rows, 0)
        rows = rows @ matrix.reshape(inputs, outputs) + biases
    return rows


def compute_reference_distributions(vector, policy, rows):
    """Return each choice's log-probabilities, or else SciPy's normal distribution."""
    outputs = compute_reference_outputs(vector, policy.widths, rows, policy.activation)
    if not policy.actions.discrete:
        return stats.norm(outputs, np.exp(vector[-outputs.shape[1] :]))
    parts = np.split(outputs, np.cumsum(policy.actions.choices)[:-1], axis=1)
    return [special.log_softmax(part, 1) for part in parts]


def compute_reference_log_pi(vector, policy, batch):
    distributions = compute_reference_distributions(vector, policy, batch.observations)
    if not policy.actions.discrete:
        return distributions.logpdf(batch.actions).sum(1)
    steps, chosen = np.arange(batch.steps), np.int64(batch.actions.T)
    return sum(part[steps, indices] for part, indices in zip(distributions, chosen, strict=True))


def compute_reference_entropy(vector, policy, batch):
    distributions = compute_reference_distributions(vector, policy, batch.observations)
    if not policy.actions.discrete:
        return distributions.entropy().sum(1)
    return sum(stats.entropy(np.exp(part), axis=1) for part in distributions)


def assert_gradient(trained, compute_loss, vector):
    perturbations = 1e-6 * np.eye(len(vector))
    expected = [
        (compute_loss(vector + perturbation) - compute_loss(vector - perturbation)) / 2e-6
        for perturbation in perturbations
    ]
    assert np.abs(expected).max() > 0.01
    np.testing.assert_allclose(trained.gradient, expected, rtol=1e-3, atol=2e-5)


def compute_z_scores(values):
    return (values - values.mean()) / values.std()


@pytest.fixture
def tiny_run(countdown, make_run, monkeypatch):
    monkeypatch.setattr(learner_module, "CHUNK_ROWS", 16)  # several chunks, the last one short

    def make(space=None, **parameters):
        env_kwargs = {"lengths": (2, 3, 5), "action_space": space}
        return make_run(countdown, env_kwargs, batch_size=40, size=3, discount=0.9, **parameters)

    return make


@settings(max_examples=30, derandomize=True, deadline=None)
@given(
    st.integers(1, 20),
    st.integers(0, 3),
    st.integers(1, 70),
    st.sampled_from([1e-3, 1, 100]),
    st.sampled_from(["tanh", "relu"]),
)
def test_the_compiled_policy_matches_torch(inputs, n_layers, size, scale, activation):
    spaces = ObservationSpace(Box(0, 1, (inputs,))), ActionSpace(Box(-np.inf, np.inf, (3,)))
    info, rng = EnvInfo(*spaces), np.random.default_rng(0)
    learner = PGLearner(PGConfig(n_layers=n_layers, size=size, activation=activation), info, seed=0)
    actor = learner.networks["policy"]
    actor.vector += torch.tensor(rng.normal(0, 0.05, len(actor.vector)))  # so biases count too
    rows = np.float32(rng.normal(0, scale, (9, inputs)))
    outputs = learner.get_policy().compute_outputs(rows)
    expected = actor(torch.tensor(rows)).detach()
    np.testing.assert_allclose(outputs, expected, atol=2e-6 * max(1, scale))
    np.testing.assert_array_equal([learner.get_policy()(row) for row in rows], outputs)


def test_a_policy_round_trips_through_one_vector(make_run):
    run = make_run("CartPole-v0", n_layers=1, size=5)
    policy = run.learner.get_policy()
    rows = np.random.default_rng(0).normal(size=(20, 4))
    stored = Policy(policy.vector.tolist(), run.info.observations, run.info.actions, 1, 5)
    for copy in (stored, pickle.loads(pickle.dumps(policy))):
        assert [copy(row) for row in rows] == policy.compute_outputs(rows).argmax(1).tolist()
    with pytest.raises(InputError, match="has 44 weights, not 37"):
        Policy(policy.vector, run.info.observations, run.info.actions, 1, 6)
    with pytest.raises(InputError, match="observes 4 numbers"):
        policy([1, 2, 3])


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize(
    "space", [Discrete(3), Box(-np.inf, np.inf, (1,)), Box(-np.inf, np.inf, (6,))], ids=str
)
def test_the_gradient_matches_finite_differences(tiny_run, space, normalize):
    run = tiny_run(space, reward_to_go=True, normalize_advantages=normalize)
    run.train(range(3))  # away from zero biases and unit deviations
    batch, policy = run.sample_batch(3), run.learner.get_policy()
    returns = compute_discounted_returns(batch, 0.9, reward_to_go=True)
    advantages = compute_z_scores(returns) if normalize else returns
    run.learner.update(batch)
    assert_gradient(
        run.learner.networks["policy"],
        lambda vector: -np.mean(compute_reference_log_pi(vector, policy, batch) * advantages),
        np.float64(policy.vector),
    )


@pytest.mark.parametrize("activation", ["tanh", "relu"])
@pytest.mark.parametrize(
    "space",
    [Discrete(3), MultiDiscrete([2, 3]), MultiBinary(3), Box(-np.inf, np.inf, (2,))],
    ids=str,
)
def test_the_gradient_with_entropy_and_normalised_observations(tiny_run, space, activation):
    switches = {"reward_to_go": True, "normalize_observations": True, "activation": activation}
    run, seen = tiny_run(space, entropy=0.3, learning_rate=0.05, **switches), []
    for iteration in range(3):
        batch = run.sample_batch(iteration)
        seen.extend(batch.observations)
        run.learner.update(batch)
    batch, policy = run.sample_batch(3), run.learner.get_policy()
    inputs = (batch.observations - np.mean(seen, axis=0)) / np.std(seen, axis=0)
    expected = compute_reference_outputs(policy.vector, policy.widths, inputs, activation)
    np.testing.assert_allclose(policy.compute_outputs(batch.observations), expected, atol=1e-4)

    run.learner.update(batch)
    advantages = compute_z_scores(compute_discounted_returns(batch, 0.9, reward_to_go=True))
    batch = dataclasses.replace(batch, observations=inputs)

    def compute_loss(vector):
        gain = compute_reference_log_pi(vector, policy, batch) * advantages
        return -np.mean(gain + 0.3 * compute_reference_entropy(vector, policy, batch))

    assert_gradient(run.learner.networks["policy"], compute_loss, np.float64(policy.vector))


def test_annealing_scales_the_step_of_both_networks(tiny_run):
    annealed = tiny_run(anneal=True, learning_rate=0.04, nn_baseline=True)
    constant = tiny_run(learning_rate=0.01, nn_baseline=True)
    for run in (annealed, constant):
        run.learner.update(run.sample_batch(), progress=0.75)
    np.testing.assert_equal(annealed.learner.get_state(), constant.learner.get_state())


@pytest.mark.parametrize("gae_lambda", [None, 0.5])
def test_the_baseline_is_rescaled_subtracted_and_fitted(tiny_run, gae_lambda):
    switches = {"reward_to_go": True, "nn_baseline": True, "normalize_advantages": False}
    run = tiny_run(ep_len=4, gae_lambda=gae_lambda, **switches)
    batch, policy = run.sample_batch(), run.learner.get_policy()
    weights = np.float64(run.learner.get_state()["baseline_weights"])
    run.learner.update(batch)

    def predict(vector, rows=batch.observations):
        return compute_reference_outputs(vector, (2, 3, 3, 1), rows)[:, 0]

    returns, raw = compute_discounted_returns(batch, 0.9, reward_to_go=True), predict(weights)
    values, finals = (
        returns.mean() + (outputs - raw.mean()) * returns.std() / raw.std()
        for outputs in (raw, predict(weights, batch.final_observations))
    )
    advantages = returns - values
    if gae_lambda:
        advantages = compute_generalized_advantages(batch, values, finals, 0.9, gae_lambda)
    assert_gradient(
        run.learner.networks["policy"],
        lambda vector: -np.mean(compute_reference_log_pi(vector, policy, batch) * advantages),
        np.float64(policy.vector),
    )
    assert_gradient(
        run.learner.networks["baseline"],
        lambda vector: np.mean((predict(vector) - compute_z_scores(returns)) ** 2),
        weights,
    )


@pytest.mark.parametrize("clip", [None, 0.1])
def test_later_gradient_steps(tiny_run, clip):
    one, two = (tiny_run(gradient_steps=n, clip=clip, learning_rate=0.05) for n in (1, 2))
    batch, policy = one.sample_batch(), one.learner.get_policy()
    one.learner.update(batch)
    two.learner.update(batch)
    after_one = np.float64(one.learner.get_policy().vector)
    advantages = compute_z_scores(compute_discounted_returns(batch, 0.9, reward_to_go=False))

    def compute_loss(vector):
        log_pi = compute_reference_log_pi(vector, policy, batch)
        if clip is None:
            return -np.mean(log_pi * advantages)
        ratio = np.exp(log_pi - compute_reference_log_pi(np.float64(policy.vector), policy, batch))
        clipped = np.where(advantages > 0, np.minimum(ratio, 1.1), np.maximum(ratio, 0.9))
        assert 0 < np.mean(clipped != ratio) < 1
        return -np.mean(clipped * advantages)

    assert_gradient(two.learner.networks["policy"], compute_loss, after_one)


def test_steps_are_adams(tiny_run):
    run = tiny_run(learning_rate=0.02)
    weights = np.float64(run.learner.get_policy().vector)
    mean = square = 0
    for step in (1, 2, 3):
        run.train([step])
        gradient = np.float64(run.learner.networks["policy"].gradient.numpy())
        mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
        weights -= 0.02 * mean / (1 - 0.9**step) / (np.sqrt(square / (1 - 0.999**step)) + 1e-8)
    np.testing.assert_allclose(run.learner.get_policy().vector, weights, atol=1e-6)


@pytest.mark.parametrize("nn_baseline", [False, True])
@pytest.mark.parametrize(("length", "batch_size"), [(3, 30), (1, 1)])
def test_equal_advantages_change_nothing(countdown, make_run, length, batch_size, nn_baseline):
    env_kwargs = {"lengths": [length], "reward": 0.1}
    run = make_run(countdown, env_kwargs, batch_size=batch_size, nn_baseline=nn_baseline)
    before = run.learner.get_policy().vector
    run.train(range(3))
    assert not run.learner.diverged
    np.testing.assert_array_equal(run.learner.get_policy().vector, before)


@pytest.mark.parametrize("env_id", ["CartPole-v0", "HalfCheetah-v4", COURSE_LANDER, "Pendulum-v1"])
def test_nan_weights_are_reported(make_run, env_id):
    run = make_run(env_id, n_samplers=2, batch_size=50)
    run.learner.networks["policy"].vector[0] = np.nan
    assert run.sample_batch().unstable
    run.train([0])
    resumed = PGLearner(run.config, run.info, seed=1)
    resumed.load_state(run.learner.get_state())
    assert resumed.diverged


@pytest.mark.parametrize("reward", [np.nan, np.inf, 1e300])
def test_overflowing_rewards_are_reported(countdown, make_run, reward):
    run = make_run(countdown, {"reward": reward}, batch_size=9, normalize_advantages=False)
    run.train(range(2))
    assert run.learner.diverged


def test_a_huge_learning_rate_is_reported(make_run):
    run = make_run("InvertedPendulum-v4", batch_size=100, learning_rate=1e3)
    run.train(range(5))
    assert run.learner.diverged


@pytest.mark.parametrize(
    ("env_id", "parameters"),
    [
        ("CartPole-v0", {"batch_size": 2500, "gradient_steps": 3, "clip": 0.2}),
        ("InvertedPendulum-v4", {"batch_size": 500, "gae_lambda": 0.9, "ep_len": 20}),
        ("HalfCheetah-v4", {"batch_size": 500, "ep_len": 40, "normalize_observations": True}),
        (COURSE_LANDER, {"batch_size": 500}),
    ],
)
def test_curves_are_identical_for_any_samplers_and_after_a_resume(make_run, env_id, parameters):
    one, two, three, resumed = (
        make_run(env_id, n_samplers=n, reward_to_go=True, nn_baseline=True, **parameters)
        for n in (1, 2, 3, 1)
    )
    curve = one.train(range(4))
    torch.set_num_threads(2)  # whatever the caller's setting
    assert two.train(range(4)) == curve
    first_half = three.train(range(2))
    resumed.learner.load_state(three.learner.get_state())
    assert first_half + resumed.train(range(2, 4)) == curve
    for run in (two, resumed):
        np.testing.assert_equal(run.learner.get_state(), one.learner.get_state())


@pytest.mark.parametrize(
    "seed", [1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (11, 21))]
)
def test_cartpole_is_learned(make_run, seed):
    run = make_run(
        "CartPole-v0", seed=seed, batch_size=5000, n_layers=1, size=32, reward_to_go=True
    )
    returns = [row["AverageReturn"] for row in run.train(range(100))]
    assert returns[0] < 50
    assert max(returns) >= 195  # Gymnasium's threshold for a solved CartPole-v0
    assert np.mean(returns[-10:]) > 180  # it hovers just below 200 from then on
