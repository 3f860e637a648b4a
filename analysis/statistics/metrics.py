"""Metrics across tasks, as small functions on arrays.

A *gain* is a return, or a negated error, so higher is always better. A normalizer maps one task's
gains to *scores*, which are comparable across tasks. NaN is a missing run, and −inf a diverged run
or an unstable instance.

The aggregates (IQM, performance profile, probability of improvement) follow rliable (Agarwal et al.
2021). The tuning metrics follow Adkins, Bowling and White (2024). Intervals come from a stratified
bootstrap, which resamples the runs within each task.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

Normalizer = Callable[[np.ndarray], np.ndarray]

RESAMPLE_COUNT = 1000
CONFIDENCE_LEVEL = 0.95

DIMENSIONALITY_TOLERANCE = (
    0.05  # of tuned_per_task's magnitude, by which fewer tuned parameters may fall short
)
INSTANCE_BATCH_SIZE = 64  # when resampling, which bounds memory


def create_fixed_normalizer(worst: float, best: float) -> Normalizer:
    """Create Γ = (p − worst) / (best − worst), without clipping."""
    return lambda gains: (gains - worst) / (best - worst)


def create_percentile_normalizer(means: np.ndarray) -> Normalizer:
    """Create Γ = (p − p₅) / (p₉₅ − p₅), as in Adkins, Bowling and White (2024).

    Args:
        means: The mean gain of each stable instance on the task, of all algorithms.

    If the two percentiles coincide, the full range replaces their difference. If all
    instances tie, they all get 0.
    """
    low, high = np.percentile(means, [5, 95])
    tolerance = 1e-12 * np.abs(means).max()
    for width in (high - low, np.ptp(means)):
        if width > tolerance:
            return create_fixed_normalizer(low, low + width)
    return create_fixed_normalizer(low, low + max(abs(low), 1))


def create_rank_normalizer(gains_by_algorithm: Sequence[np.ndarray]) -> Normalizer:
    """Create Γ = the fraction of strictly worse runs, as in Patterson et al. (2024).

    The share is taken within each algorithm's runs on the task, and then averaged over the
    algorithms, so that one with a larger grid gains no weight.
    """
    pools = [np.sort(runs[~np.isnan(runs)]) for runs in gains_by_algorithm]
    pools = [pool for pool in pools if len(pool)]

    def normalize(gains: np.ndarray) -> np.ndarray:
        shares = [np.searchsorted(pool, gains, side="left") / len(pool) for pool in pools]
        return np.where(np.isnan(gains), np.nan, np.mean(shares, axis=0))

    return normalize


def sample_run_indices(task_count: int, run_count: int) -> np.ndarray:
    """Sample indices of shape (resamples, tasks, runs). Seeded, so reports are reproducible."""
    return np.random.default_rng(0).integers(
        run_count, size=(RESAMPLE_COUNT, task_count, run_count)
    )


def sample_run_weights(task_count: int, run_count: int) -> np.ndarray:
    """Return the resamples of `sample_run_indices` as weights of (tasks, runs, resamples)."""
    indices = sample_run_indices(task_count, run_count).reshape(-1, run_count)
    # Each row counts into bins of its own, so that one call counts them all.
    bins = indices + run_count * np.arange(len(indices))[:, np.newaxis]
    counts = np.bincount(bins.ravel(), minlength=indices.size).reshape(
        RESAMPLE_COUNT, task_count, run_count
    )
    return np.ascontiguousarray(counts.transpose(1, 2, 0)) / run_count


def compute_symmetric_interval(
    estimate: float, resampled: np.ndarray, run_count: int
) -> tuple[float, float] | None:
    """Compute `estimate` ± the distance within which 95% of the `resampled` values lie.

    A plain bootstrap is too narrow with few runs. So that distance is widened by the ratio of
    Student's interval to the bootstrap's for a mean of so many runs. There is no interval with one
    run, or if too many of the values are infinite.
    """
    from scipy import special  # It is slow to import, and picking a winner does not need it.

    if run_count < 2 or not np.isfinite(estimate):
        return None
    distance = np.quantile(np.abs(resampled - estimate), CONFIDENCE_LEVEL, method="higher")
    if not np.isfinite(distance):
        return None
    tail = (1 + CONFIDENCE_LEVEL) / 2
    widening = (
        special.stdtrit(run_count - 1, tail)
        / special.ndtri(tail)
        * np.sqrt(run_count / (run_count - 1))
    )
    return float(estimate - widening * distance), float(estimate + widening * distance)


def compute_iqm(scores: np.ndarray) -> float:
    """Compute the mean of (tasks, runs), without the ⌊n/4⌋ lowest and highest scores."""
    return float(_compute_trimmed_mean(scores.ravel()))


def compute_iqm_interval(scores: np.ndarray) -> tuple[float, float] | None:
    """Compute the IQM's 95% interval for (tasks, runs), resampling within each task."""
    indices = sample_run_indices(*scores.shape)
    resamples = np.take_along_axis(scores[np.newaxis], indices, axis=2)
    resampled = _compute_trimmed_mean(resamples.reshape(len(indices), -1))
    return compute_symmetric_interval(compute_iqm(scores), resampled, scores.shape[1])


