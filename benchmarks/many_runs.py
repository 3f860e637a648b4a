"""python -m benchmarks.many_runs [RUNS [STUDY...]]: what very many logged runs cost the driver.

The runs take no time to compute. They come from a vectorized NumPy function, or from a stand-in
for the worker of `device: cuda`. Each command is timed from start to exit.

Without STUDY, each study is run once. A named one is also run on Ray, and read by each command.
In a name, the number is the runs per instance. RUNS must be a multiple of 200.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.many_runs_workers import BATCH_SIZE
from benchmarks.measuring import BARE, measure_command, print_row

ROW_COUNT = 200
MAX_SECONDS, MAX_GIGABYTES = 15, 2
RLSWEEP = [sys.executable, "-m", "benchmarks.many_runs_workers"]
FUNCTION = """
import numpy as np

def train(run, *, alpha=0.1, gamma=0.9, row_count=200):
    share = np.arange(1, row_count + 1) / row_count
    phase = run.seeds % 1000 + 1e4 * alpha + 1e3 * gamma
    noise = np.sin(np.outer(phase, 1e3 * share))
    returns = np.outer(gamma - np.log10(alpha / 0.01) ** 2 / 5, share) + 0.1 * noise
    rows = {"step": np.rint(share * run.total_steps), "return": returns, "loss": noise**2}
    for columns in np.split(np.arange(row_count), 10):
        yield {name: values[..., columns] for name, values in rows.items()}
"""


def build_grid(instance_count: int, first_name: str, second_name: str) -> dict[str, list[float]]:
    return {
        first_name: np.geomspace(1e-4, 1, instance_count // 20).tolist(),
        second_name: np.linspace(0.8, 0.99, 20).tolist(),
    }


def build_studies(run_count: int, row_count: int = ROW_COUNT) -> dict[str, dict[str, Any]]:
    entry = {"run": "agent.py:train", "vectorize": ["alpha", "gamma"]}
    function = {"total_steps": 100_000, "score": "return", "functions": {"A": entry}}
    gpu = {"env": "CartPole-v1", "device": "cuda", "total_steps": BATCH_SIZE * row_count}
    function_space = {"alpha": {"log_uniform": [1e-4, 1]}, "gamma": {"uniform": [0.8, 0.99]}}
    race = {"race": {"steps": [10_000, 30_000]}}
    search = {"search": {"method": "random", "samples": run_count}}

    def build_function_study(runs: int, space: dict[str, Any], **config: Any) -> dict[str, Any]:
        algorithms = {"A": space | {"row_count": row_count}}
        return function | config | {"runs": runs, "algorithms": algorithms}

    def build_gpu_study(runs: int) -> dict[str, Any]:
        grid = build_grid(run_count // runs, "learning_rate", "discount")
        return gpu | {"runs": runs, "algorithms": {"PPO": grid | {"batch_size": BATCH_SIZE}}}

    return {
        "grid10": build_function_study(10, build_grid(run_count // 10, "alpha", "gamma")),
        "grid1": build_function_study(1, build_grid(run_count, "alpha", "gamma")),
        "search": build_function_study(1, function_space, **search),
        "rungs": build_function_study(1, build_grid(run_count, "alpha", "gamma"), **race),
        "gpu10": build_gpu_study(10),
        "gpu1": build_gpu_study(1),
        "gpurungs": build_gpu_study(1) | race,
    }


def measure_study(name: str, study: dict[str, Any], directory: Path, is_brief: bool) -> None:
    """Print the cost of the study and, unless `is_brief`, of each command that reads it."""

    def measure(label: str, argv: list[str], has_target: bool = False) -> None:
        cost = measure_command(argv, directory, PYTHONPATH=str(Path(__file__).parents[1]))
        print_row(f"  {label}", cost.seconds, "s", maximum=MAX_SECONDS if has_target else None)
        if cost.all_gigabytes:  # A short command may end before the first sample.
            maximum = MAX_GIGABYTES if has_target else None
            print_row("    memory of all its processes", cost.all_gigabytes, "GB", maximum=maximum)

    print(name, flush=True)
    (directory / "agent.py").write_text(FUNCTION)
    (directory / "study.json").write_text(json.dumps(study))
    run = [*RLSWEEP, "run", "study.json", "--out"]
    measure("run, with figures, report and W&B", [*run, "inline", "--engine", "inline"], True)
    print_row("    report.html", (directory / "inline/report.html").stat().st_size / 1e6, "MB")
    if is_brief:
        return
    measure("the same on Ray", [*run, "ray", "--engine", "ray"], True)
    measure(f"on Ray, with {' '.join(BARE)}", [*run, "bare", "--engine", "ray", *BARE], True)
    measure("run again, with nothing to do", [*run, "inline"])
    for command in ("show", "export --runs", "export --curves", "report"):
        measure(command, [*RLSWEEP, *command.split(), "inline"])
    program = "import ray_experiments as rx; rx.load('inline').instances"
    measure("rx.load(...).instances", [sys.executable, "-c", program])
    score = "MaxReturn" if "device" in study else "loss"
    measure(
        "run with another score", [*run, "inline", "--engine", "inline", f"--set=score={score}"]
    )


def main(run_count: int, names: list[str]) -> None:
    studies = build_studies(run_count)
    if unknown := set(names) - set(studies):
        sys.exit(f"No study {', '.join(unknown)}. There are: {', '.join(studies)}")
    for name in names or studies:
        with tempfile.TemporaryDirectory() as directory:
            label = f"{name}: {run_count:,} runs of {ROW_COUNT} rows"
            measure_study(label, studies[name], Path(directory), is_brief=not names)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 20_000, sys.argv[2:])
