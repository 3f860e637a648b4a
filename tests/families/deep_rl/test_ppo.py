"""PPO end to end: in studies, from flags, with rollout actors, and after a kill."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

import ray_experiments as rx
from ray_experiments.algos.common.columns import PPO_UPDATE_COLUMNS
from ray_experiments.families.deep_rl.worker import DeepRLWorker

QUIET_FLAGS = ["--no-figures", "--wandb", "off"]
SMALL = {"batch_size": 120, "n_envs": 3, "minibatch_size": 60, "epochs": 2, "size": 16}
SMALL |= {"normalize_observations": True, "normalize_rewards": True, "anneal": True}
BUILT_IN = sorted(path.stem for path in Path(rx.__file__).parent.glob("*/builtin/ppo-*.yaml"))

WALKS = """
import contextlib, os, psutil, signal
import gymnasium as gym
import numpy as np

class Walk(gym.Env):
    '''Kills a rollout actor on its 250th step, if it can remove the directory `crash_marker`.'''
    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,))
    action_space = gym.spaces.MultiDiscrete([3, 2])
    steps = 0

    def __init__(self, crash_marker=""):
        self.crash_marker = crash_marker

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = 0.0
        return np.zeros(1, np.float32), {}

    def noise(self):
        return self.np_random.normal()

    def step(self, action):
        self.steps += 1
        if self.steps == 250 and "RolloutActor" in psutil.Process().cmdline()[0]:
            with contextlib.suppress(OSError):
                os.rmdir(self.crash_marker)
                os.kill(os.getpid(), signal.SIGKILL)
        self.position += (action[0] - 1) * action[1] + self.noise()
        return np.float32([self.position]), self.position, bool(abs(self.position) > 6), False, {}

class GlobalWalk(Walk):
    def noise(self):
        return np.random.normal()

gym.register("Walk-v0", Walk, max_episode_steps=70)
gym.register("GlobalWalk-v0", GlobalWalk, max_episode_steps=70)
"""


def create_study(env, iterations=8, **config):
    algorithms = {"PPO": SMALL | config.pop("parameters", {})}
    return {"env": env, "iterations": iterations, "algorithms": algorithms} | config


def assert_same_curves(actual, expected):
    curves = [results.curves().drop(columns="Time") for results in (actual, expected)]
    pd.testing.assert_frame_equal(*curves, check_exact=True)
    np.testing.assert_array_equal(actual.policy().vector, expected.policy().vector)


@pytest.fixture
def walks(tmp_path, monkeypatch):
    (tmp_path / "walks.py").write_text(WALKS)
    monkeypatch.chdir(tmp_path)
    return {"files": ["walks.py"]}


def test_flags_make_a_grid_and_a_large_minibatch_is_capped_with_one_notice(
    rlsweep, without_ray, tmp_path
):
    flags = ["-n", 3, "-b", 96, "--minibatch_size", 96, 500, 900, "--anneal", "--max_grad_norm"]
    process = rlsweep("ppo", "Pendulum-v1", *flags, "inf", "-ep", 10, *QUIET_FLAGS)
    assert process.status == 0
    assert process.err.count("capped at the whole batch") == 1
    results = rx.load(tmp_path / "results" / "ppo")
    assert sorted(results.instances["minibatch_size"]) == [96, 500, 900]
    assert results.instances["auc"].nunique() == 1
    assert np.isfinite(results.curves()[list(PPO_UPDATE_COLUMNS)]).all().all()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--n_envs", 0], "n_envs"),
        (["--activation", "swish"], "relu"),
        (["--entropy", -1], "entropy"),
        (["--clip_value", 0.2], "clip_value"),
        (["--ent-coef", 0.01], "--entropy"),
    ],
)
def test_bad_flags_are_rejected(rlsweep, flags, cause):
    process = rlsweep("ppo", "CartPole-v1", *flags)
    assert process.status == 2 and cause in process.err


def test_a_batch_too_large_for_memory_is_rejected(stored):
    with pytest.raises(rx.InputError, match="Lower batch_size"):
        stored(create_study("Taxi-v3", parameters={"batch_size": 10**7}))


@pytest.mark.parametrize("name", BUILT_IN)
def test_built_in_studies_resolve(rlsweep, name):
    assert len(BUILT_IN) == 8  # Seven published results, and ppo-sensitivity
    assert rlsweep("run", name, "--dry-run").status == 0


def test_iterations_before_the_first_episode_end_do_not_count(stored):
    results = stored(create_study("Pendulum-v1", iterations=12))  # 40 of 200 steps in each
    returns = results.curves()["AverageReturn"].to_numpy()
    assert np.isnan(returns[:4]).all()
    assert len(set(returns[4:9])) == 1 and returns[9] != returns[8]
    assert results.runs["auc"].item() == pytest.approx(returns[4:].mean())


def test_a_diverged_run_is_scored_as_one(stored):
    results = stored(create_study("Pendulum-v1", parameters={"learning_rate": 1e30}))
    assert results.runs["auc"].item() == -np.inf


def test_the_stored_policy_plays_as_well_as_it_trained(stored):
    """It could not without its observation statistics: the car's speed is at most 0.07."""
    parameters = {"n_envs": 16, "batch_size": 256, "minibatch_size": 64, "epochs": 4, "size": 64}
    parameters |= {"gae_lambda": 0.98, "anneal": False}
    policy = stored(create_study("MountainCar-v0", 1200, parameters=parameters)).policy()
    env = gym.make("MountainCar-v0")
    observation, terminated, truncated = env.reset(seed=0)[0], False, False
    while not (terminated or truncated):
        observation, _, terminated, truncated, _ = env.step(policy(observation))
    assert terminated


