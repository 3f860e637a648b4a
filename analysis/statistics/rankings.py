"""Rankings across tasks: of the algorithms' overall winners, and of all instances.

Algorithms are ranked together only on tasks that they all ran on.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from ray_experiments.analysis.statistics import inference, metrics
from ray_experiments.analysis.statistics.across_tasks import (
    AlgorithmMetrics,
    Interval,
    TaskComparison,
)
from ray_experiments.analysis.statistics.scores import compute_mean_and_stderr, is_tie
from ray_experiments.analysis.statistics.summary import Candidates, Summary


class RankedWinner(NamedTuple):
    """An algorithm's overall winner.

    Attributes:
        scores: Its normalised runs, as (tasks, runs).
        interval: The 95% interval of `iqm`.
        verdict: The result of its test against the first winner, for which this is empty.
    """

    algorithm: AlgorithmMetrics
    scores: np.ndarray
    iqm: float
    interval: Interval
    verdict: str = ""


class TaskGroup:
    """Some tasks, by their indices in the study, and the algorithms that ran on all of them."""

    def __init__(self, comparison: TaskComparison, task_indices: Sequence[int]) -> None:
        self.task_indices = list(task_indices)
        self.tasks = [comparison.tasks[index] for index in task_indices]
        self.algorithms = [
            algorithm
            for algorithm in comparison.leaderboard
            if set(task_indices) <= set(algorithm.task_indices)
        ]

    @cached_property
    def winners(self) -> list[RankedWinner]:
        """The algorithms' overall winners, by descending IQM on these tasks.

        Each is tested against the first. As in `rank_instances`, a seed's mean is one sample.
        """
        winners = []
        for algorithm in self.algorithms:
            if algorithm.winner_scores is not None:
                scores = algorithm.winner_scores[self._get_task_mask(algorithm)]
                iqm, interval = metrics.compute_iqm(scores), metrics.compute_iqm_interval(scores)
                winners.append(RankedWinner(algorithm, scores, iqm, interval))
        winners.sort(key=lambda winner: -winner.iqm)
        seed_means = pd.DataFrame([winner.scores.mean(axis=0) for winner in winners]).to_numpy()
        fresh = np.array([winner.algorithm.was_rerun for winner in winners])
        pairs = inference.compare_pairs(seed_means, fresh=fresh).query("first == 0")
        for pair in pairs.to_dict("records"):
            first, other = winners[0], winners[pair["second"]]
            verdict = inference.format_verdict(
                is_tied=bool(is_tie(np.array(other.iqm), first.iqm)),
                p=pair["p"],
                is_worse=pair["difference"] > 0,
            )
            winners[pair["second"]] = other._replace(verdict=verdict)
        return winners

    def rank_instances(self, algorithms: Sequence[AlgorithmMetrics]) -> pd.DataFrame:
        """Rank the instances of `algorithms` that are eligible on every task, on the sweep's runs.

        A seed's mean over the tasks is one sample, and each instance gets a paired t test against
        the first. Any pair might have come first, so Holm's correction covers all pairs.

        Returns:
            A row for each instance, best first: the `algorithm`'s metrics, the `instance`'s index
            in it, the mean normalised `score` and its `stderr`, the `difference` from the first
            and `difference_stderr`, the corrected `p`, and whether that is `clear` or `tied`.
        """
        tables, samples = [], []
        for algorithm in algorithms:
            mask = self._get_task_mask(algorithm)
            means = algorithm.scores[mask].mean(axis=0)
            eligible = np.flatnonzero(np.isfinite(means))
            columns = {"instance": eligible, "score": means[eligible]}
            tables.append(pd.DataFrame(columns).assign(algorithm=algorithm))
            samples.append(algorithm.run_scores[mask][:, eligible].mean(axis=0))
        table = pd.concat(tables, ignore_index=True)
        table = table.sort_values("score", ascending=False, kind="stable")
        seed_means = np.concatenate(samples)[table.index]
        test = inference.run_paired_test(seed_means, seed_means[:1])
        p = np.full(len(table), np.nan)
        p[1:] = inference.apply_holm_correction(test.p[1:], math.comb(len(table), 2))
        scores = table["score"].to_numpy()
        return table.reset_index(drop=True).assign(
            stderr=compute_mean_and_stderr(seed_means)[1],
            difference=scores - scores[:1],
            difference_stderr=test.stderr,
            p=p,
            clear=p < 1 - inference.CONFIDENCE_LEVEL,
            tied=is_tie(scores, scores[:1]),
        )

    def _get_task_mask(self, algorithm: AlgorithmMetrics) -> np.ndarray:
        return np.isin(algorithm.task_indices, self.task_indices)


def group_tasks(comparison: TaskComparison) -> list[TaskGroup]:
    """Return a group for each set of tasks on which an algorithm has a winner, largest first."""
    task_sets = dict.fromkeys(tuple(algorithm.task_indices) for algorithm in comparison.with_winner)
    ordered = sorted(task_sets, key=lambda indices: (-len(indices), indices))
    return [TaskGroup(comparison, indices) for indices in ordered]


def get_overall_winners(comparison: TaskComparison, summary: Summary) -> Candidates:
    """Return the overall winners that ran on `summary`'s task, with their raw scores there.

    They are in the order of `TaskComparison.with_winner`.
    """
    keys, gains, fresh = [], [], []
    for algorithm in comparison.with_winner:
        for task, key in algorithm.winner_key_by_task.items():
            if key in summary.instances.index:
                keys.append(key)
                gains.append(algorithm.winner_gains[task])
                fresh.append(algorithm.was_rerun)
    sign = 1 if summary.higher_is_better else -1
    scores = sign * pd.DataFrame(gains).to_numpy(float)  # Shorter rows are padded with NaN.
    rows, is_fresh = summary.instances.loc[keys], np.array(fresh, bool)
    is_only_instance = (rows["algorithm"].map(summary.instance_counts) == 1).to_numpy()
    return Candidates(rows, scores, is_fresh, unbiased=bool((is_fresh | is_only_instance).all()))
