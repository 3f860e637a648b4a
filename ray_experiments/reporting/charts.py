"""Selects and builds a study's figures: those across tasks, and those of each task.

A task's figures come from its algorithm family, or else are the defaults for logged runs.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ray_experiments.analysis.formatting import escape_mathtext, format_assignments, format_value
from ray_experiments.analysis.plots import scales, sensitivity
from ray_experiments.analysis.plots.ablation import plot_ablation
from ray_experiments.analysis.plots.across_tasks import plot_across_tasks, plot_importance
from ray_experiments.analysis.plots.chart import Chart, Page, create_panel_figure
from ray_experiments.analysis.plots.grids import plot_heat_maps
from ray_experiments.analysis.plots.line_styles import (
    assign_algorithm_styles,
    assign_instance_styles,
)
from ray_experiments.analysis.plots.scales import fit_parameter
from ray_experiments.analysis.statistics.across_tasks import AlgorithmMetrics
from ray_experiments.analysis.statistics.scores import compute_mean_and_stderr
from ray_experiments.analysis.statistics.summary import BASE_LABEL, Summary, find_tied_with_best
from ray_experiments.core.family import SupportsCharts
from ray_experiments.core.plan import Plan
from ray_experiments.reporting.curves import (
    CurveOptions,
    Experiment,
    build_curve_plot,
    get_curve_labels,
    get_figure_titles,
    load_experiments,
    make_unique,
)
from ray_experiments.reporting.pruned import iterate_pruning_charts
from ray_experiments.reporting.task_panels import iterate_task_panel_charts
from ray_experiments.results.across import describe_omitted_importance
from ray_experiments.results.results import StudyResults
from ray_experiments.results.summary import build_summaries, build_summary, describe_run_length
from ray_experiments.storage.filesystem import to_directory_name

MAX_CURVES = 9  # in one figure, unless there are more algorithms than that
MAX_BATCH_FIGURES = 8

MAX_TASKS_WITH_CURVES = 12


def iterate_study_charts(results: StudyResults, page: Page) -> Iterator[tuple[int | None, Chart]]:
    """Yield each figure with its task's index in `results.split()`, or None for all tasks.

    A figure's name is a safe relative path, such as "learning-curves", or "TASK/learning-curves"
    where there are several tasks. Call this inside `page.apply_style()`.
    """
    for chart in _iterate_across_charts(results, page):
        yield None, chart
    parts = results.split()
    titles = get_figure_titles(results, parts)
    directories = make_unique([to_directory_name(part.plan.tasks[0]) for part in parts], "{}-{}")
    for part_index, part in enumerate(parts):
        prefix = f"{directories[part_index]}/" if len(parts) > 1 else ""
        names: list[str] = []
        for chart in _iterate_task_charts(
            part, titles[part_index], page, with_importance=len(parts) == 1
        ):
            names.append(to_directory_name(chart.name))
            name = make_unique(names, "{}-{}")[-1]  # Two parameters' names may give one file name.
            yield part_index, chart._replace(name=prefix + name)


def describe_omitted_charts(results: StudyResults) -> list[str]:
    """Sentence that say which of the usual figures a study does not get, and why."""
    if results.plan.has_budget:  # It has no grid.
        return []
    if not results.plan.race:
        return describe_omitted_importance(results, results.instances)
    return [
        "Figures that compare the whole grid, such as sensitivity curves and heat maps, are left "
        "out: in a race, most instances get too few runs to be compared. Running the study "
        "without `race` computes only the missing runs, and draws them."
    ]


def _iterate_task_charts(
    results: StudyResults, title: str, page: Page, with_importance: bool
) -> Iterator[Chart]:
    """Yield one task's figures.

    In a study of several tasks, the parameters' importance is left to one figure for them all.
    """
    if results.scored_instances.empty:
        return
    summary = dataclasses.replace(build_summary(results), name=title)
    family = results.get_instance_family(results.instances.index[0])
    if isinstance(family, SupportsCharts):
        charts = family.build_charts(results, summary, page)
    else:
        charts = _iterate_default_charts(results, summary, page)
        charts = itertools.chain(charts, iterate_pruning_charts(results, summary, page))
    if with_importance and len(results.importance):
        charts = itertools.chain(charts, [plot_importance(title, results.importance, page)])
    has_whole_grid = not (summary.raced or results.plan.is_ablation)
    length = f" A run is {summary.length}." if summary.length else ""
    has_ties = any(len(find_tied_with_best(summary, name)) > 1 for name in summary.algorithms)
    for chart in charts:
        caption = f"{chart.caption} The task is {summary.task}.{length}"
        if has_ties and "best" in chart.caption:
            caption += " Where instances tie, the first counts as the best."
        if has_whole_grid or not chart.needs_whole_grid:
            yield chart._replace(caption=caption)


def _iterate_default_charts(results: StudyResults, summary: Summary, page: Page) -> Iterator[Chart]:
    """Yield learning curves and parameter sensitivity charts, with the main figure first."""
    learning = _iterate_learning_curves(results, summary, page)
    if summary.changes:  # An ablation has neither a best instance nor a grid.
        return learning
    if 1 < len(summary.best) < len(summary.all_instances) and summary.varied:
        learning = itertools.chain([_build_best_curves_chart(results, summary, page)], learning)
    learning = itertools.chain(learning, _iterate_evaluation_curves(results, summary, page))
    scores = itertools.chain(
        plot_heat_maps(summary, page), sensitivity.plot_sensitivity(summary, page)
    )
    [best] = load_experiments(results, summary.ordered.head(1), ["best"])
    if best.count_rows(best.columns.score) > 1:
        return itertools.chain(learning, scores)
    if len(summary.instances) == 1:  # Its figure would be one dot.
        return scores
    return itertools.chain(scores, learning)  # Runs give one number, so their curves are dots.


def _build_best_curves_chart(results: StudyResults, summary: Summary, page: Page) -> Chart:
    """Chart each algorithm's best instance, on the runs that the algorithms are compared on."""
    leaderboard = summary.leaderboard
    labels = make_unique([summary.format_title(row) for row in leaderboard.rows.to_dict("records")])
    experiments = load_experiments(results, leaderboard.rows, labels, leaderboard.fresh)
    title = f"{summary.name}: each algorithm's best instance"
    plot = build_curve_plot(experiments, CurveOptions(), smooth_long_runs=True)
    chart = plot.to_chart("best-learning-curves", title, page)
    runs = "runs that had no part in picking it" if leaderboard.unbiased else "the sweep's own runs"
    return chart._replace(caption=f"Each algorithm's best instance, on {runs}. {chart.caption}")


