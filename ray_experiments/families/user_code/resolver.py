"""Resolves a study's `functions`, `commands` and `env` into settings."""

import functools
import json
import logging
import pickle
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ray_experiments.core.axes import Grid
from ray_experiments.core.resolution import Resolution, ResolutionRequest, ResolvedAlgorithm
from ray_experiments.core.schema import NoDefault, Parameter
from ray_experiments.core.setting import Measure, Setting, compute_setting_key
from ray_experiments.envs.control.descriptions import get_task_description
from ray_experiments.envs.prediction.task import compute_array_digest
from ray_experiments.errors import InputError, prefix_input_errors
from ray_experiments.families.environments import exact_json
from ray_experiments.families.environments.config import DEFAULT_SEED
from ray_experiments.families.user_code import code_files
from ray_experiments.families.user_code.code_files import ResolvedCode
from ray_experiments.families.user_code.commands.resolver import (
    check_grid,
    check_study,
    resolve_command,
)
from ray_experiments.families.user_code.commands.templates import get_study_fields
from ray_experiments.families.user_code.config import (
    CommandEntryConfig,
    FunctionEntryConfig,
    UserCodeConfig,
)
from ray_experiments.families.user_code.functions.resolver import resolve_function
from ray_experiments.families.user_code.functions.source_export import export_entry
from ray_experiments.families.user_code.rows import STEP
from ray_experiments.families.user_code.vectorized.batches import VectorOptions
from ray_experiments.hashing import compute_digest
from ray_experiments.provenance import Bundle, bundle

FAMILY_NAME = "own_code"
NO_TASK = "own task"

log = logging.getLogger(__name__)


def resolve(config: UserCodeConfig, request: ResolutionRequest, version: int) -> Resolution:
    """Return the requested functions and scripts on the study's environment."""
    seed = DEFAULT_SEED if request.common.seed is None else request.common.seed
    environment = resolve_study_environment(config, request)
    shared = environment.inputs | {
        "seed": seed,
        "total_steps": config.total_steps,
        "version": version,
    }
    script_count = len(config.commands.keys() & request.names)
    if config.evaluation and script_count == len(request.common.algorithms):
        raise InputError("evaluation is for built-in algorithms and `functions`, not `commands`")
    algorithms = {}
    for name in request.names:
        with prefix_input_errors(
            f"functions.{name}" if name in config.functions else f"commands.{name}"
        ):
            if not re.fullmatch(r"\w[\w ()+-]{0,39}", name):
                raise InputError("a name has up to 40 letters, digits, spaces and ()+-_")
            algorithms[name] = _resolve_algorithm(name, config, request, environment, shared)
    resolved_values: dict[str, Any] = {"seed": seed}
    if config.functions:
        entries = config.functions.items()
        resolved_values["functions"] = {
            name: export_entry(entry, request.files) for name, entry in entries
        }
    if environment.notice and any(map(_has_make_env_call, algorithms.values())):
        log.warning("In run.make_env(), %s", environment.notice)
    return Resolution(algorithms, request.common.runs or 1, keys=resolved_values)


def _resolve_algorithm(
    name: str,
    config: UserCodeConfig,
    request: ResolutionRequest,
    environment: StudyEnvironment,
    shared: dict[str, Any],
) -> ResolvedAlgorithm:
    raw_entry = (config.functions | config.commands)[name]
    entry = config.parse_entry(name)
    if entry.horizon == "total_steps" and not config.total_steps:
        raise InputError("`horizon: total_steps` needs the study key `total_steps`")
    if entry.score == STEP:
        raise InputError("`step` is the x axis, so it cannot be the score")
    resources, timeout = entry.parse_resources(), entry.parse_timeout()
    if name in config.functions:
        assert isinstance(entry, FunctionEntryConfig)
        code = _apply_vector_options(resolve_function(name, entry.run, request), entry)
    else:
        assert isinstance(entry, CommandEntryConfig)
        code = resolve_command(name, entry, request)
        if config.wrappers or not isinstance(config.env, str | int | float | None):
            raise InputError(
                "a script makes its own environment: it takes no class and no wrappers"
            )
        check_study(code.notes, get_study_fields(shared), request.common.runs or 1)
    code_files.offer_files(code.bundle, request)

    parts = environment.parts | code.parts
    # Where a file has a digest from each, both count.
    code_digest = compute_digest(json.dumps([environment.parts, code.parts], sort_keys=True))
    # The files' own bytes stay out of the key, or editing a comment would change it.
    # `score` and `goal` are constants here. See `rescoring.adopt_stored_keys`.
    inputs = shared | {"score": "return", "goal": "max", "code": code_digest}
    if config.evaluation and name in config.functions:
        inputs["evaluation"] = config.evaluation.model_dump()
    files = bundle.merge(code.bundle, environment.bundle)
    modules = [*code.notes.modules, *([] if environment.error else ["gymnasium"])]
    notes = {"timeout": timeout, "env_error": environment.error, "modules": modules}
    setting = Setting(
        key=compute_setting_key(FAMILY_NAME, name, inputs),
        kind=FAMILY_NAME,
        algorithm=name,
        inputs=inputs,
        data=compute_array_digest(files) if files else None,
        algorithm_inputs=["version", "simulator", "score", "goal", "code"],
        code=parts,
        code_inputs=["code", "env_objects"],
        notes=code.notes.model_dump() | notes,
        measure=Measure(
            name=entry.score,
            higher_is_better=entry.goal == "max",
            horizon=entry.horizon,
            is_declared_comparable=isinstance(raw_entry, Mapping) and "score" in raw_entry,
        ),
        task=shared["env"] or NO_TASK,
        length=f"{config.total_steps:,} steps" if config.total_steps else "",
        description=code.description,
        task_description=get_task_description(config.env) if isinstance(config.env, str) else "",
        resources=resources,
        runs_user_code=True,
        directory=str(code.directory),
        defaults=_collect_defaults(code),
    )
    objects = (code.pickled_function, environment.objects)
    return ResolvedAlgorithm(
        setting,
        code.parameters,
        other_parameters=Parameter() if code.accepts_any_parameter else None,
        has_own_defaults=True,
        check=functools.partial(_check_grid, code, entry.score),
        data=files,
        objects=pickle.dumps(objects) if any(objects) else None,
    )


