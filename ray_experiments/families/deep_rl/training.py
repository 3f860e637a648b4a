"""The interface between the deep-RL worker and an algorithm: the trainer, its run and its log."""

import itertools
import math
from array import array
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

import numpy as np

from ray_experiments.algos.common.batch_size import limit_batch_size
from ray_experiments.core.row_scores import compute_row_scores
from ray_experiments.core.setting import Arrays
from ray_experiments.families.environments.config import DEFAULT_SCORE, ControlInputs
from ray_experiments.families.environments.evaluation import EVAL_RETURN

if TYPE_CHECKING:
    from ray_experiments.algos.common.policy import Policy
    from ray_experiments.envs.control.catalog import EnvInfo
    from ray_experiments.envs.control.factory import EnvDefinition

type SampleFunction = Callable[[Sequence[Any]], list[Any]]

RETURN_COLUMN = "AverageReturn"


def get_metric_column(metric: str) -> str:
    """Return the log column of the metric that a study's `score` names."""
    return RETURN_COLUMN if metric == DEFAULT_SCORE else metric


class Trainer(Protocol):
    """Trains one run, an iteration at a time."""

    def train_iteration(self) -> tuple[dict[str, float], bool]:
        """Sample and update once. Return the columns for `IterationLog.add_row`, and `diverged`."""

    def get_policy(self) -> Policy:
        """Return the current policy."""

    def get_state(self) -> Arrays:
        """Return the state needed to resume bit for bit, or {} if the run must start over."""


@runtime_checkable
class SupportsPartialIterations(Protocol):
    """A trainer that can stop between two rows of its log, without a change to its numbers."""

    @property
    def next_row_step(self) -> int:
        """The step at which the next `train_iteration` ends."""

    def train_until(self, step: int) -> None:
        """Train to `step`, unless it is past that. `get_policy` and `get_state` may follow."""


@dataclass(frozen=True)
class TrainingRun:
    """The run that a trainer is created for.

    Attributes:
        parameters: The instance's parameters. Those marked ADDED_LATER may be missing.
        seed: An integer of up to 64 bits, for `numpy.random.SeedSequence`.
        env_definition: How to create the environment.
        env: The environment's description, such as its spaces.
        actor_count: The number of rollout actors. With 0, sampling is in the worker's process.
        checkpoint: Includes the arrays of `Trainer.get_state`, if the run is being resumed.
        log: The completed iterations.
        resources: Closed when the run ends.
        start_samplers: `start_samplers(create_sampler, *arguments)` returns a function from a list
            of requests to their responses. `create_sampler(env_definition, *arguments)` must return
            an object with `sample(request)` and `close()`. Each rollout actor has one sampler and
            takes at most one request per call. Without actors, one sampler serves all requests.
    """

    inputs: ControlInputs
    parameters: dict[str, Any]
    seed: int
    env_definition: EnvDefinition
    env: EnvInfo
    actor_count: int
    checkpoint: Arrays | None
    log: IterationLog
    resources: ExitStack
    start_samplers: Callable[..., SampleFunction]

    def get_next_batch_size(self, batch_size: int) -> int:
        """Return `batch_size`, or the remaining steps if that would far exceed `total_steps`."""
        steps_done = int(self.log.get_last("TimestepsSoFar"))
        return limit_batch_size(batch_size, steps_done, self.inputs.total_steps)


def merge_evaluations(log: Arrays, steps: np.ndarray, returns: np.ndarray) -> Arrays:
    """Return the iterations' `log` with the column `eval_return`, which is `returns` at `steps`.

    An evaluation between two iterations' ends gets a row of its own. That has its step, the number
    of the iteration in progress, an interpolated `Time`, and NaN in the other columns.
    """
    row_steps = log["TimestepsSoFar"]
    extra_steps = np.setdiff1d(steps, row_steps)
    indices = np.searchsorted(row_steps, extra_steps)
    extra_columns = {
        "TimestepsSoFar": extra_steps,
        "Iteration": indices,
        "Time": np.interp(extra_steps, np.r_[0, row_steps], np.r_[0, log["Time"]]),
    }
    merged = {
        name: np.insert(np.asarray(column, float), indices, extra_columns.get(name, np.nan))
        for name, column in log.items()
    }
    merged[EVAL_RETURN] = np.full(len(merged["Time"]), np.nan)
    merged[EVAL_RETURN][np.searchsorted(merged["TimestepsSoFar"], steps)] = returns
    return merged


