"""A user's files as arrays that can be hashed, stored, sent to workers and unpacked there.

A bundle holds bytes under these names. Those that it has no use for are absent.

    sizes           JSON: each file's name, relative to the working directory, and its length
    contents        the files, one after another
    import_folders  JSON: other directories of the copy in which modules are found
    outside         JSON: the state of each input that is not packed (see `inputs`)

One from `link_to_originals` also has `original_folders`, and is never stored.
"""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from ray_experiments.errors import InputError
from ray_experiments.provenance.importing import make_absolute
from ray_experiments.provenance.inputs import Inputs, compute_path_state, is_file_state

Bundle = dict[str, np.ndarray]

MAX_BYTES = 200 * 2**20
MAX_FILES = 10_000
MAX_LEVELS_UP = 30


def pack(
    files: Mapping[str, Path], import_directories: Iterable[str] = (), outside: Inputs | None = None
) -> Bundle:
    """Return the bundle of some files.

    Args:
        files: Each file, by its name in the copy. A name may start with `..`.
        import_directories: Directories of the copy to import from, besides the working directory.
        outside: The inputs that are not packed, such as files that stay where they are.
    """
    if sum(path.stat().st_size for path in files.values()) > MAX_BYTES:
        raise InputError(f"files: past the limit of {MAX_BYTES // 2**20} MB")
    contents = {name: path.read_bytes() for name, path in files.items()}
    return _to_arrays(contents, import_directories, outside or {})


def merge(first: Bundle, second: Bundle) -> Bundle:
    """Return one bundle with the files of both, for code that must work in one directory."""
    contents = read_files(first)
    for name, content in read_files(second).items():
        if contents.setdefault(name, content) != content:
            raise InputError(f"the study needs two different files that are both called {name}")
    directories = {
        *_read_table(first, "import_folders", []),
        *_read_table(second, "import_folders", []),
    }
    return _to_arrays(contents, directories, get_outside_states(first) | get_outside_states(second))


def link_to_originals(bundle: Bundle, directory: Path, contents: dict[str, bytes]) -> Bundle:
    """Return a bundle whose modules are imported from the study's `directory`, for a debugger.

    `contents` replaces the files of the same names. The copy is searched last.
    """
    names = [".", *_read_table(bundle, "import_folders", [])]
    originals = [str(make_absolute(directory / name)) for name in names]
    linked = _to_arrays(read_files(bundle) | contents, names[1:], {})
    return linked | {"original_folders": np.frombuffer(json.dumps(originals).encode(), np.uint8)}


def _to_arrays(
    contents: dict[str, bytes], import_directories: Iterable[str], outside: dict[str, str]
) -> Bundle:
    contents = dict(sorted(contents.items()))
    tables = {
        "sizes": {name: len(content) for name, content in contents.items()},
        "import_folders": sorted(import_directories),
        "outside": dict(sorted(outside.items())),
    }
    parts = {name: json.dumps(table).encode() for name, table in tables.items() if table}
    if contents:
        parts["contents"] = b"".join(contents.values())
    return {name: np.frombuffer(part, np.uint8) for name, part in parts.items()}


def read_files(bundle: Bundle) -> dict[str, bytes]:
    """Return each file's content, by its name relative to the working directory."""
    files, start = {}, 0
    for name, size in _read_table(bundle, "sizes", {}).items():
        files[name] = bundle["contents"][start : start + size].tobytes()
        start += size
    return files


def get_outside_states(bundle: Bundle) -> dict[str, str]:
    """Return the state of each input that is not packed, by its name."""
    return _read_table(bundle, "outside", {})


def import_directories(bundle: Bundle, working_directory: Path) -> list[Path]:
    """Return where the modules of a copy are found."""
    originals = _read_table(bundle, "original_folders", [])
    names = [*originals, ".", *_read_table(bundle, "import_folders", [])]
    return [make_absolute(working_directory / name) for name in names]


def write_copy(bundle: Bundle, root: Path, study_directory: str | None = None) -> Path:
    """Write the files under `root`, and return the working directory.

    That has the path of `study_directory` below `root`. Without one, it lies just deep enough
    to make room for names that start with `..`.
    """
    files, root = read_files(bundle), root.resolve()
    levels_up = max((PurePosixPath(name).parts.count("..") for name in files), default=0)
    parts = Path(study_directory or "/").parts[1:]
    padding = ["_"] * (min(levels_up, MAX_LEVELS_UP) - len(parts))
    working_directory = root.joinpath(*padding, *parts)
    working_directory.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        path = make_absolute(working_directory / name)
        if not path.is_relative_to(root):
            raise InputError(f"a stored file's name, {name!r}, leads out of its directory")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        if content.startswith((b"#!", b"\x7fELF")):
            path.chmod(0o755)  # A bundle keeps no permissions.
    return working_directory


def check_outside_files(bundle: Bundle) -> None:
    """Refuse to go on if a file that is not in the copy has changed since it was packed."""
    for name, digest in get_outside_states(bundle).items():
        if not name.startswith("/") or not is_file_state(name, digest):
            continue
        if not Path(name).is_file():
            raise InputError(
                f"the code reads {name}, which this machine lacks. "
                "Read it by a relative path, and it is sent along"
            )
        if compute_path_state(name) != digest:
            raise InputError(f"{name} has changed since the study was started")


def _read_table(bundle: Bundle, name: str, default: Any) -> Any:
    return json.loads(bundle[name].tobytes()) if name in bundle else default
