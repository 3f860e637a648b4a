"""Parameter analysis: importance, parameters without effect, and extension of search spaces."""

import itertools
import json
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from ray_experiments.analysis.statistics.scores import encode_values

MAX_BINS = 8  # for a continuous parameter

EXTENSION_STEPS = 2  # new values beyond the edge
# A search seldom draws the very end of a range, so this share of the range counts as its edge.
EDGE_FRACTION = 0.05
# Neighbouring values that differ by more than this factor are taken to be on a log scale.
_GEOMETRIC_RATIO = 1 / 0.7

ValueValidator = Callable[[float], bool]  # whether a parameter may take a value


def find_ineffective_parameters(
    instances: pd.DataFrame, run_scores: np.ndarray, parameters: Sequence[str]
) -> list[str]:
    """Find the parameters for which instances that differ in nothing else tie on every seed.

    If all instances tie on every seed, these are all the swept parameters, in any design.

    Args:
        instances: One algorithm's rows, with `parameters`, `runs`, `auc` and `final`.
        run_scores: (instances, runs), with NaN for a run that is not stored.
    """
    codes = pd.DataFrame({name: encode_values(instances[name]) for name in parameters})
    swept = [name for name in parameters if codes[name].any()]
    if swept and _is_tied_within_groups(instances, run_scores, np.zeros(len(instances), int)):
        return swept
    ineffective = []
    for name in swept if len(swept) > 1 else []:
        groups = codes.groupby([other for other in swept if other != name]).ngroup().to_numpy()
        if _is_tied_within_groups(instances, run_scores, groups):
            ineffective.append(name)
    return ineffective


def _is_tied_within_groups(
    instances: pd.DataFrame, run_scores: np.ndarray, groups: np.ndarray
) -> bool:
    """Return whether instances in the same group have equal scores on all shared seeds.

    Diverged runs are equal whatever the cause, so at least one finite score must be shared.
    """
    # `run_scores` holds only the ranking score. This covers the other, and is the cheaper check.
    run_counts = instances["runs"].to_numpy()
    equal_run_groups = pd.factorize(groups * (run_counts.max() + 1) + run_counts)[0]
    for score in ("auc", "final"):
        if _has_variation_within_groups(instances[score].to_numpy(), equal_run_groups):
            return False
    finite_counts = pd.DataFrame(np.isfinite(run_scores)).groupby(groups).sum().to_numpy()
    return bool((finite_counts > 1).any()) and not _has_variation_within_groups(run_scores, groups)


def _has_variation_within_groups(values: np.ndarray, groups: np.ndarray) -> bool:
    """Return whether two rows of `values` in the same group differ, ignoring NaN."""
    maxima = np.full(values.shape, -np.inf)
    np.fmax.at(maxima, groups, values)
    return bool((values < maxima[groups]).any())


def is_orthogonal(design: pd.DataFrame) -> bool:
    """Return whether the columns of `design` are pairwise independent, as in a full grid.

    Otherwise one parameter's main effect includes part of another's, and importance is invalid.
    """
    codes = [pd.factorize(design[name], use_na_sentinel=False)[0] for name in design]
    for first, second in itertools.combinations(codes, 2):
        shape = first.max() + 1, second.max() + 1
        if shape[0] * shape[1] > len(design):  # Some pair of values must be missing.
            return False
        counts = np.zeros(shape, int)
        np.add.at(counts, (first, second), 1)
        if (counts * len(design) != np.outer(counts.sum(axis=1), counts.sum(axis=0))).any():
            return False
    return True


