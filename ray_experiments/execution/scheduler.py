"""Dispatches a plan's work trial by trial, and stores the results. It does not depend on Ray."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from ray_experiments.core import interrupts
from ray_experiments.core.family import SupportsGpuBatches, SupportsRolloutActors, SupportsRunLogs
from ray_experiments.core.plan import Plan
from ray_experiments.core.registry import REGISTRY, get_family
from ray_experiments.core.work import RunBatch, RunId
from ray_experiments.execution.invalidation import InputChecker
from ray_experiments.execution.job_queue import BatchJob, JobQueue, TimeEstimator
from ray_experiments.execution.planner import Planner
from ray_experiments.execution.search_state import warn_of_spent_budgets
from ray_experiments.execution.status import RunTracker
from ray_experiments.execution.trial_runner import BatchReport, Trial, TrialRunner
from ray_experiments.results.results import StudyResults
from ray_experiments.results.run_names import format_log_header
from ray_experiments.storage.parts import FinishedBatch
from ray_experiments.storage.run_records import Failure
from ray_experiments.storage.store import Store

MAX_WORKER_CRASHES = 5  # on one batch, with no checkpoint in between
FLUSH_SECONDS = 1.0  # between writes to the store
STALL_SECONDS = 180  # A run that reports no activity for this long gets a warning.
# Local trials are short, so that an interruption loses little. A cluster's are longer, so that one
# driver can keep up.
LOCAL_TRIAL_SECONDS, CLUSTER_TRIAL_SECONDS = 1.5, 10.0
REPORT_SECONDS = 1.0  # between a trial's reports
SMALL_CLUSTER_CPUS = 50  # On a larger cluster, trials report proportionally less often.
MIN_CLUSTER_CPUS = 16  # assumed when sizing trials, since an autoscaler may add nodes

log = logging.getLogger(__name__)


class CpuPool(Protocol):
    """The CPUs on which trials run. `RaySession` implements and documents these members."""

    is_private: bool

    def count_cpus(self) -> int: ...
    def count_max_cpus(self) -> int: ...
    def count_max_gpus(self) -> int: ...
    def limit_actor_count(self, requested_count: int) -> int: ...


@dataclass
class _RunningTrial:
    """A dispatched trial. `last_active_time` is None until it has a worker."""

    jobs: list[BatchJob]
    cpus: float
    last_active_time: float | None = None
    has_stall_warning: bool = False

    @property
    def unfinished_jobs(self) -> list[BatchJob]:
        return [job for job in self.jobs if not job.has_ended]


class Scheduler:
    """The state of a running study: which work is queued, which is running, and which has failed.

    An engine checks `has_work`, then calls `start_trial`, `handle_reports`, and either
    `finish_trial` or `handle_worker_crash`.

    Args:
        on_progress: Called with the completed and the total estimated seconds. A run that is not
            yet planned counts as much as the average planned one.

    Attributes:
        failures: Each cause of failure, with the number of batches that failed of it.
        is_inline: Set by the inline engine, which runs one trial at a time, without actors.
        inline_runner: Also set by the inline engine.
        tracker: The state of each run, for `rlsweep status`.
    """

    def __init__(
        self,
        plan: Plan,
        store: Store,
        cpu_pool: CpuPool,
        instances_per_trial: int | None = None,
        on_progress: Callable[[float, float], None] = lambda completed, total: None,
    ) -> None:
        self.store, self._cpu_pool, self._on_progress = store, cpu_pool, on_progress
        self.estimator = TimeEstimator(store)
        self.failures: Counter[str] = Counter()
        self.is_inline = False
        self.inline_runner: TrialRunner | None = None
        self.tracker = RunTracker(store)
        self._total_weight = self._completed_weight = 0.0
        self._enqueued_weight = self._enqueued_cost = 0.0
        self._has_new_results = True  # whether a trial has ended since the planner was last asked
        self._input_checker = InputChecker(store.inputs)
        self._planner = Planner(plan, store)
        self._stored_plan = plan
        warn_of_spent_budgets(self.plan)
        self._next_round: list[RunBatch] = []
        self._queue = JobQueue(self.estimator, instances_per_trial)
        self._running: dict[str, _RunningTrial] = {}
        self._pending_results: list[FinishedBatch] = []
        self._pending_failures: list[Failure] = []
        self._last_flush_time = 0.0
        self._instance_names: dict[int, str] = {}
        self._failure_descriptions: dict[str, str] = {}  # by algorithm and cause

    @property
    def plan(self) -> Plan:
        """The plan, with the points that have been sampled so far."""
        return self._planner.plan

    @property
    def running_count(self) -> int:
        return len(self._running)

    def list_running_batches(self) -> list[RunBatch]:
        """Return the batches that workers are computing. Another thread may call this."""
        if self.is_inline and self.inline_runner:
            if current := self.inline_runner.current_report:
                self.tracker.record_row(current[0], current[1].latest_values, current[1].progress)
            return [current[0]] if current else []
        started = [item for item in list(self._running.values()) if item.last_active_time]
        return [job.run_batch for item in started for job in item.unfinished_jobs[:1]]

    # Dispatching work

    def peek_round(self) -> list[RunBatch]:
        """Return the work that is determined and not yet queued. The queue must be empty."""
        may_release = self._planner.awaits_results or not self._running
        if not self._next_round and self._has_new_results and may_release:
            self.flush()
            self._has_new_results = False
            jobs = (job for running in self._running.values() for job in running.unfinished_jobs)
            pending_batches = [job.run_batch for job in jobs]
            self._next_round = self._planner.release_work(pending_batches)
            self.tracker.begin_round(self.plan, [*pending_batches, *self._next_round])
            # Decisions are stored before their runs, which would otherwise belong to no search.
            if self.plan is not self._stored_plan:
                self.store.update_plan(self.plan)
                self._stored_plan = self.plan
        return self._next_round

    def has_work(self, this_round_only: bool = False) -> bool:
        """Return whether a trial can start. If the queue is empty, the planner may refill it."""
        if not self._queue.jobs and (self._next_round or not this_round_only):
            self._enqueue_round(self.peek_round())
            self._next_round = []
        return bool(self._queue.jobs)

    def would_exceed_cpus(self, cpu_limit: int) -> bool:
        """Return whether the next trial and the running ones together exceed `cpu_limit`."""
        job = self._queue.jobs[0]
        used_cpus = sum(running.cpus for running in self._running.values())
        requested_cpus = job.actor_count or job.run_batch.setting.resources.cpus
        return used_cpus > 0 and used_cpus + requested_cpus > cpu_limit

    def start_trial(self, trial_id: str) -> Trial:
        """Return the next trial, without its `data` and `objects`, which the engine adds."""
        cpu_count, trial_seconds = self._count_cpus(), self._get_trial_seconds()
        jobs = self._queue.pop_trial_jobs(cpu_count, trial_seconds)
        checkpoints: dict[RunId, Path] = {}
        for job in jobs:
            paths, share = self.store.find_resume_point(job.run_batch)
            checkpoints |= paths
            self._set_progress(job, share)
        is_sized_by_user = self._queue.instances_per_trial is not None
        trial = Trial(
            run_batches=[job.run_batch for job in jobs],
            family_location=REGISTRY[jobs[0].run_batch.setting.kind].location,
            checkpoints=checkpoints,
            actor_count=jobs[0].actor_count,
            report_seconds=REPORT_SECONDS * max(1, cpu_count / SMALL_CLUSTER_CPUS),
            budget_seconds=float("inf") if is_sized_by_user else 2 * trial_seconds,
        )
        self._running[trial_id] = _RunningTrial(jobs, trial.cpus)
        return trial

    # Receiving results

    def handle_reports(self, trial_id: str, reports: list[BatchReport]) -> None:
        """Record a trial's progress, output, checkpoints, outcomes and failures."""
        running = self._running[trial_id]
        for report in reports:
            job = running.jobs[report.batch_index]
            if job.has_ended:  # It was rejected for a changed input, and its worker has continued.
                continue
            if cause := self._input_checker.check_inputs(job.run_batch.setting, report.inputs):
                report = BatchReport(report.batch_index, failure=cause, output=report.output)
            elif report.failure is None:
                self._input_checker.record_inputs(job.run_batch.setting, report.inputs)
            if not report.is_idle:
                running.last_active_time, running.has_stall_warning = time.monotonic(), False
            if report.output:
                self._append_to_log(job.run_batch, report.output)
            if report.checkpoint:
                self.store.inputs.save()
                self.store.checkpoints.write_chunks(report.checkpoint)
            if any(chunk.is_last for chunk in report.checkpoint):
                job.crash_count = 0  # A long run may outlive many spot machines.
            if report.outcome:
                self._pending_results.append(
                    FinishedBatch(job.run_batch, report.outcome, report.seconds)
                )
                self.estimator.record_seconds(job.run_batch, job.shares, report.seconds)
            self.tracker.record_report(job.run_batch, report)
            if report.failure is not None:
                self._record_failure(job.run_batch, report.failure)
            job.has_ended = report.has_ended
            self._set_progress(job, 1 if job.has_ended else report.progress)
        self._on_progress(self._completed_weight, self._total_weight)

    def finish_trial(self, trial_id: str) -> None:
        """End a trial, and requeue the batches that it had no time to start."""
        self._queue.requeue_jobs(self._running.pop(trial_id).unfinished_jobs)
        self._has_new_results = True

    def handle_worker_crash(self, trial_id: str, error: str) -> None:
        """Requeue a trial's unfinished batches. Fail each after MAX_WORKER_CRASHES."""
        for job in self._running[trial_id].unfinished_jobs:
            job.crash_count += 1
            if job.crash_count >= MAX_WORKER_CRASHES:
                cause = f"its worker died {MAX_WORKER_CRASHES} times.\n{error}"
                self._record_failure(job.run_batch, cause)
                job.has_ended = True
                self._set_progress(job, 1)
        self.finish_trial(trial_id)

    def requeue_running_trials(self) -> None:
        """Requeue every running trial, with no more rollout actors than now fit."""
        for trial_id in list(self._running):
            self.finish_trial(trial_id)
        max_cpus = self._cpu_pool.count_max_cpus()
        for job in self._queue.jobs:
            job.actor_count = min(job.actor_count, max_cpus)

    def has_unschedulable_actors(self, started_ids: Collection[str]) -> bool:
        """Return whether lost nodes have left too few CPUs for the trials' rollout actors."""
        counts = {
            trial_id: running.jobs[0].actor_count
            for trial_id, running in self._running.items()
            if running.jobs[0].actor_count > 1
        }
        # The started trials need their CPUs simultaneously, and any other trial must fit alone.
        required = max([sum(counts.get(trial_id, 0) for trial_id in started_ids), *counts.values()])
        return required > 0 and required > self._cpu_pool.count_max_cpus()

    def warn_of_stalled_runs(self, started_ids: Collection[str]) -> None:
        """Warn once of each started trial that has been idle for STALL_SECONDS."""
        now = time.monotonic()
        for trial_id in self._running.keys() & set(started_ids):
            running = self._running[trial_id]
            running.last_active_time = running.last_active_time or now
            idle_seconds = now - running.last_active_time
            is_stalled = idle_seconds > STALL_SECONDS and running.unfinished_jobs
            if is_stalled and not running.has_stall_warning:
                running.has_stall_warning = True
                log.warning(
                    "%s has made no progress for %d minutes. It may be stuck.",
                    self._format_batch(running.unfinished_jobs[0].run_batch),
                    round(idle_seconds / 60),
                )

    def flush(self, unless_recent: bool = False) -> None:
        """Store the ended batches. Many are written at once, to limit the number of files."""
        is_recent = time.monotonic() - self._last_flush_time < FLUSH_SECONDS
        if (self._pending_results or self._pending_failures) and not (unless_recent and is_recent):
            with interrupts.defer_interrupts():
                finished, self._pending_results = self._pending_results, []
                failures, self._pending_failures = self._pending_failures, []
                if finished:
                    self.store.add(finished)
                self.store.failures.add(failures)
            self._last_flush_time = time.monotonic()

    def _enqueue_round(self, run_batches: list[RunBatch]) -> None:
        if not run_batches:
            return
        parts = [part for run_batch in run_batches for part in self._spread_over_gpus(run_batch)]
        jobs = self._queue.add_batches(parts, self._count_cpus(), self._get_trial_seconds())
        if not self.is_inline and self.plan.rollout_actors != 0:
            self._assign_actors(jobs, self.plan.rollout_actors)
        self._enqueued_weight += sum(job.weight for job in jobs)
        self._enqueued_cost += sum(job.cost for job in jobs)
        remaining_ratio = self._planner.estimate_remaining_cost() / self._enqueued_cost
        self._total_weight = self._enqueued_weight * (1 + remaining_ratio)
        self._on_progress(self._completed_weight, self._total_weight)

    def _spread_over_gpus(self, run_batch: RunBatch) -> list[RunBatch]:
        family = get_family(run_batch.setting.kind)
        if self.is_inline or not isinstance(family, SupportsGpuBatches):
            return [run_batch]
        return family.spread_over_gpus(run_batch, max(1, self._cpu_pool.count_max_gpus()))

    def _assign_actors(self, jobs: list[BatchJob], requested_count: int | None) -> None:
        idle_cpus = self._cpu_pool.count_cpus() // (len(jobs) + len(self._running))
        for job in jobs:
            family = get_family(job.run_batch.setting.kind)
            if not isinstance(family, SupportsRolloutActors):
                continue
            if requested_count is None:
                job.actor_count = family.recommend_actor_count(job.run_batch, idle_cpus)
            else:
                job.actor_count = self._cpu_pool.limit_actor_count(requested_count)

    def _count_cpus(self) -> int:
        if self.is_inline:
            return 1
        cpu_count = self._cpu_pool.count_cpus()
        return cpu_count if self._cpu_pool.is_private else max(cpu_count, MIN_CLUSTER_CPUS)

    def _get_trial_seconds(self) -> float:
        is_local = self.is_inline or self._cpu_pool.is_private
        return LOCAL_TRIAL_SECONDS if is_local else CLUSTER_TRIAL_SECONDS

    def _set_progress(self, job: BatchJob, run_share: float) -> None:
        """Record that the job's runs have completed `run_share` of their full length."""
        progress = min(max((run_share - job.shares.start) / job.shares.length, 0), 1)
        self._completed_weight += job.weight * (progress - job.progress)
        job.progress = progress

    def _record_failure(self, run_batch: RunBatch, cause: str) -> None:
        """Count a failure. Those with the same cause share the description of the first."""
        setting = run_batch.setting
        family = get_family(setting.kind)
        # A failure is attributable to an instance only if it was a single run that could start.
        is_single_run = isinstance(family, SupportsRunLogs) and family.is_single_run(setting)
        if is_stored := is_single_run and setting.version == family.results_version:
            self._pending_failures.append(
                Failure(
                    **run_batch.first_run._asdict(),
                    setting=setting.key,
                    parameters=run_batch.instances[0].parameters,
                    message=cause,
                    time_ns=time.time_ns(),
                    stop_step=run_batch.stop_step,
                )
            )
        identity = f"{setting.algorithm}: {cause}"
        if identity not in self._failure_descriptions:
            description = f"{self._format_batch(run_batch)}: {cause.rstrip()}"
            if (path := self.store.run_files.get_log_path(run_batch.first_run)).exists():
                description += f"\nIts output is in {path}"
            self._failure_descriptions[identity] = description
        self.failures[self._failure_descriptions[identity]] += 1
        self._append_to_log(run_batch, f"# Failed: {cause.rstrip()}\n".encode(errors="replace"))
        self.tracker.record_failure(run_batch, cause, is_stored)

    def _append_to_log(self, run_batch: RunBatch, output: bytes) -> None:
        if not self.store.run_files.get_log_path(run_batch.first_run).exists():
            output = f"{format_log_header(run_batch)}\n".encode(errors="replace") + output
        self.store.run_files.add_output(run_batch.first_run, output)

    def _format_batch(self, run_batch: RunBatch) -> str:
        """Return a name such as "PG learning_rate=0.1, run 2"."""
        if run_batch.run_count > 1:
            return run_batch.setting.algorithm
        key = run_batch.instances[0].key
        if key not in self._instance_names:  # A search adds instances in each round.
            self._instance_names = StudyResults(self.store, self.plan).instance_names
        label = "rerun" if run_batch.fresh else "run"
        return f"{self._instance_names[key]}, {label} {run_batch.runs.start}"
