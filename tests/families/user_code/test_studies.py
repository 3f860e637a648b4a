"""Whole studies of functions and scripts: results, edits, kills, resources and a plain Tuner."""

import fcntl
import json
import math
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import ray_experiments as rx
from ray_experiments.provenance import send

BARE = {"wandb": "off", "figures": False}


def run(study, out="results", **options):
    return rx.run(study, out, **BARE | {"engine": "inline"} | options)


def test_metrics_files_and_reruns_are_stored(write):
    def train(run, *, alpha, net=(4,)):
        (run.folder / "seed.txt").write_text(str(run.seed))
        for step in (50, 100):
            yield {"step": step, "loss": alpha * step, "alpha": -alpha, "seed": run.seed}

    grid = {"alpha": [1, 2, math.inf], "net": [[4, 4]]}
    study = {"functions": {"F": train}, "score": "loss", "goal": "min", "algorithms": {"F": grid}}
    results = run(study, runs=3)
    assert results.instances["auc"].tolist()[:2] == [75, 150]
    assert results.instances["diverged"].astype(bool).tolist() == [False, False, True]
    assert results.best["alpha"].tolist() == [1]

    curves = results.curves(results.best)
    assert curves["loss"].tolist() == [50, 100] * 3
    assert (curves["alpha"] == 1).all()
    assert (curves["logged_alpha"] == -1).all()
    reruns = results.curves(results.best, fresh=True)
    assert len({*reruns["seed"], *curves["seed"]}) == 6
    seed = (Path(results.files(results.best, 2)) / "seed.txt").read_text()
    assert int(seed) == curves["seed"].iloc[-1]


def test_reach_sees_a_row_that_thinning_hides(write):
    def train(run, *, peak):
        for row in range(3000):
            yield peak if row == 7 else 1 / peak

    study = {"functions": {"F": train}, "algorithms": {"F": {"peak": [2, 9]}}}
    assert run(study, select={"reach": 8}).best["peak"].tolist() == [9]


def test_only_the_edited_algorithm_runs_again(write, tmp_path, caplog):
    code = f"""
        def note(name):
            with open({str(tmp_path / "calls")!r}, "a") as file:
                file.write(name)
        def A(run):
            note("A")
            return 1
        def B(run):
            note("B")
            return 2
    """
    study = {"functions": {"A": "code.py", "B": "code.py"}, "algorithms": {"A": {}, "B": {}}}

    def run_after_edit(old, new, **options):
        write({"code.py": code.replace(old, new), "calls": ""})
        scores = run(study, **options).instances["auc"].tolist()
        return "".join(sorted(Path("calls").read_text())), scores

    assert run_after_edit("", "") == ("AB", [1, 2])
    assert run_after_edit("return 1", "return 1  # one") == ("", [1, 2])
    assert run_after_edit("return 2", "return 3") == ("B", [1, 3])
    assert "B in code.py" in caplog.text
    assert run_after_edit("return 1", "return 0 + 1", reuse=True) == ("", [1, 2])


# The function and the script each wait in mid-run for as long as the test locks the file `hold`.
# Its existence would be an input, and a lock is none.
STUDY_FILES = {
    "walk.py": """
        import fcntl, json, os, pathlib
        import numpy as np

        def train(run, *, outside):
            outside, saved = pathlib.Path(outside), run.folder / "state.json"
            start, position = json.loads(saved.read_text()) if run.resumed else (0, 0.0)
            with (outside / "starts").open("a") as file:
                print(start, file=file)
            for step in range(start, 10):
                position += np.random.default_rng([run.seed, step]).normal()
                yield {"return": position}
                if step in (2, 4):
                    saved.write_text(json.dumps([step + 1, position]))
                    run.checkpoint()
                if step == 6:
                    (outside / "function.pid").write_text(str(os.getpid()))
                    fcntl.flock((outside / "hold").open(), fcntl.LOCK_SH)
    """,
    "script.py": """
        import fcntl, json, pathlib, random, subprocess, sys
        random.seed(int(sys.argv[1]))
        outside = pathlib.Path(sys.argv[2])
        print(json.dumps({"return": random.random()}))
        hold = (outside / "hold").open()
        try:
            fcntl.flock(hold, fcntl.LOCK_SH | fcntl.LOCK_NB)
            is_held = False
        except BlockingIOError:
            is_held = True
        child = subprocess.Popen(["sleep", "600"], start_new_session=is_held)
        (outside / "script.pid").write_text(str(child.pid))
        fcntl.flock(hold, fcntl.LOCK_SH)
        print(json.dumps({"return": random.random()}))
    """,
}


@pytest.fixture
def hold(tmp_path):
    with (tmp_path / "hold").open("w") as file:
        yield file


