"""A plan's instances with their stored scores and curves, and their selection by `--where`."""

import json
import os
import re
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ray_experiments.analysis.formatting import format_list, format_value
from ray_experiments.analysis.report.filters import is_restriction, match_filter, split_at_commas
from ray_experiments.analysis.statistics.scores import (
    compute_mean_and_stderr,
    compute_score_columns,
    is_no_better_than,
)
from ray_experiments.core.family import AlgorithmFamily, SupportsRunLogs
from ray_experiments.core.masking import mask_quoted_credentials
from ray_experiments.core.plan import Plan
from ray_experiments.core.registry import get_family
from ray_experiments.core.schema import ReachConfig, find_canonical_name
from ray_experiments.core.setting import Arrays
from ray_experiments.core.stored import GoalAttainment, MeanCurve
from ray_experiments.core.work import RunId
from ray_experiments.errors import InputError, make_unknown_name_error
from ray_experiments.results.labels import build_label_table, format_instance_names
from ray_experiments.results.ranking import compute_run_budgets, compute_stop_steps
from ray_experiments.results.rungs import PrunedRuns
from ray_experiments.results.stored_runs import EARLY_EXIT_SHARE, StoredRuns
from ray_experiments.storage.run_records import Failure
from ray_experiments.storage.store import Store

# Some instances: rows of any table here, one such row, or their keys. None means a default.
type Chosen = pd.DataFrame | pd.Series | Iterable[int] | None

COMPLETE, PRUNED, FAILED = "complete", "pruned", "failed"  # the values of `status`
PRUNED_COLUMNS = ["pruned_auc", "pruned_final", "pruned_step"]  # the fields of `RungResult`
MAX_LISTED_VALUES = 30  # in the error for a condition that matches nothing
# The `=` after the name is dropped, unless it starts the comparison `=<` or `=>`.
_CONDITION = re.compile(
    r"\s*(?P<name>[^=<>!≤≥≠]+?)\s*(?==|<|>|!=|≤|≥|≠)(?:=(?![<>]))*(?P<filter>.*)", re.S
)


