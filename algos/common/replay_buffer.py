"""A replay buffer with n-step returns, and uniform or prioritised sampling.

Prioritised replay is the proportional variant of Schaul et al. (arXiv 1511.05952).
"""

import math
from typing import NamedTuple

import numpy as np

from ray_experiments.algos.common.off_policy_config import OffPolicyConfig
from ray_experiments.algos.common.sum_tree import (
    SumTree,
    create_sum_tree,
    recompute_sums,
    sample_indices,
    set_priority,
)
from ray_experiments.algos.nn.matmul import copy_row
from ray_experiments.algos.nn.rng import draw_uniform
from ray_experiments.algos.nn.simd import create_aligned_zeros, round_up
from ray_experiments.envs.control import batched
from ray_experiments.jit import compile_helper

MIN_TD_ERROR = 1e-6  # is added to each TD error, so that every transition can be replayed

# The last two columns of `ReplayBuffer.transitions`
REWARD, STATUS = -2, -1
# The entries of `ReplayBuffer.counts`
TRANSITION_COUNT, TRUNCATION_COUNT = range(2)


class ReplayBuffer(NamedTuple):
    """A ring of transitions, in which one environment's consecutive steps are `n_envs` rows apart.

    Each observation is stored once: a transition's next observation is in the environment's next
    row. So the ring has `n_envs` rows more than its capacity, for the transitions in progress.
    After a truncation, the next row starts a new episode, and a second ring holds the final
    observation. The operating system allocates only the part of that ring which has been written.
    """

    transitions: np.ndarray  # Each row is an observation, an action, a REWARD and a STATUS.
    final_observations: np.ndarray
    final_rows: np.ndarray  # for a truncated transition, its row in `final_observations`
    counts: np.ndarray  # of all that were ever added
    priorities: SumTree
    max_priority: np.ndarray  # one value: the largest so far, which a new transition gets
    n_envs: int
    n_step: int
    discount: float
    prioritized: bool
    priority_alpha: float


class Minibatch(NamedTuple):
    """Transitions of up to `n_step` steps. The float32 arrays are zero-padded to whole vectors."""

    rows: np.ndarray  # in the buffer
    last_transitions: np.ndarray  # for each last step, the number of transitions added before it
    inputs: np.ndarray  # Each row is an observation and then an action.
    rewards: np.ndarray  # the discounted sum over the steps
    next_observations: np.ndarray  # as wide as `inputs`
    discounts: np.ndarray  # of the next observation's value: discount ** steps, or 0 at termination
    weights: np.ndarray  # in the loss: the importance weight, divided by the batch size
    td_errors: np.ndarray  # absolute values, which an update writes
    offsets: np.ndarray  # for `sample_indices`


def create_buffer(
    config: OffPolicyConfig, total_steps: int, observation_size: int, action_size: int
) -> ReplayBuffer:
    """Create an empty buffer for a run of `total_steps`."""
    row_count = config.compute_capacity(total_steps) + config.n_envs
    return ReplayBuffer(
        transitions=np.zeros((row_count, observation_size + action_size + 2), np.float32),
        final_observations=np.zeros((row_count, observation_size), np.float32),
        final_rows=np.zeros(row_count, np.min_scalar_type(max(row_count, 2**16))),
        counts=np.zeros(2, np.int64),
        priorities=create_sum_tree(row_count if config.prioritized else 0),
        max_priority=np.ones(1),
        n_envs=config.n_envs,
        n_step=config.n_step,
        discount=config.discount,
        prioritized=config.prioritized,
        priority_alpha=config.priority_alpha,
    )


def create_minibatch(batch_size: int, observation_size: int, action_size: int) -> Minibatch:
    row_count, width = round_up(batch_size), round_up(observation_size + action_size)
    weights = create_aligned_zeros(row_count)
    weights[:batch_size] = 1 / batch_size
    return Minibatch(
        rows=np.zeros(batch_size, np.int64),
        last_transitions=np.zeros(batch_size, np.int64),
        inputs=create_aligned_zeros(row_count, width),
        rewards=create_aligned_zeros(row_count),
        next_observations=create_aligned_zeros(row_count, width),
        discounts=create_aligned_zeros(row_count),
        weights=weights,
        td_errors=create_aligned_zeros(row_count),
        offsets=np.zeros(batch_size),
    )


def get_buffer_state(buffer: ReplayBuffer) -> dict[str, np.ndarray]:
    """Return views of the filled part of `buffer`. They are valid until it next changes."""
    row_count = buffer.counts[TRANSITION_COUNT] + buffer.n_envs
    leaf_count = min(row_count, len(buffer.transitions)) if buffer.prioritized else 0
    return {
        "buffer_counts": buffer.counts,
        "buffer_transitions": buffer.transitions[:row_count],
        "buffer_final_observations": buffer.final_observations[: buffer.counts[TRUNCATION_COUNT]],
        "buffer_final_rows": buffer.final_rows[:row_count],
        "buffer_priorities": buffer.priorities.nodes[:leaf_count],
        "buffer_max_priority": buffer.max_priority,
    }


def restore_buffer(buffer: ReplayBuffer, state: dict[str, np.ndarray]) -> ReplayBuffer:
    """Return the empty `buffer`, filled from the result of `get_buffer_state`.

    The transitions are removed from `state` and grown in place, so they are never in memory twice.
    """
    transitions = np.require(state.pop("buffer_transitions"), requirements=["O", "W", "C"])
    transitions.resize(buffer.transitions.shape, refcheck=False)
    buffer = buffer._replace(transitions=transitions)
    buffer.counts[:] = state["buffer_counts"]
    for name, view in get_buffer_state(buffer).items():
        if name != "buffer_transitions":
            view[:] = state[name]
    recompute_sums(buffer.priorities)
    return buffer


