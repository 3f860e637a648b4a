"""Tracks what a results directory has written to W&B, without importing W&B.

Each `mode`, "offline" or "online", has its own state.
"""

import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from ray_experiments.hashing import compute_digest
from ray_experiments.storage.filesystem import PLAN_FILE
from ray_experiments.storage.merging import list_part_names

DESTINATION_VARIABLES = ("WANDB_BASE_URL", "WANDB_ENTITY", "WANDB_PROJECT")


def hash_values(*parts: Any) -> str:
    """Return a digest of `parts` as JSON. Run ids derive from it, so it must not change."""
    return compute_digest(json.dumps(parts, sort_keys=True))


def slugify(name: str) -> str:
    """Convert `name` to one safe URL path segment."""
    return re.sub(r"[^A-Za-z0-9_]+", "-", name)[:60].strip("-_") or "study"


class SyncState:
    """The file wandb/ledger.jsonl, which records the version of each run at each destination.

    Each line is [destination, key, value], and overrides earlier lines. The file is append-only, so
    a crash loses at most the last line. Losing the file costs time, but causes no data loss and no
    duplicates.

    Attributes:
        directory: The results directory's wandb/.
        identity: Distinguishes results directories whose studies have the same name. It derives
            from the directory's first path, and is kept if the directory is moved.
    """

    def __init__(self, results_directory: Path) -> None:
        self.directory = results_directory / "wandb"
        self._path = self.directory / "ledger.jsonl"
        self._values: dict[tuple[str, str], str] = {}
        if self._path.exists():
            for line in self._path.read_bytes().splitlines():
                with suppress(ValueError, TypeError):  # The line is empty, or was truncated.
                    destination, key, value = json.loads(line)
                    self._values[destination, key] = value
        self.identity = (
            self.get("folder", "identity") or hash_values(str(results_directory.resolve()))[:8]
        )

    def get(self, destination: str, key: str) -> str | None:
        return self._values.get((destination, key))

    def put(self, destination: str, key: str, value: str) -> None:
        self._append("folder", "identity", self.identity)
        self._append(destination, key, value)

    def get_default_project(self, study_name: str) -> str:
        """Return the W&B project that is used unless the user names one."""
        return f"{slugify(study_name)}-{self.identity}"

    def _append(self, destination: str, key: str, value: str) -> None:
        if self.get(destination, key) == value:
            return
        self.directory.mkdir(exist_ok=True)
        with self._path.open("a", encoding="utf-8") as file:
            # The line break comes first, to end a line that was truncated.
            file.write(f"\n{json.dumps([destination, key, value])}")
        self._values[destination, key] = value


def is_up_to_date(directory: Path, mode: str) -> bool:
    """Return whether nothing has changed since `mark_up_to_date`."""
    return SyncState(directory).get("state", mode) == _compute_state_digest(directory, mode)


def mark_up_to_date(directory: Path, mode: str) -> None:
    SyncState(directory).put("state", mode, _compute_state_digest(directory, mode))


def _compute_state_digest(directory: Path, mode: str) -> str:
    """Return a digest of the plan, the names of its immutable parts, and the destination."""
    plan = json.loads((directory / PLAN_FILE).read_bytes()) | {"command": ""}
    if mode == "online":
        destination = [os.environ.get(name) for name in DESTINATION_VARIABLES]
    else:
        destination = [path.name for path in sorted(directory.glob("wandb/offline-run-*"))]
    return hash_values(plan, list_part_names(directory), destination)
