"""Run any traced rule on a `Problem`: lay out its runs as flat arrays, and call the kernel.

All instances share a run's trajectory, so a kernel takes a group of WIDTH at once, as SIMD lanes.

Subtasks share no state, so the kernel takes one at a time, and only the steps inside its region.
Between those steps the subtask's error is constant, and is weighted by the gap's length.
"""

import functools
import math
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ray_experiments.algos.td.kernels import TRANSITION_COLUMNS, UNROLLED_FEATURES, compile_kernel
from ray_experiments.algos.td.lanes import WIDTH
from ray_experiments.algos.td.problem import Problem, get_curve_stride
from ray_experiments.algos.td.program import Program
from ray_experiments.envs.prediction.exact import build_residual
from ray_experiments.envs.prediction.model import SolvedSubtask
from ray_experiments.jit import njit

# Errors stay below 2^512, so scaled by this their squares can be summed without overflow.
_DEVIATION_SCALE = 2.0**-32

_COMPILE_LOCK = threading.Lock()  # so that two threads never compile the same kernel

DENSE_HEIGHT = 8  # Enough independent sums to keep the multiply-add units busy.
SPARSE_COST = 4  # An entry reached through an index costs about this many dense ones.

MAX_CACHE_BYTES = 200 * 2**20  # Limit on the run layouts cached for later run batches.
# The previous step's values at the first step, and on entering a region.
_ENTRY_ROW = {"reward": 0, "next_gamma": 0, "pi": 0, "mu": 1, "rho": 0}


@dataclass(frozen=True)
class TrainingResult:
    """The scores, curves and weights of a run batch. Non-finite scores and curve points are inf.

    Attributes:
        auc, final: (instances, runs).
        mean: The error at every `stride`-th step, averaged over runs: (instances, points).
        spread: The root of the summed squared deviations from that mean.
        weights: (instances, runs, len(weights_at), subtasks, features).
    """

    auc: np.ndarray
    final: np.ndarray
    mean: np.ndarray
    spread: np.ndarray
    weights: np.ndarray


def train_instances(
    program: Program,
    problem: Problem,
    parameters: Mapping[str, np.ndarray],
    runs: range,
    *,
    fresh: bool = False,
    stride: int | None = None,
    weights_at: Sequence[int] = (),
    threads: int = 1,
) -> TrainingResult:
    """Train each instance on each run. No result depends on which instances share the call.

    Args:
        parameters: One value for each instance. Those that the task supplies may be left out.
        fresh: Whether the runs are winners' reruns, on seeds that no sweep uses.
        stride: The steps between the curve's points. Default: `get_curve_stride`.
        weights_at: The indices of the curve's points at which to keep the weights. −1 is the end.
        threads: How many runs to compute at once.
    """
    task, stride = problem.task, stride or get_curve_stride(problem.steps)
    layout = _get_layout(problem, stride, program.ignores_unseen_features)
    instance_count = max(map(len, parameters.values()), default=1)
    groups = math.ceil(instance_count / WIDTH)
    marks, subtasks = len(layout.marks), len(task.subtasks)
    subtask_parameters = [
        _to_lanes(program, task.get_parameter_defaults(subtask) | dict(parameters), instance_count)
        for subtask in task.subtasks
    ]
    sums = np.zeros((len(runs), groups, 2, WIDTH))  # of the error: over all steps, and the final
    mean, deviations = np.zeros((2, groups, marks, WIDTH))
    curves = np.zeros((threads, groups, marks, WIDTH))  # of the runs in progress
    kept_marks = np.append(layout.curve_marks, marks - 1)[list(weights_at)]
    feature_count = len(task.initial_weights)
    weights = np.zeros((instance_count, len(runs), len(kept_marks), subtasks, feature_count))

    def train_run(run_index: int, subtask_runs: list[SubtaskRun], run_curves: np.ndarray) -> None:
        for index, subtask_run in enumerate(subtask_runs):
            size = len(subtask_run.feature_indices)
            history = np.empty((groups, marks if len(kept_marks) else 0, size, WIDTH))
            with _COMPILE_LOCK:
                kernel = compile_kernel(program, size, subtask_run.block_height)
            kernel(
                **subtask_run.arguments,
                groups=groups,
                marks=marks,
                first_final_mark=layout.first_final_mark,
                keep_weights=len(kept_marks),
                parameters=subtask_parameters[index],
                sums=sums[run_index],
                curves=run_curves,
                weights=history,
            )
            if len(kept_marks):
                snapshots = _from_lanes(history[:, kept_marks], instance_count)
                weights[:, run_index, :, index][..., subtask_run.feature_indices] = snapshots

    # Kernels release the GIL. Curves are summed in run order, so `threads` has no effect on them.
    with ThreadPoolExecutor(threads) as pool:
        for first in range(0, len(runs), threads):
            run_indices = range(first, min(first + threads, len(runs)))
            layouts = [layout.get_subtask_runs(runs[run_index], fresh) for run_index in run_indices]
            pending = pool.map(train_run, run_indices[1:], layouts[1:], curves[1:])
            train_run(first, layouts[0], curves[0])
            list(pending)  # Wait for the threads, and raise any error.
            for run_index, run_curves in zip(run_indices, curves, strict=False):
                _accumulate_moments(
                    run_curves.ravel(), subtasks, run_index + 1, mean.ravel(), deviations.ravel()
                )

    totals = _from_lanes(sums.swapaxes(0, 1), instance_count) / subtasks
    totals[~np.isfinite(totals).all(axis=2)] = np.inf
    mean = _from_lanes(mean, instance_count)[:, layout.curve_marks]
    deviations = _from_lanes(deviations, instance_count)[:, layout.curve_marks]
    finite = np.isfinite(mean)
    return TrainingResult(
        auc=totals[:, :, 0] / problem.steps,
        final=totals[:, :, 1] / problem.final_steps,
        mean=np.where(finite, mean, np.inf),
        spread=np.sqrt(np.where(finite, deviations, np.inf)) / _DEVIATION_SCALE,
        weights=weights,
    )


