"""The speeds of DQN and SAC, beside rejax and Stable-Baselines3, and through each interface.

python -m benchmarks.off_policy [SECTION...]

Rates are environment steps per second of CPU time on one core, training included. Rivals have
equal settings and take turns, and each one's fastest turn counts. A turn is a whole run from new
weights. `interfaces` and `compile` are timed from start to exit.
"""

import functools
import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.interfaces import measure_study
from benchmarks.measuring import BARE, RLSWEEP, measure_command, print_row
from benchmarks.ppo_rivals import Trainer, measure_best_rates, measure_matmul_flops
from ray_experiments.algos.dqn.config import DQNConfig
from ray_experiments.algos.dqn.learner import DQNLearner
from ray_experiments.algos.sac.config import SACConfig
from ray_experiments.algos.sac.learner import SACLearner
from ray_experiments.envs.control import catalog
from ray_experiments.envs.control.factory import EnvDefinition

type Config = DQNConfig | SACConfig

COMMON = {"buffer_size": 10_000, "learning_starts": 0}
DQN = COMMON | {"batch_size": 128, "train_frequency": 1, "double": True}
POLYAK = {"target_update_interval": 1, "tau": 0.01}  # No target value can be cached.

AGAINST_REJAX: dict[str, tuple[str, Config, int, float | None]] = {  # steps in a turn, target ratio
    "DQN": ("CartPole-v1", DQNConfig(**DQN), 4096, 3),
    "DQN-10-envs": ("CartPole-v1", DQNConfig(**DQN, n_envs=10), 40_960, 3),
    "DQN-Polyak": ("CartPole-v1", DQNConfig(**DQN, **POLYAK), 4096, None),
    "DQN-batch-32": ("CartPole-v1", DQNConfig(**DQN | {"batch_size": 32}), 8192, None),
    "SAC-64": ("Pendulum-v1", SACConfig(**COMMON, size=64), 1024, 2),
    "SAC-256": ("Pendulum-v1", SACConfig(**COMMON), 128, 1.5),
    "SAC-100": ("Pendulum-v1", SACConfig(**COMMON, size=100), 512, None),
    "SAC-batch-32": ("Pendulum-v1", SACConfig(**COMMON, size=64, batch_size=32), 2048, None),
}
AGAINST_STABLE_BASELINES: dict[str, tuple[str, Config, int]] = {
    "LunarLander": ("LunarLander-v3", DQNConfig(**COMMON), 4000),
    "DQN-100": ("CartPole-v1", DQNConfig(**COMMON, size=100), 4000),
    "HalfCheetah": ("HalfCheetah-v5", SACConfig(**COMMON), 150),
}
VMAP_WIDTHS = (1, 4, 16)
CORES = os.sched_getaffinity(0)

# Each study's task, steps, algorithm and parameters. It has 2 runs.
STUDIES: list[tuple[str, int, str, dict[str, Any]]] = [
    ("CartPole-v1", 200_000, "DQN", {"size": 100}),
    ("LunarLander-v3", 50_000, "DQN", {}),
    ("Pendulum-v1", 10_000, "SAC", {"size": 100, "batch_size": 32}),
    ("HalfCheetah-v5", 1000, "SAC", {}),
]


def create_trainer(env_id: str, config: Config, steps: int) -> Trainer:
    definition = EnvDefinition(env_id)
    env = catalog.describe_env(definition)
    create_learner: Any = DQNLearner if isinstance(config, DQNConfig) else SACLearner

    def train_steps() -> int:
        with closing(create_learner(config, definition, env, 1, steps, 1)) as learner:
            _, diverged = learner.train_iteration()
        assert not diverged
        return steps

    return train_steps


def create_rejax_trainer(env_id: str, config: Config, runs: int, steps: int) -> Trainer:
    """Compile `runs` runs under one `vmap`, with no evaluation, for `steps` steps in all."""
    import jax
    import rejax

    options = {
        "env": env_id,
        "agent_kwargs": {"activation": config.activation},
        "total_timesteps": steps // runs,
        "eval_freq": steps // runs,
        "skip_initial_evaluation": True,
        "num_envs": config.n_envs,
        "batch_size": config.batch_size,
        "buffer_size": config.buffer_size,
        "fill_buffer": config.learning_starts,
        "learning_rate": config.learning_rate,
        "target_update_freq": config.target_update_interval,
        "polyak": 1 - config.tau,
    }
    if isinstance(config, DQNConfig):
        assert config.size == 64, "rejax's DQN has no other width"
        algorithm = rejax.DQN.create(**options, ddqn=config.double)
    else:
        algorithm = rejax.SAC.create(**options, hidden_layer_sizes=[config.size] * config.n_layers)
    algorithm = algorithm.replace(eval_callback=lambda *_: ())

    def train_from(state: Any) -> Any:
        return algorithm.train(train_state=state)

    key = jax.random.PRNGKey(0)
    if runs == 1:
        train, states = jax.jit(train_from), jax.jit(algorithm.init_state)(key)
    else:
        train = jax.jit(jax.vmap(train_from))
        states = jax.jit(jax.vmap(algorithm.init_state))(jax.random.split(key, runs))

    def train_steps() -> int:
        jax.block_until_ready(train(states))
        return steps

    return train_steps


