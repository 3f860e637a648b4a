"""Reads a script's rows from a table that it writes, or from its text by regular expressions."""

import csv
import io
import math
import os
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ray_experiments.errors import InputError, make_unknown_name_error, prefix_input_errors
from ray_experiments.families.user_code.commands.logs import ANSI_ESCAPE
from ray_experiments.families.user_code.rows import STEP, Rows
from ray_experiments.families.user_code.script_options import ScriptOptions

MAX_LOG_BYTES = 2**28
# A log is parsed from its start each time, because Stable-Baselines3 rewrites its table to add a
# column. So while the script runs, parsing is limited to this fraction of the time.
MAX_PARSE_FRACTION = 0.05
DELIMITERS = (",", "\t", ";")
MAX_HEADER_LINE = 100
# The first of these columns is the step. They are compared in lower case.
STEP_COLUMNS = (STEP, "time/total_timesteps", "totalenvinteracts", "global_step")
MISSING_VALUES = ("", "none", "null", "na", "n/a")

_MONITOR_COLUMNS = ["r", "l", "t"]
_VECTOR_MONITOR_NAME = re.compile(r"\d+\.monitor\.csv")
_GROUPED_INTEGER = re.compile(r"[1-9]\d{0,2}(,\d{3})+")
_NUMBER_CONTINUATION = re.compile(r"[eE][+-]?\d|[.,]?\d")

type NumberedRows = Iterable[tuple[int, dict[str, Any]]]


class TextLogReader:
    """Collects the rows of one run of a script that has `log` or `pattern`.

    Args:
        path_pattern: A glob for the whole path of the log file. None reads the script's output.
        directories: Where to search for that file, recursively.
    """

    def __init__(
        self,
        score: str,
        options: ScriptOptions,
        path_pattern: str | None,
        directories: Sequence[Path],
    ) -> None:
        self._score, self._options = score, options
        self._path_pattern, self._directories = path_pattern, directories
        self._streams = {"standard output": bytearray(), "standard error": bytearray()}
        self._rows = Rows()
        self._next_parse_time = 0.0

    @property
    def row_count(self) -> int:
        return self._rows.count

    def add_stdout(self, chunk: bytes) -> None:
        self._add_output("standard output", chunk)

    def add_stderr(self, chunk: bytes) -> None:
        self._add_output("standard error", chunk)

    def read_events(self, timeout: float) -> None:
        """Parse the log again. With a finite `timeout`, do so only if enough time has passed."""
        start = time.monotonic()
        if start < self._next_parse_time and timeout < math.inf:
            return
        # The script may be in the middle of a write. `read_final_rows` reports errors.
        with suppress(InputError, OSError):
            self._rows = self._parse_log(is_complete=False)
        self._next_parse_time = start + (time.monotonic() - start) / MAX_PARSE_FRACTION

    def merge_rows(self) -> Rows:
        return self._rows

    def read_final_rows(self) -> Rows:
        """Return all rows, once the script has exited. Raise an InputError for any fault."""
        rows = self._parse_log(is_complete=True)
        if self._score not in rows.names:
            source = self._options.log or "the script's output"
            if self._options.patterns:
                raise InputError(f"`pattern` matched no value of {self._score!r} in {source}")
            raise InputError(f"{source} has no value of {self._score!r}")
        if self._options.step is not False:
            rows.check_step_order()
        return rows

    def _add_output(self, stream: str, chunk: bytes) -> None:
        if self._path_pattern is None:
            self._streams[stream] += chunk
            _check_size(stream, len(self._streams[stream]))

    def _parse_log(self, is_complete: bool) -> Rows:
        contents: dict[str, bytes | bytearray] = dict(self._streams)
        if self._path_pattern is not None:
            contents = {path.name: path.read_bytes() for path in self._find_files()}
        parsed = {}
        for name, content in contents.items():
            text = content.decode("utf-8-sig", errors="replace")
            text = text.replace("\r\n", "\n").replace("\r", "\n")
            if not is_complete:
                text = text[: text.rfind("\n") + 1]
            with prefix_input_errors(name):
                parsed[name] = self._parse_text(text, file_count=len(contents))
        if self._path_pattern is None:
            return self._select_stream(*parsed.values())
        return _merge_by_step(list(parsed.values()), self._score)

    def _parse_text(self, text: str, file_count: int) -> Rows:
        step_name = self._options.step_name
        if self._options.patterns:
            step_name = step_name or STEP
            numbered_rows = _match_patterns(ANSI_ESCAPE.sub("", text), self._options.patterns)
            numbered_rows = _carry_steps(list(numbered_rows), step_name, self._score)
        else:
            numbered_rows, step_name = _read_table(text, self._score, step_name, file_count)
        rows = Rows(self._score)
        for line_number, cells in numbered_rows:
            if step_name in cells:
                cells[STEP] = cells.pop(step_name)
                if _GROUPED_INTEGER.fullmatch(str(cells[STEP])):
                    cells[STEP] = cells[STEP].replace(",", "")
            row = {name: _parse_cell(cell) for name, cell in cells.items()}
            try:
                if row.get(STEP, 0) is None and row.get(self._score) is not None:
                    raise InputError(f"{self._score!r} has a value, but {step_name!r} has none")
                rows.add(row)
            except InputError as error:
                raise InputError(f"line {line_number}: {error}") from None
        return rows

    def _select_stream(self, stdout: Rows, stderr: Rows) -> Rows:
        """Return the rows of the stream that has the score. Both may have it if they are equal."""
        if self._score not in stderr.names:
            return stdout
        is_echo = stdout.get_values().numbers.tobytes() == stderr.get_values().numbers.tobytes()
        if self._score in stdout.names and not is_echo:
            raise InputError(
                f"`pattern` matches different values of {self._score!r} in standard output and "
                "in standard error. Make it match only one of them"
            )
        return stderr

    def _find_files(self) -> list[Path]:
        """Return the log file, or the Monitor files of one vector environment."""
        assert self._path_pattern is not None
        paths = list_files(self._directories)
        matches = [path for path in paths if path.full_match(self._path_pattern)]
        if not matches:
            suffix = Path(self._path_pattern).suffix
            similar = sorted({path.name for path in paths if path.suffix == suffix})
            raise InputError(
                f"the script wrote no file that matches `log` ({self._options.log})"
                + (f". Its directories hold {', '.join(similar[:10])}" if similar else "")
            )
        is_one_environment = len({path.parent for path in matches}) == 1 and all(
            _VECTOR_MONITOR_NAME.fullmatch(path.name) for path in matches
        )
        if len(matches) > 1 and not is_one_environment:
            parent = os.path.commonpath(matches)
            names = ", ".join(str(path.relative_to(parent)) for path in matches[:10])
            raise InputError(f"`log` ({self._options.log}) matches several files: {names}")
        _check_size(matches[0].name, sum(path.stat().st_size for path in matches))
        return matches


