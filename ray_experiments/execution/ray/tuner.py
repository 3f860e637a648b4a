"""The Ray engine: it runs a Scheduler's trials with Tune. Importing this file imports Ray.

One Tuner serves every round, so that its workers are reused. A new one starts only when the
cluster has shrunk, or when a private session has died and been replaced.
"""

import dataclasses
import gc
import logging
import os
import pickle
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import ray
from ray import tune
from ray.tune.experiment import Trial as TuneTrial
from ray.tune.schedulers import FIFOScheduler

from ray_experiments.core import interrupts
from ray_experiments.core.host import create_temp_directory
from ray_experiments.execution.ray import internals
from ray_experiments.execution.ray.connection import SessionLost, set_environment
from ray_experiments.execution.ray.session import RaySession
from ray_experiments.execution.ray.trainable import REPORTS_KEY, TRIAL_KEY, InstanceTrainable
from ray_experiments.execution.scheduler import Scheduler

TUNE_VARIABLES = {
    # The store has the results and the state to resume from, so Tune need keep neither.
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1e9",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_FORCE_TRIAL_CLEANUP_S": "1",
    "TUNE_PRINT_ALL_TRIAL_ERRORS": "0",
    "TUNE_WARN_INSUFFICENT_RESOURCE_THRESHOLD_S": "1e9",
    "RAY_AIR_NEW_OUTPUT": "0",  # The newer reporter prints even at verbose=0.
}
MAX_RESTARTS = 3  # of a private session whose daemons keep dying
MIN_CLUSTER_PENDING_TRIALS = 200  # Only pending trials make an autoscaler add nodes.
IDLE_WORKER_SECONDS = 60  # After this, a cluster may use or remove idle workers' nodes.
CHECK_SECONDS = 2  # between checks for stalled runs and lost nodes

log = logging.getLogger(__name__)


def run_trials(scheduler: Scheduler, session: RaySession) -> None:
    """Run the remaining work of `scheduler` in `session`, which must have been started.

    Raises:
        SessionLost: If Ray's own processes have died, and a new session does not help.
    """
    restart_count = 0
    while scheduler.has_work():
        try:
            _run_tuner(scheduler, session)
        except Exception:
            if not session.is_lost():  # Otherwise the error is only a symptom.
                raise
        scheduler.requeue_running_trials()
        if session.is_lost() and scheduler.has_work():
            if restart_count == MAX_RESTARTS:
                raise SessionLost
            restart_count += 1
            session.close()
            gc.collect()  # What the old Tuner holds must not be released into the new session.
            log.warning("One of Ray's own processes died, so the study goes on in a new session.")
            session.start()


def _run_tuner(scheduler: Scheduler, session: RaySession) -> None:
    """Run one Tuner, until its callback ends it."""
    # Workers start no faster than trials become pending, and several may share a CPU.
    min_cpus = min(1, *(sweep.setting.resources.cpus for sweep in scheduler.plan.sweeps))
    max_pending = round(session.count_cpus() / min_cpus)
    if not session.is_private:
        max_pending = max(MIN_CLUSTER_PENDING_TRIALS, max_pending // 4)
    variables = TUNE_VARIABLES | {"TUNE_MAX_PENDING_TRIALS_PG": str(max_pending)}

    # A signal stops Tune between two of its steps, never in the middle of one.
    with (
        interrupts.defer_interrupts(),
        create_temp_directory() as directory,
        set_environment(variables),
        _suppress_tune_messages(),
        internals.release_processed_results(),
        internals.keep_idle_workers(IDLE_WORKER_SECONDS),
    ):
        tune_config = tune.TuneConfig(
            search_alg=ScheduleSearcher(scheduler, session),
            scheduler=OldestFirstScheduler(),
            num_samples=-1,
            reuse_actors=True,
            trial_dirname_creator=lambda trial: trial.trial_id,
        )
        run_config = tune.RunConfig(
            name=directory.name,
            storage_path=str(directory),
            callbacks=[ScheduleCallback(scheduler, session)],
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            verbose=0,
        )
        try:
            with suppress(StopTuner, AbandonTuner), internals.disable_callback_telemetry():
                tune.Tuner(InstanceTrainable, tune_config=tune_config, run_config=run_config).fit()
        finally:
            scheduler.flush()


@contextmanager
def _suppress_tune_messages() -> Iterator[None]:
    """Suppress Tune's log of each crashed worker, and its warnings about unused features."""
    logger = logging.getLogger("ray.tune")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="ray")
            yield
    finally:
        logger.setLevel(level)


class StopTuner(Exception):
    """Ends a Tuner, which first stops its workers.

    A Tuner that ended by itself would also save and reload the state of every trial, which is a
    quarter of the driver's work, and of no use beside the store.
    """


class AbandonTuner(BaseException):
    """Ends a Tuner at once, when its session is about to end. Tune catches only Exception."""


