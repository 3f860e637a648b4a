"""Converts a study's results to entries: the plain data of its W&B runs.

A small study has an entry for each run. A large one has an entry for each algorithm and task.
Further entries hold the results across tasks and the figures.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ray_experiments.analysis.statistics.parameters import find_ineffective_parameters
from ray_experiments.analysis.statistics.scores import find_tied_rows
from ray_experiments.core.family import SupportsRunLogs
from ray_experiments.core.masking import is_secret, mask_entry, mask_value
from ray_experiments.core.plan import Plan, Sweep
from ray_experiments.core.registry import get_family
from ray_experiments.core.schema import ReachConfig
from ray_experiments.core.setting import Arrays, Setting
from ray_experiments.core.stored import MeanCurve
from ray_experiments.core.work import RunId
from ray_experiments.hashing import compute_digest
from ray_experiments.integrations.wandb.sync_state import hash_values
from ray_experiments.results.instances import COMPLETE, PRUNED, PRUNED_COLUMNS
from ray_experiments.results.labels import format_instance_names
from ray_experiments.results.results import StudyResults

UNFINISHED = "unfinished"  # the version of a run that is still under way

MAX_SEPARATE_RUNS = 300  # A larger study gets one W&B run for each algorithm.
MAX_NAME_LENGTH = 100  # W&B takes 128 characters, and we add to names.

# Returns whether the destination already has this key at this version.
IsCurrent = Callable[[str, str], bool]


SCORE_NAMES = ("auc", "final", "diverged")


class FigureFile(NamedTuple):
    """A figure's name, its caption and its PNG file."""

    name: str
    caption: str
    path: Path


class CurveTable(NamedTuple):
    """Mean learning curves: a table with the columns `winner`, `step` and that named by `y`."""

    table: pd.DataFrame
    y: str


@dataclass
class Entry:
    """One W&B run. Everything in it is safe to share.

    Attributes:
        key: The same whenever a results directory records the same thing. The run's id starts with
            it.
        version: Changes whenever the run's contents should.
        name, group, job_type, config, summary: As in W&B.
        history: Columns of equal length. Rows are only ever added to a W&B run.
        check_columns: The columns of `history` that are compared to identify a row.
        tables, curves, images: These replace any that an earlier version had.
    """

    key: str
    version: str
    name: str
    group: str
    job_type: str
    config: dict[str, Any]
    summary: dict[str, Any] = field(default_factory=dict)
    history: dict[str, list[float]] = field(default_factory=dict)
    check_columns: Sequence[str] = ()
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)
    curves: CurveTable | None = None
    images: Sequence[FigureFile] = ()

    @property
    def row_count(self) -> int:
        return max(map(len, self.history.values()), default=0)

    @property
    def has_media(self) -> bool:
        return bool(self.tables or self.curves or self.images)

    def iterate_rows(self, start: int = 0, stop: int | None = None) -> Iterator[dict[str, float]]:
        """Yield the rows of `history`, omitting NaN, which marks a metric that was not logged."""
        columns = [column[start:stop] for column in self.history.values()]
        for values in zip(*columns, strict=True):
            cells = zip(self.history, values, strict=True)
            yield {name: value for name, value in cells if not math.isnan(value)}

    def get_latest_check_values(self, row_count: int) -> dict[str, float]:
        """Return the latest `check_columns` in `row_count` rows, as W&B's summary has them."""
        latest: dict[str, float] = {}
        for row in self.iterate_rows(stop=row_count):
            latest |= {name: row[name] for name in self.check_columns if name in row}
        return latest


