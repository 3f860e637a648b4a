"""Page sizes, the layout of multi-panel figures, and their export as PNG or PDF.

Margins are computed here, in inches, from the sizes of the labels, because Matplotlib's layout
engines draw every figure twice.
"""

import functools
import io
import math
import textwrap
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.backends.backend_pdf import FigureCanvasPdf
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D
from matplotlib.textpath import text_to_path
from PIL import Image

from ray_experiments.analysis.formatting import escape_mathtext
from ray_experiments.analysis.plots.line_styles import GREY, GRID_COLOR, TEXT_COLOR, LineStyle
from ray_experiments.analysis.plots.scales import Scale
from ray_experiments.errors import make_unknown_name_error

TICK_FONT_RATIO = 0.92  # of the page's font size
# Two widths, in units of the font size:
LEGEND_HANDLE_WIDTH = 3.9  # an entry of the legend, without its text
MAX_TICK_WIDTH = 11  # the name of a category


def sample_ordered_colors(count: int) -> list[str]:
    """Sample `count` colors from light to dark, for ordered values."""
    lightest = 0.88 if count > 4 else 0.7  # A pale line is worth it only for telling many apart.
    return [to_hex(color) for color in mpl.colormaps["viridis"](np.linspace(lightest, 0, count))]


class Page(NamedTuple):
    """The output medium of figures.

    Attributes:
        name: "screen", or the name of the directory that figures of this size go in.
        width: A figure's width, in inches.
        font_size: In points.
        dpi: The resolution of PNG files.
        for_print: Printed figures have no title, since their caption replaces it.
    """

    name: str
    width: float
    font_size: float
    dpi: int
    for_print: bool

    @property
    def line_width(self) -> float:
        return self.font_size / 7.5

    @property
    def narrow(self) -> bool:
        """Whether panels are better stacked than put side by side."""
        return self.width < 5

    @contextmanager
    def apply_style(self) -> Iterator[None]:
        """Apply the page's rcParams, overriding the user's matplotlibrc, within the block."""
        settings: dict[Any, Any] = dict(mpl.rcParamsDefault)
        del settings["backend"]
        settings |= {
            "font.size": self.font_size,
            "text.color": TEXT_COLOR,
            "axes.labelcolor": TEXT_COLOR,
            "axes.edgecolor": GREY,
            "axes.linewidth": self.line_width / 2,
            "axes.spines.top": False,
            "axes.spines.right": False,
            "axes.titlesize": "medium",
            "axes.titlepad": 0.5 * self.font_size,
            "axes.titley": 1,  # Or else matplotlib measures every tick label to place a title.
            "lines.linewidth": self.line_width,
            "lines.markersize": 0.5 * self.font_size,
            "lines.markeredgewidth": 0,
            "legend.frameon": False,
            "pdf.fonttype": 42,  # TrueType, since journals refuse Type 3 fonts.
            "pdf.compression": 1,
        }
        with mpl.rc_context(settings), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            yield


SCREEN = Page("screen", width=9, font_size=9.5, dpi=150, for_print=False)
PAPER = Page("paper", width=3.5, font_size=6.5, dpi=400, for_print=True)
DOUBLE_COLUMN = Page("double-column", width=7.16, font_size=8, dpi=300, for_print=True)


def get_page(name: str) -> Page:
    pages = {page.name: page for page in (SCREEN, PAPER, DOUBLE_COLUMN)}
    if name not in pages:
        raise make_unknown_name_error("size", name, pages)
    return pages[name]


