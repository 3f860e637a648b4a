"""The worker's side of a trial: what it receives, how it runs, and what it reports.

Both engines use it. It does not depend on Ray.
"""

import dataclasses
import functools
import importlib.metadata
import itertools
import logging
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, Self

import numpy as np

from ray_experiments.core.builtin_source import list_mismatched_files
from ray_experiments.core.registry import load_family
from ray_experiments.core.setting import Arrays, Setting
from ray_experiments.core.work import Outcome, RunBatch, RunId, Worker, WorkerContext
from ray_experiments.errors import InputError
from ray_experiments.storage.checkpoints import (
    CHUNK_BYTES,
    READ_ERRORS,
    Checkpoint,
    CheckpointChunk,
    encode_checkpoint,
    load_state,
)

# A checkpoint that takes up to FREE_CHECKPOINT_SECONDS is made every CHECKPOINT_SECONDS. A slower
# one is made proportionally less often, so checkpoints take at most 3.5% of the time.
CHECKPOINT_SECONDS, FREE_CHECKPOINT_SECONDS = 2.0, 0.07
MAX_FIRST_SECONDS = 0.3
DEFAULT_BYTES_PER_SECOND = 200e6  # of a checkpoint, until a large one has been timed
MIN_TIMED_CHUNKS = 4  # With fewer, the time taken omits much of the driver's.
MAX_OUTPUT_BYTES = 2**20  # for one `read_output`. Of longer output, only the end is kept.
STDOUT_DESCRIPTOR, STDERR_DESCRIPTOR = 1, 2

log = logging.getLogger(__name__)


class _Opaque:
    """A base for objects that are never deep-copied, and whose repr is only their class's name.

    Tune frequently copies and prints configs and results, and these are too large for that.
    """

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __repr__(self) -> str:
        return type(self).__name__


@dataclass(frozen=True, repr=False, eq=False)
class Trial(_Opaque):
    """Run batches of one setting, which one worker computes in sequence.

    Attributes:
        family_location: The algorithm family's import location, as in the registry.
        checkpoints: The path on the driver's machine of each checkpoint from which a run resumes.
        driver_node: On Ray, the id of the driver's node.
        actor_count: Rollout actors, each of which needs a CPU.
        report_seconds: The interval between reports.
        budget_seconds: After this time the worker starts no further batch, and the rest are
            requeued. Batches that are slower than estimated thus do not wait for one core.
        data: The arrays that the setting names, or a Ray reference to them.
        objects: The setting's entry in `Plan.objects`, or a Ray reference to it.
        variables: A Ray reference to the driver's environment variables, if workers may lack them.
    """

    run_batches: list[RunBatch]
    family_location: str
    checkpoints: dict[RunId, Path] = field(default_factory=dict)
    driver_node: str | None = None
    actor_count: int = 0
    report_seconds: float = 1.0
    budget_seconds: float = float("inf")
    data: Any = None
    objects: Any = None
    variables: Any = None

    @property
    def setting(self) -> Setting:
        return self.run_batches[0].setting

    @property
    def cpus(self) -> float:
        return self.actor_count or self.setting.resources.cpus


@dataclass(repr=False, eq=False)
class BatchReport(_Opaque):
    """One batch's updates since the last report. Fields not listed are as in `WorkerUpdate`.

    Attributes:
        batch_index: The batch's index in `Trial.run_batches`.
        seconds: Its elapsed time.
        checkpoint: The next chunks of its runs' checkpoints. A paused outcome follows the last.
        latest_values: The latest value of each metric that the batch has logged.
    """

    batch_index: int
    progress: float = 0.0
    seconds: float = 0.0
    outcome: Outcome | None = None
    failure: str | None = None
    checkpoint: list[CheckpointChunk] = field(default_factory=list)
    output: bytes = b""
    is_idle: bool = True
    inputs: dict[str, str] = field(default_factory=dict)
    latest_values: dict[str, Any] = field(default_factory=dict)

    @property
    def has_ended(self) -> bool:
        return self.outcome is not None or self.failure is not None


