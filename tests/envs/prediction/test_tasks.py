"""Prediction tasks: their validation, exact solutions and Gymnasium interfaces."""

import dataclasses

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from hypothesis import given
from hypothesis import strategies as st

from ray_experiments import (
    InputError,
    Subtask,
    Task,
    best_weights,
    error,
    fixed_point,
    get_task,
    register_tasks,
)
from ray_experiments.algos.td.problem import Problem
from ray_experiments.envs.prediction.builtin import TASKS
from ray_experiments.envs.prediction.exact import compute_fixed_point_errors
from ray_experiments.envs.prediction.files import build_task
from ray_experiments.envs.prediction.model import compute_stationary_distribution
from ray_experiments.envs.prediction.task import compute_array_digest


@pytest.mark.parametrize(
    ("name", "initial_error", "counts"),
    [
        ("collision", 0.68908, [2, 4, 6, 8, 8, 4, 2, 1]),
        ("baird", 5.31843, [1] * 7),
        ("boyan", 14.23351, None),
        ("random_walk", 0.57944, [1, 2, 3, 2, 1]),
        ("random_walk_inverted", 0.57944, [1, 2, 3, 2, 1]),
        ("random_walk_dependent", 0.57944, [1, 2, 3, 2, 1]),
    ],
)
def test_published_initial_errors_and_distributions(name, initial_error, counts):
    task = get_task(name)
    assert Problem(task.solve(), 1).compute_initial_error(run_count=3) == pytest.approx(
        initial_error, abs=5e-6
    )
    if counts:
        np.testing.assert_allclose(task.distribution, np.divide(counts, sum(counts)))


def test_collision_values_and_features():
    task = get_task("collision")
    np.testing.assert_allclose(task.true_values[0], 0.9 ** (7 - np.arange(8)))
    drawn = np.array([task.run_features(seed=0, run=run) for run in range(200)])
    assert (drawn.sum(axis=2) == 3).all()
    assert len(np.unique(drawn.reshape(-1, 6), axis=0)) == 20  # 6 choose 3
    assert not np.array_equal(drawn[0], task.run_features(seed=0, run=0, fresh=True))


def test_four_rooms_values_fall_by_the_distance_to_the_goal():
    task = get_task("four_rooms")
    np.testing.assert_allclose(task.distribution[task.distribution > 0], np.full(104, 1 / 104))
    goals = [(5, 1), (1, 5), (1, 5), (5, 8), (5, 8), (8, 4), (8, 4), (5, 1)]
    for subtask, values, goal in zip(task.subtasks, task.true_values, goals, strict=True):
        y, x = np.divmod(np.flatnonzero(subtask.region), 11)
        np.testing.assert_allclose(values, 0.9 ** (abs(x - goal[0]) + abs(y - goal[1]) - 1))


def test_abtd_bounds_come_from_the_policies():
    collision, rooms = (
        get_task("collision").solve(),
        dataclasses.replace(get_task("four_rooms"), defaults={}).solve(),
    )
    assert collision.get_parameter_defaults(collision.subtasks[0]) == {"xi_zero": 1, "xi_max": 2}
    assert all(
        rooms.get_parameter_defaults(s) == {"xi_zero": 1, "xi_max": 4} for s in rooms.subtasks
    )


def test_boyan_weights_are_exact_with_every_solver():
    task = get_task("boyan")
    solved = [fixed_point(task, task.features, 0.4, emphatic) for emphatic in (False, True)]
    np.testing.assert_allclose(
        [*solved, best_weights(task, task.features)], [[[-24, -16, -8, 0]]] * 3, atol=1e-9
    )


@given(run=st.integers(0, 1000))
def test_fixed_point_identities(run):
    task = get_task("collision")
    X = task.run_features(0, run)
    assert error(task, X, fixed_point(task, X, 0), "rmspbe") < 1e-9
    least = error(task, X, best_weights(task, X))
    assert error(task, X, fixed_point(task, X, 1)) == pytest.approx(least, abs=1e-9)
    assert error(task, X, fixed_point(task, X, 0, emphatic=True)) >= least - 1e-9


