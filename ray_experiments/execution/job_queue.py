"""The run batches that wait to be computed, their estimated times, and their grouping into trials.

A job is a run batch with its progress. A trial is the jobs that one worker is given together.
"""

import copy
import itertools
from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, cast

from ray_experiments.core.family import SupportsRunLogs
from ray_experiments.core.registry import get_family
from ray_experiments.core.work import RunBatch
from ray_experiments.results.rungs import get_total_steps
from ray_experiments.storage.store import Store

MIN_TRIAL_SECONDS = 0.3  # Below this, Tune's overhead per trial becomes noticeable.
TRIALS_PER_CPU = 8  # so that all CPUs finish at about the same time
MAX_BATCHES_PER_TRIAL = 1000
DEFAULT_WEIGHT = 1.0  # of a full-length run whose time is unknown


class ShareRange(NamedTuple):
    """A part of a run, in fractions of its full length."""

    start: float
    stop: float

    @property
    def length(self) -> float:
        return self.stop - self.start


FULL_LENGTH = ShareRange(0, 1)


class TimeEstimator:
    """Estimates times on one core, from the algorithm family's model or else from measurements.

    The first measurements are the times of the runs in `store`.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        rows = (
            store.parts.get_score_table()
            .select(["instance", "setting", "seconds"])
            .to_pandas()
            .dropna()
        )
        self._by_instance: dict[int, float] = rows.groupby("instance")["seconds"].mean().to_dict()
        self._by_setting: dict[str, float] = rows.groupby("setting")["seconds"].mean().to_dict()

    def copy(self) -> TimeEstimator:
        """Return an estimator that later measurements do not affect."""
        copied = copy.copy(self)
        copied._by_instance, copied._by_setting = dict(self._by_instance), dict(self._by_setting)
        return copied

    def find_share_range(self, run_batch: RunBatch) -> ShareRange:
        """Return the part of its runs' full length that `run_batch` is to compute."""
        setting, start_step = run_batch.setting, 0.0
        if not (total_steps := get_total_steps(setting)):
            return FULL_LENGTH
        family = cast(SupportsRunLogs, get_family(setting.kind))
        may_be_paused = run_batch.runs == range(1) and not run_batch.fresh
        if may_be_paused and self._store.paused.parts and family.resumes_runs(setting):
            start_step = self._store.get_stop_steps([run_batch.instances[0].key], 1).item()
        stop_step = run_batch.stop_step or total_steps
        return ShareRange(
            start_step / total_steps if start_step < stop_step else 0, stop_step / total_steps
        )

    def estimate_seconds(
        self, run_batch: RunBatch, shares: ShareRange | None = None
    ) -> float | None:
        """Return None if the family has no model and no run of the setting has been timed."""
        estimate = get_family(run_batch.setting.kind).estimate_seconds(run_batch)
        if estimate is None and run_batch.setting.key in self._by_setting:
            default = self._by_setting[run_batch.setting.key]
            keys = (instance.key for instance in run_batch.instances)
            estimate = sum(self._by_instance.get(key, default) for key in keys) * len(
                run_batch.runs
            )
        if estimate is None:
            return None
        return estimate * (shares or self.find_share_range(run_batch)).length

    def estimate_total_seconds(self, run_batches: Iterable[RunBatch]) -> float:
        """Sum the estimates, counting unknown times as 0."""
        return sum(self.estimate_seconds(run_batch) or 0 for run_batch in run_batches)

    def record_seconds(self, run_batch: RunBatch, shares: ShareRange, seconds: float) -> None:
        """Replace earlier measurements, since a first run includes start-up."""
        run_seconds = seconds / (run_batch.run_count * shares.length)
        self._by_setting[run_batch.setting.key] = run_seconds
        for instance in run_batch.instances:
            self._by_instance[instance.key] = run_seconds


@dataclass(eq=False)
class BatchJob:
    """A run batch and its state.

    Attributes:
        weight: Its part of the progress bar, in seconds as estimated when the study began.
        shares: The part of its runs that it computes.
        progress: The completed fraction.
        actor_count: Its rollout actors.
        crash_count: How many workers have died on it since its last checkpoint.
    """

    run_batch: RunBatch
    weight: float
    shares: ShareRange
    progress: float = 0.0
    actor_count: int = 0
    crash_count: int = 0
    has_ended: bool = False

    @property
    def cost(self) -> float:
        """Its compute, in full-length runs."""
        return self.run_batch.run_count * self.shares.length


