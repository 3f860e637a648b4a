"""Collects the contents of the HTML report, and writes it."""

import functools
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

from threadpoolctl import threadpool_limits

from ray_experiments.analysis.formatting import format_list
from ray_experiments.analysis.plots.line_styles import assign_algorithm_styles
from ray_experiments.analysis.report import page
from ray_experiments.analysis.report.ablation import describe_ablation
from ray_experiments.analysis.report.contents import (
    Overview,
    RenderedFigure,
    ReproductionBundle,
    StudyFigures,
    StudySection,
    TaskPart,
)
from ray_experiments.analysis.report.pruned import build_pruned_tables
from ray_experiments.analysis.report.tables import build_task_table
from ray_experiments.analysis.statistics.across_tasks import TaskComparison
from ray_experiments.analysis.statistics.rankings import get_overall_winners
from ray_experiments.analysis.statistics.summary import Summary
from ray_experiments.reporting.advice import describe_grid_edges
from ray_experiments.reporting.charts import describe_omitted_charts
from ray_experiments.reporting.drawing import EncodedFigure, get_report_images
from ray_experiments.reporting.reproduction import build_reproduction_bundle
from ray_experiments.reporting.tables import set_logged_length
from ray_experiments.reporting.views import write_view
from ray_experiments.results.overview import build_importance_tables, build_overview
from ray_experiments.results.results import StudyResults
from ray_experiments.results.summary import build_summaries

MAX_TASK_PARTS = 40  # Further tasks have only their rows in the tables at the top.


def get_report_name(results: StudyResults) -> str:
    """Return the report's file name. The report of `--all` does not replace the last study's."""
    return "report.html" if results.is_last_study else "report-all.html"


def write_report(results: StudyResults, cpus: int | None = None) -> Path:
    """Write the report in the results directory, with any figure that is missing there."""
    content = render_report([results], should_save_figures=results.is_last_study, cpus=cpus)
    return write_view(results, get_report_name(results), content)


def render_report(
    studies: Sequence[StudyResults], should_save_figures: bool = False, cpus: int | None = None
) -> bytes:
    """Return one page about `studies`. Only `should_save_figures` writes to disk."""

    @functools.cache
    def get_contents() -> list[StudySection]:
        return [_build_study(results) for results in studies]

    @functools.cache
    def pack_contents() -> list[page.PackedStudy]:
        """Pack all but the figures. This is slow, so it runs while workers render those."""
        with threadpool_limits(1, "blas"):  # Idle BLAS threads would spin on those cores.
            return page.pack_studies(get_contents())

    def pack_early() -> None:
        with suppress(Exception):  # The same error comes again below, once the figures are saved.
            pack_contents()

    images = [
        get_report_images(results, should_save_figures, cpus, pack_early) for results in studies
    ]
    text = page.render_page(
        pack_contents(), [_group_by_task(study_images) for study_images in images]
    )
    for study in get_contents():
        _print_packed_files(study.bundle)
    return text.encode(errors="replace")


def _print_packed_files(bundle: ReproductionBundle) -> None:
    """Print which of the user's files the page carries, and which it does not."""
    if bundle.other_files:
        print(f"Packed in the report: {format_list(bundle.other_files, 30)}", file=sys.stderr)
    for reason in dict.fromkeys(bundle.omitted_files.values()):
        names = [name for name, text in bundle.omitted_files.items() if text == reason]
        print(f"Left out of the report: {format_list(names, 30)} ({reason})", file=sys.stderr)


def _group_by_task(images: list[EncodedFigure]) -> StudyFigures:
    figures: dict[int | None, list[RenderedFigure]] = {}
    for image in images:
        name = PurePosixPath(image.name).name  # The page puts the study and the task in front.
        figures.setdefault(image.part, []).append(
            RenderedFigure(name, image.caption, image.png, image.pdf)
        )
    return figures


def _build_study(results: StudyResults) -> StudySection:
    parts = results.split()
    summaries = build_summaries(results, parts)
    comparison = results.comparison if len(parts) > 1 else None
    tasks = [
        _build_task_part(part, summary, comparison)
        for part, summary in zip(parts, summaries[:MAX_TASK_PARTS], strict=False)
    ]
    has_overview = len(summaries) > 1 or (results.is_last_study and len(results.ablation))
    overview = _build_overview(results, summaries) if has_overview else Overview()
    description = results.plan.description if results.is_last_study else ""
    return StudySection(
        results.plan.name, description, tasks, build_reproduction_bundle(results), overview
    )


def _build_task_part(
    results: StudyResults, summary: Summary, comparison: TaskComparison | None
) -> TaskPart:
    set_logged_length(results, summary)
    styles = assign_algorithm_styles(summary.algorithms)
    winners = None
    if comparison and comparison.has_selection and not summary.changes:
        winners = get_overall_winners(comparison, summary)
    return TaskPart(
        summary=summary,
        read_curves=results.compute_mean_curves,
        colors={name: style.color for name, style in styles.items()},
        overall_winners=winners if winners and len(winners.rows) else None,
        tables=[*build_importance_tables(results), *build_pruned_tables(summary)],
        omissions=describe_omitted_charts(results),
        advice=describe_grid_edges(results),
        ablation_findings=describe_ablation(results.ablation, summary.higher_is_better),
    )


def _build_overview(results: StudyResults, summaries: list[Summary]) -> Overview:
    """Return the findings and tables that precede the tasks' parts."""
    overview = build_overview(results, summaries)
    sentences, tables = list(overview.sentences), list(overview.tables)
    if not results.is_last_study:
        sentences = [
            f"This directory holds results in {len(summaries)} setups, each with its own winner."
        ]
    if len(summaries) > MAX_TASK_PARTS:
        sentences.append(f"Only the first {MAX_TASK_PARTS} tasks have a part of their own below.")
    if not overview.replaces_task_tables:
        tables += [build_task_table(summaries), *build_importance_tables(results)]
    return Overview(summaries, sentences, tables)
