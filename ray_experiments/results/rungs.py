"""Reads runs as they were at a step, whether they were paused there, paused later or completed."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, cast
from weakref import WeakKeyDictionary

import numpy as np

from ray_experiments.core.family import SupportsStepRungs
from ray_experiments.core.registry import get_family
from ray_experiments.core.setting import Arrays, Setting
from ray_experiments.core.stored import NameSelector, RungResult, RunRange
from ray_experiments.core.work import RunId
from ray_experiments.errors import InputError
from ray_experiments.results.stored_runs import StoredRuns
from ray_experiments.storage.store import Store

# By store, and then by stop step and measure
_caches: WeakKeyDictionary[Store, dict[tuple[Any, ...], dict[RunId, RungResult]]]
_caches = WeakKeyDictionary()


def get_total_steps(setting: Setting) -> int | None:
    """Return the length of the setting's runs in steps, or None if no rung can follow from it."""
    if isinstance(get_family(setting.kind), SupportsStepRungs) and setting.measure.horizon != "own":
        return setting.inputs.get("total_steps")
    return None


def get_min_stop_step(setting: Setting) -> int | None:
    """Return the lowest step at which a run has a score, or None without `get_total_steps`."""
    if get_total_steps(setting) is None:
        return None
    return _get_family(setting).get_first_score_step(setting)


def check_stop_steps(setting: Setting, stop_steps: Sequence[int]) -> None:
    """Raise an InputError unless the setting's runs can be paused and scored at `stop_steps`."""
    name, family = setting.algorithm, get_family(setting.kind)
    if not isinstance(family, SupportsStepRungs):
        raise InputError(f"the runs of {name} cannot be paused at a step")
    min_step = family.get_first_score_step(setting)
    if min(stop_steps, default=min_step) < min_step:
        raise InputError(
            f"{name} first logs {setting.measure.name} at step {min_step:,}, after the rung at "
            f"{min(stop_steps):,}. Raise the rung, or lower `evaluation.every`"
        )


class RungResults:
    """The results of a sweep's runs at a `stop_step`. None stands for their full length."""

    def __init__(self, runs: StoredRuns) -> None:
        self._runs, self._store = runs, runs.store

    def read_scores(self, keys: Sequence[int], run_count: int, stop_step: int | None) -> np.ndarray:
        """Return `auc` and `final` as (2, instances, runs), as `StoredRuns.read_scores` does."""
        if stop_step is None:
            return self._runs.read_scores(keys, run_count)
        scores = self.read_results(keys, run_count, stop_step)[:2]
        rows, runs = np.nonzero(self.find_failed_runs(keys, run_count, stop_step))
        scores[:, rows, runs] = [self._get_setting(keys[row]).measure.worst_score for row in rows]
        return scores

    def read_steps(self, keys: Sequence[int], run_count: int, stop_step: int) -> np.ndarray:
        """Return the step at which each run pauses or ends, as (instances, runs), or NaN."""
        return self.read_results(keys, run_count, stop_step)[2]

    def find_failed_runs(
        self, keys: Sequence[int], run_count: int, stop_step: int | None
    ) -> np.ndarray:
        """Return whether each run has failed and not reached `stop_step`: (instances, runs)."""
        has_failed = self._store.failures.count_attempts(keys, run_count, False, stop_step) > 0
        if has_failed.any():
            has_failed &= self._store.get_stop_steps(keys, run_count) < (stop_step or np.inf)
        return has_failed

    def read_arrays(
        self, keys: Sequence[int], run_count: int, stop_step: int, select_names: NameSelector
    ) -> dict[RunId, tuple[Arrays, bool]]:
        """Return the arrays of each run that has reached `stop_step`, and whether it diverged.

        They are from the earliest stop at or after that step, so a promotion does not change them.
        """
        stored: dict[RunId, tuple[Arrays, bool]] = {}
        keys_by_kind: dict[str, list[int]] = {}
        for key in keys:
            keys_by_kind.setdefault(self._get_setting(key).kind, []).append(key)
        for kind_keys in keys_by_kind.values():
            family = _get_family(self._get_setting(kind_keys[0]))
            is_pending = np.ones((len(kind_keys), run_count), bool)
            for stored_step in self._store.list_stop_steps():
                if stored_step is None:
                    auc = self._store.get_scores(kind_keys, run_count)[0]
                elif stored_step >= stop_step:
                    auc = self._store.paused.get_auc(kind_keys, run_count, stored_step)
                else:
                    continue
                indices = np.argwhere(is_pending & ~np.isnan(auc)).tolist()
                is_pending &= np.isnan(auc)
                run_ranges = self._store.get_parts(stored_step).read_run_ranges(
                    [kind_keys[row] for row, _ in indices], False, select_names
                )
                arrays = family.split_run_ranges(run_ranges, fresh=False)
                for row, run in indices:
                    run_id = RunId(kind_keys[row], run)
                    stored[run_id] = arrays[run_id], bool(np.isinf(auc[row, run]))
        return stored

    def read_results(self, keys: Sequence[int], run_count: int, stop_step: int) -> np.ndarray:
        """Return each run's `RungResult` as (3, instances, runs), with NaN if it is missing."""
        caches = _caches.setdefault(self._store, {})
        has_reached = self._store.get_stop_steps(keys, run_count) >= stop_step
        indices_by_setting: dict[str, list[list[int]]] = {}
        for index in np.argwhere(has_reached).tolist():
            indices_by_setting.setdefault(self._get_setting(keys[index[0]]).key, []).append(index)
        results = np.full((3, len(keys), run_count), np.nan)
        for setting_key, indices in indices_by_setting.items():
            setting = self._runs.settings[setting_key]
            measure, family = setting.measure, _get_family(setting)
            cache = caches.setdefault((stop_step, measure.name, measure.higher_is_better), {})
            run_ids = [RunId(keys[row], run) for row, run in indices]
            if missing := [run_id for run_id in run_ids if run_id not in cache]:
                missing_keys = list({run_id.instance for run_id in missing})
                selector = family.create_score_selector([setting])
                stored = self.read_arrays(missing_keys, run_count, stop_step, selector)
                runs = [stored[run_id] for run_id in missing]
                computed = family.compute_rung_results(setting, runs, stop_step)
                cache.update(zip(missing, computed, strict=True))
            results[:, *np.transpose(indices)] = np.transpose([cache[run] for run in run_ids])
        return results

    def _get_setting(self, key: int) -> Setting:
        return self._runs.planned[key][0]


