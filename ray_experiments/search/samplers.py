"""Samplers choose an algorithm's instances, one round at a time. A grid needs no sampler."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from ray_experiments.core.axes import Leaf, Range, compute_quantile, round_to_range
from ray_experiments.core.plan import Plan
from ray_experiments.core.space import Point
from ray_experiments.search.objective import Objective, Rung
from ray_experiments.search.space import SearchSpace, compute_mean_ranks, get_instance_keys

TPE_ROUND_SIZE = 8  # the points that are sampled before the next scores are read
TPE_STARTUP_POINTS = 3 * TPE_ROUND_SIZE  # random points, before a model is fitted
PROBE_POINT_COUNT = 2 * TPE_ROUND_SIZE  # A search stops if every run of these first points fails.
MIN_FAILURES_TO_STOP = 8  # Likewise for a search with a budget, whose first stage varies in size.
MAX_INVALID_TRIALS = 100  # in a row, before a random valid point is taken instead


class Sampler(ABC):
    """Chooses the points of one algorithm's search. A subclass implements `sample_round`.

    A sampler keeps its state in memory only. Given the same objective values, a new sampler must
    return the same points, since that is how a search resumes.

    Args:
        space: The algorithm's parameters.
        sample_count: The total number of points to sample.
        initial_points: The first of those points.
    """

    def __init__(
        self, space: SearchSpace, sample_count: int, initial_points: Sequence[Point] = ()
    ) -> None:
        self.space, self.sample_count, self.initial_points = space, sample_count, initial_points

    @abstractmethod
    def sample_round(self, objective: Objective, rung: Rung) -> list[Point]:
        """Return the next round's points, or none to end the search.

        It is called after all earlier points have been attempted at `rung`, and never again after
        it has returned no points.
        """


class RandomSampler(Sampler):
    """Samples every axis uniformly on its scale."""

    _point_count = 0

    def sample_round(self, objective: Objective, rung: Rung) -> list[Point]:
        start, stop = self._point_count, self.sample_count
        points = [*self.initial_points, *self.space.draw_points(stop - len(self.initial_points))]
        if start:
            if objective.find_failed_runs(self.space.compute_keys(points[:start]), rung).all():
                return []
        # A probe round leaves CPUs idle, which is worthwhile only for code that may be broken.
        elif self.space.sweeps[0].setting.runs_user_code:
            stop = min(stop, PROBE_POINT_COUNT)
        self._point_count = stop
        return points[start:stop]


class TpeSampler(Sampler):
    """Optuna's tree-structured Parzen estimator. On several tasks it minimizes the mean rank."""

    def __init__(
        self, space: SearchSpace, sample_count: int, initial_points: Sequence[Point] = ()
    ) -> None:
        import optuna

        super().__init__(space, sample_count, initial_points)
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        seed = int(np.random.SeedSequence(space.entropy).generate_state(1)[0])
        sampler = optuna.samplers.TPESampler(n_startup_trials=TPE_STARTUP_POINTS, seed=seed)
        self._study = optuna.create_study(sampler=sampler, direction="minimize")
        self._pending_trials: list[optuna.Trial] = []
        self._keys = np.empty((len(space.sweeps), 0), np.int64)  # (tasks, points)
        self._values = np.empty(0)  # of the completed trials

    def sample_round(self, objective: Objective, rung: Rung) -> list[Point]:
        if self._pending_trials and not self._complete_trials(objective, rung):
            return []
        start = self._keys.shape[1]
        indices = range(start, min(start + TPE_ROUND_SIZE, self.sample_count))
        self._pending_trials = []
        points = [self._ask_point(index) for index in indices]
        self._keys = np.hstack([self._keys, self.space.compute_keys(points)])
        return points

    def _ask_point(self, index: int) -> Point:
        """Return the search's point number `index`, and add its trial to the pending ones."""
        from optuna.trial import TrialState

        for _ in range(MAX_INVALID_TRIALS if index >= len(self.initial_points) else 0):
            trial = self._study.ask()
            if (point := self.space.build_point(partial(_suggest_value, trial))) is not None:
                self._pending_trials.append(trial)
                return point
            self._study.tell(trial, state=TrialState.FAIL)
        point = [*self.initial_points, *self.space.draw_points(index + 1)][index]
        vector = self.space.encode_point(point)
        assert vector is not None
        fractions = zip(self.space.free_axes.items(), vector.tolist(), strict=True)
        self._study.enqueue_trial(
            {
                name: _to_optuna_value(axis, fraction)
                for (name, axis), fraction in fractions
                if not np.isnan(fraction)
            }
        )
        self._pending_trials.append(trial := self._study.ask())
        self.space.build_point(partial(_suggest_value, trial))
        return point

    def _complete_trials(self, objective: Objective, rung: Rung) -> bool:
        """Give Optuna the pending trials' values, and return whether the search can continue."""
        keys, trials = self._keys, self._pending_trials
        losses = objective.compute_losses(keys, rung, self._find_failed_points(objective, rung))
        if losses is None:  # A run is missing. The next command continues from here.
            return False
        is_probe_complete = keys.shape[1] == PROBE_POINT_COUNT
        if is_probe_complete and objective.find_failed_runs(keys, rung).all():
            return False
        values = losses[0] if len(losses) == 1 else compute_mean_ranks(losses)
        for trial, value in zip(trials, values[-len(trials) :], strict=True):
            self._study.tell(trial, float(value))
        if not np.array_equal(self._values, values[: len(self._values)]):  # New points shift ranks.
            self._study = _replace_values(self._study, values.tolist())
        self._values = values
        return True

    def _find_failed_points(self, objective: Objective, rung: Rung) -> np.ndarray:
        """Return whether each point counts as a failure, as (tasks, points).

        A point stays a failure after a successful retry. Otherwise the replayed search would sample
        other points from there on, and abandon those that are stored. Attempts in which every run
        of the probe points failed do not count, since the search stopped without using them.
        """
        attempts = objective.count_failed_attempts(self._keys, rung)
        is_probe = np.isin(self._keys, self._keys[:, :PROBE_POINT_COUNT])
        attempts[is_probe] -= attempts[is_probe].min()
        return (attempts > 0).any(axis=2)


