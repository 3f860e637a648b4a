"""The worker that runs users' functions and scripts, and builds their outcomes."""

import dataclasses
import functools
import importlib.metadata
import json
import math
import pickle
import sys
import time

import numpy as np
import psutil

from ray_experiments.core.host import get_memory_limit
from ray_experiments.core.setting import Arrays, Setting
from ray_experiments.core.work import Outcome, RunBatch, Worker, WorkerContext, WorkerUpdate
from ray_experiments.errors import InputError
from ray_experiments.families.environments.config import compute_control_seed
from ray_experiments.families.user_code.code_files import LaunchSpec
from ray_experiments.families.user_code.commands.executor import CommandSpec, ScriptExecutor
from ray_experiments.families.user_code.commands.templates import get_study_fields
from ray_experiments.families.user_code.functions.executors import (
    HostedExecutor,
    create_inline_executor,
)
from ray_experiments.families.user_code.processes import RunOutput
from ray_experiments.families.user_code.protocol import (
    CodeLoaded,
    Executor,
    FunctionSpec,
    RunCheckpoint,
    RunEvent,
    RunFailed,
    RunFinished,
    RunProgress,
    RunRequest,
)
from ray_experiments.families.user_code.rows import STEP, Rows, RowValues
from ray_experiments.families.user_code.rungs import StopRule
from ray_experiments.families.user_code.seeds import compute_run_seed
from ray_experiments.families.user_code.stored_scores import create_scored_outcome
from ray_experiments.families.user_code.vectorized.batches import build_arguments
from ray_experiments.families.user_code.vectorized.outcomes import create_vectorized_outcome
from ray_experiments.provenance.importing import find_spec, get_user_locations

WAIT_SECONDS = 0.5
MAX_IDLE_EXECUTORS = 7
MAX_MEMORY_SHARE = 0.5  # With more of the memory in use, no executor stays idle.
INPUT_REPORT_SECONDS = 30  # so that a long run which lacks an input fails early
MIN_LOAD_TIMEOUT_SECONDS = 120  # However short the timeout, importing the code may take this long.


