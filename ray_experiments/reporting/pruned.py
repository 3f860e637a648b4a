"""The figure of the runs that early stopping pruned."""

from collections.abc import Iterator

import numpy as np

from ray_experiments.analysis.plots.chart import Chart, Page
from ray_experiments.analysis.plots.line_styles import LineStyle, assign_algorithm_styles
from ray_experiments.analysis.statistics.summary import Summary
from ray_experiments.reporting.curves import CurveOptions, build_curve_plot, load_experiments
from ray_experiments.results.results import StudyResults

MAX_PRUNED_CURVES = 60
PRUNED_LABEL, PRUNED_STYLE = "pruned", LineStyle("#b0b0b0")


def iterate_pruning_charts(results: StudyResults, summary: Summary, page: Page) -> Iterator[Chart]:
    """Yield the pruned instances' curves beneath each algorithm's best, if any were pruned."""
    pruned, best = summary.pruned, summary.ordered.drop_duplicates("algorithm")
    if pruned.empty:
        return
    indices = np.linspace(0, len(pruned) - 1, min(len(pruned), MAX_PRUNED_CURVES)).astype(int)
    labels = [f"{name}, best instance" for name in best["algorithm"]]
    algorithm_styles = assign_algorithm_styles(summary.algorithms)
    styles = dict(zip(labels, map(algorithm_styles.__getitem__, best["algorithm"]), strict=True))
    experiments = [
        *load_experiments(results, pruned.iloc[indices], [PRUNED_LABEL] * len(indices)),
        *load_experiments(results, best, labels),
    ]
    styles[PRUNED_LABEL] = PRUNED_STYLE
    plot = build_curve_plot(experiments, CurveOptions(), styles, smooth_long_runs=True)
    chart = plot.to_chart("pruned-learning-curves", f"{summary.name}: early stopping", page)
    count = f"{len(indices)} of the {len(pruned):,}" if len(indices) < len(pruned) else "the"
    caption = f"In grey, {count} pruned instances, up to the step at which each was stopped."
    yield chart._replace(caption=f"{caption} {chart.caption}")