class PrunedRuns:
    """A `StoredStudy` of only the pruned runs, whose logs end where they were paused.

    Args:
        stop_steps: The step rung of each pruned instance, by its key.
        run_budgets: The number of runs that each of them has there.

    Attributes:
        stop_steps: Without the instances that failed before their rung, which are not pruned.
    """

    def __init__(
        self, runs: StoredRuns, stop_steps: Mapping[int, int], run_budgets: Mapping[int, int]
    ) -> None:
        self.plan, self.planned, self.data = runs.plan, runs.planned, runs.data
        self._rungs = RungResults(runs)
        self.stop_steps, self._run_budgets = dict(stop_steps), run_budgets
        keys = list(stop_steps)
        for (stop_step, run_count), rows in self._group_by_rung(keys).items():
            rung_keys = [keys[row] for row in rows]
            has_failed = self._rungs.find_failed_runs(rung_keys, run_count, stop_step).any(axis=1)
            for key in itertools.compress(rung_keys, has_failed):
                del self.stop_steps[key]

    def scores(self, chosen: Sequence[int], fresh: bool = False) -> np.ndarray:
        """Return `auc` and `final` at the rung, as (2, instances, runs), with NaN elsewhere."""
        return self.read_results(chosen)[:2]

    def read_results(self, keys: Sequence[int]) -> np.ndarray:
        """Return each run's `RungResult` as (3, instances, runs), with NaN unless it is pruned."""
        results = np.full((3, len(keys), self.plan.runs), np.nan)
        for (stop_step, run_count), rows in self._group_by_rung(keys).items():
            rung_keys = [keys[row] for row in rows]
            results[:, rows, :run_count] = self._rungs.read_results(rung_keys, run_count, stop_step)
        return results

    def read_run_ranges(
        self, keys: Sequence[int], fresh: bool = False, select_names: NameSelector = list
    ) -> list[RunRange]:
        run_ranges = []
        for (stop_step, run_count), rows in self._group_by_rung(keys).items():
            rung_keys = [keys[row] for row in rows]
            stored = self._rungs.read_arrays(rung_keys, run_count, stop_step, select_names)
            for (key, run, _), (arrays, _) in stored.items():
                setting = self.planned[key][0]
                log = _get_family(setting).truncate_log(setting, arrays, stop_step)
                run_ranges.append(RunRange(key, range(run, run + 1), log))
        return run_ranges

    def _group_by_rung(self, keys: Sequence[int]) -> dict[tuple[int, int], list[int]]:
        """Map each stop step and run count to the indices of its instances in `keys`."""
        rows: dict[tuple[int, int], list[int]] = {}
        for row, key in enumerate(keys if self.stop_steps else ()):
            if key in self.stop_steps:
                rows.setdefault((self.stop_steps[key], self._run_budgets[key]), []).append(row)
        return rows


def _get_family(setting: Setting) -> SupportsStepRungs:
    return cast(SupportsStepRungs, get_family(setting.kind))
