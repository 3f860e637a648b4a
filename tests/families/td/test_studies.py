"""TD studies as a whole: users' files, parameters' bounds, and results of another version."""

import os
from typing import Annotated

import numpy as np
import pytest
from pydantic import Field

import ray_experiments as rx
from ray_experiments.algos.td import lanes
from ray_experiments.families.td.family import TDFamily
from ray_experiments.families.td.setting import GROUP_SIZE
from ray_experiments.runner import load_plans

SHORT = {"task": "collision", "runs": 2, "steps": 1000}
SCALED_TD = """
def Rule(step, w, *, alpha):
    from helper import SCALE
    return {"w": w + SCALE * alpha * step.rho * step.td_error(w) * step.x}
"""
IMPORTS_AT_THE_TOP = "from helper import SCALE" + SCALED_TD.replace("from helper import SCALE", "")


def write_rule(directory, scale, source=SCALED_TD):
    directory.mkdir(exist_ok=True)
    (directory / "rule.py").write_text(source)
    (directory / "helper.py").write_text(f"SCALE = {scale}\n")
    os.utime(directory / "helper.py", (0, 0))  # An edit then changes neither its size nor its time.
    return f"{directory / 'rule.py'}:Rule"


@pytest.mark.parametrize("source", [SCALED_TD, IMPORTS_AT_THE_TOP], ids=["inside", "at the top"])
def test_each_rule_gets_the_current_version_of_its_own_helper(source, stored, tmp_path):
    rules = {"A": write_rule(tmp_path / "a", 1, source), "B": write_rule(tmp_path / "b", 2, source)}
    algorithms = {"A": {"alpha": 0.01}, "B": {"alpha": 0.01}, "TD": {"alpha": [0.01, 0.02]}}
    study = SHORT | {"rules": rules, "algorithms": algorithms, "rerun": False}
    a, b, once, twice = stored(study).instances["auc"]
    assert (a, b) == pytest.approx((once, twice)) and once != pytest.approx(twice)

    write_rule(tmp_path / "a", 2, source)
    assert stored(study).instances["auc"].iloc[0] == pytest.approx(twice)


def test_a_shared_study_lists_what_its_rule_and_task_import_and_read(tmp_path):
    write_rule(tmp_path / "rules", 1)
    (tmp_path / "reward.txt").write_text("3")
    (tmp_path / "unused.py").write_text("")
    (tmp_path / "mine.py").write_text(
        "import pathlib, ray_experiments\n"
        "def task():\n"
        "    task = ray_experiments.get_task('collision')\n"
        "    reward = pathlib.Path(__file__).with_name('reward.txt').read_text()\n"
        "    task.subtasks[0].rewards *= float(reward)\n"
        "    return task\n"
    )
    study = "{task: mine.py, rules: {Rule: rules/rule.py}, algorithms: [Rule]}"
    (tmp_path / "study.yaml").write_text(study)
    [plan] = load_plans(tmp_path / "study.yaml")
    assert set(plan.sources) == {"mine.py", "rules/rule.py", "rules/helper.py"}
    assert set(plan.excluded_sources) == {"reward.txt"}
    [listing_plan] = load_plans(tmp_path / "study.yaml", ["files=[reward.txt]"])
    assert set(listing_plan.sources) == {*plan.sources, "reward.txt"}
    assert plan.sweeps[0].setting.measure.before_learning == pytest.approx(3 * 0.68908, abs=1e-4)


def test_a_task_file_has_the_default_length_whatever_its_name(tmp_path):
    path = tmp_path / "my_four_rooms.py"
    path.write_text("import ray_experiments\ntask = ray_experiments.get_task('four_rooms')")
    [plan] = load_plans({"task": str(path), "algorithms": ["TD"]})
    assert plan.sweeps[0].setting.inputs["steps"] == 20_000


def update_with_bounds(
    step,
    w,
    *,
    alpha: Annotated[float, Field(le=0.5)],
    beta: Annotated[float, Field(le=10)] = 2,
    keep: Annotated[float, Field(ge=0, lt=1)] = 0.5,
    free: OnlyForTypeCheckers = 1,  # noqa: F821
):
    return {"w": keep * w + alpha * beta * free * step.x}


