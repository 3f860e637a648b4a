"""One results directory: the study last run in it, and all that any study stored there."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from filelock import FileLock, Timeout

from ray_experiments.core.plan import Plan
from ray_experiments.core.registry import get_family
from ray_experiments.core.setting import Arrays, Setting
from ray_experiments.core.work import RunBatch, RunId
from ray_experiments.envs.prediction.files import read_arrays
from ray_experiments.envs.prediction.task import compute_array_digest
from ray_experiments.errors import DirectoryInUseError, InputError, StoreError
from ray_experiments.hashing import compute_digest
from ray_experiments.storage.checkpoints import CheckpointFiles
from ray_experiments.storage.filesystem import (
    PLAN_FILE,
    TEMP_SUFFIX,
    is_results_directory,
    open_atomically,
)
from ray_experiments.storage.formats import read_record, upgrade_plan, upgrade_setting, write_record
from ray_experiments.storage.parts import OWN_HORIZON_NAMES, FinishedBatch, Parts, ScoreIndex
from ray_experiments.storage.paused_runs import PausedRuns
from ray_experiments.storage.run_records import FailureLog, InputRecords, RunFiles

log = logging.getLogger(__name__)


class Store:
    """Reads and writes a results directory. Anyone may read, but a writer must hold the lock.

    Attributes:
        parts: The finished results, as they were when the store was opened or last refreshed.
        failures: The failed attempts at runs, likewise.
        paused: The logs of the runs that were paused at a step, likewise.
        checkpoints: The states from which interrupted and paused runs go on.
        run_files: Single runs' files and output.
        inputs: What each setting's runs were observed to read.
    """

    def __init__(self, directory: str | Path) -> None:
        self.directory = Path(directory).expanduser().absolute()
        self.run_files = RunFiles(self.directory)
        self.checkpoints = CheckpointFiles(self.directory)
        self.paused = PausedRuns(self.directory)
        self.inputs = InputRecords(self.directory)
        self.parts = Parts(self.directory)
        self.parts.refresh()
        self.failures = FailureLog(self.directory)
        self._indexes: dict[tuple[str, ...], ScoreIndex] = {}

    @contextmanager
    def hold_lock(self) -> Iterator[None]:
        """Make this process the directory's only writer. The lock is released if it dies."""
        lock = FileLock(self.directory / ".lock", timeout=0)
        try:
            self.directory.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise DirectoryInUseError(f"another command is writing to {self.directory}") from None
        except OSError as error:
            raise InputError(f"cannot use {self.directory} for results: {error.strerror}") from None
        try:
            for prefix in ("", "*/", "paused/*/*/"):
                for temp_path in self.directory.glob(f"{prefix}.*{TEMP_SUFFIX}"):
                    temp_path.unlink()
            self.parts.refresh()
            self.failures.refresh()
            self.paused.refresh()
            for parts in (self.parts, *self.paused.parts.values()):
                parts.quarantine_damaged()
            yield
        finally:
            lock.release()

    # The plan, and what it names

    def read_plan(self) -> Plan:
        """Return the study that was last run here."""
        path = self.directory / PLAN_FILE
        if not path.is_file():
            raise InputError(f"{self.directory} holds no results (it has no {PLAN_FILE})")
        return read_record(path, Plan, upgrade_plan)

    def write_plan(self, plan: Plan) -> None:
        """Make `plan` the directory's study, and store the settings, data and sources it names."""
        path = self.directory / PLAN_FILE
        if path.is_file():
            if not is_results_directory(self.directory):
                raise InputError(f"{path} is not rlsweep's. Choose another results directory")
            with suppress(StoreError):  # A damaged one is replaced, but not one of a newer format.
                self.add_to_history(self.read_plan())  # Format 1 kept no history.
        for name, arrays in plan.data.items():
            self._write_arrays(name, arrays)
        for name, content in plan.source_contents.items():
            if self.read_source(name) is None:
                with open_atomically(self.directory / "sources" / name) as file:
                    file.write(content)
        for sweep in plan.sweeps:
            write_record(self.get_setting_path(sweep.setting.key), sweep.setting)
        write_record(self._get_history_path(plan), plan)
        self.update_plan(plan)

    def add_to_history(self, plan: Plan) -> None:
        """Record `plan` as a study that has been run here, unless it is recorded already."""
        if not self._get_history_path(plan).exists():
            write_record(self._get_history_path(plan), plan)

    def update_plan(self, plan: Plan) -> None:
        """Rewrite only study.json, for when a search has picked more instances."""
        write_record(self.directory / PLAN_FILE, plan)

    def read_history(self) -> list[Plan]:
        """Return the studies that have been run here, oldest first, ending with the last one."""
        last = self.read_plan()
        paths = set(self.directory.glob("history/[!.]*.json")) - {self._get_history_path(last)}
        earlier = []
        for path in sorted(paths, key=lambda path: path.stat().st_mtime_ns):
            with suppress(StoreError):
                earlier.append(read_record(path, Plan, upgrade_plan))
        return [*earlier, last]

    def get_setting_path(self, key: str) -> Path:
        return self.directory / "settings" / f"{key}.json"

    def read_setting(self, key: str) -> Setting:
        return read_record(self.get_setting_path(key), Setting, upgrade_setting)

    def get_data_path(self, name: str) -> Path:
        return self.directory / "data" / f"{name}.npz"

    def read_data(self, setting: Setting) -> Arrays:
        """Return the arrays that a setting names, if it names any."""
        return self._read_arrays(setting.data) if setting.data else {}

    def read_source(self, name: str) -> bytes | None:
        """Return the stored copy of one of the user's files, by its digest in `Plan.sources`."""
        path = self.directory / "sources" / Path(name).name
        if not path.is_file():
            return None
        content = path.read_bytes()
        return content if compute_digest(content) == name else None

    # Results

    def get_scores(
        self, keys: Sequence[int] | pd.Index, runs: int, fresh: bool = False
    ) -> np.ndarray:
        """Return `auc` and `final` as (2, instances, runs), with NaN for what is not stored."""
        return self._get_index(("auc", "final")).get_scores(keys, runs, fresh)

    def get_own_horizon_scores(self, keys: Sequence[int], runs: int, fresh: bool) -> np.ndarray:
        """Return `Outcome.own_horizon` as (3, instances, runs), with NaN where a run has none."""
        return self._get_index(OWN_HORIZON_NAMES).get_scores(keys, runs, fresh)

    def get_parts(self, stop_step: int | None) -> Parts:
        """Return the parts of the runs paused at `stop_step`, or with None of the complete runs."""
        return self.parts if stop_step is None else self.paused.get_parts(stop_step)

    def list_stop_steps(self) -> list[int | None]:
        """Return the values of `stop_step` that have parts, in ascending order with None last."""
        return [*sorted(self.paused.parts), None]

    def join_score_tables(self) -> pa.Table:
        """Return the score rows of the paused and the complete runs. A run may have several."""
        tables = [self.get_parts(step).get_score_table() for step in self.list_stop_steps()]
        return pa.concat_tables(tables)

    def get_stop_steps(self, keys: Sequence[int], run_count: int) -> np.ndarray:
        """Return how far each run of a sweep has got, as (instances, runs).

        That is infinity for a complete run, or else the highest `stop_step` at which it has been
        paused, or else 0.
        """
        stop_steps = np.zeros((len(keys), run_count))
        for stop_step in sorted(self.paused.parts):
            stop_steps[~np.isnan(self.paused.get_auc(keys, run_count, stop_step))] = stop_step
        stop_steps[~np.isnan(self.get_scores(keys, run_count)[0])] = np.inf
        return stop_steps

    def add(self, finished: Sequence[FinishedBatch]) -> None:
        """Store the results of `finished`, and delete the checkpoints of its complete runs."""
        self.inputs.save()
        self.paused.add([batch for batch in finished if batch.outcome.is_paused])
        complete = [batch for batch in finished if not batch.outcome.is_paused]
        for run_batch, outcome, _ in complete:
            if outcome.files:
                self.run_files.save_archive(run_batch.first_run, outcome.files)
        if complete:
            self.parts.add(complete)
        for run_batch, _, _ in complete:
            for run in self._find_checkpoints(run_batch):
                self.checkpoints.delete(run)

    def find_resume_point(self, run_batch: RunBatch) -> tuple[dict[RunId, Path], float]:
        """Return the paths of the batch's checkpoints, and the first one's completed fraction."""
        paths = self._find_checkpoints(run_batch)
        for run in list(paths):
            if (share := self.checkpoints.read_share(run)) is not None:
                return paths, share
            log.warning("%s is damaged. That run starts over.", paths.pop(run))
        return paths, 0.0

    def _find_checkpoints(self, run_batch: RunBatch) -> dict[RunId, Path]:
        # A batch of a family without logs may have millions of runs, and has one checkpoint.
        logs_runs = get_family(run_batch.setting.kind).logs_runs
        runs = run_batch.list_run_ids() if logs_runs else [run_batch.first_run]
        return self.checkpoints.find_paths(runs)

    def _get_index(self, columns: tuple[str, ...]) -> ScoreIndex:
        table = self.parts.get_score_table()
        if columns not in self._indexes or self._indexes[columns].table is not table:
            self._indexes[columns] = ScoreIndex(table, columns)
        return self._indexes[columns]

    def _get_history_path(self, plan: Plan) -> Path:
        identity = ascii([plan.study, [sweep.setting.key for sweep in plan.sweeps]])
        return self.directory / "history" / f"{compute_digest(identity.encode())}.json"

    def _read_arrays(self, name: str) -> Arrays:
        path = self.get_data_path(name)
        try:
            arrays = read_arrays(path)
            if compute_array_digest(arrays) != name:
                raise InputError("its contents have changed")
        except InputError as error:
            raise StoreError(f"{path} is damaged: {error}. Running the study restores it") from None
        return arrays

    def _write_arrays(self, name: str, arrays: Arrays) -> None:
        try:
            self._read_arrays(name)
        except StoreError:
            with open_atomically(self.get_data_path(name)) as file:
                np.savez_compressed(file, allow_pickle=False, **arrays)
