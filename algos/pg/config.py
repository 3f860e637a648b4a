"""The parameters of one policy-gradient instance."""

from typing import Self

from pydantic import BaseModel, ConfigDict, model_validator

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
from ray_experiments.errors import InputError


class PGConfig(BaseModel):
    """One instance of policy gradient. The defaults are those of the CS294-112 homework."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)

    batch_size: StepCount = 1000
    """An iteration learns from the fewest whole episodes that have at least this many steps."""
    learning_rate: Positive = 0.005
    """Adam's step size, for the policy and the baseline."""
    discount: UnitInterval = 1.0
    """The discount in the returns that are learned from. Reported returns are undiscounted."""
    ep_len: StepCount | None = None
    """Episodes are cut at this many steps. By default, at the environment's own limit."""
    n_layers: LayerCount = 2
    """Hidden layers, in the policy and the baseline."""
    size: LayerSize = 64
    """Units in each hidden layer."""
    reward_to_go: bool = False
    """Credit an action with the rewards from its step on, not with the whole episode's."""
    normalize_advantages: bool = True
    """Standardise each batch's advantages."""
    nn_baseline: bool = False
    """Subtract a learned function of the state from the returns."""
    gae_lambda: UnitInterval | None = None
    """λ of generalised advantage estimation. It needs nn_baseline and reward_to_go."""
    gradient_steps: RepeatCount = 1
    """Adam steps that the policy takes on each batch."""
    clip: Positive | None = None
    """Weight those steps by importance ratios, clipped to 1 ± clip."""
    entropy: NonNegative = 0.0
    """The weight of a bonus for the policy's entropy."""
    activation: Activation = "tanh"
    """What follows each hidden layer."""
    anneal: bool = False
    """Let the learning rate fall linearly to 0 over the run."""
    normalize_observations: bool = False
    """Standardise observations by their running mean and deviation, and clip them to ±10."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        check_gae(self.gae_lambda, self.nn_baseline, self.reward_to_go)
        return self


def check_gae(gae_lambda: float | None, nn_baseline: bool, reward_to_go: bool) -> None:
    """Raise InputError if `gae_lambda` is set without `nn_baseline` and `reward_to_go`."""
    if gae_lambda is not None and not (nn_baseline and reward_to_go):
        raise InputError(
            "gae_lambda needs nn_baseline and reward_to_go, "
            "because it uses a baseline that predicts the reward to go."
        )
