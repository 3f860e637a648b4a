"""The time of `rlsweep status` on a running study: python -m benchmarks.status [RUNS].

The study has RUNS runs (default: 50,000) of a function, and 90% of them are stored beforehand.
"""

import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.measuring import BARE, RLSWEEP, print_row
from ray_experiments import load, run
from ray_experiments.core.setting import Instance
from ray_experiments.core.work import Outcome, RunBatch
from ray_experiments.storage.parts import FinishedBatch
from ray_experiments.storage.status_file import RUNNING, read_status
from ray_experiments.storage.store import Store

RUNS_PER_INSTANCE, SAMPLE_COUNT = 10, 10
SOURCE = """
import time

def train(run, *, level=0):
    for step in range(1, 11):
        time.sleep(0.1)
        yield {"step": step, "return": level + step}
"""


def store_results(study_path: Path, out: Path, instance_count: int) -> None:
    """Run one instance, and store copies of its runs as those of 90% of the instances."""
    first = run(study_path, out, ["level=0", "runs=1"], engine="inline", wandb="off", figures=False)
    (setting, _), store = next(iter(first.planned.values())), Store(out)
    (stored,) = first.read_run_ranges(list(first.planned))
    arrays = {name: array[None] for name, array in stored.arrays.items()}
    outcome = Outcome(*first.scores(), arrays)
    instances = [
        Instance.from_parameters(setting, {"level": level})
        for level in range(1, instance_count * 9 // 10)
    ]
    with store.hold_lock():
        for group in itertools.batched(instances, 50, strict=False):
            pairs = itertools.product(group, range(RUNS_PER_INSTANCE))
            run_batches = (
                RunBatch(setting, [item], range(index, index + 1)) for item, index in pairs
            )
            store.add([FinishedBatch(run_batch, outcome, 1.0) for run_batch in run_batches])


def measure_status(out: Path) -> tuple[float, str]:
    start_time = time.perf_counter()
    output = subprocess.check_output([*RLSWEEP, "status", str(out)], text=True)
    return time.perf_counter() - start_time, output


def measure_engine(study_path: Path, out: Path, engine: str) -> None:
    argv = [*RLSWEEP, "run", str(study_path), "--out", str(out), "--engine", engine, *BARE]
    with subprocess.Popen(argv, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as driver:
        try:
            while not ((status := read_status(out)) and status.run_counts.get(RUNNING)):
                assert driver.poll() is None
                time.sleep(0.2)
            seconds, outputs = zip(*(measure_status(out) for _ in range(SAMPLE_COUNT)), strict=True)
        finally:
            driver.terminate()
    assert all(output.startswith("status: running") for output in outputs)
    print_row(f"{engine}: status while running, median", statistics.median(seconds), "s")
    print_row("  the slowest", max(seconds), "s", maximum=1)


def measure_study(directory: Path, run_count: int) -> None:
    instance_count, out = run_count // RUNS_PER_INSTANCE, directory / "out"
    study = {"name": "status", "runs": RUNS_PER_INSTANCE, "functions": {"F": "train.py:train"}}
    study["algorithms"] = {"F": {"level": list(range(instance_count))}}
    (directory / "train.py").write_text(SOURCE)
    (study_path := directory / "study.yaml").write_text(json.dumps(study))
    store_results(study_path, out, instance_count)
    for engine in ("inline", "ray"):
        measure_engine(study_path, out, engine)
    seconds, output = measure_status(out)
    assert f"{len(load(out).runs):,} finished, 0 running" in output
    print_row(f"status of {run_count:,} runs, with no driver", seconds, "s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temp_directory:
        measure_study(Path(temp_directory), int([*sys.argv, 50_000][1]))
