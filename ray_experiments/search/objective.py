"""The stored results, as samplers and pruners see them."""

from typing import NamedTuple, Protocol

import numpy as np

from ray_experiments.core.setting import Setting


class Rung(NamedTuple):
    """The amount of compute at which instances are compared.

    Attributes:
        stop_steps: For each task, the step at which runs are paused, or None if they are not.
            Empty means full-length runs on every task.
    """

    run_count: int
    stop_steps: tuple[int | None, ...] = ()

    def get_stop_step(self, task_index: int) -> int | None:
        return self.stop_steps[task_index] if self.stop_steps else None


class PauseSupport(NamedTuple):
    """How the runs of a setting can be paused.

    Attributes:
        min_stop_step: The first step at which a run has a score.
        resumes: Whether a promoted run goes on from its checkpoint. If not, it starts over.
    """

    total_steps: int
    min_stop_step: int
    resumes: bool


class Objective(Protocol):
    """Reads stored scores. `results.ranking.Ranker` implements it.

    `keys` are one algorithm's instance keys, as (tasks, instances), and may repeat. What is stored
    beyond the given rung has no effect on a result.
    """

    def compute_losses(
        self, keys: np.ndarray, rung: Rung, has_failed: np.ndarray | None = None
    ) -> np.ndarray | None:
        """Return a loss for each of `keys`, or None if a run has neither finished nor failed.

        Lower is better. An instance with a failed or diverged run, or with `has_failed`, gets
        infinity. Losses are comparable only within one task and one call.
        """

    def estimate_losses(
        self, keys: np.ndarray, run_counts: np.ndarray, stop_steps: tuple[int | None, ...] = ()
    ) -> np.ndarray | None:
        """Like `compute_losses`, but with a run count for each instance, and with less noise.

        A score of only the end of a run is pooled with that of its whole curve.
        """

    def find_ended_instances(self, keys: np.ndarray, rung: Rung) -> np.ndarray:
        """Return whether all of each instance's runs have finished or failed, as (instances,)."""

    def find_failed_runs(self, keys: np.ndarray, rung: Rung) -> np.ndarray:
        """Return whether each run has failed and not succeeded since: (tasks, instances, runs)."""

    def count_failed_attempts(self, keys: np.ndarray, rung: Rung) -> np.ndarray:
        """Return how often each run has ever failed, as (tasks, instances, runs)."""

    def get_pause_support(self, setting: Setting) -> PauseSupport | None:
        """Return None if the runs of `setting` cannot be paused."""

    def read_pause_costs(self, keys: np.ndarray, rung: Rung) -> np.ndarray:
        """Return each paused first run's steps over `total_steps`, as (tasks, instances).

        A run passes its stop step if it logs no row there. A failed run has NaN.
        """
