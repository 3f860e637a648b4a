"""MountainCar and MountainCarContinuous: rock a weak car out of a valley.

The state is the car's position and velocity, then two unused numbers. The two tasks differ only in
their `step`.
"""

from ray_experiments.envs.control.classic.operations import (
    State,
    clip,
    cos,
    round_to_float32,
    where,
)

GRAVITY = 0.0025
MIN_POSITION, MAX_POSITION = -1.2, 0.6
MIN_START, MAX_START = -0.6, -0.4
MAX_VELOCITY = 0.07


def start(uniform: State) -> State:
    position = MIN_START + (MAX_START - MIN_START) * uniform[0]
    return position, 0.0 * uniform[1], uniform[2], uniform[3]


def observe(state: State) -> tuple[float, ...]:
    return state[0], state[1]


def step(state: State, action: float) -> tuple[State, float, bool]:
    """Actions 0, 1 and 2 push left, not at all, and right. Every step costs 1."""
    position, velocity = _move_car(state, 0.001 * (action - 1.0))
    return (position, velocity, state[2], state[3]), -1.0, (position >= 0.5) & (velocity >= 0)


def step_continuous(state: State, action: float) -> tuple[State, float, bool]:
    """The action is a force from −1 to 1, which costs a tenth of its square. The goal pays 100."""
    force = clip(action, -1.0, 1.0)
    position, velocity = _move_car(state, 0.0015 * force)
    terminated = (position >= 0.45) & (velocity >= 0)
    # Gymnasium keeps this task's state in single precision.
    state = (round_to_float32(position), round_to_float32(velocity), state[2], state[3])
    return state, where(terminated, 100.0, 0.0) - 0.1 * (force * force), terminated


def _move_car(state: State, acceleration: float) -> tuple[float, float]:
    """The next position and velocity, given the motor's `acceleration`."""
    velocity = state[1] + (acceleration - GRAVITY * cos(3 * state[0]))
    velocity = clip(velocity, -MAX_VELOCITY, MAX_VELOCITY)
    position = clip(state[0] + velocity, MIN_POSITION, MAX_POSITION)
    return position, where((position == MIN_POSITION) & (velocity < 0), 0.0, velocity)
