"""The job of `rlsweep publish`: uploads results and builds W&B reports, in the subprocess `child`.

Users' text is always plain text in a report, never Markdown or a filter.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import wandb_workspaces.reports.v2 as wr

from ray_experiments.analysis.report.across_tasks import describe_across_tasks
from ray_experiments.analysis.report.findings import StudyFindings
from ray_experiments.core.masking import mask_text, mask_value
from ray_experiments.core.registry import get_family
from ray_experiments.core.setting import Setting
from ray_experiments.integrations.wandb.child import ParentConnection
from ray_experiments.integrations.wandb.entries import (
    MAX_SEPARATE_RUNS,
    FigureFile,
    StudyRecord,
    get_curve_column,
    iterate_figures,
    to_metric_name,
)
from ray_experiments.integrations.wandb.sync import write_stored_entries
from ray_experiments.integrations.wandb.sync_state import SyncState, hash_values, slugify
from ray_experiments.integrations.wandb.writers import (
    LINE_CHART,
    OnlineWriter,
    get_chart_fields,
    log_in,
)
from ray_experiments.reporting.outputs import get_figures
from ray_experiments.results.results import load_results
from ray_experiments.results.summary import build_summaries

MAX_TITLE_LENGTH = 128

PANEL_WIDTH, PANEL_HEIGHT = 24, 12  # in W&B's grid, which is 24 wide
MAX_PLOTTED_RUNS = MAX_SEPARATE_RUNS  # W&B's default is ten runs or groups.


def upload_results(
    parent: ParentConnection,
    projects: dict[str, list[str]],
    entity: str | None,
    everything: bool,
    replace: bool,
    share: bool,
) -> None:
    """Upload what W&B lacks, and build a report in each project.

    Args:
        projects: The results directories that go into each W&B project.
        everything, replace, share: The flags --all, --replace and --share.
    """
    account = log_in(parent, entity)
    for project, directories in projects.items():
        writers, sections = [], []
        for directory in directories:
            writer = OnlineWriter(parent, SyncState(Path(directory)), account, project)
            writers.append(writer)
            results = load_results(directory, everything)
            for study in results.split() if everything else [results]:
                sections.append(
                    _upload_study(StudyRecord(study, writer.sync_state.identity), writer)
                )
            parent.send(
                "notice", f"{directory}: {writer.written_count:,} W&B runs are new or updated."
            )
        _publish_report(writers, sections, replace, share)


def _upload_study(record: StudyRecord, writer: OnlineWriter) -> WandbSection:
    write_stored_entries(record, writer)
    figures = get_figures(record.results)
    images = [FigureFile(figure.name, figure.caption, figure.path) for figure in figures]
    writer.write(iterate_figures(record, images, writer.is_current))
    return WandbSection(record, _list_findings(record), images)


def _list_findings(record: StudyRecord) -> list[str]:
    """Return the sentences of the HTML report: those across tasks, and then each task's own."""
    results, sentences = record.results, []
    if record.compares_tasks and results.comparison:
        sentences += describe_across_tasks(results.comparison)
    task_summaries = build_summaries(results)
    for summary in task_summaries:
        prefix = f"{summary.task}: " if len(task_summaries) > 1 else ""
        sentences += [prefix + sentence for sentence in StudyFindings(summary).get_sentences()]
    return [mask_text(sentence) for sentence in sentences]


def _publish_report(
    writers: list[OnlineWriter], sections: list[WandbSection], replace: bool, share: bool
) -> None:
    """Create one project's report unless it exists, and send its link to the parent.

    Args:
        writers: One for each results directory. They all write to the same project.
        replace: Build the report again even if it is there.
        share: Make a link that needs no account.
    """
    first = writers[0]
    parent = first.parent
    names = dict.fromkeys(section.record.results.plan.name for section in sections)
    key = hash_values(sorted({section.record.main_study_id for section in sections}))
    report = wr.Report(
        project=first.project,
        entity=first.entity,
        title=", ".join(names)[:MAX_TITLE_LENGTH],
        description=f"Made with rlsweep ({key})",
        blocks=[block for section in sections for block in _iterate_blocks(section)],
        width="fixed",
    )
    with parent.enforce_timeout():
        report.id = _find_report_id(writers, key, report.description)
    if report.id and not replace:
        parent.send("notice", "The report is left as it is; --replace builds it again.")
    else:
        with parent.enforce_timeout():
            report.save()
    for writer in writers:
        writer.sync_state.put(writer.destination, key, report.id)

    report.title = slugify(report.title)  # Links hold the title unescaped, and need only the id.
    with parent.enforce_timeout():
        parent.send("link", report.enable_share_link() if share else report.url)


def _find_report_id(writers: list[OnlineWriter], key: str, description: str) -> str:
    """Return the report's id on W&B, or "". Without a sync state, `description` identifies it."""
    first = writers[0]
    reports = list(first.api.reports(f"{first.entity}/{first.project}"))
    recorded_ids = {writer.sync_state.get(writer.destination, key) for writer in writers}
    matches = [report for report in reports if report.id in recorded_ids]
    matches += [report for report in reports if report.description == description]
    return matches[0].id if matches else ""


