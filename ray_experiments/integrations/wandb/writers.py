"""Writes entries as W&B runs, each exactly once, on disk or on a server."""

import math
import os
import secrets
import shutil
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import wandb

from ray_experiments.integrations.wandb.child import ParentConnection
from ray_experiments.integrations.wandb.entries import UNFINISHED, Entry
from ray_experiments.integrations.wandb.internals import (
    PRIVATE_SETTINGS,
    FastTable,
    encode_offline_run,
    find_upload_error,
    is_response_timeout,
)
from ray_experiments.integrations.wandb.sync_state import SyncState

MAX_CONCURRENT_FINISHES = 8  # Finishing a run is mostly waiting for the server.

# Nothing about the machine, the user, their code or their packages is recorded.
SETTINGS: dict[str, Any] = {
    **PRIVATE_SETTINGS,
    "disable_git": True,
    "disable_code": True,
    "save_code": False,
    "label_disable": True,
    "sagemaker_disable": True,
    "host": "",
    "console": "off",
    "silent": True,
    "symlink": False,
    "reinit": "create_new",
    "init_timeout": 86_400,  # `ParentConnection.enforce_timeout` has the real limit.
}


RUNS_PER_PAGE = 200

MAX_ROWS = wandb.Table.MAX_ARTIFACT_ROWS  # W&B reads no more of one table.
LINE_CHART = "wandb/line/v0"


class EntryWriter(ABC):
    """Writes entries to one destination, and records each in `sync_state`.

    Attributes:
        parent: The command that started this process.
        destination: The name under which `sync_state` records this writer's runs.
        project: The W&B project of the runs.
        written_count: The number of runs created or updated.
    """

    def __init__(
        self, parent: ParentConnection, sync_state: SyncState, destination: str, project: str
    ) -> None:
        self.parent, self.sync_state = parent, sync_state
        self.destination, self.project = destination, project
        self.written_count = 0
        self._finishing: deque[tuple[Entry, wandb.Run, Future[None]]] = deque()
        self._pool = ThreadPoolExecutor(MAX_CONCURRENT_FINISHES)

    def is_current(self, key: str, version: str) -> bool:
        """Return whether this version of an entry has been written, and is still there."""
        return self.sync_state.get(self.destination, key) == version and self.has_run(key)

    def write(self, entries: Iterable[Entry]) -> None:
        """Write `entries`, and wait until the finished ones have arrived."""
        for entry in entries:
            self.write_entry(entry)
            self._wait_for_finishing(max_pending=MAX_CONCURRENT_FINISHES)
        self._wait_for_finishing(max_pending=0)

    def close(self) -> None:
        """Stop W&B's service process."""
        with self.parent.enforce_timeout():
            wandb.teardown()

    @abstractmethod
    def has_run(self, key: str) -> bool:
        """Return whether the destination has a run for this key."""

    @abstractmethod
    def write_entry(self, entry: Entry) -> None:
        """Bring the run of `entry` up to date, usually through `start_run` and `finish_run`."""

    def start_run(self, entry: Entry, **options: Any) -> wandb.Run:
        """Start an entry's run. `options` go to `wandb.init`."""
        self.sync_state.put(self.destination, entry.key, UNFINISHED)
        with self.parent.enforce_timeout():
            return wandb.init(
                project=self.project,
                name=entry.name,
                group=entry.group,
                job_type=entry.job_type,
                config=entry.config,
                settings=SETTINGS,
                **options,
            )

    def finish_run(self, entry: Entry, run: wandb.Run) -> None:
        """Log the media and the summary, and finish `run` in a background thread."""
        if entry.has_media:
            run.log(build_media(entry))
        run.summary.update(entry.summary)
        self._finishing.append((entry, run, self._pool.submit(run.finish)))

    def mark_written(self, entry: Entry) -> None:
        self.sync_state.put(self.destination, entry.key, entry.version)
        self.written_count += 1

    def _wait_for_finishing(self, max_pending: int) -> None:
        while len(self._finishing) > max_pending:
            entry, run, finishing = self._finishing.popleft()
            with self.parent.enforce_timeout():
                finishing.result()
            if cause := find_upload_error(run):
                raise RuntimeError(f"W&B refused part of the run {entry.name!r} ({cause})")
            self.mark_written(entry)


