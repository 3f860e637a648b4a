"""Read a TD study's curves, weights and fixed points, and recompute what is not stored.

The store has no curve for a single run. It has a mean curve for each run range: consecutive runs of
one instance that were computed together. Recomputation takes milliseconds for an instance, and uses
a rule's stored trace, never its code.
"""

import functools
import logging
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd

from ray_experiments.algos.td.problem import (
    Problem,
    get_curve_steps,
    get_curve_stride,
    get_snapshot_indices,
)
from ray_experiments.core.stored import MeanCurve, RunRange, StoredStudy
from ray_experiments.core.work import RunBatch
from ray_experiments.envs.prediction.exact import compute_fixed_point_errors
from ray_experiments.errors import InputError
from ray_experiments.families.td.setting import get_recompute_error, get_step_count, load_problem

if TYPE_CHECKING:
    from ray_experiments.families.td.worker import TDWorker

log = logging.getLogger(__name__)

# With per-run features, fixed points are averaged over the first runs, within both limits.
MAX_SOLVED_RUNS = 100
MAX_SOLVING_WORK = 1e10  # multiplications, or about a second

MAX_POINTS = 2**23  # Curve points recomputed at once; it bounds memory.


class Moments(NamedTuple):
    """For each step, the mean error over `runs` runs and the root of its squared deviations."""

    runs: int
    mean: np.ndarray
    spread: np.ndarray


