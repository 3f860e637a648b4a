"""The built-in prediction tasks."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from ray_experiments.envs.prediction.model import find_reachable
from ray_experiments.envs.prediction.task import Subtask, Task

DEFAULT_STEPS = 20_000

FLOOR_PLAN = """
.....#.....
.....#.....
.....H.....
.....#.....
.....#.....
#H####.....
.....###H##
.....#.....
.....#.....
.....H.....
.....#.....
"""
SIDE = 11  # The cell (x, y) is state 11y + x, and y = 0 is the plan's last row.
UP, DOWN, RIGHT, LEFT = range(4)
DISPLACEMENTS = ((0, 1), (0, -1), (1, 0), (-1, 0))  # Each action's change in x and y.
# A corner of each room, clockwise from the south-west, and the room's two hallways.
ROOMS = {
    (0, 0): ((5, 1), (1, 5)),
    (0, 10): ((1, 5), (5, 8)),
    (10, 10): ((5, 8), (8, 4)),
    (10, 0): ((8, 4), (5, 1)),
}
# In the high-variance task, the action that the behaviour nearly always takes in these cells.
DOMINANT_ACTIONS = {(1, 1): LEFT, (1, 8): LEFT, (8, 1): RIGHT, (8, 8): RIGHT}

_CELLS = np.array([cell for row in reversed(FLOOR_PLAN.split()) for cell in row])
_STATES = np.arange(SIDE * SIDE)
_Y, _X = np.divmod(_STATES, SIDE)


def make_collision() -> Task:
    """Build the task of a vehicle that nears an obstacle (Ghiassian and Sutton 2021)."""
    forward, turn = 0, 1
    start = np.array([0.25, 0.25, 0.25, 0.25, 0, 0, 0, 0])
    # Each action terminates and leads to a start state, except forward from states 0 to 6.
    transitions = np.tile(start, (8, 2, 1))
    transitions[:7, forward] = np.eye(8)[1:]
    rewards, discounts = np.zeros((8, 2)), np.zeros((8, 2))
    rewards[7, forward] = 1
    discounts[:7, forward] = 0.9

    behaviour = np.array([[1.0, 0.0]] * 4 + [[0.5, 0.5]] * 4)
    target = np.ones((8, 2))
    target[:, turn] = 0
    features = np.tile([1, 1, 1, 0, 0, 0], (8, 1))
    subtasks = [Subtask(target, rewards, discounts)]
    return Task(transitions, start, behaviour, features, subtasks, shuffle_features=True)


def make_baird() -> Task:
    """Build the counterexample on which off-policy TD diverges (Baird 1995)."""
    dashed = [1 / 6] * 6 + [0]
    solid = [0] * 6 + [1]
    features = np.column_stack([2 * np.eye(7), np.ones(7)])
    features[6, 6:] = 1, 2
    return Task(
        transitions=np.tile([dashed, solid], (7, 1, 1)),
        start=np.full(7, 1 / 7),
        behaviour=np.tile([6 / 7, 1 / 7], (7, 1)),
        features=features,
        subtasks=[Subtask(np.tile([0, 1], (7, 1)), rewards=0, discounts=0.99)],
        initial_weights=[1, 1, 1, 1, 1, 1, 10, 1],
    )


def make_boyan() -> Task:
    """Build an on-policy chain whose four features fit its values exactly (Boyan 2002)."""
    states = np.eye(13)
    chain = (np.eye(13, k=1) + np.eye(13, k=2)) / 2  # One or two states onward.
    chain[11], chain[12] = states[12], states[0]
    rewards = np.array([-3] * 11 + [-2, 0])
    discounts = np.array([1] * 12 + [0])
    # Feature j peaks in state 4j, and falls to 0 four states away.
    distances = np.abs(np.arange(13)[:, None] - 4 * np.arange(4))
    features = (1 - distances / 4).clip(0)
    only_action = np.ones((13, 1))
    subtasks = [Subtask(only_action, rewards[:, None], discounts[:, None])]
    return Task(chain[:, None], states[0], only_action, features, subtasks)


def make_random_walk(features: np.ndarray) -> Task:
    """Build a five-state chain with rewards −1 and +1 off its ends (Sutton et al. 2009)."""
    states, left, right = np.eye(5), 0, 1
    # A step off either end leads back to the centre, state 2.
    transitions = np.stack([states[[2, 0, 1, 2, 3]], states[[1, 2, 3, 4, 2]]], axis=1)
    rewards = np.zeros((5, 2))
    rewards[0, left], rewards[4, right] = -1, 1
    discounts = np.where(rewards == 0, 1, 0)
    subtasks = [Subtask(np.tile([0.4, 0.6], (5, 1)), rewards, discounts)]
    return Task(transitions, states[2], np.full((5, 2), 0.5), features, subtasks)


def _make_dependent_features() -> np.ndarray:
    active = np.array([[1, 0, 0], [1, 1, 0], [1, 1, 1], [0, 1, 1], [0, 0, 1]])
    return active / np.sqrt(active.sum(axis=1, keepdims=True))


def make_four_rooms(high_variance: bool = False) -> Task:
    """Build eight routes to a hallway, learned from one walk (Ghiassian and Sutton 2021).

    With `high_variance`, the behaviour nearly always takes one action in four of the cells.
    """
    successors = np.stack(
        [_compute_successors(*displacement) for displacement in DISPLACEMENTS], axis=1
    )
    transitions = np.eye(len(_STATES))[successors]
    inside_rooms = transitions.any(axis=1) & (_CELLS == ".")
    subtasks = []
    for corner, hallways in ROOMS.items():
        room = find_reachable(inside_rooms, _make_cell_mask(corner))
        for goal, entrance in (hallways, hallways[::-1]):
            subtasks.append(
                _make_hallway_subtask(
                    _make_cell_mask(goal), room | _make_cell_mask(entrance), successors
                )
            )

    behaviour = np.full(successors.shape, 0.25)
    if high_variance:
        for cell, action in DOMINANT_ACTIONS.items():
            behaviour[_make_cell_mask(cell)] = np.where(np.arange(4) == action, 0.97, 0.01)
    # Three tilings, each of which cuts the grid into four tiles.
    tiles = [np.eye(4)[(cut <= _X) + 2 * (cut <= _Y)] for cut in (10, 7, 4)]
    # The authors keep the uniform behaviour's ξ₀ and ξ_max in the high-variance task too.
    defaults = {"xi_zero": 1.0, "xi_max": 4.0}
    start, features = _make_cell_mask((0, 0)), np.hstack(tiles)
    return Task(transitions, start, behaviour, features, subtasks, defaults=defaults, columns=SIDE)


def _make_cell_mask(position: tuple[int, int]) -> np.ndarray:
    """Return a boolean for each state, true only at the (x, y) of `position`."""
    return np.equal(_STATES, SIDE * position[1] + position[0])


def _compute_successors(right: int, up: int) -> np.ndarray:
    """Return each state's successor under a displacement. Walls and edges block it."""
    moved = SIDE * (_Y + up).clip(0, SIDE - 1) + (_X + right).clip(0, SIDE - 1)
    return np.where(_CELLS[moved] == "#", _STATES, moved)