@pytest.fixture
def held_study(write, tmp_path, hold):
    study = {
        "functions": {"F": "walk.py:train"},
        "commands": {"S": "python script.py {seed} {outside}"},
        "algorithms": {name: {"outside": str(tmp_path)} for name in "FS"},
    }
    write(STUDY_FILES | {"study.json": json.dumps(study)})
    expected = run("study.json", "whole").instances[["auc", "final"]]
    for name in ("starts", "function.pid", "script.pid"):
        Path(name).unlink()
    fcntl.flock(hold, fcntl.LOCK_EX)
    return expected


def start_command(*flags):
    words = [sys.executable, "-m", "ray_experiments", "run", "study.json", "--out", "results"]
    root = str(Path(rx.__file__).parents[1])
    bare = ["--no-figures", "--wandb", "off"]
    return subprocess.Popen([*words, *bare, *flags], env=os.environ | {"PYTHONPATH": root})


def is_held():
    has_checkpoint = any(Path("results").glob("progress/*.npz"))
    return has_checkpoint and all(Path(f"{name}.pid").exists() for name in ("function", "script"))


@pytest.mark.parametrize(
    "how", [signal.SIGKILL, pytest.param(signal.SIGINT, marks=pytest.mark.slow)]
)
def test_a_killed_study_goes_on_from_the_checkpoint(held_study, hold, how, wait_until, has_ended):
    with start_command("--cpus", "2") as command:
        try:
            wait_until(is_held, seconds=120)
        finally:
            command.send_signal(how)
    pids = [Path(f"{name}.pid").read_text() for name in ("function", "script")]
    wait_until(lambda: all(map(has_ended, pids)), seconds=10)
    hold.close()
    assert run("study.json").instances[["auc", "final"]].equals(held_study)
    assert Path("starts").read_text().split() in (["0", "3"], ["0", "5"])  # either checkpoint


def test_nothing_outlives_a_killed_worker(held_study, wait_until, has_ended):
    """The inline engine has no session that would clean up in the worker's place."""
    study = json.loads(Path("study.json").read_text())
    del study["algorithms"]["F"]
    Path("study.json").write_text(json.dumps(study))
    pid_file = Path("script.pid")
    with start_command("--engine", "inline") as command:
        try:
            wait_until(lambda: pid_file.exists() and pid_file.read_text())
        finally:
            command.kill()
    wait_until(lambda: has_ended(pid_file.read_text()), seconds=10)


@pytest.mark.slow
def test_runs_get_the_gpus_that_they_ask_for(write, monkeypatch):
    """The GPUs are logical ones, which Ray hands out whether or not they exist."""

    def count(run):
        return len(list(filter(None, os.environ["CUDA_VISIBLE_DEVICES"].split(","))))

    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", '{"GPU": 2}')
    requested = {"None": 0, "Quarter": 0.25, "Two": 2}
    functions = {
        name: {"run": count, "resources": {"gpus": gpus}} for name, gpus in requested.items()
    }
    study = {"functions": functions, "algorithms": {name: {} for name in requested}}
    program = (
        "import sys, ray_experiments as rx\nfrom ray_experiments.provenance import receive\n"
        "study = receive(sys.stdin.buffer.read())\n"
        "rx.run(study, 'results', wandb='off', figures=False, cpus=1)\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(Path(rx.__file__).parents[1]))
    subprocess.run([sys.executable, "-c", program], input=send(study), check=True)
    assert rx.load("results").instances["auc"].tolist() == [0, 1, 2]


def test_under_ray_a_crash_fails_alone_and_what_cannot_fit_is_refused(write, ray_session):
    def train(run, *, x):
        if x == 2:
            print("about to crash")
            os.abort()
        return x

    study = {"functions": {"F": train}, "algorithms": {"F": {"x": [1, 2, 3]}}}
    with pytest.raises(rx.TrialsFailed, match="about to crash"):
        run(study, engine="ray")
    assert rx.load("results").instances["auc"].tolist() == [1, -math.inf, 3]
    assert any("about to crash" in log.read_text() for log in Path("results/logs").glob("run_*"))
    with pytest.raises(rx.InputError, match="GPU"):
        run(study, engine="ray", resources={"gpus": 64})


def test_a_plain_tuner_gets_the_same_scores(write, ray_session, tmp_path):
    from ray import tune

    def train(run, *, x):
        yield {"return": x + run.rng.random(), "other": 5}

    space = {"functions": {"F": train}, "x": tune.grid_search([1, 2])}
    tuner = tune.Tuner(
        rx.FunctionTrainable,
        param_space=space,
        tune_config=tune.TuneConfig(metric="auc", mode="max", reuse_actors=True),
        run_config=tune.RunConfig(storage_path=str(tmp_path / "tune"), verbose=0),
    )
    best = tuner.fit().get_best_result().metrics
    expected = run({"functions": {"F": train}, "algorithms": {"F": {"x": 2}}}).best["auc"].item()
    assert (best["auc"], best["other"]) == (expected, 5)
