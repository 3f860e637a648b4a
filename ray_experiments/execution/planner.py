"""Derives, from a plan and a store, the run batches that are still to be computed."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ray_experiments.core.plan import Plan
from ray_experiments.core.setting import Instance, Setting
from ray_experiments.core.work import RunBatch
from ray_experiments.errors import InputError, prefix_input_errors
from ray_experiments.execution.search_state import (
    inherit_stored_runs,
    replace_sweeps,
    restore_searches,
)
from ray_experiments.results.ranking import Ranker
from ray_experiments.results.results import StudyResults
from ray_experiments.results.rungs import check_stop_steps, get_total_steps
from ray_experiments.search.rounds import RoundStrategy
from ray_experiments.search.samplers import SAMPLERS
from ray_experiments.search.space import SearchSpace
from ray_experiments.search.strategy import Allocation, Strategy, complete_initial_points
from ray_experiments.storage.store import Store


class Planner:
    """Runs each algorithm's `Strategy`, and subtracts the stored runs from what they allocate.

    Work is released as soon as it is determined, and no algorithm waits for another. The winners'
    reruns come last. A run that fails is not planned again, but one that failed earlier is.

    Attributes:
        plan: The given plan, or for a search a copy of it with the points sampled so far.
    """

    def __init__(self, plan: Plan, store: Store) -> None:
        self._store = store
        self.plan = inherit_stored_runs(restore_searches(plan, store), store)
        self._ranker = Ranker(self.plan, store)
        self._strategies = _create_strategies(self.plan, self._ranker)
        self._released: dict[Strategy, Allocation] = {}
        self._earlier_failures = {(failure.run_id, failure.time_ns) for failure in store.failures}
        self._has_released_reruns = False

    @property
    def awaits_results(self) -> bool:
        """Whether a result may release work while other runs are still pending."""
        return not all(strategy.is_finished for strategy in self._strategies)

    def release_work(self, pending_batches: Iterable[RunBatch] = ()) -> list[RunBatch]:
        """Return the missing work that the stored results determine, and that is not yet released.

        Args:
            pending_batches: The released batches whose results are not yet in the store.
        """
        pending_keys, run_batches = _collect_keys(pending_batches), []
        for strategy in self._strategies:
            has_changed = strategy not in self._released
            while has_changed or strategy.advance(self._ranker, pending_keys):
                self._adopt_sweeps(strategy)
                allocation, released = strategy.get_allocation(), self._released.get(strategy)
                new_batches = self._find_missing_batches(strategy, allocation, released)
                self._released[strategy], has_changed = allocation, False
                pending_keys |= _collect_keys(new_batches)
                run_batches += new_batches
        if not pending_keys and not self._has_released_reruns:
            self._has_released_reruns = True
            return self._find_missing_reruns()
        return run_batches

    def plan_rounds(self) -> Iterator[list[RunBatch]]:
        """Yield the missing work in rounds. The caller stores a round before it takes the next."""
        while run_batches := self.release_work():
            yield run_batches

    def estimate_remaining_cost(self) -> float:
        """Return the compute that is not yet released, in full-length runs."""
        if self._has_released_reruns:
            return 0.0
        costs = (len(item.sweeps) * item.estimate_remaining_cost() for item in self._strategies)
        return sum(costs) + sum(sweep.fresh_runs for sweep in self.plan.sweeps)

    def estimate_work(self) -> tuple[dict[int, int], list[RunBatch]]:
        """Return each key's likely run budget, and the likely missing work without the reruns.

        This finishes `plan` with placeholder points, so no work can be released afterward.
        """
        self._has_released_reruns = True
        self.release_work()
        run_budgets, run_batches = dict[int, int](), []
        for strategy in self._strategies:
            strategy.allocate_placeholders()
            self._adopt_sweeps(strategy)
            allocation = strategy.get_allocation()
            run_batches += self._find_missing_batches(strategy, allocation)
            for sweep in strategy.sweeps:
                keys = (instance.key for instance in sweep.list_instances())
                run_budgets.update(zip(keys, allocation.run_counts.tolist(), strict=True))
        return run_budgets, run_batches

    def _adopt_sweeps(self, strategy: Strategy) -> None:
        if not any(sweep is strategy.sweeps[0] for sweep in self.plan.sweeps):
            self.plan = replace_sweeps(self.plan, strategy.sweeps)
            self._ranker = self._ranker.with_plan(self.plan)

    def _find_missing_batches(
        self, strategy: Strategy, allocation: Allocation, released: Allocation | None = None
    ) -> list[RunBatch]:
        """Return the missing runs of the instances whose `allocation` differs from `released`."""
        is_new = np.ones(len(allocation.run_counts), bool)
        if released is not None:
            count = len(released.run_counts)
            is_new[:count] = allocation.run_counts[:count] != released.run_counts
            is_new[:count] |= (allocation.stop_steps[:, :count] != released.stop_steps).any(axis=0)
        run_batches = []
        for sweep, stop_steps in zip(strategy.sweeps, allocation.stop_steps, strict=True):
            instances = sweep.list_instances()
            for stop_step in np.unique(stop_steps[is_new]).tolist():
                rows = np.flatnonzero(is_new & (stop_steps == stop_step))
                selected, budgets = [instances[row] for row in rows], allocation.run_counts[rows]
                run_batches += self._find_missing_runs(sweep.setting, selected, budgets, stop_step)
        return run_batches

    def _find_missing_reruns(self) -> list[RunBatch]:
        """Return the winners' missing runs on fresh seeds.

        Algorithms whose sweeps are incomplete are skipped, since their winners may still change.
        """
        if not self.plan.fresh_runs:
            return []
        results, run_batches = StudyResults(self._store, self.plan), []
        winners = [results.planned[key] for key in results.keys_to_rerun]
        for strategy in self._strategies:
            if self._find_missing_batches(strategy, self._released[strategy]):
                continue
            for sweep in strategy.sweeps:
                setting = sweep.setting
                instances = [instance for owner, instance in winners if owner.key == setting.key]
                budgets = np.full(len(instances), sweep.fresh_runs)
                run_batches += self._find_missing_runs(setting, instances, budgets, fresh=True)
        return run_batches

    def _find_missing_runs(
        self,
        setting: Setting,
        instances: Sequence[Instance],
        run_budgets: np.ndarray,
        stop_step: float = np.inf,
        fresh: bool = False,
    ) -> list[RunBatch]:
        """Return the largest batches of the runs that the store lacks, except new failures."""
        keys, max_budget = [instance.key for instance in instances], int(run_budgets.max(initial=0))
        batch_stop_step = int(stop_step) if np.isfinite(stop_step) else None
        if batch_stop_step:
            is_missing = self._store.get_stop_steps(keys, max_budget) < stop_step
        else:
            is_missing = np.isnan(self._store.get_scores(keys, max_budget, fresh)[0])
        is_missing &= np.arange(max_budget) < run_budgets[:, np.newaxis]
        rows_by_key = (
            {key: row for row, key in enumerate(keys)} if any(self._store.failures) else {}
        )
        for failure in self._store.failures:
            is_new = (failure.run_id, failure.time_ns) not in self._earlier_failures
            if is_new and failure.fresh == fresh and failure.instance in rows_by_key:
                is_missing[rows_by_key[failure.instance], failure.run : failure.run + 1] = False

        groups = defaultdict(list)  # rows with the same missing runs and parameter names
        for row in np.flatnonzero(is_missing.any(axis=1)).tolist():
            groups[is_missing[row].tobytes(), tuple(instances[row].parameters)].append(row)
        return [
            RunBatch(setting, [instances[row] for row in rows], runs, fresh, batch_stop_step)
            for rows in groups.values()
            for runs in _find_true_ranges(is_missing[rows[0]])
        ]


def check_search(plan: Plan) -> None:
    """Raise an InputError if `search.initial` or `race.steps` does not suit the algorithms."""
    if plan.search and plan.search.initial:
        complete_initial_points(plan)
    if plan.race_steps:
        with prefix_input_errors("race.steps"):
            for sweep in plan.sweeps:
                check_stop_steps(sweep.setting, plan.race_steps)
            lengths = [get_total_steps(sweep.setting) or math.inf for sweep in plan.sweeps]
            if plan.race_steps[-1] > max(lengths):
                raise InputError(f"{plan.race_steps[-1]:,} is past total_steps, {max(lengths):,}")
            if plan.search and plan.search.budget and math.inf in lengths:
                raise InputError("a search with `budget` needs `total_steps` to charge paused runs")


def _create_strategies(plan: Plan, ranker: Ranker) -> list[Strategy]:
    grouped, search = plan.group_sweeps_by_algorithm(), plan.search
    if search is None:
        return [RoundStrategy(plan, sweeps, ranker) for sweeps in grouped.values()]
    initial_points = complete_initial_points(plan)
    if search.budget:
        from ray_experiments.search.budget import BudgetSearch  # SciPy takes 0.5 s to import.

        return [BudgetSearch(plan, grouped[name], ranker, initial_points[name]) for name in grouped]
    create_sampler = SAMPLERS[str(search.method)]
    return [
        RoundStrategy(
            plan,
            sweeps,
            ranker,
            create_sampler(SearchSpace(sweeps), search.size, initial_points[name]),
        )
        for name, sweeps in grouped.items()
    ]


def _collect_keys(run_batches: Iterable[RunBatch]) -> set[int]:
    return {instance.key for run_batch in run_batches for instance in run_batch.instances}


def _find_true_ranges(flags: np.ndarray) -> list[range]:
    """Return the index range of each maximal sequence of true values."""
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False)).tolist()
    return [range(start, stop) for start, stop in zip(edges[::2], edges[1::2], strict=True)]
