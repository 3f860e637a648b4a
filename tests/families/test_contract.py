"""What every algorithm family must do. A new family adds one line to CASES."""

import importlib
import io
import json
import os
import pkgutil
import re
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest

import ray_experiments as rx
from ray_experiments.core.registry import REGISTRY, get_family, load_family
from ray_experiments.execution import scheduler, trial_runner

FUNCTION = """
import json

def walk(run, *, pace):
    saved = run.folder / "state.json"
    first, position = json.loads(saved.read_text()) if run.resumed else (0, run.rng.random())
    for step in range(first, run.total_steps):
        position += pace * (1 - position) + run.seed % 7 / 100
        yield {"step": step + 1, "return": position}
        saved.write_text(json.dumps([step + 1, position]))
        run.checkpoint()
"""
SCRIPT = """
import json, random, sys
random.seed(sys.argv[1])
for step in range(5):
    print(json.dumps({"return": random.random() * float(sys.argv[2])}))
"""


class ContractCase(NamedTuple):
    """A study of two instances, its trainable (in `rx`, or as module:name), and a second task."""

    study: dict
    trainable: str | None
    other_task: object


def create_control_study(algorithm, **parameters):
    grid = {"batch_size": 64, "size": 8, "learning_rate": [0.003, 0.03]} | parameters
    return {"env": "CartPole-v1", "iterations": 4, "algorithms": {algorithm: grid}}


USER_CODE_STUDY = {
    "env": "CartPole-v1",
    "total_steps": 12,
    "algorithms": {"Walk": {"pace": [0.1, 0.3]}},
}
CASES = {
    "toy": ContractCase(
        {"hill": 2, "algorithms": {"Climber": {"rate": [0.1, 0.3]}}}, "toy_family:ToyTrainable", 5
    ),
    "td": ContractCase(
        {"task": "boyan", "steps": 200, "algorithms": {"TD": {"alpha": [0.01, 0.1]}}},
        "TDTrainable",
        "random_walk",
    ),
    "pg": ContractCase(create_control_study("PG"), "PGTrainable", "CartPole-v0"),
    "compiled_ppo": ContractCase(
        create_control_study("PPO", minibatch_size=32), "PPOTrainable", "CartPole-v0"
    ),
    "dqn": ContractCase(
        create_control_study("DQN", batch_size=8, train_frequency=16), "DQNTrainable", "CartPole-v0"
    ),
    "sac": ContractCase(
        create_control_study("SAC", batch_size=8, train_frequency=16) | {"env": "Pendulum-v1"},
        "SACTrainable",
        "MountainCarContinuous-v0",
    ),
    "gpu_ppo": ContractCase(
        create_control_study("PPO", batch_size=16, minibatch_size=16, epochs=1, ep_len=3)
        | {"env": "Pendulum-v1", "device": "cuda"},
        "PPOTrainable",
        "CartPole-v0",
    ),
    "own_code": ContractCase(
        USER_CODE_STUDY | {"functions": {"Walk": "walk.py:walk"}}, "FunctionTrainable", "Taxi-v3"
    ),
    "own_script": ContractCase(
        USER_CODE_STUDY
        | {"commands": {"Walk": "python script.py {seed} {pace} {env} {total_steps}"}},
        None,
        "Taxi-v3",
    ),
    "hill_climb": ContractCase(
        {"env": "CartPole-v1", "iterations": 4, "algorithms": {"HillClimb": {"noise": [0.3, 1]}}},
        "toy_algorithm:RegisteringTrainable",
        "CartPole-v0",
    ),
    "rllib_ppo": ContractCase(create_control_study("RLlibPPO", epochs=1), None, "CartPole-v0"),
}
TOY_MODULES = {"toy": "toy_family", "hill_climb": "toy_algorithm"}
# RLlib takes seconds to start each run.
NAMES = [pytest.param(name, marks=[pytest.mark.slow] if "rllib" in name else []) for name in CASES]
QUIET_OPTIONS = {"wandb": "off", "figures": False}