def _to_lanes(program: Program, values: Mapping[str, object], count: int) -> np.ndarray:
    """Pack `values` as (groups, parameters, lanes). Spare lanes repeat the last instance."""
    groups = math.ceil(count / WIDTH)
    instance = np.arange(groups * WIDTH).clip(max=count - 1).reshape(groups, WIDTH)
    packed = np.empty((groups, len(program.parameters), WIDTH))
    for index, name in enumerate(program.parameters):
        packed[:, index] = np.broadcast_to(np.asarray(values[name]), count)[instance]
    return packed


def _from_lanes(array: np.ndarray, count: int) -> np.ndarray:
    """Unpack `array` from (groups, ..., lanes) to (instances, ...)."""
    return np.moveaxis(array, -1, 1).reshape(-1, *array.shape[1:-1])[:count]


@njit(error_model="numpy")
def _accumulate_moments(
    curves: np.ndarray, subtasks: int, count: int, mean: np.ndarray, deviations: np.ndarray
) -> None:
    """Add run number `count` to `mean` and the summed squared `deviations`, by Welford's rule.

    `curves` holds that run's errors, summed over subtasks. It is cleared for the next run.
    """
    per_subtask, per_run = 1 / subtasks, 1 / count
    for i in range(len(curves)):
        error = curves[i] * per_subtask
        change = error - mean[i]
        mean[i] += change * per_run
        deviations[i] += (change * _DEVIATION_SCALE) * ((error - mean[i]) * _DEVIATION_SCALE)
        curves[i] = 0


@dataclass(frozen=True)
class ErrorForm:
    """The squared error as floor + |Aw + targets|², with A split into blocks of rows.

    Attributes:
        height: The rows in a block. It is 0 with few features, when A is not split.
        coefficients: For each entry of `columns`, that column of its block. With few features,
            simply the triangular A.
        columns: Block by block, the columns in which the block is not zero.
        block_ends: Where in `columns` each block ends.
    """

    height: int
    floor: float
    targets: np.ndarray
    coefficients: np.ndarray
    columns: np.ndarray
    block_ends: np.ndarray


