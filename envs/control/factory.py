"""Creation of Gymnasium environments from an id, class or factory function.

Importing this module registers the course lander and the prediction tasks with Gymnasium.
"""

import copy
import ctypes.util
import dataclasses
import difflib
import functools
import importlib
import importlib.util
import inspect
import logging
import os
import pkgutil
import re
import sys
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator

from ray_experiments.envs.prediction.gym_env import register_tasks
from ray_experiments.errors import InputError

COURSE_LANDER = "rlsweep/CourseLander-v0"
NO_TIME_LIMIT = -1  # `gymnasium.make`'s value of `max_episode_steps` for no limit
INSTALL_GL = "Install OSMesa (Debian and Ubuntu: apt install libosmesa6; conda: mesalib)."

gym.register(
    COURSE_LANDER, "ray_experiments.envs.control.lander:CourseLander", max_episode_steps=1000
)
register_tasks()


@dataclass(frozen=True)
class WrapperDefinition:
    """One wrapper, applied as `source(env, **kwargs)`.

    `source` is a class or function, or its name, as "package.Name" or "module:Name".
    """

    source: str | Callable[..., gym.Env]
    kwargs: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class EnvDefinition:
    """The complete specification of an environment.

    Attributes:
        source: A Gymnasium id ("CartPole-v1", "module:Name-v0"), a class, or a function that
            returns an environment.
        kwargs: Arguments for it. As in `gymnasium.make`, `max_episode_steps` sets the time limit.
        wrappers: Applied in order, so the last is outermost.
    """

    source: str | Callable[..., gym.Env]
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    wrappers: tuple[WrapperDefinition, ...] = ()

    @property
    def name(self) -> str:
        """The environment's name in messages."""
        return get_source_name(self.source)


def get_source_name(source: str | Callable[..., gym.Env]) -> str:
    """Return an id unchanged, or the name of a class or function."""
    if isinstance(source, str):
        return source
    return getattr(source, "__name__", type(source).__name__)


def make_env(
    definition: EnvDefinition, max_episode_steps: int | None = None, render_mode: str | None = None
) -> gym.Env:
    """Create the environment, wrapped in its time limit and then in `definition.wrappers`.

    Args:
        max_episode_steps: Overrides the definition's time limit. `NO_TIME_LIMIT` removes it.
        render_mode: Overrides the definition's, whose "human" is ignored so that no worker opens a
            window.
    """
    arguments = {"disable_env_checker": True, **_copy_kwargs(definition.kwargs)}
    arguments["max_episode_steps"] = max_episode_steps or get_step_limit(definition)
    if render_mode:
        arguments["render_mode"] = render_mode
    elif arguments.get("render_mode") == "human":
        del arguments["render_mode"]
    if arguments.get("render_mode"):
        configure_offscreen_rendering()

    spec = get_spec(definition)
    try:
        with warnings.catch_warnings():
            # The course's versions are chosen on purpose, and Box2D's import warns about SWIG.
            warnings.simplefilter("ignore", DeprecationWarning)
            _redirect_mujoco_warnings(spec)
            env = gym.make(spec, **arguments)
    except Exception as error:
        raise InputError(
            f"Cannot make {definition.name}: {_explain_make_error(error, spec)}"
        ) from error
    for wrapper in definition.wrappers:
        env = _apply_wrapper(env, wrapper)
    return env


def get_spec(definition: EnvDefinition) -> EnvSpec:
    """Return the registry entry for an id, or an equivalent entry for a class or factory."""
    if isinstance(definition.source, str):
        return find_spec(definition.source)
    return dataclasses.replace(EnvSpec("Own-v0"), entry_point=definition.source)


def get_step_limit(definition: EnvDefinition) -> int | None:
    """Return the time limit that `gymnasium.make` would apply."""
    limit = definition.kwargs.get("max_episode_steps")
    if limit is None:
        return get_spec(definition).max_episode_steps
    if not isinstance(limit, int) or limit < 1:
        raise InputError(f"max_episode_steps must be a whole number above 0, not {limit!r}.")
    return limit


def get_mujoco_data(env: gym.Env) -> Any:
    """Return the environment's `mujoco.MjData`, or None if it does not use MuJoCo."""
    data = getattr(env.unwrapped, "data", None)
    return data if type(data).__name__ == "MjData" else None


