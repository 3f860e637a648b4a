"""The functions on arrays, against cases worked by hand and against plain loops."""

import itertools

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import stats

from ray_experiments.analysis.statistics import metrics
from ray_experiments.analysis.statistics.across_tasks import AlgorithmRuns, TaskComparison

SMALL_NUMBERS = st.integers(-5, 5).map(float)


def build_comparison(gains, method="none"):
    """Build the comparison of one algorithm with `gains` of (tasks, instances, runs)."""
    tasks, instances, _ = gains.shape
    keys = np.arange(tasks * instances).reshape(tasks, instances)
    swept, stable = pd.DataFrame({"x": range(instances)}), np.isfinite(gains).all(axis=2)
    runs = AlgorithmRuns("A", keys, swept, gains, np.full_like(gains, np.nan), stable)
    return TaskComparison([f"task {n}" for n in range(tasks)], [runs], method)


def test_the_percentile_scale_is_not_clipped():
    scale = metrics.create_percentile_normalizer(np.arange(101.0))
    np.testing.assert_allclose(scale(np.array([5, 50, 95, 104])), [0, 0.5, 1, 1.1])


def test_the_percentile_scale_survives_ties():
    assert metrics.create_percentile_normalizer(np.full(9, 7.0))(np.array([7.0])) == 0
    nearly_all = metrics.create_percentile_normalizer(np.array([*[1.0] * 99, 3.0]))
    assert nearly_all(np.array([1.0, 3.0])).tolist() == [0, 1]


def test_the_rank_scale_weighs_algorithms_equally():
    small, large = np.array([1.0, 3.0]), np.array([0, 0, 0, 0, 0, 2, 2, -np.inf, np.nan])
    scores = metrics.create_rank_normalizer([small, large])(np.array([2, 3, -np.inf, np.nan]))
    np.testing.assert_allclose(scores, [(1 / 2 + 6 / 8) / 2, (1 / 2 + 1) / 2, 0, np.nan])


def test_aggregates_of_a_case_worked_by_hand():
    x = np.array([[1, 2, 1, 2], [2, 2, 1, 1]])
    y = np.array([[1, 2, 3], [1, 2, 3]])
    assert (metrics.compute_iqm(x), metrics.compute_iqm(y)) == (1.5, 2)
    assert metrics.compute_probability_of_improvement(x, y) == pytest.approx(1 / 3)
    assert metrics.compute_performance_profile(x, np.array([0, 1, 2])).tolist() == [1, 0.5, 0]


@given(arrays(float, (3, 5), elements=SMALL_NUMBERS), arrays(float, (3, 4), elements=SMALL_NUMBERS))
def test_aggregates_match_scipy(x, y):
    assert metrics.compute_iqm(x) == pytest.approx(stats.trim_mean(x, 0.25, axis=None))
    wins = stats.mannwhitneyu(x, y, axis=1, method="exact").statistic
    assert metrics.compute_probability_of_improvement(x, y) == pytest.approx(wins.mean() / 20)


@given(arrays(float, (3, 12), elements=SMALL_NUMBERS | st.just(-np.inf), fill=st.nothing()))
def test_tuning_k_parameters_matches_a_plain_loop(scores):
    scores[:, 5] = scores[:, 5].clip(min=-5)  # Some instance is stable everywhere.
    levels = np.array(list(itertools.product(range(2), range(3), range(2))))
    winner, expected = metrics.find_overall_winner(scores), []
    for k in range(3):
        means = []
        for held in itertools.combinations(range(3), 3 - k):
            allowed = [
                h
                for h in range(12)
                if np.isfinite(scores[:, h]).all()
                and all(levels[h, p] == levels[winner, p] for p in held)
            ]
            means.append(np.mean([max(task[allowed]) for task in scores]))
        expected.append(max(means))
    curve = metrics.compute_tuning_curve(scores, levels, winner).scores
    np.testing.assert_allclose(curve, [*expected, np.mean([max(task) for task in scores])])
    assert curve[0] == pytest.approx(metrics.compute_tuned_once(scores))


@given(
    arrays(float, (2, 7, 4), elements=SMALL_NUMBERS, fill=st.nothing()),
    arrays(bool, (2, 7), fill=st.nothing()),
)
def test_resampled_statistics_match_a_plain_loop(run_scores, stable):
    run_scores[~stable, 0] = -np.inf
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(metrics, "RESAMPLE_COUNT", 40)
        patch.setattr(metrics, "INSTANCE_BATCH_SIZE", 3)
        resamples = metrics.sample_run_indices(task_count=2, run_count=4)
        per_task, once = metrics.resample_tuned_scores(run_scores, stable)
    for index, indices in enumerate(resamples):
        means = np.array([run_scores[task][:, indices[task]].mean(axis=1) for task in range(2)])
        means[~stable] = -np.inf
        assert per_task[index] == pytest.approx(means.max(axis=1).mean())
        assert once[index] == pytest.approx(means.mean(axis=0).max())


def test_the_interquartile_means_interval_matches_a_plain_loop():
    scores = np.random.default_rng(0).normal(size=(3, 7))
    resampled = [
        stats.trim_mean([scores[task, indices[task]] for task in range(3)], 0.25, axis=None)
        for indices in metrics.sample_run_indices(task_count=3, run_count=7)
    ]
    expected = metrics.compute_symmetric_interval(
        stats.trim_mean(scores, 0.25, axis=None), np.array(resampled), 7
    )
    assert metrics.compute_iqm_interval(scores) == pytest.approx(expected)


def test_dimensionality_allows_five_percent_of_the_magnitude():
    assert metrics.compute_dimensionality(np.array([0.9, 0.94, 0.95, 1])) == 2
    assert metrics.compute_dimensionality(np.array([-1.06, -1.04, -1])) == 1
    assert metrics.compute_dimensionality(np.array([0.0, 0.0])) == 0


def measure_coverage(runs, studies):
    """Measure each interval's coverage, for 12 instances on 4 tasks with noisy runs."""
    rng, hits = np.random.default_rng(runs), []
    for _ in range(studies):
        truth = rng.normal(size=(4, 12, 1))
        [algorithm_metrics] = build_comparison(
            truth + rng.normal(0, 0.5, (4, 12, runs))
        ).leaderboard
        per_task, once = truth.max(axis=1).mean(), truth.mean(axis=0).max()
        true_values = {
            "tuned_per_task": per_task,
            "tuned_once": once,
            "sensitivity": per_task - once,
        }

        def sample_skewed_runs(count, means=truth[:, 0]):
            return means + rng.gamma(2, 0.35, (4, count))

        true_values["iqm"] = stats.trim_mean(sample_skewed_runs(20_000), 0.25, axis=None)
        iqm = metrics.compute_iqm_interval(sample_skewed_runs(runs))
        intervals = algorithm_metrics.intervals | {"iqm": iqm}
        hits.append({n: low <= true_values[n] <= high for n, (low, high) in intervals.items()})
    return pd.DataFrame(hits).mean()


def test_intervals_cover_the_truth():
    assert measure_coverage(runs=5, studies=40).min() >= 0.85  # 95% less three standard errors


@pytest.mark.slow
@pytest.mark.parametrize("runs", [3, 5, 10, 30])
def test_intervals_cover_the_truth_closely(runs):
    shares = measure_coverage(runs, studies=400)
    print(runs, shares.round(3).to_dict())
    assert shares.min() >= 0.92  # likewise
    assert runs < 10 or shares.max() < 0.995
