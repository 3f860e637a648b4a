"""Rows, scores, seeds and the stored log."""

import math
from fractions import Fraction
from statistics import fmean

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ray_experiments.errors import InputError
from ray_experiments.families.user_code.rows import Rows
from ray_experiments.families.user_code.scoring import (
    MAX_POINTS,
    score_metric,
    score_metrics,
    score_rows,
)
from ray_experiments.families.user_code.seeds import compute_run_seed


def score_values(logged):
    rows = Rows()
    for row in logged:
        rows.add(row)
    return score_rows(rows, "return")


def score_with_steps(pairs):
    return score_values({"step": step, "return": value} for step, value in pairs)


def test_a_case_worked_by_hand():
    result = score_with_steps([(10, 1), (40, 2), (95, 3), (100, 5)])
    assert (result.auc, result.final) == pytest.approx((2.6, 4))


def test_without_steps_the_last_tenth_is_rounded_up():
    result = score_values({"return": value} for value in range(11))
    assert (result.auc, result.final) == (5, 9.5)
    assert result.log["step"].tolist() == list(range(1, 12))


def compute_reference_scores(pairs, horizon):
    """`auc` and `final` of (step, score) pairs, by a plain loop over the bins."""
    steps = sorted({step for step, _ in pairs})
    means = {step: fmean(value for other, value in pairs if other == step) for step in steps}
    width, bins = Fraction(horizon, 100), []
    for index in range(100):
        low = index * width if index and width else -1
        inside = [means[step] for step in steps if low < step <= (index + 1) * width]
        next_step = next((step for step in steps if step > low), steps[-1])
        bins.append(fmean(inside) if inside else means[next_step])
    return fmean(bins), fmean(bins[-10:])


STEPS = st.integers(0, 700) | st.sampled_from([0, 5, 350])  # The second part makes ties common.


@given(
    st.lists(st.tuples(STEPS, st.integers(-9, 9)), min_size=1, max_size=200), st.integers(1, 1500)
)
def test_bins_match_a_plain_loop(pairs, total_steps):
    result = score_with_steps(pairs)
    expected = compute_reference_scores(pairs, horizon=max(step for step, _ in pairs))
    assert (result.auc, result.final) == pytest.approx(expected)
    expected = compute_reference_scores(pairs, horizon=total_steps)
    steps, values = np.array(pairs, float).T
    assert score_metric(values, steps, total_steps)[:2] == pytest.approx(expected)


def test_rows_that_share_a_step_are_averaged_in_any_order(stored):
    def train(run, *, first):
        for step in (30, 60, 90):
            yield {"step": step, "return": first}
            yield {"step": step, "return": 8 - first}

    study = {"functions": {"A": train}, "algorithms": {"A": {"first": [0, 8]}}}
    instances = stored(study, select={"reach": 5}).instances
    assert instances[["auc", "final", "reached"]].to_numpy().tolist() == [[4, 4, 0]] * 2


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ([math.nan, math.nan, 2, 4], 3),
        ([math.nan, 2, math.nan], math.nan),
        ([math.nan, math.inf, 2], math.nan),
        ([math.nan, math.nan], math.nan),
    ],
)
def test_only_leading_nans_mean_no_score_yet(scores, expected):
    assert score_values({"return": value} for value in scores).auc == pytest.approx(
        expected, nan_ok=True
    )


def test_leading_nans_leave_no_trace_in_bins_or_in_a_shared_step():
    result = score_with_steps([(10, math.nan), (50, math.nan), (50, 2), (100, 4)])
    assert (result.auc, result.final) == (3, 4)
    np.testing.assert_equal(result.log, {"step": [10, 50, 100], "return": [np.nan, 2, 4]})


def test_different_metrics_are_ranked_together_only_if_an_entry_says_so(resolve):
    def train(run):
        return {"test_return": 1}

    study = {"env": "CartPole-v1", "total_steps": 1000, "algorithms": ["A", "PPO"]}
    with pytest.raises(InputError, match=r"score of PPO: unknown metric 'test_return'.*into its"):
        resolve(**study, functions={"A": train}, score="test_return")
    plan = resolve(**study, functions={"A": {"run": train, "score": "test_return"}})
    assert [sweep.setting.measure.name for sweep in plan.sweeps] == ["test_return", "return"]


def test_every_number_is_kept_and_nothing_else():
    row = {
        "return": np.float32(2),
        "won": True,
        "note": "3",
        "a": {"b": np.ones(1)},
        "q": np.ones(2),
    }
    log = score_values([row, {"loss": 4}, {"return": 6}]).log
    np.testing.assert_equal(
        log,
        {
            "step": [1, 2],
            "return": [2, 6],
            "won": [1, np.nan],
            "a/b": [1, np.nan],
            "loss": [4, np.nan],
        },
    )


def test_thinning_changes_no_score_and_loses_no_rare_metric():
    values = np.random.default_rng(0).normal(size=5 * MAX_POINTS)
    result = score_values([{"rare": 7}, *({"return": value} for value in values)])
    assert result.auc == pytest.approx(values.mean())
    assert result.log["return"] == pytest.approx(values.reshape(-1, 5).mean(axis=1))
    assert result.log["rare"][0] == 7
    assert score_metrics(result.values, None)["return"].highest == values.max()


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_score_that_is_not_finite_leaves_no_scores(value):
    assert math.isnan(score_with_steps([(1, 1), (2, value), (3, 1)]).auc)


def test_a_missing_score_lists_what_was_logged():
    with pytest.raises(InputError, match="Choices: reward, loss"):
        score_values([{"reward": 1, "loss": 2}])


@given(st.integers(0, 2**62))
def test_no_two_runs_or_reruns_share_a_seed(study_seed):
    seeds = {
        compute_run_seed(study_seed, run, fresh) for run in range(100) for fresh in (False, True)
    }
    assert len(seeds) == 200
    assert 0 <= min(seeds) < max(seeds) < 2**31
