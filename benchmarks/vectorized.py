"""What rlsweep adds to a vectorized JAX function: python -m benchmarks.vectorized [RUNS [STEPS]]

The function is examples/own_code/jax_cliff.py, which needs `jax`. Each program is timed from start
to exit, at full size and with one batch. The difference is its time beyond start-up and compiling.
"""

import json
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.measuring import BARE, RLSWEEP, measure_command, print_row

EXAMPLE = Path(__file__).parents[1] / "examples" / "own_code" / "jax_cliff.py"
BATCH_SIZE, RUNS_PER_INSTANCE = 500, 10
ALONE = f"""
import sys, types
import numpy as np
from jax_cliff import q_learning

run_count, total_steps = map(int, sys.argv[1:])
results = []
for seeds in np.arange(run_count).reshape(-1, {BATCH_SIZE}):
    run = types.SimpleNamespace(seeds=seeds, total_steps=total_steps)
    rows = q_learning(run, alpha=(seeds + 1) / run_count, epsilon=np.full(len(seeds), 0.1))
    results.append(np.asarray(rows["reward"]))
"""


def measure_alone(directory: Path, run_count: int, total_steps: int) -> float:
    argv = [sys.executable, "-c", ALONE, str(run_count), str(total_steps)]
    return measure_command(argv, directory).seconds


def measure_study(directory: Path, run_count: int, total_steps: int, *flags: str) -> float:
    instance_count = run_count // RUNS_PER_INSTANCE
    entry = {"vectorize": ["alpha", "epsilon"], "batch_size": BATCH_SIZE}
    study = {
        "total_steps": total_steps,
        "runs": RUNS_PER_INSTANCE,
        "rerun": False,
        "score": "reward",
        "functions": {"Q": {"run": "jax_cliff.py:q_learning"} | entry},
        "algorithms": {"Q": {"alpha": [(i + 1) / instance_count for i in range(instance_count)]}},
    }
    (directory / "study.json").write_text(json.dumps(study))
    argv = [*RLSWEEP, "run", "study.json", "--out", f"results-{time.time_ns()}", *BARE, *flags]
    return measure_command(argv, directory).seconds


def measure_added_seconds(name: str, measure: Callable[[int], float], run_count: int) -> float:
    one_batch, all_batches = measure(BATCH_SIZE), measure(run_count)
    print_row(
        f"  {name}: {run_count:,} runs, where one batch takes {one_batch:.1f} s", all_batches, "s"
    )
    return all_batches - one_batch


def main(run_count: int = 20_000, total_steps: int = 10_000) -> None:
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        shutil.copy(EXAMPLE, directory)
        alone = measure_added_seconds(
            "alone", lambda count: measure_alone(directory, count, total_steps), run_count
        )
        for engine in ("inline", "ray"):
            ours = measure_added_seconds(
                engine,
                lambda count, engine=engine: measure_study(
                    directory, count, total_steps, "--engine", engine
                ),
                run_count,
            )
            label = f"{run_count:,} runs of 200 rows on the {engine} engine, over JAX alone"
            print_row(label, ours / alone, "×", maximum=1.2)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
