"""Names and recognizes results directories, and writes files atomically.

This module imports only the standard library and `errors`.
"""

import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from ray_experiments.errors import StoreError

PLAN_FILE = "study.json"
_KEY_GLOB = "[0-9a-f]" * 16

TEMP_SUFFIX = ".unfinished"


def is_results_directory(path: Path) -> bool:
    """Return whether rlsweep wrote `path`/study.json, even if it or a subdirectory is damaged."""
    if not (path / PLAN_FILE).is_file():
        return False
    if any(path.glob(f"settings/{_KEY_GLOB}.json")) or any(
        path.glob(f"scores/{_KEY_GLOB}.parquet")
    ):
        return True
    with (path / PLAN_FILE).open("rb") as file:
        return file.read(32).startswith(b'{"rlsweep_format"')


def to_directory_name(name: str) -> str:
    """Convert `name` to one safe path component."""
    safe = re.sub(r"[^\w.=+-]+", "_", name).strip("._-")
    return safe.encode()[:200].decode(errors="ignore") or "study"


@contextmanager
def open_atomically(path: Path) -> Iterator[BinaryIO]:
    """Yield a file that replaces `path` if the `with` block ends without an exception."""
    temp_path = path.with_name(f".{uuid.uuid4().hex}{TEMP_SUFFIX}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with temp_path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temp_path.replace(path)
    except OSError as error:
        raise make_write_error(path, error) from error
    finally:
        with suppress(OSError):
            temp_path.unlink()


def copy_file(source: Path, target: Path) -> None:
    with source.open("rb") as original, open_atomically(target) as copy:
        shutil.copyfileobj(original, copy)


def link_or_copy_file(source: Path, target: Path) -> None:
    """Hard-link the immutable file `source` as `target`, or copy it if linking fails."""
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        if not (target.exists() and target.samefile(source)):
            target.hardlink_to(source)
    except OSError:
        copy_file(source, target)


def make_write_error(path: Path, error: OSError) -> StoreError:
    return StoreError(
        f"cannot write {path}: {error.strerror or error}. Earlier results are kept, "
        "and the same command goes on from them"
    )
