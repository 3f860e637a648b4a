"""A batch of complete episodes as flat arrays, with its returns, advantages and log columns."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np

from ray_experiments.algos.common.columns import summarize_episodes
from ray_experiments.algos.common.gae import fill_advantages
from ray_experiments.envs.control.batched import TERMINATED, UNSTABLE
from ray_experiments.jit import njit


@dataclass(frozen=True, eq=False)
class EpisodeBatch:
    """Complete episodes, concatenated.

    Attributes:
        observations: (steps, observation size) float32, before each action.
        actions: (steps, columns) float32, as sampled. See `ActionSpace`.
        rewards: (steps,) float64.
        numbers: (episodes,) each episode's number within its iteration.
        lengths: (episodes,) their steps.
        statuses: (episodes,) TERMINATED, TRUNCATED or UNSTABLE.
        final_observations: (episodes, observation size), after the last action.
    """

    observations: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    numbers: np.ndarray
    lengths: np.ndarray
    statuses: np.ndarray
    final_observations: np.ndarray

    @property
    def steps(self) -> int:
        return len(self.rewards)

    @property
    def starts(self) -> np.ndarray:
        """The row of each episode's first step."""
        return np.cumsum(self.lengths) - self.lengths

    @property
    def unstable(self) -> bool:
        """Whether an episode ended as UNSTABLE, or an observation or reward is not finite."""
        arrays = (self.observations, self.rewards, self.final_observations)
        return UNSTABLE in self.statuses or not all(np.isfinite(array).all() for array in arrays)

    def take(self, positions: np.ndarray) -> "EpisodeBatch":
        """Return the episodes at `positions`, in that order."""
        lengths = self.lengths[positions]
        shifts = self.starts[positions] - (np.cumsum(lengths) - lengths)
        rows = np.repeat(shifts, lengths) + np.arange(lengths.sum())
        return EpisodeBatch(
            self.observations.take(rows, axis=0),
            self.actions.take(rows, axis=0),
            self.rewards[rows],
            self.numbers[positions],
            lengths,
            self.statuses[positions],
            self.final_observations[positions],
        )

    @staticmethod
    def join(parts: Sequence["EpisodeBatch"]) -> "EpisodeBatch":
        """Concatenate the episodes of `parts`, in order."""
        names = [column.name for column in fields(EpisodeBatch)]
        return EpisodeBatch(*(np.concatenate([getattr(p, name) for p in parts]) for name in names))


def count_needed_episodes(lengths: np.ndarray, steps: float) -> int:
    """Count the leading episodes that reach `steps`. If all fall short, return their count + 1."""
    return int(np.searchsorted(np.cumsum(lengths), steps)) + 1


@np.errstate(all="ignore")  # An unstable batch gives NaN without a warning.
def compute_log_columns(batch: EpisodeBatch) -> dict[str, float]:
    """Return the log columns that depend only on `batch`. Returns are undiscounted."""
    return summarize_episodes(np.add.reduceat(batch.rewards, batch.starts), batch.lengths)


@njit
def _compute_sums_to_go(terms: np.ndarray, lengths: np.ndarray, decay: float) -> np.ndarray:
    """Compute y[t] = terms[t] + decay * y[t + 1], within each episode."""
    sums = np.empty(len(terms))
    start = 0
    for length in lengths:
        total = 0.0
        for t in range(start + length - 1, start - 1, -1):
            total = terms[t] + decay * total
            sums[t] = total
        start += length
    return sums


def compute_discounted_returns(
    batch: EpisodeBatch, discount: float, reward_to_go: bool
) -> np.ndarray:
    """Return the discounted sum from each step, or from its episode's start, with no bootstrap."""
    to_go = _compute_sums_to_go(batch.rewards, batch.lengths, float(discount))
    return to_go if reward_to_go else np.repeat(to_go[batch.starts], batch.lengths)


def compute_generalized_advantages(
    batch: EpisodeBatch, values: np.ndarray, final_values: np.ndarray, discount: float, lmbda: float
) -> np.ndarray:
    """Compute A[t] = δ[t] + γλ A[t + 1], where δ[t] = r[t] + γ V[t + 1] − V[t] (arXiv 1506.02438).

    `final_values` has one entry per episode. It counts at a time limit, but not at termination.
    """
    next_values = np.roll(values, -1)
    last_steps = batch.starts + batch.lengths - 1
    next_values[last_steps] = np.where(batch.statuses == TERMINATED, 0.0, final_values)
    is_last = np.zeros(batch.steps, np.bool_)
    is_last[last_steps] = True
    advantages = np.empty(batch.steps)
    fill_advantages(
        batch.rewards, values, next_values, is_last, float(discount), float(lmbda), advantages
    )
    return advantages


def compute_std(values: np.ndarray) -> float:
    """Return the standard deviation, or 0 if it is only rounding error."""
    deviation = float(values.std())
    return 0.0 if deviation <= 1e-12 * np.abs(values).max() else deviation


def standardize(values: np.ndarray, reference: np.ndarray | None = None) -> np.ndarray:
    """Subtract the mean and divide by the standard deviation, of `reference` if one is given."""
    reference = values if reference is None else reference
    scale = compute_std(reference)
    return (values - reference.mean()) / scale if scale else np.zeros_like(values)
