"""Fixed-length rollouts of an `MLP` actor in several environments, with any action selection.

An environment's steps depend only on the policy and on its own episode keys, never on the other
environments. So any number of samplers, each with some of the environments, collect the same batch.
"""

import functools
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ray_experiments.algos.common.normalization import normalize_component
from ray_experiments.algos.nn.mlp import CHUNK_ROWS, MLP, forward
from ray_experiments.algos.nn.rng import draw_integer, draw_normal, draw_uniform
from ray_experiments.envs.control import batched, catalog
from ray_experiments.envs.control.batched import RUNNING, BatchedEnv
from ray_experiments.envs.control.catalog import EnvInfo
from ray_experiments.envs.control.classic import batch as classic
from ray_experiments.envs.control.classic.batch import ClassicBatch
from ray_experiments.envs.control.factory import EnvDefinition
from ray_experiments.jit import compile_inline, compile_kernel

# Counts in an episode key's random sequence. A batch that begins at the episode's step t derives
# its noise from count t, so these are negative.
NEXT_KEY, FIRST_STATE = -1, -2


class RolloutBatch(NamedTuple):
    """One row per step, ordered by environment and then by time."""

    observations: np.ndarray
    actions: np.ndarray  # as sampled, before any clipping
    log_probabilities: np.ndarray
    rewards: np.ndarray
    statuses: np.ndarray  # RUNNING, TERMINATED, TRUNCATED or UNSTABLE
    next_observations: np.ndarray  # before any reset
    returns: np.ndarray  # the episode's undiscounted return, including this step
    lengths: np.ndarray  # the episode's length, including this step


def create_batch(steps: int, env_info: EnvInfo) -> RolloutBatch:
    return RolloutBatch(
        observations=np.zeros((steps, env_info.observations.size), np.float32),
        actions=np.zeros((steps, env_info.actions.columns), np.float32),
        log_probabilities=np.zeros(steps, np.float32),
        rewards=np.zeros(steps),
        statuses=np.zeros(steps, np.int8),
        next_observations=np.zeros((steps, env_info.observations.size), np.float32),
        returns=np.zeros(steps),
        lengths=np.zeros(steps, np.int64),
    )


class EpisodeStates(NamedTuple):
    """The state of each environment's current episode. An episode of length 0 needs a reset."""

    keys: np.ndarray  # Each seeds its episode's random numbers and the next episode's key.
    lengths: np.ndarray
    returns: np.ndarray
    observations: np.ndarray  # the latest
    states: np.ndarray  # of a compiled task. Other environments are replayed instead.


def create_episode_states(keys: np.ndarray, env_info: EnvInfo) -> EpisodeStates:
    return EpisodeStates(
        keys=keys,
        lengths=np.zeros(len(keys), np.int64),
        returns=np.zeros(len(keys)),
        observations=np.zeros((len(keys), env_info.observations.size), np.float32),
        states=np.zeros((len(keys), classic.STATE_SIZE)),
    )


@dataclass(frozen=True, eq=False)
class RolloutRequest:
    """The complete input of a sampler for one iteration, so that a new sampler can take over.

    Attributes:
        steps_per_env: The number of steps in each environment.
        weights, normalizer: The actor's weights, and its normalizer or NO_NORMALIZER.
        selection_parameters: The last argument of the sampler's `select_action`.
        episodes: The state of the sampler's environments.
        actions_so_far: The actions of each environment's current episode. A new sampler replays
            them to reach the same state.
    """

    iteration: int
    steps_per_env: int
    weights: np.ndarray
    normalizer: np.ndarray
    selection_parameters: np.ndarray
    episodes: EpisodeStates
    actions_so_far: list[np.ndarray]

    def split(self, sampler_count: int) -> list["RolloutRequest"]:
        """Return requests for `sampler_count` samplers, each with some of the environments."""
        return [
            replace(
                self,
                episodes=EpisodeStates(*(array[indices] for array in self.episodes)),
                actions_so_far=[self.actions_so_far[index] for index in indices],
            )
            for indices in np.array_split(np.arange(len(self.actions_so_far)), sampler_count)
        ]


class Rollout(NamedTuple):
    """A batch, and the environments' state after it, as in `RolloutRequest`."""

    batch: RolloutBatch
    episodes: EpisodeStates
    actions_so_far: list[np.ndarray]


