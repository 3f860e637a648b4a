"""Parses the values that a study gives its algorithms' parameters into grids, with `override`."""

import difflib
import logging
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ray_experiments.config.axes import (
    find_expression_name,
    list_referenced_names,
    parse_axis,
    serialize_axis,
)
from ray_experiments.config.raw_config import RawConfig, list_allowed_fields
from ray_experiments.core.axes import Grid
from ray_experiments.core.expressions import list_expression_names
from ray_experiments.core.resolution import ResolvedAlgorithm
from ray_experiments.core.schema import (
    SEED_ADVICE,
    NoDefault,
    Parameter,
    find_canonical_name,
    make_unknown_parameter_error,
)
from ray_experiments.errors import InputError, make_unknown_name_error, prefix_input_errors

# The tables' fixed columns. Each parameter is a column too, so it needs another name.
TABLE_COLUMNS = (
    *("algorithm", "task", "instance", "setting", "run", "runs", "step"),
    *("auc", "auc_stderr", "final", "final_stderr", "diverged", "unstable", "reached", "stayed"),
    *("failed_runs", "failure_message", "early_exits"),
)

# By algorithm, its grids' unvalidated values, by parameter name.
RawGrids = dict[str, list[dict[str, Any]]]

log = logging.getLogger(__name__)


def parse_raw_grids(
    entry: Any, algorithm: ResolvedAlgorithm, is_search: bool
) -> list[dict[str, Any]]:
    """Convert an algorithm's `entry` to a list of raw grids, keyed by canonical parameter name."""
    if entry is None:
        entry = {}
    raw_grids = entry if isinstance(entry, list) else [entry]
    if not raw_grids or not all(isinstance(grid, Mapping) for grid in raw_grids):
        raise InputError("should give parameters, such as {alpha: 0.01}, or a list of those")
    if is_search and len(raw_grids) > 1:
        raise InputError("a search needs one set of ranges, not a list of grids")
    return [_canonicalize_names(grid, algorithm) for grid in raw_grids]


def select_parameters(
    algorithm: ResolvedAlgorithm, raw_grids: list[dict[str, Any]], constraints: list[str]
) -> dict[str, Parameter]:
    """Return the parameters that `algorithm` declares, and any others that `raw_grids` sets.

    A parameter that is marked ADDED_LATER is omitted unless the grids or constraints name it.
    """
    mentioned = [name for raw_grid in raw_grids for name in raw_grid]
    with prefix_input_errors("constraints"):
        written_names = [name for text in constraints for name in list_expression_names(text)]
    for raw_grid in raw_grids:
        for name, raw_value in raw_grid.items():
            with prefix_input_errors(f"algorithms.{algorithm.setting.algorithm}: {name}"):
                written_names += list_referenced_names(raw_value)
    referenced = {find_expression_name(name, algorithm.parameters) for name in written_names}
    parameters = {
        name: parameter
        for name, parameter in algorithm.parameters.items()
        if not parameter.added_later or name in mentioned or name in referenced
    }
    if algorithm.other_parameters:
        optional = Parameter(algorithm.other_parameters.annotation, NoDefault.SUPPLIED)
        parameters |= {name: optional for name in mentioned if name not in parameters}
    return parameters


def parse_grid(
    raw_grid: dict[str, Any], parameters: Mapping[str, Parameter], is_search: bool
) -> Grid:
    """Validate `raw_grid`, and add the defaults of the `parameters` that it omits."""
    grid: Grid = {}
    for name, parameter in parameters.items():
        if name in raw_grid:
            with prefix_input_errors(name):
                grid[name] = parse_axis(raw_grid[name], parameter, parameters, is_search)
        elif parameter.default is NoDefault.REQUIRED:
            raise InputError(f"{name} has no default, so it needs a value")
        elif parameter.default is not NoDefault.SUPPLIED:
            with prefix_input_errors(f"the default of {name}"):
                grid[name] = [parameter.validate_value(parameter.default)]
        if name in grid and name in TABLE_COLUMNS:
            raise InputError(
                f"a parameter cannot be called {name!r}, because tables have a column of that "
                f"name. These are taken: {', '.join(TABLE_COLUMNS)}"
            )
    return grid