def compute_importance(
    values: pd.Series, scores: np.ndarray, is_continuous: bool = False, is_conditional: bool = False
) -> float:
    """Compute the fraction of the variance in instances' ranks that one parameter explains.

    On a full grid this is the parameter's main effect in a functional analysis of variance. Ranks
    replace scores, so that a few diverged instances do not dominate the variance.

    Args:
        values: The parameter's value in each instance.
        scores: Each instance's mean score.
        is_continuous: The values were drawn from a range. They are then put in bins, and the share
            that bins would explain by chance is subtracted.
        is_conditional: A missing value marks an instance in which the parameter is inactive. Only
            the variance among the others can then be explained.
    """
    ranks = pd.Series(scores).rank().to_numpy()
    deviations = ranks - ranks.mean()
    total_variance = (deviations**2).sum()
    if is_conditional:
        ranks, values = ranks[values.notna().to_numpy()], values.dropna()
        deviations = ranks - ranks.mean()
    if not deviations.any():
        return 0.0
    if is_continuous:
        bin_count = min(MAX_BINS, max(2, len(values) // 5))
        values = (values.rank(method="min") - 1) * bin_count // len(values)
    groups = pd.factorize(values, use_na_sentinel=False)[0]
    sums, sizes = np.bincount(groups, deviations), np.bincount(groups)
    share = float((sums**2 / sizes).sum() / (deviations**2).sum())
    if is_continuous and len(sizes) < len(ranks):
        by_chance = (len(sizes) - 1) / (len(ranks) - 1)
        share = max(0.0, (share - by_chance) / (1 - by_chance))
    return share * float((deviations**2).sum() / total_variance)


def extend_grid(values: Sequence[float], best: float, is_allowed: ValueValidator) -> list[float]:
    """Return the values to add beyond `best`, if it is an extensible end of `values`."""
    values = sorted(values)
    if len(values) < 2 or best not in (values[0], values[-1]) or math.isinf(best):
        return []
    upward = best == values[-1]
    new_values = _extrapolate(values[-2] if upward else values[1], best)
    if all(isinstance(value, int) for value in values):
        new_values = [round(value) for value in new_values]
    elif _find_exponents([*values, *new_values]) is None:
        new_values = [_round_grid_value(value, best) for value in new_values]
    if not all(map(is_allowed, new_values)):
        new_values.append(type(best)(_get_usual_bound(upward, is_allowed)))
    outside = {value for value in new_values if (value > best if upward else value < best)}
    return sorted(filter(is_allowed, outside))


def extend_range(
    low: float, high: float, log: bool, best: float, is_allowed: ValueValidator
) -> tuple[float, float] | None:
    """Extend [`low`, `high`] by half its width if `best` is near an end, else return None."""
    position = normalize_in_range(low, high, log, best)
    if EDGE_FRACTION < position < 1 - EDGE_FRACTION:
        return None
    upward = position > 0.5
    if log:
        factor = math.sqrt(high / low)
        end = high * factor if upward else low / factor
    else:
        half = (high - low) / 2
        end = high + half if upward else low - half
    end = round(end) if isinstance(high, int) else float(f"{end:.3g}")
    if not is_allowed(end):
        end = type(high)(_get_usual_bound(upward, is_allowed))
    if not is_allowed(end) or low <= end <= high or (log and end <= 0):
        return None
    return (low, end) if end > high else (end, high)


def normalize_in_range(low: float, high: float, log: bool, value: float) -> float:
    """Map `value` to its relative position, from 0 at `low` to 1 at `high`."""
    if low == high:
        return 0.5
    if log:
        return math.log(value / low) / math.log(high / low)
    return (value - low) / (high - low)


def format_grid_axis(values: Sequence[Any]) -> str:
    """Format `values` in the syntax of `--set`."""
    all_numbers = all(isinstance(value, int | float) for value in values)
    if all_numbers and len(values) > 3 and (exponents := _find_exponents(values)):
        return f"{{log2: [{exponents[0]}, {exponents[-1]}]}}"
    return json.dumps(list(values)).replace("Infinity", ".inf")


def _extrapolate(neighbor: float, edge: float) -> list[float]:
    """Continue the sequence `neighbor`, `edge` geometrically or arithmetically."""
    if math.isinf(neighbor):
        neighbor = edge + math.copysign(abs(edge) or 1, neighbor)
    steps = range(1, EXTENSION_STEPS + 1)
    if neighbor * edge > 0 and max(edge / neighbor, neighbor / edge) >= _GEOMETRIC_RATIO:
        ratio = min(max(edge / neighbor, 0.1), 10)
        return [edge * ratio**step for step in steps]
    return [edge + (edge - neighbor) * step for step in steps]


def _round_grid_value(value: float, edge: float) -> float:
    """Remove rounding error, and round 0.0333… to two digits unless it is near `edge`."""
    rounded = float(f"{value:.6g}")
    if math.isclose(rounded, value) or math.isclose(value, edge, rel_tol=0.25):
        return rounded
    return float(f"{value:.2g}")


def _get_usual_bound(upward: bool, is_allowed: ValueValidator) -> int:
    """Return 0 or 1, which bound most parameters. Callers validate the result."""
    return 1 if upward or not is_allowed(0) else 0


def _find_exponents(values: Sequence[float]) -> list[int] | None:
    """Return the exponents, if the values are consecutive powers of two."""
    if not all(0 < value < math.inf for value in values):
        return None
    first = round(math.log2(min(values)))
    exponents = list(range(first, first + len(values)))
    return exponents if sorted(values) == [2.0**exponent for exponent in exponents] else None
