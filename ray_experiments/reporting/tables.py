"""Formats a study's summary tables for the terminal, for notebooks and for LaTeX.

Importing this module loads neither Matplotlib nor SciPy.
"""

import textwrap
from collections.abc import Iterable
from html import escape

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from ray_experiments.analysis.formatting import pluralize
from ray_experiments.analysis.report import latex
from ray_experiments.analysis.report.explanations import (
    collect_table_notes,
    describe_design,
    describe_size,
)
from ray_experiments.analysis.report.pruned import build_pruned_tables
from ray_experiments.analysis.report.tables import (
    MAX_TASKS,
    Table,
    build_overview_tables,
    build_task_table,
)
from ray_experiments.analysis.statistics.summary import Summary
from ray_experiments.reporting.advice import describe_grid_edges, describe_single_run_ranking
from ray_experiments.results.across import describe_omitted_importance
from ray_experiments.results.overview import build_importance_tables, build_overview
from ray_experiments.results.results import StudyResults
from ray_experiments.results.summary import build_summaries

FILE_WIDTH = 1000  # A file or a pipe gets whole rows, however long.
TEXT_WIDTH = 100
MAX_UNWRAPPED_LENGTH = 18  # A column with a longer cell may wrap.


def create_console() -> Console:
    """Return a console on standard output that does not interpret markup in users' text."""
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = FILE_WIDTH
    return console


def print_summary(results: StudyResults) -> None:
    """Print each task's best instances, the results across tasks, their terms, and advice."""
    console, parts = create_console(), results.split()
    summaries = build_summaries(results, parts)
    overview = build_overview(results, summaries)
    size = describe_size(summaries[0])
    if len(summaries) > 1:
        size = pluralize(len(summaries), "task" if results.is_last_study else "setup")
        if overview.replaces_task_tables:
            size += f", {describe_design(summaries)}"
    console.print(f"{results.plan.name}: {size}, in {results.folder}", soft_wrap=True)
    printed_tables = []
    if not overview.replaces_task_tables:
        printed_tables += _print_task_tables(console, summaries, results.is_last_study)
    printed_tables += _print_tables(console, [*overview.tables, *build_importance_tables(results)])
    sentences = list(overview.sentences)
    _print_terms(console, printed_tables)
    if results.is_last_study:
        sentences += describe_omitted_importance(results, results.scored_instances)
    advice = [*describe_single_run_ranking(*parts), *describe_grid_edges(*parts)]
    if notes := [*sentences, *collect_table_notes(summaries), *advice]:
        console.print("", *notes, sep="\n", soft_wrap=True)


def _print_task_tables(
    console: Console, summaries: list[Summary], is_last_study: bool
) -> list[Table]:
    """Print the best instances on each task, and return those tables."""
    if len(summaries) == 1:
        tables = [*build_overview_tables(summaries[0]), *build_pruned_tables(summaries[0])]
        return _print_tables(console, tables)
    if is_last_study and len(summaries) > MAX_TASKS:
        return _print_tables(console, [build_task_table(summaries)])
    printed_tables = []
    for summary in summaries:
        console.print(
            f"\nOn {summary.task}: {describe_size(summary)}", style="bold", soft_wrap=True
        )
        # A search with a budget selects across tasks, and the overview has that ranking.
        table_count = 1 if summary.has_budget else None
        printed_tables += _print_tables(console, build_overview_tables(summary)[:table_count])
    return printed_tables


def _print_tables(console: Console, printed_tables: list[Table]) -> list[Table]:
    """Print `printed_tables`, and return them."""
    for table in printed_tables:
        console.print(f"\n{table.caption}:", soft_wrap=True)
        with console.capture() as capture:
            console.print(_to_rich_table(table, wrap_headings=console.width < TEXT_WIDTH))
        for line in capture.get().splitlines():
            print(line.rstrip(), file=console.file)
    return printed_tables


