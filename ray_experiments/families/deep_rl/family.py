"""The algorithm family that an `AlgorithmSpec` defines."""

import dataclasses
import json
import math
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import pandas as pd

from ray_experiments.algos.common.columns import COLUMNS, INTEGER_COLUMNS
from ray_experiments.core.registry import REGISTRY, get_family
from ray_experiments.core.resolution import Resolution, ResolutionRequest
from ray_experiments.core.schema import ADDED_LATER, extract_parameters
from ray_experiments.core.setting import Arrays, Instance, Setting
from ray_experiments.core.stored import LogColumns, StoredStudy, Video
from ray_experiments.core.work import RunBatch, RunId, Worker
from ray_experiments.errors import InputError
from ray_experiments.families.deep_rl.spec import AlgorithmSpec, EnvNotes
from ray_experiments.families.deep_rl.training import find_iteration_rows, get_metric_column
from ray_experiments.families.environments.config import DEFAULT_SCORE, ControlInputs, DeepRLConfig
from ray_experiments.families.environments.evaluation import EVAL_RETURN, get_evaluation_column
from ray_experiments.families.logged_runs import LoggedRunFamily
from ray_experiments.storage.filesystem import to_directory_name

if TYPE_CHECKING:
    from ray_experiments.algos.common.policy import Policy
    from ray_experiments.families.deep_rl.stored_policy import StoredPolicy

# With less sampling time per iteration than this, calling an actor costs more than it saves.
MIN_SECONDS_PER_ACTOR = 0.02
POLICY_BYTES = 40_000
# The cost of a step of an evaluation episode, beyond that of an environment that is not compiled
COMPILED_EVALUATION_STEP_SECONDS, EVALUATION_STEP_SECONDS = 1e-6, 20e-6
SHARED_SOURCE_MODULES = (
    "ray_experiments.envs.control.catalog",
    "ray_experiments.envs.control.lander",
    "ray_experiments.algos.common.evaluation",
)


def create_family(spec: AlgorithmSpec) -> DeepRLFamily:
    """Return the family of `spec`, to which a `Registration` then points."""
    return RolloutActorFamily(spec) if spec.get_max_actor_count else DeepRLFamily(spec)


