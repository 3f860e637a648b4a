"""Builds learning curves from stored runs: their data, columns, labels, scales and captions."""

import itertools
import logging
import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from ray_experiments.analysis.formatting import escape_mathtext, format_list, pluralize
from ray_experiments.analysis.plots import curves, scales
from ray_experiments.analysis.plots.chart import Chart, Page
from ray_experiments.analysis.plots.curves import Curve, Panel
from ray_experiments.analysis.plots.line_styles import LineStyle, assign_instance_styles
from ray_experiments.analysis.plots.scales import Scale
from ray_experiments.analysis.statistics.scores import (
    AveragedCurve,
    average_curve_groups,
    compute_moving_average,
)
from ray_experiments.analysis.statistics.summary import Summary
from ray_experiments.core.setting import Measure
from ray_experiments.core.stored import LogColumns, MeanCurve
from ray_experiments.errors import InputError, make_unknown_name_error
from ray_experiments.results.results import StudyResults
from ray_experiments.results.summary import get_part_titles

AXIS_LABELS = {
    "AverageReturn": "Average return",
    "TimestepsSoFar": "Environment steps",
    "Time": "Time (seconds)",
    "step": "Step",
    "return": "Return",
    "eval_return": "Evaluation return",
}

log = logging.getLogger(__name__)


class Experiment(NamedTuple):
    """The runs that are averaged into one curve: an instance's, or a directory of course logs.

    Attributes:
        label: The curve's text in the legend.
        algorithm: Decides its colour.
        logs: Each run's log, as columns of equal length.
        columns: The roles of those columns.
        measure: What the score column measures, and which way is better.
        stderr: For a family that stores only means over runs, their standard error. `logs` then has
            one entry, which holds the mean.
    """

    label: str
    algorithm: str
    logs: Sequence[Mapping[str, np.ndarray]]
    columns: LogColumns
    measure: Measure
    stderr: np.ndarray | None = None

    @property
    def column_names(self) -> list[str]:
        """The names of the columns that any of its runs has."""
        return list(dict.fromkeys(name for run in self.logs for name in run))

    def count_rows(self, value: str) -> int:
        """Return how many rows hold `value` in the shortest run that has it."""
        counts = (int((~np.isnan(run[value])).sum()) for run in self.logs if value in run)
        return min(counts, default=0)

    def compute_average(self, x: str, value: str, smooth: int) -> AveragedCurve:
        """Return the mean of `value` against `x`, after a moving average of `smooth` rows."""
        if self.stderr is not None:
            [means] = self.logs
            mean, stderr = (
                compute_moving_average(means[value], smooth),
                compute_moving_average(self.stderr, smooth),
            )
            return AveragedCurve(means[x], mean, stderr, complete=len(mean))
        runs = []
        for run in self.logs:
            if x in run and value in run:
                xs, ys = np.asarray(run[x], float), np.asarray(run[value], float)
                rows = np.flatnonzero(~np.isnan(ys))  # A row may hold only some of the metrics.
                rows = rows[np.argsort(xs[rows], kind="stable")]
                runs.append((xs[rows], ys[rows]))
        smoothed: list[tuple[np.ndarray, np.ndarray]] = []
        for _, group in itertools.groupby(runs, lambda run: len(run[0])):  # for speed
            axes, series = zip(*group, strict=True)
            smoothed += zip(axes, compute_moving_average(np.array(series), smooth), strict=True)
        return average_curve_groups([smoothed])[0]


def load_experiments(
    results: StudyResults,
    rows: pd.DataFrame,
    labels: Sequence[str],
    fresh: bool | np.ndarray = False,
) -> list[Experiment]:
    """Return an experiment for each of `rows`. `fresh` is one flag, or one for each row."""
    keys, is_fresh = rows.index, np.broadcast_to(fresh, len(rows))
    logs: dict[int, list[Mapping[str, np.ndarray]]] = {key: [] for key in keys}
    means: dict[int, MeanCurve] = {}
    for fresh_runs in (False, True):
        requested_keys = keys[is_fresh == fresh_runs].tolist()
        if results.logs_runs:
            for run, columns in results.read_run_logs(requested_keys, fresh_runs).items():
                logs[run.instance].append(columns)
        else:
            means |= results.compute_mean_curves(requested_keys, fresh_runs)

    experiments = []
    for key, label, algorithm in zip(keys, labels, rows["algorithm"], strict=True):
        setting, stderr = results.planned[key][0], None
        log_columns = results.get_instance_family(key).get_log_columns(setting)
        if key in means:
            steps, mean, stderr = means[key]
            log_columns = LogColumns(score=setting.measure.name)
            logs[key] = [{log_columns.steps: steps, log_columns.score: mean}]
        experiments.append(
            Experiment(label, algorithm, logs[key], log_columns, setting.measure, stderr)
        )
    return experiments


