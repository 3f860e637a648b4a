"""Ranks stored instances as `select` says, for samplers and pruners, and replays their rungs."""

from collections.abc import Iterator
from functools import cached_property
from typing import cast

import numpy as np

from ray_experiments.core.family import SupportsRunLogs
from ray_experiments.core.plan import Plan
from ray_experiments.core.registry import get_family
from ray_experiments.core.schema import ReachConfig
from ray_experiments.core.setting import Setting
from ray_experiments.results.labels import build_label_table
from ray_experiments.results.rungs import RungResults, get_min_stop_step, get_total_steps
from ray_experiments.results.stored_runs import StoredRuns
from ray_experiments.search.objective import PauseSupport, Rung
from ray_experiments.search.rounds import RoundStrategy
from ray_experiments.search.space import compute_ranks, get_instance_keys
from ray_experiments.search.strategy import Allocation, compute_recorded_allocation
from ray_experiments.storage.store import Store


class Ranker:
    """Implements `search.objective.Objective` for the instances of `plan`.

    With `select: {reach: ...}`, a loss is a rank among the instances of one task. Paused
    runs are ranked by score alone, since few reach the goal so early.
    """

    def __init__(self, plan: Plan, store: Store) -> None:
        self._plan, self._store = plan, store
        # By instance key and run count. These are cached because they need the runs' logs.
        self._reached_fractions: dict[tuple[int, int], float] = {}

    def with_plan(self, plan: Plan) -> Ranker:
        """Return a ranker that shares this one's cache, for a `plan` with more points."""
        ranker = Ranker(plan, self._store)
        ranker._reached_fractions = self._reached_fractions
        return ranker

    def compute_losses(
        self, keys: np.ndarray, rung: Rung, has_failed: np.ndarray | None = None
    ) -> np.ndarray | None:
        run_counts = np.full(keys.shape[1], rung.run_count)
        return self._compute_losses(keys, run_counts, rung, has_failed, is_pooled=False)

    def estimate_losses(
        self, keys: np.ndarray, run_counts: np.ndarray, stop_steps: tuple[int | None, ...] = ()
    ) -> np.ndarray | None:
        rung = Rung(int(run_counts.max(initial=1)), stop_steps)
        return self._compute_losses(keys, run_counts, rung, None, is_pooled=True)

    def find_ended_instances(self, keys: np.ndarray, rung: Rung) -> np.ndarray:
        has_ended = self.find_failed_runs(keys, rung)
        for task_ended, (task_keys, stop_step) in zip(
            has_ended, _iterate_tasks(keys, rung), strict=True
        ):
            reached_steps = self._store.get_stop_steps(task_keys, rung.run_count)
            task_ended |= reached_steps >= (stop_step or np.inf)
        return has_ended.all(axis=(0, 2))

    def find_failed_runs(self, keys: np.ndarray, rung: Rung) -> np.ndarray:
        return np.array(
            [
                self._rungs.find_failed_runs(task_keys, rung.run_count, stop_step)
                for task_keys, stop_step in _iterate_tasks(keys, rung)
            ]
        )

    def count_failed_attempts(self, keys: np.ndarray, rung: Rung) -> np.ndarray:
        return np.array(
            [
                self._store.failures.count_attempts(task_keys, rung.run_count, False, stop_step)
                for task_keys, stop_step in _iterate_tasks(keys, rung)
            ]
        )

    def get_pause_support(self, setting: Setting) -> PauseSupport | None:
        total_steps, min_stop_step = get_total_steps(setting), get_min_stop_step(setting)
        if total_steps is None or min_stop_step is None:
            return None
        family = cast(SupportsRunLogs, get_family(setting.kind))
        return PauseSupport(total_steps, min_stop_step, family.resumes_runs(setting))

    def read_pause_costs(self, keys: np.ndarray, rung: Rung) -> np.ndarray:
        costs = np.ones(keys.shape)
        for task_costs, (task_keys, stop_step) in zip(
            costs, _iterate_tasks(keys, rung), strict=True
        ):
            if task_keys and stop_step:
                total_steps = get_total_steps(self._runs.planned[task_keys[0]][0])
                task_costs[:] = self._rungs.read_steps(task_keys, 1, stop_step)[:, 0] / total_steps
        return costs

    @cached_property
    def _runs(self) -> StoredRuns:
        return StoredRuns(self._store, self._plan)

    @cached_property
    def _rungs(self) -> RungResults:
        return RungResults(self._runs)

    def _compute_losses(
        self,
        keys: np.ndarray,
        run_counts: np.ndarray,
        rung: Rung,
        has_failed: np.ndarray | None,
        is_pooled: bool,
    ) -> np.ndarray | None:
        plan, losses = self._plan, np.empty(keys.shape)
        for task_index, (task_keys, stop_step) in enumerate(_iterate_tasks(keys, rung)):
            task_losses = losses[task_index]
            for run_count in np.unique(run_counts).tolist():
                rows = np.flatnonzero(run_counts == run_count)
                row_keys = keys[task_index, rows].tolist()
                scores = self._rungs.read_scores(row_keys, run_count, stop_step)
                if np.isnan(scores).any():
                    return None
                with np.errstate(over="ignore"):
                    if is_pooled and plan.score == "final":
                        task_losses[rows] = scores.mean(axis=(0, 2))
                    else:
                        task_losses[rows] = plan.select_ranking_scores(scores).mean(axis=1)
            if task_keys and self._runs.planned[task_keys[0]][0].measure.higher_is_better:
                task_losses *= -1
            if has_failed is not None:
                task_losses[has_failed[task_index]] = np.inf
            is_finite = np.isfinite(task_losses)
            is_ranked = plan.ranks_rounds_by_reach and stop_step is None and is_finite.any()
            if isinstance(plan.select, ReachConfig) and is_ranked:
                task_losses[is_finite] = self._rank_by_reach(
                    keys[task_index, is_finite].tolist(),
                    run_counts[is_finite].tolist(),
                    task_losses[is_finite],
                    plan.select,
                )
        return losses

    def _rank_by_reach(
        self, keys: list[int], run_counts: list[int], losses: np.ndarray, select: ReachConfig
    ) -> np.ndarray:
        """Rank the instances in which most runs reach the goal by `prefer`, and then by loss.

        The others follow, by their fraction of runs that reach it, and then by loss.
        """
        runs, cached = self._runs, self._reached_fractions
        entries = list(zip(keys, run_counts, strict=True))
        if new_counts := dict(entry for entry in entries if entry not in cached):
            family = get_family(runs.planned[keys[0]][0].kind)
            reached = family.compute_goal_attainment(runs, list(new_counts), select.reach).reached
            for (key, run_count), row in zip(new_counts.items(), reached, strict=True):
                cached[key, run_count] = row[:run_count].mean()
        fractions = np.array([cached[entry] for entry in entries])
        is_eligible = fractions > 0.5
        criteria = [np.where(is_eligible, -1, -fractions)]
        if select.prefer:
            labels = build_label_table(
                {key: runs.planned[key] for key in keys}, with_settings=False
            )
            for name, direction in select.prefer.items():
                if name in labels:
                    ranks = labels[name].rank(ascending=direction == "min", na_option="bottom")
                    criteria.append(np.where(is_eligible, ranks.loc[keys].to_numpy(float), 0))
        return compute_ranks(np.column_stack([*criteria, losses]))


