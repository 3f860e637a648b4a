"""Matplotlib figures on request: those of `Results.figures`, `Results.plot` and `rlsweep plot`."""

import logging
from collections.abc import Sequence
from typing import NamedTuple, cast

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ray_experiments.analysis.formatting import pluralize
from ray_experiments.analysis.plots.chart import get_page
from ray_experiments.analysis.statistics.summary import Summary
from ray_experiments.core.family import SupportsFixedPoints
from ray_experiments.errors import InputError
from ray_experiments.reporting.charts import MAX_CURVES, iterate_study_charts
from ray_experiments.reporting.curves import (
    CurveOptions,
    CurvePlot,
    Experiment,
    build_curve_plot,
    get_curve_labels,
    get_figure_titles,
    load_experiments,
    make_unique,
)
from ray_experiments.results.instances import Chosen
from ray_experiments.results.results import StudyResults
from ray_experiments.results.summary import build_summary

MAX_PLOTTED_CURVES = 100

log = logging.getLogger(__name__)


class CurveGroup(NamedTuple):
    """The curves of one task in one results directory, or of one directory of course logs.

    Attributes:
        title: Names the study and, if need be, the task. It is empty for the course's logs.
        fresh: Whether the curves are of runs on fresh seeds.
        fixed_points: The errors at the TD and emphatic fixed points, if the curves share those.
    """

    title: str
    experiments: list[Experiment]
    task: str = ""
    fresh: bool = False
    fixed_points: tuple[float, float] | None = None

    @property
    def heading(self) -> str:
        """The title of a figure of this group alone."""
        if not self.title:
            return ""
        return f"{self.title}: learning curves" + (" of fresh runs" if self.fresh else "")


def load_curve_groups(
    results: StudyResults,
    keys: Sequence[int],
    max_count: int | None = None,
    fresh: bool | None = None,
) -> list[CurveGroup]:
    """Return a group for each task on which an instance in `keys` has a stored run.

    Args:
        results: The study.
        keys: The instances, whose curves keep this order.
        max_count: If a task has more instances, only its best are taken, with a warning.
        fresh: Whether to take the runs on fresh seeds. Default: if all have been rerun.
    """
    parts, groups = results.split(), []
    for part, title in zip(parts, get_figure_titles(results, parts), strict=True):
        stored = pd.Index(keys, dtype="int64").intersection(part.instances.index, sort=False)
        if stored.empty:
            continue
        summary = build_summary(part)
        rows = summary.all_instances.loc[stored]
        if max_count is not None and len(rows) > max_count:
            rows = _limit_rows(summary, rows)
        rerun = summary.has_fresh(rows.index)
        if fresh and not rerun:
            raise InputError("only winners that have been rerun have fresh runs")
        is_fresh = rerun if fresh is None else fresh
        experiments = load_experiments(part, rows, get_curve_labels(summary, rows), is_fresh)
        family, points = part.get_instance_family(rows.index[0]), None
        if isinstance(family, SupportsFixedPoints):
            points = family.compute_fixed_points(part, rows.index.tolist(), is_fresh)
        groups.append(CurveGroup(title, experiments, part.plan.tasks[0], is_fresh, points))
    return groups


def build_group_plot(
    groups: Sequence[CurveGroup], legend: Sequence[str] | None, options: CurveOptions
) -> CurvePlot:
    """Plot the curves of all `groups` together, with the fixed points if there is one group."""
    plot = build_curve_plot(_combine_groups(groups, legend), options)
    return plot._replace(fixed_points=groups[0].fixed_points) if len(groups) == 1 else plot


