"""The rows that a run logs, kept compactly, since there may be millions."""

import math
import reprlib
from array import array
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from ray_experiments.errors import InputError

STEP = "step"
MAX_METRICS = 1000
MAX_VALUES = 20_000_000
# Decreases of the score's step, as fractions of its largest step. See `check_step_order`.
MAX_STEP_LAG = 0.25
NEGLIGIBLE_STEP_LAG = 0.01

_ROW_REPR = reprlib.Repr(maxdict=20, maxstring=60, maxother=60)


class RowValues(NamedTuple):
    """Some rows, as one entry for each number in them.

    Attributes:
        names: The metrics, in the order in which they first appeared.
        rows, metrics: For each number, its row, and its metric's index in `names`.
        numbers: For a group from `BatchRows.group_runs`, it has a first axis for the runs. Scoring
            then takes steps and NaNs from the first run, and gives arrays in place of floats.
    """

    names: list[str]
    rows: np.ndarray
    metrics: np.ndarray
    numbers: np.ndarray


def get_first_run(numbers: np.ndarray) -> np.ndarray:
    """Return `numbers`, or their first row if they have one for each of several runs."""
    return numbers[0] if numbers.ndim > 1 else numbers


class Rows:
    """A growing list of rows, each of which maps some metrics' names to numbers.

    Args:
        score: The metric that ranks the run. `add` rejects a row whose score it cannot read.

    Attributes:
        count: How many rows there are.
        last: The last row.
    """

    def __init__(self, score: str | None = None) -> None:
        self._score = score
        self.count = 0
        self.last: dict[str, float] = {}
        self._indices: dict[str, int] = {}
        self._rows, self._metrics, self._numbers = array("i"), array("i"), array("d")

    @property
    def names(self) -> list[str]:
        return list(self._indices)

    @property
    def value_count(self) -> int:
        return len(self._numbers)

    def add(self, row: Mapping[Any, Any]) -> None:
        """Add the numbers in `row`. Other values are skipped, and `{a: {b: 1}}` gives `a/b`.

        Raises:
            InputError: The row has a score, but the score or its step is not a single number.
        """
        numbers: dict[str, float] = {}
        non_numbers: dict[str, Any] = {}
        _flatten_row(row, "", numbers, non_numbers)
        if non_numbers:
            for name in (self._score, STEP):
                if name is None or name not in non_numbers:
                    continue
                try:
                    if (number := parse_number(non_numbers[name])) is not None:
                        numbers[name] = number
                except ValueError:
                    if name != STEP or self._score in numbers:
                        raise _make_row_error(f"{name!r} should be one number", row) from None
        if not 0 <= numbers.get(STEP, 0) < math.inf:
            if self._score in numbers:
                raise _make_row_error("`step` should be 0 or more", row)
            return
        if not numbers:
            return
        if len(self._numbers) >= MAX_VALUES:
            raise InputError(f"the run has logged more than the limit of {MAX_VALUES:,} numbers")
        for name, number in numbers.items():
            self._metrics.append(
                self._indices[name] if name in self._indices else self._get_index(name)
            )
            self._rows.append(self.count)
            self._numbers.append(number)
        self.count += 1
        self.last = numbers

    def get_values(self, start: int = 0) -> RowValues:
        """Return a copy of all numbers but the first `start`."""
        columns = (self._rows, self._metrics, self._numbers)
        return RowValues(self.names, *(np.asarray(column[start:]) for column in columns))

    def extend(self, values: RowValues) -> None:
        """Add the rows that another `Rows` gave."""
        if len(values.rows) == 0:
            return
        indices = np.array([self._get_index(name) for name in values.names], np.int32)
        rows = values.rows - values.rows[0] + self.count
        self._rows.frombytes(rows.astype(np.int32).tobytes())
        self._metrics.frombytes(indices[values.metrics].tobytes())
        self._numbers.frombytes(values.numbers.tobytes())
        self.count = int(rows[-1]) + 1

    def check_step_order(self) -> None:
        """Raise an InputError if the step restarts among the rows that have the score."""
        if self._score is None or not {self._score, STEP} <= self._indices.keys():
            return
        values = self.get_values()
        has_score = np.zeros(self.count, bool)
        has_score[values.rows[values.metrics == self._indices[self._score]]] = True
        is_step = values.metrics == self._indices[STEP]
        check_step_order(values.numbers[is_step & has_score[values.rows]], self._score)

    def _get_index(self, name: str) -> int:
        if name not in self._indices and len(self._indices) >= MAX_METRICS:
            raise InputError(f"the run has logged more than the limit of {MAX_METRICS:,} metrics")
        return self._indices.setdefault(name, len(self._indices))


