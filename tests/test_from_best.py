"""Final runs of an earlier study's winners."""

import logging
import re

import numpy as np
import pytest

import ray_experiments as rx
from ray_experiments.analysis.report.pruned import build_pruned_tables
from ray_experiments.results.summary import build_summaries

AGENT = """
def train(run, *, rate, width=8, fails=False):
    if fails:
        raise ValueError("broken")
    peak = {"a": 2, "b": 3, "c": 3}.get(run.env, 2)
    return {"return": -abs(rate - peak), "run_seed": run.seed, "steps": run.total_steps or 0}
"""
TUNING = """
name: tuning
runs: 3
total_steps: 10
horizon: own
functions: {A: agent.py:train, B: agent.py:train}
algorithms: {A: {rate: [1, 2, 3], width: 16}, B: {rate: [3, 4]}}
"""
QUIET = ("--wandb", "off", "--no-figures")


@pytest.fixture
def run_file(rlsweep, without_ray, tmp_path):
    (tmp_path / "agent.py").write_text(AGENT)

    def write_and_run(name, text, *flags):
        (tmp_path / f"{name}.yaml").write_text(text)
        return rlsweep("run", f"{name}.yaml", *QUIET, *flags)

    assert write_and_run("tuning", TUNING).status == 0
    return write_and_run


def list_seeds(directory):
    results = rx.load(directory, all=True)
    return {*results.curves()["run_seed"], *results.curves(fresh=True).get("run_seed", [])}


def list_instances(directory):
    return rx.load(directory).instances[["algorithm", "rate", "width"]].to_numpy().tolist()


def test_winners_run_longer_on_seeds_that_tuning_never_used(run_file, without_ray):
    assert run_file("tuning", TUNING, "--set", "seed=1000001").status == 0
    assert run_file("tuning", TUNING).status == 0
    final = "from_best: results/tuning\nruns: 7\ntotal_steps: 50\nseed: 1\n"
    assert run_file("final", final).status == 0

    assert list_instances("results/final") == [["A", 2, 16], ["B", 3, 8]]
    assert set(rx.load("results/final").curves()["steps"]) == {50}
    assert len(list_seeds("results/final")) == 7
    assert len(list_seeds("results/tuning")) == 12
    assert list_seeds("results/final").isdisjoint(list_seeds("results/tuning"))
    without_ray.clear()
    assert run_file("final", final).status == 0
    assert not without_ray


def test_grids_inherited_through_extends_give_way_to_the_winners(run_file):
    assert run_file("final", "extends: tuning.yaml\nfrom_best: results/tuning\n").status == 0
    assert list_instances("results/final") == [["A", 2, 16], ["B", 3, 8]]
    assert list_seeds("results/final").isdisjoint(list_seeds("results/tuning"))


def test_algorithms_and_set_select_and_change_winners(run_file):
    final = "from_best: results/tuning\nalgorithms: [a]\n"
    assert run_file("final", final, "--set", "width=[4, 5]").status == 0
    assert list_instances("results/final") == [["A", 2, 4], ["A", 2, 5]]


def test_several_tasks_give_the_overall_winner(run_file):
    assert run_file("tuning", TUNING + "env: [a, b, c]\n").status == 0
    assert run_file("final", "from_best: results/tuning\n").status == 0
    assert set(rx.load("results/final").instances.query("algorithm == 'A'")["rate"]) == {3}


def test_final_study_gives_results_and_tuned_parameters_only(run_file, rlsweep):
    tuning = TUNING.replace("rate: [3, 4]", "rate: [3, 4], width: [4, 5]") + "env: [a, b]\n"
    assert run_file("tuning", tuning).status == 0
    terminal = run_file("final", "from_best: results/tuning\n").out
    assert re.findall(r"^(\S.*):$", terminal, re.MULTILINE) == [
        "Results by task",
        "Results across tasks, in normalised scores",
        "Each algorithm's tuned parameters",
    ]
    assert re.search(r"^rate +[23] +3\nwidth +4$", terminal, re.MULTILINE)
    assert not re.search("sweep's|overall winner|the only one", terminal)
    assert rlsweep("export", "results/final", "--latex").out.count(r"\begin{table}") == 3