def test_rmspbe_is_the_textbook_quadratic_form():
    task = get_task("random_walk_dependent")
    X, w, D = task.features, np.array([0.3, -1, 2]), np.diag(task.distribution)
    M, r = task.solve().subtasks[0].target_model
    expected_update = X.T @ D @ (r + M @ X @ w - X @ w)
    squared = expected_update @ np.linalg.solve(X.T @ D @ X, expected_update)
    assert error(task, X, w, "rmspbe") == pytest.approx(np.sqrt(squared))


def test_trajectories_follow_the_stationary_distribution():
    problem = Problem(get_task("collision").solve(), 200_000)
    trajectory = problem.get_trajectory(run=0)
    states = problem.transition_table.state[trajectory]
    assert (states[1:] == problem.transition_table.next_state[trajectory[:-1]]).all()
    np.testing.assert_allclose(
        np.bincount(states) / len(states), problem.task.distribution, atol=3e-3
    )
    assert (dataclasses.replace(problem, steps=50).get_trajectory(0) == trajectory[:50]).all()


def test_transient_and_unreachable_states_get_no_mass():
    chain = np.array([[0, 1, 0, 0], [0, 0, 1, 0], [0, 1, 0, 0], [0, 0, 0, 1.0]])
    assert compute_stationary_distribution(chain, np.eye(4)[0]).tolist() == [0, 0.5, 0.5, 0]


@pytest.mark.parametrize("name", TASKS)
def test_every_task_round_trips_and_is_a_gymnasium_environment(name):
    task = get_task(name)
    assert compute_array_digest(build_task(task.arrays()).arrays()) == compute_array_digest(
        task.arrays()
    )
    register_tasks()
    env = gymnasium.make(f"rlsweep/{name.title().replace('_', '')}-v0", render_mode="rgb_array")
    check_env(env.unwrapped)
    env.reset(seed=0)
    assert len(np.unique(env.render().reshape(-1, 3), axis=0)) >= 3


def test_returns_in_the_environment_are_the_true_values():
    env = gymnasium.make("ray_experiments.gym:rlsweep/Collision-v0")
    start, _ = env.reset(seed=3)
    total, weight, terminated = 0, 1, False
    while not terminated:
        _, reward, terminated, _, info = env.step(0)
        total, weight = total + weight * reward, weight * info["discount"]
    assert total == pytest.approx(0.9 ** (7 - start))


def test_cliff_walking_values_are_the_path_lengths():
    actions = np.full((4, 12), 2)  # down
    actions[2, :11], actions[3] = 1, 0  # right along the edge; up from the start
    task = get_task({"env": "CliffWalking-v1", "target": actions.ravel().tolist(), "discount": 1})
    values = dict(zip(np.flatnonzero(task.subtasks[0].region), task.true_values[0], strict=True))
    assert (values[36], values[35], values[0]) == pytest.approx((-13, -1, -14))


def test_frozen_lake_values_match_value_iteration_on_its_own_table():
    table, values = gymnasium.make("FrozenLake-v1").unwrapped.P, np.zeros(16)
    for _ in range(300):
        values = [
            sum(p * (r + 0.9 * values[t] * (not end)) for p, t, r, end in table[s][1])
            for s in table
        ]
    task = get_task({"env": "FrozenLake-v1", "target": [0, 1, 0, 0], "discount": 0.9})
    np.testing.assert_allclose(task.true_values[0], np.array(values)[task.subtasks[0].region])


def make_three_state_task(**changes):
    """Build a task in which action 0 stays, and action 1 moves round a cycle."""
    arrays = {
        "transitions": np.stack([np.eye(3), np.roll(np.eye(3), 1, axis=1)], axis=1),
        "start": [1, 0, 0],
        "behaviour": np.full((3, 2), 0.5),
        "features": np.eye(3),
        "target": [[0, 1]] * 3,
        "rewards": 1,
        "discounts": 0.5,
    }
    return build_task(arrays | changes)


