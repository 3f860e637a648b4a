"""Kernels that turn a rollout into the update's samples: the critic's values, then GAE."""

# Triton extends tuples in unrolled loops, which mypy sees as a change of type.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from ray_experiments.algos.gpu.buffers import (
    ACTION,
    ADVANTAGE,
    LOG_PROBABILITY,
    OBSERVATION_STRIDE,
    VALUE,
    Batch,
    Parameters,
    State,
)
from ray_experiments.algos.gpu.network import FIRST_OUTPUT, load_network, run_forward, select_column
from ray_experiments.algos.gpu.rollout import RUNNING, TERMINATED
from ray_experiments.algos.gpu.statistics import (
    INFINITY,
    NORMALIZED_LIMIT,
    compute_inverse_std,
    load_normalizer,
    normalize,
)

STEPS_PER_LOAD = tl.constexpr(8)


@triton.jit(do_not_specialize=["row_count"])
def compute_values(
    run_indices: tl.tensor,
    parameters: Parameters,
    state: State,
    batch: Batch,
    row_count: tl.int32,
    spec: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Fill `current_values`, `next_values`, and all of `samples` but their advantages."""
    run = tl.load(run_indices + tl.program_id(0))
    weights = state.weights + (run * 2 + 1) * spec.weight_count
    critic = load_network(weights, tl.load(parameters.size + run), spec)
    normalizer = load_normalizer(parameters, state, run)
    first_row = tl.program_id(0).to(tl.int64) * row_count
    columns = tl.arange(0, 16)[None, :]
    for start in range(0, row_count, BLOCK):
        mask = start + tl.arange(0, BLOCK) < row_count
        rows = first_row + start + tl.arange(0, BLOCK)
        offsets = rows[:, None] * OBSERVATION_STRIDE + columns
        tile_mask = mask[:, None] & (columns < OBSERVATION_STRIDE)
        samples = normalize(tl.load(batch.observations + offsets, tile_mask, 0.0), normalizer)
        inputs = normalize(tl.load(batch.next_observations + offsets, tile_mask, 0.0), normalizer)
        actions = tl.load(batch.actions + rows, mask)
        log_probabilities = tl.load(batch.log_probabilities + rows, mask)
        values = select_column(run_forward(critic, samples, spec)[0], FIRST_OUTPUT)
        next_values = select_column(run_forward(critic, inputs, spec)[0], FIRST_OUTPUT)
        samples = tl.where(columns == ACTION, actions[:, None], samples)
        samples = tl.where(columns == LOG_PROBABILITY, log_probabilities[:, None], samples)
        samples = tl.where(columns == VALUE, values[:, None], samples)
        tl.store(batch.samples + rows[:, None] * 16 + columns, samples, mask[:, None])
        tl.store(batch.current_values + rows, values, mask)
        tl.store(batch.next_values + rows, next_values, mask)


@triton.jit(do_not_specialize=["env_count", "step_count"])
def compute_advantages(
    run_indices: tl.tensor,
    parameters: Parameters,
    state: State,
    batch: Batch,
    env_count: tl.int32,
    step_count: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    """Generalised advantage estimation for a block of environments, as in `common/gae.py`."""
    run = tl.load(run_indices + tl.program_id(0))
    envs = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    discount = tl.load(parameters.discount + run)
    decay = discount * tl.load(parameters.gae_lambda + run)
    is_normalized = tl.load(parameters.normalize_rewards + run) != 0
    scale = compute_inverse_std(tl.load(state.return_statistics + run * 3 + 2, is_normalized, 1.0))
    limit = tl.where(is_normalized, NORMALIZED_LIMIT, INFINITY)

    advantages = tl.full([BLOCK], 0, tl.float32)
    for steps_done in range(0, step_count, STEPS_PER_LOAD):
        # Loads come before any store, so that their latencies overlap.
        results = ()
        for offset in tl.static_range(STEPS_PER_LOAD):
            step = step_count - 1 - steps_done - offset
            rows = (tl.program_id(0).to(tl.int64) * step_count + step) * env_count + envs
            mask = envs < tl.where(step >= 0, env_count, 0)
            statuses = tl.load(batch.statuses + rows, mask)
            rewards = scale * tl.load(batch.rewards + rows, mask)
            rewards = tl.minimum(tl.maximum(rewards, -limit), limit)
            bootstrap = tl.where(statuses == TERMINATED, 0, tl.load(batch.next_values + rows, mask))
            td_errors = rewards + discount * bootstrap - tl.load(batch.current_values + rows, mask)
            advantages = td_errors + tl.where(statuses == RUNNING, decay * advantages, 0.0)
            results += ((batch.samples + rows * 16 + ADVANTAGE, advantages, mask),)
        for offset in tl.static_range(STEPS_PER_LOAD):
            tl.store(*results[offset])
