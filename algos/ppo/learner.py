"""Proximal policy optimisation (Schulman et al. 2017, arXiv 1707.06347).

`PPOLearner.iterate` is one pass of the paper's Algorithm 1: collect a batch, estimate advantages,
and optimise the clipped surrogate (`update.py`).
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ray_experiments.algos.common.columns import EPISODE_COLUMNS, PPO_UPDATE_COLUMNS
from ray_experiments.algos.common.gae import fill_advantages
from ray_experiments.algos.common.normalization import (
    MAX_NORMALIZED,
    NO_NORMALIZER,
    compute_normalizer,
    create_statistics,
    fill_discounted_returns,
    normalize_observations,
    update_statistics,
)
from ray_experiments.algos.common.policy import Policy
from ray_experiments.algos.common.rollout import (
    EpisodeStates,
    Rollout,
    RolloutBatch,
    RolloutRequest,
    RolloutSampler,
    create_episode_states,
    is_stable,
    summarize_ended_episodes,
)
from ray_experiments.algos.nn.distributions import sample_categorical, sample_gaussian
from ray_experiments.algos.nn.mlp import (
    CHUNK_ROWS,
    MLP,
    create_mlp,
    forward,
    get_unpadded_views,
    initialize_weights,
)
from ray_experiments.algos.ppo.config import PPOConfig
from ray_experiments.algos.ppo.update import TrainingSamples, create_optimizer, update_networks
from ray_experiments.envs.control import batched
from ray_experiments.envs.control.catalog import EnvInfo
from ray_experiments.envs.control.factory import EnvDefinition
from ray_experiments.jit import compile_helper, compile_inline, compile_kernel


class PPOLearner:
    """One run of PPO.

    Args:
        seed: Seeds the initial weights, the episodes, the actions and the shuffles.
        iterations: The run's length, over which the learning rates are annealed.
    """

    def __init__(self, config: PPOConfig, env: EnvInfo, seed: int, iterations: int) -> None:
        self.config, self.env, self.iterations = config, env, iterations
        self.iteration = 0
        self.diverged = False

        # Two generators, so that the episode keys do not depend on the networks' size.
        weight_rng, key_rng = np.random.default_rng(seed).spawn(2)
        self.actor, self.critic = create_actor(config, env), create_critic(config, env)
        initialize_weights(self.actor, 0.01, weight_rng, config.log_std)
        initialize_weights(self.critic, 1.0, weight_rng)
        self.optimizer = create_optimizer(config, env.actions, self.actor, self.critic)
        self._shuffle_key = int(key_rng.integers(2**53))
        self._episodes = create_episode_states(key_rng.integers(2**53, size=config.n_envs), env)
        self._actions_so_far = [np.zeros((0, env.actions.columns), np.float32)] * config.n_envs

        self._observation_statistics = create_statistics(env.observations.size)
        self._return_statistics = create_statistics(1)
        self._discounted_returns = np.zeros(config.n_envs)
        self._episode_columns = np.full(len(EPISODE_COLUMNS), math.nan)
        self._values = _create_values(config.steps_per_iteration)
        self._advantages = np.zeros(config.steps_per_iteration, np.float32)

    def iterate(
        self, sample: Callable[[RolloutRequest], Rollout], batch_size: int | None = None
    ) -> dict[str, float]:
        """Learn from one batch, which `sample` collects, and return the log's columns.

        `batch_size` replaces the config's for a run's last batch, which may be shorter.
        """
        config = self.config
        steps_per_env = math.ceil((batch_size or config.batch_size) / config.n_envs)
        row_count = steps_per_env * config.n_envs
        if row_count != len(self._advantages):
            self._values = _create_values(row_count)
            self._advantages = np.zeros(row_count, np.float32)
        values, advantages = self._values, self._advantages

        # Run the current policy in each environment.
        policy = (self.actor.weights, self._get_normalizer(), self.optimizer.choices)
        request = RolloutRequest(
            self.iteration, steps_per_env, *policy, self._episodes, self._actions_so_far
        )
        batch, self._episodes, self._actions_so_far = sample(request)
        summarize_ended_episodes(batch, self._episode_columns)
        if not is_stable(batch):
            self.diverged = True
            return self._get_columns()
        if config.normalize_observations:
            self._normalize_observations(batch)
        if config.normalize_rewards:
            self._normalize_rewards(batch)

        # Estimate advantages.
        _fill_values(self.critic, batch, steps_per_env, values)
        fill_advantages(batch.rewards, *values, config.discount, config.gae_lambda, advantages)

        # Optimise the surrogate, for several epochs of minibatches.
        samples = TrainingSamples(
            batch.observations, batch.actions, batch.log_probabilities, values.current, advantages
        )
        rate_factor = 1 - self.iteration / self.iterations if config.anneal else 1.0
        key = self._shuffle_key + self.iteration
        minibatch_count = math.ceil(config.steps_per_iteration / config.minibatch_size)
        adam_steps = self.iteration * config.epochs * minibatch_count
        self.diverged = not update_networks(
            self.actor, self.critic, samples, self.optimizer, adam_steps, rate_factor, key
        )
        self.iteration += 1
        return self._get_columns()

    def get_policy(self) -> Policy:
        """Return a copy of the current actor, with its observation normalizer."""
        config, env = self.config, self.env
        vector = np.concatenate(
            [view.ravel() for view in get_unpadded_views(self.actor, self.actor.weights)]
        )
        normalizer = self._get_normalizer() if config.normalize_observations else None
        network = (config.n_layers, config.size, config.activation)
        return Policy(
            vector,
            env.observations,
            env.actions,
            *network,
            normalizer,
            layer_norm=config.layer_norm,
        )

    def get_state(self) -> dict[str, np.ndarray]:
        """Return copies of the arrays from which `load_state` resumes bit for bit."""
        state = {name: array.copy() for name, array in self._get_state_arrays().items()}
        state["iteration"] = np.array(self.iteration)
        state["actions_so_far"] = np.concatenate(self._actions_so_far)
        state["action_counts"] = np.array([len(actions) for actions in self._actions_so_far])
        return state

    def load_state(self, state: dict[str, np.ndarray]) -> None:
        """Restore a new learner from `state`. It must then be used with a new sampler."""
        for name, array in self._get_state_arrays().items():
            array[:] = state[name]
        self.iteration = int(state["iteration"])
        boundaries = np.cumsum(state["action_counts"])[:-1]
        self._actions_so_far = np.split(state["actions_so_far"], boundaries)

    def _get_state_arrays(self) -> dict[str, np.ndarray]:
        early_stops = {"skipped_steps": self.optimizer.skipped_steps}
        return {
            **(early_stops if self.config.target_kl else {}),
            "actor": self.actor.weights,
            "critic": self.critic.weights,
            "actor_moments": self.optimizer.actor_moments,
            "critic_moments": self.optimizer.critic_moments,
            "observation_statistics": self._observation_statistics,
            "return_statistics": self._return_statistics,
            "discounted_returns": self._discounted_returns,
            "episode_columns": self._episode_columns,
            **{f"episode_{name}": getattr(self._episodes, name) for name in EpisodeStates._fields},
        }

    def _get_normalizer(self) -> np.ndarray:
        if self.config.normalize_observations:
            return compute_normalizer(self._observation_statistics)
        return NO_NORMALIZER

    def _normalize_observations(self, batch: RolloutBatch) -> None:
        """Normalize the batch's observations as during sampling, and update the statistics.

        The statistics change only here, so that rollout actors need not share them each step.
        """
        normalizer = self._get_normalizer()
        update_statistics(self._observation_statistics, batch.observations)
        normalize_observations(batch.observations, normalizer)
        normalize_observations(batch.next_observations, normalizer)

    def _normalize_rewards(self, batch: RolloutBatch) -> None:
        rewards = batch.rewards
        returns = np.empty((len(rewards), 1))
        fill_discounted_returns(
            rewards, batch.statuses, self.config.discount, self._discounted_returns, returns
        )
        update_statistics(self._return_statistics, returns)
        rewards *= compute_normalizer(self._return_statistics)[1, 0]
        rewards.clip(-MAX_NORMALIZED, MAX_NORMALIZED, out=rewards)

    def _get_columns(self) -> dict[str, float]:
        numbers = self._episode_columns.tolist() + self.optimizer.statistics.tolist()
        columns = dict(zip(EPISODE_COLUMNS + PPO_UPDATE_COLUMNS, numbers, strict=True))
        columns["TimestepsThisBatch"] = len(self._advantages)
        return columns


@compile_inline
def _sample_action(outputs: np.ndarray, row: int, action: np.ndarray, choices: np.ndarray) -> float:
    """Sample `action` from the policy. `choices` is empty for a Gaussian."""
    if len(choices):
        return sample_categorical(outputs, row, action, choices)
    return sample_gaussian(outputs, row, action)


class PPOSampler(RolloutSampler):
    """A rollout sampler that draws actions from PPO's stochastic policy."""

    def __init__(self, definition: EnvDefinition, env_info: EnvInfo, config: PPOConfig) -> None:
        actor = create_actor(config, env_info)
        super().__init__(definition, env_info, actor, _sample_action, config.ep_len)


