"""Real Ray and Tune, in a session that the caller already has."""

import os
import runpy
from pathlib import Path

import pandas as pd
import pytest
import ray
from ray import tune

import ray_experiments
from ray_experiments import PGTrainable, TDTrainable, TrialsFailed, param_space

pytestmark = pytest.mark.usefixtures("ray_session")

EXAMPLES = Path(__file__).parents[3] / "examples"
TD = {"task": "collision", "runs": 5, "steps": 2000}
TD["algorithms"] = {"TD": {"alpha": [0.01, 0.1, 8], "lmbda": [0, 0.9]}, "ABTD": {"zeta": [0, 0.5]}}

# Misbehaves once, as `fault` says, when the file that `trigger` names exists. It skips the
# driver, which probes an environment before the study begins.
FAULTY = """
import os, signal
import gymnasium
from gymnasium.envs.classic_control import CartPoleEnv

class Faulty(CartPoleEnv):
    steps = 0

    def __init__(self, trigger, fault, driver):
        super().__init__()
        self.trigger, self.fault, self.driver = trigger, fault, driver

    def step(self, action):
        self.steps += 1
        if self.steps == 700 and os.getpid() != self.driver:
            try:
                os.unlink(os.path.join(*self.trigger))
            except FileNotFoundError:
                pass
            else:
                if self.fault == "raise":
                    raise ZeroDivisionError("the simulator broke")
                os.kill(os.getpid(), signal.SIGKILL)
        return super().step(action)

gymnasium.register("Faulty-v0", Faulty, max_episode_steps=50)
"""


def run(study, out, **options):
    return ray_experiments.run(study, out, engine="ray", wandb="off", figures=False, **options)


def fit(trainable, space, directory, **run_config):
    tune_config = tune.TuneConfig(reuse_actors=True, trial_dirname_creator=lambda t: t.trial_id)
    config = tune.RunConfig(storage_path=str(directory), verbose=0, **run_config)
    return tune.Tuner(
        trainable, param_space=space, tune_config=tune_config, run_config=config
    ).fit()


def read_curves(results):
    return results.curves().drop(columns="Time").reset_index(drop=True)


@pytest.fixture
def faulty(tmp_path):
    (tmp_path / "faulty.py").write_text(FAULTY)

    def create_study(fault, is_triggered=True, **keys):
        if is_triggered:
            (tmp_path / "trigger").touch()
        return {
            "env": "faulty:Faulty-v0",
            "files": [tmp_path / "faulty.py"],
            # The path goes in parts, or the file would be tracked as one of the study's inputs.
            "env_kwargs": {
                "trigger": list((tmp_path / "trigger").parts),
                "fault": fault,
                "driver": os.getpid(),
            },
            "iterations": 8,
            "algorithms": {"PG": {"batch_size": 300}},
        } | keys

    return create_study


def test_scores_are_identical_for_any_batching_and_through_a_plain_tuner(tmp_path):
    complete = run(TD, tmp_path / "complete")
    single = run(TD, tmp_path / "single", instances_per_trial=1, cpus=1)
    for table in ("runs", "reruns"):
        pd.testing.assert_frame_equal(
            getattr(single, table), getattr(complete, table), check_exact=True
        )
    pd.testing.assert_frame_equal(single.curves(), complete.curves(), check_exact=True)
    assert ray.is_initialized()

    trials = fit(TDTrainable, param_space(TD), tmp_path)
    assert sorted(trial.metrics["auc"] for trial in trials) == sorted(complete.instances["auc"])
    best = trials.get_best_result("auc", "min")
    assert best.config["instance"]["alpha"] == complete.best["alpha"].iloc[0]
    assert best.metrics["auc_stderr"] == complete.best["auc_stderr"].iloc[0]


@pytest.mark.slow
def test_one_failed_trial_of_four_costs_only_itself(faulty, tmp_path):
    study = faulty("raise", runs=4)
    with pytest.raises(TrialsFailed, match=r"(?s)1 of the trials.*the simulator broke") as failed:
        run(study, tmp_path / "out")
    kept = failed.value.results.curves()
    assert kept["run"].nunique() == 3
    complete = run(study, tmp_path / "out").curves()
    assert complete["run"].nunique() == 4
    pd.testing.assert_frame_equal(complete[complete["run"].isin(kept["run"])], kept)  # Time and all


@pytest.mark.slow_except("4")
@pytest.mark.parametrize("actor_count", [0, 1, 4])  # With 0, the trial's own worker dies.
def test_curves_are_identical_for_any_actors_and_whatever_is_killed(
    actor_count, faulty, tmp_path, caplog
):
    expected = read_curves(
        run(faulty("die", is_triggered=False, rollout_actors=0), tmp_path / "uninterrupted")
    )
    results = run(faulty("die", rollout_actors=actor_count), tmp_path / "killed")
    assert not (tmp_path / "trigger").exists()
    pd.testing.assert_frame_equal(read_curves(results), expected, check_exact=True)
    assert ("4 rollout actors do not fit on 2 CPUs, so 2 run" in caplog.text) == (actor_count == 4)


@pytest.mark.slow
def test_a_plain_tuner_reports_every_iteration_and_restores_checkpoints(faulty, tmp_path):
    study = faulty("raise", is_triggered=False, override={"learning_rate": [0.005, 0.02]})
    expected = run(study, tmp_path / "out").curves().groupby("learning_rate")["AverageReturn"]
    space = {key: study[key] for key in ("env", "files", "env_kwargs", "iterations")}
    space |= {"batch_size": 300, "learning_rate": tune.grid_search([0.005, 0.02])}
    reported = {0.005: [], 0.02: []}

    class Collect(tune.Callback):
        def on_trial_result(self, iteration, trials, trial, result, **_):
            reported[trial.config["learning_rate"]].append(result["AverageReturn"])

    (tmp_path / "trigger").touch()
    fit(
        PGTrainable,
        space,
        tmp_path,
        checkpoint_config=tune.CheckpointConfig(checkpoint_frequency=1),
        failure_config=tune.FailureConfig(max_failures=1),
        callbacks=[Collect()],
    )
    assert not (tmp_path / "trigger").exists()
    assert reported == expected.apply(list).to_dict()


@pytest.mark.slow
def test_the_plain_tuner_example(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    best = runpy.run_path(EXAMPLES / "plain_tuner.py")["main"]()
    assert (best.config["alpha"], best.config["lmbda"]) == (2**-8, 0.9)


@pytest.mark.slow
def test_the_asha_example_stops_poor_trials_early(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    grid = {"batch_size": 200, "learning_rate": [0.02, 0.01, 1e-6, 1e-7, 1e-8, 1e-9]}
    study = {"extends": "inverted-pendulum", "runs": 1, "override": grid}
    trials = runpy.run_path(EXAMPLES / "asha.py")["main"](study, iterations=30)
    assert not trials.errors
    assert trials.get_best_result().config["instance"]["learning_rate"] >= 0.01
    assert min(trial.metrics["training_iteration"] for trial in trials) < 30
