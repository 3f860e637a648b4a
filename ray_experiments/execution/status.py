"""Tracks the state of each run of a study, and publishes it for `rlsweep status`."""

import dataclasses
import itertools
import math
import os
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ray_experiments.core.masking import mask_quoted_credentials
from ray_experiments.core.plan import Plan
from ray_experiments.core.registry import get_family
from ray_experiments.core.work import RunBatch, RunId
from ray_experiments.execution.planner import Planner
from ray_experiments.execution.trial_runner import BatchReport
from ray_experiments.provenance.startup.sitecustomize import PausedReports
from ray_experiments.results.results import StudyResults
from ray_experiments.results.run_names import RunNames
from ray_experiments.results.rungs import get_total_steps
from ray_experiments.storage import status_file
from ray_experiments.storage.run_records import find_cause
from ray_experiments.storage.status_file import (
    COMPLETE,
    FAILED,
    FINISHED,
    PAUSED,
    PRUNED,
    REMAINING,
    REPORTING,
    RUNNING,
    STARTING,
    STOPPED,
    RunStatus,
    StudyStatus,
)
from ray_experiments.storage.store import Store

PUBLISH_SECONDS = 1.0  # between snapshots
MAX_RECOUNT_FRACTION = 0.02  # of the driver's time
MAX_LISTED_RUNS = 200  # of the running ones, and of the failed ones
MAX_LISTED_ENDED_RUNS = 5  # of the finished, of the paused and of the pruned ones
MAX_MESSAGE_LENGTH = 1000


class _RunRecord(NamedTuple):
    """What is known of a run or a batch. The other fields are as in `RunStatus`."""

    run_batch: RunBatch
    step: float | None = None
    scores: Mapping[str, float] = {}
    message: str = ""