def collect_defaults(parameters: Mapping[str, Parameter]) -> dict[str, Any]:
    """Return the validated default of each parameter that has a valid one."""
    defaults = {}
    for name, parameter in parameters.items():
        if not isinstance(parameter.default, NoDefault):
            with suppress(InputError):  # A function's default may contradict its annotation.
                defaults[name] = parameter.validate_value(parameter.default)
    return defaults


def serialize_grid(grid: Grid) -> dict[str, Any]:
    """Convert `grid` to the form that it has in a study file."""
    return {name: serialize_axis(axis) for name, axis in grid.items()}


def _canonicalize_names(grid: Mapping[Any, Any], algorithm: ResolvedAlgorithm) -> dict[str, Any]:
    raw_grid: dict[str, Any] = {}
    for key, value in grid.items():
        if isinstance(key, int | float) and value is None:  # YAML's reading of {alpha: 0,5}
            location = f"{list(raw_grid)[-1]}: " if raw_grid else ""
            raise InputError(f"{location}a comma stands before {key}. Write one half as 0.5")
        name = find_canonical_name(key, algorithm.parameters)
        if name is None and algorithm.other_parameters is None:
            raise make_unknown_parameter_error("parameter", key, algorithm.parameters)
        name = name or str(key)
        if name in raw_grid:
            raise InputError(f"{name} is given twice")
        if name == "seed" and isinstance(value, list | tuple | range) and len(value) > 1:
            log.warning("The parameter seed is ranked like any other. %s", SEED_ADVICE)
        raw_grid[name] = value
    return raw_grid


def apply_override(
    raw_grids: RawGrids, algorithms: Mapping[str, ResolvedAlgorithm], raw_config: RawConfig
) -> RawGrids:
    """Apply `override`: PARAMETER to every algorithm that has it, ALGORITHM.PARAMETER to one."""
    updated = {name: [dict(grid) for grid in grids] for name, grids in raw_grids.items()}
    for key, value in raw_config.fields.get("override", {}).items():
        targets = find_override_targets(str(key), raw_grids, algorithms, raw_config)
        for name, parameter in targets.items():
            is_newer = name.lower() in raw_config.newer_grids.get(key, ())
            for original_grid, grid in zip(raw_grids[name], updated[name], strict=True):
                if not (is_newer and parameter in original_grid):
                    grid[parameter] = value
    return updated


def find_override_targets(
    key: str,
    raw_grids: RawGrids,
    algorithms: Mapping[str, ResolvedAlgorithm],
    raw_config: RawConfig,
) -> dict[str, str]:
    """Return the algorithms that the override `key` affects, with their parameter's name."""
    prefix, _, parameter = key.partition(".")
    algorithm_name = find_canonical_name(prefix, algorithms) if parameter else None
    # `train.lr` is one parameter if no algorithm is called train, or if a grid has that name.
    if algorithm_name is None or any(key in grid for grids in raw_grids.values() for grid in grids):
        algorithm_name, parameter = None, key
    candidates = [algorithm_name] if algorithm_name else list(algorithms)

    targets = {}
    for name in candidates:
        known = dict(algorithms[name].parameters)
        for grid in raw_grids[name]:
            known |= grid
        if spelling := find_canonical_name(parameter, known):
            targets[name] = spelling
    if not targets:
        targets = {name: parameter for name in candidates if algorithms[name].other_parameters}
    if not targets:
        raise _make_unknown_override_error(parameter, candidates, algorithms, raw_config)
    return targets


def _make_unknown_override_error(
    parameter: str,
    candidates: list[str],
    algorithms: Mapping[str, ResolvedAlgorithm],
    raw_config: RawConfig,
) -> InputError:
    if "." in parameter and len(candidates) == len(algorithms):
        return make_unknown_name_error("algorithm", parameter.partition(".")[0], algorithms)
    choices = [choice for name in candidates for choice in algorithms[name].parameters]
    choices += difflib.get_close_matches(parameter, list_allowed_fields(raw_config.fields), n=1)
    return make_unknown_parameter_error(f"parameter of {', '.join(candidates)}", parameter, choices)
