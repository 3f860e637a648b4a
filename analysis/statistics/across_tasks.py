"""Comparison of a study's algorithms across its tasks: overall winners and tuning metrics."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ray_experiments.analysis.statistics import metrics
from ray_experiments.analysis.statistics.metrics import Normalizer
from ray_experiments.analysis.statistics.scores import compute_mean_and_stderr, is_tie

# "percentile", "rank", "none", or each task's worst and best gain.
NormalizationMethod = str | Mapping[str, tuple[float, float]]
Interval = tuple[float, float] | None
NORMALIZATION_DESCRIPTIONS = {
    "percentile": "On each task, 0 is the 5th and 1 the 95th percentile of all stable instances' "
    "scores, so the scale depends on what else is in the study",
    "rank": "On each task, a run's score is the share of runs that it beats, so the scale depends "
    "on what else is in the study",
    "none": "Scores are left as they are, but an error's sign is turned",
}
FIXED_NORMALIZATION_DESCRIPTION = (
    "On each task, 0 is the worst and 1 the best score that the study names"
)


@dataclass(frozen=True)
class AlgorithmRuns:
    """One algorithm's sweep on every task. Gains are scores, negated if lower is better.

    Attributes:
        keys: The instances' keys, as (tasks, instances).
        swept: Each instance's values of the parameters that are swept.
        gains, fresh_gains: (tasks, instances, runs), with NaN for missing runs.
        stable: (tasks, instances).
        absent_tasks: The indices of the tasks that the algorithm is not run on. There, every run
            is missing, and the keys have no meaning.
        conditional: The columns of `swept` whose missing cells are inactive, not `null`.
    """

    name: str
    keys: np.ndarray
    swept: pd.DataFrame
    gains: np.ndarray
    fresh_gains: np.ndarray
    stable: np.ndarray
    absent_tasks: Collection[int] = ()
    conditional: Collection[str] = ()

    def select_instances(self, mask: np.ndarray) -> AlgorithmRuns:
        """Return a copy with the instances for which `mask` is true."""
        swept = self.swept[mask]
        still_swept = swept.loc[:, swept.nunique(dropna=False) > 1]
        gains, fresh_gains = self.gains[:, mask], self.fresh_gains[:, mask]
        keys, stable = self.keys[:, mask], self.stable[:, mask]
        return replace(
            self, keys=keys, swept=still_swept, gains=gains, fresh_gains=fresh_gains, stable=stable
        )


class AlgorithmMetrics:
    """One algorithm's metrics across tasks. A metric that is undefined is None.

    Args:
        normalizers: The normalizer of each included task, by its index in the study.
        raced: Only instances with all their runs can win, and the grid cannot be compared.
        searched: The instances form no grid.

    Attributes:
        task_indices: The included tasks that the algorithm is run on. Its metrics cover these.
        run_scores: Its normalised runs on those, as (tasks, instances, runs).
        scores: Their means, with −inf where an instance is not eligible to win.
        winner: The index of the instance that is best over all tasks, if any is stable on all.
    """

    def __init__(
        self,
        runs: AlgorithmRuns,
        normalizers: Mapping[int, Normalizer],
        raced: bool,
        searched: bool,
    ) -> None:
        self.runs, self.name = runs, runs.name
        normalizers = {
            task: normalizer
            for task, normalizer in normalizers.items()
            if task not in runs.absent_tasks
        }
        self.task_indices = list(normalizers)
        self._normalizers, self._raced, self._searched = normalizers, raced, searched
        self.run_scores = self._normalize(runs.gains)
        counts = (~np.isnan(self.run_scores)).sum(axis=2)
        # An instance with few runs must not win by luck, in a race or while a study runs.
        required_count = runs.gains.shape[2] if raced else counts.max(axis=1, keepdims=True)
        self._eligible = runs.stable[list(normalizers)] & (counts == required_count)
        self._is_complete = bool((counts == runs.gains.shape[2]).all())
        self.scores = np.where(self._eligible, compute_mean_and_stderr(self.run_scores)[0], -np.inf)
        self.winner = metrics.find_overall_winner(self.scores) if normalizers else None

    @property
    def winner_key_by_task(self) -> dict[int, int]:
        """The winner's key on each task that the algorithm is run on, by the task's index."""
        keys = [] if self.winner is None else self.runs.keys[:, self.winner].tolist()
        return {task: key for task, key in enumerate(keys) if task not in self.runs.absent_tasks}

    @property
    def winner_keys(self) -> list[int]:
        return list(self.winner_key_by_task.values())

    @property
    def winner_values(self) -> dict[str, Any]:
        """The winner's values of the swept parameters."""
        return {} if self.winner is None else self.get_values(self.winner)

    def get_values(self, instance: int) -> dict[str, Any]:
        """Return the values of the active swept parameters of the instance at index `instance`."""
        return {
            str(name): column.iloc[instance]
            for name, column in self.runs.swept.items()
            if name not in self.runs.conditional or pd.notna(column.iloc[instance])
        }

    @property
    def tie_count(self) -> int:
        """How many other instances have the winner's mean score over the tasks."""
        if self.winner is None:
            return 0
        means = self.scores.mean(axis=0)
        return int(is_tie(means, means[self.winner]).sum()) - 1

    @property
    def tuned_once(self) -> float | None:
        return None if self.winner is None else metrics.compute_tuned_once(self.scores)

    @property
    def tuned_per_task(self) -> float | None:
        if self._raced or not self._normalizers:
            return None
        score = metrics.compute_tuned_per_task(self.scores)
        return score if math.isfinite(score) else None

    @property
    def sensitivity(self) -> float | None:
        if self.tuned_per_task is None or self.tuned_once is None:
            return None
        return max(0.0, self.tuned_per_task - self.tuned_once)  # Rounding may leave it below 0.

    @cached_property
    def tuning_curve(self) -> metrics.TuningCurve | None:
        """The best 0, 1, ... parameters to tune on each task. It needs a full grid."""
        swept = self.runs.swept
        is_full_grid = math.prod(swept.nunique(dropna=False)) == len(swept)
        if self.winner is None or self._raced or self._searched or not is_full_grid:
            return None
        levels = np.zeros(swept.shape, int)
        for index, (_, column) in enumerate(swept.items()):
            levels[:, index] = pd.factorize(column)[0]
        return metrics.compute_tuning_curve(self.scores, levels, self.winner)

    @property
    def dimensionality(self) -> int | None:
        curve = self.tuning_curve
        return None if curve is None else metrics.compute_dimensionality(curve.scores)

    def get_tuned_parameters(self, count: int) -> list[str]:
        """Return the names of the `count` parameters that gain most from tuning on each task."""
        assert self.tuning_curve is not None
        return self.runs.swept.columns[self.tuning_curve.parameters[count]].tolist()

    @cached_property
    def intervals(self) -> dict[str, Interval]:
        """95% intervals of `tuned_per_task`, `tuned_once` and `sensitivity`."""
        names, runs = ("tuned_per_task", "tuned_once", "sensitivity"), self.runs.gains.shape[2]
        if self.tuned_per_task is None or runs < 2 or not self._is_complete:
            return dict.fromkeys(names)
        per_task, once = metrics.resample_tuned_scores(self.run_scores, self._eligible)
        intervals: dict[str, Interval] = {}
        for name, values in zip(names, (per_task, once, per_task - once), strict=True):
            estimate = getattr(self, name)
            intervals[name] = (
                None
                if estimate is None
                else metrics.compute_symmetric_interval(estimate, values, runs)
            )
        if sensitivity := intervals["sensitivity"]:
            intervals["sensitivity"] = max(0.0, sensitivity[0]), sensitivity[1]
        return intervals

    @cached_property
    def was_rerun(self) -> bool:
        """Whether the winner has runs on fresh seeds on every task."""
        if self.winner is None:
            return False
        gains = self.runs.fresh_gains[list(self.winner_key_by_task), self.winner]
        return bool((~np.isnan(gains)).all(axis=0).any())

    @property
    def winner_gains(self) -> np.ndarray:
        """The winner's runs as (study's tasks, runs): fresh ones, or else the sweep's own."""
        return (self.runs.fresh_gains if self.was_rerun else self.runs.gains)[:, self.winner]

    @cached_property
    def winner_scores(self) -> np.ndarray | None:
        """`winner_gains` on `task_indices`, normalised."""
        if self.winner is None:
            return None
        scores = self._normalize(self.winner_gains)
        on_every_task = ~np.isnan(scores).any(axis=0)
        return scores[:, on_every_task] if on_every_task.any() else None

    @property
    def iqm(self) -> float | None:
        """The interquartile mean of `winner_scores`."""
        scores = self.winner_scores
        return None if scores is None else metrics.compute_iqm(scores)

    @cached_property
    def iqm_interval(self) -> Interval:
        scores = self.winner_scores
        return None if scores is None else metrics.compute_iqm_interval(scores)

    def _normalize(self, gains: np.ndarray) -> np.ndarray:
        """Normalize `gains`, which cover all tasks, and drop the excluded tasks."""
        scores = [normalize(gains[task]) for task, normalize in self._normalizers.items()]
        return np.array(scores).reshape(len(scores), *gains.shape[1:])


