"""The description of an environment, and the creation of a batch of its copies.

The tasks in `BATCHED_TASKS` have a fast batched implementation. Their simulators load on first use.
"""

import functools
import importlib.metadata
import sys
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import gymnasium as gym

from ray_experiments.envs.control.batched import BatchedEnv
from ray_experiments.envs.control.factory import (
    COURSE_LANDER,
    NO_TIME_LIMIT,
    EnvDefinition,
    get_mujoco_data,
    get_spec,
    get_step_limit,
    is_builtin,
    make_env,
)
from ray_experiments.envs.control.gymnasium_batch import GymnasiumBatch
from ray_experiments.envs.control.probe import probe_env
from ray_experiments.envs.control.spaces import ActionSpace, ObservationSpace
from ray_experiments.errors import InputError, prefix_input_errors


@dataclass(frozen=True)
class EnvInfo:
    """The properties of an environment that planning, learning and stored policies use.

    Attributes:
        step_limit: Its time limit, if it has one.
        seconds_per_step: The approximate cost of sampling one step.
        simulator: The libraries that simulate it, with their versions.
        hashed_simulator: The same, each with its earliest equivalent version, for keys.
        episode_steps: The approximate episode length of an untrained policy.
        gymnasium_mujoco: Whether it is one of Gymnasium's MuJoCo tasks, whose physics clips
            actions but whose control cost uses them unclipped.
        repeatable: Whether a seed and the actions determine an episode, regardless of earlier ones.
            If not, a run must use one sampler, and start over when it is interrupted.
        independent: Whether that still holds while other copies are stepped in the same process.
            It does not for an environment that draws from the global random generators.
    """

    observations: ObservationSpace
    actions: ActionSpace
    step_limit: int | None = None
    seconds_per_step: float = field(default=0.0, compare=False)
    simulator: str = ""
    hashed_simulator: str = ""
    episode_steps: float = field(default=1.0, compare=False)
    gymnasium_mujoco: bool = False
    repeatable: bool = True
    independent: bool = True


STEP_OVERHEAD_SECONDS = 6e-6  # to choose an action and pass it through Gymnasium's API


class BatchedTask(NamedTuple):
    """A task that has a fast batched implementation.

    Attributes:
        seconds_per_step: The approximate cost of sampling one step.
        episode_steps: The approximate episode length of an untrained policy.
        width: Enough environments to amortize the cost of Python's step loop.
        compiled: Whether it is one of the classic tasks that are compiled.
    """

    seconds_per_step: float
    episode_steps: int
    width: int
    compiled: bool = False


BATCHED_TASKS = {
    "CartPole-v0": BatchedTask(1.5e-6, 25, 64, compiled=True),
    "CartPole-v1": BatchedTask(1.5e-6, 25, 64, compiled=True),
    "Acrobot-v1": BatchedTask(1.5e-6, 500, 64, compiled=True),
    "MountainCar-v0": BatchedTask(1.5e-6, 200, 64, compiled=True),
    "MountainCarContinuous-v0": BatchedTask(1.5e-6, 999, 64, compiled=True),
    "Pendulum-v1": BatchedTask(1.5e-6, 200, 64, compiled=True),
    "InvertedPendulum-v4": BatchedTask(14e-6, 10, 32),
    "InvertedPendulum-v5": BatchedTask(14e-6, 10, 32),
    "HalfCheetah-v4": BatchedTask(18e-6, 1000, 32),
    "HalfCheetah-v5": BatchedTask(18e-6, 1000, 32),
    "Hopper-v4": BatchedTask(50e-6, 20, 32),
    "Hopper-v5": BatchedTask(50e-6, 20, 32),
    "Walker2d-v4": BatchedTask(55e-6, 20, 32),
    "Walker2d-v5": BatchedTask(55e-6, 20, 32),
    COURSE_LANDER: BatchedTask(20e-6, 115, 16),
}
# Compiled tasks whose last bits are not always Gymnasium's.
INEXACT_TASKS = {"Acrobot-v1", "MountainCarContinuous-v0", "Pendulum-v1"}


def find_batched_task(definition: EnvDefinition) -> BatchedTask | None:
    """Return the batched implementation, if any. None of them supports kwargs or wrappers."""
    if definition.kwargs or definition.wrappers or not isinstance(definition.source, str):
        return None
    if definition.source in BATCHED_TASKS and is_builtin(get_spec(definition)):
        return BATCHED_TASKS[definition.source]
    return None


