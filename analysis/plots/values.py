"""Learned value functions beside the true one, as figures and as video frames."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ray_experiments.analysis.formatting import pluralize
from ray_experiments.analysis.plots import scales
from ray_experiments.analysis.plots.chart import (
    Chart,
    Page,
    create_panel_figure,
    sample_ordered_colors,
)
from ray_experiments.analysis.plots.line_styles import (
    TEXT_COLOR,
    LineStyle,
    assign_algorithm_styles,
)
from ray_experiments.analysis.plots.scales import MAX_MAGNITUDE
from ray_experiments.analysis.statistics.summary import Summary

MAX_STATES = 40  # side by side on an axis
MAX_VECTOR_RUNS = 500  # More lines would make a PDF large and slow, so they go in it as an image.
TRUE_VALUE = LineStyle(TEXT_COLOR, "", (0, (3, 1.5)))

MAX_SUBTASKS = 8

FrameUpdater = Callable[[np.ndarray], None]  # Puts one step's learned values into a figure.


class LearnedValues(NamedTuple):
    """One instance's values of every subtask's states."""

    steps: np.ndarray
    snapshots: np.ndarray  # (steps, states), in the first run
    finals: np.ndarray  # (runs, states)


class _StateAxis(NamedTuple):
    """The horizontal axis: its scale, and the position and true value of each point along it."""

    scale: scales.Scale
    positions: np.ndarray
    true: np.ndarray


@np.errstate(invalid="ignore", over="ignore")
def plot_values(
    summary: Summary,
    learned: Mapping[str, LearnedValues],
    states: np.ndarray,
    true: np.ndarray,
    fresh: bool,
    page: Page,
) -> list[Chart]:
    """Plot the learned values during the first run, and at the end of every run.

    Args:
        summary: The study.
        learned: The values of each algorithm's best instance.
        states: The state that each column of those arrays stands for.
        true: The true value for each column.
        fresh: Whether the runs were on fresh seeds.
        page: Where the figures will be shown.
    """
    axis, note = _StateAxis(scales.fit_integer("State", states), states, true), ""
    if len(states) > MAX_STATES or len(set(states)) < len(states):
        pooling = _build_pooling_matrix(true)
        learned = {
            name: LearnedValues(
                estimates.steps, estimates.snapshots @ pooling, estimates.finals @ pooling
            )
            for name, estimates in learned.items()
        }
        pooled = true @ pooling
        axis = _StateAxis(scales.fit_linear("True value", pooled), pooled, pooled)
        note = " States of about the same true value are averaged, over all subtasks."
    run = "fresh run" if fresh else "run"
    runs = pluralize(len(next(iter(learned.values())).finals), run)
    best = "each algorithm's best instance"
    return [
        Chart(
            "values-during-a-run",
            f"The values of {best} through its first {run}.{note}",
            _plot_snapshots(summary, learned, axis, page),
        ),
        Chart(
            "final-values",
            f"The final values of {best}, with a line for each of {runs}.{note}",
            _plot_final_values(summary, learned, axis, page),
        ),
    ]


def _plot_snapshots(
    summary: Summary, learned: Mapping[str, LearnedValues], axis: _StateAxis, page: Page
) -> Figure:
    steps = next(iter(learned.values())).steps
    colors = sample_ordered_colors(len(steps))
    legend = {f"step {step:,}": LineStyle(c) for step, c in zip(steps, colors, strict=True)}
    snapshots = {name: estimates.snapshots for name, estimates in learned.items()}
    title = f"{summary.name}: values during one run"
    figure, panels, y = _plot_true_values(title, snapshots, axis, legend, page)
    for axes, values in zip(panels, snapshots.values(), strict=True):
        _draw_lines(axes, axis.positions, y.clip(values), colors=colors)
    return figure


def _plot_final_values(
    summary: Summary, learned: Mapping[str, LearnedValues], axis: _StateAxis, page: Page
) -> Figure:
    finals = {name: estimates.finals for name, estimates in learned.items()}
    title = f"{summary.name}: final values of every run"
    figure, panels, y = _plot_true_values(title, finals, axis, {}, page)
    styles = assign_algorithm_styles(summary.algorithms)
    for axes, (name, values) in zip(panels, finals.items(), strict=True):
        _draw_lines(
            axes,
            axis.positions,
            y.clip(values),
            color=styles[name].color,
            alpha=float(np.clip(2.2 / np.sqrt(len(values)), 0.03, 1)),
            linewidth=0.6 * page.line_width,
            rasterized=len(values) > MAX_VECTOR_RUNS,
        )
    return figure


def _plot_true_values(
    title: str,
    values: Mapping[str, np.ndarray],
    axis: _StateAxis,
    legend: dict[str, LineStyle],
    page: Page,
) -> tuple[Figure, list[Axes], scales.Scale]:
    """Plot the true values in a panel per algorithm, on a scale that fits `values`."""
    all_values = np.concatenate([estimates.ravel() for estimates in values.values()])
    y = scales.fit_without_outliers("Value", all_values, required=axis.true)
    legend = legend | {"true value": TRUE_VALUE}
    figure, panels = create_panel_figure(page, title, list(values), axis.scale, y, legend)
    style = TRUE_VALUE._replace(marker="o") if len(axis.positions) == 1 else TRUE_VALUE
    for axes in panels:
        axes.plot(axis.positions, axis.true, label="true value", zorder=3, **style.to_kwargs())
    return figure, panels, y


def _draw_lines(axes: Axes, positions: np.ndarray, ys: np.ndarray, **options: Any) -> None:
    """Draw a line for each row of `ys`. A line through one point becomes a short dash."""
    if len(positions) == 1:
        positions, ys = positions + np.array([-0.2, 0.2]), ys.repeat(2, axis=1)
    segments = [np.column_stack([positions, row]) for row in ys]
    axes.add_collection(LineCollection(segments, **options), autolim=False)


def _build_pooling_matrix(true: np.ndarray) -> np.ndarray:
    """Build a (states, groups) matrix that averages states with similar `true` values."""
    width = np.ptp(true) / MAX_STATES or 1
    _, group = np.unique(np.round((true - true.min()) / width), return_inverse=True)
    member = group[:, None] == np.arange(group.max() + 1)
    return member / member.sum(axis=0)


def render_value_frames(
    steps: np.ndarray, learned: np.ndarray, true: np.ndarray, title: str
) -> Iterator[np.ndarray]:
    """Render one RGB video frame for each of `steps`.

    `true` is (subtasks, states), or (subtasks, rows, columns) for a grid, with NaN outside each
    region. `learned` has one such array for each step.
    """
    true, learned = (
        true[:MAX_SUBTASKS],
        learned[:, :MAX_SUBTASKS].clip(-MAX_MAGNITUDE, MAX_MAGNITUDE),
    )
    figure = Figure(layout="constrained", dpi=100)
    canvas = FigureCanvasAgg(figure)
    heading = figure.suptitle(f"{title}\nstep 0", parse_math=False, fontsize=11)
    update = (
        _setup_grid_panels(figure, true)
        if true.ndim == 3
        else _setup_line_panels(figure, true, learned)
    )
    for step, values in zip(steps, learned, strict=True):
        heading.set_text(f"{title}\nstep {step:,}")
        update(values)
        canvas.draw()
        figure.set_layout_engine("none")  # The layout is fixed after the first frame.
        yield np.array(canvas.buffer_rgba())[..., :3]


def _setup_line_panels(figure: Figure, true: np.ndarray, learned: np.ndarray) -> FrameUpdater:
    """Draw values against states, with a panel for each subtask."""
    figure.set_size_inches(6.4, 1.6 + 2.4 * len(true) ** 0.6)
    # Diverging values leave the frame, so that the true ones stay visible.
    low, high = np.nanmin([true, learned[0]]), np.nanmax([true, learned[0]])
    margin = 0.2 * (high - low) or 1
    lines = []
    for axes, values in zip(figure.subplots(len(true), squeeze=False).flat, true, strict=True):
        axes.plot(values, "o--", color="0.3", markersize=4, label="true")
        lines += axes.plot(values, "o-", color="#0072B2", markersize=4, label="learned")
        axes.set(xlabel="state", ylabel="value", ylim=(low - margin, high + margin))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.legend(handles=figure.axes[0].lines, loc="outside lower center", ncols=2, frameon=False)

    def update(frame_values: np.ndarray) -> None:
        for line, values in zip(lines, frame_values, strict=True):
            line.set_ydata(values)

    return update


def _setup_grid_panels(figure: Figure, true: np.ndarray) -> FrameUpdater:
    """Draw each subtask's grid twice: its learned values above its true ones."""
    has_subtasks = len(true) > 1
    figure.set_size_inches((2.4 + 1.2 * len(true), 3.6) if has_subtasks else (6.4, 5.6))
    panels = figure.subplots(2, len(true), squeeze=False)
    limits = {"vmin": min(0, np.nanmin(true)), "vmax": max(0, np.nanmax(true))}
    images = []
    for row, label in zip(panels, ("learned", "true"), strict=True):
        row[0].set_ylabel(label)
        for subtask, (axes, values) in enumerate(zip(row, true, strict=True)):
            images.append(axes.imshow(values, **limits))
            axes.set(xticks=[], yticks=[], facecolor="0.9")
            if has_subtasks and label == "learned":
                axes.set_title(f"subtask {subtask}", fontsize=9)
    figure.colorbar(images[0], ax=panels, label="value", shrink=0.8)

    def update(frame_values: np.ndarray) -> None:
        for image, values in zip(images[: len(true)], frame_values, strict=True):
            image.set_data(values)

    return update
