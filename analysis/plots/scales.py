"""Axis scales: limits fitted to the data, tick positions and tick labels.

Labels use Unicode superscripts, which draw faster than mathtext.
"""

import math
import re
from collections.abc import Mapping
from numbers import Real
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import Formatter, Locator, MaxNLocator, NullLocator

from ray_experiments.analysis.formatting import (
    escape_mathtext,
    format_superscript,
    format_value,
    get_symbol,
)
from ray_experiments.analysis.statistics.summary import TRACES

TickCount = int | Literal["auto"]  # "auto" derives the count from the axis's length.

MAX_MAGNITUDE = 1e150  # Anything larger counts as diverged, since arithmetic on it would overflow.
OUTLIER_FACTOR = 3  # An outlier is this many times the other values' magnitude away from them.

MAX_CATEGORY_LABELS = 8
TICK_GAP = 0.18  # Values get a tick each if they lie this share of the axis apart.
LOG_RATIO = 8  # Positive values get a logarithmic axis when they span this factor.


class ShortNumberFormatter(Formatter):
    """A formatter for linear axes: `0.25`, `−300`, `20k` or `1.5M`."""

    def __call__(self, value: float, position: int | None = None) -> str:
        if value == 0:
            return "0"
        largest = max(map(abs, self.axis.get_view_interval())) if self.axis else abs(value)
        unit, suffix = 1.0, ""
        if 1e4 <= largest < 1e6:
            unit, suffix = 1e3, "k"
        elif 1e6 <= largest < 1e10:
            unit, suffix = 1e6, "M"
        return f"{value / unit:.8g}{suffix}".replace("-", "−")


class PowerFormatter(Formatter):
    """A formatter for log axes: `2⁻⁶` in base 2, and `0.03` or `10⁻⁵` in base 10."""

    def __init__(self, base: int) -> None:
        self.base = base

    def __call__(self, value: float, position: int | None = None) -> str:
        if self.base == 2:
            return format_value(float(value))
        if value <= 0 or 1e-4 <= value < 1e4:
            return f"{value:.6g}"
        digits, exponent = f"{value:.2e}".split("e")
        power = "10" + format_superscript(int(exponent))
        return power if float(digits) == 1 else f"{float(digits):g}·{power}"


class PowerLocator(Locator):
    """A locator of at most about `count` ticks on a log axis, at round powers of `base`."""

    def __init__(self, base: int, count: TickCount) -> None:
        self.base, self.count = base, count

    def __call__(self) -> list[float]:
        assert self.axis is not None
        return self.tick_values(*self.axis.get_view_interval())

    def tick_values(self, vmin: float, vmax: float) -> list[float]:
        count = 6 if self.count == "auto" else self.count
        low, high = sorted((math.log(vmin, self.base), math.log(vmax, self.base)))
        if high - low < 1:
            return [
                tick for tick in _create_round_locator(count).tick_values(vmin, vmax) if tick > 0
            ]
        if self.base == 10 and high - low < min(3, count / 1.5):
            decades = range(math.floor(low), math.ceil(high))
            return [multiple * 10.0**decade for decade in decades for multiple in (1, 3)]
        exponents = _create_round_locator(count, integer=True).tick_values(low, high)
        return [float(self.base) ** exponent for exponent in exponents if low <= exponent <= high]


def _create_round_locator(count: TickCount, integer: bool = False) -> MaxNLocator:
    """Create a locator of at most about `count` linear ticks, at integers if `integer`."""
    return MaxNLocator(
        count, steps=[1, 2, 4, 5, 10], integer=integer, min_n_ticks=1 if integer else 2
    )


