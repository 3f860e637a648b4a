"""Whole studies with `device: cuda`, from the command to the report."""

import json

import numpy as np
import pandas as pd
import pytest

import ray_experiments as rx
from ray_experiments.algos.common.evaluation import compute_greedy_returns
from ray_experiments.algos.gpu import learner, verification
from ray_experiments.envs.control.factory import EnvDefinition
from ray_experiments.execution import scheduler, trial_runner
from ray_experiments.families.deep_rl import gpu_ppo
from ray_experiments.families.environments.evaluation import compute_evaluation_seeds

GRID = {"batch_size": 6, "n_envs": 3, "minibatch_size": 6, "ep_len": 3, "epochs": 1}
GRID |= {"n_layers": 1, "size": 5, "learning_rate": 0.05, "anneal": True}


def create_study(env="Pendulum-v1", runs=1, total_steps=18, **parameters):
    study = {"name": "small", "env": env, "device": "cuda", "runs": runs, "rerun": False}
    return study | {"total_steps": total_steps, "algorithms": {"PPO": GRID | parameters}}


def get_curves(results, chosen=None):
    return results.curves(chosen).drop(columns="Time")


@pytest.fixture(autouse=True)
def skip_verification(request, monkeypatch):
    """The interpreter takes seconds to verify a shape, so only slow tests do that."""
    if not request.node.get_closest_marker("slow"):
        monkeypatch.setattr(learner, "verify_kernels", lambda *_, **__: None)


@pytest.fixture
def iterations(monkeypatch):
    """The list of each trained iteration's index, with its number of runs."""
    calls, launch = [], learner.BatchLearner._launch_iteration

    def record_and_launch(self, iteration, run_mask, half_precision):
        calls.append((iteration.number, int(run_mask.sum())))
        return launch(self, iteration, run_mask, half_precision)

    monkeypatch.setattr(learner.BatchLearner, "_launch_iteration", record_and_launch)
    return calls


def test_a_killed_study_resumes_exactly_in_another_batch(stored, iterations, tmp_path, monkeypatch):
    evaluation = {"evaluation": {"every": 10, "episodes": 2}}
    study = create_study(normalize_observations=[True, False]) | evaluation
    expected = stored(study, tmp_path / "uninterrupted")
    returns = expected.curves().groupby("instance", sort=False)["AverageReturn"]
    assert expected.runs["auc"].tolist() == pytest.approx(returns.mean().tolist())
    assert expected.runs["final"].tolist() == returns.last().tolist()
    handle_reports = scheduler.Scheduler.handle_reports

    def handle_and_interrupt(self, trial_id, reports):
        handle_reports(self, trial_id, reports)
        if any(report.checkpoint for report in reports):
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(scheduler, "REPORT_SECONDS", 0)
        patch.setattr(trial_runner, "CHECKPOINT_SECONDS", 0)
        patch.setattr(scheduler.Scheduler, "handle_reports", handle_and_interrupt)
        stored(create_study(normalize_observations=True) | evaluation)
    iterations.clear()
    resumed = stored(study)
    assert iterations == [(0, 1), (1, 2), (2, 2)]
    pd.testing.assert_frame_equal(get_curves(resumed), get_curves(expected), check_exact=True)
    for key, is_normalized in zip(resumed.instances.index, (True, False), strict=True):
        policy = resumed.policy([key])
        np.testing.assert_array_equal(policy.vector, expected.policy([key]).vector)
        assert (policy.normalizer is not None) == is_normalized


@pytest.mark.slow
@pytest.mark.parametrize("every", [4, 10, 100])
def test_evaluations_have_the_cpus_steps_and_seeds(stored, tmp_path, every):
    study = create_study(runs=2, total_steps=21) | {"score": "eval_return"}
    study |= {"evaluation": {"every": every, "episodes": 3}}
    results, on_cpu = stored(study), stored(study | {"device": "cpu"}, tmp_path / "cpu")
    curves = results.curves()
    assert list(curves) == list(on_cpu.curves())
    assert curves["eval_return"].isna().tolist() == on_cpu.curves()["eval_return"].isna().tolist()
    for run, curve in curves.groupby("run"):
        returns = curve["eval_return"].dropna()
        seeds = compute_evaluation_seeds(1 + 10 * run, len(returns) - 1, 3)
        policy, env = results.policy(run=run), EnvDefinition("Pendulum-v1")
        expected = compute_greedy_returns(policy, env, seeds, ep_len=3).mean()
        assert returns.iloc[-1] == pytest.approx(expected, rel=1e-3)
        assert results.runs["auc"].iloc[run] == pytest.approx(returns.mean())


