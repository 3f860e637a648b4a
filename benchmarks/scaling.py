"""A grid ten times the Collision one, and how many cores one driver can feed."""

import tempfile
import time
from pathlib import Path

import numpy as np

import ray_experiments
from benchmarks.measuring import RLSWEEP, measure_command, print_row
from ray_experiments.execution.planner import Planner
from ray_experiments.execution.scheduler import CLUSTER_TRIAL_SECONDS
from ray_experiments.families.td.setting import estimate_seconds, split_batch
from ray_experiments.runner import load_plans
from ray_experiments.storage.store import Store


def measure_driver_seconds(out: Path, alphas: int, instances_per_trial: int) -> float:
    """Return the driver's CPU time per trial, for runs too short to keep the workers busy."""
    grid = {"alpha": np.linspace(1e-4, 1e-2, alphas * instances_per_trial)}
    study = {"task": "collision", "steps": 500, "rerun": False, "algorithms": {"GTD": grid}}
    start = time.process_time()
    ray_experiments.run(
        study, out, instances_per_trial=instances_per_trial, wandb="off", figures=False
    )
    return (time.process_time() - start) / alphas


def main(directory: Path) -> None:
    baseline = measure_command([*RLSWEEP, "run", "collision"], directory)
    alphas = f"alpha={np.logspace(-18, 0, 190, base=2).tolist()}"
    large = measure_command(
        [*RLSWEEP, "run", "collision", "--set", alphas, "--out", "large"], directory
    )
    label = f"164,160 instances, {large.seconds:.0f} s, over 16,416, {baseline.seconds:.0f} s"
    print_row(label, large.seconds / baseline.seconds, "×", maximum=11)
    print_row("  the driver's memory", large.driver_gigabytes, "GB", maximum=4)

    with ray_experiments.local_ray():
        measure_driver_seconds(directory / "warm-up", 4, 1)
        per_trial = measure_driver_seconds(directory / "single", 1000, 1)
        per_instance = (measure_driver_seconds(directory / "batches", 50, 1000) - per_trial) / 1000
    print_row("Driver time for each trial", 1e3 * per_trial, "ms")
    cores = CLUSTER_TRIAL_SECONDS / per_trial
    print_row("  cores kept busy by a cluster's trials, at that cost", cores, "cores", minimum=500)
    print_row(
        "Driver time for each TD instance, from planning to the store", 1e6 * per_instance, "µs"
    )
    for study in ("collision", "four_rooms"):
        [plan] = load_plans(study)
        run_batches = next(Planner(plan, Store(directory / "empty")).plan_rounds())
        trials = [
            part
            for run_batch in run_batches
            for part in split_batch(run_batch, CLUSTER_TRIAL_SECONDS, None)
        ]
        driver = sum(per_trial + per_instance * len(trial.instances) for trial in trials)
        cores = sum(map(estimate_seconds, trials)) / driver
        print_row(f"  cores kept busy by {study}'s instances, at both costs", cores, "cores")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temp_directory:
        main(Path(temp_directory))
