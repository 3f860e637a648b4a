"""One algorithm's search space as a unit cube, and the ranks by which its points are compared."""

import itertools
import math
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ray_experiments.core.axes import Leaf, compute_fraction, compute_quantile, get_choices
from ray_experiments.core.plan import Sweep
from ray_experiments.core.schema import (
    find_canonical_name,
    make_unknown_parameter_error,
    to_json_value,
)
from ray_experiments.core.setting import Instance
from ray_experiments.core.space import ParameterSpace, Point, iterate_leaf_values
from ray_experiments.errors import InputError, prefix_input_errors

MAX_COMPLETION_DRAWS = 10_000


class SearchSpace:
    """The parameters of one algorithm. Points are sampled on its first task and run on every task.

    A point is valid if every constraint holds, and every derived value can be computed and suits
    its parameter. It has no entry for an inactive parameter.

    Attributes:
        sweeps: The algorithm's sweep for each task.
        axes: Each parameter's axis.
        free_axes: The leaf axes that have several values. They are the unit cube's dimensions.
        entropy: Seeds a sampler. It depends on the study's seed and the algorithm's name.
    """

    def __init__(self, sweeps: Sequence[Sweep]) -> None:
        self.sweeps = sweeps
        [self.axes] = sweeps[0].grids
        setting = sweeps[0].setting
        name = setting.former_name or setting.algorithm
        self.entropy = [setting.seed, zlib.crc32(name.encode())]
        self._space = ParameterSpace(self.axes, sweeps[0].constraints)
        self.free_axes: dict[str, Leaf] = {
            name: leaf
            for name, leaf in self._space.leaves.items()
            if not (isinstance(leaf, list) and len(leaf) == 1)
        }
        self._fractions = self._space.iterate_fractions(self.entropy)
        self._drawn_points: list[Point] = []

    def build_point(self, choose_value: Callable[[str, Leaf], Any]) -> Point | None:
        """Return the point with `choose_value(name, axis)` on each active free axis, if valid.

        An axis is chosen after those that its condition depends on.
        """
        try:
            return self._space.build_point(
                lambda name, leaf: (
                    choose_value(name, leaf)
                    if name in self.free_axes
                    else compute_quantile(leaf, 0)
                )
            )
        except InputError:  # Resolving the study has refused a space in which this is common.
            return None

    def decode_point(self, unit_vector: Iterable[float]) -> Point | None:
        """Return the point at `unit_vector`, or None if it is invalid. NaN stands for 0.5."""
        coordinates = (0.5 if math.isnan(item) else float(item) for item in unit_vector)
        return self._build_point_at(dict(zip(self.free_axes, coordinates, strict=True)))

    def encode_point(self, point: Point) -> np.ndarray | None:
        """Return the unit vector of `point`, with NaN for inactive axes, or None if invalid."""
        values = self._get_leaf_values(point)
        if self._find_outside_leaves(values) or self._build_point_with(values, {}) != point:
            return None
        fractions = [
            compute_fraction(leaf, values[name]) if name in values else math.nan
            for name, leaf in self.free_axes.items()
        ]
        return np.array(fractions, float)

    def draw_points(self, count: int) -> list[Point]:
        """Return the first `count` valid points of this space's seeded uniform sequence."""
        while len(self._drawn_points) < count:
            if (point := self._build_point_at(next(self._fractions))) is not None:
                self._drawn_points.append(point)
        return self._drawn_points[:count]

    def complete_point(self, partial: Mapping[str, Any]) -> Point:
        """Return a valid point that has the values in `partial`, or raise an InputError.

        An omitted parameter gets its default if its axis has that value, and otherwise the axis's
        median. If that point is invalid, the omitted parameters are drawn at random.
        """
        values = self._validate_partial_point(partial)
        leaf_values = self._get_leaf_values(values)
        defaults = {
            name: value
            for name, value in self._get_leaf_values(self.sweeps[0].defaults).items()
            if compute_fraction(self._space.leaves[name], value) is not None
        }
        draws = itertools.islice(self._space.iterate_fractions(self.entropy), MAX_COMPLETION_DRAWS)
        candidates = itertools.chain(
            [self._build_point_with(defaults | leaf_values, {})],
            (self._build_point_with(leaf_values, fractions) for fractions in draws),
        )
        for point in candidates:
            if point is not None and _is_contained(values, point):
                return point
        raise InputError(
            f"no valid instance has {values}. Check the constraints, and that each of these "
            "parameters is active and agrees with its expression"
        )

    def compute_keys(self, points: Sequence[Point]) -> np.ndarray:
        """Return the instance keys of `points`, as (tasks, points)."""
        keys = [
            [
                Instance.from_parameters(sweep.setting, project_point(point, sweep)).key
                for point in points
            ]
            for sweep in self.sweeps
        ]
        return np.array(keys, np.int64)

    def _build_point_at(self, fractions: Mapping[str, float]) -> Point | None:
        return self.build_point(lambda name, leaf: compute_quantile(leaf, fractions[name]))

    def _build_point_with(
        self, leaf_values: Mapping[str, Any], fractions: Mapping[str, float]
    ) -> Point | None:
        """Build the point with `leaf_values`. Other leaves are at `fractions`, or the median."""

        def choose_value(name: str, leaf: Leaf) -> Any:
            if name not in leaf_values:
                return compute_quantile(leaf, fractions.get(name, 0.5))
            # The axis's own spelling of the value, such as 1.0 for 1, is the one in the key.
            value = leaf_values[name]
            own_value = compute_quantile(leaf, compute_fraction(leaf, value) or 0)
            return own_value if get_choices(leaf) else type(own_value)(value)

        return self.build_point(choose_value)

    def _get_leaf_values(self, point: Mapping[str, Any]) -> dict[str, Any]:
        return dict(
            item
            for name, axis in self.axes.items()
            if name in point
            for item in iterate_leaf_values(name, axis, point[name])
        )

    def _find_outside_leaves(self, leaf_values: Mapping[str, Any]) -> list[str]:
        leaves, items = self._space.leaves, leaf_values.items()
        return [name for name, value in items if compute_fraction(leaves[name], value) is None]

    def _validate_partial_point(self, partial: Mapping[str, Any]) -> Point:
        values = {}
        for raw_name, value in partial.items():
            if (name := find_canonical_name(raw_name, self.axes)) is None:
                raise make_unknown_parameter_error("parameter", raw_name, self.axes)
            with prefix_input_errors(name):
                values[name] = to_json_value(value)
        leaf_values = self._get_leaf_values(values)
        for name in self._find_outside_leaves(leaf_values):
            raise InputError(f"{name}: {leaf_values[name]!r} is outside its range or choices")
        return values