def _combine_groups(groups: Sequence[CurveGroup], legend: Sequence[str] | None) -> list[Experiment]:
    """Return the experiments of all `groups`, with unique labels.

    `legend` has a name for each curve, or for each group. By default groups go by their titles.
    """
    experiments = [experiment for group in groups for experiment in group.experiments]
    if legend and len(legend) == len(experiments):
        labels = list(legend)
    elif legend and len(legend) != len(groups):
        raise InputError(
            f"the legend has {pluralize(len(legend), 'name')}, for "
            f"{pluralize(len(groups), 'curve group')} with {pluralize(len(experiments), 'curve')}"
        )
    else:
        names = legend or [group.title if len(groups) > 1 else "" for group in groups]
        labels = [
            _get_group_label(name, group, experiment)
            for name, group in zip(names, groups, strict=True)
            for experiment in group.experiments
        ]
    labelled = zip(experiments, make_unique(labels), strict=True)
    return [experiment._replace(label=label) for experiment, label in labelled]


def _get_group_label(group_name: str, group: CurveGroup, experiment: Experiment) -> str:
    if not group_name:
        return experiment.label
    return group_name if len(group.experiments) == 1 else f"{group_name}: {experiment.label}"


def _limit_rows(summary: Summary, rows: pd.DataFrame) -> pd.DataFrame:
    """Return each algorithm's best of `rows`, or the best few if they are of one algorithm."""
    ordered = summary.all_instances.loc[[*summary.ordered.index, *summary.pruned.index]]
    best_first = ordered[ordered.index.isin(rows.index)]
    selected, description = best_first.drop_duplicates("algorithm"), "each algorithm's best"
    if len(selected) == 1:
        selected, description = best_first.head(MAX_CURVES), f"the best {MAX_CURVES}"
    log.warning("%s match, so only %s are drawn.", pluralize(len(rows), "instance"), description)
    return rows[rows.index.isin(selected.index)]


def build_figures(results: StudyResults, size: str = "screen") -> dict[str, Figure]:
    """Return the study's newly drawn figures, by file stem. Nothing is written.

    Args:
        results: The study.
        size: "screen", "paper" for one column of a journal, or "double-column".
    """
    page = get_page(size)
    with page.apply_style():
        return {chart.name: chart.figure for _, chart in iterate_study_charts(results, page)}


def plot_curves(
    results: StudyResults,
    chosen: Chosen = None,
    ax: Axes | None = None,
    *,
    value: str | None = None,
    x: str | None = None,
    legend: Sequence[str] | None = None,
    fresh: bool | None = None,
    smooth: int = 1,
    xlim: Sequence[float] | None = None,
    ylim: Sequence[float] | None = None,
    log_x: bool = False,
    log_y: bool = False,
    size: str = "screen",
) -> Figure:
    """Draw instances' learning curves, each with a band of one standard error.

    Args:
        results: The study.
        chosen: Rows of one of its tables, one row, or their keys. Default: `results.best`.
        ax: The axes to draw on. Default: those of a new figure.
        value: The logged metric to draw. Default: the one that is scored.
        x: The logged column to draw it against. Default: iterations or steps.
        legend: A name for each curve.
        fresh: Whether to draw the runs on fresh seeds. Default: if all the chosen were rerun.
        smooth: Each point becomes the mean of this many, up to and including itself.
        xlim: The lower and upper limit of the x axis.
        ylim: The same for the y axis.
        log_x: Whether the x axis is logarithmic.
        log_y: The same for the y axis.
        size: Of a new figure: "screen", "paper" or "double-column".

    Returns:
        The new figure, or the one that `ax` is in.
    """
    options, page = CurveOptions(value, x, xlim, ylim, log_x, log_y, smooth), get_page(size)
    keys = results.get_keys_or_best(chosen)
    if len(keys) > MAX_PLOTTED_CURVES:
        raise InputError(
            f"{len(keys):,} instances are chosen. One plot takes up to {MAX_PLOTTED_CURVES}"
        )
    groups = load_curve_groups(results, keys, fresh=fresh)
    if sum(len(group.experiments) for group in groups) < len(keys):
        raise InputError("some of the chosen instances have no stored run in this study")
    curves = build_group_plot(groups, legend, options)
    if ax is not None:
        curves.draw_on(ax)
        return cast(Figure, ax.get_figure(root=True))
    with page.apply_style():
        title = groups[0].heading if len(groups) == 1 else results.plan.name
        return curves.to_chart("learning-curves", title, page).figure
