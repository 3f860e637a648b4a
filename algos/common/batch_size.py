"""The size of a run's last batch. `algos/gpu` imports this, so it must not need pydantic."""

MAX_OVERSHOOT_PERCENT = 5


def limit_batch_size(batch_size: int, steps_done: int, total_steps: int | None) -> int:
    """Return the number of steps to request for the batch that follows `steps_done` steps.

    It is `batch_size`, unless that would exceed `total_steps` by more than MAX_OVERSHOOT_PERCENT.
    Then it is the number of steps that remain.
    """
    if total_steps is None:
        return batch_size
    overshoot = steps_done + batch_size - total_steps
    if 100 * overshoot > MAX_OVERSHOOT_PERCENT * total_steps:
        return total_steps - steps_done
    return batch_size
