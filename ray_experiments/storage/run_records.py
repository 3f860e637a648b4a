"""What the store keeps about runs besides results: files, logs, failures, inputs."""

import logging
import uuid
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, field_serializer

from ray_experiments.core.work import RunId
from ray_experiments.errors import StoreError
from ray_experiments.provenance.inputs import OUTPUT, Inputs, Manifest
from ray_experiments.storage.filesystem import make_write_error, open_atomically
from ray_experiments.storage.formats import read_record, write_record

MAX_LOG_BYTES = 200 * 2**20  # for one run

log = logging.getLogger(__name__)


class RunFiles:
    """The subdirectories files/ and logs/ of one results directory."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def get_archive_path(self, run: RunId) -> Path:
        return self.directory / "files" / f"{run.file_stem}.zip"

    def get_log_path(self, run: RunId) -> Path:
        return self.directory / "logs" / f"run_{run.file_stem}.log"

    def save_archive(self, run: RunId, archive: bytes) -> None:
        with open_atomically(self.get_archive_path(run)) as file:
            file.write(archive)

    def add_output(self, run: RunId, output: bytes) -> None:
        """Append `output` to the run's log, up to `MAX_LOG_BYTES`."""
        path = self.get_log_path(run)
        try:
            path.parent.mkdir(exist_ok=True)
            with path.open("ab") as file:
                file.write(output[: max(0, MAX_LOG_BYTES - file.tell())])
        except OSError as error:
            raise make_write_error(path, error) from error


class Failure(BaseModel):
    """One failed attempt at a run.

    Attributes:
        instance, run, fresh: As in `RunId`.
        setting, parameters: The instance's setting key and parameter values.
        message: The cause and its details, or a traceback.
        time_ns: When it was recorded. It orders and identifies the attempts at one run.
        stop_step: The step at which the attempt would have been paused, if any.
    """

    instance: int
    run: int
    fresh: bool
    setting: str
    parameters: dict[str, Any]
    message: str
    time_ns: int
    stop_step: int | None = None

    @property
    def run_id(self) -> RunId:
        return RunId(self.instance, self.run, self.fresh)

    @property
    def cause(self) -> str:
        return find_cause(self.message)


def find_cause(message: str) -> str:
    """Return the first line of a failure's `message` that is not part of a traceback's stack."""
    lines = message.splitlines()
    return next((line for line in lines if not line.startswith(("Traceback", " "))), "")


class _FailureFile(BaseModel):
    failures: list[Failure]


class FailureLog:
    """Every failed attempt, including those at runs that have since succeeded.

    Its files never change, so two directories' logs merge by copying.
    """

    def __init__(self, results_directory: Path) -> None:
        self._directory = results_directory / "failures"
        self._loaded_paths: set[Path] = set()
        self._by_instance: dict[int, dict[tuple[RunId, int], Failure]] = {}
        self.refresh()

    def __iter__(self) -> Iterator[Failure]:
        for attempts in self._by_instance.values():
            yield from attempts.values()

    def refresh(self) -> None:
        """Read the files that have appeared. The runs in a damaged one count as not attempted."""
        for path in sorted(set(self._directory.glob("[!.]*.json")) - self._loaded_paths):
            try:
                self.add_in_memory(read_record(path, _FailureFile).failures)
            except StoreError:
                log.warning("%s is damaged, so the failures in it are not shown.", path)
            self._loaded_paths.add(path)

    def add_in_memory(self, failures: Iterable[Failure]) -> list[Failure]:
        """Add `failures` in memory only, and return those that were not known."""
        added = []
        for failure in failures:
            attempts = self._by_instance.setdefault(failure.instance, {})
            if (failure.run_id, failure.time_ns) not in attempts:
                attempts[failure.run_id, failure.time_ns] = failure
                added.append(failure)
        return added

    def add(self, failures: Iterable[Failure]) -> None:
        """Store those of `failures` that are not stored yet."""
        if added := self.add_in_memory(failures):
            path = self._directory / f"{uuid.uuid4().hex[:16]}.json"
            write_record(path, _FailureFile(failures=added))
            self._loaded_paths.add(path)

    def count_attempts(
        self, keys: Sequence[int], runs: int, fresh: bool = False, stop_step: int | None = None
    ) -> np.ndarray:
        """Return the number of failed attempts at each run, as (instances, runs).

        With `stop_step`, attempts that were to go beyond that step are not counted.
        """
        counts = np.zeros((len(keys), runs), np.int32)
        for row, key in enumerate(keys if self._by_instance else ()):
            for failure in self._by_instance.get(key, {}).values():
                is_counted = (failure.stop_step or np.inf) <= (stop_step or np.inf)
                if is_counted and failure.fresh == fresh and failure.run < runs:
                    counts[row, failure.run] += 1
        return counts

    def get_latest(self, key: int) -> dict[RunId, Failure]:
        """Return the latest failed attempt at each run of the instance `key`."""
        attempts = self._by_instance.get(key, {})
        return {run_id: attempts[run_id, time_ns] for run_id, time_ns in sorted(attempts)}


