"""The training loop of the off-policy algorithms: act, store the transitions, and update.

The order of events is Stable-Baselines3's. Every random number is a function of the run's seed and
of a step or update count, so the results do not depend on where training is interrupted.
"""

import math
import sys
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ray_experiments.algos.common.columns import EPISODE_COLUMNS
from ray_experiments.algos.common.off_policy_config import OffPolicyConfig
from ray_experiments.algos.common.policy import Policy, get_center_and_radius
from ray_experiments.algos.common.replay_buffer import (
    TRANSITION_COUNT,
    Minibatch,
    ReplayBuffer,
    begin_transitions,
    create_buffer,
    create_minibatch,
    finish_transitions,
    get_buffer_state,
    restore_buffer,
    sample_minibatch,
    truncate_latest_transition,
    update_priorities,
)
from ray_experiments.algos.common.rollout import (
    EpisodeStates,
    count_step,
    create_episode_states,
    end_episode,
    get_reset_seed,
    replay_episode,
    start_classic_episode,
)
from ray_experiments.algos.nn.mlp import MLP, create_mlp, initialize_uniformly
from ray_experiments.algos.nn.rng import draw_integer
from ray_experiments.envs.control import batched, catalog
from ray_experiments.envs.control.catalog import EnvInfo
from ray_experiments.envs.control.classic import batch as classic
from ray_experiments.envs.control.classic.batch import ClassicBatch
from ray_experiments.envs.control.factory import EnvDefinition
from ray_experiments.jit import compile_helper, compile_kernel, specialize_kernel

ADAM_EPSILON = 1e-8  # PyTorch's default
NO_TASK = -1  # in place of a compiled task's number: Python steps the environments

# Why the compiled loop returned
REACHED_STOP, DIVERGED, NEEDS_RESET, NEEDS_STEP = range(4)

# The entries of `LoopState.episode_statistics`. *_SQUARES are sums of squared deviations.
COUNT, MEAN_RETURN, RETURN_SQUARES, MEAN_LENGTH, LENGTH_SQUARES, MIN_RETURN, MAX_RETURN = range(7)


class LoopState(NamedTuple):
    """The training loop's settings (see `OffPolicyConfig`), and the arrays that it works on."""

    total_steps: int
    learning_starts: int
    train_frequency: int
    gradient_steps: int
    priority_beta: float
    action_key: int
    replay_key: int
    task: int  # the number of a compiled task, or NO_TASK
    step_limit: int
    action_scaling: np.ndarray  # (2, columns): the environment gets [0] + [1] * the agent's action
    actions: np.ndarray  # This array and the next two are the `BatchedEnv`'s.
    rewards: np.ndarray
    statuses: np.ndarray
    episode_statistics: np.ndarray  # of the episodes that ended since the log's last row
    update_sums: np.ndarray  # of the `update_columns` since the log's last row


