"""The parameters of one DQN instance."""

from typing import Literal

from ray_experiments.algos.common.hyperparameters import LayerSize, Positive, UnitInterval
from ray_experiments.algos.common.off_policy_config import (
    BatchSize,
    GradientNorm,
    Interval,
    OffPolicyConfig,
    TargetRate,
)


class DQNConfig(OffPolicyConfig):
    """One instance of DQN. The defaults are Stable-Baselines3's."""

    update_columns = ("ValueLoss", "MeanQ")

    learning_rate: Positive = 0.0001
    """Adam's step size."""
    batch_size: BatchSize = 32
    """Transitions in an update."""
    train_frequency: Interval = 4
    """Steps of each environment between rounds of updates."""
    size: LayerSize = 64
    """Units in each hidden layer."""
    target_update_interval: Interval = 10_000
    """Steps of all environments between updates of the target network."""
    tau: TargetRate = 1.0
    """The fraction by which the target network then moves towards the online network."""
    max_grad_norm: GradientNorm | None = 10.0
    """The gradient is scaled down to this norm."""
    initial_epsilon: UnitInterval = 1.0
    """The probability of a random action at the start."""
    final_epsilon: UnitInterval = 0.05
    """The probability of a random action after exploration_fraction of the run."""
    exploration_fraction: UnitInterval = 0.1
    """The fraction of the run over which that probability changes linearly."""
    double: bool = False
    """The online network selects the next action, and the target network evaluates it."""
    dueling: bool = False
    """The last layer outputs the state's value and each action's advantage."""
    loss: Literal["huber", "mse"] = "huber"
    """The loss of a TD error: huber or mse."""
