"""The same studies through the command, Python and a plain Tuner, small and large.

Each is timed from start to exit, without figures, W&B or reruns, since a Tuner has none.
"""

import json
import sys
import tempfile
from pathlib import Path

from benchmarks.measuring import BARE, RLSWEEP, measure_command, print_row

AGENT = """
import json, sys
import numpy as np

def bandit(run, *, epsilon):
    yield from pulls(run.rng, epsilon)

def pulls(rng, epsilon):
    means, totals, counts = rng.normal(size=7), np.zeros(7), np.ones(7)
    for _ in range(20_000):
        arm = rng.integers(7) if rng.random() < epsilon else (totals / counts).argmax()
        totals[arm] += rng.normal(means[arm])
        counts[arm] += 1
        yield {"return": means[arm]}

if __name__ == "__main__":
    for row in pulls(np.random.default_rng(int(sys.argv[1])), float(sys.argv[2])):
        print(json.dumps(row))
"""
FROM_PYTHON = """
import ray_experiments as rx
rx.run("study.json", "python", wandb="off", figures=False)
"""
PLAIN_TUNER = """
import os, sys
import ray_experiments as rx
with rx.local_ray():
    from ray import tune
    trials = tune.Tuner(
        getattr(rx, sys.argv[1]),
        param_space=rx.param_space("study.json"),
        tune_config=tune.TuneConfig(reuse_actors=True),
        run_config=tune.RunConfig(storage_path=os.getcwd(), verbose=0),
    ).fit()
assert not trials.errors
"""
EPSILONS = {"Bandit": {"epsilon": [0.02, 0.2]}}
PPO = {"PPO": {"batch_size": 1500, "n_envs": 6, "size": 48, "epochs": 3, "clip": [0.1, 0.3]}}
# Each study, with its trainable. A Tuner has no races and takes one task.
STUDIES = {
    "PPO on Acrobot": (
        {"env": "Acrobot-v1", "total_steps": 60_000, "algorithms": PPO},
        "PPOTrainable",
    ),
    "PPO on FrozenLake": (
        {"env": "FrozenLake-v1", "total_steps": 9_000, "algorithms": PPO},
        "PPOTrainable",
    ),
    "A function": (
        {"functions": {"Bandit": "agent.py:bandit"}, "algorithms": EPSILONS},
        "FunctionTrainable",
    ),
    "A script": (
        {"commands": {"Bandit": "python agent.py {seed} {epsilon}"}, "algorithms": EPSILONS},
        "FunctionTrainable",
    ),
    "A race of PPO on two tasks": (
        {
            "env": ["Acrobot-v1", "MountainCarContinuous-v0"],
            "total_steps": 60_000,
            "race": True,
            "algorithms": PPO,
        },
        None,
    ),
}
SMALL_AND_LARGE = (2, 80)  # runs of each instance


def measure_study(study: dict, trainable: str | None) -> dict[str, float]:
    programs = {
        "the command": [*RLSWEEP, "run", "study.json", *BARE],
        "Python": [sys.executable, "-c", FROM_PYTHON],
    }
    if trainable:
        programs["a plain Tuner"] = [sys.executable, "-c", PLAIN_TUNER, trainable]
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "agent.py").write_text(AGENT)
        Path(directory, "study.json").write_text(json.dumps(study | {"rerun": False}))
        return {name: measure_command(words, directory).seconds for name, words in programs.items()}


def main() -> None:
    for study, _ in STUDIES.values():  # so that compiling is not timed
        measure_study(study | {"runs": 1}, None)
    for name, (study, trainable) in STUDIES.items():
        for runs in SMALL_AND_LARGE:
            for interface, seconds in measure_study(study | {"runs": runs}, trainable).items():
                print_row(f"{name}, {runs} runs each, through {interface}", seconds, "s")


if __name__ == "__main__":
    main()
