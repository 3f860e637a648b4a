"""What the GPU back end supports, refuses and imports. No kernel runs here."""

import dataclasses
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch

from ray_experiments.algos.gpu.buffers import Parameters
from ray_experiments.algos.gpu.default_rng import draw_default_rng_uniforms
from ray_experiments.algos.gpu.learner import BatchLearner, compute_launch_size
from ray_experiments.algos.gpu.shapes import TASKS, Shape, get_shape
from ray_experiments.algos.ppo.config import PPOConfig
from ray_experiments.envs.control.catalog import BATCHED_TASKS
from ray_experiments.errors import InputError


def create_instance(**parameters):
    return PPOConfig(**parameters).model_dump()


def test_every_compiled_task_is_supported_with_gymnasiums_spaces():
    assert set(TASKS) == {env_id for env_id, task in BATCHED_TASKS.items() if task.compiled}
    for env_id, task in TASKS.items():
        spec = gym.registry[env_id]
        env = gym.make(spec)
        sizes = env.observation_space.shape[0], getattr(env.action_space, "n", 0)
        assert task == (spec.name, *sizes, spec.max_episode_steps)


def test_every_ppo_parameter_is_in_the_shape_or_per_run():
    shape_fields = {field.name for field in dataclasses.fields(Shape)} | {"batch_size"}
    assert set(PPOConfig.model_fields) - shape_fields == set(Parameters._fields) - {"size"}


@pytest.mark.parametrize(
    ("env_id", "parameters", "message"),
    [
        ("Hopper-v5", {}, "environment Hopper-v5. It supports CartPole-v0"),
        ("CartPole-v1", {"n_layers": 4}, "n_layers up to 3, not 4"),
        ("CartPole-v1", {"size": 129}, "size up to 128, not 129"),
        ("CartPole-v1", {"batch_size": 10**7, "epochs": 300}, "epochs × batch_size up to"),
    ],
)
def test_unsupported_instances_are_refused_by_name(env_id, parameters, message):
    with pytest.raises(InputError, match=message):
        BatchLearner(env_id, [create_instance(**parameters)], [0], iterations=1)


def test_a_missing_gpu_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(InputError, match="needs an NVIDIA GPU"):
        BatchLearner("CartPole-v1", [create_instance()], [0], iterations=1)


def test_a_batch_has_one_shape():
    with pytest.raises(ValueError, match="exactly one shape, not 2"):
        instances = [create_instance(size=32), create_instance(size=33)]
        BatchLearner("CartPole-v1", instances, [0, 1], iterations=1)


def test_evaluation_episodes_start_from_numpys_random_numbers():
    seeds = np.random.default_rng(0).integers(2**64, size=200, dtype=np.uint64)
    seeds >>= np.arange(200, dtype=np.uint64) % 64
    expected = [np.random.default_rng(int(seed)).random(4) for seed in seeds]
    np.testing.assert_array_equal(draw_default_rng_uniforms(seeds, 4), expected)


def test_the_launch_size_follows_the_free_memory():
    shape = get_shape("CartPole-v1", create_instance())
    launch_size = compute_launch_size(shape, 2000, max_epochs=10, free_bytes=10**9)
    # Each run keeps its 9,155 weights with Adam's two moments. A launched one has 4,000 samples.
    assert 100 < launch_size < (10**9 - 2000 * 4 * 3 * 9155) / (4 * 4000 * (4 + 10))
    assert compute_launch_size(shape, 2000, max_epochs=10, free_bytes=10**10) == 2000
    with pytest.raises(InputError, match=r"batch_size 4,000 with epochs 10 needs .* of GPU memory"):
        compute_launch_size(shape, 1, max_epochs=10, free_bytes=10**5)


@pytest.mark.parametrize(
    ("modules", "forbidden"),
    [
        (["algos.gpu.learner"], {"numba", "gymnasium", "pydantic", "platformdirs", "ray"}),
        (["algos.gpu.shapes", "algos.ppo.learner"], {"triton", "torch"}),
    ],
    ids=["gpu", "cpu"],
)
def test_each_back_end_imports_only_its_own_libraries(modules, forbidden):
    imports = ", ".join(f"ray_experiments.{module}" for module in modules)
    code = f"import sys, {imports}; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not forbidden & set(imported)
