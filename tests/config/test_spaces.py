import itertools
import json
import math

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import ray_experiments as rx
from ray_experiments.runner import load_plans
from ray_experiments.search.space import SearchSpace

AGENT = """
def train(run, *, optimizer="adam", batch_size: int = 32, discount: float = 0.99, **others):
    width = others.get("policy", {}).get("width", 0)
    run.log({"score": others.get("momentum", 0.5) + width + batch_size / 1000, "step": 1})
"""
SEARCH_AXES = {
    "optimizer": ["adam", "sgd"],
    "momentum": {"uniform": [0, 0.99], "when": {"optimizer": "sgd"}},
    "adam_epsilon": {"values": [1e-8, 1e-5], "when": {"optimizer": "adam"}},
    "batch_size": {"int_uniform": [32, 256], "step": 32},
    "minibatch_size": [16, 48, 64],
    "discount": {"logit_uniform": [0.9, 0.9999]},
    "target_period": {"expression": "4 * batch_size"},
}
DIVISIBLE = ["batch_size % minibatch_size == 0"]
RANDOM = {"method": "random", "samples": 8}


@pytest.fixture
def make_study(tmp_path):
    (tmp_path / "agent.py").write_text(AGENT)

    def make_study(axes, **fields):
        functions = {"Agent": f"{tmp_path}/agent.py:train"}
        return {"functions": functions, "score": "score", "algorithms": {"Agent": axes}} | fields

    return make_study


def resolve(study, *assignments):
    [plan] = load_plans(study, assignments, {})
    return plan


def list_points(study, *assignments):
    return [
        item.active_parameters for item in resolve(study, *assignments).sweeps[0].list_instances()
    ]


def make_td_study(axes, **fields):
    return {"task": "collision", "runs": 2, "steps": 100, "algorithms": {"GTD": axes}} | fields


def test_grid_with_conditions_runs_each_valid_instance_once(make_study, stored, tmp_path):
    axes = {
        "optimizer": ["adam", "sgd"],
        "momentum": {"values": [0.1, 0.9], "when": {"optimizer": "sgd"}},
        "batch_size": {"int_uniform": [32, 100], "step": 32},
        "target_period": {"expression": "4 * batch_size"},
        "policy": [{"width": 1, "layers": [2, 2]}, {"layers": [2, 2], "width": 1}],
    }
    results = stored(make_study(axes, constraints="batch_size != 64"))
    table = results.instances
    expected = [
        (optimizer, momentum, size)
        for optimizer, momentum in [("adam", 0.5), ("sgd", 0.1), ("sgd", 0.9)]
        for size in (32, 96)
    ]
    actual = table.fillna({"momentum": 0.5})[["optimizer", "momentum", "batch_size"]]
    assert sorted(actual.itertuples(index=False, name=None)) == expected
    assert table["momentum"].isna().equals(table["optimizer"] == "adam")
    assert sorted(table["final"]) == pytest.approx(sorted(m + 1 + s / 1000 for _, m, s in expected))
    assert (table["target_period"] == 4 * table["batch_size"]).all()
    assert json.loads(table["policy"].iloc[0]) == {"width": 1, "layers": [2, 2]}
    pd.testing.assert_frame_equal(rx.load(tmp_path / "results").instances, table)


def test_changing_a_conditional_axis_keeps_the_keys_where_it_is_inactive(make_study):
    def get_keys(values):
        axes = {"optimizer": ["adam", "sgd"], "m": {"values": values, "when": {"optimizer": "sgd"}}}
        return {instance.key for instance in resolve(make_study(axes)).sweeps[0].list_instances()}

    assert len(get_keys([1, 2]) & get_keys([3])) == 1


def test_reuse_carries_over_instances_with_inactive_parameters(
    make_study, stored, without_ray, tmp_path
):
    axes = {"optimizer": ["adam", "sgd"], "discount": {"values": 0.5, "when": {"optimizer": "sgd"}}}
    stored(make_study(axes))
    (tmp_path / "agent.py").write_text(AGENT + "    print('edited')\n")
    without_ray.clear()
    assert len(stored(make_study(axes), reuse=True).instances) == 2
    assert not without_ray


