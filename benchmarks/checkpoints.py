"""The cost of checkpoints that hold a replay buffer: python -m benchmarks.checkpoints [SIZE].

DQN fills a buffer of SIZE transitions (default: a million), each with Humanoid's 348 observations.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import psutil

from benchmarks.measuring import BARE, RLSWEEP, print_row
from ray_experiments import load
from ray_experiments.execution.trial_runner import CHECKPOINT_SECONDS, FREE_CHECKPOINT_SECONDS

OBSERVATION_SIZE = 348
POLL_SECONDS = 0.02
ENV_SOURCE = f"""
import gymnasium, numpy as np

class Wide(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-1, 1, ({OBSERVATION_SIZE},), np.float32)
    action_space = gymnasium.spaces.Discrete(2)
    table = np.random.default_rng(0).uniform(-1, 1, (1000, {OBSERVATION_SIZE})).astype(np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.index, self.step_count = int(self.np_random.integers(1000)), 0
        return self.table[self.index], {{}}

    def step(self, action):
        reward = float(self.table[self.index, int(action)])
        self.index, self.step_count = (7 * self.index + int(action)) % 1000, self.step_count + 1
        return self.table[self.index], reward, self.step_count == 200, False, {{}}

gymnasium.register("Wide-v0", Wide, disable_env_checker=True)
"""


class CheckpointCost(NamedTuple):
    checkpoint_gigabytes: float
    driver_gigabytes: float


def create_study(buffer_size: int, learning_rates: list[float]) -> dict[str, Any]:
    parameters = {"buffer_size": buffer_size, "train_frequency": 64, "size": 16}
    return {
        "env": "wide:Wide-v0",
        "total_steps": buffer_size * 6 // 5,
        "rerun": False,
        "algorithms": {"DQN": parameters | {"learning_rate": learning_rates}},
    }


def run_study(
    study: dict[str, Any], out: Path, engine: str, should_kill: Callable[[], bool] = lambda: False
) -> tuple[float, float]:
    """Return the driver's peak resident gigabytes, and the longest write of a checkpoint."""
    (out.parent / "wide.py").write_text(ENV_SOURCE)
    (path := out.with_suffix(".yaml")).write_text(json.dumps(study))
    argv = [*RLSWEEP, "run", str(path), "--out", str(out), "--engine", engine, "--cpus", "2", *BARE]
    driver = psutil.Popen(argv, stdout=subprocess.DEVNULL)
    peak_bytes, write_seconds, start_times = 0, 0.0, dict[Path, float]()
    while driver.poll() is None:
        with suppress(psutil.Error):
            peak_bytes = max(peak_bytes, driver.memory_info().rss)
        now = time.monotonic()
        start_times = {path: start_times.get(path, now) for path in out.glob("progress/.*")}
        write_seconds = max(write_seconds, now - min(start_times.values(), default=now))
        if should_kill():
            driver.kill()
            driver.wait()
            break
        time.sleep(POLL_SECONDS)
    else:
        assert driver.returncode == 0
    return peak_bytes / 1e9, write_seconds


def read_seconds(out: Path) -> tuple[float, float]:
    """Return the seconds that a study's runs spent on training, and on all else."""
    training_seconds = load(out).curves().groupby("instance")["Time"].max().sum()
    return training_seconds, pd.read_parquet(out / "scores")["seconds"].sum() - training_seconds


def measure_engine(directory: Path, buffer_size: int, engine: str) -> CheckpointCost:
    """Run two instances whole. Then race them, and kill the driver once both are paused."""
    study = create_study(buffer_size, [1e-4, 1e-3])
    whole, raced = directory / f"whole-{engine}", directory / f"raced-{engine}"
    run_study(study, whole, engine)
    curves = load(whole).curves()
    short = directory / f"short-{engine}"
    run_study(create_study(1000, [1e-4, 1e-3]), short, engine)
    (training_seconds, other_seconds), (_, start_seconds) = map(read_seconds, (whole, short))
    overhead = (other_seconds - start_seconds) / (training_seconds + other_seconds)
    print_row(f"{engine}: training, for each run", training_seconds / 2, "s")
    print_row("  time on checkpoints and reports", 100 * overhead, "%", maximum=5)

    def count_paused_runs() -> int:
        return sum(len(pd.read_parquet(path)) for path in raced.glob("paused/*/scores/[!.]*"))

    study |= {"race": {"steps": [buffer_size, study["total_steps"]]}}
    pause_peak, write_seconds = run_study(study, raced, engine, lambda: count_paused_runs() == 2)
    gigabytes = max(path.stat().st_size for path in raced.glob("progress/*.npz")) / 1e9
    start_times = set(load(raced, all=True).curves().groupby("instance")["Time"].min())
    resume_peak, _ = run_study(study, raced, engine)
    results = load(raced)
    resumed = results.curves(results.best).drop(columns="status")
    assert resumed["Time"].min() in start_times  # A run that started over would have another.
    expected = curves.loc[resumed.index[:1]].drop(columns="Time")
    pd.testing.assert_frame_equal(resumed.drop(columns="Time"), expected, check_exact=True)

    print_row(f"  writing a checkpoint of {gigabytes:.2f} GB", write_seconds, "s")
    interval = CHECKPOINT_SECONDS * max(1, write_seconds / FREE_CHECKPOINT_SECONDS)
    print_row("  the interval between checkpoints that follows from it", interval, "s")
    peak = max(pause_peak, resume_peak)
    if engine == "inline":  # The driver is the worker, so it holds the buffer.
        print_row("  the driver's peak memory beyond the buffer", peak - gigabytes, "GB", maximum=1)
    else:
        print_row("  the driver's peak memory, with two runs at once", peak, "GB", maximum=1)
    return CheckpointCost(gigabytes, peak)


if __name__ == "__main__":
    for engine_name in ("ray", "inline"):
        with tempfile.TemporaryDirectory() as temp_directory:
            measure_engine(Path(temp_directory), int([*sys.argv, 10**6][1]), engine_name)
