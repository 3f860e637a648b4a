"""Renders figures as PNG and PDF, in worker processes if there are many, and saves them."""

import gc
import itertools
import multiprocessing
import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from multiprocessing.process import BaseProcess
from pathlib import Path, PurePosixPath
from types import ModuleType
from typing import NamedTuple, cast

from ray_experiments.analysis.plots.chart import PAPER, SCREEN, Chart, Page
from ray_experiments.core.host import count_available_cpus
from ray_experiments.reporting.charts import iterate_study_charts
from ray_experiments.reporting.views import (
    FigureSet,
    ListedFigure,
    SavedFigure,
    ViewDirectory,
    compute_results_digest,
    open_views,
)
from ray_experiments.results.results import StudyResults

FIGURES_VERSION = 1  # Saved figures of another version are drawn again.
MAX_FIGURES_IN_MEMORY = 64
MIN_FIGURES_FOR_WORKERS = 9  # Fewer would not make up for the second that a worker takes to start.
MAX_WORKERS = MAX_FIGURES_IN_MEMORY // MIN_FIGURES_FOR_WORKERS
WORKER_VARIABLES = {
    "OPENBLAS_NUM_THREADS": "1",  # Idle threads would spin.
    "PYTHONSAFEPATH": "1",  # Files in the working directory must not shadow the standard library.
    "PYTHONWARNINGS": "ignore",
}


class EncodedFigure(NamedTuple):
    """A figure's files in memory. The other fields are those of `views.SavedFigure`."""

    name: str
    caption: str
    png: bytes
    pdf: bytes
    part: int | None


# A task's index and a figure, as `iterate_study_charts` yields them.
TaskChart = tuple[int | None, Chart]
# Other work for this process to do while workers render.
BackgroundCallback = Callable[[], object] | None


def render_chart(part: int | None, chart: Chart) -> EncodedFigure:
    return EncodedFigure(chart.name, chart.caption, chart.to_png(), chart.to_pdf(), part)


def render_charts(
    charts: Iterable[TaskChart],
    page: Page,
    cpus: int,
    background_callback: BackgroundCallback = None,
) -> Iterator[EncodedFigure]:
    """Yield the rendered `charts` in order, using up to `cpus` cores.

    Call it in `page.apply_style()`.

    Matplotlib holds the GIL, so the other cores run worker processes. These start from the first
    chart of each batch. This process calls `background_callback`, and then starts from the last.
    """
    remaining = iter(charts)
    first_charts = list(itertools.islice(remaining, MIN_FIGURES_FOR_WORKERS))
    remaining = itertools.chain(first_charts, remaining)
    can_spawn = cpus > 1 and not multiprocessing.current_process().daemon
    if not can_spawn or len(first_charts) < MIN_FIGURES_FOR_WORKERS:
        yield from itertools.starmap(render_chart, remaining)
        return
    with _start_workers(min(cpus - 1, MAX_WORKERS), page) as submit:
        while batch := [
            (chart, submit(chart)) for chart in itertools.islice(remaining, MAX_FIGURES_IN_MEMORY)
        ]:
            if background_callback:
                background_callback()
            rendered_here = {
                future: render_chart(*chart) for chart, future in reversed(batch) if future.cancel()
            }
            yield from (rendered_here.get(future) or future.result() for _, future in batch)


@contextmanager
def _start_workers(
    worker_count: int, page: Page
) -> Iterator[Callable[[TaskChart], Future[EncodedFigure]]]:
    """Yield a function that submits a chart to a pool of `worker_count` processes."""
    with ExitStack() as stack:
        with _isolate_spawned_processes():
            context = multiprocessing.get_context("spawn")
            processes = ProcessPoolExecutor(worker_count, context, _initialize_worker)
            stack.enter_context(processes)
            for _ in range(worker_count):
                processes.submit(int)  # Each submission starts a process.
        # A process pool prefetches tasks, which then cannot be cancelled. A thread pool does not.
        dispatchers = ThreadPoolExecutor(worker_count)
        stack.callback(dispatchers.shutdown, cancel_futures=True)

        def dispatch(pickled_chart: bytes) -> EncodedFigure:
            try:
                return processes.submit(_render_pickled_chart, pickled_chart, page).result()
            except BrokenExecutor as error:
                raise ChildProcessError("a process that rendered figures was killed") from error

        # Charts are pickled in this thread, because Matplotlib is not thread-safe.
        yield lambda chart: dispatchers.submit(dispatch, pickle.dumps(chart))


@contextmanager
def _isolate_spawned_processes() -> Iterator[None]:
    """Give the processes spawned in the `with` block `WORKER_VARIABLES`, and block their SIGINT.

    `__main__` is hidden too: `multiprocessing` would run it again, and it may have no main guard.
    """
    main_module = sys.modules["__main__"]
    previous_values = {name: os.environ.get(name) for name in WORKER_VARIABLES}
    sys.modules["__main__"] = ModuleType("__main__")
    os.environ.update(WORKER_VARIABLES)
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        sys.modules["__main__"] = main_module
        for name, value in previous_values.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def _initialize_worker() -> None:
    def exit_with_parent() -> None:
        cast(BaseProcess, multiprocessing.parent_process()).join()
        os._exit(1)

    gc.freeze()
    gc.set_threshold(100_000)  # Figures consist of many small objects.
    threading.Thread(target=exit_with_parent, daemon=True).start()


