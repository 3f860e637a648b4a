"""The stored runs of a plan's instances, with each setting's measure and failures applied."""

from collections.abc import Sequence

import numpy as np

from ray_experiments.core.plan import Plan
from ray_experiments.core.registry import get_family
from ray_experiments.core.setting import Arrays, Instance, Setting
from ray_experiments.core.stored import NameSelector, RunRange
from ray_experiments.results.rescoring import Rescorer
from ray_experiments.storage.store import Store

# A run is an early exit if its score ends before this share of `total_steps`, where the bins of
# `final` begin.
EARLY_EXIT_SHARE = 0.9


class StoredRuns:
    """A `StoredStudy` of every stored run, including those beyond a race's run budgets.

    Attributes:
        settings: The plan's settings, by key.
        planned: Each of the plan's instances with its setting, by the instance's key.
    """

    def __init__(self, store: Store, plan: Plan) -> None:
        self.store, self.plan = store, plan
        self.settings = {sweep.setting.key: sweep.setting for sweep in plan.sweeps}
        self.planned: dict[int, tuple[Setting, Instance]] = {
            instance.key: (sweep.setting, instance)
            for sweep in plan.sweeps
            for instance in sweep.list_instances()
        }
        self._rescorer = Rescorer(store, self.settings.values(), self.planned)

    def scores(self, chosen: Sequence[int], fresh: bool = False) -> np.ndarray:
        """Return `read_scores` for all the runs that the plan requests."""
        return self.read_scores(chosen, self.get_run_count(fresh), fresh)

    def get_run_count(self, fresh: bool) -> int:
        return (self.plan.fresh_runs or self.plan.runs) if fresh else self.plan.runs

    def read_scores(self, keys: Sequence[int], run_count: int, fresh: bool = False) -> np.ndarray:
        """Return `auc` and `final` of each setting's measure, as (2, instances, run_count).

        A missing run has NaN. A failed run has the worst infinity, as a diverged one does.
        """
        scores = self.store.get_scores(keys, run_count, fresh)
        if any(setting.measure.horizon == "own" for setting in self.settings.values()):
            own_scores = self.store.get_own_horizon_scores(keys, run_count, fresh)[:2]
            is_own = self._has_own_horizon(keys)[:, np.newaxis] & ~np.isnan(own_scores)
            np.copyto(scores, own_scores, where=is_own)
        rows, runs, rescored = self._rescorer.compute_scores(keys, run_count, fresh)
        scores[:, rows, runs] = rescored[:2]
        is_worst = self.find_failed_runs(keys, run_count, fresh)
        if self._rescorer.settings:  # Their stored infinities may be those of the other goal.
            is_worst |= np.isinf(scores[0])
        rows, runs = np.nonzero(is_worst)
        scores[:, rows, runs] = [self.planned[keys[row]][0].measure.worst_score for row in rows]
        return scores

    def find_failed_runs(
        self, keys: Sequence[int], run_count: int, fresh: bool = False
    ) -> np.ndarray:
        """Return whether each run has failed and not succeeded since, as (instances, run_count)."""
        has_failed = self.store.failures.count_attempts(keys, run_count, fresh) > 0
        if has_failed.any():
            has_failed &= np.isnan(self.store.get_scores(keys, run_count, fresh)[0])
        return has_failed

    def read_end_shares(
        self, keys: Sequence[int], run_count: int, fresh: bool = False
    ) -> np.ndarray:
        """Return each run's last step divided by `total_steps`, as (instances, run_count).

        It is NaN unless the run's scores cover `total_steps`.
        """
        if not any(get_family(setting.kind).logs_runs for setting in self.settings.values()):
            return np.broadcast_to(np.nan, (len(keys), run_count))
        end_shares = self.store.get_own_horizon_scores(keys, run_count, fresh)[2]
        rows, runs, rescored = self._rescorer.compute_scores(keys, run_count, fresh)
        end_shares[rows, runs] = rescored[2]
        end_shares[self._has_own_horizon(keys)] = np.nan
        return end_shares

    def read_run_ranges(
        self, keys: Sequence[int], fresh: bool = False, select_names: NameSelector = list
    ) -> list[RunRange]:
        return self.store.parts.read_run_ranges(keys, fresh, select_names)

    def data(self, setting: Setting) -> Arrays:
        return self.store.read_data(setting)

    def _has_own_horizon(self, keys: Sequence[int]) -> np.ndarray:
        return np.array([self.planned[key][0].measure.horizon == "own" for key in keys], bool)
