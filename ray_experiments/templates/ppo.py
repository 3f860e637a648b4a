"""Proximal policy optimisation (Schulman et al. 2017, arXiv 1707.06347).

This is rlsweep's built-in PPO in plain PyTorch, with the same parameters. Edit it, and name it in
a study:

    functions: {MyPPO: ppo.py:train}

Each keyword argument of `train` is a parameter that the study can sweep.
"""

import math
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Categorical, Normal


class Batch(NamedTuple):
    """The samples of an update, one in each row."""

    observations: Tensor
    actions: Tensor
    log_probabilities: Tensor  # under the policy that chose the actions
    values: Tensor  # before the update
    advantages: Tensor


def create_network(
    input_size: int, output_size: int, output_gain: float, config: SimpleNamespace
) -> nn.Sequential:
    """Create an MLP with orthogonal weights, whose gain is √2 in the hidden layers."""
    layers: list[nn.Module] = []
    for _ in range(config.n_layers):
        layers.append(create_linear(input_size, config.size, math.sqrt(2)))
        if config.layer_norm:
            layers.append(nn.LayerNorm(config.size))
        layers.append(nn.ReLU() if config.activation == "relu" else nn.Tanh())
        input_size = config.size
    return nn.Sequential(*layers, create_linear(input_size, output_size, output_gain))


def create_linear(input_size: int, output_size: int, gain: float) -> nn.Linear:
    layer = nn.Linear(input_size, output_size)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


