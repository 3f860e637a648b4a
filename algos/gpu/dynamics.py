"""Compiles the task dynamics of `envs/control/classic` with Triton.

Each function keeps its source and gets new globals: Triton's versions of the operations, its
module's constants as `constexpr`, and its module's other functions compiled in the same way.
"""

import functools
import inspect
import math
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import triton
import triton.language as tl

from ray_experiments.envs.control.classic import (
    acrobot,
    cartpole,
    mountain_car,
    operations,
    pendulum,
)

TWO_PI = tl.constexpr(2 * math.pi)

# Each task's module, and the name of its step function.
_SOURCES = {
    "CartPole": (cartpole, "step"),
    "Acrobot": (acrobot, "step"),
    "MountainCar": (mountain_car, "step"),
    "MountainCarContinuous": (mountain_car, "step_continuous"),
    "Pendulum": (pendulum, "step"),
}


class Dynamics(NamedTuple):
    """A task's Triton functions. Each number of a state is a vector over environments."""

    start: Any
    observe: Any
    step: Any


@functools.cache
def get_dynamics(task_name: str) -> Dynamics:
    module, step_name = _SOURCES[task_name]
    namespace = _translate_module(module)
    return Dynamics(namespace["start"], namespace["observe"], namespace[step_name])


def _translate_module(module: ModuleType) -> dict[str, Any]:
    namespace: dict[str, Any] = {"__name__": module.__name__, "tl": tl}
    for name, value in vars(module).items():
        if name.startswith("__"):
            continue
        if not inspect.isfunction(value):
            # The compiler needs a constexpr. In the interpreter, constexpr * tensor is no tensor.
            namespace[name] = value if triton.knobs.runtime.interpret else tl.constexpr(value)
        elif value.__module__ == operations.__name__:
            namespace[name] = globals()[value.__name__]
        else:
            namespace[name] = triton.jit(FunctionType(value.__code__, namespace))
    return namespace


# The functions of `operations.py`, in float32.


@triton.jit
def sin(angle: tl.tensor) -> tl.tensor:
    return tl.sin(angle)


@triton.jit
def cos(angle: tl.tensor) -> tl.tensor:
    return tl.cos(angle)


@triton.jit
def where(condition: tl.tensor, if_true: tl.tensor, if_false: tl.tensor) -> tl.tensor:
    return tl.where(condition, if_true, if_false)


@triton.jit
def clip(value: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(value, low), high)


@triton.jit
def round_to_integer(value: tl.tensor) -> tl.tensor:
    return tl.floor(value + 0.5)


@triton.jit
def round_to_float32(value: tl.tensor) -> tl.tensor:
    return value


@triton.jit
def wrap_angle(angle: tl.tensor) -> tl.tensor:
    return angle - TWO_PI * tl.floor(angle / TWO_PI + 0.5)


wrap_angle_if_float32 = wrap_angle
