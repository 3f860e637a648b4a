"""Resolves a deep-RL algorithm's study, and stores and restores its environment's description."""

import dataclasses
import importlib.metadata
import logging
from collections.abc import Callable, Mapping
from typing import Any

from ray_experiments.core.resolution import Resolution, ResolutionRequest, ResolvedAlgorithm
from ray_experiments.core.schema import Parameter
from ray_experiments.core.setting import Measure, Setting, compute_setting_key
from ray_experiments.envs.control import catalog
from ray_experiments.envs.control.catalog import EnvInfo
from ray_experiments.envs.control.descriptions import get_task_description
from ray_experiments.envs.control.spaces import (
    ActionSpace,
    ObservationSpace,
    deserialize_space,
    serialize_space,
)
from ray_experiments.errors import InputError, make_unknown_name_error
from ray_experiments.families.deep_rl.spec import AlgorithmSpec, EnvNotes
from ray_experiments.families.deep_rl.training import RETURN_COLUMN
from ray_experiments.families.environments.config import (
    DEFAULT_ITERATIONS,
    DEFAULT_SCORE,
    DEFAULT_SEED,
    ControlInputs,
    DeepRLConfig,
)
from ray_experiments.families.environments.evaluation import EVAL_RETURN, MAX_EVALUATIONS
from ray_experiments.families.environments.resolver import (
    ResolvedEnv,
    isolate_probe,
    resolve_environment,
)
from ray_experiments.families.environments.source import EnvSource

# Gymnasium's tasks that clip an action before any use of it.
SELF_CLIPPING_ENVS = {
    "Pendulum-v1",
    "LunarLander-v3",
    "LunarLanderContinuous-v3",
    "BipedalWalker-v3",
    "BipedalWalkerHardcore-v3",
}
_SPACE_FIELDS = {"observation_space", "action_space"}

log = logging.getLogger(__name__)


def resolve_algorithm(
    spec: AlgorithmSpec,
    parameters: Mapping[str, Parameter],
    config: DeepRLConfig,
    request: ResolutionRequest,
) -> Resolution:
    """Implement `AlgorithmFamily.resolve`. The environment is probed once for all algorithms."""
    if config.iterations and config.total_steps:
        raise InputError("give iterations or total_steps, not both")
    if config.evaluation and (config.total_steps or 0) > config.evaluation.every * MAX_EVALUATIONS:
        raise InputError(
            f"evaluation: every={config.evaluation.every:,} is past the limit of "
            f"{MAX_EVALUATIONS:,} evaluations in a run of {config.total_steps:,} steps"
        )
    if __name__ not in request.memo:
        request.memo[__name__] = _resolve_and_probe(config, request)
    env, info = request.memo[__name__]
    rollout_actors = config.rollout_actors if info.repeatable else 0
    if spec.needs_independent_envs and info.repeatable and not info.independent:
        log.warning(
            f"{env.source.inputs.env} draws from the global random generators, so its copies "
            f"affect each other. Each run of {spec.name} uses one sampler, and starts over if it "
            "is interrupted. Drawing from self.np_random avoids that."
        )
        rollout_actors = 0

    inputs = _build_inputs(spec, config, request.common.seed, env, info)
    algorithm = ResolvedAlgorithm(
        _build_setting(spec, inputs, env, info, _resolve_measure(spec, config)),
        parameters,
        check=spec.create_grid_check(info),
        data=env.source.data,
        objects=env.source.objects,
    )
    if not spec.supports_actions(info.actions):
        requirement = f"needs {spec.supported_actions}, not {info.actions.space}"
        algorithm = ResolvedAlgorithm(algorithm.setting, parameters, unmet_requirement=requirement)
    length_field = "total_steps" if inputs.total_steps else "iterations"
    values: dict[str, Any] = {"seed": inputs.seed, length_field: getattr(inputs, length_field)}
    if inputs.env_objects is None:
        values["env"] = inputs.env
    run_count = request.common.runs or 1
    return Resolution({spec.name: algorithm}, run_count, values, rollout_actors=rollout_actors)


def _resolve_measure(spec: AlgorithmSpec, config: DeepRLConfig) -> Measure:
    """Return the study's `score` and `goal`. Raise InputError unless the algorithm logs that."""
    score = DEFAULT_SCORE if config.score == RETURN_COLUMN else config.score
    if score == EVAL_RETURN and config.evaluation is None:
        raise InputError(
            f"{spec.name} logs {EVAL_RETURN} only if the study has `evaluation`, as in "
            "`evaluation: {every: 5000, episodes: 10}`"
        )
    metrics = [DEFAULT_SCORE, *([EVAL_RETURN] if config.evaluation else []), *spec.log_columns]
    if score not in metrics:
        raise InputError(
            f"the score of {spec.name}: "
            f"{make_unknown_name_error('metric', score, metrics)} To score only your own code by "
            "it, move `score` into its entry, as in `NAME: {run: ..., score: ...}`"
        )
    return Measure(name=score, higher_is_better=config.goal == "max")


