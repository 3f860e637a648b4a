"""Scores stored runs by a study's metric, where their stored scores are of another one."""

import itertools
import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ray_experiments.core.axes import Grid
from ray_experiments.core.family import SupportsRescoring
from ray_experiments.core.plan import Plan, Sweep
from ray_experiments.core.registry import get_family
from ray_experiments.core.setting import Instance, Setting, compute_setting_key
from ray_experiments.core.stored import RunScores
from ray_experiments.core.work import RunId
from ray_experiments.errors import StoreError, make_unknown_name_error, prefix_input_errors
from ray_experiments.storage.parts import list_run_ranges
from ray_experiments.storage.store import Store

MEASURE_INPUTS = ("score", "goal")
CHECKED_INSTANCES_PER_READ = 256

# By store, and then by the measure as JSON. A stored run never changes.
_caches: WeakKeyDictionary[Store, dict[str, dict[RunId, RunScores]]] = WeakKeyDictionary()


class Rescorer:
    """Computes scores from logs for the instances in `planned`, once for each store and measure.

    Attributes:
        settings: Those of the given settings whose runs can be scored by any metric.
    """

    def __init__(
        self,
        store: Store,
        settings: Iterable[Setting],
        planned: Mapping[int, tuple[Setting, Instance]],
    ) -> None:
        self._store, self._planned = store, planned
        self.settings = [setting for setting in settings if _get_rescoring_family(setting)]
        self._table: pa.Table | None = None
        self._outdated_runs: dict[tuple[int, bool], list[int]] = {}

    def compute_scores(
        self, keys: Sequence[int], run_count: int, fresh: bool
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the runs whose stored scores are of another metric, with the study's scores.

        Returns:
            Each such run's index in `keys`, its run index, and its `RunScores` as (3, runs).
        """
        outdated = self._find_outdated_runs()
        rows, runs, scores = [], [], []
        by_setting: dict[str, list[tuple[int, RunId]]] = {}
        for row, key in enumerate(keys if outdated else ()):
            for run in outdated.get((key, fresh), ()):
                if run < run_count:
                    entries = by_setting.setdefault(self._planned[key][0].key, [])
                    entries.append((row, RunId(key, run, fresh)))
        for entries in by_setting.values():
            cache = self._fill_cache([run_id for _, run_id in entries])
            for row, run_id in entries:
                rows.append(row)
                runs.append(run_id.run)
                scores.append(cache[run_id])
        return np.array(rows, int), np.array(runs, int), np.reshape(scores, (-1, 3)).T

    def _find_outdated_runs(self) -> dict[tuple[int, bool], list[int]]:
        """Return, by instance and `fresh`, the runs whose stored scores are of another metric."""
        if self.settings and self._table is not self._store.parts.get_score_table():
            self._table, self._outdated_runs = self._store.parts.get_score_table(), {}
            for setting in self.settings:
                rows = _select_setting_rows(self._store, setting)
                rows = rows.filter(~_has_study_metric(rows, setting))
                for key, fresh, first, count in list_run_ranges(rows):
                    runs = self._outdated_runs.setdefault((key, fresh), [])
                    runs.extend(range(first, first + count))
        return self._outdated_runs

    def _fill_cache(self, run_ids: list[RunId]) -> dict[RunId, RunScores]:
        """Return the cache, with scores for `run_ids`, which share a setting and `fresh`."""
        setting, fresh = self._planned[run_ids[0].instance][0], run_ids[0].fresh
        caches = _caches.setdefault(self._store, {})
        cache = caches.setdefault(setting.measure.model_dump_json(), {})
        if missing := [run_id for run_id in run_ids if run_id not in cache]:
            family = _get_rescoring_family(setting)
            assert family is not None
            rows, keys = pd.factorize(np.array([run_id.instance for run_id in missing]))
            selector = family.create_score_selector([setting])
            run_ranges = self._store.parts.read_run_ranges(keys, fresh, selector)
            logs, runs = family.split_run_ranges(run_ranges, fresh), [x.run for x in missing]
            stored = self._store.get_scores(keys, max(runs) + 1, fresh)[0, rows, runs]
            for run_id, stored_auc in zip(missing, stored, strict=True):
                if np.isinf(stored_auc) and family.diverges_as_a_whole:
                    cache[run_id] = RunScores.from_values(setting.measure, np.nan, np.nan)
                else:
                    cache[run_id] = family.compute_run_scores(setting, logs[run_id])
        return cache


def adopt_stored_keys(plan: Plan, stores: Sequence[Store]) -> Plan:
    """Return `plan` with the keys of stored settings that differ only in `MEASURE_INPUTS`.

    Format 3 hashed the study's `score` and `goal` into the keys of user code. New settings hash the
    defaults of both instead.
    """
    stored = []
    for store in stores:
        for path in sorted(store.directory.glob("settings/[!.]*.json")):
            with suppress(StoreError):
                stored.append(store.read_setting(path.stem))
    sweeps, objects = [], dict(plan.objects)
    for sweep in plan.sweeps:
        setting = _adopt_stored_key(sweep.setting, stored)
        sweeps.append(sweep if setting is sweep.setting else sweep.replace(setting=setting))
        if sweep.setting.key in plan.objects:
            objects[setting.key] = plan.objects[sweep.setting.key]
    return plan.replace(sweeps=sweeps, objects=objects)


def _adopt_stored_key(setting: Setting, stored: list[Setting]) -> Setting:
    """Return `setting` with the hashed measure of a stored setting, if one matches it.

    A setting with the same code is preferred, and then one that hashes the study's own measure.
    One with other code matches too, so that `--reuse` finds its runs.
    """
    if not setting.inputs.keys() >= set(MEASURE_INPUTS):
        return setting

    def get_identity(other: Setting, excluded: Sequence[str]) -> list[Any]:
        inputs = {name: value for name, value in other.inputs.items() if name not in excluded}
        return [other.kind, other.algorithm, inputs]

    own_measure = {"score": setting.measure.name, "goal": setting.measure.goal}
    for excluded in (MEASURE_INPUTS, [*MEASURE_INPUTS, *setting.code_inputs]):
        measures = [
            {name: other.inputs[name] for name in MEASURE_INPUTS}
            for other in stored
            if get_identity(other, excluded) == get_identity(setting, excluded)
        ]
        if measures:
            inputs = setting.inputs | (own_measure if own_measure in measures else measures[0])
            key = compute_setting_key(setting.kind, setting.algorithm, inputs)
            return setting.model_copy(update={"key": key, "inputs": inputs})
    return setting


def check_stored_metrics(plan: Plan, stores: Sequence[Store]) -> None:
    """Raise an InputError if an algorithm has stored runs, and none of them logged its `score`."""
    for sweep in plan.sweeps:
        with prefix_input_errors(f"the stored runs of {sweep.setting.algorithm}: score"):
            for store in stores:
                _check_stored_metric(sweep, store)


def _check_stored_metric(sweep: Sweep, store: Store) -> None:
    setting = sweep.setting
    if (family := _get_rescoring_family(setting)) is None:
        return
    rows = _select_setting_rows(store, setting)
    if _has_study_metric(rows, setting).any():
        return
    # Whether a metric is logged may depend on a parameter, so only the study's instances count.
    parameters = zip(rows["instance"].to_pylist(), rows["parameters"].to_pylist(), strict=True)
    keys = (key for key, text in parameters if _is_in_grids(json.loads(text), sweep.grids))
    logged: dict[str, None] = {}
    for chunk in itertools.batched(keys, CHECKED_INSTANCES_PER_READ, strict=False):
        run_ranges = store.parts.read_run_ranges(chunk, fresh=False)
        for arrays in family.split_run_ranges(run_ranges, fresh=False).values():
            metrics = family.list_logged_metrics(setting, arrays)
            if setting.measure.name in metrics:
                family.compute_run_scores(setting, arrays)  # It raises if it cannot score the log.
                return
            logged |= dict.fromkeys(metrics)
    if logged:
        raise make_unknown_name_error("metric", setting.measure.name, logged)


def _is_in_grids(parameters: dict[str, Any], grids: list[Grid]) -> bool:
    return any(
        all(parameters.get(name) in axis for name, axis in grid.items() if isinstance(axis, list))
        for grid in grids
    )


def _get_rescoring_family(setting: Setting) -> SupportsRescoring | None:
    family = get_family(setting.kind)
    return family if isinstance(family, SupportsRescoring) else None


def _select_setting_rows(store: Store, setting: Setting) -> pa.Table:
    columns = ["instance", "fresh", "first_run", "runs", "setting", "parameters", "metric"]
    table = store.parts.get_score_table().select(columns)
    return table.filter(pc.equal(table["setting"], setting.superseded_key or setting.key))


def _has_study_metric(rows: pa.Table, setting: Setting) -> np.ndarray:
    """Return whether each row's stored scores are of the metric that `setting` is ranked by."""
    family = _get_rescoring_family(setting)
    assert family is not None
    metrics = rows["metric"].fill_null(family.get_default_metric(setting))
    return pc.equal(metrics, setting.measure.name).to_numpy()
