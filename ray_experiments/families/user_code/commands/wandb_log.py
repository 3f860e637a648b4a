"""Gives a script's W&B client its parameters, and reads what the script logs to it.

`wandb_hook` is the other end, in the script's process.
"""

import json
import math
import time
from array import array
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ray_experiments.errors import InputError
from ray_experiments.families.user_code.commands import wandb_hook
from ray_experiments.families.user_code.commands.event_files import SERIES_DTYPE
from ray_experiments.families.user_code.processes import reset_directory
from ray_experiments.families.user_code.rows import MAX_VALUES, STEP, parse_number
from ray_experiments.provenance.startup.sitecustomize import WANDB_VARIABLE

SUMMARY_PREFIX, HISTORY_PREFIX = "summary/", "history/"
# The suffixes by which a sweep names the summaries of `define_metric(NAME, summary=...)`.
AGGREGATES: dict[str, Any] = {"max": np.nanmax, "min": np.nanmin, "mean": np.nanmean}


def build_client_variables(directory: Path) -> dict[str, str]:
    """Return the environment variables that connect a script's client to `directory`.

    W&B's own variables cover the clients that the hook does not reach, such as its CLI.
    """
    return {
        WANDB_VARIABLE: str(directory),
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
    }


class _RunHistory:
    """The history of one W&B run, with W&B's rules for `step` and `commit`.

    Attributes:
        step_metrics: The step metric for each name or prefix of `define_metric`.
        summary: The values that the script assigned to `run.summary` and has not logged since.
    """

    def __init__(self, step_name: str | None) -> None:
        self.step_metrics: dict[str, str] = {}
        self.summary: dict[str, float] = {}
        self._step_name = step_name
        self._records: defaultdict[str, array[float]] = defaultdict(lambda: array("d"))
        self._latest: dict[str, float] = {}
        self._row: dict[str, float] = {}  # It is not committed yet.
        self._row_time = 0.0
        self._step, self._has_explicit_step = 0, False

    def add_row(
        self, wall_time: float, row: dict[str, float], step: int | None, commit: bool
    ) -> None:
        if step is not None:
            if step != self._step:
                self.commit_row()
            self._step, self._has_explicit_step = step, True
        self._row |= row
        self._latest |= row
        self._row_time = wall_time
        for name in self.summary.keys() & row.keys():
            del self.summary[name]
        if commit:
            self.commit_row()
            self._step += 1

    def get_series(self) -> dict[str, np.ndarray]:
        """Return each metric's committed values as `SERIES_DTYPE`. A missing step is NaN."""
        return {name: np.array(values).view(SERIES_DTYPE) for name, values in self._records.items()}

    def commit_row(self) -> None:
        for name, record in self._iterate_row_records():
            self._records[name].extend(record)
        self._row = {}

    def _iterate_row_records(self) -> Iterator[tuple[str, tuple[float, float, float]]]:
        counter = self._step if self._has_explicit_step else self._row.get("global_step", math.nan)
        row_step = self._row.get(STEP, counter)
        for name, value in self._row.items():
            step_name = self._step_name or self._find_step_metric(name)
            step = self._latest.get(step_name, math.nan) if step_name else row_step
            if name != STEP:
                yield name, (step, value, self._row_time)

    def _find_step_metric(self, name: str) -> str | None:
        if not self.step_metrics or name in self.step_metrics:
            return self.step_metrics.get(name)
        globs = [key for key in self.step_metrics if key[-1] == "*" and name.startswith(key[:-1])]
        return self.step_metrics[max(globs, key=len)] if globs else None