SAMPLERS: dict[str, type[Sampler]] = {"random": RandomSampler, "optuna": TpeSampler}


def find_stopped_searches(plan: Plan, objective: Objective) -> list[tuple[str, int]]:
    """Return each algorithm whose search stopped as all its runs failed, with its point count."""
    if plan.search is None:
        return []
    stopped = []
    for algorithm, sweeps in plan.group_sweeps_by_algorithm().items():
        keys, rung = get_instance_keys(sweeps), Rung(1 if plan.race else plan.runs)
        is_cut_short = len(sweeps[0].points or []) == PROBE_POINT_COUNT < plan.search.size
        if plan.search.budget:
            is_cut_short = keys.shape[1] >= MIN_FAILURES_TO_STOP
        if is_cut_short and objective.find_failed_runs(keys, rung).all():
            stopped.append((algorithm, keys.shape[1]))
    return stopped


def _replace_values(study: Any, values: list[float]) -> Any:
    """Return a copy of an Optuna study whose trials have `values`."""
    import optuna

    revised = optuna.create_study(sampler=study.sampler, direction=study.direction)
    trials = study.get_trials(deepcopy=False, states=[optuna.trial.TrialState.COMPLETE])
    revised.add_trials(
        optuna.trial.create_trial(params=old.params, distributions=old.distributions, value=value)
        for old, value in zip(trials, values, strict=True)
    )
    return revised


def _suggest_value(trial: Any, name: str, axis: Leaf) -> Any:
    if isinstance(axis, list):  # By index, since Optuna does not accept lists as choices.
        return axis[trial.suggest_categorical(name, range(len(axis)))]
    if isinstance(axis, Range) and axis.is_plain:
        suggest = trial.suggest_int if isinstance(axis.low, int) else trial.suggest_float
        return round_to_range(axis, suggest(name, axis.low, axis.high, log=axis.log))
    return compute_quantile(axis, trial.suggest_float(name, 0, 1))


def _to_optuna_value(axis: Leaf, fraction: float) -> Any:
    """Return the value that Optuna holds when `_suggest_value` returns the one at `fraction`."""
    if isinstance(axis, list):
        return int(fraction * len(axis))
    is_plain = isinstance(axis, Range) and axis.is_plain
    return compute_quantile(axis, fraction) if is_plain else fraction
