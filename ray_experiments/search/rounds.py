"""The strategy of a grid, or of a search with `samples`: a sampler's rounds, then a pruner."""

from collections.abc import Set

import numpy as np

from ray_experiments.core.plan import Plan, Sweep
from ray_experiments.core.space import Point
from ray_experiments.search.objective import Objective, Rung
from ray_experiments.search.pruners import create_pruner
from ray_experiments.search.samplers import Sampler
from ray_experiments.search.space import get_instance_keys
from ray_experiments.search.strategy import (
    Allocation,
    Strategy,
    append_points,
    compute_recorded_allocation,
    count_inherited_points,
)


class RoundStrategy(Strategy):
    """Replays its decisions from the stored results. Inherited instances keep their runs.

    Args:
        sampler: Adds the points of a search. With None, only the points of `sweeps` take part.
    """

    def __init__(
        self, plan: Plan, sweeps: list[Sweep], objective: Objective, sampler: Sampler | None = None
    ) -> None:
        self.sweeps, self._sampler = sweeps, sampler
        self._pruner = create_pruner(plan, sweeps, objective)
        self._sample_count = plan.search.size if plan.search else 0
        self._supports = [objective.get_pause_support(sweep.setting) for sweep in sweeps]
        self._keys = get_instance_keys(sweeps)
        self._levels = np.zeros(self._keys.shape[1], int)  # each instance's index in the rungs
        self._completed_count = 0  # of the rungs, from the first, whose promotions are all made
        self._has_stopped = False

    @property
    def is_finished(self) -> bool:
        is_last_rung = self._completed_count == len(self._pruner.rungs) - 1
        return self._has_stopped or (is_last_rung and not self._count_unsampled_points())

    def get_allocation(self) -> Allocation:
        rungs, task_indices = self._pruner.rungs, range(len(self.sweeps))
        run_counts = np.array([rung.run_count for rung in rungs])[self._levels]
        steps = [[rung.get_stop_step(task) or np.inf for rung in rungs] for task in task_indices]
        stop_steps = np.array(steps, float)[:, self._levels]
        if count := count_inherited_points(self.sweeps[0]):
            inherited = compute_recorded_allocation(self.sweeps)
            run_counts[:count] = np.maximum(run_counts[:count], inherited.run_counts[:count])
            stop_steps[:, :count] = np.inf
        return Allocation(run_counts, stop_steps)

    def advance(self, objective: Objective, pending_keys: Set[int]) -> bool:
        if self.is_finished:
            return False
        is_pending = np.isin(self._keys, list(pending_keys)).any(axis=0)
        if not self._count_unsampled_points():
            return self._promote_instances(objective, is_pending)
        if self._sampler is None or is_pending.any():
            return False
        points = self._sampler.sample_round(objective, self._pruner.rungs[0])
        self._has_stopped = not points
        self._append_points(points)
        return bool(points)

    def estimate_remaining_cost(self) -> float:
        if self.is_finished:
            return 0.0
        rung_costs = np.array([self._compute_rung_cost(rung) for rung in self._pruner.rungs])
        sizes = self._estimate_rung_sizes(len(self._levels) + self._count_unsampled_points())
        return max(0.0, sizes @ np.diff(rung_costs, prepend=0) - rung_costs[self._levels].sum())

    def allocate_placeholders(self) -> None:
        if self._sampler and (count := self._count_unsampled_points()):
            self._append_points(self._sampler.space.draw_points(self._sample_count)[-count:])
        leaders = np.argsort(-self._levels, kind="stable")
        for level, size in enumerate(self._estimate_rung_sizes(len(leaders))):
            self._levels[leaders[:size]] = level

    def _count_unsampled_points(self) -> int:
        sampled_count = len(self.sweeps[0].points or []) - count_inherited_points(self.sweeps[0])
        return max(0, self._sample_count - sampled_count)

    def _append_points(self, points: list[Point]) -> None:
        self.sweeps = append_points(self.sweeps, points)
        self._keys = get_instance_keys(self.sweeps)
        self._levels = np.zeros(self._keys.shape[1], int)

    def _promote_instances(self, objective: Objective, is_pending: np.ndarray) -> bool:
        """Promote from the lowest rung at which a promotion is certain."""
        max_size = 0
        for level in range(self._completed_count, len(self._pruner.rungs) - 1):
            rung, has_reached = self._pruner.rungs[level], self._levels >= level
            is_lowest = level == self._completed_count
            max_size = (
                int(has_reached.sum()) if is_lowest else self._pruner.count_promoted(max_size)
            )
            ended = np.flatnonzero(has_reached & ((self._levels > level) | ~is_pending))
            ended = ended[objective.find_ended_instances(self._keys[:, ended], rung)]
            outstanding_count = max_size - len(ended)
            promoted = ended[
                self._pruner.select_promoted(
                    self._keys[:, ended], rung, objective, outstanding_count
                )
            ]
            if is_lowest and not outstanding_count:
                self._completed_count += 1
            if len(promoted := promoted[self._levels[promoted] == level]):
                self._levels[promoted] = level + 1
                return True
        return False

    def _estimate_rung_sizes(self, instance_count: int) -> list[int]:
        sizes = [instance_count]
        for _ in self._pruner.rungs[1:]:
            sizes.append(self._pruner.count_promoted(sizes[-1]))
        return sizes

    def _compute_rung_cost(self, rung: Rung) -> float:
        """Return the compute of an instance at `rung`, in full-length runs."""
        shares = [
            step / support.total_steps if step and support else 1
            for step, support in zip(rung.stop_steps, self._supports, strict=False)
        ]
        return rung.run_count * float(np.mean(shares or 1))
