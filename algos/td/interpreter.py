"""Run a rule step by step on NumPy arrays, so that `print` and a debugger work."""

from typing import Any, NamedTuple

import numpy as np

from ray_experiments.algos.td.problem import Problem
from ray_experiments.algos.td.program import Step
from ray_experiments.algos.td.tracing import (
    Rule,
    StateVariable,
    get_declared_parameters,
    get_declared_state,
    infer_state_variables,
)
from ray_experiments.envs.prediction.exact import build_residual
from ray_experiments.envs.prediction.model import SolvedSubtask, SolvedTask
from ray_experiments.envs.prediction.task import Task

# The previous-step fields of the first step, and of a step that enters the region.
_ENTRY_FIELDS: dict[str, Any] = {"gamma": 0.0, "last_pi": 0.0, "last_mu": 1.0, "last_rho": 0.0}


class PlainRun(NamedTuple):
    errors: np.ndarray  # (steps,), each taken before that step's update
    weights: np.ndarray  # (subtasks, features), after the last step


def run_plainly(
    rule: Rule,
    task: Task | SolvedTask,
    *,
    steps: int = 1000,
    seed: int = 0,
    run: int = 0,
    metric: str = "rmsve",
    **parameters: float,
) -> PlainRun:
    """Run `rule` once, uncompiled, on the trajectory and features of a study's run.

    Args:
        steps, seed, metric: As the study keys of those names.
        run: The run's index.
        parameters: The rule's. Those that the task supplies may be left out.
    """
    problem = Problem(task.solve(), steps, seed, metric)
    outcomes = [
        _train_subtask(rule, problem, subtask, run, parameters) for subtask in problem.task.subtasks
    ]
    errors, weights = zip(*outcomes, strict=True)
    return PlainRun(np.mean(errors, axis=0), np.array(weights))


def _train_subtask(
    rule: Rule, problem: Problem, subtask: SolvedSubtask, run: int, overrides: dict[str, float]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the error of `subtask` before each step, and its final weights."""
    task, table = problem.task, problem.transition_table
    supplied = task.get_parameter_defaults(subtask)
    parameters = {
        name: supplied[name] for name in get_declared_parameters(rule) if name in supplied
    }
    parameters |= overrides
    X = task.run_features(problem.seed, run)
    E, y = build_residual(subtask, X, problem.metric)
    state: dict[str, Any] = {
        name: np.full(X.shape[1], variable.start) if variable.is_vector else variable.start
        for name, variable in _get_state_variables(rule).items()
    }
    state["w"] = task.initial_weights.copy()

    errors, last_step = np.zeros(problem.steps), _ENTRY_FIELDS
    for t, transition in enumerate(problem.get_trajectory(run)):
        errors[t] = np.linalg.norm(E @ state["w"] - y)
        s, a, next_s = (
            table.state[transition],
            table.action[transition],
            table.next_state[transition],
        )
        if not subtask.region[s]:
            last_step = _ENTRY_FIELDS
            continue
        reward, discount = subtask.get_reward_and_discount(s, a, next_s)
        pi, mu = subtask.target[s, a], task.behaviour[s, a]
        this_step = {"next_gamma": discount, "pi": pi, "mu": mu, "rho": pi / mu}
        step = Step(X[s].copy(), X[next_s].copy(), reward, **this_step, **last_step)
        returned = rule(step, *state.values(), **parameters)
        # Copies, so that two variables never share an array. `[()]` leaves a scalar a scalar.
        state = {name: np.array(returned[name], float)[()] for name in state}
        last_step = {"gamma": discount, "last_pi": pi, "last_mu": mu, "last_rho": pi / mu}
    return errors, state["w"]


def _get_state_variables(rule: Rule) -> dict[str, StateVariable]:
    try:
        return infer_state_variables(rule)
    except Exception:  # A rule that cannot be traced must still run here, for debugging.
        return get_declared_state(rule)
