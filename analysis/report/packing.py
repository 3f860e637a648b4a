"""Compact encoding of a task's instances and curves, which `unpack.js` decodes."""

import base64
import functools
import json
import math
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from ray_experiments.analysis.formatting import (
    format_percent,
    format_value,
    format_with_stderr,
    get_symbol,
)
from ray_experiments.analysis.report import explanations, filters, tables
from ray_experiments.analysis.report.contents import CurveArrays
from ray_experiments.analysis.report.findings import StudyFindings
from ray_experiments.analysis.statistics.summary import Summary

ROLE_HEADING = "algorithm's best on"
ROLE_MEANING = "this task, or all tasks together, which makes it the algorithm's overall winner"
_FORMULA = re.compile(r"[=+@\t\r]|-(?![\d.]+$)")  # A negative number is not a formula.
_NEEDS_QUOTES = re.compile(r'[",\r\n]')
_MAX_CURVE_VALUE = 1e30  # Larger values are dropped, so that the bounds fit in a float32.


def select_embedded_rows(
    summary: Summary, max_count: int, required_keys: Sequence[int]
) -> pd.DataFrame:
    """Select about `max_count` instances to embed, best first, evenly among the algorithms.

    Each algorithm's best and `required_keys` are always among them.
    """
    rows = summary.ordered
    rank = rows.groupby("algorithm", sort=False).cumcount().to_numpy()
    indices = np.argsort(rank, kind="stable")[:max_count]
    is_winner = np.flatnonzero(rows.index.isin([*summary.best.index, *required_keys]))
    return rows.iloc[np.union1d(indices, is_winner)]


def pack_table(findings: StudyFindings, rows: pd.DataFrame, roles: Mapping[int, str]) -> str:
    """Pack `rows`: each column as it is displayed, and as CSV fields at full precision.

    The page sorts and filters on the same fields that it downloads, so each value is stored once.
    `roles` maps the keys of notable instances to a text such as "overall winner".
    """
    summary = findings.summary
    columns = [_pack_column("algorithm", "algorithm", "", rows["algorithm"])]
    role_texts = pd.Series([roles.get(key, "") for key in rows.index], dtype=object)
    if roles:
        columns.append(_pack_column(ROLE_HEADING, ROLE_HEADING, ROLE_MEANING, role_texts))
    for name in summary.displayed_parameters:
        meaning = explanations.get_parameter_terms(summary, [name]).get(get_symbol(name), "")
        texts = _format_parameter_column(summary, rows, name)
        columns.append(_pack_column(name, get_symbol(name), meaning, texts))

    def add_measured_column(name: str, meaning: str, texts: Iterable[str]) -> None:
        columns.append(_pack_column(name, name, meaning, texts) | {"isMeasured": True})

    for score in ("auc", "final"):
        means, stderrs = rows[score].tolist(), rows[f"{score}_stderr"].tolist()
        meaning = explanations.describe_score(summary, score)
        texts = np.array(list(map(format_with_stderr, means, stderrs, strict=True)), object)
        add_measured_column(score, meaning, np.where(rows.get("failed_runs", 0), "failed", texts))
    if tables.has_unequal_run_counts(summary):
        add_measured_column("runs", "how many runs it had", rows["runs"].astype(str))
    goal_terms = explanations.get_goal_terms(summary)
    for name, meaning in goal_terms.items():
        add_measured_column(name, meaning, _format_percents(rows[name]))
    count_terms = tables.get_count_terms(summary)
    for name, meaning in count_terms.items():
        add_measured_column(name, meaning, rows[name].astype(str))
    win_shares = findings.win_shares[rows.index]
    if findings.win_shares.notna().any():
        add_measured_column("picked again", explanations.WIN_SHARE, _format_percents(win_shares))
    if rows["unstable"].any():
        meaning = f"an instance {explanations.describe_instability(summary)}"
        texts = np.where(rows["unstable"], "yes", "no")
        columns.append(_pack_column("unstable", "unstable", meaning, texts))

    scores = ["runs", "auc", "auc_stderr", "final", "final_stderr", "diverged", *goal_terms]
    csv_names = ["algorithm", "task", *summary.parameters, *scores, *count_terms, "unstable"]
    rows = rows.assign(task=summary.task)
    fields = {name: format_csv_fields(rows[name]) for name in csv_names}
    fields |= {"picked again": format_csv_fields(win_shares), ROLE_HEADING: role_texts.tolist()}
    table = {
        "columns": columns,
        "swept": {name: list(map(get_symbol, swept)) for name, swept in summary.swept.items()},
        "runs": rows["runs"].tolist(),
        "unstable": rows["unstable"].astype(int).tolist(),
        "fields": fields,
        "csvNames": csv_names,
        "csvHeader": format_csv_header(csv_names),
    }
    return _compress(json.dumps(table, separators=(",", ":")).encode())


def format_csv_header(names: Sequence[str]) -> str:
    return ",".join(format_csv_fields(pd.Series(names))) + "\r\n"


