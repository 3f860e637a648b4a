"""A validated prediction task, with the exact quantities that follow from its arrays.

`Task.solve()` builds it from copies of a task's arrays. Nothing mutates those, so cached solutions
stay valid. `Task` and `Subtask` document the arrays.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ray_experiments.errors import InputError

SUBTASK_ARRAYS = ("target", "rewards", "discounts", "region")

MAX_SINGLE_ROW = 20  # Without `columns`, more states than this are drawn as a square.


@dataclass(frozen=True, eq=False)
class SolvedSubtask:
    """One value function to learn. `rewards` and `discounts` broadcast to `transitions`' shape.

    Attributes:
        transitions, distribution: Those of the task to which it belongs.
    """

    target: np.ndarray
    rewards: np.ndarray
    discounts: np.ndarray
    region: np.ndarray
    transitions: np.ndarray
    distribution: np.ndarray

    @cached_property
    def weighting(self) -> np.ndarray:
        """The behaviour's stationary distribution d, normalised over the region's states."""
        mass = self.distribution[self.region]
        return mass / mass.sum()

    @cached_property
    def target_model(self) -> tuple[np.ndarray, np.ndarray]:
        """The discounted target matrix M and the expected reward r, over the region's states."""
        probabilities = self.target[:, :, None] * self.transitions
        discounted = (probabilities * self.discounts).sum(axis=1)
        reward = (probabilities * self.rewards).sum(axis=(1, 2))
        return discounted[np.ix_(self.region, self.region)], reward[self.region]

    @cached_property
    def true_values(self) -> np.ndarray:
        """v = (I − M)⁻¹ r, over the region's states."""
        M, reward = self.target_model
        return np.linalg.solve(np.eye(len(reward)) - M, reward)

    def get_reward_and_discount(
        self, state: int | np.ndarray, action: int | np.ndarray, next_state: int | np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the reward and discount of one transition, or of arrays of transitions."""
        rewards = np.broadcast_to(self.rewards, self.transitions.shape)
        discounts = np.broadcast_to(self.discounts, self.transitions.shape)
        return rewards[state, action, next_state], discounts[state, action, next_state]


@dataclass(frozen=True, eq=False)
class SolvedTask:
    """A finite MDP with a behaviour policy, features and one or more subtasks.

    Attributes:
        distribution: The behaviour's stationary distribution, (states,).
    """

    transitions: np.ndarray
    start: np.ndarray
    behaviour: np.ndarray
    features: np.ndarray
    initial_weights: np.ndarray
    subtasks: list[SolvedSubtask]
    shuffle_features: bool
    defaults: dict[str, float]
    columns: int
    distribution: np.ndarray

    def solve(self) -> "SolvedTask":
        """Return itself, so that a function can take either a Task or a SolvedTask."""
        return self

    @property
    def regions(self) -> np.ndarray:
        """Booleans, (subtasks, states)."""
        return np.array([subtask.region for subtask in self.subtasks])

    @property
    def flat_true_values(self) -> np.ndarray:
        """The true value of each true entry of `regions`, in order."""
        return np.concatenate([subtask.true_values for subtask in self.subtasks])

    @property
    def has_per_run_features(self) -> bool:
        """Whether runs differ in their features."""
        return self.shuffle_features or self.features.ndim == 3

    def run_features(self, seed: int, run: int, fresh: bool = False) -> np.ndarray:
        """Return one run's (states, features). Reruns cycle through supplied features."""
        features = self.features
        if features.ndim == 3:
            features = features[:, :, run % features.shape[2] if fresh else run]
        if self.shuffle_features:
            draws = np.random.default_rng([seed, fresh, run, 1]).random(features.shape)
            return np.take_along_axis(features, draws.argsort(axis=1), axis=1)
        return features

    def get_parameter_defaults(self, subtask: SolvedSubtask) -> dict[str, float]:
        """Return the rule parameters that the task supplies: ABTD's ξ₀, ξ_max and `defaults`."""
        is_sampled = subtask.region[:, None] & (self.behaviour > 0)
        larger = np.maximum(subtask.target, self.behaviour)[is_sampled]
        return {"xi_zero": 1 / larger.max(), "xi_max": 1 / larger.min(), **self.defaults}

    def arrays(self) -> dict[str, np.ndarray]:
        """Return the input arrays by name, as in a task's .npz file."""
        arrays = {
            "transitions": self.transitions,
            "start": self.start,
            "behaviour": self.behaviour,
            "features": self.features,
            "initial_weights": self.initial_weights,
            "shuffle_features": np.asarray(self.shuffle_features),
            "columns": np.asarray(self.columns),
        }
        for name, value in self.defaults.items():
            arrays[f"default_{name}"] = np.asarray(value, np.float64)
        for index, subtask in enumerate(self.subtasks):
            for name in SUBTASK_ARRAYS:
                arrays[f"{name}_{index}"] = getattr(subtask, name)
        return arrays


def arrange_on_grid(task: SolvedTask, per_state: np.ndarray, fill_value: Any) -> np.ndarray:
    """Reshape (states, ...) to (rows, columns, ...), top row first, padded with `fill_value`."""
    states, *other_axes = per_state.shape
    columns = abs(task.columns)
    if not columns:
        columns = states if states <= MAX_SINGLE_ROW else math.ceil(math.sqrt(states))
    padding = np.full((-states % columns, *other_axes), fill_value)
    grid = np.concatenate([per_state, padding]).reshape(-1, columns, *other_axes)
    is_bottom_up = task.columns > 0
    return grid[::-1] if is_bottom_up else grid


def find_reachable(edges: np.ndarray, sources: np.ndarray) -> np.ndarray:
    """Return the mask of the states that are reachable from `sources`, themselves included.

    All arrays are booleans. `edges[s, t]` says whether one step can lead from s to t.
    """
    seen = frontier = sources
    while frontier.any():
        frontier = edges[frontier].any(axis=0) & ~seen
        seen = seen | frontier
    return seen


def compute_stationary_distribution(chain: np.ndarray, start: np.ndarray) -> np.ndarray:
    """Return the stationary distribution that `chain` reaches from the distribution `start`.

    `chain[s, t]` is the probability of a step from s to t. Transient states get exactly 0.
    """
    edges = chain > 0
    visited = find_reachable(edges, start > 0)
    closed = _find_closed_class(edges, visited)
    stranded = visited & ~find_reachable(edges.T, closed)
    if stranded.any():
        other = _find_closed_class(edges, stranded)
        raise InputError(
            f"the behaviour can be trapped around state {closed.argmax()} or around state "
            f"{other.argmax()}, so it has no single state distribution. Let endings lead to a "
            "start state, with a zero discount"
        )
    balance = chain[np.ix_(closed, closed)].T - np.eye(closed.sum())
    balance[0] = 1  # One balance equation is redundant; the normalisation replaces it.
    right_side = np.zeros(len(balance))
    right_side[0] = 1
    distribution = np.zeros(len(chain))
    distribution[closed] = np.linalg.solve(balance, right_side).clip(0)
    return distribution


def _find_closed_class(edges: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """Return the mask of one closed communicating class among `candidates`.

    No edge may lead out of the candidates.
    """
    while True:
        state = np.arange(len(edges)) == np.flatnonzero(candidates)[-1]
        successors = find_reachable(edges, state)
        # If some states cannot lead back to this one, a closed class lies among those.
        candidates = successors & ~find_reachable(edges.T, state)
        if not candidates.any():
            return successors