class UserCodeWorker(Worker):
    """Does one run of a user's function or script at a time.

    An `Executor` receives a `RunRequest` for each run, and sends back `RunEvent`s. Executors are
    slow to start, so one is kept for as long as the setting stays the same.
    """

    def __init__(self) -> None:
        self._setting: Setting | None = None
        self._executor: Executor | None = None
        self._idle_executors: list[tuple[Setting, Executor]] = []
        self._can_idle = self._is_running = False
        # The run's latest checkpoint, until `checkpoint` hands it over to be stored.
        self._new_checkpoint: RunCheckpoint | None = None
        self._fraction_done = 0.0  # of the run, from 0 to 1

    def start_batch(self, run_batch: RunBatch, context: WorkerContext) -> None:
        setting = run_batch.setting
        if setting is not self._setting and setting != self._setting:
            self._switch_executor(setting, context)
            self._timeout = LaunchSpec(**setting.notes).timeout or math.inf
            self._modules = frozenset(LaunchSpec(**setting.notes).modules)
            self._vector_options = LaunchSpec(**setting.notes).vector_options
        assert self._executor is not None
        self._setting, self._run_batch, self._on_row = setting, run_batch, context.on_row

        resumed = decode_checkpoint(context.checkpoint) if context.checkpoint else None
        self._saved_rows = Rows()
        if resumed:
            self._saved_rows.extend(resumed.rows)
        self._new_checkpoint = None
        self._output, self._fraction_done = RunOutput(), 0.0
        seed = compute_run_seed(setting.seed, run_batch.runs.start, run_batch.fresh)
        control_seed = compute_control_seed(setting.seed, run_batch.runs.start, run_batch.fresh)
        parameters, stop_rule = run_batch.instances[0].parameters, _create_stop_rule(run_batch)
        request = RunRequest(seed, parameters, resumed, control_seed, stop_rule)
        if self._vector_options:
            seeds, parameters = build_arguments(run_batch, self._vector_options)
            request = request._replace(seeds=seeds, parameters=parameters)
        self._executor.start(request, self._output)
        self._is_running = True
        self._inputs_due_at = time.monotonic() + INPUT_REPORT_SECONDS
        self._reset_deadline(self._executor.is_loading())

    def _reset_deadline(self, is_loading: bool) -> None:
        """Start the timeout of the run, or that of the import which precedes it."""
        allowed = max(self._timeout, MIN_LOAD_TIMEOUT_SECONDS) if is_loading else self._timeout
        self._deadline = time.monotonic() + allowed

    def advance_batch(self) -> WorkerUpdate:
        assert self._executor is not None
        previous_total = self._output.total
        events: list[RunEvent]
        inputs = {}
        was_loading = self._executor.is_loading()
        try:
            events = self._executor.wait(min(WAIT_SECONDS, self._deadline - time.monotonic()))
            if self._executor.is_loading() and not was_loading:  # The host has been restarted.
                self._reset_deadline(is_loading=True)
            needs_inputs = any(
                isinstance(item, RunCheckpoint | RunFinished | RunFailed) for item in events
            )
            if needs_inputs or time.monotonic() >= self._inputs_due_at:
                self._inputs_due_at = time.monotonic() + INPUT_REPORT_SECONDS
                inputs = self._executor.observer.take_inputs()
        except InputError as error:
            self.end_batch()
            events = [RunFailed(str(error))]
        update = self._handle_events(events, has_output=self._output.total > previous_total)
        return dataclasses.replace(update, inputs=inputs) if inputs else update

    def _handle_events(self, events: list[RunEvent], has_output: bool) -> WorkerUpdate:
        """Handle the executor's events, and return the run's state."""
        metrics = {}
        for item in events:
            if isinstance(item, CodeLoaded):
                self._reset_deadline(is_loading=False)
            elif isinstance(item, RunCheckpoint):
                self._saved_rows.extend(item.rows)
                self._new_checkpoint = item
            elif isinstance(item, RunProgress):
                metrics = self._record_progress(item)
            elif isinstance(item, RunFinished | RunFailed):
                self._is_running = False
                return self._build_final_update(item)
        if time.monotonic() >= self._deadline:
            self.end_batch()
            return self._build_final_update(
                RunFailed(f"the run took longer than its timeout, {self._timeout:g} s")
            )
        is_idle = not events and not has_output
        return WorkerUpdate(
            self._fraction_done, metrics, output=self._output.take(finished=False), is_idle=is_idle
        )

    def get_checkpoint(self) -> Arrays:
        """Return the function's latest checkpoint, if it has made one since the last call."""
        latest, self._new_checkpoint = self._new_checkpoint, None
        if latest is None:
            return {}
        return encode_checkpoint(RunCheckpoint(latest.archive, self._saved_rows.get_values()))

    def end_batch(self) -> None:
        if self._is_running and self._executor is not None:
            self._executor.abort()
        self._is_running = False

    def close(self) -> None:
        if self._executor is not None:
            self._executor.close()
        while self._idle_executors:
            self._idle_executors.pop()[1].close()
        self._setting = self._executor = None
        self._is_running = False

    def _switch_executor(self, setting: Setting, context: WorkerContext) -> None:
        """Select the executor for `setting`. Others stay, since loading code can take seconds."""
        idle = self._idle_executors
        if self._executor and self._setting and self._can_idle:
            idle.append((self._setting, self._executor))
        elif self._executor:
            self._executor.close()
        self._setting = self._executor = None
        index = next((i for i, (other, _) in enumerate(idle) if other == setting), None)
        self._executor = make_executor(setting, context) if index is None else idle.pop(index)[1]
        has_memory = psutil.virtual_memory().used < MAX_MEMORY_SHARE * get_memory_limit()
        while len(idle) > (MAX_IDLE_EXECUTORS if has_memory else 0):
            idle.pop(0)[1].close()
        # An idle executor must hold no GPU memory, and no entry in this process's registry.
        notes = LaunchSpec(**setting.notes)
        is_exclusive = setting.resources.gpus or (context.is_inline and not notes.env_error)
        self._can_idle = not (notes.words or is_exclusive)

    def _record_progress(self, progress: RunProgress) -> dict[str, float]:
        """Record the run's progress, and return the metrics to report to a user's Tuner.

        There are none until the run has logged a score, by which the Tuner can rank it.
        """
        self._on_row(progress.metrics)
        total_steps = self._run_batch.setting.inputs["total_steps"]
        if total_steps and STEP in progress.metrics:
            self._fraction_done = min(progress.metrics[STEP] / total_steps, 0.99)
        return progress.metrics if "auc" in progress.metrics else {}

    def _build_final_update(self, final_event: RunFinished | RunFailed) -> WorkerUpdate:
        output = self._output.take(finished=True)
        if isinstance(final_event, RunFailed):
            return WorkerUpdate(
                failure=self._output.describe_failure(final_event.reason), output=output
            )
        assert self._executor is not None
        versions = get_package_versions(self._modules | self._executor.observer.modules)
        outcome = build_outcome(self._run_batch, final_event, versions)
        if outcome.is_paused:
            total_steps = self._run_batch.setting.inputs["total_steps"] or math.inf
            fraction = (self._run_batch.stop_step or 0) / total_steps
            return WorkerUpdate(fraction, outcome=outcome, output=output)
        if self._run_batch.run_count > 1:
            return WorkerUpdate(1.0, outcome=outcome, output=output)
        auc, final = outcome.auc.item(), outcome.final.item()
        if outcome.own_horizon is not None and self._run_batch.setting.measure.horizon == "own":
            auc, final, _ = outcome.own_horizon.ravel().tolist()
        metrics = final_event.last_row | {"auc": auc, "final": final, "diverged": math.isinf(auc)}
        return WorkerUpdate(1.0, metrics, outcome, output=output)