def test_seed_parameter_replaces_the_fixed_seed_of_the_tuning(run_file, tmp_path):
    (tmp_path / "seeded.sh").write_text("""printf '{"return": %s}\\n' $((${1#*=} + ${2#*=}))""")
    tuning = "commands: {A: 'sh seeded.sh {flags}'}\nalgorithms: {A: {rate: [1, 2], seed: 0}}\n"
    assert run_file("seeded", tuning).status == 0
    final = "from_best: results/seeded\nruns: 3\nseed_parameter: seed\n"
    assert run_file("final", final).status == 0
    assert rx.load("results/final").runs["auc"].nunique() == 3


CONDITIONAL_AGENT = """
def train(run, *, optimizer="adam", momentum=None, net=None):
    assert (momentum is None) == (optimizer == "adam")
    for step in range(1, 10):
        run.log({"step": step, "return": momentum or 0.1})
"""
CONDITIONAL_TUNING = """
env: [a, b]
total_steps: 9
functions: {A: conditional.py:train}
algorithms:
  A:
    optimizer: [adam, sgd]
    momentum: {uniform: [0.5, 1], when: {optimizer: sgd}}
    net: {width: {values: [1, 2]}}
search: {budget: 6}
"""


def test_winner_of_a_budget_search_keeps_its_conditions(run_file, tmp_path):
    (tmp_path / "conditional.py").write_text(CONDITIONAL_AGENT)
    search = run_file("search", CONDITIONAL_TUNING)
    assert search.out.count("Results by task") == 1
    assert not re.search("race|no clear difference from|null", search.out + search.err)
    tuning = rx.load("results/search")
    [pruned_table] = build_pruned_tables(build_summaries(tuning)[0])
    assert all(re.search("net.width = [12]", row["instance"]) for row in pruned_table.rows)
    assert not any("null" in name for name in tuning.instance_names.values())

    result = run_file("ablation", "from_best: results/search\nablate: {optimizer: adam}\n")
    assert result.status == 0
    assert "never active" not in result.err
    expected = 0.1 - tuning.best["momentum"].iloc[0]
    assert rx.load("results/ablation").ablation["difference"].tolist() == pytest.approx(
        [expected] * 2
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("from_best: results/missing", "holds no results"),
        ("from_best: [results/tuning]", "should be a results directory"),
        ("from_best: results/tuning\nname: tuning", "needs another results directory"),
        ("from_best: results/tuning\nalgorithms: [C]", "tuned algorithm"),
        (
            "from_best: results/tuning\nalgorithms: {A: {rate: [1, 2]}}",
            "the winner gives A its rate",
        ),
    ],
)
def test_bad_input_is_refused(run_file, text, message):
    result = run_file("final", text)
    assert result.status == 2
    assert message in result.err
    assert rx.load("results/tuning").plan.runs == 3


def test_incomplete_tuning_is_refused(run_file, tmp_path):
    store = rx.load("results/tuning").store
    store.update_plan(store.read_plan().replace(runs=4))
    assert "is incomplete" in run_file("final", "from_best: results/tuning").err


def test_algorithm_without_a_winner_is_refused(run_file):
    assert run_file("tuning", TUNING, "--set", "B.fails=true").status == 1
    assert "B has no winner" in run_file("final", "from_best: results/tuning").err


def test_edit_after_tuning_is_reported(run_file, tmp_path, caplog):
    (tmp_path / "agent.py").write_text(AGENT.replace("-abs", "-2 * abs"))
    with caplog.at_level(logging.WARNING):
        assert "agent.py changed after the tuning" in run_file("f", "from_best: results/tuning").err


def test_td_winner_gets_other_trajectories(td, stored, tmp_path):
    tuning = td({"TD": {"alpha": [0.001, 0.03]}})
    final = stored({"from_best": tuning.folder}, tmp_path / "final")
    assert final.instances["alpha"].tolist() == tuning.best["alpha"].tolist()
    earlier = np.concatenate([tuning.runs["auc"], tuning.reruns["auc"]])
    assert not np.isin(final.runs["auc"], earlier).any()


def test_built_in_algorithm_skips_the_seeds_of_tuning(stored, tmp_path):
    study = {"env": "CartPole-v1", "iterations": 1, "runs": 2}
    study["algorithms"] = {"PPO": {"batch_size": 400, "epochs": 1}}
    earlier = stored(study | {"seed": 1_000_011}).runs["auc"].tolist()
    tuning = stored(study)
    final = stored({"from_best": tuning.folder}, tmp_path / "final")
    assert not np.isin(final.runs["auc"], [*earlier, *tuning.runs["auc"]]).any()