def test_built_in_algorithm_runs_with_the_default_of_an_inactive_parameter(stored, tmp_path):
    axes = {
        "lmbda": [0, 0.5],
        "eta": {"values": [2, 4], "when": {"lambda": 0.5}},
        "alpha": {"expression": "(1 + lambda) / 64"},
    }
    table = stored(make_td_study(axes)).instances
    plain_grids = [{"lmbda": 0, "alpha": 1 / 64}, {"lmbda": 0.5, "alpha": 1.5 / 64, "eta": [2, 4]}]
    expected = stored(make_td_study(plain_grids), tmp_path / "plain").instances
    assert table["auc"].to_dict() == expected["auc"].to_dict()
    assert table["eta"].isna().tolist() == [True, False, False]


@given(st.integers(1, 5), st.integers(0, 9), st.sampled_from([[1], [2, 3], [1, 2, 3]]))
def test_grid_equals_nested_loops(modulus, limit, parents):
    axes = {
        "alpha": {"expression": "eta / 8 if lmbda else 0.5"},
        "eta": [1, 2, 3, 4],
        "lmbda": {"values": [0, 1], "when": {"eta": parents}},
    }
    constraints = [f"eta == 1 or eta % {modulus} == 0", f"not lmbda or eta < {limit}"]
    expected = []
    for eta, lmbda in itertools.product([1, 2, 3, 4], [0, 1]):
        if eta == 1 or eta % modulus == 0:
            if eta not in parents:
                expected += [{"eta": eta}] * lmbda
            elif not lmbda or eta < limit:
                expected.append({"eta": eta, "lmbda": lmbda, "alpha": eta / 8 if lmbda else 0.5})
    assert list_points(make_td_study(axes, constraints=constraints)) == expected


def test_constraint_applies_only_to_algorithms_with_its_parameters():
    algorithms = {"TD": {"alpha": [0.1, 0.2]}, "GTD": {"alpha": [0.1, 0.2], "eta": [1, 8]}}
    study = make_td_study({}, algorithms=algorithms)
    plan = resolve(study, "constraints=[alpha * eta < 1]")
    assert [sweep.size for sweep in plan.sweeps] == [2, 3]


def test_constraint_guards_an_expression(make_study):
    axes = {"n": [0, 4, 5], "batch_size": {"expression": "64 / n"}}
    points = list_points(make_study(axes, constraints=["64 % n == 0", "n > 0"]))
    assert [json.dumps(point["batch_size"]) for point in points] == ["16"]


def test_steps_have_no_binary_rounding_errors(make_study):
    points = list_points(make_study({}), "discount={uniform: [0.1, 0.75], step: 0.1}")
    assert [point["discount"] for point in points] == [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7]


def test_entries_of_a_mapping_are_axes_only_where_written_as_such(make_study):
    axes = {"policy": {"layers": [64, 64], "head": {"width": {"values": [1, 2]}}}, "optim.lr": 2}
    axes["double"] = {"expression": "2 * optim.lr"}
    points = list_points(make_study(axes))
    assert [point["policy"] for point in points] == [
        {"layers": [64, 64], "head": {"width": width}} for width in (1, 2)
    ]
    assert points[0]["double"] == 4


@pytest.mark.parametrize(
    "search",
    [
        {"method": "random", "samples": 12},
        pytest.param({"method": "optuna", "samples": 32}, marks=pytest.mark.slow),
        pytest.param({"budget": 24, "initial": [{"momentum": 0.9}]}, marks=pytest.mark.slow),
    ],
)
def test_search_runs_only_valid_instances(search, make_study, stored, without_ray):
    study = make_study(SEARCH_AXES, constraints=DIVISIBLE, search=search)
    results = stored(study)
    table = results.instances
    assert len(table) == search.get("samples", search.get("budget"))
    assert (table["batch_size"] % table["minibatch_size"] == 0).all()
    assert set(table["batch_size"]) <= set(range(32, 257, 32))
    assert table["momentum"].notna().equals(table["optimizer"] == "sgd")
    assert table["adam_epsilon"].notna().equals(table["optimizer"] == "adam")
    assert (table["target_period"] == 4 * table["batch_size"]).all()
    assert "target_period" not in set(results.importance["parameter"])
    without_ray.clear()
    assert stored(study).instances.index.equals(table.index)
    assert not without_ray