class WandbSection(NamedTuple):
    """One study's part of a report."""

    record: StudyRecord
    findings: list[str]
    images: Sequence[FigureFile]


def _iterate_blocks(section: WandbSection) -> Iterator[Any]:
    """Yield the study's findings, live panels for each task, and its figures."""
    record = section.record
    plan = record.results.plan
    yield wr.H1(plan.name)
    if section.findings:
        yield wr.H2("Findings")
        yield wr.UnorderedList(list(section.findings))
    if record.compares_tasks:
        yield wr.H2("Across tasks")
        runs = wr.Runset(
            name=plan.name, filters=_build_run_filter([record.main_study_id], "across")
        )
        yield _stack_panels(
            runs, [wr.WeavePanelSummaryTable(table_name="across")], hide_run_sets=True
        )
    for task in plan.tasks:
        yield wr.H2(f"Results on {mask_value(task)}" if len(plan.tasks) > 1 else "Results")
        yield from _iterate_task_blocks(record, task)
    if section.images:
        yield wr.H2("Figures")
        panels: list[Any] = [
            wr.MediaBrowser(media_keys=[f"figures/{image.name}"], num_columns=1)
            for image in section.images
        ]
        if len(record.results.importance):
            panels.append(wr.WeavePanelSummaryTable(table_name="importance"))
        runs = wr.Runset(
            name=plan.name, filters=_build_run_filter([record.main_study_id], "figures")
        )
        yield _stack_panels(runs, panels, hide_run_sets=True)


def _iterate_task_blocks(record: StudyRecord, task: str) -> Iterator[Any]:
    plan = record.results.plan
    if settings := [setting for setting in record.by_algorithm if setting.task == task]:
        study_ids = [record.get_study_id(setting) for setting in settings]
        runs = wr.Runset(name=plan.name, filters=_build_run_filter(study_ids, "algorithm"))
        yield _stack_panels(runs, _build_algorithm_panels(settings, plan.score))

    if settings := [setting for setting in record.by_run if setting.task == task]:
        study_ids = [record.get_study_id(setting) for setting in settings]
        runs = wr.Runset(
            name=plan.name, filters=_build_run_filter(study_ids, "run"), groupby=["group"]
        )
        yield _stack_panels(runs, _build_run_panels(settings, plan.score))
        if plan.fresh_runs:
            yield wr.H3("The winners, rerun on fresh seeds")
            runs = wr.Runset(
                name=plan.name, filters=_build_run_filter(study_ids, "rerun"), groupby=["group"]
            )
            yield _stack_panels(runs, _build_run_panels(settings, plan.score))


def _build_run_filter(study_ids: list[str], job_type: str) -> str:
    """Return a filter for the runs of `study_ids`, including those that are uploaded later."""
    return f"Config('study_id') in {sorted(set(study_ids))} and JobType == '{job_type}'"


def _stack_panels(runs: wr.Runset, panels: list[Any], hide_run_sets: bool = False) -> wr.PanelGrid:
    """Return a grid with `panels` in one column."""
    for row, panel in enumerate(panels):
        panel.layout = wr.Layout(x=0, y=row * PANEL_HEIGHT, w=PANEL_WIDTH, h=PANEL_HEIGHT)
    return wr.PanelGrid(runsets=[runs], panels=panels, hide_run_sets=hide_run_sets)


def _build_algorithm_panels(settings: list[Setting], score: str) -> list[Any]:
    best = _build_bar_plot(f"Best {score}", f"best/{score}")
    curves = [
        wr.CustomChart(
            query={"summaryTable": {"tableKey": "curves_table"}},
            chart_name=LINE_CHART,
            chart_fields=get_chart_fields(y),
            chart_strings={"title": "Winners' learning curves"},
        )
        for y in dict.fromkeys(map(get_curve_column, settings))
    ]
    tables = [wr.WeavePanelSummaryTable(table_name=name) for name in ("winners", "instances")]
    return [best, *curves, *tables]


def _build_run_panels(settings: list[Setting], score: str) -> list[Any]:
    """Return a line plot for each distinct pair of x and score columns, and a bar plot."""
    axes = []
    for setting in settings:
        columns = get_family(setting.kind).get_log_columns(setting)
        axes += [(x, columns.score) for x in (columns.iteration, columns.steps) if x]
        axes += [(columns.steps, columns.evaluation)] if columns.evaluation else []
    curves = [
        wr.LinePlot(
            title=f"{y} by {x}",
            x=to_metric_name(x),
            y=[to_metric_name(y)],
            groupby_aggfunc="mean",
            groupby_rangefunc="stderr",
            max_runs_to_show=MAX_PLOTTED_RUNS,
        )
        for x, y in dict.fromkeys(axes)
    ]
    return [*curves, _build_bar_plot(f"{score} by instance", score)]


def _build_bar_plot(title: str, metric: str) -> wr.BarPlot:
    return wr.BarPlot(
        title=title,
        metrics=[metric],
        max_runs_to_show=MAX_PLOTTED_RUNS,
        max_bars_to_show=MAX_PLOTTED_RUNS,
    )
