"""Intervals, tests and win shares, against SciPy and against simulations."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from ray_experiments.analysis.statistics import inference

TRIALS = 2000  # A share near 95% then has a standard error of 0.5 points.

# Each draws scores, and has its true mean. Errors over random features are skewed like the gamma.
NORMAL = lambda rng, shape: rng.normal(3, 2, shape), 3
SKEWED = lambda rng, shape: rng.gamma(4, 1, shape), 4
VERY_SKEWED = lambda rng, shape: rng.exponential(1, shape), 1


def measure_coverage(method, distribution, runs):
    draw, mean = distribution
    intervals = map(method, draw(np.random.default_rng(0), (TRIALS, runs)))
    return np.mean([low <= mean <= high for low, high, _ in intervals])


@pytest.mark.parametrize("distribution", [NORMAL, SKEWED, VERY_SKEWED])
@pytest.mark.parametrize("runs", [20, 50])
def test_bootstrap_intervals_cover_95_percent(distribution, runs):
    assert measure_coverage(inference.compute_interval, distribution, runs) == pytest.approx(
        0.95, abs=0.02
    )


@pytest.mark.parametrize("distribution", [NORMAL, SKEWED])
@pytest.mark.parametrize("runs", [3, 4, 5])
def test_intervals_of_few_runs_cover_95_percent(distribution, runs):
    assert measure_coverage(inference.compute_interval, distribution, runs) == pytest.approx(
        0.95, abs=0.025
    )


@pytest.mark.slow_except("5")
@pytest.mark.parametrize("runs", [3, 5, 50])
def test_equal_algorithms_are_seldom_called_different(runs):
    rng = np.random.default_rng(0)
    trials = rng.gamma(4, 1, (1000, 1, runs)) + rng.gamma(4, 0.3, (1000, 11, runs))
    alarms = np.mean([inference.compare_pairs(scores)["clear"].any() for scores in trials])
    assert 0.01 < alarms < 0.05 + 2 * np.sqrt(0.05 * 0.95 / len(trials))


def test_pairing_finds_a_difference_that_the_seeds_would_hide():
    rng = np.random.default_rng(0)
    scores = rng.normal(0, 10, 50) + rng.normal([[0], [1]], 0.5, (2, 50))
    assert stats.ttest_ind(*scores).pvalue > 0.5
    assert inference.compare_pairs(scores)["clear"].all()


@given(st.integers(0, 1000), st.integers(3, 60))
def test_t_interval_and_test_are_scipy_s(seed, runs):
    first, second = np.random.default_rng(seed).normal(size=(2, runs))
    expected = stats.ttest_1samp(first, 0).confidence_interval()
    assert inference.compute_t_interval(first)[:2] == pytest.approx(tuple(expected))
    assert inference.run_paired_test(first, second)[2] == pytest.approx(
        stats.ttest_rel(first, second).pvalue
    )


@given(st.integers(0, 1000), st.integers(3, 30), st.integers(3, 30))
def test_runs_on_different_seeds_get_scipys_welch_test(seed, fresh_runs, own_runs):
    rng, scores = np.random.default_rng(seed), np.full((2, 30), np.nan)
    fresh, own = rng.normal(0, 1, fresh_runs), rng.normal(1, 3, own_runs)
    scores[0, :fresh_runs], scores[1, :own_runs] = fresh, own
    [pair] = inference.compare_pairs(scores, fresh=np.array([True, False])).to_dict("records")
    assert not pair["paired"]
    assert pair["difference"] == pytest.approx(fresh.mean() - own.mean())
    assert pair["p"] == pytest.approx(stats.ttest_ind(fresh, own, equal_var=False).pvalue)


def test_bootstrap_is_close_to_scipys_and_leans_with_the_skew():
    scores = np.random.default_rng(0).exponential(1, 200)
    low, high, method = inference.compute_interval(scores)
    expected = stats.bootstrap((scores,), np.mean, rng=0).confidence_interval
    assert method == "bootstrap"
    assert (low, high) == pytest.approx(tuple(expected), abs=0.05 * (high - low))
    assert high - scores.mean() > scores.mean() - low


@pytest.mark.parametrize("scores", [[], [1], [1, 2], [1, 2, np.inf]])
def test_no_interval_with_too_few_runs_or_a_diverged_one(scores):
    assert inference.compute_interval(np.array(scores, float)) is None


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "scores", [[200.0] * 50, [200.0] * 49 + [199], np.linspace(1, 2, 50) * 1e200]
)
def test_ties_and_huge_scores_give_finite_intervals(scores):
    low, high, _ = inference.compute_interval(np.array(scores))
    assert -np.inf < low <= np.mean(scores) <= high < np.inf


def test_holm_by_hand():
    p = np.array([0.04, 0.01, np.nan, 0.03])
    np.testing.assert_allclose(inference.apply_holm_correction(p), [0.09, 0.04, np.nan, 0.09])
    np.testing.assert_allclose(
        inference.apply_holm_correction(np.array([0.3, 0.001]), test_count=10), [1, 0.01]
    )


def test_rounding_is_no_difference_and_divergence_is_no_test():
    same = np.linspace(1, 2, 10)
    pairs = inference.compare_pairs(np.array([same, same * (1 + 1e-14), np.r_[same[1:], np.inf]]))
    np.testing.assert_equal(pairs["p"].to_numpy(), [1, np.nan, np.nan])
    assert not pairs["clear"].any()
    assert inference.compare_pairs(np.array([[1.0, 2], [101, 102.001]]))["p"].isna().all()


def test_win_shares_match_every_possible_resample():
    losses = np.random.default_rng(0).normal(size=(4, 4))
    resamples = itertools.product(range(4), repeat=4)
    winners = [losses[:, runs].mean(axis=1).argmin() for runs in resamples]
    expected = np.bincount(winners, minlength=4) / len(winners)
    assert (expected > 0.1).sum() > 1
    assert inference.compute_win_shares(losses) == pytest.approx(expected, abs=0.035)


@given(st.integers(0, 1000), st.integers(3, 20))
def test_skipping_dominated_instances_changes_no_win_share(seed, runs):
    rng = np.random.default_rng(seed)
    losses = rng.normal(np.linspace(0, 6, 60)[:, None], rng.uniform(0.1, 3, (60, 1)), (60, runs))
    winners = (inference.sample_bootstrap_weights(runs) @ losses.T).argmin(axis=1)
    expected = np.bincount(winners, minlength=60) / inference.RESAMPLE_COUNT
    assert inference.compute_win_shares(losses) == pytest.approx(expected)


def test_ties_share_a_win():
    losses = np.array([[1.0, 2, 3], [1, 2, 3], [2, 3, 4]])
    assert inference.compute_win_shares(losses) == pytest.approx([0.5, 0.5, 0])


def test_the_preferred_instance_wins_whenever_most_of_its_runs_reach_the_goal():
    reached = np.array([[True, True, False], [True] * 3])
    shares = inference.compute_win_shares(np.array([[9.0] * 3, [0] * 3]), reached, np.array([0, 1]))
    expected = stats.binom.sf(1, 3, 2 / 3)
    assert shares == pytest.approx([expected, 1 - expected], abs=0.03)
