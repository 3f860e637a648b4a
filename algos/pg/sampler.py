"""Sampling of complete, numbered episodes in several environments and samplers, without PyTorch.

Each environment has its own SplitMix64 stream of action noise, whose state is `streams[env_index]`.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ray_experiments.algos.common.policy import Policy, forward_rows
from ray_experiments.algos.pg.episodes import EpisodeBatch, count_needed_episodes
from ray_experiments.envs.control import catalog
from ray_experiments.envs.control.batched import RUNNING, TRUNCATED, UNSTABLE, BatchedEnv
from ray_experiments.envs.control.factory import EnvDefinition, get_step_limit
from ray_experiments.errors import InputError
from ray_experiments.jit import njit

_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)


MAX_UNLIMITED_STEPS = 1_000_000  # An episode with no time limit is an error after this many steps.
FREE = -1  # the position of an environment that runs no episode


@dataclass(frozen=True)
class EpisodeRequest:
    """A request to one sampler for some of a batch's episodes.

    Attributes:
        numbers: The episodes that it may sample, in order.
        steps: The response is the shortest prefix of `numbers` with this many steps, or all.
        mean_length: An estimate of their length, which affects the speed and never the response.
    """

    policy: Policy
    seed: int
    iteration: int
    numbers: Sequence[int]
    steps: int
    mean_length: float | None = None


def collect_batch(
    sample_requests: Callable[[list[EpisodeRequest]], Sequence[EpisodeBatch]],
    n_samplers: int,
    batch_size: int,
    policy: Policy,
    seed: int,
    iteration: int,
    mean_length: float | None = None,
) -> EpisodeBatch:
    """Return the shortest prefix of episodes 0, 1, 2, … that has at least `batch_size` steps.

    Each episode is seeded by `seed`, `iteration` and its own number, so the batch is the same with
    any number of samplers. In the first round, sampler i of n takes episodes i, i + n, i + 2n, …
    and all stop at the same number of steps. If lengths vary, a further round fills the gaps.

    Args:
        sample_requests: Takes up to `n_samplers` requests, and runs each on its own sampler.
        mean_length: An estimate of the episodes' length, such as the previous batch's. It affects
            the speed and never the batch.
    """
    n_used = min(n_samplers, math.ceil(batch_size / (mean_length or 1)))
    assignments: list[Sequence[int]] = [range(first, batch_size, n_used) for first in range(n_used)]
    steps = math.ceil(batch_size / n_used)
    parts: list[EpisodeBatch] = []  # the samplers' responses so far
    while True:
        requests = [
            EpisodeRequest(policy, seed, iteration, numbers, steps, mean_length)
            for numbers in assignments
        ]
        parts += sample_requests(requests)
        if len(parts) == 1:
            # A single sampler was asked for episodes 0, 1, 2, … and for all the steps, so its
            # response has no gaps and is already the batch.
            return parts[0]
        numbers = np.concatenate([part.numbers for part in parts])
        sampled = np.concatenate([part.lengths for part in parts])
        # Each episode's length by its number, or 0 if it is not yet sampled. The array goes one
        # past the highest number, so that it always has a 0, and `argmin` finds the first 0.
        lengths = np.zeros(numbers.max() + 2, np.int64)
        lengths[numbers] = sampled
        prefix = lengths[: lengths.argmin()]  # up to the first gap
        steps = batch_size - int(prefix.sum())
        if steps <= 0:
            in_order = np.argsort(numbers)[: count_needed_episodes(prefix, batch_size)]
            return EpisodeBatch.join(parts).take(in_order)
        mean_length = float(sampled.mean())
        missing = _list_likely_needed(lengths, batch_size, mean_length, float(sampled.std()))
        assignments = [missing[first::n_samplers] for first in range(min(n_samplers, len(missing)))]


def _list_likely_needed(lengths: np.ndarray, batch_size: int, mean: float, std: float) -> list[int]:
    """Return the numbers of the unsampled episodes that the batch will probably include."""
    padded = np.pad(lengths, (0, math.ceil(batch_size / mean)))
    expected = np.where(padded > 0, padded, mean)

    def list_unsampled(steps: float) -> np.ndarray:
        return np.flatnonzero(padded[: count_needed_episodes(expected, steps)] == 0)

    # One standard deviation of their total length makes yet another round unlikely.
    margin = std * math.sqrt(len(list_unsampled(batch_size)))
    return list_unsampled(batch_size + margin).tolist()


class EpisodeSampler:
    """A sampler of the episodes that an `EpisodeRequest` specifies.

    An episode depends only on the policy, the seed, the iteration and its own number.
    `ep_len`, `clip` and `inexact` are as for `catalog.make_batched`.
    """

    def __init__(
        self,
        definition: EnvDefinition,
        ep_len: int | None = None,
        clip: bool = False,
        inexact: bool = True,
    ) -> None:
        self._name = definition.name
        self._limit = ep_len or get_step_limit(definition)
        self._envs = catalog.make_batched(definition, clip=clip, ep_len=ep_len, inexact=inexact)
        self.steps_simulated = 0  # including those of episodes that proved unneeded

    def sample(self, request: EpisodeRequest) -> EpisodeBatch:
        state = _RequestState(self._envs, request, self._limit or MAX_UNLIMITED_STEPS)
        while state.start_episodes():
            state.step_until_episode_end()
            if self._limit is None and state.step_counts.max() >= MAX_UNLIMITED_STEPS:
                raise InputError(
                    f"An episode of {self._name} has not ended after "
                    f"{MAX_UNLIMITED_STEPS:,} steps, and the environment has no limit. Set ep_len."
                )
            state.release_envs()
        self.steps_simulated += state.rows
        return state.build_batch()

    def close(self) -> None:
        self._envs.close()


class _StepBuffer(NamedTuple):
    """A buffer with a row for each step, in the order taken, so that episodes are interleaved."""

    observations: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    positions: np.ndarray  # of the step's episode

    def double_capacity(self) -> "_StepBuffer":
        return _StepBuffer(*(np.concatenate([column, np.empty_like(column)]) for column in self))


class _RequestState:
    """One request in progress. An episode's position is its index in `request.numbers`."""

    def __init__(self, envs: BatchedEnv, request: EpisodeRequest, limit: int) -> None:
        self.envs, self.request, self.limit = envs, request, limit
        policy = request.policy
        sizes = (policy.observations.size, policy.actions.columns)
        if sizes != (envs.observations.shape[1], envs.actions.shape[1]):
            raise InputError(f"A policy with layers {policy.widths} does not fit this task.")
        self.network = policy.kernel_arguments
        seeds = np.random.SeedSequence(request.seed, spawn_key=(request.iteration,))
        self.key = seeds.generate_state(2, np.uint64)
        self.needed_count = len(request.numbers)  # falls once a prefix has enough steps

        # Indexed by environment.
        self.positions = np.full(envs.width, FREE)
        self.step_counts = np.zeros(envs.width, np.int64)  # steps since the episode began
        self.streams = np.zeros(envs.width, np.uint64)  # of action noise
        self.is_invalid = np.zeros(envs.width, np.bool_)  # the last action was not finite
        self.free = list(reversed(range(envs.width)))
        envs.statuses[:] = RUNNING  # the last request may have been interrupted

        # Indexed by position, and filled in as episodes end.
        self.lengths: list[int] = []
        self.outcomes: dict[int, tuple[int, np.ndarray]] = {}  # status and final observation

        self.rows = 0  # the number of buffer rows in use
        capacity = request.steps + min(limit, 1000) + envs.width
        self.buffer = _StepBuffer(
            np.empty((capacity, policy.observations.size), np.float32),
            np.empty((capacity, policy.actions.columns), np.float32),
            np.empty(capacity),
            np.empty(capacity, np.int64),
        )

    def start_episodes(self) -> bool:
        """Start the episodes that are very likely to be needed. Return whether any is running."""
        request, width = self.request, self.envs.width
        # Counting the steps of unfinished episodes keeps early, short ones from biasing this.
        mean_length = (self.rows + (request.mean_length or self.limit)) / (len(self.outcomes) + 1)
        # Allowing each running episode many more steps narrows the batch towards the end,
        # which costs less than simulating episodes only to discard them.
        allowance = min(self.limit, 1.5 * mean_length)
        while (
            self.free
            and len(self.lengths) < self.needed_count
            and self.rows + (width - len(self.free)) * allowance < request.steps
        ):
            env_index, position = self.free.pop(), len(self.lengths)
            seed = _seed_episode(self.key, request.numbers[position], self.streams, env_index)
            self.envs.reset(env_index, seed)
            self.positions[env_index], self.step_counts[env_index] = position, 0
            self.lengths.append(0)
        return len(self.free) < width

    def step_until_episode_end(self) -> None:
        envs = self.envs
        env_indices = (self.positions != FREE).nonzero()[0]
        # Gathered once, since this loop runs for every step.
        selection_arguments = (
            env_indices,
            *self.network,
            self.streams,
            envs.observations,
            envs.actions,
            self.is_invalid,
        )
        step_results = (envs.actions, envs.rewards, envs.statuses, self.is_invalid)
        record_arguments = (
            env_indices,
            *step_results,
            self.positions,
            self.step_counts,
            self.limit,
        )
        observations, actions, rewards, positions = self.buffer
        ended = False
        while not ended:
            if self.rows + len(env_indices) > len(observations):
                self.buffer = self.buffer.double_capacity()
                observations, actions, rewards, positions = self.buffer
            _select_actions(*selection_arguments, observations, self.rows)
            envs.step(env_indices)
            ended = _record_steps(*record_arguments, actions, rewards, positions, self.rows)
            self.rows += len(env_indices)

    def release_envs(self) -> None:
        """Record the episodes that have ended, and abandon those that cannot be needed."""
        for env_index in self.envs.statuses.nonzero()[0].tolist():
            position = self.positions.item(env_index)
            self.lengths[position] = self.step_counts.item(env_index)
            final_observation = self.envs.observations[env_index].copy()
            self.outcomes[position] = self.envs.statuses.item(env_index), final_observation
            self._release_env(env_index)
        if self.rows >= self.request.steps:
            running = self.positions != FREE
            lengths_so_far = np.array(self.lengths)
            lengths_so_far[self.positions[running]] = self.step_counts[running]
            self.needed_count = count_needed_episodes(lengths_so_far, self.request.steps)
            for env_index in (self.positions >= self.needed_count).nonzero()[0].tolist():
                self._release_env(env_index)

    def _release_env(self, env_index: int) -> None:
        self.positions[env_index], self.envs.statuses[env_index] = FREE, RUNNING
        self.free.append(env_index)

    def build_batch(self) -> EpisodeBatch:
        """Return the needed episodes, with their steps gathered from the buffer."""
        lengths = np.array(self.lengths[: self.needed_count])
        buffer = self.buffer
        rows = np.argsort(buffer.positions[: self.rows], kind="stable")[: lengths.sum()]
        outcomes = [self.outcomes[position] for position in range(len(lengths))]
        return EpisodeBatch(
            observations=buffer.observations.take(rows, axis=0),
            actions=buffer.actions.take(rows, axis=0),
            rewards=buffer.rewards[rows],
            numbers=np.array(self.request.numbers[: len(lengths)]),
            lengths=lengths,
            statuses=np.array([status for status, _ in outcomes]),
            final_observations=np.array([observation for _, observation in outcomes]),
        )


