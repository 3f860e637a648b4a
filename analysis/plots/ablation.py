"""The figure of an ablation: each change's paired difference from the base, with its interval."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from ray_experiments.analysis.formatting import format_list
from ray_experiments.analysis.plots import scales
from ray_experiments.analysis.plots.chart import GREY, Chart, Page, create_panel_figure
from ray_experiments.analysis.plots.line_styles import LineStyle, assign_algorithm_styles
from ray_experiments.analysis.statistics.summary import Summary

ROW_HEIGHT = 2.0  # for one algorithm, in units of the font size
PANEL_WIDTH_SHARE = 0.7  # of its column, roughly. The changes' labels take the rest.
MAX_PANELS = 6  # in one figure. Further tasks go in further figures.
BOUNDS = ["difference", "difference_low", "difference_high"]


def plot_ablation(
    summaries: Sequence[Summary], differences: pd.DataFrame, page: Page
) -> Iterator[Chart]:
    """Plot `results.ablation`, with a panel for each task and a row for each change."""
    first, changes = summaries[0], list(differences["change"].unique())[::-1]
    algorithms = list(differences["algorithm"].unique())
    all_styles = assign_algorithm_styles(
        dict.fromkeys(name for summary in summaries for name in summary.algorithms)
    )
    styles = {name: all_styles[name]._replace(linestyle="-") for name in algorithms}
    score = f"{' or '.join(dict.fromkeys(entry.measure for entry in summaries))} ({first.score})"
    y = scales.fit_categorical("", changes, max_labels=len(changes))
    height = len(changes) * (ROW_HEIGHT + 0.6 * (len(styles) - 1)) * page.font_size / 72
    by_task = {str(task): rows for task, rows in differences.groupby("task", sort=False)}
    for number, tasks in enumerate(itertools.batched(by_task, MAX_PANELS, strict=False), 1):
        bounds = [np.append(by_task[task][BOUNDS].to_numpy(float), 0) for task in tasks]
        figure, all_axes = create_panel_figure(
            page,
            f"{first.name}: the effect of each change",
            tasks,
            [scales.fit_linear(f"Difference in {score}", values) for values in bounds],
            [y] * len(tasks),
            styles if len(styles) > 1 else None,
            columns=1,
            aspect=height / (PANEL_WIDTH_SHARE * page.width),
        )
        for axes, task in zip(all_axes, tasks, strict=True):
            _draw_panel(axes, by_task[task], changes, styles, page)
        caption = (
            f"The mean difference in {score} that each change makes to the base instance of "
            f"{format_list(algorithms)} on {format_list(tasks)}, on the same seeds; "
            f"{first.direction}. Any bars are 95% intervals."
        )
        yield Chart("ablation" + (f"-{number}" if number > 1 else ""), caption, figure)


def _draw_panel(
    axes: Axes,
    differences: pd.DataFrame,
    changes: list[str],
    styles: Mapping[str, LineStyle],
    page: Page,
) -> None:
    axes.axvline(0, color=GREY, linewidth=page.line_width / 2)
    for index, (algorithm, style) in enumerate(styles.items()):
        rows = differences[differences["algorithm"] == algorithm]
        offset = 0.7 * (0.5 - (index + 0.5) / len(styles))
        positions = rows["change"].map(changes.index).to_numpy(float) + offset
        axes.hlines(positions, rows["difference_low"], rows["difference_high"], color=style.color)
        [marks] = axes.plot(rows["difference"], positions, linestyle="", marker=style.marker)
        marks.set(color=style.color, markersize=0.6 * page.font_size)
        for position in positions[~np.isfinite(rows["difference"].to_numpy(float))]:
            # The x coordinate is a fraction of the panel, since 0 may lie at its edge.
            transform = axes.get_yaxis_transform()
            text = "diverged or failed"
            axes.text(0.02, position, text, color=style.color, va="center", transform=transform)
