"""Whole studies of several tasks, whose function looks its scores up in a table."""

import io
import math

import numpy as np
import pandas as pd
import pytest

import ray_experiments as rx

# Each task's scores for (a, b) = (0, 0), (0, 1), (1, 0), (1, 1). Only `a` needs tuning.
SCORES = {"left": [10, 9, 0, 1], "right": [2, 3, 9, 8], "ties": [4] * 4, "lost": [math.nan] * 4}


def look_up_score(run, *, a, b):
    return SCORES[run.env][2 * a + b]


def yield_noisy_scores(run, *, a, b):
    for step in range(run.total_steps):
        wind = run.env_kwargs.get("wind", 0)
        yield {"step": step, "return": look_up_score(run, a=a, b=b) - wind + run.rng.normal()}


def build_study(function, tasks, **config):
    grid = {"a": [0, 1], "b": [0, 1]}
    return {"env": tasks, "functions": {"Table": function}, "algorithms": {"Table": grid}} | config


@pytest.mark.parametrize(
    ("config", "per_task", "once", "winner"),
    [
        ({"normalize": "none"}, 9.5, 6, (0, 0)),
        ({"normalize": "none", "goal": "min"}, -1, -4.5, (1, 0)),
        ({"normalize": {"left": [0, 100], "right": [1, 9]}}, 0.55, 0.5, (1, 0)),
        ({"normalize": {"left": [10, 0], "right": [9, 2]}, "goal": "min"}, 1, 0.52142857, (1, 1)),
        ({"normalize": "rank"}, 0.75, 0.375, (0, 0)),
        # The 5th and 95th percentiles are 0.15 and 9.85, and 2.15 and 8.85.
        ({}, (9.85 / 9.7 + 6.85 / 6.7) / 2, (8.85 / 9.7 + 0.85 / 6.7) / 2, (0, 1)),
    ],
)
def test_each_normalisation_by_hand(config, per_task, once, winner, stored):
    [row] = stored(build_study(look_up_score, ["left", "right"], **config)).across.to_dict(
        "records"
    )
    assert (row["tuned_per_task"], row["tuned_once"]) == pytest.approx((per_task, once))
    assert row["sensitivity"] == pytest.approx(per_task - once)
    assert (row["a"], row["b"]) == winner


def test_the_overall_winner_is_rerun_on_every_task(stored):
    results = stored(build_study(look_up_score, ["left", "right"], runs=3))
    rerun = results.reruns.groupby(["task", "a", "b"]).size().to_dict()
    assert rerun == {("left", 0, 0): 3, ("right", 1, 0): 3, ("left", 0, 1): 3, ("right", 0, 1): 3}
    assert results.across["iqm"].item() == pytest.approx(results.across["tuned_once"].item())


@pytest.mark.slow_except("percentile-tasks0")
@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("tasks", [["left", "ties", "lost"], ["ties", "lost"]])
@pytest.mark.parametrize("normalize", ["percentile", "rank"])
def test_ties_and_divergence_give_sensible_tables(tasks, normalize, stored, rlsweep):
    results = stored(build_study(look_up_score, tasks, runs=3, normalize=normalize))
    table = pd.read_csv(io.StringIO(rlsweep("export", results.folder, "--across").out))
    assert np.isfinite(table.drop(columns="algorithm").to_numpy(float)).all()
    assert table[["sensitivity", "dimensionality"]].to_numpy().tolist() == [[0, 0]]
    output = rlsweep("show", results.folder).out
    assert "No instance is stable on lost" in output
    assert "nan" not in output.lower().split()


@pytest.mark.slow
def test_when_everything_diverges_there_is_no_winner(stored, rlsweep, caplog):
    tasks = ["lost", {"env": "lost", "name": "again", "total_steps": 2}]
    results = stored(build_study(look_up_score, tasks, runs=3), figures=True)
    assert results.across["algorithm"].tolist() == ["Table"]
    assert "no overall winner" in rlsweep("show", results.folder).out
    assert "failed" not in caplog.text


def test_every_view_shows_the_comparison(stored, rlsweep, caplog):
    tasks = ["left", {"env": "right", "total_steps": 30}]
    config = {"runs": 4, "total_steps": 10, "env_grid": {"wind": [0, 2]}}
    results = stored(
        build_study(yield_noisy_scores, tasks, **config), figures=True, wandb="offline"
    )
    assert not caplog.text
    figures = {path.stem for path in results.folder.glob("figures/*.png")}
    assert {"results-by-task", "dimensionality", "performance-profiles"} < figures
    assert {"against-wind", "importance", "overall-winners-4-right_wind=2"} < figures
    page = (results.folder / "report.html").read_text()
    assert "performance-and-sensitivity" not in figures  # One algorithm would be one dot.
    latex = rlsweep("export", results.folder, "--latex").out
    for text in (rlsweep("show", results.folder).out, latex, page):
        assert "tuned per task" in text
        assert "importance of each parameter" in text
    assert "depends on what else is in the study" in page
    assert any(results.folder.glob("wandb/offline-run-*/files/**/across*"))
    shares = results.importance.set_index("parameter")["importance"]
    assert shares["a"] == pytest.approx(0.8)  # It splits four ranks into {1, 2} and {3, 4}.


def test_a_race_leaves_out_what_needs_the_whole_grid(stored, rlsweep):
    results = stored(
        build_study(yield_noisy_scores, ["left", "right"], runs=3, total_steps=5, race=True)
    )
    assert results.across[["tuned_per_task", "sensitivity", "dimensionality"]].isna().all(axis=None)
    assert results.across["tuned_once"].notna().all()
    assert "in a race most instances get too few runs" in rlsweep("show", results.folder).out


def test_across_needs_one_whole_study(stored):
    directory = stored(build_study(look_up_score, ["left", "right"])).folder
    with pytest.raises(rx.InputError, match="one whole study"):
        _ = rx.load(directory, all=True).across


def test_chosen_instances_are_compared_on_the_whole_studys_scale(stored, rlsweep):
    directory = stored(build_study(look_up_score, ["left", "right"])).folder
    row = pd.read_csv(io.StringIO(rlsweep("export", directory, "--across", "--where", "a=1").out))
    assert row["tuned_per_task"].item() == pytest.approx((0.85 / 9.7 + 6.85 / 6.7) / 2)
    assert rlsweep("export", directory, "--across", "--where", "task=left").status == 2


def test_tasks_with_other_action_spaces_and_lengths(stored, rlsweep):
    tasks = ["CartPole-v1", {"env": "Pendulum-v1", "total_steps": 1600}]
    grid = {"batch_size": 400, "learning_rate": [0.001, 0.01]}
    results = stored({"env": tasks, "total_steps": 800, "runs": 3, "algorithms": {"PG": grid}})
    assert np.isfinite(results.across.loc[:, "tuned_per_task":].astype(float)).all(axis=None)
    output = rlsweep("show", results.folder).out
    # PG completes its last episode, so CartPole's runs pass `total_steps` by different amounts.
    log = results.curves(results.instances.query("task == 'CartPole-v1'"))
    step_counts = log.groupby(["learning_rate", "run"])["TimestepsSoFar"].max()
    assert step_counts.min() >= 800
    assert f"{step_counts.min()} to {step_counts.max()} steps" in output
    assert "1,600 steps" in output
    assert "nan" not in output.lower().split()
