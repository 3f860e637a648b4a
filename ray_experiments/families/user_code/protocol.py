"""The requests that a worker sends to an `Executor`, and the events that it receives."""

import math
import mmap
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from ray_experiments.families.user_code.processes import RunOutput
from ray_experiments.families.user_code.rows import STEP, Rows, RowValues
from ray_experiments.families.user_code.rungs import StopRule
from ray_experiments.families.user_code.scoring import ScoredRun, score_rows
from ray_experiments.provenance.observer import Observer

# The exit status of a process that has answered its request, and wants another to take the next.
EXIT_RESTART = 113
MIN_INTERVAL_SECONDS = 0.25
MAX_TIME_FRACTION = 0.03

type RowCallback = Callable[[dict[str, float]], None]


@dataclass(frozen=True)
class FunctionSpec:
    """All that the runs of one function on one task have in common.

    Attributes:
        bundle: The user's files.
        directory: The study's directory, from which other files are fetched.
        reference: `FILE.py:NAME` within the bundle, or None if the function is in
            `pickled_function`.
        sent: A function from a script or notebook.
        modules: The top-level modules that the code imports.
        inputs: The setting's, which identify the environment.
        env_objects: What a script or notebook defined for the environment.
        env_error: Why the environment cannot be made, if it cannot.
    """

    bundle: dict[str, Any]
    directory: str | None
    reference: str | None
    pickled_function: bytes | None
    modules: list[str]
    score: str
    total_steps: int | None
    inputs: dict[str, Any]
    env_objects: bytes | None
    env_error: str | None
    is_vectorized: bool = False


class RunCheckpoint(NamedTuple):
    """The run's directory as a zip archive, and rows.

    As an event, it has the rows since the last checkpoint. In a `RunRequest`, it has them all.
    """

    archive: bytes | None
    rows: RowValues


class RunRequest(NamedTuple):
    """Asks for one run, which is paused under `stop_rule` if there is one.

    Attributes:
        control_seed: The seed of the same run of a built-in algorithm.
        seeds: For a vectorized function, those of its batch. Some `parameters` are then arrays.
    """

    seed: int
    parameters: dict[str, Any]
    checkpoint: RunCheckpoint | None = None
    control_seed: int = 0
    stop_rule: StopRule | None = None
    seeds: np.ndarray | None = None


class RunProgress(NamedTuple):
    """The run's latest row, with `auc` and `final` so far once it has logged its score."""

    metrics: dict[str, float]


class RunFinished(NamedTuple):
    """The run's results, and the zip archive of its directory. A paused run's are so far.

    Attributes:
        groups: For a vectorized function, the indices and the results of each group of its runs.
    """

    scored: ScoredRun
    last_row: dict[str, float]
    archive: bytes | None
    is_paused: bool = False
    groups: Sequence[tuple[np.ndarray, ScoredRun]] = ()


class RunFailed(NamedTuple):
    """Why the run failed, for the user."""

    reason: str


class CodeLoaded(NamedTuple):
    """The user's code has been imported, so the run's own time starts now."""


RunEvent = RunCheckpoint | RunProgress | RunFinished | RunFailed | CodeLoaded


class Executor(Protocol):
    """Does the runs of one setting, one after another."""

    observer: Observer

    def start(self, request: RunRequest, output: RunOutput) -> None:
        """Start a run, whose printed text goes to `output`."""

    def is_loading(self) -> bool:
        """Return whether `CodeLoaded` is still to come."""

    def wait(self, seconds: float) -> list[RunEvent]:
        """Return the events of the next few seconds.

        It returns early with `RunFinished` or `RunFailed`.
        """

    def abort(self) -> None:
        """Stop a run that has not ended."""

    def close(self) -> None:
        """Release its processes and directories."""


class SharedRow:
    """A run's latest step and score, in memory that the host shares with its worker.

    Writing it is cheap enough for every row, so it is exact even if the run then hangs.

    Args:
        descriptor: A file of `SIZE` bytes, which the caller may close.
    """

    SIZE = 16

    def __init__(self, descriptor: int, score: str) -> None:
        self._names = STEP, score
        self._values = memoryview(mmap.mmap(descriptor, self.SIZE, trackfd=False)).cast("d")

    def write(self, row: dict[str, float]) -> None:
        for index, name in enumerate(self._names):
            if name in row:
                self._values[index] = row[name]

    def clear(self) -> None:
        self.write(dict.fromkeys(self._names, math.nan))

    def read(self) -> dict[str, float]:
        pairs = zip(self._names, self._values.tolist(), strict=True)
        return {name: value for name, value in pairs if not math.isnan(value)}


class ProgressTimer:
    """Spaces out the reports of one run. Scoring takes longer as its rows grow."""

    def __init__(self, score: str) -> None:
        self._score = score
        self._due = time.monotonic() + MIN_INTERVAL_SECONDS

    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def report(self, rows: Rows, last_row: dict[str, float]) -> RunProgress:
        """Return the progress that the rows so far amount to."""
        start, metrics = time.monotonic(), dict(last_row)
        if self._score in rows.names:
            scored = score_rows(rows, self._score)
            metrics |= {"auc": scored.auc, "final": scored.final}
        now = time.monotonic()
        self._due = now + max(MIN_INTERVAL_SECONDS, (now - start) / MAX_TIME_FRACTION)
        return RunProgress(metrics)