def _is_contained(partial: Any, value: Any) -> bool:
    """Return whether `partial` equals `value`, apart from omitted entries of mappings."""
    if isinstance(partial, dict) and isinstance(value, dict):
        return all(key in value and _is_contained(partial[key], value[key]) for key in partial)
    if isinstance(partial, float) and isinstance(value, float):
        return math.isclose(partial, value)
    return partial == value


def project_point(point: Point, sweep: Sweep) -> Point:
    """Return `point` with the parameters of `sweep`, using defaults for those that it adds."""
    [grid] = sweep.grids
    defaults = {name: axis[0] for name, axis in grid.items() if isinstance(axis, list)}
    values = defaults | point
    return {name: values[name] for name in grid if name in values}


def get_instance_keys(sweeps: Sequence[Sweep]) -> np.ndarray:
    """Return the keys of one algorithm's distinct instances, as (tasks, instances)."""
    keys = [[instance.key for instance in sweep.list_instances()] for sweep in sweeps]
    return np.array(keys, np.int64)


def compute_ranks(values: np.ndarray) -> np.ndarray:
    """Rank `values` from 1, lexicographically if they are rows. Ties share their mean rank."""
    axis = 0 if values.ndim > 1 else None
    _, indices, counts = np.unique(values, axis=axis, return_inverse=True, return_counts=True)
    return (counts.cumsum() - (counts - 1) / 2)[indices]


def compute_mean_ranks(losses: np.ndarray) -> np.ndarray:
    """Return each instance's mean rank over the tasks, for `losses` of (tasks, instances)."""
    return np.mean([compute_ranks(task_losses) for task_losses in losses], axis=0)