class OfflineWriter(EntryWriter):
    """Writes each entry as a directory wandb/offline-run-TIME-KEY, for `wandb sync` to read.

    It takes only finished entries. Each replaces its whole directory.
    """

    def __init__(self, parent: ParentConnection, sync_state: SyncState, project: str) -> None:
        super().__init__(parent, sync_state, "offline", project)
        self._directories = {
            directory.name.split("-")[3]: directory
            for directory in sync_state.directory.glob("offline-run-*-*")
        }

    def has_run(self, key: str) -> bool:
        return key in self._directories

    def write_entry(self, entry: Entry) -> None:
        self.sync_state.put(self.destination, entry.key, UNFINISHED)
        if entry.key in self._directories:
            shutil.rmtree(self._directories.pop(entry.key))
        if entry.has_media:
            self._write_through_client(entry)
        else:
            self._write_file(entry)

    def _write_through_client(self, entry: Entry) -> None:
        run = self.start_run(entry, id=entry.key, dir=self.sync_state.directory.parent)
        directory = self._directories[entry.key] = Path(run.dir).parent
        # Tables wait in this directory for `wandb sync`, and go when the run is replaced.
        os.environ["WANDB_DATA_DIR"] = str(directory)
        self.finish_run(entry, run)

    def _write_file(self, entry: Entry) -> None:
        directory = (
            self.sync_state.directory / f"offline-run-{time.strftime('%Y%m%d_%H%M%S')}-{entry.key}"
        )
        self._directories[entry.key] = directory
        (directory / "files").mkdir(parents=True)
        contents = encode_offline_run(entry, self.project)
        (directory / f"run-{entry.key}.wandb").write_bytes(contents)
        self.mark_written(entry)


class Account(NamedTuple):
    """A client whose key has been accepted, and the user or team to write to."""

    api: wandb.Api
    entity: str


def log_in(parent: ParentConnection, entity: str | None = None) -> Account:
    """Log in with the API key that W&B finds, without prompting."""
    settings = wandb.setup(wandb.Settings(**SETTINGS)).settings
    with parent.enforce_timeout():
        if not wandb.login(prompt=False, verify=False):
            raise RuntimeError("there is no W&B key; run `wandb login` or set WANDB_API_KEY")
        try:
            api = wandb.Api(timeout=max(1, round(parent.timeout / 3)))
        except wandb.errors.AuthenticationError as error:
            if is_response_timeout(error):  # W&B's message blames a busy process.
                message = f"{settings.base_url} cannot be reached, or is limiting requests"
                raise RuntimeError(message) from error
            raise
        entity = entity or api.settings["entity"] or api.default_entity
    if not entity:
        raise RuntimeError("your W&B account has no default entity; set WANDB_ENTITY")
    return Account(api, entity)


@dataclass
class OpenRun:
    """A run that is being written, its row count, and the latest values of its check columns."""

    run: wandb.Run
    row_count: int
    check_values: dict[str, float]