def compute_performance_profile(scores: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """Compute the fraction of (tasks, runs) `scores` above each of `thresholds`."""
    at_most = np.searchsorted(np.sort(scores, axis=None), thresholds, side="right")
    return 1 - at_most / scores.size


def compute_probability_of_improvement(x: np.ndarray, y: np.ndarray) -> float:
    """Compute the mean over tasks of P(x > y) + P(x = y) / 2, for arrays of (tasks, runs)."""
    shares = []
    for x_runs, y_runs in zip(x, np.sort(y, axis=1), strict=True):
        beaten = np.searchsorted(y_runs, x_runs, side="left")
        beaten_or_tied = np.searchsorted(y_runs, x_runs, side="right")
        shares.append((beaten + beaten_or_tied).mean() / (2 * len(y_runs)))
    return float(np.mean(shares))


def _compute_trimmed_mean(pooled: np.ndarray) -> np.ndarray:
    """Compute the mean of the middle half of `pooled`, over the last axis."""
    count = pooled.shape[-1]
    return np.sort(pooled)[..., count // 4 : count - count // 4].mean(axis=-1)


def compute_tuned_per_task(scores: np.ndarray) -> float:
    """Compute the mean over tasks of the best score on each, from (tasks, instances)."""
    return float(scores.max(axis=1).mean())


def compute_tuned_once(scores: np.ndarray) -> float:
    """Compute the best mean over tasks of any one instance, from (tasks, instances)."""
    return float(scores.mean(axis=0).max())


def find_overall_winner(scores: np.ndarray) -> int | None:
    """Find the instance with the best mean over tasks. None if none is stable on all."""
    means = scores.mean(axis=0)
    return int(means.argmax()) if np.isfinite(means.max()) else None


class TuningCurve(NamedTuple):
    """For each k from 0, the indices of the best k `parameters` to tune, and their `scores`."""

    scores: np.ndarray
    parameters: list[np.ndarray]


def compute_tuning_curve(scores: np.ndarray, levels: np.ndarray, winner: int) -> TuningCurve:
    """Compute, for each k from 0, the score with the best k parameters tuned per task.

    The same k are tuned on every task, and the rest are held at the winner's values. Below the
    full count, only instances that are stable on every task take part.

    Args:
        levels: (instances, parameters): which of its values each swept parameter has.
    """
    count = levels.shape[1]
    # A set of parameters is a bit mask.
    differing = (levels != levels[winner]) @ (1 << np.arange(count))
    stable = np.isfinite(scores).all(axis=0)
    best = np.full((1 << count, len(scores)), -np.inf)
    np.maximum.at(best, differing[stable], scores.T[stable])

    # So far a set has the instances that differ from the winner in exactly those parameters.
    # Tuning a parameter may also leave it as it is.
    sets = np.arange(1 << count)
    for bit in 1 << np.arange(count):
        supersets = sets[sets & bit != 0]
        best[supersets] = np.maximum(best[supersets], best[supersets - bit])

    sizes, means = np.bitwise_count(sets), best.mean(axis=1)
    means[-1] = compute_tuned_per_task(scores)
    best_sets = [sets[sizes == k][means[sizes == k].argmax()] for k in range(count + 1)]
    parameters = [np.flatnonzero(mask >> np.arange(count) & 1) for mask in best_sets]
    return TuningCurve(means[best_sets], parameters)


def compute_dimensionality(tuning_curve: np.ndarray) -> int:
    """Count the fewest parameters whose tuning comes within 5% of tuning them all."""
    full = tuning_curve[-1]
    return int(np.argmax(tuning_curve >= full - DIMENSIONALITY_TOLERANCE * abs(full)))


def resample_tuned_scores(
    run_scores: np.ndarray, stable: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Compute the tuned-per-task and tuned-once scores in each resample of the runs.

    All instances get the same resample of a task's runs, because they share their seeds.

    Args:
        run_scores: Normalised, as (tasks, instances, runs).
        stable: (tasks, instances). Stability is not recomputed in each resample.
    """
    task_count, instance_count, run_count = run_scores.shape
    weights = sample_run_weights(task_count, run_count)
    best_on_task = np.full((task_count, RESAMPLE_COUNT), -np.inf)
    best_overall = np.full(RESAMPLE_COUNT, -np.inf)
    for start in range(0, instance_count, INSTANCE_BATCH_SIZE):
        batch = slice(start, start + INSTANCE_BATCH_SIZE)
        finite = np.where(stable[:, batch, np.newaxis], run_scores[:, batch], 0)
        means = finite @ weights  # (tasks, instances, resamples)
        means[~stable[:, batch]] = -np.inf
        best_on_task = np.maximum(best_on_task, means.max(axis=1))
        best_overall = np.maximum(best_overall, means.mean(axis=0).max(axis=0))
    return best_on_task.mean(axis=0), best_overall
