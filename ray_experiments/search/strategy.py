"""The interface through which the planner runs one algorithm's grid, race or search."""

from abc import ABC, abstractmethod
from collections.abc import Sequence, Set
from typing import NamedTuple

import numpy as np

from ray_experiments.core.plan import Plan, Sweep
from ray_experiments.core.schema import find_canonical_name
from ray_experiments.core.space import Point
from ray_experiments.errors import prefix_input_errors
from ray_experiments.search.objective import Objective, PauseSupport
from ray_experiments.search.space import SearchSpace, project_point

STOP_SHARE = 0.3  # of a run's steps. Much earlier scores favor instances that only start fast.
MAX_STOP_SHARE = 0.6  # A later pause saves too little.


class Allocation(NamedTuple):
    """The compute that each of an algorithm's instances has been given.

    Attributes:
        run_counts: As (instances,), in the order of `Sweep.list_instances`.
        stop_steps: As (tasks, instances), with infinity for full-length runs.
    """

    run_counts: np.ndarray
    stop_steps: np.ndarray


class Strategy(ABC):
    """Decides which instances of one algorithm run, and for how long.

    The final allocation must not depend on when `advance` is called, or on the order in which
    runs end.

    Attributes:
        sweeps: The algorithm's sweep for each task, with the points chosen so far. The list is
            replaced whenever they change.
    """

    sweeps: list[Sweep]

    @property
    @abstractmethod
    def is_finished(self) -> bool:
        """Whether `advance` will allocate nothing more."""

    @abstractmethod
    def get_allocation(self) -> Allocation:
        """Return all that has been allocated. Allocations only grow."""

    @abstractmethod
    def advance(self, objective: Objective, pending_keys: Set[int]) -> bool:
        """Make the next decision that the ended runs determine. Return False if there is none.

        Args:
            pending_keys: The instances that have an allocated run which is queued or running.
        """

    @abstractmethod
    def estimate_remaining_cost(self) -> float:
        """Return the compute on each task that is not yet allocated, in full-length runs."""

    @abstractmethod
    def allocate_placeholders(self) -> None:
        """Finish without results, with instances that cost about as much as the real ones."""


def choose_stop_steps(supports: Sequence[PauseSupport | None], plan: Plan) -> tuple[int, ...]:
    """Return the step rung on each task, or nothing if a search with a budget pauses no run."""
    assert plan.search is not None
    stop_steps = []
    for support in supports:
        if support is None or plan.search.early_stopping is False:
            return ()
        default = max(round(STOP_SHARE * support.total_steps), support.min_stop_step)
        [stop_step] = plan.race_steps or [default]
        if stop_step >= support.total_steps * (1 if plan.race_steps else MAX_STOP_SHARE):
            return ()
        stop_steps.append(stop_step)
    return tuple(stop_steps)


def compute_recorded_allocation(sweeps: Sequence[Sweep]) -> Allocation:
    """Return the allocation in `Sweep.stages`."""
    run_counts = np.zeros(len(sweeps[0].points or []), int)
    stop_steps = np.full((len(sweeps), len(run_counts)), np.inf)
    for task_steps, sweep in zip(stop_steps, sweeps, strict=True):
        for index, run_count, stop_step, _ in (item for stage in sweep.stages for item in stage):
            run_counts[index], task_steps[index] = run_count, stop_step or np.inf
    return Allocation(run_counts, stop_steps)


def count_inherited_points(sweep: Sweep) -> int:
    """Return how many of the leading points were stored before the search began."""
    return sweep.stages[0][-1].point_index + 1 if sweep.stages and sweep.stages[0] else 0


def append_points(sweeps: Sequence[Sweep], points: Sequence[Point]) -> list[Sweep]:
    """Return copies of one algorithm's `sweeps`, with `points` added on every task."""
    return [
        sweep.append_points([project_point(point, sweep) for point in points]) for sweep in sweeps
    ]


def complete_initial_points(plan: Plan) -> dict[str, list[Point]]:
    """Return each algorithm's points for `search.initial`, or raise an InputError.

    An entry applies to each algorithm that has all of its parameters, and there must be one.
    """
    grouped = plan.group_sweeps_by_algorithm()
    spaces = {algorithm: SearchSpace(sweeps) for algorithm, sweeps in grouped.items()}
    points: dict[str, list[Point]] = {algorithm: [] for algorithm in spaces}
    for index, entry in enumerate(plan.search.initial if plan.search else []):
        algorithms = [
            algorithm
            for algorithm, space in spaces.items()
            if all(find_canonical_name(name, space.axes) for name in entry)
        ]
        for algorithm in algorithms or spaces:
            with prefix_input_errors(f"search.initial[{index}], for {algorithm}"):
                points[algorithm].append(spaces[algorithm].complete_point(entry))
    return points
