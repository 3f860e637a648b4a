"""REINFORCE with a linear policy: an ordinary script, which knows nothing of rlsweep."""

import argparse

import gymnasium as gym
import torch
from torch.utils.tensorboard import SummaryWriter

parser = argparse.ArgumentParser()
parser.add_argument("--env-id", default="CartPole-v1")
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--total-timesteps", type=int, default=20_000)
parser.add_argument("--learning-rate", "--learning_rate", type=float, default=0.01)
parser.add_argument("--gamma", type=float, default=0.99)
parser.add_argument("--normalize", action=argparse.BooleanOptionalAction, default=True)
args = parser.parse_args()

torch.manual_seed(args.seed)
env = gym.make(args.env_id)
env.reset(seed=args.seed)
policy = torch.nn.Linear(env.observation_space.shape[0], env.action_space.n)
optimizer = torch.optim.Adam(policy.parameters(), lr=args.learning_rate)
writer = SummaryWriter(f"runs/{args.env_id}")

step = 0
while step < args.total_timesteps:
    observation, _ = env.reset()
    log_probabilities, rewards, done = [], [], False
    while not done:
        distribution = torch.distributions.Categorical(logits=policy(torch.tensor(observation)))
        action = distribution.sample()
        observation, reward, terminated, truncated, _ = env.step(action.item())
        log_probabilities.append(distribution.log_prob(action))
        rewards.append(reward)
        done = terminated or truncated
    step += len(rewards)

    returns = torch.tensor(rewards)
    for t in reversed(range(len(rewards) - 1)):
        returns[t] += args.gamma * returns[t + 1]
    if args.normalize:
        returns = (returns - returns.mean()) / (returns.std() + 1e-8)
    loss = -(torch.stack(log_probabilities) * returns).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

    writer.add_scalar("charts/episodic_return", sum(rewards), step)
    writer.add_scalar("losses/policy_loss", loss.item(), step)
writer.close()