class Scale(NamedTuple):
    """What one axis of a figure shows.

    Attributes:
        label: The text beside the axis.
        low: Its lower limit.
        high: Its upper limit.
        log_base: 2 or 10 for a logarithmic axis, and None for a linear one.
        integer: Whether ticks are restricted to integers.
        names: The text at each tick's position, if the ticks are fixed, as for categories.
    """

    label: str
    low: float
    high: float
    log_base: int | None = None
    integer: bool = False
    names: Mapping[float, str] | None = None

    def contains(self, values: np.ndarray) -> np.ndarray:
        """Return whether each value lies within the limits."""
        return (self.low <= values) & (values <= self.high)

    def clip(self, values: np.ndarray) -> np.ndarray:
        """Clip infinite and very large `values` to a range that Matplotlib can draw."""
        if self.log_base:
            return np.clip(values, 1 / MAX_MAGNITUDE, MAX_MAGNITUDE)
        max_overshoot = 1e9 * (self.high - self.low)
        return np.clip(values, self.low - max_overshoot, self.high + max_overshoot)

    def interpolate(self, fraction: float | np.ndarray) -> np.ndarray:
        """Return the value at `fraction` of the way from the lower limit to the upper one."""
        if self.log_base:
            return self.low * (self.high / self.low) ** np.asarray(fraction)
        return self.low + (self.high - self.low) * np.asarray(fraction)

    def apply_to_x(self, axes: Axes, tick_count: TickCount) -> None:
        """Set the limits of the x axis of `axes`, and at most about `tick_count` ticks."""
        if self.log_base:
            axes.set_xscale("log", base=self.log_base)
        axes.set_xlim(self.low, self.high)
        self._set_ticks(axes.xaxis, tick_count)

    def apply_to_y(self, axes: Axes, tick_count: TickCount) -> None:
        """Set the limits of the y axis of `axes`, and at most about `tick_count` ticks."""
        if self.log_base:
            axes.set_yscale("log", base=self.log_base)
        axes.set_ylim(self.low, self.high)
        self._set_ticks(axes.yaxis, tick_count)

    def _set_ticks(self, axis: Axis, count: TickCount) -> None:
        if self.names is not None:
            axis.set_ticks(
                list(self.names), [escape_mathtext(name) for name in self.names.values()]
            )
            axis.set_minor_locator(NullLocator())
        elif self.log_base:
            axis.set_major_locator(PowerLocator(self.log_base, count))
            axis.set_major_formatter(PowerFormatter(self.log_base))
            axis.set_minor_locator(NullLocator())
        else:
            axis.set_major_locator(_create_round_locator(count, self.integer))
            axis.set_major_formatter(ShortNumberFormatter())


def fit_linear(label: str, values: np.ndarray, margin: float = 0.05) -> Scale:
    """Fit a linear scale to the finite `values`, padded by `margin` of their range."""
    values = _select_finite(values)
    low, high = (values.min(), values.max()) if values.size else (0, 1)
    if high - low <= 1e-6 * abs(high):
        low, high = low - max(abs(low) / 10, 1), high + max(abs(high) / 10, 1)
    padding = margin * (high - low)
    return Scale(label, low - padding, high + padding)


def fit_integer(label: str, values: np.ndarray, margin: float = 0.05) -> Scale:
    """Fit a linear scale whose ticks are integers if all `values` are."""
    values = _select_finite(values)
    return fit_linear(label, values, margin)._replace(integer=bool((values % 1 == 0).all()))


def fit_logarithmic(label: str, values: np.ndarray, base: int = 10) -> Scale:
    """Fit a logarithmic scale to the positive finite `values`."""
    values = _select_finite(values)
    exponents = fit_linear(label, np.log10(values[values > 1 / MAX_MAGNITUDE]))
    return Scale(label, 10**exponents.low, 10**exponents.high, log_base=base)


def fit_categorical(label: str, names: list[str], max_labels: int | None = None) -> Scale:
    """Fit a scale with `names` at 0, 1, 2, ..., and at most `max_labels` tick labels."""
    step = math.ceil(len(names) / max_labels) if max_labels else 1
    labels: dict[float, str] = {index: names[index] for index in range(len(names) - 1, -1, -step)}
    return Scale(label, -0.5, len(names) - 0.5, names=dict(sorted(labels.items())))


def fit_without_outliers(label: str, values: np.ndarray, required: np.ndarray) -> Scale:
    """Fit a linear scale to `values`, without outliers that would flatten `required`."""
    values, required = _select_finite(values), _select_finite(required)
    if not values.size or not required.any():
        return fit_linear(label, np.r_[values, required])
    low, high = required.min(), required.max()
    size = max(high - low, abs(high), abs(low))
    if values.min() < low - OUTLIER_FACTOR * size or values.max() > high + OUTLIER_FACTOR * size:
        values = values[(low - size <= values) & (values <= high + size)]
    return fit_linear(label, np.r_[values, required])


