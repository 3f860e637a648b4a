"""Aggregation of runs into instance scores and mean curves, and ranking of instances."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

# Rounding error must not make an instance that learns nothing beat its baseline.
_BASELINE_TOLERANCE = 1e-12

MAX_CURVE_POINTS = 1000
_GROUPS_PER_CHUNK = 64  # This bounds the temporary arrays of `average_curve_groups`.
# Runs never end at quite the same step or time. If the shortest is at least this share of the
# longest, the curve stops where the shortest does.
SIMILAR_LENGTH_RATIO = 0.7

# The means of the same scores in another order differ by rounding error, and still tie.
_TIE_TOLERANCE = 1e-12


@np.errstate(invalid="ignore", divide="ignore")
def compute_mean_and_stderr(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Compute both over the last axis, where NaN is a missing run and ±inf a diverged one.

    A diverged run makes the mean infinite. The standard error is then NaN, as with a single run.
    """
    present = ~np.isnan(scores)
    count = present.sum(axis=-1)
    mean = np.where(present, scores, 0).sum(axis=-1) / count
    deviations = scores - mean[..., None]  # It may be large, so it is changed in place.
    deviations[~present] = 0
    np.abs(deviations, out=deviations)
    scale = deviations.max(axis=-1, initial=np.finfo(float).tiny)  # Squares may overflow.
    deviations /= scale[..., None]
    variance = np.square(deviations, out=deviations).sum(axis=-1) / (count - 1)
    return mean, np.where(count > 1, scale * np.sqrt(variance / count), np.nan)


@np.errstate(invalid="ignore")
def compute_score_columns(auc: np.ndarray, final: np.ndarray) -> dict[str, np.ndarray]:
    """Compute the score columns of the instance table from arrays of (instances, runs)."""
    columns = {"runs": (~np.isnan(auc)).sum(axis=1)}
    for name, scores in (("auc", auc), ("final", final)):
        columns[name], columns[f"{name}_stderr"] = compute_mean_and_stderr(scores)
    columns["diverged"] = np.isinf(auc).sum(axis=1) / columns["runs"]
    return columns


def is_no_better_than(
    scores: np.ndarray, baselines: np.ndarray, higher_is_better: np.ndarray | bool = False
) -> np.ndarray:
    """Return whether each score fails to beat its baseline. A NaN baseline gives false."""
    margin = np.abs(baselines) * _BASELINE_TOLERANCE
    beats = np.where(higher_is_better, scores > baselines + margin, scores < baselines - margin)
    return ~beats & ~np.isnan(baselines)


def rank_instances(
    instances: pd.DataFrame,
    score: str = "auc",
    higher_is_better: bool = False,
    prefer: Mapping[str, str] | None = None,
) -> pd.DataFrame:
    """Sort the eligible instances by `score`, best first. Ties keep their order.

    With `prefer`, an instance is eligible only if most of its runs `reached` the goal, and the
    "min" or "max" of each named parameter takes precedence over the score.
    """
    eligible = np.isfinite(instances[score]) & ~instances["unstable"]
    if prefer is not None:
        eligible &= instances["reached"] > 0.5
    ascending = {
        name: direction == "min" for name, direction in (prefer or {}).items() if name in instances
    }
    ascending[score] = not higher_is_better
    columns, directions = list(ascending), list(ascending.values())
    return instances[eligible].sort_values(columns, ascending=directions, kind="stable")


def select_first_per_group(ranking: pd.DataFrame, groups: Sequence[str]) -> pd.DataFrame:
    """Select the first row of each group, ignoring the `groups` that `ranking` lacks."""
    return ranking.drop_duplicates([column for column in groups if column in ranking])


class AveragedCurve(NamedTuple):
    """The mean over runs, and its standard error, at each of `x`.

    `complete` is how many of the points every run has reached.
    """

    x: np.ndarray
    mean: np.ndarray
    stderr: np.ndarray
    complete: int


