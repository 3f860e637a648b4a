"""How `extends`, `override`, `--set` and lists of tasks build up a study."""

import numpy as np
import pytest

from ray_experiments import InputError
from ray_experiments.config.loader import parse_yaml
from ray_experiments.runner import load_plans

TD = {"task": "boyan", "steps": 100, "algorithms": {"TD": {"alpha": 0.1}}}


def build_plan(study, *assignments):
    [plan] = load_plans(study, assignments)
    return plan


def get_alphas(plan):
    return {sweep.setting.algorithm: sweep.grids[0]["alpha"] for sweep in plan.sweeps}


def get_lengths(plan):
    return {sweep.setting.task: sweep.setting.length for sweep in plan.sweeps}


def get_setting_keys(plan):
    return [sweep.setting.key for sweep in plan.sweeps]


@pytest.fixture
def save_study(tmp_path):
    def save(name, study):
        path = tmp_path / f"{name}.yaml"
        path.parent.mkdir(exist_ok=True)
        path.write_text(str(study))
        return str(path)

    return save


def test_a_childs_own_grid_wins_over_its_parents_override(save_study):
    parent = save_study("parent", TD | {"algorithms": ["TD", "ETD"], "override": {"alpha": 0.5}})
    child = {"extends": parent, "algorithms": {"TD": {"alpha": [0.1, 0.2]}, "TB": {"lmbda": 1}}}
    assert get_alphas(build_plan(child)) == {"ETD": [0.5], "TD": [0.1, 0.2], "TB": [0.5]}
    assert get_alphas(build_plan({"extends": save_study("child", child)}))["TD"] == [0.1, 0.2]
    assert get_alphas(build_plan(child, "alpha=0.3")) == {"ETD": [0.3], "TD": [0.3], "TB": [0.3]}
    assert get_alphas(build_plan(parent, "TD.alpha=0.2", "alpha=0.3"))["TD"] == [0.3]
    assert get_alphas(build_plan(parent, "algorithms.TD={alpha: 0.2}"))["TD"] == [0.2]


def test_another_task_brings_its_own_length_unless_the_user_gave_one(save_study):
    rooms = {"extends": "collision", "task": "four_rooms", "algorithms": ["TD"]}
    assert get_lengths(build_plan(rooms)) == {"four_rooms": "50,000 steps"}
    assert "Collision" not in build_plan(rooms).description
    assert get_lengths(build_plan("boyan", "task=collision")) == {"collision": "20,000 steps"}
    assert get_lengths(build_plan("boyan", "task=boyan")) == {"boyan": "3,000 steps"}
    assert get_lengths(build_plan(rooms | {"steps": 70})) == {"four_rooms": "70 steps"}
    assert get_lengths(build_plan(save_study("mine", TD), "task=four_rooms")) == {
        "four_rooms": "100 steps"
    }


def test_each_task_of_a_list_has_the_key_that_it_has_alone():
    several = build_plan(
        TD | {"task": ["collision", {"task": "boyan", "steps": 50, "name": "short"}]}
    )
    assert get_lengths(several) == {"collision": "100 steps", "short": "50 steps"}
    assert get_setting_keys(several) == get_setting_keys(
        build_plan(TD | {"task": "collision"})
    ) + get_setting_keys(build_plan(TD, "steps=50"))
    assert get_setting_keys(build_plan(several.study)) == get_setting_keys(several)
    assert set(get_lengths(build_plan(several.study, "steps=7")).values()) == {"7 steps"}


def test_an_env_grid_makes_a_task_of_each_combination():
    lake = {"env": "FrozenLake-v1", "env_kwargs": {"map_name": "8x8"}, "algorithms": ["PG"]}
    plan = build_plan(lake | {"env_grid": {"is_slippery": [True, False]}})
    assert list(plan.env_grid.values()) == [{"is_slippery": True}, {"is_slippery": False}]
    assert get_setting_keys(plan)[1:] == get_setting_keys(
        build_plan(lake, "env_kwargs.is_slippery=no")
    )
    assert get_setting_keys(build_plan(plan.study)) == get_setting_keys(plan)


def test_extending_several_studies_joins_their_tasks():
    joined = build_plan({"extends": ["collision", "four_rooms"]})
    assert get_lengths(joined) == {"collision": "20,000 steps", "four_rooms": "50,000 steps"}
    assert get_setting_keys(joined) == get_setting_keys(build_plan("collision")) + get_setting_keys(
        build_plan("four_rooms")
    )
    own_grids = {name: {} for name in joined.group_sweeps_by_algorithm()}
    shorter = build_plan({"extends": ["collision", "boyan"], "steps": 9, "algorithms": own_grids})
    assert get_lengths(shorter) == {"collision": "9 steps", "boyan": "9 steps"}


def test_joined_studies_keep_their_own_directories(save_study, tmp_path):
    parents = []
    for name, features in (("a", 3), ("b", 5)):
        task = {"task": "collision", "features": "x.npy", "name": name}
        parents.append(save_study(f"{name}/{name}", TD | {"task": [task]}))
        np.save(tmp_path / name / "x.npy", np.eye(8)[:, :features])
    alone = [key for parent in parents for key in get_setting_keys(build_plan(parent))]
    assert get_setting_keys(build_plan({"extends": parents})) == alone
    assert len(set(alone)) == 2


@pytest.mark.parametrize(
    ("study", "message"),
    [
        ({"extends": ["collision", "baird"]}, "collision and baird disagree on runs"),
        ({"extends": ["collision", "boyan"]}, "disagree on algorithms.TD"),
        ({"extends": ["collision", "cartpole"]}, "must all have `task`, or all have `env`"),
        (TD | {"task": ["boyan", "Boyan"]}, "are the same"),
        (TD | {"task": ["boyan", {"task": "boyan", "steps": 5}]}, "Give each a `name`"),
        (TD | {"task": [{"task": "boyan", "stepz": 5}]}, "Did you mean 'steps'"),
        (TD | {"task": []}, "the list of tasks is empty"),
        (TD | {"env_grid": {name: [*range(10)] for name in "abcd"}}, "limit of 1,000 tasks"),
        (TD | {"normalize": {"boyan": [1, 1]}}, "two different, finite scores"),
        (TD | {"normalize": {"boyen": [1, 0]}}, "Did you mean 'boyan'"),
        (TD | {"rerun": -1}, "rerun should be"),
    ],
)
def test_contradictions_are_rejected(study, message):
    with pytest.raises(InputError, match=message):
        build_plan(study)


def test_unquoted_yes_and_no_are_booleans_in_every_value():
    text = "{name: no, on: [yes, No, OFF, 'no', n], deep: {x: [{y: on}]}}"
    expected = {"name": "no", "on": [True, False, False, "no", "n"], "deep": {"x": [{"y": True}]}}
    assert parse_yaml(text) == expected


def test_aliases_that_are_cyclic_or_too_large_are_rejected():
    with pytest.raises(InputError, match="refers to the value that contains it"):
        parse_yaml("features: &loop [1, {x: *loop}]")
    levels = ["l0: &l0 [1, 1]"] + [f"l{n}: &l{n} [*l{n - 1}, *l{n - 1}]" for n in range(1, 60)]
    with pytest.raises(InputError, match="aliases expand past the limit"):
        parse_yaml("\n".join(levels))
    assert parse_yaml("a: &a {x: 1}\nb: {<<: *a, y: 2}")["b"] == {"x": 1, "y": 2}
