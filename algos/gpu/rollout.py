"""Kernels that step environments: training rollouts and greedy evaluation.

One program holds a run's actor in registers and steps a block of its environments. `start`,
`observe` and `step` are the task's `Dynamics`.
"""

# Triton extends tuples in unrolled loops, which mypy sees as a change of type.
# mypy: disable-error-code="assignment"

import math

import triton
import triton.language as tl

from ray_experiments.algos.gpu.buffers import OBSERVATION_STRIDE, Batch, Parameters, State
from ray_experiments.algos.gpu.network import (
    FIRST_OUTPUT,
    LOG_STD,
    OUTPUT_BIASES,
    load_network,
    run_forward,
    select_column,
)
from ray_experiments.algos.gpu.random_numbers import draw_integer, draw_normal, draw_uniform
from ray_experiments.algos.gpu.statistics import INFINITY, load_normalizer, normalize
from ray_experiments.envs.control import batched

RUNNING = tl.constexpr(batched.RUNNING)
TERMINATED = tl.constexpr(batched.TERMINATED)
TRUNCATED = tl.constexpr(batched.TRUNCATED)
LOG_SQRT_TWO_PI = tl.constexpr(0.5 * math.log(2 * math.pi))
# Counters of an episode key's random numbers, as in `common/rollout.py`.
NEXT_KEY, FIRST_STATE = tl.constexpr(-1), tl.constexpr(-2)


@triton.jit
def _stack_columns(vectors: tl.tuple) -> tl.tensor:
    """A (rows, 16) tile whose first columns are `vectors`. The rest are zero."""
    columns = tl.arange(0, 16)[None, :]
    tile = tl.where(columns == 0, vectors[0][:, None], 0.0)
    for column in tl.static_range(1, len(vectors)):
        tile = tl.where(columns == column, vectors[column][:, None], tile)
    return tile


@triton.jit
def _load_states(pointers: tl.tensor, mask: tl.tensor) -> tl.tuple:
    states = ()
    for index in tl.static_range(4):
        states += (tl.load(pointers + index, mask, 0.0),)
    return states


@triton.jit
def _restart_episodes(
    states: tl.tuple, keys: tl.tensor, mask: tl.tensor, start: tl.constexpr
) -> tl.tuple:
    uniform = ()
    for index in tl.static_range(4):
        uniform += (draw_uniform(keys, FIRST_STATE - index),)
    initial = start(uniform)
    restarted = ()
    for index in tl.static_range(4):
        restarted += (tl.where(mask, initial[index], states[index]),)
    return restarted


@triton.jit
def _sample_categorical(outputs: tl.tensor, uniform: tl.tensor, CHOICES: tl.constexpr) -> tl.tuple:
    """Invert the distribution function at `uniform`. Return the action and its log-probability."""
    logits = (select_column(outputs, FIRST_OUTPUT),)
    max_logit = logits[0]
    for choice in tl.static_range(1, CHOICES):
        logits += (select_column(outputs, FIRST_OUTPUT + choice),)
        max_logit = tl.maximum(max_logit, logits[choice])
    cumulative = (tl.exp(logits[0] - max_logit),)
    for choice in tl.static_range(1, CHOICES):
        cumulative += (cumulative[choice - 1] + tl.exp(logits[choice] - max_logit),)
    total = cumulative[CHOICES - 1]
    action, logit = tl.full(uniform.shape, 0, tl.float32), logits[0]
    for choice in tl.static_range(1, CHOICES):
        is_beyond = uniform * total > cumulative[choice - 1]
        action += is_beyond.to(tl.float32)
        logit = tl.where(is_beyond, logits[choice], logit)
    return action, logit - max_logit - tl.log(total)


@triton.jit
def _sample_gaussian(outputs: tl.tensor, log_std: tl.tensor, normal: tl.tensor) -> tl.tuple:
    mean, std = select_column(outputs, FIRST_OUTPUT), tl.exp(log_std)
    action = mean + std * normal
    z = (action - mean) / std  # of the rounded action, which the loss will see
    return action, -0.5 * z * z - log_std - LOG_SQRT_TWO_PI


