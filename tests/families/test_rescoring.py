"""Changing `score` or `goal` ranks the stored runs again, and trains only new winners' reruns."""

import math

import numpy as np
import pandas as pd
import pytest

from ray_experiments.core.registry import get_family
from ray_experiments.errors import InputError

PPO_STUDY = {
    "env": "CartPole-v1",
    "total_steps": 3072,
    "runs": 3,
    "algorithms": {"PPO": {"learning_rate": [1e-5, 3e-3], "batch_size": 256, "size": 16}},
}
TRAIN = """
import math
def train(run, *, rate=1.0):
    for step in range(1, 2501):
        noise = run.rng.normal()
        run.log({"step": step, "return": rate * step + noise, "cost": rate + noise})
        if step % 7 == 0 and step < 2000:
            run.log({"step": step, "test": noise - rate, "unstable": math.nan if rate > 1 else 0})
        if step % 500 == 0 and rate > 1:
            run.log({"step": step, "rare": step})
"""


@pytest.fixture
def function_study(tmp_path):
    def build_study(source=TRAIN, **config):
        (tmp_path / "train.py").write_text(source)
        algorithms = {"F": {"rate": [1.0, 2.0]}}
        functions = {"F": f"{tmp_path}/train.py:train"}
        return {"functions": functions, "algorithms": algorithms, "runs": 2} | config

    return build_study


@pytest.mark.parametrize(
    ("change", "column"),
    [({"goal": "min"}, "AverageReturn"), ({"score": "Entropy"}, "Entropy")],
)
def test_a_built_in_trains_only_the_new_winners_reruns(
    change, column, stored, without_ray, tmp_path
):
    assert stored(PPO_STUDY).best["learning_rate"].item() == 3e-3
    without_ray.clear()
    results = stored(PPO_STUDY | change)

    assert results.best["learning_rate"].item() == 1e-5
    assert [batch.fresh for batch in without_ray] == [True] * 3
    by_run = results.curves().groupby(["instance", "run"], sort=False)[column]
    assert results.runs["auc"].tolist() == pytest.approx(by_run.mean().tolist())
    last_tenth = by_run.agg(lambda values: values[-2:].mean())
    assert results.runs["final"].tolist() == pytest.approx(last_tenth.tolist())
    expected = stored(PPO_STUDY | change, tmp_path / "other")
    pd.testing.assert_frame_equal(results.best, expected.best, check_exact=True)
    pd.testing.assert_frame_equal(results.runs, expected.runs, check_exact=True)


def test_a_built_in_refuses_a_metric_that_it_does_not_log(stored, without_ray):
    with pytest.raises(InputError, match=r"score of PPO: .*'entropy'.*return, .*ClipFraction"):
        stored(PPO_STUDY | {"score": "entropy"})
    assert not without_ray


@pytest.mark.parametrize(
    ("change", "worst"),
    [({"goal": "min"}, math.inf), ({"score": "TimestepsSoFar"}, -math.inf)],
)
def test_a_diverged_run_is_the_worst_by_any_measure(change, worst, stored):
    parameters = {"learning_rate": 1e30, "batch_size": 256, "size": 16}
    study = PPO_STUDY | {"env": "Pendulum-v1", "runs": 1, "algorithms": {"PPO": parameters}}
    assert stored(study).runs["auc"].item() == -math.inf
    assert stored(study | change).runs[["auc", "final"]].to_numpy().tolist() == [[worst, worst]]


@pytest.mark.parametrize(
    "change",
    [
        {"score": "cost", "goal": "min", "select": {"reach": -1.0}},
        {"score": "test"},
        {"score": "test", "horizon": "own"},
        {"score": "unstable", "goal": "min"},
    ],
)
def test_long_logs_are_rescored_exactly(change, function_study, stored, without_ray, tmp_path):
    study = function_study(total_steps=2500)
    stored(study)
    without_ray.clear()
    results = stored(study | change)
    assert not without_ray

    expected = stored(study | change, tmp_path / "other")
    pd.testing.assert_frame_equal(results.instances, expected.instances, check_exact=True)
    assert results.best["rate"].item() == 1
    # The runs that were stored under the changed measure give the original scores too.
    restored = stored(study, tmp_path / "other")
    pd.testing.assert_frame_equal(restored.instances, stored(study).instances, check_exact=True)


def test_a_run_without_the_metric_is_the_worst(function_study, stored):
    stored(function_study())
    results = stored(function_study(score="rare"))
    assert results.instances["auc"].tolist() == [-math.inf, 1500]
    assert [len(curve.x) > 0 for curve in results.compute_mean_curves().values()] == [False, True]


def test_a_metric_that_no_stored_run_logged_is_refused(function_study, stored, without_ray):
    stored(function_study())
    without_ray.clear()
    with pytest.raises(InputError, match=r"'costs'.*Choices: return, cost, test, unstable, rare"):
        stored(function_study(score="costs"))
    assert not without_ray


def test_a_bare_number_is_the_score_under_any_name(function_study, stored, without_ray):
    source = "def train(run, *, rate=1.0):\n    return rate\n"
    stored(function_study(source))
    without_ray.clear()
    results = stored(function_study(source, score="loss", goal="min"))
    assert not without_ray
    assert results.best["auc"].item() == 1
    assert results.curves()["loss"].tolist() == [1, 1, 2, 2]


def test_a_race_follows_the_new_measure(function_study, stored, tmp_path):
    source = "def train(run, *, rate=1.0):\n    return {'return': rate, 'cost': -rate}\n"
    study = function_study(source, runs=6, race=True, rerun=False)
    study["algorithms"] = {"F": {"rate": [float(rate) for rate in range(9)]}}
    assert stored(study).best["rate"].item() == 8
    results, expected = (
        stored(study | {"score": "cost"}, tmp_path / name) for name in ("results", "other")
    )
    assert results.best["rate"].item() == 0
    pd.testing.assert_frame_equal(results.instances, expected.instances)


def test_stop_step_scores_only_the_rows_up_to_it(function_study, stored):
    source = "def train(run, *, rate=1.0):\n"
    source += "    for step in range(10, 101, 10): run.log({'step': step, 'return': step})\n"
    results = stored(function_study(source, total_steps=100))
    run_id, log = results.read_run_logs().popitem()
    setting = results.planned[run_id.instance][0]
    assert get_family(setting.kind).compute_run_scores(setting, log, 40)[:2] == (25, 40)

    results = stored(PPO_STUDY | {"runs": 1})
    run_id, log = results.read_run_logs().popitem()
    setting, returns = results.planned[run_id.instance][0], log["AverageReturn"][:4]
    scores = get_family(setting.kind).compute_run_scores(setting, log, 1000)
    assert scores[:2] == pytest.approx((np.nanmean(returns), returns[-1]))
