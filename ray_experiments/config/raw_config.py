"""A study's config before validation: merging its layers, and expanding its tasks.

A study is built in layers: the studies that it extends, its own keys, and then each `--set`.
"""

import dataclasses
import itertools
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ray_experiments.core.family import AlgorithmFamily
from ray_experiments.core.masking import mask_value
from ray_experiments.core.registry import select_families
from ray_experiments.core.schema import CommonConfig, to_json_value
from ray_experiments.errors import InputError, make_unknown_name_error, prefix_input_errors

BUILT_IN_DIRECTORY = Path(__file__).with_name("builtin")
LABEL_FIELDS = ("name", "description")  # They do not affect what runs.
# They choose among instances, so a study with `from_best` does not inherit them.
SELECTION_FIELDS = ("search", "race", "constraints", "override", "ablate")
MAX_TASKS = 1000


@dataclass(frozen=True)
class RawConfig:
    """A study's config as it was written.

    Attributes:
        fields: The values, by study key.
        origin: The study's name in error messages.
        directory: The directory of its own file, or the working directory.
        directories: The directory of the file that defines each key, as in `StudyFiles`. For a task
            from one of several parents, "INDEX.KEY" gives that task's own directory.
        ancestors: The names of the studies that it extends.
        newer_grids: For each key of `override`, the lower-case names of the algorithms whose grids
            come from a later layer. The values in those grids take precedence.
        is_wandb_sweep: Whether it, or the study that it extends, is a translated W&B sweep file.
    """

    fields: dict[str, Any]
    origin: str
    directory: Path
    directories: dict[str, Path] = field(default_factory=dict)
    ancestors: tuple[str, ...] = ()
    newer_grids: dict[str, frozenset[str]] = field(default_factory=dict)
    is_wandb_sweep: bool = False


def merge_config(base: RawConfig, overrides: Mapping[str, Any], directory: Path) -> RawConfig:
    """Return `base` updated with `overrides`, whose relative paths start from `directory`."""
    if "from_best" in overrides:
        base = _drop_selection(base)
    families = select_families([*base.fields, *overrides])
    config = _drop_replaced_fields(base, overrides, families) | dict(overrides)
    directories = _merge_directories(base, overrides, directory, families)

    algorithm_fields = {key for family in families for key in family.algorithm_fields}
    for key in algorithm_fields.intersection(overrides):
        if isinstance(base.fields.get(key), Mapping) and isinstance(overrides[key], Mapping):
            config[key] = {**base.fields[key], **overrides[key]}

    newer_grids = base.newer_grids
    if "algorithms" in overrides:
        algorithms = overrides["algorithms"]
        config["algorithms"] = _merge_algorithms(base.fields.get("algorithms") or {}, algorithms)
        if isinstance(algorithms, Mapping) and isinstance(config.get("override"), Mapping):
            names = frozenset(str(name).lower() for name in algorithms)
            newer_grids = {key: newer_grids.get(key, names) | names for key in config["override"]}
    if "override" in overrides:
        newer_grids = {}
    return dataclasses.replace(
        base, fields=config, directories=directories, newer_grids=newer_grids
    )


def _drop_selection(base: RawConfig) -> RawConfig:
    """Return `base` without its grids and its search, which the winners of `from_best` replace."""
    fields = {key: value for key, value in base.fields.items() if key not in SELECTION_FIELDS}
    if "algorithms" in fields:
        fields["algorithms"] = dict.fromkeys(fields["algorithms"])
    return dataclasses.replace(base, fields=fields)


def parse_task_entries(value: Any, task_field: str) -> list[dict[str, Any]]:
    """Convert the value of `task` or `env` to one mapping per task, each with `task_field`."""
    entries = value if isinstance(value, list | tuple) else [value]
    return [
        dict(entry) if isinstance(entry, Mapping) and task_field in entry else {task_field: entry}
        for entry in entries
    ]


def list_per_task_fields(families: list[AlgorithmFamily[Any]]) -> list[str]:
    """Return the study keys for which each task may have its own value."""
    names = (
        key
        for family in families
        for key in (family.task_field, *family.length_fields, *family.per_task_fields)
    )
    return list(dict.fromkeys(names))


def _drop_replaced_fields(
    base: RawConfig, overrides: Mapping[str, Any], families: list[AlgorithmFamily[Any]]
) -> dict[str, Any]:
    """Return the fields of `base`, without those that `overrides` invalidates."""
    length_fields = {key for family in families for key in family.length_fields}
    replaced = set(overrides).intersection(list_per_task_fields(families))
    if replaced & length_fields:
        replaced |= length_fields
    config = {
        key: value for key, value in base.fields.items() if key in overrides or key not in replaced
    }

    for task_field in {family.task_field for family in families}.intersection(base.fields):
        if task_field not in overrides:
            if replaced and isinstance(config[task_field], list):
                config[task_field] = [
                    {key: value for key, value in entry.items() if key not in replaced}
                    for entry in parse_task_entries(config[task_field], task_field)
                ]
        elif (
            not isinstance(overrides[task_field], str)
            or overrides[task_field] != base.fields[task_field]
        ):
            # A built-in study's length and description do not apply to another task.
            for key in (*length_fields, "description"):
                if base.directories.get(key) == BUILT_IN_DIRECTORY:
                    config.pop(key, None)
    return config