def _make_hallway_subtask(goal: np.ndarray, region: np.ndarray, successors: np.ndarray) -> Subtask:
    """Build the subtask whose target follows every shortest path from `region` to `goal`."""
    distance = np.where(goal, 0, np.inf)
    for _ in range(region.sum()):
        distance[region] = 1 + distance[successors[region]].min(axis=1)
    shortens = distance[successors] < distance[:, None]
    shortens[~region] = True  # The target is unused outside the region.
    target = shortens / shortens.sum(axis=1, keepdims=True)
    return Subtask(
        target, rewards=goal[successors], discounts=0.9 * region[successors], region=region
    )


class BuiltInTask(NamedTuple):
    """A task's factory, its one-line description, and its default run length."""

    make: Callable[[], Task]
    description: str
    steps: int = DEFAULT_STEPS


TASKS = {
    "collision": BuiltInTask(
        make_collision,
        "A vehicle nears an obstacle over eight states. The target drives on, and the behaviour "
        "may turn away.",
    ),
    "four_rooms": BuiltInTask(
        make_four_rooms,
        "Eight shortest ways to a hallway, all learned from one random walk through four rooms.",
        steps=50_000,
    ),
    "high_variance_four_rooms": BuiltInTask(
        partial(make_four_rooms, high_variance=True),
        "Four Rooms with a lopsided behaviour in four cells, where importance ratios reach 50.",
        steps=50_000,
    ),
    "baird": BuiltInTask(
        make_baird, "Baird's seven-state counterexample, on which off-policy TD diverges."
    ),
    "boyan": BuiltInTask(
        make_boyan, "Boyan's on-policy chain of 13 states, whose values four features fit exactly."
    ),
    "random_walk": BuiltInTask(
        partial(make_random_walk, np.eye(5)),
        "A walk over five states whose target leans to the right, with one feature for each state.",
    ),
    "random_walk_inverted": BuiltInTask(
        partial(make_random_walk, (1 - np.eye(5)) / 2),
        "The random walk, where each feature is on in every state but one.",
    ),
    "random_walk_dependent": BuiltInTask(
        partial(make_random_walk, _make_dependent_features()),
        "The random walk, with three overlapping features that cannot fit its values.",
    ),
}