class TaskComparison:
    """All of a study's algorithms, on one scale for each task.

    Args:
        scaled_by: The runs that set the scales, if `algorithms` holds only some instances.

    Attributes:
        excluded_tasks: The tasks on which no instance of any algorithm is stable. They cannot
            rank instances, so no metric includes them.
        leaderboard: Each algorithm's metrics: those that are absent from the fewest tasks first,
            and then the best `tuned_once`.
    """

    def __init__(
        self,
        tasks: Sequence[str],
        algorithms: Sequence[AlgorithmRuns],
        method: NormalizationMethod,
        raced: bool = False,
        searched: bool = False,
        scaled_by: Sequence[AlgorithmRuns] | None = None,
    ) -> None:
        reference = scaled_by or algorithms
        self.tasks, self.method, self.raced, self.searched = tasks, method, raced, searched
        normalizers = {
            index: _create_normalizer(method, index, task, reference)
            for index, task in enumerate(tasks)
            if any(algorithm.stable[index].any() for algorithm in reference)
        }
        self.excluded_tasks = [task for index, task in enumerate(tasks) if index not in normalizers]
        leaderboard = [
            AlgorithmMetrics(algorithm, normalizers, raced, searched) for algorithm in algorithms
        ]
        self.leaderboard = sorted(leaderboard, key=_get_sort_key)

    @property
    def has_selection(self) -> bool:
        """Whether some algorithm has several instances to select its winner from."""
        return self.searched or any(len(entry.runs.swept) > 1 for entry in self.leaderboard)

    @cached_property
    def with_winner(self) -> list[AlgorithmMetrics]:
        """The algorithms that have a winner, in the order of `leaderboard` but by `iqm`."""
        return sorted(
            (algorithm for algorithm in self.leaderboard if algorithm.iqm is not None),
            key=lambda algorithm: (len(algorithm.runs.absent_tasks), -(algorithm.iqm or 0)),
        )


def _get_sort_key(algorithm: AlgorithmMetrics) -> tuple[bool, int, float]:
    score = algorithm.tuned_once
    return score is None, len(algorithm.runs.absent_tasks), -(score or 0)


def _create_normalizer(
    method: NormalizationMethod, index: int, task: str, algorithms: Sequence[AlgorithmRuns]
) -> Normalizer:
    if not isinstance(method, str):
        return metrics.create_fixed_normalizer(*method[task])
    if method == "rank":
        return metrics.create_rank_normalizer([algorithm.gains[index] for algorithm in algorithms])
    if method == "none":
        return metrics.create_fixed_normalizer(0, 1)
    stable_runs = [algorithm.gains[index][algorithm.stable[index]] for algorithm in algorithms]
    return metrics.create_percentile_normalizer(
        np.concatenate([compute_mean_and_stderr(runs)[0] for runs in stable_runs])
    )


def describe_normalization(comparison: TaskComparison) -> str:
    """Describe the normalization of `comparison`, without a full stop."""
    return (
        NORMALIZATION_DESCRIPTIONS[comparison.method]
        if isinstance(comparison.method, str)
        else FIXED_NORMALIZATION_DESCRIPTION
    )