class FamilyStudy:
    """One family's study of three runs, and its uninterrupted results."""

    def __init__(self, name, directory):
        (directory / "walk.py").write_text(FUNCTION)
        (directory / "script.py").write_text(SCRIPT)
        self.case, self.path = CASES[name], directory / "study.json"
        self.path.write_text(json.dumps(self.case.study | {"name": name, "runs": 3}))
        self.family = get_family(name if name in REGISTRY else "own_code")
        self.results = self.run(directory / "results")

    def run(self, out, **keywords):
        engine = "inline" if self.family.runs_inline else "ray"
        return rx.run(self.path, out, **QUIET_OPTIONS | {"engine": engine} | keywords)


@pytest.fixture(scope="module")
def toy_families():
    """Register the toy families, and make their modules importable in child processes."""
    directory = str(Path(__file__).parent)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(directory)
        patch.setenv("PYTHONPATH", directory, prepend=os.pathsep)
        for module in TOY_MODULES.values():
            importlib.import_module(module)
        yield
    for name, module in TOY_MODULES.items():
        del REGISTRY[name], sys.modules[module]
    load_family.cache_clear()


@pytest.fixture(scope="module")
def ray_with_toy(toy_families, request):
    """Ray's workers must inherit the path to the toy families, so the session starts after that."""
    request.getfixturevalue("ray_session")


@pytest.fixture(scope="module", params=NAMES)
def study(request, ray_with_toy, tmp_path_factory):
    if request.param == "gpu_ppo" and os.environ.get("TRITON_INTERPRET") != "1":
        pytest.skip("tests/gpu/test_interpreter.py runs it under Triton's interpreter")
    return FamilyStudy(request.param, tmp_path_factory.mktemp(request.param))


def assert_same_results(actual, expected):
    pd.testing.assert_frame_equal(actual.runs, expected.runs, check_exact=True)
    pd.testing.assert_frame_equal(actual.reruns, expected.reruns, check_exact=True)
    curves = [
        results.curves().drop(columns="Time", errors="ignore") for results in (actual, expected)
    ]
    pd.testing.assert_frame_equal(*curves, rtol=1e-12)


def test_every_registered_family_has_a_case(toy_families):
    assert set(REGISTRY) <= set(CASES)


def test_runs_differ_and_the_winner_is_rerun_on_other_seeds(study):
    results = study.results
    assert results.instances["runs"].tolist() == [3, 3]
    assert (results.runs.groupby("instance")["auc"].nunique() > 1).all()
    auc = results.instances["auc"]
    assert results.best.index.tolist() == [
        auc.idxmax() if results.higher_is_better else auc.idxmin()
    ]
    assert results.reruns.index.tolist() == results.best.index.tolist() * 3
    assert results.reruns["auc"].tolist() != results.runs.loc[results.best.index, "auc"].tolist()


def test_more_runs_add_to_the_stored_ones(study, tmp_path):
    fewer = study.run(tmp_path, runs=2, rerun=False)
    assert_same_results(study.run(tmp_path), study.results)
    stored = fewer.store.parts
    stored.refresh()
    assert (
        sum(stored.get_score_table()["runs"].to_pylist()) == 2 * 3 + 3
    )  # None was computed twice.


