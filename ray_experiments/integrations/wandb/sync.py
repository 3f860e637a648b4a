"""The jobs that write a study's W&B runs while it runs. They run in the subprocess `child`."""

import time
from contextlib import suppress
from pathlib import Path

from ray_experiments.errors import StoreError
from ray_experiments.integrations.wandb.child import ParentConnection
from ray_experiments.integrations.wandb.entries import (
    StudyRecord,
    iterate_across_tasks,
    iterate_algorithms,
    iterate_finished_runs,
    iterate_pruned_runs,
    iterate_unfinished_runs,
)
from ray_experiments.integrations.wandb.sync_state import SyncState, mark_up_to_date
from ray_experiments.integrations.wandb.writers import (
    EntryWriter,
    OfflineWriter,
    OnlineWriter,
    log_in,
)
from ray_experiments.results.results import StudyResults, load_results
from ray_experiments.storage.merging import list_part_names

MIN_POLL_SECONDS = 1.0
# Polling a large study is expensive, so the interval grows with the last poll's CPU time.
POLL_SECONDS_PER_CPU_SECOND = 30
MAX_POLL_SECONDS = 60.0


def sync_offline(parent: ParentConnection, path: str) -> None:
    directory = Path(path)
    sync_state = SyncState(directory)
    record = StudyRecord(load_results(directory), sync_state.identity)
    writer = OfflineWriter(
        parent, sync_state, sync_state.get_default_project(record.results.plan.name)
    )
    _sync_until_finished(parent, record, writer, is_live=False)


def sync_online(parent: ParentConnection, path: str) -> None:
    directory = Path(path)
    sync_state = SyncState(directory)
    record = StudyRecord(load_results(directory), sync_state.identity)
    try:
        account = log_in(parent)
        project = account.api.settings["project"] or sync_state.get_default_project(
            record.results.plan.name
        )
        _sync_until_finished(
            parent, record, OnlineWriter(parent, sync_state, account, project), is_live=True
        )
    except Exception:
        if (
            not parent.finish_requested.is_set()
        ):  # The cause is shown at the end, maybe hours later.
            message = "W&B cannot log live, so the study goes on with its offline record."
            parent.send("notice", message)
        raise


def write_stored_entries(record: StudyRecord, writer: EntryWriter) -> None:
    """Write every stored entry that the destination lacks."""
    writer.write(iterate_finished_runs(record, writer.is_current))
    writer.write(iterate_pruned_runs(record, writer.is_current))
    writer.write(iterate_algorithms(record, writer.is_current))
    writer.write(iterate_across_tasks(record, writer.is_current))


def _sync_until_finished(
    parent: ParentConnection, record: StudyRecord, writer: EntryWriter, is_live: bool
) -> None:
    """Write runs as they are stored, so that little is left to do when the study ends."""
    plan = record.results.plan
    # An algorithm's run is rewritten whole, which is useful only for live logging.
    with_algorithms = is_live and not plan.search and not plan.race
    if not record.by_run and not with_algorithms:
        parent.finish_requested.wait()

    parts_seen: list[str] = []
    while not parent.finish_requested.is_set():
        start_time = time.process_time()
        with suppress(StoreError):  # The study may be merging the file that is being read.
            parts = list_part_names(record.results.folder)
            if parts != parts_seen or plan.search:
                record = _reload_record(record, writer.sync_state)
                writer.write(iterate_finished_runs(record, writer.is_current))
                if with_algorithms:
                    writer.write(iterate_algorithms(record, writer.is_current, only_complete=True))
                parts_seen = parts
            if is_live:
                writer.write(iterate_unfinished_runs(record))
        interval = POLL_SECONDS_PER_CPU_SECOND * (time.process_time() - start_time)
        parent.finish_requested.wait(min(max(interval, MIN_POLL_SECONDS), MAX_POLL_SECONDS))

    record = _reload_record(record, writer.sync_state)
    write_stored_entries(record, writer)
    writer.close()
    # If runs are missing, the next command computes them, and must start its job before they run.
    results = record.results
    stored_count = results.instances["runs"].sum()
    if results.failures.empty and stored_count == results.count_full_length_runs():
        mark_up_to_date(record.results.folder, "online" if is_live else "offline")


def _reload_record(record: StudyRecord, sync_state: SyncState) -> StudyRecord:
    """Return the record of the store's current state. A search extends the plan, so reread it."""
    store, plan = record.results.store, record.results.plan
    store.parts.refresh()
    store.paused.refresh()
    store.failures.refresh()
    return StudyRecord(
        StudyResults(store, store.read_plan() if plan.search else plan), sync_state.identity
    )
