import mujoco
import numpy as np
import pytest

from ray_experiments.envs.control import catalog
from ray_experiments.envs.control.batched import RUNNING, TERMINATED, UNSTABLE
from ray_experiments.envs.control.factory import (
    COURSE_LANDER,
    NO_TIME_LIMIT,
    EnvDefinition,
    make_env,
)
from ray_experiments.envs.control.mujoco_tasks import build_optimized_model

MUJOCO_TASKS = [name for name, task in catalog.BATCHED_TASKS.items() if not task.compiled]
MUJOCO_TASKS.remove(COURSE_LANDER)


@pytest.mark.parametrize(
    ("env_id", "clip"),
    [
        *(
            (name, False)
            for name in [*MUJOCO_TASKS, COURSE_LANDER, "CartPole-v1", "MountainCar-v0"]
        ),
        ("HalfCheetah-v4", True),
        ("Hopper-v5", True),
    ],
)
def test_matches_gymnasium_step_for_step(env_id, clip):
    """Run several episodes in each environment, stepping a random subset each time."""
    rng, definition = np.random.default_rng(0), EnvDefinition(env_id)
    space = catalog.describe_env(definition).actions
    batch = catalog.make_batched(definition, width=6, clip=clip)
    references = {env_index: make_env(definition, NO_TIME_LIMIT) for env_index in (0, 2, 5)}
    # Gymnasium sums the control cost in single precision, and only Hopper's batch follows it.
    tolerance = 1e-6 if env_id.startswith(("HalfCheetah", "Walker2d")) else 0

    def reset(env_index):
        seed = int(rng.integers(2**31))
        batch.reset(env_index, seed)
        expected = references[env_index].reset(seed=seed)[0]
        np.testing.assert_array_equal(batch.observations[env_index], np.float32(expected))

    for env_index in references:
        reset(env_index)
    terminations = 0
    for step in range(1, 301):
        env_indices = np.sort(rng.choice(list(references), 2, replace=False))
        if space.discrete:
            batch.actions[:] = rng.integers(space.outputs, size=batch.actions.shape)
        else:
            batch.actions[:] = rng.normal(0, 1.5, batch.actions.shape)  # often beyond the limits
        batch.step(env_indices)
        for env_index in env_indices:
            action = (
                int(batch.actions[env_index, 0]) if space.discrete else batch.actions[env_index]
            )
            if clip:
                action = action.clip(-1, 1)
            observation, reward, terminated, _, _ = references[env_index].step(action)
            np.testing.assert_array_equal(batch.observations[env_index], np.float32(observation))
            assert batch.rewards[env_index] == pytest.approx(reward, rel=0, abs=tolerance)
            assert batch.statuses[env_index] == (TERMINATED if terminated else RUNNING)
            terminations += terminated
            if terminated or step == 200:
                reset(env_index)
    assert terminations > 0 or env_id.startswith(("HalfCheetah", "MountainCar"))


@pytest.mark.parametrize("env_id", ["HalfCheetah-v4", "Walker2d-v4", "Walker2d-v5"])
def test_the_optimized_model_is_exact_for_every_floor_contact(env_id):
    env, rng = make_env(EnvDefinition(env_id)).unwrapped, np.random.default_rng(0)
    optimized, touched = build_optimized_model(env), set()
    for pitch in np.linspace(-3, 3, 12):
        reference_data, optimized_data = mujoco.MjData(env.model), mujoco.MjData(optimized)
        reference_data.qpos[1:3] += -0.5, pitch  # partly sunk, so that sheltered parts touch too
        optimized_data.qpos[:] = reference_data.qpos
        for _ in range(300):
            reference_data.ctrl[:] = optimized_data.ctrl[:] = rng.normal(size=optimized.nu)
            mujoco.mj_step(env.model, reference_data)
            mujoco.mj_step(optimized, optimized_data)
            touched.update(reference_data.contact.geom.ravel())
        np.testing.assert_array_equal(optimized_data.qpos, reference_data.qpos)
    assert len(touched) == optimized.ngeom


@pytest.mark.parametrize("env_id", ["Hopper-v4", "Hopper-v5"])
def test_hopper_matches_gymnasium_with_self_collisions_and_extreme_velocities(env_id):
    batch = catalog.make_batched(EnvDefinition(env_id))
    env = make_env(EnvDefinition(env_id)).unwrapped
    batch.reset(0, seed=0)
    env.reset(seed=0)
    batch._positions[0, 3:5] = env.data.qpos[3:5] = -2.6, -2.6
    batch.actions[0] = action = np.float32([-1, -1, 1])
    touched_itself = False
    for step in range(12):
        if step == 11:
            batch._positions[0, 1:3] = env.data.qpos[1:3] = 3, 0
            batch._velocities[0, 0] = env.data.qvel[0] = 150
        batch.step(np.array([0]))
        observation, _, terminated, _, _ = env.step(action)
        np.testing.assert_array_equal(batch.observations[0], np.float32(observation))
        assert (batch.statuses[0] == TERMINATED) == terminated
        touched_itself |= bool((env.data.contact.geom.min(axis=1, initial=9) > 0).any())
    assert touched_itself
    assert terminated


def test_unstable_physics_marks_one_episode_only():
    batch = catalog.make_batched(EnvDefinition("HalfCheetah-v4"))
    env_indices = np.array([0, 1])
    for env_index in env_indices:
        batch.reset(env_index, seed=0)
    batch._velocities[0] = 1e12
    batch.step(env_indices)
    assert batch.statuses[:2].tolist() == [UNSTABLE, RUNNING]
    expected = batch.observations[1].copy()

    batch.reset(0, seed=0)
    batch.step(env_indices[:1])
    assert batch.statuses[0] == RUNNING
    np.testing.assert_array_equal(batch.observations[0], expected)


def test_unstable_physics_is_detected_by_the_gymnasium_batch():
    batch = catalog.make_batched(EnvDefinition("HalfCheetah-v4", {"reset_noise_scale": 1e11}))
    batch.reset(0, seed=0)
    batch.step(np.array([0]))
    assert batch.statuses[0] == UNSTABLE
