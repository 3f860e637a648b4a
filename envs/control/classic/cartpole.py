"""CartPole: push a cart left or right, to keep a pole upright on it.

The state is the cart's position and velocity, and the pole's angle and angular velocity.
"""

import math

from ray_experiments.envs.control.classic.operations import State, cos, sin, where

GRAVITY = 9.8
POLE_MASS = 0.1
TOTAL_MASS = POLE_MASS + 1.0
HALF_LENGTH = 0.5
POLE_MOMENT = POLE_MASS * HALF_LENGTH
FORCE = 10.0
SECONDS_PER_STEP = 0.02
MAX_POSITION = 2.4
MAX_ANGLE = math.radians(12)


def start(uniform: State) -> State:
    return (
        -0.05 + 0.1 * uniform[0],
        -0.05 + 0.1 * uniform[1],
        -0.05 + 0.1 * uniform[2],
        -0.05 + 0.1 * uniform[3],
    )


def observe(state: State) -> tuple[float, ...]:
    return state


def step(state: State, action: float) -> tuple[State, float, bool]:
    """One Euler step of the frictionless cart and pole."""
    position, velocity, angle, angular_velocity = state
    sine, cosine = sin(angle), cos(angle)
    force = where(action == 1, FORCE, -FORCE)
    drive = (force + POLE_MOMENT * (angular_velocity * angular_velocity) * sine) / TOTAL_MASS
    inertia = HALF_LENGTH * (4 / 3 - POLE_MASS * (cosine * cosine) / TOTAL_MASS)
    angular_acceleration = (GRAVITY * sine - cosine * drive) / inertia
    acceleration = drive - POLE_MOMENT * angular_acceleration * cosine / TOTAL_MASS
    position += SECONDS_PER_STEP * velocity
    velocity += SECONDS_PER_STEP * acceleration
    angle += SECONDS_PER_STEP * angular_velocity
    angular_velocity += SECONDS_PER_STEP * angular_acceleration
    terminated = (position < -MAX_POSITION) | (position > MAX_POSITION)
    terminated |= (angle < -MAX_ANGLE) | (angle > MAX_ANGLE)
    return (position, velocity, angle, angular_velocity), 1.0, terminated
