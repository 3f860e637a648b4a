"""A private copy of the study's directory, which is filled on demand and reset between runs."""

# ruff: noqa: PTH110, PTH112, PTH113, PTH114, PTH120 - paths are text here, since this is a hot path
import os
import shutil
import stat
from collections.abc import Iterator
from importlib.machinery import all_suffixes
from pathlib import Path

from ray_experiments.provenance import bundle
from ray_experiments.provenance.inputs import is_python_environment, list_directory

_MODULE_SUFFIXES = tuple(all_suffixes())
# Every copied file is dated 2000, so that even an immediate write shows in its time stamp.
_COPY_TIME_NS = 946_684_800 * 10**9

type Signature = tuple[int, ...]


class WorkingCopy:
    """A mirror of the file system under `root`, in which runs work.

    It starts with a bundle's files. Any other path is fetched from its original when a run first
    accesses it, so a run sees the study's directory and cannot change it.

    Args:
        parent: An empty directory to hold the copy.
        study_directory: The original of the working directory. Without one, nothing is fetched.

    Attributes:
        working_directory: The counterpart of `study_directory`.
        output_pattern: A glob for the paths of a run's log, whose originals are never fetched.
    """

    def __init__(self, files: bundle.Bundle, study_directory: str | None, parent: Path) -> None:
        self.root = parent / "copy"
        self.working_directory = bundle.write_copy(files, self.root, study_directory)
        self._prefix, self._backup = str(self.root), parent / "backup"
        self._can_fetch = study_directory is not None and os.path.isdir(study_directory)
        self._bundled = {entry.path for entry in _walk(self.root)} | {self._prefix}
        self._fetched: dict[str, Signature] = {}
        self._baseline: dict[str, Signature] = {}
        self._copied_bytes = 0
        self.output_pattern: str | None = None

    def is_output(self, path: str) -> bool:
        """Return whether a path matches `output_pattern`."""
        return self.output_pattern is not None and Path(path).full_match(self.output_pattern)

    def contains(self, path: str) -> bool:
        """Return whether an absolute path lies in the copy."""
        return path.startswith(f"{self._prefix}/")

    def is_bundled(self, path: str) -> bool:
        """Return whether a path comes from the bundle."""
        return path in self._bundled

    def is_fetched(self, path: str) -> bool:
        """Return whether a path was fetched from its original."""
        return path in self._fetched

    def is_original(self, path: str) -> bool:
        """Return whether a path was there before the run, and so is not the run's own output."""
        return path in self._bundled or path in self._baseline or path in self._fetched

    def get_original(self, path: str) -> str | None:
        """Return the path of which `path` is the copy, or None if this machine has no study
        directory.
        """
        return path.removeprefix(self._prefix) if self._can_fetch else None

    def fetch(self, path: str) -> None:
        """Copy the original of `path` and of its parents, where the copy lacks them.

        A directory starts empty. Past `bundle.MAX_BYTES` in all, files are linked, not copied.
        """
        original = self.get_original(path)
        if original is None or os.path.lexists(path) or os.path.basename(path) == ".git":  # noqa: PTH119
            return
        parent = os.path.dirname(path)
        self.fetch(parent)
        if self.is_output(path):
            return
        if not os.path.isdir(parent) or os.path.lexists(path) or not os.path.exists(original):
            return
        if os.path.isdir(original) and not is_python_environment(Path(original)):
            Path(path).mkdir()
        elif self._should_copy(original):
            shutil.copy(original, path)
            os.utime(path, ns=(_COPY_TIME_NS, _COPY_TIME_NS))
        else:
            Path(path).symlink_to(original)
        self._fetched[path] = _read_signature(path)

    def list_children(self, path: str, modules_only: bool = False) -> list[str]:
        """Return the paths in the copy of the original directory's entries, or of the importable
        ones.
        """
        original = self.get_original(path)
        if original is None or not os.path.isdir(path) or not os.access(original, os.R_OK):
            return []
        names = list_directory(original) if os.path.isdir(original) else []
        if modules_only:
            names = [name for name in names if name.endswith(("/", *_MODULE_SUFFIXES))]
        return [f"{path}/{name.removesuffix('/')}" for name in names]

    def detach(self, path: str, keep_contents: bool) -> None:
        """Replace a link to an original file, before a run writes to `path`."""
        original = self.get_original(path)
        if original and path in self._fetched and os.path.islink(path) and os.path.isfile(path):
            Path(path).unlink()
            if keep_contents:
                shutil.copy(original, path)

    def save_baseline(self) -> None:
        """Make the present contents the ones that `restore` brings back."""
        self._backup.mkdir()
        for entry in _walk(self.root):
            if self._fetched.get(entry.path) != _read_signature(entry.path):
                self._fetched.pop(entry.path, None)
                os.utime(entry, ns=(_COPY_TIME_NS, _COPY_TIME_NS), follow_symlinks=False)
                _copy_entry(Path(entry), self._get_backup(entry.path))
                self._baseline[entry.path] = _read_signature(entry.path)

    def restore(self) -> None:
        """Undo a run's changes. Only what it has changed is copied again."""
        current = {entry.path: _read_signature(entry.path) for entry in _walk(self.root)}
        expected = self._baseline | self._fetched
        if current == expected:
            return
        for path, signature in current.items():
            if expected.get(path) != signature:
                remove_path(Path(path))
        self._fetched = {path: x for path, x in self._fetched.items() if os.path.lexists(path)}
        for path in self._baseline:
            if not os.path.lexists(path):
                _copy_entry(self._get_backup(path), Path(path))
                self._baseline[path] = _read_signature(path)

    def _should_copy(self, original: str) -> bool:
        if not os.path.isfile(original) or not os.access(original, os.R_OK):
            return False
        size = Path(original).stat().st_size
        if self._copied_bytes + size > bundle.MAX_BYTES and not original.endswith(".py"):
            return False
        self._copied_bytes += size
        return True

    def _get_backup(self, path: str) -> Path:
        return Path(f"{self._backup}{path.removeprefix(self._prefix)}")


def remove_path(path: Path) -> None:
    """Remove a file, a link or a whole directory, if it exists."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    elif os.path.lexists(path):
        path.unlink()


def _copy_entry(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir() and not source.is_symlink():
        target.mkdir(exist_ok=True)
    else:
        shutil.copy2(source, target, follow_symlinks=False)


def _read_signature(path: str) -> Signature:
    """Return what changes when a file is written or replaced. Empty for a directory."""
    status = os.lstat(path)
    if stat.S_ISDIR(status.st_mode):
        return ()
    return status.st_mtime_ns, status.st_size, status.st_mode, status.st_ino


def _walk(directory: Path | str) -> Iterator[os.DirEntry[str]]:
    """Return all under a directory, parents first.

    Bytecode is left alone, so that later runs use it.
    """
    with os.scandir(directory) as scanned:
        entries = [entry for entry in scanned if entry.name != "__pycache__"]
    for entry in entries:
        yield entry
        if entry.is_dir(follow_symlinks=False):
            yield from _walk(entry.path)
