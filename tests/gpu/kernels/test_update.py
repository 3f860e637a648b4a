"""Gradients and whole updates, against the PyTorch template of PPO."""

import math
from types import SimpleNamespace

import numba
import numpy as np
import pytest
import torch

from ray_experiments.algos.common.columns import PPO_UPDATE_COLUMNS
from ray_experiments.algos.gpu.learner import get_device
from ray_experiments.algos.gpu.network import get_weight_indices
from ray_experiments.algos.gpu.verification import read_rollout
from ray_experiments.algos.nn.rng import draw_integer, fill_permutation
from ray_experiments.envs.control.batched import RUNNING, TERMINATED
from ray_experiments.templates import ppo as template

PER_RUN_SWITCHES = [
    {"entropy": 0.1},
    {"value_coef": 0.05},
    {"max_grad_norm": math.inf},
    {"critic_learning_rate": 0.002},
    {"anneal": True},
    {"log_std": -1.0},
    {"clip_value": True, "clip": 0.05},
    {"normalize_advantages": False},
    {"normalize_observations": True},
    {"normalize_rewards": True},
    {"discount": 0.8, "gae_lambda": 0.5},
    {"adam_epsilon": 0.01},
    {"minibatch_size": 20},  # leaves one sample for the last minibatch
    {"minibatch_size": 5000},
    {"epochs": 3},
]
ALL_SWITCHES = {name: value for switch in PER_RUN_SWITCHES[:12] for name, value in switch.items()}
SHAPES = [
    {"activation": "relu"},
    {"batch_size": 300, "n_envs": 37, "minibatch_size": 140},
    {"n_layers": 0},
    {"n_layers": 1, "size": 3},
    {"size": 64},
    {"n_layers": 3, "size": 100, "learning_rate": 0.0003},
    {"layer_norm": True},
    {"layer_norm": True, "n_layers": 3, "size": 40, "learning_rate": 0.0003},
]


@numba.njit
def get_permutation(size, key, epoch):
    order = np.zeros(size, np.int64)
    fill_permutation(order, draw_integer(key, epoch))
    return order


def split_layers(learner, packed):
    """A run's (2, weight_count) array, as the list of the reference's parameters."""
    actor, critic = (
        [packed[network][indices].T for indices in get_weight_indices(learner.shape, network == 0)]
        for network in range(2)
    )
    output_count = len(actor[-2])
    return [*actor[:-1], *np.split(actor[-1], [output_count]), *critic]


class Reference:
    """The template's agent, with the shuffles of one run of `learner`."""

    def __init__(self, learner, run):
        self.learner, self.run = learner, run
        self.config, task = SimpleNamespace(**learner.instances[run]), learner.shape.task
        choices = [task.choice_count] if task.choice_count else []
        self.agent = agent = template.Agent(task.observation_size, 1, choices, self.config)
        self.builder = template.BatchBuilder(self.config)
        self.parameters = [*agent.actor.parameters(), agent.log_stds, *agent.critic.parameters()]
        self.shuffle_key = int(learner.get_state()["shuffle_keys"][run])

    def load_weights(self, state):
        """Continue from the kernels' weights. The reference keeps its own moments and statistics.

        Adam divides each weight's gradient by its own size, so it turns the rounding error of a
        gradient that nearly cancels into a full step. MountainCar's do, since its observations
        hardly differ. Two correct implementations then drift apart with every iteration.
        """
        self.initial = split_layers(self.learner, state["weights"][self.run])
        for parameter, weights in zip(self.parameters, self.initial, strict=True):
            parameter.data[:] = torch.tensor(weights)

    def update(self, batch):
        """Learn from the GPU's last rollout. Return its log-probabilities and the statistics."""
        env_count, iteration = self.config.n_envs, self.learner.iteration - 1
        columns = (batch.observations, batch.actions, batch.rewards, batch.next_observations)
        columns += (batch.statuses == TERMINATED, batch.statuses != RUNNING)
        rollout = template.Rollout(*(np.stack(np.split(c, env_count), 1) for c in columns))
        samples = self.builder.build_batch(rollout, self.agent)
        # The template's rows are ordered by step, and those of `batch` by environment.
        rows = torch.arange(len(batch.rewards)).view(-1, env_count).T.flatten()
        orders = (
            rows[get_permutation(len(rows), self.shuffle_key + iteration, epoch)]
            for epoch in range(self.config.epochs)
        )
        factor = 1 - iteration / self.learner.iteration_count if self.config.anneal else 1
        return samples.log_probabilities[rows], self.agent.update(samples, orders, factor)


