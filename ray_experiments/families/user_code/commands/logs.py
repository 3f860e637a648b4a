"""Combines a script's printed rows, TensorBoard scalars and W&B rows into the rows of one run.

A *source* is standard output, W&B or one event directory. A *series* is one tag in one source. It
is named by its tag, followed by the end of its source's path if several sources have that tag.
"""

import ast
import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ray_experiments.errors import InputError
from ray_experiments.families.user_code.commands.event_files import (
    EventFile,
    EventFiles,
    join_sessions,
)
from ray_experiments.families.user_code.commands.wandb_log import WandbLog
from ray_experiments.families.user_code.rows import STEP, Rows, RowValues, check_step_order
from ray_experiments.families.user_code.script_options import WANDB_LOG, ScriptOptions

STDOUT, WANDB = Path("stdout"), Path(WANDB_LOG)
MAX_LINE_BYTES = 2**20

_DECODER = json.JSONDecoder()
ANSI_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_OBJECT_START = re.compile(r"""\{\s*["']""")
_SEGMENT_START = re.compile(r"\n|(?=\r)")  # A segment keeps the carriage return that precedes it.
# Unterminated progress output: a redrawn line, a percentage, an ellipsis, or text without letters.
_PROGRESS_TEXT = re.compile(r"[\r\x08]|\d%|(\.\.\.|…)\s*$|^[\W\d_]*$")
_LABEL_END = re.compile(r"[:=]\s*$")
_CONSTANTS = {"nan": math.nan, "inf": math.inf, "true": True, "false": False, "null": None}
_ARRAY_CONSTRUCTOR = re.compile(r"(\w+\.)?([Aa]rray|tensor|u?int\d+|float\d+)")


class SeriesKey(NamedTuple):
    tag: str
    source: Path

    @property
    def source_parts(self) -> tuple[str, ...]:
        """The source's path, without the tag that torch's `add_scalars` puts in front of it."""
        name = self.source.name.removeprefix(self.tag.replace("/", "_") + "_")
        return (*self.source.parent.parts, name)

    def matches(self, score: str) -> bool:
        """Return whether `score` is the tag, optionally followed by a glob for the end of the
        source.
        """
        if not score.startswith(f"{self.tag}/"):
            return score == self.tag
        patterns = score.removeprefix(f"{self.tag}/").split("/")
        parts = self.source_parts[-len(patterns) :]
        return len(parts) == len(patterns) and all(
            part == pattern or fnmatchcase(part, pattern)
            for part, pattern in zip(parts, patterns, strict=True)
        )


class LogReader:
    """Collects the rows of one run of a script.

    Args:
        directories: Where to search for event files, recursively.
        is_preexisting: Whether the file at a path was there before the run.
    """

    def __init__(
        self,
        score: str,
        directories: Sequence[Path],
        is_preexisting: Callable[[str], bool],
        wandb: WandbLog | None = None,
        options: ScriptOptions | None = None,
    ) -> None:
        self._score, self._wandb, self._options = score, wandb, options or ScriptOptions()
        self._printed = PrintedRows(score.removesuffix(f"/{STDOUT}"), self._options.step_name)
        self._events = EventFiles(score, directories, is_preexisting)

    @property
    def row_count(self) -> int:
        wandb_count = self._wandb.value_count if self._wandb else 0
        return self._printed.rows.count + self._events.scalar_count + wandb_count

    def add_stdout(self, chunk: bytes) -> None:
        if self._options.log != WANDB_LOG:
            self._printed.add(chunk)

    def add_stderr(self, chunk: bytes) -> None:
        """Ignore `chunk`: standard error is for messages."""

    def read_events(self, timeout: float = math.inf) -> None:
        self._events.read_events(timeout)
        if self._wandb:
            self._wandb.read_events(timeout)

    def merge_rows(self) -> Rows:
        """Return the rows so far. They have no score while `score` matches several series."""
        return self._take_snapshot(is_final=False).merge_rows()

    def read_final_rows(self) -> Rows:
        """Return all rows, once the script has exited.

        Raises:
            InputError: The score is ambiguous, restarts, or could be read only in part.
        """
        self._printed.add(b"\n")
        self.read_events()
        if self._wandb:
            self._wandb.finish()
        snapshot = self._take_snapshot(is_final=True)
        snapshot.check_score()
        rows = snapshot.merge_rows()
        if not rows.count:
            raise InputError(
                f"the run logged no rows, so it has no score {self._score!r}. A script must print "
                "one JSON object on each line, write TensorBoard scalars or call wandb.log. For "
                "another format, set `log` or `pattern`"
            )
        return rows

    def _take_snapshot(self, is_final: bool) -> _LogSnapshot:
        files = self._events.files
        return _LogSnapshot(self._score, self._options, self._printed, files, self._wandb, is_final)


