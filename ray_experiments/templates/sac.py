"""Soft actor-critic (Haarnoja et al. 2018, arXiv 1812.05905).

This is rlsweep's built-in SAC in plain PyTorch, with the same parameters. Edit it, and name it in
a study:

    functions: {MySAC: sac.py:train}

Each keyword argument of `train` is a parameter that the study can sweep.
"""

import copy
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

MIN_LOG_STD, MAX_LOG_STD = -20, 2


class Batch(NamedTuple):
    """Transitions of up to `n_step` steps, one in each row."""

    observations: Tensor
    actions: Tensor
    rewards: Tensor  # the discounted sum over the steps
    next_observations: Tensor
    discounts: Tensor  # of the next observation's value: discount ** steps, or 0 at termination
    weights: Tensor  # importance-sampling weights, which are 1 without `prioritized`


def create_network(input_size: int, output_size: int, config: SimpleNamespace) -> nn.Sequential:
    layers: list[nn.Module] = []
    for _ in range(config.n_layers):
        layers.append(nn.Linear(input_size, config.size))
        if config.layer_norm:
            layers.append(nn.LayerNorm(config.size))
        layers.append(nn.ReLU() if config.activation == "relu" else nn.Tanh())
        input_size = config.size
    return nn.Sequential(*layers, nn.Linear(input_size, output_size))