class OnlineWriter(EntryWriter):
    """Writes to a server. An unfinished entry's run stays open, and each write appends rows."""

    def __init__(
        self, parent: ParentConnection, sync_state: SyncState, account: Account, project: str
    ) -> None:
        self.api, self.entity = account
        destination = f"{self.api.settings['base_url']}/{self.entity}/{project}"
        super().__init__(parent, sync_state, destination, project)
        self._open: dict[str, OpenRun] = {}
        self._has_sent_link = False
        with parent.enforce_timeout():
            self._is_new_project = all(
                existing.name != project for existing in self.api.projects(self.entity)
            )
        self._ids = {} if self._is_new_project else self._fetch_run_ids()

    def has_run(self, key: str) -> bool:
        return key in self._ids

    def write_entry(self, entry: Entry) -> None:
        opened = self._open.get(entry.key) or self._open_run(entry)
        if entry.version == UNFINISHED and entry.row_count <= opened.row_count:
            return
        if opened.row_count and not _is_continuation(entry, opened):
            # The trial restarted with different values, and W&B's history cannot be rewritten.
            self._delete(entry.key)
            opened = self._open_run(entry)
        for row in entry.iterate_rows(start=opened.row_count):
            opened.run.log(row)
        opened.row_count = entry.row_count
        opened.check_values = entry.get_latest_check_values(entry.row_count)
        if entry.version != UNFINISHED:
            self.finish_run(entry, self._open.pop(entry.key).run)

    def close(self) -> None:
        """Mark the runs that are still open as failed, and stop W&B's service process."""
        for opened in self._open.values():
            with self.parent.enforce_timeout():
                opened.run.finish(exit_code=1)
        super().close()

    def _fetch_run_ids(self) -> dict[str, str]:
        """Return the id of each of the project's runs, by the entry key that it starts with."""
        ids: dict[str, str] = {}
        runs = iter(self.api.runs(f"{self.entity}/{self.project}", per_page=RUNS_PER_PAGE))
        while True:
            with self.parent.enforce_timeout():  # The timeout applies to each page.
                run = next(runs, None)
            if run is None:
                return ids
            ids[run.id.partition("-")[0]] = run.id

    def _generate_run_id(self, key: str) -> str:
        """Return `key`, with a random suffix if a run with that id may have been deleted.

        W&B refuses a deleted run's id, its client then retries for minutes, and no call tells
        which ids those are.
        """
        if self._is_new_project and not self.sync_state.get(self.destination, key):
            return key
        return f"{key}-{secrets.token_hex(3)}"

    def _open_run(self, entry: Entry) -> OpenRun:
        if entry.key not in self._ids:
            self._ids[entry.key] = self._generate_run_id(entry.key)
        run = self.start_run(entry, id=self._ids[entry.key], entity=self.entity, resume="allow")
        if not self._has_sent_link:
            self.parent.send("notice", f"Logging to {run.project_url}")
            self._has_sent_link = True
        opened = self._open[entry.key] = OpenRun(run, row_count=0, check_values={})
        if run.resumed and entry.history:
            with self.parent.enforce_timeout():
                summary = dict(run.summary)
            opened.row_count = int(summary.get("_step", -1)) + 1  # `run.step` is still 0 here.
            # W&B returns an infinity as a string.
            latest = {name: float(summary[name]) for name in entry.check_columns if name in summary}
            opened.check_values = {
                name: value for name, value in latest.items() if not math.isnan(value)
            }
        return opened

    def _delete(self, key: str) -> None:
        with self.parent.enforce_timeout():
            self._open.pop(key).run.finish(exit_code=1)
            self.api.run(f"{self.entity}/{self.project}/{self._ids.pop(key)}").delete()


def _is_continuation(entry: Entry, opened: OpenRun) -> bool:
    """Return whether the entry's history begins with the rows that the run has."""
    if entry.row_count < opened.row_count:
        return False
    return entry.get_latest_check_values(opened.row_count) == opened.check_values


def build_media(entry: Entry) -> dict[str, Any]:
    """Return the tables, curves and figures of `entry`, as `run.log` takes them."""
    media: dict[str, Any] = {}
    for name, frame in entry.tables.items():
        for key, page in paginate_table(name, frame).items():
            media[key] = FastTable(key, page)
    if entry.curves:
        fields = get_chart_fields(entry.curves.y)
        for key, page in paginate_table("curves", entry.curves.table).items():
            table = FastTable(f"{key}_table", page)  # W&B gives a chart's table this name.
            media[key] = wandb.plot_table(LINE_CHART, table, fields, {"title": key})
    for image in entry.images:
        media[f"figures/{image.name}"] = wandb.Image(str(image.path), caption=image.caption)
    return media


def get_chart_fields(y: str) -> dict[str, str]:
    """Return the fields of a line chart of `y`.

    The column `winner` holds the name of a winning instance, and each name gets its own line.
    """
    return {"x": "step", "y": y, "stroke": "winner"}


def paginate_table(name: str, frame: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Split `frame` into tables of up to `MAX_ROWS` rows, named `name`, `name_2` and so on."""
    pages = {name: frame.iloc[:MAX_ROWS]}
    for number, start in enumerate(range(MAX_ROWS, len(frame), MAX_ROWS), start=2):
        pages[f"{name}_{number}"] = frame.iloc[start : start + MAX_ROWS]
    return pages
