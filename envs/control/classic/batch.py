"""Several episodes of one classic task, stepped from Python or from other compiled code."""

import inspect
from typing import NamedTuple

import numpy as np
from numba.extending import register_jitable

from ray_experiments.envs.control.batched import RUNNING, TERMINATED, BatchedEnv
from ray_experiments.envs.control.classic import (
    acrobot,
    cartpole,
    mountain_car,
    operations,
    pendulum,
)
from ray_experiments.envs.control.classic.operations import State
from ray_experiments.jit import compile_helper, compile_inline, compile_kernel

for _module in (operations, acrobot, cartpole, mountain_car, pendulum):
    for _, _function in inspect.getmembers(_module, inspect.isfunction):
        if _function.__module__ == _module.__name__:
            register_jitable(error_model="numpy", _nrt=False, forceinline=True)(_function)

STATE_SIZE = 4  # the most numbers that a task's state has, or that its start draws

# Compiled code tells the tasks apart by number.
CARTPOLE, ACROBOT, MOUNTAIN_CAR, MOUNTAIN_CAR_CONTINUOUS, PENDULUM = range(5)


class Task(NamedTuple):
    number: int
    observation_size: int


TASKS = {
    "CartPole": Task(CARTPOLE, 4),
    "Acrobot": Task(ACROBOT, 6),
    "MountainCar": Task(MOUNTAIN_CAR, 2),
    "MountainCarContinuous": Task(MOUNTAIN_CAR_CONTINUOUS, 2),
    "Pendulum": Task(PENDULUM, 3),
}


class ClassicBatch(BatchedEnv):
    """`width` episodes of the task that `TASKS` calls `name`, with its default arguments."""

    def __init__(self, name: str, width: int) -> None:
        super().__init__(width, TASKS[name].observation_size, action_columns=1)
        self.task = TASKS[name].number
        self.states = np.zeros((width, STATE_SIZE))

    def reset(self, slot: int, seed: int) -> None:
        self.states[slot] = np.random.default_rng(seed).random(STATE_SIZE)
        _start_slot(self.task, slot, self.states, self.observations)

    def step(self, slots: np.ndarray) -> None:
        _step_slots(
            self.task,
            slots,
            self.states,
            self.actions,
            self.observations,
            self.rewards,
            self.statuses,
        )


@compile_helper
def start(task: int, state: np.ndarray, observation: np.ndarray) -> None:
    """Turns `state`, which holds uniform numbers in [0, 1), into a first state, and observes it."""
    uniform = (state[0], state[1], state[2], state[3])
    if task == CARTPOLE:
        initial = cartpole.start(uniform)
    elif task == ACROBOT:
        initial = acrobot.start(uniform)
    elif task == PENDULUM:
        initial = pendulum.start(uniform)
    else:
        initial = mountain_car.start(uniform)
    _store_state(task, initial, state, observation)


@compile_helper
def step(task: int, state: np.ndarray, action: float, observation: np.ndarray) -> tuple[float, int]:
    """Advances `state` and `observation`. Returns the reward, and RUNNING or TERMINATED."""
    current = (state[0], state[1], state[2], state[3])
    if task == CARTPOLE:
        next_state, reward, terminated = cartpole.step(current, action)
    elif task == ACROBOT:
        next_state, reward, terminated = acrobot.step(current, action)
    elif task == PENDULUM:
        next_state, reward, terminated = pendulum.step(current, action)
    elif task == MOUNTAIN_CAR:
        next_state, reward, terminated = mountain_car.step(current, action)
    else:
        next_state, reward, terminated = mountain_car.step_continuous(current, action)
    _store_state(task, next_state, state, observation)
    return reward, TERMINATED if terminated else RUNNING


@compile_inline
def _store_state(task: int, values: State, state: np.ndarray, observation: np.ndarray) -> None:
    """Writes `values` to `state`, and the observation of that state to `observation`."""
    state[0], state[1], state[2], state[3] = values
    if task == CARTPOLE:
        _store_tuple(cartpole.observe(values), observation)
    elif task == ACROBOT:
        _store_tuple(acrobot.observe(values), observation)
    elif task == PENDULUM:
        _store_tuple(pendulum.observe(values), observation)
    else:
        _store_tuple(mountain_car.observe(values), observation)


@compile_inline
def _store_tuple(values: tuple[float, ...], destination: np.ndarray) -> None:
    for index in range(len(values)):
        destination[index] = values[index]


@compile_kernel
def _start_slot(task: int, slot: int, states: np.ndarray, observations: np.ndarray) -> None:
    start(task, states[slot], observations[slot])


@compile_kernel
def _step_slots(
    task: int,
    slots: np.ndarray,
    states: np.ndarray,
    actions: np.ndarray,
    observations: np.ndarray,
    rewards: np.ndarray,
    statuses: np.ndarray,
) -> None:
    for slot in slots:
        action = np.float64(actions[slot, 0])
        rewards[slot], statuses[slot] = step(task, states[slot], action, observations[slot])
