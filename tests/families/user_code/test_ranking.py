"""Races and searches rank their rounds as `select` says."""

from statistics import median

import pytest


def train(run, *, size, bonus=0):
    return size + bonus


def make_study(grid, goal, **keys):
    select = {"reach": goal, "prefer": {"size": "min"}}
    return {"functions": {"A": train}, "algorithms": {"A": grid}, "select": select} | keys


@pytest.mark.parametrize(
    ("goal", "expected_runs"),
    [(3, [1, 1, 4, 3, 3, 1, 1, 1, 1]), (8, [1, 1, 1, 1, 1, 1, 3, 4, 3])],
    ids=["by the preferred parameter", "the rest by score"],
)
def test_a_race_promotes_the_instances_that_select_prefers(goal, expected_runs, stored):
    results = stored(make_study({"size": list(range(1, 10))}, goal, race=True, runs=4, rerun=False))
    assert results.instances["runs"].tolist() == expected_runs
    assert results.best["size"].tolist() == [goal]


def test_a_race_breaks_ties_of_the_preferred_parameter_by_score(stored):
    study = make_study({"size": [1, 2], "bonus": [5, 7, 6]}, 6, race=True, runs=4, rerun=False)
    assert stored(study).best[["size", "bonus"]].to_numpy().tolist() == [[1, 7]]


def test_optuna_samples_near_the_instances_that_select_prefers(stored):
    search = {"method": "optuna", "samples": 48}
    results = stored(make_study({"size": {"uniform": [0, 100]}}, 20, search=search))
    # The last 16 samples come from the model. Ranked by `auc`, they would be near 100.
    assert median(results.instances["size"].tail(16)) < 40
