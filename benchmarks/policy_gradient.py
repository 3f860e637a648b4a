"""Policy gradient on one core, beside Stable-Baselines3, MuJoCo alone and a plain loop.

Speeds are environment steps per second of CPU time, training included, after a warm-up iteration.
"""

import re
import subprocess
import sys
import time
from collections.abc import Iterator
from itertools import count
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch

from benchmarks.measuring import print_row
from ray_experiments.algos.pg.config import PGConfig
from ray_experiments.algos.pg.episodes import EpisodeBatch
from ray_experiments.algos.pg.learner import PGLearner
from ray_experiments.algos.pg.sampler import EpisodeSampler, collect_batch
from ray_experiments.envs.control import catalog
from ray_experiments.envs.control.factory import COURSE_LANDER, EnvDefinition, make_env

PENDULUM, CHEETAH = "InvertedPendulum-v4", "HalfCheetah-v4"


def replace(config: PGConfig, **changes: float) -> PGConfig:
    return config.model_copy(update=changes)


# A2C always has a value network, so ours has one too.
BASE = PGConfig(reward_to_go=True, nn_baseline=True, discount=0.99, ep_len=1000)
CHEETAH_CONFIG = replace(BASE, batch_size=30_000, ep_len=150, size=32, discount=0.9)
AGAINST_A2C = [  # environment, parameters, timed iterations, target ratio
    ("CartPole-v0", replace(BASE, batch_size=5000, ep_len=200, n_layers=1, size=32), 20, 4),
    (PENDULUM, replace(BASE, batch_size=5000), 10, 2),
    (CHEETAH, CHEETAH_CONFIG, 2, 2),
    (COURSE_LANDER, replace(BASE, batch_size=40_000), 2, 2),
]
A2C_WIDTHS = (20, 50, 200, 500)


def train(env_id: str, learner: PGLearner, hold_policy: bool = False) -> Iterator[EpisodeBatch]:
    """Yield each iteration's batch. With `hold_policy`, updates are computed but not sampled."""
    sampler = EpisodeSampler(EnvDefinition(env_id), ep_len=learner.config.ep_len)
    policy, mean_length = learner.get_policy(), None
    for iteration in count():
        policy = policy if hold_policy else learner.get_policy()
        arguments = (learner.config.batch_size, policy, 1, iteration, mean_length)
        batch = collect_batch(lambda requests: [sampler.sample(requests[0])], 1, *arguments)
        learner.update(batch)
        assert not learner.diverged
        mean_length = float(batch.lengths.mean())
        yield batch


def create_learner(env_id: str, config: PGConfig) -> PGLearner:
    return PGLearner(config, catalog.describe_env(EnvDefinition(env_id)), seed=1)


def measure_rate(batches: Iterator[EpisodeBatch], iterations: int) -> float:
    next(batches)
    start = time.process_time()
    return sum(next(batches).steps for _ in range(iterations)) / (time.process_time() - start)


def measure_a2c_rate(env_id: str, config: PGConfig, iterations: int, width: int) -> float:
    """Return A2C's steps per second, with the same networks and one Adam step per batch."""
    from stable_baselines3 import A2C
    from stable_baselines3.common.vec_env import DummyVecEnv

    def make() -> gym.Env:
        return gym.wrappers.TimeLimit(make_env(EnvDefinition(env_id)).unwrapped, config.ep_len)

    model = A2C(
        "MlpPolicy",
        DummyVecEnv([make] * width),
        n_steps=config.batch_size // width,
        learning_rate=config.learning_rate,
        gamma=config.discount,
        use_rms_prop=False,
        normalize_advantage=True,
        policy_kwargs={"net_arch": [config.size] * config.n_layers},
        seed=1,
        device="cpu",
    )
    model.learn(config.batch_size)
    start, steps = time.process_time(), iterations * config.batch_size
    model.learn(steps, reset_num_timesteps=False)
    return steps / (time.process_time() - start)


def measure_cheetah_and_physics(iterations: int = 4) -> tuple[float, float]:
    """Return PG's rate, and that of replaying each batch's actions in one call to MuJoCo."""
    import mujoco.rollout

    from ray_experiments.envs.control.mujoco_tasks import build_optimized_model

    env = make_env(EnvDefinition(CHEETAH)).unwrapped
    model = build_optimized_model(env)
    batches = train(CHEETAH, create_learner(CHEETAH, CHEETAH_CONFIG))
    next(batches)
    steps, rate, physics = 0, 0.0, 0.0
    for _ in range(iterations):
        start = time.process_time()
        batch = next(batches)
        rate += time.process_time() - start
        states = np.pad(batch.observations[batch.starts], ((0, 0), (2, 0)))  # time and x come first
        controls = batch.actions.reshape(len(states), -1, env.model.nu).repeat(env.frame_skip, 1)
        start = time.process_time()
        mujoco.rollout.rollout(model, mujoco.MjData(model), states, controls)
        physics += time.process_time() - start
        steps += batch.steps
    return steps / rate, steps / physics


