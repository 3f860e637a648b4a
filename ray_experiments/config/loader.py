"""Loads raw configs from a name, file, directory or mapping, and applies `extends` and `--set`."""

import dataclasses
import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.constructor import DuplicateKeyError
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode

from ray_experiments.config.raw_config import (
    BUILT_IN_DIRECTORY,
    RawConfig,
    join_parents,
    list_allowed_fields,
    merge_config,
    parse_task_entries,
)
from ray_experiments.config.wandb_sweeps import SETTABLE_KEYS, is_wandb_sweep, translate_sweep
from ray_experiments.core.registry import REGISTRY, select_families
from ray_experiments.core.resolution import ForeignFormat
from ray_experiments.core.schema import ensure_list
from ray_experiments.errors import InputError, make_unknown_name_error, prefix_input_errors
from ray_experiments.storage.filesystem import is_results_directory

BUILT_IN_STUDIES = {path.stem: path for path in sorted(BUILT_IN_DIRECTORY.glob("*.yaml"))}
STUDY_SUFFIXES = (".yaml", ".yml", ".json")
MAX_PARENTS = 64  # in one `extends`
MAX_FILE_BYTES = 2**20
MAX_VALUES = 1_000_000  # with every alias written out
# YAML 1.2 reads these as strings, and any non-empty string would count as true.
BOOLEAN_WORDS = {"yes": "true", "on": "true", "no": "false", "off": "false"}
# The top-level keys whose values are names, even if they look like booleans.
STRING_FIELDS = ("name", "description", "extends", "from_best")

StudySource = str | Path | Mapping[str, Any]

log = logging.getLogger(__name__)


def load_raw_configs(
    source: StudySource, directory: Path | None = None, assignments: Sequence[str] = ()
) -> list[RawConfig]:
    """Load the studies in `source`. Relative paths start from `directory`, or the working one.

    Of `--set`'s `assignments`, only those to a W&B sweep's own keys are applied here.
    """
    directory = directory or Path.cwd()
    if isinstance(source, Mapping):
        return [_build_raw_config(dict(source), "study", directory, (), assignments)]
    path = find_study_path(source, directory)
    if path.is_dir():
        return _load_directory(path)
    return [_build_from_file(path, parse_yaml_file(path), (), assignments)]


def find_study_path(source: str | Path, directory: Path) -> Path:
    """Return the file or directory that `source` names. A user's file hides a built-in study."""
    path = directory / Path(source).expanduser()
    name = str(source).lower().replace("-", "_")
    built_in = {key.replace("-", "_"): file for key, file in BUILT_IN_STUDIES.items()}
    if isinstance(source, str) and name in built_in and not path.is_file():
        return built_in[name]
    if path.exists():
        return path
    if path.suffix or len(Path(source).parts) > 1:
        raise InputError(f"{source}: no such file or directory")
    raise make_unknown_name_error("study", str(source), BUILT_IN_STUDIES)


def _build_from_file(
    path: Path, config: Any, children: tuple[Path, ...], assignments: Sequence[str] = ()
) -> RawConfig:
    """Build the raw config of a parsed file. `children` are the files that extend it."""
    origin = path.stem if path in BUILT_IN_STUDIES.values() else str(path)
    with prefix_input_errors(origin):
        if not isinstance(config, dict):
            raise InputError("a study is a mapping of keys, such as `task: collision`")
        if foreign_format := _detect_foreign_format(config):
            config = foreign_format.translate(config, origin)
        return _build_raw_config(
            {"name": path.stem} | config,
            origin,
            path.parent,
            (*children, path.resolve()),
            assignments,
        )


def _build_raw_config(
    config: dict[str, Any],
    origin: str,
    directory: Path,
    children: tuple[Path, ...],
    assignments: Sequence[str],
) -> RawConfig:
    if is_wandb_sweep(config):
        changes = dict(map(_parse_assignment, assignments))
        study, directory = translate_sweep(config, origin, directory, changes)
        return merge_config(RawConfig({}, origin, directory, is_wandb_sweep=True), study, directory)
    extends = config.pop("extends", None)
    names = [] if extends is None else ensure_list(extends)
    if len(names) > MAX_PARENTS:
        raise InputError(f"extends: past the limit of {MAX_PARENTS} studies")
    parents = []
    for name in names:
        path = find_study_path(str(name), directory)
        if path.is_dir() or path.resolve() in children:
            raise InputError(f"extends: {name} is a directory, or extends itself")
        parents.append(_build_from_file(path, parse_yaml_file(path), children, assignments))

    base = RawConfig({}, origin, directory)
    ancestors = [
        name for parent in parents for name in (str(parent.fields["name"]), *parent.ancestors)
    ]
    if parents:
        base = parents[0] if len(parents) == 1 else join_parents(parents, config)
        config.setdefault("name", f"{ancestors[0]}-extended")
    raw_config = merge_config(base, config, directory)
    return dataclasses.replace(
        raw_config, origin=origin, directory=directory, ancestors=tuple(dict.fromkeys(ancestors))
    )