def pack_curves(
    curves: Sequence[CurveArrays | None], max_points: int, precise: bool
) -> dict[str, Any]:
    """Pack `curves` as at most `max_points` evenly spaced points, quantized to 2⁸ levels.

    With `precise` there are 2¹⁶ levels. They span each curve's own range, on a log scale if it is
    positive. Neighbouring levels are stored as differences, which compress well.
    """
    downsampled = list(_downsample(curves, max_points))
    width = max([1, *(len(x) for x, _, _ in downsampled)])
    x_ranges = np.zeros((len(downsampled), 3))  # the first x, the last, and the number of points
    values = np.full((2, len(downsampled), width), np.nan)
    for row, (x, mean, stderr) in enumerate(downsampled):
        if len(x):
            x_ranges[row] = x[0], x[-1], len(x)
            values[0, row, : len(x)], values[1, row, : len(x)] = mean, stderr
    levels, scales = _quantize(values.reshape(-1, width), np.dtype("<u2" if precise else "u1"))
    steps = np.diff(levels, axis=1, prepend=np.zeros((len(levels), 1), levels.dtype))
    return {
        "width": width,
        "precise": precise,
        "xRanges": _compress(x_ranges.astype("<f8").tobytes()),
        "scales": _compress(scales.astype("<f4").tobytes()),
        "steps": _compress(steps.tobytes()),
    }


def _downsample(curves: Sequence[CurveArrays | None], max_points: int) -> Iterator[CurveArrays]:
    last_x, is_even = None, True
    for curve in curves:
        if curve is None or len(curve[0]) == 0:
            yield np.empty(0), np.empty(0), np.empty(0)
            continue
        x, mean, stderr = curve
        if x is not last_x:  # Thousands of curves may share one array of steps.
            last_x, is_even = x, _is_evenly_spaced(x)
        if is_even:
            stride = math.ceil(len(x) / max_points)
            yield x[::stride], mean[::stride], stderr[::stride]
        else:
            even = np.linspace(x[0], x[-1], max_points)
            yield even, np.interp(even, x, mean), np.interp(even, x, stderr)


def _is_evenly_spaced(x: np.ndarray) -> bool:
    spacing = np.diff(x)
    return len(x) <= 2 or bool(spacing.max() - spacing.min() <= 1e-9 * spacing.max())


@np.errstate(all="ignore")
def _quantize(values: np.ndarray, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """Return rows as levels from 1 (0 is a gap), and each row's (low, high, logarithmic)."""
    values = np.where(np.abs(values) < _MAX_CURVE_VALUE, values, np.nan)
    logarithmic = np.fmin.reduce(values, axis=1, keepdims=True) > 0
    np.log(values, out=values, where=logarithmic)
    low = np.fmin.reduce(values, axis=1, keepdims=True)
    high = np.fmax.reduce(values, axis=1, keepdims=True)
    levels_per_unit = np.where(high > low, (np.iinfo(dtype).max - 1) / (high - low), 0)
    levels = np.nan_to_num(1 + np.rint((values - low) * levels_per_unit))
    return levels.astype(dtype), np.hstack([low, high, logarithmic])


def _pack_column(name: str, heading: str, meaning: str, cells: Iterable[str]) -> dict[str, Any]:
    """Dictionary-encode `cells`. `name` is the column's key in the CSV fields."""
    codes, texts = pd.factorize(np.array(list(cells), object))
    column = {"name": name, "heading": heading, "meaning": meaning}
    return column | {"texts": list(texts), "codes": codes.tolist()}


def format_csv_fields(column: pd.Series) -> list[str]:
    """Format each cell as a CSV field.

    Text that parses as a number, like `1/2`, is quoted. Text that a spreadsheet reads as a formula
    gets a leading `'`.
    """

    @functools.cache
    def format_text(text: str) -> str:
        if _FORMULA.match(text):
            text = f"'{text}"
        if _NEEDS_QUOTES.search(text) or filters.parse_number(text) is not None:
            return '"' + text.replace('"', '""') + '"'
        return text

    cells = column.astype(object).where(column.notna(), "").tolist()
    return [format_text(cell) if isinstance(cell, str) else str(cell) for cell in cells]


def _format_parameter_column(summary: Summary, rows: pd.DataFrame, name: str) -> np.ndarray:
    column = rows[name]
    if column.dtype == object:  # Factorizing would take `true` and 1 for one value.
        texts = np.array([format_value(value) for value in column], object)
    else:
        codes, values = pd.factorize(column, use_na_sentinel=False)
        texts = np.array([format_value(value) for value in values], object)[codes]
    sweeping = [algorithm for algorithm in summary.swept if summary.is_nullable(algorithm, name)]
    return np.where(column.notna() | rows["algorithm"].isin(sweeping), texts, "")


def _format_percents(shares: pd.Series) -> list[str]:
    return ["" if math.isnan(share) else format_percent(share) for share in shares.tolist()]


def _compress(data: bytes) -> str:
    return base64.b64encode(zlib.compress(data, level=2)).decode()
