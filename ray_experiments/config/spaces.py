"""Assigns a study's constraints to its algorithms, and checks each algorithm's space as a whole."""

import itertools
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ray_experiments.config.axes import find_expression_name, parse_expression, serialize_axis
from ray_experiments.config.raw_config import RawConfig
from ray_experiments.core.axes import (
    Conditional,
    Derived,
    Distribution,
    Grid,
    Range,
    compute_fraction,
    get_choices,
    list_names_by_type,
    strip_condition,
)
from ray_experiments.core.expressions import Expression
from ray_experiments.core.plan import Sweep
from ray_experiments.core.resolution import ResolvedAlgorithm
from ray_experiments.core.schema import NoDefault, Parameter, find_canonical_name
from ray_experiments.core.space import CartesianGrid, ParameterSpace, Point
from ray_experiments.errors import InputError, prefix_input_errors

# A search's space is probed with random draws, until this many are valid.
PROBE_POINT_COUNT = 500
MAX_PROBE_DRAWS = 20_000
MIN_VALID_DRAWS = 10  # With fewer, rejection sampling would be too slow.

log = logging.getLogger(__name__)


def assign_constraints(
    texts: Sequence[str], parameters_by_algorithm: Mapping[str, Mapping[str, Parameter]]
) -> dict[str, list[Expression]]:
    """Return the constraints of each algorithm: those whose parameters it has."""
    assigned: dict[str, list[Expression]] = {name: [] for name in parameters_by_algorithm}
    all_parameters = {name: None for names in parameters_by_algorithm.values() for name in names}
    for text in texts:
        written_names = parse_expression(text, all_parameters).names
        algorithms = [
            algorithm
            for algorithm, parameters in parameters_by_algorithm.items()
            if all(find_expression_name(name, parameters) for name in written_names)
        ]
        if not algorithms:
            raise InputError(f"`{text}`: no algorithm has all of {', '.join(written_names)}")
        for algorithm in algorithms:
            assigned[algorithm].append(parse_expression(text, parameters_by_algorithm[algorithm]))
    return assigned


def check_space(
    sweep: Sweep, algorithm: ResolvedAlgorithm, parameters: Mapping[str, Parameter]
) -> None:
    """Raise an InputError if `sweep` has no valid instance, or has one that cannot run."""
    for grid in sweep.grids:
        _check_references(grid, sweep.constraints, algorithm.parameters)
    is_plain = not sweep.constraints and all(
        isinstance(axis, list | Range) for grid in sweep.grids for axis in grid.values()
    )
    if is_plain:
        for grid in sweep.grids:
            algorithm.check(grid)
        return

    grids = sweep.expand_grids() if sweep.points is None else list(_probe_search_space(sweep))
    if not grids:
        raise InputError(f"no instance satisfies {_format_constraints(sweep)}")
    derived_names = list_names_by_type(sweep.grids, Derived)
    defaults = {name: [value] for name, value in sweep.setting.inactive_defaults.items()}
    for values in grids:
        for name, parameter in parameters.items():
            if name not in values and parameter.default is NoDefault.REQUIRED:
                raise InputError(
                    f"{name} has no default, so it cannot be inactive. In a function, give it a "
                    "default. In a command, pass it through {flags}, not its own placeholder"
                )
            if name in values and name in derived_names:
                with prefix_input_errors(name):
                    parameter.validate_value(values[name][0])
        algorithm.check({**defaults, **values})