@pytest.mark.slow
def test_conditional_derived_and_nested_parameters_in_reports(make_study, stored):
    axes = {
        "optimizer": ["adam", "sgd"],
        "momentum": {"values": [0.1, 0.9], "when": {"optimizer": "sgd"}},
        "batch_size": [32, 64],
        "target_period": {"expression": "4 * batch_size"},
    }
    results = stored(make_study(axes))
    importance = results.importance.set_index("parameter")["importance"].to_dict()
    # The ranks are 1, 2 and 5, 6 for sgd's two momenta, and 3, 4 for adam.
    expected = {"optimizer": 0, "batch_size": 1.5 / 17.5, "momentum": 16 / 17.5}
    assert importance == pytest.approx(expected)
    line = results.figures()["sensitivity-to-batch_size"].axes[0].lines[0]
    assert line.get_ydata() == pytest.approx([0.932, 0.964])

    axes = {"policy": {"width": {"uniform": [0, 9]}, "noise": {"uniform": [0, 9]}}}
    results = stored(make_study(axes, search={"method": "random", "samples": 20}))
    importance = results.importance.set_index("parameter")["importance"]
    assert importance["policy.width"] > 0.9 > importance["policy.noise"]


def test_points_survive_the_unit_cube(make_study):
    axes = SEARCH_AXES | {
        "policy": {"width": {"int_log_uniform": [1, 64]}, "bias": True},
        "noise": {"normal": [0, 2], "round": 0.5},
        "mode": {"values": ["a", "b"], "weights": [1, 9]},
    }
    space = SearchSpace(resolve(make_study(axes, constraints=DIVISIBLE, search=RANDOM)).sweeps)
    points = space.draw_points(300)
    for point in points:
        vector = space.encode_point(point)
        assert np.isnan(vector).sum() == 1
        assert space.decode_point(vector) == point
    assert SearchSpace(space.sweeps).draw_points(7) == points[:7]
    assert space.encode_point(points[0] | {"batch_size": 33}) is None
    assert space.encode_point(points[0] | {"target_period": 1}) is None


LOG_ODDS = stats.uniform(math.log(9), math.log(9999 / 9))


@pytest.mark.parametrize(
    ("axis", "cdf"),
    [
        ({"logit_uniform": [0.9, 0.9999]}, lambda x: LOG_ODDS.cdf(np.log(x / (1 - x)))),
        ({"normal": [1, 2]}, stats.norm(1, 2).cdf),
        ({"log_normal": [1, 2]}, stats.lognorm(2, scale=math.e).cdf),
        ({"beta_shapes": [2, 5]}, stats.beta(2, 5).cdf),
    ],
)
def test_quantiles_follow_the_distribution(axis, cdf, make_study):
    space = SearchSpace(resolve(make_study({"x": axis}, search=RANDOM)).sweeps)
    fractions = np.linspace(0.01, 0.99, 9)
    values = np.array([space.decode_point([fraction])["x"] for fraction in fractions])
    assert cdf(values) == pytest.approx(fractions, abs=1e-4)


def test_partial_point_is_completed(make_study):
    space = SearchSpace(
        resolve(make_study(SEARCH_AXES, constraints=DIVISIBLE, search=RANDOM)).sweeps
    )
    assert space.complete_point({"Minibatch_size": 16.0, "adam_epsilon": 1e-8}) == {
        **{"optimizer": "adam", "batch_size": 32, "discount": 0.99},
        **{"adam_epsilon": 1e-8, "minibatch_size": 16, "target_period": 128},
    }
    assert space.complete_point({"momentum": 0})["optimizer"] == "sgd"
    for partial, message in [
        ({"batch_size": 40}, "batch_size: 40 is outside"),
        ({"batch_size": 32, "minibatch_size": 48}, "no valid instance"),
        ({"optimiser": "sgd"}, "Did you mean 'optimizer'"),
    ]:
        with pytest.raises(rx.InputError, match=message):
            space.complete_point(partial)


@pytest.mark.parametrize("search", [None, RANDOM])
def test_complete_config_gives_the_same_space(search, make_study):
    axes = SEARCH_AXES | {"policy": {"a": {"values": [1, 2]}, "b": [3]}, "fixed": {"a": 1}}
    if search:
        axes |= {"noise": {"log_uniform": [1, 9], "round": 2}}
    else:
        axes |= {"momentum": 0.5, "discount": 0.9}
    study = make_study(axes, constraints=DIVISIBLE, search=search)
    plan = resolve(study)
    restored = resolve(study | {"algorithms": plan.study["algorithms"]})
    assert restored.sweeps[0].grids == plan.sweeps[0].grids
    assert type(plan).model_validate_json(plan.model_dump_json()).sweeps[0].grids == (
        plan.sweeps[0].grids
    )


def derive(text):
    return {"n": [1, 2], "x": {"expression": text}}


