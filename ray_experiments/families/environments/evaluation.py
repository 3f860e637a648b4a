"""The evaluation protocol of built-in algorithms and users' functions: its steps and its seeds."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

EVAL_RETURN = "eval_return"
DEFAULT_EPISODES = 10
MAX_EPISODES = 100_000
MAX_EVALUATIONS = 100_000  # in one run

# Built-in algorithms reset their training environments with seeds below FIRST_FINAL_SEED.
FIRST_FINAL_SEED = 2**31  # of `Results.evaluate`
FIRST_SCHEDULED_SEED = 3 * 2**30
SCHEDULED_SEED_COUNT = 2**30 - MAX_EPISODES  # NumPy's global generator needs seeds below 2**32.


@dataclass(frozen=True)
class EvaluationSchedule:
    """Play `episodes` episodes at each multiple of `every` steps, and at the end of the run."""

    every: int
    episodes: int

    def get_next_step(self, last_step: int) -> int:
        """Return the first scheduled step after an evaluation at `last_step`, or after step 0."""
        return (last_step // self.every + 1) * self.every


def get_evaluation_column(inputs: Mapping[str, Any]) -> str | None:
    """Return `LogColumns.evaluation` for a setting's `inputs`."""
    return EVAL_RETURN if "evaluation" in inputs else None


def compute_evaluation_seeds(run_seed: int, index: int, episode_count: int) -> range:
    """Return the episodes' seeds for a run's evaluation number `index`, which counts from 0.

    `run_seed` is from `compute_control_seed`.
    """
    digest = hashlib.sha256(f"{run_seed} {index}".encode()).digest()
    first = FIRST_SCHEDULED_SEED + int.from_bytes(digest[:8]) % SCHEDULED_SEED_COUNT
    return range(first, first + episode_count)


@np.errstate(all="ignore")
def compute_eval_return(returns: np.ndarray) -> float:
    """Return the mean of `returns`, or −∞ if it is not finite. In a log, NaN means no value."""
    mean = float(returns.mean())
    return mean if math.isfinite(mean) else -math.inf