class RunTracker:
    """Counts a study's runs by state: from the store, and in between from the driver's events.

    `build_status` may be called from another thread than the other methods.
    """

    def __init__(self, store: Store) -> None:
        self._store, self._variables = store, dict(os.environ)
        self._lock = threading.Lock()
        self._plan: Plan | None = None
        self._recount_time = 0.0
        self._pending_count = self._finished_count = 0
        self._finished: deque[_RunRecord] = deque(maxlen=MAX_LISTED_ENDED_RUNS)
        self._running: dict[RunBatch, _RunRecord] = {}
        self._stopped: dict[RunId, _RunRecord] = {}  # at a step rung
        self._failed: dict[RunId, _RunRecord] = {}
        self._unstored_failures: set[RunId] = set()  # of batches, which the store does not record
        self._last_rungs: dict[str, float] = {}  # the highest stop step so far, by setting key
        self._failure_rows: dict[tuple[RunId, str], RunStatus] = {}  # Masking them is slow.

    def begin_round(self, plan: Plan, pending_batches: Sequence[RunBatch]) -> None:
        """Record all batches that are released and have not ended. The others must be stored."""
        start_time = time.monotonic()
        with self._lock:
            if self._plan is None:
                self._names = RunNames(plan)
            self._plan = plan
            if start_time >= self._recount_time:
                self._count_stored_runs(StudyResults(self._store, plan))
                seconds = time.monotonic() - start_time
                self._recount_time = start_time + seconds / MAX_RECOUNT_FRACTION
            self._pending_count = sum(run_batch.run_count for run_batch in pending_batches)
            for run_batch in pending_batches:
                self._record_rung(run_batch.setting.key, run_batch.stop_step)
                if (self._stopped or self._failed) and _logs_runs(run_batch):
                    for run_id in run_batch.list_run_ids():
                        self._stopped.pop(run_id, None)
                        self._failed.pop(run_id, None)

    def record_row(self, run_batch: RunBatch, row: Mapping[str, Any], progress: float = 0) -> None:
        """Record the latest values that a running batch has logged, and its completed fraction."""
        setting = run_batch.setting
        columns, measure = get_family(setting.kind).get_log_columns(setting), setting.measure.name
        with self._lock:
            record = self._running.get(run_batch) or _RunRecord(run_batch)
            if columns.steps in row:
                record = record._replace(step=float(row[columns.steps]))
            elif record.step is None and progress and (total_steps := get_total_steps(setting)):
                record = record._replace(step=round(progress * total_steps))
            score = float(row.get(measure, row.get(columns.score, math.nan)))
            self._running[run_batch] = (
                record if math.isnan(score) else record._replace(scores={measure: score})
            )

    def record_report(self, run_batch: RunBatch, report: BatchReport) -> None:
        self.record_row(run_batch, report.latest_values, report.progress)
        if report.outcome is None:
            return
        with self._lock:
            latest = self._running.pop(run_batch)
            self._pending_count -= run_batch.run_count
            if report.outcome.is_paused:
                for single in _split_runs(run_batch):
                    is_first = single.first_run == run_batch.first_run
                    record = _RunRecord(single, latest.step, latest.scores if is_first else {})
                    self._stopped[single.first_run] = record
                return
            self._finished_count += run_batch.run_count
            outcome, first_run = report.outcome, next(_split_runs(run_batch))
            scores = [outcome.auc, outcome.final]
            if outcome.own_horizon is not None and run_batch.setting.measure.horizon == "own":
                scores = list(outcome.own_horizon[:2])
            self._finished.append(
                _RunRecord(first_run, scores=_name_scores(array[0, 0] for array in scores))
            )

    def record_failure(self, run_batch: RunBatch, message: str, is_stored: bool) -> None:
        with self._lock:
            step = self._running.pop(run_batch, _RunRecord(run_batch)).step
            self._pending_count -= run_batch.run_count
            self._failed[run_batch.first_run] = _RunRecord(run_batch, step, message=message)
            if not is_stored:
                self._unstored_failures.add(run_batch.first_run)

    def build_status(
        self, name: str, state: str, running_batches: Iterable[RunBatch] = ()
    ) -> StudyStatus:
        """Return a snapshot of the study `name`, whose own state is `state`."""
        with self._lock:
            if (plan := self._plan) is None:
                return StudyStatus(name, STARTING)
            running = [self._running.get(item) or _RunRecord(item) for item in running_batches]
            records = {FINISHED: list(self._finished), RUNNING: running, PAUSED: [], PRUNED: []}
            records[FAILED] = list(self._failed.values())
            pending_count, finished_count = self._pending_count, self._finished_count
            is_settled = state in (REPORTING, COMPLETE) and not self._failed
            for record in self._stopped.values():
                setting_key, stop_step = record.run_batch.setting.key, record.run_batch.stop_step
                is_passed = (stop_step or 0) < self._last_rungs[setting_key]
                records[PRUNED if is_settled or is_passed else PAUSED].append(record)
        counts = {key: sum(item.run_batch.run_count for item in records[key]) for key in records}
        counts |= {FINISHED: finished_count, REMAINING: max(0, pending_count - counts[RUNNING])}
        runs = {
            key: [self._describe_run(item) for item in records[key][-MAX_LISTED_ENDED_RUNS:]]
            for key in (FINISHED, PAUSED, PRUNED)
        }
        runs[RUNNING] = [self._describe_run(item) for item in running[:MAX_LISTED_RUNS]]
        runs[FAILED] = [self._describe_failure(item) for item in records[FAILED][:MAX_LISTED_RUNS]]
        may_grow = bool(plan.search or plan.race or plan.fresh_runs) and state in (RUNNING, STOPPED)
        return StudyStatus(name, state, counts, runs, may_grow)

    def _record_rung(self, setting_key: str, stop_step: int | None) -> None:
        last_rung = self._last_rungs.get(setting_key, 0)
        self._last_rungs[setting_key] = max(last_rung, stop_step or math.inf)

    def _count_stored_runs(self, results: StudyResults) -> None:
        keys = list(results.planned)
        self._failed = {run_id: self._failed[run_id] for run_id in self._unstored_failures}
        self._finished_count, finished = 0, []
        for fresh in (False, True) if results.plan.fresh_runs else (False,):
            scores = results.scores(keys, fresh)
            is_finished = ~np.isnan(scores[0])
            if any(self._store.failures):
                has_failed = is_finished & results.find_failed_runs(keys, scores.shape[2], fresh)
                is_finished &= ~has_failed
                for row, run in np.argwhere(has_failed).tolist():
                    run_id = RunId(keys[row], run, fresh)
                    message = self._store.failures.get_latest(keys[row])[run_id].message
                    self._failed[run_id] = _RunRecord(_get_batch(results, run_id), message=message)
            self._finished_count += int(is_finished.sum())
            for index in np.flatnonzero(is_finished)[-MAX_LISTED_ENDED_RUNS:].tolist():
                row, run = divmod(index, scores.shape[2])
                run_batch = _get_batch(results, RunId(keys[row], run, fresh))
                finished.append(_RunRecord(run_batch, scores=_name_scores(scores[:, row, run])))
        if not self._finished:  # Otherwise it has the most recent ones.
            self._finished.extend(finished)
        self._count_stopped_runs(results)

    def _count_stopped_runs(self, results: StudyResults) -> None:
        self._stopped = {}
        if not results.stop_steps:
            return
        for key, (setting, _) in results.planned.items():
            self._record_rung(setting.key, results.stop_steps.get(key))
        keys = list(results.pruned_runs.stop_steps)
        auc, final, steps = results.pruned_runs.read_results(keys)
        for row, run in np.argwhere(~np.isnan(steps)).tolist():
            run_id = RunId(keys[row], run)
            self._stopped[run_id] = _RunRecord(
                _get_batch(results, run_id, results.stop_steps[keys[row]]),
                float(steps[row, run]),
                _name_scores([auc[row, run], final[row, run]]),
            )

    def _describe_run(self, record: _RunRecord) -> RunStatus:
        run_batch = record.run_batch
        log_path = self._store.run_files.get_log_path(run_batch.first_run)
        return RunStatus(
            self._names.format_batch(run_batch),
            run_batch.first_run,
            run_batch.run_count,
            record.step,
            get_total_steps(run_batch.setting),
            dict(record.scores),
            log_path=str(log_path.relative_to(self._store.directory)) if log_path.exists() else "",
        )

    def _describe_failure(self, record: _RunRecord) -> RunStatus:
        run_batch, identity = record.run_batch, (record.run_batch.first_run, record.message)
        if identity not in self._failure_rows:
            setting, parameters = run_batch.setting, run_batch.instances[0].parameters
            context = [parameters, setting.inputs, setting.notes, self._variables]
            message = mask_quoted_credentials(_summarize_failure(record.message), context)
            self._failure_rows[identity] = dataclasses.replace(
                self._describe_run(record),
                message=message[:MAX_MESSAGE_LENGTH],
                debug_flags=self._names.list_debug_flags(run_batch),
            )
        return self._failure_rows[identity]