@njit
def _record_steps(
    env_indices: np.ndarray,
    actions: np.ndarray,
    rewards: np.ndarray,
    statuses: np.ndarray,
    is_invalid: np.ndarray,
    positions: np.ndarray,
    step_counts: np.ndarray,
    limit: int,
    buffer_actions: np.ndarray,
    buffer_rewards: np.ndarray,
    buffer_positions: np.ndarray,
    row: int,
) -> bool:
    """Buffer a step from `row` on, and apply the time `limit`. Return whether an episode ended."""
    ended = False
    for n, env_index in enumerate(env_indices):
        for j in range(actions.shape[1]):
            buffer_actions[row + n, j] = actions[env_index, j]
        buffer_rewards[row + n] = rewards[env_index]
        buffer_positions[row + n] = positions[env_index]
        step_counts[env_index] += 1
        if is_invalid[env_index]:
            statuses[env_index] = UNSTABLE
        elif statuses[env_index] == RUNNING and step_counts[env_index] >= limit:
            statuses[env_index] = TRUNCATED
        ended |= statuses[env_index] != RUNNING
    return ended


@njit(error_model="numpy", inline="always")
def _mix_bits(state: np.uint64) -> np.uint64:
    """Apply the output function of the SplitMix64 generator."""
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))


@njit(error_model="numpy", inline="always")
def _draw_uniform(streams: np.ndarray, env_index: int) -> float:
    """Return the next number in (0, 1] of the generator whose state is `streams[env_index]`."""
    streams[env_index] += _GOLDEN_GAMMA
    return (np.float64(_mix_bits(streams[env_index]) >> np.uint64(11)) + 1) * 2.0**-53