def train_until_balanced() -> dict[str, np.ndarray]:
    learner = create_learner(PENDULUM, replace(BASE, batch_size=5000, learning_rate=0.01))
    weights = learner.get_state()
    for _, batch in zip(range(200), train(PENDULUM, learner), strict=False):
        if batch.lengths.min() == 1000:
            return weights
        weights = learner.get_state()
    raise RuntimeError("The pendulum was not balanced in 200 iterations")


@torch.no_grad()
def measure_loop_rate(learner: PGLearner, tuned: bool, steps: int = 20_000) -> float:
    """Return the rate of a loop with one PyTorch call per step, which does not store or learn."""
    env = gym.wrappers.TimeLimit(make_env(EnvDefinition(PENDULUM)).unwrapped, 1000)
    network, rng = learner.networks["policy"], np.random.default_rng(0)
    std = network.log_std.exp()
    numpy_std = std.numpy()
    observation, _ = env.reset(seed=0)
    start = time.process_time()
    for _ in range(steps):
        mean = network(torch.from_numpy(np.float32(observation[None])))
        if tuned:
            action = mean.numpy()[0] + numpy_std * rng.standard_normal()
        else:
            action = torch.distributions.Normal(mean, std).sample().numpy()[0]
        observation, _, terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            observation, _ = env.reset()
    return steps / (time.process_time() - start)


def print_peak_megabytes() -> None:
    """Print this process's peak memory on Linux, after training HalfCheetah at batch 50,000."""
    measure_rate(
        train(CHEETAH, create_learner(CHEETAH, replace(CHEETAH_CONFIG, batch_size=50_000))), 2
    )
    print(int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6)


def main() -> None:
    torch.set_num_threads(1)

    def report_ratio(
        env_id: str, batch: int, rate: float, rival: str, rival_rate: float, target: float | None
    ) -> None:
        print_row(f"{env_id}, batch {batch:,}", rate, "steps/s")
        print_row(f"  against {rival}: {rival_rate:,.0f}", rate / rival_rate, "×", minimum=target)

    for env_id, config, iterations, target in AGAINST_A2C:
        # Each side is the best of several tries: ours are repeats, and A2C's vary its width.
        rate = max(
            measure_rate(train(env_id, create_learner(env_id, config)), iterations)
            for _ in range(3)
        )
        widths = (*A2C_WIDTHS, 1000, 2500) if env_id == "CartPole-v0" else A2C_WIDTHS
        rival_rate, width = max(
            (measure_a2c_rate(env_id, config, iterations, n), n) for n in widths
        )
        report_ratio(
            env_id, config.batch_size, rate, f"A2C, {width} environments", rival_rate, target
        )
        if env_id == COURSE_LANDER:  # there, A2C gains from this project's faster lander
            rival_rate = measure_a2c_rate("LunarLander-v3", config, iterations, width)
            report_ratio(
                env_id, config.batch_size, rate, "A2C on Gymnasium's lander", rival_rate, None
            )

    rate, physics = measure_cheetah_and_physics()
    report_ratio(CHEETAH, CHEETAH_CONFIG.batch_size, rate, "physics alone", physics, 0.8)

    weights = train_until_balanced()
    for batch_size in (100, 1000):
        learner = create_learner(PENDULUM, replace(BASE, batch_size=batch_size))
        learner.load_state(weights)
        usual = measure_loop_rate(learner, tuned=False)
        tuned = measure_loop_rate(learner, tuned=True)
        rate = measure_rate(train(PENDULUM, learner, hold_policy=True), 40)
        report_ratio(PENDULUM, batch_size, rate, "loop, torch.distributions", usual, 2)
        report_ratio(PENDULUM, batch_size, rate, "loop, NumPy noise", tuned, 2)

    child = "from benchmarks.policy_gradient import print_peak_megabytes as f; f()"
    megabytes = float(subprocess.check_output([sys.executable, "-c", child]))
    print_row(f"{CHEETAH}, batch 50,000: the learner's peak memory", megabytes, "MB", maximum=1000)


if __name__ == "__main__":
    main()