def _merge_directories(
    base: RawConfig,
    overrides: Mapping[str, Any],
    directory: Path,
    families: list[AlgorithmFamily[Any]],
) -> dict[str, Path]:
    has_new_tasks = any(family.task_field in overrides for family in families)
    directories = {}
    for name, path in base.directories.items():
        index, _, key = name.partition(".")
        is_stale = index.isdecimal() and (has_new_tasks or key in overrides)
        if not is_stale:
            directories[name] = path
    for key, value in overrides.items():
        directories[key] = directory
        if isinstance(value, Mapping):
            directories |= {f"{key}.{entry}": directory for entry in value}
    return directories


def _merge_algorithms(inherited: Mapping[str, Any], raw_value: Any) -> dict[str, Any]:
    """Merge a later layer's `algorithms`, `raw_value`, into the `inherited` ones.

    A mapping is added to the inherited algorithms. A list of names keeps only those, each with its
    inherited grid if it has one, and otherwise with its defaults.
    """
    if isinstance(raw_value, Mapping):
        replaced = {str(name).lower() for name in raw_value}
        kept = {name: grid for name, grid in inherited.items() if str(name).lower() not in replaced}
        return kept | dict(raw_value)
    names = raw_value if isinstance(raw_value, list | tuple) else [raw_value]
    if not all(isinstance(name, str) for name in names):
        raise InputError("algorithms should map each name to its parameters: `TD: {alpha: 0.01}`")
    grids = {str(name).lower(): grid for name, grid in inherited.items()}
    return {name: grids.get(name.lower()) for name in names}


def join_parents(parents: list[RawConfig], child: Mapping[str, Any]) -> RawConfig:
    """Join the `parents` of `extends: [a, b]` into one config that has all their tasks.

    They must agree on every key that `child` does not replace.
    """
    first = parents[0]
    families = select_families([key for parent in parents for key in parent.fields])
    task_fields = {family.task_field for family in families}
    if len(task_fields) != 1 or not all(task_fields <= parent.fields.keys() for parent in parents):
        raise InputError("extends: the studies must all have `task`, or all have `env`")
    [task_field], per_task_fields = task_fields, list_per_task_fields(families)
    length_fields = {key for family in families for key in family.length_fields}
    algorithm_fields = {key for family in families for key in family.algorithm_fields}

    shared = [
        _select_shared_fields(parent, child, per_task_fields, algorithm_fields)
        for parent in parents
    ]
    for parent, config in zip(parents, shared, strict=True):
        differing = [key for key in shared[0] | config if shared[0].get(key) != config.get(key)]
        if differing:
            raise InputError(
                f"extends: {first.origin} and {parent.origin} disagree on {differing[0]}. "
                "Give it in this study"
            )

    entries: list[dict[str, Any]] = []
    directories: dict[str, Path] = dict(first.directories)
    for parent in parents:
        for index, entry in enumerate(parse_task_entries(parent.fields[task_field], task_field)):
            inherited = {key: parent.fields[key] for key in per_task_fields if key in parent.fields}
            if length_fields.intersection(entry):
                inherited = {key: inherited[key] for key in inherited if key not in length_fields}
            for key in inherited | entry:
                defining_key = task_field if key in entry else key
                directory = parent.directories.get(
                    f"{index}.{key}", parent.directories[defining_key]
                )
                directories[f"{len(entries)}.{key}"] = directory
            entries.append(inherited | entry)

    excluded_fields = (*per_task_fields, *LABEL_FIELDS)
    config = {key: value for key, value in first.fields.items() if key not in excluded_fields}
    config[task_field] = entries
    return dataclasses.replace(first, fields=config, directories=directories, ancestors=())


def _select_shared_fields(
    parent: RawConfig,
    child: Mapping[str, Any],
    per_task_fields: list[str],
    algorithm_fields: set[str],
) -> dict[str, Any]:
    """Return the values that all of `parent`'s tasks inherit, with an entry for each algorithm."""
    shared: dict[str, Any] = {}
    for key, value in parent.fields.items():
        if key == "algorithms":
            shared |= _select_inherited_grids(value, child.get(key, {}))
        elif key in algorithm_fields and isinstance(value, Mapping):
            # One file name means two files, if the parents are in different directories.
            for name in value.keys() - set(child.get(key) or ()):
                entry = f"{key}.{name}"
                shared[entry] = value[name], parent.directories[entry].resolve()
        elif key not in (*per_task_fields, *LABEL_FIELDS, *child):
            shared[key] = value
    return shared


