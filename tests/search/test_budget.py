"""Searches with a budget: what they spend, what they find, and how they resume and extend."""

import json
import subprocess
import sys
import time
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest

import ray_experiments as rx
from ray_experiments.errors import InputError

TD_STUDY = {"task": "collision", "steps": 300, "runs": 20}
TD_STUDY["algorithms"] = {"TD": {"alpha": {"log2": [-18, 0]}, "lmbda": {"uniform": [0, 1]}}}


@pytest.mark.parametrize(
    ("function", "budget"),
    [
        ("resumable", 1),
        ("resumable", 4),
        ("resumable", 16),
        ("restarting", 15),
        ("logging_rarely", 9),
        ("logging_once", 9),
    ],
)
@pytest.mark.slow_except("resumable-4", "restarting-15", "logging_rarely-9")
def test_a_search_spends_most_of_its_budget_and_never_more(function, budget, agent, stored):
    results = stored(agent.create_study(function, search={"budget": budget}))
    spent = len(agent.read_trace()) / 10
    assert max(budget - 2.5, 0) < spent <= budget
    assert len(results.best) == 1
    assert results.best["runs"].item() == results.instances["runs"].max()
    if function == "resumable":
        assert len(set(agent.read_trace())) == len(agent.read_trace())


def test_instances_without_a_score_at_the_rung_can_still_win(stored):
    # Its episodes last 200 steps in each of 8 environments, so the first ends at step 1,600.
    space = {"batch_size": 200, "epochs": 1, "size": 8, "clip": {"uniform": [0.1, 0.3]}}
    study = {"env": "MountainCar-v0", "total_steps": 2000, "runs": 1, "algorithms": {"PPO": space}}
    assert stored(study, search={"budget": 4}).best["auc"].tolist() == [-200]


def test_without_early_stopping_every_run_has_its_full_length(agent, stored):
    results = stored(agent.create_study(search={"budget": 8, "early_stopping": False}))
    assert len(agent.read_trace()) == 10 * len(results.runs) > 60
    assert results.pruned_instances.empty


def test_initial_instances_run_in_full_and_omitted_values_are_defaults(agent, stored):
    results = stored(agent.create_study(search={"budget": 6, "initial": [{"x": 0.01}]}))
    assert results.instances.iloc[0][["x", "y", "runs"]].tolist() == [0.01, 0.5, 1]


@pytest.mark.parametrize("method", ["random", "optuna"])
def test_initial_instances_are_the_first_samples(method, stored):
    search = {"method": method, "samples": 10, "initial": [{"alpha": 0.25, "lmbda": 0.5}]}
    table = stored(TD_STUDY, runs=1, search=search).instances
    assert (len(table), *table.iloc[0][["alpha", "lmbda"]]) == (10, 0.25, 0.5)


@pytest.mark.parametrize("function", [pytest.param("resumable", marks=pytest.mark.slow), "failing"])
def test_timing_workers_and_kills_change_no_result(function, agent, stored, run_shuffled, tmp_path):
    study = agent.create_study(function, search={"budget": 14})
    with suppress(rx.TrialsFailed):
        stored(study)
    expected = rx.load(tmp_path / "results")
    assert len(expected.pruned_instances) > 5
    assert expected.failures.empty == (function == "resumable")
    for seed, max_trials in enumerate([7, 15, 6, 10**9]):
        actual = run_shuffled(study, tmp_path / "shuffled", 3 + 5 * seed, seed, max_trials)
    pd.testing.assert_frame_equal(actual.instances, expected.instances)
    pd.testing.assert_frame_equal(actual.runs, expected.runs)


@pytest.mark.slow
def test_a_search_that_is_killed_on_ray_gives_the_same_export(rlsweep, tmp_path):
    space = {"batch_size": 500, "size": 16, "learning_rate": {"log_uniform": [1e-4, 1e-1]}}
    study = {"env": "CartPole-v1", "total_steps": 100_000, "runs": 3, "search": {"budget": 16}}
    (tmp_path / "study.yaml").write_text(str(study | {"algorithms": {"PPO": space}}))
    flags = ["--wandb", "off", "--no-figures"]
    rlsweep("run", "study.yaml", "--out", "whole", "--engine", "inline", *flags)
    command = [sys.executable, "-m", "ray_experiments", "run", "study.yaml", "--out", "killed"]
    command += ["--engine", "ray", *flags]
    for stage_count in (4, 8):
        with subprocess.Popen(command, cwd=tmp_path) as process:
            while count_stages(tmp_path / "killed") < stage_count:
                assert process.poll() is None
                time.sleep(0.05)
            process.kill()
    subprocess.run(command, cwd=tmp_path, check=True)
    expected, actual = (rx.load(tmp_path / name) for name in ("whole", "killed"))
    assert len(expected.pruned_instances) > 5
    for table in ("instances", "runs", "reruns"):
        pd.testing.assert_frame_equal(
            getattr(actual, table), getattr(expected, table), check_exact=True
        )


def count_stages(directory):
    path = directory / "study.json"
    return len(json.loads(path.read_text())["sweeps"][0]["stages"]) if path.exists() else 0