@pytest.mark.slow
def test_the_command_gives_a_report_policies_and_a_video(rlsweep, tmp_path):
    study = create_study("CartPole-v1", runs=2, ep_len=[2, 3], size=[4, 5]) | {"device": "cpu"}
    (tmp_path / "study.json").write_text(json.dumps(study))
    argv = ["run", "study.json", "--device", "cuda", "--engine", "inline", "--wandb", "off"]
    process = rlsweep(*argv)
    assert process.status == 0, process.err
    results = rx.load(tmp_path / "results/small")
    assert results.runs["final"].tolist() == results.runs["ep_len"].tolist()
    assert results.evaluate(episodes=2)["return"].tolist() == [3] * 4
    assert "ep_len" in (results.folder / "report.html").read_text()
    assert rlsweep("watch", results.folder).status == 0
    assert "to run: 0 runs" in rlsweep(*argv, "--dry-run").out
    assert "on one GPU" in rlsweep(*argv, "--dry-run", "--set", "runs=3").out
    assert "to run: 8 runs" in rlsweep("run", "study.json", "--dry-run").out


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, on overflow
def test_a_diverged_run_ends_alone(stored):
    results = stored(create_study(epochs=2, critic_learning_rate=[1e30, 0.01]))
    assert np.isinf(results.runs["auc"]).tolist() == [True, False]
    assert results.curves().groupby("instance", sort=False).size().tolist() == [1, 3]


@pytest.mark.slow
def test_a_run_without_an_episode_fails_alone(stored):
    with pytest.raises(rx.TrialsFailed, match="no episode ended in 18 steps") as error:
        stored(create_study(ep_len=[6, 7]))
    assert error.value.results.runs["ep_len"].tolist() == [6]


@pytest.mark.slow
def test_a_kernel_mismatch_fails_the_study(stored, monkeypatch):
    monkeypatch.setattr(verification, "_verified", set())
    monkeypatch.setattr(verification, "TOLERANCE", 0)
    monkeypatch.setattr(verification, "MAX_SEEDS", 2)
    with pytest.raises(rx.TrialsFailed, match="The GPU kernels for Pendulum-v1") as error:
        stored(create_study())
    assert error.value.results.runs.empty


@pytest.mark.slow
@pytest.mark.skipif(
    learner.get_device() == "cuda", reason="Its two GPUs are only Ray's logical ones."
)
def test_ray_spreads_batches_over_gpus(stored, tmp_path, monkeypatch):
    expected = stored(create_study(runs=4), tmp_path / "inline")
    trials, start_trial = [], scheduler.Scheduler.start_trial

    def start_and_record(self, trial_id):
        trials.append(start_trial(self, trial_id))
        return trials[-1]

    monkeypatch.setattr(scheduler.Scheduler, "start_trial", start_and_record)
    monkeypatch.setattr(gpu_ppo, "MIN_RUNS_PER_GPU", 1)
    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", json.dumps({"GPU": 2}))
    with rx.local_ray(cpus=2):
        monkeypatch.delenv("TRITON_INTERPRET")  # The workers keep it, and the driver asks for GPUs.
        actual = stored(create_study(runs=4), engine="ray")
    assert [trial.setting.resources.gpus for trial in trials] == [1, 1]
    assert [trial.run_batches[0].runs for trial in trials] == [range(2), range(2, 4)]
    pd.testing.assert_frame_equal(get_curves(actual), get_curves(expected), check_exact=True)


@pytest.mark.slow
def test_a_promoted_run_goes_on_from_its_rung(stored, iterations, tmp_path):
    study = create_study(log_std=[-2, 0, 2])
    raced = stored(study | {"race": {"steps": [10]}})
    assert iterations == [(0, 3), (1, 3), (2, 1)]
    complete = stored(study, tmp_path / "complete")
    expected = get_curves(complete, raced.best)
    actual = get_curves(raced, raced.best)[expected.columns]
    pd.testing.assert_frame_equal(actual, expected, check_exact=True)