def _apply_vector_options(code: ResolvedCode, entry: FunctionEntryConfig) -> ResolvedCode:
    """Mark a vectorized function. How its runs are batched stays out of the key."""
    entry.check_names(code.parameters, code.accepts_any_parameter)
    if entry.vectorize is None:
        return code
    options = VectorOptions.from_own_fields(dict(entry))
    notes = code.notes.model_copy(update={"vector_options": options, "has_checkpoints": False})
    return replace(code, notes=notes, parts=code.parts | {"the use of `vectorize`": "yes"})


def _collect_defaults(code: ResolvedCode) -> dict[str, Any]:
    parameters = code.parameters.items()
    return {name: x.default for name, x in parameters if not isinstance(x.default, NoDefault)}


def _has_make_env_call(algorithm: ResolvedAlgorithm) -> bool:
    code = [algorithm.objects or b"", *bundle.read_files(algorithm.data).values()]
    return any(b"make_env" in text for text in code)


def _check_grid(code: ResolvedCode, score: str, grid: Grid) -> None:
    if score in grid:
        raise InputError(f"{score!r} is the score, so it cannot name a parameter too")
    if code.notes.words:
        check_grid(code.notes, grid)
    if code.notes.vector_options:
        code.notes.vector_options.check_values(grid)


@dataclass(frozen=True)
class StudyEnvironment:
    """What a setting needs to know of the environment.

    Attributes:
        inputs: Its entries in `Setting.inputs`.
        parts: A digest of each of the user's files and definitions that it needs.
        objects: What a script or notebook defined for it, ready for workers.
        error: Why it cannot be made, if it cannot.
        notice: Names which id `make_env` takes in place of a retired or incomplete one.
    """

    inputs: dict[str, Any]
    bundle: Bundle = field(default_factory=dict)
    parts: dict[str, str] = field(default_factory=dict)
    objects: bytes | None = None
    error: str | None = None
    notice: str | None = None


def resolve_study_environment(
    config: UserCodeConfig, request: ResolutionRequest
) -> StudyEnvironment:
    """Resolve the study's `env`, if it has one.

    An id that cannot be made is not refused here, since the code may use it only as a label.
    """
    if config.env is None:
        if config.wrappers:
            raise InputError("wrappers needs an `env` to wrap")
        return _resolve_as_label(config, "the study has no `env`")
    if isinstance(config.env, int | float):
        config = config.model_copy(update={"env": str(config.env)})
    try:
        return _resolve_as_environment(config, request)
    except InputError as error:
        if config.wrappers or not isinstance(config.env, str):
            raise
        return _resolve_as_label(config, str(error))


def _resolve_as_label(config: UserCodeConfig, error: str) -> StudyEnvironment:
    env_kwargs = exact_json.encode(config.env_kwargs)
    if not exact_json.is_complete(env_kwargs):
        raise InputError(f"env_kwargs can hold objects only for an environment, but {error}")
    return StudyEnvironment({"env": config.env, "env_kwargs": env_kwargs}, error=error)


def _resolve_as_environment(config: UserCodeConfig, request: ResolutionRequest) -> StudyEnvironment:
    # These import Gymnasium, which a study without `env` does not need.
    from ray_experiments.envs.control.catalog import get_hashed_simulator
    from ray_experiments.envs.control.factory import make_env, resolve_env_id
    from ray_experiments.families.environments.resolver import isolate_probe, resolve_environment

    exact_config, notice = config, None
    if isinstance(config.env, str) and ":" not in config.env:
        # Otherwise the notice would be logged even where `env` is only a label.
        env_id, notice = resolve_env_id(config.env)
        exact_config = config.model_copy(update={"env": env_id})
    resolved = resolve_environment(exact_config, request)
    source = resolved.source
    with (
        isolate_probe(source.inputs.env),
        source.open_definition() as definition,
        make_env(definition) as env,
    ):
        inputs = source.inputs.to_json() | {"simulator": get_hashed_simulator(env)}
    del inputs["data"]  # `parts` stands for the files.
    if isinstance(config.env, str):
        inputs["env"] = config.env.removeprefix("__main__:")  # The user's code gets it as written.
    parts = resolved.code | code_files.compute_file_digests(source.data)
    return StudyEnvironment(inputs, source.data, parts, source.objects, notice=notice)
