"""Figures of the comparison across tasks, and of parameter importance."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from ray_experiments.analysis.formatting import escape_mathtext, format_list, get_symbol
from ray_experiments.analysis.plots import scales
from ray_experiments.analysis.plots.chart import Chart, Page, create_panel_figure
from ray_experiments.analysis.plots.line_styles import (
    LineStyle,
    assign_algorithm_styles,
    assign_series_styles,
)
from ray_experiments.analysis.statistics import metrics
from ray_experiments.analysis.statistics.across_tasks import (
    AlgorithmMetrics,
    Interval,
    TaskComparison,
    describe_normalization,
)

Styles = Mapping[str, LineStyle]
PROFILE_POINTS = 200


def plot_across_tasks(name: str, comparison: TaskComparison, page: Page) -> Iterator[Chart]:
    """Plot each figure of normalized scores for which `comparison` has the data."""
    all_styles = assign_algorithm_styles(algorithm.name for algorithm in comparison.leaderboard)
    # Normalized scores compare only on the same tasks: the first winner's.
    tasks = [algorithm.task_indices for algorithm in comparison.with_winner[:1]]
    compared = [
        algorithm for algorithm in comparison.leaderboard if algorithm.task_indices in tasks
    ]
    with_sensitivity = [algorithm for algorithm in compared if algorithm.sensitivity is not None]
    with_choice = [algorithm for algorithm in compared if len(algorithm.runs.swept) > 1]
    with_dimensionality = [
        algorithm for algorithm in compared if algorithm.dimensionality is not None
    ]
    # One algorithm, or one instance of each, would give a figure of a single point or line.
    figures = [
        (_plot_sensitivity, with_sensitivity if len(with_sensitivity) > 1 and with_choice else []),
        (_plot_profiles, [algorithm for algorithm in compared if algorithm.iqm is not None]),
        (
            _plot_dimensionality,
            with_dimensionality if set(with_choice) & set(with_dimensionality) else [],
        ),
    ]
    names = [comparison.tasks[index] for indices in tasks for index in indices]
    note = f"The tasks are {format_list(names, 6)}. {describe_normalization(comparison)}."
    if absent := [
        algorithm.name for algorithm in comparison.with_winner if algorithm not in compared
    ]:
        note += f" Not run on the same tasks, and so omitted: {format_list(absent)}."
    for draw, leaderboard in figures:
        if leaderboard:
            chart = draw(
                name,
                leaderboard,
                {algorithm.name: all_styles[algorithm.name] for algorithm in leaderboard},
                page,
            )
            yield chart._replace(caption=f"{chart.caption} {note}")


def plot_importance(name: str, shares: pd.DataFrame, page: Page) -> Chart:
    """Plot a bar for each (`algorithm`, `parameter`, `importance`) row of `shares`."""
    algorithms = list(shares["algorithm"].unique())
    styles = assign_series_styles(get_symbol(parameter) for parameter in shares["parameter"])
    legend = {label: LineStyle(style.color, "s", "") for label, style in styles.items()}
    x, y = scales.fit_categorical("", algorithms), scales.Scale("Share of the variation", 0, 1)
    title = f"{name}: which parameters matter"
    figure, [axes] = create_panel_figure(page, title, [""], x, y, legend, aspect=0.4)
    max_bars = shares["algorithm"].value_counts().max()
    width = min(0.8 / max_bars, 0.08 * len(algorithms))  # A few bars need not fill the page.
    for index, algorithm in enumerate(algorithms):
        algorithm_shares = shares[shares["algorithm"] == algorithm]
        offsets = (np.arange(len(algorithm_shares)) - (len(algorithm_shares) - 1) / 2) * width
        colors = [
            styles[get_symbol(parameter)].color for parameter in algorithm_shares["parameter"]
        ]
        axes.bar(index + offsets, algorithm_shares["importance"], 0.9 * width, color=colors)
    caption = (
        "The share of the variation in the instances' ranks that each parameter explains "
        "by itself, over the values that were tried. The rest comes from parameters acting "
        "together, and from noise."
    )
    return Chart("importance", caption, figure, needs_whole_grid=True)


def _plot_sensitivity(
    name: str, leaderboard: Sequence[AlgorithmMetrics], styles: Styles, page: Page
) -> Chart:
    xs = np.array(
        [
            _get_value_and_bounds(algorithm.sensitivity, algorithm.intervals["sensitivity"])
            for algorithm in leaderboard
        ]
    )
    ys = np.array(
        [
            _get_value_and_bounds(algorithm.tuned_per_task, algorithm.intervals["tuned_per_task"])
            for algorithm in leaderboard
        ]
    )
    x = scales.fit_linear("Sensitivity (less is better)", np.append(xs, 0))
    y = scales.fit_linear("Normalised score, tuned per task", ys)
    points = {label: style._replace(linestyle="") for label, style in styles.items()}
    title = f"{name}: performance against sensitivity"
    figure, [axes] = create_panel_figure(page, title, [""], x, y, points)
    for (label, style), x_values, y_values in zip(points.items(), xs, ys, strict=True):
        bar: dict[str, Any] = {
            "color": style.color,
            "alpha": 0.45,
            "linewidth": 0.7 * page.line_width,
        }
        axes.plot(x_values[1:], [y_values[0]] * 2, **bar)
        axes.plot([x_values[0]] * 2, y_values[1:], **bar)
        _draw_line(
            axes,
            label,
            style,
            x_values[:1],
            y_values[:1],
            markersize=0.75 * page.font_size,
            zorder=3,
        )
    caption = (
        "Each algorithm's score when it is tuned on every task, against how much of that it loses "
        "with one instance for all tasks. The top left is best. Any bars are 95% intervals."
    )
    return Chart("performance-and-sensitivity", caption, figure)


def _plot_dimensionality(
    name: str, leaderboard: Sequence[AlgorithmMetrics], styles: Styles, page: Page
) -> Chart:
    curves = [algorithm.tuning_curve.scores for algorithm in leaderboard if algorithm.tuning_curve]
    x = scales.fit_integer("Parameters tuned on each task", np.arange(max(2, *map(len, curves))))
    y = scales.fit_linear("Normalised score", np.concatenate(curves))
    figure, [axes] = create_panel_figure(
        page, f"{name}: how much tuning is needed", [""], x, y, styles
    )
    for (label, style), curve in zip(styles.items(), curves, strict=True):
        _draw_line(
            axes, label, style, np.arange(len(curve)), curve, markersize=0.6 * page.font_size
        )
    caption = (
        "The score when the best few parameters are tuned on each task, and the rest are held at "
        "the values that are best over all tasks."
    )
    first_parameters = [
        f"{get_symbol(algorithm.get_tuned_parameters(1)[0])} for {algorithm.name}"
        for algorithm, curve in zip(leaderboard, curves, strict=True)
        if len(curve) > 1 and curve[1] > curve[0]
    ]
    if first_parameters:
        caption += f" The best single parameter to tune is {format_list(first_parameters)}."
    return Chart("dimensionality", caption, figure)


def _plot_profiles(
    name: str, leaderboard: Sequence[AlgorithmMetrics], styles: Styles, page: Page
) -> Chart:
    runs = [np.asarray(algorithm.winner_scores) for algorithm in leaderboard]
    pooled = np.concatenate(runs, axis=None)
    better_half = pooled[pooled >= np.sort(pooled)[len(pooled) // 2]]
    x = scales.fit_without_outliers("Normalised score", pooled, better_half)
    y = scales.Scale("Share of runs that score more", -0.03, 1.03)
    figure, [axes] = create_panel_figure(page, f"{name}: performance profiles", [""], x, y, styles)
    thresholds = np.linspace(x.low, x.high, PROFILE_POINTS)
    for index, (label, style) in enumerate(styles.items()):
        shares = metrics.compute_performance_profile(runs[index], thresholds)
        spacing = PROFILE_POINTS // 6  # Markers are staggered, so that equal curves all show.
        marks = (index * spacing // len(styles), spacing)
        size = 0.55 * page.font_size
        _draw_line(axes, label, style, thresholds, shares, markevery=marks, markersize=size)
    was_rerun = any(algorithm.was_rerun for algorithm in leaderboard)
    caption = (
        "For each algorithm's best instance over all tasks, the share of its "
        f"{'fresh runs' if was_rerun else 'runs'} that score more than each value."
    )
    return Chart("performance-profiles", caption, figure)


def _get_value_and_bounds(value: float | None, interval: Interval) -> list[float | None]:
    """Return [value, low, high]. Without an `interval`, both bounds equal `value`."""
    return [value, *(interval or (value, value))]


def _draw_line(
    axes: Axes, label: str, style: LineStyle, x: np.ndarray, y: np.ndarray, **options: Any
) -> None:
    axes.plot(x, y, label=escape_mathtext(label), **(style.to_kwargs() | options))
