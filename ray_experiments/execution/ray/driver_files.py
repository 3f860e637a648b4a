"""Reads checkpoints on the driver's disk from a worker, which may be on another machine."""

import io
import os
from collections.abc import Buffer
from pathlib import Path
from typing import BinaryIO

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ray_experiments.execution.trial_runner import Trial
from ray_experiments.storage.checkpoints import CHUNK_BYTES


def open_checkpoint(trial: Trial, path: Path) -> BinaryIO:
    """Open a path of `trial.checkpoints` for reading."""
    if trial.driver_node in (None, ray.get_runtime_context().get_node_id()):
        return path.open("rb")
    return io.BufferedReader(RemoteFile(trial.driver_node, path))


@ray.remote(num_cpus=0)
def _read_chunk(path: Path, index: int) -> tuple[bytes, int]:
    """Return the chunk number `index` of a file, and the file's size."""
    with path.open("rb") as file:
        file.seek(index * CHUNK_BYTES)
        return file.read(CHUNK_BYTES), os.fstat(file.fileno()).st_size


class RemoteFile(io.RawIOBase):
    """A read-only file on the Ray node `node_id`, of which one chunk is in memory at a time."""

    def __init__(self, node_id: str, path: Path) -> None:
        strategy = NodeAffinitySchedulingStrategy(node_id, soft=False)
        self._task, self._path = _read_chunk.options(scheduling_strategy=strategy), path
        self._position = 0
        self._fetch_chunk(0)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError(f"cannot seek to {position} in {self._path}")
        self._position = position
        return position

    def readinto(self, buffer: Buffer) -> int:
        index, start = divmod(self._position, CHUNK_BYTES)
        if index != self._chunk_index:
            self._fetch_chunk(index)
        target = memoryview(buffer)
        content = memoryview(self._chunk)[start : start + len(target)]
        target[: len(content)] = content
        self._position += len(content)
        return len(content)

    def _fetch_chunk(self, index: int) -> None:
        self._chunk, self._size = ray.get(self._task.remote(self._path, index))
        self._chunk_index = index