class TrialRunner:
    """Runs trials in sequence, and reuses its workers between them.

    Args:
        is_inline: It is in the user's own process, so output is not captured.
        thread_count: As in `WorkerContext`. A trial on Ray has 1, since other trials use the other
            cores.
        open_checkpoint: Opens a path of `Trial.checkpoints` for reading, given the trial.

    Attributes:
        current_report: The batch that is being computed, and its report so far. Another thread may
            read it.
    """

    def __init__(
        self,
        is_inline: bool = False,
        thread_count: int = 1,
        open_checkpoint: Callable[[Trial, Path], BinaryIO] = lambda _, path: path.open("rb"),
    ) -> None:
        self._open_checkpoint = open_checkpoint
        self._checkpoints = CheckpointSender()
        self._context = WorkerContext(
            is_inline=is_inline, thread_count=thread_count, on_row=self._record_row
        )
        self.current_report: tuple[RunBatch, BatchReport] | None = None
        self._capture = None if is_inline else OutputCapture()
        self._workers: dict[str, Worker] = {}  # by family location
        self._active_worker: Worker | None = None  # It has started a batch and not ended it.

    def start_trial(self, trial: Trial, data: Arrays, objects: bytes | None) -> None:
        self._end_batch()
        self._trial, self._batch_index = trial, 0
        self._context = dataclasses.replace(
            self._context, data=data, objects=objects, actor_count=trial.actor_count
        )
        self._deadline = time.monotonic() + trial.budget_seconds

    @property
    def is_done(self) -> bool:
        is_between_batches = self._batch_index > 0 and self._active_worker is None
        is_over_budget = is_between_batches and time.monotonic() > self._deadline
        return self._batch_index == len(self._trial.run_batches) or is_over_budget

    def run_step(self) -> list[BatchReport]:
        """Compute until a report is due or the trial is done."""
        report_time = time.monotonic() + self._trial.report_seconds
        reports: list[BatchReport] = []
        self._checkpoints.begin_step()
        with self._capture.redirect_output() if self._capture else nullcontext():
            while not reports or not (
                self.is_done or self._checkpoints.is_step_full or time.monotonic() >= report_time
            ):
                reports.append(self._run_current_batch(report_time))
        return reports

    def start_batch(self, run_batch: RunBatch) -> Worker:
        """Start the trial's next batch on its family's worker. `run_step` calls it once for each.

        Raises:
            InputError: If the batch was planned with other built-in code than this process has.
        """
        location = self._trial.family_location
        family, setting = load_family(location), run_batch.setting
        planned_version = setting.version, tuple(setting.revisions)
        if planned_version != (family.results_version, family.revisions):
            raise InputError("another rlsweep planned this study; run its study file again")
        if files := list_mismatched_files(setting):
            raise InputError(
                f"this study was planned with other code in {', '.join(files)} than this worker "
                "has; run its study file again, with the same source on every machine"
            )
        if location not in self._workers:
            self._workers[location] = family.create_worker()
        self._active_worker = worker = self._workers[location]
        self._start_time = time.monotonic()
        states = self._load_checkpoints(run_batch)
        context = dataclasses.replace(
            self._context, checkpoint=states.get(run_batch.first_run), checkpoints=states
        )
        worker.start_batch(run_batch, context)
        self._checkpoints.begin_batch(is_new_run=run_batch.run_count == 1 and not states)
        return worker

    def close(self) -> None:
        with self._capture.redirect_output() if self._capture else nullcontext():
            self._end_batch()
            while self._workers:
                self._workers.popitem()[1].close()
        if self._capture:
            self._capture.close()
            self._capture = None

    def _run_current_batch(self, report_time: float) -> BatchReport:
        report = BatchReport(self._batch_index)
        run_batch = self._trial.run_batches[self._batch_index]
        self.current_report = run_batch, report
        try:
            worker = self._active_worker or self.start_batch(run_batch)
            if not self._checkpoints.is_sending:
                self._advance_batch(worker, report, report_time)
                self._begin_checkpoint(worker, run_batch, report)
            if self._checkpoints.is_sending:
                self._send_checkpoint(report)
            if report.has_ended:
                self._end_batch()
        # A failure is reported, not raised, so that the worker stays in use, and so that the driver
        # can distinguish a deterministic error from a worker crash, which is worth a retry.
        except InputError as error:
            report.failure = str(error)
        except Exception:
            report.failure = traceback.format_exc()
        if report.failure is not None:
            report.outcome = None
            self._end_batch()
        if report.has_ended:
            self._batch_index += 1
        if self._capture:
            report.output += self._capture.read_output()
        return report

    def _advance_batch(self, worker: Worker, report: BatchReport, report_time: float) -> None:
        """Accumulate updates in `report` until the batch ends or `report_time` is reached."""
        while True:
            update = worker.advance_batch()
            report.progress, report.failure = update.progress, update.failure
            self._record_row(update.metrics)
            report.output += update.output
            report.inputs |= update.inputs
            report.is_idle = report.is_idle and update.is_idle
            report.seconds = time.monotonic() - self._start_time
            if update.outcome:
                libraries = load_family(self._trial.family_location).libraries
                versions = _get_installed_versions(libraries) | update.outcome.versions
                report.outcome = dataclasses.replace(update.outcome, versions=versions)
            if report.has_ended or time.monotonic() >= report_time:
                break

    def _record_row(self, row: Mapping[str, Any]) -> None:
        if row and self.current_report:
            self.current_report[1].latest_values.update(row)

    def _load_checkpoints(self, run_batch: RunBatch) -> dict[RunId, Arrays]:
        states, paths = {}, self._trial.checkpoints
        for run in paths.keys() & run_batch.list_run_ids() if paths else ():
            try:
                with self._open_checkpoint(self._trial, paths[run]) as file:
                    states[run] = load_state(file)
            except READ_ERRORS as error:
                log.warning("%s is damaged: %s. That run starts over.", paths[run], error)
        return states

    def _begin_checkpoint(self, worker: Worker, run_batch: RunBatch, report: BatchReport) -> None:
        is_paused = report.outcome is not None and report.outcome.is_paused
        if is_paused or not report.has_ended:
            get_states = functools.partial(worker.get_run_checkpoints, run_batch)
            self._checkpoints.begin_checkpoint(get_states, report.progress, is_required=is_paused)
            self._progress, self._paused_outcome = report.progress, report.outcome

    def _send_checkpoint(self, report: BatchReport) -> None:
        """Add the next chunks to `report`. A paused outcome is withheld until the last."""
        report.checkpoint = self._checkpoints.take_chunks()
        report.progress, report.seconds = self._progress, time.monotonic() - self._start_time
        report.outcome = None if self._checkpoints.is_sending else self._paused_outcome
        report.is_idle = False

    def _end_batch(self) -> None:
        self._checkpoints.cancel()
        self.current_report = None
        worker, self._active_worker = self._active_worker, None
        if worker:
            worker.end_batch()