def find_iteration_rows(log: Mapping[str, np.ndarray]) -> np.ndarray:
    """Return whether each row of `log` is an iteration's, and not only an evaluation's."""
    return ~np.isnan(log["TimestepsThisBatch"])


class IterationLog:
    """A run's log, with one row per iteration. Adding a row and scoring take constant time.

    Args:
        names: The column names, without `eval_return`.
        stored: A value of `to_arrays` to resume from.

    Attributes:
        evaluation_steps: The step of each evaluation so far.
    """

    def __init__(
        self, inputs: ControlInputs, names: Sequence[str], stored: Arrays | None = None
    ) -> None:
        self._inputs, self._names = inputs, names
        self._columns = {name: array("d") for name in (*names, EVAL_RETURN)}
        self._sums: dict[str, array[float]] = {}  # Item n is the sum of n non-NaN values.
        self.evaluation_steps: list[int] = []
        if stored:
            is_iteration = find_iteration_rows(stored)
            for name in names:
                self._columns[name].extend(stored[name][is_iteration])
        if stored and inputs.evaluation:
            for row in np.flatnonzero(~np.isnan(stored[EVAL_RETURN])):
                self.add_evaluation(int(stored["TimestepsSoFar"][row]), stored[EVAL_RETURN][row])

    def __len__(self) -> int:
        return len(self._columns["Time"])

    def get_last(self, name: str) -> float:
        """Return the latest value of the column `name`, or 0 if there are no rows."""
        return self._columns[name][-1] if len(self) else 0

    def add_row(self, columns: dict[str, float], seconds: float) -> dict[str, float]:
        """Add `Time`, `Iteration` and `TimestepsSoFar` to `columns`. Append and return the row."""
        row = columns | {
            "Time": self.get_last("Time") + seconds,
            "Iteration": len(self),
            "TimestepsSoFar": int(self.get_last("TimestepsSoFar") + columns["TimestepsThisBatch"]),
        }
        for name in self._names:
            self._append_value(name, row[name])
        return row

    def add_evaluation(self, step: int, eval_return: float) -> None:
        self.evaluation_steps.append(step)
        self._append_value(EVAL_RETURN, eval_return)

    def get_latest_values(self) -> dict[str, float]:
        """Return each column's latest value, or NaN if it has none."""
        names = self._columns if self._inputs.evaluation else self._names
        return {name: (self._columns[name] or [math.nan])[-1] for name in names}

    @property
    def progress(self) -> float:
        """The completed fraction of the run's `iterations` or `total_steps`, from 0 to 1."""
        if self._inputs.iterations:
            return len(self) / self._inputs.iterations
        return min(1.0, self.get_last("TimestepsSoFar") / (self._inputs.total_steps or 1))

    def compute_scores(self, metric: str = DEFAULT_SCORE) -> dict[str, float]:
        """Return `auc`, the mean of `metric` so far, and `final`, that of its last tenth.

        Rows in which it is NaN, such as those before the first episode ended, are excluded.
        """
        name = get_metric_column(metric)
        if self.progress == 1:  # The stored scores use NumPy's pairwise sum, which rounds less.
            auc, final = compute_row_scores(self._get_logged_values(name))
            return {"auc": auc, "final": final}
        if name not in self._sums:
            values = self._get_logged_values(name).tolist()
            self._sums[name] = array("d", itertools.accumulate(values, initial=0.0))
        sums = self._sums[name]
        if (count := len(sums) - 1) == 0:
            return {"auc": math.nan, "final": math.nan}
        tenth = math.ceil(count / 10)
        return {"auc": sums[-1] / count, "final": (sums[-1] - sums[-1 - tenth]) / tenth}

    def to_arrays(self) -> Arrays:
        log = {name: np.array(self._columns[name]) for name in self._names}
        if self._inputs.evaluation is None:
            return log
        returns = np.array(self._columns[EVAL_RETURN])
        return merge_evaluations(log, np.array(self.evaluation_steps), returns)

    def _append_value(self, name: str, value: float) -> None:
        self._columns[name].append(value)
        if name in self._sums and not math.isnan(value):
            self._sums[name].append(self._sums[name][-1] + value)

    def _get_logged_values(self, name: str) -> np.ndarray:
        values = np.array(self._columns[name])
        return values[~np.isnan(values)]