class WandbLog:
    """One run's exchange with the script's W&B client, through files in `directory`.

    Args:
        parameters: The values for `wandb.config`.
        step_name: The metric that gives every other metric's step, if the study names one.

    Attributes:
        value_count: The number of values read so far.
        error: Why a value of the score cannot be read, if one cannot.
    """

    def __init__(
        self, directory: Path, parameters: Mapping[str, Any], score: str, step_name: str | None
    ) -> None:
        reset_directory(directory)
        (directory / wandb_hook.PARAMETERS_FILE).write_text(json.dumps(parameters))
        self._path = directory / wandb_hook.EVENTS_FILE
        self._path.touch()
        self.value_count = 0
        self.error: str | None = None
        self._score, self._step_name = score.removesuffix("/wandb"), step_name
        self._histories: defaultdict[str, _RunHistory] = defaultdict(lambda: _RunHistory(step_name))
        self._read_keys: set[str | None] = set()
        self._dotted_names = {self._score, self._score.rpartition(".")[0], step_name}
        self._offset, self._has_finished = 0, False

    def has_read_config(self, name: str) -> bool:
        """Return whether the script has read `name` from `wandb.config`."""
        return not self._read_keys.isdisjoint([name, None])

    def read_events(self, timeout: float = math.inf) -> None:
        """Read new events for at most `timeout` seconds."""
        deadline = time.monotonic() + timeout
        with self._path.open("rb") as file:
            file.seek(self._offset)
            while (line := file.readline()).endswith(b"\n"):
                self._offset += len(line)
                self._handle_event(*json.loads(line))
                if time.monotonic() >= deadline:
                    return

    def finish(self) -> None:
        """Commit the last rows and the summaries, which could change until the script exited."""
        self._has_finished = True
        for history in self._histories.values():
            history.commit_row()

    def get_series(self, prefer_summary: bool) -> dict[str, np.ndarray]:
        """Return each metric as an array of `SERIES_DTYPE`, with the score first.

        A summary value is a series of one element. Where it has a logged metric's name, it gets
        `SUMMARY_PREFIX`, or with `prefer_summary` the logged score gets `HISTORY_PREFIX`.
        """
        series: dict[str, np.ndarray] = {}
        for history in self._histories.values():
            logged = history.get_series()
            summary = self._build_summary(history, logged) if self._has_finished else {}
            if prefer_summary and self._score in summary and self._score in logged:
                logged[HISTORY_PREFIX + self._score] = logged.pop(self._score)
            for name, value in summary.items():
                record = np.array([(math.nan, value, time.time())], SERIES_DTYPE)
                logged[SUMMARY_PREFIX + name if name in logged else name] = record
            if self._score in logged and self._score in series:
                self.error = (
                    f"the script logs {self._score!r} in several W&B runs, which would be "
                    "averaged as one. A command should train once, with one `wandb.init`"
                )
            series |= logged
        if self._score in series:
            series = {self._score: series[self._score]} | series
        self._fill_missing_steps(series)
        return series

    def _build_summary(
        self, history: _RunHistory, logged: Mapping[str, np.ndarray]
    ) -> dict[str, float]:
        name, _, aggregate = self._score.rpartition(".")
        if name in logged and aggregate in AGGREGATES and self._score not in logged:
            return {self._score: AGGREGATES[aggregate](logged[name]["value"])} | history.summary
        return history.summary

    def _fill_missing_steps(self, series: dict[str, np.ndarray]) -> None:
        """Give a value without a step the score's latest step, or 0 if there is none."""
        score = series.get(self._score, np.empty(0, SERIES_DTYPE))
        known = np.sort(score[~np.isnan(score["step"])], order="time")
        if (known["step"] < 0).any() or np.isinf(known["step"]).any():
            self.error = f"the steps of {self._score!r} in wandb.log should be 0 or more"
        elif self._step_name and len(score) and not len(known):
            self.error = f"the script did not log `step` ({self._step_name!r}) before the score"
        steps = np.append(0, known["step"])
        for records in series.values():
            is_missing = ~np.isfinite(records["step"]) | (records["step"] < 0)
            indices = np.searchsorted(known["time"], records["time"][is_missing], side="right")
            records["step"][is_missing] = steps[indices]

    def _handle_event(self, event_type: str, run_id: str, *arguments: Any) -> None:
        match event_type, arguments:
            case wandb_hook.LOG, (wall_time, row, step, commit):
                numbers = dict(self._iterate_numbers(row))
                self._histories[run_id].add_row(wall_time, numbers, step, commit)
            case wandb_hook.SUMMARY, (values,):
                self._histories[run_id].summary.update(self._iterate_numbers(values))
            case wandb_hook.DEFINE_METRIC, (name, step_metric):
                self._histories[run_id].step_metrics[name] = step_metric
                self._dotted_names |= {name, step_metric}
            case wandb_hook.CONFIG_READ, (name,):
                self._read_keys.add(name)
        if 2 * self.value_count > MAX_VALUES:  # A value's step is a number too.
            raise InputError(f"the run has logged more than the limit of {MAX_VALUES:,} numbers")

    def _iterate_numbers(
        self, row: dict[str, Any], parents: tuple[str, ...] = ()
    ) -> Iterator[tuple[str, float]]:
        """Yield the numbers in `row`. Nested keys are joined by `/`, or by W&B's `.` on request."""
        for key, value in row.items():
            name = key
            if parents and (name := ".".join((*parents, key))) not in self._dotted_names:
                name = "/".join((*parents, key))
            if isinstance(value, int | float):
                self.value_count += 1
                yield name, float(value)
            elif name == self._score:
                try:
                    if (number := parse_number(value)) is not None:
                        yield name, number
                except ValueError:
                    self.error = f"{name!r} in wandb.log should be one number, not {value!r:.200}"
            elif isinstance(value, dict):
                yield from self._iterate_numbers(value, (*parents, key))
