"""The figure of the results table: a panel for each task, with each algorithm's best instance."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ray_experiments.analysis.formatting import escape_mathtext, format_list
from ray_experiments.analysis.plots import curves, scales
from ray_experiments.analysis.plots.chart import Chart, Page, add_note, create_panel_figure
from ray_experiments.analysis.plots.line_styles import LineStyle, assign_algorithm_styles
from ray_experiments.analysis.statistics.scores import compute_mean_and_stderr
from ray_experiments.analysis.statistics.summary import Summary
from ray_experiments.reporting.curves import (
    CurveOptions,
    CurvePlot,
    build_curve_plot,
    load_experiments,
)
from ray_experiments.results.results import StudyResults
from ray_experiments.results.summary import build_summaries

MAX_PANELS = 12  # in one figure. Further tasks go in further figures.
NO_WINNER = "no best instance"

Styles = Mapping[str, LineStyle]


class _TaskPanel(NamedTuple):
    """One task, with the curves of its algorithms' best instances if any has one."""

    summary: Summary
    plot: CurvePlot | None


def iterate_task_panel_charts(results: StudyResults, page: Page) -> Iterator[Chart]:
    """Yield `results-by-task`: learning curves, or scores if every run gives one number."""
    parts = results.split()
    summaries = build_summaries(results, parts)
    algorithms = list(dict.fromkeys(sweep.setting.algorithm for sweep in results.plan.sweeps))
    all_styles = assign_algorithm_styles(algorithms)
    batches = itertools.batched(zip(parts, summaries, strict=True), MAX_PANELS, strict=False)
    for number, batch in enumerate(batches, 1):
        panels = [
            _TaskPanel(summary, _build_plot(part, summary, all_styles)) for part, summary in batch
        ]
        ranked_algorithms = {name for panel in panels for name in panel.summary.best["algorithm"]}
        if not ranked_algorithms:
            continue
        styles = {name: style for name, style in all_styles.items() if name in ranked_algorithms}
        has_curves = any(len(curve.x) > 1 for _, plot in panels if plot for curve in plot.curves)
        draw = _draw_curves if has_curves else _draw_scores
        subject = "each algorithm's best instance" if _has_selection(panels) else "results by task"
        chart = draw(f"{results.plan.name}: {subject}", panels, styles, page)
        name = "results-by-task" + (f"-{number}" if number > 1 else "")
        yield chart._replace(name=name, caption=_format_caption(panels, algorithms, chart.caption))


def _has_selection(panels: Sequence[_TaskPanel]) -> bool:
    return any(panel.summary.has_selection for panel in panels)


def _build_plot(results: StudyResults, summary: Summary, styles: Styles) -> CurvePlot | None:
    if summary.best.empty:
        return None
    rows, _, fresh, _ = summary.leaderboard
    experiments = load_experiments(results, rows, list(rows["algorithm"]), fresh)
    return build_curve_plot(experiments, CurveOptions(), styles, smooth_long_runs=results.logs_runs)


def _draw_curves(title: str, panels: Sequence[_TaskPanel], styles: Styles, page: Page) -> Chart:
    plots = [panel.plot for panel in panels if panel.plot]
    xs, ys = zip(
        *(((panel.plot or plots[0]).x, (panel.plot or plots[0]).y) for panel in panels), strict=True
    )
    tasks = [panel.summary.task for panel in panels]
    figure, all_axes = create_panel_figure(page, title, tasks, list(xs), list(ys), styles)
    for axes, (_, plot) in zip(all_axes, panels, strict=True):
        if plot is None:
            add_note(axes, NO_WINNER)
        else:  # The best is drawn last, on top.
            curves.draw_panel(axes, curves.Panel("", plot.curves[::-1]), plot.y)
    return Chart("", _merge_captions([plot.caption for plot in plots]), figure)


def _draw_scores(title: str, panels: Sequence[_TaskPanel], styles: Styles, page: Page) -> Chart:
    summaries, names = [panel.summary for panel in panels], list(styles)
    estimates = [compute_mean_and_stderr(summary.leaderboard.scores) for summary in summaries]
    ys = [
        scales.fit_scores(summary.score_label, means, summary.higher_is_better, stderrs)
        for summary, (means, stderrs) in zip(summaries, estimates, strict=True)
    ]
    xs = [scales.fit_categorical("", names)] * len(panels)
    tasks = [summary.task for summary in summaries]
    figure, all_axes = create_panel_figure(page, title, tasks, xs, ys)
    for axes, summary, (means, stderrs) in zip(all_axes, summaries, estimates, strict=True):
        if summary.best.empty:
            add_note(axes, NO_WINNER)
        for name, mean, stderr in zip(
            summary.leaderboard.rows["algorithm"], means, stderrs, strict=True
        ):
            if np.isfinite(mean):
                style = styles[name]._replace(linestyle="").to_kwargs()
                axes.errorbar(names.index(name), mean, stderr, label=escape_mathtext(name), **style)
    return Chart("", f"{ys[0].label}, with bars of one standard error.", figure)


def _merge_captions(captions: Sequence[str]) -> str:
    """Join the distinct sentences of `captions`."""
    sentences = (part for caption in captions for part in caption.removesuffix(".").split(". "))
    return ". ".join(dict.fromkeys(sentences)) + "."


def _format_caption(panels: Sequence[_TaskPanel], algorithms: list[str], details: str) -> str:
    summaries = [panel.summary for panel in panels]
    is_fresh = any(summary.leaderboard.fresh.any() for summary in summaries)
    tasks = format_list(summary.task for summary in summaries)
    caption = (
        f"Each algorithm's best instance on each of {tasks}, "
        f"on {'fresh runs' if is_fresh else "the sweep's runs"}. {details}"
    )
    if not _has_selection(panels):
        caption = f"Each algorithm on each of {tasks}. {details}"
    for name in algorithms:
        if absent := [summary.task for summary in summaries if name not in summary.algorithms]:
            caption += f" {name} is not run on {format_list(absent, 3)}."
    return caption
