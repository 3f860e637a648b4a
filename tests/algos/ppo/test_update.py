"""The compiled learner, against the PyTorch template of PPO."""

import copy
import math
from types import SimpleNamespace

import numba
import numpy as np
import pytest
import torch

from ray_experiments.algos.nn.mlp import get_unpadded_views
from ray_experiments.algos.nn.rng import draw_integer, fill_permutation
from ray_experiments.envs.control.batched import RUNNING, TERMINATED
from ray_experiments.templates import ppo as template

SPACES = ["Discrete", "MultiDiscrete", "MultiBinary", "Box", "integer Box"]
# The minibatches do not divide the batch, and fill neither whole chunks nor whole vectors.
SMALL = {"batch_size": 200, "n_envs": 3, "minibatch_size": 83, "epochs": 2, "size": 20}
SMALL |= {"ep_len": 15, "learning_rate": 0.01}
SWITCHES = [
    {"entropy": 0.1},
    {"value_coef": 0.05},
    {"max_grad_norm": math.inf},
    {"critic_learning_rate": 0.002},
    {"anneal": True},
    {"activation": "relu"},
    {"log_std": -1.0},
    {"clip_value": True, "clip": 0.05},
    {"normalize_advantages": False},
    {"normalize_observations": True},
    {"normalize_rewards": True},
    {"discount": 0.8, "gae_lambda": 0.5},
    {"minibatch_size": 200},  # leaves one sample for the last minibatch
    {"minibatch_size": 5000},
    {"n_layers": 0},
    {"n_layers": 1, "size": 3},
    {"n_layers": 3, "size": 100, "learning_rate": 0.001},
    {"size": 256, "learning_rate": 0.001},
    {"n_envs": 70},
    {"layer_norm": True},
    {"layer_norm": True, "activation": "relu", "n_layers": 3, "size": 70, "learning_rate": 0.001},
    {"adam_epsilon": 0.01},
    {"target_kl": 0.01},
]


@numba.njit
def get_permutation(size, key, epoch):
    order = np.zeros(size, np.int64)
    fill_permutation(order, draw_integer(key, epoch))
    return order


@pytest.fixture(autouse=True)
def use_double_precision():
    torch.set_num_threads(1)  # More threads only slow down tensors this small.
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


class Reference:
    """The template's agent, which starts from the learner's weights and gets its shuffles."""

    def __init__(self, learner):
        self.learner, env = learner, learner.env
        config = SimpleNamespace(**learner.config.model_dump())
        choices = env.actions.choices.tolist()
        self.agent = template.Agent(env.observations.size, env.actions.columns, choices, config)
        self.builder = template.BatchBuilder(config)
        with torch.no_grad():
            for actual, parameter in self.zip_parameters(
                learner.actor.weights, learner.critic.weights
            ):
                parameter.copy_(torch.tensor(actual))

    def zip_parameters(self, actor_array, critic_array):
        """Pair each of the agent's parameters with its part of two of the learner's arrays."""
        learner, agent = self.learner, self.agent
        *views, last = get_unpadded_views(learner.actor, actor_array)
        views += np.split(last, [len(last) - len(agent.log_stds)])  # the biases and `log_stds`
        views += get_unpadded_views(learner.critic, critic_array)
        parameters = [*agent.actor.parameters(), agent.log_stds, *agent.critic.parameters()]
        return [(view.T, x) for view, x in zip(views, parameters, strict=True) if view.size]

    def update(self, batch, iteration):
        """Return the means of the logged statistics."""
        learner, row_count = self.learner, len(batch.rewards)
        # The learner orders its rows by environment, and the template by time.
        rows = np.arange(row_count).reshape(learner.config.n_envs, -1).T
        columns = batch.observations, batch.actions, batch.rewards, batch.next_observations
        statuses = batch.statuses[rows]
        rollout = template.Rollout(
            *(column[rows].astype(float) for column in columns),
            terminated=statuses == TERMINATED,
            ended=statuses != RUNNING,
        )
        samples = self.builder.build_batch(rollout, self.agent)
        samples = template.Batch(*(column[rows.ravel().argsort()] for column in samples))
        np.testing.assert_allclose(batch.log_probabilities, samples.log_probabilities, atol=2e-4)

        key, epochs = learner._shuffle_key + iteration, range(learner.config.epochs)
        orders = [torch.tensor(get_permutation(row_count, key, epoch)) for epoch in epochs]
        assert all(sorted(order.tolist()) == list(range(row_count)) for order in orders)
        rate_factor = 1 - iteration / learner.iterations if learner.config.anneal else 1
        return list(self.agent.update(samples, orders, rate_factor).values())


