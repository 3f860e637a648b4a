"""The start-up probe: a few episodes that check an environment's API and its repeatability."""

import copy
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np

from ray_experiments.envs.control.gymnasium_batch import convert_reward, seed_global_generators
from ray_experiments.envs.control.spaces import ActionSpace, ObservationSpace
from ray_experiments.errors import InputError

# The first pass ends at any of these limits, but plays at least two episodes.
MAX_EPISODES = 30
MAX_STEPS = 1000
MAX_SECONDS = 1.0
MIN_STEPS = 5  # An environment that raises within this many steps is rejected.

RESET_CONTRACT = "Gymnasium requires reset(*, seed=None, options=None) -> (observation, info)."
STEP_CONTRACT = (
    "Gymnasium requires step(action) -> (observation, reward, terminated, truncated, info)."
)


@dataclass(frozen=True)
class ProbeResult:
    """The measurements of the probe. `EnvInfo` documents each field."""

    seconds_per_step: float
    episode_steps: float
    repeatable: bool
    independent: bool


@dataclass
class _Episode:
    """A seed, the actions taken, and a hash of what the reset and each step returned."""

    seed: int
    actions: list[Any] = field(default_factory=list)
    hashes: list[int] = field(default_factory=list)


def probe_env(create_env: Callable[[], gym.Env]) -> ProbeResult:
    """Play random episodes in one copy of the environment, and replay them in another.

    Raises:
        InputError: If the environment fails, or returns what Gymnasium's API does not allow.
    """
    with preserve_global_generators():
        with create_env() as env:
            player = _CheckedEnv(env)
            episodes = _play_episodes(player)
        with create_env() as env:
            replayer = _CheckedEnv(env)
            # In reverse, so that each episode has other predecessors than in the first pass.
            repeatable = all(_is_repeatable(episode, replayer) for episode in reversed(episodes))
            independent = repeatable and _is_independent(episodes[0], replayer, create_env)
    seconds_per_step = statistics.median(player.step_seconds)
    episode_steps = statistics.mean(len(episode.actions) for episode in episodes)
    return ProbeResult(seconds_per_step, episode_steps, repeatable, independent)


def _play_episodes(env: "_CheckedEnv") -> list[_Episode]:
    episodes: list[_Episode] = []
    started = time.perf_counter()

    def get_used_budget() -> float:
        seconds = time.perf_counter() - started
        return max(len(env.step_seconds) / MAX_STEPS, seconds / MAX_SECONDS)

    try:
        while len(episodes) < 2 or (len(episodes) < MAX_EPISODES and get_used_budget() < 1):
            episode = _Episode(seed=len(episodes))
            episode.hashes.append(env.reset(episode.seed))
            episodes.append(episode)
            allowed = 1.0 if len(episodes) > 1 else 0.5  # The first episode gets half the budget.
            while not env.ended and (
                len(episode.actions) < MIN_STEPS or get_used_budget() < allowed
            ):
                action = env.sample_action()
                episode.hashes.append(env.step(action))
                episode.actions.append(action)
    except _EnvCallError:
        # Training may never get this far, for example if `ep_len` cuts its episodes short.
        if len(env.step_seconds) < MIN_STEPS:
            raise
    return episodes


def _is_repeatable(
    episode: _Episode, env: "_CheckedEnv", before_step: Callable[[], None] = lambda: None
) -> bool:
    """Return whether `episode` replays identically. Call `before_step` before each step."""
    try:
        if env.reset(episode.seed) != episode.hashes[0]:
            return False
        for action, expected in zip(episode.actions, episode.hashes[1:], strict=True):
            before_step()
            if env.step(action) != expected:
                return False
    except _EnvCallError:
        return False
    return True


def _is_independent(
    episode: _Episode, env: "_CheckedEnv", create_env: Callable[[], gym.Env]
) -> bool:
    try:
        other = create_env()
    except InputError:  # Some simulators allow one copy at a time.
        return False
    with closing(other):
        other_env = _CheckedEnv(other)

        def step_other() -> None:
            if other_env.ended:
                other_env.reset(seed=MAX_EPISODES)
            other_env.step(other_env.sample_action())

        return _is_repeatable(episode, env, before_step=step_other)