def _make_error_form(E: np.ndarray, y: np.ndarray) -> ErrorForm:
    """Factor |Ew − y|² for the fewest operations: A is E if sparse, or else the U of E = QU."""
    rows, size = E.shape
    rank = min(rows, size)
    dense_entries = rank * size - rank * (rank - 1) // 2
    if size > UNROLLED_FEATURES and SPARSE_COST * (np.count_nonzero(E) + rows) < dense_entries:
        return _make_blocked_form(E, y, floor=0.0, height=1)
    Q, U = np.linalg.qr(E)
    c = Q.T @ y
    floor = float(np.sum((y - Q @ c) ** 2))  # |y|² − |c|² could come out negative.
    if size > UNROLLED_FEATURES:
        return _make_blocked_form(U, c, floor, DENSE_HEIGHT)
    U, c = _pad_rows(U, c, size)
    no_indices = np.empty(0, np.uint32)
    return ErrorForm(0, floor, -c, U.ravel(), columns=no_indices, block_ends=no_indices)


def _make_blocked_form(A: np.ndarray, y: np.ndarray, floor: float, height: int) -> ErrorForm:
    A, y = _pad_rows(A, y, height)
    blocks = A.reshape(-1, height, A.shape[1]).transpose(0, 2, 1)
    used = blocks.any(axis=2)
    return ErrorForm(
        height=height,
        floor=floor,
        targets=-y,
        coefficients=blocks[used].ravel(),
        columns=np.nonzero(used)[1].astype(np.uint32),
        block_ends=used.sum(axis=1).cumsum().astype(np.uint32),
    )


def _pad_rows(A: np.ndarray, y: np.ndarray, multiple: int) -> tuple[np.ndarray, np.ndarray]:
    """Append zero rows to A and y, up to a multiple of `multiple`."""
    extra = -len(A) % multiple
    return np.vstack([A, np.zeros((extra, A.shape[1]))]), np.append(y, np.zeros(extra))


@dataclass(frozen=True)
class SubtaskRun:
    """The kernel inputs of one subtask in one run.

    Attributes:
        feature_indices: The features whose weights can change.
        block_height: The height of its ErrorForm.
        arguments: The kernel's keyword arguments that describe it.
    """

    feature_indices: np.ndarray
    block_height: int
    arguments: dict[str, Any]


