"""Figures of a whole grid: heat maps over two parameters, and the waterfall of all instances."""

from collections.abc import Iterator

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

from ray_experiments.analysis.formatting import (
    escape_mathtext,
    format_instance_score,
    format_percent,
    format_value,
    get_symbol,
)
from ray_experiments.analysis.plots import scales
from ray_experiments.analysis.plots.chart import (
    Chart,
    Page,
    create_panel_figure,
    measure_text_width,
)
from ray_experiments.analysis.plots.line_styles import (
    GREY,
    GRID_COLOR,
    TEXT_COLOR,
    VERMILLION,
    LineStyle,
    assign_algorithm_styles,
)
from ray_experiments.analysis.plots.scales import Scale, find_levels
from ray_experiments.analysis.statistics.parameters import compute_importance
from ray_experiments.analysis.statistics.summary import Summary

DEFAULT_AXES = ("learning_rate", "batch_size")
LABELS = {"learning_rate": "Learning rate", "batch_size": "Batch size"}
MAX_AXIS_LABELS = 12
# With more values on an axis, borders would hide the cells. A PDF then has them as an image.
MAX_OUTLINED_LEVELS = 60
MIN_FONT_RATIO = 0.55  # of the page's. In a large grid, cells that would need less have no text.

FIRST_ERROR_STYLE = LineStyle(GREY, "", (0, (4, 2)))
MAX_VECTOR_DOTS = 3000  # More would make a PDF large and slow, so they go in it as an image.
WATERFALL_CAPTION = (
    "Each dot is an instance. The unstable ones, which do no better than the error before "
    "learning, are gathered above the dashed line, under their share of the algorithm's."
)


def plot_heat_maps(summary: Summary, page: Page) -> Iterator[Chart]:
    """Plot a heat map for each algorithm whose grid sweeps two or more parameters."""
    if summary.searched:
        return
    algorithms = [name for name, swept in summary.swept.items() if len(swept) >= 2]
    for algorithm in algorithms:
        name = f"heat-map-{algorithm}" if len(algorithms) > 1 else "heat-map"
        yield _plot_heat_map(summary, algorithm, name, page)


def _choose_axes(summary: Summary, rows: pd.DataFrame, swept: list[str]) -> tuple[str, str]:
    """Choose the two most important parameters, with the one of more values along x."""
    scores = rows[summary.score].to_numpy()
    by_importance = sorted(
        swept, key=lambda name: -compute_importance(find_levels(rows[name]).codes, scores)
    )
    chosen = [name for name in swept if name in by_importance[:2]]
    if set(chosen) == set(DEFAULT_AXES):
        return DEFAULT_AXES
    x_name, y_name = sorted(chosen, key=lambda name: -len(find_levels(rows[name]).values))
    return x_name, y_name


def _plot_heat_map(summary: Summary, algorithm: str, name: str, page: Page) -> Chart:
    rows = summary.ordered[summary.ordered["algorithm"] == algorithm]
    x_name, y_name = _choose_axes(summary, rows, summary.swept[algorithm])
    x_levels, y_levels = (
        find_levels(rows[axis], summary.get_missing_label(axis)) for axis in (x_name, y_name)
    )
    positions = pd.DataFrame({"column": x_levels.codes, "row": y_levels.codes}).drop_duplicates()
    cells = rows.loc[positions.index]  # Rows are in order, so each cell has its best instance.
    x = scales.fit_categorical(
        LABELS.get(x_name, get_symbol(x_name)), x_levels.texts, MAX_AXIS_LABELS
    )
    y = scales.fit_categorical(
        LABELS.get(y_name, get_symbol(y_name)), y_levels.texts, MAX_AXIS_LABELS
    )
    shape = len(y_levels.values), len(x_levels.values)
    labeled = cells.head(0) if max(shape) > MAX_OUTLINED_LEVELS else cells

    if summary.goal is None:
        heading, darkness = summary.score_label, _compute_darkness(summary, cells)
        caption = f"{heading} of {algorithm}, with one standard error."
        texts = _format_score_cells(summary, labeled)
    else:
        heading, darkness = f"Runs that reach {summary.goal:g}", cells["reached"].to_numpy()
        caption = (
            f"How many of {algorithm}'s runs reach {summary.goal:g}, and under that, the share of "
            "their later iterations that stay there."
        )
        texts = [_format_goal_cell(cell) for _, cell in labeled.iterrows()]

    aspect = float(np.clip(0.6 * shape[0] / shape[1], 0.4, 0.9)) * (1.3 if page.narrow else 1)
    title = f"{summary.name}: {algorithm} by {get_symbol(x_name)} and {get_symbol(y_name)}"
    figure, [axes] = create_panel_figure(page, title, [heading], x, y, aspect=aspect)
    _draw_cells(axes, positions, darkness, shape, page)
    if texts:
        _write_cells(axes, positions, darkness, texts, shape, page)
    caption += " Darker is better."
    for column, row in positions[positions.index.isin(summary.best.index)].to_numpy():
        outline = Rectangle((column - 0.5, row - 0.5), 1, 1, fill=False, clip_on=False, zorder=3)
        outline.set(edgecolor=VERMILLION, linewidth=2 * page.line_width)
        axes.add_patch(outline)
        caption += " The best is outlined."
    if len(summary.swept[algorithm]) > 2:
        caption += (
            " These are its two most important parameters. Each cell shows its best instance."
        )
    return Chart(name, caption, figure, needs_whole_grid=True)


def _compute_darkness(summary: Summary, cells: pd.DataFrame) -> np.ndarray:
    """Map scores to [0, 1], from the worst to the best, and diverged instances to NaN."""
    scores = cells[summary.score].to_numpy()
    scale = scales.fit_scores("", scores, summary.higher_is_better)
    share = np.clip((scale.clip(scores) - scale.low) / (scale.high - scale.low), 0, 1)
    return np.where(np.isfinite(scores), share if summary.higher_is_better else 1 - share, np.nan)


