"""Every use of W&B's private interface. Importing this module imports W&B.

Each exists because the public interface is missing, loses data or is many times slower.
tests/integrations/wandb/test_internals.py compares each with W&B's own behavior.
"""

import json
import re
import struct
import tempfile
import time
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import wandb
from pydantic_core import to_json
from wandb.proto.wandb_internal_pb2 import Record  # type: ignore[attr-defined]
from wandb.sdk.data_types.base_types.media import Media

from ray_experiments.integrations.wandb.entries import Entry

# W&B marks these settings as not public. Without them it records the machine, the command line and
# the installed packages, and asks a cloud metadata address where it runs.
PRIVATE_SETTINGS = {
    "x_disable_stats": True,
    "x_disable_meta": True,
    "x_disable_machine_info": True,
    "x_save_requirements": False,
}

_FAILED_UPLOAD = re.compile(r'"level":"ERROR.*(file_stream|upload|log artifact|runfiles)')

# A .wandb file is a LevelDB log of protocol buffers, after a header of W&B's own.
_FILE_HEADER = b":W&B\xe1\xbe\x00"
_OLDEST_READER = "0.70.0"
_BLOCK_BYTES = 32_768
_CHUNK_HEADER = struct.Struct("<IHB")  # checksum, length and type
_CHUNK_TYPES = {(True, True): 1, (True, False): 2, (False, False): 3, (False, True): 4}


def find_upload_error(run: wandb.Run) -> str | None:
    """Return the error of a failed upload of `run`, if any. `run.finish` does not raise it."""
    for line in Path(run.settings.log_internal).read_text(errors="replace").splitlines():
        if _FAILED_UPLOAD.search(line):
            logged = json.loads(line)
            return f"HTTP {logged['status']}" if "status" in logged else logged["msg"]
    return None


def is_response_timeout(error: Exception) -> bool:
    """Return whether the authentication `error` was caused by a response timeout."""
    return "did not respond in time" in str(error)


class FastTable(wandb.Table):
    """Writes the two files that `wandb.Table` would, without visiting every cell in Python.

    `wandb.Table` takes about 30 times the CPU time, which is seconds for a study of thousands of
    instances. It also drops the rows past the 10,000th from the run's own file.

    Args:
        key: The name under which W&B will store it.
        frame: Its contents. NaN and the infinities become empty cells, since JSON has neither.
    """

    def __init__(self, key: str, frame: pd.DataFrame) -> None:
        frame = frame.replace([np.inf, -np.inf], np.nan)
        present = frame.notna().to_numpy()
        cells = frame.to_numpy(object, copy=True)
        cells[~present] = None
        self._key, self._rows = key, cells.tolist()
        # W&B works out the columns' types from a sample: the first value that each one has.
        samples = []
        if len(frame):
            first_rows = present.argmax(axis=0)
            samples.append([cells[row, column] for column, row in enumerate(first_rows)])
        super().__init__(columns=list(frame), data=samples)

    def bind_to_run(self, *args: Any, **kwargs: Any) -> None:
        with tempfile.NamedTemporaryFile(suffix=".table.json", delete=False) as file:
            file.write(to_json({"columns": self.columns, "data": self._rows}))
        self._set_file(file.name, is_tmp=True, extension=".table.json")
        Media.bind_to_run(self, *args, **kwargs)

    def to_json(self, run_or_artifact: Any) -> dict[str, Any]:
        description = super().to_json(run_or_artifact) | {"nrows": len(self._rows)}
        if isinstance(run_or_artifact, wandb.Artifact):
            description["data"] = self._rows
            # An artifact that finds this file in place does not write its own.
            name = self.with_suffix(self._key)
            with run_or_artifact.new_file(name, "xb") as file:
                file.write(to_json(description))
            self._set_artifact_target(run_or_artifact, name)
            _shorten_local_path(run_or_artifact.manifest.entries[name])
        return description


def _shorten_local_path(file: Any) -> None:
    """Make a staged file's path relative. W&B uploads it, which would reveal the user's paths.

    An offline run stages its files outside the working directory, and `wandb sync` needs those
    paths.
    """
    path, working_directory = Path(file.local_path).resolve(), Path.cwd()
    if path.is_relative_to(working_directory):
        file.local_path = str(path.relative_to(working_directory))


def encode_offline_run(entry: Entry, project: str) -> bytes:
    """Return the .wandb file of a finished run without media, as `wandb sync` reads it.

    The public `run.log` takes about 20 times the CPU time for each row. That is minutes for 300
    runs of 2,000 rows, which can be longer than training them, and offline recording is the
    default.
    """
    return _encode_leveldb_log(
        record.SerializeToString() for record in _iterate_records(entry, project)
    )


def _iterate_records(entry: Entry, project: str) -> Iterator[Record]:
    now = time.time()
    version = {"producer": wandb.__version__, "min_consumer": _OLDEST_READER}
    yield Record(header={"version_info": version})
    yield Record(
        run={
            "run_id": entry.key,
            "project": project,
            "display_name": entry.name,
            "run_group": entry.group,
            "job_type": entry.job_type,
            "config": {"update": _to_json_items(entry.config | {"_wandb": {}})},
            "start_time": {"seconds": int(now)},
            "telemetry": {"cli_version": wandb.__version__},
        }
    )
    latest: dict[str, Any] = {}
    for step, row in enumerate(entry.iterate_rows()):
        row |= {"_step": step, "_runtime": 0, "_timestamp": now}
        latest |= row
        yield Record(history={"item": _to_json_items(row), "step": {"num": step}})
    yield Record(summary={"update": _to_json_items(latest | entry.summary)})
    yield Record(exit={"exit_code": 0})


def _to_json_items(values: Mapping[str, Any]) -> list[dict[str, Any]]:
    return [{"key": name, "value_json": to_json(value)} for name, value in values.items()]


def _encode_leveldb_log(records: Iterable[bytes]) -> bytes:
    """Split each record into chunks that do not cross the log's block boundaries."""
    log = bytearray(_FILE_HEADER)
    for rest in records:
        is_first = True
        while rest:
            remaining_capacity = _BLOCK_BYTES - len(log) % _BLOCK_BYTES
            if remaining_capacity < _CHUNK_HEADER.size:
                log += bytes(remaining_capacity)
                continue
            length = remaining_capacity - _CHUNK_HEADER.size
            chunk, rest = rest[:length], rest[length:]
            chunk_type = _CHUNK_TYPES[is_first, not rest]
            checksum = zlib.crc32(bytes([chunk_type]) + chunk)
            log += _CHUNK_HEADER.pack(checksum, len(chunk), chunk_type) + chunk
            is_first = False
    return bytes(log)