class _EnvCallError(InputError):
    """The environment's own code raised an exception."""


class _CheckedEnv:
    """A wrapper that validates an environment's return values, and returns their hash."""

    def __init__(self, env: gym.Env) -> None:
        self._env = env
        self._observations = ObservationSpace(env.observation_space)
        self._actions = ActionSpace(env.action_space)
        self._rng = np.random.default_rng(0)
        self.ended = True  # so it needs a reset
        self.step_seconds: list[float] = []

    def sample_action(self) -> Any:
        """Return a random action, distributed like an untrained policy's."""
        if self._actions.discrete:
            return self._actions.from_row(self._rng.integers(self._actions.choices))
        row = self._rng.standard_normal(self._actions.columns)
        return self._actions.from_row(row.astype(np.float32))

    def reset(self, seed: int) -> int:
        seed_global_generators(seed)
        self.ended = False
        with _explain_failures(RESET_CONTRACT):
            result = self._env.reset(seed=seed)
        try:
            return self._hash_observation(result[0])
        except Exception as error:
            if isinstance(result, tuple | list) and len(result) == 2 and type(result[1]) is dict:
                raise self._create_observation_error("reset", error) from error
            raise InputError(f"its reset returns no info. {RESET_CONTRACT}") from error

    def step(self, action: Any) -> int:
        action = copy.copy(action)  # the environment may change it in place
        started = time.perf_counter()
        with _explain_failures(STEP_CONTRACT):
            result = self._env.step(action)
        self.step_seconds.append(time.perf_counter() - started)
        if not isinstance(result, tuple | list):
            raise InputError(f"its step returns a {type(result).__name__}. {STEP_CONTRACT}")
        if len(result) != 5:
            old = ", as the old Gym API did" if len(result) == 4 else ""
            raise InputError(f"its step returns {len(result)} values{old}. {STEP_CONTRACT}")
        observation, reward, terminated, truncated, _ = result
        try:
            reward_value = convert_reward(reward)
        except (TypeError, ValueError) as error:
            raise InputError(f"its reward must be one number, not {reward!r}.") from error
        try:
            flags = (bool(terminated), bool(truncated))
        except ValueError as error:
            raise InputError("terminated and truncated must each be true or false.") from error
        self.ended = any(flags)
        try:
            return hash((self._hash_observation(observation), repr(reward_value), flags))
        except Exception as error:
            raise self._create_observation_error("step", error) from error

    def _hash_observation(self, observation: Any) -> int:
        flat = self._observations.flatten(observation)
        if flat.dtype == object and None in flat:  # NumPy would turn it into NaN
            raise InputError("it is None.")
        return hash(flat.astype(np.float32).tobytes())

    def _create_observation_error(self, method: str, error: Exception) -> InputError:
        space = self._observations.space
        return InputError(f"its {method} returns an observation that does not fit {space}: {error}")


@contextmanager
def _explain_failures(contract: str) -> Iterator[None]:
    """Convert exceptions to `_EnvCallError`, citing `contract` if they suggest the old Gym API.

    A wrapper that unpacks an old-style result fails before the probe can inspect that result.
    """
    try:
        yield
    except Exception as error:
        message = f"it failed in its first steps: {error!r}."
        if "unpack" in str(error) or "unexpected keyword argument" in str(error):
            message += f" {contract}"
        raise _EnvCallError(message) from error


@contextmanager
def preserve_global_generators() -> Iterator[None]:
    """Restore the state of `random`, `numpy.random` and torch's CPU generator on exit."""
    python_state, numpy_state = random.getstate(), np.random.get_state()  # noqa: NPY002
    torch = sys.modules.get("torch")
    torch_state = torch.get_rng_state() if torch else None
    try:
        yield
    finally:
        if torch:
            torch.set_rng_state(torch_state)
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002
