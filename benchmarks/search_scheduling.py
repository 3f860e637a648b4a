"""How long workers wait at a search's rungs, and how the cost of planning grows.

python -m benchmarks.search_scheduling [idle|simulated|planning]

`idle` runs functions that sleep on Ray. The others drive the real scheduler and store on a
simulated clock, with results that take no time to compute.
"""

import heapq
import itertools
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

import ray_experiments as rx
from benchmarks.measuring import print_row
from ray_experiments import runner
from ray_experiments.core.host import count_available_cpus
from ray_experiments.core.work import Outcome, RunBatch
from ray_experiments.execution.ray.session import RaySession
from ray_experiments.execution.scheduler import Scheduler
from ray_experiments.execution.trial_runner import BatchReport
from ray_experiments.families.logged_runs import create_run_outcome
from ray_experiments.storage.store import Store

WORKER_COUNT = 16
TOTAL_STEPS, ROW_COUNT = 1000, 10
MEAN_RUN_SECONDS = 10.0  # An instance's runs take from half of this to one and a half times it.
SPACE = {"learning_rate": {"log_uniform": [1e-5, 1e-2]}, "gae_lambda": {"uniform": [0, 1]}}
GRID = {"learning_rate": np.geomspace(1e-5, 1e-2, 16).tolist(), "gae_lambda": [0, 0.3, 0.5, 0.7, 1]}
SLEEPER = f"""
import os, time

WORKER = os.getpid()

def train(run, *, learning_rate, gae_lambda):
    saved, start_time = run.folder / "row", time.time()
    try:
        for row in range(int(saved.read_text()) + 1 if run.resumed else 1, {ROW_COUNT} + 1):
            time.sleep({MEAN_RUN_SECONDS / ROW_COUNT} * (0.5 + learning_rate * 1e9 % 997 / 997))
            score = 0.1 * run.rng.normal() - (gae_lambda - 0.5) ** 2
            yield {{"step": row * {TOTAL_STEPS // ROW_COUNT}, "return": score}}
            saved.write_text(str(row))
            run.checkpoint()
    finally:
        with open(TRACE_PATH, "a") as file:
            print(start_time, time.time(), WORKER, file=file)
"""


def compute_idle_shares(intervals: np.ndarray, first: float = 0) -> tuple[float, float]:
    """Return the workers' idle share until the last run starts, and until it ends.

    Args:
        intervals: Each run's start and end.
        first: When the last worker started. The time before that is left out.
    """
    starts, ends = intervals.T
    first = max(first, np.sort(starts)[WORKER_COUNT - 1])
    before_last_start, before_last_end = (
        1 - np.diff(intervals.clip(first, last)).sum() / (WORKER_COUNT * (last - first))
        for last in (starts.max(), ends.max())
    )
    return before_last_start, before_last_end


def print_idle_shares(label: str, shares: Any) -> None:
    print_row(f"{label}: idle at rungs", 100 * shares[0], "%", maximum=20)
    print_row("  with the wait for the last runs", 100 * shares[1], "%")


def measure_sleeping_runs(directory: Path, budget: int) -> None:
    source, trace_path = directory / "sleeper.py", directory / "trace.txt"
    source.write_text(f"TRACE_PATH = {str(trace_path)!r}\n{SLEEPER}")
    trace_path.touch()
    study = {
        "functions": {"Sleeper": f"{source}:train"},
        "algorithms": {"Sleeper": SPACE},
        "resources": {"cpus": count_available_cpus() / WORKER_COUNT},
        "search": {"budget": budget},
    }
    options = {"wandb": "off", "figures": False, "rerun": False}
    rx.run(study, directory / "sleeping", total_steps=TOTAL_STEPS, runs=5, **options)
    label = f"{WORKER_COUNT} workers on Ray, budget {budget}"
    trace = np.loadtxt(trace_path)
    worker_starts = sorted(trace[trace[:, 2] == worker, 0].min() for worker in set(trace[:, 2]))
    print_idle_shares(label, compute_idle_shares(trace[:, :2], worker_starts[WORKER_COUNT - 1]))
    print_row("  workers that were started", len(worker_starts), "")
    print_row("  time to start them", worker_starts[WORKER_COUNT - 1] - worker_starts[0], "s")
    print_row("  time of the whole search", trace[:, 1].max() - worker_starts[0], "s")


