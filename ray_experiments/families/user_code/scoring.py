"""Computes a run's two scores and its stored log from its rows."""

import math
from typing import Any, NamedTuple

import numpy as np

from ray_experiments.core.row_scores import compute_row_scores
from ray_experiments.errors import InputError, make_unknown_name_error
from ray_experiments.families.user_code.rows import (
    STEP,
    Rows,
    RowValues,
    check_step_order,
    get_first_run,
)

BINS = 100
MAX_POINTS = 1000


class ScoreSeries(NamedTuple):
    """One finite score for each distinct step, in ascending order of `steps`."""

    steps: np.ndarray
    scores: np.ndarray


class MetricScores(NamedTuple):
    """A run's scores by one metric. They are NaN if the metric diverged.

    Attributes:
        auc, final: Over the study's `total_steps`, if it has that key and the metric has steps.
        own_auc, own_final: Over the run's own length.
        end_share: The metric's last step divided by `total_steps`, or NaN if either is missing.
        lowest, highest: Of all its values, which the stored log may have averaged.
    """

    auc: float
    final: float
    own_auc: float
    own_final: float
    end_share: float
    lowest: float
    highest: float


class ScoredRun(NamedTuple):
    """A run's results.

    Attributes:
        auc, final: Over the run's own length. NaN if the run diverged.
        log: `step` and each metric, as columns. NaN stands where a metric was not logged.
        values: All rows, for `score_metrics`.
        is_unnamed: Whether the score was logged as a bare number.
    """

    auc: float
    final: float
    log: dict[str, np.ndarray]
    values: RowValues
    is_unnamed: bool = False


def score_rows(rows: Rows, score: str) -> ScoredRun:
    """Score a run by the metric named `score`. Raises an InputError if it was never logged."""
    if not rows.count:
        raise InputError(f"the run logged no rows, so it has no score {score!r}")
    return score_values(rows.get_values(), score)


def score_values(values: RowValues, score: str) -> ScoredRun:
    """Do what `score_rows` does, for one run or for a group of runs."""
    if score not in values.names:
        logged = make_unknown_name_error("metric", score, values.names)
        raise InputError(f"the run never logged its score: {logged} Name one of these in `score`")
    metric_index = values.names.index(score)
    is_score = values.metrics == metric_index
    score_row_indices = values.rows[is_score]
    logged_steps, steps = _read_steps(values)
    has_steps = not np.isnan(logged_steps[score_row_indices]).all()
    numbers = values.numbers[..., is_score]
    scores = score_metric(numbers, steps[score_row_indices] if has_steps else None)
    if not has_steps:  # The x axis counts the score's rows.
        scores_so_far = np.bincount(score_row_indices, minlength=len(steps)).cumsum()
        steps = np.where(np.isnan(logged_steps), scores_so_far.clip(min=1), logged_steps)
    log = _build_log(_drop_leading_nans(values, metric_index), steps)
    return ScoredRun(scores.auc, scores.final, log, values)


def score_metrics(values: RowValues, total_steps: int | None) -> dict[str, MetricScores]:
    """Score a run by each of its metrics. One whose step restarts counts as diverged."""
    logged_steps, steps = _read_steps(values)
    order = np.argsort(values.metrics, kind="stable")
    ends = np.bincount(values.metrics, minlength=len(values.names)).cumsum()
    scores = {}
    for name, indices in zip(values.names, np.split(order, ends[:-1]), strict=True):
        if name == STEP:
            continue
        row_indices, numbers = values.rows[indices], values.numbers[..., indices]
        own_steps = logged_steps[row_indices]
        own_steps = own_steps[~np.isnan(own_steps)]
        try:
            check_step_order(own_steps, name)
        except InputError:
            numbers = np.full(numbers.shape, np.nan)
        metric_steps = steps[row_indices] if len(own_steps) else None
        scores[name] = score_metric(numbers, metric_steps, total_steps)
    return scores


@np.errstate(all="ignore")
def score_metric(
    numbers: np.ndarray, steps: np.ndarray | None, total_steps: float | None = None
) -> MetricScores:
    """Score one metric's `numbers`, in logging order. `steps` is None if they have none."""
    if not len(numbers):
        return MetricScores(*[math.nan] * len(MetricScores._fields))
    start = np.isnan(get_first_run(numbers)).argmin()
    numbers, end_share = numbers[..., start:], math.nan
    if not np.isfinite(numbers).all():
        scores = own_scores = math.nan, math.nan
    elif steps is None:
        scores = own_scores = compute_row_scores(numbers)
    else:
        series = _average_tied_steps(steps[start:], numbers)
        numbers, last_step = series.scores, float(series.steps[-1])
        scores = own_scores = compute_binned_scores(series, horizon=last_step)
        if total_steps:
            scores, end_share = compute_binned_scores(series, total_steps), last_step / total_steps
    lowest, highest = np.fmin.reduce(numbers, axis=-1), np.fmax.reduce(numbers, axis=-1)
    return MetricScores(*scores, *own_scores, end_share, lowest, highest)