def _iterate_evaluation_curves(
    results: StudyResults, summary: Summary, page: Page
) -> Iterator[Chart]:
    """Yield the best instances' evaluation returns, unless the other curves show those already."""
    if not any("evaluation" in setting.inputs for setting in results.settings.values()):
        return
    leaderboard = summary.leaderboard
    labels = make_unique([summary.format_title(row) for row in leaderboard.rows.to_dict("records")])
    experiments = [
        experiment
        for experiment in load_experiments(results, leaderboard.rows, labels, leaderboard.fresh)
        if (column := experiment.columns.evaluation)
        and column != experiment.columns.score
        and column in experiment.column_names
    ]
    if experiments:
        title = f"{summary.name}: evaluation of each algorithm's best instance"
        plot = build_curve_plot(experiments, CurveOptions(value=experiments[0].columns.evaluation))
        yield plot.to_chart("evaluation", title, page)


def _iterate_learning_curves(
    results: StudyResults, summary: Summary, page: Page
) -> Iterator[Chart]:
    """Yield the best instances' curves on the sweep's runs, split by batch size if needed."""
    groups, omit = {"": summary.ordered}, []
    if _should_split_by_batch_size(results, summary):
        by_size = summary.ordered.groupby("batch_size")
        groups = {f"batch size {format_value(size)}": rows for size, rows in by_size}
        omit = ["batch_size"]
    experiments_by_heading: dict[str, list[Experiment]] = {}
    for heading, rows in groups.items():
        rows = _select_best_rows(summary, rows)
        labels = make_unique(get_curve_labels(summary, rows, omit))
        experiments_by_heading[heading] = load_experiments(results, rows, labels)

    # A label keeps its style from figure to figure, if there are styles enough.
    algorithm_by_label = {
        experiment.label: experiment.algorithm
        for group in experiments_by_heading.values()
        for experiment in group
    }
    styles = (
        assign_instance_styles(algorithm_by_label)
        if len(algorithm_by_label) <= MAX_CURVES
        else None
    )
    for heading, experiments in experiments_by_heading.items():
        name, title, caption_prefix = "learning-curves", f"{summary.name}: learning curves", ""
        if heading:
            name += "-" + heading.replace(" ", "-")
            title += f" at {heading}"
            caption_prefix += f"At {heading}. "
        if len(experiments) < len(groups[heading]):
            caption_prefix += f"The best {len(experiments)} of {len(groups[heading]):,} instances. "
        x_by_name: dict[str, str | None] = {name: None}
        seconds = {experiment.columns.seconds for experiment in experiments}
        if "gradient_steps" in summary.varied and len(seconds) == 1 and None not in seconds:
            x_by_name[f"{name}-by-time"] = seconds.pop()
        for name, x in x_by_name.items():
            plot = build_curve_plot(experiments, CurveOptions(x=x), styles, smooth_long_runs=True)
            chart = plot.to_chart(name, title, page)
            yield chart._replace(caption=caption_prefix + chart.caption)