def get_x_columns(experiments: Sequence[Experiment], name: str | None) -> list[str]:
    """Return the column to put along the x axis, for each experiment.

    By default that is iterations if all were given their length in those, and otherwise steps. The
    name of one experiment's steps stands for every other's too.
    """
    iterations = [
        experiment.columns.iteration for experiment in experiments if experiment.columns.iteration
    ]
    steps = [experiment.columns.steps for experiment in experiments]
    if name is None and len(iterations) == len(experiments):
        return iterations
    return steps if name is None or name in steps else _resolve_column(experiments, name)


def get_value_columns(experiments: Sequence[Experiment], name: str | None) -> list[str]:
    """Return the column to draw, for each experiment.

    By default that is its score. The name of one experiment's score stands for every other's too,
    unless that one logs a column of the name as well.
    """
    scores = [experiment.columns.score for experiment in experiments]
    if name is None:
        return scores
    if name not in scores:
        return _resolve_column(experiments, name)
    return [
        name if name in experiment.column_names else experiment.columns.score
        for experiment in experiments
    ]


def get_axis_label(columns: Sequence[str]) -> str:
    """Return the label of an axis that shows these columns."""
    known = [label for name, label in AXIS_LABELS.items() if name in columns]
    return known[0] if known else columns[0]


def _resolve_column(experiments: Sequence[Experiment], name: str) -> list[str]:
    missing = [
        experiment.label for experiment in experiments if name not in experiment.column_names
    ]
    if len(missing) == len(experiments):
        logged = dict.fromkeys(
            column for experiment in experiments for column in experiment.column_names
        )
        raise make_unknown_name_error("column", name, logged)
    if missing:
        log.warning("%s is not logged by %s.", name, format_list(missing, max_count=3))
    return [name] * len(experiments)


@dataclass(frozen=True)
class CurveOptions:
    """The user's options for learning curves. `plots.plot_curves` describes each field."""

    value: str | None = None
    x: str | None = None
    xlim: Sequence[float] | None = None
    ylim: Sequence[float] | None = None
    log_x: bool = False
    log_y: bool = False
    smooth: int = 1

    def __post_init__(self) -> None:
        if not isinstance(self.smooth, int | np.integer) or self.smooth < 1:
            raise InputError(f"smooth must be a whole number of at least 1, not {self.smooth!r}")
        for name, limits, is_log in (
            ("xlim", self.xlim, self.log_x),
            ("ylim", self.ylim, self.log_y),
        ):
            if limits is None:
                continue
            if (
                len(limits) != 2
                or not -scales.MAX_MAGNITUDE < limits[0] < limits[1] < scales.MAX_MAGNITUDE
            ):
                raise InputError(f"{name} must be two finite numbers, the lower first: {limits}")
            if is_log and limits[0] <= 0:
                raise InputError(f"{name} must be above 0 on a logarithmic axis: {limits}")


class CurvePlot(NamedTuple):
    """Curves with their axes and a caption. `fixed_points` are as in `Panel`."""

    curves: list[Curve]
    x: Scale
    y: Scale
    caption: str
    fixed_points: tuple[float, float] | None = None

    def to_chart(self, name: str, title: str, page: Page) -> Chart:
        """Return a figure of these curves alone. Call this inside `page.apply_style()`."""
        figure = curves.plot_curves(
            title, [Panel("", self.curves, self.fixed_points)], self.x, self.y, page
        )
        return Chart(name, self.caption, figure)

    def draw_on(self, axes: Axes) -> None:
        """Add the curves to `axes`, widening its limits to keep what it already shows."""
        x, y = self.x, self.y
        if axes.has_data():
            x, y = _widen_scale(x, axes.get_xlim()), _widen_scale(y, axes.get_ylim())
        x.apply_to_x(axes, tick_count="auto")
        y.apply_to_y(axes, tick_count="auto")
        axes.set(xlabel=escape_mathtext(x.label), ylabel=escape_mathtext(y.label))
        curves.draw_panel(axes, Panel("", self.curves, self.fixed_points), y)
        axes.legend()


