"""What the GPU back end supports, and which runs can share a launch.

A planner may import this module: it needs neither Triton nor a GPU.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ray_experiments.algos.common.columns import EPISODE_COLUMNS, PPO_UPDATE_COLUMNS
from ray_experiments.errors import InputError

MAX_LAYERS = 3
MAX_SIZE = 128
MAX_SHUFFLED_ROWS = 2**31 - 1  # Kernels count one iteration's rows and Adam steps in int32.
LOG_COLUMNS = (
    *EPISODE_COLUMNS,
    *PPO_UPDATE_COLUMNS,
    *("Time", "Iteration", "TimestepsThisBatch", "TimestepsSoFar"),
    "eval_return",
)


class Task(NamedTuple):
    """A compiled control task.

    Attributes:
        name: Its Gymnasium id, without the version.
        choice_count: The number of discrete actions, or 0 for one continuous action.
        step_limit: Gymnasium's time limit.
    """

    name: str
    observation_size: int
    choice_count: int
    step_limit: int


TASKS = {
    "CartPole-v0": Task("CartPole", 4, 2, 200),
    "CartPole-v1": Task("CartPole", 4, 2, 500),
    "Acrobot-v1": Task("Acrobot", 6, 3, 500),
    "MountainCar-v0": Task("MountainCar", 2, 3, 200),
    "MountainCarContinuous-v0": Task("MountainCarContinuous", 2, 0, 999),
    "Pendulum-v1": Task("Pendulum", 3, 0, 200),
}


@dataclass(frozen=True)
class Shape:
    """The parameters that the runs of one batch must share. Every other may differ by run."""

    env_id: str
    n_layers: int
    size: int
    activation: str
    layer_norm: bool
    n_envs: int
    steps_per_env: int

    @property
    def task(self) -> Task:
        return TASKS[self.env_id]

    @property
    def steps_per_iteration(self) -> int:
        return self.n_envs * self.steps_per_env

    @property
    def width(self) -> int:
        """A hidden layer's padded size: a power of two, and at least a tensor core's 16."""
        return max(16, 1 << (self.size - 1).bit_length())

    def estimate_checkpoint_bytes(self, iteration_count: int) -> int:
        """The size of one run's networks with Adam's moments, its episodes and its log."""
        weight_count = (16 + max(self.n_layers - 1, 0) * self.width) * self.width
        return 2 * 3 * 4 * weight_count + 40 * self.n_envs + 8 * len(LOG_COLUMNS) * iteration_count


def get_shape(env_id: str, parameters: Mapping[str, Any]) -> Shape:
    """The shape of the instance with these `parameters`, which are the fields of `PPOConfig`.

    Raises:
        InputError: If the GPU back end does not support the instance.
    """
    if env_id not in TASKS:
        raise InputError(
            f"the GPU back end does not support the environment {env_id}. "
            f"It supports {', '.join(TASKS)}."
        )
    n_layers, n_envs, epochs = parameters["n_layers"], parameters["n_envs"], parameters["epochs"]
    size = parameters["size"] if n_layers else 0
    steps_per_env = math.ceil(parameters["batch_size"] / n_envs)
    row_count = steps_per_env * n_envs
    for name, value, maximum in (
        ("n_layers", n_layers, MAX_LAYERS),
        ("size", size, MAX_SIZE),
        ("epochs × batch_size", epochs * row_count, MAX_SHUFFLED_ROWS),
    ):
        if value > maximum:
            raise InputError(f"the GPU back end supports {name} up to {maximum:,}, not {value:,}.")
    activation = parameters["activation"]
    if activation not in ("tanh", "relu"):
        raise InputError(f"the GPU back end does not support the activation {activation!r}.")
    layer_norm = bool(n_layers and parameters["layer_norm"])
    return Shape(env_id, n_layers, size, activation, layer_norm, n_envs, steps_per_env)
