"""Failed runs are stored, rank worst, and are retried by the next command."""

import re

import pandas as pd
import pytest

import ray_experiments as rx
from ray_experiments.families.user_code.worker import UserCodeWorker
from ray_experiments.storage import merging
from ray_experiments.storage.store import Store


def train(run, *, rate, limit=1):
    if rate > limit:
        raise ValueError("the logits are NaN, token=hunter2")
    return rate


def make_study(rate, limit=1, **keys):
    grid = {"rate": rate, "limit": limit}
    return {"functions": {"A": train}, "algorithms": {"A": grid}} | keys


def make_search(method, limit=1, samples=40, **keys):
    search = {"method": method, "samples": samples}
    return make_study({"uniform": [0, 1]}, limit, search=search, **keys)


def list_runs(run_batches):
    return sorted(run_batch.first_run for run_batch in run_batches)


def list_failed_runs(results):
    failures = results.failures
    return sorted(zip(failures.index, failures["run"], failures["fresh"], strict=True))


@pytest.fixture
def run_failing(stored):
    """Runs a study that is expected to fail, and returns the exception."""

    def run_study(*arguments, **keywords):
        with pytest.raises(rx.TrialsFailed) as raised:
            stored(*arguments, **keywords)
        return raised.value

    return run_study


@pytest.fixture
def run_with_outage(run_failing, monkeypatch):
    """Runs a study during which every run with a rate above `min_rate` fails."""

    def run_study(study, min_rate):
        start_batch = UserCodeWorker.start_batch

        def start_or_fail(worker, run_batch, context):
            if run_batch.instances[0].parameters["rate"] > min_rate:
                raise OSError("the license server is down")
            start_batch(worker, run_batch, context)

        with monkeypatch.context() as patch:
            patch.setattr(UserCodeWorker, "start_batch", start_or_fail)
            return run_failing(study).results

    return run_study


@pytest.mark.parametrize("goal", ["max", "min"])
def test_a_grid_stores_failures_and_reruns_its_winner(goal, run_failing, without_ray, rlsweep):
    study = make_study([0.25, 0.5, 2], runs=3, goal=goal)
    directory = run_failing(study).results.folder

    for results in (rx.load(directory), rx.load(directory, all=True)):
        assert results.instances["failed_runs"].tolist() == [0, 0, 3]
        assert results.instances["diverged"].tolist() == [0, 0, 0]
        assert results.instances["auc"].iloc[2] == float("-inf" if goal == "max" else "inf")
        assert len(results.runs) == 6
        assert results.reruns["auc"].tolist() == [0.5 if goal == "max" else 0.25] * 3
    summary = rlsweep("show", directory).out
    assert "3 runs failed, in 1 instance" in summary
    assert "ValueError: the logits are NaN" in summary
    assert "hunter2" not in summary
    assert re.search(r"rate = 2 +failed +failed +3 ", summary)

    without_ray.clear()
    run_failing(study)
    assert list_runs(without_ray) == list_failed_runs(results)


@pytest.mark.slow_except("optuna")
@pytest.mark.parametrize("method", ["random", "optuna"])
def test_a_search_passes_a_failing_region(method, run_failing, without_ray):
    study = make_search(method, limit=0.6, rerun=2)
    results = run_failing(study).results
    rates = results.instances["rate"]
    assert len(rates) == 40
    assert len(without_ray) == 40 + 2, "no run is attempted twice"
    assert results.reruns["auc"].tolist() == [rates[rates <= 0.6].max()] * 2
    assert len(results.failures) == (rates > 0.6).sum() > 0

    without_ray.clear()
    run_failing(study)
    assert list_runs(without_ray) == list_failed_runs(results)


def test_a_race_never_promotes_a_failed_instance(run_failing):
    results = run_failing(make_study([0.5, 2, 3, 4], race=True, runs=3)).results
    assert results.instances["runs"].tolist() == [3, 1, 1, 1]
    assert len(results.reruns) == 3


def test_a_successful_retry_can_win_a_race(run_with_outage, stored):
    study = make_study([0.1, 0.2, 0.9], race=True, runs=3)
    assert run_with_outage(study, min_rate=0.5).best["rate"].tolist() == [0.2]
    results = stored(study)
    assert results.best[["rate", "runs", "fresh_runs"]].to_numpy().tolist() == [[0.9, 3, 3]]
    assert results.failures.empty
    assert "failed_runs" not in results.instances


def test_a_successful_retry_does_not_change_a_searchs_samples(
    run_with_outage, stored, without_ray, tmp_path
):
    study = make_search("optuna")
    before = run_with_outage(study, min_rate=0.6)
    failed_runs = list_failed_runs(before)

    without_ray.clear()
    after = stored(study)
    assert list_runs(without_ray) == failed_runs
    assert list(after.planned) == list(before.planned)
    assert after.best["rate"].item() > 0.6

    without_ray.clear()
    merging.merge_stores(after.store, Store(tmp_path / "copy"))
    pd.testing.assert_frame_equal(stored(study, tmp_path / "copy").instances, after.instances)
    assert not without_ray


@pytest.mark.parametrize("method", ["random", "optuna"])
def test_a_search_in_which_nothing_succeeds_stops_early(method, run_failing, without_ray):
    error = run_failing(make_search(method, limit=-1))
    assert "The search of A stopped early" in str(error)
    assert len(without_ray) == 16


@pytest.mark.slow
def test_a_search_that_stopped_early_resumes_as_if_nothing_had_failed(
    run_with_outage, stored, tmp_path
):
    study = make_search("optuna", samples=32)
    run_with_outage(study, min_rate=-1)
    expected = stored(study, tmp_path / "uninterrupted").instances
    pd.testing.assert_frame_equal(stored(study).instances, expected)


def test_a_damaged_failure_file_loses_no_result(run_failing, caplog):
    directory = run_failing(make_study([0.5, 2])).results.folder
    for path in directory.glob("failures/*.json"):
        path.write_text("{")
    assert rx.load(directory).instances["rate"].tolist() == [0.5]
    assert "is damaged" in caplog.text
