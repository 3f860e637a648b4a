"""What a TD `Setting` holds: its hashed inputs, and the cost estimate that sizes its run batches.

No result depends on the cost estimate or on how run batches are split.
"""

import dataclasses
import math
from typing import Any

import numpy as np
from pydantic import BaseModel

from ray_experiments.algos.td.problem import CURVE_POINTS, Problem
from ray_experiments.algos.td.program import Program
from ray_experiments.core.builtin_source import list_mismatched_files
from ray_experiments.core.setting import Arrays, Instance, Setting
from ray_experiments.core.work import RunBatch
from ray_experiments.envs.prediction.files import build_task
from ray_experiments.errors import InputError

# Increment this whenever the same inputs come to give different numbers.
RESULTS_VERSION = 1
TRAJECTORIES_ARRAY = "logged"  # The name of the supplied trajectories among a setting's arrays.

GROUP_SIZE = 16  # A multiple of every processor's SIMD lane count.
MAX_BATCH_INSTANCES = 2048
MAX_GROUP_SECONDS = 4.0  # Runs are split so that one group takes no longer.

# Measured on a core with AVX-512. An operation is an addition or the like on a whole group.
SECONDS_PER_OPERATION = 0.23e-9
SLOW_OPERATIONS = {"divide": 10, "sqrt": 10, "exp": 250, "log": 250, "tanh": 250, "power": 500}
SAMPLING_SECONDS_PER_STEP = 25e-9  # A run batch's groups share this cost and the next.
LAYOUT_SECONDS_PER_RUN = 100e-6  # for each subtask
SETUP_SECONDS_PER_GROUP = 4e-6  # for each run and subtask
STORAGE_SECONDS_PER_INSTANCE = 100e-6


class TDInputs(BaseModel):
    """`Setting.inputs`.

    Attributes:
        data: The digest of the task's arrays, with any supplied trajectories.
        rule: The traced rule, from `Program.to_json`.
    """

    seed: int
    steps: int
    metric: str
    data: str
    version: int
    rule: dict[str, Any]


def get_step_count(setting: Setting) -> int:
    return int(setting.inputs["steps"])


def load_program(setting: Setting) -> Program:
    return Program.from_json(TDInputs(**setting.inputs).rule)


def load_problem(setting: Setting, arrays: Arrays) -> Problem:
    """Build the problem of `setting` from the `arrays` that `Setting.data` names."""
    inputs, task_arrays = TDInputs(**setting.inputs), dict(arrays)
    logged = task_arrays.pop(TRAJECTORIES_ARRAY, None)
    task = build_task(task_arrays).solve()
    problem = Problem(task, inputs.steps, inputs.seed, inputs.metric, logged)
    # The kernel trusts its indices, and a results directory is untrusted input.
    if logged is not None and (
        logged.dtype != np.uint32
        or logged.max() >= len(problem.transition_table)
        or logged.shape[1] < inputs.steps
    ):
        raise InputError("the stored trajectories do not belong to the stored task")
    return problem


def get_recompute_error(setting: Setting) -> str | None:
    """Return a message if the current code would not reproduce the stored results of `setting`."""
    if files := list_mismatched_files(setting):
        return (
            f"{setting.algorithm}'s results were computed with other code in {', '.join(files)}, "
            "so nothing that is not stored can be recomputed"
        )
    if setting.version == RESULTS_VERSION:
        return None
    return (
        f"{setting.algorithm}'s results are of results version {setting.version}, but this rlsweep "
        f"computes version {RESULTS_VERSION}, so nothing that is not stored can be recomputed"
    )


class CostEstimate(BaseModel):
    """`Setting.notes`.

    Attributes:
        seconds_per_step: The duration of one step of one group of instances.
        subtasks: The task's subtask count.
    """

    seconds_per_step: float
    subtasks: int = 1


def estimate_cost(program: Program, problem: Problem) -> CostEstimate:
    """Estimate a step's duration from the operation count of `program` on the task's features."""
    per_feature, per_step = 0.0, 25.0
    for node, is_vector in enumerate(program.is_vector):
        if is_vector:
            per_feature += SLOW_OPERATIONS.get(program.get_operation(node), 0.7)
        else:
            per_step += SLOW_OPERATIONS.get(program.get_operation(node), 0)

    task = problem.task
    features = task.run_features(seed=0, run=0)
    operations = 0.0
    for subtask in task.subtasks:
        region_features = features[subtask.region]
        size = features.shape[1]
        if program.ignores_unseen_features:
            size = int(np.count_nonzero(region_features.any(axis=0)))
        error_operations = min(size * size / 2, 4 * int(np.count_nonzero(region_features)))
        step_fraction = task.distribution[subtask.region].sum()
        operations += step_fraction * (per_step + size * per_feature + error_operations)
    return CostEstimate(
        seconds_per_step=operations * SECONDS_PER_OPERATION, subtasks=len(task.subtasks)
    )


def estimate_seconds(run_batch: RunBatch) -> float:
    """Estimate the duration of `run_batch` on one core, excluding compilation."""
    setting, instance_count = run_batch.setting, len(run_batch.instances)
    shared = get_step_count(setting) * SAMPLING_SECONDS_PER_STEP
    shared += CostEstimate(**setting.notes).subtasks * LAYOUT_SECONDS_PER_RUN
    per_run = shared + math.ceil(instance_count / GROUP_SIZE) * _estimate_group_seconds(setting)
    return len(run_batch.runs) * per_run + instance_count * STORAGE_SECONDS_PER_INSTANCE


def estimate_disk_bytes(run_batch: RunBatch) -> int:
    """Estimate the stored size: two curves for each instance, and two scores for each run."""
    value_count = 2 * min(get_step_count(run_batch.setting), CURVE_POINTS) + 2 * len(run_batch.runs)
    return 8 * value_count * len(run_batch.instances)


def split_batch(
    run_batch: RunBatch, target_seconds: float, instances_per_trial: int | None
) -> list[RunBatch]:
    """Split `run_batch` by instances, and also by runs if a group exceeds MAX_GROUP_SECONDS."""
    per_run = _estimate_group_seconds(run_batch.setting)
    run_count = max(1, int(MAX_GROUP_SECONDS / per_run))
    instances = sorted(run_batch.instances, key=_get_max_step_size)
    run_batches = []
    for first_run in range(0, len(run_batch.runs), run_count):
        runs = run_batch.runs[first_run : first_run + run_count]
        groups = max(1, int(target_seconds / (per_run * len(runs))))
        size = instances_per_trial or min(GROUP_SIZE * groups, MAX_BATCH_INSTANCES)
        for first in range(0, len(instances), size):
            subset = instances[first : first + size]
            run_batches.append(dataclasses.replace(run_batch, instances=subset, runs=runs))
    return run_batches


def _estimate_group_seconds(setting: Setting) -> float:
    """Estimate the duration of one run of one group of instances."""
    notes = CostEstimate(**setting.notes)
    return (
        get_step_count(setting) * notes.seconds_per_step + notes.subtasks * SETUP_SECONDS_PER_GROUP
    )


def _get_max_step_size(instance: Instance) -> float:
    """Return the key by which instances are sorted into groups.

    Instances with similar step sizes tend to diverge together, and the kernel then stops early.
    """
    return float(instance.parameters.get("alpha", 0) * max(1, instance.parameters.get("eta", 1)))
