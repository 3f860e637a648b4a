"""Scores over `total_steps`, and the key `horizon`."""

import pytest

import ray_experiments as rx


def train(run, *, last_step, height=1):
    """The score is `height` times the step."""
    for step in range(1, last_step + 1):
        yield {"step": step, "return": height * step}


def make_study(*grids):
    return {"total_steps": 100, "functions": {"A": train}, "algorithms": {"A": list(grids)}}


def test_an_early_exit_holds_its_last_score_and_is_counted(stored, rlsweep):
    study = make_study({"last_step": 10, "height": 10}, {"last_step": [100, 120]})
    results = stored(study)
    assert results.instances["auc"].tolist() == pytest.approx([(550 + 90 * 100) / 100, 50.5, 50.5])
    assert results.instances["final"].tolist() == pytest.approx([100, 95.5, 95.5])
    assert results.instances["early_exits"].tolist() == [1, 0, 0]
    assert results.best["last_step"].tolist() == [10]
    assert "1 of 3 runs ended early" in rlsweep("show", results.folder).out


@pytest.mark.parametrize(
    ("last_step", "problem", "auc_over_total_steps"),
    [(20, "before half", (210 + 80 * 20) / 100), (400, "after twice", 50.5)],
)
def test_an_ambiguous_step_unit_needs_horizon_which_recomputes_nothing(
    last_step, problem, auc_over_total_steps, stored, without_ray
):
    study = make_study({"last_step": last_step})
    with pytest.raises(rx.TrialsFailed, match=f"{problem}.*horizon: total_steps.*horizon: own"):
        stored(study)
    without_ray.clear()
    for horizon, expected in [("total_steps", auc_over_total_steps), ("own", (last_step + 1) / 2)]:
        directory = stored(study, horizon=horizon).folder
        for everything in (False, True):
            assert rx.load(directory, everything).runs["auc"].tolist() == pytest.approx([expected])
    assert not without_ray


def test_the_command_exits_with_1_until_each_algorithm_has_a_horizon(rlsweep, write, without_ray):
    write(
        {
            "agent.py": "def train(run): return {'step': 3, 'return': 1}",
            "study.yaml": """
                total_steps: 100
                functions: {A: {run: "agent.py:train", horizon: own}, B: agent.py:train}
                algorithms: [A, B]
            """,
        }
    )
    command = ("run", "study.yaml", "--wandb", "off", "--no-figures")
    ended = rlsweep(*command)
    assert ended.status == 1
    assert "Every run of B" in ended.err
    assert "Every run of A" not in ended.err
    assert rlsweep(*command, "--set", "horizon=total_steps").status == 0


def test_a_race_ranks_on_the_stated_horizon(stored):
    # Over 100 steps the first has 95.5 and the second 75.75. Over its own, the first has 55.
    study = make_study({"last_step": 10, "height": 10}, {"last_step": 100, "height": 1.5})
    for horizon, expected_runs in [("total_steps", [2, 1]), ("own", [1, 2])]:
        results = stored(study, race=True, runs=2, horizon=horizon)
        assert results.instances["runs"].tolist() == expected_runs


def test_horizon_total_steps_needs_total_steps(stored):
    with pytest.raises(rx.InputError, match="needs the study key `total_steps`"):
        stored({"functions": {"A": train}, "algorithms": ["A"], "horizon": "total_steps"})
