"""The axes of a parameter space: the values that one parameter can take.

A leaf axis maps a fraction in [0, 1) to a value, and back. The other axes depend on, or are made
of, further axes.
"""

import bisect
import itertools
import json
import math
from collections.abc import Iterable
from decimal import Decimal
from statistics import NormalDist
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from ray_experiments.core.expressions import Expression
from ray_experiments.core.schema import Bounds

# Sampled values can be retyped, and a machine's rounding errors stay out of an instance's key.
SIGNIFICANT_DIGITS = 6
MIN_TAIL_PROBABILITY = 1e-9  # It keeps the quantiles of an unbounded distribution finite.


class _AxisModel(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Range(_AxisModel):
    """An interval that is sampled uniformly on its scale. Integer bounds give integer values.

    Attributes:
        log, logit: The scale, which is linear if neither is set.
        step: If given, the values are `low`, `low + step`, and so on up to `high`.
    """

    low: int | float
    high: int | float
    log: bool
    logit: bool = Field(default=False, exclude_if=lambda logit: not logit)
    step: int | float | None = Field(default=None, exclude_if=lambda step: step is None)

    @property
    def is_plain(self) -> bool:
        """Whether it has neither a step nor the logit scale."""
        return self.step is None and not self.logit

    def count_steps(self, value: float) -> int:
        """Return how many whole steps lie between `low` and `value`."""
        return int((_to_decimal(value) - _to_decimal(self.low)) / _to_decimal(self.step or 1))

    def add_steps(self, count: int) -> int | float:
        """Return the value `count` steps above `low`, without binary rounding errors."""
        return type(self.low)(_to_decimal(self.low) + count * _to_decimal(self.step or 1))

    def compute_quantile(self, fraction: float) -> int | float:
        low, high = self.low, self._get_upper_edge()
        if self.logit:
            log_odds = _logit(low) + fraction * (_logit(high) - _logit(low))
            return round_to_range(self, 1 / (1 + math.exp(-log_odds)))
        value = low * (high / low) ** fraction if self.log else low + fraction * (high - low)
        return round_to_range(self, value)

    def compute_fraction(self, value: float) -> float | None:
        if not self.low <= value <= self.high:
            return None
        cell_edges = [value]
        if width := self._get_cell_width():
            if value != self.add_steps(self.count_steps(value)):
                return None
            cell_edges.append(value + width)
        scale = _logit if self.logit else math.log if self.log else float
        low, high = scale(self.low), scale(self._get_upper_edge())
        position = sum(map(scale, cell_edges)) / len(cell_edges)
        return (position - low) / (high - low) if high > low else 0.5

    def _get_cell_width(self) -> float:
        return self.step or int(isinstance(self.low, int))

    def _get_upper_edge(self) -> float:
        """Discrete values are rounded down, so the last one needs a cell above it."""
        return self.high + self._get_cell_width()


class Distribution(_AxisModel):
    """A probability distribution of two arguments, whose samples may be rounded.

    Attributes:
        arguments: The mean and standard deviation (of the logarithm, for `log_normal`), the two
            shapes of the beta distribution, or the two bounds.
        round: If given, a sample becomes the nearest multiple, which is an integer if this is.
    """

    name: Literal["normal", "log_normal", "beta_shapes", "uniform", "log_uniform"]
    arguments: tuple[float, float]
    round: int | float | None = None

    def compute_quantile(self, fraction: float) -> int | float:
        fraction = min(max(fraction, MIN_TAIL_PROBABILITY), 1 - MIN_TAIL_PROBABILITY)
        first, second = self.arguments
        match self.name:
            case "normal":
                value = NormalDist(first, second).inv_cdf(fraction)
            case "log_normal":
                value = math.exp(NormalDist(first, second).inv_cdf(fraction))
            case "beta_shapes":
                from scipy.special import betaincinv

                value = float(betaincinv(first, second, fraction))
            case "uniform":
                value = first + fraction * (second - first)
            case "log_uniform":
                value = first * (second / first) ** fraction
        return self._round_value(value) if self.round else _round_to_digits(value)

    def compute_fraction(self, value: float) -> float | None:
        if not self.compute_quantile(0) <= value <= self.compute_quantile(1):
            return None
        if not self.round:
            return self._compute_cdf(value)
        if value != self._round_value(value):
            return None
        edges = (value - self.round / 2, value + self.round / 2)
        return sum(map(self._compute_cdf, edges)) / 2

    def _compute_cdf(self, value: float) -> float:
        first, second = self.arguments
        if value <= 0 and self.name not in ("normal", "uniform"):
            return 0
        match self.name:
            case "normal":
                return NormalDist(first, second).cdf(value)
            case "log_normal":
                return NormalDist(first, second).cdf(math.log(value))
            case "beta_shapes":
                from scipy.special import betainc

                return float(betainc(first, second, min(value, 1)))
            case "uniform":
                fraction = (value - first) / (second - first)
            case "log_uniform":
                fraction = math.log(value / first) / math.log(second / first)
        return min(max(fraction, 0), 1)

    def _round_value(self, value: float) -> int | float:
        multiple = self.round or 1
        return type(multiple)(round(value / multiple) * _to_decimal(multiple))


class WeightedChoices(_AxisModel):
    """Choices that a search samples in proportion to their positive `weights`."""

    values: list[Any]
    weights: list[float]

    def compute_quantile(self, fraction: float) -> Any:
        totals = list(itertools.accumulate(self.weights))
        return self.values[bisect.bisect(totals, fraction * totals[-1], hi=len(totals) - 1)]


class Derived(_AxisModel):
    """A value that is computed from other parameters.

    Attributes:
        value_type, bounds: What the parameter declares, if anything.
    """

    expression: Expression
    value_type: Literal["int", "float", "str"] | None = None
    bounds: Bounds | None = None


class Nested(_AxisModel):
    """A mapping value whose entries a search samples separately."""

    entries: dict[str, Leaf | Nested]


class Conditional(_AxisModel):
    """An axis that is active only if each parameter in `when` has one of its listed values."""

    axis: Leaf | Derived | Nested
    when: dict[str, list[Any]]


Leaf = list[Any] | Range | Distribution | WeightedChoices
Axis = Leaf | Derived | Nested | Conditional
Grid = dict[str, Axis]


def strip_condition(axis: Axis) -> Leaf | Derived | Nested:
    return axis.axis if isinstance(axis, Conditional) else axis


def list_names_by_type(grids: Iterable[Grid], axis_type: Any) -> list[str]:
    """Return the parameters whose axis, with or without its condition, is ever an `axis_type`."""
    names = (
        name
        for grid in grids
        for name, axis in grid.items()
        if isinstance(axis, axis_type) or isinstance(strip_condition(axis), axis_type)
    )
    return list(dict.fromkeys(names))


def get_choices(axis: Axis) -> list[Any] | None:
    """Return the values of a categorical leaf axis, or None for any other axis."""
    if isinstance(axis, WeightedChoices):
        return axis.values
    return axis if isinstance(axis, list) else None


def get_value_identity(value: Any) -> Any:
    """Return a hashable identity. 1 and 1.0 are one value, but true is another."""
    return json.dumps(value, sort_keys=True) if isinstance(value, bool | list | dict) else (value,)


def compute_quantile(axis: Leaf, fraction: float) -> Any:
    """Return the value of `axis` at `fraction`, which is in [0, 1]."""
    if isinstance(axis, list):
        return axis[min(int(fraction * len(axis)), len(axis) - 1)]
    return axis.compute_quantile(fraction)


def compute_fraction(axis: Leaf, value: Any) -> float | None:
    """Invert `compute_quantile`, or return None if `axis` lacks `value`.

    A discrete value gives the middle of the fractions that map to it.
    """
    if isinstance(axis, Range | Distribution):
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        return axis.compute_fraction(value) if is_number else None
    choices, weights = (
        (axis, [1.0] * len(axis)) if isinstance(axis, list) else (axis.values, axis.weights)
    )
    identities = [get_value_identity(choice) for choice in choices]
    if get_value_identity(value) not in identities:
        return None
    index = identities.index(get_value_identity(value))
    return (sum(weights[:index]) + weights[index] / 2) / sum(weights)


def round_to_range(axis: Range, value: float) -> int | float:
    """Round `value` down to a step or an integer, or else to six digits, and clip it to `axis`."""
    if axis.step:
        rounded = axis.add_steps(axis.count_steps(value))
    elif isinstance(axis.low, int):
        rounded = math.floor(value)
    elif axis.logit and value > 0.5:  # The distance from 1 carries the information.
        rounded = float(1 - _to_decimal(_round_to_digits(1 - value, SIGNIFICANT_DIGITS - 2)))
    else:
        rounded = _round_to_digits(value)
    return min(max(rounded, axis.low), axis.high)


def _round_to_digits(value: float, digit_count: int = SIGNIFICANT_DIGITS) -> float:
    return float(f"{value:.{digit_count}g}") + 0.0


def _to_decimal(value: float) -> Decimal:
    return Decimal(str(value))


def _logit(probability: float) -> float:
    return math.log(probability / (1 - probability))
