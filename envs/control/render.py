"""Headless rendering of one episode."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from ray_experiments.envs.control.factory import (
    INSTALL_GL,
    EnvDefinition,
    configure_offscreen_rendering,
    get_mujoco_data,
    get_step_limit,
    is_gl_backend_missing,
    make_env,
)
from ray_experiments.envs.control.gymnasium_batch import convert_reward
from ray_experiments.errors import InputError

DEFAULT_VIDEO_STEP_LIMIT = 1000


class EpisodeVideo(NamedTuple):
    """An episode that is simulated lazily as `frames` is consumed, to save memory.

    Attributes:
        frames: Each is (height, width, 3) bytes.
        rewards: The rewards so far.
    """

    frames: Iterator[np.ndarray]
    fps: float
    rewards: list[float]


def record_episode(
    definition: EnvDefinition,
    policy: Callable[[Any], Any],
    ep_len: int | None = None,
    seed: int = 0,
    max_fps: float = 50,
) -> EpisodeVideo:
    """Play `policy`, a function from the environment's observations to its actions, once.

    The video runs in real time: frames are skipped to stay within `max_fps`.
    """
    with make_env(definition) as env:
        if "rgb_array" not in env.metadata.get("render_modes", ()):
            raise InputError(
                f"{definition.name} cannot be filmed: it has no rgb_array render mode."
            )
        uses_mujoco = get_mujoco_data(env) is not None
    configure_offscreen_rendering()
    if uses_mujoco and is_gl_backend_missing():
        raise InputError(f"Drawing MuJoCo without a screen needs an OpenGL library. {INSTALL_GL}")

    limit = ep_len or get_step_limit(definition) or DEFAULT_VIDEO_STEP_LIMIT
    env = make_env(definition, limit, render_mode="rgb_array")
    steps_per_second = env.metadata.get("render_fps") or 30
    stride = math.ceil(steps_per_second / max_fps)
    rewards: list[float] = []
    frames = _generate_frames(env, policy, seed, stride, rewards)
    try:
        first = next(frames)  # fail now, before the caller opens a file
    except Exception as error:
        advice = f" {INSTALL_GL}" if uses_mujoco else ""
        raise InputError(f"Cannot draw {definition.name}: {error}.{advice}") from error
    return EpisodeVideo(itertools.chain([first], frames), steps_per_second / stride, rewards)


def _generate_frames(
    env: gym.Env, policy: Callable[[Any], Any], seed: int, stride: int, rewards: list[float]
) -> Iterator[np.ndarray]:
    with env:
        observation = env.reset(seed=seed)[0]
        yield np.array(env.render(), np.uint8)
        ended = False
        while not ended:
            observation, reward, terminated, truncated, _ = env.step(policy(observation))
            rewards.append(convert_reward(reward))
            ended = terminated or truncated
            if ended or len(rewards) % stride == 0:
                yield np.array(env.render(), np.uint8)
