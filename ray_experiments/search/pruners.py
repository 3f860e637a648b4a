"""Pruners decide how much compute each instance gets. `race` selects successive halving.

Each comparison uses only the runs and steps of its rung, so the decisions do not depend on
interruptions or on what else is stored.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from ray_experiments.core.plan import Plan, Sweep
from ray_experiments.search.objective import Objective, Rung
from ray_experiments.search.space import compute_mean_ranks

REDUCTION_FACTOR = 3


class Pruner(ABC):
    """Promotes instances from rung to rung. A subclass sets `rungs` and implements two methods.

    Attributes:
        rungs: In increasing order. Every instance gets the first, and the last is `Plan.runs`
            full-length runs.
    """

    rungs: list[Rung]

    @abstractmethod
    def select_promoted(
        self, keys: np.ndarray, rung: Rung, objective: Objective, outstanding_count: int
    ) -> np.ndarray:
        """Return the indices of the instances that advance, whatever the outstanding ones score.

        Args:
            keys: The instances whose runs at `rung` have ended, as (tasks, instances).
            outstanding_count: At most this many further instances will reach `rung`.
        """

    @abstractmethod
    def count_promoted(self, candidate_count: int) -> int:
        """Return how many of `candidate_count` instances advance from a rung if none fails."""


class NopPruner(Pruner):
    """Gives every instance all `run_count` runs at once."""

    def __init__(self, run_count: int) -> None:
        self.rungs = [Rung(run_count)]

    def select_promoted(
        self, keys: np.ndarray, rung: Rung, objective: Objective, outstanding_count: int
    ) -> np.ndarray:
        return np.arange(keys.shape[1])

    def count_promoted(self, candidate_count: int) -> int:
        return candidate_count


class SuccessiveHalvingPruner(Pruner):
    """Promotes the best third: through `step_rungs` to 1 full run, then to 3, 9, ..., `run_count`.

    Instances are ordered by mean rank over the tasks, and ties go to the smaller key. An instance
    that has failed on every task never advances.
    """

    def __init__(self, run_count: int, step_rungs: Sequence[Rung] = ()) -> None:
        self.rungs = [*step_rungs, Rung(1)]
        while (previous_count := self.rungs[-1].run_count) < run_count:
            self.rungs.append(Rung(min(previous_count * REDUCTION_FACTOR, run_count)))

    def select_promoted(
        self, keys: np.ndarray, rung: Rung, objective: Objective, outstanding_count: int
    ) -> np.ndarray:
        task_count, ended_count = keys.shape
        # Every outstanding instance may turn out to be the best.
        safe_count = self.count_promoted(ended_count + outstanding_count) - outstanding_count
        if safe_count <= 0 or (losses := objective.compute_losses(keys, rung)) is None:
            return np.empty(0, int)
        has_failed = objective.find_failed_runs(keys, rung).any(axis=2).all(axis=0)
        mean_ranks = compute_mean_ranks(losses)
        best_first = np.lexsort((keys[0], mean_ranks, has_failed))
        promoted = best_first[:safe_count]
        # It may also fall between two instances on all tasks but one, which can reverse them.
        if margin := outstanding_count * (task_count - 1) / task_count:
            runner_up = mean_ranks[best_first[safe_count:]].min(initial=np.inf)
            promoted = promoted[mean_ranks[promoted] + margin + 1e-9 < runner_up]
        return promoted[~has_failed[promoted]]

    def count_promoted(self, candidate_count: int) -> int:
        return math.ceil(candidate_count / REDUCTION_FACTOR)


def create_pruner(plan: Plan, sweeps: Sequence[Sweep], objective: Objective) -> Pruner:
    """Return the pruner for one algorithm's `sweeps`.

    A step of `plan.race_steps` that reaches a task's `total_steps` means its full length there.
    """
    if not plan.race:
        return NopPruner(plan.runs)
    step_rungs = []
    for step in plan.race_steps:
        supports = (objective.get_pause_support(sweep.setting) for sweep in sweeps)
        stop_steps = tuple(
            None if support and step >= support.total_steps else step for support in supports
        )
        if any(stop_steps):
            step_rungs.append(Rung(1, stop_steps))
    return SuccessiveHalvingPruner(plan.runs, step_rungs)
