"""A family's read access to stored results, and the records that it derives from them."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from ray_experiments.core.plan import Plan
from ray_experiments.core.setting import Arrays, Instance, Measure, Setting

# Given the names of the arrays in one stored file, it returns those to read.
type NameSelector = Callable[[list[str]], Iterable[str]]


class RunRange(NamedTuple):
    """The read-only arrays of one instance, from consecutive runs that were computed together."""

    instance: int
    runs: range
    arrays: Arrays


class RunScores(NamedTuple):
    """A run's scores. `end_share` is as in `Outcome.own_horizon`, or NaN if that does not apply."""

    auc: float
    final: float
    end_share: float = math.nan

    @staticmethod
    def from_values(
        measure: Measure, auc: float, final: float, end_share: float = math.nan
    ) -> RunScores:
        """Return these values, or the worst scores of `measure` unless both scores are finite."""
        if math.isfinite(auc) and math.isfinite(final):
            return RunScores(auc, final, end_share)
        return RunScores(measure.worst_score, measure.worst_score)


class RungResult(NamedTuple):
    """A run's scores at a step rung, and the step of the log row at which it pauses or ends."""

    auc: float
    final: float
    step: float


class StoredStudy(Protocol):
    """A study's stored results. `Results` implements this."""

    @property
    def plan(self) -> Plan: ...

    @property
    def planned(self) -> Mapping[int, tuple[Setting, Instance]]:
        """Each of the plan's instances with its setting, by the instance's key."""

    def scores(self, chosen: Sequence[int], fresh: bool = False) -> np.ndarray:
        """Return `auc` and `final` as (2, instances, runs), with NaN for missing runs."""

    def read_run_ranges(
        self, keys: Sequence[int], fresh: bool = False, select_names: NameSelector = list
    ) -> list[RunRange]:
        """Return the stored arrays of `keys`, unordered. They may include other studies' runs."""

    def data(self, setting: Setting) -> Arrays:
        """Return the arrays that `setting.data` names."""


class MeanCurve(NamedTuple):
    """An instance's learning curve: the mean over its runs at each `x`, and the standard error."""

    x: np.ndarray
    mean: np.ndarray
    stderr: np.ndarray


class LogColumns(NamedTuple):
    """The names of the log columns that have a role in figures and reports.

    Attributes:
        score: The column from which the scores are computed.
        steps: The increasing x column. It counts environment steps if those are known.
        iteration: The column that counts iterations, if the study sets its length in iterations.
        seconds: The column of elapsed time, if there is one.
        evaluation: The column of evaluation returns, if the study has `evaluation`.
    """

    score: str
    steps: str = "step"
    iteration: str | None = None
    seconds: str | None = None
    evaluation: str | None = None


class GoalAttainment(NamedTuple):
    """Which runs reached a goal, and how consistently they then met it.

    Attributes:
        reached: Whether each run reached it, as (instances, runs).
        stayed: For each instance, the fraction of its runs' log rows that meet the goal,
            from the first such row on. None if runs have no logs.
    """

    reached: np.ndarray
    stayed: np.ndarray | None = None


class Video(NamedTuple):
    """Frames of (height, width, 3) bytes, which are rendered lazily.

    Attributes:
        rewards: For an episode, its rewards. The list fills as the frames are rendered.
    """

    frames: Iterator[np.ndarray]
    fps: float
    rewards: list[float] | None = None