def _render_pickled_chart(pickled_chart: bytes, page: Page) -> EncodedFigure:
    with page.apply_style():
        return render_chart(*pickle.loads(pickled_chart))


def save_figures(
    results: StudyResults,
    page: Page = SCREEN,
    redraw: bool = False,
    cpus: int | None = None,
    background_callback: BackgroundCallback = None,
) -> list[SavedFigure]:
    """Return the study's saved figures, drawing them if they are missing or out of date.

    Drawing uses at most `cpus` cores. Default: all. `background_callback` is as for
    `render_charts`.
    """
    results_digest = compute_results_digest(results)
    subdirectory = _get_subdirectory(results, results_digest, "" if page is SCREEN else page.name)
    with open_views(results) as views:
        saved = views.index.figure_sets.get(subdirectory)
        if (
            redraw
            or saved is None
            or (saved.stamp, saved.version) != (results_digest, FIGURES_VERSION)
            or not _is_complete(views, saved)
        ):
            images = _render_study(results, page, cpus, background_callback)
            figures = _write_images(views, images, subdirectory, results_digest)
            saved = views.index.figure_sets[subdirectory] = FigureSet(
                stamp=results_digest, figures=figures, version=FIGURES_VERSION
            )
            views.save_index()
    return _to_saved_figures(saved.figures, results.folder)


def get_report_images(
    results: StudyResults,
    should_save_figures: bool,
    cpus: int | None,
    background_callback: BackgroundCallback,
) -> list[EncodedFigure]:
    """Return the study's figures for a report.

    Unless `should_save_figures`, the results directory is not written, so it may be read-only.
    """
    if should_save_figures:
        return [
            EncodedFigure(
                name, caption, path.read_bytes(), path.with_suffix(".pdf").read_bytes(), part
            )
            for name, caption, path, part in save_figures(
                results, cpus=cpus, background_callback=background_callback
            )
        ]
    return _render_study(results, SCREEN, cpus, background_callback)


def save_chosen_charts(results: StudyResults, charts: Iterable[Chart]) -> list[SavedFigure]:
    """Save figures of chosen instances in the results directory, until its results change."""
    results_digest = compute_results_digest(results)
    subdirectory = _get_subdirectory(results, results_digest, "chosen")
    with open_views(results) as views:
        figures = _write_images(
            views, (render_chart(None, chart) for chart in charts), subdirectory, results_digest
        )
    return _to_saved_figures(figures, results.folder)


def save_charts(directory: Path, charts: Iterable[Chart], page: Page) -> list[SavedFigure]:
    """Save `charts` in the user's `directory`, permanently. Call it in `page.apply_style()`."""
    images = render_charts(((None, chart) for chart in charts), page, count_available_cpus())
    figures = _write_images(ViewDirectory(directory), images, "", None)
    return _to_saved_figures(figures, directory)


def _render_study(
    results: StudyResults, page: Page, cpus: int | None, background_callback: BackgroundCallback
) -> list[EncodedFigure]:
    charts = iterate_study_charts(results, page)
    if not page.for_print:
        charts = _add_paper_figures(charts, iterate_study_charts(results, PAPER))
    with page.apply_style():
        return list(render_charts(charts, page, count_available_cpus(cpus), background_callback))


def _add_paper_figures(
    charts: Iterator[TaskChart], paper_charts: Iterator[TaskChart]
) -> Iterator[TaskChart]:
    """Give each of `charts` the figure of its counterpart in `paper_charts`, for its PDF."""
    for part, chart in charts:
        with PAPER.apply_style():
            _, paper_chart = next(paper_charts)
        yield part, chart._replace(paper_figure=paper_chart.figure)


def _get_subdirectory(results: StudyResults, results_digest: str, name: str) -> str:
    """Return a path such as "figures/paper". Figures of `--all` have their own directory."""
    tokens = [] if results.is_last_study else ["all", results_digest[:6]]
    if name:
        tokens.append(name)
    return str(PurePosixPath("figures", "-".join(tokens)))


def _write_images(
    views: ViewDirectory,
    images: Iterable[EncodedFigure],
    subdirectory: str,
    results_digest: str | None,
) -> list[ListedFigure]:
    figures = []
    for name, caption, png, pdf, part in images:
        stem = views.write(
            str(PurePosixPath(subdirectory, name)), {".png": png, ".pdf": pdf}, results_digest
        )
        figures.append(ListedFigure(name=name, caption=caption, stem=stem, part=part))
    return figures


def _is_complete(views: ViewDirectory, saved: FigureSet) -> bool:
    names = (figure.stem + suffix for figure in saved.figures for suffix in (".png", ".pdf"))
    return all(views.is_managed(name) for name in names)


def _to_saved_figures(figures: list[ListedFigure], directory: Path) -> list[SavedFigure]:
    return [
        SavedFigure(figure.name, figure.caption, directory / f"{figure.stem}.png", figure.part)
        for figure in figures
    ]
