"""Plays evaluation episodes with a `Policy`'s most likely actions.

Each call creates its own environment, and restores the global random generators afterwards.
"""

import math
from collections.abc import Sequence
from contextlib import closing

import numpy as np

from ray_experiments.algos.common.policy import Policy, forward_rows, get_center_and_radius
from ray_experiments.envs.control import catalog
from ray_experiments.envs.control.batched import RUNNING, BatchedEnv
from ray_experiments.envs.control.classic import batch as classic
from ray_experiments.envs.control.episodes import get_evaluation_step_limit
from ray_experiments.envs.control.factory import EnvDefinition
from ray_experiments.envs.control.probe import preserve_global_generators
from ray_experiments.jit import njit


def compute_greedy_returns(
    policy: Policy, definition: EnvDefinition, seeds: Sequence[int], ep_len: int | None = None
) -> np.ndarray:
    """Return one greedy episode's undiscounted return per seed, with `ep_len` as any time limit.

    A policy whose weights are not finite cannot act, and gets −∞.
    """
    if not np.isfinite(policy.vector).all():
        return np.full(len(seeds), -math.inf)
    limit = get_evaluation_step_limit(definition, ep_len)
    returns = np.zeros(len(seeds))
    with (
        preserve_global_generators(),
        closing(catalog.make_batched(definition, clip=policy.clip, ep_len=ep_len)) as envs,
    ):
        for first in range(0, len(seeds), envs.width):
            group = seeds[first : first + envs.width]
            for env_index, seed in enumerate(group):
                envs.reset(env_index, seed)
            _play_episodes(policy, envs, limit, returns[first : first + len(group)])
    return returns


def _play_episodes(policy: Policy, envs: BatchedEnv, limit: int, returns: np.ndarray) -> None:
    """Play the first `len(returns)` episodes of `envs`, and add their rewards to `returns`."""
    if isinstance(envs, classic.ClassicBatch):
        *network, choices = policy.kernel_arguments
        squashing = np.empty(0, np.float32)
        if policy.squashed:
            squashing = get_center_and_radius(policy.actions).ravel()
        episodes = envs.task, envs.states, envs.observations, limit, returns
        _play_classic_episodes(*network, policy.layer_norm, len(choices) > 0, squashing, *episodes)
        return
    env_indices = np.arange(len(returns))
    for _ in range(limit):
        outputs = policy.compute_outputs(envs.observations[env_indices])
        envs.actions[env_indices] = policy.select_greedy_actions(outputs)
        envs.step(env_indices)
        returns[env_indices] += envs.rewards[env_indices]
        env_indices = env_indices[envs.statuses[env_indices] == RUNNING]
        if len(env_indices) == 0:
            break


@njit(error_model="numpy")
def _play_classic_episodes(
    weights: np.ndarray,
    widths: np.ndarray,
    relu: bool,
    normalizer: np.ndarray,
    layer_norm: bool,
    is_discrete: bool,
    squashing: np.ndarray,
    task: int,
    states: np.ndarray,
    observations: np.ndarray,
    limit: int,
    returns: np.ndarray,
) -> None:
    """Implement `_play_episodes` for a compiled task, whose action is a single number.

    `squashing` is the center and radius of a squashed policy's actions, and otherwise empty.
    """
    for episode in range(len(returns)):
        rows = observations[episode : episode + 1]
        for _ in range(limit):
            outputs = forward_rows(weights, widths, relu, normalizer, rows, layer_norm)
            action = np.float64(outputs[0, 0])
            if is_discrete:
                best = 0
                for choice in range(outputs.shape[1]):
                    best = choice if outputs[0, choice] > outputs[0, best] else best
                action = np.float64(best)
            elif len(squashing):
                action = np.float64(squashing[0] + squashing[1] * np.tanh(outputs[0, 0]))
            reward, status = classic.step(task, states[episode], action, observations[episode])
            returns[episode] += reward
            if status != RUNNING:
                break
