"""A prediction task as a user defines it, in mutable arrays, and the validation of those arrays."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ray_experiments.envs.prediction.model import (
    SUBTASK_ARRAYS,
    SolvedSubtask,
    SolvedTask,
    compute_stationary_distribution,
    find_reachable,
)
from ray_experiments.errors import InputError

_TASK_ARRAYS = ("transitions", "start", "behaviour", "features", "initial_weights")

MAX_STATES = 2048
MAX_FEATURES = 2048
MAX_TRANSITIONS = 2**24  # states × actions × states
SUM_TOLERANCE = 1e-6  # Accepts probabilities that were saved as float32.


@dataclass(eq=False)
class Subtask:
    """One value function to learn.

    Attributes:
        target: The target policy, (states, actions).
        rewards: A number, (states, actions) or (states, actions, next states).
        discounts: Shaped as rewards may be. Termination is a zero discount.
        region: Booleans, (states,): where it learns and is scored. Default: everywhere.
    """

    target: Any
    rewards: Any
    discounts: Any
    region: Any = None


@dataclass(eq=False)
class Task:
    """A finite MDP with a behaviour policy, features and one or more subtasks.

    Its arrays may be edited or replaced. It is then checked and solved again when it is next used.

    Attributes:
        transitions: (states, actions, next states).
        start: The first state's distribution, (states,).
        behaviour: (states, actions).
        features: (states, features), or (states, features, runs) to give each run its own.
        subtasks: Learned at once from one trajectory, each with its own weights.
        initial_weights: (features,). Default: zeros.
        shuffle_features: Each run shuffles each state's features at random.
        defaults: Values for rule parameters that a study leaves out.
        columns: The width of the grid in which states are drawn. Negative if state 0 is at the top.
    """

    transitions: Any
    start: Any
    behaviour: Any
    features: Any
    subtasks: Sequence[Subtask]
    initial_weights: Any = None
    shuffle_features: bool = False
    defaults: Mapping[str, float] = field(default_factory=dict)
    columns: int = 0

    def __post_init__(self) -> None:
        self._solved = _solve_task(self)
        # Replace the array-like inputs with float arrays that the task owns.
        for name in _TASK_ARRAYS:
            setattr(self, name, getattr(self._solved, name).copy())
        self.subtasks = [
            Subtask(*(getattr(subtask, name).copy() for name in SUBTASK_ARRAYS))
            for subtask in self._solved.subtasks
        ]

    def solve(self) -> SolvedTask:
        """Return the solution of the current arrays. Raise an InputError if they are invalid."""
        if _is_modified(self, self._solved):
            self._solved = _solve_task(self)
        return self._solved

    @property
    def distribution(self) -> np.ndarray:
        """The behaviour's stationary distribution, (states,)."""
        return self.solve().distribution.copy()

    @property
    def true_values(self) -> list[np.ndarray]:
        """For each subtask, the target policy's value in each state of its region."""
        return [subtask.true_values.copy() for subtask in self.solve().subtasks]

    def run_features(self, seed: int, run: int, fresh: bool = False) -> np.ndarray:
        """Return one run's (states, features), or those of that rerun if `fresh`."""
        return self.solve().run_features(seed, run, fresh).copy()

    def arrays(self) -> dict[str, np.ndarray]:
        """Return copies of the input arrays by name, as in a task's .npz file."""
        return {name: array.copy() for name, array in self.solve().arrays().items()}


def _is_modified(task: Task, solved: SolvedTask) -> bool:
    if len(task.subtasks) != len(solved.subtasks) or dict(task.defaults) != solved.defaults:
        return True
    names = (*_TASK_ARRAYS, "shuffle_features", "columns")
    pairs = [(getattr(task, name), getattr(solved, name)) for name in names]
    for current, previous in zip(task.subtasks, solved.subtasks, strict=True):
        pairs += [(getattr(current, name), getattr(previous, name)) for name in SUBTASK_ARRAYS]
    return not all(np.array_equal(current, previous) for current, previous in pairs)


def _solve_task(task: Task) -> SolvedTask:
    """Validate `task`, and solve a copy of its arrays, which later edits cannot affect."""
    check_size(np.shape(task.transitions), np.shape(task.features))
    states, actions, _ = shape = np.shape(task.transitions)
    transitions = validate_probabilities("transitions", task.transitions, shape)
    start = validate_probabilities("start", task.start, (states,))
    behaviour = validate_probabilities("behaviour", task.behaviour, (states, actions))
    features = validate_numbers("features", task.features, np.shape(task.features))
    initial_weights = np.zeros(features.shape[1])
    if task.initial_weights is not None:
        initial_weights = validate_numbers(
            "initial_weights", task.initial_weights, initial_weights.shape
        )
    chain = np.einsum("sa,sat->st", behaviour, transitions)
    distribution = compute_stationary_distribution(chain, start)

    if not task.subtasks:
        raise InputError("a task needs at least one subtask")
    subtasks = []
    for index, raw in enumerate(task.subtasks):
        try:
            arrays = {
                "target": validate_probabilities("target", raw.target, (states, actions)),
                "rewards": _validate_per_transition("rewards", raw.rewards, shape),
                "discounts": _validate_per_transition("discounts", raw.discounts, shape),
                "region": _validate_region(raw.region, states),
            }
            subtask = SolvedSubtask(**arrays, transitions=transitions, distribution=distribution)
            _check_learnable(subtask, behaviour)
        except InputError as error:
            if len(task.subtasks) == 1:
                raise
            raise InputError(f"subtask {index}: {error}") from None
        subtasks.append(subtask)

    return SolvedTask(
        transitions=transitions,
        start=start,
        behaviour=behaviour,
        features=features,
        initial_weights=initial_weights,
        subtasks=subtasks,
        shuffle_features=task.shuffle_features,
        defaults=dict(task.defaults),
        columns=task.columns,
        distribution=distribution,
    )


