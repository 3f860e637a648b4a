"""Engines, trials, failures and dry runs, mostly on the toy family."""

import logging
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import ray_experiments as rx
from ray_experiments.core import host
from ray_experiments.execution import engines, scheduler
from ray_experiments.execution.job_queue import TimeEstimator
from ray_experiments.execution.options import RunOptions
from ray_experiments.execution.ray.session import RaySession
from ray_experiments.execution.trial_runner import TrialRunner
from ray_experiments.runner import load_plans
from ray_experiments.storage.store import Store

pytestmark = pytest.mark.usefixtures("toy_family")

GRID = {"rate": np.linspace(0.05, 1, 10).round(2).tolist(), "noise": [0.8, 0.9]}
STUDY = {"hill": 1, "moves": 5, "runs": 10, "algorithms": {"Climber": GRID}}


@pytest.mark.parametrize("study", ["four_rooms", "ppo-sensitivity"])
def test_a_dry_run_allows_for_a_processor_without_avx512(study, rlsweep, tmp_path, monkeypatch):
    monkeypatch.setattr(host, "CPU_INFO_FILE", tmp_path / "cpuinfo")
    seconds = []
    for flags in ("avx2 avx512f", "avx2"):
        host.CPU_INFO_FILE.write_text(f"flags : {flags}")
        printed = rlsweep("run", study, "--cpus", 1, "--dry-run").out
        seconds.append(pd.Timedelta(re.search(r"about (\S+) on", printed)[1]).total_seconds())
    assert seconds[1] / seconds[0] == pytest.approx(2.5, rel=0.05)


@pytest.mark.parametrize(
    ("config", "fresh_runs"),
    [
        ({}, 10),
        ({"runs": 2}, 0),
        ({"override": {"rate": 0.5, "noise": 0.1}}, 0),
        ({"rerun": False}, 0),
        ({"runs": 2, "rerun": True}, 2),
        ({"runs": 2, "rerun": 1}, 1),
        ({"runs": 2, "rerun": 7}, 7),
    ],
)
def test_when_winners_are_rerun(config, fresh_runs, stored):
    assert len(stored(STUDY | config).reruns) == fresh_runs


@pytest.mark.parametrize(
    ("study", "options", "inline"),
    [
        ({"task": "collision", "algorithms": ["TD"]}, {}, True),
        ({"task": "collision", "algorithms": ["TD"]}, {"engine": "ray"}, False),
        ({"task": "collision", "algorithms": ["TD"]}, {"address": "auto"}, False),
        ({"task": "collision", "algorithms": ["TD"]}, {"instances_per_trial": 1}, False),
        ("collision", {}, False),
        ("collision", {"engine": "inline"}, True),
        ({"env": "CartPole-v1", "iterations": 1, "algorithms": ["PG"]}, {}, True),
        ({"env": "CartPole-v1", "rollout_actors": 2, "algorithms": ["PG"]}, {}, False),
        ({"env": "CartPole-v1", "iterations": 1, "algorithms": ["RLlibPPO"]}, {}, False),
        ({"extends": "examples/corridor.yaml", "iterations": 1, "runs": 1}, {}, False),
    ],
)
def test_auto_is_inline_only_for_small_built_in_work(study, options, inline, tmp_path):
    [plan], store = load_plans(study), Store(tmp_path)
    run_batches = scheduler.Scheduler(plan, store, RaySession()).peek_round()
    assert (
        engines.should_run_inline(run_batches, plan, TimeEstimator(store), RunOptions(**options))
        == inline
    )


def test_quick_runs_share_trials_once_they_have_been_timed(stored, monkeypatch):
    sizes, start = [], TrialRunner.start_trial

    def record_trial_size(runner, trial, *rest):
        sizes.append(len(trial.run_batches))
        start(runner, trial, *rest)

    monkeypatch.setattr(TrialRunner, "start_trial", record_trial_size)
    stored(STUDY, rerun=False)
    assert (sizes[0], sum(sizes)) == (1, 200)
    assert len(sizes) < 20


