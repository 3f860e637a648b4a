"""Deep Q-learning (Mnih et al. 2015, doi 10.1038/nature14236).

This is rlsweep's built-in DQN in plain PyTorch, with the same parameters. Edit it, and name it in
a study:

    functions: {MyDQN: dqn.py:train}

Each keyword argument of `train` is a parameter that the study can sweep.
"""

import copy
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn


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


class QNetwork(nn.Module):
    """Maps observations to action values. With `dueling`, the last output is the state's value."""

    def __init__(self, observation_size: int, action_count: int, config: SimpleNamespace) -> None:
        super().__init__()
        self.dueling = config.dueling
        self.layers = create_network(observation_size, action_count + config.dueling, config)

    def forward(self, observations: Tensor) -> Tensor:
        outputs = self.layers(observations)
        if not self.dueling:
            return outputs
        advantages, values = outputs[:, :-1], outputs[:, -1:]
        return values + advantages - advantages.mean(dim=1, keepdim=True)


class Agent:
    def __init__(self, observation_size: int, action_count: int, config: SimpleNamespace) -> None:
        self.config = config
        self.network = QNetwork(observation_size, action_count, config)
        self.target_network = copy.deepcopy(self.network)
        self.optimizer = torch.optim.Adam(
            self.network.parameters(), config.learning_rate, fused=True
        )

    @torch.no_grad()
    def select_greedy_actions(self, observations: np.ndarray) -> np.ndarray:
        return self.network(torch.from_numpy(observations).float()).argmax(dim=1).numpy()

    def compute_loss(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the loss, and each transition's TD error."""
        with torch.no_grad():
            next_values = self.target_network(batch.next_observations)
            scores = self.network(batch.next_observations) if self.config.double else next_values
            next_actions = scores.argmax(dim=1, keepdim=True)
            targets = batch.rewards + batch.discounts * next_values.gather(1, next_actions)[:, 0]
        values = self.network(batch.observations).gather(1, batch.actions[:, None])[:, 0]
        if self.config.loss == "huber":
            losses = nn.functional.huber_loss(values, targets, reduction="none")
        else:
            losses = (values - targets) ** 2
        return (batch.weights * losses).mean(), (targets - values).detach()

    def update(self, batch: Batch) -> Tensor:
        """Take one step of Adam, and return the TD errors before it."""
        loss, td_errors = self.compute_loss(batch)
        self.optimizer.zero_grad()
        loss.backward()
        if self.config.max_grad_norm is not None:
            nn.utils.clip_grad_norm_(self.network.parameters(), self.config.max_grad_norm)
        self.optimizer.step()
        return td_errors

    @torch.no_grad()
    def update_target(self) -> None:
        pairs = zip(self.target_network.parameters(), self.network.parameters(), strict=True)
        for target, online in pairs:
            target.lerp_(online, self.config.tau)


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
    learning_rate: float = 0.0001,
    batch_size: int = 32,
    buffer_size: int = 1_000_000,
    learning_starts: int = 100,
    discount: float = 0.99,
    train_frequency: int = 4,
    gradient_steps: int = 1,
    n_envs: int = 1,
    ep_len: int | None = None,
    n_layers: int = 2,
    size: int = 64,
    activation: Literal["relu", "tanh"] = "relu",
    layer_norm: bool = False,
    target_update_interval: int = 10_000,
    tau: float = 1.0,
    max_grad_norm: float | None = 10.0,
    n_step: int = 1,
    prioritized: bool = False,
    priority_alpha: float = 0.6,
    priority_beta: float = 0.4,
    initial_epsilon: float = 1.0,
    final_epsilon: float = 0.05,
    exploration_fraction: float = 0.1,
    double: bool = False,
    dueling: bool = False,
    loss: Literal["huber", "mse"] = "huber",
) -> None:
    """Deep Q-learning in PyTorch."""
    config = SimpleNamespace(**{name: value for name, value in locals().items() if name != "run"})
    envs = create_envs(run, config)
    action_space, raw_space = envs[0].action_space, run.make_env().observation_space
    if not isinstance(action_space, gym.spaces.Discrete):
        raise ValueError(f"DQN needs a Discrete action space, not {action_space}")
    observations = np.array([env.reset()[0] for env in envs], np.float32)
    agent = Agent(observations.shape[1], int(action_space.n), config)
    buffer = ReplayBuffer(observations.shape[1], np.array(0), run.total_steps, config)

    def select_best_action(observation: Any) -> Any:
        flat = np.array([gym.spaces.flatten(raw_space, observation)])
        return action_space.start + agent.select_greedy_actions(flat)[0]

    step = 0
    while step < run.total_steps:
        decay = min(1.0, step / max(exploration_fraction * run.total_steps, 1e-9))
        epsilon = initial_epsilon + decay * (final_epsilon - initial_epsilon)
        explores = (run.rng.random(n_envs) < epsilon) | (step < learning_starts)
        actions = run.rng.integers(action_space.n, size=n_envs)
        if not explores.all():
            actions = np.where(explores, actions, agent.select_greedy_actions(observations))

        previous_step = step
        for index, env in enumerate(envs):
            env_action = action_space.start + actions[index]
            observation, reward, terminated, truncated, info = env.step(env_action)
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

        if step // n_envs % max(target_update_interval // n_envs, 1) == 0:
            agent.update_target()
        if step > learning_starts and step // n_envs % train_frequency == 0:
            for _ in range(gradient_steps):
                rows, weights = buffer.sample_rows(run.rng, min(1.0, step / run.total_steps))
                td_errors = agent.update(buffer.get_batch(rows, weights))
                if prioritized:
                    buffer.update_priorities(rows, td_errors.numpy())
        evaluate_if_due(run, select_best_action, previous_step, step)
