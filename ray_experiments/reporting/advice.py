"""Advice on a study's design: winners on an edge of their grid, and rankings on one run."""

import math
import shlex
from typing import Any, NamedTuple

import numpy as np

from ray_experiments.analysis.formatting import format_list, format_value, get_symbol
from ray_experiments.analysis.statistics.parameters import (
    EDGE_FRACTION,
    extend_grid,
    extend_range,
    format_grid_axis,
    normalize_in_range,
)
from ray_experiments.core.axes import Range, strip_condition
from ray_experiments.core.plan import Sweep
from ray_experiments.core.schema import ReachConfig
from ray_experiments.core.setting import Instance
from ray_experiments.results.results import StudyResults

MAX_NOTICES = 3  # Further edges share one more line.
MIN_CAUTIONED_INSTANCES = 5  # that are ranked on one run each


class GridEdge(NamedTuple):
    """A winner's value that is the minimum or maximum tried.

    Attributes:
        wider_axis: The parameter's values with more beyond the edge, as `--set` takes them. It is
            empty if no further value is known to be valid.
    """

    algorithm: str
    parameter: str
    value: float
    is_greatest: bool
    wider_axis: str


def describe_grid_edges(*parts: StudyResults) -> list[str]:
    """Return notices of the best instances' grid edges. `parts` are the results on each task.

    There are none until the study is complete, since its best instances may still change.
    """
    if not all(results.is_complete for results in parts):
        return []
    grid_edges: list[GridEdge] = []
    for results in parts:
        sweeps = {sweep.setting.key: sweep for sweep in results.plan.sweeps}
        for key in [] if results.plan.is_ablation else results.best.index:
            setting, best = results.planned[key]
            for name in best.active_parameters:
                edge = _find_edge(results, sweeps[setting.key], best, name)
                if edge and edge not in grid_edges:
                    grid_edges.append(edge)
    search = parts[0].plan.search if parts else None
    budget = search.budget if search else None
    notices = [_describe_edge(edge, budget) for edge in grid_edges[:MAX_NOTICES]]
    if len(parts) > 1:
        notices = [f"On at least one task, {sentence}" for sentence in notices]
    if others := [
        f"{edge.algorithm}'s {get_symbol(edge.parameter)}" for edge in grid_edges[MAX_NOTICES:]
    ]:
        notices.append(f"Also on an edge: {format_list(dict.fromkeys(others), 5)}.")
    return notices


def describe_single_run_ranking(*parts: StudyResults) -> list[str]:
    """Return a caution if many instances on one task are ranked on one run each."""
    counts = [len(part.ranking) for part in parts if (part.ranking["runs"] == 1).all()]
    if max(counts, default=0) < MIN_CAUTIONED_INSTANCES:
        return []
    option = "a larger --budget" if parts[0].plan.has_budget else "--set runs=5"
    return [
        f"Caution: {max(counts):,} instances are ranked on one run each, so the best may owe its "
        f"rank to its seed, and its score is likely too optimistic. To check, add {option}."
    ]


def _describe_edge(edge: GridEdge, budget: int | None) -> str:
    notice = (
        f"{edge.algorithm}'s best {get_symbol(edge.parameter)}, {format_value(edge.value)}, "
        "is at the "
        f"{'top' if edge.is_greatest else 'bottom'} of the values tried."
    )
    if not edge.wider_axis:
        return notice
    change = f"{edge.algorithm}.{edge.parameter}={edge.wider_axis}"
    budget_flag = f" --budget {2 * budget}" if budget else ""  # Stored runs have spent the budget.
    return f"{notice} To look beyond it, add --set {shlex.quote(change)}{budget_flag}"


def _find_edge(results: StudyResults, sweep: Sweep, best: Instance, name: str) -> GridEdge | None:
    written_axes = [grid[name] for grid in sweep.grids if name in grid]
    axes = [strip_condition(axis) for axis in written_axes]
    if not axes or not _is_number(best.parameters[name]):
        return None
    if isinstance(axes[0], Range):
        edge = _find_range_edge(sweep, name, axes[0], best.parameters[name])
    else:
        values = [value for axis in axes if isinstance(axis, list) for value in axis]
        edge = _find_grid_edge(results, sweep, best, name, values)
    if edge and axes != written_axes:  # The suggested axis would drop the parameter's `when`.
        edge = edge._replace(wider_axis="")
    select = results.plan.select
    preferred = select.prefer.get(name) if isinstance(select, ReachConfig) else None
    if edge and preferred == ("min" if edge.is_greatest else "max"):
        return None  # The study asks for the other direction.
    return edge


def _find_range_edge(sweep: Sweep, name: str, axis: Range, value: float) -> GridEdge | None:
    fraction = normalize_in_range(axis.low, axis.high, axis.log, value)
    if axis.logit:
        fraction = axis.compute_fraction(value) or 0
    if EDGE_FRACTION < fraction < 1 - EDGE_FRACTION:
        return None
    edge = GridEdge(sweep.setting.algorithm, name, value, fraction > 0.5, wider_axis="")
    if name not in sweep.bounds or not axis.is_plain:
        return edge
    ends = extend_range(axis.low, axis.high, axis.log, value, sweep.bounds[name].contains)
    if ends is None:
        return None
    return edge._replace(wider_axis=f"{{{'log_uniform' if axis.log else 'uniform'}: {list(ends)}}}")


def _find_grid_edge(
    results: StudyResults, sweep: Sweep, best: Instance, name: str, values: list[Any]
) -> GridEdge | None:
    value, numbers = best.parameters[name], sorted(set(filter(_is_number, values)))
    if len(numbers) < 2 or value not in (numbers[0], numbers[-1]) or math.isinf(value):
        return None
    is_greatest = value == numbers[-1]
    next_value = numbers[-2] if is_greatest else numbers[1]
    if _is_tied(
        results, best, Instance.from_parameters(sweep.setting, best.parameters | {name: next_value})
    ):
        return None
    edge = GridEdge(sweep.setting.algorithm, name, value, is_greatest, wider_axis="")
    if name not in sweep.bounds:
        # Of two values the best is always on an edge, and 0 or 1 is likely a limit.
        return edge if len(numbers) > 2 and value not in (0, 1) else None
    added = extend_grid(numbers, value, sweep.bounds[name].contains)
    if not added:
        return None
    others = {repr(item): item for item in values if not _is_number(item)}
    return edge._replace(wider_axis=format_grid_axis([*others.values(), *sorted(numbers + added)]))


def _is_tied(results: StudyResults, best: Instance, neighbour: Instance) -> bool:
    """Return whether the two score the same, as when η has no effect on GTD at λ = 1."""
    first, second = results.instances[results.score].reindex([best.key, neighbour.key])
    return bool(np.isclose(first, second, rtol=1e-9, atol=0))


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
