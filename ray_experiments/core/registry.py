"""The registered algorithm families. Each is imported only when a study or its results need it."""

import functools
import pkgutil
from collections.abc import Collection
from typing import TYPE_CHECKING, Any, NamedTuple

from ray_experiments.errors import InputError

if TYPE_CHECKING:  # `rlsweep --help` imports this module, and must not import NumPy.
    from ray_experiments.core.family import AlgorithmFamily


class Registration(NamedTuple):
    """Where a family is defined, and how users reach it.

    Attributes:
        location: The family or its class, as "module:name".
        study_keys: A study with any of these keys may use the family's algorithms and config.
        command, command_help: For a deep-RL algorithm, its `rlsweep` command and the help for that.
        trainable: For a deep-RL algorithm, the name of its trainable in `ray_experiments`.
        gpu_family: The family that computes its runs with `device: cuda`, if there is one.
    """

    location: str
    study_keys: tuple[str, ...] = ("env",)
    command: str = ""
    command_help: str = ""
    trainable: str = ""
    gpu_family: str = ""


_FAMILIES = "ray_experiments.families"
# The names are stored in results directories, so they never change.
REGISTRY = {
    "td": Registration(f"{_FAMILIES}.td.family:TDFamily", ("task", "agent", "meta_parameters")),
    "pg": Registration(
        f"{_FAMILIES}.deep_rl.policy_gradient:FAMILY",
        command="pg",
        command_help="Run policy gradient given by flags",
        trainable="PGTrainable",
    ),
    "compiled_ppo": Registration(
        f"{_FAMILIES}.deep_rl.ppo:FAMILY",
        command="ppo",
        command_help="Run PPO given by flags",
        trainable="PPOTrainable",
        gpu_family="gpu_ppo",
    ),
    "dqn": Registration(
        f"{_FAMILIES}.deep_rl.dqn:FAMILY",
        command="dqn",
        command_help="Run DQN given by flags",
        trainable="DQNTrainable",
    ),
    "sac": Registration(
        f"{_FAMILIES}.deep_rl.sac:FAMILY",
        command="sac",
        command_help="Run SAC given by flags",
        trainable="SACTrainable",
    ),
    "gpu_ppo": Registration(f"{_FAMILIES}.deep_rl.gpu_ppo:FAMILY", study_keys=()),
    "rllib_ppo": Registration(f"{_FAMILIES}.deep_rl.rllib_ppo:FAMILY"),
    "own_code": Registration(
        f"{_FAMILIES}.user_code.family:UserCodeFamily", ("functions", "commands")
    ),
}


def get_family(name: str) -> AlgorithmFamily[Any]:
    if name not in REGISTRY:
        raise InputError(f"these results are of the family {name!r}, which this rlsweep lacks")
    return load_family(REGISTRY[name].location)


@functools.cache
def load_family(location: str) -> AlgorithmFamily[Any]:
    """Import the family at `location`.

    Workers load a family by its location, and not by its name, so that a family works even if only
    the driver has registered it.
    """
    target = pkgutil.resolve_name(location)
    return target() if isinstance(target, type) else target


def select_families(study_keys: Collection[str]) -> list[AlgorithmFamily[Any]]:
    """Return the families that a study with `study_keys` may use."""
    return [
        load_family(registration.location)
        for registration in REGISTRY.values()
        if any(key in study_keys for key in registration.study_keys)
    ]


def list_families() -> list[AlgorithmFamily[Any]]:
    return [get_family(name) for name in REGISTRY]
