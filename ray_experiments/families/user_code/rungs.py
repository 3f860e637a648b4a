"""Where a user's run is paused, and how it is scored at a step rung.

A run is paused at its *stop row*: the first row that has the score and a step at or after
`stop_step`. A stored log averages tied and neighbouring rows, so its start depends on how long the
run went on. The score is therefore also stored as a *rung series*, which only grows at its end.
"""

import math
import re
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ray_experiments.core.setting import Arrays, Setting
from ray_experiments.core.stored import RungResult, RunScores
from ray_experiments.families.user_code.rows import STEP, Rows, RowValues, get_first_run
from ray_experiments.families.user_code.scoring import score_metric

# This prefix and a log column's name give the name of its rung series.
SERIES_PREFIX = "rung series of "
# A point that follows n rows is the mean of n // GROUP_DIVISOR rows, and of at least one.
GROUP_DIVISOR = 200
UNGROUPED_COUNT = 2 * GROUP_DIVISOR
MAX_POLL_FRACTION = 0.05
# A call in source code, or the attribute's name in a pickled code object
_CHECKPOINT_CALL = re.compile(rb"\.checkpoint\(\s*\)|\x8c\x0acheckpoint")


def has_checkpoint_call(codes: Iterable[bytes]) -> bool:
    """Return whether any of these source files or pickles may call `run.checkpoint()`."""
    return any(_CHECKPOINT_CALL.search(code) for code in codes)


class StopRule(NamedTuple):
    """Finds a run's stop row. If that row is at `total_steps`, the run finishes instead.

    Attributes:
        awaits_checkpoint: Whether a function goes on from its stop row until its next checkpoint,
            or else its next score.
    """

    score: str
    stop_step: int
    total_steps: float
    awaits_checkpoint: bool

    def find_stop_row(self, values: RowValues) -> int | None:
        rows, steps, _ = _read_score_rows(values, self.score)
        indices = np.flatnonzero(steps >= self.stop_step)
        if len(indices) and steps[indices[0]] < self.total_steps:
            return int(rows[indices[0]])
        return None


class RunPaused(BaseException):
    """Unwinds a user's function at its pause. `except Exception` does not catch it."""


class FunctionPause:
    """Tracks whether a function has logged its stop row, and then unwinds it.

    Attributes:
        stop_row: The index of that row, once there is one.
        is_stopped: Whether further rows and checkpoints are ignored.
    """

    def __init__(self, rule: StopRule | None, rows: Rows) -> None:
        self._rule, self._rows, self._thread = rule, rows, threading.get_ident()
        self.stop_row = rule.find_stop_row(rows.get_values()) if rule else None
        self.is_stopped = self.stop_row is not None
        self._next_step = rule.stop_step if rule else math.inf

    def handle_row(self) -> None:
        """Call this after a row has been added."""
        rule, row = self._rule, self._rows.last
        if rule is None or rule.score not in row:
            return
        if self.stop_row is not None:
            self.is_stopped = True
        elif row.get(STEP, 0) >= self._next_step:
            self._next_step = math.inf
            self.stop_row = rule.find_stop_row(self._rows.get_values())
            self.is_stopped = self.stop_row is not None and not rule.awaits_checkpoint
        self.check_stopped()

    def handle_checkpoint(self) -> None:
        """Call this after a checkpoint has been sent."""
        self.is_stopped = self.stop_row is not None
        self.check_stopped()

    def check_stopped(self) -> bool:
        """Return whether the run is paused. If so, raise `RunPaused` in the function's thread."""
        if self.is_stopped and threading.get_ident() == self._thread:
            raise RunPaused
        return self.is_stopped

    def __reduce__(self) -> tuple[type, tuple[None, Rows]]:
        return FunctionPause, (None, Rows())  # A copy of `Run` can log nothing.


class ScriptPause:
    """Polls a script's log for its stop row, in at most `MAX_POLL_FRACTION` of the time."""

    def __init__(self, rule: StopRule | None, read_rows: Callable[[], Rows]) -> None:
        self._rule, self._read_rows, self._due_time = rule, read_rows, 0.0

    def find_paused_rows(self, has_exited: bool) -> Rows | None:
        """Return the rows up to the stop row, if there is one, whatever the script did after it."""
        start_time = time.monotonic()
        if self._rule is None or (start_time < self._due_time and not has_exited):
            return None
        values = self._read_rows().get_values()
        stop_row = self._rule.find_stop_row(values)
        self._due_time = start_time + (time.monotonic() - start_time) / MAX_POLL_FRACTION
        return None if stop_row is None else truncate_rows(values, stop_row)