def compute_binned_scores(series: ScoreSeries, horizon: float) -> tuple[Any, Any]:
    """Return the mean of 100 equal bins of the steps from 0 to `horizon`, and of the last ten.

    A bin includes its upper end, and the first also includes 0. Its value is the mean of its
    scores, so short episodes, of which there are more, gain no weight. An empty bin takes the next
    score, or the last one if the series has ended.
    """
    steps, scores = series
    if horizon == 0:
        return compute_row_scores(scores)
    # The steps after `horizon` get the index BINS, which is no bin's.
    bins = np.ceil(steps * BINS / horizon).clip(1, BINS).astype(int) - 1 + (steps > horizon)
    counts = np.bincount(bins, minlength=BINS)[:BINS]
    means = _sum_by_index(bins, scores, BINS + 1)[..., :BINS] / counts.clip(min=1)
    next_scores = scores.take(np.searchsorted(bins, np.arange(BINS)), axis=-1, mode="clip")
    return compute_row_scores(np.where(counts > 0, means, next_scores))


def _drop_leading_nans(values: RowValues, metric_index: int) -> RowValues:
    """Remove the metric's NaNs that precede its first other value, if it has one."""
    indices = np.flatnonzero(values.metrics == metric_index)
    leading = indices[: np.isnan(get_first_run(values.numbers)[indices]).argmin()]
    if not len(leading):
        return values
    return RowValues(values.names, *(np.delete(column, leading, -1) for column in values[1:]))


def _average_tied_steps(steps: np.ndarray, scores: np.ndarray) -> ScoreSeries:
    if (np.diff(steps) > 0).all():
        return ScoreSeries(steps, scores)
    distinct_steps, indices, counts = np.unique(steps, return_inverse=True, return_counts=True)
    return ScoreSeries(distinct_steps, _sum_by_index(indices, scores, len(counts)) / counts)


def _sum_by_index(indices: np.ndarray, numbers: np.ndarray, length: int) -> np.ndarray:
    """Apply `np.bincount` along the last axis of `numbers`. All `indices` are below `length`."""
    if numbers.ndim == 1:
        return np.bincount(indices, numbers, length)
    cells = indices + length * np.arange(len(numbers))[:, np.newaxis]
    return np.bincount(cells.ravel(), numbers.ravel(), len(numbers) * length).reshape(-1, length)


def _read_steps(values: RowValues) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's logged step or NaN, and the latest step logged up to each row."""
    row_count = values.rows[-1] + 1
    logged_steps = np.full(row_count, np.nan)
    if STEP in values.names:
        is_step = values.metrics == values.names.index(STEP)
        logged_steps[values.rows[is_step]] = get_first_run(values.numbers)[is_step]
    has_step = ~np.isnan(logged_steps)
    latest = np.maximum.accumulate(np.where(has_step, np.arange(row_count), 0))
    return logged_steps, np.where(has_step[latest], logged_steps[latest], 0)


def _build_log(values: RowValues, steps: np.ndarray) -> dict[str, np.ndarray]:
    """Return a point for each step.

    Past MAX_POINTS, a point is the mean of neighbouring steps' rows.
    """
    axis, points = np.unique(steps, return_inverse=True)
    if len(axis) > MAX_POINTS:
        groups = np.arange(len(axis)) * MAX_POINTS // len(axis)
        last_indices = np.searchsorted(groups, np.arange(MAX_POINTS), side="right") - 1
        axis, points = axis[last_indices], groups[points]
    shape = (len(values.names), len(axis))
    cells = values.metrics * len(axis) + points[values.rows]
    sums = _sum_by_index(cells, values.numbers, math.prod(shape))
    counts = np.bincount(cells, minlength=math.prod(shape))
    means = np.where(counts > 0, sums / counts.clip(min=1), np.nan).reshape(
        *sums.shape[:-1], *shape
    )
    metrics = zip(values.names, means.swapaxes(0, -2), strict=True)
    return {STEP: axis} | {name: column for name, column in metrics if name != STEP}