def _detect_foreign_format(config: dict[str, Any]) -> ForeignFormat | None:
    for family in select_families(config):
        if family.foreign_format and family.foreign_format.matches_config(config):
            return family.foreign_format
    return None


def _load_directory(directory: Path) -> list[RawConfig]:
    """Load every study file under `directory`, merging those in a foreign format."""
    raw_configs: list[RawConfig] = []
    translated: dict[ForeignFormat, list[dict[str, Any]]] = {}
    for path in sorted(directory.rglob("*")):
        is_hidden = any(part.startswith(".") for part in path.relative_to(directory).parts)
        if is_hidden or path.suffix.lower() not in STUDY_SUFFIXES:
            continue
        if any(is_results_directory(parent) for parent in path.parents):
            continue
        config = parse_yaml_file(path)
        if not _is_study_config(config):
            log.warning("%s is not a study, and is left out.", path)
        elif foreign_format := _detect_foreign_format(config):
            fields = _build_from_file(path, config, ()).fields
            translated.setdefault(foreign_format, []).append(fields)
        else:
            raw_configs.append(_build_from_file(path, config, ()))
    for foreign_format, studies in translated.items():
        for config in foreign_format.merge(studies, directory.resolve().name):
            raw_configs.append(RawConfig(config, str(directory), directory))
    if not raw_configs:
        raise InputError(f"{directory} holds no study file ({', '.join(STUDY_SUFFIXES)})")
    return raw_configs


def _is_study_config(config: Any) -> bool:
    if not isinstance(config, dict):
        return False
    return bool(config.keys() & {"algorithms", "extends", "from_best"} or select_families(config))


def parse_yaml_file(path: Path) -> Any:
    with prefix_input_errors(path):
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"past the limit of {MAX_FILE_BYTES:,} bytes for a study file")
        content = path.read_bytes()
        _reject_decimal_commas(content)
        return parse_yaml(content)


def parse_yaml(text: str | bytes) -> Any:
    """Parse YAML 1.2, which includes JSON. Unquoted yes, no, on and off are booleans too."""
    yaml = YAML(typ="safe", pure=True)
    try:
        root = yaml.compose(text)
        if root is None:
            return None
        sizes: dict[int, int | None] = {}
        _count_expanded_values(root, sizes)
        _retag_booleans(root, visited=set(), string_fields=STRING_FIELDS)
        return yaml.constructor.construct_document(root)
    except InputError:
        raise
    except DuplicateKeyError as error:
        key = error.problem.partition(" with value")[0].removeprefix("found ")
        raise InputError(f"line {error.problem_mark.line + 1}: {key}") from None
    except MarkedYAMLError as error:
        message = f"line {error.problem_mark.line + 1}: {error.problem}"
        if isinstance(text, bytes) and "\N{NO-BREAK SPACE}".encode() in text:
            message += "; the file has no-break spaces, so retype them as ordinary ones"
        elif r"'\t'" in error.problem:
            message += "; indent with spaces"
        raise InputError(message) from None
    except (YAMLError, ValueError, TypeError, RecursionError) as error:
        raise InputError(f"not YAML or JSON in UTF-8: {str(error).splitlines()[0]}") from None


def _reject_decimal_commas(content: bytes) -> None:
    """Reject [0,5, 0,9], which YAML reads as four integers but which means two fractions."""
    for values in re.findall(rb"\[[-+\d.,e ]*\]", content):
        if b", " in values and b"." not in values and re.search(rb"\d,\d", values):
            raise InputError(
                f"{values.decode()} may hold decimal commas. Write one half as 0.5, "
                "and put a space after each comma between values"
            )


def _count_expanded_values(node: Node, sizes: dict[int, int | None]) -> int:
    """Count the values under `node` with aliases expanded. `sizes` has None for its ancestors."""
    if isinstance(node, ScalarNode):
        return 1
    line = node.start_mark.line + 1
    if id(node) not in sizes:
        sizes[id(node)] = None
        children = node.value
        if isinstance(node, MappingNode):
            children = [child for pair in node.value for child in pair]
        sizes[id(node)] = 1 + sum(_count_expanded_values(child, sizes) for child in children)
    size = sizes[id(node)]
    if size is None:
        raise InputError(f"line {line}: an alias refers to the value that contains it")
    if size > MAX_VALUES:
        raise InputError(f"line {line}: its aliases expand past the limit of {MAX_VALUES:,} values")
    return size


