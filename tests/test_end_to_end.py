"""Edge cases, tested only through the documented commands and functions.

Other files test the parts. These tests import none of them, so they also run on other releases.
"""

import re
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from ray_experiments import load

QUIET_FLAGS = ["--no-figures", "--wandb", "off"]
TD = {"task": "collision", "runs": 1, "steps": 50}
ENVIRONMENT = """
import os, time
import gymnasium as gym, numpy as np

class Own(gym.Env):
    observation_space = gym.spaces.Box(-9, 9, (2,))
    action_space = gym.spaces.Discrete(2)
    metadata = {"render_modes": ["rgb_array"]}

    def __init__(self, render_mode=None, **given):
        self.render_mode, self.given, self.steps = render_mode, given, 0

    def reset(self, *, seed=None, options=None):
        return RESET

    def step(self, action):
        self.steps += 1
        BEFORE
        return STEP

gym.register("Own-v0", Own)
"""
OBSERVATION = "np.float32([1, 0])"


@pytest.fixture
def own_study(tmp_path):
    """A function that writes study.yaml, for a one-step environment with replaceable parts."""

    def write_study(
        reward="1", config="", reset=f"{OBSERVATION}, {{}}", before="", step=None, iterations=2
    ):
        step = step or f"{OBSERVATION}, {reward}, True, False, {{}}"
        source = ENVIRONMENT.replace("RESET", reset).replace("BEFORE", before)
        (tmp_path / "own.py").write_text(source.replace("STEP", step))
        study = f"env: own:Own-v0\niterations: {iterations}\n{config}\n"
        (tmp_path / "study.yaml").write_text(study + "algorithms: {PG: {batch_size: 500}}\n")
        return tmp_path / "study.yaml"

    return write_study


@pytest.mark.parametrize(("written", "reward"), [("no", 1), ("'no'", -1), ("yes", -1)])
def test_an_unquoted_no_turns_a_switch_off(written, reward, own_study, stored):
    study = own_study("-1 if self.given['wind'] else 1", f"env_kwargs: {{wind: {written}}}")
    assert stored(study).runs["auc"].item() == reward


@pytest.mark.parametrize(
    ("part", "required"),
    [
        ({"reset": OBSERVATION}, "(observation, info)"),
        ({"step": f"{OBSERVATION}, 1, True, {{}}"}, "truncated"),
    ],
)
def test_an_old_environment_is_told_what_gymnasium_requires(
    part, required, own_study, rlsweep, without_ray
):
    process = rlsweep("run", own_study(**part), *QUIET_FLAGS)
    assert (process.status, required in process.err) == (2, True), process.err


def test_an_environment_may_draw_its_observations(own_study, stored):
    study = own_study(
        "int(self.render_mode == 'rgb_array')", "env_kwargs: {render_mode: rgb_array}"
    )
    assert stored(study).runs["auc"].item() == 1


def test_an_environment_that_prints_does_so_in_a_log(own_study, command, tmp_path):
    process = command("run", own_study(before="print('chatter')"), "--out", "out", *QUIET_FLAGS)
    assert process.wait(120) == 0
    assert "chatter" not in process.out + process.err
    assert sum(path.read_text().count("chatter") for path in tmp_path.glob("out/logs/*")) >= 1000


@pytest.mark.slow
def test_an_environment_with_a_memory_gives_the_same_score_after_a_kill(
    own_study, command, tmp_path
):
    study = own_study("self.steps", before="time.sleep(0.001)", iterations=24)
    assert command("run", study, "--out", "uninterrupted", *QUIET_FLAGS).wait(300) == 0
    process = command("run", study, "--out", "killed", *QUIET_FLAGS)
    process.wait_for(lambda: process.find_processes("ray::"))
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(10)  # long enough for a checkpoint, and not for the 12,000 steps
    process.send_group_signal(signal.SIGKILL)
    assert command("run", study, "--out", "killed", *QUIET_FLAGS).wait(300) == 0
    assert load(tmp_path / "killed").runs.equals(load(tmp_path / "uninterrupted").runs)


