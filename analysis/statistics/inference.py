"""Confidence intervals, hypothesis tests and win shares, as small functions on arrays of scores.

In an array of (instances, runs), run `i` of every instance has the same seed. NaN is a missing run,
and ±inf is a diverged one.

Student's distribution comes from scipy.special, which loads five times faster than scipy.stats. It
is imported on first use, since `rlsweep show` needs it only for several tasks.
"""

import functools
from typing import NamedTuple

import numpy as np
import pandas as pd

from ray_experiments.analysis.statistics.scores import compute_mean_and_stderr

CONFIDENCE_LEVEL = 0.95
MIN_RUNS = 3
MIN_BOOTSTRAP_RUNS = 20  # With fewer, the bootstrap underestimates the mean's variance.
RESAMPLE_COUNT = 2000
_TOLERANCE = 1e-9  # The relative rounding error between theoretically equal rules.
_MAX_BATCH_CELLS = 2**20


class ConfidenceInterval(NamedTuple):
    """A 95% interval, and the name of the method that gave it."""

    low: float
    high: float
    method: str


class MeanDifference(NamedTuple):
    """Differences between means, their standard errors, and a two-sided test's p-values."""

    mean: np.ndarray
    stderr: np.ndarray
    p: np.ndarray


def compute_interval(scores: np.ndarray) -> ConfidenceInterval | None:
    """Compute a 95% interval for the mean of (runs,). None if too few, or if one diverged."""
    if len(scores) < MIN_RUNS or not np.isfinite(scores).all():
        return None
    if len(scores) >= MIN_BOOTSTRAP_RUNS:
        interval = compute_bootstrap_interval(scores)
        if np.isfinite([interval.low, interval.high]).all():  # Not so when nearly all runs tie.
            return interval
    return compute_t_interval(scores)


def compute_t_interval(scores: np.ndarray) -> ConfidenceInterval:
    """Compute Student's interval for the mean of (runs,)."""
    from scipy import special

    mean, stderr = compute_mean_and_stderr(scores)
    half_width = special.stdtrit(len(scores) - 1, (1 + CONFIDENCE_LEVEL) / 2) * stderr
    return ConfidenceInterval(float(mean - half_width), float(mean + half_width), "Student's t")


@np.errstate(invalid="ignore", divide="ignore")
def compute_bootstrap_interval(scores: np.ndarray) -> ConfidenceInterval:
    """Compute the studentised bootstrap interval, which keeps its coverage under skew."""
    mean, stderr = compute_mean_and_stderr(scores)
    standardised, weights = (scores - mean) / stderr, sample_bootstrap_weights(len(scores))
    means = weights @ standardised
    variances = weights @ standardised**2 - means**2
    variances[variances < _TOLERANCE] = 0
    t_values = means / np.sqrt(variances / (len(scores) - 1))
    upper, lower = np.quantile(t_values, [(1 + CONFIDENCE_LEVEL) / 2, (1 - CONFIDENCE_LEVEL) / 2])
    return ConfidenceInterval(
        float(mean - upper * stderr), float(mean - lower * stderr), "bootstrap"
    )


@np.errstate(invalid="ignore", divide="ignore")
def run_paired_test(first: np.ndarray, second: np.ndarray) -> MeanDifference:
    """Run the paired t test over the last axis, for runs that share their seeds.

    p is NaN with too few shared runs, or a diverged one.
    """
    differences = first - second
    differences[np.abs(differences) < _TOLERANCE * np.abs(first)] = 0
    mean, stderr = compute_mean_and_stderr(differences)
    shared_count = _count_runs(differences)
    p = _compute_two_sided_p(mean, stderr, shared_count - 1)
    untestable = (shared_count < MIN_RUNS) | _has_diverged(first) | _has_diverged(second)
    return MeanDifference(mean, stderr, np.where(untestable, np.nan, p))


@np.errstate(invalid="ignore", divide="ignore")
def run_welch_test(first: np.ndarray, second: np.ndarray) -> MeanDifference:
    """Run Welch's t test over the last axis, for independent runs. p is NaN as above."""
    first_mean, first_stderr = compute_mean_and_stderr(first)
    second_mean, second_stderr = compute_mean_and_stderr(second)
    mean, stderr = first_mean - second_mean, np.hypot(first_stderr, second_stderr)
    mean = np.where(np.abs(mean) < _TOLERANCE * np.abs(first_mean), 0, mean)
    first_share = np.where(stderr > 0, (first_stderr / stderr) ** 2, 0.5)
    degrees_of_freedom = 1 / (
        first_share**2 / (_count_runs(first) - 1)
        + (1 - first_share) ** 2 / (_count_runs(second) - 1)
    )
    too_few = np.minimum(_count_runs(first), _count_runs(second)) < MIN_RUNS
    untestable = too_few | _has_diverged(first) | _has_diverged(second)
    p = _compute_two_sided_p(mean, stderr, degrees_of_freedom)
    return MeanDifference(mean, stderr, np.where(untestable, np.nan, p))


