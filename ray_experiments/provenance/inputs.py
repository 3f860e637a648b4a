"""Names and states of the inputs that users' code is observed to read.

| Input's name    | Its state                                                  |
|-----------------|------------------------------------------------------------|
| `config.ini`    | ABSENT, DIRECTORY, or a digest of the file's contents      |
| `/data/x.npy`   | The same, or OUTPUT if runs write it                       |
| `levels/`       | ABSENT, or a digest of the directory's listing             |
| `$NAME`, `$A_*` | ABSENT, or a digest of the variable, or of all that match  |

A relative name starts in the study's directory.
"""

# ruff: noqa: PTH110 - unlike Path's, this `exists` never raises
import ast
import functools
import hashlib
import json
import os
import re
import stat
import time
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from ray_experiments.core.syntax import parse_source, strip_docstrings

type Inputs = dict[str, str]

ABSENT, DIRECTORY, OUTPUT = "absent", "directory", "output"
# File time stamps come from a coarser clock than `time.time_ns`.
FILE_CLOCK_LAG_NS = 10_000_000
MAX_MANIFEST_ENTRIES = 50_000

# rlsweep, Ray or Slurm set these for each run, or they only name the machine or the terminal.
_UNTRACKED_VARIABLE = re.compile(
    r"(RLSWEEP|RAY|TUNE|SLURM|GRPC|SSH|LC|XDG)_.*|PYTHON.*|.*_(THREADS|VISIBLE_DEVICES)"
    r"|XLA_PYTHON_CLIENT_.*|TF_FORCE_GPU_ALLOW_GROWTH|LD_(PRELOAD|LIBRARY_PATH)|MALLOC_CONF"
    r"|PATH|(OLD)?PWD|SHLVL|_|HOME|USER|LOGNAME|HOSTNAME|SHELL|TMPDIR|TERM|DISPLAY|VIRTUAL_ENV"
)


def is_tracked_variable(name: str) -> bool:
    """Return whether an environment variable counts as an input."""
    return not _UNTRACKED_VARIABLE.fullmatch(name)


def set_tracked_variables(variables: Mapping[str, str]) -> None:
    """Make the tracked variables of `os.environ` equal to those in `variables`."""
    for name in filter(is_tracked_variable, os.environ.keys() | variables.keys()):
        if name in variables:
            os.environ[name] = variables[name]
        else:
            del os.environ[name]


def is_file_state(name: str, state: str) -> bool:
    """Return whether an input is a file that exists and that no run writes."""
    is_path = not name.startswith("$") and not name.endswith("/")
    return is_path and state not in (ABSENT, DIRECTORY, OUTPUT)


def compute_state(name: str, directory: str | None, variables: Mapping[str, str]) -> str:
    """Return an input's present state, given the study directory and the variables."""
    if name.startswith("$"):
        return compute_variable_state(name, variables)
    path = os.path.normpath(Path(directory or "", name))
    return compute_listing_state(path) if name.endswith("/") else compute_path_state(path)


def compute_variable_state(name: str, variables: Mapping[str, str]) -> str:
    """Return the state of `$NAME` or `$PREFIX*`. It never reveals a value."""
    pattern = re.compile(re.escape(name[1:]).replace(r"\*", ".*"))
    matches = sorted(
        (key, _hash_json([key, value]))
        for key, value in variables.items()
        if pattern.fullmatch(key) and is_tracked_variable(key)
    )
    return _hash_json(matches)[:16] if matches else ABSENT


def compute_path_state(path: str) -> str:
    """ABSENT, DIRECTORY or a file's digest. A Python file's ignores comments and layout."""
    try:
        status = os.stat(path)  # noqa: PTH116
        if stat.S_ISDIR(status.st_mode):
            return DIRECTORY
        if not stat.S_ISREG(status.st_mode):  # Reading a pipe would take its data from the run.
            return _hash_json(stat.S_IFMT(status.st_mode))
        is_settled = status.st_ctime_ns < time.time_ns() - FILE_CLOCK_LAG_NS
        hash_file = _hash_file_once if is_settled else _hash_file_once.__wrapped__
        return hash_file(path, status.st_size, status.st_ctime_ns)
    except OSError, ValueError:
        return ABSENT