def test_extending_a_search_reuses_every_run_and_keeps_the_winner_in_the_final(agent, stored):
    extensions = [
        (8, {"x": {"uniform": [0.3, 0.6]}, "kind": ["a", "b"]}),
        (14, {"x": {"uniform": [0.3, 0.6]}, "kind": ["a", "b"]}),
        (22, {"kind": ["a", "b"]}),
        (34, {"kind": ["a", "b", "c"]}),
    ]
    earlier = None
    for budget, space in extensions:
        results = stored(agent.create_study(space=space, search={"budget": budget}))
        trace = agent.read_trace()
        assert budget - 3 < len(set(trace)) / 10 == len(trace) / 10 <= budget
        if earlier is not None:
            assert set(earlier.instances.index) < set(results.instances.index)
            rival, best = results.instances.loc[earlier.best.index[0]], results.best.iloc[0]
            assert (rival["runs"], rival["auc"] <= best["auc"]) == (best["runs"], True)
        earlier = results
    assert results.best["kind"].item() == "c"


def test_a_spent_budget_computes_nothing_and_says_so(agent, stored, caplog):
    best = stored(agent.create_study(space={"x": {"uniform": [0, 0.5]}}, search={"budget": 5})).best
    trace = agent.read_trace()
    assert stored(agent.create_study(search={"budget": 5})).best.index.equals(best.index)
    assert agent.read_trace() == trace
    assert "Raise search.budget" in caplog.text


def test_a_wider_search_with_samples_keeps_the_earlier_instances(stored, without_ray):
    study = TD_STUDY | {"runs": 3, "race": True, "search": {"method": "random", "samples": 9}}
    narrow = stored(study | {"override": {"lmbda": {"uniform": [0, 0.5]}}}).instances
    wide = stored(study).instances
    assert len(wide) == 18
    assert (wide.loc[narrow.index, "runs"] >= narrow["runs"]).all()
    without_ray.clear()
    pd.testing.assert_frame_equal(stored(study).instances, wide)
    assert not without_ray


@pytest.mark.parametrize("method", [None, pytest.param("optuna", marks=pytest.mark.slow)])
def test_td_on_two_tasks_gets_the_budget_on_each(method, stored):
    study = TD_STUDY | {"task": ["collision", "four_rooms"], "steps": 100}
    study["algorithms"] = study["algorithms"] | {
        "GTD": {"alpha": [0.01, 0.1], "eta": 1, "lmbda": 0}
    }
    results = stored(study, search={"budget": 30, "method": method})
    counts = results.runs.groupby(["algorithm", "task"]).size()
    assert counts.between(28, 30).all()
    assert len(results.best) == 4
    assert (results.best["fresh_runs"] == 20).all()
    assert results.across["tuned_once"].notna().all()


def test_the_model_finds_an_optimum_that_even_sampling_misses(stored, toy_family):
    space = {"rate": {"uniform": [0, 1]}, "noise": 0}
    study = {"hill": 1, "moves": 5, "runs": 1, "algorithms": {"Climber": space}}
    rates = stored(study, search={"budget": 30}).instances["rate"]
    assert np.median(rates[:10]) < 0.7 < 0.8 < np.median(rates[-10:])


def test_a_search_stops_if_every_run_fails(agent, stored):
    study = agent.create_study("failing", {"x": {"uniform": [0, 0.1]}}, search={"budget": 40})
    with pytest.raises(rx.TrialsFailed, match="search of Agent stopped early") as failure:
        stored(study)
    assert len(failure.value.results.failures) < 40


def test_a_dry_run_describes_the_budget(agent, stored, rlsweep, tmp_path):
    study = agent.create_study(search={"budget": 16})
    (tmp_path / "study.yaml").write_text(str(study))
    arguments = "run", "study.yaml", "--out", tmp_path / "results", "--dry-run"
    before, results = rlsweep(*arguments).out, stored(study)
    pruned_count = len(results.pruned_instances)
    assert f"about {len(results.instances)} instances, within 16 full-length runs" in before
    assert f"{len(results.runs)} runs, of which {pruned_count} stop early" in before
    assert "to run: 0 runs" in rlsweep(*arguments).out


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"search": {}}, "either `budget`"),
        ({"search": {"budget": 4, "samples": 4, "method": "random"}}, "either `budget`"),
        ({"search": {"budget": 0}}, "budget should be greater"),
        ({"search": {"samples": 4}}, "'method' is missing"),
        ({"search": {"samples": 4, "method": "random", "early_stopping": True}}, "needs `budget`"),
        ({"search": {"budget": 1, "initial": [{"x": 0}, {"x": 1}]}}, "has 2 instances"),
        ({"search": {"budget": 4, "initial": [{"x": 2}]}}, r"initial\[0\].*outside"),
        ({"search": {"budget": 4, "initial": [{"z": 2}]}}, "unknown parameter 'z'"),
        ({"search": {"budget": 4}, "race": {"steps": [10, 30]}}, "at one step"),
        ({"search": {"budget": 4}, "race": {"steps": [101]}}, "past total_steps"),
        ({"search": {"budget": 4}, "race": {"steps": [30, 10]}}, "should increase"),
        ({"search": {"budget": 4}, "race": {"step": [30]}}, "steps"),
    ],
)
def test_contradictory_keys_are_refused(config, message, agent, stored):
    with pytest.raises(InputError, match=message):
        stored(agent.create_study(**config))


def test_parameter_named_like_a_pruning_column_is_refused(stored):
    study = {"functions": {"F": lambda run, *, status: 1}, "algorithms": {"F": {"status": [1, 2]}}}
    with pytest.raises(InputError, match="cannot be called 'status'"):
        stored(study, race={"steps": [10]})