@pytest.mark.slow
@pytest.mark.parametrize("env", ["CartPole-v1", "walks:Walk-v0", "walks:GlobalWalk-v0"])
def test_curves_are_the_same_inline_and_with_rollout_actors(stored, ray_session, walks, env):
    study = create_study(env, runs=2, **(walks if "walks" in env else {}))
    assert_same_curves(
        stored(study, "ray", engine="ray", rollout_actors=2), stored(study, "inline")
    )


def test_copies_that_share_the_global_generator_are_never_checkpointed(
    stored, walks, monkeypatch, caplog
):
    saved = []
    advance = DeepRLWorker.advance_batch

    def save_and_advance(worker):
        saved.extend(worker.get_checkpoint())
        return advance(worker)

    monkeypatch.setattr(DeepRLWorker, "advance_batch", save_and_advance)
    stored(create_study("walks:GlobalWalk-v0", **walks), "global")
    assert not saved and "global random generators" in caplog.text
    stored(create_study("walks:Walk-v0", **walks), "own")
    assert saved


@pytest.mark.slow
def test_a_rollout_actor_that_dies_is_replaced_and_the_curve_is_the_same(
    stored, ray_session, walks, tmp_path
):
    crash_marker = tmp_path / "crash_marker"
    study = create_study("walks:Walk-v0", env_kwargs={"crash_marker": str(crash_marker)}, **walks)
    expected = stored(study, "uninterrupted")
    crash_marker.mkdir()
    assert_same_curves(stored(study, "killed", engine="ray", rollout_actors=2), expected)
    assert not crash_marker.exists()


@pytest.mark.slow
@pytest.mark.parametrize(("env", "iterations"), [("Acrobot-v1", 3000), ("Hopper-v4", 150)])
def test_a_killed_run_resumes_from_its_checkpoint(tmp_path, env, iterations):
    def start_process(out):
        argv = ["ppo", env, "-n", iterations, "-b", 1000, "--anneal", "--normalize_observations"]
        argv += ["--normalize_rewards", "--engine", "inline", "--out", tmp_path / out, *QUIET_FLAGS]
        return subprocess.Popen([sys.executable, "-m", "ray_experiments", *map(str, argv)])

    assert start_process("uninterrupted").wait() == 0
    process = start_process("killed")
    while not any((tmp_path / "killed").glob("progress/*.npz")):
        assert process.poll() is None
        time.sleep(0.05)
    os.kill(process.pid, signal.SIGKILL)
    process.wait()
    [checkpoint] = (tmp_path / "killed").glob("progress/*.npz")
    times_before = np.load(checkpoint)["Time"]
    assert start_process("killed").wait() == 0
    resumed = rx.load(tmp_path / "killed")
    assert_same_curves(resumed, rx.load(tmp_path / "uninterrupted"))
    np.testing.assert_array_equal(resumed.curves()["Time"][: len(times_before)], times_before)


@pytest.mark.slow
def test_the_update_is_right_without_avx512():
    variables = os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}
    tests = [Path(__file__).parents[2] / "algos" / name for name in ("nn", "ppo/test_update.py")]
    subprocess.run([sys.executable, "-m", "pytest", "-q", *tests], env=variables, check=True)
