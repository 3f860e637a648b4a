"""Finished results: their Parquet schemas, their files, and an index of their scores.

A part is a pair of immutable files: scores/NAME.parquet, which is kept in memory, and
curves/NAME.parquet, which is read on demand.
"""

import functools
import itertools
import json
import logging
import uuid
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.lib.stride_tricks import sliding_window_view

from ray_experiments.core.setting import Arrays
from ray_experiments.core.stored import NameSelector, RunRange
from ray_experiments.core.work import Outcome, RunBatch
from ray_experiments.errors import StoreError
from ray_experiments.storage.filesystem import link_or_copy_file, open_atomically
from ray_experiments.storage.formats import FORMAT, FORMAT_FIELD, check_format

# These identify a run range: consecutive runs of one instance that were computed together.
RUN_RANGE_COLUMNS = [
    pa.field("instance", pa.int64()),
    pa.field("fresh", pa.bool_()),
    pa.field("first_run", pa.int32()),
    pa.field("runs", pa.int32()),
]
RUN_RANGE_NAMES = [column.name for column in RUN_RANGE_COLUMNS]
_FLOAT_LIST = pa.large_list(pa.float64())
# From `Outcome.own_horizon`. Their lists are empty if that is None, and null before format 3.
OWN_HORIZON_NAMES = ("own_auc", "own_final", "end_share")
SCORE_SCHEMA = pa.schema(
    [
        *RUN_RANGE_COLUMNS,
        ("setting", pa.string()),
        ("parameters", pa.string()),
        ("auc", _FLOAT_LIST),
        ("final", _FLOAT_LIST),
        ("seconds", pa.float64()),
        ("versions", pa.string()),
        *((name, _FLOAT_LIST) for name in OWN_HORIZON_NAMES),
        ("metric", pa.string()),
    ],
    {FORMAT_FIELD: str(FORMAT)},
)
CURVE_SCHEMA = pa.schema(
    [*RUN_RANGE_COLUMNS, ("name", pa.string()), ("values", _FLOAT_LIST)],
    {FORMAT_FIELD: str(FORMAT)},
)

MAX_PARTS = 128  # Past this, the smaller half are merged into one.
# A reader decodes only the row groups that it needs. One row may exceed this size.
ROW_GROUP_VALUES = 2**17
MAX_CACHED_BYTES = 500 * 2**20
# In the order in which they are written: a part counts as stored once its scores are there.
SCHEMAS = {"curves": CURVE_SCHEMA, "scores": SCORE_SCHEMA}
# As byte streams, floats are smaller and quicker to write, above all those that were float32.
ENCODINGS = {
    "curves": {"compression": "zstd", "use_byte_stream_split": ["values.list.element"]},
    "scores": {},
}

log = logging.getLogger(__name__)


class FinishedBatch(NamedTuple):
    """A run batch with its outcome and its duration."""

    run_batch: RunBatch
    outcome: Outcome
    seconds: float


def build_score_table(finished: Sequence[FinishedBatch]) -> pa.Table:
    """Return a row for each run batch and instance."""
    rows = []
    for run_batch, outcome, seconds in finished:
        versions = json.dumps(outcome.versions, sort_keys=True)
        own_horizon = outcome.own_horizon
        if own_horizon is None:
            own_horizon = np.empty((len(OWN_HORIZON_NAMES), len(run_batch.instances), 0))
        for row, instance in enumerate(run_batch.instances):
            scores = outcome.auc[row], outcome.final[row]
            identity = run_batch.setting.key, json.dumps(instance.parameters)
            cost = seconds / run_batch.run_count
            run_range = _get_run_range(run_batch, instance.key)
            details = cost, versions, *own_horizon[:, row], outcome.metric
            rows.append((*run_range, *identity, *scores, *details))
    return _build_table(rows, SCORE_SCHEMA)


class _CurveSegment(NamedTuple):
    """Consecutive rows of a curve table: one array of a batch, for the instances `keys`."""

    run_batch: RunBatch
    name: str
    keys: np.ndarray
    values: np.ndarray


