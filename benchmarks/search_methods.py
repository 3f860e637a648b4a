"""rlsweep's search and its rivals, each run in this process on a `Problem`.

Every method maximizes the last checkpoint of a run, and is charged for the checkpoints it reads.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np
import optuna

from ray_experiments.core.axes import Range
from ray_experiments.core.plan import Plan, Sweep
from ray_experiments.core.schema import SearchConfig
from ray_experiments.core.setting import Measure, Setting
from ray_experiments.search.budget import BudgetSearch
from ray_experiments.search.objective import PauseSupport, Rung

CHECKPOINT_COUNT = 10
MAX_RUNS = 5  # of one instance in rlsweep's search
GRACE_CHECKPOINTS = 3  # The rivals prune no earlier, as in RL Zoo. Pruning earlier does worse.
STARTUP_TRIALS = 10  # of TPE and the median pruner, as in RL Zoo
RIVAL_STREAM = 1  # It keeps the points independent of a problem that has the same seed.

type Vector = tuple[float, ...]


class Problem(Protocol):
    """Learning curves over the unit cube. Each search gets its own instance."""

    axis_count: int

    def iterate_curve(self, vector: Vector, run: int) -> Iterator[float]:
        """Yield the return at each checkpoint of the search's seed number `run`."""

    def score_winner(self, vector: Vector) -> float:
        """Return the mean final return on seeds that no search has seen."""


