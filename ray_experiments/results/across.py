"""A study's results across its tasks, and its parameters' importance, as DataFrames."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from ray_experiments.analysis.formatting import format_list
from ray_experiments.analysis.report.across_tasks import build_interval_fields
from ray_experiments.analysis.statistics.across_tasks import (
    AlgorithmRuns,
    NormalizationMethod,
    TaskComparison,
)
from ray_experiments.analysis.statistics.parameters import compute_importance, is_orthogonal
from ray_experiments.core.axes import (
    Conditional,
    Derived,
    Distribution,
    Nested,
    Range,
    list_names_by_type,
)
from ray_experiments.core.plan import Sweep
from ray_experiments.core.space import ParameterSpace
from ray_experiments.core.stored import StoredStudy
from ray_experiments.results.labels import build_entry_table, find_swept_columns

MEASURES = ("tuned_per_task", "tuned_once", "sensitivity")


def compare_algorithms(
    study: StoredStudy, labels: pd.DataFrame, stable_keys: pd.Index, among: list[int] | None = None
) -> TaskComparison:
    """Compare the algorithms of a whole study, each on the tasks that it is run on.

    An algorithm has the same instances on each of those. With `among`, only those instances take
    part, but the scales are still the whole study's.
    """
    plan, algorithms = study.plan, []
    sign = 1 if plan.sweeps[0].setting.measure.higher_is_better else -1
    keys_by_algorithm: dict[str, dict[str, list[int]]] = {}
    for key, (setting, _) in study.planned.items():
        keys_by_algorithm.setdefault(setting.algorithm, {}).setdefault(setting.task, []).append(key)
    for name, keys_by_task in keys_by_algorithm.items():
        first_keys = next(iter(keys_by_task.values()))
        keys = np.array([keys_by_task.get(task, first_keys) for task in plan.tasks], np.int64)
        absent = [index for index, task in enumerate(plan.tasks) if task not in keys_by_task]
        is_present = np.isin(plan.tasks, list(keys_by_task))
        gains, fresh_gains = (
            sign * _read_scores(study, keys, is_present, fresh) for fresh in (False, True)
        )
        gains = gains[:, :, : plan.count_final_runs(plan.group_sweeps_by_algorithm()[name][0])]
        on_first_task = labels.loc[first_keys]
        grids = plan.group_sweeps_by_algorithm()[name][0].grids
        derived, conditional = (list_names_by_type(grids, form) for form in (Derived, Conditional))
        columns = [item for item in find_swept_columns(on_first_task)[name] if item not in derived]
        swept = on_first_task[columns]
        stable = np.isin(keys, stable_keys) & is_present[:, np.newaxis]
        algorithms.append(
            AlgorithmRuns(name, keys, swept, gains, fresh_gains, stable, absent, conditional)
        )

    method: NormalizationMethod = plan.normalize
    if not isinstance(method, str):
        method = {task: (sign * worst, sign * best) for task, (worst, best) in method.items()}
    compared = algorithms
    if among is not None:
        chosen = [np.isin(runs.keys, among).any(axis=0) for runs in algorithms]
        pairs = zip(algorithms, chosen, strict=True)
        compared = [runs.select_instances(np.asarray(mask)) for runs, mask in pairs if mask.any()]
    return TaskComparison(
        plan.tasks, compared, method, plan.race, plan.search is not None, algorithms
    )


def _read_scores(
    study: StoredStudy, keys: np.ndarray, is_present: np.ndarray, fresh: bool
) -> np.ndarray:
    """Read the scores of (tasks, instances) `keys` as (tasks, instances, runs).

    They are NaN on the tasks where `is_present` is false.
    """
    stored = study.plan.select_ranking_scores(
        study.scores(keys[is_present].ravel().tolist(), fresh)
    )
    scores = np.full((*keys.shape, stored.shape[1]), np.nan)
    scores[is_present] = stored.reshape(is_present.sum(), *scores.shape[1:])
    return scores


def build_across_table(comparison: TaskComparison, labels: pd.DataFrame) -> pd.DataFrame:
    """Return each algorithm's winning parameters, and its measures with their intervals."""
    rows = []
    for standing in comparison.leaderboard:
        row: dict[str, Any] = {}
        for name in MEASURES:
            row |= build_interval_fields(name, getattr(standing, name), standing.intervals[name])
        row["dimensionality"] = standing.dimensionality
        row |= build_interval_fields("iqm", standing.iqm, standing.iqm_interval)
        rows.append(row)
    measures = pd.DataFrame(rows, dtype=float).astype({"dimensionality": "Int64"})

    # An algorithm that has no winner keeps its row, with no parameters.
    winner_keys = [next(iter(standing.winner_keys), None) for standing in comparison.leaderboard]
    winners = labels.drop(columns="task", errors="ignore").reindex(
        pd.Index(winner_keys, dtype=object)
    )
    winners["algorithm"] = [standing.name for standing in comparison.leaderboard]
    return pd.concat([winners.reset_index(drop=True), measures], axis=1)


