"""Revisions: fixes to an algorithm that change the numbers of only some of its instances.

A setting lists the revisions that it was planned with. An instance's key hashes those that can
change its numbers, so every other instance keeps its key. A setting that an earlier release stored
lists fewer revisions, and so still finds the runs that it stored.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ray_experiments.algos.common.batch_size import limit_batch_size

type Values = Mapping[str, Any]


class Revision(NamedTuple):
    """One fix. Both predicates take a setting's inputs and an instance's parameters.

    Attributes:
        description: What is computed differently, as a clause in the notice to the user.
        affects_instance: Whether the fix can change any run of the instance.
        affects_run: Whether it changes a run of such an instance, given also the arrays that the
            run stored before the fix.
    """

    description: str
    affects_instance: Callable[[Values, Values], bool]
    affects_run: Callable[[Values, Values, Mapping[str, np.ndarray]], bool]


def _round_up(steps: int, multiple: int) -> int:
    return math.ceil(steps / multiple) * multiple


def _is_shortened(inputs: Values, parameters: Values, steps_done: int) -> bool:
    """Return whether the batch that follows `steps_done` steps is smaller than a full one."""
    env_count = parameters.get("n_envs", 1)
    full_size = _round_up(parameters["batch_size"], env_count)
    limited_size = limit_batch_size(full_size, steps_done, inputs["total_steps"])
    return _round_up(limited_size, env_count) < full_size


def _shortens_fixed_batch(inputs: Values, parameters: Values) -> bool:
    """All batches have one size, so the last one starts at a multiple of that size."""
    if inputs["total_steps"] is None:
        return False
    full_size = _round_up(parameters["batch_size"], parameters["n_envs"])
    return _is_shortened(inputs, parameters, (inputs["total_steps"] - 1) // full_size * full_size)


def _can_shorten_episode_batch(inputs: Values, parameters: Values) -> bool:
    """Batches are complete episodes, so any but the first can start one step before the end."""
    total_steps = inputs["total_steps"]
    if total_steps is None:
        return False
    latest_start = total_steps - 1 if parameters["batch_size"] < total_steps else 0
    return _is_shortened(inputs, parameters, latest_start)


def _shortens_logged_batch(inputs: Values, parameters: Values, log: Values) -> bool:
    last_start = log["TimestepsSoFar"][-1] - log["TimestepsThisBatch"][-1]
    return _is_shortened(inputs, parameters, int(last_start))


_LAST_BATCH = "a last batch that would exceed total_steps by over 5% is shortened"

# The names are stored and hashed, so they never change.
REVISIONS = {
    "sampled_observations": Revision(
        "with normalize_observations, the update uses the statistics that the policy sampled with",
        affects_instance=lambda inputs, parameters: parameters["normalize_observations"],
        affects_run=lambda inputs, parameters, log: True,
    ),
    "last_fixed_batch": Revision(_LAST_BATCH, _shortens_fixed_batch, _shortens_logged_batch),
    "last_episode_batch": Revision(_LAST_BATCH, _can_shorten_episode_batch, _shortens_logged_batch),
}
