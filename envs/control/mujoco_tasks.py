"""Gymnasium's InvertedPendulum, HalfCheetah, Hopper and Walker2d, stepped by MuJoCo's batch API."""

import math
import warnings
from typing import Any, NamedTuple

import mujoco
import numpy as np
from mujoco.batch import Batch, SimulationError

from ray_experiments.envs.control.batched import RUNNING, TERMINATED, UNSTABLE, BatchedEnv
from ray_experiments.envs.control.factory import get_instability_slice
from ray_experiments.jit import njit


class MujocoTask(NamedTuple):
    """The reward and termination rules that Gymnasium adds to a model, with default arguments.

    An episode ends when the robot is not healthy, that is, when a coordinate leaves its range.
    """

    reset_noise: float
    normal_velocity_noise: bool = False  # otherwise uniform, as for positions
    runs_forward: bool = False  # rewards speed along the first coordinate, which is not observed
    control_cost: float = 0.0
    alive_bonus: float = 0.0
    max_observed_speed: float = math.inf
    healthy_ranges: tuple[tuple[int, float, float], ...] = ()  # (coordinate, low, high)
    max_healthy_state: float = math.inf  # for every velocity, and every position but the first two
    rounds_as_gymnasium: bool = False  # the reward to the last bit, with its float32 control cost


TASKS = {
    "InvertedPendulum": MujocoTask(0.01, alive_bonus=1.0, healthy_ranges=((1, -0.2, 0.2),)),
    "HalfCheetah": MujocoTask(0.1, normal_velocity_noise=True, runs_forward=True, control_cost=0.1),
    "Hopper": MujocoTask(
        0.005,
        runs_forward=True,
        control_cost=0.001,
        alive_bonus=1.0,
        max_observed_speed=10.0,
        healthy_ranges=((1, 0.7, math.inf), (2, -0.2, 0.2)),
        max_healthy_state=100.0,
        rounds_as_gymnasium=True,
    ),
    "Walker2d": MujocoTask(
        0.005,
        runs_forward=True,
        control_cost=0.001,
        alive_bonus=1.0,
        max_observed_speed=10.0,
        healthy_ranges=((1, 0.8, 2.0), (2, -1.0, 1.0)),
    ),
}


class MujocoBatch(BatchedEnv):
    """`width` copies of the model in `env`, an unwrapped Gymnasium environment from `TASKS`.

    The physics always clips actions. `clip` says whether the control cost sees them clipped too.
    """

    def __init__(self, env: Any, width: int, clip: bool) -> None:
        super().__init__(width, env.observation_space.shape[0], env.model.nu)
        self._task = task = TASKS[env.spec.name]
        self._env, self._clip = env, clip
        model = env.model if has_self_collisions(env.model) else build_optimized_model(env)
        self._batch = Batch(model, width, nthread=1)
        self._blank_state = self._batch.state[0].copy()
        self._positions, self._velocities, self._controls = (
            self._batch.bind(field) for field in ("qpos", "qvel", "ctrl")
        )
        self._last_x = np.zeros(width)
        self._instabilities = self._batch.warning[:, get_instability_slice(), 1]
        healthy = np.tile([-np.inf, np.inf], (env.model.nq, 1))
        healthy[2:] = -task.max_healthy_state, task.max_healthy_state
        for coordinate, low, high in task.healthy_ranges:
            healthy[coordinate] = low, high
        self._outcome_arguments = (
            self._positions,
            self._velocities,
            self._last_x,
            self._instabilities,
            healthy,
            task.max_healthy_state,
            task.runs_forward,
            env.dt,
            task.rounds_as_gymnasium,
            task.control_cost,
            task.alive_bonus,
            task.alive_bonus if env.spec.version == 4 else 0.0,  # v5 has no bonus at termination
            task.max_observed_speed,
            self._controls,
            self.observations,
            self.rewards,
            self.statuses,
        )

    def reset(self, env_index: int, seed: int) -> None:
        rng, task, env = np.random.default_rng(seed), self._task, self._env
        noise = task.reset_noise
        position = env.init_qpos + rng.uniform(-noise, noise, len(env.init_qpos))
        if task.normal_velocity_noise:
            velocity = env.init_qvel + noise * rng.standard_normal(len(env.init_qvel))
        else:
            velocity = env.init_qvel + rng.uniform(-noise, noise, len(env.init_qvel))
        # The whole row, so that the solver's warm start does not carry over from another episode.
        self._batch.state[env_index] = self._blank_state
        self._instabilities[env_index] = 0
        self._positions[env_index], self._velocities[env_index] = position, velocity
        self._last_x[env_index] = position[0]
        _fill_observation(
            env_index, self._positions, self._velocities, task.max_observed_speed, self.observations
        )

    def step(self, env_indices: np.ndarray) -> None:
        self._controls[:] = self.actions
        if self._clip:
            space = self._env.action_space
            self._controls.clip(space.low, space.high, out=self._controls)
        failed = None
        try:
            self._batch.step(env_indices, self._env.frame_skip)
        except SimulationError as error:
            failed = error.ids
        _fill_step_results(env_indices, *self._outcome_arguments)
        if failed is not None:
            self.statuses[failed] = UNSTABLE