class CheckpointSender:
    """Decides when a worker's checkpoints are due, and hands out their chunks step by step.

    Training waits until the last chunk is sent, so no array is copied. The driver writes one step's
    chunks before it requests the next but one, so the time taken includes the driver's.
    """

    def __init__(self) -> None:
        self._bytes_per_second = DEFAULT_BYTES_PER_SECOND
        self._step_bytes = 0
        self._chunks: Iterator[CheckpointChunk] | None = None
        self._states: dict[RunId, Arrays] = {}  # of a postponed checkpoint

    @property
    def is_sending(self) -> bool:
        return self._chunks is not None

    @property
    def is_step_full(self) -> bool:
        return self._step_bytes >= CHUNK_BYTES

    def begin_batch(self, is_new_run: bool) -> None:
        """A new run's first checkpoint is postponed only if it costs over MAX_FIRST_SECONDS."""
        self._is_first = is_new_run
        self._last_time, self._cost_seconds = time.monotonic(), 0.0

    def begin_step(self) -> None:
        self._step_bytes = 0

    def begin_checkpoint(
        self, get_states: Callable[[], dict[RunId, Arrays]], share: float, is_required: bool
    ) -> None:
        """Begin to send the result of `get_states`, if `is_required` or a checkpoint is due."""
        if not (is_required or self._is_due()):
            return
        self._start_time = time.monotonic()
        # A worker that hands over each state only once has no newer one than that postponed.
        self._states |= get_states()
        self._size = sum(
            np.asarray(array).nbytes for state in self._states.values() for array in state.values()
        )
        # A replay buffer grows, so the last checkpoint's cost would underestimate this one's.
        self._cost_seconds = time.monotonic() - self._start_time
        self._cost_seconds += self._size / self._bytes_per_second
        is_cheap_first = self._is_first and self._cost_seconds <= MAX_FIRST_SECONDS
        if self._states and (is_required or is_cheap_first or self._is_due()):
            states, self._states, self._is_first = self._states, {}, False
            self._chunks = itertools.chain.from_iterable(
                encode_checkpoint(run, Checkpoint(share, state)) for run, state in states.items()
            )

    def take_chunks(self) -> list[CheckpointChunk]:
        """Return the chunks that fit in the current step."""
        assert self._chunks is not None
        chunks = []
        for chunk in self._chunks:
            chunks.append(chunk)
            self._step_bytes += len(chunk.content)
            if self.is_step_full:
                return chunks
        self._chunks, self._last_time = None, time.monotonic()
        self._cost_seconds = self._last_time - self._start_time
        if self._size > MIN_TIMED_CHUNKS * CHUNK_BYTES:
            self._bytes_per_second = self._size / self._cost_seconds
        return chunks

    def cancel(self) -> None:
        self._chunks, self._states = None, {}

    def _is_due(self) -> bool:
        interval = CHECKPOINT_SECONDS * max(1, self._cost_seconds / FREE_CHECKPOINT_SECONDS)
        return time.monotonic() - self._last_time >= interval


