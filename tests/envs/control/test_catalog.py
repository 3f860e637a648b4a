import json
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from ray_experiments.envs.control.catalog import describe_env
from ray_experiments.envs.control.factory import COURSE_LANDER, EnvDefinition, resolve_env_id
from ray_experiments.envs.control.spaces import (
    ObservationSpace,
    deserialize_space,
    serialize_space,
)
from ray_experiments.errors import InputError


@pytest.mark.parametrize(
    ("env_id", "expected"),
    [
        ("HalfCheetah-v2", "HalfCheetah-v4"),
        ("InvertedPendulum-v1", "InvertedPendulum-v4"),
        ("Hopper-v3", "Hopper-v4"),
        ("LunarLanderContinuous-v2", COURSE_LANDER),
        ("Taxi-v3", "Taxi-v4"),
        ("CartPole", "CartPole-v1"),
    ],
)
def test_old_ids_are_mapped_with_a_notice(env_id, expected):
    assert resolve_env_id(env_id) == (expected, f"{env_id} runs as {expected}.")


@pytest.mark.parametrize("env_id", ["CartPole-v0", "HalfCheetah-v5", "LunarLanderContinuous-v3"])
def test_current_ids_stay(env_id):
    assert resolve_env_id(env_id) == (env_id, None)


@pytest.mark.parametrize(
    ("env_id", "message"),
    [
        ("Cartpole-v1", "Did you mean CartPole-v1"),
        ("HalfCheeta-v4", "Did you mean HalfCheetah-v4"),
        ("LunarLander-v2", "Did you mean LunarLander-v3"),
        ("", "module:Name-v0"),
        ("no_such_module:Env-v0", "Cannot import 'no_such_module'"),
    ],
)
def test_unknown_ids_are_rejected(env_id, message):
    with pytest.raises(InputError, match=message):
        resolve_env_id(env_id)


def test_an_environment_from_a_users_module(tmp_path, monkeypatch):
    (tmp_path / "own_pole.py").write_text(
        "import gymnasium\n"
        "gymnasium.register('Own-v0', 'gymnasium.envs.classic_control:CartPoleEnv',"
        " max_episode_steps=7)"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert resolve_env_id("own_pole:Own-v0") == ("own_pole:Own-v0", None)
    assert describe_env(EnvDefinition("own_pole:Own-v0")).step_limit == 7
    del gym.registry["Own-v0"]


def test_descriptions():
    for definition, expected in [
        (EnvDefinition("CartPole-v0"), (4, 2, 200)),
        (EnvDefinition("FrozenLake-v1", {"map_name": "8x8"}), (64, 4, 100)),
    ]:
        info = describe_env(definition)
        assert (info.observations.size, info.actions.outputs, info.step_limit) == expected
        assert info.simulator == f"gymnasium {gym.__version__}"
    assert describe_env(EnvDefinition("CartPole-v0", {"max_episode_steps": 9})).step_limit == 9
    assert "mujoco" in describe_env(EnvDefinition("HalfCheetah-v4")).simulator
    assert "box2d" in describe_env(EnvDefinition(COURSE_LANDER)).hashed_simulator


@pytest.mark.parametrize(
    ("env_kwargs", "message"),
    [
        ({"action_space": spaces.Dict(a=spaces.Discrete(2))}, "has a Dict action space"),
        ({"reward": [1, 2]}, "reward must be one number"),
        ({"reward": None}, "reward must be one number"),
        ({"lenghts": [3]}, "unexpected keyword argument 'lenghts'"),
        ({"lengths": []}, "failed in its first steps"),
        ({"max_episode_steps": 0}, "max_episode_steps must be"),
    ],
)
def test_unusable_environments_are_rejected(countdown, env_kwargs, message):
    with pytest.raises(InputError, match=message):
        describe_env(EnvDefinition(countdown, env_kwargs))


@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(3, start=-1),
        spaces.Box(0, 255, (2, 2, 3), np.uint8),
        spaces.Box(0, 1, ()),
        spaces.Dict([("z", spaces.MultiBinary(2)), ("a", spaces.MultiDiscrete([2, 3]))]),
        spaces.Tuple([spaces.Text(3, charset="cab"), spaces.Dict(x=spaces.Discrete(2))]),
        spaces.OneOf([spaces.Discrete(2), spaces.Box(0, 1, (3,))]),
    ],
    ids=str,
)
def test_a_stored_observation_space_flattens_as_gymnasium_does(space):
    stored = json.loads(json.dumps(serialize_space(space, bounds=False)))
    rebuilt = ObservationSpace(deserialize_space(stored))
    space.seed(0)
    for _ in range(10):
        observation = space.sample()
        np.testing.assert_array_equal(
            rebuilt.flatten(observation), spaces.flatten(space, observation)
        )


def test_without_box2d_only_the_landers_fail():
    script = """
import sys
sys.modules["Box2D"] = None
from ray_experiments.envs.control.catalog import describe_env
from ray_experiments.envs.control.factory import EnvDefinition
from ray_experiments.errors import InputError
for name in ("Taxi-v3", "rlsweep/CourseLander-v0", "LunarLander-v3"):
    try:
        print(describe_env(EnvDefinition(name)).step_limit)
    except InputError as error:
        print(error)
"""
    lines = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    assert lines[0] == "200"
    assert ["needs the Box2D physics engine" in line for line in lines[1:]] == [True, True]


def test_sampling_imports_lazily_and_prints_nothing(tmp_path):
    script = """
import sys
from ray_experiments.envs.control import catalog
from ray_experiments.envs.control.factory import EnvDefinition
catalog.describe_env(EnvDefinition("CartPole-v0"))
assert not {"mujoco", "Box2D", "numba"} & set(sys.modules)
from ray_experiments.algos.pg.sampler import EpisodeSampler
for env_id in ("HalfCheetah-v4", "rlsweep/CourseLander-v0"):
    EpisodeSampler(EnvDefinition(env_id))
assert "torch" not in sys.modules
"""
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
    assert not list(tmp_path.iterdir())