@njit
def _fill_observation(
    env_index: int,
    positions: np.ndarray,
    velocities: np.ndarray,
    max_speed: float,
    observations: np.ndarray,
) -> None:
    """Write the positions, without any leading x, and then the clipped velocities."""
    position_count = observations.shape[1] - velocities.shape[1]
    for i in range(position_count):
        observations[env_index, i] = positions[env_index, positions.shape[1] - position_count + i]
    for i in range(velocities.shape[1]):
        observations[env_index, position_count + i] = min(
            max(velocities[env_index, i], -max_speed), max_speed
        )


@njit
def _fill_step_results(
    env_indices: np.ndarray,
    positions: np.ndarray,
    velocities: np.ndarray,
    last_x: np.ndarray,
    instabilities: np.ndarray,
    healthy: np.ndarray,
    max_healthy_speed: float,
    runs_forward: bool,
    seconds_per_step: float,
    rounds_as_gymnasium: bool,
    control_cost: float,
    alive_bonus: float,
    terminal_bonus: float,
    max_speed: float,
    controls: np.ndarray,
    observations: np.ndarray,
    rewards: np.ndarray,
    statuses: np.ndarray,
) -> None:
    """Fill in the observation, reward and termination status of `env_indices` after a step.

    Args:
        last_x: Each environment's first coordinate before the step. It is updated here.
        instabilities: Each environment's instability warning counters.
        healthy: (coordinates, 2), the range within which each position must stay.
        terminal_bonus: Replaces `alive_bonus` on the step that ends an episode.
    """
    for env_index in env_indices:
        _fill_observation(env_index, positions, velocities, max_speed, observations)
        status = RUNNING
        for i in range(len(healthy)):
            if not healthy[i, 0] < positions[env_index, i] < healthy[i, 1]:
                status = TERMINATED
            if not abs(velocities[env_index, i]) < max_healthy_speed:
                status = TERMINATED
        reward = alive_bonus if status == RUNNING else terminal_bonus
        distance = positions[env_index, 0] - last_x[env_index] if runs_forward else 0.0
        if rounds_as_gymnasium:
            squares = np.float32(0)
            for i in range(controls.shape[1]):
                squares += np.float32(controls[env_index, i]) * np.float32(controls[env_index, i])
            reward += distance / seconds_per_step
            reward -= float(np.float32(control_cost) * squares)
        else:
            reward += (1 / seconds_per_step) * distance
            for i in range(controls.shape[1]):
                reward -= control_cost * controls[env_index, i] ** 2
        for i in range(instabilities.shape[1]):
            if instabilities[env_index, i]:
                status = UNSTABLE
        last_x[env_index] = positions[env_index, 0]
        rewards[env_index], statuses[env_index] = reward, status


FLOOR = 0  # the first geom


def has_self_collisions(model: mujoco.MjModel) -> bool:
    """Return whether two of the robot's geoms can collide, as Hopper's can."""
    types, affinities = model.geom_contype[FLOOR + 1 :], model.geom_conaffinity[FLOOR + 1 :]
    return bool((types[:, None] & affinities).any())


def build_optimized_model(env: Any) -> mujoco.MjModel:
    """Build a faster model for `env` with identical trajectories, if it has no self-collisions.

    Explicit floor contact pairs avoid MuJoCo's collision search, about a seventh of a step.
    """
    model, spec = env.model, mujoco.MjSpec.from_file(env.fullpath)
    for decoration in (*spec.cameras, *spec.lights):
        spec.delete(decoration)
    for geom in range(FLOOR + 1, model.ngeom):
        pair = [FLOOR, geom]
        if (model.geom_contype[pair] & model.geom_conaffinity[pair[::-1]]).any():
            # MuJoCo's own rules for combining two geoms of equal priority.
            sliding, twisting, rolling = model.geom_friction[pair].max(0)
            spec.add_pair(
                geomname1=model.geom(FLOOR).name,
                geomname2=model.geom(geom).name,
                condim=model.geom_condim[pair].max(),
                friction=[sliding, sliding, twisting, rolling, rolling],
                solref=model.geom_solref[pair].mean(0),
                solimp=model.geom_solimp[pair].mean(0),
                margin=model.geom_margin[pair].sum(),
            )
    for geom_spec in spec.geoms:
        geom_spec.contype = geom_spec.conaffinity = 0
    spec.compiler.discardvisual = True  # shapes that touch nothing keep only their inertia
    spec.compiler.inertiafromgeom = mujoco.mjtInertiaFromGeom.mjINERTIAFROMGEOM_AUTO
    spec.option.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_ISLAND)  # one body tree, one island
    if not spec.pairs:
        spec.option.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_CONTACT)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*settotalmass")
        return spec.compile()