class StudyRecord:
    """What all of one study's W&B runs have in common.

    Keys and study ids must never change, or stored directories would be uploaded a second time.

    Args:
        identity: The results directory's `SyncState.identity`.

    Attributes:
        by_run: The settings (algorithms on tasks) each of whose runs is a W&B run.
        by_algorithm: The other settings. Each is one W&B run, with tables.
    """

    def __init__(self, results: StudyResults, identity: str) -> None:
        self.results = results
        self._identity = identity
        plan = results.plan
        logged = [sweep for sweep in plan.sweeps if get_family(sweep.setting.kind).logs_runs]
        run_count = sum(_count_instances(sweep, plan) for sweep in logged) * plan.runs
        self.by_run = [sweep.setting for sweep in logged] if run_count <= MAX_SEPARATE_RUNS else []
        self.by_algorithm = [
            setting for setting in results.settings.values() if setting not in self.by_run
        ]

    @cached_property
    def labels(self) -> pd.DataFrame:
        """`StudyResults.labels`, without credentials or home directories."""
        return _mask_table(self.results.labels)

    @cached_property
    def instance_names(self) -> dict[int, str]:
        return format_instance_names(self.labels, self.results.planned)

    @cached_property
    def keys_by_setting(self) -> dict[str, list[int]]:
        """The keys of each setting's instances, by the setting's key."""
        keys: dict[str, list[int]] = {key: [] for key in self.results.settings}
        for key, (setting, _) in self.results.planned.items():
            keys[setting.key].append(key)
        return keys

    @property
    def compares_tasks(self) -> bool:
        """Whether the study has results across several tasks."""
        return len(self.results.plan.tasks) > 1 and self.results.comparison is not None

    @property
    def main_study_id(self) -> str:
        """The study id of the runs that stand for the whole study."""
        return self.get_study_id(self.results.plan.sweeps[0].setting)

    def get_key(self, *parts: Any) -> str:
        """Return the key of the entry that `parts` identify within the study."""
        return hash_values(self._identity, self.results.plan.name, *parts)

    def get_study_id(self, setting: Setting) -> str:
        """Return the id by which reports filter runs. It is stable as the study grows."""
        return self.get_key(setting.conditions)

    def get_config(self, setting: Setting) -> dict[str, Any]:
        """Return the W&B config of `setting`, without the algorithm's inputs, which hold code."""
        conditions = mask_value(setting.conditions).items()
        return {
            **{name: value for name, value in conditions if value not in (None, {}, [])},
            "version": setting.version,
            "study": self.results.plan.name,
            "study_id": self.get_study_id(setting),
            "algorithm": setting.algorithm,
            "task": mask_value(setting.task),
        }


def _mask_table(table: pd.DataFrame) -> pd.DataFrame:
    """Mask the credentials and home directories in a table of parameters."""
    return table.apply(_mask_column)


def _count_instances(sweep: Sweep, plan: Plan) -> int:
    """Return the sweep's final instance count, including those that a search has yet to sample."""
    if plan.search and sweep.grids:
        return plan.search.size
    return len(sweep.list_instances())


def _mask_column(column: pd.Series) -> pd.Series:
    if pd.api.types.is_numeric_dtype(column) and not is_secret(column.name):
        return column
    replacements = {
        value: mask_entry(column.name, value) for value in column.dropna().unique().tolist()
    }
    return column.astype(object).map(replacements)


def iterate_finished_runs(record: StudyRecord, is_current: IsCurrent) -> Iterator[Entry]:
    """Yield an entry for each stored run and rerun that the destination lacks."""
    results, keys = record.results, _list_per_run_instances(record)
    for fresh in (False, True):
        auc, final = results.scores(keys, fresh)
        pending = {}
        for row, index in np.argwhere(~np.isnan(auc)).tolist():
            run = RunId(keys[row], index, fresh)
            summary: dict[str, Any] = {
                "auc": float(auc[row, index]),
                "final": float(final[row, index]),
                "diverged": bool(np.isinf(auc[row, index])),
            }
            if results.store.paused.parts:  # It may have been sent as pruned before.
                summary |= {"status": COMPLETE} | dict.fromkeys(PRUNED_COLUMNS)
            version = hash_values(record.instance_names[run.instance], summary)
            if not is_current(_get_run_key(record, run), version):
                pending[run] = version, summary
        if pending:
            for run, run_log in results.read_run_logs(
                [run.instance for run in pending], fresh
            ).items():
                if run in pending:
                    yield _build_run_entry(record, run, run_log, *pending[run])


def iterate_pruned_runs(record: StudyRecord, is_current: IsCurrent) -> Iterator[Entry]:
    """Yield an entry for each pruned run that the destination lacks. It has no `auc` or `final`."""
    results = record.results
    keys = [key for key in _list_per_run_instances(record) if key in results.stop_steps]
    at_rung, row_by_key = results.pruned_runs.read_results(keys), pd.Index(keys).get_loc
    for run, run_log in results.read_run_logs(keys).items():
        values = at_rung[:, row_by_key(run.instance), run.run].tolist()
        summary = {"status": PRUNED} | dict(zip(PRUNED_COLUMNS, values, strict=True))
        version = hash_values(record.instance_names[run.instance], summary)
        if not (math.isnan(values[0]) or is_current(_get_run_key(record, run), version)):
            yield _build_run_entry(record, run, run_log, version, summary)


def iterate_unfinished_runs(record: StudyRecord) -> Iterator[Entry]:
    """Yield an entry for each running run, with the log from its checkpoint."""
    results, keys = record.results, set(_list_per_run_instances(record))
    for run in results.store.checkpoints.list_runs():
        if run.instance not in keys or run.instance in results.stop_steps:
            continue
        auc = results.scores([run.instance], run.fresh)[0, 0]
        is_pending = run.run < len(auc) and np.isnan(auc[run.run])
        family = results.get_instance_family(run.instance)
        if is_pending and isinstance(family, SupportsRunLogs):
            setting, _ = results.planned[run.instance]
            with results.store.checkpoints.open(run) as checkpoint:
                run_log = family.read_partial_log(setting, checkpoint.state) if checkpoint else {}
                if run_log:
                    yield _build_run_entry(record, run, run_log, UNFINISHED, summary={})


