"""TD's baselines: the same rules as a JAX program, and as a per-step NumPy loop."""

import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np

from ray_experiments.algos.td import rules
from ray_experiments.algos.td.problem import Problem
from ray_experiments.algos.td.program import Step
from ray_experiments.algos.td.tracing import get_declared_state
from ray_experiments.envs.prediction.exact import build_residual
from ray_experiments.envs.prediction.model import SolvedTask

ENTRY_FIELDS = {"gamma": 0.0, "last_pi": 0.0, "last_mu": 1.0, "last_rho": 0.0}


def make_initial_state(rule: Callable[..., Any], task: SolvedTask) -> dict[str, Any]:
    state = {
        name: np.full_like(task.initial_weights, start) if is_vector else start
        for name, (is_vector, start) in get_declared_state(rule).items()
    }
    return state | {"w": task.initial_weights}


def build_jax_programs(rule: Callable[..., Any], problem: Problem) -> Iterator[Callable[..., Any]]:
    """Yield jit(vmap(scan)) programs that map each instance's parameters to its auc in run 0.

    There is one with the instances on the first axis and one with them on the last. Both get the
    trajectory ready made, the error reduced by QR, and only the subtasks that a step is in.
    """
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_enable_x64", True)
    task, X = problem.task, problem.task.run_features(problem.seed, 0)
    steps, active, inside = _build_steps(problem)
    forms = [
        np.linalg.qr(np.c_[*build_residual(subtask, X, "rmsve")], "r") for subtask in task.subtasks
    ]
    height = max(map(len, forms))
    forms = jnp.array([np.pad(form, ((0, height - len(form)), (0, 0))) for form in forms])

    def compute_error(form: Any, w: Any) -> Any:
        return jnp.sqrt(jnp.sum((form[:, :-1] @ w - form[:, -1]) ** 2))

    def advance(parameters: Any, carry: Any, step: Any, subtask: Any, inside: Any) -> Any:
        old = jax.tree.map(lambda leaf: leaf[subtask], carry)
        step = step._replace(x=jnp.asarray(X)[step.x], next_x=jnp.asarray(X)[step.next_x])
        with mock.patch.object(rules, "np", jnp):
            new = rule(step, **old[0], **parameters)
        new = new, compute_error(forms[subtask], new["w"])
        if len(task.subtasks) == 1:
            return jax.tree.map(lambda leaf: leaf[None], new)
        kept = jax.tree.map(lambda a, b: jnp.where(inside, a, b), new, old)
        return jax.tree.map(lambda leaf, one: leaf.at[subtask].set(one), carry, kept)

    def compute_auc(axis: int, parameters: Any) -> Any:
        count = len(parameters["alpha"])
        state = jax.tree.map(lambda v: jnp.stack([v] * len(forms)), make_initial_state(rule, task))
        carry = state, jax.vmap(compute_error)(forms, state["w"])
        carry = jax.tree.map(lambda v: jnp.repeat(jnp.expand_dims(v, axis), count, axis), carry)
        batched = jax.vmap(advance, (0, axis, None, None, None), axis)

        def scan_step(both: Any, now: Any) -> Any:
            carry, total = both
            total += carry[1].mean(axis=-1 - axis)
            for index in range(active.shape[1]):
                carry = batched(parameters, carry, *jax.tree.map(lambda v, s=index: v[s], now))
            return (carry, total), None

        start = carry, jnp.zeros(count)
        return jax.lax.scan(scan_step, start, (steps, active, inside))[0][1] / problem.steps

    return (
        jax.jit(lambda parameters, axis=axis: compute_auc(axis, parameters)) for axis in (0, -1)
    )


def _build_steps(problem: Problem) -> tuple[Step, np.ndarray, np.ndarray]:
    """Return each step for the subtasks whose region it is in, with states in place of features."""
    task, table, trajectory = problem.task, problem.transition_table, problem.get_trajectory(0)
    s, a, next_s = where = (
        table.state[trajectory],
        table.action[trajectory],
        table.next_state[trajectory],
    )
    inside = np.column_stack([subtask.region[s] for subtask in task.subtasks])
    views = []
    for subtask, here in zip(task.subtasks, inside.T, strict=True):
        reward, gamma = subtask.get_reward_and_discount(*where)
        pi, mu = subtask.target[s, a], task.behaviour[s, a]
        now = zip(ENTRY_FIELDS.items(), (gamma, pi, mu, pi / mu), strict=True)
        last = {name: np.r_[v, np.where(here, column, v)[:-1]] for (name, v), column in now}
        views.append(Step(s, next_s, reward, next_gamma=gamma, pi=pi, mu=mu, rho=pi / mu, **last))
    active = np.argsort(~inside, axis=1, kind="stable")[:, : inside.sum(axis=1).max()]
    fields = (np.take_along_axis(np.column_stack(f), active, 1) for f in zip(*views, strict=True))
    return Step(*fields), active, np.take_along_axis(inside, active, 1)


def measure_numpy_step_seconds(
    rule: Callable[..., Any], task: SolvedTask, parameters: dict[str, float], steps: int = 5000
) -> float:
    """Time a loop over one instance and one step at a time, as in the Collision paper's code.

    Each step takes the error over all states, draws an action and a state, and updates.
    """
    rng, X, count = np.random.default_rng(0), task.run_features(0, 0), len(task.subtasks)
    regions = task.regions
    d, v = np.zeros((2, *regions.shape))
    d[regions] = np.concatenate([subtask.weighting for subtask in task.subtasks])
    v[regions] = task.flat_true_values
    rewards, discounts = (
        [
            np.broadcast_to(getattr(subtask, name), task.transitions.shape)
            for subtask in task.subtasks
        ]
        for name in ("rewards", "discounts")
    )
    cumulative = task.transitions.cumsum(axis=2)
    states, before = [make_initial_state(rule, task)] * count, [ENTRY_FIELDS] * count
    weights, errors, s = np.zeros((count, X.shape[1])), np.zeros(steps), task.start.argmax()
    start = time.perf_counter()
    for t in range(steps):
        errors[t] = np.sqrt((d * (weights @ X.T - v) ** 2).sum(axis=1)).mean()
        a = rng.choice(task.behaviour.shape[1], p=task.behaviour[s])
        next_s = cumulative[s, a].searchsorted(rng.random())
        last, before = before, [ENTRY_FIELDS] * count
        for i in itertools.compress(range(count), regions[:, s]):
            pi, mu, gamma = (
                task.subtasks[i].target[s, a],
                task.behaviour[s, a],
                discounts[i][s, a, next_s],
            )
            now = {"next_gamma": gamma, "pi": pi, "mu": mu, "rho": pi / mu}
            step = Step(X[s], X[next_s], rewards[i][s, a, next_s], **now, **last[i])
            states[i] = rule(step, **states[i], **parameters)
            weights[i] = states[i]["w"]
            before[i] = dict(zip(ENTRY_FIELDS, (gamma, pi, mu, pi / mu), strict=True))
        s = next_s
    return (time.perf_counter() - start) / steps
