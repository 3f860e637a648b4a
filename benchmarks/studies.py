"""Whole commands, from start to exit, on every core."""

import re
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.measuring import BARE, RLSWEEP, measure_command, print_row
from benchmarks.td import STABLE, TWELVE_INSTANCES, make_large_task
from benchmarks.td_rivals import measure_numpy_step_seconds
from ray_experiments import get_task
from ray_experiments.algos.td.rules import RULES
from ray_experiments.algos.td.tracing import get_declared_parameters
from ray_experiments.core.host import count_available_cpus
from ray_experiments.runner import load_plans

PLAIN_TUNER = """
import os, ray_experiments
with ray_experiments.local_ray():
    from ray import tune
    study = {"extends": "collision", "algorithms": ["TD"]}
    tune.Tuner(
        ray_experiments.TDTrainable,
        param_space=ray_experiments.param_space(study),
        tune_config=tune.TuneConfig(reuse_actors=True),
        run_config=tune.RunConfig(storage_path=os.getcwd(), verbose=0),
    ).fit()
"""
FROM_PYTHON = """
import ray_experiments
ray_experiments.run({"extends": "collision", "algorithms": ["TD"]}, "python/out")
"""


def estimate_numpy_seconds(study: str) -> float:
    """For the whole study on these cores, from a sample of each algorithm's steps."""
    [plan], task, total = load_plans(study), get_task(study).solve(), 0.0
    for sweep in plan.sweeps:
        rule = RULES[sweep.setting.algorithm]
        parameters = {name: STABLE[name] for name in get_declared_parameters(rule)}
        steps = sweep.size * plan.runs * sweep.setting.inputs["steps"]
        total += steps * measure_numpy_step_seconds(rule, task, parameters)
    return total / count_available_cpus()


def measure_paper_study(study: str, target: float, directory: Path) -> None:
    cost = measure_command(
        [*RLSWEEP, "run", study], directory, RLSWEEP_CACHE=str(directory / "empty cache")
    )
    loop = estimate_numpy_seconds(study)
    print_row(f"run {study}, compiling included", cost.seconds, "s")
    print_row(
        f"  against a NumPy loop's {loop / 3600:.0f} hours on the same cores",
        loop / cost.seconds,
        "×",
        minimum=target,
    )
    print_row("  memory of all processes", cost.all_gigabytes, "GB", maximum=2)


def check_dry_run(label: str, argv: list[str], directory: Path) -> None:
    """The estimate beside the time taken, with compiled code cached and no figures or W&B."""
    working_directory = tempfile.mkdtemp(dir=directory)
    printed = subprocess.check_output(
        [*RLSWEEP, *argv, "--dry-run"], cwd=working_directory, text=True
    )
    hours, minutes, seconds = map(int, re.findall(r"about (\d+):(\d+):(\d+)", printed)[0])
    estimate = 3600 * hours + 60 * minutes + seconds
    taken = measure_command([*RLSWEEP, *argv, *BARE], working_directory).seconds
    label_text = f"--dry-run for {label}: {estimate} s, against {taken:.1f} s"
    print_row(label_text, max(estimate / taken, taken / estimate), "×", maximum=2)


def measure_large_report(directory: Path) -> None:
    """The largest task, with a feature for each state, whose fixed points take longest."""
    task = make_large_task(active=1, states=2048, features=1)
    task.features, task.initial_weights = np.eye(2048), None
    np.savez(directory / "large.npz", **task.arrays())
    study = ["td", "-t", "large.npz", "-nr", "2", "-ns", "2000", "-a", "0.5", "-l", "0", "0.9"]
    measure_command([*RLSWEEP, *study, "--out", "large", *BARE], directory)
    print_row(
        "Report for 2,048 states",
        measure_command([*RLSWEEP, "report", "large"], directory).seconds,
        "s",
        maximum=10,
    )


def main(directory: Path) -> None:
    def measure_median(*argv: str, repeats: int = 3, fresh: bool = True) -> float:
        directories = (
            tempfile.mkdtemp(dir=directory) if fresh else directory for _ in range(repeats)
        )
        return statistics.median(
            measure_command([*argv], working_directory).seconds for working_directory in directories
        )

    measure_paper_study("collision", 3000, directory)
    stored = measure_median(*RLSWEEP, "run", "collision", "--no-figures", fresh=False)
    print_row("  again, when stored, with --no-figures", stored, "s", maximum=2)
    shutil.rmtree(directory / "results/collision/figures")
    report = measure_median(*RLSWEEP, "report", "results/collision", repeats=1, fresh=False)
    print_row("  report, figures included", report, "s", maximum=10)
    bare, whole = (measure_median(*RLSWEEP, "run", "collision", *flags) for flags in (BARE, []))
    print_row(
        f"  figures, report and W&B, compiled: {whole:.1f} s against {bare:.1f} s",
        100 * (whole / bare - 1),
        "%",
        maximum=15,
    )

    for interface, argv in {
        "the command": [*RLSWEEP, "run", "collision", "--set", "algorithms=TD"],
        "Python": [sys.executable, "-c", FROM_PYTHON],
        "a plain Tuner, a trial each": [sys.executable, "-c", PLAIN_TUNER],
    }.items():
        print_row(f"TD's 228 instances through {interface}", measure_median(*argv, repeats=1), "s")
    check_dry_run("12 instances", TWELVE_INSTANCES, directory)
    check_dry_run("collision", ["run", "collision"], directory)
    tiny = ["pg", "CartPole-v1", "-b", "1", "-ep", "1"]
    measure_command(
        [*RLSWEEP, *tiny, "-n", "1", *BARE], directory
    )  # so that compiling is not timed
    check_dry_run("100,000 tiny iterations", [*tiny, "-n", "100000"], directory)
    check_dry_run("500 tiny runs", [*tiny, "-n", "1", "-e", "500"], directory)
    measure_large_report(directory)
    measure_paper_study("four_rooms", 4000, directory)
    measure_command([*RLSWEEP, "run", "high_variance_four_rooms", *BARE], directory)
    suite = measure_command([*RLSWEEP, "run", "prediction-suite"], directory)
    print_row("run prediction-suite, after its three parents", suite.seconds, "s", maximum=20)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temp_directory:
        main(Path(temp_directory))
