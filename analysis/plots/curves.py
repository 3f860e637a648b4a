"""Learning curves with standard-error bands, of prediction errors or of any logged metric."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from ray_experiments.analysis.formatting import escape_mathtext
from ray_experiments.analysis.plots import scales
from ray_experiments.analysis.plots.chart import Page, add_note, create_panel_figure
from ray_experiments.analysis.plots.line_styles import BUILT_IN_STYLES, LineStyle
from ray_experiments.analysis.plots.scales import Scale

MARKERS_PER_CURVE = 5
MAX_UNCROWDED_CURVES = (
    6  # With more curves than this, later lines would hide the markers of earlier ones.
)
INITIAL_FRACTION = 0.05  # In this first share of a curve, outliers may leave the plot.
FIXED_POINTS = {
    "TD fixed point": LineStyle(BUILT_IN_STYLES["TD"].color, "", (0, (5, 2.5))),
    "Emphatic fixed point": LineStyle(BUILT_IN_STYLES["ETD"].color, "", (0, (2.5, 1.5))),
}


class Curve(NamedTuple):
    """A mean over runs, with its standard error, at each of `x`.

    `complete` is how many of the points every run has reached. None means all of them.
    """

    label: str
    style: LineStyle
    x: np.ndarray
    mean: np.ndarray
    stderr: np.ndarray
    complete: int | None = None


class Panel(NamedTuple):
    """One panel's curves. `fixed_points` are the errors at TD's and at the emphatic fixed point."""

    title: str
    curves: Sequence[Curve]
    fixed_points: tuple[float, float] | None = None


def plot_error_curves(
    title: str, panels: Sequence[Panel], measure: str, first_error: float, page: Page
) -> Figure:
    """Plot curves of the error `measure`, which equals `first_error` before learning."""
    curves = [curve for panel in panels for curve in panel.curves]
    return plot_curves(title, panels, *fit_error_scales(curves, measure, first_error), page)


def fit_error_scales(
    curves: Sequence[Curve], measure: str, first_error: float
) -> tuple[Scale, Scale]:
    """Fit the x and y scales to curves of an error against steps."""
    curves = [curve for curve in curves if len(curve.x)]
    means = np.concatenate([[], *(curve.mean for curve in curves)])
    rises = any(not curve.mean[-1] <= first_error for curve in curves)
    y = scales.fit_errors(measure, means, first_error, rises)
    # A point stands for the steps up to the next, so a run ends one interval after its last point.
    end = max((2 * c.x[-1] - c.x[-2] if len(c.x) > 1 else 1 for c in curves), default=1)
    if curves and not any(np.isfinite(curve.mean[-1]) for curve in curves):
        last_diverges = max(c.x[np.isfinite(c.mean).sum()] for c in curves)
        end = min(end, math.ceil(1.5 * last_diverges))
    return scales.fit_integer("Steps", np.array([0, end]), margin=0.025), y


def fit_metric_scales(
    curves: Sequence[Curve], x_label: str, y_label: str, higher_is_better: bool | None
) -> tuple[Scale, Scale]:
    """Fit the x and y scales to curves of a logged metric.

    So that a bad first episode or a collapsed curve cannot flatten the rest, the y scale is only
    guaranteed to contain the better half of the curves, after their initial points. If
    `higher_is_better` is None, it contains all curves after their initial points.
    """
    x = scales.fit_integer(x_label, np.concatenate([[0], *(curve.x for curve in curves)]), 0.01)
    later = [_drop_initial_points(curve.mean) for curve in curves if len(curve.x)]
    starts = [mean[:1] for mean in later]
    if higher_is_better is not None:
        later.sort(key=lambda mean: mean[-1], reverse=higher_is_better)
        later = later[: math.ceil(len(later) / 2)]
    required = np.concatenate([[], *later, *starts])
    return x, scales.fit_without_outliers(y_label, _compute_band_edges(curves), required)


def _compute_band_edges(curves: Sequence[Curve]) -> np.ndarray:
    """Return the top and the bottom of the band at every point of the curves."""
    with np.errstate(invalid="ignore", over="ignore"):
        edges = [c.mean + sign * np.nan_to_num(c.stderr) for c in curves for sign in (-1, 1)]
    return np.concatenate([[], *edges])


def _drop_initial_points(mean: np.ndarray) -> np.ndarray:
    return mean[math.ceil(INITIAL_FRACTION * len(mean)) :] if len(mean) > 4 else mean


def plot_curves(title: str, panels: Sequence[Panel], x: Scale, y: Scale, page: Page) -> Figure:
    """Plot `panels` on the scales `x` and `y`, with a shared legend."""
    legend = {curve.label: curve.style for panel in panels for curve in panel.curves}
    levels = np.array([panel.fixed_points for panel in panels if panel.fixed_points])
    for (label, style), errors in zip(FIXED_POINTS.items(), levels.T, strict=False):
        legend[label if y.contains(errors).any() else f"{label} (off the scale)"] = style
    aspect = None
    if len(panels) > 1:
        aspect = 0.5 if page.narrow else 1.05
    titles = [panel.title for panel in panels]
    columns = 1 if page.narrow else min(len(panels), 4)
    figure, all_axes = create_panel_figure(page, title, titles, x, y, legend, columns, aspect)
    for axes, panel in zip(all_axes, panels, strict=True):
        draw_panel(axes, panel, y)
    return figure


def draw_panel(axes: Axes, panel: Panel, y: Scale) -> None:
    """Draw a labelled line and a band for each curve, in sizes that follow the rcParams."""
    for index, curve in enumerate(panel.curves):
        line = _draw_curve(axes, curve, y, marker_offset=(index + 0.5) / len(panel.curves))
        if len(panel.curves) > MAX_UNCROWDED_CURVES:
            _repeat_markers_on_top(axes, line)
    for (label, style), error in zip(FIXED_POINTS.items(), panel.fixed_points or (), strict=False):
        line = axes.axhline(error, label=label, **style.to_kwargs())
        line.set_linewidth(0.8 * line.get_linewidth())
    if not any(np.isfinite(curve.mean[-1:]).any() for curve in panel.curves):
        has_points = any(len(curve.x) for curve in panel.curves)
        add_note(axes, "all diverged" if has_points else "no finite value is stored")


@np.errstate(invalid="ignore", over="ignore")
def _draw_curve(axes: Axes, curve: Curve, y: Scale, marker_offset: float) -> Line2D:
    """Draw `curve`. `marker_offset` staggers markers, so coinciding curves stay visible."""
    complete = len(curve.x) if curve.complete is None else curve.complete
    x, mean, stderr = curve.x[:complete], curve.mean[:complete], curve.stderr[:complete]
    color = curve.style.color

    # The band of a curve that has left the plot would tint the whole panel.
    banded = np.isfinite(stderr) & y.contains(mean)
    if banded.any():
        lower, upper = y.clip(mean - stderr), y.clip(mean + stderr)
        axes.fill_between(x, lower, upper, where=banded, color=color, alpha=0.16, linewidth=0)

    marked = np.unique(
        ((np.arange(MARKERS_PER_CURVE) + marker_offset) / MARKERS_PER_CURVE * complete).astype(int)
    )
    markers: dict[str, Any] = {"markevery": list(marked[:complete]), "markeredgecolor": "white"}
    [line] = axes.plot(
        x, y.clip(mean), label=escape_mathtext(curve.label), **curve.style.to_kwargs(), **markers
    )
    width = line.get_linewidth()
    line.set(markersize=4.7 * width, markeredgewidth=width / 4)
    if complete > 200:
        line.set_linewidth(0.7 * width)

    if complete < len(curve.x):
        rest = slice(max(complete - 1, 0), None)
        marker = "o" if len(curve.x) == 1 else ""
        axes.plot(curve.x[rest], y.clip(curve.mean[rest]), ":", marker=marker, color=color)
    return line


def _repeat_markers_on_top(axes: Axes, line: Line2D) -> None:
    markers = Line2D(line.get_xdata(), line.get_ydata(), markevery=line.get_markevery())
    markers.update_from(line)
    markers.set(linestyle="", label="_markers", zorder=line.get_zorder() + 0.2)
    axes.add_line(markers)
