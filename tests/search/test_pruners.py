"""Races, alone and after a search, on the toy family."""

import math

import numpy as np
import pandas as pd
import pytest

import ray_experiments as rx

pytestmark = pytest.mark.usefixtures("toy_family")

GRID = {"rate": np.linspace(0.05, 1, 10).round(2).tolist(), "noise": [0.8, 0.9]}
STUDY = {"hill": 1, "moves": 5, "runs": 10, "algorithms": {"Climber": GRID}}


def compute_reference_budgets(full, rungs):
    """Return each instance's runs in a race, derived from a study in which all had every run."""
    tasks = [part.runs.set_index("run", append=True)["auc"].unstack() for part in full.split()]
    candidates, runs = list(range(len(tasks[0]))), {}
    tasks = [
        table.loc[part.instances.index] for table, part in zip(tasks, full.split(), strict=True)
    ]
    for rung in rungs:
        runs |= dict.fromkeys(candidates, rung)
        ranks = sum(
            t.iloc[candidates, :rung].mean(axis=1).rank(ascending=False).to_numpy() for t in tasks
        )
        order = sorted(zip(ranks, tasks[0].index[candidates], candidates, strict=True))
        candidates = [index for _, _, index in order[: math.ceil(len(candidates) / 3)]]
    return [runs[index] for index in sorted(runs)] * len(tasks)


@pytest.mark.parametrize("hills", [1, [0, 1, 30]])
def test_a_race_gives_runs_to_the_best_third_of_each_round(hills, stored, without_ray, tmp_path):
    study = STUDY | {"hill": hills, "rerun": False}
    full = stored(study, tmp_path / "full")
    without_ray.clear()
    raced = stored(study, race=True)
    assert raced.instances["runs"].tolist() == compute_reference_budgets(full, [1, 3, 9, 10])
    assert len(without_ray) == raced.instances["runs"].sum()
    assert set(raced.ranking["runs"]) == {10}

    # It makes the same decisions beside a full grid, and dropping it computes only the rest.
    pd.testing.assert_frame_equal(stored(study, tmp_path / "full", race=True).runs, raced.runs)
    pd.testing.assert_frame_equal(stored(study).runs, full.runs)
    assert len(without_ray) == len(full.runs)


def test_ties_in_a_race_go_to_the_smaller_key(stored):
    raced = stored(STUDY | {"hill": 0, "override": {"noise": 0}, "runs": 3}, race=True).instances
    assert sorted(raced.index[raced["runs"] == 3]) == sorted(raced.index)[:4]


@pytest.mark.parametrize("method", ["random", "optuna"])
def test_a_search_races_across_tasks_and_resumes(method, stored, without_ray, tmp_path):
    grid = {"rate": {"uniform": [0, 1]}, "noise": [0.1, 0.2]}
    study = STUDY | {"hill": [1, 50], "algorithms": {"Climber": grid}, "race": True, "runs": 3}
    study["search"] = {"method": method, "samples": 36}
    results = stored(study)
    first, second = (part.instances for part in results.split())
    assert first["rate"].tolist() == second["rate"].tolist()
    assert first["runs"].value_counts().to_dict() == {1: 24, 3: 12}
    without_ray.clear()
    pd.testing.assert_frame_equal(stored(study).runs, results.runs)
    assert not without_ray


def test_optuna_across_tasks_learns_from_mean_ranks(stored):
    grid = {"rate": {"uniform": [0, 1]}, "noise": 0}
    study = STUDY | {"hill": [1, 1000], "algorithms": {"Climber": grid}, "runs": 1}
    rates = stored(study, search={"method": "optuna", "samples": 48}).split()[0].instances["rate"]
    assert rates.iloc[24:].median() > 0.8  # A rate of 1 is best on both.


def test_a_dry_run_counts_a_races_runs(stored, rlsweep, tmp_path):
    (tmp_path / "race.yaml").write_text(str(STUDY | {"race": True}))
    assert "to run: 53 runs" in rlsweep("run", "race.yaml", "--dry-run").out  # 20 + 7·2 + 3·6 + 1
    assert "time:   unknown" in rlsweep("run", "race.yaml", "--dry-run").out
    stored(STUDY, tmp_path / "results/race", race=True)
    process = rlsweep("run", "race.yaml", "--dry-run", "--set", "race=no")
    assert "stored: 53 runs" in process.out
    assert "time:   about" in process.out


@pytest.mark.parametrize("hills", [1, [0, 1, 30]])
def test_early_promotions_are_those_of_a_race_that_waits(hills, stored, run_shuffled, tmp_path):
    study = STUDY | {"hill": hills, "rerun": False, "race": True}
    expected = stored(study).runs
    actual = run_shuffled(study, tmp_path / "shuffled", worker_count=8, seed=0)
    pd.testing.assert_frame_equal(actual.runs, expected)
    assert len(rx.load(tmp_path / "shuffled", all=True).runs) == len(expected)


def test_a_race_on_steps_promotes_the_best_third_of_each_rung(agent, stored, tmp_path):
    study = agent.create_study(space={"x": [0.1, 0.4, 0.7], "y": [0.2, 0.5, 0.8]})
    raced = stored(study, race={"steps": [20, 50, 100]})
    assert len(agent.read_trace()) == 9 * 2 + 3 * 3 + 5 + 2 * 10

    full = stored(study, tmp_path / "full")
    curves = full.curves().query("run == 0")
    at_20 = curves.query("step <= 20").groupby("instance")["return"].mean().nlargest(3).index
    at_50 = curves.loc[at_20].query("step <= 50").groupby("instance")["return"].mean()
    steps = raced.pruned_instances["pruned_step"]
    assert set(steps.index[steps == 50]) == set(at_20) - {at_50.idxmax()}
    complete = raced.runs.query("status == 'complete'")[full.runs.columns]
    pd.testing.assert_frame_equal(complete, full.runs.loc[[at_50.idxmax()]])