def average_curves(runs: Sequence[tuple[np.ndarray, np.ndarray]]) -> AveragedCurve:
    """Average `runs`, each given as (x, y) with ascending x.

    Where their x differ, each is interpolated. A run counts only as far as its values are finite.
    """
    finite = [(x[np.isfinite(x + y)], y[np.isfinite(x + y)]) for x, y in runs]
    present = [(x, y) for x, y in finite if len(x)]
    if not present:
        return AveragedCurve(np.empty(0), np.empty(0), np.empty(0), complete=0)
    first_end = min(x[-1] for x, _ in present)
    grid = _build_common_axis([x for x, _ in present])
    interpolated = np.array([np.interp(grid, x, y, left=np.nan, right=np.nan) for x, y in present])
    mean, stderr = compute_mean_and_stderr(interpolated.T)
    complete = int((grid <= first_end).sum()) if len(present) == len(runs) else 0
    return AveragedCurve(grid, mean, stderr, complete)


def average_curve_groups(
    groups: Sequence[Sequence[tuple[np.ndarray, np.ndarray]]],
) -> list[AveragedCurve]:
    """Return `average_curves` of each group. Those with the same x are averaged together."""
    curves: dict[int, AveragedCurve] = {}
    # By the bytes of x and the run count: each group's finite y, by its index
    aligned: dict[tuple[bytes, int], dict[int, list[np.ndarray]]] = defaultdict(dict)
    for index, runs in enumerate(groups):
        axes, values = set(), []
        for x, y in runs:
            if not (is_finite := np.isfinite(x + y)).all():
                x, y = x[is_finite], y[is_finite]
            axes.add(np.asarray(x, float).tobytes())
            values.append(y)
        if len(axes) == 1:
            aligned[axes.pop(), len(runs)][index] = values
    for (axis, _), values_by_index in aligned.items():
        x = np.frombuffer(axis)
        if len(x) and (np.diff(x) > 0).all():
            grid = _build_common_axis([x])
            points = x.searchsorted(grid) if len(grid) < len(x) else slice(None)
            for indices in itertools.batched(values_by_index, _GROUPS_PER_CHUNK, strict=False):
                chunk = [[y[points] for y in values_by_index[index]] for index in indices]
                means, stderrs = compute_mean_and_stderr(np.array(chunk, float).swapaxes(1, 2))
                for index, mean, stderr in zip(indices, means, stderrs, strict=True):
                    curves[index] = AveragedCurve(grid, mean, stderr, complete=len(grid))
    return [curves.get(index) or average_curves(runs) for index, runs in enumerate(groups)]


def _build_common_axis(axes: list[np.ndarray]) -> np.ndarray:
    """Subsample the x values of the longest run, from the latest start of any run."""
    start, first_end = max(x[0] for x in axes), min(x[-1] for x in axes)
    longest = max(axes, key=lambda x: x[-1])
    aligned = all(np.array_equal(x, longest[: len(x)]) for x in axes)
    end = longest[-1]
    if not aligned and first_end > max(start, SIMILAR_LENGTH_RATIO * end):
        end = first_end
    inside = longest[(start < longest) & (longest < end)]
    return np.unique(np.r_[start, inside[:: 1 + len(inside) // MAX_CURVE_POINTS], end])


def compute_moving_average(values: np.ndarray, window: int) -> np.ndarray:
    """Average each value with the previous `window` - 1 of its row. Non-finite values are kept."""
    if window == 1:
        return values
    means = pd.DataFrame(values.T).rolling(window, min_periods=1).mean().to_numpy().T
    return np.where(np.isfinite(values), means.reshape(values.shape), values)


def is_tie(scores: np.ndarray, reference: np.ndarray | float) -> np.ndarray:
    """Return whether each of `scores` is finite and equals `reference`."""
    return np.isfinite(scores) & np.isclose(scores, reference, rtol=_TIE_TOLERANCE, atol=0)


def find_tied_rows(ranking: pd.DataFrame, score: str, prefer: Iterable[str] = ()) -> pd.DataFrame:
    """Find the rows of `ranking` that tie with its first row, including that row.

    Args:
        score: The column of mean scores.
        prefer: The parameters that rank before the score, whose values must be equal too.
    """
    if ranking.empty:
        return ranking
    tied = is_tie(ranking[score].to_numpy(), ranking[score].iloc[0])
    for name in ranking.columns.intersection(list(prefer)):
        tied &= encode_values(ranking[name]) == 0
    return ranking[tied]


def encode_values(column: pd.Series) -> np.ndarray:
    """Encode values as integers from 0, in order of appearance. `true` and 1 differ."""
    hashable = column.map(repr) if column.dtype == object else column
    return pd.factorize(hashable, use_na_sentinel=False)[0]
