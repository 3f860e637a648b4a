"""Conversions between prediction tasks and Gymnasium environments, in both directions."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from ray_experiments.envs.prediction.builtin import TASKS
from ray_experiments.envs.prediction.model import arrange_on_grid, find_reachable
from ray_experiments.envs.prediction.task import (
    Subtask,
    Task,
    check_size,
    validate_numbers,
    validate_probabilities,
)
from ray_experiments.errors import InputError

WALL, FLOOR, REGION, AGENT = (60, 60, 60), (245, 245, 245), (190, 220, 245), (213, 94, 0)
IMAGE_WIDTH = 440


class TaskEnv(gym.Env):
    """A task as an environment: observations are states, with one subtask's rewards.

    A step from the subtask's region with a zero discount terminates. `info` holds the state's
    `features`, its `behaviour` and `target` probabilities, and the step's `discount`.

    Args:
        task: A Task, or a built-in task's name.
        subtask: The index of the subtask.
        run: The run whose features to give, where runs differ in them.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 4}  # noqa: RUF012

    def __init__(
        self, task: Task | str, subtask: int = 0, run: int = 0, render_mode: str | None = None
    ) -> None:
        self.task = (TASKS[task].make() if isinstance(task, str) else task).solve()
        self.subtask, self.render_mode = self.task.subtasks[subtask], render_mode
        self.features = self.task.run_features(seed=0, run=run)
        states, actions = self.task.behaviour.shape
        self.observation_space = gym.spaces.Discrete(states)
        self.action_space = gym.spaces.Discrete(actions)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self.state = self._sample_state(self.task.start)
        return self.state, self._get_info()

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        previous_state = self.state
        self.state = self._sample_state(self.task.transitions[previous_state, action])
        reward, discount = map(
            float, self.subtask.get_reward_and_discount(previous_state, action, self.state)
        )
        terminated = bool(self.subtask.region[previous_state]) and discount == 0
        return self.state, reward, terminated, False, self._get_info() | {"discount": discount}

    def render(self) -> Any:
        if self.render_mode is None:
            return None
        colours = np.where(self.subtask.region[:, None], REGION, FLOOR)
        edges = self.task.transitions.sum(axis=1) > 0
        colours[~find_reachable(edges, self.task.start > 0)] = WALL
        colours[self.state] = AGENT
        cells = arrange_on_grid(self.task, colours, WALL)
        side = max(3, IMAGE_WIDTH // cells.shape[1])
        image = cells.astype(np.uint8).repeat(side, axis=0).repeat(side, axis=1)
        image[::side] = image[:, ::side] = WALL  # Lines between the cells.
        return image

    def _sample_state(self, probabilities: np.ndarray) -> int:
        return int(self.np_random.choice(len(probabilities), p=probabilities / probabilities.sum()))

    def _get_info(self) -> dict[str, Any]:
        return {
            "features": self.features[self.state].copy(),
            "behaviour": self.task.behaviour[self.state].copy(),
            "target": self.subtask.target[self.state].copy(),
        }


def register_tasks(**user_tasks: Task) -> None:
    """Register the built-in tasks and `user_tasks` by name: four_rooms is rlsweep/FourRooms-v0."""
    for name in [*TASKS, *user_tasks]:
        env_id = f"rlsweep/{name.title().replace('_', '')}-v0"
        if name in user_tasks or env_id not in gym.registry:
            task = user_tasks.get(name, name)
            gym.register(
                env_id, f"{__name__}:TaskEnv", max_episode_steps=1000, kwargs={"task": task}
            )


def build_tabular_task(
    env: str,
    target: Any,
    discount: float,
    behaviour: Any = "uniform",
    features: Any = None,
    env_kwargs: Mapping[str, Any] | None = None,
) -> Task:
    """Build a task from an environment that exposes its transition table, as FrozenLake does.

    A termination restarts with a zero discount, and the environment's time limit does not apply.
    A policy is "uniform", an action for each state, or probabilities as (states, actions) or
    (actions,). Features are tabular by default.
    """
    try:
        table: Any = gym.make(env, **(env_kwargs or {})).unwrapped
    except Exception as error:
        raise InputError(f"cannot make {env}: {error}") from error
    if not (hasattr(table, "P") and hasattr(table, "initial_state_distrib")):
        raise InputError(f"{env} does not expose its transitions as P and initial_state_distrib")
    states, actions = shape = len(table.P), len(table.P[0])
    check_size((*shape, states), (states, 1))
    start = np.asarray(table.initial_state_distrib)

    # For each transition: its probability without and with termination, and probability × reward.
    continuing, terminating, reward_mass = np.zeros((3, *shape, states))
    for state, action in np.ndindex(shape):
        for probability, next_state, reward, terminated in table.P[state][action]:
            if terminated:
                terminating[state, action] += probability * start
                reward_mass[state, action] += reward * (probability * start)
            else:
                continuing[state, action, next_state] += probability
                reward_mass[state, action, next_state] += reward * probability
    # A terminating and a continuing transition to the same state merge into their expectation,
    # which leaves every value unchanged.
    transitions = continuing + terminating
    divisor = np.where(transitions > 0, transitions, 1)
    subtask = Subtask(
        _parse_policy("target", target, states, actions),
        rewards=reward_mass / divisor,
        discounts=validate_numbers("discount", discount, ()) * continuing / divisor,
    )
    behaviour = _parse_policy("behaviour", behaviour, states, actions)
    subtask.region = find_reachable((behaviour[:, :, None] * transitions).any(axis=1), start > 0)
    features = np.eye(states) if features is None else features
    # The width of FrozenLake's grid, or of CliffWalking's. Both have state 0 at the top.
    columns = getattr(table, "ncol", None) or getattr(table, "shape", (0, 0))[1]
    return Task(transitions, start, behaviour, features, [subtask], columns=-int(columns))


def _parse_policy(name: str, raw_value: Any, states: int, actions: int) -> np.ndarray:
    """Convert a policy in any accepted form to probabilities, (states, actions)."""
    if isinstance(raw_value, str) and raw_value == "uniform":
        return np.full((states, actions), 1 / actions)
    policy = validate_numbers(name, raw_value, np.shape(raw_value))
    if policy.shape == (states,) and np.isin(policy, np.arange(actions)).all():
        return np.eye(actions)[policy.astype(int)]
    if policy.shape == (actions,):
        policy = np.tile(policy, (states, 1))
    return validate_probabilities(name, policy, (states, actions))
