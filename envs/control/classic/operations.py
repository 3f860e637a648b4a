"""The operations that task dynamics may call, on float64 scalars.

`algos/gpu/dynamics.py` defines a Triton function of the same name for each.
"""

import math

import numpy as np

State = tuple[float, float, float, float]


def sin(angle: float) -> float:
    return math.sin(angle)


def cos(angle: float) -> float:
    return math.cos(angle)


def where(condition: bool, if_true: float, if_false: float) -> float:
    return if_true if condition else if_false


def clip(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)


def round_to_integer(value: float) -> float:
    return np.rint(value)


def round_to_float32(value: float) -> float:
    return np.float64(np.float32(value))


def wrap_angle(angle: float) -> float:
    """The equivalent angle in [−π, π], with the rounding of Gymnasium's repeated subtraction."""
    while angle > math.pi:
        angle -= 2 * math.pi
    while angle < -math.pi:
        angle += 2 * math.pi
    return angle


def wrap_angle_if_float32(angle: float) -> float:
    """An unbounded `angle` loses too much precision in float32. In float64 it stays unwrapped."""
    return angle