def compute_listing_state(path: str) -> str:
    """ABSENT, or the digest of a directory's listing."""
    try:
        return _hash_json(list_directory(path))
    except OSError:
        return ABSENT


def list_directory(path: str | Path) -> list[str]:
    """Return the sorted names that a run sees in a directory.

    Those of directories end with a slash.
    """
    with os.scandir(path) as entries:
        return sorted(
            entry.name + "/" * entry.is_dir()
            for entry in entries
            if not (entry.is_dir() and is_generated_directory(Path(entry)))
        )


def is_generated_directory(directory: Path) -> bool:
    """Return whether a directory holds results, a virtual environment, a repository or bytecode."""
    if directory.name in (".git", "__pycache__"):
        return True
    holds_results = all(os.path.exists(directory / name) for name in ("study.json", "settings"))
    return holds_results or is_python_environment(directory)


def is_python_environment(directory: Path) -> bool:
    """Return whether a directory is a virtual or conda environment."""
    return any(os.path.exists(directory / name) for name in ("pyvenv.cfg", "conda-meta"))


class Manifest(BaseModel):
    """What a study's directory and environment hold, for a cluster that lacks them.

    Attributes:
        listings: `list_directory` of each directory, by its relative name.
        variables: The state of each variable that is set, by its name with `$`.
    """

    listings: dict[str, list[str]]
    variables: Inputs

    @classmethod
    def from_directory(cls, directory: str) -> Manifest:
        """List `directory` breadth first, up to MAX_MANIFEST_ENTRIES, and its parent."""
        listings, queue, entry_count = {}, deque([".", ".."]), 0
        while queue and entry_count < MAX_MANIFEST_ENTRIES:
            name = queue.popleft()
            with suppress(OSError):
                listings[name] = entries = list_directory(Path(directory, name))
                entry_count += len(entries)
                if name != "..":
                    children = (entry for entry in entries if entry.endswith("/"))
                    queue.extend(os.path.normpath(Path(name, child)) for child in children)
        names = [f"${name}" for name in os.environ if is_tracked_variable(name)]
        variables = {name: compute_variable_state(name, os.environ) for name in names}
        return cls(listings=listings, variables=variables)

    def contradicts(self, name: str, state: str) -> bool:
        """Return whether the machine that made the manifest has another state of this input."""
        if name.startswith("$"):
            return self.variables.get(name, state) != state
        path = Path(name)
        if name.endswith("/") and str(path) in self.listings:
            return state != _hash_json(self.listings[str(path)])
        if state != ABSENT or path.is_absolute():
            return False
        # The nearest listed ancestor tells whether the path may exist.
        for child, parent in zip([path, *path.parents], path.parents, strict=False):
            if (entries := self.listings.get(str(parent))) is not None:
                return child.name in entries or f"{child.name}/" in entries
        return False


def hash_source(name: str, content: bytes) -> str:
    """Return the SHA-256 of a file's contents, or of a Python file's code without comments or
    layout.
    """
    tree = parse_source(name, content)
    if tree is not None:
        content = ast.unparse(strip_docstrings(tree)).encode(errors="backslashreplace")
    return hashlib.sha256(content).hexdigest()


@functools.lru_cache(maxsize=2**16)
def _hash_file_once(path: str, size: int, changed_at: int) -> str:
    """Return a file is hashed once in each process, unless its `size` or `changed_at` changes."""
    with open(path, "rb") as file:  # noqa: PTH123
        if path.endswith(".py"):
            return hash_source(path, file.read())
        return hashlib.file_digest(file, "sha256").hexdigest()


def _hash_json(value: Iterable[object] | int) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