class DeepRLFamily(LoggedRunFamily[DeepRLConfig]):
    """The family of one deep-RL algorithm.

    Attributes:
        parameters: The parameters of `spec.parameters_model`, by name.
    """

    config_model = DeepRLConfig
    length_fields = ("iterations", "total_steps")
    per_task_fields = ("env_kwargs", "wrappers")
    non_log_arrays = ("policy", "normalizer")
    integer_columns = INTEGER_COLUMNS

    def __init__(self, spec: AlgorithmSpec) -> None:
        self.spec = spec
        self.results_version, self.revisions = spec.results_version, spec.revisions
        self.source_modules = (*SHARED_SOURCE_MODULES, *spec.source_modules)
        self.libraries, self.runs_inline = spec.libraries, spec.runs_inline
        self.parameters = dict(extract_parameters(spec.parameters_model))
        for name in spec.later_parameters:
            annotation: Any = self.parameters[name].annotation
            self.parameters[name] = dataclasses.replace(
                self.parameters[name], annotation=Annotated[annotation, ADDED_LATER]
            )

    def list_algorithms(self, config: DeepRLConfig) -> list[str]:
        return [self.spec.name] if config.env is not None else []

    def resolve(self, config: DeepRLConfig, request: ResolutionRequest) -> Resolution:
        from ray_experiments.families.deep_rl.resolver import resolve_algorithm

        if config.device == "cuda":
            if not (gpu_family := REGISTRY[self.spec.family_name].gpu_family):
                raise InputError(f"device cuda supports only PPO, not {self.spec.name}")
            return get_family(gpu_family).resolve(config, request)
        return resolve_algorithm(self.spec, self.parameters, config, request)

    def build_catalog(self) -> Mapping[str, Sequence[Sequence[str]]]:
        defaults = " ".join(
            f"{name}={'null' if parameter.default is None else parameter.default}"
            for name, parameter in self.parameters.items()
        )
        algorithms = [(self.spec.name, defaults)]
        return {"Control algorithms": algorithms, **self.spec.build_extra_catalog()}

    def list_run_seeds(self, setting: Setting, study_seed: int, run_count: int) -> set[Hashable]:
        """Return the sweep's seeds. Those of reruns are at a fixed offset from them."""
        inputs = ControlInputs.model_validate(setting.inputs | {"seed": study_seed})
        return {inputs.get_run_seed(run) for run in range(run_count)}

    def create_worker(self) -> Worker:
        from ray_experiments.families.deep_rl.worker import DeepRLWorker

        return DeepRLWorker(self.spec)

    def estimate_run_seconds(self, setting: Setting, instance: Instance) -> float | None:
        seconds = self.spec.estimate_seconds(setting, instance)
        return seconds and seconds + self._estimate_evaluation_seconds(setting, instance)

    def uses_simd(self, setting: Setting) -> bool:
        return self.spec.uses_simd(setting)

    def estimate_disk_bytes(self, run_batch: RunBatch) -> int:
        row_count = sum(self.spec.count_log_rows(run_batch.setting, x) for x in run_batch.instances)
        log_bytes = len(run_batch.runs) * row_count * len(self.spec.log_columns) * 8
        return log_bytes + run_batch.run_count * POLICY_BYTES

    def count_run_steps(self, study: StoredStudy, keys: list[int]) -> list[int]:
        keys = [key for key in keys if study.planned[key][0].inputs["total_steps"]]
        return [
            int(log["TimestepsSoFar"][-1])
            for run_id, log in self.load_score_arrays(study, keys, fresh=False).items()
            # A run that diverged stopped before `total_steps`.
            if log["TimestepsSoFar"][-1] >= study.planned[run_id.instance][0].inputs["total_steps"]
        ]

    def get_log_columns(self, setting: Setting) -> LogColumns:
        counts_iterations = setting.inputs["iterations"] is not None
        iteration = "Iteration" if counts_iterations else None
        score = get_metric_column(setting.measure.name)
        evaluation = get_evaluation_column(setting.inputs)
        return LogColumns(score, "TimestepsSoFar", iteration, "Time", evaluation)

    def get_default_metric(self, setting: Setting) -> str:
        return DEFAULT_SCORE

    def read_partial_log(self, setting: Setting, checkpoint: Mapping[str, np.ndarray]) -> Arrays:
        names = (*self.spec.log_columns, EVAL_RETURN)
        return {name: checkpoint[name] for name in names if name in checkpoint}

    def resumes_runs(self, setting: Setting) -> bool:
        notes = EnvNotes.from_setting(setting)
        is_splittable = notes.independent if self.spec.needs_independent_envs else notes.repeatable
        return self.spec.has_checkpoints and is_splittable

    def load_policy(self, study: StoredStudy, run_id: RunId) -> Policy:
        return self._load_stored_policy(study, run_id).policy

    def evaluate_policy(self, study: StoredStudy, run_id: RunId, episodes: int) -> np.ndarray:
        return self._load_stored_policy(study, run_id).compute_returns(episodes)

    def render_video(
        self, study: StoredStudy, key: int, run: int, title: str, max_fps: float
    ) -> Video:
        return self._load_stored_policy(study, RunId(key, run)).render_video(max_fps)

    def format_course_logs(self, study: StoredStudy, names: Mapping[int, str]) -> dict[Path, str]:
        files: dict[Path, str] = {}
        for (key, run, _), log in self.load_run_logs(study, list(names), fresh=False).items():
            files |= _format_course_log(names[key], *study.planned[key], run, log)
        return files

    def _estimate_evaluation_seconds(self, setting: Setting, instance: Instance) -> float:
        """Assume that episodes last half of their time limit."""
        inputs = setting.inputs
        if "evaluation" not in inputs:
            return 0.0
        env, every = EnvNotes.from_setting(setting), inputs["evaluation"]["every"]
        steps = inputs["total_steps"] or inputs["iterations"] * instance.parameters["batch_size"]
        episode_count = math.ceil(steps / every) * inputs["evaluation"]["episodes"]
        limit = instance.parameters["ep_len"] or env.step_limit or 2 * env.episode_steps
        step_seconds = env.seconds_per_step + EVALUATION_STEP_SECONDS
        if inputs.get("compiled_task"):
            step_seconds = COMPILED_EVALUATION_STEP_SECONDS
        return episode_count * limit / 2 * step_seconds

    def _load_stored_policy(self, study: StoredStudy, run_id: RunId) -> StoredPolicy:
        from ray_experiments.families.deep_rl.stored_policy import StoredPolicy

        return StoredPolicy(study, run_id, self.spec)


class RolloutActorFamily(DeepRLFamily):
    """The family of an algorithm that can sample with rollout actors."""

    def recommend_actor_count(self, run_batch: RunBatch, idle_cpus: int) -> int:
        assert self.spec.get_max_actor_count
        setting, instance = run_batch.setting, run_batch.instances[0]
        notes = EnvNotes.from_setting(setting)
        sampling_seconds = instance.parameters["batch_size"] * notes.seconds_per_step
        actor_count = min(
            idle_cpus,
            int(sampling_seconds / MIN_SECONDS_PER_ACTOR),
            self.spec.get_max_actor_count(setting, instance),
        )
        return actor_count if actor_count > 1 and notes.repeatable else 0


def _format_course_log(
    name: str, setting: Setting, instance: Instance, run: int, log: Arrays
) -> dict[Path, str]:
    """Return a run's NAME/SEED/log.txt and params.json, for the CS294-112 plotting script."""
    inputs = ControlInputs.model_validate(setting.inputs)
    seed = inputs.get_run_seed(run)
    # The key distinguishes long names that `to_directory_name` truncates to the same prefix.
    directory = Path(f"{to_directory_name(name)}_{instance.key % 16**6:06x}", str(seed))
    metadata = {"exp_name": name, "env_name": inputs.env, "seed": seed} | instance.parameters
    table = pd.DataFrame({column: log[column] for column in COLUMNS})[find_iteration_rows(log)]
    table = table.astype(dict.fromkeys(INTEGER_COLUMNS, int))
    return {
        directory / "params.json": json.dumps(metadata, indent=2),
        directory / "log.txt": table.to_csv(sep="\t", index=False),
    }