def describe_env(definition: EnvDefinition, play: bool = True) -> EnvInfo:
    """Make the environment and, unless it is a batched task, probe it.

    Args:
        play: Whether to probe. If false, the fields that the probe measures keep their defaults.

    Raises:
        InputError: If it cannot be made, breaks Gymnasium's contract, or has spaces that the
            built-in learners cannot use.
    """
    with make_env(definition) as env, prefix_input_errors(definition.name):
        is_mujoco_task = str(get_spec(definition).entry_point).startswith("gymnasium.envs.mujoco")
        info = EnvInfo(
            ObservationSpace(env.observation_space),
            ActionSpace(env.action_space),
            get_step_limit(definition),
            simulator=", ".join(list_libraries(env)),
            hashed_simulator=get_hashed_simulator(env),
            gymnasium_mujoco=is_mujoco_task and env.action_space == env.unwrapped.action_space,
        )
    if task := find_batched_task(definition):
        return replace(
            info, seconds_per_step=task.seconds_per_step, episode_steps=task.episode_steps
        )
    if not play:
        return info
    with prefix_input_errors(definition.name):
        probe_result = probe_env(lambda: make_env(definition))
    return replace(
        info,
        seconds_per_step=probe_result.seconds_per_step + STEP_OVERHEAD_SECONDS,
        episode_steps=probe_result.episode_steps,
        repeatable=probe_result.repeatable,
        independent=probe_result.independent,
    )


def make_batched(
    definition: EnvDefinition,
    width: int | None = None,
    clip: bool = True,
    ep_len: int | None = None,
    inexact: bool = True,
) -> BatchedEnv:
    """Create a batch of copies of the environment, with its batched implementation if it has one.

    Args:
        width: The number of environments. By default, `BatchedTask.width`, or else 1.
        clip: Whether Box actions are clipped to the space. Compiled tasks leave that to the caller.
        ep_len: The time limit that the caller applies, if it is not the environment's own.
        inexact: Whether one of `INEXACT_TASKS` may use its batched implementation.
    """
    task = find_batched_task(definition)
    if task is None or (definition.source in INEXACT_TASKS and not inexact):
        # The caller applies the time limit. Wrappers need it inside too, since some skip steps.
        limit = ep_len if definition.wrappers else NO_TIME_LIMIT
        envs = [make_env(definition, limit) for _ in range(width or 1)]
        has_user_code = bool(definition.wrappers) or not is_builtin(get_spec(definition))
        return GymnasiumBatch(envs, clip, seed_globals=has_user_code)
    width = width or task.width
    if task.compiled:
        from ray_experiments.envs.control.classic.batch import ClassicBatch

        return ClassicBatch(get_spec(definition).name, width)
    if definition.source == COURSE_LANDER:
        landers = [make_env(definition).unwrapped for _ in range(width)]
        return GymnasiumBatch(landers, clip, seed_globals=False)
    from ray_experiments.envs.control.mujoco_tasks import MujocoBatch

    return MujocoBatch(make_env(definition).unwrapped, width, clip)


BOX2D_DISTRIBUTIONS = ("box2d", "box2d-py", "ufal.pybox2d")

# Keys hash the second of each pair, because the first gives the same episodes bit for bit.
EQUIVALENT_VERSIONS = {
    "gymnasium 1.4.0": "gymnasium 1.2.2",
    "ufal.pybox2d 2.3.10.5": "box2d 2.3.10",
}
# The exceptions: Gymnasium's environments and wrappers that behave differently in those versions.
CHANGED_CLASSES = {
    "CarRacing",
    "TaxiEnv",
    "AddRenderObservation",
    "DiscretizeAction",
    "DiscretizeObservation",
    "DtypeObservation",
    "ResizeObservation",
}

_distributions_by_package = functools.cache(importlib.metadata.packages_distributions)


def list_libraries(env: gym.Env) -> list[str]:
    """List the installed libraries that determine the numbers of `env`, as "NAME VERSION"."""
    module = type(env.unwrapped).__module__
    names = {"gymnasium"}
    if get_mujoco_data(env) is not None:
        names.add("mujoco")
    if hasattr(sys.modules.get(module), "Box2D"):
        names.update(_find_box2d_distributions())
    package = module.partition(".")[0]
    if package not in ("gymnasium", "ray_experiments"):
        names.update(_distributions_by_package().get(package, []))
    return [f"{name} {importlib.metadata.version(name)}" for name in sorted(names)]


def get_hashed_simulator(env: gym.Env) -> str:
    """Return the libraries of `env` as keys hash them, each at its earliest equivalent version."""
    libraries = list_libraries(env)
    if not _has_changed_class(env):
        libraries = sorted({EQUIVALENT_VERSIONS.get(library, library) for library in libraries})
    return ", ".join(libraries)


def _has_changed_class(env: gym.Env) -> bool:
    is_changed = any(
        base.__module__.startswith("gymnasium.") and base.__name__ in CHANGED_CLASSES
        for base in type(env).__mro__
    )
    return is_changed or (isinstance(env, gym.Wrapper) and _has_changed_class(env.env))


def _find_box2d_distributions() -> list[str]:
    names = [
        name for name in BOX2D_DISTRIBUTIONS if any(importlib.metadata.distributions(name=name))
    ]
    if not names:
        raise InputError("Box2D's version is unknown. Install it with `pip install ufal.pybox2d`.")
    return names