@triton.jit(do_not_specialize=["env_count", "step_count"])
def collect_rollout(
    run_indices: tl.tensor,
    parameters: Parameters,
    state: State,
    batch: Batch,
    env_count: tl.int32,
    step_count: tl.int32,
    start: tl.constexpr,
    observe: tl.constexpr,
    step: tl.constexpr,
    spec: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Step each environment `step_count` times with sampled actions, and record the steps."""
    run = tl.load(run_indices + tl.program_id(0))
    weights = state.weights + run * 2 * spec.weight_count
    actor = load_network(weights, tl.load(parameters.size + run), spec)
    log_std = tl.load(weights + OUTPUT_BIASES * spec.width + LOG_STD)
    normalizer = load_normalizer(parameters, state, run)
    discount = tl.load(parameters.discount + run)
    step_limit = tl.load(parameters.ep_len + run)

    envs = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = envs < env_count
    episodes = run * env_count + envs
    keys = tl.load(state.episode_keys + episodes, mask, 0)
    lengths = tl.load(state.episode_lengths + episodes, mask, 0)
    returns = tl.load(state.episode_returns + episodes, mask, 0.0)
    discounted_returns = tl.load(state.discounted_returns + episodes, mask, 0.0)
    states = _load_states(state.episode_states + 4 * episodes, mask)
    noise_keys = draw_integer(keys, lengths)
    columns = tl.arange(0, 16)[None, :]
    tile_mask = mask[:, None] & (columns < OBSERVATION_STRIDE)

    for step_index in range(step_count):
        if tl.max((mask & (lengths == 0)).to(tl.int32), 0) > 0:
            states = _restart_episodes(states, keys, lengths == 0, start)
        rows = (tl.program_id(0).to(tl.int64) * step_count + step_index) * env_count + envs
        tile_offsets = rows[:, None] * OBSERVATION_STRIDE + columns
        observations = _stack_columns(observe(states))
        tl.store(batch.observations + tile_offsets, observations, tile_mask)

        outputs = run_forward(actor, normalize(observations, normalizer), spec)[0]
        if spec.choice_count > 0:
            noise = draw_uniform(noise_keys, step_index)
            actions, log_probabilities = _sample_categorical(outputs, noise, spec.choice_count)
        else:
            noise = draw_normal(noise_keys, step_index)
            actions, log_probabilities = _sample_gaussian(outputs, log_std, noise)
        tl.store(batch.actions + rows, actions, mask)
        tl.store(batch.log_probabilities + rows, log_probabilities, mask)

        # A diverged run stops after this iteration. Until then its episodes stay finite.
        states, rewards, terminated = step(states, tl.where(tl.abs(actions) < INFINITY, actions, 0))
        lengths += 1
        returns += rewards
        discounted_returns = rewards + discount * discounted_returns
        statuses = tl.where(lengths >= step_limit, TRUNCATED, RUNNING)
        statuses = tl.where(terminated, TERMINATED, statuses)
        tl.store(batch.next_observations + tile_offsets, _stack_columns(observe(states)), tile_mask)
        tl.store(batch.rewards + rows, rewards, mask)
        tl.store(batch.statuses + rows, statuses, mask)
        tl.store(batch.returns + rows, returns.to(tl.float32), mask)
        tl.store(batch.lengths + rows, lengths, mask)
        tl.store(batch.discounted_returns + rows, discounted_returns, mask)

        ended = statuses != RUNNING
        keys = tl.where(ended, draw_integer(keys, NEXT_KEY), keys)
        lengths = tl.where(ended, 0, lengths)
        returns = tl.where(ended, 0.0, returns)
        discounted_returns = tl.where(ended, 0.0, discounted_returns)

    tl.debug_barrier()  # Every thread has read the old episodes.
    tl.store(state.episode_keys + episodes, keys, mask)
    tl.store(state.episode_lengths + episodes, lengths, mask)
    tl.store(state.episode_returns + episodes, returns, mask)
    tl.store(state.discounted_returns + episodes, discounted_returns, mask)
    for index in tl.static_range(4):
        tl.store(state.episode_states + 4 * episodes + index, states[index], mask)


@triton.jit(do_not_specialize=["episode_count"])
def evaluate_greedy(
    parameters: Parameters,
    state: State,
    uniform: tl.tensor,
    episode_returns: tl.tensor,
    episode_count: tl.int32,
    start: tl.constexpr,
    observe: tl.constexpr,
    step: tl.constexpr,
    spec: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Fill (runs, episode_count) `episode_returns` by playing the most likely actions.

    `uniform` holds the four random numbers that start each episode.
    """
    run = tl.program_id(0).to(tl.int64)
    weights = state.weights + run * 2 * spec.weight_count
    actor = load_network(weights, tl.load(parameters.size + run), spec)
    normalizer = load_normalizer(parameters, state, run)
    remaining_steps = tl.load(parameters.ep_len + run)
    indices = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    episodes = run * episode_count + indices
    is_running = indices < episode_count
    states = start(_load_states(uniform + 4 * episodes, is_running))
    returns = tl.full([BLOCK], 0, tl.float64)
    while (remaining_steps > 0) & (tl.max(is_running.to(tl.int32), 0) > 0):
        inputs = normalize(_stack_columns(observe(states)), normalizer)
        outputs = run_forward(actor, inputs, spec)[0]
        max_output = select_column(outputs, FIRST_OUTPUT)
        actions = tl.full([BLOCK], 0, tl.float32) if spec.choice_count > 0 else max_output
        for choice in tl.static_range(1, tl.constexpr(spec.choice_count)):
            logit = select_column(outputs, FIRST_OUTPUT + choice)
            actions = tl.where(logit > max_output, choice, actions)
            max_output = tl.maximum(max_output, logit)
        states, rewards, terminated = step(states, actions)
        returns += tl.where(is_running, rewards, 0.0)
        is_running = tl.where(terminated, False, is_running)
        remaining_steps -= 1
    tl.store(episode_returns + episodes, returns, indices < episode_count)
