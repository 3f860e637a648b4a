"""What rlsweep adds to users' own code: python -m benchmarks.own_code [SECTION...]

Each program is timed from start to exit, at full size and with a few runs. The difference is its
time beyond fixed start-up. rlsweep runs with figures and an offline W&B record.
"""

import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.measuring import RLSWEEP, Cost, measure_command, print_row

CORES = len(os.sched_getaffinity(0))
INSTANCES = 10

WORK = '''
import time
import numpy as np

def compute(seconds):
    """Keeps a core busy for this much of its own time."""
    end = time.process_time() + seconds
    while time.process_time() < end:
        sum(range(200))

def quick(run, *, x):
    compute(0.01)
    return x + run.rng.random()

def rows(run, *, x, count):
    for step in range(count):
        yield {"step": step, "return": x + step % 7}

def bare(seed):
    compute(0.01)
    return np.random.default_rng(seed).random()
'''
POOL = """
import multiprocessing, sys, work
with multiprocessing.Pool(int(sys.argv[2])) as pool:
    pool.map(work.bare, range(int(sys.argv[1])))
"""
TUNER = """
import os, sys
os.environ["TUNE_DISABLE_AUTO_CALLBACK_LOGGERS"] = "1"
import ray_experiments as rx

with rx.local_ray(cpus=int(sys.argv[2])):
    from ray import cloudpickle, tune
    import work

    cloudpickle.register_pickle_by_value(work)
    results = tune.Tuner(
        lambda config: {"score": work.bare(config["seed"])},
        param_space={"seed": tune.grid_search(range(int(sys.argv[1])))},
        tune_config=tune.TuneConfig(reuse_actors=True),
        run_config=tune.RunConfig(storage_path=os.path.abspath("tuner"), verbose=0),
    ).fit()
assert not results.errors
"""
SCRIPT = """
import json, sys, time
while time.process_time() < 0.2:
    sum(range(200))
print(json.dumps({"return": int(sys.argv[1]) % 10}))
"""


def measure_study(directory: Path, runs: int, code: dict[str, object], **parameters: int) -> Cost:
    """A study of `runs` runs in all, with no reruns."""
    grid = {"x": list(range(INSTANCES))} | parameters
    study = code | {"runs": runs // INSTANCES, "rerun": False, "algorithms": {"Own": grid}}
    (directory / "study.json").write_text(json.dumps(study))
    flags = ["--out", f"results-{time.time_ns()}", "--cpus", str(CORES), "--wandb", "offline"]
    return measure_command([*RLSWEEP, "run", "study.json", *flags], directory)


def measure_function(directory: Path, runs: int, name: str = "quick", **parameters: int) -> Cost:
    return measure_study(directory, runs, {"functions": {"Own": f"work.py:{name}"}}, **parameters)


def measure_program(directory: Path, source: str, runs: int) -> Cost:
    return measure_command([sys.executable, "-c", source, str(runs), str(CORES)], directory)


def measure_added_seconds(name: str, time_runs: Callable[[int], Cost], runs: int) -> float:
    """The seconds that `runs` runs add."""
    few, all_runs = time_runs(INSTANCES).seconds, time_runs(runs).seconds
    print_row(f"  {name}: {runs:,} runs, where {INSTANCES} take {few:.1f} s", all_runs, "s")
    return (all_runs - few) * runs / (runs - INSTANCES)


def compare_with_pool(directory: Path) -> None:
    ours = measure_added_seconds("rlsweep", lambda runs: measure_function(directory, runs), 5000)
    theirs = measure_added_seconds(
        "Pool", lambda runs: measure_program(directory, POOL, runs), 5000
    )
    print_row("5,000 runs of a 10 ms function, over a bare Pool", ours / theirs, "×", maximum=1.25)


def compare_with_tuner(directory: Path, runs: int = 5000) -> None:
    ours = measure_added_seconds("rlsweep", lambda runs: measure_function(directory, runs), runs)
    theirs = measure_added_seconds(
        "Tuner", lambda runs: measure_program(directory, TUNER, runs), runs
    )
    print_row(
        f"{runs:,} such runs: a Tuner with reused actors, over rlsweep",
        theirs / ours,
        "×",
        minimum=3,
    )


def compare_with_xargs(directory: Path) -> None:
    def measure_xargs(runs: int) -> Cost:
        line = f"seq {runs} | xargs -P {CORES} -n 1 {sys.executable} script.py"
        return measure_command(["sh", "-c", line], directory)

    code: dict[str, object] = {"commands": {"Own": "python script.py {seed} {x}"}}
    ours = measure_added_seconds("rlsweep", lambda runs: measure_study(directory, runs, code), 200)
    theirs = measure_added_seconds("xargs", measure_xargs, 200)
    print_row("200 runs of a 0.2 s script, over xargs -P", ours / theirs, "×", maximum=1.1)


def scale_runs(directory: Path) -> None:
    """The function does next to nothing, so that only rlsweep's own growth shows."""
    costs = [measure_function(directory, runs, "rows", count=10) for runs in (5000, 50_000)]
    _print_growth("runs (5,000 to 50,000)", *costs)


def scale_rows(directory: Path) -> None:
    costs = [
        measure_function(directory, INSTANCES, "rows", count=count) for count in (10**5, 10**6)
    ]
    _print_growth("rows (100,000 to 1,000,000 a run)", *costs)


def _print_growth(label: str, small: Cost, large: Cost) -> None:
    times = f"{small.seconds:.1f} s to {large.seconds:.1f} s"
    print_row(f"Ten times the {label}: {times}", large.seconds / small.seconds, "×", maximum=11)
    print_row("  the driver's memory", large.driver_gigabytes, "GB", maximum=2)


SECTIONS: dict[str, Callable[[Path], None]] = {
    "pool": compare_with_pool,
    "tuner": compare_with_tuner,
    "script": compare_with_xargs,
    "more_runs": scale_runs,
    "more_rows": scale_rows,
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(SECTIONS):
        sys.exit(f"No section {', '.join(unknown)}. There are: {', '.join(SECTIONS)}")
    with tempfile.TemporaryDirectory() as temp_directory:
        Path(temp_directory, "work.py").write_text(WORK)
        Path(temp_directory, "script.py").write_text(SCRIPT)
        for chosen in sys.argv[1:] or SECTIONS:
            SECTIONS[chosen](Path(temp_directory))
