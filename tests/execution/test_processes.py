"""The command in a process of its own, with the Ray session that it starts for itself."""

import math
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from ray_experiments import load
from ray_experiments.execution.ray.connection import copy_package

ROOT = Path(__file__).parents[2]
PYTHON_COMMAND = [sys.executable, "-m", "ray_experiments"]
QUIET_FLAGS = ["--no-figures", "--wandb", "off"]
ON_RAY = ["--engine", "ray", "--cpus", "1"]
SMALL = ["td", "-a", "0.01", "0.1", "-ns", "500"]

# Its worker starts a daemon, says that it has, and waits for as long as the file `hold` exists.
WAITING = """
import os, pathlib, subprocess, sys, time
import gymnasium
from gymnasium.envs.classic_control import CartPoleEnv

class Waiting(CartPoleEnv):
    steps = 0

    def step(self, action):
        self.steps += 1
        if self.steps == 2500:
            print("a worker prints")
            print("a worker warns", file=sys.stderr)
            subprocess.run("setsid sleep 300 &", shell=True)
            subprocess.run(["touch", os.environ["DIRECTORY"] + "/reached"])
            while subprocess.run(["test", "-e", os.environ["DIRECTORY"] + "/hold"]).returncode == 0:
                time.sleep(0.1)
        return super().step(action)

gymnasium.register("Waiting-v0", Waiting, max_episode_steps=5)
"""


@pytest.fixture
def waiting(command, tmp_path):
    """A function that starts a study, and returns once its worker waits in the middle of a run."""
    (tmp_path / "waiting.py").write_text(WAITING)

    def start():
        (tmp_path / "hold").touch()
        argv = ["pg", "waiting:Waiting-v0", "-n", "4", "-b", "1000", "--out", "out", "--cpus", "1"]
        process = command(*argv, *QUIET_FLAGS, DIRECTORY=str(tmp_path))
        process.wait_for((tmp_path / "reached").exists)
        return process

    return start


def can_run(*argv):
    return shutil.which(argv[0]) and subprocess.run(argv, capture_output=True).returncode == 0


def test_a_killed_driver_leaves_no_process_and_no_directory(waiting):
    process = waiting()
    assert process.find_processes("sleep")
    process.kill()
    assert process.find_leaks(timeout=10) == []


@pytest.mark.slow
def test_without_its_raylet_a_study_goes_on_in_a_new_session(waiting, tmp_path):
    process = waiting()
    [raylet], [daemon] = process.find_processes("raylet"), process.find_processes("sleep")
    raylet.kill()
    process.wait_for(lambda: daemon not in process.list_processes(), seconds=30)
    (tmp_path / "hold").unlink()
    assert process.wait(90) == 0, process.err
    assert load(tmp_path / "out").instances["auc"].tolist() == [5]
    assert process.find_leaks() == []
    assert not re.search(r"a worker|Traceback|\(raylet", process.out + process.err)


@pytest.mark.slow
def test_without_its_gcs_a_study_goes_on_or_ends_with_one_line(waiting, tmp_path):
    process = waiting()
    [gcs] = process.find_processes("gcs_server")
    gcs.kill()
    (tmp_path / "hold").unlink()
    process.wait_for(lambda: "Ray's own processes died" in process.err, seconds=30)
    assert process.wait(120) == (0 if "in a new session" in process.err else 1)
    assert len(process.messages) == 1
    assert process.find_leaks(timeout=10) == []


@pytest.mark.slow
def test_the_next_command_clears_up_when_every_process_was_killed(waiting, command):
    process = waiting()
    processes = process.list_processes()
    for number in (signal.SIGSTOP, signal.SIGKILL):  # as a batch system or a power cut would
        for child in processes:
            if child.is_running():
                child.send_signal(number)
    process.wait()
    assert list(process.temp_directory.iterdir())
    assert command(*SMALL, *QUIET_FLAGS).wait(120) == 0
    assert list(process.temp_directory.iterdir()) == []


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["gcs_server", "raylet", "figures"])
def test_sigterm_during_start_up_or_figures_gives_130(moment, command, tmp_path):
    process = command(*SMALL, *ON_RAY, "--out", "out")
    process.wait_for(lambda: process.find_processes(moment) or (tmp_path / "out" / moment).exists())
    process.terminate()
    assert process.wait(30) == 130
    assert process.messages == ["Interrupted. Finished work is kept; the same command goes on."]
    assert process.find_leaks(timeout=2) == []


