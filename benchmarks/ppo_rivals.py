"""The speeds of rejax, Stable-Baselines3, MuJoCo alone and BLAS, for `benchmarks.ppo`.

Each is in environment steps per second of CPU time, training included, after a warm-up.
"""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from ray_experiments.algos.ppo.config import PPOConfig

Trainer = Callable[[], int]
"""A function that trains, and returns the number of steps."""


def measure_best_rates(*rivals: Trainer, turns: int = 5) -> list[float]:
    """Return each trainer's steps per second in its fastest turn, after a warm-up turn."""
    for train_steps in rivals:
        train_steps()
    rates = [0.0] * len(rivals)
    for _ in range(turns):
        for index, train_steps in enumerate(rivals):
            start = time.process_time()
            steps = train_steps()
            rates[index] = max(rates[index], steps / (time.process_time() - start))
    return rates


def create_rejax_trainer(env_id: str, config: PPOConfig, runs: int, steps: int) -> Trainer:
    """Compile `runs` runs under one `vmap`, with no evaluation, for about `steps` steps in all."""
    import jax
    import rejax

    iterations = max(1, steps // (runs * config.steps_per_iteration))
    steps_per_run = iterations * config.steps_per_iteration
    algorithm = rejax.PPO.create(
        env=env_id,
        agent_kwargs={"activation": "tanh", "hidden_layer_sizes": [config.size] * config.n_layers},
        num_envs=config.n_envs,
        num_steps=config.steps_per_env,
        num_epochs=config.epochs,
        num_minibatches=config.steps_per_iteration // config.minibatch_size,
        max_grad_norm=config.max_grad_norm,
        total_timesteps=steps_per_run,
        eval_freq=steps_per_run,
        skip_initial_evaluation=True,
    ).replace(eval_callback=lambda *_: ())

    def train_from(state: Any) -> Any:
        return algorithm.train(train_state=state)

    key = jax.random.PRNGKey(0)
    if runs == 1:
        train, states = jax.jit(train_from), algorithm.init_state(key)
    else:
        train = jax.jit(jax.vmap(train_from))
        states = jax.vmap(algorithm.init_state)(jax.random.split(key, runs))

    def train_steps() -> int:
        jax.block_until_ready(train(states))
        return runs * steps_per_run

    return train_steps


def create_sb3_model(env_id: str, config: PPOConfig, seed: int = 0) -> Any:
    """Create Stable-Baselines3's PPO with the settings of `config`, on one thread."""
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    torch.set_num_threads(1)
    envs = make_vec_env(env_id, config.n_envs, seed=seed, env_kwargs={"render_mode": None})
    if config.normalize_observations or config.normalize_rewards:
        envs = VecNormalize(
            envs,
            norm_obs=config.normalize_observations,
            norm_reward=config.normalize_rewards,
            gamma=config.discount,
        )
    return PPO(
        "MlpPolicy",
        envs,
        learning_rate=config.learning_rate,
        n_steps=config.steps_per_env,
        batch_size=config.minibatch_size,
        n_epochs=config.epochs,
        gamma=config.discount,
        gae_lambda=config.gae_lambda,
        clip_range=config.clip,
        ent_coef=config.entropy,
        vf_coef=config.value_coef,
        max_grad_norm=config.max_grad_norm,
        policy_kwargs={"net_arch": [config.size] * config.n_layers},
        seed=seed,
        device="cpu",
    )


def create_sb3_trainer(env_id: str, config: PPOConfig) -> Trainer:
    model = create_sb3_model(env_id, config)

    def train_steps() -> int:
        model.learn(config.steps_per_iteration, reset_num_timesteps=False)
        return config.steps_per_iteration

    return train_steps


def measure_physics_rate(env_id: str, steps: int = 4000) -> float:
    """Return MuJoCo's steps per second under random actions, timing only `mj_step`."""
    import gymnasium as gym
    import mujoco

    env, rng = gym.make(env_id).unwrapped, np.random.default_rng(0)
    env.reset(seed=0)
    seconds = 0.0
    for _ in range(steps):
        env.data.ctrl[:] = rng.standard_normal(env.model.nu)
        start = time.thread_time()
        mujoco.mj_step(env.model, env.data, env.frame_skip)
        seconds += time.thread_time() - start
        if not getattr(env, "is_healthy", True):
            env.reset()
    return steps / seconds


def measure_matmul_flops() -> float:
    """Return one core's FLOP/s for large float32 products, with OpenBLAS's default kernel."""
    code = (
        "import numpy as np; from benchmarks.ppo_rivals import measure_best_rates;"
        "a = np.ones((2048, 2048), np.float32); b = a.copy();"
        "print(*measure_best_rates(lambda: 2 * 2048 * (a @ b).size))"
    )
    variables = {name: value for name, value in os.environ.items() if "OPENBLAS" not in name}
    variables["OPENBLAS_NUM_THREADS"] = "1"
    return float(subprocess.check_output([sys.executable, "-c", code], env=variables))