def test_a_failing_run_fails_alone_and_only_it_runs_again(
    stored, without_ray, toy_family, monkeypatch
):
    advance = toy_family.ToyWorker.advance_batch

    def fail_once(worker):
        if (
            worker.run_batch.runs.start == 4
            and worker.run_batch.instances[0].parameters["rate"] == 1
        ):
            raise ZeroDivisionError("no slope")
        return advance(worker)

    with monkeypatch.context() as patch, pytest.raises(rx.TrialsFailed) as failure:
        patch.setattr(toy_family.ToyWorker, "advance_batch", fail_once)
        stored(STUDY, rerun=False)
    assert "2 of the trials" in str(failure.value)
    assert "run 4: Traceback" in str(failure.value)
    assert len(failure.value.results.runs) == 198
    without_ray.clear()
    stored(STUDY, rerun=False)
    assert len(without_ray) == 2


def test_a_study_planned_for_another_results_version_is_refused(stored, toy_family, monkeypatch):
    directory = stored(STUDY, runs=1).folder
    for part in directory.glob("scores/*"):
        part.unlink()
    monkeypatch.setattr(toy_family.ToyFamily, "results_version", 2)
    with pytest.raises(rx.TrialsFailed, match="another rlsweep planned this study") as failure:
        stored(directory)
    assert failure.value.results.runs.empty


@pytest.fixture
def started(tmp_path):
    """A schedule of one run, and its trial."""
    [plan] = load_plans(STUDY | {"runs": 1, "override": {"rate": 0.5, "noise": 0.1}})
    one_run = scheduler.Scheduler(plan, Store(tmp_path), RaySession())
    assert one_run.has_work()
    return one_run, one_run.start_trial("first")


def test_what_a_run_prints_goes_to_its_log(started, toy_family, monkeypatch, capfd):
    one_run, trial = started
    advance = toy_family.ToyWorker.advance_batch
    monkeypatch.setattr(
        toy_family.ToyWorker, "advance_batch", lambda w: os.write(1, b"hi\n") and advance(w)
    )
    runner = TrialRunner()
    runner.start_trial(trial, {}, None)
    one_run.handle_reports("first", runner.run_step())
    runner.close()
    assert capfd.readouterr().out == ""
    assert (
        one_run.store.run_files.get_log_path(trial.run_batches[0].first_run).read_text()
        == "# Climber on hill at 1, run 0: rate=0.5 noise=0.1\n" + "hi\n" * 5
    )


def test_a_silent_run_is_named_once(started, monkeypatch, caplog):
    one_run, _ = started
    caplog.set_level(logging.WARNING)
    for now in (1000, 1100, 1300, 1400):
        monkeypatch.setattr(scheduler.time, "monotonic", lambda now=now: now)
        one_run.warn_of_stalled_runs(["first"])
    [message] = caplog.messages
    assert message.startswith("Climber, run 0 has made no progress for 5 minutes")


@pytest.mark.parametrize("extends", [False, True])
def test_a_dry_run_counts_the_runs_that_a_revision_leaves_valid(
    extends, rlsweep, stored, without_ray, tmp_path
):
    data = Path(__file__).parents[1] / "release/data_format_2_builtin"
    parent = shutil.copytree(data / "stored/ppo", tmp_path / "results/ppo")
    study = {"extends": str(data / "studies/ppo.yaml"), "name": "child" if extends else "ppo"}
    (tmp_path / "study.yaml").write_text(str(study))
    paths = sorted(parent.rglob("*"))

    output = rlsweep("run", "study.yaml", "--dry-run").out

    assert sorted(parent.rglob("*")) == paths
    results = stored("study.yaml", tmp_path / "results" / study["name"])
    computed_count = sum(not run_batch.fresh for run_batch in without_ray)
    assert f"to run: {computed_count} runs" in output
    assert f"stored: {len(results.runs) - computed_count} runs" in output


def test_a_dry_run_ranks_by_the_logs_of_an_extended_study(rlsweep, stored, tmp_path):
    (tmp_path / "parent.yaml").write_text(str(STUDY | {"runs": 3}))
    stored("parent.yaml", tmp_path / "results/parent")
    child = {"extends": "parent.yaml", "race": True, "select": {"reach": -0.5}}
    (tmp_path / "child.yaml").write_text(str(child))
    assert "stored: 34 runs" in rlsweep("run", "child.yaml", "--dry-run").out  # 20 + 7·2