def check_conditions(sweep: Sweep, raw_config: RawConfig) -> None:
    """Raise an InputError if a `when` names no value that the other parameter takes.

    It only logs a warning if that parameter may have been narrowed, since `--set optimizer=adam`
    should work on a study with SGD's parameters.
    """
    algorithm = sweep.setting.algorithm
    is_derived_study = bool(raw_config.ancestors or raw_config.fields.get("from_best"))
    overridden = [
        spelling
        for key in map(str, raw_config.fields.get("override", {}))
        for spelling in (key, key.partition(".")[2])
    ]
    for (name, parent), (values, choices) in _find_unmet_conditions(sweep).items():
        message = (
            f"{algorithm}'s {name} is never active: it needs {parent} to be in {values}, and the "
            f"study gives {choices}"
        )
        is_overridden = any(find_canonical_name(key, {parent: None}) for key in overridden)
        if not (is_derived_study or is_overridden):
            raise InputError(f"{message}. Correct its `when`, or narrow {parent} in `override`")
        log.warning("%s.", message)


def build_narrowing_override(sweeps: Sequence[Sweep]) -> dict[str, Any]:
    """Return the `override` with which a complete config of `sweeps` passes `check_conditions`.

    It omits a parameter whose axis differs between grids, since it would change their instances.
    """
    return {
        f"{sweep.setting.algorithm}.{parent}": serialize_axis(sweep.grids[0][parent])
        for sweep in sweeps
        for _, parent in _find_unmet_conditions(sweep)
        if all(grid.get(parent) == sweep.grids[0].get(parent) for grid in sweep.grids)
    }


def _find_unmet_conditions(sweep: Sweep) -> dict[tuple[str, str], tuple[list[Any], list[Any]]]:
    """Map each parameter and parent whose `when` no grid meets to its values and the parent's."""
    unmet, met = {}, set()
    for grid in sweep.grids:
        for name, axis in grid.items():
            for parent, values in axis.when.items() if isinstance(axis, Conditional) else ():
                choices = get_choices(strip_condition(grid[parent]))
                if choices and all(compute_fraction(choices, value) is None for value in values):
                    unmet[name, parent] = list(values), list(choices)
                else:
                    met.add((name, parent))
    return {pair: entry for pair, entry in unmet.items() if pair not in met}


def _check_references(
    grid: Grid, constraints: Sequence[Expression], declared: Mapping[str, Parameter]
) -> None:
    """Reject a cycle, a reference to a parameter without a value, and a condition on a float."""
    for name, axis in grid.items():
        inner = strip_condition(axis)
        parents = list(axis.when) if isinstance(axis, Conditional) else []
        operands = inner.expression.names.values() if isinstance(inner, Derived) else ()
        for other in (*parents, *operands):
            if other not in grid:
                raise InputError(f"{name} depends on {other}, so {other} needs a value")
        for parent in parents:
            if _is_continuous(strip_condition(grid[parent])):
                raise InputError(f"{name}: when: {parent} is continuous, so it equals no value")
    for constraint in constraints:
        for name in constraint.names.values():
            if name in declared and name not in grid:
                raise InputError(f"`{constraint.text}` names {name}, so {name} needs a value")
    ParameterSpace(grid)


def _is_continuous(axis: object) -> bool:
    if isinstance(axis, Range):
        return isinstance(axis.low, float) and not axis.step
    return isinstance(axis, Distribution) and not axis.round


def _probe_search_space(sweep: Sweep) -> Iterator[CartesianGrid]:
    """Yield valid random points as grids of one value each."""
    space = ParameterSpace(sweep.grids[0], sweep.constraints)
    draws = itertools.islice(space.iterate_fractions([0]), MAX_PROBE_DRAWS)
    valid_points = (point for point in map(space.build_point_at, draws) if point is not None)
    points: list[Point] = list(itertools.islice(valid_points, PROBE_POINT_COUNT))
    if len(points) < MIN_VALID_DRAWS:
        quantity = f"only {len(points)} instances" if points else "no instance"
        raise InputError(
            f"{quantity} satisfied {_format_constraints(sweep)} in {MAX_PROBE_DRAWS:,} draws. "
            "Change the ranges, or replace an equality with an `expression`"
        )
    for point in points:
        yield {name: [value] for name, value in point.items()}


def _format_constraints(sweep: Sweep) -> str:
    return "the constraints " + ", ".join(f"`{item.text}`" for item in sweep.constraints)