def _retag_booleans(node: Node, visited: set[int], string_fields: tuple[str, ...] = ()) -> None:
    """Retag unquoted BOOLEAN_WORDS as booleans, except in keys and under `string_fields`."""
    if id(node) in visited:
        return
    visited.add(id(node))
    if isinstance(node, ScalarNode):
        if not node.style and node.value.lower() in BOOLEAN_WORDS:
            node.tag, node.value = "tag:yaml.org,2002:bool", BOOLEAN_WORDS[node.value.lower()]
    elif isinstance(node, MappingNode):
        for key, value in node.value:
            if key.value not in string_fields:
                _retag_booleans(value, visited)
    else:
        for item in node.value:
            _retag_booleans(item, visited)


def apply_assignments(raw_config: RawConfig, assignments: Sequence[str]) -> RawConfig:
    """Apply each of `--set`'s `assignments`, written KEY=VALUE, in order.

    KEY is a study key, an entry of one (KEY.ENTRY), PARAMETER or ALGORITHM.PARAMETER.
    """
    for assignment in assignments:
        key, value = _parse_assignment(assignment)
        with prefix_input_errors(f"--set {assignment}"):
            raw_config = _assign_value(raw_config, key, value)
    return raw_config


def _parse_assignment(assignment: str) -> tuple[str, Any]:
    with prefix_input_errors(f"--set {assignment}"):
        key, equals, text = assignment.partition("=")
        if not equals:
            raise InputError("write KEY=VALUE")
        key = key.strip()
        return key, text if key in STRING_FIELDS else parse_yaml(text)


def _assign_value(raw_config: RawConfig, key: str, value: Any) -> RawConfig:
    field_name, _, subkey = key.partition(".")
    if raw_config.is_wandb_sweep and field_name in SETTABLE_KEYS:
        return raw_config  # `load_raw_configs` has applied it.
    if field_name == "extends":
        raise InputError("`extends` can be given only in the study itself")
    if field_name == "override" and subkey:
        return _append_override(raw_config, subkey, value)
    if field_name == "algorithms" and "." in subkey:
        return _append_override(raw_config, subkey, value)
    selects_family = any(field_name in entry.study_keys for entry in REGISTRY.values())
    if field_name not in list_allowed_fields(raw_config.fields) and not selects_family:
        return _append_override(raw_config, key, value)
    if subkey:
        return _assign_entry(raw_config, field_name, subkey, value)
    if field_name == "algorithms" and isinstance(value, Mapping):  # It replaces them all.
        raw_config = dataclasses.replace(raw_config, fields=raw_config.fields | {"algorithms": {}})
    return merge_config(raw_config, {field_name: value}, Path.cwd())


def _append_override(raw_config: RawConfig, parameter: str, value: Any) -> RawConfig:
    """Append an entry to `override`, where the last entry for a parameter takes precedence."""
    override = dict(_ensure_mapping(raw_config.fields.get("override")))
    override.pop(parameter, None)
    override[parameter] = value
    newer_grids = {key: names for key, names in raw_config.newer_grids.items() if key != parameter}
    config = raw_config.fields | {"override": override}
    return dataclasses.replace(raw_config, fields=config, newer_grids=newer_grids)


def _assign_entry(raw_config: RawConfig, key: str, entry: str, value: Any) -> RawConfig:
    """Set one entry of a mapping, such as `env_kwargs.slip`, and keep the others."""
    if key == "algorithms":
        return merge_config(raw_config, {key: {entry: value}}, Path.cwd())
    config = raw_config.fields | {
        key: {**_ensure_mapping(raw_config.fields.get(key)), entry: value}
    }
    for family in select_families(config):
        if key in family.per_task_fields and isinstance(config.get(family.task_field), list):
            tasks = parse_task_entries(config[family.task_field], family.task_field)
            for task in tasks:
                if key in task:
                    task[key] = {**_ensure_mapping(task[key]), entry: value}
            config[family.task_field] = tasks
    directories = {key: Path.cwd()} | raw_config.directories | {f"{key}.{entry}": Path.cwd()}
    return dataclasses.replace(raw_config, fields=config, directories=directories)


def _ensure_mapping(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}
