"""Acrobot: swing the tip of two hanging links above a line, with a motor between the links.

The state is the two joints' angles, then their angular velocities. The equations are those of
Sutton and Barto's book, for links of length 1, mass 1 and moment of inertia 1, with their mass
centred.
"""

from math import pi

from ray_experiments.envs.control.classic.operations import (
    State,
    clip,
    cos,
    round_to_float32,
    sin,
    where,
    wrap_angle,
)

GRAVITY = 9.8
SECONDS_PER_STEP = 0.2
MAX_UPPER_VELOCITY = 4 * pi
MAX_LOWER_VELOCITY = 9 * pi


def start(uniform: State) -> State:
    return (
        round_to_float32(-0.1 + 0.2 * uniform[0]),
        round_to_float32(-0.1 + 0.2 * uniform[1]),
        round_to_float32(-0.1 + 0.2 * uniform[2]),
        round_to_float32(-0.1 + 0.2 * uniform[3]),
    )


def observe(state: State) -> tuple[float, ...]:
    return cos(state[0]), sin(state[0]), cos(state[1]), sin(state[1]), state[2], state[3]


def step(state: State, action: float) -> tuple[State, float, bool]:
    """One step of the fourth-order Runge-Kutta method. Actions 0, 1, 2 are torques −1, 0, 1."""
    torque = action - 1.0
    k1 = _compute_derivative(state, torque)
    k2 = _compute_derivative(_add_scaled(state, SECONDS_PER_STEP / 2, k1), torque)
    k3 = _compute_derivative(_add_scaled(state, SECONDS_PER_STEP / 2, k2), torque)
    k4 = _compute_derivative(_add_scaled(state, SECONDS_PER_STEP, k3), torque)
    weighted_sum = _add_scaled(_add_scaled(_add_scaled(k1, 2.0, k2), 2.0, k3), 1.0, k4)
    state = _add_scaled(state, SECONDS_PER_STEP / 6, weighted_sum)
    state = (
        wrap_angle(state[0]),
        wrap_angle(state[1]),
        clip(state[2], -MAX_UPPER_VELOCITY, MAX_UPPER_VELOCITY),
        clip(state[3], -MAX_LOWER_VELOCITY, MAX_LOWER_VELOCITY),
    )
    tip_height = -cos(state[0]) - cos(state[1] + state[0])
    terminated = tip_height > 1
    return state, where(terminated, 0.0, -1.0), terminated


def _add_scaled(base: State, scale: float, addend: State) -> State:
    return (
        base[0] + scale * addend[0],
        base[1] + scale * addend[1],
        base[2] + scale * addend[2],
        base[3] + scale * addend[3],
    )


def _compute_derivative(state: State, torque: float) -> State:
    """The derivative of `state` with respect to time."""
    upper_angle, lower_angle, upper_velocity, lower_velocity = state
    sine, cosine = sin(lower_angle), cos(lower_angle)
    upper_inertia = 0.25 + (1.25 + cosine) + 1 + 1
    shared_inertia = 0.25 + 0.5 * cosine + 1
    lower_load = 0.5 * GRAVITY * cos(upper_angle + lower_angle - pi / 2)
    upper_load = (
        -0.5 * (lower_velocity * lower_velocity) * sine
        - lower_velocity * upper_velocity * sine
        + 1.5 * GRAVITY * cos(upper_angle - pi / 2)
        + lower_load
    )
    lower_acceleration = (
        torque
        + shared_inertia / upper_inertia * upper_load
        - 0.5 * (upper_velocity * upper_velocity) * sine
        - lower_load
    ) / (1.25 - shared_inertia * shared_inertia / upper_inertia)
    upper_acceleration = -(shared_inertia * lower_acceleration + upper_load) / upper_inertia
    return upper_velocity, lower_velocity, upper_acceleration, lower_acceleration
