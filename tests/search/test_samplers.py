import numpy as np
import pandas as pd
import pytest
from scipy import stats

from ray_experiments import load, runner
from ray_experiments.execution.engines import ProgressDisplay
from ray_experiments.execution.options import RunOptions

RANGES = {"alpha": {"log2": [-18, 0]}, "lmbda": {"uniform": [0, 1]}, "eta": [1, 4]}
STUDY = {"task": "collision", "runs": 3, "steps": 1000, "algorithms": {"GTD": RANGES}}


def create_search(method, samples, **config):
    return STUDY | {"search": {"method": method, "samples": samples}} | config


@pytest.mark.parametrize("method", ["random", "optuna"])
def test_a_longer_search_goes_on_from_a_shorter_one(method, stored, without_ray, tmp_path):
    stored(create_search(method, 32))
    without_ray.clear()
    resumed = stored(create_search(method, 40), instances_per_trial=3)
    assert sum(len(run_batch.instances) for run_batch in without_ray if not run_batch.fresh) == 8
    at_once = stored(create_search(method, 40), tmp_path / "at once")
    pd.testing.assert_frame_equal(load(resumed.folder).instances, at_once.instances)
    assert len(at_once.winners) == 1
    assert not set(stored(create_search(method, 8, seed=1)).instances["alpha"]) & set(
        at_once.instances["alpha"]
    )


@pytest.mark.parametrize(
    ("study", "first_share"),
    [
        (create_search("optuna", 40), 8 / 40),
        (create_search("random", 81, race=True, runs=81), 81 / (81 + 27 * 2 + 9 * 6 + 3 * 18 + 54)),
    ],
    ids=["five rounds of a search", "five rounds of a race"],
)
def test_progress_counts_the_rounds_that_are_not_yet_planned(
    study, first_share, stored, monkeypatch
):
    fractions = []
    monkeypatch.setattr(
        ProgressDisplay, "show_progress", lambda _, done, total: fractions.append(done / total)
    )
    stored(study, rerun=False)
    assert next(fraction for fraction in fractions if fraction > 0) <= first_share + 1e-9
    assert max(fractions[:-1]) < 0.99
    assert fractions[-1] == pytest.approx(1)


def test_random_search_is_uniform_on_each_scale(stored):
    table = stored(create_search("random", 400, runs=1, steps=10)).instances
    assert stats.kstest(np.log2(table["alpha"]) / -18, "uniform").pvalue > 0.001
    assert stats.kstest(table["lmbda"], "uniform").pvalue > 0.001
    assert set(table["eta"]) == {1, 4}


def test_optuna_learns_from_the_scores(stored):
    auc = stored(create_search("optuna", 64)).instances["auc"]
    assert auc.iloc[-24:].median() < 0.7 * auc.iloc[:24].median()


@pytest.mark.parametrize("method", ["random", "optuna"])
def test_policy_gradient_searches_over_integers_too(method, stored):
    ranges = {"batch_size": {"log_uniform": [20, 200]}, "learning_rate": {"log2": [-9, -4]}}
    study = {"env": "CartPole-v1", "iterations": 2, "algorithms": {"PG": ranges}}
    sizes = stored(study | {"search": {"method": method, "samples": 9}}).instances["batch_size"]
    assert (len(sizes), sizes.dtype) == (9, int)
    assert sizes.between(20, 200).all()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(5))
def test_optuna_matches_the_full_grid_with_a_twentieth_of_the_instances(seed, stored):
    grid = stored({"extends": "collision", "algorithms": ["GTD"], "seed": seed})
    sampled = stored({"extends": "examples/search.yaml", "seed": seed})
    assert len(sampled.instances) * 20 <= len(grid.instances)
    full, searched = (results.best["fresh_auc"].item() for results in (grid, sampled))
    print(f"seed {seed}: grid {full:.4f}, Optuna {searched:.4f}")
    assert searched < full + 0.005


@pytest.mark.parametrize("method", ["random", "optuna"])
def test_a_dry_run_counts_a_searchs_stored_runs(method, stored, rlsweep, tmp_path):
    directory = stored(create_search(method, 32)).folder
    for samples, missing_runs in [(32, 0), (50, 18 * 3)]:
        (tmp_path / "study.yaml").write_text(str(create_search(method, samples)))
        output = rlsweep("run", "study.yaml", "--out", directory, "--dry-run").out
        assert "stored: 96 runs" in output
        assert f"to run: {missing_runs} runs" in output


def test_a_search_leaves_its_plan_unchanged(without_ray, tmp_path):
    [plan] = runner.load_plans(create_search("optuna", 12))
    original = plan.model_dump()
    with pytest.raises(ValueError, match="frozen"):
        plan.runs = 1
    [results], _ = runner.run_studies([(plan, tmp_path)], RunOptions(wandb="off", figures=False))
    assert plan.model_dump() == original
    assert len(results.plan.sweeps[0].points) == 12
    assert load(tmp_path).plan.sweeps[0].points == results.plan.sweeps[0].points