def create_actor(config: PPOConfig, env: EnvInfo) -> MLP:
    """Create a network that outputs logits, or Gaussian means and log standard deviations."""
    return create_mlp(
        env.observations.size,
        env.actions.outputs,
        config.n_layers,
        config.size,
        config.activation,
        log_std_count=0 if env.actions.discrete else env.actions.outputs,
        layer_norm=config.layer_norm,
    )


def create_critic(config: PPOConfig, env: EnvInfo) -> MLP:
    """Create a network that outputs an observation's value."""
    hidden_layers = config.n_layers, config.size, config.activation
    return create_mlp(env.observations.size, 1, *hidden_layers, layer_norm=config.layer_norm)


class ValueEstimates(NamedTuple):
    """The critic's estimates for each step of a batch, as `fill_advantages` takes them."""

    current: np.ndarray  # the value of its observation
    next: np.ndarray  # the value of the next observation, which is 0 after a termination
    last_steps: np.ndarray  # whether it is its episode's last step in this batch


def _create_values(steps: int) -> ValueEstimates:
    return ValueEstimates(
        np.zeros(steps, np.float32), np.zeros(steps, np.float32), np.zeros(steps, bool)
    )


@compile_kernel
def _fill_values(
    critic: MLP, batch: RolloutBatch, steps_per_env: int, values: ValueEstimates
) -> None:
    """Fill `values` with the critic's estimates.

    An episode truncated by a time limit or the batch's end bootstraps from its last state.
    """
    rows = len(batch.rewards)
    for first in range(0, rows, CHUNK_ROWS):
        _evaluate_critic(
            critic, batch.observations, first, min(CHUNK_ROWS, rows - first), values.current
        )
    for first in range(0, rows, steps_per_env):
        stop = first + steps_per_env
        for row in range(first, stop):
            values.last_steps[row] = batch.statuses[row] != batched.RUNNING or row == stop - 1
            if not values.last_steps[row]:
                values.next[row] = values.current[row + 1]
            elif batch.statuses[row] == batched.TERMINATED:
                values.next[row] = 0
            else:
                _evaluate_critic(critic, batch.next_observations, row, np.int64(1), values.next)


@compile_helper
def _evaluate_critic(
    critic: MLP, observations: np.ndarray, first: int, count: int, out: np.ndarray
) -> None:
    """Write the values of `count` rows, starting at `first`, to the same rows of `out`."""
    for n in range(count):
        for i in range(observations.shape[1]):
            critic.activations[0, n, i] = observations[first + n, i]
    forward(critic, count)
    for n in range(count):
        out[first + n] = critic.outputs[0, n]
