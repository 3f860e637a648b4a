"""Reads the CS294-112 homework's log directories: EXPERIMENT/SEED/log.txt, beside params.json."""

import io
import json
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from ray_experiments.core.setting import Arrays, Measure
from ray_experiments.core.stored import LogColumns
from ray_experiments.errors import InputError, make_unknown_name_error, prefix_input_errors
from ray_experiments.reporting.curves import Experiment

COLUMNS = LogColumns("AverageReturn", steps="TimestepsSoFar", iteration="Iteration", seconds="Time")
MEASURE = Measure(name="return", higher_is_better=True)
MAX_BYTES = 200_000_000
NOT_A_NUMBER = ("nan", "")  # The course's logger leaves a cell empty where nothing was logged.


def get_matching_columns(
    others: Sequence[Experiment], x: str | None, values: Sequence[str] | None
) -> list[str]:
    """Return the columns to read, x first, to plot `values` against `x` beside `others`.

    Where the user has named none, or has named the others' steps or score, the log's own are used.
    """
    if x is None and all(other.columns.iteration for other in others):
        x = "Iteration"
    elif x is None or x in {other.columns.steps for other in others}:
        x = COLUMNS.steps
    scores = {other.columns.score for other in others}
    return [x, *(COLUMNS.score if name in scores else name for name in values or [COLUMNS.score])]


def read_experiments(directory: Path, columns: Sequence[str]) -> list[Experiment]:
    """Read the logs of one run, one experiment or several experiments in `directory`.

    Only `columns` are read. The first of them must rise from row to row.
    """
    paths_by_experiment: dict[Path, list[Path]] = {}
    for pattern in ("log.txt", "*/log.txt", "*/*/log.txt"):
        for path in sorted(directory.glob(pattern)):
            paths_by_experiment.setdefault(path.absolute().parent.parent, []).append(path)
    if not paths_by_experiment:
        raise InputError(f"{directory} holds neither results (study.json) nor logs (SEED/log.txt)")
    experiments = []
    for experiment_directory, paths in paths_by_experiment.items():
        name = _read_experiment_name(paths[0].with_name("params.json")) or experiment_directory.name
        logs = [_read_log(path, columns) for path in paths]
        experiments.append(Experiment(name, "PG", logs, COLUMNS, MEASURE))
    return experiments


def _read_log(path: Path, columns: Sequence[str]) -> Arrays:
    with prefix_input_errors(path):
        cells = _read_cells(path)
        names_by_heading = {_normalize_heading(name): name for name in columns}
        cells = cells.rename(
            columns=lambda heading: names_by_heading.get(_normalize_heading(heading), heading)
        )
        for name in columns:
            if name not in cells:
                raise make_unknown_name_error("column", name, cells)
            if list(cells).count(name) > 1:
                raise InputError(f"two columns are called {name}")
        log = {name: _parse_numbers(cells[name]) for name in columns}
        x = log[columns[0]]
        not_rising = x.isna() | (x.diff() <= 0)
        if not_rising.any():
            line = not_rising.idxmax()
            raise InputError(f"line {line}: {columns[0]} should be above that of the row before")
    return {name: column.to_numpy() for name, column in log.items()}


def _read_cells(path: Path) -> pd.DataFrame:
    """Return the text under each heading, indexed by the number of its line."""
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"past the limit of {MAX_BYTES:,} bytes for a log")
    try:
        text = path.read_text(encoding="utf-8-sig")
        body = text.lstrip()
        heading = body.partition("\n")[0]
        if "\t" not in heading:
            raise InputError(f"should begin with tab-separated headings, not {heading[:60]!r}")
        options = {"header": None, "dtype": str, "na_filter": False, "skip_blank_lines": False}
        table = pd.read_csv(io.StringIO(body), sep="\t", **options)
    except UnicodeError:
        raise InputError("is not text in UTF-8") from None
    except pd.errors.ParserError as error:
        raise InputError(str(error).rpartition("error: ")[2].strip()) from None
    table = table.apply(lambda column: column.str.strip())
    lines_before_heading = text.removesuffix(body).count("\n")
    table.index += 1 + lines_before_heading
    rows = table.iloc[1:].set_axis(table.iloc[0], axis=1)
    rows = rows[(rows != "").any(axis=1)]

    # A run that is still going, or was killed, ends in half a row.
    unfinished_line = text.rpartition("\n")[2]
    if unfinished_line and unfinished_line.count("\t") < heading.strip().count("\t"):
        rows = rows.iloc[:-1]
    if rows.empty:
        raise InputError("has no rows under its headings")
    return rows


def _normalize_heading(heading: str) -> str:
    """Lowercase `heading`, and remove its spaces and underscores."""
    return heading.lower().replace(" ", "").replace("_", "")


def _parse_numbers(cells: pd.Series) -> pd.Series:
    if (cells == "").all():
        raise InputError(f"{cells.name} has no values")
    numbers = pd.to_numeric(cells.str.replace("−", "-"), errors="coerce")
    unreadable = cells[numbers.isna() & ~cells.str.lower().isin(NOT_A_NUMBER)]
    if len(unreadable):
        line, text = unreadable.index[0], unreadable.iloc[0]
        raise InputError(f"line {line}: {cells.name} should be a number like 1234.5, not {text!r}")
    return numbers.astype(float)


def _read_experiment_name(path: Path) -> str | None:
    if not path.exists():
        return None
    try:
        parameters = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not JSON: {error}") from None
    name = parameters.get("exp_name") if isinstance(parameters, dict) else None
    return None if name is None else str(name)