class Layout:
    """The kernel inputs of a problem's runs, for curves with a point at every `stride`-th step.

    Attributes:
        drop_unseen: Whether a subtask may leave out the features that it never sees.
        marks: The steps at which the kernel records the error: the curve's points, the step at
            which the `final` score begins, and the end.
        curve_marks: The indices of the curve's points among the marks.
        first_final_mark: The index of the first mark that counts towards the `final` score.
    """

    def __init__(self, problem: Problem, stride: int, drop_unseen: bool) -> None:
        self.problem, self.drop_unseen = problem, drop_unseen
        points = np.arange(0, problem.steps, stride)
        final_from = problem.steps - problem.final_steps
        self.marks = np.union1d(points, [final_from, problem.steps])
        self.curve_marks = np.searchsorted(self.marks, points)
        self.first_final_mark = int(np.searchsorted(self.marks, final_from)) + 1
        subtasks, states = problem.task.subtasks, problem.transition_table.state
        self._transition_rows = [self._make_transition_rows(subtask) for subtask in subtasks]
        self._inside = [subtask.region[states] for subtask in subtasks]
        self._offsets: dict[int, np.ndarray] = {}
        self._templates: list[SubtaskRun] = []
        self._cache: dict[tuple[int, bool], list[SubtaskRun]] = {}
        self._cache_bytes = 0

    def get_subtask_runs(self, run: int, fresh: bool) -> list[SubtaskRun]:
        """Return the kernel inputs of each subtask in `run`, or in that rerun if `fresh`."""
        if (run, fresh) in self._cache:
            return self._cache[run, fresh]
        task = self.problem.task
        if task.has_per_run_features or not self._templates:
            features = task.run_features(self.problem.seed, run, fresh)
            self._templates = [
                self._make_template(subtask, features, table)
                for subtask, table in zip(task.subtasks, self._transition_rows, strict=True)
            ]
        trajectory = self.problem.get_trajectory(run, fresh)
        subtask_runs = []
        for inside, template in zip(self._inside, self._templates, strict=True):
            taken, holds, stops, tails = _select_steps(trajectory, inside, self.marks)
            schedule = {"taken": taken, "holds": holds, "stops": stops, "tails": tails}
            arguments = template.arguments | schedule
            subtask_runs.append(replace(template, arguments=arguments))
            self._cache_bytes += sum(array.nbytes for array in schedule.values())
            if task.has_per_run_features:
                self._cache_bytes += arguments["features"].nbytes + arguments["coefficients"].nbytes
        if self._cache_bytes < MAX_CACHE_BYTES:
            self._cache[run, fresh] = subtask_runs
        return subtask_runs

    def _make_transition_rows(self, subtask: SolvedSubtask) -> np.ndarray:
        """Return TRANSITION_COLUMNS for each transition, and lastly `_ENTRY_ROW`."""
        table = self.problem.transition_table
        pi = subtask.target[table.state, table.action]
        mu = self.problem.task.behaviour[table.state, table.action]
        reward, gamma = subtask.get_reward_and_discount(table.state, table.action, table.next_state)
        columns = {"reward": reward, "next_gamma": gamma, "pi": pi, "mu": mu, "rho": pi / mu}
        return np.column_stack([np.append(columns[c], _ENTRY_ROW[c]) for c in TRANSITION_COLUMNS])

    def _make_template(
        self, subtask: SolvedSubtask, features: np.ndarray, transition_rows: np.ndarray
    ) -> SubtaskRun:
        """Return the kernel inputs that depend on `features` and not on the trajectory."""
        feature_indices = self._select_features(subtask, features)
        features = features[:, feature_indices]
        start = self.problem.task.initial_weights[feature_indices]
        E, y = build_residual(subtask, features, self.problem.metric)
        form = _make_error_form(E, y)
        arguments = vars(form) | {
            "blocks": len(form.block_ends),
            "first_error": float(np.linalg.norm(E @ start - y)),
            "initial_weights": start,
            "features": features.ravel(),
            "moves": transition_rows,
            "offsets": self._get_offsets(len(feature_indices)),
        }
        return SubtaskRun(feature_indices, form.height, arguments)

    def _get_offsets(self, size: int) -> np.ndarray:
        """Return the offsets of each transition's two states in flat features of width `size`."""
        if size not in self._offsets:
            table = self.problem.transition_table
            states = np.column_stack([table.state, table.next_state])
            self._offsets[size] = (states * size).astype(np.uint32)
        return self._offsets[size]

    def _select_features(self, subtask: SolvedSubtask, features: np.ndarray) -> np.ndarray:
        task, table = self.problem.task, self.problem.transition_table
        all_indices = np.arange(features.shape[1])
        # With features that vary, each run could need a kernel of another size.
        if not self.drop_unseen or task.has_per_run_features:
            return all_indices
        seen_states = subtask.region.copy()
        seen_states[table.next_state[subtask.region[table.state]]] = True
        is_used = features[seen_states].any(axis=0) | (task.initial_weights != 0)
        return all_indices[is_used] if is_used.any() else all_indices


_get_layout = functools.lru_cache(maxsize=2)(Layout)


@njit
def _select_steps(
    trajectory: np.ndarray, inside: np.ndarray, marks: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Select the steps of `trajectory` whose transitions start `inside` the region.

    Returns:
        taken: For each selected step, its transition and then the previous step's.
        holds: For each selected step, the steps since the previous selected step or mark.
        stops: For each mark, the number of selected steps before it.
        tails: For each mark, the steps before it that `holds` does not count.
    """
    taken = np.empty(2 * len(trajectory), np.uint32)
    holds = np.empty(len(trajectory))
    stops, tails = np.empty(len(marks), np.uint32), np.empty(len(marks))
    entry_row = len(inside)  # The last row of `_make_transition_rows`.
    count, step, previous = 0, 0, entry_row
    for mark, end in enumerate(marks):
        duration = 0.0
        while step < end:
            transition = trajectory[step]
            step += 1
            duration += 1
            if inside[transition]:
                taken[2 * count], taken[2 * count + 1] = transition, previous
                holds[count] = duration
                count, duration = count + 1, 0.0
            previous = transition if inside[transition] else entry_row
        stops[mark], tails[mark] = count, duration
    return taken[: 2 * count].copy(), holds[:count].copy(), stops, tails