def fit_scores(
    label: str, scores: np.ndarray, higher_is_better: bool, stderr: np.ndarray | float = 0
) -> Scale:
    """Fit a scale that resolves the better half of `scores`, with their error bars.

    A policy that collapses may score a thousand times below the rest.
    """
    best_first = np.sort(_select_finite(scores))
    if higher_is_better:
        best_first = best_first[::-1]
    required = best_first[: len(best_first) // 2 + 1] if len(best_first) > 3 else best_first
    with np.errstate(invalid="ignore", over="ignore"):
        bounds = np.r_[scores, scores - stderr, scores + stderr]
    return fit_without_outliers(label, bounds, required)


def fit_errors(label: str, errors: np.ndarray, first_error: float, rises: bool = False) -> Scale:
    """Fit a scale from 0 to just above `first_error`, or a log scale for very small errors.

    With `rises`, errors that grow are followed upwards, but less far if others fall.
    """
    errors = errors[(errors > 0) & (errors < MAX_MAGNITUDE)]
    first = first_error if first_error > 0 else 1.0
    min_error, max_error = errors.min(initial=first), errors.max(initial=first)
    rises = rises and max_error > 1.2 * first
    if min_error > first / 30 and not (rises and max_error > 3 * first):
        return Scale(label, 0, max_error * 1.05 if rises else first * 1.15)
    top = first
    if rises:
        some_fall = min_error < first / 2
        top = min(max_error, first * (10 if some_fall else 1e4))
    low, high = math.log10(max(min_error, first * 1e-8)), math.log10(top)
    margin = max(0.08 * (high - low), (2 - (high - low)) / 2)  # About two decades at least.
    return Scale(label, 10 ** (low - margin / 2), 10 ** (high + margin), log_base=10)


def _select_finite(values: np.ndarray) -> np.ndarray:
    values = np.asarray(values, float)
    return values[np.abs(values) < MAX_MAGNITUDE]


class Levels(NamedTuple):
    """A parameter's distinct `values` in order, and for each instance its value's index."""

    values: list[Any]
    codes: pd.Series
    missing_label: str = "null"

    @property
    def texts(self) -> list[str]:
        return [
            self.missing_label if pd.isna(value) is True else format_value(value)
            for value in self.values
        ]

    @property
    def numeric(self) -> bool:
        """Whether every value is a finite number, so that a line can join them."""
        return all(_is_number(value) and np.isfinite(value) for value in self.values)


def find_levels(column: pd.Series, missing_label: str = "null") -> Levels:
    """Find the sorted distinct values of one `column` of the instance table."""
    # Python takes True for 1, so values of mixed types are compared as text.
    comparable = column.map(repr) if column.dtype == object else column
    comparable = comparable.where(column.notna())
    codes, _ = pd.factorize(comparable, use_na_sentinel=False)
    _, first_rows = np.unique(codes, return_index=True)
    values = column.iloc[first_rows].tolist()
    order = sorted(range(len(values)), key=lambda code: _get_sort_key(values[code]))
    positions = np.argsort(order)
    sorted_values = [values[code] for code in order]
    return Levels(sorted_values, pd.Series(positions[codes], column.index), missing_label)


def fit_parameter(name: str, column: pd.Series) -> tuple[Scale, pd.Series]:
    """Fit a scale to the parameter `name`, and return it with `column`'s coordinates."""
    levels = find_levels(column)
    if not levels.numeric:
        return fit_categorical(
            get_symbol(name), levels.texts, MAX_CATEGORY_LABELS
        ), levels.codes.astype(float)
    numbers = np.array(levels.values, float)
    if name not in TRACES and numbers[0] > 0 and numbers[-1] >= LOG_RATIO * numbers[0]:
        powers_of_two = (np.log2(numbers) % 1 == 0).all()
        scale = fit_logarithmic(get_symbol(name), numbers, base=2 if powers_of_two else 10)
    else:
        scale = fit_integer(get_symbol(name), numbers)
    coordinates = np.log(numbers) if scale.log_base else numbers
    if len(numbers) > 1 and np.diff(coordinates).min() >= TICK_GAP * np.ptp(coordinates):
        scale = scale._replace(names=dict(zip(numbers, levels.texts, strict=True)))
    return scale, column.astype(float)


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _get_sort_key(value: Any) -> tuple[int, Any]:
    """Order numbers first and null last. Digits in text sort numerically: 64 < 256."""
    if _is_number(value) and not pd.isna(value):
        return 0, value
    if pd.isna(value) is True:
        return 2, ""
    return 1, re.sub(r"(?<![.\d])\d+", lambda digits: digits[0].zfill(20), format_value(value))