def assert_close_in_norm(actual, expected, tolerance):
    error = np.linalg.norm(actual - expected) / (np.linalg.norm(expected) + 1e-9)
    assert error <= tolerance


def check_against_references(learner, tolerance):
    """Train to the end, giving each run's batches to its reference too."""
    references = [Reference(learner, run) for run in range(learner.run_count)]
    while not learner.is_finished:
        for reference in references:
            reference.load_weights(learner.get_state())
        learner.advance()
        state, logs = learner.get_state(), learner.get_logs()
        for run, reference in enumerate(references):
            row_count = int(logs["TimestepsThisBatch"][run, -1])
            batch = read_rollout(learner.shape, learner._batch, run, row_count)
            log_probabilities, statistics = reference.update(batch)
            np.testing.assert_allclose(batch.log_probabilities, log_probabilities, atol=tolerance)
            actual = [logs[name][run, -1] for name in PPO_UPDATE_COLUMNS]
            expected = list(statistics.values())
            np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance / 2)
            if (ended := batch.statuses != RUNNING).any():
                assert logs["AverageReturn"][run, -1] == pytest.approx(batch.returns[ended].mean())

            weights = split_layers(learner, state["weights"][run])
            moments = split_layers(learner, state["first_moments"][run])
            layers = zip(reference.initial, weights, moments, reference.parameters, strict=True)
            for before, after, moment, parameter in layers:
                if adam := reference.agent.optimizer.state[parameter]:
                    assert state["adam_steps"][run] == adam["step"]
                    expected_change = parameter.detach().numpy() - before
                    assert_close_in_norm(after - before, expected_change, tolerance)
                    # Adam's first moment is a weighted sum of the gradients.
                    assert_close_in_norm(moment, adam["exp_avg"].numpy(), tolerance)
            in_use = sum(np.count_nonzero(layer) for layer in weights)
            assert np.count_nonzero(state["weights"][run]) == in_use, "the padding must stay zero"


@pytest.fixture
def tolerance(request, force_float32):
    """Selects the operand type. Only the interpreter multiplies in full float32."""
    if request.param == "float32":
        force_float32()
    return 1e-3 if request.param == "float32" and get_device() == "cpu" else 0.05


def parametrize_operands(*names):
    return pytest.mark.parametrize("tolerance", names or ["float16", "float32"], indirect=True)


@parametrize_operands("float16")
@pytest.mark.parametrize(
    ("env_id", "network"),
    [("CartPole-v1", {"layer_norm": True}), ("Pendulum-v1", {"activation": "relu"})],
)
def test_gradients_match_autograd(create_learner, env_id, network, tolerance):
    one_step = {"minibatch_size": 21, "epochs": 1, "max_grad_norm": math.inf, "entropy": 0.05}
    one_step |= {"adam_epsilon": 0.01}  # By default, Adam's first step is the gradient's sign.
    learner = create_learner(env_id, one_step | network, total_steps=21)
    check_against_references(learner, tolerance / 5)


@parametrize_operands("float32")
@pytest.mark.parametrize(
    ("env_id", "switches"), [("Acrobot-v1", {}), ("Pendulum-v1", ALL_SWITCHES)]
)
def test_whole_updates_match_pytorch(create_learner, env_id, switches, tolerance):
    learner = create_learner(env_id, switches, total_steps=29)
    check_against_references(learner, tolerance)
    assert learner.get_logs()["TimestepsSoFar"].tolist() == [[21, 30]]  # The last is shortened.


@pytest.mark.slow
@parametrize_operands()
@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1"])
def test_each_switch_matches_pytorch_within_one_launch(create_learner, env_id, tolerance):
    check_against_references(create_learner(env_id, *PER_RUN_SWITCHES, total_steps=50), tolerance)


@pytest.mark.slow
@parametrize_operands()
@pytest.mark.parametrize("env_id", ["Acrobot-v1", "MountainCar-v0", "Pendulum-v1"])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_each_shape_matches_pytorch(create_learner, env_id, shape, tolerance):
    check_against_references(create_learner(env_id, shape), tolerance)


@pytest.mark.slow
@parametrize_operands()
def test_target_kl_ends_each_runs_update_separately(create_learner, tolerance):
    learner = create_learner("Pendulum-v1", {"target_kl": 1e-6}, {"target_kl": 10}, total_steps=42)
    check_against_references(learner, tolerance)
    assert learner.get_state()["adam_steps"].tolist() == [2, 8]