def _should_split_by_batch_size(results: StudyResults, summary: Summary) -> bool:
    """Return whether each batch size needs a figure of its own.

    An iteration holds one batch, so curves against iterations compare only at one batch size.
    """
    if "batch_size" not in summary.varied or summary.searched:
        return False
    sizes = summary.instances["batch_size"]
    by_iterations = all(
        results.get_instance_family(key).get_log_columns(results.planned[key][0]).iteration
        for key in summary.instances.drop_duplicates("algorithm").index
    )
    has_few_sizes = sizes.nunique() <= MAX_BATCH_FIGURES and sizes.nunique() < len(sizes)
    return by_iterations and has_few_sizes and not sizes.hasnans


def _select_best_rows(summary: Summary, rows: pd.DataFrame) -> pd.DataFrame:
    """Return each algorithm's best of `rows` and then the next best, in grid order."""
    best_keys = rows.drop_duplicates("algorithm").index
    if summary.changes:
        best_keys = rows.index[rows.index.map(summary.changes) == BASE_LABEL]
    keys = best_keys.append(rows.index).unique()[: max(MAX_CURVES, len(best_keys))]
    return summary.instances[summary.instances.index.isin(keys)]


def _iterate_across_charts(results: StudyResults, page: Page) -> Iterator[Chart]:
    """Yield the figures of an ablation, or those across tasks if there are several.

    Call this inside `page.apply_style()`.
    """
    if results.is_last_study and len(results.ablation):
        yield from plot_ablation(build_summaries(results), results.ablation, page)
        return
    comparison = results.comparison
    if comparison is None or len(comparison.tasks) == 1:
        return
    yield from iterate_task_panel_charts(results, page)
    yield from plot_across_tasks(results.plan.name, comparison, page)
    if len(results.importance):
        yield plot_importance(results.plan.name, results.importance, page)
    leaderboard = comparison.with_winner
    if not leaderboard:
        return
    for name in _find_numeric_arguments(results.plan.env_grid):
        yield _build_argument_chart(results, leaderboard, name, page)
    if not comparison.has_selection:  # `results-by-task` has the same curves.
        return
    for index in range(min(len(comparison.tasks), MAX_TASKS_WITH_CURVES)):
        present = [standing for standing in leaderboard if index in standing.winner_key_by_task]
        yield from _iterate_winners_chart(results, present, index, page) if present else ()


def _iterate_winners_chart(
    results: StudyResults, leaderboard: list[AlgorithmMetrics], task: int, page: Page
) -> Iterator[Chart]:
    """Chart the overall winners' learning curves on the task at index `task`, unless one dot."""
    rows = results.instances.loc[[standing.winner_key_by_task[task] for standing in leaderboard]]
    labels, fresh = (
        [standing.name for standing in leaderboard],
        [standing.was_rerun for standing in leaderboard],
    )
    experiments = load_experiments(results, rows, labels, np.array(fresh))
    plot = build_curve_plot(experiments, CurveOptions(), smooth_long_runs=results.logs_runs)
    if sum(len(curve.x) for curve in plot.curves) == 1:
        return
    setting = results.planned[rows.index[0]][0]
    name = f"overall-winners-{task + 1}-{to_directory_name(setting.task)}"
    chart = plot.to_chart(name, f"{results.plan.name}: the overall winners on {setting.task}", page)
    caption = (
        f"Each algorithm's best instance over all tasks, in its {_describe_runs(leaderboard)} on "
        f"{setting.task}. {chart.caption}"
    )
    if length := describe_run_length(results, rows.index.tolist()):
        caption += f" A run is {length}."
    yield chart._replace(caption=caption)


