"""Copies results between stores, and between settings. It only adds, so nothing is lost."""

import itertools
import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from ray_experiments.core.setting import Instance, Setting
from ray_experiments.core.work import RunId
from ray_experiments.errors import StoreError
from ray_experiments.storage.filesystem import copy_file, link_or_copy_file
from ray_experiments.storage.parts import Parts, list_run_ranges
from ray_experiments.storage.store import Store


def merge_stores(
    source: Store,
    target: Store,
    settings: Collection[str] | None = None,
    skip_parts: Collection[str] = (),
) -> None:
    """Copy the results that `target` lacks from `source`, in which a study may be running.

    Args:
        settings: The keys of the settings whose results, including paused runs, to copy. By
            default all are copied, with their data, and the checkpoints and output of all runs.
        skip_parts: The names of parts that need not be looked at.
    """
    if settings is None:
        for subdirectory in ("data", "sources", "settings", "history"):
            for path in source.directory.glob(f"{subdirectory}/[!.]*"):
                _copy_if_missing(path, target.directory / path.relative_to(source.directory))
    source.paused.refresh()
    for stop_step in source.list_stop_steps():
        while not _copy_parts(source, target, stop_step, settings, skip_parts):
            continue  # A concurrent writer merged parts, so list them again.
    source.failures.refresh()
    target.failures.refresh()
    target.failures.add(
        failure for failure in source.failures if settings is None or failure.setting in settings
    )
    if settings is None:
        keys = {run.instance for run in source.checkpoints.list_runs()}
    else:
        keys = _list_paused_keys(source, settings)
    _copy_checkpoints(source, target, {key: key for key in keys})
    if settings is None:
        _copy_logs(source.directory, target.directory)


def copy_setting_runs(store: Store, old: Setting, new: Setting) -> int:
    """Store the runs of `old` under the keys of `new` too. Return how many were complete."""
    counts, new_keys = {}, dict[int, int]()
    for stop_step in store.list_stop_steps():
        counts[stop_step] = _copy_setting_parts(store, stop_step, old, new, new_keys)
    paused_keys = _list_paused_keys(store, [old.key])
    _copy_checkpoints(store, store, {key: new_keys[key] for key in paused_keys})
    # A search that is replayed needs these to propose the same instances.
    store.failures.add(
        [
            failure.model_copy(
                update={
                    "setting": new.key,
                    "instance": Instance.from_parameters(new, failure.parameters).key,
                }
            )
            for failure in store.failures
            if failure.setting == old.key
        ]
    )
    return counts[None]


def _copy_setting_parts(
    store: Store, stop_step: int | None, old: Setting, new: Setting, new_keys: dict[int, int]
) -> int:
    """Copy the rows of one `stop_step`, add their keys to `new_keys`, and count the runs copied."""
    stored, count = _RunSet(store.get_parts(stop_step)), 0
    for name, scores in list(store.get_parts(stop_step).tables.items()):
        old_scores = scores.filter(scores["setting"].to_numpy() == old.key)
        parameters = map(json.loads, old_scores["parameters"].to_pylist())
        pairs = zip(old_scores["instance"].to_pylist(), parameters, strict=True)
        new_parameters = {}
        for key, values in pairs:
            revisions = old.find_stored_revisions(Instance(key, values))
            new_parameters[key] = _replace_defaults(values, old, new)
            new_keys[key] = Instance.from_parameters(
                new.as_superseded(revisions), new_parameters[key]
            ).key
        texts = [json.dumps(new_parameters[key]) for key in old_scores["instance"].to_pylist()]
        column_index = old_scores.column_names.index("parameters")
        old_scores = old_scores.set_column(column_index, "parameters", pa.array(texts, pa.string()))
        missing = old_scores.filter(stored.add(_replace_keys(old_scores, new_keys)))
        if len(missing):
            copy_rows(store, store, stop_step, name, missing, new_keys, new.key)
            count += int(missing["runs"].to_numpy().sum())
    return count


def _list_paused_keys(store: Store, settings: Collection[str]) -> set[int]:
    keys: set[int] = set()
    for parts in store.paused.parts.values():
        keys.update(_select_settings(parts.get_score_table(), settings)["instance"].to_pylist())
    return keys


def _select_settings(scores: pa.Table, settings: Collection[str]) -> pa.Table:
    return scores.filter(np.isin(scores["setting"].to_numpy(), list(settings)))


def _replace_defaults(parameters: dict[str, Any], old: Setting, new: Setting) -> dict[str, Any]:
    """Return a stored instance's parameters, as the edited code names them.

    A new parameter has its default. One that is gone is dropped if it had its default.
    """
    removed = old.defaults.keys() - new.defaults.keys()
    kept = {
        name: value
        for name, value in parameters.items()
        if name not in removed or value != old.defaults[name]
    }
    added = {name: value for name, value in new.defaults.items() if name not in old.defaults}
    return added | kept  # A parameter that was inactive stays absent.


