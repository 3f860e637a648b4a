"""The base class of the families whose runs log rows: deep RL and user code."""

import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import ClassVar, NamedTuple

import numpy as np
import pandas as pd

from ray_experiments.analysis.statistics.scores import average_curve_groups
from ray_experiments.core.family import AlgorithmFamily, SupportsRunLogs
from ray_experiments.core.row_scores import compute_row_scores
from ray_experiments.core.schema import ConfigModel
from ray_experiments.core.setting import Arrays, Instance, Setting
from ray_experiments.core.stored import (
    GoalAttainment,
    MeanCurve,
    NameSelector,
    RungResult,
    RunRange,
    RunScores,
    StoredStudy,
)
from ray_experiments.core.work import Outcome, RunBatch, RunId

TYPICAL_RUN_BYTES = 20_000
# In a combined outcome, this prefix and an array's name give the name of its per-run lengths.
_LENGTHS_PREFIX = "__lengths__/"


class BatchShape(NamedTuple):
    """The maximum numbers of instances, and of runs per instance, in one run batch."""

    instance_count: int = 1
    run_count: int = 1


def create_run_outcome(auc: float, final: float, arrays: Arrays) -> Outcome:
    """Return the outcome of one run. `arrays` holds its log columns and `non_log_arrays`."""
    rows = {name: np.asarray(array)[np.newaxis] for name, array in arrays.items()}
    return Outcome(np.array([[auc]], float), np.array([[final]], float), rows)


def combine_run_outcomes(outcomes: Sequence[Sequence[Outcome]]) -> Outcome:
    """Combine the scores and arrays of single runs, indexed [instance][run], for a run batch.

    Runs may differ in their arrays' names and lengths. Each array is zero-padded to its maximum
    length, and stored with each run's length, which is -1 if the run lacks the array.
    """
    shape = (len(outcomes), len(outcomes[0]))
    runs = [outcome for row in outcomes for outcome in row]
    arrays = {}
    for name in dict.fromkeys(name for run in runs for name in run.arrays):
        lengths = np.array([run.arrays[name].size if name in run.arrays else -1 for run in runs])
        padded = np.zeros((len(runs), lengths.max()))
        for index in np.flatnonzero(lengths > 0):
            padded[index, : lengths[index]] = runs[index].arrays[name].ravel()
        arrays[name] = padded.reshape(*shape, lengths.max())
        arrays[_LENGTHS_PREFIX + name] = lengths.reshape(shape)
    auc, final = np.array([(run.auc.item(), run.final.item()) for run in runs]).T
    return Outcome(auc.reshape(shape), final.reshape(shape), arrays)


def create_batch_outcome(
    auc: np.ndarray, final: np.ndarray, arrays: Mapping[str, tuple[np.ndarray, np.ndarray]]
) -> Outcome:
    """Return what `combine_run_outcomes` would, for results that are already stacked.

    `auc` and `final` are (instances, runs). Each item of `arrays` is the padded values, with a row
    for each run, and the length of each row.
    """
    stacked = {}
    for name, (values, lengths) in arrays.items():
        stacked[name] = values.reshape(*auc.shape, -1)
        stacked[_LENGTHS_PREFIX + name] = lengths.reshape(auc.shape)
    return Outcome(auc, final, stacked)


def load_stored_arrays(
    study: StoredStudy, keys: list[int], fresh: bool, select_names: NameSelector = list
) -> dict[RunId, Arrays]:
    """Return the arrays of each stored run of `keys`, which may include other studies' runs."""
    return _split_run_ranges(study.read_run_ranges(keys, fresh, select_names), fresh)


def _split_run_ranges(run_ranges: list[RunRange], fresh: bool) -> dict[RunId, Arrays]:
    stored: dict[RunId, Arrays] = {}
    for key, runs, arrays in run_ranges:
        names = [name for name in arrays if _LENGTHS_PREFIX + name in arrays]
        if not names:
            stored[RunId(key, runs.start, fresh)] = arrays
            continue
        logs: list[Arrays] = [{} for _ in runs]
        stored.update(zip([RunId(key, run, fresh) for run in runs], logs, strict=True))
        for name in names:
            padded, lengths = arrays[name], arrays[_LENGTHS_PREFIX + name].tolist()
            width = len(padded) // len(runs)
            for index, length in enumerate(lengths):
                if length >= 0:
                    logs[index][name] = padded[index * width : index * width + int(length)]
    return stored


def _add_length_names(names: Iterable[str]) -> list[str]:
    return [prefix + name for name in names for prefix in ("", _LENGTHS_PREFIX)]