class Chart(NamedTuple):
    """One of a study's figures.

    Attributes:
        name: The name of its files, without a suffix, and its key in `Results.figures()`.
        caption: Full sentences that say what it shows.
        figure: The matplotlib figure.
        needs_whole_grid: Whether it compares all instances, and so would mislead after a race,
            in which most of them had few runs.
        paper_figure: The same figure on the `PAPER` page, if the PDF is to show that one.
    """

    name: str
    caption: str
    figure: Figure
    needs_whole_grid: bool = False
    paper_figure: Figure | None = None

    def to_png(self) -> bytes:
        # Pillow, without transparency and with light compression, is quicker than `savefig`.
        canvas, file = FigureCanvasAgg(self.figure), io.BytesIO()
        canvas.draw()
        image = Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
        image.save(file, "png", compress_level=2, dpi=(self.figure.dpi, self.figure.dpi))
        return file.getvalue()

    def to_pdf(self) -> bytes:
        """Return the figure as a PDF without a creation date, so that it is reproducible."""
        canvas, file = FigureCanvasPdf(self.paper_figure or self.figure), io.BytesIO()
        with PAPER.apply_style() if self.paper_figure else nullcontext():
            canvas.print_figure(file, format="pdf", metadata={"CreationDate": None})
        return file.getvalue()


class NotebookFigure(Figure):
    """A matplotlib figure that a notebook shows as an image even before pyplot is imported."""

    def _repr_png_(self) -> bytes:
        file = io.BytesIO()
        self.savefig(file, format="png", dpi=100)
        return file.getvalue()


def create_panel_figure(
    page: Page,
    title: str,
    panel_titles: Sequence[str],
    x: Scale | list[Scale],
    y: Scale | list[Scale],
    legend: Mapping[str, LineStyle] | None = None,
    columns: int | None = None,
    aspect: float | None = None,
) -> tuple[Figure, list[Axes]]:
    """Create an empty figure and its panels. Call this inside `page.apply_style()`.

    Args:
        page: The width and the font size.
        title: The figure's title, which is left out in print.
        panel_titles: One for each panel. They may be empty.
        x: The horizontal axis that the panels share, or a list of each panel's own.
        y: The vertical axis, given in the same way as `x`.
        legend: The text and the style of each entry.
        columns: How many panels stand side by side. Default: up to four.
        aspect: A panel's height over its width.
    """
    em = page.font_size / 72  # The font size in inches.
    xs, ys = ([scale] if isinstance(scale, Scale) else scale for scale in (x, y))
    is_shared = isinstance(x, Scale)
    max_columns = (3 if page.narrow else 4) - (not is_shared)  # Labels need room between panels.
    columns = columns or _count_columns(len(panel_titles), max_columns)
    rows = math.ceil(len(panel_titles) / columns)
    if aspect is None:
        aspect = 0.8 if columns > 1 else 0.66 if page.narrow else 0.48
    figure = NotebookFigure(dpi=page.dpi)
    panels = _create_axes(figure, len(panel_titles), rows, columns, is_shared)
    scaled_panels = panels[: len(xs)]  # The others share the first one's scales.

    # Left to right: the y axis's labels, and then the panels with gaps between them.
    for panel, scale in zip(scaled_panels, ys, strict=True):
        _truncate_tick_names(scale, page).apply_to_y(panel, tick_count=5 if columns > 2 else 7)
    y_tick_width = max(_measure_widest_tick(panel.yaxis, page) for panel in scaled_panels)
    left, right = 2.6 * em + y_tick_width, 1.2 * em
    has_one_y_label = len({scale.label for scale in ys}) == 1
    column_gap = 1.3 * em + (0 if is_shared else y_tick_width + (not has_one_y_label) * 1.6 * em)
    width = (page.width - left - right - (columns - 1) * column_gap) / columns
    tick_count = min(max(int(width / (3.6 * em)), 3), 9)
    for panel, scale in zip(scaled_panels, xs, strict=True):
        _truncate_tick_names(scale, page).apply_to_x(panel, tick_count)
    tick_width = max(_measure_widest_tick(panel.xaxis, page) for panel in scaled_panels)
    tick_height, name_count = 1.6 * em, max(len(scale.names or ()) for scale in xs)
    is_rotated = (tick_width + 0.3 * em) * name_count > width
    if is_rotated:  # At 45 degrees, a label reaches down and to the left by 0.7 of its length.
        tick_height = 0.75 * tick_width + 1.4 * em
        wider_left = max(left, 0.75 * tick_width)
        left, width = wider_left, width - (wider_left - left) / columns
    height = width * aspect

    titles = [_wrap_text(text, width + column_gap / 2, page) for text in panel_titles]
    has_x_label = any(scale.label for scale in xs)
    # Without a label, nothing but the names says what a column is.
    label_every_row = not is_shared or (name_count > 0 and not has_x_label)
    x_axis_height = tick_height + (1.8 if has_x_label else 0.4) * em
    for index, panel in enumerate(panels):
        is_leftmost, is_lowest = index % columns == 0, index + columns >= len(panels)
        x_label = _truncate_text(xs[index % len(xs)].label, width, page)
        y_label = _truncate_text(ys[index % len(ys)].label, height + 2 * em, page)
        panel.set_title(escape_mathtext(titles[index]))
        y_label = y_label if is_leftmost or not has_one_y_label else ""
        _set_y_labels(panel, y_label, is_leftmost or not is_shared, page)
        _set_x_labels(panel, x_label, is_lowest or label_every_row, is_rotated, page)

    # Bottom to top: the legend, the x axis's labels, the rows of panels, and the title.
    titled = bool(title) and not page.for_print
    bottom = _add_legend(figure, legend or {}, page) + x_axis_height
    title_height = em * (0.7 + 1.25 * max(len(text.splitlines()) for text in titles))
    row_gap = title_height + (x_axis_height if label_every_row else 0.4 * em)
    top = title_height + (2.2 if titled else 0.2) * em
    total = bottom + rows * height + (rows - 1) * row_gap + top
    figure.set_size_inches(page.width, total)
    figure.subplots_adjust(
        left=left / page.width,
        right=1 - right / page.width,
        bottom=bottom / total,
        top=1 - top / total,
        wspace=column_gap / width,
        hspace=row_gap / height,
    )
    if titled:
        text = escape_mathtext(
            _truncate_text(title, 0.85 * (page.width - left), page)
        )  # Bold is wider.
        position: dict[str, Any] = {"x": left / page.width, "y": 1 - 0.8 * em / total, "ha": "left"}
        figure.suptitle(text, size=page.font_size, weight="bold", **position)
    return figure, panels


