"""A TD study's figures, and the video of a run's learned values beside the true ones."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from ray_experiments.algos.td.problem import Problem
from ray_experiments.analysis.formatting import format_value, pluralize
from ray_experiments.analysis.plots import curves, sensitivity, values
from ray_experiments.analysis.plots.chart import Chart, Page
from ray_experiments.analysis.plots.grids import plot_waterfall
from ray_experiments.analysis.plots.line_styles import assign_algorithm_styles
from ray_experiments.analysis.plots.values import render_value_frames
from ray_experiments.analysis.statistics.summary import Summary
from ray_experiments.core.stored import StoredStudy, Video
from ray_experiments.envs.prediction.model import SolvedTask, arrange_on_grid
from ray_experiments.families.td.results import (
    FixedPointSolver,
    compute_mean_curves,
    compute_run_weights,
    load_stored_problem,
    load_weight_history,
)
from ray_experiments.families.td.setting import get_recompute_error

FRAME_COUNT, FRAMES_PER_SECOND = 60, 10


def build_charts(study: StoredStudy, summary: Summary, page: Page) -> Iterator[Chart]:
    """Yield the study's figures.

    Fixed points and values are recomputed, so they are omitted for results of another version.
    """
    keys = summary.instances.groupby("algorithm").head(1).index
    reasons = [get_recompute_error(study.planned[key][0]) for key in keys]
    reason = next(filter(None, reasons), None)
    problem = None if reason else load_stored_problem(study, keys[0])

    chart = _build_curve_chart(study, summary, problem, page)
    if reason:
        note = f" Fixed points and the figures of values are left out: {reason}."
        chart = chart._replace(caption=chart.caption + note)
    yield chart
    yield from sensitivity.plot_sensitivity(summary, page)
    yield plot_waterfall(summary, page)
    if problem and len(summary.best):
        yield from _build_value_charts(study, summary, problem, page)


def _build_curve_chart(
    study: StoredStudy, summary: Summary, problem: Problem | None, page: Page
) -> Chart:
    best_in_panel = _select_panel_rows(summary)
    keys = pd.concat(best_in_panel.values()).index.unique()
    winning = keys.intersection(summary.winners.index)
    fresh = len(winning) > 0 and summary.has_fresh(winning)
    stored = compute_mean_curves(study, winning.tolist(), fresh)
    stored |= compute_mean_curves(study, keys.difference(winning).tolist(), fresh=False)

    fixed_points = FixedPointSolver(study, problem, fresh) if problem else None
    panels = []
    for title, rows in best_in_panel.items():
        key_by_name = dict(zip(rows["algorithm"], rows.index, strict=True))
        drawn = [
            curves.Curve(name, style, *stored[key_by_name[name]])
            for name, style in assign_algorithm_styles(summary.algorithms).items()
            if key_by_name.get(name) in stored
        ]
        errors = fixed_points.compute_errors(rows.index.tolist()) if fixed_points else None
        panels.append(curves.Panel(title, drawn, errors))

    source = "fresh runs, which had no part in picking it" if fresh else "the sweep's own runs"
    caption = f"Each algorithm's best instance: the mean error over {source}."
    caption += " A band is one standard error."
    if fixed_points and any(panel.fixed_points for panel in panels):
        caption += " Dashed lines are the errors at the exact fixed points"
        if fixed_points.is_truncated:
            caption += (
                f", with the features of the first {pluralize(fixed_points.solved_runs, 'run')}"
            )
        caption += "."
    if len(winning) < len(keys):
        caption += " Where none can be best, the least bad is shown, on the sweep's own runs."
    title = f"{summary.name}: learning curves"
    figure = curves.plot_error_curves(title, panels, summary.measure, summary.first_error, page)
    return Chart("learning-curves", caption, figure)


def _select_panel_rows(summary: Summary) -> dict[str, pd.DataFrame]:
    """Map each panel's title to the algorithms' best rows: at the least, greatest or any λ."""
    candidates = {"": summary.ordered}
    if len(summary.traces) > 1:
        candidates = {
            f"{summary.trace_symbol} = {format_value(end)}": summary.filter_by_trace(
                summary.ordered, end
            )
            for end in (summary.traces[0], summary.traces[-1])
        }
        candidates[f"Best {summary.trace_symbol.replace('=', 'or')}"] = summary.ordered
    return {title: rows.drop_duplicates("algorithm") for title, rows in candidates.items()}


@np.errstate(invalid="ignore", over="ignore")
def _build_value_charts(
    study: StoredStudy, summary: Summary, problem: Problem, page: Page
) -> list[Chart]:
    """Build the figures of the values that each algorithm's best instance learned."""
    task, regions = problem.task, problem.task.regions
    key_by_name = dict(zip(summary.best["algorithm"], summary.best.index, strict=True))
    fresh = summary.has_fresh(key_by_name.values())
    histories = {
        name: load_weight_history(study, key_by_name[name], problem, fresh)
        for name in summary.algorithms
        if name in key_by_name
    }
    finals: dict[str, list[np.ndarray]] = {name: [] for name in histories}
    for run in range(max(len(history.finals) for history in histories.values())):
        features = task.run_features(problem.seed, run, fresh)
        for name, history in histories.items():
            if run < len(history.finals):
                finals[name].append((history.finals[run] @ features.T)[regions])

    first_features = task.run_features(problem.seed, 0, fresh)
    learned = {}
    for name, history in histories.items():
        snapshots = (history.snapshots @ first_features.T)[:, regions]
        learned[name] = values.LearnedValues(history.steps, snapshots, np.array(finals[name]))
    return values.plot_values(
        summary, learned, regions.nonzero()[1], task.flat_true_values, fresh, page
    )


def render_video(study: StoredStudy, key: int, run: int, title: str) -> Video:
    steps, weights = compute_run_weights(study, key, run, FRAME_COUNT)
    problem = load_stored_problem(study, key)
    task = problem.task
    # Both are NaN outside each subtask's region.
    true = np.full(task.regions.shape, np.nan)
    true[task.regions] = task.flat_true_values
    with np.errstate(all="ignore"):
        learned = np.where(task.regions, weights @ task.run_features(problem.seed, run).T, np.nan)
    if task.columns:
        true, learned = _arrange_values(task, true), _arrange_values(task, learned)
    return Video(render_value_frames(steps, learned, true, title), FRAMES_PER_SECOND)


def _arrange_values(task: SolvedTask, values: np.ndarray) -> np.ndarray:
    """Reshape `values` from (..., states) to (..., rows, columns)."""
    grid = arrange_on_grid(task, np.moveaxis(values, -1, 0), fill_value=np.nan)
    return np.moveaxis(grid, (0, 1), (-2, -1))
