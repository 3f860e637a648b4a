import itertools
import json
import math
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import ray_experiments as rx
from ray_experiments.runner import load_plans
from ray_experiments.search.space import SearchSpace

SCRIPT = """
import wandb

wandb.init(project="demo", config={"lr": 1.0, "task": 0})
config = wandb.config
for epoch in range(9):
    loss = (config.lr - 0.1) ** 2 + config.net["width"] + config.task + 8 - epoch
    wandb.log({"val/loss": loss, "seed_seen": config.seed})
"""
SWEEP = """\
program: train.py
project: demo
method: grid
metric:
  name: val/loss
parameters:
  lr:
    values: [1e-1, 0.6]
  net:
    parameters:
      width: {value: 2}
  task: {value: 10}
  seed:
    values: [1, 2]
"""
BASE = {"program": "train.py", "method": "grid", "metric": {"name": "loss"}}
SEARCH = {"method": "random", "run_cap": 5}


@pytest.fixture
def resolve(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text("import wandb\n")

    def resolve(parameters=None, *assignments, **keys):
        sweep = BASE | {"parameters": parameters or {"a": {"values": [1, 2]}}} | keys
        Path("sweep.yaml").write_text(json.dumps({k: v for k, v in sweep.items() if v is not None}))
        [plan] = load_plans("sweep.yaml", assignments)
        return plan

    return resolve


def list_points(plan):
    return [instance.parameters for instance in plan.sweeps[0].list_instances()]


def get_entry(plan):
    [entry] = plan.study["commands"].values()
    return entry


@pytest.mark.slow
def test_unchanged_script_is_swept_to_the_report(rlsweep):
    Path("train.py").write_text(SCRIPT)
    Path("sweep.yaml").write_text(SWEEP)
    result = rlsweep("run", "sweep.yaml", "--engine", "inline")
    assert result.status == 0, result.err
    assert result.err.count("Ignored: project") == 1
    results = rx.load("results/sweep")
    table = results.instances.set_index("lr")
    assert table["final"].to_dict() == pytest.approx({0.1: 12, 0.6: 12.25})
    assert table["runs"].tolist() == [2, 2]
    assert results.best["lr"].tolist() == [0.1]
    assert "val/loss" in Path("results/sweep/report.html").read_text()


@pytest.mark.slow
def test_early_termination_counts_logged_values(rlsweep):
    Path("train.py").write_text(
        "import wandb\nwandb.init()\nfor epoch in range(9):\n"
        "    wandb.log({'loss': wandb.config.lr + 8 - epoch}, step=1000 * epoch)\n"
    )
    sweep = BASE | {
        "parameters": {"lr": {"min": 1, "max": 4}},
        "early_terminate": {"type": "hyperband", "max_iter": 9, "s": 1},
    }
    results = rx.run(sweep, "results", engine="inline", figures=False, wandb="off")
    finals = results.instances.set_index("lr")["final"]
    assert finals[1] == 1
    assert math.isnan(finals[4])  # It was stopped, so it has no score of a full run.
    assert set(results.stop_steps.values()) == {3}


def round_to(distribution, quantum):
    return lambda fraction: np.round(distribution.ppf(fraction) / quantum) * quantum


@pytest.mark.parametrize(
    ("config", "quantile", "value_type"),
    [
        ({"min": 1, "max": 4}, stats.randint(1, 5).ppf, int),
        ({"min": "1", "max": "4"}, stats.randint(1, 5).ppf, int),
        ({"min": 1, "max": 4.0}, stats.uniform(1, 3).ppf, float),
        ({"min": 1, "max": 4, "distribution": "uniform"}, stats.uniform(1, 3).ppf, float),
        ({"min": -4, "max": 1, "distribution": "log_uniform"}, lambda u: np.exp(5 * u - 4), float),
        (
            {"min": -4, "max": 1, "distribution": "inv_log_uniform"},
            lambda u: 1 / np.exp(5 * (1 - u) - 4),
            float,
        ),
        (
            {"min": 1, "max": 9, "distribution": "log_uniform_values"},
            stats.loguniform(1, 9).ppf,
            float,
        ),
        (
            {"min": 1, "max": 9, "distribution": "inv_log_uniform_values"},
            stats.loguniform(1, 9).ppf,
            float,
        ),
        (
            {"min": 3, "max": 40, "q": 8, "distribution": "q_uniform"},
            round_to(stats.uniform(3, 37), 8),
            int,
        ),
        (
            {"min": 0, "max": 7, "distribution": "q_uniform"},
            round_to(stats.uniform(0, 7), 1),
            float,
        ),
        (
            {"min": 0, "max": 5, "q": 4, "distribution": "q_log_uniform"},
            round_to(stats.loguniform(1, math.exp(5)), 4),
            int,
        ),
        (
            {"min": 1, "max": 90, "q": 0.5, "distribution": "q_log_uniform_values"},
            round_to(stats.loguniform(1, 90), 0.5),
            float,
        ),
        ({"distribution": "normal"}, stats.norm.ppf, float),
        (
            {"mu": 9, "sigma": 4, "q": 2, "distribution": "q_normal"},
            round_to(stats.norm(9, 4), 2),
            int,
        ),
        ({"mu": 1, "distribution": "log_normal"}, stats.lognorm(1, scale=math.e).ppf, float),
        ({"q": 0.1, "distribution": "q_log_normal"}, round_to(stats.lognorm(1), 0.1), float),
        ({"a": 2, "b": 3, "distribution": "beta"}, stats.beta(2, 3).ppf, float),
        ({"a": 2, "q": 0.25, "distribution": "q_beta"}, round_to(stats.beta(2, 1), 0.25), float),
        ({"values": [5, 6, 7], "probabilities": [0.8, 0, 0.2]}, lambda u: 5 + 2 * (u > 0.8), int),
        ({"values": [5, 7, 5, 5]}, lambda u: 5 + 2 * (u > 0.75), int),
    ],
)
def test_distribution_has_the_quantiles_that_wandb_defines(config, quantile, value_type, resolve):
    plan = resolve({"outer": {"parameters": {"x.y": config}}}, **SEARCH)
    fractions = np.linspace(0.013, 0.98, 12)
    points = [SearchSpace(plan.sweeps).decode_point([fraction]) for fraction in fractions]
    values = [point["outer"]["x.y"] for point in points]
    assert values == pytest.approx(quantile(fractions), rel=1e-5)
    assert {type(value) for value in values} == {value_type}


def test_grid_lists_ranges_and_keeps_lists_and_mappings_whole(resolve):
    parameters = {
        "n": {"min": 1, "max": 2},
        "x": {"distribution": "q_uniform", "min": 0.1, "max": 0.4, "q": 0.1},
        "layers": {"value": [8, 8]},
        "options": {"value": {"uniform": [0, 1]}},
    }
    constants = {"layers": [8, 8], "options": {"uniform": [0, 1]}}
    assert list_points(resolve(parameters)) == [
        {"n": n, "x": x} | constants for n in (1, 2) for x in (0.1, 0.2, 0.3)
    ]


@given(run_cap=st.integers(1, 26))
def test_run_cap_keeps_the_first_points_of_a_grid(run_cap, resolve):
    values = {"c": [1, 2], "a": [1, 2, 3], "b": [1, 2, 3, 4]}
    plan = resolve({name: {"values": items} for name, items in values.items()}, run_cap=run_cap)
    expected = list(itertools.product(values["a"], values["b"], values["c"]))[:run_cap]
    assert sorted((point["a"], point["b"], point["c"]) for point in list_points(plan)) == expected


def test_goal_defaults_to_minimize(resolve):
    assert not resolve().sweeps[0].setting.measure.higher_is_better
    plan = resolve(None, "metric.goal=maximize")
    assert plan.sweeps[0].setting.measure.higher_is_better
    assert plan.score == "final"


def test_missing_cap_is_asked_for_and_can_be_supplied(resolve):
    with pytest.raises(rx.InputError, match="--set run_cap="):
        resolve(method="bayes")
    for assignment in ("run_cap=7", "search.budget=7"):
        plan = resolve(None, assignment, method="bayes")
        assert plan.search.budget == 7
        assert list(plan.sweeps[0].grids[0]) == ["a"]
    [plan] = load_plans({"extends": "sweep.yaml", "search": {"budget": 9}})
    assert plan.search.budget == 9


def test_seed_becomes_the_runs(resolve):
    plan = resolve({"a": {"value": 1}, "seed": {"values": [7, 8, 9]}})
    assert (plan.runs, list_points(plan)) == (3, [{"a": 1}])
    parameters = {"a": {"value": 1}, "seed": {"value": 7}}
    assert list_points(resolve(parameters)) == [{"a": 1, "seed": 7}]
    plan = resolve(parameters, "seed_parameter=--seed", "runs=4")
    assert (plan.runs, list_points(plan)) == (4, [{"a": 1}])


def test_parameter_may_start_with_the_name_of_the_script(resolve):
    plan = resolve({"train.lr": {"values": [1, 2]}}, "train.lr=3")
    assert list_points(plan) == [{"train.lr": 3}]


@pytest.mark.parametrize(
    ("hyperband", "rungs"),
    [({"max_iter": 27, "s": 2}, [3, 9]), ({"min_iter": 3, "eta": 2}, [3, 6, 12])],
)
def test_hyperband_becomes_step_rungs(hyperband, rungs, resolve):
    plan = resolve(early_terminate={"type": "hyperband"} | hyperband, method="bayes", run_cap=9)
    assert (plan.race_steps, plan.search.samples, get_entry(plan)["step"]) == (rungs, 9, False)


@pytest.mark.parametrize(("total_steps", "rungs"), [(10, [3, 9]), (9, [3]), (3, [])])
def test_rungs_from_total_steps_on_are_dropped(total_steps, rungs, resolve):
    hyperband = {"type": "hyperband", "min_iter": 3}
    plan = resolve(None, f"total_steps={total_steps}", early_terminate=hyperband)
    assert plan.race_steps == rungs


def test_command_macros(resolve, monkeypatch):
    monkeypatch.setenv("DATA_ROOT", "data {1}")
    command = ["${env}", "${interpreter}", "${program}", "--in=${envvar:DATA_ROOT}/x", 3]
    plan = resolve(command=[*command, "${args_json}"])
    assert get_entry(plan)["run"] == [
        "python",
        "train.py",
        "--in=data {{1}}/x",
        "3",
        "${args_json}",
    ]


def test_script_is_found_from_the_working_directory(resolve):
    resolve()
    Path("sweeps").mkdir()
    Path("sweep.yaml").rename("sweeps/sweep.yaml")
    assert load_plans("sweeps/sweep.yaml")[0].sweeps[0].setting.directory == str(Path.cwd())
    Path("sweeps/train.py").touch()
    with pytest.raises(rx.InputError, match=r"both .* exist"):
        load_plans("sweeps/sweep.yaml")


@pytest.mark.parametrize(
    ("parameter", "keys", "message"),
    [
        (0.1, {}, r"parameters: a: should be a mapping, such as \{value: 0.1\}"),
        ({"min": 0.0, "max": 1.0}, {}, "`method: grid` cannot sample uniform"),
        ({"min": 2, "max": 1}, SEARCH, "min, 2, is above max, 1"),
        ({"min": 1}, SEARCH, "needs `max`"),
        ({"distribution": "loguniform"}, SEARCH, "Did you mean 'log_uniform'"),
        ({"distribution": "log_uniform", "min": 1, "max": 1e5}, SEARCH, "log_uniform_values"),
        ({"values": [1], "probabilities": [0.5, 0.5]}, SEARCH, "a list of 1"),
        ({"min": 0, "max": 10**12}, {}, "past the limit"),
        ({"value": 1}, {"metric": None}, "no `metric`"),
        ({"value": 1}, {"metric": {"name": "x", "goal": "max"}}, "'minimize' or 'maximize'"),
        ({"value": 1}, {"method": "custom"}, "method should be 'grid', 'random' or 'bayes'"),
        ({"value": 1}, {"runcap": 3}, "Did you mean 'run_cap'"),
        ({"value": 1}, {"program": "missing.py"}, "missing.py is neither"),
        ({"value": 1}, {"program": None, "job": "a/b"}, "Launch job"),
        ({"value": 1}, {"command": ["python", "${arg}"]}, "Did you mean 'args'"),
        ({"value": 1}, {"command": ["${envvar:UNSET_NAME}"]}, "UNSET_NAME is not set"),
        ({"value": 1}, {"command": ["echo", "${envvar:HUB_TOKEN}"]}, "store a credential"),
        ({"value": 1}, {"early_terminate": {"type": "hyperband"}}, "give either `min_iter`"),
    ],
)
def test_invalid_sweep_is_refused(parameter, keys, message, resolve, monkeypatch):
    monkeypatch.setenv("HUB_TOKEN", "made-up")
    with pytest.raises(rx.InputError, match=message):
        resolve({"a": parameter}, **keys)
