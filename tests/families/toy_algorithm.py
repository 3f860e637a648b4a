"""A complete deep-RL algorithm in one module: hill climbing on the weights of a policy."""

import numpy as np
from pydantic import BaseModel

import ray_experiments as rx
from ray_experiments.algos.common.columns import COLUMNS, summarize_episodes
from ray_experiments.algos.common.policy import Policy
from ray_experiments.core.registry import REGISTRY, Registration
from ray_experiments.envs.control.factory import make_env
from ray_experiments.families.deep_rl.family import create_family
from ray_experiments.families.deep_rl.spec import AlgorithmSpec


class HillClimbParameters(BaseModel):
    batch_size: int = 50
    ep_len: int | None = None
    n_layers: int = 1
    size: int = 4
    noise: float = 0.5


class HillClimbTrainer:
    def __init__(self, run):
        self.run, self.parameters = run, HillClimbParameters(**run.parameters)
        self.env = run.resources.enter_context(make_env(run.env_definition, self.parameters.ep_len))
        widths = [run.env.observations.size, *[self.parameters.size] * self.parameters.n_layers]
        weight_count = np.dot(np.add(widths, 1), [*widths[1:], run.env.actions.outputs])
        self.weights = run.checkpoint["weights"] if run.checkpoint else np.zeros(weight_count)

    def train_iteration(self):
        rng = np.random.default_rng([self.run.seed, len(self.run.log)])
        candidate = self.weights + self.parameters.noise * rng.normal(size=self.weights.size)
        policy, episodes = self.create_policy(candidate), []
        while sum(length for _, length in episodes) < self.parameters.batch_size:
            episodes.append(self.play_episode(policy, seed=int(rng.integers(2**31))))
        columns = summarize_episodes(*np.array(episodes).T)
        best_return = self.run.log.get_last("BestReturn")
        if columns["AverageReturn"] > best_return:
            self.weights, best_return = candidate, columns["AverageReturn"]
        return columns | {"BestReturn": best_return}, False

    def get_policy(self):
        return self.create_policy(self.weights)

    def get_state(self):
        return {"weights": self.weights}

    def create_policy(self, weights):
        env, parameters = self.run.env, self.parameters
        return Policy(weights, env.observations, env.actions, parameters.n_layers, parameters.size)

    def play_episode(self, policy, seed):
        observation, rewards, is_done = self.env.reset(seed=seed)[0], [], False
        while not is_done:
            observation, reward, terminated, truncated, _ = self.env.step(policy(observation))
            rewards.append(reward)
            is_done = terminated or truncated
        return sum(rewards), len(rewards)


FAMILY = create_family(
    AlgorithmSpec(
        name="HillClimb",
        family_name="hill_climb",
        description="Keeps a random perturbation of the weights if it raises the return.",
        parameters_model=HillClimbParameters,
        create_trainer=HillClimbTrainer,
        log_columns=(*COLUMNS, "BestReturn"),
    )
)
REGISTRY["hill_climb"] = Registration(
    f"{__name__}:FAMILY",
    command="hill-climb",
    command_help="Run hill climbing given by flags",
    trainable="HillClimbTrainable",
)


class RegisteringTrainable(rx.HillClimbTrainable):
    """Makes Ray's workers import this module, and so register the algorithm."""
