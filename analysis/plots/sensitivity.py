"""Scores against parameters: sensitivity curves for a grid, and scatter plots for a search."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from ray_experiments.analysis.formatting import escape_mathtext, format_value, get_symbol
from ray_experiments.analysis.plots import scales
from ray_experiments.analysis.plots.chart import (
    Chart,
    Page,
    add_note,
    create_panel_figure,
    sample_ordered_colors,
)
from ray_experiments.analysis.plots.line_styles import (
    BLUE,
    TEXT_COLOR,
    VERMILLION,
    LineStyle,
    assign_algorithm_styles,
    assign_series_styles,
)
from ray_experiments.analysis.plots.scales import Scale, find_levels, fit_parameter
from ray_experiments.analysis.statistics.summary import TRACES, Summary

BEST_MARKER = LineStyle(TEXT_COLOR, "*", "")
MAX_VECTOR_DOTS = 2000  # More would make a PDF large and slow, so they go in it as an image.

STEP_SIZES = ("alpha", "learning_rate", "lr")
NO_TRACE = -1  # in place of λ, for an algorithm that has none
MAX_LEGEND_ENTRIES = 16  # entries for a parameter's values
MAX_MARKED_LINES = 5  # With more lines than this in a panel, markers would crowd it.
REFERENCES = {"beta": ("ETD", "TD")}  # ETDLB becomes these at β = γ and at β = 0.
LEGEND_NOTE = (
    "Bars are one standard error. A triangle on the edge marks an instance that is off the scale, "
    "diverged or failed."
)


class ScoreLine(NamedTuple):
    """One line of a panel. `keys` are its instances, which differ only in the parameter."""

    label: str
    style: LineStyle
    keys: pd.Index


def _plot_score_lines(
    summary: Summary,
    title: str,
    parameter: str,
    panels: Mapping[str, Sequence[ScoreLine]],
    legend: Mapping[str, LineStyle],
    page: Page,
) -> Figure:
    """Plot scores against `parameter`. `panels` maps each panel's title to its lines."""
    keys = np.unique(np.concatenate([line.keys for lines in panels.values() for line in lines]))
    rows = summary.instances.loc[keys]
    x, positions = fit_parameter(parameter, rows[parameter])
    y = _fit_score_scale(summary, rows)
    points = np.c_[positions, rows[summary.score], rows[f"{summary.score}_stderr"]]
    figure, all_axes = create_panel_figure(
        page, f"{summary.name}: {title}", list(panels), x, y, legend
    )
    for axes, lines in zip(all_axes, panels.values(), strict=True):
        # Lines with markers are the ones to follow, so they are drawn last, on top.
        lines = sorted(lines, key=lambda line: bool(line.style.marker))
        line_points = [points[np.searchsorted(keys, line.keys)] for line in lines]
        _draw_lines(axes, lines, [array[array[:, 0].argsort()] for array in line_points], y, page)
    return figure


def _fit_score_scale(summary: Summary, rows: pd.DataFrame) -> Scale:
    """Fit the y scale to the scores of `rows`."""
    scores = rows[summary.score].to_numpy()
    if np.isnan(summary.first_error):
        stderr = rows[f"{summary.score}_stderr"].to_numpy()
        return scales.fit_scores(summary.score_label, scores, summary.higher_is_better, stderr)
    nothing_learns = not (scores < summary.first_error).any()
    return scales.fit_errors(summary.score_label, scores, summary.first_error, nothing_learns)


