"""The compiled driver against a plain loop, closed forms and identities between the rules."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ray_experiments import Subtask, Task, error, fixed_point, get_task, run_plainly
from ray_experiments.algos.td.driver import train_instances
from ray_experiments.algos.td.problem import Problem
from ray_experiments.algos.td.purity import trace_pure_rule
from ray_experiments.algos.td.rules import RULES
from ray_experiments.algos.td.tracing import get_declared_parameters, trace_rule

PARAMETERS = {"alpha": 0.01, "lmbda": 0.7, "eta": 2, "beta": 0.6, "zeta": 0.8, "tdrc_beta": 0.5}
PARAMETERS["rho_bar"] = 1.5
COLLISION = Problem(get_task("collision").solve(), 1500)
FOUR_ROOMS = Problem(get_task("four_rooms").solve(), 1500)


def run_compiled(rule, problem=COLLISION, runs=2, stride=None, **changes):
    values = np.broadcast_arrays(*(PARAMETERS | changes).values(), [0])
    parameters = dict(zip(PARAMETERS | changes, values, strict=False))
    rule = RULES.get(rule, rule)
    return train_instances(
        trace_rule(rule), problem, parameters, range(runs), stride=stride, weights_at=[-1]
    )


def assert_matches_plain_loop(rule, problem):
    rule = RULES.get(rule, rule)
    parameters = {
        name: PARAMETERS[name] for name in PARAMETERS.keys() & get_declared_parameters(rule)
    }
    settings = {"steps": problem.steps, "metric": problem.metric}
    plain = [run_plainly(rule, problem.task, run=r, **settings, **parameters) for r in range(2)]
    errors, result = np.array([run.errors for run in plain]), run_compiled(rule, problem, stride=7)
    tolerances = {"rtol": 1e-9, "atol": 1e-12}
    np.testing.assert_allclose(
        result.weights[0, :, 0], [run.weights for run in plain], **tolerances
    )
    np.testing.assert_allclose(result.auc[0], errors.mean(axis=1), **tolerances)
    np.testing.assert_allclose(
        result.final[0], errors[:, -(problem.steps // 100 + 1) :].mean(1), **tolerances
    )
    np.testing.assert_allclose(result.mean[0], errors.mean(axis=0)[::7], **tolerances)
    np.testing.assert_allclose(result.spread[0], errors.std(axis=0)[::7] * np.sqrt(2), **tolerances)


def make_random_task(states, features, density):
    rng = np.random.default_rng(features)
    policy = rng.dirichlet([5, 5], (2, states))
    X = rng.normal(size=(states, features)) * (rng.random((states, features)) < density)
    subtask = Subtask(policy[0], rng.normal(size=(states, 2, states)), rng.random((states, 2)))
    transitions = rng.dirichlet(np.ones(states), (states, 2))
    start, weights = np.eye(states)[0], rng.random(features)
    return Task(transitions, start, policy[1], X / 5, [subtask], weights).solve()


@pytest.mark.parametrize("name", RULES)
def test_each_rule_matches_the_plain_loop(name):
    assert_matches_plain_loop(name, COLLISION)


@pytest.mark.slow_except("subtasks", "one step", "sparse")
@pytest.mark.parametrize(
    "problem",
    [
        Problem(get_task("high_variance_four_rooms").solve(), 4000),
        Problem(get_task("collision").solve(), 300, metric="rmspbe"),
        Problem(get_task("collision").solve(), 1),
        Problem(make_random_task(60, 43, density=1), 300),
        Problem(make_random_task(60, 43, density=0.03), 300),
        Problem(make_random_task(11, 43, density=1), 300),
    ],
    ids=["subtasks", "rmspbe", "one step", "dense", "sparse", "more features than states"],
)
def test_each_layout_matches_the_plain_loop(problem):
    assert_matches_plain_loop("HTD", problem)


def test_td_against_a_loop_that_shares_no_code():
    X, table = COLLISION.task.run_features(0, 0), COLLISION.transition_table
    d, v = np.array([2, 4, 6, 8, 8, 4, 2, 1]) / 35, 0.9 ** (7 - np.arange(8))
    w, z, gamma, errors = np.zeros(6), np.zeros(6), 0, []
    for transition in COLLISION.get_trajectory(0):
        s, forward, next_s = (
            table.state[transition],
            table.action[transition] == 0,
            table.next_state[transition],
        )
        errors.append(np.sqrt(d @ (X @ w - v) ** 2))
        z = forward * (1 if s < 4 else 2) * (gamma * 0.7 * z + X[s])
        gamma = 0.9 * (forward and s < 7)
        w = w + 0.01 * ((forward and s == 7) + gamma * w @ X[next_s] - w @ X[s]) * z
    assert run_compiled("TD").auc[0, 0] == pytest.approx(np.mean(errors), rel=1e-10)


@given(alpha=st.floats(1e-4, 0.02), lmbda=st.floats(0, 1))
@pytest.mark.parametrize(
    ("one", "other", "changes"),
    [
        ("ETDLB", "ETD", {"beta": 0.9}),
        ("ETDLB", "TD", {"beta": 0}),
        ("TDRC", "GTD", {"tdrc_beta": 0}),
        ("GTD", "TD", {"lmbda": 1}),
        ("TB", "TD", {"lmbda": 0}),
        ("Vtrace", "TD", {"lmbda": 0, "rho_bar": np.inf}),
        ("ABTD", "TD", {"lmbda": 0, "zeta": 0}),
    ],
)
def test_identities(one, other, changes, alpha, lmbda):
    changes = {"alpha": alpha, "lmbda": lmbda} | changes
    np.testing.assert_allclose(
        run_compiled(one, **changes).auc, run_compiled(other, **changes).auc, 1e-8
    )


def test_on_policy_htd_is_td_and_off_policy_it_is_not():
    task = get_task("collision")
    task.behaviour = task.subtasks[0].target
    on_policy = Problem(task.solve(), 1500)
    np.testing.assert_allclose(
        run_compiled("HTD", on_policy).auc, run_compiled("TD", on_policy).auc
    )
    assert not np.allclose(run_compiled("HTD").auc, run_compiled("TD").auc, rtol=1e-3)


def test_on_baird_td_diverges_and_gtd2_does_not():
    baird, settings = (
        Problem(get_task("baird").solve(), 20_000),
        {"alpha": 2**-9, "lmbda": 0, "eta": 16},
    )
    assert (run_compiled("TD", baird, **settings).final > 1e4).all()
    assert (run_compiled("GTD2", baird, **settings).final < 5.31843).all()


@pytest.mark.parametrize("name", ["TD", "ETD"])
def test_small_steps_approach_the_fixed_point(name):
    task = get_task("collision", np.c_[np.ones(8), np.arange(8) % 3 == 0])
    own, other = (fixed_point(task, task.features, 0.2, e) for e in (name == "ETD", name != "ETD"))
    weights = run_compiled(
        name, Problem(task.solve(), 1_000_000), runs=8, alpha=5e-5, lmbda=0.2
    ).weights
    distance = np.abs(weights[0, :, 0].mean(axis=0) - own).max()
    assert distance < 0.01 < np.abs(own - other).max() / 3


@given(alphas=st.lists(st.sampled_from([2.0**-k for k in range(-2, 12)]), min_size=2, max_size=40))
def test_an_instance_is_independent_of_its_group_even_if_others_diverge(alphas):
    program, others = trace_rule(RULES["GTD"]), {"lmbda": [0.9], "eta": [64]}
    together = train_instances(program, COLLISION, others | {"alpha": alphas}, range(2))
    alone = train_instances(program, COLLISION, others | {"alpha": alphas[-1:]}, range(2))
    for name in ("auc", "final", "mean", "spread"):
        np.testing.assert_array_equal(getattr(together, name)[-1], getattr(alone, name)[0])


@given(runs=st.integers(1, 7), threads=st.integers(2, 5))
def test_threads_change_no_bit(runs, threads):
    program, parameters = trace_rule(RULES["GTD"]), {"alpha": [0.01, 4], "lmbda": [0.9], "eta": [2]}
    arguments = program, FOUR_ROOMS, parameters, range(3, 3 + runs)
    alone = train_instances(*arguments, weights_at=[1, -1])
    threaded = train_instances(*arguments, weights_at=[1, -1], threads=threads)
    np.testing.assert_equal(vars(threaded), vars(alone))


def test_a_diverged_run_is_inf_and_keeps_its_early_curve():
    result = run_compiled("TD", alpha=50)
    assert np.isposinf([result.auc, result.final]).all()
    assert result.mean[0, 0] == pytest.approx(error(COLLISION.task, np.eye(8), np.zeros(8)))
    assert np.isposinf(result.mean[0, -1])


def use_every_operation(step, w, u, count=1.0, *, alpha):
    u = 0.5 * u + np.abs(step.x - step.next_x) ** 1.5 + np.exp(-step.x) / count
    small = (u < 1) & (step.rho >= 1) | ~(step.pi != step.mu)
    scale = np.where(small, np.log(1 + u), np.sqrt(u)).copy() / np.clip(u.sum(), 1, 3)
    old = w
    w += alpha * np.maximum(step.td_error(w), -0.1) * scale * step.x
    return {
        "w": 0.5 * (w + old) - 1e-5 * np.dot(u, u) * w,
        "u": u,
        "count": count + (step.reward > 0),
    }


def test_every_supported_operation_and_features_that_a_subtask_never_sees():
    assert not trace_pure_rule(use_every_operation).ignores_unseen_features
    assert_matches_plain_loop(use_every_operation, Problem(get_task("four_rooms").solve(), 1500))


def use_reductions(step, w, z, *, alpha):
    z = 0.5 * z + step.x - 0.3 * step.next_x
    size = np.linalg.norm(z) + np.linalg.norm(z, 1) + np.linalg.norm(w, ord=np.inf)
    size += np.max(z - 2) - (z + 2).min() + 5
    return {"w": w + alpha * np.tanh(step.td_error(w)) * np.sign(z) / size, "z": z}


THREES = np.full(1, 3.0)


def use_initial_values(step, w, scale=2.0, seen=THREES, *, alpha):
    """`scale` is a vector only because it is returned as one, and is used as one before that."""
    rate = alpha / (1 + scale @ step.x + np.sum(seen))
    return {
        "w": w + rate * step.td_error(w) * step.x,
        "scale": 0.99 * scale + step.x,
        "seen": 0.9 * seen,
    }


@pytest.mark.slow_except("use_reductions")
@pytest.mark.parametrize("rule", [use_reductions, use_initial_values])
def test_reductions_and_initial_values_count_the_unseen_features_too(rule):
    assert not trace_pure_rule(rule).ignores_unseen_features
    assert_matches_plain_loop(rule, Problem(get_task("four_rooms").solve(), 600))


def test_a_vector_starts_at_its_default():
    def rule(step, w, g=2.5):
        return {"w": g, "g": g + 0 * step.x}

    assert run_compiled(rule).weights.tolist() == [[[[[2.5] * 6]]] * 2]
