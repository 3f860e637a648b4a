"""A parameter space: a grid's axes with their dependencies and constraints, and its points."""

import graphlib
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ray_experiments.core.axes import (
    Axis,
    Conditional,
    Derived,
    Grid,
    Leaf,
    Nested,
    compute_quantile,
    get_value_identity,
    strip_condition,
)
from ray_experiments.core.expressions import Expression, InactiveParameterError
from ray_experiments.core.schema import to_json_value
from ray_experiments.errors import InputError

type Point = dict[str, Any]  # a value for each active parameter
type CartesianGrid = dict[str, list[Any]]

MAX_COMBINATIONS = 250_000  # of the grid axes that conditions, expressions and constraints involve
MAX_DERIVED_INTEGER = 2**63
MAX_DERIVED_LIST_LENGTH = 2000  # in characters
DRAWS_PER_CHUNK = 256


class ParameterSpace:
    """The valid points of `grid` under `constraints`.

    A point is invalid if a constraint is false. If no constraint is false, but an expression cannot
    be evaluated or gives a value that its parameter rejects, methods raise an InputError.

    Attributes:
        leaves: The leaf axes in the grid's order. An entry of a mapping is called NAME.ENTRY.
    """

    def __init__(self, grid: Grid, constraints: Sequence[Expression] = ()) -> None:
        self.grid, self.constraints = grid, constraints
        self._order = _sort_by_dependencies(grid)
        self.leaves = dict(
            leaf for name, axis in grid.items() for leaf in _iterate_leaves(name, axis)
        )

    def build_point(self, choose_value: Callable[[str, Leaf], Any]) -> Point | None:
        """Return the point whose active leaves have `choose_value(name, leaf)`, if it is valid."""
        point: Point = {}
        errors: list[InputError] = []
        for name in self._order:
            axis = self.grid[name]
            if not _is_active(axis, point):
                continue
            if isinstance(axis := strip_condition(axis), Derived):
                _derive_value(name, axis, point, errors)
            else:
                point[name] = _build_value(name, axis, choose_value)
        if not self._check_constraints(point, errors):
            return None
        return {name: point[name] for name in self.grid if name in point}

    def build_point_at(self, fractions: Mapping[str, float]) -> Point | None:
        """Return the point whose leaves are at the quantiles `fractions`, if it is valid."""
        return self.build_point(lambda name, leaf: compute_quantile(leaf, fractions.get(name, 0)))

    def iterate_fractions(self, entropy: Sequence[int]) -> Iterator[dict[str, float]]:
        """Yield an endless, seeded sequence of uniform fractions for all leaves."""
        generator = np.random.default_rng(entropy)
        while True:
            for row in generator.random((DRAWS_PER_CHUNK, len(self.leaves))).tolist():
                yield dict(zip(self.leaves, row, strict=True))

    def expand_grid(self) -> list[CartesianGrid]:
        """Return disjoint Cartesian grids whose union is the valid points. Leaves must be lists.

        Only the axes that take part in a dependency or a constraint are enumerated.
        """
        coupled = {name for constraint in self.constraints for name in constraint.names.values()}
        for name, axis in self.grid.items():
            if not isinstance(axis, list):
                coupled |= {name, *_list_dependencies(axis)}
        lists = {name: leaf for name, leaf in self.leaves.items() if isinstance(leaf, list)}
        order = [name for name in self._order if name in coupled]
        if count_grid_points({name: self.grid[name] for name in order}) > MAX_COMBINATIONS:
            raise _make_combination_limit_error(order)
        grids = []
        for count, (point, errors) in enumerate(self._iterate_combinations(order)):
            if count == MAX_COMBINATIONS:
                raise _make_combination_limit_error(order)
            if self._check_constraints(point, errors):
                grids.append(
                    {
                        name: [point[name]] if name in point else lists[name]
                        for name in self.grid
                        if name in point or name not in coupled
                    }
                )
        return grids

    def _iterate_combinations(
        self, names: Sequence[str]
    ) -> Iterator[tuple[Point, list[InputError]]]:
        """Yield each combination of the parameters `names`, with its evaluation errors."""
        stack: list[tuple[int, Point, list[InputError]]] = [(0, {}, [])]
        while stack:
            index, point, errors = stack.pop()
            if index == len(names):
                yield point, errors
                continue
            name = names[index]
            axis = strip_condition(self.grid[name])
            if not _is_active(self.grid[name], point):
                stack.append((index + 1, point, errors))
            elif isinstance(axis, Derived):
                _derive_value(name, axis, point, errors)
                stack.append((index + 1, point, errors))
            elif isinstance(axis, list):
                stack += [(index + 1, point | {name: value}, [*errors]) for value in axis[::-1]]

    def _check_constraints(self, point: Point, errors: list[InputError]) -> bool:
        """Return whether `point` is valid. If so, raise the first of its evaluation `errors`."""
        for constraint in self.constraints:
            try:
                holds = constraint.evaluate(point)
                if not isinstance(holds, bool):
                    raise InputError(f"{constraint.format_at(point)} is {holds!r}, not a boolean")
            except InactiveParameterError:
                continue
            except InputError as error:
                errors.append(InputError(f"constraints: {error}"))
                continue
            if not holds:
                return False
        if errors:
            raise errors[0]
        return True


