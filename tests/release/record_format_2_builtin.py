"""Writes data_format_2_builtin/. Run it with release 0.2, commit ebfc584.

The data shows what that release stored and computed, so later code must never write it again.
Usage: python record_format_2_builtin.py WORK, where WORK is a new directory whose path may appear
in the data.
"""

import os
import shutil
import signal
import sys
import time
from contextlib import redirect_stdout, suppress
from pathlib import Path
from unittest import mock

import ray_experiments as rx
from ray_experiments.cli import parser
from ray_experiments.execution import trial_runner
from ray_experiments.kinds.ppo.worker import PPOWorker

DATA = Path(__file__).resolve().parent / "data_format_2_builtin"
OPTIONS = {"wandb": "off", "figures": False, "engine": "inline"}
EXPORT_FLAGS = {
    "own_rule": ["", "--runs", "--runs --fresh", "--curves", "--weights"],
    "pg": ["", "--runs", "--runs --fresh", "--curves", "--curves --fresh"],
    "ppo": ["", "--runs", "--curves"],
    "lander": ["", "--runs", "--curves"],
    "own_environment": ["", "--runs", "--curves"],
}


def write_export(directory, flags, path):
    path.parent.mkdir(exist_ok=True)
    with path.open("w") as file, redirect_stdout(file):
        assert parser.carry_out(["export", directory, *flags.split()]) == 0


def store_interrupted_run(name):
    """Run a study slowly, and send SIGINT once it has stored a checkpoint."""
    iterate = PPOWorker.iterate

    def iterate_slowly(worker):
        if any(Path("stored", name, "progress").glob("[!.]*.npz")):
            signal.raise_signal(signal.SIGINT)
        time.sleep(1)
        return iterate(worker)

    with (
        mock.patch.object(PPOWorker, "iterate", iterate_slowly),
        mock.patch.object(trial_runner, "CHECKPOINT_SECONDS", 2.5),
        suppress(KeyboardInterrupt),
    ):
        rx.run(f"{name}.yaml", f"stored/{name}", **OPTIONS)


def main(work_directory):
    shutil.copytree(DATA / "studies", work_directory)
    os.chdir(work_directory)
    sys.argv = ["rlsweep"]
    for name, flag_sets in EXPORT_FLAGS.items():
        rx.run(f"{name}.yaml", f"stored/{name}", **OPTIONS)
        for flags in flag_sets:
            stem = ".".join([name, *flags.replace("--", "").split()])
            write_export(f"stored/{name}", flags, DATA / "exports" / f"{stem}.csv")
    rx.run("unfinished_ppo.yaml", "uninterrupted", **OPTIONS)
    write_export("uninterrupted", "--curves", DATA / "uninterrupted.csv")
    store_interrupted_run("unfinished_ppo")
    store_interrupted_run("unfinished_normalized_ppo")
    shutil.copytree("stored", DATA / "stored", ignore=shutil.ignore_patterns("*.lock"))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
