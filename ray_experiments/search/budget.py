"""The search with a budget: successive halving on steps and then on seeds, guided by a model.

The search is a fixed sequence of stages, each of which spends a share of the budget. A stage reads
the results of all earlier stages but the latest. So its decision cannot depend on timing, and
workers run that latest stage meanwhile. Decisions are recorded in `Sweep.stages`.
"""

import enum
import math
from collections.abc import Set
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from ray_experiments.core.plan import Plan, Promotion, Sweep
from ray_experiments.core.space import Point
from ray_experiments.search.objective import Objective, Rung
from ray_experiments.search.proposers import PROPOSERS, LossModel
from ray_experiments.search.samplers import MIN_FAILURES_TO_STOP
from ray_experiments.search.space import SearchSpace, compute_mean_ranks, get_instance_keys
from ray_experiments.search.strategy import (
    Allocation,
    Strategy,
    append_points,
    choose_stop_steps,
    compute_recorded_allocation,
)

MIN_BUDGET_TO_PAUSE = 4
SEED_SHARE = 0.3  # of the budget, for runs after an instance's first
SEED_GROWTH = 5  # the largest ratio between the run counts of successive rungs
FINALIST_COUNT = 4  # The last rung is as high as this many instances can afford.
TOLERANCE = 1e-9  # of sums of costs


class Action(enum.Enum):
    SAMPLE = "start new instances, evenly spread"
    PROPOSE = "start new instances that the model chooses"
    PROMOTE = "raise the best instances to a run count"
    DISTRIBUTE = "divide what is left among the finalists"


class Stage(NamedTuple):
    """One step of the schedule.

    Attributes:
        share: Its part of the budget. What it leaves unspent passes to the next stage.
        run_count: For PROMOTE, the rung.
    """

    action: Action
    share: float
    run_count: int = 1


# Shares of the budget for first runs. The early promotions show the last proposals where early
# scores mislead.
STAGES_WITH_PAUSES = (
    Stage(Action.SAMPLE, 0.15),
    Stage(Action.SAMPLE, 0.1),
    Stage(Action.PROPOSE, 0.13),
    Stage(Action.PROMOTE, 0.1),
    *[Stage(Action.PROPOSE, 0.13)] * 2,
    *[Stage(Action.PROMOTE, 0.13)] * 2,
)
STAGES_WITHOUT_PAUSES = (
    Stage(Action.SAMPLE, 0.3),
    Stage(Action.SAMPLE, 0.1),
    *[Stage(Action.PROPOSE, 0.15)] * 4,
)


def choose_run_counts(seed_budget: float, max_run_count: int, min_run_count: int) -> list[int]:
    """Return the rungs above one run: a geometric series, as high as `seed_budget` affords.

    Each rung gets an equal part of `seed_budget`. Two finalists suffice for `max_run_count`.
    """
    for top in range(min(max_run_count, max(int(seed_budget) + 1, min_run_count)), 1, -1):
        rung_count = math.ceil(math.log(top, SEED_GROWTH) - TOLERANCE)
        counts = [round(top ** (index / rung_count)) for index in range(rung_count + 1)]
        finalist_count = 2 if top == max_run_count else FINALIST_COUNT
        if top <= min_run_count or finalist_count * (top - counts[-2]) <= seed_budget / rung_count:
            return counts[1:]
    return []


def build_schedule(can_pause: bool, run_counts: list[int], seed_share: float) -> list[Stage]:
    """Return the stages, whose shares sum to 1."""
    first_runs = STAGES_WITH_PAUSES if can_pause else STAGES_WITHOUT_PAUSES
    stages = [stage._replace(share=stage.share * (1 - seed_share)) for stage in first_runs]
    for run_count in run_counts:
        share = seed_share / len(run_counts)
        stages += [Stage(Action.PROMOTE, share / 2, run_count)] * 2
    return [*stages, Stage(Action.DISTRIBUTE, 0)]


class _Instances(NamedTuple):
    """Each instance's state after some stages. One that they lack has a run count of 0.

    Attributes:
        was_paused: Whether it has a score at the step rung, even if it was promoted since.
        stage_indices: The last of those stages that promoted it.
    """

    run_counts: np.ndarray
    is_paused: np.ndarray
    was_paused: np.ndarray
    costs: np.ndarray
    stage_indices: np.ndarray