class InputRecord(BaseModel):
    """What one setting's runs have read.

    Attributes:
        digests: Each input's state, by its name.
        local: The absolute paths and variables that were observed on the user's own machine. Any
            others may belong to a cluster, so it is no change if this machine lacks them.
    """

    digests: Inputs = {}
    local: set[str] = set()

    @field_serializer("local")
    def _serialize_local(self, local: set[str]) -> list[str]:
        return sorted(local)


class _Manifests(BaseModel):
    by_directory: dict[str, Manifest]


class InputRecords:
    """The subdirectory outside/, with an `InputRecord` for each setting."""

    def __init__(self, results_directory: Path) -> None:
        self._directory = results_directory / "outside"
        self._manifest_path = results_directory / "manifests.json"
        self._cache: dict[str, InputRecord] = {}
        self._unsaved: set[str] = set()

    def list_settings(self) -> list[str]:
        """Return the keys of the settings that have a record."""
        return [path.stem for path in self._directory.glob("[!.]*.json")]

    def read(self, setting_key: str) -> InputRecord:
        """Return a setting's record as it is on disk, which is empty if there is none."""
        path = self._directory / f"{setting_key}.json"
        try:
            return read_record(path, InputRecord) if path.exists() else InputRecord()
        except StoreError as error:
            raise StoreError(
                f"{path} is damaged, so there is no telling whether the files that the stored runs "
                "read have changed. Delete it if they have not, or else use another directory"
            ) from error

    def get(self, setting_key: str) -> InputRecord:
        """Return a setting's record, including unsaved additions. Only a writer may call this."""
        if setting_key not in self._cache:
            self._cache[setting_key] = self.read(setting_key)
        return self._cache[setting_key]

    def find_conflicts(self, setting_key: str, inputs: Inputs) -> list[str]:
        """Return the names of those `inputs` that are recorded with another state."""
        recorded = self.get(setting_key).digests
        return [
            name
            for name, state in inputs.items()
            if state != OUTPUT and recorded.get(name, state) not in (state, OUTPUT)
        ]

    def add(self, setting_key: str, inputs: Inputs, local: Collection[str] = ()) -> None:
        """Add the `inputs` that are new or have proved to be outputs. `save` writes them."""
        record = self.get(setting_key)
        for name, state in inputs.items():
            if name not in record.digests or state == OUTPUT != record.digests[name]:
                record.digests[name] = state
                record.local.update([name] if name in local else [])
                self._unsaved.add(setting_key)

    def save(self) -> None:
        """Write what has been added. Call it before storing anything that depends on that."""
        for key in sorted(self._unsaved):
            write_record(self._directory / f"{key}.json", self._cache[key])
        self._unsaved.clear()

    def read_manifests(self) -> dict[str, Manifest]:
        """Return the manifest of each study directory submitted to this cluster head."""
        if not self._manifest_path.exists():
            return {}
        return read_record(self._manifest_path, _Manifests).by_directory

    def write_manifests(self, manifests: dict[str, Manifest]) -> None:
        """Store manifests, by the path of the study directory that each describes."""
        write_record(self._manifest_path, _Manifests(by_directory=manifests))
