"""A user-defined MDP: a stochastic ring, with a reward on passing state 0."""

import numpy as np

from ray_experiments import Subtask, Task

STATES = 20


def task():
    stay = np.eye(STATES)
    backward, forward = (0.9 * np.roll(stay, shift, axis=1) + 0.1 * stay for shift in (-1, 1))
    rewards = np.zeros((STATES, 2, STATES))
    rewards[-1, :, 0] = 1
    angles = np.outer(np.arange(STATES), [1, 2]) * 2 * np.pi / STATES
    return Task(
        transitions=np.stack([backward, forward], axis=1),
        start=stay[0],
        behaviour=np.full((STATES, 2), 0.5),
        features=np.column_stack([np.ones(STATES), np.sin(angles), np.cos(angles)]),
        subtasks=[Subtask(np.tile([0.2, 0.8], (STATES, 1)), rewards, discounts=0.9)],
    )


if __name__ == "__main__":
    np.savez("ring.npz", **task().arrays())  # for `task: ring.npz`