@np.errstate(invalid="ignore", over="ignore")
def _draw_lines(
    axes: Axes, lines: Sequence[ScoreLine], points: Sequence[np.ndarray], y: Scale, page: Page
) -> None:
    """Draw `lines`. `points` has an array of (x, score, stderr) rows for each line."""
    bars, colors = [], []
    for line, (xs, scores, stderr) in zip(lines, (array.T for array in points), strict=True):
        style = line.style
        if len(xs) == 1:
            style = style._replace(marker=style.marker or "o")
        axes.plot(
            xs,
            y.clip(scores),
            label=escape_mathtext(line.label),
            linewidth=page.line_width * (1 if style.marker else 0.75),
            markersize=page.font_size * (0.36 if len(xs) > 8 else 0.55),
            **style.to_kwargs(),
        )
        # All of a line's bars are one path with gaps, which is quicker to draw than one for each.
        gap = np.full((len(xs), 2), np.nan)
        ends = np.c_[xs, y.clip(scores - stderr), xs, y.clip(scores + stderr), gap]
        bars.append(ends[y.contains(scores) & (stderr > 0)].reshape(-1, 2))
        colors += [style.color] * len(xs)
    bar_colors = [line.style.color for line in lines]
    collection = LineCollection(bars, colors=bar_colors, linewidth=page.line_width / 2, zorder=1.4)
    axes.add_collection(collection, autolim=False)

    xs, scores, _ = np.concatenate(points).T
    _mark_off_scale(axes, xs, scores, colors, y)
    if not y.contains(scores).any():
        add_note(axes, "no finite score" if np.isinf(scores).all() else "all off the scale")


def _mark_off_scale(
    axes: Axes, xs: np.ndarray, scores: np.ndarray, colors: Sequence[str], y: Scale
) -> None:
    """Draw a triangle on the panel's top or bottom edge for each score outside `y`."""
    for beyond, edge, marker in ((scores > y.high, 1, "^"), (scores < y.low, 0, "v")):
        # Triangles in one place hide each other, so only the last is drawn.
        color_by_x = dict(zip(xs[beyond], np.array(colors)[beyond], strict=True))
        for color in dict.fromkeys(color_by_x.values()):
            positions = [
                position for position, other_color in color_by_x.items() if other_color == color
            ]
            axes.plot(
                positions,
                [edge] * len(positions),
                marker,
                color=color,
                transform=axes.get_xaxis_transform(),
                clip_on=False,
                zorder=3,
            )


def _plot_search(summary: Summary, page: Page) -> Iterator[Chart]:
    """Plot the score against each searched parameter, with a panel for each algorithm."""
    for parameter in summary.varied:
        yield _plot_search_parameter(summary, parameter, page)


def _plot_search_parameter(summary: Summary, parameter: str, page: Page) -> Chart:
    algorithms = [name for name, swept in summary.swept.items() if parameter in swept]
    rows = summary.instances[summary.instances["algorithm"].isin(algorithms)]
    nullable = [name for name in algorithms if summary.is_nullable(name, parameter)]
    rows = rows[rows[parameter].notna() | rows["algorithm"].isin(nullable)]
    x, positions = fit_parameter(parameter, rows[parameter])
    y = _fit_score_scale(summary, rows)
    legend = {"best": BEST_MARKER} if len(summary.best) else {}
    title = f"{summary.name}: search over {get_symbol(parameter)}"
    figure, panels = create_panel_figure(page, title, algorithms, x, y, legend)
    styles = assign_algorithm_styles(summary.algorithms)
    for axes, algorithm in zip(panels, algorithms, strict=True):
        algorithm_rows = rows[rows["algorithm"] == algorithm]
        xs, scores = (
            positions[algorithm_rows.index].to_numpy(),
            y.clip(algorithm_rows[summary.score].to_numpy()),
        )
        color, best = styles[algorithm].color, algorithm_rows.index.isin(summary.best.index)
        axes.plot(xs, scores, "o", color=color, alpha=0.6, rasterized=len(xs) > MAX_VECTOR_DOTS)
        [star] = axes.plot(xs[best], scores[best], label="best", **BEST_MARKER.to_kwargs())
        star.set(markersize=1.2 * page.font_size, markeredgecolor="white", markeredgewidth=0.5)
        _mark_off_scale(axes, xs, scores, [color] * len(xs), y)
    caption = (
        f"{summary.score_label} of each instance that the search tried, against "
        f"{get_symbol(parameter)}. A triangle marks an instance that is off the scale, "
        "diverged or failed."
    )
    return Chart(f"search-{parameter}", caption, figure, needs_whole_grid=True)