def truncate_latest_transition(buffer: ReplayBuffer, env_index: int) -> None:
    """Mark an environment's latest transition as the last of its episode, which was running."""
    transitions, counts = buffer.transitions, buffer.counts
    next_row = counts[TRANSITION_COUNT] % len(transitions) + env_index
    row, final_row = next_row - buffer.n_envs, counts[TRUNCATION_COUNT] % len(transitions)
    observation_size = buffer.final_observations.shape[1]
    buffer.final_observations[final_row] = transitions[next_row, :observation_size]
    transitions[row, STATUS], buffer.final_rows[row] = batched.TRUNCATED, final_row
    counts[TRUNCATION_COUNT] += 1


@compile_helper
def begin_transitions(buffer: ReplayBuffer, observations: np.ndarray, actions: np.ndarray) -> None:
    """Store each environment's observation and action, before its step."""
    transitions, observation_size = buffer.transitions, observations.shape[1]
    first_row = buffer.counts[TRANSITION_COUNT] % len(transitions)
    for env_index in range(buffer.n_envs):
        for i in range(observation_size):
            transitions[first_row + env_index, i] = observations[env_index, i]
        for i in range(actions.shape[1]):
            transitions[first_row + env_index, observation_size + i] = actions[env_index, i]


@compile_helper
def finish_transitions(
    buffer: ReplayBuffer, rewards: np.ndarray, statuses: np.ndarray, observations: np.ndarray
) -> None:
    """Store each environment's reward, status and next observation, before any reset."""
    transitions, counts = buffer.transitions, buffer.counts
    first_row = counts[TRANSITION_COUNT] % len(transitions)
    for env_index in range(buffer.n_envs):
        row = first_row + env_index
        next_row = _get_next_row(row, buffer.n_envs, len(transitions))
        transitions[row, REWARD], transitions[row, STATUS] = rewards[env_index], statuses[env_index]
        destination, destination_row = transitions, next_row
        if statuses[env_index] == batched.TRUNCATED:
            destination = buffer.final_observations
            destination_row = counts[TRUNCATION_COUNT] % len(destination)
            buffer.final_rows[row] = destination_row
            counts[TRUNCATION_COUNT] += 1
        for i in range(observations.shape[1]):
            destination[destination_row, i] = observations[env_index, i]
        if buffer.prioritized:
            set_priority(buffer.priorities, row, buffer.max_priority[0])
            set_priority(buffer.priorities, next_row, 0.0)
    counts[TRANSITION_COUNT] += buffer.n_envs


@compile_helper
def sample_minibatch(buffer: ReplayBuffer, batch: Minibatch, beta: float, key: int) -> None:
    """Fill `batch` with transitions, drawn with replacement.

    With `prioritized`, a transition's importance weight is its priority ** −`beta`, divided by the
    largest such weight in the minibatch.
    """
    transitions, rows, n_envs = buffer.transitions, batch.rows, buffer.n_envs
    row_count, width = transitions.shape
    count = buffer.counts[TRANSITION_COUNT]
    open_row = count % row_count  # the first transition in progress
    if buffer.prioritized:
        sample_indices(buffer.priorities, key, rows, batch.offsets)
        priorities, min_priority = buffer.priorities.nodes, math.inf
        for row in rows:
            min_priority = min(min_priority, priorities[row])
        for i in range(len(rows)):
            batch.weights[i] = math.pow(min_priority / priorities[rows[i]], beta) / len(rows)
    else:
        size = min(count, row_count - n_envs)
        for i in range(len(rows)):
            row = open_row - 1 - int(draw_uniform(key, i) * size)
            rows[i] = row + row_count if row < 0 else row

    # Follow each row for `n_step` steps, or to the end of its episode or of the buffer.
    observation_size = buffer.final_observations.shape[1]
    for i in range(len(rows)):
        row = rows[i]
        copy_row(transitions, row, batch.inputs, i, width + REWARD)
        reward, discount, steps = 0.0, 1.0, 0
        while True:
            reward += discount * transitions[row, width + REWARD]
            discount *= buffer.discount
            steps += 1
            status = transitions[row, width + STATUS]
            next_row = _get_next_row(row, n_envs, row_count)
            is_newest = open_row <= next_row < open_row + n_envs
            if steps == buffer.n_step or status != batched.RUNNING or is_newest:
                break
            row = next_row
        batch.last_transitions[i] = count - open_row + row - (row_count if row >= open_row else 0)
        source = transitions
        if status == batched.TRUNCATED:
            source, next_row = buffer.final_observations, np.int64(buffer.final_rows[row])
        elif status == batched.TERMINATED:
            discount, next_row = 0.0, row  # Any finite observation serves.
        copy_row(source, next_row, batch.next_observations, i, observation_size)
        batch.rewards[i], batch.discounts[i] = reward, discount


@compile_helper
def update_priorities(buffer: ReplayBuffer, batch: Minibatch) -> None:
    """Set each sampled transition's priority to (|TD error| + MIN_TD_ERROR) ** `priority_alpha`."""
    for i in range(len(batch.rows)):
        priority = math.pow(batch.td_errors[i] + MIN_TD_ERROR, buffer.priority_alpha)
        set_priority(buffer.priorities, batch.rows[i], priority)
        buffer.max_priority[0] = max(buffer.max_priority[0], priority)


@compile_helper
def _get_next_row(row: int, n_envs: int, row_count: int) -> int:
    next_row = row + n_envs
    return next_row - row_count if next_row >= row_count else next_row