class _LogSnapshot:
    """The series that have been read up to now, with their names."""

    def __init__(
        self,
        score: str,
        options: ScriptOptions,
        printed: PrintedRows,
        files: list[EventFile],
        wandb: WandbLog | None,
        is_final: bool,
    ) -> None:
        self._is_final = is_final
        self._score, self._options, self._printed, self._wandb = score, options, printed, wandb
        self._printed_values = printed.rows.get_values()
        self._files = self._exclude_hparams(files)
        self._sessions = _group_sessions(self._files)
        if wandb:
            self._add_wandb_series(wandb.get_series(prefer_summary=options.log == WANDB_LOG))
        keys = [*self._select_printed_keys(), *self._sessions]
        self._names = _assign_series_names(keys)
        self._score_keys = [key for key in keys if key.tag == score] or [
            key for key in keys if key.matches(score)
        ]
        if len(self._score_keys) == 1:
            self._names = {key: name for key, name in self._names.items() if name != score}
            self._names[self._score_keys[0]] = score

    def check_score(self) -> None:
        """Raise an InputError unless the score is one series that was read completely."""
        score = self._score
        if len(self._score_keys) > 1:
            choices = ", ".join(sorted(self._names[key] for key in self._score_keys))
            raise InputError(
                f"the score {score!r} is ambiguous, because {len(self._score_keys)} sources log "
                f"it. Set `score` to one of: {choices}. Use `*` for a part of a directory's name "
                "that differs between runs. Phases of one learning curve must share a directory "
                "(in Stable-Baselines3, `learn(..., reset_num_timesteps=False)`)"
            )
        for file in self._files:
            for tag in self._get_score_tags(file):
                if tag in file.errors:
                    raise InputError(file.errors[tag])
                if file.is_truncated:
                    raise InputError(
                        f"the TensorBoard file {file.path.name} is cut short or damaged, so later "
                        f"values of {score!r} may be missing. Close the writer before the script "
                        "ends"
                    )
        source = self._score_keys[0].source if self._score_keys else None
        if source in (WANDB, None) and self._wandb and self._wandb.error:
            raise InputError(self._wandb.error)
        if source in (STDOUT, None) and self._printed.error:
            raise InputError(self._printed.error)
        if self._options.step is False:
            return
        if source in (STDOUT, None):
            self._printed.rows.check_step_order()
            if source and self._options.step and STEP not in self._printed.rows.names:
                raise InputError(f"the script printed no `step` ({self._options.step!r})")
            return
        if self._options.step and source != WANDB:
            raise InputError(f"{score!r} has TensorBoard's steps, so `step` cannot name a metric")
        for series in self._sessions[self._score_keys[0]]:
            check_step_order(series["step"], score)

    def merge_rows(self) -> Rows:
        rows = Rows()
        printed_names = {key.tag: name for key, name in self._names.items() if key.source == STDOUT}
        printed_names[STEP] = STEP
        rows.extend(_rename_metrics(self._printed_values, printed_names))
        last_printed = self._printed.rows.last.items()
        rows.last = {
            printed_names[tag]: value for tag, value in last_printed if tag in printed_names
        }

        series_by_name = {
            self._names[key]: np.concatenate(sessions)
            for key, sessions in self._sessions.items()
            if key in self._names
        }
        if series_by_name:
            rows.extend(_interleave_series(series_by_name, self._score))
            latest = {name: series[-1] for name, series in series_by_name.items()}
            rows.last |= {name: float(record["value"]) for name, record in latest.items()}
            if self._score in latest or STEP not in rows.last:
                rows.last[STEP] = float(max(record["step"] for record in latest.values()))
        return rows

    def _add_wandb_series(self, series_by_tag: Mapping[str, np.ndarray]) -> None:
        """Add W&B's series, except those that only echo another source.

        With `log: wandb`, they replace TensorBoard's series of the same tag instead.
        """
        if self._options.log == WANDB_LOG:
            self._sessions = {
                key: value for key, value in self._sessions.items() if key.tag not in series_by_tag
            }
        values = self._printed_values
        others = [(key.tag, np.concatenate(x)["value"]) for key, x in self._sessions.items()]
        for index, tag in enumerate(values.names):
            if tag in series_by_tag and self._printed.has_json_score and STEP in values.names:
                others.append((tag, values.numbers[values.metrics == index]))
        echoed = {
            tag
            for tag, numbers in others
            if tag in series_by_tag and self._is_echo(numbers, series_by_tag[tag]["value"])
        }
        for tag, series in series_by_tag.items():
            if tag not in echoed or self._score.endswith(f"/{WANDB}"):
                self._sessions[SeriesKey(tag, WANDB)] = [series]

    def _is_echo(self, first: np.ndarray, second: np.ndarray) -> bool:
        """Compare two series, to single precision. While the script runs, either may lag."""
        count = min(len(first), len(second))
        is_complete = len(first) == len(second) or not self._is_final
        return is_complete and np.allclose(first[:count], second[:count], equal_nan=True)

    def _get_score_tags(self, file: EventFile) -> list[str]:
        return [tag for tag in file.tags if SeriesKey(tag, file.path.parent).matches(self._score)]

    def _exclude_hparams(self, files: list[EventFile]) -> list[EventFile]:
        """Drop the files of `add_hparams`, unless they are the only source of the score."""
        regular_files = [file for file in files if not file.is_hparams_summary]
        if self._printed.has_json_score or any(map(self._get_score_tags, regular_files)):
            return regular_files
        return [file for file in files if not file.is_hparams_summary or self._get_score_tags(file)]

    def _select_printed_keys(self) -> list[SeriesKey]:
        """List the printed metrics, except those that only echo a TensorBoard or W&B series."""
        values, keys = self._printed_values, []
        for index, tag in enumerate(values.names):
            logged = [sessions for key, sessions in self._sessions.items() if key.tag == tag]
            if tag == STEP or (logged and tag == self._score and not self._printed.has_json_score):
                continue
            if len(logged) == 1 and not self._score.endswith(f"/{STDOUT}"):
                printed = values.numbers[values.metrics == index]
                if self._is_echo(printed, np.concatenate(logged[0])["value"]):
                    continue
            keys.append(SeriesKey(tag, STDOUT))
        return keys


