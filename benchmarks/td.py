"""TD's speed: small studies from start to finish, and then the compiled driver beside JAX.

The driver is timed on one core, in float64, with the error taken at every step.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.measuring import BARE, RLSWEEP, measure_command, measure_min_seconds, print_row
from benchmarks.td_rivals import build_jax_programs
from ray_experiments import Subtask, Task, get_task
from ray_experiments.algos.td.driver import train_instances
from ray_experiments.algos.td.problem import Problem
from ray_experiments.algos.td.rules import RULES
from ray_experiments.algos.td.tracing import get_declared_parameters, trace_rule

# Nothing diverges at these values, so the driver skips nothing.
STABLE = {"alpha": 2.0**-12, "lmbda": 0.5, "eta": 2.0, "beta": 0.5, "zeta": 0.5, "tdrc_beta": 1.0}
STABLE |= {"rho_bar": 2.0, "xi_zero": 1.0, "xi_max": 2.0}
JAX_BATCH_SIZES = (16, 64, 256, 1024)
TWELVE_INSTANCES = ["td", "-a", "0.001", "0.01", "0.1", "-l", "0", "0.3", "0.5", "0.9"]

# It starts Ray as rlsweep does, which is quicker than Ray's default, so the comparison is strict.
EMPTY_TUNE = """
import os, ray_experiments
with ray_experiments.local_ray():
    from ray import tune
    run_config = tune.RunConfig(storage_path=os.getcwd())
    tune.Tuner(lambda config: {"score": 0}, run_config=run_config).fit()
"""
# A notebook in which a rule is edited and run four times. It prints each run's seconds.
NOTEBOOK = """
import json, sys, time, ray_experiments
for edit in range(4):
    def Mine(step, w, z, *, alpha, lmbda):
        z = step.rho * (step.gamma * lmbda * z + step.x)
        return {"w": w + alpha * step.td_error(w) * z * factor, "z": z}
    factor = 1 + time.time() % 1  # A rule that was never compiled before.
    grid = {"alpha": [0.001, 0.01, 0.1], "lmbda": [0, 0.3, 0.5, 0.9]}
    study = {"task": "collision", "rules": {"Mine": Mine}, "algorithms": {"Mine": grid}}
    start = time.perf_counter()
    ray_experiments.run(study, **json.loads(sys.argv[1]))
    print(time.perf_counter() - start)