def iterate_both(learner, sampler, reference, batch_size=None):
    """Train both on one batch. Return the learner's row and the reference's statistics."""
    iteration, batches = learner.iteration, []

    def sample(request):
        rollout = sampler.sample(request)
        batches.append(copy.deepcopy(rollout.batch))
        return rollout

    return learner.iterate(sample, batch_size), reference.update(batches[0], iteration)


@pytest.mark.parametrize(
    ("activation", "layer_norm"), [("tanh", False), ("relu", False), ("tanh", True)]
)
@pytest.mark.parametrize("space", SPACES)
def test_gradients_match_autograd(create_run, space, activation, layer_norm):
    """Adam's first moment sums a tenth of each gradient. The second step has clipped ratios."""
    one_minibatch = {"minibatch_size": 201, "max_grad_norm": math.inf, "clip": 0.05}
    switches = {
        "entropy": 0.05,
        "clip_value": True,
        "activation": activation,
        "layer_norm": layer_norm,
    }
    learner, create_sampler = create_run(space, **SMALL | one_minibatch | switches)
    reference = Reference(learner)
    row, _ = iterate_both(learner, create_sampler(), reference)
    assert 0.05 < row["ClipFraction"] < 0.5
    moments = learner.optimizer.actor_moments[0], learner.optimizer.critic_moments[0]
    for actual, parameter in reference.zip_parameters(*moments):
        expected = reference.agent.optimizer.state[parameter]["exp_avg"].numpy()
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize(
    ("space", "switch"),
    [(space, {}) for space in [*SPACES, "CartPole-v1", "Pendulum-v1"]]
    + [(space, switch) for space in ("MultiDiscrete", "Box") for switch in SWITCHES],
    ids=str,
)
def test_whole_updates_match_pytorch(create_run, space, switch):
    learner, create_sampler = create_run(space, **SMALL | switch)
    reference, sampler = Reference(learner), create_sampler()
    for batch_size in (None, None, 50):  # The last batch is shortened.
        row, expected = iterate_both(learner, sampler, reference, batch_size)
        names = ("PolicyLoss", "ValueLoss", "Entropy", "ApproxKL", "ClipFraction")
        np.testing.assert_allclose([row[name] for name in names], expected, rtol=1e-3, atol=1e-5)
        for actual, parameter in reference.zip_parameters(
            learner.actor.weights, learner.critic.weights
        ):
            # A small share of what one step of Adam moves a weight by.
            tolerance = 0.005 * learner.config.learning_rate
            np.testing.assert_allclose(actual, parameter.detach(), rtol=0, atol=tolerance)
    for network in (learner.actor, learner.critic):
        in_use = sum(
            np.count_nonzero(view) for view in get_unpadded_views(network, network.weights)
        )
        assert np.count_nonzero(network.weights) == in_use, "the padding must stay zero"


def test_target_kl_skips_steps_and_a_resumed_learner_counts_them(create_run):
    (learner, create_sampler), (resumed, _) = (
        create_run("Box", **SMALL, target_kl=0.01) for _ in range(2)
    )
    sampler = create_sampler()
    learner.iterate(sampler.sample)
    assert 0 < learner.optimizer.skipped_steps.item() < 6
    resumed.load_state(learner.get_state())
    assert resumed.iterate(create_sampler().sample) == learner.iterate(sampler.sample)
    np.testing.assert_array_equal(resumed.actor.weights, learner.actor.weights)


@pytest.mark.parametrize("env", ["Box", "Pendulum-v1"])
def test_the_ratio_is_one_before_the_first_step_with_normalized_observations(create_run, env):
    one_step = {"epochs": 1, "minibatch_size": 201, "clip": 0.01, "normalize_observations": True}
    learner, create_sampler = create_run(env, **SMALL | one_step)
    sampler = create_sampler()
    for _ in range(3):
        row = learner.iterate(sampler.sample)
        assert row["ApproxKL"] == pytest.approx(0, abs=1e-7)
        assert row["ClipFraction"] == 0
