"""Validates a raw config and resolves it into a plan, with the masked copy that reports show."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel

from ray_experiments.config.ablation import Ablation
from ray_experiments.config.grids import (
    apply_override,
    collect_defaults,
    parse_grid,
    parse_raw_grids,
    select_parameters,
    serialize_grid,
)
from ray_experiments.config.raw_config import (
    RawConfig,
    RawTaskConfig,
    expand_tasks,
    list_allowed_fields,
    list_per_task_fields,
    parse_task_entries,
)
from ray_experiments.config.search import check_pruning_columns, check_search_keys
from ray_experiments.config.spaces import (
    assign_constraints,
    build_narrowing_override,
    check_conditions,
    check_space,
)
from ray_experiments.config.task_support import remove_unsupported_sweeps
from ray_experiments.config.wandb_sweeps import check_translated_sweep
from ray_experiments.core.axes import Conditional, Derived, Grid, list_names_by_type
from ray_experiments.core.builtin_source import add_source_edits
from ray_experiments.core.family import AlgorithmFamily, SupportsGpuBatches
from ray_experiments.core.masking import mask_text, mask_value
from ray_experiments.core.packing import StudyFiles
from ray_experiments.core.plan import Plan, Sweep
from ray_experiments.core.registry import REGISTRY, get_family, select_families
from ray_experiments.core.resolution import Resolution, ResolutionRequest, ResolvedAlgorithm
from ray_experiments.core.schema import (
    CommonConfig,
    ConfigModel,
    RaceConfig,
    ReachConfig,
    SearchConfig,
    find_canonical_name,
)
from ray_experiments.core.setting import Setting
from ray_experiments.errors import InputError, make_unknown_name_error, prefix_input_errors
from ray_experiments.hashing import compute_digest

MIN_RUNS_TO_RERUN = 3  # With fewer, a rerun is too noisy to be worth its cost.
MAX_INSTANCES = 1_000_000
MAX_TOTAL_RUNS = 100_000_000
MAX_SOURCE_BYTES = 20 * 2**20  # of the user's files in all. Files past the limit are only named.


def resolve_plan(raw_config: RawConfig) -> Plan:
    """Validate the whole study and return its plan. Raise an InputError for the first error."""
    with prefix_input_errors(raw_config.origin):
        if raw_config.is_wandb_sweep:
            check_translated_sweep(raw_config.fields)
        families = _select_valid_families(raw_config.fields)
        common = _validate_common_config(raw_config.fields)
        files = StudyFiles(raw_config.directory)
        tasks = expand_tasks(raw_config, families, common.env_grid)
        resolutions = [_resolve_task(task, families, common, files) for task in tasks]
        plan = _build_plan(raw_config, common, tasks, resolutions)
        _check_sweeps(plan.sweeps, common, plan.runs)
        plan = remove_unsupported_sweeps(plan, resolutions)
        for sweeps in plan.group_sweeps_by_algorithm().values():
            check_conditions(sweeps[0], raw_config)
        config = _build_complete_config(raw_config, families, tasks, resolutions, plan)
        return _add_shared_study(plan, config, files)


def count_fresh_runs(
    sweep: Sweep, rerun: bool | int | None, search: SearchConfig | None, runs: int
) -> int:
    """Return how many runs on fresh seeds the winner of `sweep` gets."""
    if isinstance(rerun, bool):
        return runs if rerun else 0
    if rerun is not None:
        return rerun
    instance_count = search.size if search else sweep.size
    is_selected = instance_count > 1 and runs >= MIN_RUNS_TO_RERUN
    return runs if is_selected or get_family(sweep.setting.kind).always_reruns else 0


def _resolve_task(
    task: RawTaskConfig,
    families: list[AlgorithmFamily[Any]],
    common: CommonConfig,
    files: StudyFiles,
) -> Resolution:
    """Resolve every family's algorithms on `task`, in the study's order."""
    family_configs: dict[AlgorithmFamily[Any], ConfigModel] = {}
    families_by_algorithm: dict[str, AlgorithmFamily[Any]] = {}
    for family in families:
        family_configs[family] = family.config_model.from_own_fields(task.fields)
        for name in family.list_algorithms(family_configs[family]):
            # The study's own algorithm replaces a built-in one, so a new built-in breaks no study.
            earlier_name = find_canonical_name(name, families_by_algorithm)
            if earlier_name and families_by_algorithm.pop(earlier_name).algorithm_fields:
                raise InputError(f"two algorithms are called {name}. Give yours another name")
            families_by_algorithm[name] = family
    names = _canonicalize_algorithm_names(common, families_by_algorithm)

    # The copy shares its collections with `files`, which therefore records every offered file.
    task_files = dataclasses.replace(files, directories=task.directories)
    memo: dict[str, Any] = {}
    resolutions = []
    for family in dict.fromkeys(families_by_algorithm[name] for name in names):
        family_names = [name for name in names if families_by_algorithm[name] is family]
        request = ResolutionRequest(family_names, common, task_files, memo)
        resolutions.append(family.resolve(family_configs[family], request))
    algorithms = {
        name: dataclasses.replace(algorithm, setting=add_source_edits(algorithm.setting))
        for resolution in resolutions
        for name, algorithm in resolution.algorithms.items()
    }
    resolved_families = [get_family(algorithm.setting.kind) for algorithm in algorithms.values()]
    uses_device = any(isinstance(family, SupportsGpuBatches) for family in resolved_families)
    if task.fields.get("device") == "cuda" and not uses_device:
        raise InputError("device cuda is for PPO. Give your own code `resources: {gpus: 1}`")
    actor_counts = [
        resolution.rollout_actors
        for resolution in resolutions
        if resolution.rollout_actors is not None
    ]
    return Resolution(
        algorithms={name: algorithms[name] for name in names},
        runs=max(resolution.runs for resolution in resolutions),
        keys=_merge_defaults(resolutions),
        can_rerun=all(resolution.can_rerun for resolution in resolutions),
        sub_sample=resolutions[0].sub_sample,
        rollout_actors=actor_counts[0] if actor_counts else None,
    )


def _canonicalize_algorithm_names(common: CommonConfig, available: dict[str, Any]) -> list[str]:
    names = []
    for raw_name in common.algorithms:
        name = find_canonical_name(raw_name, available)
        if name is None:
            raise make_unknown_name_error("algorithm", raw_name, available)
        if name in names:
            raise InputError(f"algorithms: {name} is given twice")
        names.append(name)
    for raw_name in common.descriptions:
        if find_canonical_name(raw_name, available) is None:
            raise make_unknown_name_error("algorithm in descriptions", raw_name, names)
    return names


def _merge_defaults(resolutions: list[Resolution]) -> dict[str, Any]:
    """Merge the defaulted config values, omitting any on which two families differ."""
    config = {key: value for resolution in resolutions for key, value in resolution.keys.items()}
    return {
        key: value
        for key, value in config.items()
        if all(resolution.keys.get(key, value) == value for resolution in resolutions)
    }


def _build_plan(
    raw_config: RawConfig,
    common: CommonConfig,
    tasks: list[RawTaskConfig],
    resolutions: list[Resolution],
) -> Plan:
    runs = resolutions[0].runs
    if any(resolution.runs != runs for resolution in resolutions):
        raise InputError("the tasks have different numbers of runs by default, so give `runs`")
    if common.from_best and not all(resolution.can_rerun for resolution in resolutions):
        raise InputError("from_best needs new seeds, but `trajectories` are the same on any seed")
    copied_fields = ("name", "description", "select", "search", "normalize", "pip")
    sweeps, env_grid, data, objects = [], {}, {}, {}
    titles: dict[str, str] = {}  # of the tasks so far, by their first setting's key
    for task, resolution in zip(tasks, resolutions, strict=True):
        first = next(iter(resolution.algorithms.values())).setting
        title = mask_text(task.format_title(first.task))
        if first.key in titles:
            raise InputError(f"the tasks {titles[first.key]} and {title} are the same")
        if title in titles.values():
            raise InputError(f"two tasks are called {title}. Give each a `name`")
        titles[first.key] = title
        if task.arguments:
            env_grid[title] = task.arguments
        sweeps += _build_sweeps(raw_config, common, resolution, title)
        for algorithm in resolution.algorithms.values():
            if algorithm.setting.data:
                data[algorithm.setting.data] = algorithm.data
            if algorithm.objects is not None:
                objects[algorithm.setting.key] = algorithm.objects
    return Plan(
        **{key: getattr(common, key) for key in copied_fields},
        race=bool(common.race or (common.search and common.search.budget)),
        race_steps=common.race.steps if isinstance(common.race, RaceConfig) else [],
        runs=runs,
        is_ablation=bool(common.ablate),
        sweeps=sweeps,
        env_grid=env_grid,
        data=data,
        objects=objects,
        extends=list(raw_config.ancestors),
        sub_sample=resolutions[0].sub_sample,
        rollout_actors=resolutions[0].rollout_actors,
    )


def _build_sweeps(
    raw_config: RawConfig, common: CommonConfig, resolution: Resolution, task: str
) -> list[Sweep]:
    is_search, grids_by_algorithm = common.search is not None, {}
    entries = zip(resolution.algorithms.items(), common.algorithms.values(), strict=True)
    for (name, algorithm), entry in entries:
        with prefix_input_errors(f"algorithms.{name}"):
            grids_by_algorithm[name] = parse_raw_grids(entry, algorithm, is_search)

    grids_by_algorithm = apply_override(grids_by_algorithm, resolution.algorithms, raw_config)
    ablation = Ablation(common, grids_by_algorithm, resolution.algorithms, raw_config)
    grids_by_algorithm = ablation.raw_grids

    parameters_by_algorithm = {
        name: select_parameters(resolution.algorithms[name], raw_grids, common.constraints)
        for name, raw_grids in grids_by_algorithm.items()
    }
    with prefix_input_errors("constraints"):
        constraints = assign_constraints(common.constraints, parameters_by_algorithm)

    sweeps = []
    for name, raw_grids in grids_by_algorithm.items():
        algorithm, parameters = resolution.algorithms[name], parameters_by_algorithm[name]
        with prefix_input_errors(f"algorithms.{name}"):
            grids = [parse_grid(raw_grid, parameters, is_search) for raw_grid in raw_grids]
        sweep = Sweep(
            setting=_complete_setting(algorithm, common, task, grids),
            grids=grids,
            constraints=constraints[name],
            defaults=collect_defaults(parameters) if is_search else {},
            points=[] if is_search else None,
            bounds={
                name: parameter.bounds for name, parameter in parameters.items() if parameter.bounds
            },
            descriptions={
                name: parameter.description
                for name, parameter in parameters.items()
                if parameter.description
            },
        )
        with prefix_input_errors(f"algorithms.{name}"):
            check_space(sweep, algorithm, parameters)
        if resolution.can_rerun:
            # An ablation selects no winner.
            rerun = False if common.ablate and common.rerun is None else common.rerun
            fresh_runs = count_fresh_runs(sweep, rerun, common.search, resolution.runs)
            sweep = sweep.replace(fresh_runs=fresh_runs)
        sweeps.append(sweep)
    ablation.check_sweeps(sweeps)
    return sweeps


def _complete_setting(
    algorithm: ResolvedAlgorithm, common: CommonConfig, task: str, grids: list[Grid]
) -> Setting:
    """Return the algorithm's setting with the study's additions, which are not part of its key."""
    setting = algorithm.setting
    description_key = find_canonical_name(setting.algorithm, common.descriptions)
    optional_names = (
        [] if algorithm.has_own_defaults else list_names_by_type(grids, Conditional | Derived)
    )
    optional = {name: algorithm.parameters[name] for name in optional_names}
    updates = {
        "inactive_defaults": collect_defaults(optional),
        "task": task,
        "revisions": list(get_family(setting.kind).revisions),
        "later_defaults": {
            name: parameter.validate_value(parameter.default)
            for name, parameter in algorithm.parameters.items()
            if parameter.added_later
        },
        "description": common.descriptions.get(description_key or "", setting.description),
    }
    return setting.model_copy(update=updates)


def _build_complete_config(
    raw_config: RawConfig,
    families: list[AlgorithmFamily[Any]],
    tasks: list[RawTaskConfig],
    resolutions: list[Resolution],
    plan: Plan,
) -> dict[str, Any]:
    """Return the config with every default written out, and `override` and `extends` applied."""
    excluded_fields = ("override", "algorithms", "from_best")
    config = {key: value for key, value in raw_config.fields.items() if key not in excluded_fields}
    config["runs"] = plan.runs
    task_field, per_task_fields = families[0].task_field, list_per_task_fields(families)
    if len(tasks) == 1 and not isinstance(config.get(task_field), list) and not tasks[0].name:
        config |= {key: tasks[0].fields[key] for key in per_task_fields if key in tasks[0].fields}
        config |= resolutions[0].keys
    elif task_field in config:
        length_fields = {key for family in families for key in family.length_fields}
        entries = parse_task_entries(config[task_field], task_field)
        for task, resolution in zip(tasks, resolutions, strict=True):
            entries[task.index] |= {
                key: value for key, value in resolution.keys.items() if key in length_fields
            }
        config[task_field] = entries
    config |= {
        key: value for key, value in resolutions[0].keys.items() if key not in per_task_fields
    }
    config = {key: value for key, value in config.items() if value is not None}
    grid_count = 1 if plan.is_ablation else None  # `ablate` adds the others again.
    config["algorithms"] = {
        name: [serialize_grid(grid) for grid in sweeps[0].grids[:grid_count]]
        for name, sweeps in plan.group_sweeps_by_algorithm().items()
    }
    if override := build_narrowing_override(plan.sweeps):
        config["override"] = override
    return config


def _select_valid_families(config: dict[str, Any]) -> list[AlgorithmFamily[Any]]:
    """Return the families that `config` selects. Reject any key that none of them has."""
    families = select_families(config)
    if len({family.task_field for family in families}) == 1:
        allowed_fields = list_allowed_fields(config)
        for key in config:
            if key not in allowed_fields:
                raise _make_unknown_key_error(key, allowed_fields)
        return families
    if not families:
        all_fields = list_allowed_fields(
            [key for entry in REGISTRY.values() for key in entry.study_keys]
        )
        for key in config:
            if key not in all_fields:
                raise make_unknown_name_error("key", key, all_fields)
    raise InputError(
        "give either `task`, for TD, or `env`, for policy gradient and PPO. "
        "Your own `functions` and `commands` go with `env`, or need neither"
    )


def _validate_common_config(config: dict[str, Any]) -> CommonConfig:
    # Validated separately first, so that a misspelled key in them gets a suggestion.
    for key, model in (("select", ReachConfig), ("search", SearchConfig), ("race", RaceConfig)):
        if isinstance(config.get(key), dict):
            with prefix_input_errors(key):
                model.from_raw(config[key])
    common = CommonConfig.from_own_fields(config)
    if not common.algorithms:
        raise InputError("algorithms is empty")
    check_search_keys(common)
    return common


def _check_sweeps(sweeps: list[Sweep], common: CommonConfig, runs: int) -> None:
    """Reject a study that exceeds the size limits, or whose parts contradict each other."""
    instance_count = sum(common.search.size if common.search else sweep.size for sweep in sweeps)
    if instance_count > MAX_INSTANCES:
        raise InputError(f"{instance_count:,} instances are past the limit of {MAX_INSTANCES:,}")
    if instance_count * runs > MAX_TOTAL_RUNS:
        raise InputError(
            f"{instance_count:,} instances × {runs:,} runs are past the limit of "
            f"{MAX_TOTAL_RUNS:,} runs in all"
        )

    directions = {
        sweep.setting.measure.higher_is_better: sweep.setting.algorithm for sweep in sweeps
    }
    if len(directions) > 1:
        raise InputError(
            f"higher scores are better for {directions[True]} and lower ones for "
            f"{directions[False]}, so they cannot share a study"
        )

    _check_measures(sweeps)
    check_pruning_columns(common, sweeps)

    if isinstance(common.select, ReachConfig):
        swept = sorted({name for sweep in sweeps for grid in sweep.grids for name in grid})
        for name in common.select.prefer:
            if name not in swept:
                raise make_unknown_name_error("parameter in select.prefer", name, swept)

    if isinstance(common.normalize, dict):
        _check_fixed_scales(common.normalize, [sweep.setting.task for sweep in sweeps])


def _check_measures(sweeps: list[Sweep]) -> None:
    """Reject a study that ranks different metrics on one task, unless they are comparable."""
    first_on_task: dict[str, Setting] = {}
    for setting in (sweep.setting for sweep in sweeps):
        if setting.measure.is_declared_comparable:
            continue
        first = first_on_task.setdefault(setting.task, setting)
        if first.measure.name != setting.measure.name:
            raise InputError(
                f"{first.algorithm} is scored by {first.measure.name!r} and {setting.algorithm} "
                f"by {setting.measure.name!r}, so they cannot be ranked together. If the two "
                "metrics are comparable, move `score` into the entry of `functions` or "
                "`commands`, as in `NAME: {run: ..., score: ...}`"
            )


def _check_fixed_scales(scales: dict[str, tuple[float, float]], tasks: list[str]) -> None:
    for task, (worst, best) in scales.items():
        if task not in tasks:
            raise make_unknown_name_error("task in normalize", task, tasks)
        if not 0 < abs(best - worst) < float("inf"):
            raise InputError(f"normalize: {task} needs two different, finite scores")
    for task in tasks:
        if task not in scales:
            raise InputError(f"normalize: the task {task!r} has no [worst, best]")


def _make_unknown_key_error(key: Any, allowed_fields: list[str]) -> InputError:
    """Build the error for a `key` that belongs to another family, or to none."""
    for name, registration in REGISTRY.items():
        if key in get_family(name).config_model.model_fields:
            return InputError(f"{key} applies only to a study with `{registration.study_keys[0]}`")
    return make_unknown_name_error("key", key, [*allowed_fields, "extends"])


def _add_shared_study(plan: Plan, config: dict[str, Any], files: StudyFiles) -> Plan:
    """Return `plan` with the masked `config` as its `study`, and with its packed sources."""
    python_names: list[str] = []
    study = mask_value(_serialize_value(config, files.renamed, python_names))
    packed, excluded = files.select_packed(study, MAX_SOURCE_BYTES)
    sources: dict[str, str | None] = dict.fromkeys(packed)
    source_contents = {}
    for name, content in packed.items():
        if content is not None:
            sources[name] = digest = compute_digest(content)
            source_contents[digest] = content
    return plan.replace(
        study=study,
        from_python=list(dict.fromkeys(python_names)),
        sources=sources,
        excluded_sources=excluded,
        source_contents=source_contents,
    )


def _serialize_value(value: Any, renamed: Mapping[str, str], python_names: list[str]) -> Any:
    """Convert `value` for a study file. Any other object is named, and added to `python_names`."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, Mapping | BaseModel):
        items = [
            (_serialize_value(key, {}, python_names), item) for key, item in dict(value).items()
        ]
        if not any(isinstance(key, list) for key, _ in items):
            return {key: _serialize_value(item, renamed, python_names) for key, item in items}
    if isinstance(value, list | tuple | range):
        return [_serialize_value(item, renamed, python_names) for item in value]
    if isinstance(value, str | Path):
        text = str(value)
        for path in sorted(renamed, key=len, reverse=True):
            text = text.replace(path, renamed[path])
        return text
    if value is None or isinstance(value, int | float):
        return value
    python_names.append(getattr(value, "__name__", type(value).__name__))
    return f"<{python_names[-1]} given from Python>"