def join_rollouts(rollouts: Sequence[Rollout]) -> Rollout:
    """Join the responses to a split request into the rollout that one sampler would return."""
    batches, episodes, actions = zip(*rollouts, strict=True)
    return Rollout(
        RolloutBatch(*(np.concatenate(arrays) for arrays in zip(*batches, strict=True))),
        EpisodeStates(*(np.concatenate(arrays) for arrays in zip(*episodes, strict=True))),
        [env_actions for sampler_actions in actions for env_actions in sampler_actions],
    )


class RolloutSampler:
    """The sampler of one run. It creates as many environments as its first request has.

    Args:
        actor: The network that receives each request's weights.
        select_action: A `compile_inline` function `(outputs, row, action, parameters) -> float`.
            It replaces the noise in `action` with the action for the actor's `outputs[:, row]`, and
            returns its log-probability. The noise is uniform in [0, 1) for a discrete action space,
            and otherwise standard normal. `parameters` is the request's `selection_parameters`.
        ep_len: The time limit, if it is not the environment's own.
    """

    def __init__(
        self,
        definition: EnvDefinition,
        env_info: EnvInfo,
        actor: MLP,
        select_action: Callable[..., float],
        ep_len: int | None = None,
    ) -> None:
        self._definition, self._info = definition, env_info
        self._actor, self._ep_len = actor, ep_len
        self._select_actions, self._roll_out_classic = _create_kernels(select_action)
        self._batch: RolloutBatch = create_batch(0, env_info)
        self._limit = ep_len or env_info.step_limit or sys.maxsize
        self._next_iteration: int | None = None  # None until the environments are made

    def sample(self, request: RolloutRequest) -> Rollout:
        """Collect an iteration's steps. The next call overwrites the returned arrays."""
        if request.iteration != self._next_iteration:
            self._restore_envs(request)
        self._next_iteration = request.iteration + 1
        self._actor.weights[:] = request.weights
        row_count = self._envs.width * request.steps_per_env
        if len(self._batch.rewards) != row_count:
            self._batch = create_batch(row_count, self._info)
        # Copies, because arrays that come through Ray are read-only, and Numba would recompile.
        policy = (self._actor, request.normalizer.copy(), request.selection_parameters.copy())
        envs, episodes, batch = self._envs, self._episodes, self._batch
        _draw_noise(episodes, batch.actions, self._info.actions.discrete)
        if isinstance(envs, ClassicBatch):
            self._roll_out_classic(envs.task, *policy, episodes, batch, envs.actions, self._limit)
            return Rollout(batch, episodes, request.actions_so_far)

        env_indices = np.arange(envs.width)
        ended = True
        for step in range(request.steps_per_env):
            if ended:
                for env_index in np.flatnonzero(episodes.lengths == 0).tolist():
                    envs.reset(env_index, get_reset_seed(episodes, env_index))
            self._select_actions(*policy, episodes, batch, step, envs.actions)
            envs.step(env_indices)
            ended = _record_steps(episodes, batch, step, envs.rewards, envs.statuses, self._limit)
        return Rollout(batch, episodes, self._extend_actions(request.actions_so_far))

    def close(self) -> None:
        if self._next_iteration is not None:
            self._envs.close()
        self._next_iteration = None

    def _restore_envs(self, request: RolloutRequest) -> None:
        """Create new environments, and restore them to the state in `request`."""
        self.close()
        width = len(request.actions_so_far)
        self._envs = catalog.make_batched(self._definition, width, ep_len=self._ep_len)
        episodes = create_episode_states(np.zeros(width, np.int64), self._info)
        self._episodes = episodes._replace(observations=self._envs.observations)
        for array, source in zip(self._episodes, request.episodes, strict=True):
            array[:] = source
        for env_index, actions in enumerate(request.actions_so_far):
            if len(actions):
                expected = request.episodes.observations[env_index]
                replay_episode(self._envs, self._episodes, env_index, actions, expected)

    def _extend_actions(self, actions_so_far: list[np.ndarray]) -> list[np.ndarray]:
        """Return the actions of each environment's current episode, including the new batch's."""
        new_actions = np.split(self._batch.actions, self._envs.width)
        extended = []
        for old, new, length in zip(
            actions_so_far, new_actions, self._episodes.lengths, strict=True
        ):
            actions = np.concatenate([old, new])
            extended.append(actions[len(actions) - length :])
        return extended


