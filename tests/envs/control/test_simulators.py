"""Which versions of Gymnasium and Box2D share keys, and what the simulators leave behind."""

import importlib.metadata
import subprocess
import sys

import pytest

from ray_experiments.runner import load_plans

LANDER = "rlsweep/CourseLander-v0"


@pytest.fixture
def install(monkeypatch):
    """A function that makes package metadata report these versions of Gymnasium and Box2D."""
    get_version, find_distributions = importlib.metadata.version, importlib.metadata.distributions

    def install_versions(gymnasium, box2d="box2d 2.3.10"):
        versions = dict([("gymnasium", gymnasium), box2d.split()])

        def find_installed(**query):
            if "box2d" in query.get("name", ""):
                return [query["name"]] if query["name"] in versions else []
            return find_distributions(**query)

        monkeypatch.setattr(importlib.metadata, "distributions", find_installed)
        monkeypatch.setattr(
            importlib.metadata, "version", lambda name: versions.get(name) or get_version(name)
        )

    return install_versions


def get_key(env, **config):
    [plan] = load_plans({"env": env, "algorithms": ["PG"]} | config)
    return plan.sweeps[0].setting.key


@pytest.mark.parametrize(
    ("gymnasium", "box2d", "is_equivalent"),
    [
        ("1.4.0", "ufal.pybox2d 2.3.10.5", True),
        ("1.4.0", "box2d 2.3.10", True),
        ("1.4.1", "box2d 2.3.10", False),
        ("1.4.0", "ufal.pybox2d 2.3.10.6", False),
        ("1.4.0", "box2d-py 2.3.8", False),
    ],
)
def test_only_equivalent_versions_share_a_key(install, gymnasium, box2d, is_equivalent):
    install("1.2.2")
    released_key = get_key(LANDER)
    install(gymnasium, box2d)
    assert (get_key(LANDER) == released_key) == is_equivalent


@pytest.mark.parametrize(
    ("env", "wrappers"),
    [
        ("Taxi-v4", []),
        ("Pendulum-v1", [{"gymnasium.wrappers.DiscretizeAction": {"bins": 3}}]),
    ],
)
def test_classes_that_changed_between_equivalent_versions_get_a_new_key(install, env, wrappers):
    install("1.2.2")
    released_key = get_key(env, wrappers=wrappers)
    install("1.4.0")
    assert get_key(env, wrappers=wrappers) != released_key


def test_a_worker_rejects_a_version_that_is_not_equivalent(install, stored, tmp_path):
    stored({"env": "CartPole-v1", "iterations": 1, "algorithms": {"PG": {"batch_size": 20}}})
    install("9.0")
    with pytest.raises(RuntimeError, match=r"this worker has gymnasium 9\.0"):
        stored(tmp_path / "results", tmp_path / "other_results")


LOAD_AND_RENDER = """
from ray_experiments.envs.control.catalog import make_batched
from ray_experiments.envs.control.factory import EnvDefinition, make_env

definition = EnvDefinition("HalfCheetah-v4", {"width": 32, "height": 32})
with make_env(definition, render_mode="rgb_array") as env:
    env.reset()
    env.render()
make_batched(EnvDefinition("HalfCheetah-v4"), width=1).close()

import torch

torch.optim.Adam([torch.zeros(1, requires_grad=True)])
"""


def test_mujoco_leaves_no_log_file_and_torch_works_after_rendering(tmp_path):
    command = [sys.executable, "-c", LOAD_AND_RENDER]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "settotalmass" not in process.stdout + process.stderr
    assert list(tmp_path.iterdir()) == []