def test_an_interrupted_study_ends_with_the_same_results(study, tmp_path, monkeypatch):
    """Every second report is the last, with a checkpoint after each step of the worker."""
    report, reports = scheduler.Scheduler.handle_reports, []

    def report_then_interrupt(self, trial_id, received):
        report(self, trial_id, received)
        reports.append(received)
        has_progressed = any(item.checkpoint or item.outcome for item in received)
        if has_progressed and len(reports) % 2 == 0:
            raise KeyboardInterrupt

    if not study.family.runs_inline:
        pytest.skip("it cannot run in this process")
    monkeypatch.setattr(scheduler, "REPORT_SECONDS", 0)
    monkeypatch.setattr(trial_runner, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(scheduler.Scheduler, "handle_reports", report_then_interrupt)
    interruptions = 0
    while interruptions < 3:
        try:
            study.run(tmp_path, instances_per_trial=1)
            break
        except KeyboardInterrupt:
            interruptions += 1
    assert interruptions
    monkeypatch.undo()
    assert_same_results(study.run(tmp_path), study.results)
    assert not rx.load(tmp_path).store.checkpoints.list_runs()


@pytest.mark.slow_except("dqn", "gpu_ppo")
def test_ray_and_any_trial_size_give_the_same_results(study, tmp_path):
    assert_same_results(study.run(tmp_path, engine="ray", instances_per_trial=4), study.results)


@pytest.mark.slow_except("td", "compiled_ppo", "own_code", "gpu_ppo")
def test_a_task_among_several_has_the_results_that_it_has_alone(study, tmp_path):
    key = study.family.task_field
    both = study.run(tmp_path, rerun=False, **{key: [study.case.study[key], study.case.other_task]})
    first, _ = both.split()
    pd.testing.assert_frame_equal(first.runs, study.results.runs, check_exact=True)
    assert both.instances["task"].nunique() == 2


@pytest.mark.slow_except("toy", "td", "compiled_ppo", "dqn", "own_code", "gpu_ppo")
def test_exports(study, rlsweep):
    for flags in ([], ["--runs"], ["--runs", "--fresh"], ["--curves"], ["--all"]):
        process = rlsweep("export", study.results.folder, *flags)
        assert process.status == 0, process.err
        table = pd.read_csv(io.StringIO(process.out))
        assert list(table)[: 1 + len(study.results.parameters)] == list(study.results.labels)
        if flags == ["--runs"]:
            assert table["auc"].tolist() == study.results.runs["auc"].tolist()
    assert "tabular" in rlsweep("export", study.results.folder, "--latex").out


@pytest.mark.slow_except("td", "compiled_ppo", "own_code", "gpu_ppo")
def test_figures_report_and_wandb(study, caplog):
    results = study.run(study.results.folder, figures=True, wandb="offline")
    assert not caplog.text
    assert any(results.folder.glob("figures/learning-curves*.png"))
    assert results.best["algorithm"].item() in (results.folder / "report.html").read_text()
    assert any(results.folder.glob("wandb/offline-run-*/*.wandb"))
    assert results.plot().axes[0].lines


@pytest.mark.slow_except("compiled_ppo", "gpu_ppo")
def test_a_plain_tuner_gives_the_same_scores(study, tmp_path):
    from ray import tune

    name = study.case.trainable
    if name is None:
        pytest.skip("it has no public trainable")
    trials = tune.Tuner(
        pkgutil.resolve_name(name) if ":" in name else getattr(rx, name),
        param_space=rx.param_space(study.path),
        tune_config=tune.TuneConfig(reuse_actors=True),
        run_config=tune.RunConfig(storage_path=str(tmp_path), verbose=0),
    ).fit()
    expected = study.results.runs if study.family.logs_runs else study.results.instances
    actual = [trial.metrics["auc"] for trial in trials]
    np.testing.assert_array_equal(sorted(actual), sorted(expected["auc"]))


def test_one_registration_gives_an_algorithm_its_command(toy_families, rlsweep, stored, tmp_path):
    assert "Run hill climbing given by flags" in rlsweep("--help").out
    assert "HillClimb" in rlsweep("list").out
    assert "HillClimbTrainable" in rx.__all__
    flags = ["-n", 4, "--noise", 0.3, 1, "--engine", "inline", "--no-figures", "--wandb", "off"]
    process = rlsweep("hill-climb", "CartPole-v1", *flags)
    assert process.status == 0, process.err

    results = rx.load(tmp_path / "results" / "hill-climb")
    assert_same_results(results, stored(CASES["hill_climb"].study, tmp_path / "from_study"))
    curve = results.curves(results.best)
    assert curve["BestReturn"].tolist() == curve["AverageReturn"].cummax().tolist()
    assert results.evaluate(episodes=1)["return"].item() > 0


def test_no_code_outside_the_families_tests_for_a_specific_family():
    package = Path(rx.__file__).parent
    names = "|".join(name for name in REGISTRY if name not in TOY_MODULES)
    pattern = re.compile(rf"""(==|!=| in) \(?["']({names})["']|isinstance\([^,]+, \w+Family\b""")
    exempt = ("families/", "storage/formats.py")  # The latter describes what format 1 stored.
    # algos, analysis and envs are symbolic links.
    paths = [path.relative_to(package) for path in package.rglob("*.py", recurse_symlinks=True)]
    assert {"algos", "analysis", "envs"} <= {path.parts[0] for path in paths}
    for path in paths:
        if not path.as_posix().startswith(exempt):
            assert not pattern.search((package / path).read_text("utf-8")), path
