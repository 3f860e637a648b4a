"""Read arrays from NumPy files without unpickling, and build a task from named arrays."""

import math
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from ray_experiments.envs.prediction.model import SUBTASK_ARRAYS
from ray_experiments.envs.prediction.task import Subtask, Task, check_size, validate_numbers
from ray_experiments.errors import InputError, make_unknown_name_error

MAX_VALUES = 2**28  # in one file
_REQUIRED = ("transitions", "start", "behaviour", "features")
_OPTIONAL = ("initial_weights", "shuffle_features", "columns")


def read_array(path: str | Path) -> np.ndarray:
    """Read an .npy file, after checking the size in its header."""
    with _convert_read_errors(".npy"), Path(path).open("rb") as file:
        _check_value_count([_read_shape(file)])
        return np.load(path, allow_pickle=False)


def read_arrays(path: str | Path) -> dict[str, np.ndarray]:
    """Read an .npz file, after checking the sizes in its headers."""
    with _convert_read_errors(".npz"), zipfile.ZipFile(path) as archive:
        shapes = {Path(name).stem: _read_shape(archive.open(name)) for name in archive.namelist()}
        if "transitions" in shapes and "features" in shapes:
            check_size(shapes["transitions"], shapes["features"])
        _check_value_count(list(shapes.values()))
        with np.load(path, allow_pickle=False) as arrays:
            return dict(arrays)


def build_task(arrays: Mapping[str, Any]) -> Task:
    """Invert `Task.arrays`. A subtask array without a number applies to every subtask."""
    task_arrays: dict[str, Any] = {}
    shared_arrays: dict[str, Any] = {}
    numbered_arrays: dict[int, dict[str, Any]] = {}
    defaults: dict[str, float] = {}
    for key, array in arrays.items():
        name, _, number = key.rpartition("_")
        if name in SUBTASK_ARRAYS and number.isdecimal():
            numbered_arrays.setdefault(int(number), {})[name] = array
        elif key in SUBTASK_ARRAYS:
            shared_arrays[key] = array
        elif key.startswith("default_"):
            defaults[key.removeprefix("default_")] = float(validate_numbers(key, array, ()))
        elif key == "behavior":
            task_arrays["behaviour"] = array
        elif key in _REQUIRED + _OPTIONAL:
            task_arrays[key] = array
        else:
            raise make_unknown_name_error("array", key, _REQUIRED + SUBTASK_ARRAYS + _OPTIONAL)

    _require_arrays(task_arrays, _REQUIRED)
    subtasks = []
    for subtask_arrays in [numbered_arrays[number] for number in sorted(numbered_arrays)] or [{}]:
        _require_arrays(shared_arrays | subtask_arrays, ("target", "rewards", "discounts"))
        subtasks.append(Subtask(**shared_arrays | subtask_arrays))
    shuffle = validate_numbers("shuffle_features", task_arrays.pop("shuffle_features", False), ())
    columns = validate_numbers("columns", task_arrays.pop("columns", 0), ())
    return Task(
        **task_arrays,
        subtasks=subtasks,
        shuffle_features=bool(shuffle),
        defaults=defaults,
        columns=int(columns),
    )


def _require_arrays(arrays: Mapping[str, Any], names: tuple[str, ...]) -> None:
    for name in names:
        if name not in arrays:
            raise InputError(f"the array {name!r} is missing")


def _read_shape(file: IO[bytes]) -> tuple[int, ...]:
    """Return the shape in an .npy file's header."""
    if np.lib.format.read_magic(file) == (1, 0):
        shape, _, dtype = np.lib.format.read_array_header_1_0(file)
    else:
        shape, _, dtype = np.lib.format.read_array_header_2_0(file)
    if dtype.kind not in "biuf":
        raise InputError(f"an array holds {dtype} values, where numbers are needed")
    return shape


def _check_value_count(shapes: list[tuple[int, ...]]) -> None:
    count = sum(math.prod(shape) for shape in shapes)
    if count > MAX_VALUES:
        raise InputError(f"{count:,} values are past the limit of {MAX_VALUES:,} in one file")


@contextmanager
def _convert_read_errors(suffix: str) -> Iterator[None]:
    """Convert the errors of a missing or corrupt file to InputError."""
    try:
        yield
    except InputError:
        raise
    except OSError as error:
        raise InputError(error.strerror or str(error)) from None
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"not a complete NumPy {suffix} file ({error})") from None