def add_note(panel: Axes, text: str) -> None:
    """Write `text` in the center of an empty `panel`."""
    panel.text(0.5, 0.45, text, transform=panel.transAxes, ha="center", va="center", color=GREY)


@functools.lru_cache(maxsize=1024)  # Panels and figures repeat their titles and ticks.
def measure_text_width(text: str, page: Page) -> float:
    """Measure the longest line of `text` in the page's font, in inches."""
    font = FontProperties(size=page.font_size)
    measure = text_to_path.get_text_width_height_descent
    widths = [measure(line, font, ismath=False)[0] for line in text.splitlines() if line]
    return max(widths, default=0) / 72


def _wrap_text(text: str, width: float, page: Page) -> str:
    """Wrap `text` to at most three lines of `width` inches, ending in an ellipsis if cut."""
    character_count = _count_fitting_characters(text, width, page)
    if character_count >= len(text):
        return text
    unbroken = text.replace(" = ", "\xa0=\xa0")  # A name stays on the line of its value.
    return textwrap.fill(unbroken, character_count, max_lines=3, placeholder="…")


def _truncate_text(text: str, width: float, page: Page) -> str:
    """Fit `text` in about `width` inches, by replacing its middle with an ellipsis."""
    character_count = _count_fitting_characters(text, width, page)
    if character_count >= len(text):
        return text
    half = (character_count - 1) // 2
    return f"{text[:half]}…{text[-half:]}"


def _count_fitting_characters(text: str, width: float, page: Page) -> int:
    full_width = measure_text_width(text, page)
    return len(text) if full_width <= width else max(4, int(0.95 * len(text) * width / full_width))