def _summarize_failure(message: str) -> str:
    """Return a failure's cause, with the last line that the run printed if that adds to it."""
    cause, last_line = find_cause(message), message.rstrip().rpartition("\n")[2]
    is_printed = last_line.startswith(" ") and cause not in last_line
    return f"{cause}. Its last line: {last_line.strip()}" if is_printed else cause


def _logs_runs(run_batch: RunBatch) -> bool:
    return get_family(run_batch.setting.kind).logs_runs


def _split_runs(run_batch: RunBatch) -> Iterator[RunBatch]:
    for instance, run in itertools.product(run_batch.instances, run_batch.runs):
        yield dataclasses.replace(run_batch, instances=[instance], runs=range(run, run + 1))


def _get_batch(results: StudyResults, run_id: RunId, stop_step: int | None = None) -> RunBatch:
    setting, instance = results.planned[run_id.instance]
    return RunBatch(setting, [instance], range(run_id.run, run_id.run + 1), run_id.fresh, stop_step)


def _name_scores(scores: Iterable[float]) -> dict[str, float]:
    return dict(zip(("auc", "final"), map(float, scores), strict=True))


class StatusPublisher:
    """Writes the snapshots of a study whose driver is this process."""

    def __init__(self, directory: Path, name: str) -> None:
        self._directory, self._name = directory, name
        self.has_failures = False
        status_file.write_status(directory, StudyStatus(name, STARTING))

    @contextmanager
    def publish_progress(
        self,
        tracker: RunTracker,
        list_running_batches: Callable[[], list[RunBatch]],
        get_seconds_left: Callable[[], float | None],
    ) -> Iterator[None]:
        """Inside, a thread writes snapshots, so they continue while an inline run blocks."""
        has_ended = threading.Event()

        def write_snapshots() -> None:
            with PausedReports():  # These accesses are not those of an inline run.
                while not has_ended.wait(PUBLISH_SECONDS):
                    with suppress(FileNotFoundError):  # An inline run's working copy was deleted.
                        status = tracker.build_status(self._name, RUNNING, list_running_batches())
                        status.seconds_left = get_seconds_left()
                        status_file.write_status(self._directory, status)

        thread = threading.Thread(target=write_snapshots, name="rlsweep-status", daemon=True)
        thread.start()
        state = STOPPED
        try:
            yield
            state = REPORTING
        finally:
            has_ended.set()
            thread.join()
            status = tracker.build_status(self._name, state)
            self.has_failures = bool(status.run_counts.get(FAILED))
            status_file.write_status(self._directory, status)


@contextmanager
def open_status_publisher(directory: Path, name: str) -> Iterator[StatusPublisher]:
    """Yield the publisher of a locked store. Its last snapshot is kept only if it has failures."""
    publisher = StatusPublisher(directory, name)  # This replaces a killed driver's snapshot first.
    try:
        with status_file.hold_driver_lock(directory):
            yield publisher
    finally:
        if not publisher.has_failures:
            (directory / status_file.STATUS_FILE).unlink(missing_ok=True)


def compute_stored_status(directory: Path) -> StudyStatus:
    """Return the status of a study that no driver is running, from its store."""
    store = Store(directory)
    plan = store.read_plan()
    planner = Planner(plan, store)
    missing_batches, tracker = planner.release_work(), RunTracker(store)
    tracker.begin_round(planner.plan, [])
    status = tracker.build_status(plan.name, STOPPED if missing_batches else COMPLETE)

    # Only the last snapshot records the failure of a batch of several runs.
    snapshot = status_file.read_status(directory)
    missing_by_key = defaultdict(list)
    for run_batch in missing_batches if snapshot else ():
        for instance in run_batch.instances:
            missing_by_key[instance.key, run_batch.fresh].append(run_batch.runs)
    for row in snapshot.runs.get(FAILED, []) if snapshot else ():
        key, run, fresh = run_id = RunId(*row.first_run)
        is_missing = any(run in runs for runs in missing_by_key[key, fresh])
        if is_missing and run_id not in store.failures.get_latest(key):
            status.runs[FAILED].append(row)
            status.run_counts[FAILED] += row.run_count

    missing_count = sum(run_batch.run_count for run_batch in missing_batches)
    status.run_counts[REMAINING] = max(0, missing_count - status.run_counts[FAILED])
    if status.run_counts[FAILED] and not status.run_counts[REMAINING]:
        status.state, status.may_grow = FAILED, False
    return status
