"""The worker of `device: cuda`, which trains all the runs of a batch in one `BatchLearner`."""

import dataclasses
import math
from typing import Any

import numpy as np

from ray_experiments.algos.gpu.learner import BatchLearner
from ray_experiments.algos.gpu.verification import KernelMismatchError
from ray_experiments.algos.ppo.config import PPOConfig
from ray_experiments.core.setting import Arrays
from ray_experiments.core.work import Outcome, RunBatch, RunId, Worker, WorkerContext, WorkerUpdate
from ray_experiments.errors import InputError
from ray_experiments.families.deep_rl.family import DeepRLFamily
from ray_experiments.families.environments.config import ControlInputs
from ray_experiments.families.environments.evaluation import (
    EVAL_RETURN,
    EvaluationSchedule,
    compute_evaluation_seeds,
)
from ray_experiments.families.logged_runs import create_batch_outcome


class GpuWorker(Worker):
    """Runs one iteration of all runs per `advance_batch`. Runs are ordered as `list_run_ids`."""

    def __init__(self, family: DeepRLFamily) -> None:
        self._family = family

    def start_batch(self, run_batch: RunBatch, context: WorkerContext) -> None:
        self._run_batch, run_ids = run_batch, run_batch.list_run_ids()
        self._on_row = context.on_row
        inputs = ControlInputs.model_validate(run_batch.setting.inputs)
        parameters = {
            instance.key: PPOConfig(**instance.parameters).model_dump()
            for instance in run_batch.instances
        }
        self._instances = [parameters[run_id.instance] for run_id in run_ids]
        self._seeds = [inputs.get_run_seed(run_id.run, run_id.fresh) for run_id in run_ids]
        self._schedule = inputs.evaluation
        self._columns = (*self._family.spec.log_columns, *[EVAL_RETURN] * bool(self._schedule))
        states = context.checkpoints or {run_batch.first_run: context.checkpoint or {}}
        try:
            self._learner = learner = BatchLearner(
                inputs.env,
                self._instances,
                self._seeds,
                iterations=inputs.iterations,
                total_steps=inputs.total_steps,
                checkpoints={
                    index: states[run_id]
                    for index, run_id in enumerate(run_ids)
                    if states.get(run_id)
                },
            )
        except KernelMismatchError as error:  # The user needs its message, and no traceback.
            raise InputError(str(error)) from error
        self._stop_iteration = learner.iteration_count
        if run_batch.stop_step:
            stop_iteration = math.ceil(run_batch.stop_step / learner.shape.steps_per_iteration)
            self._stop_iteration = min(stop_iteration, learner.iteration_count)

    def advance_batch(self) -> WorkerUpdate:
        learner = self._learner
        if (iteration := learner.iteration) < self._stop_iteration:
            is_advancing = learner.row_counts == iteration
            learner.advance()
            if self._schedule:
                self._evaluate_if_due(self._schedule, iteration, is_advancing)
        progress = learner.iteration / learner.iteration_count
        metrics = self._get_metrics() if learner.run_count == 1 else {}
        logs = learner.get_logs()  # views of the log on the host
        row = {name: float(logs[name][0, learner.row_counts[0] - 1]) for name in self._columns}
        self._on_row({name: value for name, value in row.items() if not math.isnan(value)})
        if learner.iteration < self._stop_iteration:
            return WorkerUpdate(progress, metrics)
        return WorkerUpdate(progress, metrics, self._build_outcome())

    def get_checkpoint(self) -> Arrays:
        return self._learner.get_checkpoints()[0]

    def get_run_checkpoints(self, run_batch: RunBatch) -> dict[RunId, Arrays]:
        return dict(zip(run_batch.list_run_ids(), self._learner.get_checkpoints(), strict=True))

    def end_batch(self) -> None:
        vars(self).pop("_learner", None)  # The next batch needs its GPU memory.

    def _evaluate_if_due(
        self, schedule: EvaluationSchedule, iteration: int, run_mask: np.ndarray
    ) -> None:
        """Evaluate the runs that have just completed `iteration`, as the CPU's worker would."""
        learner = self._learner
        step_count = learner.shape.steps_per_iteration
        is_last = iteration + 1 == learner.iteration_count
        if is_last or (iteration + 1) * step_count >= schedule.get_next_step(
            iteration * step_count
        ):
            index = min(iteration, iteration * step_count // schedule.every)  # evaluations so far
            first_seeds = {
                seed: compute_evaluation_seeds(seed, index, schedule.episodes).start
                for seed in set(self._seeds)
            }
            seeds = np.add.outer(
                [first_seeds[seed] for seed in self._seeds], range(schedule.episodes)
            )
            means = learner.evaluate(seeds).mean(axis=1)
            values = np.where(np.isfinite(means), means, -math.inf)
            learner.log_evaluation(run_mask & ~learner.diverged, values)

    def _get_metrics(self) -> dict[str, Any]:
        """Return what a user's own Tuner gets for its trial, which is a single run."""
        setting, diverged = self._run_batch.setting, bool(self._learner.diverged[0])
        logs = self._learner.get_logs()
        log = {name: logs[name][0] for name in self._columns}
        row = {
            name: int(column[-1]) if name in self._family.integer_columns else float(column[-1])
            for name, column in log.items()
        }
        if self._schedule:  # The CPU's worker also repeats the latest evaluation.
            evaluations = log[EVAL_RETURN][~np.isnan(log[EVAL_RETURN])]
            row[EVAL_RETURN] = float(evaluations[-1]) if len(evaluations) else math.nan
        run_scores = self._family.compute_run_scores(setting, log)
        scores = {"auc": run_scores.auc, "final": run_scores.final}
        if diverged:
            scores = dict.fromkeys(scores, setting.measure.worst_score)
        return row | scores | {"diverged": diverged}

    def _build_outcome(self) -> Outcome:
        """Return the complete or paused outcome, with the scores of the training return."""
        learner, run_batch = self._learner, self._run_batch
        row_counts = np.minimum(learner.row_counts, self._stop_iteration)
        logs = learner.get_logs()
        arrays = {
            name: (logs[name][:, : self._stop_iteration], row_counts) for name in self._columns
        }
        scores = _compute_scores(arrays["AverageReturn"][0])
        scores[:, learner.diverged & (learner.row_counts <= self._stop_iteration)] = -math.inf
        is_paused = self._stop_iteration < learner.iteration_count
        if not is_paused:
            if np.isnan(scores).any():
                steps = int(np.nanmax(logs["TimestepsSoFar"]))
                raise InputError(
                    f"no episode ended in {steps:,} steps of a run. Train for longer, or set ep_len"
                )
            vectors, normalizers = learner.get_policies()
            arrays["policy"] = vectors, np.full(learner.run_count, vectors.shape[1])
            is_normalized = [instance["normalize_observations"] for instance in self._instances]
            normalizers = normalizers.reshape(learner.run_count, -1)
            arrays["normalizer"] = normalizers, np.where(is_normalized, normalizers.shape[1], -1)
        auc, final = scores.reshape(2, len(run_batch.instances), len(run_batch.runs))
        return dataclasses.replace(create_batch_outcome(auc, final, arrays), is_paused=is_paused)


def _compute_scores(returns: np.ndarray) -> np.ndarray:
    """Return `compute_row_scores` as (2, runs), for (runs, rows) `returns` that start with NaN."""
    scores = np.full((2, len(returns)), math.nan)
    counts = np.count_nonzero(~np.isnan(returns), axis=1)
    for count in np.unique(counts[counts > 0]).tolist():
        values = np.ascontiguousarray(returns[counts == count, -count:])
        last_tenth = values[:, -math.ceil(count / 10) :]
        scores[:, counts == count] = values.mean(axis=1), last_tenth.mean(axis=1)
    return scores
