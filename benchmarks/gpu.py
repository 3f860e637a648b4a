"""python -m benchmarks.gpu [ROW...]: PPO on one GPU, rlsweep against rejax.

It needs only torch, Triton, NumPy and rejax. Every measurement has its own process. All compile
first, and then each has the GPU alone. It exits with 1 if a target or the learning check fails.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Row(NamedTuple):
    """A workload. Each library is timed at each of `run_counts`, and its best rate counts."""

    run_counts: tuple[int, ...]
    steps_per_run: int
    target_ratio: float | None = None
    env_id: str = "CartPole-v1"
    n_envs: int = 4
    steps_per_env: int = 128
    minibatch_size: int = 128
    epochs: int = 4
    n_layers: int = 2
    size: int = 64


ROWS = {
    "thousands": Row((4096, 16_384), 10_240, 3),
    "hundreds": Row((256,), 102_400, 4),
    "long": Row((4096,), 10_240, 2.5, n_envs=8, steps_per_env=256, minibatch_size=64, epochs=10),
    "width-100": Row((4096,), 10_240, size=100),
    "three-layers": Row((4096,), 5120, n_layers=3, size=128),
    "Pendulum": Row((4096,), 10_240, env_id="Pendulum-v1"),
    "Acrobot": Row((4096,), 10_240, env_id="Acrobot-v1"),
}
LEARNING_ROW = "hundreds"
MIN_RETURN_RATIO = 0.9  # of rlsweep's final return to rejax's
REPEATS = 2
# XLA can put loops into CUDA graphs, which may help when launches dominate.
LIBRARIES = {
    "rlsweep": {},
    "rejax": {},
    "rejax-graphs": {"XLA_FLAGS": "--xla_gpu_enable_command_buffer=+WHILE,+CONDITIONAL"},
}

type Train = Callable[[], Callable[[], float]]
"""Initialises and trains all runs. Returns a function that computes their mean final return."""


def prepare_rlsweep(row: Row, run_count: int) -> Train:
    from ray_experiments.algos.gpu.learner import BatchLearner

    # These are rejax's defaults. It halves its value loss, and always clips it.
    instance = row._asdict() | {
        "batch_size": row.n_envs * row.steps_per_env,
        "learning_rate": 0.0003,
        "critic_learning_rate": None,
        "anneal": False,
        "discount": 0.99,
        "gae_lambda": 0.95,
        "clip": 0.2,
        "clip_value": True,
        "entropy": 0.01,
        "value_coef": 0.25,
        "max_grad_norm": math.inf,
        "activation": "tanh",
        "log_std": 0.0,
        "normalize_advantages": True,
        "normalize_observations": False,
        "normalize_rewards": False,
        "ep_len": None,
        "layer_norm": False,
        "adam_epsilon": 1e-8,
        "target_kl": None,
    }

    def train(run_count: int = run_count) -> Callable[[], float]:
        # The check against the CPU learner belongs with compilation, and would need Numba.
        runs = ([instance] * run_count, range(run_count))
        learner = BatchLearner(row.env_id, *runs, total_steps=row.steps_per_run, verify=False)
        learner.advance(learner.iteration_count)
        logs = learner.get_logs()
        learner.get_policies()
        return lambda: float(logs["AverageReturn"][:, -1].mean())

    train(run_count=2)
    return train


def prepare_rejax(row: Row, run_count: int) -> Train:
    import jax
    import rejax

    algorithm = rejax.PPO.create(
        env=row.env_id,
        agent_kwargs={"activation": "tanh", "hidden_layer_sizes": [row.size] * row.n_layers},
        num_envs=row.n_envs,
        num_steps=row.steps_per_env,
        num_epochs=row.epochs,
        num_minibatches=row.n_envs * row.steps_per_env // row.minibatch_size,
        total_timesteps=row.steps_per_run,
        eval_freq=row.steps_per_run,
        skip_initial_evaluation=True,
    )
    keys = jax.random.split(jax.random.PRNGKey(0), run_count)
    without_evaluation = algorithm.replace(eval_callback=lambda *_: ())
    compiled = jax.jit(jax.vmap(without_evaluation.train)).lower(keys).compile()

    def evaluate(state: Any) -> Any:
        return algorithm.eval_callback(algorithm, state, state.rng)[1]  # with sampled actions

    def train() -> Callable[[], float]:
        states, _ = jax.block_until_ready(compiled(keys))
        return lambda: float(np.mean(jax.jit(jax.vmap(evaluate))(states)))

    return train


def run_worker(library: str, name: str, run_count: int) -> None:
    """Compile, print a line, wait for a line, and then print the measurement as JSON."""
    row = ROWS[name]
    train = (prepare_rlsweep if library == "rlsweep" else prepare_rejax)(row, run_count)
    print("compiled", flush=True)
    input()
    durations = []
    for _ in range(REPEATS):
        started = time.perf_counter()
        compute_return = train()
        durations.append(time.perf_counter() - started)
    rate = run_count * row.steps_per_run / min(durations)
    print(json.dumps([rate, compute_return() if name == LEARNING_ROW else None]))


def start_worker(library: str, name: str, run_count: int) -> subprocess.Popen[str]:
    command = [sys.executable, "-m", "benchmarks.gpu", "--worker", library, name, str(run_count)]
    variables = os.environ | LIBRARIES[library] | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    pipe = subprocess.PIPE
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=variables)


def measure_rows(names: list[str]) -> bool:
    """Print each measurement and each row's ratio. Return whether every check passed."""
    workers = {
        (library, name, run_count): start_worker(library, name, run_count)
        for name in names
        for run_count in ROWS[name].run_counts
        for library in LIBRARIES
        if library != "rejax-graphs" or ROWS[name].target_ratio
    }
    for key, worker in workers.items():
        if worker.stdout.readline() != "compiled\n":
            sys.exit(f"The worker for {key} failed to compile.")
    best_rates, returns = {}, {}
    for (library, name, run_count), worker in workers.items():
        rate, final_return = json.loads(worker.communicate("\n")[0])
        print(f"  {name}, {run_count:,} runs, {library}: {rate / 1e6:.1f}M steps/s", flush=True)
        family = library.removesuffix("-graphs")
        best_rates[family, name] = max(rate, best_rates.get((family, name), 0))
        returns[family, name] = final_return

    passed = True
    for name in names:
        ours, theirs = best_rates["rlsweep", name], best_rates["rejax", name]
        line = f"{name}: {ours / 1e6:.1f}M against {theirs / 1e6:.1f}M, {ours / theirs:.1f}×"
        if target := ROWS[name].target_ratio:
            passed &= ours >= target * theirs
            line += f" (target {target}×)"
        if name == LEARNING_ROW:
            ours, theirs = returns["rlsweep", name], returns["rejax", name]
            passed &= ours >= MIN_RETURN_RATIO * theirs
            line += f"; final return {ours:.0f} against {theirs:.0f}"
        print(line)
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=", ".join(ROWS))
    parser.add_argument("--worker", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        library, name, run_count = options.worker
        run_worker(library, name, int(run_count))
        return
    if unknown_rows := set(options.rows) - set(ROWS):
        parser.error(f"unknown rows: {', '.join(sorted(unknown_rows))}")

    import torch

    if not torch.cuda.is_available():
        sys.exit("This benchmark needs an NVIDIA GPU.")
    print(torch.cuda.get_device_name(), flush=True)
    sys.exit(0 if measure_rows(options.rows or list(ROWS)) else 1)


if __name__ == "__main__":
    main()