def get_reset_seed(episodes: EpisodeStates, env_index: int) -> int:
    return int(episodes.keys[env_index]) % 2**31  # 31 bits suit any simulator.


def replay_episode(
    envs: BatchedEnv,
    episodes: EpisodeStates,
    env_index: int,
    actions: np.ndarray,
    expected: np.ndarray,
) -> bool:
    """Replay `actions` from the reset. Return whether the observation is then `expected`.

    If it is not, the episode is dropped.
    """
    envs.reset(env_index, get_reset_seed(episodes, env_index))
    env_indices = np.array([env_index])
    for action in actions:
        envs.actions[env_index] = action
        envs.step(env_indices)
        if envs.statuses[env_index] != RUNNING:
            break
    else:
        if np.array_equal(envs.observations[env_index], expected):
            return True
    episodes.lengths[env_index], episodes.returns[env_index] = 0, 0.0
    return False


@compile_inline
def start_classic_episode(task: int, episodes: EpisodeStates, env_index: int) -> None:
    """Reset an environment of the compiled classic task `task`, from its episode's key."""
    state = episodes.states[env_index]
    for i in range(len(state)):
        state[i] = draw_uniform(episodes.keys[env_index], FIRST_STATE - i)
    classic.start(task, state, episodes.observations[env_index])


@compile_inline
def count_step(
    episodes: EpisodeStates, env_index: int, reward: float, status: int, limit: int
) -> int:
    """Add a step to its episode's length and return. Return `status`, after the time `limit`."""
    episodes.lengths[env_index] += 1
    episodes.returns[env_index] += reward
    if status == batched.RUNNING and episodes.lengths[env_index] >= limit:
        return batched.TRUNCATED
    return status


@compile_inline
def end_episode(episodes: EpisodeStates, env_index: int) -> None:
    """Advance to the next episode's key, and mark the environment as needing a reset."""
    episodes.keys[env_index] = draw_integer(episodes.keys[env_index], NEXT_KEY)
    episodes.lengths[env_index], episodes.returns[env_index] = 0, 0.0


@compile_kernel
def _draw_noise(episodes: EpisodeStates, actions: np.ndarray, discrete: bool) -> None:
    """Fill a batch's `actions` with the noise that `select_action` turns into actions."""
    rows, parts = actions.shape
    steps = rows // len(episodes.keys)
    for env_index in range(len(episodes.keys)):
        key = draw_integer(episodes.keys[env_index], episodes.lengths[env_index])
        for step in range(steps):
            for part in range(parts):
                count = step * parts + part
                noise = draw_uniform(key, count) if discrete else draw_normal(key, count)
                actions[env_index * steps + step, part] = noise