class OffPolicyLearner[Config: OffPolicyConfig](ABC):
    """One run of an off-policy algorithm. A subclass supplies its agent and its compiled loop.

    Args:
        seed: Seeds the initial weights, the episodes, the actions and the minibatches.
        total_steps: The run's length, which is rounded up to a multiple of `n_envs`.
        row_count: The number of rows in the log, at most one for each step of the environments.

    Attributes:
        run_loop: The result of `compile_loop`.
        agent: The result of `create_agent`.
        batch: The minibatch of the latest update.
    """

    run_loop: ClassVar[Callable[..., int]]

    def __init__(
        self,
        config: Config,
        definition: EnvDefinition,
        env: EnvInfo,
        seed: int,
        total_steps: int,
        row_count: int,
    ) -> None:
        self.config, self.env, self.total_steps = config, env, total_steps
        self.diverged = False
        self._row_count, self._row_index = row_count, 0
        self._episode_columns = np.full(len(EPISODE_COLUMNS), math.nan)

        # Two generators, so that the episode keys do not depend on the networks' size.
        weight_rng, key_rng = np.random.default_rng(seed).spawn(2)
        action_key, replay_key = key_rng.integers(2**53, size=2).tolist()
        self.agent = self.create_agent(weight_rng)
        sizes = env.observations.size, env.actions.columns
        self.buffer = create_buffer(config, total_steps, *sizes)
        self.batch = create_minibatch(config.batch_size, *sizes)

        self._envs = envs = catalog.make_batched(definition, config.n_envs, ep_len=config.ep_len)
        episodes = create_episode_states(key_rng.integers(2**53, size=config.n_envs), env)
        self._episodes = episodes._replace(observations=envs.observations)
        # All environments' actions since the oldest current episode began, to replay after a resume
        self._recent_actions: deque[np.ndarray] = deque()
        self._loop = LoopState(
            total_steps=total_steps,
            learning_starts=config.learning_starts,
            train_frequency=config.train_frequency,
            gradient_steps=config.gradient_steps,
            priority_beta=config.priority_beta,
            action_key=action_key,
            replay_key=replay_key,
            task=envs.task if isinstance(envs, ClassicBatch) else NO_TASK,
            step_limit=config.ep_len or env.step_limit or sys.maxsize,
            action_scaling=(
                np.array([[0], [1]], np.float32)
                if env.actions.discrete
                else get_center_and_radius(env.actions)
            ),
            actions=envs.actions,
            rewards=envs.rewards,
            statuses=envs.statuses,
            episode_statistics=np.zeros(MAX_RETURN + 1),
            update_sums=np.zeros(len(config.update_columns)),
        )

    @abstractmethod
    def create_agent(self, rng: np.random.Generator) -> Any:
        """Return the networks and settings that the compiled functions take, as a named tuple."""

    @abstractmethod
    def get_agent_arrays(self) -> dict[str, np.ndarray]:
        """Return the agent's arrays that a checkpoint must hold."""

    @abstractmethod
    def get_policy(self) -> Policy:
        """Return a copy of the current policy."""

    def create_network(
        self, inputs: int, outputs: int, rng: np.random.Generator | None = None
    ) -> MLP:
        """Create a network with the config's hidden layers, and initialize it if given `rng`."""
        config = self.config
        hidden_layers = config.n_layers, config.size, config.activation
        network = create_mlp(
            inputs, outputs, *hidden_layers, layer_norm=config.layer_norm, sparse=True
        )
        if rng is not None:
            initialize_uniformly(network, rng)
        return network

    def create_policy(self, arrays: list[np.ndarray], **options: Any) -> Policy:
        """Return the policy of a network's unpadded `arrays`, with further `Policy` fields."""
        config, env = self.config, self.env
        hidden_layers = config.n_layers, config.size, config.activation
        return Policy(
            np.concatenate(arrays, axis=None),
            env.observations,
            env.actions,
            *hidden_layers,
            layer_norm=config.layer_norm,
            **options,
        )

    @property
    def step(self) -> int:
        """The number of steps so far, in all environments together."""
        return int(self.buffer.counts[TRANSITION_COUNT])

    @property
    def next_row_step(self) -> int:
        """The step at which the log's next row ends."""
        return self._get_row_start(self._row_index + 1)

    def train_until(self, step: int) -> None:
        """Train to the first multiple of `n_envs` at or after `step`, or to `next_row_step`."""
        stop = min(step, self.next_row_step)
        if self.diverged or self.step >= stop:
            return
        envs, episodes, recent_actions = self._envs, self._episodes, self._recent_actions
        run_loop, env_indices = self._specialized_loop, np.arange(envs.width)
        arguments = (*self._get_loop_arguments(), stop)
        event = NEEDS_RESET if self._loop.task == NO_TASK else run_loop(*arguments, False)
        while event in (NEEDS_STEP, NEEDS_RESET):
            if event == NEEDS_STEP:
                recent_actions.append(envs.actions.copy())
                envs.step(env_indices)
            else:
                for env_index in np.flatnonzero(episodes.lengths == 0).tolist():
                    envs.reset(env_index, get_reset_seed(episodes, env_index))
                for _ in range(len(recent_actions) - episodes.lengths.max()):
                    recent_actions.popleft()
            event = run_loop(*arguments, event == NEEDS_STEP)
        self.diverged = event == DIVERGED

    def train_iteration(self) -> tuple[dict[str, float], bool]:
        """Train to `next_row_step`. Return that row's columns, and whether the run diverged.

        A row in which no episode ended repeats the previous returns.
        """
        self.train_until(self.next_row_step)
        arrays = self.get_agent_arrays().values()
        self.diverged |= not all(np.isfinite(array).all() for array in arrays)

        statistics, update_sums = self._loop.episode_statistics, self._loop.update_sums
        if statistics[COUNT]:
            stds = np.sqrt(statistics[[RETURN_SQUARES, LENGTH_SQUARES]] / statistics[COUNT])
            self._episode_columns[:] = (
                *(statistics[MEAN_RETURN], stds[0], statistics[MAX_RETURN], statistics[MIN_RETURN]),
                *(statistics[MEAN_LENGTH], stds[1]),
            )
        first_step = self._get_row_start(self._row_index)
        update_count = self._count_updates(self.step) - self._count_updates(first_step)
        numbers = [*self._episode_columns, *update_sums / (update_count or math.nan)]
        names = EPISODE_COLUMNS + self.config.update_columns
        columns = dict(zip(names, map(float, numbers), strict=True))
        columns["TimestepsThisBatch"] = self.step - first_step
        statistics[:], update_sums[:] = 0, 0
        self._row_index += 1
        return columns, self.diverged

    def get_state(self) -> dict[str, np.ndarray]:
        """Return the arrays from which `load_state` resumes bit for bit.

        They are views, which are valid until training continues.
        """
        state = self._get_state_arrays()
        state["row_index"], state["diverged"] = np.array(self._row_index), np.array(self.diverged)
        recent_actions = np.array(self._recent_actions, np.float32)
        state["recent_actions"] = recent_actions.reshape(-1, *self._envs.actions.shape)
        return state | get_buffer_state(self.buffer)

    def load_state(self, state: dict[str, np.ndarray]) -> None:
        """Restore a new learner from `state`, and replay its environments' current episodes.

        It takes ownership of the buffer's transitions, and removes them from `state`.
        """
        for name, array in self._get_state_arrays().items():
            array[:] = state[name]
        self.buffer = restore_buffer(self.buffer, state)
        self._row_index, self.diverged = int(state["row_index"]), bool(state["diverged"])
        actions = state["recent_actions"]
        self._recent_actions = deque(np.array(actions))
        if self._loop.task != NO_TASK or self.diverged:
            return
        for env_index in np.flatnonzero(self._episodes.lengths).tolist():
            env_actions = actions[-self._episodes.lengths[env_index] :, env_index]
            expected = state["episode_observations"][env_index]
            if not replay_episode(self._envs, self._episodes, env_index, env_actions, expected):
                truncate_latest_transition(self.buffer, env_index)

    def close(self) -> None:
        self._envs.close()

    @cached_property
    def _specialized_loop(self) -> Callable[..., int]:
        return specialize_kernel(type(self).run_loop, *self._get_loop_arguments(), 0, False)

    def _get_loop_arguments(self) -> tuple[Any, ...]:
        return self.agent, self.buffer, self.batch, self._episodes, self._loop

    def _get_state_arrays(self) -> dict[str, np.ndarray]:
        return self.get_agent_arrays() | {
            "episode_columns": self._episode_columns,
            "episode_statistics": self._loop.episode_statistics,
            "update_sums": self._loop.update_sums,
            **{f"episode_{name}": array for name, array in self._episodes._asdict().items()},
        }

    def _get_row_start(self, row_index: int) -> int:
        steps_per_env = self.config.count_steps_per_env(self.total_steps)
        return -(-row_index * steps_per_env // self._row_count) * self.config.n_envs

    def _count_updates(self, step: int) -> int:
        config = self.config
        rounds = _count_rounds.py_func(
            step, config.n_envs, config.train_frequency, config.learning_starts
        )
        return rounds * config.gradient_steps


def compile_loop(select_actions: Any, handle_step: Any, update_agent: Any) -> Any:
    """Return an algorithm's compiled training loop. Each argument is a `compile_helper` function.

    Args:
        select_actions: `(agent, observations, actions, step, key)` fills `actions`, with one row
            for each environment. Box actions are in [−1, 1]. `step` counts all earlier steps.
        handle_step: `(agent, step)` follows each step of the environments, before any update.
        update_agent: `(agent, batch, update_count, key, sums)` learns from the minibatch, fills
            its `td_errors`, and adds the config's `update_columns` to `sums`. `update_count`
            includes this update.
    """

    def run_loop(
        agent: Any,
        buffer: ReplayBuffer,
        batch: Minibatch,
        episodes: EpisodeStates,
        loop: LoopState,
        stop: int,
        has_stepped: bool,
    ) -> int:
        """Train until step `stop`, or until Python must reset or step the environments.

        `has_stepped` is whether Python has just stepped them.
        """
        n_envs, actions, observations = buffer.n_envs, loop.actions, episodes.observations
        while True:
            if not has_stepped:
                for env_index in range(n_envs):
                    if episodes.lengths[env_index] == 0 and loop.task != NO_TASK:
                        start_classic_episode(loop.task, episodes, env_index)
                step = buffer.counts[TRANSITION_COUNT]
                key = draw_integer(loop.action_key, step)
                select_actions(agent, observations, actions, step, key)
                begin_transitions(buffer, observations, actions)
                if not _step_envs(loop, episodes):
                    return NEEDS_STEP
            has_stepped = False

            is_stable = _record_steps(loop, episodes)
            finish_transitions(buffer, loop.rewards, loop.statuses, observations)
            if not is_stable:
                return DIVERGED
            step = buffer.counts[TRANSITION_COUNT]
            handle_step(agent, step)

            if step > loop.learning_starts and step // n_envs % loop.train_frequency == 0:
                progress = min(1.0, step / loop.total_steps)
                beta = loop.priority_beta + (1 - loop.priority_beta) * progress
                rounds = _count_rounds(step, n_envs, loop.train_frequency, loop.learning_starts)
                for index in range(
                    (rounds - 1) * loop.gradient_steps, rounds * loop.gradient_steps
                ):
                    sample_minibatch(buffer, batch, beta, draw_integer(loop.replay_key, 2 * index))
                    key = draw_integer(loop.replay_key, 2 * index + 1)
                    update_agent(agent, batch, index + 1, key, loop.update_sums)
                    for total in loop.update_sums:
                        if not math.isfinite(total):
                            return DIVERGED
                    if buffer.prioritized:
                        update_priorities(buffer, batch)

            if step >= stop:
                return REACHED_STOP
            if loop.task == NO_TASK:
                for length in episodes.lengths:
                    if length == 0:
                        return NEEDS_RESET

    # Numba names machine code after `__qualname__`. Cached variants need distinct symbols.
    run_loop.__qualname__ += f".{update_agent.__module__}"
    return compile_kernel(run_loop)


@compile_helper
def _count_rounds(step: int, n_envs: int, train_frequency: int, learning_starts: int) -> int:
    """Return the number of rounds of updates that follow the steps up to and including `step`."""
    round_steps = n_envs * train_frequency
    return max(0, step // round_steps - learning_starts // round_steps)


@compile_helper
def _step_envs(loop: LoopState, episodes: EpisodeStates) -> bool:
    """Scale the agent's actions, and step a compiled task. Return False for any other task."""
    actions, scaling = loop.actions, loop.action_scaling
    for env_index in range(len(actions)):
        for i in range(actions.shape[1]):
            # A diverged run stops after this step. The simulator gets only finite actions.
            action = actions[env_index, i] if math.isfinite(actions[env_index, i]) else 0
            actions[env_index, i] = scaling[0, i] + scaling[1, i] * action
        if loop.task != NO_TASK:
            loop.rewards[env_index], loop.statuses[env_index] = classic.step(
                loop.task,
                episodes.states[env_index],
                np.float64(actions[env_index, 0]),
                episodes.observations[env_index],
            )
    return loop.task != NO_TASK


@compile_helper
def _record_steps(loop: LoopState, episodes: EpisodeStates) -> bool:
    """Apply the time limit, and record ended episodes. Return whether every step was stable."""
    statistics, is_stable = loop.episode_statistics, True
    for env_index in range(len(loop.rewards)):
        reward = loop.rewards[env_index]
        status = count_step(episodes, env_index, reward, loop.statuses[env_index], loop.step_limit)
        loop.statuses[env_index] = status
        is_stable &= status != batched.UNSTABLE and math.isfinite(reward)
        for i in range(episodes.observations.shape[1]):
            is_stable &= math.isfinite(episodes.observations[env_index, i])
        if status == batched.RUNNING:
            continue
        episode_return = episodes.returns[env_index]
        if statistics[COUNT] == 0 or episode_return < statistics[MIN_RETURN]:
            statistics[MIN_RETURN] = episode_return
        if statistics[COUNT] == 0 or episode_return > statistics[MAX_RETURN]:
            statistics[MAX_RETURN] = episode_return
        statistics[COUNT] += 1
        length = np.float64(episodes.lengths[env_index])
        for mean, value in ((MEAN_RETURN, episode_return), (MEAN_LENGTH, length)):
            deviation = value - statistics[mean]  # Welford's method
            statistics[mean] += deviation / statistics[COUNT]
            statistics[mean + 1] += deviation * (value - statistics[mean])
        end_episode(episodes, env_index)
    return is_stable
