"""Resolves a study's `env`, `env_kwargs` and `wrappers` to the inputs that identify them."""

import dataclasses
import logging
import os
import pkgutil
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass
from typing import Any

import gymnasium as gym

from ray_experiments import provenance
from ray_experiments.core.resolution import ResolutionRequest
from ray_experiments.envs.control.factory import (
    EnvDefinition,
    WrapperDefinition,
    get_source_name,
    make_env,
    resolve_env_id,
)
from ray_experiments.envs.control.gymnasium_batch import seed_global_generators
from ray_experiments.envs.control.probe import preserve_global_generators
from ray_experiments.envs.prediction.task import compute_array_digest
from ray_experiments.errors import InputError
from ray_experiments.families.environments import exact_json
from ray_experiments.families.environments.config import EnvConfig, EnvInputs
from ray_experiments.families.environments.source import (
    EnvObjects,
    EnvSource,
    get_entry_module,
    list_local_specs,
    make_spec_portable,
    use_temporary_registry,
)
from ray_experiments.hashing import compute_digest
from ray_experiments.provenance.importing import make_absolute
from ray_experiments.provenance.objects import find_module_patches, is_defined_by_user

# An environment is stepped with random actions to observe which modules and files it uses. The
# limits are counts and not durations, so that a key does not depend on the machine's speed.
PROBE_EPISODES, PROBE_STEPS = 20, 300
STALL_TIMEOUT_SECONDS = 60

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ResolvedEnv:
    """A study's environment, with the code that its key covers.

    Attributes:
        code: For `Setting.code`: a digest of each of the user's files and definitions, by name.
        runs_user_code: Whether making it runs any code but Gymnasium's and rlsweep's.
    """

    source: EnvSource
    code: dict[str, str]
    runs_user_code: bool


def resolve_environment(config: EnvConfig, request: ResolutionRequest) -> ResolvedEnv:
    """Locate the environment and the user code and data that it needs. Any spaces are accepted.

    Raises:
        InputError: If the environment cannot be created.
    """
    definition = _parse_definition(config)
    source, object_digests, modules = _identify_env(definition)
    listed_files = [str(request.files.resolve_path(name, "files")) for name in request.common.files]
    is_builtin = source.objects is None and all(name in ("", "gymnasium") for name in modules)
    if is_builtin and not listed_files:
        with source.open_definition() as loaded:
            env_name, notice = resolve_env_id(loaded.name)
        bundle: provenance.Bundle = {}
    else:
        with isolate_probe(definition.name), use_temporary_registry():
            bundle, (env_name, notice) = provenance.gather(
                lambda: _trace_env(source),
                request.files.get_directory("env"),
                files=listed_files,
                modules=modules,
                arguments=[definition.kwargs, *(wrapper.kwargs for wrapper in definition.wrappers)],
            )
    if notice:
        log.warning(notice)

    code = dict(object_digests)
    for name, content in provenance.read_files(bundle).items():
        code[name] = compute_digest(content)
        request.files.offer_file(name, content)
    changes = {"env": env_name, "data": compute_array_digest(bundle) if bundle else None}
    directory = None if is_builtin else str(make_absolute(request.files.get_directory("env")))
    source = EnvSource(source.inputs.model_copy(update=changes), bundle, source.objects, directory)
    return ResolvedEnv(source, code, runs_user_code=not is_builtin)


@contextmanager
def isolate_probe(name: str) -> Iterator[None]:
    """Isolate code that probes the environment `name` before its study runs.

    Its output is discarded, and a warning is logged after `STALL_TIMEOUT_SECONDS`. Breakpoints are
    disabled, since their prompt would be discarded too.
    """
    message = (
        f"{name} has not finished its first steps after {STALL_TIMEOUT_SECONDS} s. It may be stuck."
    )
    timer = threading.Timer(STALL_TIMEOUT_SECONDS, log.warning, [message])
    timer.daemon = True
    timer.start()
    breakpoint_hook, sys.breakpointhook = sys.breakpointhook, lambda *_, **__: None
    try:
        with (
            open(os.devnull, "w") as null_stream,  # noqa: PTH123
            redirect_stdout(null_stream),
            redirect_stderr(null_stream),
            preserve_global_generators(),
        ):
            yield
    finally:
        sys.breakpointhook = breakpoint_hook
        timer.cancel()