def compute_mean_curves(
    study: StoredStudy, keys: list[int], fresh: bool, stride: int | None = None
) -> dict[int, MeanCurve]:
    """Map each key to its curve at every `stride`-th step, by default at the stored points."""
    counts = _count_stored_runs(study, keys, fresh)
    stored = _select_run_ranges(study, counts, fresh)
    moments: dict[int, list[Moments]] = {key: [] for key in keys}
    steps_by_key: dict[int, np.ndarray] = {}
    missing: dict[int, range] = {}
    messages = set()
    get_steps = functools.cache(np.arange)  # Thousands of curves share their steps.
    for key in keys:
        setting = study.planned[key][0]
        steps, recompute_error = get_step_count(setting), get_recompute_error(setting)
        stored_stride = get_curve_stride(steps)
        key_stride = stride or stored_stride
        if key_stride % stored_stride and recompute_error:
            key_stride = stored_stride
            messages.add(f"{recompute_error}. Its curves have only the stored points.")
        steps_by_key[key] = get_steps(0, steps, key_stride)
        if key_stride % stored_stride == 0:
            points = slice(None, None, key_stride // stored_stride)
            for _, runs, arrays in stored[key]:
                mean, spread = arrays["mean"][points], arrays["spread"][points]
                moments[key].append(Moments(len(runs), mean, spread))
        missing_runs = range(sum(piece.runs for piece in moments[key]), counts[key])
        if missing_runs and recompute_error:
            messages.add(f"{recompute_error}. Its curves lack some runs, or are left out.")
        elif missing_runs:
            missing[key] = missing_runs

    for message in sorted(messages):
        log.warning(message)
    for key, mean, spread, _ in _recompute_instances(study, missing, fresh, stride):
        moments[key].append(Moments(len(missing[key]), mean, spread))
    with np.errstate(invalid="ignore"):  # A run that diverged is infinite.
        present = (key for key in keys if moments[key])
        return {key: MeanCurve(steps_by_key[key], *_merge_moments(moments[key])) for key in present}


def build_curve_table(
    study: StoredStudy, keys: list[int], fresh: bool, stride: int | None
) -> pd.DataFrame:
    """Return the rows of `export --curves`."""
    curves = compute_mean_curves(study, keys, fresh, stride or study.plan.sub_sample)
    lengths = np.array([len(curve.x) for curve in curves.values()], int)
    columns = {
        "step": np.concatenate([np.empty(0, int), *(curve.x for curve in curves.values())]),
        "error": np.concatenate([[], *(curve.mean for curve in curves.values())]),
        "error_stderr": np.concatenate([[], *(curve.stderr for curve in curves.values())]),
    }
    return pd.DataFrame(columns, index=np.array(list(curves), np.int64).repeat(lengths))


def _merge_moments(pieces: list[Moments]) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and its standard error by Chan's rule, using hypot to avoid overflow."""
    count, mean, spread = pieces[0]
    for other_count, other_mean, other_spread in pieces[1:]:
        between = (other_mean - mean) * np.sqrt(count * other_count / (count + other_count))
        spread = np.hypot(np.hypot(spread, other_spread), between)
        mean = (count * mean + other_count * other_mean) / (count + other_count)
        count += other_count
    if count == 1:
        return mean, np.full(len(mean), np.nan)
    stderr = spread / math.sqrt(count * (count - 1))
    stderr[~np.isfinite(mean)] = np.nan
    return mean, stderr


class WeightHistory(NamedTuple):
    """An instance's weights: in its first run at `steps`, and at the end of every run."""

    steps: np.ndarray
    snapshots: np.ndarray  # (steps, subtasks, features)
    finals: np.ndarray  # (runs, subtasks, features)


def load_stored_problem(study: StoredStudy, key: int) -> Problem:
    setting = study.planned[key][0]
    return load_problem(setting, study.data(setting))


def load_weight_history(
    study: StoredStudy, key: int, problem: Problem, fresh: bool
) -> WeightHistory:
    """Return an instance's weights: stored for a winner's reruns, and otherwise recomputed."""
    points = get_snapshot_indices(problem.steps)
    steps = get_curve_steps(problem.steps)[points]
    counts = _count_stored_runs(study, [key], fresh)
    stored = _select_run_ranges(study, counts, fresh)[key] if fresh else []
    if stored and stored[-1].runs.stop == counts[key]:
        shape = -1, len(problem.task.subtasks), len(problem.task.initial_weights)
        finals = np.concatenate([run_range.arrays["weights"] for run_range in stored])
        snapshots = stored[0].arrays["snapshots"]
        return WeightHistory(steps, snapshots.reshape(shape), finals.reshape(shape))
    weights = _recompute_weights(study, key, range(counts[key] or study.plan.runs), points, fresh)
    return WeightHistory(steps, weights[0], weights[:, -1])


def compute_run_weights(
    study: StoredStudy, key: int, run: int, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return about `count` steps of `run`, denser at the start, and the weights at them."""
    steps = get_curve_steps(get_step_count(study.planned[key][0]))
    points = np.unique((np.linspace(0, 1, count) ** 2 * (len(steps) - 1)).round().astype(int))
    return steps[points], _recompute_weights(study, key, range(run, run + 1), points.tolist())[0]


def build_weight_table(study: StoredStudy, keys: list[int]) -> pd.DataFrame:
    """Return the rows of `export --weights`."""
    tables = []
    for key, finals in _compute_final_weights(study, keys).items():
        run, subtask, feature = np.indices(finals.shape).reshape(3, -1)
        columns = {"run": run, "subtask": subtask, "feature": feature, "weight": finals.ravel()}
        tables.append(pd.DataFrame(columns, index=[key] * finals.size))
    return pd.concat(tables)


@np.errstate(all="ignore")  # Diverged weights give NaN, quietly.
def build_value_table(study: StoredStudy, keys: list[int]) -> pd.DataFrame:
    """Return the rows of `export --values`."""
    tables, problems = [], {}
    for key, finals in _compute_final_weights(study, keys).items():
        setting = study.planned[key][0]
        if setting.key not in problems:
            problems[setting.key] = load_stored_problem(study, key)
        task = problems[setting.key].task
        subtask_index, state = task.regions.nonzero()
        true = task.flat_true_values
        for run, weights in enumerate(finals):
            learned = (weights @ task.run_features(setting.seed, run).T)[task.regions]
            columns = {"run": run, "subtask": subtask_index, "state": state, "value": learned}
            tables.append(pd.DataFrame(columns | {"true_value": true}, index=[key] * len(state)))
    return pd.concat(tables)


def _compute_final_weights(study: StoredStudy, keys: list[int]) -> dict[int, np.ndarray]:
    """Map each key to its (runs, subtasks, features) at the end of the sweep's runs."""
    counts = _count_stored_runs(study, keys, fresh=False)
    requested = {key: range(counts[key] or study.plan.runs) for key in keys}
    results = _recompute_instances(study, requested, fresh=False, weights_at=[-1])
    weights = {result.key: result.weights[:, 0] for result in results}
    return {key: weights[key] for key in keys}


def _recompute_weights(
    study: StoredStudy, key: int, runs: range, points: Sequence[int], fresh: bool = False
) -> np.ndarray:
    """Recompute an instance's weights, as (runs, points, subtasks, features)."""
    [result] = _recompute_instances(study, {key: runs}, fresh, weights_at=points)
    return result.weights


class FixedPointSolver:
    """Computes the errors at a problem's exact TD and emphatic fixed points, once for each λ.

    Attributes:
        fresh: Whether to use the features of the winners' reruns.
        solved_runs: The number of runs over whose features the errors are averaged.
        is_truncated: Whether later runs have different features.
    """

    def __init__(self, study: StoredStudy, problem: Problem, fresh: bool) -> None:
        self.study, self.problem, self.fresh = study, problem, fresh
        runs = study.plan.fresh_runs if fresh else study.plan.runs
        differing_runs = runs if problem.task.has_per_run_features else 1
        self.solved_runs = max(1, min(differing_runs, _get_max_solved_runs(problem)))
        self.is_truncated = self.solved_runs < differing_runs
        self._errors_by_lambda: dict[float, tuple[float, float]] = {}

    def compute_errors(self, keys: list[int]) -> tuple[float, float] | None:
        """Return the TD and the emphatic error, or None unless `keys` share one λ or ζ."""
        instances = [self.study.planned[key][1].parameters for key in keys]
        values = [parameters.get("lmbda", parameters.get("zeta")) for parameters in instances]
        lambdas = {float(value) for value in values if value is not None}
        if len(lambdas) != 1:
            return None
        [lmbda] = lambdas
        if lmbda not in self._errors_by_lambda:
            task, seed = self.problem.task, self.problem.seed
            features = [task.run_features(seed, run, self.fresh) for run in range(self.solved_runs)]
            self._errors_by_lambda[lmbda] = compute_fixed_point_errors(
                task, features, lmbda, self.problem.metric
            )
        return self._errors_by_lambda[lmbda]


def compute_fixed_points(
    study: StoredStudy, keys: list[int], fresh: bool
) -> tuple[float, float] | None:
    """Call `compute_errors` for `keys` on one task. Return None if they cannot be recomputed."""
    if not keys or any(get_recompute_error(study.planned[key][0]) for key in keys):
        return None
    return FixedPointSolver(study, load_stored_problem(study, keys[0]), fresh).compute_errors(keys)


def _get_max_solved_runs(problem: Problem) -> int:
    features = problem.task.features.shape[1]
    sizes = [int(subtask.region.sum()) for subtask in problem.task.subtasks]
    work = sum(states * features * (states + 4 * features) for states in sizes)
    return min(MAX_SOLVED_RUNS, int(MAX_SOLVING_WORK / work))


class RecomputedInstance(NamedTuple):
    """One instance's key, and its rows of the arrays of a `TrainingResult`."""

    key: int
    mean: np.ndarray
    spread: np.ndarray
    weights: np.ndarray


def _count_stored_runs(study: StoredStudy, keys: list[int], fresh: bool) -> dict[int, int]:
    """Map each key to its number of consecutive stored runs, from run 0."""
    is_stored = ~np.isnan(study.scores(keys, fresh)[0])
    return dict(zip(keys, np.cumprod(is_stored, axis=1).sum(axis=1).tolist(), strict=True))


def _select_run_ranges(
    study: StoredStudy, counts: Mapping[int, int], fresh: bool
) -> dict[int, list[RunRange]]:
    """Map each key to consecutive stored run ranges, from run 0 up to at most its count."""
    usable: dict[int, list[RunRange]] = {key: [] for key in counts}
    stored = study.read_run_ranges(list(counts), fresh)
    for run_range in sorted(stored, key=lambda item: (item.runs.start, -item.runs.stop)):
        selected = usable[run_range.instance]
        next_run = selected[-1].runs.stop if selected else 0
        if run_range.runs.start == next_run and run_range.runs.stop <= counts[run_range.instance]:
            selected.append(run_range)
    return usable


def _recompute_instances(
    study: StoredStudy,
    requested: Mapping[int, range],
    fresh: bool,
    stride: int | None = None,
    weights_at: Sequence[int] = (),
) -> Iterator[RecomputedInstance]:
    """Train each instance on its `requested` runs. Other arguments are as in `train_instances`.

    Raise an InputError for results of another version, which the current code would not reproduce.
    """
    groups = defaultdict(list)
    for key, runs in requested.items():
        setting, instance = study.planned[key]
        if reason := get_recompute_error(setting):
            raise InputError(f"{reason}. Run the study again to get this")
        groups[setting.key, runs, tuple(instance.parameters)].append(instance)
    for (_, runs, _), instances in groups.items():
        setting = study.planned[instances[0].key][0]
        steps, data = get_step_count(setting), study.data(setting)
        size = 1 + MAX_POINTS * (stride or get_curve_stride(steps)) // steps
        for first in range(0, len(instances), size):
            run_batch = RunBatch(setting, instances[first : first + size], runs, fresh)
            result = _get_worker().train_batch(run_batch, data, stride, weights_at)
            for row, instance in enumerate(run_batch.instances):
                arrays = result.mean[row], result.spread[row], result.weights[row]
                yield RecomputedInstance(instance.key, *arrays)


@functools.cache
def _get_worker() -> TDWorker:
    """Return the shared worker, so that a task is solved only once."""
    from ray_experiments.families.td.worker import TDWorker  # Numba is slow to import.

    return TDWorker()
