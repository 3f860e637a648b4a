"""Reads scalars from TensorBoard event files while a script writes them."""

import math
import os
import time
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ray_experiments.errors import InputError
from ray_experiments.families.user_code.rows import MAX_VALUES, STEP, parse_number

RECORD_FRAME_BYTES = 16  # Each event is framed by its length and two checksums.
HPARAMS_END_TAG = "_hparams_/session_end_info"
SERIES_DTYPE = np.dtype([("step", float), ("value", float), ("time", float)])


class EventFile:
    """One event file.

    Attributes:
        start_time, end_time: The wall times of its first and latest events.
        purge_step: The lowest step from which its writer discards earlier events.
        errors: For each tag that may be the score, why one of its values cannot be read.
    """

    def __init__(self, path: str, score: str) -> None:
        # TensorBoard is slow to import, and many scripts do not use it.
        from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader
        from tensorboard.compat.proto.event_pb2 import Event

        self.path = Path(path)
        self.start_time, self.end_time, self.purge_step = math.inf, -math.inf, math.inf
        self.errors: dict[str, str] = {}
        self.scalar_count = 0
        self._score = score
        self._records: defaultdict[str, array[float]] = defaultdict(lambda: array("d"))
        self._starts_with_hparams = False
        self._bytes_read = 0
        self._loader, self._parse_event = RawEventFileLoader(path), Event.FromString

    @property
    def tags(self) -> set[str]:
        return self._records.keys() | self.errors.keys()

    @property
    def is_hparams_summary(self) -> bool:
        """Whether `add_hparams` wrote it: a closed session, then one value for each metric.

        Stable-Baselines3 writes such a session too, but into the file with its learning curves.
        """
        return self._starts_with_hparams and self.scalar_count == len(self._records)

    @property
    def is_truncated(self) -> bool:
        """Whether bytes remain unread. TensorBoard's loader stops silently at a corrupt event."""
        return self.path.exists() and self.path.stat().st_size > self._bytes_read

    def get_series(self) -> dict[str, np.ndarray]:
        """Copy each tag's scalars, in logging order, into an array of `SERIES_DTYPE`."""
        return {tag: np.array(records).view(SERIES_DTYPE) for tag, records in self._records.items()}

    def read_events(self) -> Iterator[int]:
        """Read the new events, and yield the number of scalars in each."""
        for record in self._loader.Load():
            self._bytes_read += len(record) + RECORD_FRAME_BYTES
            event, previous_count = self._parse_event(record), self.scalar_count
            if self.start_time == math.inf:
                self.start_time = event.wall_time
            self.end_time = max(self.end_time, event.wall_time)
            if event.session_log.status == event.session_log.START:
                self._purge_scalars(event.step)
            for value in event.summary.value:
                self._add_value(value, event.step)
            yield self.scalar_count - previous_count

    def _purge_scalars(self, purge_step: int) -> None:
        self.purge_step = min(self.purge_step, purge_step)
        for tag, series in self.get_series().items():
            self._records[tag] = array("d", series[series["step"] < purge_step].tobytes())

    def _add_value(self, value: Any, step: int) -> None:
        tag = value.tag
        if tag == HPARAMS_END_TAG and not self.scalar_count:
            self._starts_with_hparams = True
        may_be_score = tag == self._score or self._score.startswith(f"{tag}/")
        try:
            number = _read_scalar(value, may_be_score)
            if number is not None and step < 0:
                raise ValueError("the step should be 0 or more")
        except ValueError as error:
            if may_be_score:
                self.errors.setdefault(tag, f"the TensorBoard tag {tag!r} at step {step}: {error}")
            return
        if number is not None and tag != STEP:
            self._records[tag].extend((step, number, self.end_time))
            self.scalar_count += 1


class EventFiles:
    """Follows the event files under `directories` as they appear and grow.

    Args:
        is_preexisting: Whether the file at a path was there before the run.

    Attributes:
        scalar_count: The number of scalars read so far.
    """

    def __init__(
        self, score: str, directories: Sequence[Path], is_preexisting: Callable[[str], bool]
    ) -> None:
        self.scalar_count = 0
        self._score, self._directories, self._is_preexisting = score, directories, is_preexisting
        self._files: dict[str, EventFile] = {}

    @property
    def files(self) -> list[EventFile]:
        """In order of creation, regardless of when they were read."""
        return sorted(self._files.values(), key=lambda file: (file.start_time, file.path))

    def read_events(self, timeout: float = math.inf) -> None:
        """Read new events for at most `timeout` seconds."""
        deadline = time.monotonic() + timeout
        self._open_new_files()
        for file in self._files.values():
            for scalar_count in file.read_events():
                self.scalar_count += scalar_count
                if 2 * self.scalar_count > MAX_VALUES:  # A scalar's step is a number too.
                    raise InputError(
                        f"the run has logged more than the limit of {MAX_VALUES:,} numbers"
                    )
                if time.monotonic() >= deadline:
                    return

    def _open_new_files(self) -> None:
        for directory in self._directories:
            for parent, _, names in os.walk(directory):
                for path in (f"{parent}/{name}" for name in names if "tfevents" in name):
                    if path not in self._files and not self._is_preexisting(path):
                        self._files[path] = EventFile(path, self._score)


def join_sessions(files: Sequence[EventFile]) -> list[dict[str, np.ndarray]]:
    """Join the `files` of one directory, in order of creation, into each session's series by tag.

    A file continues a session whose last event precedes its own first, and its `purge_step`
    applies to that session. Files that are written concurrently belong to separate sessions.
    """
    sessions: list[list[EventFile]] = []
    for file in files:
        finished = [session for session in sessions if session[-1].end_time <= file.start_time]
        if finished:
            max(finished, key=lambda session: session[-1].end_time).append(file)
        else:
            sessions.append([file])
    return [_concatenate_files(session) for session in sessions]


def _concatenate_files(files: Sequence[EventFile]) -> dict[str, np.ndarray]:
    parts: defaultdict[str, list[np.ndarray]] = defaultdict(list)
    purge_step = math.inf
    for file in reversed(files):
        for tag, series in file.get_series().items():
            if len(retained := series[series["step"] < purge_step]):
                parts[tag].append(retained)
        purge_step = min(purge_step, file.purge_step)
    return {tag: np.concatenate(series[::-1]) for tag, series in parts.items()}


def _read_scalar(value: Any, may_be_score: bool) -> float | None:
    """Read a summary value as a number, or return None if it is another kind of summary.

    TensorFlow 2 writes scalars as tensors without dimensions.

    Raises:
        ValueError: `may_be_score` is true, and the tensor is text or has several elements.
    """
    if value.HasField("simple_value"):
        return value.simple_value
    if not value.HasField("tensor"):
        return None
    if may_be_score:
        if value.metadata.plugin_data.plugin_name not in ("", "scalars", "text"):
            return None
    elif value.tensor.tensor_shape.dim or value.tensor.string_val:
        return None
    from tensorboard.util.tensor_util import make_ndarray

    tensor = make_ndarray(value.tensor)
    try:
        return parse_number(tensor)
    except ValueError:
        raise ValueError(f"should be one number, not {tensor.tolist()!r:.200}") from None
