"""The parameters of one PPO instance."""

import math
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from ray_experiments.algos.common.hyperparameters import (
    Activation,
    LayerCount,
    LayerSize,
    NonNegative,
    Positive,
    RepeatCount,
    StepCount,
    UnitInterval,
)


class PPOConfig(BaseModel):
    """One instance of PPO."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)

    batch_size: StepCount = 4000
    """Steps in an iteration, rounded up to a multiple of n_envs."""
    learning_rate: Positive = 0.0003
    """Adam's step size."""
    discount: UnitInterval = 0.99
    """The discount in the returns that are learned from. Reported returns are undiscounted."""
    ep_len: StepCount | None = None
    """Episodes are cut at this many steps. By default, at the environment's own limit."""
    n_layers: LayerCount = 2
    """Hidden layers, in the actor and in the critic."""
    size: LayerSize = 64
    """Units in each hidden layer."""
    gae_lambda: UnitInterval = 0.95
    """λ of generalised advantage estimation."""
    clip: Positive = 0.2
    """The surrogate gains nothing from probability ratios beyond 1 ± clip."""
    epochs: RepeatCount = 10
    """Passes over each batch."""
    minibatch_size: StepCount = 128
    """Samples in each step of Adam, up to the whole batch."""
    n_envs: Annotated[int, Field(ge=1, le=65_536)] = 8
    """Environments that are stepped side by side."""
    entropy: NonNegative = 0.0
    """The weight of the policy's entropy in the loss."""
    value_coef: NonNegative = 0.5
    """The weight of the critic's mean squared error in the loss."""
    max_grad_norm: Annotated[float, Field(gt=0)] = 0.5
    """The gradient of both networks together is scaled down to this norm."""
    critic_learning_rate: Positive | None = None
    """Adam's step size for the critic. By default, learning_rate."""
    anneal: bool = False
    """Let the learning rates fall linearly to 0 over the run."""
    activation: Activation = "tanh"
    """What follows each hidden layer: tanh or relu."""
    log_std: Annotated[float, Field(ge=-20, le=20)] = 0.0
    """The log standard deviation that Gaussian actions start with."""
    clip_value: bool = False
    """Clip the value loss too, which holds each value near its old one ± clip during an update."""
    normalize_advantages: bool = True
    """Standardise the advantages in each minibatch."""
    normalize_observations: bool = False
    """Standardise observations by their running statistics, and clip them to ±10."""
    normalize_rewards: bool = False
    """Divide rewards by the discounted return's running standard deviation, and clip to ±10."""
    layer_norm: bool = False
    """Normalise each hidden layer before its activation function."""
    adam_epsilon: Positive = 1e-5
    """The constant in the denominator of Adam's step."""
    target_kl: Positive | None = None
    """An update ends at the first minibatch whose approximate KL exceeds 1.5 times this."""

    @property
    def steps_per_env(self) -> int:
        """The number of steps of each environment in an iteration."""
        return math.ceil(self.batch_size / self.n_envs)

    @property
    def steps_per_iteration(self) -> int:
        return self.steps_per_env * self.n_envs