def _to_rich_table(table: Table, wrap_headings: bool) -> RichTable:
    rich_table = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    rich_table.collapse_padding = True
    for heading in table.headings:
        max_length = max(len(row.get(heading, "")) for row in table.rows)
        max_width = max(max_length, *map(len, heading.split())) if wrap_headings else None
        # Scores and names stay on one line, however narrow the terminal.
        min_width = min(max_length, MAX_UNWRAPPED_LENGTH)
        rich_table.add_column(heading, overflow="fold", min_width=min_width, max_width=max_width)
    for index, row in enumerate(table.cells):
        styles = ["bold" if (index, name) in table.emphasized else "" for name in table.headings]
        rich_table.add_row(*map(Text, row, styles, strict=True))
    return rich_table


def _print_terms(console: Console, printed_tables: list[Table]) -> None:
    terms = dict.fromkeys(entry for table in printed_tables for entry in table.terms.items())
    if not terms:
        return
    indent, width = max(len(term) for term, _ in terms) + 2, min(console.width, TEXT_WIDTH)
    console.print()
    for term, meaning in terms:
        text = f"{term:{indent}}{meaning}"
        lines = textwrap.fill(text, max(width, indent + 20), subsequent_indent=" " * indent)
        console.print(lines, style="dim", soft_wrap=True)


def format_html(results: StudyResults) -> str:
    """Return the tables of `rlsweep show` as HTML, for a notebook."""
    summaries, elements = build_summaries(results), []
    overview = build_overview(results, summaries)
    if overview.replaces_task_tables:
        elements.append(_format_paragraph(f"{results.plan.name}: {describe_design(summaries)}"))
    elif len(summaries) > MAX_TASKS:
        elements.append(_format_paragraph(f"{results.plan.name}: {len(summaries)} tasks"))
        elements.append(_format_html_table(build_task_table(summaries)))
    else:
        for summary in summaries:
            heading = f"{summary.name} on {summary.task}: {describe_size(summary)}"
            elements += [
                _format_paragraph(heading),
                *map(_format_html_table, build_overview_tables(summary)),
            ]
    elements += map(_format_html_table, overview.tables)
    elements += map(_format_paragraph, [*overview.sentences, *collect_table_notes(summaries)])
    return "".join(elements)


def _format_paragraph(text: str) -> str:
    return f"<p>{escape(text)}</p>"


def _format_html_table(table: Table) -> str:
    body = "".join(_format_html_row("td", cells) for cells in table.cells)
    terms = (f"<b>{escape(term)}</b>: {escape(text)}." for term, text in table.terms.items())
    return (
        f"<table><caption>{escape(table.caption)}</caption>"
        f"<thead>{_format_html_row('th', table.headings)}</thead><tbody>{body}</tbody></table>"
        f"<p><small>{' '.join(terms)}</small></p>"
    )


def _format_html_row(tag: str, cells: Iterable[str]) -> str:
    return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"


def set_logged_length(results: StudyResults, summary: Summary) -> None:
    """Set `summary.length` from the best instance's curve, if the study states no run length."""
    if not summary.length:
        for curve in results.compute_mean_curves(summary.ordered.head(1)).values():
            if len(curve.x) > 1:
                summary.length = f"about {curve.x[-1]:,.0f} logged steps"


def format_latex(results: StudyResults) -> str:
    """Return the LaTeX tables across tasks, of each task's best instances, and of importance."""
    summaries = build_summaries(results)
    for part, summary in zip(results.split(), summaries, strict=True):
        set_logged_length(part, summary)
    overview = build_overview(results, summaries)
    floats = [latex.render_overview_table(table, summaries) for table in overview.tables]
    if not overview.replaces_task_tables:
        floats += map(latex.render_best_instances, summaries)
    floats += (
        latex.render_overview_table(table, summaries) for table in build_importance_tables(results)
    )
    return "\n\n".join(floats)