def _copy_kwargs(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Deep-copy `kwargs`, since an environment may mutate a list or array argument."""
    return copy.deepcopy(dict(kwargs))


def _apply_wrapper(env: gym.Env, wrapper: WrapperDefinition) -> gym.Env:
    name = get_source_name(wrapper.source)
    try:
        apply: Any = wrapper.source
        if isinstance(apply, str):
            apply = pkgutil.resolve_name(apply)
        wrapped = apply(env, **_copy_kwargs(wrapper.kwargs))
    except Exception as error:
        raise InputError(f"Cannot apply the wrapper {name}: {error!r}") from error
    if not isinstance(wrapped, gym.Env):
        raise InputError(f"The wrapper {name} returned {wrapped!r}, not an environment.")
    return wrapped


def _redirect_mujoco_warnings(spec: EnvSpec) -> None:
    """Send MuJoCo's warnings to `logging`. Its default handler prints and writes MUJOCO_LOG.TXT.

    MuJoCo warns as it loads a model, so this must run between its import and its first use.
    """
    if isinstance(spec.entry_point, str):
        load_env_creator(spec.entry_point)
    if "mujoco" in sys.modules:
        import mujoco

        if mujoco.get_mju_user_warning() is None:
            mujoco.set_mju_user_warning(logging.getLogger(__name__).debug)


def _explain_make_error(error: Exception, spec: EnvSpec) -> str:
    if "box2d" in str(error).lower() and importlib.util.find_spec("Box2D") is None:
        return "it needs the Box2D physics engine. Install it with `pip install ufal.pybox2d`."
    # Gymnasium appends all the arguments to a TypeError, and they may hold secrets.
    return str(error).partition(f" was raised from the environment creator for {spec.id}")[0]


def get_instability_slice() -> slice:
    """Return the slice of MuJoCo's warning counters for bad qpos, qvel, qacc and ctrl values.

    After any of these, MuJoCo resets the values and continues, so observations look normal.
    """
    from mujoco import mjtWarning

    return slice(int(mjtWarning.mjWARN_BADQPOS), int(mjtWarning.mjWARN_BADCTRL) + 1)


def resolve_env_id(env_id: str) -> tuple[str, str | None]:
    """Return the id to run, and a one-line notice if it differs from `env_id`.

    The module of an id like "module:Name-v0" is imported, which is what registers the name.
    """
    module, _, name = env_id.strip().rpartition(":")
    prefix = ""
    if module:
        prefix = f"{module}:"
        try:
            importlib.import_module(module)
        except Exception as error:
            raise InputError(f"Cannot import {module!r} for {env_id!r}: {error}") from error
    if successor := _find_successor(name):
        return prefix + successor, f"{name} runs as {successor}."
    if name not in gym.registry:
        raise InputError(f"Unknown environment {env_id!r}. {_suggest_id(name)}")
    return prefix + name, None


def find_spec(env_id: str) -> EnvSpec:
    """Return Gymnasium's registry entry for the resolved `env_id`."""
    resolved, _ = resolve_env_id(env_id)
    return gym.registry[resolved.rpartition(":")[2]]


def is_builtin(spec: EnvSpec) -> bool:
    """Return whether Gymnasium or this package registers `spec`, so that every process has it."""
    module = spec.entry_point
    if not isinstance(module, str):
        module = getattr(module, "__module__", None) or ""
    if spec.namespace == "rlsweep":
        is_named_task = isinstance(spec.kwargs.get("task", ""), str)  # not a user's own Task
        return module.startswith("ray_experiments.envs") and is_named_task
    return spec.id in _list_gymnasium_ids() and module.startswith("gymnasium.")


@functools.cache
def _list_gymnasium_ids() -> set[str]:
    """Parse Gymnasium's ids from its source, since the registry records no entry's origin."""
    return set(re.findall(r'"([\w/]+-v\d+)"', inspect.getsource(gym.envs)))


def _find_successor(name: str) -> str | None:
    """Return the replacement for an id that is retired or has no version, or None."""
    if name == "LunarLanderContinuous-v2":
        return COURSE_LANDER
    stem, _, version = name.rpartition("-v")
    v4 = gym.registry.get(f"{stem}-v4")
    if version in ("1", "2", "3") and v4 and "gymnasium.envs.mujoco" in str(v4.entry_point):
        return v4.id
    if name in gym.registry:
        return None
    if name == "Taxi-v3":
        return "Taxi-v4"
    return _find_latest_version(name)


def _find_latest_version(stem: str) -> str | None:
    versions = [
        spec
        for spec in gym.registry.values()
        if spec.id.lower().rpartition("-v")[0] == stem.lower()
    ]
    if not stem or not versions:
        return None
    return max(versions, key=lambda spec: spec.version or 0).id


def _suggest_id(name: str) -> str:
    ids = {known.lower(): known for known in gym.registry if not _find_successor(known)}
    matches = difflib.get_close_matches(name.lower(), ids, n=1)
    if matches:
        return f"Did you mean {ids[matches[0]]}?"
    return "For an environment of your own, write module:Name-v0."


def configure_offscreen_rendering() -> None:
    """Set the environment variables for headless pygame and MuJoCo, unless they are set."""
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    if is_gl_backend_missing() and (backend := _find_gl_backend()):
        os.environ["MUJOCO_GL"] = backend
    if os.environ.get("MUJOCO_GL") in ("osmesa", "egl") and importlib.util.find_spec("triton"):
        # Mesa exports its LLVM's symbols to the whole process. Triton, which PyTorch's optimizers
        # import, has its own LLVM and causes a segmentation fault if it is loaded second.
        importlib.import_module("triton")


def is_gl_backend_missing() -> bool:
    """Return whether MuJoCo would use its default backend on Linux, which needs a display."""
    return sys.platform == "linux" and "MUJOCO_GL" not in os.environ


def _find_gl_backend() -> str | None:
    if ctypes.util.find_library("OSMesa"):
        return "osmesa"
    if os.environ.get("DISPLAY"):
        return "glfw"
    if ctypes.util.find_library("EGL"):
        return "egl"
    return None