def _create_stop_rule(run_batch: RunBatch) -> StopRule | None:
    if run_batch.stop_step is None:
        return None
    setting = run_batch.setting
    has_checkpoints = LaunchSpec(**setting.notes).has_checkpoints
    total_steps = setting.inputs["total_steps"] or math.inf
    return StopRule(setting.measure.name, run_batch.stop_step, total_steps, has_checkpoints)


def make_executor(setting: Setting, context: WorkerContext) -> Executor:
    """Return the object that runs a setting's function or script.

    A script always gets a child process. A function does too, unless the engine is inline.
    """
    notes, score = LaunchSpec(**setting.notes), setting.measure.name
    if notes.words:
        command = CommandSpec(
            context.data,
            setting.directory,
            notes.words,
            get_study_fields(setting.inputs),
            score,
            notes.script_options,
        )
        return ScriptExecutor(command, setting.resources)

    pickled_function, env_objects = (
        pickle.loads(context.objects) if context.objects else (None, None)
    )
    if notes.reference is None and pickled_function is None:
        raise InputError(
            f"{setting.algorithm} was given from a script or notebook, and the results directory "
            "holds no copy of it. Call `run` there again"
        )
    spec = FunctionSpec(
        bundle=context.data,
        directory=setting.directory,
        reference=notes.reference,
        pickled_function=pickled_function,
        modules=notes.modules,
        score=score,
        total_steps=setting.inputs["total_steps"],
        inputs=setting.inputs,
        env_objects=env_objects,
        env_error=notes.env_error,
        is_vectorized=notes.vector_options is not None,
    )
    return (
        create_inline_executor(spec, context.on_row)
        if context.is_inline
        else HostedExecutor(spec, setting.resources, context.on_row)
    )


def build_outcome(run_batch: RunBatch, finished: RunFinished, versions: dict[str, str]) -> Outcome:
    """Return what is stored of a finished run."""
    parameters = run_batch.instances[0].parameters
    if finished.groups:
        outcome = create_vectorized_outcome(run_batch, finished.groups)
    else:
        outcome = create_scored_outcome(run_batch.setting, parameters, finished.scored)
    return dataclasses.replace(
        outcome, files=finished.archive, versions=versions, is_paused=finished.is_paused
    )


def encode_checkpoint(checkpoint: RunCheckpoint) -> Arrays:
    names, rows, metrics, numbers = checkpoint.rows
    return {
        "folder": np.frombuffer(checkpoint.archive or b"", np.uint8),
        "names": np.frombuffer(json.dumps(names).encode(), np.uint8),
        "rows": rows,
        "metrics": metrics,
        "numbers": numbers,
    }


def decode_checkpoint(arrays: Arrays) -> RunCheckpoint:
    names = json.loads(arrays["names"].tobytes())
    rows = RowValues(names, arrays["rows"], arrays["metrics"], arrays["numbers"])
    return RunCheckpoint(arrays["folder"].tobytes(), rows)


@functools.cache
def get_package_versions(modules: frozenset[str]) -> dict[str, str]:
    """By package name, for those of these top-level modules that are installed here."""
    versions: dict[str, str] = {}
    for module in sorted(modules):
        spec = None if module in sys.stdlib_module_names else find_spec(module)
        if spec is not None and not get_user_locations(spec) and module != "ray_experiments":
            versions |= _get_module_versions(module)
    return versions


@functools.cache
def _get_module_versions(module: str) -> dict[str, str]:
    """Return the versions of the packages that provide a module.

    Most packages are named after their module. Finding the others means reading them all.
    """
    try:
        return {module.replace("_", "-"): importlib.metadata.version(module)}
    except importlib.metadata.PackageNotFoundError:
        packages = _map_modules_to_packages().get(module, [])
        return {package: importlib.metadata.version(package) for package in packages}


_map_modules_to_packages = functools.cache(importlib.metadata.packages_distributions)