def plot_sensitivity(summary: Summary, page: Page) -> Iterator[Chart]:
    """Plot the score against each algorithm's main parameter, and by each other swept one.

    A search has no grid to draw lines through, and gets scatter plots instead.
    """
    if summary.searched:
        yield from _plot_search(summary, page)
        return
    main = {
        algorithm: _choose_main_parameter(summary, algorithm) for algorithm in summary.algorithms
    }
    for x in dict.fromkeys(name for name in main.values() if name):
        # An algorithm that sweeps nothing is shown too, as one point, if it has this parameter.
        has_x = set(summary.instances.dropna(subset=x)["algorithm"])
        algorithms = [a for a in main if main[a] == x or (main[a] is None and a in has_x)]
        yield _plot_by_trace(summary, algorithms, x, page)
        for other in summary.varied:
            sweeping = [a for a in algorithms if other in summary.swept[a]]
            if sweeping and other not in (x, *TRACES):
                yield _plot_by_parameter(summary, sweeping, x, other, page)


def _choose_main_parameter(summary: Summary, algorithm: str) -> str | None:
    """Choose the step size if it is swept, else the first swept number, with λ last."""
    swept = summary.swept[algorithm]
    swept = [name for name in swept if summary.is_nullable(algorithm, name)] or swept
    for step_size in STEP_SIZES:
        for name in swept:
            if name.rpartition(".")[2] == step_size:  # Hydra's names are like `optim.lr`.
                return name
    rows = _select_rows(summary, [algorithm])
    return min(
        swept, key=lambda name: (name in TRACES, not find_levels(rows[name]).numeric), default=None
    )


def _plot_by_trace(summary: Summary, algorithms: list[str], x: str, page: Page) -> Chart:
    """Plot the score against `x`, with a line for each λ, or one line without λ."""
    rows = _select_rows(summary, algorithms)
    trace = summary.trace.loc[rows.index].fillna(NO_TRACE)
    if x in TRACES:
        trace[:] = NO_TRACE
    styles = _assign_trace_styles(sorted(trace[trace != NO_TRACE].unique()))
    labels = {value: f"λ = {format_value(value)}" for value in styles}
    algorithm_styles = assign_algorithm_styles(summary.algorithms)
    panels: dict[str, list[ScoreLine]] = {algorithm: [] for algorithm in algorithms}
    for algorithm, value, keys in _find_best_lines(summary, rows, x, trace):
        style = styles.get(value, algorithm_styles[algorithm])
        panels[algorithm].append(ScoreLine(labels.get(value, algorithm), style, keys))

    caption = f"{summary.score_label} against {get_symbol(x)}"
    if styles:
        caption += f", with a curve for each {summary.trace_symbol.replace('=', 'or')}"
    caption += _describe_hidden_parameters(summary, algorithms, plotted=(x, *TRACES))
    legend = _downsample_legend({labels[value]: style for value, style in styles.items()})
    figure = _plot_score_lines(summary, f"sensitivity to {get_symbol(x)}", x, panels, legend, page)
    return Chart(_format_chart_name(x), f"{caption}. {LEGEND_NOTE}", figure, needs_whole_grid=True)