@functools.cache
def _create_kernels(select_action: Any) -> tuple[Any, Any]:
    """Return the compiled `select_actions` and `roll_out_classic` for one `select_action`."""

    def select_actions(
        actor: MLP,
        normalizer: np.ndarray,
        parameters: np.ndarray,
        episodes: EpisodeStates,
        batch: RolloutBatch,
        step: int,
        actions: np.ndarray,
    ) -> None:
        """Write each environment's action to `actions`, and record it in `batch` at `step`."""
        env_count, inputs = episodes.observations.shape
        steps = len(batch.rewards) // env_count
        for first in range(0, env_count, CHUNK_ROWS):
            count = min(CHUNK_ROWS, env_count - first)
            for n in range(count):
                for i in range(inputs):
                    value = episodes.observations[first + n, i]
                    batch.observations[(first + n) * steps + step, i] = value
                    actor.activations[0, n, i] = normalize_component(value, normalizer, i)
            forward(actor, count)
            for n in range(count):
                row = (first + n) * steps + step
                action = batch.actions[row]
                batch.log_probabilities[row] = select_action(actor.outputs, n, action, parameters)
                for part in range(len(action)):
                    # A diverged run stops after this batch. The simulator gets only finite actions.
                    actions[first + n, part] = action[part] if math.isfinite(action[part]) else 0

    def roll_out_classic(
        task: int,
        actor: MLP,
        normalizer: np.ndarray,
        parameters: np.ndarray,
        episodes: EpisodeStates,
        batch: RolloutBatch,
        actions: np.ndarray,
        limit: int,
    ) -> None:
        """Fill `batch` from the compiled classic task `task`, without returning to Python."""
        env_count = len(episodes.keys)
        for step in range(len(batch.rewards) // env_count):
            for env_index in range(env_count):
                if episodes.lengths[env_index] == 0:
                    start_classic_episode(task, episodes, env_index)
            select_inline(actor, normalizer, parameters, episodes, batch, step, actions)
            for env_index in range(env_count):
                state, action = episodes.states[env_index], np.float64(actions[env_index, 0])
                reward, status = classic.step(task, state, action, episodes.observations[env_index])
                _record_step(episodes, batch, env_index, step, reward, status, limit)

    # Numba names machine code after `__qualname__`. Cached variants need distinct symbols.
    for function in (select_actions, roll_out_classic):
        function.__qualname__ += f".{select_action.__module__}.{select_action.__qualname__}"
    select_inline = compile_inline(select_actions)
    return compile_kernel(select_actions), compile_kernel(roll_out_classic)


@compile_inline
def _record_step(
    episodes: EpisodeStates,
    batch: RolloutBatch,
    env_index: int,
    step: int,
    reward: float,
    status: int,
    limit: int,
) -> bool:
    """Record a step's results, applying the time `limit`. Return whether the episode ended."""
    row = env_index * (len(batch.rewards) // len(episodes.keys)) + step
    status = count_step(episodes, env_index, reward, status, limit)
    batch.rewards[row], batch.statuses[row] = reward, status
    batch.returns[row], batch.lengths[row] = (
        episodes.returns[env_index],
        episodes.lengths[env_index],
    )
    for i in range(episodes.observations.shape[1]):
        batch.next_observations[row, i] = episodes.observations[env_index, i]
    if status == batched.RUNNING:
        return False
    end_episode(episodes, env_index)
    return True


@compile_kernel
def _record_steps(
    episodes: EpisodeStates,
    batch: RolloutBatch,
    step: int,
    rewards: np.ndarray,
    statuses: np.ndarray,
    limit: int,
) -> bool:
    """Record the step of every environment. Return whether any episode ended."""
    ended = False
    for env_index in range(len(rewards)):
        ended |= _record_step(
            episodes, batch, env_index, step, rewards[env_index], statuses[env_index], limit
        )
    return ended


@compile_kernel
def is_stable(batch: RolloutBatch) -> bool:
    """Return whether no step is UNSTABLE, and every observation and reward is finite."""
    stable = True
    for row in range(len(batch.rewards)):
        stable &= batch.statuses[row] != batched.UNSTABLE and math.isfinite(batch.rewards[row])
        for i in range(batch.observations.shape[1]):
            stable &= math.isfinite(batch.observations[row, i] - batch.next_observations[row, i])
    return stable


@compile_kernel
def summarize_ended_episodes(batch: RolloutBatch, columns: np.ndarray) -> None:
    """Fill `columns` with the EPISODE_COLUMNS. Leave it unchanged if no episode ended."""
    count, total_return, total_length = 0.0, 0.0, 0.0
    max_return, min_return = -math.inf, math.inf
    for row in range(len(batch.statuses)):
        if batch.statuses[row] != batched.RUNNING:
            count += 1
            total_return += batch.returns[row]
            total_length += batch.lengths[row]
            max_return = max(max_return, batch.returns[row])
            min_return = min(min_return, batch.returns[row])
    if count == 0:
        return
    mean_return, mean_length = total_return / count, total_length / count
    return_squares, length_squares = 0.0, 0.0
    for row in range(len(batch.statuses)):
        if batch.statuses[row] != batched.RUNNING:
            return_squares += math.pow(batch.returns[row] - mean_return, 2.0)
            length_squares += math.pow(batch.lengths[row] - mean_length, 2.0)
    columns[0], columns[1] = mean_return, math.sqrt(return_squares / count)
    columns[2], columns[3] = max_return, min_return
    columns[4], columns[5] = mean_length, math.sqrt(length_squares / count)