def to_metric_name(name: str) -> str:
    """Return a log column's name in W&B, which reserves names that start with _.

    History and scores end up in one summary, so a metric must not be named like a score either.
    """
    if not name or name.startswith("_") or name in SCORE_NAMES:
        return f"logged/{name}"
    return name


def _list_per_run_instances(record: StudyRecord) -> list[int]:
    return [key for setting in record.by_run for key in record.keys_by_setting[setting.key]]


def _get_run_key(record: StudyRecord, run: RunId) -> str:
    if run.fresh:
        return record.get_key(run.instance, run.run, "fresh")
    return record.get_key(run.instance, run.run)


def _build_run_entry(
    record: StudyRecord, run: RunId, run_log: Arrays, version: str, summary: dict[str, Any]
) -> Entry:
    setting, instance = record.results.planned[run.instance]
    config = record.get_config(setting) | {"run": run.run}
    for name, value in mask_value(instance.active_parameters).items():
        is_taken = name in config or name.startswith("_")
        config[f"parameter/{name}" if is_taken else name] = value

    label = record.instance_names[run.instance][:MAX_NAME_LENGTH]
    job_type = "rerun" if run.fresh else "run"
    group = f"{label} ({record.get_key(run.instance)[:6]})"  # Labels may collide.
    columns = record.results.get_instance_family(run.instance).get_log_columns(setting)
    return Entry(
        key=_get_run_key(record, run),
        version=version,
        name=f"{label} {job_type} {run.run}",
        group=f"{group} fresh seeds" if run.fresh else group,
        job_type=job_type,
        config=config,
        summary=summary,
        history={to_metric_name(name): column.tolist() for name, column in run_log.items()},
        check_columns=[to_metric_name(columns.steps), to_metric_name(columns.score)],
    )


def iterate_algorithms(
    record: StudyRecord, is_current: IsCurrent, only_complete: bool = False
) -> Iterator[Entry]:
    """Yield an entry for each algorithm and task that is outdated at the destination.

    Args:
        only_complete: Leave out the algorithms whose sweeps still lack runs.
    """
    results, pending = record.results, {}
    if not record.by_algorithm:
        return
    run_counts, rerun_counts = (_count_runs(results, fresh) for fresh in (False, True))
    for setting in record.by_algorithm:
        keys = record.keys_by_setting[setting.key]
        runs, reruns = run_counts.loc[keys].tolist(), rerun_counts.loc[keys].tolist()
        if not any(runs) or (only_complete and min(runs) < results.plan.runs):
            continue
        # A run's scores follow from its key and the measure, so counting the runs is enough.
        failure_count = int(results.failures.index.isin(keys).sum())
        ranked_by = str(results.plan.select), setting.measure.model_dump_json()
        version = hash_values(keys, runs, reruns, failure_count, *ranked_by)
        if len(results.plan.tasks) > 1:  # The run's name and its importances depend on these.
            version = hash_values(version, results.plan.tasks)
        if not is_current(record.get_key(setting.key), version):
            pending[setting.key] = version
    if not pending:
        return

    winners = results.winners[results.winners["setting"].isin(pending)]
    was_rerun = winners["fresh_runs"] > 0
    mean_curves = results.compute_mean_curves(winners[~was_rerun])
    mean_curves |= results.compute_mean_curves(winners[was_rerun], fresh=True)
    names = format_instance_names(
        record.labels, record.results.planned, only=winners.index.tolist()
    )
    for key, version in pending.items():
        yield _build_algorithm_entry(record, results.settings[key], version, mean_curves, names)


def get_curve_column(setting: Setting) -> str:
    """Return the name of the score's column in the table of curves."""
    name = get_family(setting.kind).get_log_columns(setting).score
    return f"logged/{name}" if name in ("winner", "step") else name


def _count_runs(results: StudyResults, fresh: bool) -> pd.Series:
    keys = list(results.planned)
    auc, _ = results.scores(keys, fresh)
    return pd.Series((~np.isnan(auc)).sum(axis=1), pd.Index(keys, dtype="int64"))


