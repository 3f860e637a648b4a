"""Loads a study's results, and selects its winners on each task and across tasks."""

import json
import logging
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from ray_experiments.analysis.formatting import format_list
from ray_experiments.analysis.statistics.across_tasks import TaskComparison
from ray_experiments.analysis.statistics.scores import rank_instances, select_first_per_group
from ray_experiments.core.family import SupportsStateValues, SupportsWeights, require_capability
from ray_experiments.core.plan import Plan, Sweep
from ray_experiments.core.registry import get_family
from ray_experiments.core.schema import ReachConfig
from ray_experiments.core.setting import Instance, Setting
from ray_experiments.errors import InputError, StoreError
from ray_experiments.results.ablation import build_ablation_table
from ray_experiments.results.across import (
    build_across_table,
    compare_algorithms,
    compute_importance_table,
)
from ray_experiments.results.best_table import BestTable
from ray_experiments.results.instances import Chosen, InstanceTables
from ray_experiments.results.labels import find_swept_columns
from ray_experiments.storage.formats import OUTDATED_RESULTS
from ray_experiments.storage.store import Store

# If every run is shorter or longer than `total_steps` by this factor, `horizon` must be stated.
MAX_LENGTH_RATIO = 2

log = logging.getLogger(__name__)


class StudyResults(InstanceTables):
    """The tables of a plan's instances, and the choice of the best among them."""

    def __init__(self, store: Store, plan: Plan, is_last_study: bool = True) -> None:
        super().__init__(store, plan, is_last_study)
        self._is_complete_study = is_last_study  # It has every task and instance of one study.

    def __repr__(self) -> str:
        count = len(self.instances)
        return f"<Results of {self.plan.name!r}: {count:,} instances in {self.folder}>"

    @cached_property
    def is_complete(self) -> bool:
        """Whether every run that is allocated so far has ended. Winners' reruns do not count."""
        ended_count = np.count_nonzero(~np.isnan(self.scores(list(self.planned))[0]))
        return bool(self.planned and ended_count >= self.count_full_length_runs())

    # Winners on each task

    @cached_property
    def ranking(self) -> pd.DataFrame:
        """The instances that can be best: task by task, best first."""
        table, select = self.scored_instances, self.plan.select
        # Only instances with the full run count compete, in a race or while a study runs.
        max_run_counts = table.groupby("setting")["runs"].transform("max")
        if self.plan.race:
            counts = {
                item.setting.key: self.plan.count_final_runs(item) for item in self.plan.sweeps
            }
            max_run_counts = table["setting"].map(counts)
        table = table[table["runs"] == max_run_counts]
        prefer = select.prefer if isinstance(select, ReachConfig) else None

        comparable: dict[tuple[str, bool], list[str]] = {}
        for key, setting in self.settings.items():
            comparable.setdefault((setting.task, setting.measure.higher_is_better), []).append(key)
        rankings = [
            rank_instances(table[table["setting"].isin(keys)], self.score, is_higher, prefer)
            for (_, is_higher), keys in comparable.items()
        ]
        return pd.concat(rankings) if rankings else table

    @cached_property
    def winners(self) -> pd.DataFrame:
        """The best instance for each task, algorithm and λ or ζ, with its scores on fresh seeds."""
        ranking, winner_keys = self.ranking, []
        for key, rows in ranking.groupby("setting"):
            groups = get_family(self.settings[str(key)].kind).winner_group_parameters
            if self.plan.search:  # Its values are all different, so each would be a winner.
                groups = ()
            winner_keys += select_first_per_group(rows, ["setting", *groups]).index.tolist()
        return self.add_fresh_scores(ranking[ranking.index.isin(winner_keys)])

    @cached_property
    def best(self) -> pd.DataFrame:
        """Each algorithm's best instance on each task, best first. An algorithm may have none."""
        best = select_first_per_group(self.winners, ["setting"])
        shares = self.instances.groupby("setting")["unstable"].mean()
        table = BestTable(best.assign(unstable_share=best["setting"].map(shares)))
        primary = {"algorithm", "runs", "auc", "final", f"{self.score}_stderr", "reached"}
        primary.update(*find_swept_columns(self.labels).values())
        if table["fresh_runs"].any():
            primary.update([f"fresh_{self.score}", f"fresh_{self.score}_stderr"])
        table.secondary_columns = tuple(name for name in table if name not in primary)
        return table

    @cached_property
    def keys_to_rerun(self) -> list[int]:
        """Each task's winners, and on every task each algorithm's best instance over all."""
        keys = self.winners.index.tolist()
        if len(self.plan.tasks) > 1 and self.comparison:
            keys += [
                key for standing in self.comparison.leaderboard for key in standing.winner_keys
            ]
        return list(dict.fromkeys(keys))

    @property
    def reruns(self) -> pd.DataFrame:
        """One row for each run of a winner on fresh seeds."""
        return self.build_run_table(self.labels.loc[self.keys_to_rerun], fresh=True)

    def add_fresh_scores(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Return `rows` of `instances` with the columns `fresh_runs`, `fresh_auc` and so on."""
        fresh = self.compute_score_columns(rows, fresh=True)
        return rows.assign(**{f"fresh_{name}": column for name, column in fresh.items()})

    def get_keys_or_best(self, chosen: Chosen) -> list[int]:
        """Return the keys of `chosen`, or of `best` if it is None. There must be at least one."""
        keys = self.get_keys(self.best if chosen is None else chosen)
        if not keys:
            raise InputError("no instance is chosen, and none is stable enough to be the best")
        return keys

    def weights(self, chosen: Chosen = None) -> pd.DataFrame:
        """Return TD's final weights, a row for each run, subtask and feature. Default: the best."""
        tables = [
            require_capability(family, SupportsWeights).build_weight_table(self, keys)
            for family, keys in self.group_by_family(self.get_keys_or_best(chosen)).items()
        ]
        return self.add_labels(pd.concat(tables))

    def values(self, chosen: Chosen = None) -> pd.DataFrame:
        """Return TD's final and true values, a row for each run, subtask and state."""
        tables = [
            require_capability(family, SupportsStateValues).build_value_table(self, keys)
            for family, keys in self.group_by_family(self.get_keys_or_best(chosen)).items()
        ]
        return self.add_labels(pd.concat(tables))

    @cached_property
    def horizon_conflicts(self) -> dict[str, str]:
        """An error message for each algorithm whose `step` may not be in `total_steps`' unit."""
        keys_by_algorithm: dict[str, list[int]] = {}
        for key, (setting, _) in self.planned.items():
            if setting.measure.horizon is None and get_family(setting.kind).logs_runs:
                keys_by_algorithm.setdefault(setting.algorithm, []).append(key)
        conflicts = {}
        for algorithm, keys in keys_by_algorithm.items():
            end_shares = self.read_end_shares(keys, self.plan.runs)
            end_shares = end_shares[~np.isnan(end_shares)]
            is_short = (end_shares < 1 / MAX_LENGTH_RATIO).all()
            if end_shares.size and (is_short or (end_shares > MAX_LENGTH_RATIO).all()):
                conflicts[algorithm] = (
                    f"Every run of {algorithm} ends "
                    f"{'before half of' if is_short else 'after twice'} `total_steps`, so its "
                    "`step` may be in another unit. Set `horizon: total_steps` to score the steps "
                    "from 0 to `total_steps`, or `horizon: own` to score each run over its own "
                    "length. Neither recomputes a stored run."
                )
        return conflicts

    @cached_property
    def ablation(self) -> pd.DataFrame:
        """One row for each change of `ablate`, with its paired difference from the base."""
        return build_ablation_table(self)

    # Across tasks

    @cached_property
    def comparison(self) -> TaskComparison | None:
        """The algorithms compared across tasks. None unless this is one whole study."""
        if not self._is_complete_study or self.scored_instances.empty:
            return None
        return compare_algorithms(self, self.labels, self._stable_keys)

    @property
    def across(self) -> pd.DataFrame:
        """One row for each algorithm: its best instance over all tasks, and its sensitivity."""
        return self.compare_across_tasks(None)

    def compare_across_tasks(self, chosen: Chosen) -> pd.DataFrame:
        """Return `across` for only the `chosen` instances, on the whole study's scale."""
        if self.comparison is None:
            raise InputError("scores across tasks need one whole study with results, not `--all`")
        if chosen is None:
            return build_across_table(self.comparison, self.labels)
        among = compare_algorithms(self, self.labels, self._stable_keys, self.get_keys(chosen))
        return build_across_table(among, self.labels)

    @cached_property
    def importance(self) -> pd.DataFrame:
        """One row for each algorithm and swept parameter, saying how much it matters."""
        return compute_importance_table(self, self.scored_instances)

    @property
    def _stable_keys(self) -> pd.Index:
        return self.scored_instances.index[~self.scored_instances["unstable"]]

    # Parts of the study

    def split(self) -> list[Self]:
        """Return the results on each task, or on each set of conditions if not `is_last_study`."""
        return list(self._parts) or [self]

    def select_instances(self, chosen: Chosen) -> Self:
        """Return the results of a study that had only the chosen instances."""
        points: dict[str, list[dict[str, Any]]] = {}
        for key in self.get_keys(chosen):
            setting, instance = self.planned[key]
            points.setdefault(setting.key, []).append(instance.active_parameters)
        return self._restrict_to_sweeps(
            [
                sweep.model_copy(update={"points": points[sweep.setting.key]})
                for sweep in self.plan.sweeps
                if sweep.setting.key in points
            ]
        )

    @cached_property
    def _parts(self) -> list[Self]:
        """The cached result of `split`. It is empty if there is only one part."""
        groups: dict[str, list[Sweep]] = {}
        for sweep in self.plan.sweeps:
            setting = sweep.setting
            conditions = None if self.is_last_study else setting.conditions
            shared = [setting.task, setting.measure.higher_is_better, conditions]
            groups.setdefault(json.dumps(shared, sort_keys=True), []).append(sweep)
        if len(groups) == 1:
            return []
        return [self._restrict_to_sweeps(sweeps) for sweeps in groups.values()]

    def _restrict_to_sweeps(self, sweeps: list[Sweep]) -> Self:
        plan = self.plan.model_copy(update={"sweeps": sweeps})
        subset = type(self)(self.store, plan, self.is_last_study)
        subset._is_complete_study = False
        subset.horizon_conflicts, subset.is_complete = self.horizon_conflicts, self.is_complete
        if plan.race:  # The race was run on all tasks and instances together.
            subset.run_budgets = {key: self.run_budgets[key] for key in subset.planned}
        subset.stop_steps = {
            key: step for key, step in self.stop_steps.items() if key in subset.planned
        }
        return subset


def load_results(directory: str | Path, all: bool = False, warn: bool = True) -> StudyResults:
    """Return the study last run in `directory`, or with `all` everything that is stored there.

    `warn` logs a notice if the runs are of an outdated results version.
    """
    store = Store(directory)
    plan = _build_plan_of_all_runs(store) if all else store.read_plan()
    for notice in describe_outdated_runs(plan) if warn else []:
        log.warning("%s", notice)
    return StudyResults(store, plan, not all)


def _build_plan_of_all_runs(store: Store) -> Plan:
    """Return a plan that lists every stored instance. It has no grids, and is no race."""
    last = store.read_plan()
    score_table = store.join_score_tables()
    stored = score_table.select(["instance", "setting", "parameters", "fresh"]).to_pandas()
    stored["runs"] = score_table["first_run"].to_numpy() + score_table["runs"].to_numpy()
    failed = [
        (
            failure.instance,
            failure.setting,
            json.dumps(failure.parameters),
            failure.fresh,
            failure.run + 1,
        )
        for failure in store.failures
    ]
    if failed:
        stored = pd.concat([stored, pd.DataFrame(failed, columns=stored.columns)])

    sweeps = []
    for key, rows in stored.groupby("setting"):
        try:
            setting = store.read_setting(str(key))
        except StoreError as error:
            log.warning("%s. Until then, its results are left out.", error)
            continue
        fresh_runs = int(np.max(rows["runs"][rows["fresh"]].to_numpy(), initial=0))
        points_by_revisions: dict[tuple[str, ...], list[dict[str, Any]]] = {}
        for row in rows.drop_duplicates("instance").itertuples():
            instance = Instance(row.instance, json.loads(row.parameters))
            revisions = tuple(setting.find_stored_revisions(instance))
            points_by_revisions.setdefault(revisions, []).append(instance.parameters)
        for revisions, points in points_by_revisions.items():
            points.sort(key=_get_sort_key)
            version = setting.as_superseded(list(revisions))
            sweeps.append(Sweep(setting=version, grids=[], points=points, fresh_runs=fresh_runs))
    if not sweeps:
        return last
    sweeps.sort(key=lambda sweep: sweep.setting.algorithm)

    runs = int(np.max(stored["runs"][~stored["fresh"]].to_numpy(), initial=1))
    changes = {"sweeps": sweeps, "runs": runs, "sub_sample": None, "race": False}
    if (
        isinstance(last.select, ReachConfig)
        and len({sweep.setting.measure.name for sweep in sweeps}) > 1
    ):
        changes["select"] = "auc"  # A goal for a return says nothing about an error.
    return last.model_copy(update=changes)


def _get_sort_key(parameters: dict[str, Any]) -> list[tuple[float, str]]:
    """Return a sort key that orders None first, then numbers, then other values by their text."""
    order = []
    for value in parameters.values():
        if isinstance(value, int | float):
            order.append((value, ""))
        else:
            order.append((-np.inf, "") if value is None else (np.inf, str(value)))
    return order


def describe_outdated_runs(plan: Plan) -> list[str]:
    """Return a notice for each outdated results version among the settings of `plan`."""
    return [
        f"The runs of {algorithms} were {reason}. Run the study file to compute them again."
        for reason, algorithms in _group_by_reason(sweep.setting for sweep in plan.sweeps).items()
    ]


def warn_of_recomputation(plan: Plan, store: Store) -> None:
    """Warn of the algorithms of `plan` whose only stored runs have an outdated results version."""
    stored_keys = set(store.parts.get_score_table()["setting"].unique().to_pylist())
    pending_algorithms = {
        (sweep.setting.kind, sweep.setting.algorithm)
        for sweep in plan.sweeps
        if sweep.setting.key not in stored_keys
    }
    if not pending_algorithms:
        return
    settings = []
    for key in sorted(stored_keys):
        with suppress(StoreError):
            setting = store.read_setting(key)
            if (setting.kind, setting.algorithm) in pending_algorithms:
                settings.append(setting)
    recomputed = {
        setting.algorithm for setting in settings if _get_outdated_reason(setting) is None
    }
    outdated = [setting for setting in settings if setting.algorithm not in recomputed]
    for reason, algorithms in _group_by_reason(outdated).items():
        log.warning(
            "The runs of %s are computed again, because the stored ones were %s. "
            "`--all` still shows those.",
            algorithms,
            reason,
        )


def _get_outdated_reason(setting: Setting) -> str | None:
    return OUTDATED_RESULTS.get((setting.kind, setting.version))


def _group_by_reason(settings: Iterable[Setting]) -> dict[str, str]:
    """Map each reason for being outdated to the formatted names of its algorithms."""
    algorithms: dict[str, set[str]] = {}
    for setting in settings:
        if reason := _get_outdated_reason(setting):
            algorithms.setdefault(reason, set()).add(setting.algorithm)
    return {reason: format_list(sorted(names)) for reason, names in algorithms.items()}