def _format_score_cells(summary: Summary, cells: pd.DataFrame) -> list[str]:
    return [
        format_instance_score(row, summary.score).replace(" ±", "\n±")
        for row in cells.to_dict("records")
    ]


def _format_goal_cell(cell: pd.Series) -> str:
    reached = f"{round(cell['reached'] * cell['runs'])} of {cell['runs']}"
    if cell.get("failed_runs"):
        return f"{reached}\nfailed"
    if cell["diverged"]:
        return f"{reached}\ndiverged"
    if pd.isna(cell.get("stayed")):
        return reached
    return f"{reached}\n{format_percent(cell['stayed'])} stay"


def _draw_cells(
    axes: Axes, positions: pd.DataFrame, darkness: np.ndarray, shape: tuple[int, int], page: Page
) -> None:
    grid = np.full(shape, np.nan)
    grid[positions["row"], positions["column"]] = darkness
    edges = np.arange(shape[1] + 1) - 0.5, np.arange(shape[0] + 1) - 0.5
    color_map = mpl.colormaps["Blues"].with_extremes(bad=GRID_COLOR)
    # These limits leave out the ends of the color map, which are too pale and too dark.
    mesh = axes.pcolormesh(*edges, grid, cmap=color_map, vmin=-0.07, vmax=1.12)
    if max(shape) > MAX_OUTLINED_LEVELS:
        mesh.set(rasterized=True, snap=False)
    else:
        line_width = page.line_width * min(1, MAX_AXIS_LABELS / max(shape))
        mesh.set(edgecolor="white", linewidth=line_width)
    axes.grid(visible=False)


def _write_cells(
    axes: Axes,
    positions: pd.DataFrame,
    darkness: np.ndarray,
    texts: list[str],
    shape: tuple[int, int],
    page: Page,
) -> None:
    """Write each cell's text, in a font that is small enough for the longest."""
    width, height = axes.bbox.width / page.dpi / shape[1], axes.bbox.height / page.dpi / shape[0]
    widest = measure_text_width(max("\n".join(texts).splitlines(), key=len, default="0"), page)
    shrink = min(1, 0.85 * width / widest, height / (2.6 * page.font_size / 72))
    if shrink < MIN_FONT_RATIO and max(shape) > MAX_AXIS_LABELS:
        return
    for (column, row), dark, text in zip(positions.to_numpy(), darkness, texts, strict=True):
        text_color = "white" if dark > 0.6 else TEXT_COLOR
        size = shrink * page.font_size
        axes.text(column, row, text, ha="center", va="center", color=text_color, size=size)


def plot_waterfall(summary: Summary, page: Page) -> Chart:
    """Plot a column of dots per algorithm, in a panel for the lowest λ and in one for all."""
    instances, algorithms = summary.instances, summary.algorithms
    panels, aspect = {"": instances}, None
    if len(summary.traces) > 1:
        min_trace = summary.traces[0]
        heading = f"{summary.trace_symbol} = {format_value(min_trace)}"
        panels = {
            heading: summary.filter_by_trace(instances, min_trace),
            "All instances": instances,
        }
        aspect = 0.5 if page.narrow else 0.3

    # Stable instances lie below the first error. The axis goes on above it, for the unstable ones.
    first_error = summary.first_error if summary.first_error > 0 else 1.0
    errors = instances["auc"][~instances["unstable"]].to_numpy()
    stable = scales.fit_errors(f"Mean {summary.measure} (auc)", errors, first_error)
    stable = stable._replace(high=first_error)
    y = stable._replace(high=float(stable.interpolate(1.26)))
    x = scales.fit_categorical("", algorithms)

    title, legend = f"{summary.name}: every instance", {"error before learning": FIRST_ERROR_STYLE}
    figure, all_axes = create_panel_figure(page, title, list(panels), x, y, legend, 1, aspect)
    all_axes[0].set_yticks([tick for tick in all_axes[0].get_yticks() if stable.contains(tick)])
    for axes, rows in zip(all_axes, panels.values(), strict=True):
        axes.axhline(first_error, linewidth=0.8 * page.line_width, **FIRST_ERROR_STYLE.to_kwargs())
        _draw_dots(axes, rows, algorithms, stable, page)
    return Chart("waterfall", WATERFALL_CAPTION, figure, needs_whole_grid=True)


def _draw_dots(
    axes: Axes, rows: pd.DataFrame, algorithms: list[str], stable: Scale, page: Page
) -> None:
    styles, jitter = assign_algorithm_styles(algorithms), np.random.default_rng(0)
    for algorithm, algorithm_rows in rows.groupby("algorithm"):
        column, count, unstable = (
            algorithms.index(algorithm),
            len(algorithm_rows),
            algorithm_rows["unstable"].to_numpy(),
        )
        xs = column + jitter.uniform(-0.33, 0.33, count) * min(1, (count - 1) / 15)
        unstable_ys = stable.interpolate(jitter.uniform(1.04, 1.12, count))
        axes.plot(
            xs,
            np.where(unstable, unstable_ys, algorithm_rows["auc"].to_numpy().clip(min=stable.low)),
            "o",
            label=escape_mathtext(algorithm),
            color=styles[algorithm].color,
            alpha=0.9 if count < 50 else 0.6,
            markersize=page.font_size * np.clip(1.1 * count**-0.24, 0.16, 0.6),
            rasterized=len(rows) > MAX_VECTOR_DOTS,
        )
        height = float(stable.interpolate(1.19))
        axes.text(column, height, format_percent(unstable.mean()), ha="center", va="center")