def _truncate_tick_names(scale: Scale, page: Page) -> Scale:
    if scale.names is None:
        return scale
    width = MAX_TICK_WIDTH * page.font_size / 72
    names = {position: _truncate_text(name, width, page) for position, name in scale.names.items()}
    return scale._replace(names=names)


def _create_axes(
    figure: Figure, count: int, rows: int, columns: int, is_shared: bool
) -> list[Axes]:
    grid = figure.add_gridspec(rows, columns)
    first = figure.add_subplot(grid[0])
    shared = first if is_shared else None
    others = [figure.add_subplot(grid[i], sharex=shared, sharey=shared) for i in range(1, count)]
    return [first, *others]


def _count_columns(panel_count: int, max_columns: int) -> int:
    """Return the fewest columns that fit `panel_count` panels in the fewest rows."""
    if panel_count == 4:
        return 2
    rows = math.ceil(panel_count / max_columns)
    return math.ceil(panel_count / rows)


def _measure_widest_tick(axis: Axis, page: Page) -> float:
    low, high = axis.get_view_interval()
    positions = [position for position in axis.get_majorticklocs() if low <= position <= high]
    labels = axis.get_major_formatter().format_ticks(positions)
    return TICK_FONT_RATIO * measure_text_width("\n".join(labels), page)


def _set_y_labels(panel: Axes, label: str, is_labelled: bool, page: Page) -> None:
    panel.tick_params("y", labelleft=is_labelled, **_get_tick_style(page))
    panel.grid(axis="y", color=GRID_COLOR, linewidth=page.line_width / 2)
    panel.set_axisbelow(True)
    if is_labelled:
        panel.set_ylabel(escape_mathtext(label))


def _set_x_labels(panel: Axes, label: str, is_labelled: bool, is_rotated: bool, page: Page) -> None:
    panel.tick_params("x", labelbottom=is_labelled, **_get_tick_style(page))
    if is_rotated:
        for text in panel.get_xticklabels():
            text.set(rotation=45, ha="right", rotation_mode="anchor")
    if is_labelled:
        panel.set_xlabel(escape_mathtext(label))


def _get_tick_style(page: Page) -> dict[str, Any]:
    size = page.font_size
    marks = {"color": GREY, "length": 0.3 * size, "width": page.line_width / 2, "pad": 0.3 * size}
    return marks | {"labelsize": TICK_FONT_RATIO * size, "labelcolor": TEXT_COLOR}


def _add_legend(figure: Figure, legend: Mapping[str, LineStyle], page: Page) -> float:
    """Add the legend at the bottom, in as many columns as fit. Return its height in inches."""
    if not legend:
        return 0
    em = page.font_size / 72
    available_width = page.width - em
    texts = [_wrap_text(text, available_width - LEGEND_HANDLE_WIDTH * em, page) for text in legend]
    widths = [measure_text_width(text, page) + LEGEND_HANDLE_WIDTH * em for text in texts]
    for rows in range(1, len(texts) + 1):
        columns = math.ceil(len(texts) / rows)
        in_columns = np.array_split(np.arange(len(texts)), columns)  # As matplotlib fills them.
        if sum(max(widths[entry] for entry in column) for column in in_columns) <= available_width:
            break
    handles = [
        Line2D([], [], markersize=0.6 * page.font_size, **style.to_kwargs())
        for style in legend.values()
    ]
    # A single panel owns its legend, so that `ax.get_legend()` finds it and `ax.legend()` moves it.
    owner = figure.axes[0] if len(figure.axes) == 1 else figure
    owner.legend(
        handles,
        [escape_mathtext(text) for text in texts],
        loc="lower center",
        bbox_to_anchor=(0.5, 0),
        bbox_transform=figure.transFigure,
        ncols=columns,
        columnspacing=1.3,
        handletextpad=0.5,
        labelspacing=0.4,
        borderaxespad=0.1,
    )
    heights = [
        sum(1.4 * len(texts[entry].splitlines()) + 0.05 for entry in column)
        for column in in_columns
    ]
    return (max(heights) + 0.6) * em