def _resolve_and_probe(
    config: DeepRLConfig, request: ResolutionRequest
) -> tuple[ResolvedEnv, EnvInfo]:
    env = resolve_environment(config, request)
    info = _probe_env(env.source, play=True)
    if not info.repeatable:
        log.warning(
            f"{env.source.inputs.env} gave different episodes for the same seed and actions, so it "
            "carries state between episodes or ignores its seed. Each run uses one sampler, and "
            "starts over if it is interrupted."
        )
    return env, info


def _build_inputs(
    spec: AlgorithmSpec, config: DeepRLConfig, seed: int | None, env: ResolvedEnv, info: EnvInfo
) -> ControlInputs:
    env_inputs = env.source.inputs
    clips_itself = env_inputs.env in SELF_CLIPPING_ENVS and not env_inputs.wrappers
    clipping_matters = info.actions.bounded and not clips_itself
    inputs = ControlInputs(
        **dict(env_inputs),
        seed=DEFAULT_SEED if seed is None else seed,
        iterations=None if config.total_steps else config.iterations or DEFAULT_ITERATIONS,
        total_steps=config.total_steps,
        evaluation=config.get_evaluation_schedule(),
        simulator=info.hashed_simulator,
        version=spec.results_version,
        # An algorithm that always clips has no need of this input.
        clips_actions=clipping_matters and not (spec.clips_mujoco_actions or info.gymnasium_mujoco),
    )
    return inputs.model_copy(update=spec.get_input_overrides(inputs))


def _build_setting(
    spec: AlgorithmSpec, inputs: ControlInputs, env: ResolvedEnv, info: EnvInfo, measure: Measure
) -> Setting:
    entries = inputs.to_json()
    notes = EnvNotes(
        observation_space=serialize_space(info.observations.space, bounds=False),
        action_space=serialize_space(info.actions.space, bounds=True),
        **{name: getattr(info, name) for name in EnvNotes.model_fields.keys() - _SPACE_FIELDS},
    )
    steps, iterations = inputs.total_steps, inputs.iterations
    return Setting(
        key=compute_setting_key(*(spec.hashed_names or (spec.family_name, spec.name)), entries),
        kind=spec.family_name,
        algorithm=spec.name,
        former_name=spec.hashed_names[1] if spec.hashed_names else None,
        inputs=entries,
        algorithm_inputs=["simulator", "version", "clips_actions", "compiled_task"],
        code=env.code,
        code_inputs=["data", "env_objects"],
        notes={"environment": notes.model_dump()},
        measure=measure,
        task=inputs.env,
        length=f"{steps:,} steps" if steps else f"{iterations:,} iterations",
        description=spec.description,
        task_description="" if inputs.env_objects else get_task_description(inputs.env),
        runs_user_code=env.runs_user_code,
        directory=env.source.directory,
    )


def _probe_env(source: EnvSource, play: bool) -> EnvInfo:
    """Call `catalog.describe` with the user's files available."""
    with isolate_probe(source.inputs.env), source.open_definition() as definition:
        return catalog.describe_env(definition, play)


def load_env_info(notes: EnvNotes, get_source: Callable[[], EnvSource], play: bool) -> EnvInfo:
    """Rebuild the description in `notes`. Probe the environment only if the spaces are missing."""
    if notes.observation_space is None or notes.action_space is None:
        info = _probe_env(get_source(), play)
        return dataclasses.replace(
            info,
            repeatable=info.repeatable and notes.repeatable,
            independent=info.independent and notes.independent,
        )
    return EnvInfo(
        ObservationSpace(deserialize_space(notes.observation_space)),
        ActionSpace(deserialize_space(notes.action_space)),
        **notes.model_dump(exclude=_SPACE_FIELDS),
    )


def check_simulator(planned: str, hashed: str, source: EnvSource) -> None:
    """Raise InputError if the installed libraries may give other numbers than those in a key.

    Args:
        planned: The libraries that the study was planned with, as "NAME VERSION, ...".
        hashed: The libraries in its key.
    """
    for library in planned.split(", "):
        name, version = library.split(" ")
        try:
            installed = f"{name} {importlib.metadata.version(name)}"
        except importlib.metadata.PackageNotFoundError:
            installed = f"no {name}"
        if installed != library:
            equivalents = _probe_env(source, play=False).hashed_simulator.split(", ")
            if set(equivalents) <= set(hashed.split(", ")):
                return
            raise InputError(f"the study is for {name} {version}, but this worker has {installed}")