def list_files(directories: Sequence[Path]) -> list[Path]:
    """Return the files under `directories`, sorted."""
    walks = (entry for directory in directories for entry in directory.walk())
    return sorted(parent / name for parent, _, names in walks for name in names)


def _check_size(name: str, byte_count: int) -> None:
    if byte_count > MAX_LOG_BYTES:
        raise InputError(f"{name} is larger than the limit of {MAX_LOG_BYTES // 2**20} MB")


def _parse_cell(cell: str | float) -> float | str | None:
    """Return a number, None for a missing value, or else the text."""
    try:
        return float(cell)
    except ValueError:
        return None if str(cell).strip().lower() in MISSING_VALUES else cell


def _merge_by_step(parts: list[Rows], score: str) -> Rows:
    if len(parts) == 1:
        return parts[0]
    rows: dict[tuple[int, int], dict[str, float]] = {}
    for part_index, part in enumerate(parts):
        names, *columns = part.get_values()
        for index, metric, number in zip(*(column.tolist() for column in columns), strict=True):
            rows.setdefault((part_index, index), {})[names[metric]] = number
    merged = Rows(score)
    for row in sorted(rows.values(), key=lambda row: row.get(STEP, math.inf)):
        merged.add(row)
    return merged


def _match_patterns(text: str, patterns: Sequence[str]) -> NumberedRows:
    """Yield the named groups of each match, in the order of the text."""
    matches = (match for pattern in patterns for match in re.finditer(pattern, text, re.MULTILINE))
    line_number, position = 1, 0
    for match in sorted(matches, key=re.Match.start):
        line_number += text.count("\n", position, match.start())
        position = match.start()
        groups = {name: value for name, value in match.groupdict().items() if value is not None}
        for name, value in groups.items():
            end = match.end(name)
            if (
                end == match.end()
                and value[-1:].isdigit()
                and _NUMBER_CONTINUATION.match(text, end)
            ):
                number = text[match.start(name) : end + 30].split()[0]
                raise InputError(
                    f"line {line_number}: the group {name!r} matches only {value!r} of "
                    f"{number!r}. Write (?P<{name}>\\S+)"
                )
        yield line_number, {name: value.strip().rstrip(",;.") for name, value in groups.items()}