class BudgetSearch(Strategy):
    """Spends at most `plan.search.budget` full-length runs on each task.

    Args:
        sweeps: They have at least the first stage, of the instances that were already stored.
        initial_points: These get a full-length run at once.
    """

    def __init__(
        self, plan: Plan, sweeps: list[Sweep], objective: Objective, initial_points: list[Point]
    ) -> None:
        assert plan.search is not None and plan.search.budget is not None
        self.sweeps, self._initial_points = sweeps, initial_points
        self._budget, self._max_run_count = plan.search.budget, plan.runs
        self._space = SearchSpace(sweeps)
        self._proposer = PROPOSERS[plan.search.method](self._space)
        self._vectors: list[np.ndarray | None] = []

        supports = [objective.get_pause_support(sweep.setting) for sweep in sweeps]
        self._stop_steps = choose_stop_steps(supports, plan)
        self._resumes = all(support and support.resumes for support in supports)
        shares = zip(self._stop_steps, supports, strict=False)
        self._stop_share = max(
            (step / support.total_steps for step, support in shares if support), default=1.0
        )
        inherited = self._get_instances(1)
        self._inherited_cost = float(inherited.costs.sum())
        available = max(0, self._budget - self._inherited_cost)
        self._can_pause = bool(self._stop_steps) and available >= MIN_BUDGET_TO_PAUSE
        # An extension's finalists need as many runs as the earlier ones, to compete with them.
        inherited_count = int(inherited.run_counts.max(initial=1))
        seed_budget = SEED_SHARE * min(self._budget, 2 * available)
        run_counts = choose_run_counts(seed_budget, plan.runs, inherited_count)
        seed_share = 0.0
        if run_counts and available:
            seed_share = min(max(SEED_SHARE, 2 * (run_counts[-1] - 1) / available), 0.6)
        self._schedule = build_schedule(self._can_pause, run_counts, seed_share)
        self._refresh_state()

    @property
    def is_finished(self) -> bool:
        return len(self.sweeps[0].stages) > len(self._schedule)

    def get_allocation(self) -> Allocation:
        return compute_recorded_allocation(self.sweeps)

    def advance(self, objective: Objective, pending_keys: Set[int]) -> bool:
        if self.is_finished:
            return False
        stage_count = len(self.sweeps[0].stages)
        stage = self._schedule[stage_count - 1]
        visible_count = (
            stage_count if stage.action is Action.DISTRIBUTE else max(stage_count - 1, 1)
        )
        keys, current = self._keys, self._current
        is_settled = current.stage_indices < visible_count
        if np.isin(keys[:, is_settled], list(pending_keys)).any():
            return False
        costs, is_unknown = self._read_costs(objective, is_settled), ~is_settled & current.is_paused
        if stage.action is Action.DISTRIBUTE:
            self._distribute_remainder(costs)
            return True
        # One thread, so that sums are rounded alike on any number of cores.
        with threadpool_limits(1, "blas"):
            evidence = self._read_evidence(objective, self._get_instances(visible_count), stage)
            if evidence is None:
                return False
            model, is_eligible = evidence
            if stage.action is not Action.PROMOTE:
                self._start_instances(costs, is_unknown, model)
                return True
        order = np.argsort(model.estimates, kind="stable") if model else np.empty(0, int)
        incumbents = self._find_incumbents(objective, stage.run_count, is_eligible)
        self._promote_instances(
            costs, is_unknown, order[(is_settled & is_eligible)[order]], incumbents
        )
        return True

    def estimate_remaining_cost(self) -> float:
        return 0.0 if self.is_finished else max(0.0, self._budget - self._current.costs.sum())

    def allocate_placeholders(self) -> None:
        while not self.is_finished:
            latest_index, current = len(self.sweeps[0].stages) - 1, self._current
            stage = self._schedule[latest_index]
            is_unknown = current.is_paused & (current.stage_indices >= max(latest_index, 1))
            if stage.action is Action.DISTRIBUTE:
                self._distribute_remainder(current.costs)
            elif stage.action is Action.PROMOTE:
                order = np.lexsort((current.is_paused, -current.run_counts))
                order = order[~is_unknown[order]]
                self._promote_instances(current.costs, is_unknown, order, [])
            else:
                self._start_instances(current.costs, is_unknown, None)

    # Reading results

    def _get_instances(self, stage_count: int) -> _Instances:
        size = len(self.sweeps[0].points or [])
        state = _Instances(*(np.zeros(size, dtype) for dtype in (int, bool, bool, float, int)))
        for stage_index, stage in enumerate(self.sweeps[0].stages[:stage_count]):
            for index, run_count, stop_step, cost in stage:
                state.run_counts[index], state.costs[index] = run_count, cost
                state.is_paused[index] = stop_step is not None
                state.was_paused[index] |= stop_step is not None
                state.stage_indices[index] = stage_index
        return state

    def _read_evidence(
        self, objective: Objective, visible: _Instances, stage: Stage
    ) -> tuple[LossModel | None, np.ndarray] | None:
        """Return the model of the `visible` results, and which instances may be promoted.

        Return None if a run is missing, or if all have failed, which ends the search for now.
        """
        keys, early = self._keys, np.flatnonzero(visible.was_paused)
        full = np.flatnonzero((visible.run_counts > 0) & ~visible.is_paused)
        is_eligible = np.zeros(keys.shape[1], bool)
        if stage.action is Action.SAMPLE or not len(early) + len(full):
            return None, is_eligible
        run_counts = visible.run_counts[full]
        early_losses = objective.estimate_losses(
            keys[:, early], np.ones_like(early), self._stop_steps
        )
        full_losses = objective.estimate_losses(keys[:, full], run_counts)
        if early_losses is None or full_losses is None:
            return None
        # A paused run may only lack a score so far, as when no episode has ended. It ranks last.
        early_failures = objective.find_failed_runs(keys[:, early], Rung(1, self._stop_steps))
        is_eligible[early] = ~early_failures.all(axis=(0, 2))
        is_eligible[full] = np.isfinite(full_losses).any(axis=0)
        has_no_candidate = not is_eligible.any() and len(early) + len(full) >= MIN_FAILURES_TO_STOP
        if has_no_candidate and objective.find_failed_runs(keys[:, full], Rung(1)).all():
            return None
        points = self.sweeps[0].points or []
        self._vectors += map(self._space.encode_point, points[len(self._vectors) :])
        inactive = np.full(len(self._space.free_axes), np.nan)
        vectors = np.array([inactive if item is None else item for item in self._vectors])
        model = LossModel(self._space, vectors, early, early_losses, full, full_losses, run_counts)
        return model, is_eligible

    def _read_costs(self, objective: Objective, is_settled: np.ndarray) -> np.ndarray:
        """Return each instance's cost, with the measured one for a run that has been paused."""
        costs, is_measured = self._current.costs.copy(), is_settled & self._current.is_paused
        if is_measured.any():
            measured = objective.read_pause_costs(
                self._keys[:, is_measured], Rung(1, self._stop_steps)
            )
            costs[is_measured] = np.clip(np.nan_to_num(measured).max(axis=0), self._stop_share, 1)
        return costs

    def _find_incumbents(
        self, objective: Objective, run_count: int, is_eligible: np.ndarray
    ) -> list[int]:
        """Return the earlier search's winners, on each task and over all, that lack `run_count`.

        They advance with the finalists, so an extension's winner is at least as good on its seeds.
        """
        inherited = self._get_instances(1)
        top = int(inherited.run_counts.max(initial=0))
        finalists = np.flatnonzero((inherited.run_counts == top) & ~inherited.is_paused)
        if not top or not len(finalists):
            return []
        losses = objective.compute_losses(self._keys[:, finalists], Rung(top))
        assert losses is not None
        winners = finalists[np.vstack([losses, compute_mean_ranks(losses)]).argmin(axis=1)]
        is_behind = is_eligible & (self._current.run_counts < run_count)
        return np.unique(winners[is_behind[winners]]).tolist()

    # Deciding

    def _compute_allowances(self, costs: np.ndarray, is_unknown: np.ndarray) -> tuple[float, float]:
        """Return what the next stage should spend, and the most that it can without risk.

        A paused run that is not yet measured (`is_unknown`) may turn out to cost a full run.
        """
        share = sum(stage.share for stage in self._schedule[: len(self.sweeps[0].stages)])
        target = self._inherited_cost + share * (self._budget - self._inherited_cost)
        known_cost, unknown_count = costs[~is_unknown].sum(), is_unknown.sum()
        expected_cost = known_cost + unknown_count * self._estimate_pause_cost(costs, is_unknown)
        limit = self._budget - known_cost - unknown_count + TOLERANCE
        return min(target - expected_cost + TOLERANCE, limit), limit

    def _estimate_pause_cost(self, costs: np.ndarray, is_unknown: np.ndarray) -> float:
        measured = costs[self._current.is_paused & ~is_unknown]
        return float(measured.mean()) if len(measured) else self._stop_share

    def _start_instances(
        self, costs: np.ndarray, is_unknown: np.ndarray, model: LossModel | None
    ) -> None:
        allowance, limit = self._compute_allowances(costs, is_unknown)
        known_keys, points = set(self._keys[0].tolist()), list[Point]()
        for point in self._initial_points if len(self.sweeps[0].stages) == 1 else []:
            key = int(self._space.compute_keys([point])[0, 0])
            if key not in known_keys and len(points) + 1 <= limit:
                known_keys.add(key)
                points.append(point)
        initial_count = len(points)
        unit_cost, reserve = 1.0, 0
        if self._can_pause:  # One full-length run must remain possible.
            unit_cost, reserve = self._estimate_pause_cost(costs, is_unknown), 1
        count = int(min((allowance - initial_count) / unit_cost, limit - initial_count - reserve))
        if count > 0:
            points += self._proposer.propose_points(count, known_keys, model)
        start = len(costs)
        self.sweeps = append_points(self.sweeps, points)
        self._record_stage(
            [
                Promotion(start + offset, 1, self._stop_steps[0], self._stop_share)
                if self._can_pause and offset >= initial_count
                else Promotion(start + offset, 1, None, 1.0)
                for offset in range(len(points))
            ]
        )

    def _promote_instances(
        self, costs: np.ndarray, is_unknown: np.ndarray, order: np.ndarray, incumbents: list[int]
    ) -> None:
        """Promote all `incumbents` or nothing, and then those in `order` that the stage affords."""
        allowance, limit = self._compute_allowances(costs, is_unknown)
        current, stage_count = self._current, len(self.sweeps[0].stages)
        run_count = self._schedule[stage_count - 1].run_count
        # What a paused run has spent counts toward its full length, unless it starts over.
        is_credited = self._resumes | (costs >= 1)
        credits = np.where(current.is_paused, costs * is_credited, current.run_counts)
        if current.is_paused.all():  # Some instance must finish, or none can win.
            allowance = max(allowance, min(limit, 1))
        elif run_count > 1:
            order = order[np.argsort(current.is_paused[order], kind="stable")]
        promotions = []
        if not np.isin(incumbents, order).all():  # One is still running at the rung below.
            order, incumbents = order[:0], []
        for index in dict.fromkeys([*incumbents, *order.tolist()]):
            if current.run_counts[index] >= run_count and not current.is_paused[index]:
                continue
            extra_cost = run_count - credits[index]
            allowance -= extra_cost
            if allowance < 0 < extra_cost:
                break
            promotions.append(Promotion(index, run_count, None, float(costs[index] + extra_cost)))
        self._record_stage(promotions if len(promotions) >= len(incumbents) else [])

    def _distribute_remainder(self, costs: np.ndarray) -> None:
        """Give every finalist as many further runs as the budget has left, as in a small space."""
        current = self._current
        top = int(current.run_counts.max(initial=0))
        finalists = np.flatnonzero((current.run_counts == top) & ~current.is_paused).tolist()
        affordable = (self._budget - costs.sum() + TOLERANCE) // max(len(finalists), 1)
        count = min(int(affordable), self._max_run_count - top)
        self._record_stage(
            [
                Promotion(index, top + count, None, float(costs[index] + count))
                for index in (finalists if count > 0 else [])
            ]
        )

    def _record_stage(self, promotions: list[Promotion]) -> None:
        """Append `promotions`, which have the first task's stop step, to each task's stages."""
        sweeps = []
        for task_index, sweep in enumerate(self.sweeps):
            stage = [
                item._replace(stop_step=self._stop_steps[task_index]) if item.stop_step else item
                for item in promotions
            ]
            sweeps.append(sweep.model_copy(update={"stages": [*sweep.stages, stage]}))
        self.sweeps = sweeps
        self._refresh_state()

    def _refresh_state(self) -> None:
        stage_count = len(self.sweeps[0].stages)
        self._keys, self._current = get_instance_keys(self.sweeps), self._get_instances(stage_count)