def _select_inherited_grids(grids: Mapping[str, Any], child_algorithms: Any) -> dict[str, Any]:
    """Return those of a parent's `grids` that the child keeps.

    If `child_algorithms` is a mapping, it replaces the algorithms that it names. A list keeps only
    those.
    """
    names = [child_algorithms] if isinstance(child_algorithms, str) else child_algorithms or ()
    child_names = {str(name).lower() for name in names}
    inherited = {}
    for name, grid in grids.items():
        is_named = str(name).lower() in child_names
        is_inherited = not is_named if isinstance(child_algorithms, Mapping) else is_named
        if is_inherited:
            inherited[f"algorithms.{name}"] = grid or {}
    return inherited


@dataclass(frozen=True)
class RawTaskConfig:
    """One task of a study, before validation.

    Attributes:
        fields: The config of a study of this task alone.
        directories: The directory of the file that defines each of `fields`.
        index: The index of its entry in the study's list of tasks.
        name: The `name` in its entry, if any.
        arguments: Its values of the study's `env_grid`, masked.
    """

    fields: dict[str, Any]
    directories: dict[str, Path]
    index: int = 0
    name: str | None = None
    arguments: dict[str, Any] = field(default_factory=dict)

    def format_title(self, default_name: str) -> str:
        """Return its name in tables. `default_name` is its family's name for it."""
        labels = [f"{name}={value}" for name, value in self.arguments.items()]
        return " ".join([self.name or default_name, *labels]).strip()


def expand_tasks(
    raw_config: RawConfig, families: list[AlgorithmFamily[Any]], env_grid: dict[str, list[Any]]
) -> list[RawTaskConfig]:
    """Return a config for each entry of `task` or `env`, with each combination of `env_grid`."""
    fields, task_field = raw_config.fields, families[0].task_field
    entries = parse_task_entries(fields[task_field], task_field) if task_field in fields else [{}]
    if not entries:
        raise InputError(f"{task_field}: the list of tasks is empty")
    with prefix_input_errors("env_grid"):
        combinations = _expand_env_grid(env_grid, max_count=MAX_TASKS // len(entries))

    tasks = []
    default_directory = raw_config.directories.get(task_field, raw_config.directory)
    for index, entry in enumerate(entries):
        name = entry.pop("name", None)
        with prefix_input_errors(task_field):
            config = _merge_task_entry(fields, entry, families)
        directories = dict(raw_config.directories)
        for key in entry:
            directories[key] = raw_config.directories.get(f"{index}.{key}", default_directory)
        for arguments in combinations:
            task_config = (
                families[0].apply_env_arguments(config, arguments) if arguments else config
            )
            label = None if name is None else str(name)
            tasks.append(
                RawTaskConfig(task_config, directories, index, label, mask_value(arguments))
            )
    return tasks


def _expand_env_grid(env_grid: dict[str, list[Any]], max_count: int) -> list[dict[str, Any]]:
    axes = {}
    for name, values in env_grid.items():
        if not values:
            raise InputError(f"{name}: the list of values is empty")
        with prefix_input_errors(name):
            axes[name] = list({repr(value): value for value in to_json_value(values)}.values())
    if math.prod(map(len, axes.values())) > max_count:
        raise InputError(f"the study is past the limit of {MAX_TASKS:,} tasks")
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def _merge_task_entry(
    study: dict[str, Any], entry: dict[str, Any], families: list[AlgorithmFamily[Any]]
) -> dict[str, Any]:
    """Return the config of one `entry` in the list of tasks of `study`.

    The entry's values replace the study's, but mappings, such as `env_kwargs`, are merged.
    """
    allowed = list_per_task_fields(families)
    length_fields = {key for family in families for key in family.length_fields}
    config = dict(study)
    if length_fields.intersection(entry):
        config = {key: value for key, value in config.items() if key not in length_fields}
    for key, value in entry.items():
        if key not in allowed:
            raise make_unknown_name_error("key of a task", key, ["name", *allowed])
        is_merged = key != families[0].task_field and isinstance(config.get(key), dict)
        config[key] = config[key] | value if is_merged and isinstance(value, dict) else value
    return config


def list_allowed_fields(present_fields: Collection[str]) -> list[str]:
    """Return the study keys that are valid in a study that has `present_fields`."""
    names = [*CommonConfig.model_fields]
    for family in select_families(present_fields):
        names += family.config_model.model_fields
    return list(dict.fromkeys(names))