"""


def measure_small_study(directory: Path) -> None:
    def measure_median(argv: list[str]) -> float:
        seconds = [measure_command(argv, tempfile.mkdtemp(dir=directory)).seconds for _ in range(4)]
        return statistics.median(seconds[1:])  # The first one compiles.

    small = measure_median([*RLSWEEP, *TWELVE_INSTANCES, *BARE])
    empty = measure_median([sys.executable, "-c", EMPTY_TUNE])
    label = f"12 instances, {small:.2f} s, over an empty Tune script's {empty:.2f} s"
    print_row(label, small / empty, "×", maximum=0.5)


def measure_edited_rule(directory: Path) -> None:
    for label, options in {
        "without figures or W&B": '{"figures": false, "wandb": "off"}',
        "with figures, report and W&B": "{}",
    }.items():
        argv = [sys.executable, "-c", NOTEBOOK, options]
        output = subprocess.check_output(argv, cwd=tempfile.mkdtemp(dir=directory), text=True)
        after_edits = [float(line) for line in output.split()[1:]]
        print_row(
            f"An edited rule on 12 instances, {label}",
            statistics.median(after_edits),
            "s",
            maximum=2,
        )


def own_gtd(step: Any, w: Any, h: Any, e: Any, *, alpha: Any, lmbda: Any, eta: Any) -> Any:
    """GTD as a user might write it, with other names and another order of operations."""
    delta = step.reward + step.next_gamma * np.dot(w, step.next_x) - np.dot(w, step.x)
    e = step.rho * (step.x + lmbda * step.gamma * e)
    w += alpha * (delta * e - step.next_gamma * (1 - lmbda) * np.dot(e, h) * step.next_x)
    h += alpha * eta * (delta * e - np.dot(h, step.x) * step.x)
    return {"w": w, "h": h, "e": e}


def make_parameters(rule: Callable[..., Any], count: int) -> dict[str, np.ndarray]:
    values = {name: np.full(count, STABLE[name]) for name in get_declared_parameters(rule)}
    return values | {"alpha": np.linspace(0.5, 1, count) * STABLE["alpha"]}


def measure_driver_nanoseconds(
    rule: Callable[..., Any], problem: Problem, count: int = 256, runs: int = 8
) -> float:
    """Return the nanoseconds for each instance and step, including curves."""
    program, parameters = trace_rule(rule), make_parameters(rule, count)
    seconds = measure_min_seconds(
        lambda: train_instances(program, problem, parameters, range(runs)), repeats=5
    )
    return 1e9 * seconds / (count * runs * problem.steps)


def compare_with_jax(label: str, name: str, problem: Problem, goal: float, runs: int = 8) -> None:
    rule, timings = RULES[name], []
    for program in build_jax_programs(rule, problem):
        for count in JAX_BATCH_SIZES:
            parameters = make_parameters(rule, count)
            seconds = measure_min_seconds(
                lambda p=program, v=parameters: p(v).block_until_ready(), repeats=2
            )
            timings.append((1e9 * seconds / (count * problem.steps), count))
        expected = train_instances(trace_rule(rule), problem, parameters, range(1)).auc[:, 0]
        np.testing.assert_allclose(program(parameters), expected, rtol=1e-9)
    (jax_time, count), driver_time = (
        min(timings),
        measure_driver_nanoseconds(rule, problem, runs=runs),
    )
    print_row(
        f"{label}, {name}: {driver_time:.3g} ns; JAX {jax_time:.3g} ns in batches of {count}",
        jax_time / driver_time,
        "×",
        minimum=goal,
    )


def make_large_task(active: int, states: int = 400, features: int = 200) -> Task:
    rng = np.random.default_rng(0)
    X = rng.permuted(np.tile(np.arange(features) < active, (states, 1)), axis=1)
    subtask = Subtask(rng.dirichlet([9, 9], states), rng.random((states, 2)), discounts=0.9)
    transitions, behaviour = rng.dirichlet(np.ones(states), (states, 2)), np.full((states, 2), 0.5)
    X = X * rng.normal(size=X.shape) / np.sqrt(active)
    return Task(transitions, np.eye(states)[0], behaviour, X, [subtask])


def measure_compile_seconds(task: Task) -> float:
    start = time.perf_counter()
    train_instances(
        trace_rule(RULES["GTD"]),
        Problem(task.solve(), 10),
        make_parameters(RULES["GTD"], 1),
        range(1),
    )
    return time.perf_counter() - start


def measure_driver() -> None:
    supplied = get_task("collision", np.random.default_rng(0).random((8, 200)))
    print_row(
        "Compiling GTD for 200 supplied features",
        measure_compile_seconds(supplied),
        "s",
        maximum=15,
    )
    collision = Problem(get_task("collision").solve(), 20_000)
    for name in ("TD", "GTD", "PGTD2", "ETDLB", "ABTD"):
        compare_with_jax("Collision", name, collision, goal=8)
    timings = [
        [measure_driver_nanoseconds(rule, collision) for rule in (own_gtd, RULES["GTD"])]
        for _ in range(3)
    ]
    own, built_in = np.min(timings, axis=0)
    print_row("GTD as a user's own rule, over the built-in one", own / built_in, "×", maximum=1.1)
    for name in ("TD", "GTD"):
        compare_with_jax(
            "Four Rooms", name, Problem(get_task("four_rooms").solve(), 10_000), goal=8
        )
    for label, active in (("sparse", 8), ("dense", 200)):
        task = make_large_task(active)
        print_row(
            f"400 × 200 {label}: first call, with any compiling",
            measure_compile_seconds(task),
            "s",
            maximum=15,
        )
        compare_with_jax(f"400 × 200 {label}", "GTD", Problem(task.solve(), 500), goal=2, runs=2)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temp_directory:
        os.environ["RLSWEEP_CACHE"] = str(Path(temp_directory, "cache"))
        measure_small_study(Path(temp_directory))
        measure_edited_rule(Path(temp_directory))
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        measure_driver()
