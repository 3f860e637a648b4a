"""`rlsweep debug`, with a real pdb where a subprocess runs it."""

import json
import shutil
import subprocess
import sys

import pytest

import ray_experiments as rx

TRAIN = """\
import helper

def train(run, *, level=0):
    draw = run.rng.random()
    open("model.txt", "w").close()
    if level == 3:
        breakpoint()
    return helper.divide(draw, level)

def train_batch(run, *, level=0):
    return [rng.random() for rng in run.rngs] / level
"""
HELPER = """\
def divide(draw, level):
    offset = 40 + level
    return draw / level + offset
"""
SCRIPT = """\
import json, sys
import helper

level, seed = map(int, sys.argv[1:])
if level == 3:
    breakpoint()
print(json.dumps({"return": helper.divide(seed, level)}))
"""
ENV = """\
import gymnasium, numpy as np

class Fragile(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)
    step_count = 0

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.step_count += 1
        if self.step_count == 1500:
            raise RuntimeError("the simulator broke")
        return np.zeros(1, np.float32), 1.0, False, False, {}

gymnasium.register("Fragile-v0", Fragile, max_episode_steps=5)
"""


@pytest.fixture
def project(tmp_path):
    (directory := tmp_path / "project").mkdir()
    for name, text in {"train": TRAIN, "helper": HELPER, "script": SCRIPT, "fragile": ENV}.items():
        (directory / f"{name}.py").write_text(text)
    return directory


@pytest.fixture
def store_study(project, stored, monkeypatch):
    """A function that stores a study of the project's code, even if runs fail."""

    def run_study(levels=None, **config):
        study = {"name": "demo", "runs": 3, "algorithms": {"F": {"level": levels}}} | config
        if "commands" not in study and "env" not in study:
            study.setdefault("functions", {"F": "train.py:train"})
        (project / "study.yaml").write_text(json.dumps(study))
        with monkeypatch.context() as patch:
            patch.setenv("PYTHONBREAKPOINT", "0")
            try:
                return stored(project / "study.yaml")
            except rx.TrialsFailed as error:
                return error.results

    return run_study