def to_number(value: Any) -> float | None:
    """Return a number, or an array or tensor that holds one, as a float. None for anything else."""
    if isinstance(value, int | float):
        return float(value)
    if value is None or isinstance(value, str | bytes):
        return None
    try:
        item = value.item() if hasattr(value, "item") else value
        return None if isinstance(item, str | bytes) else float(item)
    except TypeError, ValueError, RuntimeError:
        return None


def parse_number(value: Any) -> float | None:
    """Read a score or step that may be numeric text, or a sequence of one element.

    Returns:
        The number, or None if `value` is None or an empty sequence.

    Raises:
        ValueError: `value` is anything else.
    """
    if (number := to_number(value)) is not None or value is None:
        return number
    if isinstance(value, str | bytes):
        return float(value)
    with suppress(AttributeError):
        value = value.tolist()
    if isinstance(value, list | tuple) and len(value) <= 1:
        return parse_number(value[0]) if value else None
    raise ValueError("not a single number")


def check_step_order(steps: np.ndarray, score: str) -> None:
    """Raise an InputError if `steps`, in logging order, restart.

    Asynchronous workers log steps out of order too. So a decrease counts only if it returns to or
    below the two preceding steps, the following row does not overtake them, and either:

    - it exceeds `MAX_STEP_LAG`, or
    - it exceeds `NEGLIGIBLE_STEP_LAG`, and every decrease in the run more than halves the step.
      This detects a short first phase: a worker's lag does not grow in proportion to the step.
    """
    indices = np.flatnonzero(np.diff(steps) < 0) + 1
    if len(indices) == 0:
        return
    before, after = steps[indices - 1], steps[indices]
    following = steps[np.minimum(indices + 1, len(steps) - 1)]
    is_sustained = (indices >= 2) & (after <= steps[indices - 2]) & (following <= before)
    max_lag = NEGLIGIBLE_STEP_LAG if (after < before / 2).all() else MAX_STEP_LAG
    is_restart = is_sustained & (before - after > max_lag * steps.max())
    if is_restart.any():
        first = is_restart.argmax()
        raise InputError(
            f"the step of {score!r} restarts: {after[first]:,.12g} follows {before[first]:,.12g}, "
            "so separate training phases would be averaged. Log a step that keeps increasing "
            "(in Stable-Baselines3, `learn(..., reset_num_timesteps=False)`). To replace steps "
            "that were already written to TensorBoard, pass `purge_step` to the new writer"
        )


def _flatten_row(
    row: Mapping[Any, Any], prefix: str, numbers: dict[str, float], non_numbers: dict[str, Any]
) -> None:
    """Distribute the values of `row` and its nested mappings to `numbers` and `non_numbers`."""
    for name, value in row.items():
        number = value if type(value) is float else to_number(value)
        if number is not None:
            numbers[f"{prefix}{name}"] = number
            continue
        non_numbers[f"{prefix}{name}"] = value
        if isinstance(value, Mapping):
            _flatten_row(value, f"{prefix}{name}/", numbers, non_numbers)


def _make_row_error(reason: str, row: Mapping[Any, Any]) -> InputError:
    return InputError(f"{reason}, in the row {_ROW_REPR.repr(dict(row))}")
