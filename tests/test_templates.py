"""The templates as users run them. Each algorithm's tests compare its updates with theirs."""

import inspect

import pytest

import ray_experiments as rx
from ray_experiments.core.registry import REGISTRY, get_family
from ray_experiments.templates import dqn, ppo, sac

# One step. The best action is the second one, or 0.5, and it returns 1.
BANDIT = """
import gymnasium as gym
import numpy as np

class Bandit(gym.Env):
    observation_space = gym.spaces.Dict({"x": gym.spaces.Discrete(2)})

    def __init__(self, is_discrete):
        self.action_space = gym.spaces.Discrete(3, start=4) if is_discrete else gym.spaces.Box(0, 2)
        self.best = 5 if is_discrete else 0.5

    def reset(self, *, seed=None, options=None):
        return {"x": 1}, {}

    def step(self, action):
        assert self.action_space.contains(action)
        return {"x": 0}, 1 - 10 * float(np.sum(action - self.best)) ** 2, True, False, {}

gym.register("Bandit-v0", Bandit)
"""
CASES = {
    "ppo": "{learning_rate: 0.02, batch_size: 40, epochs: 3, size: 8}",
    "dqn": "{learning_rate: 0.02, size: 8, learning_starts: 20}",
    "sac": "{learning_rate: 0.005, size: 64, batch_size: 32, gradient_steps: 2, entropy: 0.1}",
}


@pytest.mark.parametrize("template", [ppo, dqn, sac])
def test_template_has_the_parameters_and_defaults_of_the_built_in(template):
    command = template.__name__.rpartition(".")[2]
    [family_name] = (name for name, entry in REGISTRY.items() if entry.command == command)
    built_in = get_family(family_name).parameters
    _, *arguments = inspect.signature(template.train).parameters.values()
    assert {argument.name: argument.default for argument in arguments} == {
        name: parameter.default for name, parameter in built_in.items()
    }


@pytest.mark.parametrize("name", CASES)
def test_printed_template_solves_a_bandit(name, rlsweep, without_ray, tmp_path):
    (tmp_path / "mine.py").write_text(rlsweep("template", name).out, "utf-8")
    (tmp_path / "bandit.py").write_text(BANDIT)
    (tmp_path / "study.yaml").write_text(
        f"env: bandit:Bandit-v0\nenv_kwargs: {{is_discrete: {name != 'sac'}}}\ntotal_steps: 400\n"
        "evaluation: {every: 150, episodes: 1}\nscore: eval_return\n"
        f"functions: {{Mine: mine.py:train}}\nalgorithms: {{Mine: {CASES[name]}}}\n"
    )
    result = rlsweep("run", "study.yaml", "--wandb", "off", "--no-figures")
    assert result.status == 0, result.err
    evaluations = rx.load("results/study").curves().dropna(subset="eval_return")
    assert len(evaluations) == 3
    assert evaluations["step"].iloc[-1] == 400
    assert evaluations["eval_return"].iloc[-1] > 0.8
