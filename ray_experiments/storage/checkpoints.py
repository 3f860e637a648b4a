"""The checkpoint file of one run: an uncompressed .npz archive, which is streamed in chunks.

A worker encodes it, and the driver appends the chunks to a file, so neither holds a second copy of
a large array.
"""

import io
import os
import re
import zipfile
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.lib import format as npy_format

from ray_experiments.core.setting import Arrays
from ray_experiments.core.work import RunId
from ray_experiments.storage.filesystem import TEMP_SUFFIX, make_write_error

CHUNK_BYTES = 8 * 2**20
MAX_PRUNED_BYTES = 2**30
SHARE = "share"  # the name of the array with the run's completed fraction
READ_ERRORS = (OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile)


class Checkpoint(NamedTuple):
    """An unfinished run: its completed fraction `share`, and the `state` to resume from."""

    share: float
    state: Mapping[str, np.ndarray]


class CheckpointChunk(NamedTuple):
    """The bytes from `offset` on of the checkpoint file of `run`."""

    run: RunId
    offset: int
    content: bytes
    is_last: bool


def encode_checkpoint(run: RunId, checkpoint: Checkpoint) -> Iterator[CheckpointChunk]:
    """Yield chunks of about `CHUNK_BYTES`. The arrays must not change until the last one."""
    sink, offset = _Sink(), 0
    with zipfile.ZipFile(sink, "w") as archive:
        for name, value in {SHARE: checkpoint.share, **checkpoint.state}.items():
            array = np.asarray(value, order="C")
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                header = npy_format.header_data_from_array_1_0(array)
                npy_format.write_array_header_1_0(member, header)
                content = array.reshape(-1).view(np.uint8).data
                for start in range(0, len(content), CHUNK_BYTES):
                    member.write(content[start : start + CHUNK_BYTES])
                    if sink.size >= CHUNK_BYTES:
                        chunk = CheckpointChunk(run, offset, sink.take_content(), is_last=False)
                        offset += len(chunk.content)
                        yield chunk
    yield CheckpointChunk(run, offset, sink.take_content(), is_last=True)


def load_state(file: BinaryIO) -> Arrays:
    """Return all arrays of a checkpoint's state. Raises one of `READ_ERRORS` if it is damaged."""
    with np.lib.npyio.NpzFile(file) as archive:
        return {name: _unwrap_view(archive[name]) for name in archive if name != SHARE}


def _unwrap_view(array: np.ndarray) -> np.ndarray:
    """Return the owner of a loaded array's memory, in its shape, so that it can grow in place."""
    if not isinstance(array.base, np.ndarray) or not array.flags.c_contiguous:
        return array
    array.base.resize(array.shape, refcheck=False)  # The size is the same, so nothing moves.
    return array.base


class _Sink(io.RawIOBase):
    """An unseekable file that collects what is written to it."""

    def __init__(self) -> None:
        self._pieces: list[bytes] = []
        self.size = 0

    def write(self, content: bytes) -> int:  # type: ignore[override]
        self._pieces.append(content)
        self.size += len(content)
        return len(content)

    def take_content(self) -> bytes:
        pieces, self._pieces, self.size = self._pieces, [], 0
        return b"".join(pieces)


class CheckpointFiles:
    """The subdirectory progress/, with a file for each run that is interrupted or paused."""

    def __init__(self, results_directory: Path) -> None:
        self.directory = results_directory / "progress"

    def get_path(self, run: RunId) -> Path:
        return self.directory / f"{run.file_stem}.npz"

    def list_runs(self) -> list[RunId]:
        runs = []
        for path in self.directory.glob("*.npz"):
            if match := re.fullmatch(r"(-?\d+)_(\d+)(_fresh)?", path.stem):
                runs.append(RunId(int(match[1]), int(match[2]), fresh=bool(match[3])))
        return sorted(runs)

    def find_paths(self, runs: Iterable[RunId]) -> dict[RunId, Path]:
        """Return the path of each of `runs` that has a checkpoint."""
        if not self.directory.exists():  # A batch may have thousands of runs.
            return {}
        return {run: path for run in runs if (path := self.get_path(run)).exists()}

    @contextmanager
    def open(self, run: RunId) -> Iterator[Checkpoint | None]:
        """Yield a checkpoint that reads arrays on access, or None if it is absent or damaged.

        Reading an array whose checksum is wrong ends the `with` block.
        """
        with ExitStack() as stack:
            try:
                file = stack.enter_context(self.get_path(run).open("rb"))
                archive = stack.enter_context(np.lib.npyio.NpzFile(file))
                checkpoint = Checkpoint(float(archive[SHARE]), archive)
            except READ_ERRORS:
                checkpoint = None
            with suppress(zipfile.BadZipFile):
                yield checkpoint

    def read_share(self, run: RunId) -> float | None:
        """Return the run's completed fraction, or None if its checkpoint is absent or damaged."""
        with self.open(run) as checkpoint:
            return checkpoint.share if checkpoint else None

    def write_chunks(self, chunks: Iterable[CheckpointChunk]) -> None:
        """Append each chunk to a temporary file, which replaces the checkpoint after the last.

        Only the chunks of a large file wait for the disk, so that their worker measures its speed.
        If a power failure damages a small file, the checksums show it, and the run starts over.
        """
        for run, offset, content, is_last in chunks:
            path = self.get_path(run)
            temp_path = path.with_name(f".{path.stem}{TEMP_SUFFIX}")
            try:
                self.directory.mkdir(exist_ok=True)
                with temp_path.open("ab" if offset else "wb") as file:
                    file.write(content)
                    if offset or not is_last:
                        file.flush()
                        os.fsync(file.fileno())
                if is_last:
                    temp_path.replace(path)
            except OSError as error:
                raise make_write_error(path, error) from error

    def limit_total_size(self, instances: Container[int]) -> None:
        """Keep the smallest checkpoints of the pruned `instances`, up to `MAX_PRUNED_BYTES`."""
        runs = (run for run in self.list_runs() if run.instance in instances)
        total_bytes = 0
        for size, run in sorted((self.get_path(run).stat().st_size, run) for run in runs):
            total_bytes += size
            if total_bytes > MAX_PRUNED_BYTES:
                self.delete(run)

    def delete(self, run: RunId) -> None:
        self.get_path(run).unlink(missing_ok=True)