def list_part_names(directory: Path) -> list[str]:
    paths = (directory.glob(f"{prefix}scores/[!.]*.parquet") for prefix in ("", "paused/*/"))
    return sorted(path.stem for path in itertools.chain(*paths))


class _RunSet:
    """The runs in some parts. Part names do not identify runs, since merging changes them."""

    def __init__(self, parts: Parts) -> None:
        self._runs: dict[tuple[int, bool], int] = {}  # Bit n stands for run n.
        self.add(parts.get_score_table())

    def add(self, scores: pa.Table) -> np.ndarray:
        """Add the rows of `scores`, and return whether each held a run that was not in the set."""
        is_new = []
        for key, fresh, first_run, runs in list_run_ranges(scores):
            bits = (2**runs - 1) << first_run
            known = self._runs.get((key, fresh), 0)
            is_new.append(bits & ~known != 0)
            self._runs[key, fresh] = known | bits
        return np.array(is_new, bool)


def _copy_parts(
    source: Store,
    target: Store,
    stop_step: int | None,
    settings: Collection[str] | None,
    skip_parts: Collection[str],
) -> bool:
    """Copy the runs that `target` lacks. Return False if a part was deleted during the copy."""
    source_parts, target_parts = source.get_parts(stop_step), target.get_parts(stop_step)
    source_parts.refresh()
    target_parts.refresh()
    for key in source.inputs.list_settings():  # A run is never stored without these.
        if settings is None or key in settings:
            record = source.inputs.read(key)
            target.inputs.add(key, record.digests, record.local)
    target.inputs.save()
    stored = _RunSet(target_parts)
    for name, scores in source_parts.tables.items():
        if name in skip_parts or name in target_parts.tables:
            continue
        requested = scores if settings is None else _select_settings(scores, settings)
        missing = requested.filter(stored.add(requested))
        try:
            if len(missing) == len(scores):
                _copy_archives(source, target, scores, {})
                target_parts.import_part(source_parts, name)
            elif len(missing):
                copy_rows(source, target, stop_step, name, missing, {})
        except FileNotFoundError, StoreError:
            if source_parts.get_path("scores", name).exists():
                raise
            return False
    target_parts.refresh()
    return True


def copy_rows(
    source: Store,
    target: Store,
    stop_step: int | None,
    part: str,
    scores: pa.Table,
    new_keys: Mapping[int, int],
    new_setting: str | None = None,
) -> None:
    """Write some of a part's scores, with their curves and files, as a new part of `target`."""
    _copy_archives(source, target, scores, new_keys)
    run_ranges = set(list_run_ranges(scores))
    curves = (
        _replace_keys(
            table.filter([run_range in run_ranges for run_range in list_run_ranges(table)]),
            new_keys,
        )
        for table in source.get_parts(stop_step).read_curves(part)
        if len(table)
    )
    if new_setting:
        column_index = scores.column_names.index("setting")
        scores = scores.set_column(column_index, "setting", pa.array([new_setting] * len(scores)))
    target.get_parts(stop_step).write(_replace_keys(scores, new_keys), curves)


def _replace_keys(table: pa.Table, new_keys: Mapping[int, int]) -> pa.Table:
    keys = [new_keys.get(key, key) for key in table["instance"].to_pylist()]
    return table.set_column(0, "instance", pa.array(keys, pa.int64()))


def _copy_archives(
    source: Store, target: Store, scores: pa.Table, new_keys: Mapping[int, int]
) -> None:
    if not (source.directory / "files").is_dir():
        return
    for key, fresh, run, _ in list_run_ranges(scores):
        path = source.run_files.get_archive_path(RunId(key, run, fresh))
        if path.exists():
            link_or_copy_file(
                path, target.run_files.get_archive_path(RunId(new_keys.get(key, key), run, fresh))
            )


def _copy_checkpoints(source: Store, target: Store, new_keys: Mapping[int, int]) -> None:
    """Copy the checkpoints of the instances in `new_keys`, except those that `target` is past."""
    for run in source.checkpoints.list_runs():
        if run.instance not in new_keys or (share := source.checkpoints.read_share(run)) is None:
            continue
        new_run = run._replace(instance=new_keys[run.instance])
        if share >= (target.checkpoints.read_share(new_run) or 0):
            with suppress(FileNotFoundError):  # The run has just finished.
                link_or_copy_file(
                    source.checkpoints.get_path(run), target.checkpoints.get_path(new_run)
                )
    for run in target.checkpoints.list_runs():
        auc = target.get_scores([run.instance], run.run + 1, run.fresh)[0, 0, run.run]
        if not np.isnan(auc):
            target.checkpoints.delete(run)


def _copy_logs(source: Path, target: Path) -> None:
    """Copy logs. They are append-only, so the longer of two is kept."""
    for path in source.glob("logs/[!.]*.log"):
        copy = target / path.relative_to(source)
        if not copy.exists() or copy.stat().st_size < path.stat().st_size:
            copy_file(path, copy)


def _copy_if_missing(path: Path, copy: Path) -> None:
    if not copy.exists():
        copy_file(path, copy)