@pytest.mark.parametrize("search", [None, RANDOM])
@pytest.mark.parametrize(
    ("axes", "constraints", "message"),
    [
        ({"a": {"values": 1, "when": {"b": 1}}, "b": {"expression": "a"}}, [], "cycle: . -> . ->"),
        ({"a": {"values": 1, "when": {"a": 1}}}, [], "cycle: a -> a"),
        ({"a": {"values": 1, "when": {"optimiser": 1}}}, [], "Did you mean 'optimizer'"),
        ({"a": {"when": {"optimizer": "sgd"}}}, [], "needs values"),
        (derive("batch_sise"), [], "Did you mean 'batch_size'"),
        (derive("max(n, 1)"), [], "function call"),
        (derive("n.__class__"), [], "unknown parameter"),
        (derive("9 ** 9 ** 9 ** n"), [], "too large"),
        (derive("10 ** 300 * 10 ** 300"), [], "too large"),
        (derive("'a' * 10 ** 12"), [], "needs numbers"),
        (derive("n << 10 ** 12"), [], "shift"),
        (
            {"p0": 1} | {f"p{i + 1}": {"expression": f"[p{i}, p{i}]"} for i in range(60)},
            [],
            "characters for a list",
        ),
        (derive("n ^ 2"), [], r"power with \*\*"),
        (derive("1 / (n - 1)"), [], "at n=1: division by zero"),
        (derive("(-n) ** 0.5"), [], "at n="),
        (derive("-" * 499 + "n"), [], "nested too deeply"),
        ({"batch_size": {"expression": "5 / 2"}}, [], "2.5, but should be an integer"),
        ({"n": [1, 2]}, ["n > 2"], "no instance satisfie"),
        ({"n": [1, 2]}, ["n = 2"], "Compare with =="),
        ({"n": [1, 2]}, ["n % 2"], "not a boolean"),
        ({"n": [1, 2]}, ["optimizer == sgd"], "Text needs quotes"),
        ({"x": {"unifrom": [0, 1]}}, [], "Did you mean 'uniform'"),
        ({"x": {"min": 0, "max": 1}}, [], "unknown range"),
        ({"x": {"values": [1], "wen": {}}}, [], "cannot go with 'wen'"),
        ({"x": {"uniform": [0, 1], "step": 0}}, [], "step: should be greater than 0"),
        ({"x": [{1: 2}]}, [], "keys of a mapping should be text"),
    ],
)
def test_invalid_space_is_refused(axes, constraints, message, search, make_study):
    with pytest.raises(rx.InputError, match=message):
        resolve(make_study(axes, constraints=constraints, search=search))


def test_derived_value_must_be_within_its_bounds():
    with pytest.raises(rx.InputError, match=r"at eta=4.0 is 2.0, but should be >= 0 and <= 1"):
        resolve(make_td_study({"eta": [1, 4], "lmbda": {"expression": "eta / 2"}}))


def test_parameter_with_its_own_placeholder_cannot_be_inactive():
    axes = {"a": [1, 2], "b": {"values": 1, "when": {"a": 1}}}
    with pytest.raises(rx.InputError, match="b has no default, so it cannot be inactive"):
        resolve({"commands": {"Echo": "echo {a} {b}"}, "algorithms": {"Echo": axes}})


def test_unmet_condition_is_an_error_unless_its_parameter_is_overridden(caplog):
    axes = {"alpha": 0.5, "lmbda": [0, 1], "eta": {"values": [2, 4], "when": {"lmbda": 0.5}}}
    with pytest.raises(rx.InputError, match="eta is never active"):
        resolve(make_td_study(axes))
    axes["lmbda"] = [0, 0.5, 1]
    plan = resolve(make_td_study(axes, override={"lambda": [0, 1]}))
    assert "eta is never active" in caplog.text
    assert resolve(plan.study).sweeps[0].list_instances() == plan.sweeps[0].list_instances()


def test_param_space_lists_the_valid_instances():
    axes = {"alpha": 0.5, "lmbda": [0, 1], "eta": {"values": [2, 4], "when": {"lmbda": 1}}}
    space = rx.param_space(make_td_study(axes, constraints=["eta < 4"]))
    assert space["instance"]["grid_search"] == [
        {"algorithm": "GTD", "alpha": 0.5, "lmbda": 0},
        {"algorithm": "GTD", "alpha": 0.5, "lmbda": 1, "eta": 2},
    ]
    assert "constraints" not in space