class LoggedRunFamily[FamilyConfig: ConfigModel](AlgorithmFamily[FamilyConfig], SupportsRunLogs):
    """A family that stores a log for each run.

    A subclass needs only `config_model`, `list_algorithms`, `resolve` and `create_worker`, if its
    logs have a column `step` and a column named after its measure. Otherwise it also overrides
    `get_log_columns`. It implements `SupportsRescoring`, which applies once a study can choose a
    measure other than `get_default_metric`.

    Attributes:
        non_log_arrays: The names of the arrays in an outcome that are not log columns.
        integer_columns: The log columns that hold integers.
    """

    logs_runs = True
    diverges_as_a_whole = True
    non_log_arrays: ClassVar[tuple[str, ...]] = ()
    integer_columns: tuple[str, ...] = ()

    def get_max_batch_shape(self, setting: Setting) -> BatchShape:
        """Return how many runs the worker trains at once. The default is one.

        A worker that trains several returns their results with `combine_run_outcomes`.
        """
        return BatchShape()

    def is_single_run(self, setting: Setting) -> bool:
        return self.get_max_batch_shape(setting) == BatchShape()

    def estimate_run_seconds(self, setting: Setting, instance: Instance) -> float | None:
        """Estimate the duration of one run on one core. Return None if it must be measured."""
        return None

    def estimate_seconds(self, run_batch: RunBatch) -> float | None:
        total = 0.0
        for instance in run_batch.instances:
            run_seconds = self.estimate_run_seconds(run_batch.setting, instance)
            if run_seconds is None:
                return None
            total += run_seconds * len(run_batch.runs)
        return total

    def estimate_disk_bytes(self, run_batch: RunBatch) -> int:
        return TYPICAL_RUN_BYTES * run_batch.run_count

    def split_batch(
        self, run_batch: RunBatch, target_seconds: float, instances_per_trial: int | None
    ) -> list[RunBatch]:
        """Split by `get_max_batch_shape`. The scheduler groups short batches into one trial."""
        instance_count, run_count = self.get_max_batch_shape(run_batch.setting)
        instance_count = min(instance_count, instances_per_trial or instance_count)
        runs = run_batch.runs
        return [
            replace(run_batch, instances=list(instances), runs=runs[start : start + run_count])
            for instances in itertools.batched(run_batch.instances, instance_count, strict=False)
            for start in range(0, len(runs), run_count)
        ]

    def get_default_metric(self, setting: Setting) -> str:
        return setting.measure.name

    def is_log_column(self, name: str) -> bool:
        return name not in self.non_log_arrays

    def split_run_ranges(self, run_ranges: list[RunRange], fresh: bool) -> dict[RunId, Arrays]:
        return _split_run_ranges(run_ranges, fresh)

    def create_score_selector(self, settings: Iterable[Setting]) -> NameSelector:
        distinct_settings = {setting.key: setting for setting in settings}.values()
        return lambda names: _add_length_names(
            name
            for setting in distinct_settings
            for name in self._list_score_arrays(setting, names)
        )

    def _list_score_arrays(self, setting: Setting, stored_names: list[str]) -> list[str]:
        """Return the names of the arrays that give a run's scores and the curve of its score."""
        columns = self.get_log_columns(setting)
        return [columns.steps, columns.score]

    def list_logged_metrics(self, setting: Setting, log: Arrays) -> list[str]:
        score_column = self.get_log_columns(setting).score
        names = filter(self.is_log_column, log)
        return [setting.measure.name if name == score_column else name for name in names]

    def compute_run_scores(
        self, setting: Setting, log: Arrays, stop_step: float | None = None
    ) -> RunScores:
        """Score the rows that have the metric, up to the first that reaches `stop_step`."""
        columns = self.get_log_columns(setting)
        values = self._complete_score_column(setting, log)[columns.score]
        if stop_step is not None:
            values = values[: np.searchsorted(log[columns.steps], stop_step) + 1]
        scores = compute_row_scores(values[~np.isnan(values)])
        return RunScores.from_values(setting.measure, *scores)

    def get_first_score_step(self, setting: Setting) -> int:
        evaluation = setting.inputs.get("evaluation")
        return evaluation["every"] if evaluation and setting.measure.name == "eval_return" else 1

    def _compute_rung_result(
        self, setting: Setting, log: Arrays, stop_step: int, has_diverged: bool
    ) -> RungResult:
        steps = log[self.get_log_columns(setting).steps]
        index = min(int(np.searchsorted(steps, stop_step)), len(steps) - 1)
        auc, final, _ = self.compute_run_scores(setting, log, stop_step)
        if has_diverged and index == len(steps) - 1:
            auc = final = setting.measure.worst_score
        return RungResult(auc, final, steps[index])

    def compute_rung_results(
        self, setting: Setting, runs: Sequence[tuple[Arrays, bool]], stop_step: int
    ) -> list[RungResult]:
        return [self._compute_rung_result(setting, log, stop_step, flag) for log, flag in runs]

    def truncate_log(self, setting: Setting, log: Arrays, stop_step: int) -> Arrays:
        row_count = np.searchsorted(log[self.get_log_columns(setting).steps], stop_step) + 1
        return {name: log[name][:row_count] for name in log if self.is_log_column(name)}

    def _complete_score_column(self, setting: Setting, arrays: Arrays) -> Arrays:
        """Return `arrays` with the score's column, which is NaN if the run never logged it."""
        columns = self.get_log_columns(setting)
        if columns.score in arrays:
            return arrays
        return arrays | {columns.score: np.full(len(arrays[columns.steps]), np.nan)}

    def load_run_arrays(
        self, study: StoredStudy, keys: list[int], fresh: bool, select_names: NameSelector
    ) -> dict[RunId, Arrays]:
        """Return the arrays of each completed run of the study, in the order of `keys`."""
        stored = load_stored_arrays(study, keys, fresh, select_names)
        auc = study.scores(keys, fresh)[0]
        indices = np.argwhere(~np.isnan(auc)).tolist()
        run_ids = [RunId(keys[row], run, fresh) for row, run in indices]
        return {
            run_id: self._complete_score_column(study.planned[run_id.instance][0], stored[run_id])
            for run_id in run_ids
            if run_id in stored
        }

    def load_score_arrays(
        self, study: StoredStudy, keys: list[int], fresh: bool
    ) -> dict[RunId, Arrays]:
        """Return `load_run_arrays`, reading only the steps and the score."""
        selector = self.create_score_selector(study.planned[key][0] for key in keys)
        return self.load_run_arrays(study, keys, fresh, selector)

    def load_run_logs(
        self, study: StoredStudy, keys: list[int], fresh: bool
    ) -> dict[RunId, Arrays]:
        excluded = set(_add_length_names(self.non_log_arrays))
        stored = self.load_run_arrays(study, keys, fresh, lambda names: set(names) - excluded)
        is_log_column = functools.cache(self.is_log_column)
        return {
            run_id: {name: arrays[name] for name in arrays if is_log_column(name)}
            for run_id, arrays in stored.items()
        }

    def read_partial_log(self, setting: Setting, checkpoint: Mapping[str, np.ndarray]) -> Arrays:
        return {}

    def resumes_runs(self, setting: Setting) -> bool:
        return False

    def count_run_steps(self, study: StoredStudy, keys: list[int]) -> list[int]:
        return []

    def build_curve_table(
        self, study: StoredStudy, keys: list[int], fresh: bool, stride: int | None
    ) -> pd.DataFrame:
        """Concatenate the runs' logs. A column that a run did not log is NaN in its rows."""
        logs = self.load_run_logs(study, keys, fresh)
        if not logs:
            return pd.DataFrame({"run": np.empty(0, int)}, pd.Index([], dtype="int64"))
        lengths = [len(next(iter(log.values()))) for log in logs.values()]
        columns = {"run": np.repeat([run_id.run for run_id in logs], lengths)}
        for name in dict.fromkeys(name for log in logs.values() for name in log):
            segments = [
                log[name] if name in log else np.full(length, np.nan)
                for log, length in zip(logs.values(), lengths, strict=True)
            ]
            column = np.concatenate(segments)
            if name in self.integer_columns and (column == column.round()).all():
                column = column.astype(int)
            columns["run (logged)" if name == "run" else name] = column
        return pd.DataFrame(columns, np.repeat([run_id.instance for run_id in logs], lengths))

    def compute_mean_curves(
        self, study: StoredStudy, keys: list[int], fresh: bool
    ) -> dict[int, MeanCurve]:
        """Average each instance's logs. The curve is empty if all of its runs failed."""
        has_runs = ~np.isnan(study.scores(keys, fresh)[0]).all(axis=1)
        runs: dict[int, list[tuple[np.ndarray, np.ndarray]]] = {
            key: [] for key in itertools.compress(keys, has_runs)
        }
        for run_id, log in self.load_score_arrays(study, keys, fresh).items():
            columns = self.get_log_columns(study.planned[run_id.instance][0])
            runs[run_id.instance].append((log[columns.steps], log[columns.score]))
        means = dict(zip(runs, average_curve_groups(list(runs.values())), strict=True))
        return {key: MeanCurve(curve.x, curve.mean, curve.stderr) for key, curve in means.items()}

    def compute_goal_attainment(
        self, study: StoredStudy, keys: list[int], goal: float
    ) -> GoalAttainment:
        """Count a run as having reached `goal` if any row of its log does."""
        row_by_key = {key: row for row, key in enumerate(keys)}
        reached = np.zeros((len(keys), study.plan.runs), bool)
        # Per instance: the log rows since the goal was first reached, and those that meet it.
        rows_since, rows_at_goal = np.zeros(len(keys)), np.zeros(len(keys))
        for run_id, log in self.load_score_arrays(study, keys, fresh=False).items():
            setting, row = study.planned[run_id.instance][0], row_by_key[run_id.instance]
            scores = log[self.get_log_columns(setting).score]
            scores = scores[~np.isnan(scores)]
            is_at_goal = scores >= goal if setting.measure.higher_is_better else scores <= goal
            if is_at_goal.any():
                reached[row, run_id.run] = True
                rows_since[row] += len(is_at_goal) - is_at_goal.argmax()
                rows_at_goal[row] += is_at_goal.sum()
        with np.errstate(invalid="ignore"):
            return GoalAttainment(reached, stayed=rows_at_goal / rows_since)
