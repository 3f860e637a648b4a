"""The device arrays of a batch of runs. The first axis of each is the run.

Kernels receive these tuples as tuples of pointers.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import triton.language as tl

from ray_experiments.algos.common.columns import EPISODE_COLUMNS, PPO_UPDATE_COLUMNS
from ray_experiments.algos.gpu.network import NetworkSpec
from ray_experiments.algos.gpu.shapes import Shape

OBSERVATION_STRIDE = tl.constexpr(8)  # Observations are padded with zeros to this size.

# Columns of `Batch.samples`. The network's inputs come before them.
ACTION, LOG_PROBABILITY, VALUE, ADVANTAGE = (tl.constexpr(column) for column in range(8, 12))

# Columns of `State.log_row`: EPISODE_COLUMNS, PPO_UPDATE_COLUMNS, and 1 if the run is still finite.
FIRST_UPDATE_COLUMN = tl.constexpr(len(EPISODE_COLUMNS))
IS_FINITE = tl.constexpr(len(EPISODE_COLUMNS + PPO_UPDATE_COLUMNS))
LOG_ROW_SIZE = tl.constexpr(IS_FINITE.value + 1)


class Parameters(NamedTuple):
    """Each run's own parameters. `PPOConfig` defines them. Switches are 0 or 1."""

    learning_rate: torch.Tensor
    critic_learning_rate: torch.Tensor
    discount: torch.Tensor
    gae_lambda: torch.Tensor
    clip: torch.Tensor
    entropy: torch.Tensor
    value_coef: torch.Tensor
    max_grad_norm: torch.Tensor
    log_std: torch.Tensor
    adam_epsilon: torch.Tensor
    target_kl: torch.Tensor  # infinite if it is off
    anneal: torch.Tensor  # This and all later fields are int32.
    clip_value: torch.Tensor
    normalize_advantages: torch.Tensor
    normalize_observations: torch.Tensor
    normalize_rewards: torch.Tensor
    ep_len: torch.Tensor
    size: torch.Tensor  # The runs of a batch share it, but no kernel is compiled for it.
    epochs: torch.Tensor
    minibatch_size: torch.Tensor


INTEGER_PARAMETERS = Parameters._fields[Parameters._fields.index("anneal") :]


class State(NamedTuple):
    """All that one iteration passes to the next."""

    weights: torch.Tensor  # (2, weight_count): the actor's, then the critic's
    first_moments: torch.Tensor  # Adam's, shaped like `weights`
    second_moments: torch.Tensor
    adam_steps: torch.Tensor
    shuffle_keys: torch.Tensor
    episode_keys: torch.Tensor  # (n_envs,), as in the CPU learner's `EpisodeStates`
    episode_lengths: torch.Tensor  # 0 if the episode has yet to start
    episode_returns: torch.Tensor
    episode_states: torch.Tensor  # (n_envs, 4)
    discounted_returns: torch.Tensor
    observation_statistics: torch.Tensor  # (3, OBSERVATION_STRIDE): count, mean and variance
    return_statistics: torch.Tensor  # (3,)
    log_row: torch.Tensor


class Batch(NamedTuple):
    """One iteration's working arrays. Row `step * n_envs + env` is that environment's step.

    The first axis is a run's position in the launch's `run_indices`, so several launches can take
    turns with the same arrays. Kernels use the iteration's row count as the stride between runs,
    so a shortened iteration fills a prefix of each flattened array.
    """

    observations: torch.Tensor  # (rows, OBSERVATION_STRIDE), not normalised
    next_observations: torch.Tensor  # before any reset
    actions: torch.Tensor
    log_probabilities: torch.Tensor
    rewards: torch.Tensor
    statuses: torch.Tensor  # RUNNING, TERMINATED or TRUNCATED
    returns: torch.Tensor  # the episode's undiscounted return, including this step
    lengths: torch.Tensor
    discounted_returns: torch.Tensor
    current_values: torch.Tensor
    next_values: torch.Tensor
    samples: torch.Tensor  # (rows, 16): all that the update reads of a row, for one gather
    order: torch.Tensor  # (max_epochs, rows): each epoch's permutation
    gradients: torch.Tensor  # shaped like the weights


def create_parameters(
    shape: Shape, instances: Sequence[Mapping[str, Any]], device: str
) -> Parameters:
    columns = {name: [instance[name] for instance in instances] for name in Parameters._fields}
    columns["target_kl"] = [math.inf if limit is None else limit for limit in columns["target_kl"]]
    columns["ep_len"] = [limit or shape.task.step_limit for limit in columns["ep_len"]]
    columns["critic_learning_rate"] = [
        instance["critic_learning_rate"] or instance["learning_rate"] for instance in instances
    ]
    tensors = []
    for name, values in columns.items():
        dtype = torch.int32 if name in INTEGER_PARAMETERS else torch.float32
        tensors.append(torch.tensor(values, dtype=torch.float64).to(device, dtype))
    return Parameters(*tensors)


def create_state(shape: Shape, spec: NetworkSpec, run_count: int, device: str) -> State:
    """A state whose weights and keys are zero."""

    def allocate(*sizes: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.zeros(run_count, *sizes, dtype=dtype, device=device)

    state = State(
        weights=allocate(2, spec.weight_count),
        first_moments=allocate(2, spec.weight_count),
        second_moments=allocate(2, spec.weight_count),
        adam_steps=allocate(dtype=torch.int64),
        shuffle_keys=allocate(dtype=torch.int64),
        episode_keys=allocate(shape.n_envs, dtype=torch.int64),
        episode_lengths=allocate(shape.n_envs, dtype=torch.int32),
        episode_returns=allocate(shape.n_envs, dtype=torch.float64),
        episode_states=allocate(shape.n_envs, 4),
        discounted_returns=allocate(shape.n_envs),
        observation_statistics=allocate(3, OBSERVATION_STRIDE.value, dtype=torch.float64),
        return_statistics=allocate(3, dtype=torch.float64),
        log_row=allocate(LOG_ROW_SIZE.value, dtype=torch.float64).fill_(math.nan),
    )
    for statistics in (state.observation_statistics, state.return_statistics):
        statistics[:, 0], statistics[:, 2] = 1e-4, 1  # the prior of `create_statistics`
    return state


def create_batch(
    shape: Shape, spec: NetworkSpec, run_count: int, device: str, max_epochs: int
) -> Batch:
    row_count = shape.steps_per_iteration

    def allocate(*sizes: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.zeros(run_count, *sizes, dtype=dtype, device=device)

    return Batch(
        observations=allocate(row_count, OBSERVATION_STRIDE.value),
        next_observations=allocate(row_count, OBSERVATION_STRIDE.value),
        actions=allocate(row_count),
        log_probabilities=allocate(row_count),
        rewards=allocate(row_count),
        statuses=allocate(row_count, dtype=torch.int32),
        returns=allocate(row_count),
        lengths=allocate(row_count, dtype=torch.int32),
        discounted_returns=allocate(row_count),
        current_values=allocate(row_count),
        next_values=allocate(row_count),
        samples=allocate(row_count, 16),
        order=allocate(max_epochs, row_count, dtype=torch.int32),
        gradients=allocate(2, spec.weight_count),
    )
