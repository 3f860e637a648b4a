"""Writes the data of the tests in this folder. Run it with the first release, commit 23f79aa.

The data shows what that release stored and computed, so later code must never write it again.
Usage: python record.py WORK, where WORK is a new folder whose path may appear in the data.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import ray_experiments as rx
from ray_experiments import cli
from ray_experiments.runner import plans_of

DATA = Path(__file__).resolve().parent / "data"
QUIET = {"wandb": "off", "figures": False}
TD_EXPORTS = ["", "--runs", "--runs --fresh", "--curves", "--weights", "--values"]
PG_EXPORTS = ["", "--runs", "--curves"]
EXPORTS = {
    "own_rule": [*TD_EXPORTS, "--curves --fresh"],
    "search": ["", "--runs", "--runs --fresh", "--weights"],
    "cartpole": PG_EXPORTS,
    "rllib": PG_EXPORTS,
    "own_environment": PG_EXPORTS,
}

RULES = ["TD", "GTD", "GTD2", "TDRC", "PGTD2", "HTD", "ETD", "ETDLB", "TB", "Vtrace", "ABTD"]
TD_GRID = {
    "algorithms": RULES,
    "override": {"alpha": 0.01, "lmbda": 0.5, "zeta": 0.7, "eta": 2, "beta": 0.4},
    "runs": 2,
    "steps": 1000,
    "rerun": False,
}
SMALL = {"batch_size": 300, "n_layers": 1, "size": 8, "learning_rate": 0.02, "discount": 0.97}
GAE = {"reward_to_go": True, "nn_baseline": True, "gae_lambda": 0.9}
CLIPPING = {"gradient_steps": 4, "clip": 0.1}


def pg_study(env, **parameters):
    return {"env": env, "iterations": 4, "algorithms": {"PG": SMALL | parameters}}


GOLDEN = {
    "collision": {"task": "collision"} | TD_GRID,
    "four_rooms": {"task": "four_rooms"} | TD_GRID,
    "discrete": pg_study("CartPole-v1"),
    "gae": pg_study("CartPole-v1", ep_len=25, **GAE),
    "clipping": pg_study("CartPole-v0", **CLIPPING),
    "lander": pg_study("rlsweep/CourseLander-v0", reward_to_go=True),
    "inverted_pendulum": pg_study("InvertedPendulum-v4", **GAE, **CLIPPING),
    "half_cheetah": pg_study("HalfCheetah-v4", ep_len=30, nn_baseline=True),
    "hopper": pg_study("Hopper-v4", ep_len=30),
}
BUILT_IN = [
    *("collision", "four_rooms", "high_variance_four_rooms", "baird", "boyan", "random_walk"),
    *("cartpole", "gae", "half-cheetah", "inverted-pendulum", "lunar-lander", "multi-step"),
]


def write_json(name, content):
    (DATA / name).write_text(json.dumps(content, indent=1) + "\n")


def interrupt_second_run():
    """Presses Ctrl-C when the second run has stored progress past its middle."""
    command = [sys.executable, "-m", "ray_experiments", "run", "own_environment.yaml"]
    command += ["--out", "stored/own_environment", "--cpus", "1", "--wandb", "off", "--no-figures"]
    process = subprocess.Popen(command)
    while process.poll() is None:
        time.sleep(0.05)
        saved = list(Path("stored/own_environment/progress").glob("[!.]*_1.npz"))
        if saved and np.load(saved[0])["share"] > 0.3:
            process.send_signal(signal.SIGINT)
            break
    assert process.wait() == 130


def export(folder, flags, path):
    with path.open("w") as file:
        console, sys.stdout = sys.stdout, file
        assert cli.command(["export", str(folder), *flags.split()]) == 0
        sys.stdout = console


def policies(name):
    results = rx.load(f"stored/{name}")
    size = 1 if name == "own_environment" else 4
    observations = np.random.default_rng(0).normal(size=(24, size)).round(2)
    recorded = {}
    for key in results.instances.index:
        policy = results.policy([key])
        rng = np.random.default_rng(0)
        recorded[key] = {
            "likeliest": "".join(str(int(policy(each))) for each in observations),
            "sampled": "".join(str(int(policy(each, rng))) for each in observations),
        }
    return {"observations": observations.tolist(), "actions": recorded}


def golden(name, study):
    results = rx.run(study, f"golden/{name}", **QUIET)
    runs = results.runs.reset_index()
    recorded = {"study": study} | runs[["instance", "auc", "final"]].to_dict("list")
    if "env" in study:
        recorded["returns"] = results.curves()["AverageReturn"].tolist()
    return recorded


def pinned_keys(name):
    [plan] = plans_of(name)
    pinned = {}
    for sweep in plan.sweeps:
        first = sweep.instances()[0]
        pinned[sweep.setting.algorithm] = [sweep.setting.key, first.key, first.parameters]
    return pinned


def main(work):
    shutil.copytree(DATA / "studies", work)
    os.chdir(work)
    sys.argv = ["rlsweep"]
    write_json("keys.json", {name: pinned_keys(name) for name in BUILT_IN})
    interrupt_second_run()
    with rx.local_ray(cpus=2):
        for name in ("own_rule", "search", "cartpole", "rllib"):
            rx.run(f"{name}.yaml", f"stored/{name}", **QUIET)
        rx.run("own_environment.yaml", "uninterrupted", **QUIET)
        write_json("golden.json", {name: golden(name, study) for name, study in GOLDEN.items()})

    (DATA / "exports").mkdir(exist_ok=True)
    for name, forms in EXPORTS.items():
        for flags in forms:
            stem = ".".join([name, *flags.replace("--", "").split()])
            export(f"stored/{name}", flags, DATA / "exports" / f"{stem}.csv")
    export("uninterrupted", "--curves", DATA / "uninterrupted.csv")
    with_policies = ("cartpole", "rllib", "own_environment")
    write_json("policies.json", {name: policies(name) for name in with_policies})
    shutil.copytree("stored", DATA / "stored", ignore=shutil.ignore_patterns(".lock"))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