class Agent(nn.Module):
    """An actor and a critic.

    Args:
        action_size: The number of parts of an action.
        choices: The number of choices in each part, or [] for Gaussian actions.
    """

    def __init__(
        self, observation_size: int, action_size: int, choices: list[int], config: SimpleNamespace
    ) -> None:
        super().__init__()
        self.config, self.choices = config, choices
        self.actor = create_network(observation_size, sum(choices) or action_size, 0.01, config)
        self.log_stds = nn.Parameter(torch.full([0 if choices else action_size], config.log_std))
        self.critic = create_network(observation_size, 1, 1.0, config)
        groups = [*self.actor.parameters(), self.log_stds], [*self.critic.parameters()]
        self.optimizer = torch.optim.Adam(
            [{"params": group} for group in groups], eps=config.adam_epsilon, fused=True
        )

    def compute_distributions(self, observations: Tensor) -> list[Any]:
        """Return distributions whose samples, as (rows, parts), are concatenated into actions."""
        outputs = self.actor(observations)
        if not self.choices:
            return [Normal(outputs, self.log_stds.exp(), validate_args=False)]
        parts = outputs[:, None].split(self.choices, dim=2)
        return [Categorical(logits=logits, validate_args=False) for logits in parts]

    @torch.no_grad()
    def select_actions(self, observations: Tensor, is_greedy: bool = False) -> Tensor:
        parts = self.compute_distributions(observations)
        return torch.cat([part.mode if is_greedy else part.sample() for part in parts], dim=1)

    def evaluate_actions(self, observations: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """Return each action's log probability, and the policy's entropy."""
        parts = self.compute_distributions(observations)
        pairs = zip(parts, actions.chunk(len(parts), dim=1), strict=True)
        log_probabilities = torch.cat([part.log_prob(action) for part, action in pairs], dim=1)
        entropies = torch.cat([part.entropy() for part in parts], dim=1)
        return log_probabilities.sum(dim=1), entropies.sum(dim=1)

    def compute_loss(self, batch: Batch) -> tuple[Tensor, dict[str, float]]:
        """Return the loss on a minibatch, and statistics to log."""
        config, advantages = self.config, batch.advantages
        if config.normalize_advantages and len(advantages) > 1:
            advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        log_probabilities, entropies = self.evaluate_actions(batch.observations, batch.actions)
        log_ratios = log_probabilities - batch.log_probabilities
        ratios = log_ratios.exp()
        clipped_ratios = ratios.clamp(1 - config.clip, 1 + config.clip)
        policy_loss = -torch.minimum(ratios * advantages, clipped_ratios * advantages).mean()

        values, returns = self.critic(batch.observations)[:, 0], batch.values + batch.advantages
        squared_errors = (values - returns) ** 2
        if config.clip_value:
            clipped_values = values.clamp(batch.values - config.clip, batch.values + config.clip)
            squared_errors = torch.maximum(squared_errors, (clipped_values - returns) ** 2)
        value_loss, entropy = squared_errors.mean(), entropies.mean()

        loss = policy_loss + config.value_coef * value_loss - config.entropy * entropy
        return loss, {
            "policy_loss": policy_loss.item(),
            "value_loss": value_loss.item(),
            "entropy": entropy.item(),
            "approx_kl": (ratios - 1 - log_ratios).mean().item(),
            "clip_fraction": (clipped_ratios != ratios).float().mean().item(),
        }

    def update(
        self, batch: Batch, orders: Iterable[Tensor], rate_factor: float
    ) -> dict[str, float]:
        """Train for one epoch for each permutation in `orders`, and return mean statistics.

        `rate_factor` multiplies the learning rates.
        """
        config, history = self.config, []
        rates = config.learning_rate, config.critic_learning_rate or config.learning_rate
        for group, rate in zip(self.optimizer.param_groups, rates, strict=True):
            group["lr"] = rate_factor * rate
        for rows in (rows for order in orders for rows in order.split(config.minibatch_size)):
            loss, statistics = self.compute_loss(Batch(*(column[rows] for column in batch)))
            history.append(statistics)
            if config.target_kl is not None and statistics["approx_kl"] > 1.5 * config.target_kl:
                break
            self.optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(self.parameters(), config.max_grad_norm)
            self.optimizer.step()
        return {name: float(np.mean([row[name] for row in history])) for name in history[0]}


class Rollout(NamedTuple):
    """The steps of an iteration. Each array starts with the axes (steps, environments)."""

    observations: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    next_observations: np.ndarray  # before any reset
    terminated: np.ndarray
    ended: np.ndarray  # terminated or truncated


class RunningMoments:
    """The mean and variance of all rows so far, with a weight of 1e-4 on a standard normal."""

    def __init__(self) -> None:
        self.count = 1e-4
        self.mean: Any = 0.0
        self.variance: Any = 1.0

    def add_rows(self, rows: np.ndarray) -> None:
        self.count += len(rows)
        weight, delta = len(rows) / self.count, rows.mean(axis=0, dtype=float) - self.mean
        self.mean += weight * delta
        self.variance = (1 - weight) * (self.variance + weight * delta**2)
        self.variance += weight * rows.var(axis=0, dtype=float)


class BatchBuilder:
    """Turns rollouts into batches, and keeps the statistics for normalising them."""

    def __init__(self, config: SimpleNamespace) -> None:
        self.config = config
        self.observation_moments, self.return_moments = RunningMoments(), RunningMoments()
        self.discounted_returns = np.zeros(config.n_envs)

    def normalize_observations(self, observations: np.ndarray) -> Tensor:
        if self.config.normalize_observations:
            moments = self.observation_moments
            observations = (observations - moments.mean) / np.sqrt(moments.variance + 1e-8)
            observations = observations.clip(-10, 10)
        return torch.tensor(observations, dtype=torch.get_default_dtype())

    def normalize_rewards(self, rollout: Rollout) -> np.ndarray:
        if not self.config.normalize_rewards:
            return rollout.rewards
        for rewards, ended in zip(rollout.rewards, rollout.ended, strict=True):
            self.discounted_returns = self.config.discount * self.discounted_returns + rewards
            self.return_moments.add_rows(self.discounted_returns)
            self.discounted_returns[ended] = 0
        return (rollout.rewards / np.sqrt(self.return_moments.variance + 1e-8)).clip(-10, 10)

    @torch.no_grad()
    def build_batch(self, rollout: Rollout, agent: Agent) -> Batch:
        """Add generalised advantage estimates (Schulman et al. 2016, arXiv 1506.02438)."""
        config = self.config
        observations = self.normalize_observations(rollout.observations)
        next_observations = self.normalize_observations(rollout.next_observations)
        self.observation_moments.add_rows(np.concatenate(rollout.observations))
        values = agent.critic(observations)[..., 0]
        next_values = agent.critic(next_observations)[..., 0].numpy() * ~rollout.terminated
        rewards = self.normalize_rewards(rollout)
        advantages = rewards + config.discount * next_values - values.numpy()
        for t in reversed(range(len(advantages) - 1)):
            decay = config.discount * config.gae_lambda * ~rollout.ended[t]
            advantages[t] += decay * advantages[t + 1]

        observations, actions = (
            observations.flatten(0, 1),
            torch.tensor(rollout.actions).flatten(0, 1),
        )
        log_probabilities = agent.evaluate_actions(observations, actions)[0]
        flat_advantages = torch.tensor(advantages, dtype=values.dtype).flatten()
        return Batch(observations, actions, log_probabilities, values.flatten(), flat_advantages)


def describe_actions(space: gym.Space) -> tuple[int, list[int]]:
    """Return the arguments `action_size` and `choices` of `Agent`."""
    if isinstance(space, gym.spaces.Box):
        return space.low.size, []
    if isinstance(space, gym.spaces.Discrete):
        return 1, [int(space.n)]
    if isinstance(space, gym.spaces.MultiDiscrete):
        return space.nvec.size, space.nvec.ravel().tolist()
    raise ValueError(f"PPO needs a Box, Discrete or MultiDiscrete action space, not {space}")


def convert_action(space: Any, action: np.ndarray) -> Any:
    """Return one of the agent's actions as an element of `space`."""
    action = action.reshape(space.shape)
    if isinstance(space, gym.spaces.Box):
        return action.clip(space.low, space.high).astype(space.dtype)
    return space.start + action


def create_envs(run: Any, config: SimpleNamespace) -> list[gym.Env]:
    """Create `n_envs` environments that flatten their observations and record their returns."""
    if run.total_steps is None:
        raise ValueError("the study needs total_steps")
    envs = [gym.wrappers.FlattenObservation(run.make_env()) for _ in range(config.n_envs)]
    return [
        gym.wrappers.RecordEpisodeStatistics(
            gym.wrappers.TimeLimit(env, config.ep_len) if config.ep_len else env
        )
        for env in envs
    ]


def evaluate_if_due(run: Any, policy: Any, previous_step: int, step: int) -> None:
    """Log `eval_return` if the study's schedule has a step in (previous_step, step]."""
    if run.evaluation is not None:
        every = run.evaluation.every
        if step // every > previous_step // every or step >= run.total_steps:
            run.evaluate(policy, step)


def train(
    run: Any,
    *,
    batch_size: int = 4000,
    learning_rate: float = 0.0003,
    discount: float = 0.99,
    ep_len: int | None = None,
    n_layers: int = 2,
    size: int = 64,
    gae_lambda: float = 0.95,
    clip: float = 0.2,
    epochs: int = 10,
    minibatch_size: int = 128,
    n_envs: int = 8,
    entropy: float = 0.0,
    value_coef: float = 0.5,
    max_grad_norm: float = 0.5,
    critic_learning_rate: float | None = None,
    anneal: bool = False,
    activation: Literal["tanh", "relu"] = "tanh",
    log_std: float = 0.0,
    clip_value: bool = False,
    normalize_advantages: bool = True,
    normalize_observations: bool = False,
    normalize_rewards: bool = False,
    layer_norm: bool = False,
    adam_epsilon: float = 1e-5,
    target_kl: float | None = None,
) -> None:
    """Proximal policy optimisation in PyTorch."""
    config = SimpleNamespace(**{name: value for name, value in locals().items() if name != "run"})
    envs = create_envs(run, config)
    action_space, raw_space = envs[0].action_space, run.make_env().observation_space
    observations = np.array([env.reset()[0] for env in envs], np.float32)
    agent = Agent(observations.shape[1], *describe_actions(action_space), config)
    builder = BatchBuilder(config)

    def select_best_action(observation: Any) -> Any:
        flat = np.array([gym.spaces.flatten(raw_space, observation)])
        action = agent.select_actions(builder.normalize_observations(flat), is_greedy=True)
        return convert_action(action_space, action.numpy())

    step = 0
    while step < run.total_steps:
        previous_step, transitions = step, []
        steps_per_env = math.ceil(min(batch_size, run.total_steps - step) / n_envs)
        for _ in range(steps_per_env):
            actions = agent.select_actions(builder.normalize_observations(observations)).numpy()
            for index, env in enumerate(envs):
                env_action = convert_action(action_space, actions[index])
                observation, reward, terminated, truncated, info = env.step(env_action)
                ended = terminated or truncated
                transitions.append(
                    (
                        observations[index].copy(),
                        actions[index],
                        reward,
                        observation,
                        terminated,
                        ended,
                    )
                )
                step += 1
                if ended:
                    run.log({"step": step, "return": info["episode"]["r"]})
                    observation = env.reset()[0]
                observations[index] = observation

        columns = (np.array(column) for column in zip(*transitions, strict=True))
        rollout = Rollout(*(column.reshape(-1, n_envs, *column.shape[1:]) for column in columns))
        batch = builder.build_batch(rollout, agent)
        orders = (torch.randperm(len(transitions)) for _ in range(epochs))
        rate_factor = 1 - previous_step / run.total_steps if anneal else 1.0
        run.log({"step": step} | agent.update(batch, orders, rate_factor))
        evaluate_if_due(run, select_best_action, previous_step, step)
