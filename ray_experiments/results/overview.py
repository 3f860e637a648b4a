"""Selects the findings and tables about a whole study, for the terminal, LaTeX and the report."""

from collections.abc import Sequence

from ray_experiments.analysis.report.ablation import describe_ablation, tabulate_ablation
from ray_experiments.analysis.report.across_tasks import (
    build_across_task_tables,
    build_importance_table,
    describe_across_tasks,
)
from ray_experiments.analysis.report.contents import Overview
from ray_experiments.analysis.report.findings import StudyFindings
from ray_experiments.analysis.report.results_table import build_results_tables
from ray_experiments.analysis.report.tables import Table, build_instance_label_tables
from ray_experiments.analysis.statistics.summary import Summary
from ray_experiments.results.results import StudyResults

# These normalise by the study's other instances, so they say nothing about a single one.
RELATIVE_METHODS = ("percentile", "rank")


def build_overview(results: StudyResults, summaries: Sequence[Summary]) -> Overview:
    """Return the overview of an ablation, a final study, or a sweep on several tasks.

    It has no sentences or tables for any other study. `summaries` has one summary for each task.
    """
    if not results.is_last_study:
        return Overview(summaries)
    if len(results.ablation):
        tables = [
            tabulate_ablation(results.ablation, summaries),
            *build_instance_label_tables(summaries),
        ]
        sentences = describe_ablation(results.ablation, results.higher_is_better)
        return Overview(summaries, sentences, tables, replaces_task_tables=True)
    comparison = results.comparison if len(summaries) > 1 else None
    is_final = not any(summary.has_selection for summary in summaries) and (
        len(summaries) > 1 or bool(results.plan.tuned_parameters)
    )
    if comparison is None and not is_final:
        return Overview(summaries)
    sentences, tables = [], build_results_tables(summaries, comparison)
    if comparison is None:
        sentences = [StudyFindings(summaries[0]).format_headline()]
    elif is_final and len(comparison.leaderboard) == 1 and comparison.method in RELATIVE_METHODS:
        name = comparison.leaderboard[0].name
        sentences = [f"{name} was run with a single setting on {len(summaries)} tasks."]
    else:
        sentences = describe_across_tasks(comparison)
        tables += build_across_task_tables(comparison)
    if is_final:
        tables += build_instance_label_tables(summaries)
    return Overview(summaries, sentences, tables, replaces_task_tables=is_final)


def build_importance_tables(results: StudyResults) -> list[Table]:
    """Return the table of the parameters' importance, if the study has one."""
    if not results.is_last_study or results.importance.empty:
        return []
    return [build_importance_table(results.importance)]