def test_a_childs_grid_is_run_though_its_parent_overrides(stored, tmp_path):
    parent = tmp_path / "parent.yaml"
    parent.write_text(str(TD | {"algorithms": ["TD"], "override": {"alpha": 0.5}}))
    results = stored({"extends": str(parent), "algorithms": {"TD": {"alpha": [0.1, 0.2]}}})
    assert sorted(results.instances["alpha"]) == [0.1, 0.2]


def test_another_task_runs_for_its_own_length_and_the_table_says_so(stored, rlsweep):
    one_instance = {"algorithms": ["TD"], "override": {"alpha": 0.01, "lmbda": 0}, "runs": 1}
    results = stored({"extends": "collision", "task": "four_rooms"} | one_instance)
    assert results.curves()["step"].max() > 49_000
    assert "50,000 steps" in rlsweep("show", results.folder).out


def test_after_ctrl_c_the_directory_shows_nothing_of_its_earlier_study(own_study, stored, tmp_path):
    directory = stored(TD | {"algorithms": ["TD"]}, figures=True).folder
    assert (directory / "report.html").exists()
    with pytest.raises(KeyboardInterrupt):
        stored(own_study(before="if self.steps > 2000: raise KeyboardInterrupt", iterations=9999))
    assert not [*directory.glob("report*"), *directory.glob("figures/*")]


DOUBLING = ", ".join(["&l0 [1, 1]", *(f"&l{n + 1} [*l{n}, *l{n}]" for n in range(40))])


@pytest.mark.parametrize(
    ("value", "message"),
    [("&loop {inner: *loop}", "an alias refers to"), (f"[{DOUBLING}]", "aliases expand past")],
    ids=["a loop", "a million million values"],
)
def test_yaml_aliases_cannot_exhaust_the_memory(value, message, tmp_path):
    study = f"env: CartPole-v1\nalgorithms: [PG]\nenv_kwargs: {{table: {value}}}\n"
    (tmp_path / "study.yaml").write_text(study)
    process = subprocess.run(
        [sys.executable, "-m", "ray_experiments", "run", "study.yaml"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=60,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (2**32, 2**32)),
    )
    assert (process.returncode, message in process.stderr) == (2, True), process.stderr[-500:]


@pytest.mark.slow
def test_the_same_command_recovers_from_a_damaged_compile_cache(command, tmp_path):
    def run(out):
        argv = ["td", "-ns", "50", "--out", out, *QUIET_FLAGS]
        return command(*argv, RLSWEEP_CACHE=str(tmp_path / "cache")).wait(300)

    assert run("first") == 0
    files = [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]
    assert files
    for path in files:
        path.write_bytes(path.read_bytes()[:100])
    assert run("second") == 0
    assert load(tmp_path / "second").runs.equals(load(tmp_path / "first").runs)


def test_tables_are_printed_in_any_locale(stored, command):
    directory = stored(TD | {"algorithms": {"TD": {"alpha": [0.01, 0.1]}}}).folder
    process = command("show", directory, LC_ALL="C", PYTHONCOERCECLOCALE="0", PYTHONUTF8="0")
    assert (process.wait(60), "α = 0.1" in process.out) == (0, True), process.err


def test_a_dry_run_counts_the_cost_of_an_iteration_however_small(rlsweep):
    def estimate_seconds(iterations, batch_size):
        argv = ["CartPole-v1", "-n", iterations, "-b", batch_size, "-ep", 1, "--dry-run"]
        clock = re.search(r"about (\d+):(\d+):(\d+)", rlsweep("pg", *argv).out)
        hours, minutes, seconds = map(int, clock.groups())
        return 3600 * hours + 60 * minutes + seconds

    assert estimate_seconds(100_000, 1) > 5 * estimate_seconds(10, 10_000)


@pytest.mark.parametrize(
    "machine", [{"python_version": "3.14"}, {"platform_machine": "aarch64"}], ids=str
)
def test_the_install_asks_for_nothing_that_a_machine_has_no_build_of(machine):
    lines = (Path(__file__).parents[1] / "requirements.txt").read_text().splitlines()
    requirements = [Requirement(line.partition(" #")[0]) for line in lines if line[:1].isalpha()]
    needed = {
        entry.name for entry in requirements if not entry.marker or entry.marker.evaluate(machine)
    }
    assert "numpy" in needed
    assert not needed & {"box2d", "pygame"}