def _find_numeric_arguments(env_grid: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """Return the axes of `env_grid` that have several values, all of them numbers."""
    names = []
    for name in next(iter(env_grid.values()), {}):
        values = [arguments[name] for arguments in env_grid.values()]
        are_numbers = all(isinstance(x, Real) and not isinstance(x, bool) for x in values)
        if are_numbers and len(set(values)) > 1:
            names.append(name)
    return names


class _ScoreLine(NamedTuple):
    """One algorithm's mean score and its standard error, at each of an argument's values."""

    algorithm: str
    values: list[float]
    mean: np.ndarray
    stderr: np.ndarray


def _build_argument_chart(
    results: StudyResults, leaderboard: list[AlgorithmMetrics], name: str, page: Page
) -> Chart:
    """Chart the overall winners' scores against the environment's argument `name`."""
    plan, panels = results.plan, []
    groups = _group_tasks_by_other_arguments(name, plan)
    for _, tasks in groups:
        values, lines = [plan.env_grid[plan.tasks[task]][name] for task in tasks], []
        for standing in leaderboard:
            if not set(tasks) <= standing.winner_key_by_task.keys():
                continue
            keys = [standing.winner_key_by_task[task] for task in tasks]
            scores = plan.select_ranking_scores(results.scores(keys, standing.was_rerun))
            mean, stderr = compute_mean_and_stderr(scores)
            lines.append(
                _ScoreLine(standing.name, values, np.where(np.isinf(mean), np.nan, mean), stderr)
            )
        panels.append(lines)

    x, _ = fit_parameter(name, pd.Series([values[name] for values in plan.env_grid.values()]))
    all_lines = [line for lines in panels for line in lines]
    ends = [line.mean + sign * np.nan_to_num(line.stderr) for line in all_lines for sign in (-1, 1)]
    y = scales.fit_linear(
        f"{plan.sweeps[0].setting.measure.name} ({plan.score})", np.concatenate(ends)
    )
    styles = assign_algorithm_styles(standing.name for standing in leaderboard)
    title, headings = f"{plan.name}: against {name}", [heading for heading, _ in groups]
    figure, all_axes = create_panel_figure(page, title, headings, x, y, styles)
    for axes, lines in zip(all_axes, panels, strict=True):
        for algorithm, values, mean, stderr in lines:
            style = styles[algorithm].to_kwargs()
            style["markersize"] = 0.6 * page.font_size
            axes.errorbar(values, mean, stderr, label=escape_mathtext(algorithm), **style)
    caption = (
        f"Each algorithm's best instance over all tasks, against the environment's {name}: the "
        f"mean over its {_describe_runs(leaderboard)}, with bars of one standard error."
    )
    return Chart(f"against-{to_directory_name(name)}", caption, figure)


def _group_tasks_by_other_arguments(name: str, plan: Plan) -> list[tuple[str, list[int]]]:
    """Return a heading and task indices for each group of tasks that differ only in `name`.

    The indices are in `plan.tasks`, and in order of the argument's value.
    """
    # The plan lists every combination of arguments for one environment, and then for the next.
    combinations = len({repr(arguments) for arguments in plan.env_grid.values()})
    groups: dict[tuple[int, str], list[int]] = {}
    for index, task in enumerate(plan.tasks):
        arguments = plan.env_grid[task]
        others = {other: value for other, value in arguments.items() if other != name}
        environment = task.partition(f" {next(iter(arguments))}=")[0]  # as in "Windy-v0 wind=2"
        heading = f"{environment} {format_assignments(others)}".strip()
        groups.setdefault((index // combinations, heading), []).append(index)
    return [
        (heading, sorted(tasks, key=lambda task: plan.env_grid[plan.tasks[task]][name]))
        for (_, heading), tasks in groups.items()
    ]


def _describe_runs(leaderboard: list[AlgorithmMetrics]) -> str:
    return "fresh runs" if any(standing.was_rerun for standing in leaderboard) else "runs"
