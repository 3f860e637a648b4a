"""A user's function as a Tune trainable."""

from ray_experiments.execution.ray.trainable import InstanceTrainable


class FunctionTrainable(InstanceTrainable):
    """One run of a user's function, in a plain Tuner.

    Its config has a study's keys, with `functions`, and the function's parameters. It reports the
    function's latest row a few times a second, with `auc` and `final` so far.
    """

    FAMILY_NAME = "own_code"
