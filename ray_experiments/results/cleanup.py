"""Finds what a results directory can do without, by category, and deletes it on request.

Each step of a deletion leaves a valid store. A part is rewritten before its original is deleted.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ray_experiments.core.setting import Instance, Setting
from ray_experiments.errors import StoreError
from ray_experiments.results.results import StudyResults
from ray_experiments.storage.filesystem import open_atomically
from ray_experiments.storage.merging import copy_rows
from ray_experiments.storage.parts import SCHEMAS, list_run_ranges
from ray_experiments.storage.store import Store

STALE, OTHER_STUDIES, LOGS, FILES, CHECKPOINTS = (
    "stale", "other-studies", "logs", "files", "checkpoints",
)  # fmt: skip
CATEGORY_DESCRIPTIONS = {
    STALE: "results of earlier versions of the study's code or input files",
    OTHER_STUDIES: "other results that are not part of the study, which --all shows",
    LOGS: "what runs printed",
    FILES: "files that the study's non-winners wrote",
    CHECKPOINTS: "checkpoints of pruned runs, which would start over if promoted",
}


@dataclass
class Deletion:
    """What one category holds.

    Attributes:
        keys: The instances whose results and failures it holds.
        algorithms: Those instances' algorithms.
        run_count: Their complete runs.
        paths: Its whole files, in the order of deletion.
        row_bytes: The estimated size of its rows in parts.
    """

    keys: set[int] = field(default_factory=set)
    algorithms: set[str] = field(default_factory=set)
    run_count: int = 0
    paths: list[Path] = field(default_factory=list)
    row_bytes: float = 0

    @property
    def is_empty(self) -> bool:
        return not self.keys and not self.paths

    def measure_bytes(self) -> tuple[int, int]:
        """Return the bytes that it frees, and those of files that keep another hard link."""
        stats = [path.stat() for path in self.paths]
        link_counts = Counter(stat.st_ino for stat in stats)
        freed_bytes, shared_bytes = round(self.row_bytes), 0
        for stat in {stat.st_ino: stat for stat in stats}.values():
            if link_counts[stat.st_ino] < stat.st_nlink:
                shared_bytes += stat.st_size
            else:
                freed_bytes += stat.st_size
        return freed_bytes, shared_bytes


def find_deletions(results: StudyResults) -> dict[str, Deletion]:
    """Return each category's contents. FILES and CHECKPOINTS are empty until the study is complete.

    Settings, history and input records are in no category: they are small, and keys depend on them.
    """
    store, directory = results.store, results.folder
    deletions = {category: Deletion() for category in CATEGORY_DESCRIPTIONS}
    categories = _classify_instances(results, deletions)
    _measure_rows(store, deletions)
    deletions[LOGS].paths = sorted(directory.glob("logs/run_*.log"))

    winner_keys = set(results.keys_to_rerun) if results.is_complete else results.planned.keys()
    pruned_keys = results.stop_steps if results.is_complete else {}
    for pattern, category, is_deletable in [
        ("files/*.zip", FILES, lambda key: key not in winner_keys),
        ("progress/*.npz", CHECKPOINTS, lambda key: key in pruned_keys),
    ]:
        for key, path in _list_run_files(directory, pattern):
            if key not in results.planned:
                deletions[categories.get(key, OTHER_STUDIES)].paths.append(path)
            elif is_deletable(key):
                deletions[category].paths.append(path)

    for (
        stop_step
    ) in store.list_stop_steps():  # A kill may leave a part's curves without its scores.
        parts = store.get_parts(stop_step)
        for path in parts.directory.glob("curves/[!.]*.parquet"):
            if not parts.get_path("scores", path.stem).exists():
                deletions[STALE].paths.append(path)
    return deletions


def apply_deletion(store: Store, deletion: Deletion) -> None:
    """Delete one category from a locked store. After a kill, it holds what remains of it."""
    data_paths = [path for path in deletion.paths if path.parent.name == "data"]
    for path in deletion.paths:
        if path.parent.name != "data":
            path.unlink(missing_ok=True)
    if deletion.keys:
        _delete_failures(store, deletion.keys)  # Without its score, a retried run counts as failed.
        for stop_step in store.list_stop_steps():
            _delete_rows(store, stop_step, deletion.keys)
    for path in data_paths:  # Only now does no result need them.
        path.unlink(missing_ok=True)


def _classify_instances(results: StudyResults, deletions: dict[str, Deletion]) -> dict[int, str]:
    """Add the stored instances outside the study to `deletions`, with the data that only they use.

    Return the category of each.
    """
    store, columns = results.store, ("instance", "setting", "parameters")
    scores = store.join_score_tables()
    scores = scores.filter(~np.isin(scores["instance"].to_numpy(), list(results.planned)))
    stored = {
        key: (setting_key, json.loads(parameters))
        for key, setting_key, parameters in zip(
            *(scores[name].to_pylist() for name in columns), strict=True
        )
    }
    for failure in store.failures:
        if failure.instance not in results.planned:
            stored[failure.instance] = failure.setting, failure.parameters

    settings, setting_keys = dict[str, Setting](), {key for key, _ in stored.values()}
    for setting_key in setting_keys:
        with suppress(StoreError):
            settings[setting_key] = store.read_setting(setting_key)
    stale_settings = {
        key
        for key, setting in settings.items()
        if key not in results.settings
        if any(current.is_version_of(setting) for current in results.settings.values())
    }
    categories, data_users = {}, defaultdict[str | None, set[str]](set)
    for key, (setting_key, parameters) in stored.items():
        current = results.settings.get(setting_key)
        is_superseded = current and Instance.from_parameters(current, parameters).key != key
        category = STALE if is_superseded or setting_key in stale_settings else OTHER_STUDIES
        categories[key] = category
        deletions[category].keys.add(key)
        if setting := settings.get(setting_key):
            deletions[category].algorithms.add(setting.algorithm)
            data_users[setting.data].add(category)

    if len(settings) == len(setting_keys):  # Otherwise a damaged setting may name any data file.
        current_data = {setting.data for setting in results.settings.values()}
        for path in sorted(results.folder.glob("data/[!.]*.npz")):
            users = data_users[path.stem] or {STALE}
            if path.stem not in current_data and len(users) == 1:
                deletions[next(iter(users))].paths.append(path)
    return categories


def _measure_rows(store: Store, deletions: dict[str, Deletion]) -> None:
    for deletion in (deletions[STALE], deletions[OTHER_STUDIES]):
        keys = np.fromiter(deletion.keys, np.int64)
        for stop_step in store.list_stop_steps():
            parts = store.get_parts(stop_step)
            for name, scores in parts.tables.items():
                is_deleted = np.isin(scores["instance"].to_numpy(), keys)
                if is_deleted.any():
                    size = sum(parts.get_path(kind, name).stat().st_size for kind in SCHEMAS)
                    deletion.row_bytes += size * is_deleted.mean()
                if stop_step is None:
                    deletion.run_count += int(scores["runs"].to_numpy()[is_deleted].sum())


def _list_run_files(directory: Path, pattern: str) -> Iterator[tuple[int, Path]]:
    """Yield each file that is named after a run, with the key of its instance."""
    for path in sorted(directory.glob(pattern)):
        if match := re.fullmatch(r"(-?\d+)_\d+(_fresh)?", path.stem):
            yield int(match[1]), path


def _delete_failures(store: Store, keys: Collection[int]) -> None:
    for path in store.directory.glob("failures/[!.]*.json"):
        try:
            record = json.loads(path.read_bytes())
            kept = [failure for failure in record["failures"] if failure["instance"] not in keys]
        except ValueError, KeyError, TypeError:  # The store has warned that it is damaged.
            continue
        if not kept:
            path.unlink()
        elif len(kept) < len(record["failures"]):
            with open_atomically(path) as file:
                file.write(json.dumps(record | {"failures": kept}).encode())


def _delete_rows(store: Store, stop_step: int | None, keys: set[int]) -> None:
    parts = store.get_parts(stop_step)
    affected = {
        name: scores
        for name, scores in parts.tables.items()
        if not keys.isdisjoint(scores["instance"].to_pylist())
    }
    # An interrupted deletion may have rewritten some rows already.
    safe_ranges = {
        run_range
        for name in parts.tables.keys() - affected.keys()
        for run_range in list_run_ranges(parts.tables[name])
    }
    for name, scores in affected.items():
        run_ranges = list_run_ranges(scores)
        kept = scores.filter(
            [item[0] not in keys and item not in safe_ranges for item in run_ranges]
        )
        if len(kept):
            copy_rows(store, store, stop_step, name, kept, {})
        parts.delete(name)
