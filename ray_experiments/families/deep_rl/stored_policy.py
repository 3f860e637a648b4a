"""Loads a run's final policy from the store, to evaluate it or to render an episode."""

import functools
from collections.abc import Iterator
from contextlib import ExitStack

import numpy as np

from ray_experiments.algos.common.evaluation import compute_greedy_returns
from ray_experiments.algos.common.policy import Policy
from ray_experiments.core.stored import StoredStudy, Video
from ray_experiments.core.work import RunId
from ray_experiments.envs.control.probe import preserve_global_generators
from ray_experiments.envs.control.render import record_episode
from ray_experiments.errors import InputError
from ray_experiments.families.deep_rl.resolver import load_env_info
from ray_experiments.families.deep_rl.spec import AlgorithmSpec, EnvNotes
from ray_experiments.families.environments.config import ControlInputs
from ray_experiments.families.environments.evaluation import FIRST_FINAL_SEED
from ray_experiments.families.environments.source import EnvSource
from ray_experiments.families.logged_runs import load_stored_arrays


class StoredPolicy:
    """The policy with which the run `run_id` ended."""

    def __init__(self, study: StoredStudy, run_id: RunId, spec: AlgorithmSpec) -> None:
        key, run, fresh = run_id
        self._study, self._run = study, run
        self._setting, instance = study.planned[key]
        arrays = load_stored_arrays(study, [key], fresh).get(run_id)
        if arrays is None or run >= study.scores([key], fresh).shape[2]:
            raise InputError(f"{'rerun' if fresh else 'run'} {run} of that instance is not stored")
        info = load_env_info(EnvNotes.from_setting(self._setting), self._get_source, play=False)
        parameters = instance.parameters
        self._ep_len = parameters["ep_len"]
        self.policy = Policy(
            arrays["policy"],
            info.observations,
            info.actions,
            parameters["n_layers"],
            parameters["size"],
            parameters.get("activation", "tanh"),
            arrays.get("normalizer"),
            clip=spec.clips_mujoco_actions or not info.gymnasium_mujoco,
            layer_norm=parameters.get("layer_norm", False),
            **spec.get_policy_options(parameters),
        )

    def compute_returns(self, episodes: int) -> np.ndarray:
        """Play `episodes` episodes greedily, on seeds that are the same for every policy."""
        seeds = range(FIRST_FINAL_SEED, FIRST_FINAL_SEED + episodes)
        with preserve_global_generators(), self._get_source().open_definition() as definition:
            return compute_greedy_returns(self.policy, definition, seeds, self._ep_len)

    def render_video(self, max_fps: float) -> Video:
        """Render one episode, with actions sampled as in training."""
        if not np.isfinite(self.policy.vector).all():
            raise InputError(f"run {self._run} diverged, so its policy cannot act")
        act = functools.partial(self.policy, rng=np.random.default_rng(self._run))
        with ExitStack() as stack:
            definition = stack.enter_context(self._get_source().open_definition())
            recording = record_episode(definition, act, self._ep_len, self._run, max_fps)
            frames = _yield_then_close(recording.frames, stack.pop_all())
        return Video(frames, recording.fps, recording.rewards)

    def _get_source(self) -> EnvSource:
        inputs = ControlInputs.model_validate(self._setting.inputs)
        objects = self._study.plan.objects.get(self._setting.key)
        return EnvSource(inputs, self._study.data(self._setting), objects, self._setting.directory)


def _yield_then_close(frames: Iterator[np.ndarray], stack: ExitStack) -> Iterator[np.ndarray]:
    with stack:
        yield from frames