def number_score_values(rows: Rows, score: str) -> Rows:
    """Return `rows` with their steps replaced by the number of values of `score` so far."""
    values = rows.get_values()
    if score not in values.names:
        return rows
    counts = np.bincount(values.rows[values.metrics == values.names.index(score)], None, rows.count)
    steps = counts.cumsum().clip(min=1).astype(float)
    kept = _rename_metrics(values, {name: name for name in values.names if name != STEP})
    step_columns = np.arange(rows.count), np.full(rows.count, len(kept.names)), steps
    columns = [np.concatenate(pair) for pair in zip(kept[1:], step_columns, strict=True)]
    order = np.argsort(columns[0], kind="stable")
    numbered = Rows()
    numbered.extend(RowValues([*kept.names, STEP], *(column[order] for column in columns)))
    numbered.last = rows.last | {STEP: float(steps[-1])}
    return numbered


def _group_sessions(files: Sequence[EventFile]) -> dict[SeriesKey, list[np.ndarray]]:
    """Map each TensorBoard series to its scalars, with one array for each writer session."""
    files_by_directory = defaultdict(list)
    for file in files:
        files_by_directory[file.path.parent].append(file)
    sessions = defaultdict(list)
    for directory, directory_files in files_by_directory.items():
        for session in join_sessions(directory_files):
            for tag, series in session.items():
                sessions[SeriesKey(tag, directory)].append(series)
    return dict(sessions)


