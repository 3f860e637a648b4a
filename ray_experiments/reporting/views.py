"""The views in a results directory: its figures, report.html, values.csv and watch.gif.

An index lists each file that rlsweep wrote, with a digest of its contents and a digest of the
results that it shows. A view is removed once the results change. Only a file that still has its
listed contents is ever replaced or removed, so the user's files are safe.
"""

import hashlib
import itertools
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from filelock import FileLock
from pydantic import BaseModel

from ray_experiments.hashing import compute_digest
from ray_experiments.results.results import StudyResults
from ray_experiments.storage.filesystem import make_write_error, open_atomically

INDEX_FILE = ".views.json"

LOCK_FILE = ".views.lock"
# The fields of a plan that views show, apart from its instances.
_DISPLAYED_PLAN_FIELDS = {
    *("name", "description", "runs", "select", "search", "race", "normalize"),
    *("sub_sample", "versions"),
}


class WrittenFile(BaseModel):
    """A file that rlsweep wrote.

    Attributes:
        digest: Of its contents.
        stamp: The digest of the results that it shows. None means that it is never out of date.
    """

    digest: str
    stamp: str | None


class ListedFigure(BaseModel):
    """One figure of a set. `stem` is the path of its files in the directory, without a suffix."""

    name: str
    caption: str
    stem: str
    part: int | None


class FigureSet(BaseModel):
    """All the figures, at one size, of the results whose digest is `stamp`."""

    stamp: str
    figures: list[ListedFigure]
    version: int = 0


class ViewIndex(BaseModel):
    """`files` are by their paths in the directory, and `figure_sets` by the subdirectory they are
    in.
    """

    files: dict[str, WrittenFile] = {}
    figure_sets: dict[str, FigureSet] = {}


class ViewDirectory:
    """Writes and removes rlsweep's own files in `directory`."""

    def __init__(self, directory: Path) -> None:
        self.directory, self.index = directory, ViewIndex()
        with suppress(OSError, ValueError):  # Without its index, every file counts as the user's.
            self.index = ViewIndex.model_validate_json((directory / INDEX_FILE).read_bytes())

    def write(self, stem: str, contents: Mapping[str, bytes], results_digest: str | None) -> str:
        """Write a file for each suffix in `contents`, and return the stem that was used.

        If the user has a file of such a name, the stem gets "-2", or the next free number.
        """
        numbered = (f"{stem}-{number}" for number in itertools.count(2))
        stem = next(
            candidate
            for candidate in itertools.chain([stem], numbered)
            if not any(self._is_user_file(candidate + suffix) for suffix in contents)
        )
        # The index is saved between removing and writing, so a kill leaves no file unlisted.
        for suffix, content in contents.items():
            (self.directory / (stem + suffix)).unlink(missing_ok=True)
            self.add_to_index(stem + suffix, content, results_digest)
        self.save_index()
        for suffix, content in contents.items():
            with open_atomically(self.directory / (stem + suffix)) as file:
                file.write(content)
        return stem

    def add_to_index(self, name: str, content: bytes, results_digest: str | None) -> None:
        """List the file `name`, with `content`, as written by rlsweep."""
        self.index.files[name] = WrittenFile(digest=compute_digest(content), stamp=results_digest)

    def is_managed(self, name: str) -> bool:
        """Return whether the file `name` exists, unchanged since rlsweep wrote it."""
        path, written = self.directory / name, self.index.files.get(name)
        if written is None or not path.is_file():
            return False
        is_inside = not Path(name).is_absolute() and ".." not in Path(name).parts
        return is_inside and compute_digest(path.read_bytes()) == written.digest

    def remove_stale_files(self, results_digest: str) -> None:
        """Remove the files that show results with a digest other than `results_digest`."""
        for name, written in list(self.index.files.items()):
            if written.stamp not in (results_digest, None):
                if self.is_managed(name):
                    self._remove_file(name)
                del self.index.files[name]
        sets = self.index.figure_sets.items()
        self.index.figure_sets = {
            name: figure_set for name, figure_set in sets if figure_set.stamp == results_digest
        }

    def save_index(self) -> None:
        with open_atomically(self.directory / INDEX_FILE) as file:
            file.write(self.index.model_dump_json().encode())

    def _is_user_file(self, name: str) -> bool:
        return os.path.lexists(self.directory / name) and not self.is_managed(name)

    def _remove_file(self, name: str) -> None:
        """Remove a file, and the subdirectories that this leaves empty."""
        (self.directory / name).unlink()
        with suppress(OSError):
            for parent in Path(name).parents[:-1]:
                (self.directory / parent).rmdir()


class SavedFigure(NamedTuple):
    """A figure on disk.

    Attributes:
        name: Such as "learning-curves", or "TASK/learning-curves" in a study of several tasks.
        path: Of the PNG. The PDF lies beside it.
        part: Its task's index in `StudyResults.split()`, or None if it shows all tasks.
    """

    name: str
    caption: str
    path: Path
    part: int | None = 0


def compute_results_digest(results: StudyResults) -> str:
    """Return a digest that changes with anything that views show.

    An instance's key covers all the inputs of its runs, so their number stands for their results.
    Only a retry of a failed run and `horizon` change a score without adding a run.
    """
    plan = results.plan
    hashed = hashlib.sha256(
        ascii([plan.model_dump(include=_DISPLAYED_PLAN_FIELDS), plan.tasks]).encode()
    )
    hashed.update(np.fromiter(results.planned, np.int64).tobytes())
    for runs in (results.instances["runs"], results.winners["fresh_runs"]):
        hashed.update(runs.index.to_numpy().tobytes() + runs.to_numpy().tobytes())
    hashed.update(results.failures.index.to_numpy().tobytes())
    for key, setting in results.settings.items():
        if setting.measure.horizon:
            hashed.update(f"{key}={setting.measure.horizon}".encode())
    return hashed.hexdigest()[:16]


@contextmanager
def open_views(results: StudyResults) -> Iterator[ViewDirectory]:
    """Lock and yield the views of `results.folder`, after removing the stale ones."""
    try:
        with FileLock(results.folder / LOCK_FILE):
            views = ViewDirectory(results.folder)
            if views.index.files and results.is_last_study:
                views.remove_stale_files(compute_results_digest(results))
                views.save_index()
            yield views
    except OSError as error:
        raise make_write_error(results.folder, error) from error


def remove_stale_views(results: StudyResults) -> None:
    """Remove the views that show anything other than `results`."""
    with open_views(results):
        pass


def write_view(results: StudyResults, name: str, content: bytes) -> Path:
    """Write a file such as report.html in the results directory, until its results change.

    Returns its path, which has a number added if the user has a file of that name.
    """
    stem, suffix = Path(name).stem, Path(name).suffix
    with open_views(results) as views:
        stem = views.write(stem, {suffix: content}, compute_results_digest(results))
    return results.folder / (stem + suffix)
