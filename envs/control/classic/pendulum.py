"""Pendulum: swing a rod up with a weak motor, and hold it there.

The state is the rod's angle from upright and its angular velocity, then the angle's cosine and
sine, which are slow to compute twice. Episodes never terminate.
"""

from math import pi

from ray_experiments.envs.control.classic.operations import (
    State,
    clip,
    cos,
    round_to_float32,
    round_to_integer,
    sin,
    wrap_angle_if_float32,
)

GRAVITY = 10.0
SECONDS_PER_STEP = 0.05
MAX_TORQUE = 2.0
MAX_VELOCITY = 8.0


def start(uniform: State) -> State:
    return _build_state(-pi + 2 * pi * uniform[0], -1.0 + 2.0 * uniform[1])


def observe(state: State) -> tuple[float, ...]:
    return state[2], state[3], state[1]


def step(state: State, action: float) -> tuple[State, float, bool]:
    """The action is a torque. The cost grows with the tilt, the velocity and the torque."""
    angle, velocity, sine = state[0], state[1], state[3]
    torque = clip(action, -MAX_TORQUE, MAX_TORQUE)
    tilt = angle - 2 * pi * round_to_integer(angle / (2 * pi))  # from −π to π
    cost = tilt * tilt + 0.1 * (velocity * velocity) + 0.001 * (torque * torque)
    acceleration = round_to_float32(3 * torque)  # Gymnasium computes this term in single precision.
    velocity += (1.5 * GRAVITY * sine + acceleration) * SECONDS_PER_STEP
    velocity = clip(velocity, -MAX_VELOCITY, MAX_VELOCITY)
    angle = wrap_angle_if_float32(angle + velocity * SECONDS_PER_STEP)
    return _build_state(angle, velocity), -cost, False


def _build_state(angle: float, velocity: float) -> State:
    return angle, velocity, cos(angle), sin(angle)