def compute_run_budgets(plan: Plan, store: Store) -> dict[int, int]:
    """Map each instance key to the number of runs that it has been allocated."""
    run_budgets: dict[int, int] = {}
    for keys, allocation in _replay_allocations(plan, store):
        for task_keys in keys.tolist():
            run_budgets.update(zip(task_keys, allocation.run_counts.tolist(), strict=True))
    return run_budgets


def compute_stop_steps(plan: Plan, store: Store) -> dict[int, int]:
    """Map the key of each instance whose last rung is a step rung to that step."""
    stop_steps: dict[int, int] = {}
    if plan.race_steps or (plan.race and plan.search and plan.search.budget):
        for keys, allocation in _replay_allocations(plan, store):
            is_paused = np.isfinite(allocation.stop_steps)
            steps = allocation.stop_steps[is_paused].astype(int)
            stop_steps.update(zip(keys[is_paused].tolist(), steps.tolist(), strict=True))
    return stop_steps


def _replay_allocations(plan: Plan, store: Store) -> Iterator[tuple[np.ndarray, Allocation]]:
    """Yield each algorithm's keys, with what the plan and the stored results allocate to them."""
    ranker = Ranker(plan, store)
    for sweeps in plan.group_sweeps_by_algorithm().values():
        if plan.search and plan.search.budget:
            yield get_instance_keys(sweeps), compute_recorded_allocation(sweeps)
            continue
        strategy = RoundStrategy(plan, sweeps, ranker)
        while strategy.advance(ranker, frozenset()):
            continue
        yield get_instance_keys(sweeps), strategy.get_allocation()


def _iterate_tasks(keys: np.ndarray, rung: Rung) -> Iterator[tuple[list[int], int | None]]:
    """Yield each task's keys and stop step."""
    for task_index, task_keys in enumerate(keys.tolist()):
        yield task_keys, rung.get_stop_step(task_index)