class OutputCapture:
    """Collects this process's stdout and stderr, including those of C libraries and children."""

    def __init__(self) -> None:
        # In append mode, truncating the file also moves every writer back to its start.
        self._file = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115 - see `close`

    @contextmanager
    def redirect_output(self) -> Iterator[None]:
        _flush_streams()
        originals = {stream: os.dup(stream) for stream in (STDOUT_DESCRIPTOR, STDERR_DESCRIPTOR)}
        try:
            for stream in originals:
                os.dup2(self._file.fileno(), stream)
            yield
        finally:
            _flush_streams()
            for stream, original in originals.items():
                os.dup2(original, stream)
                os.close(original)

    def read_output(self) -> bytes:
        """Return what has been written since the last call."""
        _flush_streams()
        size = os.fstat(self._file.fileno()).st_size
        if size == 0:
            return b""
        offset = max(0, size - MAX_OUTPUT_BYTES)
        output = os.pread(self._file.fileno(), MAX_OUTPUT_BYTES, offset)
        self._file.truncate(0)
        return f"[{offset:,} bytes are left out]\n".encode() + output if offset else output

    def close(self) -> None:
        self._file.close()


def _flush_streams() -> None:
    sys.stdout.flush()
    sys.stderr.flush()


@functools.cache
def _get_installed_versions(libraries: tuple[str, ...]) -> dict[str, str]:
    installed: dict[str, str] = {}
    for name in libraries:
        for distribution in importlib.metadata.distributions(name=name):
            installed.setdefault(name, distribution.version)
    return installed
