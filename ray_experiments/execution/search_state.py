"""Gives a plan's searches their starting state: their own record, or the runs that they inherit."""

import itertools
import json
import logging
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow.compute as pc

from ray_experiments.core.plan import Plan, Promotion, Sweep
from ray_experiments.core.space import Point
from ray_experiments.errors import StoreError
from ray_experiments.results.ranking import Ranker
from ray_experiments.search.objective import Rung
from ray_experiments.search.space import SearchSpace, get_instance_keys
from ray_experiments.search.strategy import (
    append_points,
    choose_stop_steps,
    count_inherited_points,
)
from ray_experiments.storage.filesystem import is_results_directory
from ray_experiments.storage.store import Store

MIN_USEFUL_BUDGET = 3  # With fewer full-length runs, a search's stages start no instance.

log = logging.getLogger(__name__)


def restore_searches(plan: Plan, store: Store) -> Plan:
    """Return `plan` with the recorded state of each search that `store` last ran unchanged.

    A search with `samples` keeps only its inherited points, since it replays the others. If its
    space has changed, it is marked to inherit, by an empty first stage.
    """
    if plan.search is None:
        return plan
    earlier = None
    with suppress(StoreError):
        earlier = store.read_plan() if is_results_directory(store.directory) else None
    earlier_sweeps = earlier.group_sweeps_by_algorithm() if earlier and earlier.search else {}
    restored = []
    for algorithm, sweeps in plan.group_sweeps_by_algorithm().items():
        old_sweeps = earlier_sweeps.get(algorithm, [])
        states: list[dict[str, Any]] = [{"points": [], "stages": []} for _ in sweeps]
        if earlier and _get_identity(earlier, old_sweeps) == _get_identity(plan, sweeps):
            for state, old in zip(states, old_sweeps, strict=True):
                count = None if plan.search.budget else count_inherited_points(old)
                state.update(points=(old.points or [])[:count], stages=old.stages)
        elif old_sweeps and plan.search.samples:
            is_extended = old_sweeps[0].stages or _get_space(old_sweeps[0]) != _get_space(sweeps[0])
            states = [state | {"stages": [[]] if is_extended else []} for state in states]
        restored += [
            sweep.model_copy(update=state) for sweep, state in zip(sweeps, states, strict=True)
        ]
    return replace_sweeps(plan, restored)


def inherit_stored_runs(plan: Plan, store: Store) -> Plan:
    """Give each restored search that has not begun the stored instances in its space."""
    inheriting = []
    for sweeps in plan.group_sweeps_by_algorithm().values() if plan.search else ():
        stages = sweeps[0].stages
        if stages == [[]] or (plan.search and plan.search.budget and not stages):
            inheriting += _inherit_instances(plan, sweeps, store)
    return replace_sweeps(plan, inheriting) if inheriting else plan


def replace_sweeps(plan: Plan, sweeps: Sequence[Sweep]) -> Plan:
    """Return a copy of `plan` in which `sweeps` replace those with the same settings."""
    by_key = {sweep.setting.key: sweep for sweep in sweeps}
    replaced = [by_key.get(sweep.setting.key, sweep) for sweep in plan.sweeps]
    return plan.model_copy(update={"sweeps": replaced})


def _get_space(sweep: Sweep) -> str:
    return sweep.model_dump_json(include={"grids", "constraints"})


def _get_identity(plan: Plan, sweeps: Sequence[Sweep]) -> list[Any]:
    """Return all that one algorithm's decisions depend on, apart from results."""
    identity: list[Any] = [plan.model_dump_json(include={"search", "runs", "select", "race_steps"})]
    for sweep in sweeps:
        setting = sweep.setting
        identity.append((setting.key, setting.revisions, setting.measure, _get_space(sweep)))
    return identity


def _list_stored_points(space: SearchSpace, store: Store) -> list[Point]:
    """Return the points of `space` that have a stored or failed run, in the order of their keys."""
    setting_keys = [sweep.setting.key for sweep in space.sweeps]
    texts = {
        json.dumps(failure.parameters)
        for failure in store.failures
        if failure.setting in setting_keys
    }
    stored = store.join_score_tables().filter(pc.field("setting").isin(setting_keys))
    texts.update(stored["parameters"].to_pylist())
    found = (_find_point(space, json.loads(text)) for text in sorted(texts))
    points = [point for point in found if point is not None]
    _, indices = np.unique(space.compute_keys(points)[0], return_index=True)
    return [points[index] for index in indices]


