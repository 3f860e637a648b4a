import ctypes.util
import sys

import numpy as np
import pytest

from ray_experiments.envs.control.factory import COURSE_LANDER, EnvDefinition, make_env
from ray_experiments.envs.control.render import record_episode
from ray_experiments.errors import InputError

needs_osmesa = pytest.mark.skipif(not ctypes.util.find_library("OSMesa"), reason="needs OSMesa")


@pytest.mark.parametrize(
    ("env_id", "count", "fps"),
    [
        ("CartPole-v0", 7, 50),
        (COURSE_LANDER, 7, 50),
        ("Pendulum-v1", 7, 30),
        pytest.param("Walker2d-v4", 3, 125 / 3, marks=needs_osmesa),  # every third step
    ],
)
def test_a_video_shows_movement_in_real_time(monkeypatch, env_id, count, fps):
    monkeypatch.delenv("DISPLAY", raising=False)
    with make_env(EnvDefinition(env_id)) as env:
        action_space = env.action_space
    action_space.seed(0)
    video = record_episode(EnvDefinition(env_id), lambda _: action_space.sample(), ep_len=6)
    frames = np.array(list(video.frames))
    assert (len(frames), frames.shape[3], frames.dtype, video.fps) == (count, 3, np.uint8, fps)
    assert (frames[0] != frames[-1]).any()
    assert len(video.rewards) == 6


@pytest.mark.skipif(sys.platform != "linux", reason="other systems come with OpenGL")
def test_a_missing_gl_library_is_named(monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)
    monkeypatch.delenv("MUJOCO_GL", raising=False)
    monkeypatch.setattr(ctypes.util, "find_library", lambda name: None)
    with pytest.raises(InputError, match="apt install libosmesa6"):
        record_episode(EnvDefinition("HalfCheetah-v4"), lambda observation: np.zeros(6))


def test_an_environment_without_rgb_array_is_rejected(countdown):
    with pytest.raises(InputError, match="no rgb_array render mode"):
        record_episode(EnvDefinition(countdown), lambda observation: 0)
