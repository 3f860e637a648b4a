"""Writes a finished study's figures, report and values.csv. Matplotlib is imported on first use."""

import functools
import importlib
import io
import logging
import sys
import threading
from contextlib import suppress

from ray_experiments.errors import StoreError
from ray_experiments.reporting.views import SavedFigure, remove_stale_views, write_view
from ray_experiments.results.csv import write_csv
from ray_experiments.results.results import StudyResults

log = logging.getLogger(__name__)


@functools.cache
def preload_modules() -> None:
    """Import the drawing modules in a background thread, while this process waits for trials."""

    def import_modules() -> None:
        with suppress(Exception):  # `write_outputs` reports the same error.
            importlib.import_module("ray_experiments.reporting.drawing")
            importlib.import_module("ray_experiments.reporting.report")

    threading.Thread(target=import_modules, name="rlsweep-warm-up").start()


def write_outputs(results: StudyResults, cpus: int | None = None) -> None:
    """Write the figures and the report. The results are stored, so a failure is only logged."""
    try:
        from ray_experiments.reporting.charts import describe_omitted_charts
        from ray_experiments.reporting.report import write_report

        report = write_report(results, cpus)
    except Exception as error:
        log.warning(
            "The results are stored, but the figures or the report failed (%s: %s). "
            "`rlsweep report` tries again.",
            type(error).__name__,
            error,
        )
        return
    for reason in describe_omitted_charts(results):
        log.warning("%s", reason)
    print(f"Figures: {results.folder / 'figures'}\nReport:  {report}", file=sys.stderr)


def remove_stale_outputs(results: StudyResults) -> None:
    """Remove the views that do not show `results`. A failure is only logged."""
    try:
        remove_stale_views(results)
    except StoreError as error:
        log.warning("An earlier study's figures and report could not be removed: %s", error)


def save_values(results: StudyResults) -> None:
    """Write values.csv: the best instances' final values, or all instances' if none is best."""
    file = io.BytesIO()
    write_csv([results.values(results.best if len(results.best) else results.instances)], file)
    path = write_view(results, "values.csv", file.getvalue())
    print(f"Values:  {path}", file=sys.stderr)


def get_figures(results: StudyResults) -> list[SavedFigure]:
    """Return the study's saved figures, drawing those that are missing or out of date."""
    from ray_experiments.reporting.drawing import save_figures

    return save_figures(results)