def _plot_by_parameter(
    summary: Summary, algorithms: list[str], x: str, other: str, page: Page
) -> Chart:
    """Plot the score against `x`, with a line for each value of `other`, at the lowest λ."""
    rows = _select_rows(summary, algorithms)
    references = _select_rows(summary, list(REFERENCES.get(other, ()))).dropna(subset=x)
    min_trace = summary.trace.loc[rows.index].min()
    at_trace = ""
    if x not in TRACES and not np.isnan(min_trace):
        rows = summary.filter_by_trace(rows, min_trace)
        references = summary.filter_by_trace(references, min_trace)
        at_trace = f" at λ = {format_value(min_trace)}"

    values = find_levels(rows[other], summary.get_missing_label(other))
    labels = [f"{get_symbol(other)} = {text}" for text in values.texts]
    styles = _assign_value_styles(labels, ordered=values.numeric)
    lines: dict[str, list[ScoreLine]] = {algorithm: [] for algorithm in algorithms}
    for algorithm, code, keys in _find_best_lines(summary, rows, x, values.codes):
        lines[algorithm].append(ScoreLine(labels[int(code)], styles[int(code)], keys))
    algorithm_styles = assign_algorithm_styles(summary.algorithms)
    reference_lines = [
        ScoreLine(algorithm, algorithm_styles[algorithm]._replace(linestyle="--"), keys)
        for algorithm, _, keys in _find_best_lines(summary, references, x, references["algorithm"])
    ]
    panels = {
        algorithm: own_lines + reference_lines
        for algorithm, own_lines in lines.items()
        if own_lines
    }

    caption = f"{summary.score_label} against {get_symbol(x)}{at_trace}"
    caption += f", with a curve for each {get_symbol(other)}"
    if reference_lines:
        caption += f", beside {' and '.join(line.label for line in reference_lines)}"
    caption += _describe_hidden_parameters(summary, algorithms, plotted=(x, other, *TRACES))
    legend = _downsample_legend(dict(zip(labels, styles, strict=True)))
    legend |= {line.label: line.style for line in reference_lines}
    title = f"sensitivity to {get_symbol(x)} and {get_symbol(other)}{at_trace}"
    figure = _plot_score_lines(summary, title, x, panels, legend, page)
    name = f"{_format_chart_name(x)}-by-{other}"
    return Chart(name, f"{caption}. {LEGEND_NOTE}", figure, needs_whole_grid=True)


def _select_rows(summary: Summary, algorithms: list[str]) -> pd.DataFrame:
    """Select the instances of `algorithms`, best first."""
    return summary.ordered[summary.ordered["algorithm"].isin(algorithms)]


def _find_best_lines(
    summary: Summary, rows: pd.DataFrame, x: str, group: pd.Series
) -> Iterator[tuple[str, float, pd.Index]]:
    """Find, per algorithm and `group` value, the line along `x` through the best instance.

    `rows` must be in order, best first.
    """
    if rows.empty:
        return
    others = [find_levels(rows[name]).codes for name in summary.varied if name != x]
    line = rows.groupby([rows["algorithm"], *others], sort=False).ngroup()
    best_line = line.groupby([rows["algorithm"], group]).transform("first")
    selected = line[line == best_line]
    by = [rows["algorithm"][selected.index], group[selected.index]]
    for (algorithm, value), keys in selected.groupby(by).groups.items():
        yield algorithm, value, keys


def _assign_trace_styles(values: list[float]) -> dict[float, LineStyle]:
    """Color the lowest λ blue, the highest red, and the others light to dark grey."""
    if len(values) < 2:
        return {}
    greys = [to_hex((grey, grey, grey)) for grey in np.linspace(0.8, 0.45, len(values))]
    styles = dict(zip(values, map(LineStyle, greys), strict=True))
    return styles | {values[0]: LineStyle(BLUE, "o"), values[-1]: LineStyle(VERMILLION, "o")}


def _assign_value_styles(labels: list[str], ordered: bool) -> list[LineStyle]:
    """Assign shades of one color map if `ordered`, and distinct colors otherwise."""
    if not ordered:
        styles = assign_series_styles(labels)
        return [styles[label] for label in labels]
    marker = "o" if len(labels) <= MAX_MARKED_LINES else ""
    return [LineStyle(color, marker) for color in sample_ordered_colors(len(labels))]


def _downsample_legend(legend: dict[str, LineStyle]) -> dict[str, LineStyle]:
    """Keep at most MAX_LEGEND_ENTRIES entries, evenly spaced from the first to the last."""
    entries = list(legend.items())
    kept = np.linspace(0, len(entries) - 1, min(len(entries), MAX_LEGEND_ENTRIES)).round()
    return dict(entries[int(index)] for index in kept)


def _describe_hidden_parameters(
    summary: Summary, algorithms: list[str], plotted: tuple[str, ...]
) -> str:
    """Return the caption suffix that names the swept parameters not in `plotted`."""
    swept = {name for algorithm in algorithms for name in summary.swept[algorithm]}
    hidden = [
        get_symbol(name) for name in summary.parameters if name in swept and name not in plotted
    ]
    return f", at the best {' or '.join(hidden)} for that curve" if hidden else ""


def _format_chart_name(x: str) -> str:
    return "sensitivity" if x == "alpha" else f"sensitivity-to-{x}"