def create_sb3_trainer(env_id: str, config: Config, steps: int) -> Trainer:
    """Return a trainer of Stable-Baselines3, whose other defaults are ours."""
    import stable_baselines3
    import torch

    torch.set_num_threads(1)
    algorithm = stable_baselines3.DQN if isinstance(config, DQNConfig) else stable_baselines3.SAC
    options: dict[str, Any] = COMMON | {"device": "cpu", "seed": 0}

    def train_steps() -> int:
        network = {"net_arch": [config.size] * config.n_layers}
        algorithm("MlpPolicy", env_id, policy_kwargs=network, **options).learn(steps)
        return steps

    return train_steps


def count_dense_flops(env_id: str, config: Config) -> float:
    """Count the operations per step in an update's matrix products, if none were skipped."""
    env = catalog.describe_env(EnvDefinition(env_id), play=False)
    inputs, actions = env.observations.size, env.actions.outputs

    def count_weights(outer_width: int) -> int:
        return config.size * (outer_width + config.size * (config.n_layers - 1))

    # A backward pass costs two forward passes, or one without the weights' gradients.
    if isinstance(config, DQNConfig):
        weights = (5 if config.double else 4) * count_weights(inputs + actions)
    else:
        weights = 4 * count_weights(inputs + 2 * actions) + 12 * count_weights(inputs + actions + 1)
    return 2 * weights * config.batch_size / (config.n_envs * config.train_frequency)


@functools.cache
def report_core_flops() -> float:
    flops = measure_matmul_flops()
    print_row("The core's rate for large float32 products", flops / 1e9, "GFLOP/s")
    return flops


def print_rate(name: str, env_id: str, config: Config, rate: float) -> None:
    """Print our rate, and its share of the limit. Skipping zeros lets that exceed 100%."""
    limit = report_core_flops() / count_dense_flops(env_id, config)
    print_row(f"{name}: ours", rate, "steps/s")
    print_row(f"{name}: share of the limit of dense products", 100 * rate / limit, "%")


def compare_with_rejax(name: str) -> None:
    env_id, config, steps, target = AGAINST_REJAX[name]
    rivals = [create_rejax_trainer(env_id, config, runs, steps) for runs in VMAP_WIDTHS]
    rate, *rates = measure_best_rates(create_trainer(env_id, config, steps), *rivals, turns=3)
    print_rate(name, env_id, config, rate)
    best_runs = VMAP_WIDTHS[np.argmax(rates)]
    print_row(f"{name}: rejax, best with {best_runs} runs", max(rates), "steps/s")
    print_row(f"{name}: ratio", rate / max(rates), "x", minimum=target)


def compare_with_stable_baselines(name: str) -> None:
    run = AGAINST_STABLE_BASELINES[name]
    rate, rival = measure_best_rates(create_trainer(*run), create_sb3_trainer(*run), turns=2)
    print_rate(name, *run[:2], rate)
    print_row(f"{name}: Stable-Baselines3", rival, "steps/s")
    print_row(f"{name}: ratio", rate / rival, "x")


def measure_interfaces() -> None:
    os.sched_setaffinity(0, CORES)
    for env_id, steps, algorithm, parameters in STUDIES:
        config = (DQNConfig if algorithm == "DQN" else SACConfig)(**parameters)
        create_trainer(env_id, config, 1)()  # so that compiling is not timed
        study = {"env": env_id, "total_steps": steps, "runs": 2}
        study["algorithms"] = {algorithm: parameters}
        for interface, seconds in measure_study(study, f"{algorithm}Trainable").items():
            label = f"{algorithm}, {env_id}, 2 × {steps:,} steps, through {interface}"
            print_row(label, seconds, "s")


def measure_compilation() -> None:
    for command, env_id in (("dqn", "CartPole-v1"), ("sac", "Pendulum-v1")):
        argv = [*RLSWEEP, command, env_id, "--total_steps", "200", *BARE]
        with tempfile.TemporaryDirectory() as directory:
            cache = str(Path(directory) / "cache")
            cold, warm = (
                measure_command([*argv, "--out", out], directory, RLSWEEP_CACHE=cache).seconds
                for out in ("cold", "warm")
            )
        print_row(f"A first `rlsweep {command}`, which compiles", cold, "s", maximum=15)
        print_row(f"The next `rlsweep {command}`", warm, "s")


SECTIONS: dict[str, Callable[[], None]] = {
    **{name: functools.partial(compare_with_rejax, name) for name in AGAINST_REJAX},
    **{
        name: functools.partial(compare_with_stable_baselines, name)
        for name in AGAINST_STABLE_BASELINES
    },
    "interfaces": measure_interfaces,
    "compile": measure_compilation,
}


def main(names: list[str]) -> None:
    if unknown := set(names) - set(SECTIONS):
        sys.exit(f"No section {', '.join(unknown)}. There are: {', '.join(SECTIONS)}")
    for name in names or SECTIONS:
        os.sched_setaffinity(0, {max(CORES)})  # JAX sizes its pool of threads by this.
        SECTIONS[name]()


if __name__ == "__main__":
    main(sys.argv[1:])
