"""Reinforcement-learning parameter studies on Ray Tune.

The names here are the public interface. Each is imported on first use, to keep start-up quick.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ray_experiments.algos.td.interpreter import run_plainly as run_plainly
    from ray_experiments.algos.td.program import Step as Step
    from ray_experiments.api import Results as Results
    from ray_experiments.api import load as load
    from ray_experiments.api import param_space as param_space
    from ray_experiments.api import run as run
    from ray_experiments.envs.prediction.exact import best_weights as best_weights
    from ray_experiments.envs.prediction.exact import error as error
    from ray_experiments.envs.prediction.exact import fixed_point as fixed_point
    from ray_experiments.envs.prediction.gym_env import register_tasks as register_tasks
    from ray_experiments.envs.prediction.task import Subtask as Subtask
    from ray_experiments.envs.prediction.task import Task as Task
    from ray_experiments.errors import InputError as InputError
    from ray_experiments.execution.ray.session import local_ray as local_ray
    from ray_experiments.families.td.resolver import get_task as get_task
    from ray_experiments.families.td.trainable import TDTrainable as TDTrainable
    from ray_experiments.families.user_code.functions.run import Run as Run
    from ray_experiments.families.user_code.trainable import FunctionTrainable as FunctionTrainable
    from ray_experiments.runner import TrialsFailed as TrialsFailed

    PGTrainable: Any
    PPOTrainable: Any
    DQNTrainable: Any
    SACTrainable: Any

# Each public name's module. The deep-RL trainables, such as `PGTrainable`, are in the registry.
_MODULES = {
    "run": "api",
    "load": "api",
    "Results": "api",
    "param_space": "api",
    "TrialsFailed": "runner",
    "InputError": "errors",
    "local_ray": "execution.ray.session",
    "TDTrainable": "families.td.trainable",
    "Run": "families.user_code.functions.run",
    "FunctionTrainable": "families.user_code.trainable",
    "get_task": "families.td.resolver",
    "Step": "algos.td.program",
    "run_plainly": "algos.td.interpreter",
    "Task": "envs.prediction.task",
    "Subtask": "envs.prediction.task",
    "best_weights": "envs.prediction.exact",
    "error": "envs.prediction.exact",
    "fixed_point": "envs.prediction.exact",
    "register_tasks": "envs.prediction.gym_env",
}


def _list_trainables() -> dict[str, str]:
    """Map the name of each deep-RL trainable to the name of its family."""
    from ray_experiments.core.registry import REGISTRY

    return {entry.trainable: name for name, entry in REGISTRY.items() if entry.trainable}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
    if name.endswith("Trainable") and name in _list_trainables():
        module = importlib.import_module(f"{__name__}.families.deep_rl.trainable")
        return module.create_trainable(_list_trainables()[name])
    if name == "__all__":
        return __dir__()
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*_MODULES, *_list_trainables()]