def _assign_series_names(keys: Collection[SeriesKey]) -> dict[SeriesKey, str]:
    """Name each series by its tag, and the shortest end of its source that makes it unique."""
    sources_by_tag = defaultdict(list)
    for key in keys:
        sources_by_tag[key.tag].append(key.source_parts)
    names = {}
    for key in keys:
        parts, depth = key.source_parts, 0
        conflicts = sources_by_tag[key.tag]
        while len(conflicts) > 1 and depth < len(parts):
            depth += 1
            conflicts = [other for other in conflicts if other[-depth:] == parts[-depth:]]
        names[key] = "/".join((key.tag, *parts[len(parts) - depth :]))
    return names


def _rename_metrics(values: RowValues, new_names: Mapping[str, str]) -> RowValues:
    """Keep only the metrics in `new_names`, under those names."""
    is_kept = np.array([name in new_names for name in values.names], bool)
    new_indices, mask = (is_kept.cumsum() - 1).astype(np.int32), is_kept[values.metrics]
    names = [new_names[name] for name in values.names if name in new_names]
    return RowValues(
        names, values.rows[mask], new_indices[values.metrics[mask]], values.numbers[mask]
    )


def _interleave_series(series_by_name: Mapping[str, np.ndarray], score: str) -> RowValues:
    """Convert TensorBoard series to one row for each scalar, in logging order.

    An event without a step has step 0. So if all steps of the score are 0, it has no steps, and
    neither has any other series whose steps are all 0.
    """
    all_series = list(series_by_name.values())
    lengths = [len(series) for series in all_series]
    is_stepless = score in series_by_name and not series_by_name[score]["step"].any()
    has_steps = [not is_stepless or bool(series["step"].any()) for series in all_series]
    records = np.concatenate(all_series)
    order = np.argsort(records["time"], kind="stable")
    records = records[order]

    # Each row is a pair of (metric, step), of which the step may be masked out.
    metrics = np.full((len(records), 2), len(all_series), np.int32)
    metrics[:, 0] = np.repeat(np.arange(len(all_series)), lengths)[order]
    mask = np.ones(metrics.shape, bool)
    mask[:, 1] = np.repeat(has_steps, lengths)[order]
    numbers = np.column_stack([records["value"], records["step"]])
    names = [*series_by_name, *([STEP] if any(has_steps) else [])]
    return RowValues(names, mask.nonzero()[0], metrics[mask], numbers[mask])