@njit(error_model="numpy")
def _seed_episode(key: np.ndarray, episode: int, streams: np.ndarray, env_index: int) -> int:
    """Seed the action noise of `env_index`, and return the seed for its reset.

    Both depend only on `key`, which is two uint64, and on the episode's number.
    """
    offset = np.uint64(episode) * _GOLDEN_GAMMA
    streams[env_index] = _mix_bits(key[0] + offset)
    return int(_mix_bits(key[1] + offset) >> np.uint64(33))  # 31 bits suit any simulator


@njit(error_model="numpy", inline="always")
def _sample_action(
    outputs: np.ndarray,
    weights: np.ndarray,
    choices: np.ndarray,
    streams: np.ndarray,
    env_index: int,
    action: np.ndarray,
) -> bool:
    """Draw `action`, one row, from the environment's stream. Return whether it is finite.

    Args:
        outputs: One row of logits or means. Logits are overwritten.
        weights: The policy's vector, which ends with any log standard deviations.
        choices: `ActionSpace.choices`, which is empty for a Gaussian.
    """
    checksum = 0.0  # a sum that is finite only if all its terms are
    first = 0
    for column in range(len(choices)):
        last = first + choices[column] - 1
        max_logit = outputs[first]
        for j in range(first, last + 1):
            max_logit = max(max_logit, outputs[j])
        total = 0.0
        for j in range(first, last + 1):  # logits become running sums of their exponentials
            total += math.exp(outputs[j] - max_logit)
            outputs[j] = total
        threshold = _draw_uniform(streams, env_index) * outputs[last]
        chosen = first
        while chosen < last and outputs[chosen] < threshold:
            chosen += 1
        action[column] = chosen - first
        checksum += total
        first = last + 1
    if len(choices) == 0:
        for j in range(len(action)):
            radius = math.sqrt(-2 * math.log(_draw_uniform(streams, env_index)))  # Box-Muller
            noise = radius * math.cos(2 * math.pi * _draw_uniform(streams, env_index))
            log_std = weights[len(weights) - len(action) + j]
            action[j] = outputs[j] + math.exp(log_std) * noise
            checksum += action[j]
    return math.isfinite(checksum)


@njit(error_model="numpy")
def _select_actions(
    env_indices: np.ndarray,
    weights: np.ndarray,
    widths: np.ndarray,
    relu: bool,
    normalizer: np.ndarray,
    choices: np.ndarray,
    streams: np.ndarray,
    observations: np.ndarray,
    actions: np.ndarray,
    is_invalid: np.ndarray,
    recorded_observations: np.ndarray,
    row: int,
) -> None:
    """Sample the `actions` of `env_indices`, and record their raw observations from `row` on.

    The five arguments after `env_indices` are `Policy.kernel_arguments`. An action that is not
    finite is flagged in `is_invalid` and replaced with zeros, which are safe to step.
    """
    for n, env_index in enumerate(env_indices):
        for i in range(observations.shape[1]):
            recorded_observations[row + n, i] = observations[env_index, i]
    outputs = forward_rows(
        weights, widths, relu, normalizer, recorded_observations[row : row + len(env_indices)]
    )
    for n, env_index in enumerate(env_indices):
        is_invalid[env_index] = not _sample_action(
            outputs[n], weights, choices, streams, env_index, actions[env_index]
        )
        if is_invalid[env_index]:
            for j in range(actions.shape[1]):
                actions[env_index, j] = 0