def iterate_curve_tables(finished: Sequence[FinishedBatch]) -> Iterator[pa.Table]:
    """Yield a row for each run batch, array and instance, as one table for each row group."""
    segments: list[_CurveSegment] = []
    value_count = 0
    for run_batch, outcome, _ in finished:
        keys = np.array([instance.key for instance in run_batch.instances], np.int64)
        for name, array in outcome.arrays.items():
            rows = array.reshape(len(keys), array.size // len(keys))
            step = max(1, ROW_GROUP_VALUES // max(1, rows.shape[1]))
            for start in range(0, len(keys), step):
                values = rows[start : start + step]
                if segments and value_count + values.size > ROW_GROUP_VALUES:
                    yield _build_curve_table(segments)
                    segments, value_count = [], 0
                segments.append(_CurveSegment(run_batch, name, keys[start : start + step], values))
                value_count += values.size
    if segments:
        yield _build_curve_table(segments)


def _build_curve_table(segments: Sequence[_CurveSegment]) -> pa.Table:
    row_counts, widths = zip(*(segment.values.shape for segment in segments), strict=True)
    run_ranges = [_get_run_range(segment.run_batch, 0)[1:] for segment in segments]
    labels = [*zip(*run_ranges, strict=True), [segment.name for segment in segments]]
    segment_of_row = pa.array(np.arange(len(segments)).repeat(row_counts))
    keys = np.concatenate([segment.keys for segment in segments])
    values = np.concatenate([segment.values.ravel() for segment in segments], dtype=np.float64)
    lists = pa.LargeListArray.from_arrays(np.r_[0, np.repeat(widths, row_counts).cumsum()], values)
    repeated = [pa.array(cells).take(segment_of_row) for cells in labels]
    return pa.table([keys, *repeated, lists], schema=CURVE_SCHEMA)


def list_run_ranges(table: pa.Table) -> list[tuple[int, bool, int, int]]:
    """Return each row's instance, `fresh`, first run and number of runs."""
    return list(zip(*(table[name].to_pylist() for name in RUN_RANGE_NAMES), strict=True))


def _get_run_range(run_batch: RunBatch, key: int) -> tuple[int, bool, int, int]:
    return key, run_batch.fresh, run_batch.runs.start, len(run_batch.runs)


def _build_table(rows: Sequence[tuple], schema: pa.Schema) -> pa.Table:
    if not rows:
        return schema.empty_table()
    columns = [
        _to_list_array(cells) if field.type == _FLOAT_LIST else cells
        for field, cells in zip(schema, zip(*rows, strict=True), strict=True)
    ]
    return pa.table(columns, schema=schema)


def _to_list_array(arrays: Sequence[np.ndarray]) -> pa.Array:
    offsets = np.cumsum([0, *map(len, arrays)])
    return pa.LargeListArray.from_arrays(offsets, np.concatenate(arrays, dtype=np.float64))


class _CurveIndex(NamedTuple):
    """What the rows of one part's curves hold, without their values.

    Attributes:
        labels: Each row's run range.
        array_names, name_codes: The distinct names, and each row's index in them.
        group_ends: The row after the last of each row group.
    """

    labels: pa.Table
    array_names: np.ndarray
    name_codes: np.ndarray
    group_ends: np.ndarray


class Parts:
    """The parts of one results directory.

    Attributes:
        tables: Each readable part's scores, by the part's name.
        damaged: The names of the parts that could not be read.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.tables: dict[str, pa.Table] = {}
        self.damaged: set[str] = set()
        self._curve_indexes: dict[str, _CurveIndex] = {}
        self._curve_cache: dict[tuple[str, int], pa.LargeListArray] = {}  # by part and row group
        self._cached_bytes = 0
        self._joined: tuple[list[str], pa.Table] = ([], SCORE_SCHEMA.empty_table())

    def get_path(self, subdirectory: str, name: str) -> Path:
        return self.directory / subdirectory / f"{name}.parquet"

    def refresh(self) -> None:
        """Load the scores of new parts, skipping damaged ones."""
        while not self._read_new_parts():
            continue  # A concurrent writer merged parts, so list them again.

    def get_score_table(self) -> pa.Table:
        """Return every part's scores, as one table."""
        if self._joined[0] != list(self.tables):
            joined = pa.concat_tables([SCORE_SCHEMA.empty_table(), *self.tables.values()])
            self._joined = (list(self.tables), joined.combine_chunks())
        return self._joined[1]

    def read_run_ranges(
        self, keys: Collection[int], fresh: bool, select_names: NameSelector = list
    ) -> list[RunRange]:
        """Return the read-only arrays of the instances `keys`, grouped by run range."""
        requested_keys = pd.Index(list(keys), dtype="int64").unique()
        arrays_by_range: dict[tuple[int, int, int], Arrays] = defaultdict(dict)
        for name in self._find_part_names(
            _find_rows(self.get_score_table(), requested_keys, fresh)
        ):
            labels, array_names, name_codes, group_ends = self._get_curve_index(name)
            is_selected = np.isin(array_names, list(select_names(array_names.tolist())))
            rows = np.flatnonzero(
                is_selected[name_codes] & _find_rows(labels, requested_keys, fresh)
            )
            columns = ("instance", "first_run", "runs")
            run_ranges = zip(*(labels[x].to_numpy()[rows].tolist() for x in columns), strict=True)
            for run_range, array_name, values in zip(
                run_ranges,
                array_names[name_codes[rows]],
                self._iterate_values(name, rows, group_ends),
                strict=True,
            ):
                arrays_by_range[run_range][array_name] = values
        return [
            RunRange(key, range(first, first + count), arrays)
            for (key, first, count), arrays in arrays_by_range.items()
        ]

    def read_curves(self, name: str) -> Iterator[pa.Table]:
        """Yield the curves of the part `name`, one row group at a time."""
        with self._open_curves(name) as file:
            for group in range(file.num_row_groups):
                yield file.read_row_group(group)

    def add(self, finished: Sequence[FinishedBatch]) -> None:
        self.write(build_score_table(finished), iterate_curve_tables(finished))
        if len(self.tables) > MAX_PARTS:
            self._merge_smaller_half()

    def write(self, scores: pa.Table, curves: Iterable[pa.Table]) -> None:
        """Store these rows as a new part."""
        name = uuid.uuid4().hex[:16]
        for subdirectory, tables in (("curves", curves), ("scores", [scores])):
            with (
                open_atomically(self.get_path(subdirectory, name)) as file,
                pq.ParquetWriter(
                    file,
                    SCHEMAS[subdirectory],
                    use_dictionary=["setting", "versions", "name"],
                    write_statistics=False,
                    write_page_checksum=True,
                    **ENCODINGS[subdirectory],
                ) as writer,
            ):
                for table in tables:
                    writer.write_table(table)
        self.tables[name] = scores

    def import_part(self, source: Parts, name: str) -> None:
        """Link or copy the part `name` from `source`, under the same name."""
        for subdirectory in SCHEMAS:
            link_or_copy_file(
                source.get_path(subdirectory, name), self.get_path(subdirectory, name)
            )
        self.tables[name] = source.tables[name]

    def delete(self, name: str) -> None:
        del self.tables[name]
        for subdirectory in reversed(SCHEMAS):
            self.get_path(subdirectory, name).unlink()

    def quarantine_damaged(self) -> None:
        for name in self.damaged:
            for subdirectory in SCHEMAS:
                path = self.get_path(subdirectory, name)
                with suppress(FileNotFoundError):
                    path.replace(path.with_suffix(".damaged"))
        self.damaged.clear()

    def _find_part_names(self, is_selected: np.ndarray) -> list[str]:
        """Return the names of the parts that hold the selected rows of the score table."""
        names, lengths = list(self.tables), [len(table) for table in self.tables.values()]
        part_of_row = np.arange(len(names)).repeat(lengths)
        return [names[part] for part in np.unique(part_of_row[is_selected])]

    @contextmanager
    def _open_curves(self, name: str) -> Iterator[pq.ParquetFile]:
        path = self.get_path("curves", name)
        try:
            with pq.ParquetFile(path, page_checksum_verification=True) as file:
                yield file
        except (OSError, pa.ArrowException) as error:
            raise StoreError(
                f"{path} cannot be read ({error}). Delete it and run the study to compute it again"
            ) from error

    def _get_curve_index(self, name: str) -> _CurveIndex:
        if name not in self._curve_indexes:
            with self._open_curves(name) as file:
                labels = file.read([*RUN_RANGE_NAMES, "name"], use_threads=False).combine_chunks()
                groups = map(file.metadata.row_group, range(file.num_row_groups))
                group_ends = np.cumsum([group.num_rows for group in groups], dtype=int)
            encoded = labels["name"].combine_chunks().dictionary_encode()
            self._curve_indexes[name] = _CurveIndex(
                labels.select(RUN_RANGE_NAMES),
                encoded.dictionary.to_numpy(zero_copy_only=False),
                encoded.indices.to_numpy(),
                group_ends,
            )
        return self._curve_indexes[name]

    def _iterate_values(
        self, name: str, rows: np.ndarray, group_ends: np.ndarray
    ) -> Iterator[np.ndarray]:
        """Yield the values of a part's ascending `rows`, caching up to `MAX_CACHED_BYTES`."""
        groups, starts = np.unique(group_ends.searchsorted(rows, "right"), return_index=True)
        with ExitStack() as stack:
            open_file = functools.cache(lambda: stack.enter_context(self._open_curves(name)))
            for group, group_rows in zip(groups.tolist(), np.split(rows, starts)[1:], strict=True):
                if (lists := self._curve_cache.get((name, group))) is None:
                    table = open_file().read_row_group(group, ["values"], use_threads=False)
                    lists = table.combine_chunks()["values"].chunk(0)
                    if self._cached_bytes + lists.nbytes <= MAX_CACHED_BYTES:
                        self._curve_cache[name, group] = lists
                        self._cached_bytes += lists.nbytes
                if len(group_rows) < len(lists):  # A view would keep the other rows in memory.
                    lists = lists.take(group_rows - (group_ends[group] - len(lists)))
                values = lists.values.to_numpy()
                for start, end in itertools.pairwise(lists.offsets.to_numpy().tolist()):
                    yield values[start:end]

    def _read_new_parts(self) -> bool:
        """Read the new parts' scores. Return False if a part was deleted before it was read."""
        names = {path.stem for path in self.directory.glob("scores/[!.]*.parquet")} - self.damaged
        self.tables = {name: table for name, table in self.tables.items() if name in names}
        for name in sorted(names - self.tables.keys()):
            path = self.get_path("curves", name)
            try:
                check_format(int(pq.read_schema(path).metadata[FORMAT_FIELD.encode()]), path)
                path = self.get_path("scores", name)
                self.tables[name] = _read_scores(path)
            except OSError, pa.ArrowException, KeyError, TypeError:
                if not self.get_path("scores", name).exists():
                    return False
                self.damaged.add(name)
                log.warning("%s is damaged. Running the study computes its part again.", path)
        return True

    def _merge_smaller_half(self) -> None:
        by_size = sorted(self.tables, key=lambda name: self.get_path("curves", name).stat().st_size)
        names = by_size[: MAX_PARTS // 2 + 1]
        scores = pa.concat_tables(self.tables[name] for name in names).combine_chunks()
        self.write(scores, (table for name in names for table in self.read_curves(name)))
        for name in names:
            self.delete(name)


def _find_rows(table: pa.Table, keys: pd.Index, fresh: bool) -> np.ndarray:
    is_requested = keys.get_indexer(table["instance"].to_numpy()) >= 0
    return is_requested & (table["fresh"].to_numpy() == fresh)


def _read_scores(path: Path) -> pa.Table:
    with pq.ParquetFile(path, page_checksum_verification=True) as file:
        table = file.read(use_threads=False)
    for name in ("seconds", "versions", *OWN_HORIZON_NAMES, "metric"):  # Older formats lack these.
        if name not in table.column_names:
            table = table.append_column(name, pa.nulls(len(table)))
    return table.cast(SCORE_SCHEMA)


class ScoreIndex:
    """A table of scores, sorted by instance. Each row is a run range.

    `columns` names the list columns to look up. Rows in which they are empty or null are skipped.
    """

    def __init__(self, table: pa.Table, columns: Sequence[str] = ("auc", "final")) -> None:
        self.table = table
        has_values = pc.greater(pc.list_value_length(table[columns[0]]), 0)
        table = table.select([*RUN_RANGE_NAMES, *columns]).filter(has_values)
        instances, lengths = table["instance"].to_numpy(), table["runs"].to_numpy()
        order = np.argsort(instances, kind="stable")
        self._instances, self._lengths = instances[order], lengths[order]
        self._fresh = table["fresh"].to_numpy()[order]
        self._first_runs = table["first_run"].to_numpy()[order]
        # The offset of each run range in the flattened value arrays
        self._starts = (lengths.cumsum() - lengths)[order]
        self._values = [table[name].combine_chunks().flatten().to_numpy() for name in columns]

    def get_scores(self, keys: Sequence[int] | pd.Index, runs: int, fresh: bool) -> np.ndarray:
        """Return the values as (columns, instances, runs), with NaN for what is not stored."""
        requested_keys = np.asarray(keys, np.int64)
        first, last = (
            self._instances.searchsorted(requested_keys, side) for side in ("left", "right")
        )
        ranges = _concatenate_ranges(first, last - first)
        rows = np.arange(len(requested_keys)).repeat(last - first)

        first_runs = self._first_runs[ranges]
        counts = np.clip(runs - first_runs, 0, self._lengths[ranges])
        counts[self._fresh[ranges] != fresh] = 0
        starts = self._starts[ranges]

        # Run ranges of equal length are copied together. Window n starts at offset n.
        scores = np.full((len(self._values), len(requested_keys) * runs), np.nan)
        offsets = rows * runs + first_runs
        for count in np.unique(counts[counts > 0]).tolist():
            has_count = counts == count
            for flat, values in zip(scores, self._values, strict=True):
                copied = sliding_window_view(values, count)[starts[has_count]]
                sliding_window_view(flat, count, writeable=True)[offsets[has_count]] = copied
        return scores.reshape(len(self._values), len(requested_keys), runs)


def _concatenate_ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Concatenate ranges: starts [10, 20] and lengths [2, 3] give [10, 11, 20, 21, 22]."""
    begins_at = lengths.cumsum() - lengths
    return np.arange(lengths.sum()) + (starts - begins_at).repeat(lengths)