def count_grid_points(grid: Mapping[str, Axis]) -> int:
    """Return the size of a Cartesian grid. An axis that is not a list counts as one value."""
    return math.prod(len(axis) for axis in grid.values() if isinstance(axis, list))


def iterate_grid_points(grid: CartesianGrid) -> Iterator[Point]:
    for values in itertools.product(*grid.values()):
        yield dict(zip(grid, values, strict=True))


def iterate_leaf_values(name: str, axis: Axis, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield the name and value of each leaf of `axis` that its parameter's `value` covers."""
    axis = strip_condition(axis)
    if isinstance(axis, Nested):
        for key, entry in axis.entries.items():
            if isinstance(value, dict) and key in value:
                yield from iterate_leaf_values(f"{name}.{key}", entry, value[key])
    elif not isinstance(axis, Derived):
        yield name, value


def _make_combination_limit_error(names: Sequence[str]) -> InputError:
    return InputError(
        f"the combinations of {', '.join(names)} are past the limit of {MAX_COMBINATIONS:,} for "
        "a grid's conditions, expressions and constraints. Use `search`"
    )


def _list_dependencies(axis: Axis) -> list[str]:
    names = list(axis.when) if isinstance(axis, Conditional) else []
    if isinstance(inner := strip_condition(axis), Derived):
        names += inner.expression.names.values()
    return names


def _sort_by_dependencies(grid: Grid) -> list[str]:
    """Return the names with each after those that it depends on, and otherwise in order."""
    dependencies = {name: _list_dependencies(axis) for name, axis in grid.items()}
    if not any(dependencies.values()):
        return list(grid)
    try:
        return list(graphlib.TopologicalSorter(dependencies).static_order())
    except graphlib.CycleError as error:
        cycle = " -> ".join(reversed(error.args[1]))
        raise InputError(f"`when` and `expression` form a cycle: {cycle}") from None


def _iterate_leaves(name: str, axis: Axis) -> Iterator[tuple[str, Leaf]]:
    axis = strip_condition(axis)
    if isinstance(axis, Nested):
        for key, entry in axis.entries.items():
            yield from _iterate_leaves(f"{name}.{key}", entry)
    elif not isinstance(axis, Derived):
        yield name, axis


def _is_active(axis: Axis, point: Point) -> bool:
    return not isinstance(axis, Conditional) or all(
        name in point and get_value_identity(point[name]) in map(get_value_identity, values)
        for name, values in axis.when.items()
    )


def _build_value(name: str, axis: Leaf | Nested, choose_value: Callable[[str, Leaf], Any]) -> Any:
    if not isinstance(axis, Nested):
        return choose_value(name, axis)
    entries = axis.entries.items()
    return {key: _build_value(f"{name}.{key}", entry, choose_value) for key, entry in entries}


def _derive_value(name: str, axis: Derived, point: Point, errors: list[InputError]) -> None:
    """Add the value of `axis` to `point`, unless it is inactive, and any error to `errors`.

    Errors are deferred, and a rejected number is kept, because a constraint may exclude the point.
    """
    try:
        value = axis.expression.evaluate(point)
        try:
            point[name] = _convert_value(value, axis)
        except InputError as error:
            if isinstance(value, int | float):
                point[name] = value
            location = axis.expression.format_at(point)
            raise InputError(f"{location} is {value!r:.40}, but {error}") from None
    except InactiveParameterError:
        pass
    except InputError as error:
        errors.append(InputError(f"{name}: {error}"))


def _convert_value(value: Any, axis: Derived) -> Any:
    """Convert `value` to the type of its parameter, so that it has the key of the same literal."""
    value = to_json_value(value)
    if isinstance(value, list) and len(repr(value)) > MAX_DERIVED_LIST_LENGTH:
        raise InputError(f"is past the limit of {MAX_DERIVED_LIST_LENGTH:,} characters for a list")
    if axis.value_type == "str" and type(value) in (int, float):
        return str(value)
    if axis.value_type in ("int", "float") and value is not None:
        if type(value) not in (int, float):
            raise InputError("should be a number")
        if axis.value_type == "float":
            value = float(value)
        elif math.isfinite(value) and math.isclose(value, round(value), rel_tol=1e-12):
            value = round(value)
        else:
            raise InputError("should be an integer. // divides and rounds down")
        if axis.bounds and not axis.bounds.contains(value):
            limits = axis.bounds.model_dump(exclude={"whole"}, exclude_none=True)
            symbols = {"gt": ">", "ge": ">=", "lt": "<", "le": "<="}
            conditions = [f"{symbols[name]} {limit:g}" for name, limit in limits.items()]
            raise InputError(f"should be {' and '.join(conditions)}")
    if isinstance(value, int) and abs(value) >= MAX_DERIVED_INTEGER:
        raise InputError("is too large for a 64-bit integer")
    return value