def truncate_rows(values: RowValues, stop_row: int) -> Rows:
    """Return the rows up to `stop_row`, without those of other sources that are ahead of it."""
    steps = _read_logged_steps(values)
    is_kept = (values.rows <= stop_row) & ~(steps[values.rows] > steps[stop_row])
    row_indices = np.unique(values.rows[is_kept], return_inverse=True)[1]
    metrics, metric_indices = np.unique(values.metrics[is_kept], return_inverse=True)
    rows = Rows()
    names = [values.names[metric] for metric in metrics]
    rows.extend(RowValues(names, row_indices, metric_indices, values.numbers[is_kept]))
    return rows


def build_rung_series(values: RowValues, score: str) -> np.ndarray:
    """Return each point's threshold and mean score, as (..., 2, points). Empty without steps.

    A threshold is the lowest `stop_step` at which all of the point's rows count.
    """
    _, steps, scores = _read_score_rows(values, score)
    if np.isnan(steps).all():
        return np.empty((2, 0))
    # A row counts only if no earlier row would have paused the run.
    thresholds = np.fmax.accumulate(np.nan_to_num(steps))
    thresholds[1:] = np.maximum(thresholds[1:], np.nextafter(thresholds[:-1], np.inf))
    ends = list(range(1, min(len(steps), UNGROUPED_COUNT) + 1))
    while (end := ends[-1] + max(1, ends[-1] // GROUP_DIVISOR)) <= len(steps):
        ends.append(end)
    bounds = np.array([0, *ends])
    with np.errstate(all="ignore"):
        means = np.add.reduceat(scores[..., : ends[-1]], bounds[:-1], axis=-1) / np.diff(bounds)
    return np.stack(np.broadcast_arrays(thresholds[bounds[1:] - 1], means), axis=-2)


def compute_rung_results(
    setting: Setting, logs: Sequence[Arrays], column: str, stop_step: int
) -> dict[int, RungResult]:
    """Score each log's `column` up to `stop_step`, by its index. Those without steps are omitted.

    If the first score comes later than that, it stands alone.
    """
    results, worst_score = {}, setting.measure.worst_score
    # Finite series with the same thresholds are scored together, and any other alone.
    groups: dict[tuple[bytes, int | None], dict[int, np.ndarray]] = {}
    for index, arrays in enumerate(logs):
        if SERIES_PREFIX + column in arrays:
            thresholds, scores = arrays[SERIES_PREFIX + column].reshape(2, -1)
        else:  # An earlier release stored the run, or another metric was its score.
            is_logged = ~np.isnan(arrays[column])
            thresholds, scores = arrays[STEP][is_logged], arrays[column][is_logged]
            if not is_logged.any():
                results[index] = RungResult(worst_score, worst_score, stop_step)
        if len(scores):
            identity = thresholds.tobytes(), None if np.isfinite(scores).all() else index
            groups.setdefault(identity, {})[index] = scores
    for (content, _), group in groups.items():
        thresholds = np.frombuffer(content)
        steps = thresholds.round(6)
        count = max(1, int(np.searchsorted(thresholds, stop_step, "right")))
        stacked = np.array([scores[:count] for scores in group.values()])
        scored = score_metric(stacked, steps[:count], stop_step)
        stop_index = int(np.searchsorted(thresholds, stop_step))
        step = stop_step  # If the stop row is inside a point, it is near.
        if stop_index < UNGROUPED_COUNT:
            step = math.ceil(steps[min(stop_index, len(steps) - 1)])
        pairs = np.column_stack([scored.auc, scored.final]).tolist()
        for index, pair in zip(group, pairs, strict=True):
            auc, final, _ = RunScores.from_values(setting.measure, *pair)
            results[index] = RungResult(auc, final, step)
    return results


def _read_logged_steps(values: RowValues) -> np.ndarray:
    """Return each row's step, or NaN if it has none."""
    steps = np.full(values.rows.max(initial=-1) + 1, np.nan)
    if STEP in values.names:
        is_step = values.metrics == values.names.index(STEP)
        steps[values.rows[is_step]] = get_first_run(values.numbers)[is_step]
    return steps


def _read_score_rows(values: RowValues, score: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the index, the step and the score of each row that has `score`."""
    is_score = values.metrics == (values.names.index(score) if score in values.names else -1)
    rows = values.rows[is_score]
    return rows, _read_logged_steps(values)[rows], values.numbers[..., is_score]