class Agent:
    """Its actions are in [-1, 1]. The actor outputs means, and then log standard deviations."""

    def __init__(self, observation_size: int, action_size: int, config: SimpleNamespace) -> None:
        self.config = config
        self.actor = create_network(observation_size, 2 * action_size, config)
        self.critics = nn.ModuleList(
            create_network(observation_size + action_size, 1, config) for _ in range(2)
        )
        self.target_critics = copy.deepcopy(self.critics)
        self.log_alpha = nn.Parameter(torch.zeros(()))
        is_default = config.target_entropy is None
        self.target_entropy = -action_size if is_default else config.target_entropy
        self.actor_optimizer, self.critic_optimizer, self.alpha_optimizer = (
            torch.optim.Adam(parameters, config.learning_rate, fused=True)
            for parameters in (self.actor.parameters(), self.critics.parameters(), [self.log_alpha])
        )
        self.update_count = 0

    def sample_actions(self, observations: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Return tanh(mean + std * noise), and its log probability."""
        means, log_stds = self.actor(observations).chunk(2, dim=1)
        log_stds = log_stds.clamp(MIN_LOG_STD, MAX_LOG_STD)
        actions = torch.tanh(means + log_stds.exp() * noise)
        log_densities = -0.5 * noise**2 - log_stds - 0.5 * np.log(2 * np.pi)
        return actions, (log_densities - torch.log(1 - actions**2 + 1e-6)).sum(dim=1)

    def update(self, batch: Batch, noise: Tensor, next_noise: Tensor) -> Tensor:
        """Update α, the critics and the actor. Return the critics' mean absolute TD errors.

        `noise` and `next_noise` are standard normal, and have the shape of `batch.actions`.
        """
        config = self.config
        actions, log_probabilities = self.sample_actions(batch.observations, noise)
        alpha = config.entropy
        if alpha == "auto":
            alpha = self.log_alpha.detach().exp()
            entropy_gap = (log_probabilities.detach() + self.target_entropy).mean()
            self.minimize_loss(-self.log_alpha * entropy_gap, self.alpha_optimizer, None)

        with torch.no_grad():
            next_actions, next_log_probabilities = self.sample_actions(
                batch.next_observations, next_noise
            )
            next_values = compute_values(self.target_critics, batch.next_observations, next_actions)
            soft_values = next_values.amin(dim=0) - alpha * next_log_probabilities
            targets = config.reward_scale * batch.rewards + batch.discounts * soft_values
        td_errors = targets - compute_values(self.critics, batch.observations, batch.actions)
        critic_loss = 0.5 * (batch.weights * td_errors**2).mean(dim=1).sum()
        self.minimize_loss(critic_loss, self.critic_optimizer, config.max_grad_norm)

        values = compute_values(self.critics, batch.observations, actions).amin(dim=0)
        actor_loss = (alpha * log_probabilities - values).mean()
        self.minimize_loss(actor_loss, self.actor_optimizer, config.max_grad_norm)

        self.update_count += 1
        if self.update_count % config.target_update_interval == 0:
            self.update_targets()
        return td_errors.detach().abs().mean(dim=0)

    @staticmethod
    def minimize_loss(loss: Tensor, optimizer: torch.optim.Adam, max_norm: float | None) -> None:
        """Take one step of `optimizer`, with the gradient of its own parameters only."""
        parameters = optimizer.param_groups[0]["params"]
        optimizer.zero_grad()
        loss.backward(inputs=parameters)
        if max_norm is not None:
            nn.utils.clip_grad_norm_(parameters, max_norm)
        optimizer.step()

    @torch.no_grad()
    def update_targets(self) -> None:
        pairs = zip(self.target_critics.parameters(), self.critics.parameters(), strict=True)
        for target, online in pairs:
            target.lerp_(online, self.config.tau)


def compute_values(critics: nn.ModuleList, observations: Tensor, actions: Tensor) -> Tensor:
    """Return each critic's action values, as (critics, rows)."""
    inputs = torch.cat([observations, actions], dim=1)
    return torch.stack([critic(inputs)[:, 0] for critic in critics])


class ReplayBuffer:
    """A ring of transitions, in which one environment's steps are `n_envs` rows apart."""

    def __init__(
        self, observation_size: int, action: np.ndarray, total_steps: int, config: SimpleNamespace
    ) -> None:
        self.config = config
        steps_per_env = min(config.buffer_size // config.n_envs, -(-total_steps // config.n_envs))
        self.capacity = max(steps_per_env, 1) * config.n_envs
        self.observations = np.zeros((self.capacity, observation_size), np.float32)
        self.next_observations = np.zeros_like(self.observations)
        self.actions = np.zeros((self.capacity, *action.shape), action.dtype)
        self.rewards = np.zeros(self.capacity, np.float32)
        self.terminated = np.zeros(self.capacity, bool)
        self.ended = np.zeros(self.capacity, bool)  # terminated or truncated
        self.priorities = np.zeros(self.capacity)
        self.max_priority = 1.0
        self.count = 0

    def add(
        self,
        observation: np.ndarray,
        action: np.ndarray,
        reward: float,
        next_observation: np.ndarray,
        terminated: bool,
        truncated: bool,
    ) -> None:
        row = self.count % self.capacity
        self.observations[row], self.next_observations[row] = observation, next_observation
        self.actions[row], self.rewards[row] = action, reward
        self.terminated[row], self.ended[row] = terminated, terminated or truncated
        self.priorities[row] = self.max_priority
        self.count += 1

    def sample_rows(
        self, rng: np.random.Generator, progress: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return `batch_size` rows and their weights. `progress` is the run's, from 0 to 1."""
        config, size = self.config, min(self.count, self.capacity)
        if not config.prioritized:
            return rng.integers(size, size=config.batch_size), np.ones(config.batch_size)
        # Proportional prioritised replay (Schaul et al. 2016, arXiv 1511.05952)
        priorities = self.priorities[:size]
        rows = rng.choice(size, config.batch_size, p=priorities / priorities.sum())
        beta = config.priority_beta + (1 - config.priority_beta) * progress
        weights = priorities[rows] ** -beta
        return rows, weights / weights.max()

    def get_batch(self, rows: np.ndarray, weights: np.ndarray) -> Batch:
        """Follow each row for `n_step` steps, or to the end of its episode or of the buffer."""
        config, last_rows = self.config, rows
        rewards, discounts = self.rewards[rows], np.full(len(rows), config.discount)
        for _ in range(config.n_step - 1):
            is_newest = (self.count - 1 - last_rows) % self.capacity < config.n_envs
            continues = ~self.ended[last_rows] & ~is_newest
            last_rows = (last_rows + continues * config.n_envs) % self.capacity
            rewards = rewards + continues * discounts * self.rewards[last_rows]
            discounts = np.where(continues, discounts * config.discount, discounts)
        return Batch(
            torch.from_numpy(self.observations[rows]),
            torch.from_numpy(self.actions[rows]),
            torch.from_numpy(rewards).float(),
            torch.from_numpy(self.next_observations[last_rows]),
            torch.from_numpy(discounts * ~self.terminated[last_rows]).float(),
            torch.from_numpy(weights).float(),
        )

    def update_priorities(self, rows: np.ndarray, td_errors: np.ndarray) -> None:
        priorities = (np.abs(td_errors) + 1e-6) ** self.config.priority_alpha
        self.priorities[rows] = priorities
        self.max_priority = max(self.max_priority, priorities.max())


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
    learning_rate: float = 0.0003,
    batch_size: int = 256,
    buffer_size: int = 1_000_000,
    learning_starts: int = 100,
    discount: float = 0.99,
    train_frequency: int = 1,
    gradient_steps: int = 1,
    n_envs: int = 1,
    ep_len: int | None = None,
    n_layers: int = 2,
    size: int = 256,
    activation: Literal["relu", "tanh"] = "relu",
    layer_norm: bool = False,
    target_update_interval: int = 1,
    tau: float = 0.005,
    max_grad_norm: float | None = None,
    n_step: int = 1,
    prioritized: bool = False,
    priority_alpha: float = 0.6,
    priority_beta: float = 0.4,
    entropy: float | Literal["auto"] = "auto",
    target_entropy: float | None = None,
    reward_scale: float = 1.0,
) -> None:
    """Soft actor-critic in PyTorch."""
    config = SimpleNamespace(**{name: value for name, value in locals().items() if name != "run"})
    envs = create_envs(run, config)
    action_space, raw_space = envs[0].action_space, run.make_env().observation_space
    if not isinstance(action_space, gym.spaces.Box) or not action_space.is_bounded():
        raise ValueError(f"SAC needs a bounded Box action space, not {action_space}")
    observations = np.array([env.reset()[0] for env in envs], np.float32)
    action_size = action_space.low.size
    agent = Agent(observations.shape[1], action_size, config)
    buffer = ReplayBuffer(
        observations.shape[1], np.zeros(action_size, np.float32), run.total_steps, config
    )

    def scale_action(action: np.ndarray) -> np.ndarray:
        low, high = action_space.low, action_space.high
        return (low + (action.reshape(low.shape) + 1) / 2 * (high - low)).astype(low.dtype)

    @torch.no_grad()
    def select_best_action(observation: Any) -> np.ndarray:
        flat = torch.tensor(np.array([gym.spaces.flatten(raw_space, observation)])).float()
        return scale_action(agent.sample_actions(flat, torch.zeros(1, action_size))[0].numpy())

    step = 0
    while step < run.total_steps:
        if step < learning_starts:
            actions = run.rng.uniform(-1, 1, (n_envs, action_size))
        else:
            with torch.no_grad():
                noise = torch.randn(n_envs, action_size)
                actions = agent.sample_actions(torch.from_numpy(observations), noise)[0].numpy()

        previous_step = step
        for index, env in enumerate(envs):
            observation, reward, terminated, truncated, info = env.step(
                scale_action(actions[index])
            )
            buffer.add(
                observations[index],
                actions[index],
                float(reward),
                observation,
                terminated,
                truncated,
            )
            step += 1
            if terminated or truncated:
                run.log({"step": step, "return": info["episode"]["r"]})
                observation = env.reset()[0]
            observations[index] = observation

        if step > learning_starts and step // n_envs % train_frequency == 0:
            for _ in range(gradient_steps):
                rows, weights = buffer.sample_rows(run.rng, min(1.0, step / run.total_steps))
                noise, next_noise = torch.randn(2, batch_size, action_size)
                td_errors = agent.update(buffer.get_batch(rows, weights), noise, next_noise)
                if prioritized:
                    buffer.update_priorities(rows, td_errors.numpy())
        evaluate_if_due(run, select_best_action, previous_step, step)
