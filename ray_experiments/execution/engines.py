"""Runs a study's rounds in this process (the inline engine) or on Ray, and shows their progress."""

import sys
import time
from collections.abc import Callable
from contextlib import closing
from datetime import timedelta
from pathlib import Path
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from ray_experiments.core.family import SupportsGpuBatches, SupportsMemoryEstimate
from ray_experiments.core.host import count_available_cpus
from ray_experiments.core.plan import Plan
from ray_experiments.core.registry import get_family
from ray_experiments.core.setting import Arrays, Setting
from ray_experiments.core.work import RunBatch
from ray_experiments.errors import InputError
from ray_experiments.execution.job_queue import TimeEstimator
from ray_experiments.execution.memory import check_memory
from ray_experiments.execution.options import RunOptions
from ray_experiments.execution.planner import Planner
from ray_experiments.execution.ray.session import RaySession, is_running
from ray_experiments.execution.scheduler import Scheduler
from ray_experiments.execution.trial_runner import TrialRunner
from ray_experiments.storage.store import Store

# The latency of the first trial if Ray has to be started, and if it is already running.
RAY_START_SECONDS, WORKER_START_SECONDS = 5.0, 1.5
INLINE_START_SECONDS = 1.0  # for imports
INLINE_TRIAL_ID = "inline"
PROGRESS_LINE_SECONDS = 10  # between lines, where there is no progress bar


def check_runnable(plan: Plan, directory: Path, session: RaySession, options: RunOptions) -> None:
    """Raise InputError, without changing anything, if a missing run can never run here."""
    try:
        for sweep in plan.sweeps:
            _check_setting(sweep.setting, session, options)
    except InputError:
        # A complete study is accepted, so that a laptop can show what a cluster computed.
        if any(Planner(plan, Store(directory)).plan_rounds()):
            raise
    families = [get_family(sweep.setting.kind) for sweep in plan.sweeps]
    if any(isinstance(family, SupportsMemoryEstimate) for family in families):
        first_round = next(filter(None, Planner(plan, Store(directory)).plan_rounds()), [])
        _check_local_memory(first_round, session, options)


def _check_local_memory(
    run_batches: list[RunBatch], session: RaySession, options: RunOptions
) -> None:
    """Check the memory if the runs are computed on this host. A cluster's workers check theirs."""
    if options.engine == "inline":
        check_memory(run_batches, cpu_count=1)
    elif session.is_private or session.is_callers_single_node():
        check_memory(run_batches, session.count_cpus())


def _check_setting(setting: Setting, session: RaySession, options: RunOptions) -> None:
    family = get_family(setting.kind)
    is_local = options.engine == "inline" or session.is_private
    if is_local and isinstance(family, SupportsGpuBatches):
        family.check_local_gpu()
    if options.engine != "inline":
        session.check_resources(setting.resources.cpus, setting.resources.gpus)
    elif not family.runs_inline:
        raise InputError(f"{setting.algorithm} needs Ray, so it cannot use the inline engine")


def run_rounds(
    scheduler: Scheduler,
    session: RaySession,
    options: RunOptions,
    background_callback: Callable[[], None] | None = None,
) -> None:
    """Compute all missing work. Once Ray has been started, it runs the remaining rounds.

    `background_callback` is called when this process is about to wait for Ray's workers.
    """
    inline_seconds, thread_count = 0.0, count_available_cpus(session.count_cpus())
    # One runner serves all inline rounds, so that its workers keep their compiled code.
    with closing(TrialRunner(is_inline=True, thread_count=thread_count)) as runner:
        while run_batches := scheduler.peek_round():
            plan, estimator = scheduler.plan, scheduler.estimator
            _check_local_memory(run_batches, session, options)
            if should_run_inline(run_batches, plan, estimator, options, inline_seconds):
                inline_seconds += estimator.estimate_total_seconds(run_batches)
                _run_inline_round(scheduler, runner)
                continue
            runner.close()
            session.start(plan.pip)
            for sweep in plan.sweeps:  # A cluster's nodes are known only now.
                _check_setting(sweep.setting, session, options)
            from ray_experiments.execution.ray import tuner  # Importing Ray takes a second.

            if background_callback:
                background_callback()
            tuner.run_trials(scheduler, session)


def should_run_inline(
    run_batches: list[RunBatch],
    plan: Plan,
    estimator: TimeEstimator,
    options: RunOptions,
    inline_seconds: float = 0.0,
) -> bool:
    """Return whether to compute `run_batches` in this process, without Ray.

    The engine `auto` does so if that is safe and faster than starting Ray. `inline_seconds`, the
    estimated time of the earlier inline rounds, counts too.
    """
    if options.engine != "auto":
        return options.engine == "inline"
    if options.address or options.instances_per_trial or plan.rollout_actors:
        return False
    for run_batch in run_batches:
        setting, estimate = run_batch.setting, estimator.estimate_seconds(run_batch)
        needs_worker = setting.runs_user_code or setting.resources.gpus
        if needs_worker or not get_family(setting.kind).runs_inline or estimate is None:
            return False
        inline_seconds += estimate
    return inline_seconds < (WORKER_START_SECONDS if is_running() else RAY_START_SECONDS)


def _run_inline_round(scheduler: Scheduler, runner: TrialRunner) -> None:
    data: dict[str | None, Arrays] = {}
    scheduler.is_inline, scheduler.inline_runner = True, runner
    try:
        while scheduler.has_work(this_round_only=True):
            trial = scheduler.start_trial(INLINE_TRIAL_ID)
            setting = trial.setting
            if setting.data not in data:
                data[setting.data] = scheduler.store.read_data(setting)
            runner.start_trial(trial, data[setting.data], scheduler.plan.objects.get(setting.key))
            while not runner.is_done:
                scheduler.handle_reports(INLINE_TRIAL_ID, runner.run_step())
                scheduler.flush(unless_recent=True)
            scheduler.finish_trial(INLINE_TRIAL_ID)
    finally:
        scheduler.is_inline = False
        scheduler.flush()


class ProgressDisplay:
    """A context manager that shows progress on stderr: a bar in a terminal, or else periodic lines.

    Args:
        allow_bar: False leaves the terminal unchanged, as a debugger requires.
    """

    def __init__(self, name: str, allow_bar: bool = True) -> None:
        console = Console(stderr=True)
        self._name, self._has_bar = name, allow_bar and console.is_terminal
        self._bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TextColumn("{task.fields[status]}", markup=False),
            console=console,
            transient=True,
            refresh_per_second=4,
        )
        self._task = self._bar.add_task(name, total=None, status="starting")
        self._first_result: tuple[float, float] | None = None  # its time and completed work
        self._last_line_time = time.monotonic()
        self.seconds_left: float | None = None

    def __enter__(self) -> Self:
        if self._has_bar:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._has_bar:
            self._bar.stop()

    def show_progress(self, completed: float, total: float) -> None:
        status, now = f"{completed / total:.0%}", time.monotonic()
        if completed and self._first_result is None:
            self._first_result = now, completed
        if self._first_result:  # The rate is measured from then on, which excludes start-up.
            first_time, first_completed = self._first_result
            if now - first_time > 1 and completed > first_completed:
                seconds = (total - completed) * (now - first_time) / (completed - first_completed)
                self.seconds_left = max(0, seconds)
                status += f", {timedelta(seconds=round(self.seconds_left))} left"
        if self._has_bar:
            self._bar.update(self._task, total=total, completed=completed, status=status)
        elif now - self._last_line_time > PROGRESS_LINE_SECONDS and completed < total:
            self._last_line_time = now
            print(f"{self._name}: {status}", file=sys.stderr)