@pytest.mark.slow
def test_interrupted_three_ways_a_study_still_gives_the_same_scores(command, tmp_path, stored):
    study = {"extends": "collision", "algorithms": ["GTD"], "runs": 40, "rerun": False}
    (tmp_path / "study.yaml").write_text(str(study))
    out, counts = tmp_path / "out", [0]
    for number, status in ((signal.SIGINT, 130), (signal.SIGTERM, 130), (signal.SIGKILL, -9)):
        before = set(out.glob("scores/*.parquet"))
        argv = ["run", "study.yaml", "--out", out, "--instances-per-trial", "64"]
        process = command(*argv, *ON_RAY, *QUIET_FLAGS)
        process.wait_for(lambda before=before: set(out.glob("scores/*.parquet")) - before)
        process.send_group_signal(number)
        assert process.wait(30) == status
        assert process.find_leaks(timeout=10) == []
        assert "Traceback" not in process.err
        counts.append(len(load(out).instances))
    assert counts == sorted(set(counts))
    assert counts[-1] < 3420
    pd.testing.assert_frame_equal(stored(study, out).runs, stored(study).runs, check_exact=True)


@pytest.mark.slow
def test_an_awkward_home_for_a_study(command, tmp_path):
    """Own `envs` and `analysis` packages, a long TMPDIR, accents, and a trial that fails."""
    for package in ("envs", "analysis", "algos"):
        (tmp_path / package).mkdir()
        (tmp_path / package / "__init__.py").touch()
    source = """
import gymnasium
from gymnasium.envs.classic_control import CartPoleEnv

class Short(CartPoleEnv):
    def step(self, action):
        self.age = getattr(self, "age", 0) + 1
        assert self.age < 1000, "worn out"
        return super().step(action)

gymnasium.register("Short-v0", Short, max_episode_steps=3)
"""
    (tmp_path / "envs/short.py").write_text(source)
    temp_directory = tmp_path / ("t" * 120)
    temp_directory.mkdir()
    argv = ["pg", "envs.short:Short-v0", "-n", "2", "-b", "30", "900", "--out", "./my résults"]
    process = command(*argv, *ON_RAY, *QUIET_FLAGS, TMPDIR=str(temp_directory))
    assert (process.wait(180), "worn out" in process.err) == (1, True), process.err
    assert load(tmp_path / "my résults").instances["auc"].tolist() == [3, -math.inf]
    assert process.find_leaks() == []
    assert not list(Path("/tmp").glob(f"rlsweep-*/session_*_{process.pid}"))


@pytest.mark.slow
@pytest.mark.skipif(not can_run("unshare", "--mount", "true"), reason="needs root")
def test_it_runs_silently_with_a_read_only_home_and_install(launch, tmp_path):
    """Root ignores permissions, so the directories are mounted read-only in a mount namespace."""
    home, install = tmp_path / "home", tmp_path / "install"
    home.mkdir()
    copy_package(install)
    script = 'for f in home install; do mount --bind -o ro $f $f || exit 9; done; exec "$@"'
    unset = dict.fromkeys(["RLSWEEP_CACHE", "MPLCONFIGDIR", "XDG_CACHE_HOME", "XDG_CONFIG_HOME"])
    process = launch(
        *("unshare", "--mount", "sh", "-c", script, "sh", *PYTHON_COMMAND, *SMALL, *ON_RAY),
        HOME=str(home),
        PYTHONPATH=str(install),
        **unset,
    )
    assert (process.wait(300), process.messages) == (0, [])
    assert (tmp_path / "results/td/report.html").exists()