class PrintedRows:
    """An incremental parser of standard output.

    Attributes:
        error: Describes the first line that may hold a value of `score` but cannot be read.
        has_json_score: Whether a line that is exactly one JSON object has mentioned `score`.
    """

    def __init__(self, score: str, step_name: str | None = None) -> None:
        self.rows = Rows(score)
        self.error: str | None = None
        self.has_json_score = False
        self._score, self._step_name = score, step_name
        # A nested score, such as loss/value, is printed under the last part of its name.
        key = re.escape(score.rpartition("/")[2])
        self._score_key = re.compile(rf"""["'/]{key}["']\s*:""")
        self._buffer = b""

    def add(self, chunk: bytes) -> None:
        """Parse the lines that `chunk` completes. A carriage return also ends a line."""
        buffer = self._buffer + chunk
        end = max(buffer.rfind(b"\n") + 1, buffer.rfind(b"\r"))
        complete, self._buffer = buffer[:end], buffer[end:]
        if b"{" in complete:
            for line in _SEGMENT_START.split(complete.decode(errors="replace")):
                if "{" in line:
                    self._parse_line(line)
        if len(self._buffer) > MAX_LINE_BYTES:
            line, self._buffer = self._buffer.decode(errors="replace"), b""
            if _OBJECT_START.match(line.lstrip()) or self._score_key.search(line):
                self._reject_line(line, f"is longer than {MAX_LINE_BYTES:,} bytes")

    def _parse_line(self, line: str) -> None:
        try:
            row = json.loads(line)
        except ValueError, RecursionError:
            self._parse_irregular_line(ANSI_ESCAPE.sub("", line))
        else:
            if isinstance(row, dict):
                self.has_json_score = self.has_json_score or bool(self._score_key.search(line))
                self._add_row(row)

    def _parse_irregular_line(self, line: str) -> None:
        """Parse a line with progress output, several objects, Python syntax or a missing end."""
        start = _OBJECT_START.search(line)
        if start is None:
            return
        prefix, body = line[: start.start()], line[start.start() :].rstrip()
        has_label = not _PROGRESS_TEXT.search(prefix) or _LABEL_END.search(prefix)
        mentions_score = self._score_key.search(body)
        if has_label:
            if mentions_score and self._is_new_json_row(body):
                self._reject_line(line, "has a label, so it may be a row or only a message")
            return
        try:
            rows = _parse_json_objects(body)
        except ValueError, RecursionError:
            if not mentions_score:  # Any other Python dict is a message, such as the arguments.
                if body.startswith('{"') and body.count("{") > body.count("}"):
                    self._reject_line(line, "is truncated")
                return
            if (row := _parse_python_dict(body)) is None:
                self._reject_line(line, "is truncated or malformed")
                return
            rows = [row]
        for row in rows:
            self._add_row(row)

    def _is_new_json_row(self, body: str) -> bool:
        """Return whether `body` is JSON that has the score and does not echo the latest row."""
        rows = Rows(self._score)
        try:
            for row in _parse_json_objects(body):
                rows.add(row)
        except ValueError, RecursionError:
            return False
        return self._score in rows.names and rows.last != self.rows.last

    def _add_row(self, row: dict[Any, Any]) -> None:
        if self._step_name in row:
            row[STEP] = row.pop(self._step_name)
        try:
            self.rows.add(row)
        except InputError as error:
            self.error = self.error or str(error)

    def _reject_line(self, line: str, reason: str) -> None:
        self.error = self.error or (
            f"the script printed a line that may hold {self._score!r}, but it {reason}: "
            f"{line.strip():.200}\nPrint each row with json.dumps on a line of its own, and "
            "print messages to standard error"
        )


def _parse_json_objects(text: str) -> list[dict[str, Any]]:
    """Parse adjacent JSON objects, which concurrent processes can print on one line."""
    objects = []
    while text:
        if not text.startswith("{"):
            raise ValueError("text follows the last object")
        parsed, end = _DECODER.raw_decode(text)
        objects.append(parsed)
        text = text[end:].lstrip()
    return objects


def _parse_python_dict(text: str) -> dict[Any, Any] | None:
    """Parse the `repr` of a dict without executing it. Return None if `text` is not one."""
    try:
        node = ast.parse(text, mode="eval").body
        return _evaluate_node(node) if isinstance(node, ast.Dict) else None
    except SyntaxError, ValueError, TypeError, RecursionError, MemoryError:
        return None


def _evaluate_node(node: ast.expr | None) -> Any:
    """Evaluate literals, `nan`, `inf` and array reprs. Any other expression gives its source."""
    match node:
        case None:
            raise ValueError("a dict with `**` is not a literal")
        case ast.Constant(value):
            return value
        case ast.Name(name) if name in _CONSTANTS:
            return _CONSTANTS[name]
        case ast.UnaryOp(ast.USub(), operand):
            return -_evaluate_node(operand)
        case ast.List(items) | ast.Tuple(items):
            return [_evaluate_node(item) for item in items]
        case ast.Dict(keys, values):
            return dict(zip(map(_evaluate_node, keys), map(_evaluate_node, values), strict=True))
        case ast.Call(function, [data]) if _ARRAY_CONSTRUCTOR.fullmatch(ast.unparse(function)):
            return _evaluate_node(data)
    return ast.unparse(node)
