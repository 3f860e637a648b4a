"""The parameters that the off-policy algorithms share, and the sizes that follow from them."""

from typing import Annotated, ClassVar

from pydantic import BaseModel, ConfigDict, Field

from ray_experiments.algos.common.hyperparameters import (
    MAX_MAGNITUDE,
    Activation,
    LayerCount,
    LayerSize,
    Positive,
    StepCount,
    UnitInterval,
)

MAX_INTERVAL = 10**12  # in steps or updates

BatchSize = Annotated[int, Field(ge=1, le=2**20)]
Interval = Annotated[int, Field(ge=1, le=MAX_INTERVAL)]
TargetRate = Annotated[float, Field(gt=0, le=1)]
GradientNorm = Annotated[float, Field(gt=0)]
Bounded = Annotated[float, Field(ge=-MAX_MAGNITUDE, le=MAX_MAGNITUDE)]


class OffPolicyConfig(BaseModel):
    """One instance of an algorithm that learns from a replay buffer.

    A subclass declares the fields that have no default here, with its own defaults.

    Attributes:
        update_columns: The log's columns that are means over a row's updates.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)
    update_columns: ClassVar[tuple[str, ...]]

    learning_rate: Positive
    batch_size: BatchSize
    buffer_size: Interval = 1_000_000
    """The replay buffer holds this many of the latest transitions."""
    learning_starts: Annotated[int, Field(ge=0, le=MAX_INTERVAL)] = 100
    """Steps with random actions before the first update."""
    discount: UnitInterval = 0.99
    """The discount in the returns that are learned from. Reported returns are undiscounted."""
    train_frequency: Interval
    gradient_steps: StepCount = 1
    """Updates in each round."""
    n_envs: Annotated[int, Field(ge=1, le=65_536)] = 1
    """Environments that are stepped side by side."""
    ep_len: StepCount | None = None
    """Episodes are cut at this many steps. By default, at the environment's own limit."""
    n_layers: LayerCount = 2
    """Hidden layers in each network."""
    size: LayerSize
    activation: Activation = "relu"
    """What follows each hidden layer: relu or tanh."""
    layer_norm: bool = False
    """Normalise each hidden layer before its activation function."""
    target_update_interval: Interval
    tau: TargetRate
    max_grad_norm: GradientNorm | None
    n_step: Annotated[int, Field(ge=1, le=10_000)] = 1
    """Rewards that a target sums before it bootstraps."""
    prioritized: bool = False
    """Replay transitions in proportion to their TD errors."""
    priority_alpha: UnitInterval = 0.6
    """With prioritized, the exponent of the TD errors. 0 samples uniformly."""
    priority_beta: UnitInterval = 0.4
    """With prioritized, the first exponent of the importance weights. It rises linearly to 1."""

    def count_steps_per_env(self, total_steps: int) -> int:
        """Return the number of steps that each environment takes in a run of `total_steps`."""
        return -(-total_steps // self.n_envs)

    def compute_capacity(self, total_steps: int) -> int:
        """Return the number of transitions in the full buffer, which is a multiple of `n_envs`."""
        steps_per_env = min(self.buffer_size // self.n_envs, self.count_steps_per_env(total_steps))
        return max(steps_per_env, 1) * self.n_envs