def test_annotated_bounds_join_those_of_a_known_name():
    [plan] = load_plans(
        SHORT | {"rules": {"Mine": update_with_bounds}, "algorithms": {"Mine": {"free": -5}}}
    )
    bounds = {
        name: bound.model_dump(exclude_defaults=True)
        for name, bound in plan.sweeps[0].bounds.items()
    }
    assert bounds == {
        "alpha": {"gt": 0, "le": 0.5},
        "beta": {"ge": 0, "le": 10},
        "keep": {"ge": 0, "lt": 1},
    }


@pytest.mark.parametrize("invalid", [{"alpha": 0.6}, {"alpha": 0}, {"beta": 11}, {"keep": 1}])
def test_a_value_out_of_bounds_is_rejected(invalid):
    with pytest.raises(rx.InputError, match=f"{next(iter(invalid))}: should be"):
        load_plans(SHORT | {"rules": {"Mine": update_with_bounds}, "algorithms": {"Mine": invalid}})


def test_built_in_tasks_and_rules_are_described():
    [plan] = load_plans("collision")
    assert all(s.setting.description and s.setting.task_description for s in plan.sweeps)


def test_more_reruns_than_supplied_features_reuse_them_in_order(stored):
    features = np.random.default_rng(0).random((8, 3, 2))
    results = stored(SHORT | {"features": features, "rerun": 5, "algorithms": ["TD"]})
    assert np.isfinite(results.reruns["auc"]).sum() == 5
    task = rx.get_task("collision", features)
    np.testing.assert_array_equal(task.run_features(0, 3, fresh=True), features[:, :, 1])


def test_instances_that_share_a_lambda_have_their_runs_fixed_points(stored):
    results = stored(SHORT | {"algorithms": {"TD": {"lmbda": [0, 0.5]}, "ABTD": {"zeta": 0.5}}})
    at_zero, *at_half = results.instances.index.tolist()
    task = rx.get_task("collision")
    runs = [task.run_features(seed=0, run=run, fresh=True) for run in range(2)]
    expected = [
        np.mean([rx.error(task, X, rx.fixed_point(task, X, 0.5, emphatic)) for X in runs])
        for emphatic in (False, True)
    ]
    assert TDFamily().compute_fixed_points(results, at_half, fresh=True) == pytest.approx(expected)
    assert TDFamily().compute_fixed_points(results, [at_zero, *at_half], fresh=True) is None


def test_the_group_size_is_a_multiple_of_the_lane_count():
    assert GROUP_SIZE % lanes.WIDTH == 0


class TestResultsOfAnotherVersion:
    @pytest.fixture
    def old(self, stored, monkeypatch):
        """Results of 3 runs and of the first 2 of those, seen by a later rlsweep."""
        study = SHORT | {"algorithms": {"TD": {"alpha": [0.01, 0.1]}}}
        all_runs = stored(study | {"runs": 3})
        curves = all_runs.curves()
        fewer_runs = stored(study)
        monkeypatch.setattr("ray_experiments.families.td.setting.RESULTS_VERSION", 2)
        return all_runs, curves, fewer_runs

    def test_stored_curves_are_shown_without_a_warning(self, old, caplog):
        results, curves, _ = old
        assert results.curves().equals(curves)
        assert not caplog.text

    def test_a_finer_stride_gives_the_stored_points_and_the_reason(self, old, caplog):
        results, curves, _ = old
        assert results.curves(stride=1).equals(curves)
        assert "results version 1" in caplog.text

    def test_part_of_a_run_range_is_omitted_with_the_reason(self, old, caplog):
        assert old[2].curves().empty
        assert "results version 1" in caplog.text

    @pytest.mark.parametrize("view", ["weights", "values"])
    def test_a_view_that_needs_recomputation_is_rejected(self, view, old):
        with pytest.raises(rx.InputError, match="results version 1"):
            getattr(old[0], view)()

    def test_figures_omit_what_would_be_recomputed(self, old, rlsweep):
        directory = old[0].folder
        assert rlsweep("report", directory).status == 0
        assert "results version 1" in (directory / "report.html").read_text()
        assert not list(directory.glob("figures/*value*"))