def compute_importance_table(study: StoredStudy, instances: pd.DataFrame) -> pd.DataFrame:
    """Return the importance of each algorithm's swept parameters, averaged over the tasks.

    An algorithm has no rows if it sweeps only one parameter, is confounded, or is in a race.
    """
    rows, confounded = [], find_confounded_algorithms(study, instances)
    for sweep, design, scores in _iterate_designs(study, instances):
        if sweep.setting.algorithm in confounded:
            continue
        conditional = list_names_by_type(sweep.grids, Conditional)
        leaves = [leaf for grid in sweep.grids for leaf in ParameterSpace(grid).leaves.items()]
        drawn = {name for name, leaf in leaves if isinstance(leaf, Range | Distribution)}
        for name in design.columns:
            share = compute_importance(design[name], scores, name in drawn, name in conditional)
            rows.append((sweep.setting.algorithm, name, share))
    table = pd.DataFrame(rows, columns=["algorithm", "parameter", "importance"])
    return table.groupby(["algorithm", "parameter"], sort=False, as_index=False).mean()


def find_confounded_algorithms(study: StoredStudy, instances: pd.DataFrame) -> list[str]:
    """Return the algorithms whose instances do not vary the parameters independently on a task.

    A search of one grid may combine any of its values, so it counts as independent.
    """
    algorithms = [
        sweep.setting.algorithm
        for sweep, design, _ in _iterate_designs(study, instances)
        if not (study.plan.search and len(sweep.grids) == 1)
        and not _has_independent_columns(sweep, design)
    ]
    return list(dict.fromkeys(algorithms))


def describe_omitted_importance(study: StoredStudy, instances: pd.DataFrame) -> list[str]:
    """Return a sentence that names the confounded algorithms, if there are any."""
    if algorithms := find_confounded_algorithms(study, instances):
        return [
            f"Importance is left out for {format_list(algorithms)}: the stored instances do "
            "not vary "
            "the parameters independently, as a full grid does, so their effects are confounded."
        ]
    return []


def _iterate_designs(
    study: StoredStudy, instances: pd.DataFrame
) -> Iterator[tuple[Sweep, pd.DataFrame, np.ndarray]]:
    """Yield each sweep of several parameters, with its design matrix and its scores."""
    plan = study.plan
    for sweep in [] if plan.race or plan.is_ablation else plan.sweeps:
        rows = instances[instances["setting"] == sweep.setting.key]
        entries = build_entry_table({key: study.planned[key] for key in rows.index}, [sweep])
        # A derived value has no effect of its own, and a sampled mapping acts through its entries.
        excluded = list_names_by_type(sweep.grids, Derived | Nested)
        all_names = (name for key in rows.index for name in study.planned[key][1].active_parameters)
        names = [name for name in dict.fromkeys([*all_names, *entries]) if name not in excluded]
        rows = rows.join(entries)
        swept = [name for name in names if rows[name].nunique(dropna=False) > 1]
        if len(swept) > 1:
            yield sweep, rows[swept], rows[plan.score].to_numpy()


def _has_independent_columns(sweep: Sweep, design: pd.DataFrame) -> bool:
    """Return whether each two parameters vary independently where both are active."""
    conditional = list_names_by_type(sweep.grids, Conditional)
    return all(
        is_orthogonal(rows)
        for pair in map(list, itertools.combinations(design, 2))
        if len(rows := design[pair].dropna(subset=[name for name in pair if name in conditional]))
    )