def apply_holm_correction(p: np.ndarray, test_count: int = 0) -> np.ndarray:
    """Correct the p-values `p` by Holm's method, for `max(test_count, len(p))` tests."""
    order = np.argsort(p)
    tests_left = max(test_count, len(p)) - np.arange(len(p))
    corrected = np.empty(len(p))
    corrected[order] = np.maximum.accumulate(p[order] * tests_left)
    return corrected.clip(max=1)


def compare_pairs(
    scores: np.ndarray, test_count: int = 0, fresh: np.ndarray | None = None
) -> pd.DataFrame:
    """Test every pair of rows of (instances, runs).

    Args:
        test_count: The number of tests to correct for, if there are more than these.
        fresh: (instances,), whether each row is on the fresh seeds. Two rows on different seeds
            cannot be paired.

    Returns:
        A row for each pair: the indices `first` and `second`, their `difference` with its
        `stderr`, the corrected `p`, whether the test was `paired`, and whether they are `clear`ly
        different.
    """
    first, second = np.triu_indices(len(scores), k=1)
    paired = np.ones(len(first), bool) if fresh is None else fresh[first] == fresh[second]
    samples = scores[first], scores[second]
    difference, stderr, p = np.where(paired, run_paired_test(*samples), run_welch_test(*samples))
    p = apply_holm_correction(p, test_count)
    columns = {"first": first, "second": second, "difference": difference, "stderr": stderr}
    return pd.DataFrame(columns | {"p": p, "paired": paired, "clear": p < 1 - CONFIDENCE_LEVEL})


def format_verdict(is_tied: bool, p: float, is_worse: bool) -> str:
    """Name the result of a test with the corrected `p`, for the instance that `is_worse` or not."""
    if is_tied:
        return "tie"
    if np.isnan(p):
        return "no test"
    if p >= 1 - CONFIDENCE_LEVEL:
        return "no clear difference"
    return "clearly worse" if is_worse else "clearly better"


def compute_win_shares(
    losses: np.ndarray, reached: np.ndarray | None = None, tiers: np.ndarray | None = None
) -> np.ndarray:
    """Compute how often each row of (instances, runs) has the lowest mean in a resample.

    Instances that tie share the win. With `reached`, booleans of the same shape, the winner is in
    the lowest of the (instances,) `tiers` in which most of an instance's runs reach the goal.
    """
    # With few runs, most resamples are repeats.
    all_weights, repeats = np.unique(
        sample_bootstrap_weights(losses.shape[1]), axis=0, return_counts=True
    )
    eligible = _can_win(losses, all_weights) if reached is None else np.ones(len(losses), bool)
    contenders, wins = losses[eligible], np.zeros(len(losses))
    batch_size = 1 + _MAX_BATCH_CELLS // len(contenders)
    for start in range(0, len(all_weights), batch_size):
        weights = all_weights[start : start + batch_size]
        means = weights @ contenders.T
        if reached is not None and tiers is not None:
            tier = np.where(weights @ reached.T > 0.5 + _TOLERANCE, tiers, np.inf)
            means[np.isinf(tier) | (tier > tier.min(axis=1, keepdims=True))] = np.nan
        minima = np.fmin.reduce(means, axis=1, keepdims=True)
        resample, winner = np.nonzero(means <= minima + _TOLERANCE * np.abs(minima))
        shares = repeats[start + resample] / np.bincount(resample)[resample]
        wins[eligible] += np.bincount(winner, shares, len(contenders))
    return wins / RESAMPLE_COUNT


@np.errstate(over="ignore")
def _can_win(losses: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return false for rows that trail the best in every resample, so they can be skipped.

    By Cauchy and Schwarz, resampling moves a row's mean gap by at most the product of two norms.
    """
    gaps = losses - losses[losses.mean(axis=1).argmin()]
    mean_gaps = gaps.mean(axis=1)
    largest_shift = np.linalg.norm(weights - 1 / losses.shape[1], axis=1).max()
    max_shift = largest_shift * np.linalg.norm(gaps - mean_gaps[:, None], axis=1)
    return mean_gaps <= max_shift + 2 * _TOLERANCE * np.abs(losses).max(axis=1)


@functools.lru_cache(maxsize=1)
def sample_bootstrap_weights(run_count: int) -> np.ndarray:
    """Sample run weights of shape (resamples, runs). Seeded, so reports are reproducible."""
    return (
        np.random.default_rng(0).multinomial(
            run_count, np.full(run_count, 1 / run_count), RESAMPLE_COUNT
        )
        / run_count
    )


def _compute_two_sided_p(
    mean: np.ndarray, stderr: np.ndarray, degrees_of_freedom: np.ndarray
) -> np.ndarray:
    from scipy import special

    return np.where(mean == 0, 1, 2 * special.stdtr(degrees_of_freedom, -np.abs(mean / stderr)))


def _count_runs(scores: np.ndarray) -> np.ndarray:
    return (~np.isnan(scores)).sum(axis=-1)


def _has_diverged(scores: np.ndarray) -> np.ndarray:
    return np.isinf(scores).any(axis=-1)
