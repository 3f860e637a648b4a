"""Trains RLlib's PPO, with the same environments, log and policy format as PG."""

import logging
import math
import tempfile
import warnings
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from ray_experiments.algos.common.columns import summarize_episodes
from ray_experiments.algos.common.policy import Policy
from ray_experiments.core.setting import Arrays
from ray_experiments.envs.control.factory import make_env
from ray_experiments.envs.control.gymnasium_batch import convert_reward
from ray_experiments.envs.control.spaces import ActionSpace, ObservationSpace
from ray_experiments.errors import InputError
from ray_experiments.execution.ray import session
from ray_experiments.families.deep_rl.training import TrainingRun

ENV_ID = "rlsweep/ForRLlib-v0"  # under which RLlib makes the environment, in this same process


class RLlibTrainer:
    """Trains on one core. A batch consists of complete episodes, so the log is comparable to PG's.

    RLlib's state is not plain arrays, so there are no checkpoints: an interrupted run starts over.
    """

    def __init__(self, run: TrainingRun) -> None:
        self._run = run
        if not session.is_running():
            raise InputError("RLlibPPO needs a Ray session, so it cannot use the inline engine")
        run.resources.enter_context(warnings.catch_warnings(action="ignore"))
        logging.disable(logging.WARNING)  # RLlib warns of its own API's changes, at any log level.
        run.resources.callback(logging.disable, logging.NOTSET)
        import torch
        from ray.rllib.algorithms.ppo import PPO

        torch.set_num_threads(1)
        self._episodes: list[tuple[float, int]] = []
        directory = run.resources.enter_context(tempfile.TemporaryDirectory(prefix="rlsweep-"))

        class PPOWithoutLogs(PPO):
            def _setup_logdir(self) -> None:  # or else each run leaves a directory in ~/ray_results
                self._logdir = directory

        gym.register(ENV_ID, lambda **_: self._make_env(), disable_env_checker=True)
        run.resources.callback(gym.registry.pop, ENV_ID)
        self.algorithm = PPOWithoutLogs(self._build_config())
        run.resources.callback(self.algorithm.stop)

    def train_iteration(self) -> tuple[dict[str, float], bool]:
        self._episodes.clear()
        try:
            self.algorithm.train()
        except ValueError:  # PyTorch's distributions reject NaN.
            if self._is_finite():
                raise
        returns, lengths = np.array(self._episodes or [(math.nan, 0)]).T
        diverged = not (self._episodes and self._is_finite())
        return summarize_episodes(returns, lengths), diverged

    def get_policy(self) -> Policy:
        module = self.algorithm.learner_group._learner.module["default_policy"]
        weights = dict(module.named_parameters())
        names = [name for name in weights if "actor_encoder" in name or name.startswith("pi.")]
        names.sort(key=lambda name: "log_std" in name)  # a Policy holds these last
        vector = np.concatenate([weights[name].detach().numpy().T.ravel() for name in names])
        env, parameters = self._run.env, self._run.parameters
        return Policy(
            vector, env.observations, env.actions, parameters["n_layers"], parameters["size"]
        )

    def get_state(self) -> Arrays:
        return {}

    def _is_finite(self) -> bool:
        return bool(
            np.isfinite(self.get_policy().vector).all() and np.isfinite(self._episodes).all()
        )

    def _make_env(self) -> gym.Env:
        env = make_env(self._run.env_definition, self._run.parameters["ep_len"])
        return FlatEnv(
            env,
            self._run.inputs.clips_actions,
            on_episode=lambda total, length: self._episodes.append((total, length)),
        )

    def _build_config(self) -> Any:
        from ray.rllib.algorithms.ppo import PPOConfig

        parameters = self._run.parameters
        model = {
            "fcnet_hiddens": [parameters["size"]] * parameters["n_layers"],
            "fcnet_activation": "tanh",
            "free_log_std": not self._run.env.actions.discrete,
            "vf_share_layers": False,
        }
        return (
            PPOConfig()
            .environment(ENV_ID, normalize_actions=False, disable_env_checking=True)
            .env_runners(num_env_runners=0, batch_mode="complete_episodes")
            .rl_module(model_config=model)
            .training(
                train_batch_size_per_learner=parameters["batch_size"],
                minibatch_size=min(parameters["minibatch_size"], parameters["batch_size"]),
                num_epochs=parameters["epochs"],
                lr=parameters["learning_rate"],
                gamma=parameters["discount"],
                lambda_=parameters["gae_lambda"],
                clip_param=parameters["clip"],
                vf_clip_param=math.inf,  # RLlib's 10 stops the critic learning large returns.
            )
            .debugging(seed=self._run.seed % 2**32)
            .reporting(min_time_s_per_iteration=0)
        )


class FlatEnv(gym.Wrapper):
    """Flattens observations and actions as `Policy` does, and reports each completed episode.

    Args:
        clip: Whether Box actions are clipped to the space.
        on_episode: Called with the episode's return and its length.
    """

    def __init__(self, env: gym.Env, clip: bool, on_episode: Callable[[float, int], None]) -> None:
        super().__init__(env)
        self._observations = ObservationSpace(env.observation_space)
        self._actions = ActionSpace(env.action_space)
        self._clip, self._on_episode = clip, on_episode
        self._return, self._length = 0.0, 0
        self.observation_space = spaces.Box(-np.inf, np.inf, (self._observations.size,))
        choices = self._actions.choices
        if len(choices) == 0:
            self.action_space = spaces.Box(-np.inf, np.inf, (self._actions.columns,))
        elif len(choices) == 1:
            self.action_space = spaces.Discrete(choices[0])
        else:
            self.action_space = spaces.MultiDiscrete(choices)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        self._return, self._length = 0.0, 0
        return self._flatten(self.env.reset(seed=seed)[0]), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        env_action = self._actions.from_row(np.asarray(action), self._clip)
        observation, reward, terminated, truncated, _ = self.env.step(env_action)
        reward = convert_reward(reward)
        self._return += reward
        self._length += 1
        if terminated or truncated:
            self._on_episode(self._return, self._length)
        return self._flatten(observation), reward, bool(terminated), bool(truncated), {}

    def _flatten(self, observation: Any) -> np.ndarray:
        return self._observations.flatten(observation).astype(np.float32)
