"""The page's tables with their CSV and LaTeX downloads, and the names of all downloads."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import pandas as pd

from ray_experiments.analysis.report import explanations, latex, packing
from ray_experiments.analysis.report.tables import Table
from ray_experiments.analysis.statistics.summary import Summary

MAX_NAME_PART_LENGTH = 60


class PageTable(NamedTuple):
    """A table as the page shows it, and its downloads, whose names start with `file_stem`."""

    table: Table
    file_stem: str
    csv: str
    latex: str


def format_file_stem(*parts: str) -> str:
    """Join `parts` as a file name that every system accepts."""
    texts = (re.sub(r"[^\w.=+]+", "-", part.replace("'", "")) for part in parts)
    return "-".join(text[:MAX_NAME_PART_LENGTH].strip("-.") for text in texts).strip("-") or "study"


def format_task_stems(study_name: str, tasks: Sequence[str]) -> list[str]:
    """Return a file stem for each of `tasks`. They are numbered if two would be equal."""
    stems = [format_file_stem(study_name, task) for task in tasks]
    if len({stem.lower() for stem in stems}) == len(stems):
        return stems
    return [f"{stem}-{number}" for number, stem in enumerate(stems, 1)]


def prepare_overview_tables(
    tables: Sequence[Table], summaries: Sequence[Summary]
) -> list[PageTable]:
    """Prepare the tables that cover all of a study's tasks."""
    return _drop_repeated_terms(
        [
            PageTable(
                table,
                f"{format_file_stem(summaries[0].name)}-{format_file_stem(table.caption.lower())}",
                _format_csv(table),
                latex.render_overview_table(table, summaries),
            )
            for table in tables
        ]
    )


def prepare_task_tables(tables: Sequence[Table], summary: Summary, stem: str) -> list[PageTable]:
    """Prepare one task's tables, with the task in their captions, file names and CSV rows."""
    prepared, size = [], explanations.describe_size(summary)
    for table in tables:
        caption = f"{table.caption} on {summary.task}"
        paper_caption = (
            f"{summary.name}: {caption} ({size}). {explanations.describe_scores(summary)}"
        )
        prepared.append(
            PageTable(
                replace(table, caption=caption),
                f"{stem}-{format_file_stem(table.caption.lower())}",
                _format_csv(table, summary.task),
                latex.render_table(replace(table, caption=paper_caption)),
            )
        )
    return _drop_repeated_terms(prepared)


def _drop_repeated_terms(tables: list[PageTable]) -> list[PageTable]:
    """Keep each definition under the first of `tables` that has it."""
    defined: set[tuple[str, str]] = set()
    trimmed = []
    for entry in tables:
        terms = dict(item for item in entry.table.terms.items() if item not in defined)
        defined |= terms.items()
        trimmed.append(entry._replace(table=replace(entry.table, terms=terms)))
    return trimmed


def _format_csv(table: Table, task: str | None = None) -> str:
    """Format the records as CSV, with the byte-order mark by which spreadsheets detect UTF-8."""
    frame = pd.DataFrame(table.records or table.rows, dtype=object)
    if task is not None and "task" not in frame:
        frame.insert(int("algorithm" in frame), "task", task)
    fields = [packing.format_csv_fields(column) for _, column in frame.items()]
    lines = [",".join(row) + "\r\n" for row in zip(*fields, strict=True)]
    return "".join(["\ufeff", packing.format_csv_header(list(frame)), *lines])