class InstanceTables(StoredRuns):
    """What is stored of a plan's instances. Every table is indexed by the instances' keys.

    Tables are computed once, from the store as it was when they were first asked for.

    A setting is one algorithm on one task, and an instance adds a value for each parameter.
    `fresh=True` picks the winners' reruns on new seeds, in place of the sweep's own runs.

    Attributes:
        is_last_study: False if the plan stands for all that is stored, or for a selection.
    """

    def __init__(self, store: Store, plan: Plan, is_last_study: bool = True) -> None:
        super().__init__(store, plan)
        self.is_last_study = is_last_study
        self.folder: Path = store.directory

    # What the study is

    @property
    def score(self) -> str:
        """The column by which instances are ranked."""
        return self.plan.score

    @property
    def higher_is_better(self) -> bool:
        """Whether higher scores are better, which is the same throughout any one study."""
        return self.plan.sweeps[0].setting.measure.higher_is_better

    @property
    def logs_runs(self) -> bool:
        """Whether each run has a log of its own, which `read_run_logs` returns."""
        return all(get_family(setting.kind).logs_runs for setting in self.settings.values())

    @cached_property
    def parameters(self) -> list[str]:
        names = (name for _, instance in self.planned.values() for name in instance.parameters)
        return list(dict.fromkeys(names))

    @cached_property
    def labels(self) -> pd.DataFrame:
        """Each planned instance's algorithm, any task or setting that differs, and parameters."""
        return build_label_table(self.planned, with_settings=not self.is_last_study)

    @cached_property
    def instance_names(self) -> dict[int, str]:
        """Each planned instance's name, such as "TD alpha=0.1"."""
        return format_instance_names(self.labels, self.planned)

    @cached_property
    def run_budgets(self) -> dict[int, int]:
        """Each instance's run budget. In a race, it is the budget after the completed rungs."""
        if self.plan.race:
            return compute_run_budgets(self.plan, self.store)
        return dict.fromkeys(self.planned, self.plan.runs)

    @cached_property
    def stop_steps(self) -> dict[int, int]:
        """The step rung of each instance that has not been promoted to the full length."""
        if self.plan.race:
            return compute_stop_steps(self.plan, self.store)
        if self.is_last_study or not self.store.paused.parts:
            return {}
        # All that is stored is no race, so an instance is where its first run has got to.
        steps = self.store.get_stop_steps(list(self.planned), 1)[:, 0].tolist()
        pairs = zip(self.planned, steps, strict=True)
        return {key: int(step) for key, step in pairs if 0 < step < np.inf}

    @cached_property
    def pruned_runs(self) -> PrunedRuns:
        """The runs of the instances in `stop_steps`, unless one failed before its rung."""
        return PrunedRuns(self, self.stop_steps, self.run_budgets)

    def count_full_length_runs(self) -> int:
        """Return how many of the sweep's runs the study needs, apart from the pruned ones."""
        pruned_count = sum(self.run_budgets[key] for key in self.pruned_instances.index)
        return sum(self.run_budgets.values()) - pruned_count

    def get_package_versions(self) -> dict[str, list[str]]:
        """Return the versions of each package with which the study's runs were computed."""
        stored = self.store.parts.get_score_table().select(["instance", "versions"])
        study_rows = stored.filter(np.isin(stored["instance"].to_numpy(), list(self.planned)))
        versions: dict[str, set[str]] = {}
        for recorded in set(study_rows["versions"].to_pylist()) - {None}:
            for package, version in json.loads(recorded).items():
                versions.setdefault(package, set()).add(version)
        return {package: sorted(versions[package]) for package in sorted(versions)}

    # Scores

    @cached_property
    def instances(self) -> pd.DataFrame:
        """One row for each instance that has a finished, failed or pruned run."""
        scored, pruned = self.scored_instances, self.pruned_instances
        if pruned.empty:
            return scored
        keys = self.labels.index.intersection(scored.index.append(pruned.index), sort=False)
        columns = self.compute_score_columns(keys) | self.compute_status_columns(keys)
        table = self.add_labels(pd.DataFrame(columns, keys)).rename_axis(scored.index.name)
        rest = pd.concat([scored, pruned]).drop(columns=table.columns, errors="ignore")
        return table.join(rest)

    @cached_property
    def pruned_instances(self) -> pd.DataFrame:
        """Each pruned instance's labels, and its mean `PRUNED_COLUMNS`."""
        keys = [key for key in self.planned if key in self.pruned_runs.stop_steps]
        means = compute_mean_and_stderr(self.pruned_runs.read_results(keys))[0]
        table = self.labels.loc[keys].assign(**dict(zip(PRUNED_COLUMNS, means, strict=True)))
        table["setting"] = [self.planned[key][0].key for key in keys]
        table["unstable"] = np.isinf(table["pruned_auc"])
        return table.dropna(subset="pruned_step")

    @cached_property
    def scored_instances(self) -> pd.DataFrame:
        """The rows of `instances` that are not pruned, whose scores can be compared."""
        table = self.labels.assign(**self.compute_score_columns(self.labels))
        settings = [setting for setting, _ in self.planned.values()]
        table["setting"] = [setting.key for setting in settings]
        no_better = is_no_better_than(
            table["auc"].to_numpy(),
            np.array([setting.measure.before_learning for setting in settings], float),
            np.array([setting.measure.higher_is_better for setting in settings], bool),
        )
        table["unstable"] = no_better | (table["diverged"] > 0) | (table.get("failed_runs", 0) > 0)
        table = table[table["runs"] > 0]
        if isinstance(self.plan.select, ReachConfig):
            reached, stayed = self.compute_goal_attainment(table, self.plan.select.reach)
            table = table.assign(reached=reached.sum(axis=1) / table["runs"])
            return table if stayed is None else table.assign(stayed=stayed)
        return table

    @property
    def runs(self) -> pd.DataFrame:
        """One row for each of the sweep's own finished or pruned runs."""
        return self.build_status_run_table(self.instances)

    @cached_property
    def failures(self) -> pd.DataFrame:
        """One row for each run or rerun whose latest attempt failed, with `failure_message`."""
        keys, rows = list(self.planned), []
        for fresh in (False, True):
            for row, run in np.argwhere(self._find_counted_failures(keys, fresh)).tolist():
                rows.append(RunId(keys[row], run, fresh))
        table = pd.DataFrame(rows, columns=list(RunId._fields)).astype({"instance": "int64"})
        table["failure_message"] = self._describe_failures(rows)
        return self.add_labels(table.set_index("instance"))

    def scores(self, chosen: Chosen = None, fresh: bool = False) -> np.ndarray:
        """Return `auc` and `final` as (2, instances, runs), with NaN for missing runs.

        A run that diverged or failed has the worst infinity.
        """
        keys = self.get_keys(chosen)
        scores = super().scores(keys, fresh)
        np.copyto(scores, np.nan, where=~self._find_budgeted_runs(keys, fresh))
        return scores

    def compute_score_columns(self, chosen: Chosen, fresh: bool = False) -> dict[str, np.ndarray]:
        """Return the columns that summarize each chosen instance's runs.

        `failed_runs`, `failure_message` and `early_exits` are included only if they apply to one.
        """
        keys = self.get_keys(chosen)
        scores = self.scores(keys, fresh)
        with np.errstate(invalid="ignore"):  # A pruned instance has no run to divide by.
            columns = compute_score_columns(*scores)
        has_failed = self._find_counted_failures(keys, fresh)
        if has_failed.any():
            has_diverged = np.isinf(scores[0]) & ~has_failed
            with np.errstate(invalid="ignore"):
                columns["diverged"] = has_diverged.sum(axis=1) / columns["runs"]
            columns["failed_runs"] = has_failed.sum(axis=1)
            rows = np.flatnonzero(has_failed.any(axis=1))
            first_failed = [RunId(keys[row], int(has_failed[row].argmax()), fresh) for row in rows]
            columns["failure_message"] = np.full(len(keys), "", object)
            columns["failure_message"][rows] = self._describe_failures(first_failed)
        is_early = self.read_end_shares(keys, scores.shape[2], fresh) < EARLY_EXIT_SHARE
        is_early &= self._find_budgeted_runs(keys, fresh)
        if is_early.any():
            columns["early_exits"] = is_early.sum(axis=1)
        return columns

    def build_run_table(self, chosen: pd.DataFrame, fresh: bool = False) -> pd.DataFrame:
        """Return one row for each finished run of the chosen instances."""
        auc, final = self.scores(chosen, fresh)
        has_failed = self._find_counted_failures(self.get_keys(chosen), fresh)
        rows, runs = np.nonzero(~np.isnan(auc) & ~has_failed)
        columns = {"run": runs, "auc": auc[rows, runs], "final": final[rows, runs]}
        return self.add_labels(pd.DataFrame(columns, chosen.index[rows]))

    def compute_status_columns(self, chosen: Chosen) -> dict[str, np.ndarray]:
        """Return `status` and `PRUNED_COLUMNS`, if the study has pruned runs."""
        if self.pruned_instances.empty:
            return {}
        keys = self.get_keys(chosen)
        columns = _build_status_columns(
            self.pruned_instances[PRUNED_COLUMNS].reindex(keys).T.values
        )
        columns["status"][self._find_counted_failures(keys, fresh=False).any(axis=1)] = FAILED
        return columns

    def build_status_run_table(self, chosen: pd.DataFrame) -> pd.DataFrame:
        """Return `build_run_table`, with the pruned runs and their columns if there are any."""
        if self.pruned_instances.empty:
            return self.build_run_table(chosen)
        keys = self.get_keys(chosen)
        (auc, final), at_rung = self.scores(keys), self.pruned_runs.read_results(keys)
        is_finished = ~np.isnan(auc) & ~self._find_counted_failures(keys, fresh=False)
        rows, runs = np.nonzero(is_finished | ~np.isnan(at_rung[0]))
        columns = {"run": runs, "auc": auc[rows, runs], "final": final[rows, runs]}
        columns |= _build_status_columns(at_rung[:, rows, runs])
        return self.add_labels(pd.DataFrame(columns, chosen.index[rows]))

    def _find_budgeted_runs(self, keys: list[int], fresh: bool) -> np.ndarray:
        """Return a mask that broadcasts to (instances, runs) of the runs that count.

        Another study may have stored more runs than an instance's budget in this one's race.
        """
        if fresh or not (self.plan.race or self.stop_steps):
            return np.array(True)
        pruned = self.pruned_runs.stop_steps
        run_budgets = np.array([0 if key in pruned else self.run_budgets[key] for key in keys], int)
        return np.arange(self.plan.runs) < run_budgets[:, np.newaxis]

    def _find_counted_failures(self, keys: list[int], fresh: bool) -> np.ndarray:
        has_failed = self.find_failed_runs(keys, self.get_run_count(fresh), fresh)
        return has_failed & self._find_budgeted_runs(keys, fresh)

    def _describe_failures(self, run_ids: list[RunId]) -> list[str]:
        """Return the cause of each run's latest failure as one line, with credentials masked."""
        failures: dict[RunId, Failure] = {}
        for key in {run_id.instance for run_id in run_ids}:
            failures |= self.store.failures.get_latest(key)
        messages, variables = [], dict(os.environ)
        for run_id in run_ids:
            setting, instance = self.planned[run_id.instance]
            context = [instance.parameters, setting.inputs, setting.notes, variables]
            messages.append(mask_quoted_credentials(failures[run_id].cause, context))
        return messages

    def compute_goal_attainment(self, chosen: Chosen, goal: float) -> GoalAttainment:
        """Return which of the sweep's runs reached `goal`, and the share of time spent there."""
        keys = self.get_keys(chosen)
        reached, stayed = np.zeros((len(keys), self.plan.runs), bool), None
        for family, family_keys in self.group_by_family(keys).items():
            rows, attainment = (
                pd.Index(keys).get_indexer(family_keys),
                family.compute_goal_attainment(self, family_keys, goal),
            )
            reached[rows] = attainment.reached
            if attainment.stayed is not None:
                stayed = np.full(len(keys), np.nan) if stayed is None else stayed
                stayed[rows] = attainment.stayed
        return GoalAttainment(reached, stayed)

    # Curves

    def curves(
        self, chosen: Chosen = None, fresh: bool = False, stride: int | None = None
    ) -> pd.DataFrame:
        """Return a row for each instance and `stride`-th step (TD), or each run and log row."""
        keys_by_family = self.group_by_family(self.get_keys(chosen))
        if not keys_by_family:  # The table is empty, but still has its columns.
            keys_by_family = {get_family(self.plan.sweeps[0].setting.kind): []}
        tables = [
            family.build_curve_table(self, keys, fresh, stride)
            for family, keys in keys_by_family.items()
        ]
        if self.pruned_runs.stop_steps and not fresh:
            tables = [_add_status(table, COMPLETE) for table in tables]
            for family, keys in self._group_pruned_by_family(chosen).items():
                table = family.build_curve_table(self.pruned_runs, keys, fresh, stride)
                tables.append(_add_status(table, PRUNED))
        return self.add_labels(pd.concat(tables))

    def compute_mean_curves(
        self, chosen: Chosen = None, fresh: bool = False
    ) -> dict[int, MeanCurve]:
        """Return each instance's mean curve of its measure against steps."""
        curves = {}
        for family, keys in self.group_by_family(self.get_keys(chosen)).items():
            curves.update(family.compute_mean_curves(self, keys, fresh))
        for family, keys in self._group_pruned_by_family(() if fresh else chosen).items():
            curves.update(family.compute_mean_curves(self.pruned_runs, keys, fresh))
        return curves

    def read_run_logs(self, chosen: Chosen = None, fresh: bool = False) -> dict[RunId, Arrays]:
        """Return each run's log, for the families that log runs."""
        logs: dict[RunId, Arrays] = {}
        for family, keys in self.group_by_family(self.get_keys(chosen)).items():
            if isinstance(family, SupportsRunLogs):
                logs.update(family.load_run_logs(self, keys, fresh))
        for family, keys in self._group_pruned_by_family(() if fresh else chosen).items():
            assert isinstance(family, SupportsRunLogs)
            logs.update(family.load_run_logs(self.pruned_runs, keys, fresh))
        return logs

    def _group_pruned_by_family(self, chosen: Chosen) -> dict[AlgorithmFamily[Any], list[int]]:
        pruned = self.pruned_runs.stop_steps
        return self.group_by_family(key for key in self.get_keys(chosen) if key in pruned)

    # Choosing instances

    def get_keys(self, chosen: Chosen) -> list[int]:
        """Return the chosen instances' keys, each once. Default: all that have a stored run."""
        if chosen is None:
            chosen = self.instances
        if isinstance(chosen, pd.Series):
            return [int(chosen.name)]
        keys = chosen.index.tolist() if isinstance(chosen, pd.DataFrame) else map(int, chosen)
        return list(dict.fromkeys(keys))

    def get_instance_family(self, key: int) -> AlgorithmFamily[Any]:
        return get_family(self.planned[key][0].kind)

    def group_by_family(self, keys: Iterable[int]) -> dict[AlgorithmFamily[Any], list[int]]:
        grouped: dict[AlgorithmFamily[Any], list[int]] = {}
        for key in keys:
            grouped.setdefault(self.get_instance_family(key), []).append(key)
        return grouped

    def add_labels(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Return `rows`, which are indexed by instance, with the label columns prepended."""
        table = self.labels.loc[rows.index].rename_axis("instance")
        # A run may log a metric under a parameter's name, such as a decaying `epsilon`.
        names = [f"{name} (logged)" if name in table else name for name in rows.columns]
        columns = (column.array for _, column in rows.items())
        return table.assign(**dict(zip(names, columns, strict=True)))


def _build_status_columns(at_rung: np.ndarray) -> dict[str, np.ndarray]:
    """`at_rung` has a row for each of `PRUNED_COLUMNS`, with NaN for what is not pruned."""
    auc, final, steps = at_rung
    values = auc, final, pd.array(np.ceil(steps), "Int64")
    status = np.where(np.isnan(steps), COMPLETE, PRUNED).astype(object)
    return {"status": status} | dict(zip(PRUNED_COLUMNS, values, strict=True))


def _add_status(curves: pd.DataFrame, status: str) -> pd.DataFrame:
    curves = curves.rename(columns={"status": "status (logged)"})
    curves.insert(1, "status", status)
    return curves


def filter_instances(
    results: InstanceTables, conditions: list[str], instances: pd.DataFrame | None = None
) -> pd.DataFrame:
    """Return the rows of `results.instances` that meet conditions such as `alpha=2^-6` or
    `auc<0.2`.

    `analysis.filters` says what may follow the name. Conditions that name values of one column
    mean either of them. All the others must hold together. `instances` replaces the table.
    """
    instances = results.instances if instances is None else instances
    if not conditions or instances.empty:
        return instances
    table = instances.drop(columns="setting")
    if "task" not in table:
        table = table.assign(task=[results.planned[key][0].task for key in table.index])
    mask = np.ones(len(table), bool)
    for name, texts in _group_filters_by_column(conditions, list(table.columns)).items():
        is_match = _match_filters(table[name], texts, is_measured=name not in results.labels)
        if not (mask & is_match).any():
            raise InputError(
                f"no stored instance has {' and '.join(conditions)}. "
                f"The values of {name} to choose from are {_format_values(table[name][mask])}"
            )
        mask &= is_match
    return instances[mask]


def _group_filters_by_column(conditions: list[str], columns: list[str]) -> dict[str, list[str]]:
    by_column: dict[str, list[str]] = {}
    choices = dict.fromkeys(columns)
    for condition in conditions:
        for clause in _split_condition(condition, choices):
            match = _CONDITION.fullmatch(clause)
            if match is None:
                raise InputError(
                    f"--where {clause}: write NAME=VALUE, or a bound such as alpha<0.1"
                )
            name = find_canonical_name(match["name"], choices)
            if name is None:
                raise make_unknown_name_error("column", match["name"], choices)
            by_column.setdefault(name, []).append(match["filter"])
    return by_column


def _split_condition(condition: str, columns: dict[str, None]) -> list[str]:
    """Split a formatted instance, such as `α = 2⁻⁶, λ = 0.9`, into its conditions."""
    parts = split_at_commas(condition)
    matches = [_CONDITION.fullmatch(part) for part in parts]
    if all(match and find_canonical_name(match["name"], columns) for match in matches):
        return parts
    return [condition]


def _match_filters(column: pd.Series, texts: list[str], is_measured: bool) -> np.ndarray:
    restrictions, alternatives = [], []
    for text in texts:
        try:
            is_match = match_filter(column, text, is_measured)
        except InputError as error:
            raise InputError(
                f"--where {column.name}: {error}. Its values are {_format_values(column)}"
            ) from None
        if is_restriction(text):
            restrictions.append(is_match)
        else:
            alternatives.append(is_match)
    if alternatives:
        restrictions.append(np.logical_or.reduce(alternatives))
    return np.logical_and.reduce(restrictions)


def _format_values(column: pd.Series) -> str:
    return format_list(
        dict.fromkeys(map(format_value, column.dropna().drop_duplicates())), MAX_LISTED_VALUES
    )