class ScheduleSearcher(tune.search.Searcher):
    """Suggests the scheduler's next trial as the next config."""

    def __init__(self, scheduler: Scheduler, session: RaySession) -> None:
        super().__init__(metric="done", mode="max")
        self.scheduler, self.session = scheduler, session
        # Large inputs go to Ray's object store once, and trials carry references to them.
        self._data: dict[str, ray.ObjectRef] = {}  # by the data's name
        self._objects: dict[str, ray.ObjectRef] = {}  # by the setting's key
        self._variables: ray.ObjectRef | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tune pickles its hooks, to restore them later. rlsweep never does.

    def suggest(self, trial_id: str) -> dict[str, Any] | None:
        """Return the next trial's config, or None if no trial can start now."""
        scheduler, session = self.scheduler, self.session
        if not scheduler.has_work():
            return None
        limit = session.cpu_limit
        if limit and not session.is_private and scheduler.would_exceed_cpus(limit):
            return None
        trial = scheduler.start_trial(trial_id)
        setting = trial.setting
        if setting.data and setting.data not in self._data:
            self._data[setting.data] = ray.put(scheduler.store.read_data(setting))
        if setting.key in scheduler.plan.objects and setting.key not in self._objects:
            self._objects[setting.key] = ray.put(scheduler.plan.objects[setting.key])
        if setting.runs_user_code and self._variables is None and session.is_callers_single_node():
            self._variables = ray.put(dict(os.environ))
        data, objects = self._data.get(setting.data or ""), self._objects.get(setting.key)
        node = ray.get_runtime_context().get_node_id()
        trial = dataclasses.replace(
            trial, data=data, objects=objects, variables=self._variables, driver_node=node
        )
        return {TRIAL_KEY: trial}

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """Do nothing: results reach the scheduler through ScheduleCallback."""


class OldestFirstScheduler(FIFOScheduler):
    """Chooses the trial for the next free worker: the oldest that has no worker starting.

    Tune would kill a starting worker, so with trials shorter than a start none would ever join.
    Tune's own class also scans every finished trial at each step.
    """

    def __init__(self) -> None:
        super().__init__()
        self._pending_trials: list[TuneTrial] = []

    def on_trial_add(self, tune_controller: Any, trial: TuneTrial) -> None:
        self._pending_trials.append(trial)

    def choose_trial_to_run(self, tune_controller: Any) -> TuneTrial | None:
        pending = [trial for trial in self._pending_trials if trial.status == TuneTrial.PENDING]
        self._pending_trials = pending
        waiting = (trial for trial in pending if not internals.has_worker(tune_controller, trial))
        return next(waiting, pending[0] if pending else None)


class ScheduleCallback(tune.Callback):
    """Forwards trial events to the scheduler, and ends the Tuner.

    It does so at the end of each of Tune's steps. An error raised earlier, such as that of a full
    disk, would be treated by Tune as the failure of a trial.
    """

    def __init__(self, scheduler: Scheduler, session: RaySession) -> None:
        self.scheduler, self.session = scheduler, session
        self._deferred_calls: list[Callable[[], None]] = []  # to the scheduler
        self._started_ids: set[str] = set()  # the trials that have a worker
        self._last_check_time = time.monotonic()

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tune pickles its hooks, to restore them later. rlsweep never does.

    def on_trial_start(self, trial: TuneTrial, **_: Any) -> None:
        self._started_ids.add(trial.trial_id)

    def on_trial_result(self, trial: TuneTrial, result: dict[str, Any], **_: Any) -> None:
        # Tune keeps each trial's last result, so the large fields are removed.
        result.pop("config", None)
        # Large arrays arrive in the raylet's shared memory, and are copied out of it here. If one
        # were released after the raylet had died, Ray would silently terminate this process.
        buffers: list[pickle.PickleBuffer] = []
        pickled = pickle.dumps(result.pop(REPORTS_KEY), buffer_callback=buffers.append)
        reports = pickle.loads(pickled, buffers=[bytearray(buffer.raw()) for buffer in buffers])
        self._deferred_calls.append(partial(self.scheduler.handle_reports, trial.trial_id, reports))

    def on_trial_complete(self, trial: TuneTrial, **_: Any) -> None:
        self._release_trial(trial)
        self._deferred_calls.append(partial(self.scheduler.finish_trial, trial.trial_id))

    def on_trial_error(self, trial: TuneTrial, **_: Any) -> None:
        self._release_trial(trial)
        cause = Path(trial.error_file).read_text()
        self._deferred_calls.append(
            partial(self.scheduler.handle_worker_crash, trial.trial_id, cause)
        )

    def on_step_end(self, **_: Any) -> None:
        scheduler, session = self.scheduler, self.session
        while self._deferred_calls:
            self._deferred_calls.pop(0)()
        scheduler.flush(unless_recent=True)

        if session.is_lost() or (interrupts.is_interrupted() and session.is_private):
            raise AbandonTuner
        if interrupts.is_interrupted() or not (scheduler.running_count or scheduler.has_work()):
            raise StopTuner
        if time.monotonic() - self._last_check_time > CHECK_SECONDS:
            self._last_check_time = time.monotonic()
            scheduler.warn_of_stalled_runs(self._started_ids)
            session.check_alive()
            if scheduler.has_unschedulable_actors(self._started_ids):
                raise StopTuner  # Tune cannot change what a trial asks for.

    def _release_trial(self, trial: TuneTrial) -> None:
        self._started_ids.discard(trial.trial_id)
        trial.config[TRIAL_KEY].checkpoints.clear()  # Tune keeps each trial's config too.