def create_outcome(run_batch: RunBatch, rng: np.random.Generator) -> Outcome:
    """Return a PPO run's outcome, with a score that depends on `gae_lambda` and on chance."""
    score = 0.1 * rng.normal() - (run_batch.instances[0].parameters["gae_lambda"] - 0.5) ** 2
    row_steps = TOTAL_STEPS // ROW_COUNT
    steps = np.arange(row_steps, (run_batch.stop_step or TOTAL_STEPS) + 1, row_steps)
    log = {"TimestepsSoFar": steps, "AverageReturn": np.full(len(steps), score)}
    log["TimestepsThisBatch"] = np.full(len(steps), row_steps)
    outcome = create_run_outcome(score, score, log)
    return Outcome(outcome.auc, outcome.final, outcome.arrays, is_paused=bool(run_batch.stop_step))


def simulate_study(directory: Path, **config: Any) -> np.ndarray:
    """Schedule a study on WORKER_COUNT simulated workers. Return each run's start and end."""
    sizes = dict.fromkeys(["batch_size", "minibatch_size"], TOTAL_STEPS // ROW_COUNT)
    space = (SPACE if "search" in config else GRID) | sizes
    study = {"env": "CartPole-v1", "total_steps": TOTAL_STEPS, "runs": 5, "rerun": False}
    [plan] = runner.load_plans(study | {"rollout_actors": 0, "algorithms": {"PPO": space}} | config)
    store, rng = Store(tempfile.mkdtemp(dir=directory)), np.random.default_rng(0)
    scheduler = Scheduler(runner.prepare_store(plan, store), store, RaySession(), 1)
    now, running, intervals, trial_ids = 0.0, [], [], map(str, itertools.count())
    while True:
        while len(running) < WORKER_COUNT and scheduler.has_work():
            trial_id = next(trial_ids)
            [run_batch] = scheduler.start_trial(trial_id).run_batches
            length = scheduler.estimator.find_share_range(run_batch).length
            intervals.append((now, now + length * (0.5 + run_batch.instances[0].key % 997 / 997)))
            heapq.heappush(running, (intervals[-1][1], trial_id, run_batch))
        if not running:
            return np.array(intervals)
        now, trial_id, run_batch = heapq.heappop(running)
        report = BatchReport(0, outcome=create_outcome(run_batch, rng), seconds=1.0)
        scheduler.handle_reports(trial_id, [report])
        scheduler.finish_trial(trial_id)


def measure_simulated_idle(directory: Path) -> None:
    cases = {f"budget {size}": {"search": {"budget": size}} for size in (32, 64, 128, 256)}
    cases["a grid of 80, race on steps"] = {"race": {"steps": [300]}}
    for label, config in cases.items():
        runs = (simulate_study(directory, seed=seed, **config) for seed in range(3))
        shares = np.mean([compute_idle_shares(intervals) for intervals in runs], axis=0)
        print_idle_shares(f"{WORKER_COUNT} simulated workers, {label}", shares)


def measure_planning(directory: Path, small: int = 1000) -> None:
    cases = {
        "random samples": lambda size: {"search": {"method": "random", "samples": size}, "runs": 1},
        "random samples in a race": lambda size: {
            "search": {"method": "random", "samples": size},
            "race": {"steps": [300]},
        },
        "budget": lambda size: {"search": {"budget": size}},
    }
    for label, create_config in cases.items():
        simulate_study(directory, **create_config(20))
        seconds = []
        for size in (small, 10 * small):
            start_time = time.process_time()
            simulate_study(directory, **create_config(size))
            seconds.append(time.process_time() - start_time)
        label = f"Planning, {label}: {10 * small:,}, {seconds[1]:.1f} s, over {small:,}"
        print_row(label, seconds[1] / seconds[0], "×", maximum=11)


def main(names: list[str]) -> None:
    with tempfile.TemporaryDirectory() as temp_directory:
        directory = Path(temp_directory)
        if "simulated" in names:
            measure_simulated_idle(directory)
        if "planning" in names:
            measure_planning(directory)
        if "idle" in names:
            measure_sleeping_runs(directory, budget=96)


if __name__ == "__main__":
    main(sys.argv[1:] or ["simulated", "planning", "idle"])