@pytest.mark.skipif(
    not (shutil.which("ip") and can_run("unshare", "--net", "strace", "-o/dev/null", "true")),
    reason="needs root, strace and iproute2",
)
def test_a_default_run_is_silent_stays_on_loopback_and_never_loads_torch(launch, tmp_path):
    (tmp_path / "home").mkdir()
    # The second interface gives Ray an address to prefer, as a real machine does. It leads nowhere.
    network = "ip link set lo up; ip link add lan type veth peer name far; ip link set far up"
    network += "; ip address add 192.0.2.1/24 dev lan; ip link set lan up"
    script = f'set -e; {network}; strace -f --seccomp-bpf -e trace=network,openat -o calls "$@"'
    unset = {name: None for name in os.environ if name.startswith(("RAY_", "WANDB_"))}
    process = launch(
        *("unshare", "--net", "sh", "-c", script, "sh", *PYTHON_COMMAND, *SMALL, *ON_RAY),
        HOME=str(tmp_path / "home"),
        **unset,
    )
    assert (process.wait(300), process.messages) == (0, [])
    calls = (tmp_path / "calls").read_text()
    reaching = "\n".join(re.findall(r"\b(?:bind|connect|sendto|sendm+sg)\(.*", calls))
    addresses = set(re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]*)"', reaching))
    assert addresses
    assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert "/numba/" in calls
    assert "libtorch" not in calls
    assert (tmp_path / "results/td/report.html").exists()
    assert not (tmp_path / "home/.ray").exists()


def test_help_and_a_stored_study_load_nothing_heavy(tmp_path, stored):
    def list_imports(*argv):
        process = subprocess.run(
            [sys.executable, "-X", "importtime", "-m", "ray_experiments", *argv],
            capture_output=True,
            text=True,
            check=True,
        )
        return set(re.findall(r"\| +(\w+)$", process.stderr, re.MULTILINE))

    assert not list_imports("--help") & {"numpy", "pandas", "ray", "pydantic"}
    directory = stored({"task": "boyan", "steps": 10, "algorithms": ["TD"]}).folder
    loaded = list_imports("run", directory, *QUIET_FLAGS)
    assert "pandas" in loaded
    assert not loaded & {"ray", "numba", "torch", "matplotlib", "wandb"}


@pytest.mark.slow
def test_one_cpu_means_one_trial_and_one_blas_thread_even_if_ray_was_imported_first(python):
    script = """
import ray, ray_experiments

@ray.remote
def threads():
    import numpy, threadpoolctl
    return max(pool["num_threads"] for pool in threadpoolctl.threadpool_info())

with ray_experiments.local_ray():
    [node] = ray.nodes()
    print(node["Resources"]["CPU"], ray.get(threads.remote()), node["NodeManagerAddress"])
"""
    process = python(script, SLURM_CPUS_PER_TASK="1")
    assert process.wait(120) == 0
    assert process.out.split() == ["1.0", "1", "127.0.0.1"]


@pytest.mark.slow
@pytest.mark.parametrize("route", ["wheel", "git"])
def test_installed_in_a_new_environment_it_runs_beside_a_users_envs(route, tmp_path):
    def call(*argv, cwd=tmp_path):
        return subprocess.run(argv, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout

    call(sys.executable, "-m", "venv", "venv")
    pip, package = tmp_path / "venv/bin/pip", f"git+file://{ROOT}"
    if route == "wheel":
        call("git", "clone", ROOT, "clone")
        call(pip, "wheel", "--no-deps", "./clone")
        [package] = tmp_path.glob("*.whl")
    call(pip, "install", package)
    [site] = tmp_path.glob("venv/lib/*/site-packages")
    assert not any((site / name).exists() for name in ("envs", "algos", "analysis"))

    work = tmp_path / "work"
    shutil.copytree(ROOT / "examples/corridor", work / "envs")
    (work / "envs/__init__.py").write_text(
        (work / "envs/__init__.py").read_text().replace("corridor.", "envs.")
    )
    assert "GTD2" in call(tmp_path / "venv/bin/rlsweep", "run", "boyan", cwd=work)
    assert (work / "results/boyan/report.html").exists()
    study = {"env": "envs:Corridor-v0", "iterations": 2, "algorithms": ["PG"]}
    script = f"import envs, ray_experiments; print(len(ray_experiments.run({study}).runs))"
    assert call(tmp_path / "venv/bin/python", "-c", script, cwd=work).strip() == "1"
    shutil.rmtree(tmp_path / "venv")
