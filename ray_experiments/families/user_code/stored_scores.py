"""Stores the scores of every metric that a run logged, and reads those of a study's `score`.

A long log is stored averaged, so it cannot give exact scores. Each metric is therefore scored from
all rows when the run ends, and its `MetricScores` are stored as an array beside the log.
"""

import dataclasses
import math
from collections.abc import Collection

import numpy as np

from ray_experiments.config.grids import TABLE_COLUMNS
from ray_experiments.core.setting import Arrays, Setting
from ray_experiments.core.stored import RunScores
from ray_experiments.core.work import Outcome
from ray_experiments.errors import InputError
from ray_experiments.families.logged_runs import create_run_outcome
from ray_experiments.families.user_code.rows import STEP
from ray_experiments.families.user_code.rungs import SERIES_PREFIX, build_rung_series
from ray_experiments.families.user_code.scoring import (
    MAX_POINTS,
    MetricScores,
    ScoredRun,
    score_metric,
    score_metrics,
)

# This prefix and a log column's name give the name of its `MetricScores`.
SCORES_PREFIX = "scores of "
# This prefix and a log column's name mark the column that `run.log(number)` filled.
UNNAMED_PREFIX = "unnamed score in "
# Format 3 stored only the lowest and highest value of the study's score, under this name.
SCORE_RANGE = "score range"
_PREFIXES = (SCORES_PREFIX, UNNAMED_PREFIX, SERIES_PREFIX)


def is_log_column(name: str) -> bool:
    return name != SCORE_RANGE and not name.startswith(_PREFIXES)


def get_column_name(metric: str, parameters: Collection[str] = ()) -> str:
    """Return a metric's column, renamed if an export uses the name itself, or for a parameter."""
    is_taken = metric in TABLE_COLUMNS or metric in parameters or not is_log_column(metric)
    return f"logged_{metric}" if is_taken and metric != STEP else metric


def build_run_arrays(
    setting: Setting, parameters: Collection[str], scored: ScoredRun
) -> tuple[Arrays, np.ndarray]:
    """Return the arrays to store, and the one with the `MetricScores` of the study's score.

    For a group of runs, an array that differs between them has a row for each.
    """
    metric = setting.measure.name
    scores_by_metric = score_metrics(scored.values, setting.inputs["total_steps"])
    arrays = {get_column_name(name, parameters): column for name, column in scored.log.items()}
    for name, scores in scores_by_metric.items():
        table = np.array(np.broadcast_arrays(*scores) if np.ndim(scores.lowest) else scores)
        arrays[SCORES_PREFIX + get_column_name(name, parameters)] = table.T
    series = build_rung_series(scored.values, metric)
    series = series.reshape(*series.shape[:-2], -1)
    arrays[SERIES_PREFIX + get_column_name(metric, parameters)] = series
    if scored.is_unnamed:
        arrays[UNNAMED_PREFIX + get_column_name(metric)] = np.ones(1)
    return arrays, arrays[SCORES_PREFIX + get_column_name(metric, parameters)]


def create_scored_outcome(
    setting: Setting, parameters: Collection[str], scored: ScoredRun
) -> Outcome:
    """Return a finished run's scores and arrays. A diverged one gets the worst infinity."""
    arrays, score_array = build_run_arrays(setting, parameters, scored)
    scores = MetricScores(*score_array.tolist())
    auc, final, _ = RunScores.from_values(setting.measure, scores.auc, scores.final)
    own_horizon = None
    if math.isfinite(auc) and not math.isnan(scores.end_share):
        own_horizon = np.reshape([scores.own_auc, scores.own_final, scores.end_share], (3, 1, 1))
    outcome = create_run_outcome(auc, final, arrays)
    return dataclasses.replace(outcome, metric=setting.measure.name, own_horizon=own_horizon)


def rename_unnamed_score(setting: Setting, arrays: Arrays) -> Arrays:
    """Return `arrays` with the numbers that were logged without a name under the study's score."""
    column = get_column_name(setting.measure.name)
    markers = [] if column in arrays else [x for x in arrays if x.startswith(UNNAMED_PREFIX)]
    if not markers:
        return arrays
    stored = markers[0].removeprefix(UNNAMED_PREFIX)
    new_names = {prefix + stored: prefix + column for prefix in ("", SCORES_PREFIX, SERIES_PREFIX)}
    return {new_names.get(name, name): array for name, array in arrays.items()}


def list_score_arrays(setting: Setting, stored_names: list[str]) -> list[str]:
    """Return the names of the arrays about the study's score, including any unnamed score."""
    markers = [name for name in stored_names if name.startswith(UNNAMED_PREFIX)]
    columns = [name.removeprefix(UNNAMED_PREFIX) for name in markers]
    columns.append(get_column_name(setting.measure.name))
    return [STEP, SCORE_RANGE, *(prefix + x for x in columns for prefix in ("", *_PREFIXES))]


def list_logged_metrics(setting: Setting, arrays: Arrays) -> list[str]:
    """Return the metrics that can be the score, by the names under which they were logged."""
    metrics = []
    for column in filter(is_log_column, rename_unnamed_score(setting, arrays)):
        name = column.removeprefix("logged_")
        metric = name if get_column_name(name, setting.defaults) == column else column
        if metric != STEP and metric not in setting.defaults:
            metrics.append(metric)
    return metrics


def compute_run_scores(setting: Setting, arrays: Arrays, stop_step: float | None) -> RunScores:
    """Implement `LoggedRunFamily.compute_run_scores`. `stop_step` replaces the horizon."""
    measure, column = setting.measure, get_column_name(setting.measure.name)
    if stop_step is not None:
        is_included = (arrays[STEP] <= stop_step) & ~np.isnan(arrays[column])
        scores = score_metric(arrays[column][is_included], arrays[STEP][is_included], stop_step)
    elif SCORES_PREFIX + column in arrays:
        scores = MetricScores(*arrays[SCORES_PREFIX + column].tolist())
    else:
        scores = _score_log(setting, arrays)
    if measure.horizon == "own":
        return RunScores.from_values(measure, scores.own_auc, scores.own_final)
    return RunScores.from_values(measure, scores.auc, scores.final, scores.end_share)


def get_score_range(setting: Setting, arrays: Arrays) -> tuple[float, float]:
    """Return the lowest and highest value that a run logged for the study's score."""
    column = get_column_name(setting.measure.name)
    if SCORES_PREFIX + column in arrays:
        scores = MetricScores(*arrays[SCORES_PREFIX + column].tolist())
        return scores.lowest, scores.highest
    is_stored = SCORE_RANGE in arrays and setting.measure.name == setting.inputs["score"]
    values = arrays[SCORE_RANGE if is_stored else column]
    return np.fmin.reduce(values), np.fmax.reduce(values)


def _score_log(setting: Setting, arrays: Arrays) -> MetricScores:
    """Score a log that is stored without `MetricScores`."""
    values = arrays[get_column_name(setting.measure.name)]
    is_logged = ~np.isnan(values)
    if len(values) >= MAX_POINTS and is_logged.any():
        raise InputError(
            f"an earlier release stored runs of {setting.algorithm} with their logs averaged into "
            f"{MAX_POINTS:,} points, so only {setting.inputs['score']!r} can score them. To score "
            f"by {setting.measure.name!r}, use another --out"
        )
    # If the rows had no `step`, that column counts them.
    has_steps = not np.array_equal(arrays[STEP], np.arange(1, len(values) + 1))
    steps = arrays[STEP][is_logged] if has_steps else None
    return score_metric(values[is_logged], steps, setting.inputs["total_steps"])