def build_curve_plot(
    experiments: Sequence[Experiment],
    options: CurveOptions,
    styles: Mapping[str, LineStyle] | None = None,
    smooth_long_runs: bool = False,
) -> CurvePlot:
    """Return a curve for each experiment that logs the value.

    Args:
        experiments: Their labels must differ.
        options: The user's options.
        styles: By label. Default: those of the experiments' algorithms.
        smooth_long_runs: Whether runs of many rows, such as one for each episode, get a moving
            average over a hundredth of their length, in place of `options.smooth`.
    """
    if (
        len({experiment.measure.higher_is_better for experiment in experiments}) > 1
        and options.value is None
    ):
        measures = format_list(dict.fromkeys(experiment.measure.name for experiment in experiments))
        raise InputError(f"{measures} cannot share an axis: higher is better for only some curves")
    styles = styles or assign_instance_styles(
        {experiment.label: experiment.algorithm for experiment in experiments}
    )
    xs, values = (
        get_x_columns(experiments, options.x),
        get_value_columns(experiments, options.value),
    )
    lines, is_smoothed = [], False
    for experiment, x_name, value in zip(experiments, xs, values, strict=True):
        if x_name in experiment.column_names and value in experiment.column_names:
            window = (
                max(1, experiment.count_rows(value) // 100) if smooth_long_runs else options.smooth
            )
            is_smoothed = is_smoothed or window > 1
            lines.append(
                Curve(
                    experiment.label,
                    styles[experiment.label],
                    *experiment.compute_average(x_name, value, window),
                )
            )
    measure = experiments[0].measure
    x_label, y_label = get_axis_label(xs), get_axis_label(values)
    if values != [experiment.columns.score for experiment in experiments]:
        x, y = curves.fit_metric_scales(lines, x_label, y_label, higher_is_better=None)
    elif measure.before_learning is None or measure.higher_is_better:
        x, y = curves.fit_metric_scales(lines, x_label, y_label, measure.higher_is_better)
    else:
        x, y = curves.fit_error_scales(lines, y_label, measure.before_learning)
    plot = _apply_options(lines, x, y, options)
    if not is_smoothed:
        return plot
    span = "a hundredth of a long run" if smooth_long_runs else f"{options.smooth:,} points"
    return plot._replace(
        y=plot.y._replace(label=f"{y.label} (smoothed)"),
        caption=f"{plot.caption} Curves are smoothed by a moving average over {span}.",
    )


def _apply_options(lines: list[Curve], x: Scale, y: Scale, options: CurveOptions) -> CurvePlot:
    """Apply the limits and scales in `options`, and write the caption."""
    means = np.concatenate([[], *(curve.mean for curve in lines)])
    x = _apply_axis_options(
        x, np.concatenate([[], *(c.x for c in lines)]), options.xlim, options.log_x
    )
    y = _apply_axis_options(y, means, options.ylim, options.log_y)

    caption = f"{y.label} against {x.label[:1].lower()}{x.label[1:]}"
    if any(np.isfinite(curve.stderr).any() for curve in lines):
        caption += ": the mean over runs, with a band of one standard error"
    caption += "."
    if any(curve.complete not in (None, len(curve.x)) for curve in lines):
        caption += " A curve is dotted where some of its runs have ended."
    if not y.contains(means[np.isfinite(means)]).all():
        caption += " Some values lie off the scale."
    return CurvePlot(lines, x, y, caption)


def _apply_axis_options(
    scale: Scale, values: np.ndarray, limits: Sequence[float] | None, is_log: bool
) -> Scale:
    if is_log:
        positive = values[(values > 0) & (values < math.inf)]
        if not positive.size:
            raise InputError(f"{scale.label} is never above 0, so its axis cannot be logarithmic")
        # Values above the linear scale, such as a diverging error, stay out of range.
        visible = positive.clip(max=scale.high) if scale.high > 0 else positive
        scale = scales.fit_logarithmic(scale.label, visible)
    if limits is None:
        return scale
    log_base = scale.log_base if limits[0] > 0 else None
    return scale._replace(low=limits[0], high=limits[1], log_base=log_base)


def _widen_scale(scale: Scale, limits: tuple[float, float]) -> Scale:
    low, high = min(scale.low, *limits), max(scale.high, *limits)
    return scale._replace(low=low, high=high, log_base=scale.log_base if low > 0 else None)


def get_figure_titles(results: StudyResults, parts: list[StudyResults]) -> list[str]:
    """Return each part's title: the study's name, and its task if there are several parts."""
    if len(parts) == 1:
        return [results.plan.name]
    return [f"{results.plan.name} on {title}" for title in get_part_titles(results, parts)]


def get_curve_labels(summary: Summary, rows: pd.DataFrame, omit: Collection[str] = ()) -> list[str]:
    """Return a label for each instance in `rows`, with its values of what its algorithm sweeps.

    The parameters in `omit` are left out, for when the figure's title gives them.
    """
    labels = []
    for key, row in zip(rows.index, rows.to_dict("records"), strict=True):
        names = [name for name in summary.swept[row["algorithm"]] if name not in omit]
        label = summary.changes.get(key) or summary.describe(row, names)
        if not label:
            label = row["algorithm"]
        elif len(summary.algorithms) > 1:
            label = f"{row['algorithm']}, {label}"
        if pd.notna(row.get("pruned_step")):
            label += " (pruned)"
        elif summary.raced:
            label += f" ({pluralize(row['runs'], 'run')})"
        if row["diverged"] > 0:
            label += " (diverged)"
        if row.get("failed_runs", 0) > 0:
            label += " (failed)"
        labels.append(label)
    return labels


def make_unique(names: list[str], pattern: str = "{} ({})") -> list[str]:
    """Return `names`, with duplicates numbered by `pattern`."""
    total, seen = Counter(names), Counter[str]()
    numbered = []
    for name in names:
        seen[name] += 1
        numbered.append(pattern.format(name, seen[name]) if total[name] > 1 else name)
    return numbered
