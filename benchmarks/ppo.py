"""PPO's speed beside rejax, Stable-Baselines3 and MuJoCo alone.

python -m benchmarks.ppo [SECTION...]

Rates are environment steps per second of CPU time on one core, training included. Rivals take
turns, and each one's fastest turn counts. `many` and `compile` are timed from start to exit.
"""

import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks import ppo_rivals as rivals
from benchmarks.measuring import RLSWEEP, measure_command, print_row
from ray_experiments.algos.ppo.config import PPOConfig
from ray_experiments.algos.ppo.learner import PPOLearner, PPOSampler
from ray_experiments.envs.control import catalog
from ray_experiments.envs.control.factory import EnvDefinition

A = {"n_envs": 8, "batch_size": 2048, "minibatch_size": 64, "epochs": 10}
B = {"n_envs": 4, "batch_size": 512, "minibatch_size": 128, "epochs": 4}
C = {"n_envs": 4, "batch_size": 4096, "minibatch_size": 256, "epochs": 2}
CLEANRL = A | {"n_envs": 1, "normalize_observations": True, "normalize_rewards": True}

AGAINST_REJAX = {  # environment, parameters, steps in a turn, target ratio
    "A": ("CartPole-v1", A, 32_768, 2),
    "B": ("CartPole-v1", B, 65_536, 2),
    "C": ("Pendulum-v1", C, 131_072, 2.5),
    "width-32": ("CartPole-v1", B | {"size": 32}, 131_072, 1.5),
    "width-100": ("CartPole-v1", B | {"size": 100}, 32_768, 1.5),
    "width-256": ("CartPole-v1", B | {"size": 256}, 8192, 1.2),
    "one-layer": ("CartPole-v1", B | {"n_layers": 1}, 131_072, 1.5),
    "three-layers": ("CartPole-v1", B | {"n_layers": 3}, 32_768, 1.5),
    "Acrobot": ("Acrobot-v1", B, 65_536, 1.5),
}
VMAP_WIDTHS = (1, 4, 16, 64)
CORES = os.sched_getaffinity(0)
# A processor's name alone would leave this one's AVX-512 switched on.
HASWELL = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": ""}


def create_trainer(env_id: str, config: PPOConfig, steps: int) -> rivals.Trainer:
    """Return a function that trains one run for `steps` more steps at each call."""
    definition = EnvDefinition(env_id)
    env = catalog.describe_env(definition)
    learner = PPOLearner(config, env, seed=1, iterations=1)
    sampler = PPOSampler(definition, env, config)
    iterations = steps // config.steps_per_iteration

    def train() -> int:
        for _ in range(iterations):
            learner.iterate(sampler.sample)
        assert not learner.diverged
        return iterations * config.steps_per_iteration

    return train


def compare_with_rejax(name: str) -> None:
    env_id, parameters, steps, target = AGAINST_REJAX[name]
    config = PPOConfig(**parameters)
    rival = [rivals.create_rejax_trainer(env_id, config, runs, steps) for runs in VMAP_WIDTHS]
    rate, *rates = rivals.measure_best_rates(create_trainer(env_id, config, steps), *rival)
    print_row(f"{name}: ours", rate, "steps/s")
    print_row(
        f"{name}: rejax, best with {VMAP_WIDTHS[np.argmax(rates)]} runs", max(rates), "steps/s"
    )
    print_row(f"{name}: ratio", rate / max(rates), "x", minimum=target)
    if name == "A":
        # Both networks' weights. Each does 2 operations in a forward pass and 4 in a backward one.
        weights = 2 * (4 * 64 + 64 * 64) + 3 * 64
        flops = rate * weights * (2 + 6 * config.epochs)
        core_flops = rivals.measure_matmul_flops()
        print_row("The core's rate for large float32 products", core_flops / 1e9, "GFLOP/s")
        print_row("A: share of that rate", 100 * flops / core_flops, "%")