def _find_point(space: SearchSpace, parameters: dict[str, Any]) -> Point | None:
    """Return the point of `space` whose instance has the stored `parameters`, if there is one."""
    setting = space.sweeps[0].setting
    defaults = {name: value for name, value in setting.later_defaults.items() if name in space.axes}
    parameters = defaults | parameters
    # The stored parameters also have the defaults of inactive ones, which a point lacks.
    optional = [
        name
        for name, value in parameters.items()
        if (name, value) in setting.inactive_defaults.items()
    ]
    for count in range(len(optional) + 1):
        for inactive in itertools.combinations(optional, count):
            point = {name: value for name, value in parameters.items() if name not in inactive}
            if space.encode_point(point) is not None:
                return point
    return None


def _inherit_instances(plan: Plan, sweeps: list[Sweep], store: Store) -> list[Sweep]:
    """Return `sweeps` with a first stage that records what is stored of each point.

    An instance keeps the most runs that it has on any task, if the budget lets the other tasks
    catch up. Otherwise it keeps the fewest.
    """
    assert plan.search is not None
    points = _list_stored_points(SearchSpace(sweeps), store)
    with_all = append_points(sweeps, points)
    ranker, keys = Ranker(replace_sweeps(plan, with_all), store), get_instance_keys(with_all)
    supports = [ranker.get_pause_support(sweep.setting) for sweep in sweeps]
    stop_steps = choose_stop_steps(supports, plan) if plan.search.budget else ()

    flat_keys = keys.ravel().tolist()
    is_complete = np.isinf(store.get_stop_steps(flat_keys, plan.runs))
    attempts = store.failures.count_attempts(flat_keys, plan.runs)
    if stop_steps:  # A run that failed before its pause has cost no full run.
        attempts -= store.failures.count_attempts(flat_keys, plan.runs, False, max(stop_steps))
    has_ended = (is_complete | (attempts > 0)).reshape(*keys.shape, plan.runs)
    task_run_counts = (has_ended * np.arange(1, plan.runs + 1)).max(axis=2)
    run_counts, pause_costs = task_run_counts.max(axis=0), np.zeros(len(points))
    was_paused = np.zeros(len(points), bool)
    if stop_steps:
        rung = Rung(1, stop_steps)
        was_paused = ~np.isnan(store.paused.get_auc(keys[0].tolist(), 1, stop_steps[0])[:, 0])
        was_paused = (was_paused | (run_counts == 0)) & ranker.find_ended_instances(keys, rung)
        measured = ranker.read_pause_costs(keys[:, was_paused], rung)
        pause_costs[was_paused] = np.nan_to_num(measured).max(axis=0).clip(0, 1)
    is_credited = all(support and support.resumes for support in supports) | (pause_costs >= 1)

    def compute_costs(counts: np.ndarray) -> np.ndarray:
        return counts + pause_costs * ((counts == 0) | ~is_credited)

    if plan.search.budget and compute_costs(run_counts).sum() > plan.search.budget:
        run_counts = task_run_counts.min(axis=0)
    costs, rows = compute_costs(run_counts), np.flatnonzero(was_paused | (run_counts > 0))
    inheriting = []
    for task_index, sweep in enumerate(append_points(sweeps, [points[row] for row in rows])):
        stage = []
        for index, row in enumerate(rows.tolist()):
            if was_paused[row]:
                stage.append(Promotion(index, 1, stop_steps[task_index], float(pause_costs[row])))
            if run_counts[row]:
                stage.append(Promotion(index, int(run_counts[row]), None, float(costs[row])))
        stages = [stage] if stage or plan.search.budget else []
        inheriting.append(sweep.model_copy(update={"stages": stages}))
    return inheriting


def warn_of_spent_budgets(plan: Plan) -> None:
    """Warn of each search that has just begun, if its inherited runs leave it almost no budget."""
    if plan.search is None or (budget := plan.search.budget) is None:
        return
    for algorithm, [sweep, *_] in plan.group_sweeps_by_algorithm().items():
        spent = sum({item.point_index: item.cost for item in sweep.stages[0]}.values())
        if len(sweep.stages) == 1 and spent > max(0, budget - MIN_USEFUL_BUDGET):
            log.warning(
                "The stored runs of %s have used %.4g of its budget of %d full-length runs. "
                "Raise search.budget to try further instances.",
                algorithm,
                spent,
                budget,
            )
