"""Everything but the rule and its parameters that determines a TD run's result.

A transition is a (state, action, next state), and a trajectory is an array of transition indices.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from ray_experiments.envs.prediction.exact import error
from ray_experiments.envs.prediction.model import SolvedTask
from ray_experiments.errors import InputError

CURVE_POINTS = 500


class TransitionTable:
    """Every (state, action, next state) that the behaviour can produce, in sorted order.

    Attributes:
        state, action, next_state: One entry for each transition.
        cumulative: The cumulative probability within the transitions of each state.
        state_offsets: The index of each state's first transition, and lastly the total count.
    """

    def __init__(self, task: SolvedTask) -> None:
        probabilities = task.behaviour[:, :, None] * task.transitions
        self._shape = probabilities.shape
        self._flat = np.flatnonzero(probabilities)
        self.state, self.action, self.next_state = np.unravel_index(self._flat, self._shape)
        by_state = probabilities.reshape(len(probabilities), -1)
        self.cumulative = by_state.cumsum(axis=1).ravel()[self._flat]
        self.state_offsets = np.searchsorted(self.state, np.arange(len(probabilities) + 1))

    def __len__(self) -> int:
        return len(self._flat)

    def encode_trajectories(self, states: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """Convert `states`, (runs, steps + 1), and `actions`, (runs, steps), to transitions."""
        if actions.ndim != 2 or states.shape != (len(actions), actions.shape[1] + 1):
            raise InputError(
                "states must be (runs, steps + 1) and actions (runs, steps), "
                f"not {states.shape} and {actions.shape}"
            )
        states = _to_indices("state", states, count=self._shape[0])
        actions = _to_indices("action", actions, count=self._shape[1])
        flat = np.ravel_multi_index((states[:, :-1], actions, states[:, 1:]), self._shape)
        indices = np.searchsorted(self._flat, flat).clip(max=len(self) - 1)
        impossible = self._flat[indices] != flat
        if impossible.any():
            run, step = np.argwhere(impossible)[0]
            raise InputError(
                f"run {run}, step {step}: the behaviour cannot go from state {states[run, step]} "
                f"by action {actions[run, step]} to state {states[run, step + 1]}"
            )
        return indices.astype(np.uint32)


def _to_indices(name: str, logged: np.ndarray, count: int) -> np.ndarray:
    is_invalid = ~np.isin(logged, np.arange(count))
    if is_invalid.any():
        run, step = np.argwhere(is_invalid)[0]
        raise InputError(
            f"run {run}, step {step}: {name} {logged[run, step]} is not an integer "
            f"from 0 to {count - 1}"
        )
    return logged.astype(np.intp)


@dataclass(frozen=True, eq=False)
class Problem:
    """A task, and how it is run and scored.

    Attributes:
        steps, seed, metric: As the study keys of those names.
        logged: Supplied trajectories, as transition indices: (runs, steps or more).
    """

    task: SolvedTask
    steps: int
    seed: int = 0
    metric: str = "rmsve"
    logged: np.ndarray | None = None

    @cached_property
    def transition_table(self) -> TransitionTable:
        return TransitionTable(self.task)

    @property
    def final_steps(self) -> int:
        """The number of last steps that the `final` score averages."""
        return self.steps // 100 + 1

    def get_trajectory(self, run: int, fresh: bool = False) -> np.ndarray:
        """Return the transition indices of `run`, or of that rerun if `fresh`.

        A sampled trajectory is a prefix of any longer one with the same seed and run.
        """
        if self.logged is not None:
            return self.logged[run, : self.steps]
        start, table = self.task.start, self.transition_table
        draws = np.random.default_rng([self.seed, fresh, run, 0]).random(self.steps + 1)
        starts = np.flatnonzero(start)
        state = starts[np.searchsorted(start[starts].cumsum()[:-1], draws[0], side="right")]
        sample = _compile_sampler()
        return sample(state, draws[1:], table.cumulative, table.state_offsets, table.next_state)

    def compute_initial_error(self, run_count: int) -> float:
        """Return the error before any learning, averaged over the first `run_count` runs."""
        task = self.task
        # With zero weights, the value error is the same whatever the features are.
        uses_features = self.metric != "rmsve" or task.initial_weights.any()
        varies = task.has_per_run_features and uses_features
        features = (task.run_features(self.seed, run) for run in range(run_count if varies else 1))
        errors = [error(task, X, task.initial_weights, self.metric) for X in features]
        return float(np.mean(errors))


def get_curve_stride(steps: int) -> int:
    """Return the stride at which a curve of `steps` steps has at most CURVE_POINTS points."""
    return math.ceil(steps / CURVE_POINTS)


def get_curve_steps(steps: int) -> np.ndarray:
    """Return the step of each point of a stored curve, followed by `steps`."""
    return np.append(np.arange(0, steps, get_curve_stride(steps)), steps)


def get_snapshot_indices(steps: int) -> list[int]:
    """Return the indices into `get_curve_steps` at which a winner's weights are stored."""
    points = len(get_curve_steps(steps)) - 1
    return [*sorted({int(points * fraction) for fraction in (0, 0.01, 0.03, 0.1, 0.3)}), -1]


@cache
def _compile_sampler() -> Callable[..., np.ndarray]:
    from ray_experiments.jit import njit  # Numba is slow to import.

    return njit(_sample_transitions)


def _sample_transitions(
    state: int,
    draws: np.ndarray,
    cumulative: np.ndarray,
    state_offsets: np.ndarray,
    next_state: np.ndarray,
) -> np.ndarray:
    trajectory = np.empty(len(draws), np.uint32)
    for step, draw in enumerate(draws):
        # Bisect for the state's first transition whose cumulative probability exceeds the draw.
        low, high = state_offsets[state], state_offsets[state + 1] - 1
        while low < high:
            middle = (low + high) // 2
            if cumulative[middle] <= draw:
                low = middle + 1
            else:
                high = middle
        trajectory[step] = low
        state = next_state[low]
    return trajectory