def compute_array_digest(arrays: Mapping[str, np.ndarray]) -> str:
    """Return a digest of the names, shapes and values of `arrays`, equal on every machine."""
    hashed = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        hashed.update(f"{name}{array.shape}".encode())
        hashed.update(np.ascontiguousarray(array, dtype="<f8").data)
    return hashed.hexdigest()[:16]


def check_size(transitions: tuple[int, ...], features: tuple[int, ...]) -> None:
    """Check the shapes of `transitions` and `features`, before any value is read."""
    if len(transitions) != 3 or transitions[0] != transitions[2] or 0 in transitions:
        raise InputError(f"transitions must be (states, actions, states), not {transitions}")
    if transitions[0] > MAX_STATES or math.prod(transitions) > MAX_TRANSITIONS:
        raise InputError(
            f"transitions of shape {transitions} are past the limit of {MAX_STATES:,} states "
            f"and {MAX_TRANSITIONS:,} entries"
        )
    if len(features) not in (2, 3) or features[0] != transitions[0] or 0 in features:
        raise InputError(
            f"features must be (states, features) or (states, features, runs) with "
            f"{transitions[0]} states, not {features}"
        )
    if features[1] > MAX_FEATURES:
        raise InputError(f"{features[1]:,} features are past the limit of {MAX_FEATURES:,}")


def validate_numbers(name: str, raw_value: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Return `raw_value` as a float64 copy, if it has `shape` and is real and finite."""
    array = np.asarray(raw_value)
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name} must hold real numbers, not {array.dtype}")
    if array.shape != shape:
        raise InputError(f"{name} must have shape {shape}, not {array.shape}")
    if not np.isfinite(array).all():
        index = ", ".join(map(str, _find_first(~np.isfinite(array))))
        raise InputError(f"{name} is not finite" + (f" at index {index}" if index else ""))
    return array.astype(np.float64)


def validate_probabilities(name: str, raw_value: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Call `validate_numbers`, and require distributions along the last axis."""
    array = validate_numbers(name, raw_value, shape)
    if (array < 0).any():
        raise InputError(f"{name} has a negative probability in state {_find_first(array < 0)[0]}")
    totals = array.sum(axis=-1)
    is_invalid = np.abs(totals - 1) > SUM_TOLERANCE
    if is_invalid.any():
        index = _find_first(is_invalid)
        axes = [f"{axis} {i}" for axis, i in zip(("state", "action"), index, strict=False)]
        location = ", ".join([name, *axes])
        raise InputError(f"{location}: probabilities sum to {totals[index]:.8g}, not 1")
    return array


def _validate_per_transition(name: str, raw_value: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Return `raw_value` with three axes that broadcast to (states, actions, next states)."""
    raw_shape = np.shape(raw_value)
    padded = raw_shape + (1,) * (3 - len(raw_shape))
    is_valid = len(raw_shape) in (0, 2, 3)
    if not is_valid or any(n not in (1, m) for n, m in zip(padded, shape, strict=True)):
        raise InputError(
            f"{name} must be a number or have shape {shape[:2]} or {shape}, not {raw_shape}"
        )
    return validate_numbers(name, raw_value, raw_shape).reshape(padded)


def _validate_region(raw_value: Any, states: int) -> np.ndarray:
    """Return a boolean for each state. None selects all states."""
    if raw_value is None:
        return np.ones(states, bool)
    mask = validate_numbers("region", raw_value, (states,))
    is_invalid = (mask != 0) & (mask != 1)
    if is_invalid.any():
        raise InputError(f"region must be true or false for state {is_invalid.argmax()}")
    return mask == 1


def _check_learnable(subtask: SolvedSubtask, behaviour: np.ndarray) -> None:
    """Check that `subtask` has true values, and that data from `behaviour` can identify them."""
    region, discounts = subtask.region, subtask.discounts
    out_of_range = (discounts < 0) | (discounts > 1)
    if out_of_range.any():
        state = _find_first(out_of_range)[0]
        raise InputError(f"a discount in state {state} is not between 0 and 1")
    if not subtask.distribution[region].any():
        first = f" (state {region.argmax()} and on)" if region.any() else ""
        raise InputError(f"in the long run the behaviour never visits the region{first}")

    target_actions = region[:, None] & (subtask.target > 0)
    uncovered = target_actions & (behaviour == 0)
    if uncovered.any():
        state, action = _find_first(uncovered)
        raise InputError(
            f"in state {state} the target takes action {action}, which the behaviour never does"
        )

    target_edges = target_actions[:, :, None] & (subtask.transitions > 0)
    leaving = target_edges & (discounts > 0) & ~region
    if leaving.any():
        state, action, next_state = _find_first(leaving)
        raise InputError(
            f"in state {state} the target's action {action} leaves the region for state "
            f"{next_state} with a discount above 0"
        )

    # M's spectral radius is below 1 exactly when every state leads to some discounting.
    discounting = (target_edges & (discounts < 1)).any(axis=(1, 2))
    endless = region & ~find_reachable(target_edges.any(axis=1).T, discounting)
    if endless.any():
        raise InputError(
            f"from state {endless.argmax()} the target goes on for ever with discount 1, so it "
            "has no value"
        )


def _find_first(mask: np.ndarray) -> tuple[int, ...]:
    """Return the index of the first true entry of `mask`."""
    return tuple(int(i) for i in np.unravel_index(mask.argmax(), mask.shape))