def _parse_definition(config: EnvConfig) -> EnvDefinition:
    source = config.env
    if isinstance(source, str):
        source = source.strip().removeprefix("__main__:")
    elif not callable(source):
        raise InputError(
            "env should be a Gymnasium id, a class, or a function that makes a new environment, "
            f"not {source!r:.80}"
        )
    return EnvDefinition(source, config.env_kwargs, tuple(map(_parse_wrapper, config.wrappers)))


def _parse_wrapper(raw_value: Any) -> WrapperDefinition:
    source, kwargs = raw_value, None
    if isinstance(raw_value, Mapping) and len(raw_value) == 1:
        [(source, kwargs)] = raw_value.items()
    if not (isinstance(source, str) or callable(source)) or not isinstance(kwargs, Mapping | None):
        raise InputError(
            "each of wrappers should be a name, such as gymnasium.wrappers.ClipAction, or "
            f"NAME: {{ARGUMENT: VALUE}}, not {raw_value!r:.80}"
        )
    if isinstance(source, str) and _get_top_level_module(source) == "__main__":
        source = pkgutil.resolve_name(source)
    if isinstance(source, type) and not is_defined_by_user(source):
        source = f"{source.__module__}:{source.__qualname__}"  # so that it can be stored by name
    return WrapperDefinition(source, dict(kwargs or {}))


def _identify_env(definition: EnvDefinition) -> tuple[EnvSource, dict[str, str], set[str]]:
    """Return the source without its files, its definitions' digests, and its imported modules."""
    wrappers = [
        (get_source_name(wrapper.source), exact_json.encode(wrapper.kwargs))
        for wrapper in definition.wrappers
    ]
    inputs = EnvInputs(
        env=definition.name,
        env_kwargs=exact_json.encode(definition.kwargs),
        wrappers=wrappers,
        data=None,
    )
    modules = {
        _get_top_level_module(wrapper.source)
        for wrapper in definition.wrappers
        if isinstance(wrapper.source, str)
    }
    specs = list_local_specs()
    if isinstance(definition.source, str):
        module, _, name = definition.source.rpartition(":")
        modules.add(module)
        if module:
            specs = []  # importing the module registers its ids
        else:
            definition = dataclasses.replace(definition, source=resolve_env_id(name)[0])
            specs = [spec for spec in specs if spec.id == definition.source]
    else:
        # A factory may call `gymnasium.make` with an id that the script has registered.
        pickled = provenance.send(definition.source)
        specs = [spec for spec in specs if spec.id.encode() in pickled]

    sources = [definition.source, *(wrapper.source for wrapper in definition.wrappers)]
    arguments = [inputs.env_kwargs, *(kwargs for _, kwargs in wrappers)]
    if not specs and not any(map(callable, sources)) and exact_json.is_complete(arguments):
        return EnvSource(inputs), {}, modules
    objects = EnvObjects(definition, [make_spec_portable(spec) for spec in specs])
    imported = provenance.compute_fingerprint(objects).modules
    patches = find_module_patches(lambda file: not imported.isdisjoint([file.stem, *file.parts]))
    fingerprint = provenance.compute_fingerprint(objects, patches)
    modules |= fingerprint.modules | {get_entry_module(spec) for spec in specs}
    inputs.env_objects = fingerprint.digest
    return EnvSource(inputs, objects=provenance.send(objects, patches)), fingerprint.parts, modules


def _get_top_level_module(name: str) -> str:
    """Return the top-level module of "package.module.Name" or "module:Name"."""
    return name.partition(":")[0].partition(".")[0]


def _trace_env(source: EnvSource) -> tuple[str, str | None]:
    """Create and step the environment. Return its resolved name, and any notice for the user."""
    with source.open_definition() as definition:
        # Errors in stepping are reported later, by the family that uses the environment.
        with make_env(definition) as env, suppress(Exception):
            _step_randomly(env)
        if isinstance(definition.source, str):
            return resolve_env_id(source.inputs.env)
        return definition.name, None


def _step_randomly(env: gym.Env) -> None:
    env.action_space.seed(0)
    steps = 0
    for seed in range(PROBE_EPISODES):
        seed_global_generators(seed)
        env.reset(seed=seed)
        is_done = False
        while not is_done and steps < PROBE_STEPS:
            _, _, terminated, truncated, _ = env.step(env.action_space.sample())
            steps, is_done = steps + 1, terminated or truncated
