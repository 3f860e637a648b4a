"""The Tune trainable of each deep-RL algorithm, such as `ray_experiments.PGTrainable`."""

import functools
from typing import cast

from ray_experiments.core.registry import REGISTRY, get_family
from ray_experiments.execution.ray.trainable import InstanceTrainable
from ray_experiments.families.deep_rl.family import DeepRLFamily

_DOCSTRING = """One run of {name}, which reports every iteration and stops by itself.

The config holds `env`, {name}'s parameters, `run` (default 0), and any keys of a study file, such
as `total_steps` and `rollout_actors`. A result holds the log's columns, the running `auc` and
`final`, and `diverged`.
"""


@functools.cache
def create_trainable(family_name: str) -> type[InstanceTrainable]:
    """Return the trainable class of the deep-RL algorithm that is registered as `family_name`."""
    spec = cast(DeepRLFamily, get_family(family_name)).spec
    attributes = {
        "__module__": "ray_experiments",  # where pickle looks the class up by its name
        "__doc__": _DOCSTRING.format(name=spec.name),
        "FAMILY_NAME": family_name,
        "DEFAULTS": {"algorithm": spec.name, "env": spec.default_env},
    }
    return type(REGISTRY[family_name].trainable, (InstanceTrainable,), attributes)