class CurveObjective:
    """The `Objective` of one task, which computes a run when the search first reads it."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self.vectors: dict[int, Vector] = {}  # by instance key
        self._curves: dict[tuple[int, int], tuple[list[float], Iterator[float]]] = {}

    def read_curve(self, key: int, run: int, stop_step: int | None) -> list[float]:
        if (key, run) not in self._curves:
            self._curves[key, run] = [], self._problem.iterate_curve(self.vectors[key], run)
        values, remaining = self._curves[key, run]
        values += itertools.islice(remaining, max(0, (stop_step or CHECKPOINT_COUNT) - len(values)))
        return values[:stop_step]

    def count_checkpoints(self) -> int:
        return sum(len(values) for values, _ in self._curves.values())

    def estimate_losses(
        self, keys: np.ndarray, run_counts: np.ndarray, stop_steps: tuple[int | None, ...] = ()
    ) -> np.ndarray:
        [stop_step], losses = stop_steps or [None], []
        for key, run_count in zip(keys[0].tolist(), run_counts.tolist(), strict=True):
            curves = np.array([self.read_curve(key, run, stop_step) for run in range(run_count)])
            losses.append(-(curves.mean() + curves[:, -1].mean()) / 2)
        return np.array([losses])

    def find_failed_runs(self, keys: np.ndarray, rung: Rung) -> np.ndarray:
        return np.zeros((*keys.shape, rung.run_count), bool)

    def get_pause_support(self, setting: Setting) -> PauseSupport:
        return PauseSupport(CHECKPOINT_COUNT, 1, resumes=True)

    def read_pause_costs(self, keys: np.ndarray, rung: Rung) -> np.ndarray:
        return np.full(keys.shape, rung.stop_steps[0] / CHECKPOINT_COUNT)


def run_rlsweep(problem: Problem, budget: int, seed: int, **search_keys: Any) -> Vector:
    """Return the winner of `search: {budget: ...}` with `select: final`."""
    grid = {f"x{axis}": Range(low=0.0, high=1.0, log=False) for axis in range(problem.axis_count)}
    setting = Setting(
        key="benchmark",
        kind="benchmark",
        algorithm="benchmark",
        inputs={"seed": seed, "version": 1},
        measure=Measure(name="return", higher_is_better=True),
        task="benchmark",
    )
    sweep = Sweep(setting=setting, grids=[grid], points=[], stages=[[]])
    config = SearchConfig(budget=budget, **search_keys)
    plan = Plan(name="benchmark", runs=MAX_RUNS, sweeps=[sweep], search=config, race=True)
    objective = CurveObjective(problem)
    search = BudgetSearch(plan, [sweep], objective, [])
    while search.advance(objective, frozenset()):
        instances = search.sweeps[0].list_instances()
        objective.vectors = {item.key: tuple(item.parameters.values()) for item in instances}
    finals, final_count = {}, plan.count_final_runs(search.sweeps[0])
    for index, run_count, stop_step, _ in itertools.chain(*search.sweeps[0].stages):
        key = instances[index].key
        curves = [objective.read_curve(key, run, stop_step) for run in range(run_count)]
        if run_count == final_count and stop_step is None:
            finals[key] = np.mean([curve[-1] for curve in curves])
    assert objective.count_checkpoints() <= budget * CHECKPOINT_COUNT
    return objective.vectors[max(finals, key=finals.__getitem__)]


# A rival yields, for each trial, its point and the returns that it read.
type Trials = Iterator[tuple[Vector, list[float]]]


def iterate_random_trials(problem: Problem, seed: int) -> Trials:
    rng = np.random.default_rng([seed, RIVAL_STREAM])
    while True:
        vector = tuple(rng.random(problem.axis_count).tolist())
        yield vector, list(problem.iterate_curve(vector, 0))


def iterate_optuna_trials(problem: Problem, seed: int) -> Trials:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(
        direction="maximize",
        sampler=optuna.samplers.TPESampler(n_startup_trials=STARTUP_TRIALS, seed=seed),
        pruner=optuna.pruners.MedianPruner(STARTUP_TRIALS, n_warmup_steps=GRACE_CHECKPOINTS),
    )
    while True:
        trial, values = study.ask(), []
        vector = tuple(trial.suggest_float(f"x{axis}", 0, 1) for axis in range(problem.axis_count))
        for step, value in enumerate(problem.iterate_curve(vector, 0), 1):
            values.append(value)
            trial.report(value, step)
            if step < CHECKPOINT_COUNT and trial.should_prune():
                study.tell(trial, state=optuna.trial.TrialState.PRUNED)
                break
        else:
            study.tell(trial, values[-1])
        yield vector, values


def iterate_asha_trials(problem: Problem, seed: int) -> Trials:
    from ray.tune.schedulers import ASHAScheduler

    class Trial:
        """What the scheduler reads of a Tune trial."""

        def __init__(self, index: int) -> None:
            self.trial_id = str(index)

    scheduler = ASHAScheduler(
        "step", "return", "max", CHECKPOINT_COUNT, GRACE_CHECKPOINTS, reduction_factor=3
    )
    rng = np.random.default_rng([seed, RIVAL_STREAM])
    for trial in map(Trial, itertools.count()):
        vector, values = tuple(rng.random(problem.axis_count).tolist()), []
        scheduler.on_trial_add(None, trial)
        for step, value in enumerate(problem.iterate_curve(vector, 0), 1):
            values.append(value)
            result = {"step": step, "return": value}
            # Its last rung, at 90% of a run, would save almost nothing.
            is_stopped = scheduler.on_trial_result(None, trial, result) == scheduler.STOP
            if is_stopped and step < CHECKPOINT_COUNT - 1:
                break
        yield vector, values


def find_winners(trials: Trials, budgets: Sequence[int]) -> list[Vector]:
    """Return the best complete trial within each of the increasing `budgets`."""
    winners, spent, best = [], 0, (-np.inf, ())
    for vector, values in trials:
        spent += len(values)
        while spent > budgets[len(winners)] * CHECKPOINT_COUNT:
            winners.append(best[1])
            if len(winners) == len(budgets):
                return winners
        if len(values) == CHECKPOINT_COUNT and values[-1] > best[0]:
            best = values[-1], vector
    raise AssertionError("a rival ran out of trials")


RIVALS: dict[str, Callable[[Problem, int], Trials]] = {
    "Random search": iterate_random_trials,
    "Optuna's TPE and median pruner": iterate_optuna_trials,
    "Ray Tune's ASHA": iterate_asha_trials,
}