FORK = np.eye(3)[[[1, 2], [1, 1], [2, 2]]]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"behaviour": [[0.5, 0.5], [0.5, 0.4], [0, 1]]}, "behaviour, state 1: .* sum to 0.9"),
        ({"transitions": FORK * [[[1]], [[1]], [[2]]]}, "transitions, state 2, action 0"),
        ({"behaviour": [[0, 1], [0, 1], [-1, 2]]}, "negative probability in state 2"),
        ({"behaviour": [[0, 1]] * 3, "target": [[0, 1], [1, 0], [0, 1]]}, "state 1 .* never does"),
        ({"region": [1, 1, 0]}, "state 1 .* leaves the region for state 2"),
        ({"discounts": 1}, "from state 0 .* for ever"),
        ({"discounts": [[0, 0], [0, 1.5], [0, 0]]}, "discount in state 1"),
        ({"transitions": FORK}, "state 2 or around state 1"),
        ({"transitions": np.eye(3)[[[1, 1], [2, 2], [1, 1]]], "region": [1, 0, 0]}, "never visits"),
        ({"features": [[1], [np.nan], [0]]}, "features is not finite at index 1"),
        ({"features": np.eye(4)}, "with 3 states"),
        ({"rewards": [1, 2, 3]}, "rewards must be a number or have shape"),
        ({"reward": 1}, "Did you mean 'rewards'"),
    ],
)
def test_an_invalid_task_is_rejected(changes, message):
    assert make_three_state_task().true_values[0] == pytest.approx([2, 2, 2])
    with pytest.raises(InputError, match=message):
        make_three_state_task(**changes)


def test_a_huge_task_is_rejected_before_it_is_read():
    huge = np.broadcast_to(0.0, (10**5, 2, 10**5))
    with pytest.raises(InputError, match="limit of 2,048 states"):
        Task(huge, None, None, np.ones((10**5, 1)), [Subtask(None, 0, 0)])


def test_solved_values_follow_an_edit_in_place(stored):
    task = get_task("collision")
    before = task.true_values[0]
    task.subtasks[0].rewards *= 10
    np.testing.assert_allclose(task.true_values[0], 10 * before)
    assert error(task, np.eye(8), np.zeros(8)) == pytest.approx(6.8908, abs=1e-4)

    results = stored({"task": task, "runs": 2, "steps": 2000, "algorithms": ["TD"]})
    assert results.curves()["error"].iloc[0] == pytest.approx(6.8908, abs=1e-4)
    assert not results.instances["unstable"].any()
    np.testing.assert_array_equal(get_task("collision").true_values[0], before)


def test_solved_values_follow_replaced_arrays_and_an_invalid_edit_is_rejected():
    task = make_three_state_task()
    task.subtasks[0].rewards = 3
    task.behaviour[0] = 0.75, 0.25
    np.testing.assert_allclose(task.true_values[0], [6, 6, 6])
    np.testing.assert_allclose(task.distribution, [0.5, 0.25, 0.25])
    task.true_values[0][:] = 0  # It is a copy.
    assert task.true_values[0].all()
    task.behaviour[0] = 1, 1
    with pytest.raises(InputError, match=r"state 0: .* sum to 2"):
        _ = task.distribution


@pytest.mark.parametrize("metric", ["rmsve", "rmspbe"])
@pytest.mark.parametrize("features", [6, 160], ids=["pseudo-inverse", "shifted solve"])
@pytest.mark.parametrize("lmbda", [0, 0.6, 1])
def test_compute_fixed_point_errors_matches_fixed_point(lmbda, features, metric):
    task, rng = get_task("four_rooms").solve(), np.random.default_rng(0)
    # Of rank 4, whatever their number.
    runs = [rng.normal(size=(121, 4)) @ rng.normal(size=(4, features)) for _ in range(2)]
    expected = [
        np.mean([error(task, X, fixed_point(task, X, lmbda, emphatic), metric) for X in runs])
        for emphatic in (False, True)
    ]
    actual = compute_fixed_point_errors(task, runs, lmbda, metric)
    assert actual == pytest.approx(expected, rel=1e-6, abs=1e-8)
