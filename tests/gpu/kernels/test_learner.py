"""`BatchLearner`: repeatability, overflow, evaluation and the check against the CPU learner."""

import math

import numpy as np
import pytest

from ray_experiments.algos.common.columns import COLUMNS, PPO_UPDATE_COLUMNS
from ray_experiments.algos.common.evaluation import compute_greedy_returns
from ray_experiments.algos.common.policy import Policy
from ray_experiments.algos.gpu import learner as gpu_learner
from ray_experiments.algos.gpu.learner import get_device
from ray_experiments.algos.gpu.network import get_weight_indices
from ray_experiments.algos.gpu.shapes import TASKS
from ray_experiments.envs.control.catalog import describe_env
from ray_experiments.envs.control.factory import EnvDefinition

ONE_STEP = {"batch_size": 9, "epochs": 1, "n_layers": 1, "size": 4}
NORMALIZED = {"normalize_observations": True, "normalize_rewards": True}


def assert_runs_equal(first, first_run, second, second_run):
    """Every bit of the state and of the log, except for its times."""
    first_arrays, second_arrays = (
        learner.get_state() | learner.get_logs() for learner in (first, second)
    )
    for name in first_arrays.keys() - {"Time"}:
        np.testing.assert_array_equal(
            first_arrays[name][first_run], second_arrays[name][second_run], err_msg=name
        )


def test_a_run_does_not_depend_on_its_batch_a_resume_or_an_evaluation(create_learner):
    instance, seed = ONE_STEP | NORMALIZED | {"anneal": True}, 2**64 - 1
    together = create_learner("Pendulum-v1", ONE_STEP, instance, seeds=[0, seed], total_steps=18)
    together.advance(5)
    assert together.is_finished
    assert set(together.get_logs()) == {*COLUMNS, *PPO_UPDATE_COLUMNS, "eval_return"}

    alone = create_learner("Pendulum-v1", instance, seeds=[seed], total_steps=18)
    alone.advance()
    alone.evaluate([0])
    options = {
        "seeds": [0, seed],
        "total_steps": 18,
        "checkpoints": {1: alone.get_checkpoints()[0]},
    }
    resumed = create_learner("Pendulum-v1", ONE_STEP, instance, **options)
    resumed.advance(2)
    assert_runs_equal(together, slice(None), resumed, slice(None))


def test_runs_take_turns_if_the_gpus_memory_is_too_small(create_learner, monkeypatch):
    together = create_learner("CartPole-v1", ONE_STEP, ONE_STEP | {"epochs": 2}, total_steps=9)
    monkeypatch.setattr(gpu_learner, "compute_launch_size", lambda *_: 1)
    in_turns = create_learner("CartPole-v1", *together.instances, total_steps=9)
    together.advance()
    in_turns.advance()
    assert_runs_equal(together, slice(None), in_turns, slice(None))


def test_initial_weights_are_orthogonal_with_the_cpu_learners_gains(create_learner):
    learner = create_learner("Pendulum-v1", {"size": 5, "log_std": -1}, {"size": 5})
    weights = learner.get_state()["weights"]
    for network, output_gain in enumerate((0.01, 1)):
        matrices = get_weight_indices(learner.shape, is_actor=network == 0)[::2]
        for indices, gain in zip(matrices, (2**0.5, 2**0.5, output_gain), strict=True):
            singular_values = np.linalg.svdvals(weights[:, network, indices])
            np.testing.assert_allclose(singular_values, gain, rtol=1e-4)
    first_layers = weights[:, :, 0].ravel()
    assert len(set(first_layers)) == len(first_layers), "runs and networks must differ"
    assert learner.get_policies().vectors[:, -1].tolist() == [-1, 0]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, on overflow
@pytest.mark.parametrize("activation", ["relu", pytest.param("tanh", marks=pytest.mark.slow)])
def test_float16_overflow_is_not_divergence(create_learner, force_float32, activation):
    """A step of 1e5 takes the critic beyond float16, and one of 1e30 beyond float32's squares."""
    instance = ONE_STEP | {"activation": activation, "epochs": 2}
    large, huge = (instance | {"critic_learning_rate": rate} for rate in (1e5, 1e30))
    learner = create_learner("CartPole-v1", huge, large, total_steps=18)
    learner.advance(2)
    assert learner.diverged.tolist() == [True, False]
    assert learner.row_counts.tolist() == [1, 2]
    assert np.abs(learner.get_state()["weights"][1]).max() > np.finfo(np.float16).max

    force_float32()
    expected = create_learner("CartPole-v1", large, seeds=[1], total_steps=18)
    expected.advance(2)
    assert_runs_equal(learner, 1, expected, 0)


@pytest.mark.parametrize(
    "env_id",
    [
        pytest.param(env_id, marks=() if env_id == "CartPole-v1" else pytest.mark.slow)
        for env_id in TASKS
    ],
)
def test_evaluation_matches_the_exported_policy_on_the_cpu(create_learner, env_id):
    instance = ONE_STEP | NORMALIZED | {"ep_len": 12, "learning_rate": 0.1, "size": 7}
    learner, env = create_learner(env_id, instance), describe_env(EnvDefinition(env_id))
    learner.advance()
    [vector], [normalizer] = learner.get_policies()
    policy = Policy(vector, env.observations, env.actions, 1, 7, "tanh", normalizer)
    expected = compute_greedy_returns(policy, EnvDefinition(env_id), range(10), ep_len=12)
    np.testing.assert_allclose(learner.evaluate(range(10)), [expected], rtol=5e-3)


@pytest.mark.skipif(get_device() == "cpu", reason="The interpreter is too slow to train.")
def test_runs_learn_and_repeat_in_a_large_batch(create_learner):
    instance = {"batch_size": 512, "n_envs": 4, "minibatch_size": 128, "epochs": 4, "size": 64}
    instance |= {"ep_len": None, "learning_rate": 0.001}
    learner = create_learner("CartPole-v1", *[instance] * 1000, total_steps=102_400, verify=True)
    learner.advance(learner.iteration_count)
    assert learner.evaluate(range(10)).mean() > 450

    first = create_learner("CartPole-v1", instance, seeds=[777], total_steps=102_400)
    first.advance(77)
    options = {
        "seeds": [777],
        "total_steps": 102_400,
        "checkpoints": {0: first.get_checkpoints()[0]},
    }
    resumed = create_learner("CartPole-v1", instance, **options)
    resumed.advance(math.ceil(102_400 / 512))
    assert_runs_equal(learner, 777, resumed, 0)