def _build_algorithm_entry(
    record: StudyRecord,
    setting: Setting,
    version: str,
    mean_curves: dict[int, MeanCurve],
    names: dict[int, str],
) -> Entry:
    results = record.results
    instances = _select_setting_rows(record, setting, results.instances)
    winners = _select_setting_rows(record, setting, results.winners)
    tables = {"instances": instances, "winners": winners}
    importance = results.importance[results.importance["algorithm"] == setting.algorithm]
    if len(importance):
        tables["importance"] = importance
    config = record.get_config(setting) | {"runs": results.plan.runs}
    name = setting.algorithm
    if len(results.plan.tasks) > 1:
        name += f" on {config['task']}"
    return Entry(
        key=record.get_key(setting.key),
        version=version,
        name=name[:MAX_NAME_LENGTH],
        group=results.plan.name[:MAX_NAME_LENGTH],
        job_type="algorithm",
        config=config,
        summary=_summarize_best(instances, winners) | _summarize_ties(results, setting),
        tables=tables,
        curves=_build_curve_table(
            winners.index.tolist(), mean_curves, names, get_curve_column(setting)
        ),
    )


def _select_setting_rows(
    record: StudyRecord, setting: Setting, table: pd.DataFrame
) -> pd.DataFrame:
    """Return the rows of `setting`, with masked labels and without other settings' parameters."""
    rows = table[table["setting"] == setting.key]
    labels = record.labels.loc[record.keys_by_setting[setting.key]].dropna(
        axis="columns", how="all"
    )
    scores = rows.drop(columns=[*record.labels.columns, "setting"])
    return pd.concat([labels.loc[rows.index], scores], axis="columns")


def _summarize_best(instances: pd.DataFrame, winners: pd.DataFrame) -> dict[str, Any]:
    summary: dict[str, Any] = {
        "instance_count": len(instances),
        "unstable_share": float(instances["unstable"].mean()),
    }
    # With no winner each of these is None, which also clears an earlier version's value.
    for name in winners.columns.drop(["algorithm", "unstable"]):
        best = winners[name].tolist()[0] if len(winners) else None
        summary[f"best/{name}"] = None if pd.isna(best) else best
    return summary


def _summarize_ties(results: StudyResults, setting: Setting) -> dict[str, Any]:
    """Return the number of instances tied with the best, and the parameters without effect."""
    plan = results.plan
    ranking = results.ranking[results.ranking["setting"] == setting.key]
    prefer = plan.select.prefer if isinstance(plan.select, ReachConfig) else {}
    tied = find_tied_rows(ranking, plan.score, prefer)
    instances = results.scored_instances[results.scored_instances["setting"] == setting.key]
    run_scores = plan.select_ranking_scores(results.scores(instances))
    names = find_ineffective_parameters(instances, run_scores, results.parameters)
    return {
        "best/tie_count": len(tied) - 1 if len(tied) else None,
        "parameters_without_effect": ", ".join(names) or None,
    }


def _build_curve_table(
    winners: list[int], mean_curves: dict[int, MeanCurve], names: dict[int, str], y: str
) -> CurveTable:
    columns = ["winner", "step", y, f"{y}_stderr"]
    tables = []
    for key in winners:
        values = [names[key], *mean_curves[key]]
        tables.append(pd.DataFrame(dict(zip(columns, values, strict=True))))
    return CurveTable(pd.concat(tables) if tables else pd.DataFrame(columns=columns), y)


def iterate_across_tasks(record: StudyRecord, is_current: IsCurrent) -> Iterator[Entry]:
    """Yield the entry of a multi-task study's normalized scores, unless it is current."""
    if not record.compares_tasks:
        return
    across = record.results.across
    parameters = across.columns.intersection(record.results.parameters)
    tables = {"across": across.assign(**_mask_table(across[parameters]))} | _get_importance_tables(
        record
    )
    version = hash_values([table.to_csv() for table in tables.values()])
    yield from _iterate_if_outdated(record, is_current, "across", version, tables=tables)


def iterate_figures(
    record: StudyRecord, images: Sequence[FigureFile], is_current: IsCurrent
) -> Iterator[Entry]:
    """Yield the entry of `images`, unless it is current. A report can show only logged images."""
    if not images:
        return
    version = hash_values([(image.name, image.caption, _hash_image(image)) for image in images])
    media = {"images": images, "tables": _get_importance_tables(record)}
    yield from _iterate_if_outdated(record, is_current, "figures", version, **media)


def _iterate_if_outdated(
    record: StudyRecord, is_current: IsCurrent, name: str, version: str, **media: Any
) -> Iterator[Entry]:
    key = hash_values(record.main_study_id, name)
    config = {"study": record.results.plan.name, "study_id": record.main_study_id}
    if not is_current(key, version):
        yield Entry(key, version, name, group=name, job_type=name, config=config, **media)


def _get_importance_tables(record: StudyRecord) -> dict[str, pd.DataFrame]:
    table = record.results.importance
    return {"importance": table} if len(table) else {}


def _hash_image(image: FigureFile) -> str:
    return compute_digest(image.path.read_bytes(), 64)
