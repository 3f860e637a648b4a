"""The snapshot of a running study, which its driver rewrites and `rlsweep status` reads.

This module imports only the standard library and `filesystem`, so that reading is quick.
"""

import dataclasses
import fcntl
import json
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from ray_experiments.errors import StoreError
from ray_experiments.storage.filesystem import open_atomically

STATUS_FILE, LOCK_FILE = ".status.json", ".status.lock"

# The states of a run.
FINISHED, RUNNING, PAUSED, PRUNED, FAILED, REMAINING = RUN_STATES = (
    "finished", "running", "paused", "pruned", "failed", "remaining",
)  # fmt: skip
# The states of a study, in addition to RUNNING and FAILED.
STARTING, REPORTING, COMPLETE, STOPPED = "starting", "reporting", "complete", "stopped"


@dataclass
class RunStatus:
    """One run, or a batch of `run_count` runs that are computed together.

    Attributes:
        name: The algorithm, swept parameters and run index, with credentials masked.
        first_run: The fields of the `RunId` of its first run.
        step, total_steps: The step of its latest log row, and its full length, where known.
        scores: By name: its latest logged score, or the `auc` and `final` of an ended run.
        log_path: Relative to the results directory.
        debug_flags: The flags with which `rlsweep debug` repeats its first run.
    """

    name: str
    first_run: tuple[int, int, bool]
    run_count: int = 1
    step: float | None = None
    total_steps: float | None = None
    scores: dict[str, float] = field(default_factory=dict)
    message: str = ""
    log_path: str = ""
    debug_flags: list[str] = field(default_factory=list)


@dataclass
class StudyStatus:
    """A study's progress. Winners' reruns count as runs.

    Attributes:
        run_counts: By the state of the runs.
        runs: By state, a limited number of the runs.
        may_grow: Whether results that are still missing may add further runs.
        timestamp: When it was taken, in seconds since the epoch.
    """

    name: str
    state: str
    run_counts: dict[str, int] = field(default_factory=dict)
    runs: dict[str, list[RunStatus]] = field(default_factory=dict)
    may_grow: bool = False
    seconds_left: float | None = None
    timestamp: float = field(default_factory=time.time)


def write_status(directory: Path, status: StudyStatus) -> None:
    """Replace the snapshot. A write error is ignored, since no result depends on it."""
    with suppress(StoreError), open_atomically(directory / STATUS_FILE) as file:
        file.write(json.dumps(dataclasses.asdict(status)).encode())


def read_status(directory: Path) -> StudyStatus | None:
    """Return the last snapshot, or None if it is absent or damaged. Its driver may have exited."""
    try:
        status = StudyStatus(**json.loads((directory / STATUS_FILE).read_bytes()))
        for rows in status.runs.values():
            rows[:] = [RunStatus(**row) for row in rows]  # type: ignore[arg-type]
    except OSError, ValueError, TypeError:
        return None
    return status


@contextmanager
def hold_driver_lock(directory: Path) -> Iterator[None]:
    """Inside, `is_driver_running` is true in other processes. The store's lock must be held.

    That lock cannot serve, since a reader that tested it could make a writer fail to acquire it.
    This one is a POSIX record lock, which a fork that outlives the driver does not inherit.
    """
    path = directory / LOCK_FILE
    with path.open("wb") as file:
        fcntl.lockf(file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


def is_driver_running(directory: Path) -> bool:
    try:
        with (directory / LOCK_FILE).open("rb") as file:
            fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError, NotADirectoryError:
        pass
    return False
