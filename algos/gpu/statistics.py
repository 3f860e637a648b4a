"""Statistics of a rollout: the log's episode columns, and the running moments that normalise."""

import triton
import triton.language as tl

from ray_experiments.algos.gpu.buffers import (
    LOG_ROW_SIZE,
    OBSERVATION_STRIDE,
    Batch,
    Parameters,
    State,
)
from ray_experiments.envs.control import batched

RUNNING = tl.constexpr(batched.RUNNING)
NORMALIZED_LIMIT = tl.constexpr(10.0)
INFINITY = tl.constexpr(float("inf"))


@triton.jit
def compute_inverse_std(variance: tl.tensor) -> tl.tensor:
    return (1 / tl.sqrt(variance + 1e-8)).to(tl.float32)


@triton.jit
def load_normalizer(parameters: Parameters, state: State, run: tl.tensor) -> tl.tuple:
    """The (1, 16) mean and scale and the limit for `normalize`: the identity if it is off."""
    is_enabled = tl.load(parameters.normalize_observations + run) != 0
    columns = tl.arange(0, 16)[None, :]
    mask = columns < tl.where(is_enabled, OBSERVATION_STRIDE, 0)
    pointers = state.observation_statistics + run * 3 * OBSERVATION_STRIDE + columns
    mean = tl.load(pointers + OBSERVATION_STRIDE, mask, 0.0).to(tl.float32)
    scale = compute_inverse_std(tl.load(pointers + 2 * OBSERVATION_STRIDE, mask, 1.0))
    return mean, scale, tl.where(is_enabled, NORMALIZED_LIMIT, INFINITY)


@triton.jit
def normalize(observations: tl.tensor, normalizer: tl.tuple) -> tl.tensor:
    mean, scale, limit = normalizer
    return tl.minimum(tl.maximum((observations - mean) * scale, -limit), limit)


@triton.jit
def _update_moments(
    statistics: tl.tensor,
    data: tl.tensor,
    row_count: tl.tensor,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Merge (row_count, COLUMNS) `data` into the (3, COLUMNS) count, mean and variance."""
    columns = tl.arange(0, COLUMNS)
    old_count = tl.load(statistics + columns)
    mean = tl.load(statistics + COLUMNS + columns)
    variance = tl.load(statistics + 2 * COLUMNS + columns)
    sums = tl.full([BLOCK, COLUMNS], 0, tl.float64)
    squares = tl.full([BLOCK, COLUMNS], 0, tl.float64)
    for start in range(0, row_count, BLOCK):
        rows = start + tl.arange(0, BLOCK)[:, None]
        values = tl.load(data + rows * COLUMNS + columns[None, :], rows < row_count, 0.0)
        deviations = tl.where(rows < row_count, values - mean[None, :], 0.0)
        sums += deviations
        squares += deviations * deviations
    count = old_count + row_count
    shift = tl.sum(sums, 0) / count
    variance = (old_count * variance + tl.sum(squares, 0)) / count - shift * shift
    tl.debug_barrier()  # Every thread has read the old statistics.
    tl.store(statistics + columns, count)
    tl.store(statistics + COLUMNS + columns, mean + shift)
    tl.store(statistics + 2 * COLUMNS + columns, variance)


@triton.jit
def _store_mean_and_std(
    destination: tl.tensor, sums: tl.tensor, squares: tl.tensor, count: tl.tensor
) -> None:
    mean = tl.sum(sums, 0) / count
    tl.store(destination, mean)
    tl.store(destination + 1, tl.sqrt(tl.maximum(tl.sum(squares, 0) / count - mean * mean, 0.0)))


@triton.jit(do_not_specialize=["row_count"])
def summarize_rollout(
    run_indices: tl.tensor,
    parameters: Parameters,
    state: State,
    batch: Batch,
    row_count: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    """Update the running moments, and the log's EPISODE_COLUMNS if any episode ended."""
    run = tl.load(run_indices + tl.program_id(0))
    first_row = tl.program_id(0).to(tl.int64) * row_count
    if tl.load(parameters.normalize_observations + run) != 0:
        statistics = state.observation_statistics + run * 3 * OBSERVATION_STRIDE
        observations = batch.observations + first_row * OBSERVATION_STRIDE
        _update_moments(statistics, observations, row_count, OBSERVATION_STRIDE, BLOCK)
    if tl.load(parameters.normalize_rewards + run) != 0:
        discounted = batch.discounted_returns + first_row
        _update_moments(state.return_statistics + run * 3, discounted, row_count, 1, BLOCK)

    zeros = tl.full([BLOCK], 0, tl.float64)
    counts, return_sums, return_squares, length_sums, length_squares = (
        zeros,
        zeros,
        zeros,
        zeros,
        zeros,
    )
    max_returns, min_returns = zeros - INFINITY, zeros + INFINITY
    for start in range(0, row_count, BLOCK):
        rows = start + tl.arange(0, BLOCK)
        ended = tl.load(batch.statuses + first_row + rows, rows < row_count, RUNNING) != RUNNING
        returns = tl.load(batch.returns + first_row + rows, ended, 0.0).to(tl.float64)
        lengths = tl.load(batch.lengths + first_row + rows, ended, 0).to(tl.float64)
        counts += ended.to(tl.float64)
        return_sums += returns
        return_squares += returns * returns
        length_sums += lengths
        length_squares += lengths * lengths
        max_returns = tl.where(ended, tl.maximum(max_returns, returns), max_returns)
        min_returns = tl.where(ended, tl.minimum(min_returns, returns), min_returns)
    count = tl.sum(counts, 0)
    if count > 0:
        log_row = state.log_row + run * LOG_ROW_SIZE
        _store_mean_and_std(log_row, return_sums, return_squares, count)
        tl.store(log_row + 2, tl.max(max_returns, 0))
        tl.store(log_row + 3, tl.min(min_returns, 0))
        _store_mean_and_std(log_row + 4, length_sums, length_squares, count)