class JobQueue:
    """Jobs in execution order.

    Args:
        instances_per_trial: The trial size that the user requested, if any.
    """

    def __init__(self, estimator: TimeEstimator, instances_per_trial: int | None) -> None:
        self._estimator, self.instances_per_trial = estimator, instances_per_trial
        # Weights in the units of later measurements would not compare with the earlier ones.
        self._weight_estimator = estimator.copy()
        self.jobs: deque[BatchJob] = deque()

    def add_batches(
        self, run_batches: list[RunBatch], cpu_count: int, max_seconds: float
    ) -> list[BatchJob]:
        """Split batches to the size of a trial, enqueue them, and return their jobs."""
        total_seconds = self._estimator.estimate_total_seconds(run_batches)
        balanced_seconds = total_seconds / (TRIALS_PER_CPU * cpu_count)
        target_seconds = min(max(balanced_seconds, MIN_TRIAL_SECONDS), max_seconds)

        jobs_by_setting = defaultdict(list)
        for run_batch in run_batches:
            family = get_family(run_batch.setting.kind)
            shares = self._estimator.find_share_range(run_batch)
            for part in family.split_batch(run_batch, target_seconds, self.instances_per_trial):
                default_weight = DEFAULT_WEIGHT * part.run_count * shares.length
                weight = self._weight_estimator.estimate_seconds(part, shares) or default_weight
                job = BatchJob(part, weight, shares)
                jobs_by_setting[run_batch.setting.key].append(job)
        jobs = _sort_jobs(list(jobs_by_setting.values()), self._estimator, max_seconds)
        self.jobs.extend(jobs)
        return jobs

    def requeue_jobs(self, jobs: list[BatchJob]) -> None:
        self.jobs.extendleft(reversed(jobs))

    def pop_trial_jobs(self, cpu_count: int, max_seconds: float) -> list[BatchJob]:
        """Remove and return the next trial's jobs: one, or several short ones of one setting."""
        first = self.jobs.popleft()
        trial_jobs, seconds = (
            [first],
            self._estimator.estimate_seconds(first.run_batch, first.shares),
        )
        # A job whose worker has crashed runs alone, in case it was the cause.
        if first.crash_count or (seconds is None and not self.instances_per_trial):
            return trial_jobs
        # Trials shrink towards the end, so that no CPU waits for another's last trial.
        balanced_seconds = (seconds or 0) * len(self.jobs) / (2 * cpu_count)
        remaining_seconds = min(balanced_seconds, max_seconds) - (seconds or 0)
        instance_count, max_instances = len(first.run_batch.instances), self.instances_per_trial
        while self.jobs and len(trial_jobs) < MAX_BATCHES_PER_TRIAL:
            job = self.jobs[0]
            is_same_setting = job.run_batch.setting is first.run_batch.setting
            if not is_same_setting or job.actor_count != first.actor_count:
                break
            remaining_seconds -= self._estimator.estimate_seconds(job.run_batch, job.shares) or 0
            instance_count += len(job.run_batch.instances)
            fits = instance_count <= max_instances if max_instances else remaining_seconds >= 0
            if job.crash_count or not fits:
                break
            trial_jobs.append(self.jobs.popleft())
        return trial_jobs


def _sort_jobs(
    jobs_by_setting: list[list[BatchJob]], estimator: TimeEstimator, max_seconds: float
) -> list[BatchJob]:
    """Put long jobs first, so that no CPU waits for one at the end."""
    if not any(get_family(jobs[0].run_batch.setting.kind).logs_runs for jobs in jobs_by_setting):
        # These families split their batches to one size, so none is long. The settings are
        # interleaved, so that different workers compile their code concurrently.
        rows = itertools.zip_longest(*jobs_by_setting)
        return [job for row in rows for job in row if job is not None]
    # Short jobs keep their order, since only adjacent jobs of one setting can share a trial.
    jobs = itertools.chain.from_iterable(jobs_by_setting)
    return sorted(
        jobs,
        key=lambda job: (
            -max(estimator.estimate_seconds(job.run_batch, job.shares) or 0, max_seconds)
        ),
    )