def read_tree(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def run_debug(directory, commands, *flags, python_flags=()):
    argv = [sys.executable, *python_flags, "-m", "ray_experiments", "debug", directory, *flags]
    text = "".join(f"{command}\n" for command in commands)
    return subprocess.run(argv, input=text, capture_output=True, text=True, timeout=300)


def test_breakpoints_are_hit_in_the_users_own_files(store_study, project, tmp_path):
    results = store_study([1, 3])
    (expected,) = results.runs.query("level == 3 and run == 2")["auc"]
    before = read_tree(tmp_path)
    commands = ["p repr(draw / 3 + 43)", "break helper.py:3", "continue", "p offset * 100", "c"]
    process = run_debug(results.folder, commands, "--where", "level=3", "--run", "2")
    assert process.returncode == 0, process.stderr
    assert f"> {project}/train.py(7)train()" in process.stdout
    assert f"> {project}/helper.py(3)divide()" in process.stdout
    assert repr(expected) in process.stdout and "4300" in process.stdout
    assert "The stored run has the same scores" in process.stdout
    assert "Changed" not in process.stderr and read_tree(tmp_path) == before


@pytest.mark.slow
def test_an_outer_debugger_stops_at_its_breakpoint(store_study, project):
    results = store_study([1])
    python_flags = ["-m", "pdb", "-c", f"break {project}/helper.py:3", "-c", "continue"]
    process = run_debug(results.folder, ["p offset * 100", "quit"], python_flags=python_flags)
    assert f"> {project}/helper.py(3)divide()" in process.stdout and "4100" in process.stdout


@pytest.mark.slow
@pytest.mark.parametrize("is_script", [False, True])
def test_a_failed_run_gets_a_post_mortem(is_script, store_study, project):
    config = {"commands": {"F": "python script.py {level} {seed}"}} if is_script else {}
    results = store_study([0, 3], runs=1, **config)
    process = run_debug(results.folder, ["p offset * 100", "quit"], "--where", "level=0")
    assert process.returncode == 1 and "ZeroDivisionError" in process.stdout + process.stderr
    assert f"> {project}/helper.py(3)divide()" in process.stdout and "4000" in process.stdout

    process = run_debug(results.folder, ["p level * 111", "continue"], "--where", "level=3")
    assert f"> {project}/{'script' if is_script else 'train'}.py(" in process.stdout
    assert "333" in process.stdout and "has the same scores" in process.stdout


@pytest.mark.slow
def test_an_error_in_a_users_environment_gets_a_post_mortem(store_study, project):
    algorithms = {"PG": {"batch_size": 500}}
    results = store_study(env="fragile:Fragile-v0", runs=1, iterations=200, algorithms=algorithms)
    assert len(results.failures) == 1
    process = run_debug(results.folder, ["p self.step_count * 3", "quit"])
    assert process.returncode == 1 and "failed: RuntimeError: the simulator" in process.stderr
    assert f"> {project}/fragile.py(14)step()" in process.stdout and "4500" in process.stdout


@pytest.mark.slow
def test_quitting_the_debugger_prints_no_traceback(store_study):
    process = run_debug(store_study([3], runs=1).folder, ["quit", "y"])
    assert process.returncode == 1 and "failed: the debugger quit" in process.stderr
    assert "Traceback" not in process.stderr


def test_edits_are_used_and_reported(store_study, project, rlsweep):
    results = store_study([1, 2])
    flags = ["debug", "results", "--where", "level=2", "--run", 1, "--fresh"]
    (project / "helper.py").write_text(f"# a comment\n{HELPER}")
    _, output, error = rlsweep(*flags)
    assert "F level=2, rerun 1" in output and "same scores" in output and "Changed" not in error

    (project / "helper.py").write_text(HELPER.replace("40", "50"))
    (stored_auc,) = results.reruns.query("run == 1")["auc"]
    _, output, error = rlsweep(*flags)
    assert "Changed since the study ran: helper.py" in error
    assert f"auc {stored_auc + 10:.6g}" in output and f"has auc {stored_auc:.6g}" in output

    shutil.rmtree(project)
    _, output, error = rlsweep(*flags)
    assert "the stored copy is used: helper.py and train.py" in error and "same scores" in output


def test_one_run_of_a_vectorized_batch_is_repeated(store_study, rlsweep):
    functions = {"F": {"run": "train.py:train_batch", "vectorize": ["level"]}}
    store_study([1, 2], functions=functions)
    assert "same scores" in rlsweep("debug", "results", "--where", "level=2", "--run", 2).out


def test_built_in_runs_are_repeated(td, stored, rlsweep):
    td({"TD": {"alpha": [0.01, 0.02], "lmbda": 0.5}})
    assert "same scores" in rlsweep("debug", "results", "--where", "alpha=0.02", "--run", 4).out
    stored({"env": "CartPole-v1", "iterations": 2, "runs": 2, "algorithms": {"PG": {}}})
    assert "same scores" in rlsweep("debug", "results", "--run", 1).out


def test_the_flags_must_select_one_planned_run(store_study, rlsweep):
    results = store_study([1, 2], rerun=False)
    for flags, message in [
        ([], "2 instances match"),
        (["--where", "level=5"], "to choose from are 1 and 2"),
        (["--where", "level=1", "--run", 3], "--run must be from 0 to 2, not 3"),
        (["--where", "level=1", "--fresh"], "this study has no reruns"),
    ]:
        status, _, error = rlsweep("debug", "results", *flags)
        assert status == 2 and message in error
    shutil.rmtree(results.folder / "scores")
    assert "No complete run is stored" in rlsweep("debug", "results", "--where", "level=1").out
