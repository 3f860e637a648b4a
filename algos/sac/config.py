"""The parameters of one SAC instance."""

from typing import Annotated, Any, Literal

from pydantic import ValidationError, ValidatorFunctionWrapHandler, WrapValidator

from ray_experiments.algos.common.hyperparameters import (
    MAX_MAGNITUDE,
    LayerSize,
    NonNegative,
    Positive,
)
from ray_experiments.algos.common.off_policy_config import (
    BatchSize,
    Bounded,
    GradientNorm,
    Interval,
    OffPolicyConfig,
    TargetRate,
)


def _validate_entropy(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    """Report one error for both members of the union, and reject a boolean."""
    error = ValueError(f"should be 'auto' or a number from 0 to {MAX_MAGNITUDE:g}")
    if isinstance(value, bool):
        raise error
    try:
        return validate(value)
    except ValidationError:
        raise error from None


class SACConfig(OffPolicyConfig):
    """One instance of SAC. The defaults are Stable-Baselines3's."""

    update_columns = ("ValueLoss", "MeanQ", "PolicyLoss", "Entropy", "EntropyCoef")

    learning_rate: Positive = 0.0003
    """Adam's step size for the actor, the critics and the entropy's weight."""
    batch_size: BatchSize = 256
    """Transitions in an update."""
    train_frequency: Interval = 1
    """Steps of each environment between rounds of updates."""
    size: LayerSize = 256
    """Units in each hidden layer."""
    target_update_interval: Interval = 1
    """Updates of the critics between updates of their target networks."""
    tau: TargetRate = 0.005
    """The fraction by which the target networks then move towards the critics."""
    max_grad_norm: GradientNorm | None = None
    """The actor's gradient is scaled down to this norm, and so is that of both critics together."""
    entropy: Annotated[NonNegative | Literal["auto"], WrapValidator(_validate_entropy)] = "auto"
    """The weight α of the policy's entropy, or auto to learn it, starting from 1."""
    target_entropy: Bounded | None = None
    """The entropy that auto maintains. By default, minus the number of action dimensions."""
    reward_scale: Positive = 1.0
    """Multiplies the rewards that are learned from. Reported returns are unscaled."""