def _carry_steps(
    rows: list[tuple[int, dict[str, Any]]], step_name: str, score: str
) -> NumberedRows:
    """Give each match without a step the preceding step."""
    step, has_steps = None, any(step_name in groups for _, groups in rows)
    for line_number, groups in rows:
        step = groups.get(step_name, step)
        if step is None and has_steps and score in groups:
            raise InputError(
                f"line {line_number}: {score!r} precedes the first step. If each step follows its "
                "score, match both with one pattern, which may span lines"
            )
        yield line_number, groups if step is None else groups | {step_name: step}


def _read_table(
    text: str, score: str, step_name: str | None, file_count: int
) -> tuple[NumberedRows, str | None]:
    """Return a table's rows, and the name of its column of steps if it has one.

    A Monitor file has episode lengths instead of steps. Each of `file_count` such files is one
    environment of a vector environment, which steps them all at once.
    """
    if not text.strip():
        return [], None
    header_index, delimiter, names = _find_header(text, score)
    is_monitor = names[:3] == _MONITOR_COLUMNS
    rows = _iterate_table_rows(text, header_index, delimiter, names)
    if step_name is not None and step_name not in names:
        raise InputError(f"`step`: {make_unknown_name_error('column', step_name, names)}")
    columns = {name.lower(): name for name in names}
    step_name = step_name or next((columns[key] for key in STEP_COLUMNS if key in columns), None)
    for name in filter(None, (score, step_name)):
        if names.count(name) > 1:
            raise InputError(f"line {header_index + 1}: several columns are named {name!r}")
    if is_monitor:
        rows = _add_monitor_steps(rows, file_count)
    return rows, step_name


def _find_header(text: str, score: str) -> tuple[int, str, list[str]]:
    """Return the index, delimiter and column names of the first line with a column `score`."""
    candidates = []
    for index, line in enumerate(text.split("\n", MAX_HEADER_LINE)[:MAX_HEADER_LINE]):
        if line.startswith("#{"):  # A Monitor file's metadata.
            continue
        splits = {key: _split_line(line.removeprefix("#"), key) for key in DELIMITERS}
        delimiter = max(DELIMITERS, key=lambda key: len(splits[key]))
        names = splits[delimiter]
        if score in names or (score == "return" and names[:3] == _MONITOR_COLUMNS):
            return index, delimiter, names
        candidates.append(names)
    longest = max(candidates, key=len, default=[])
    error = make_unknown_name_error("column", score, longest)
    raise InputError(f"{error} Set `score` to a column, or give `pattern` if this is not a table")


def _split_line(line: str, delimiter: str) -> list[str]:
    reader = csv.reader(
        [line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True
    )
    return [name.strip() for name in next(reader)]


def _iterate_table_rows(
    text: str, header_index: int, delimiter: str, names: list[str]
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield the rows below the header. Empty lines, comments and repeated headers are skipped."""
    body = io.StringIO("".join(text.split("\n", header_index + 1)[header_index + 1 :]))
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True, strict=True)
    min_length = max(index + 1 for index, name in enumerate(names) if name)
    try:
        for cells in reader:
            if not "".join(cells).strip() or cells[0].startswith("#") or cells == names:
                continue
            line_number = header_index + 1 + reader.line_num
            if len(cells) < min_length or any(cells[len(names) :]):
                raise InputError(
                    f"line {line_number} has {len(cells)} values, but the header has "
                    f"{len(names)}: {delimiter.join(cells):.200}"
                )
            yield line_number, {name: x for name, x in zip(names, cells, strict=False) if name}
    except csv.Error as error:
        raise InputError(f"line {header_index + 1 + reader.line_num}: {error}") from None


def _add_monitor_steps(
    rows: NumberedRows, environment_count: int
) -> Iterator[tuple[int, dict[str, Any]]]:
    step = 0.0
    for line_number, cells in rows:
        length = _parse_cell(cells["l"])
        if not isinstance(length, float):
            raise InputError(f"line {line_number}: `l` should be a number, not {cells['l']!r}")
        step += length * environment_count
        yield line_number, {"return": cells["r"], STEP: step} | cells
