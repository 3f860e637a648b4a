"""The columns of the control algorithms' logs, named as in the CS294-112 homework."""

import numpy as np

COLUMNS = (
    "Time",
    "Iteration",
    "AverageReturn",
    "StdReturn",
    "MaxReturn",
    "MinReturn",
    "EpLenMean",
    "EpLenStd",
    "TimestepsThisBatch",
    "TimestepsSoFar",
)
INTEGER_COLUMNS = ("Iteration", "TimestepsThisBatch", "TimestepsSoFar")


# Compiled code holds these two groups in arrays, in this order.
EPISODE_COLUMNS = ("AverageReturn", "StdReturn", "MaxReturn", "MinReturn", "EpLenMean", "EpLenStd")
PPO_UPDATE_COLUMNS = ("PolicyLoss", "ValueLoss", "Entropy", "ApproxKL", "ClipFraction")


@np.errstate(all="ignore")  # An unstable batch gives NaN without a warning.
def summarize_episodes(returns: np.ndarray, lengths: np.ndarray) -> dict[str, float]:
    """Return the log columns for episodes with these undiscounted `returns` and `lengths`."""
    return {
        "AverageReturn": float(returns.mean()),
        "StdReturn": float(returns.std()),
        "MaxReturn": float(returns.max()),
        "MinReturn": float(returns.min()),
        "EpLenMean": float(lengths.mean()),
        "EpLenStd": float(lengths.std()),
        "TimestepsThisBatch": int(lengths.sum()),
    }