def compare_with_stable_baselines(env_id: str, parameters: dict, target: float) -> None:
    config = PPOConfig(**parameters)
    train = [create_trainer(env_id, config, 2048), rivals.create_sb3_trainer(env_id, config)]
    rate, rival = rivals.measure_best_rates(*train, turns=3)
    print_row(f"{env_id}: ours", rate, "steps/s")
    print_row(f"{env_id}: Stable-Baselines3", rival, "steps/s")
    print_row(f"{env_id}: ratio", rate / rival, "x", minimum=target)
    if parameters is CLEANRL:
        physics = rivals.measure_physics_rate(env_id)
        print_row(f"{env_id}: physics alone", physics, "steps/s")
        print_row(f"{env_id}: share of the physics alone", 100 * rate / physics, "%")


def measure_many_runs() -> None:
    """Time 100 instances of setting B, with 10 runs each, on every core."""
    [kernel] = rivals.measure_best_rates(create_trainer("CartPole-v1", PPOConfig(**B), 100_000))
    os.sched_setaffinity(0, CORES)
    grid = {name: [value] for name, value in B.items()}
    grid |= {"learning_rate": np.geomspace(1e-4, 3e-3, 20), "gae_lambda": [0.8, 0.9, 0.95, 0.98, 1]}
    argv = [*RLSWEEP, "ppo", "CartPole-v1", "--total_steps", "100000", "--runs", "10"]
    for name, values in grid.items():
        argv += [f"--{name}", *(f"{value:.3g}" for value in values)]
    with tempfile.TemporaryDirectory() as directory:
        cost = measure_command([*argv, "--wandb", "offline"], directory)
    share = 1000 * 100_000 / cost.seconds / (kernel * len(CORES))
    print_row("B: the kernel on one core", kernel, "steps/s")
    print_row("1,000 runs of 100,000 steps, with figures and W&B", cost.seconds, "s")
    print_row(f"Share of the kernel's rate on {len(CORES)} cores", 100 * share, "%", minimum=80)
    print_row("Peak memory of all processes", cost.all_gigabytes, "GB", maximum=2)


def measure_compilation() -> None:
    argv = [*RLSWEEP, "ppo", "CartPole-v1", "-n", "1", "--no-figures", "--wandb", "off"]
    with tempfile.TemporaryDirectory() as directory:
        cache = str(Path(directory) / "cache")
        cold = measure_command([*argv, "--out", "cold"], directory, RLSWEEP_CACHE=cache).seconds
        warm = measure_command([*argv, "--out", "warm"], directory, RLSWEEP_CACHE=cache).seconds
    print_row("A first command, which compiles", cold, "s", maximum=15)
    print_row("The next command", warm, "s")


def measure_rates() -> None:
    for name, (env_id, parameters, steps, _) in AGAINST_REJAX.items():
        [rate] = rivals.measure_best_rates(create_trainer(env_id, PPOConfig(**parameters), steps))
        print_row(f"{name}: ours, compiled for {os.environ.get('NUMBA_CPU_NAME')}", rate, "steps/s")


SECTIONS: dict[str, Callable[[], None]] = {
    **{name: functools.partial(compare_with_rejax, name) for name in AGAINST_REJAX},
    "HalfCheetah": lambda: compare_with_stable_baselines("HalfCheetah-v4", CLEANRL, 5),
    "Hopper": lambda: compare_with_stable_baselines("Hopper-v4", CLEANRL, 5),
    "LunarLander": lambda: compare_with_stable_baselines("LunarLander-v3", A, 3),
    "haswell": lambda: _run_in_subprocess("measure_rates()", HASWELL),
    "many": measure_many_runs,
    "compile": measure_compilation,
}


def _run_in_subprocess(call: str, variables: dict[str, str]) -> None:
    code = f"from benchmarks.ppo import *; {call}"
    subprocess.run([sys.executable, "-c", code], env=os.environ | variables, check=True)


def main(names: list[str]) -> None:
    if unknown := set(names) - set(SECTIONS):
        sys.exit(f"No section {', '.join(unknown)}. There are: {', '.join(SECTIONS)}")
    for name in names or SECTIONS:
        os.sched_setaffinity(0, {max(CORES)})  # JAX sizes its pool of threads by this.
        SECTIONS[name]()


if __name__ == "__main__":
    main(sys.argv[1:])
