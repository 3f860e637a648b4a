"""Compute run batches of TD instances, for the store or for recomputation."""

import functools
from collections.abc import Sequence

import numpy as np
from threadpoolctl import ThreadpoolController

from ray_experiments.algos.td.driver import TrainingResult, train_instances
from ray_experiments.algos.td.problem import Problem, get_snapshot_indices
from ray_experiments.core.setting import Arrays, Setting
from ray_experiments.core.work import Outcome, RunBatch, Worker, WorkerContext, WorkerUpdate
from ray_experiments.families.td.setting import get_step_count, load_problem, load_program


class TDWorker(Worker):
    """Computes a whole run batch in one call of `advance_batch`.

    It caches its last `Problem`, and with it the trajectories laid out for the kernel.
    """

    def __init__(self) -> None:
        self._conditions: dict[str, object] | None = None
        self._problem: Problem

    def start_batch(self, run_batch: RunBatch, context: WorkerContext) -> None:
        self._run_batch, self._context = run_batch, context

    def advance_batch(self) -> WorkerUpdate:
        """Compute the whole run batch. Winners' reruns also store their weights."""
        run_batch, context = self._run_batch, self._context
        steps = get_step_count(run_batch.setting)
        weights_at = get_snapshot_indices(steps) if run_batch.fresh else []
        result = self.train_batch(
            run_batch, context.data, weights_at=weights_at, threads=context.thread_count
        )
        arrays = {"mean": result.mean, "spread": result.spread}
        if run_batch.fresh:
            arrays["weights"] = result.weights[:, :, -1]  # at the end of every run
            arrays["snapshots"] = result.weights[:, 0]  # through the first run
        outcome = Outcome(result.auc, result.final, arrays)
        return WorkerUpdate(progress=1, metrics=_compute_metrics(outcome), outcome=outcome)

    def train_batch(
        self,
        run_batch: RunBatch,
        data: Arrays,
        stride: int | None = None,
        weights_at: Sequence[int] = (),
        threads: int = 1,
    ) -> TrainingResult:
        """Call `train_instances` on `run_batch`. `data` holds the arrays that its setting names."""
        parameters = {
            name: np.array([instance.parameters[name] for instance in run_batch.instances])
            for name in run_batch.instances[0].parameters
        }
        # Solved arrays must not depend on the BLAS thread count.
        with _get_thread_controller().limit(limits=1):
            return train_instances(
                load_program(run_batch.setting),
                self._get_problem(run_batch.setting, data),
                parameters,
                run_batch.runs,
                fresh=run_batch.fresh,
                stride=stride,
                weights_at=weights_at,
                threads=threads,
            )

    def _get_problem(self, setting: Setting, data: Arrays) -> Problem:
        if setting.conditions != self._conditions:
            self._problem = load_problem(setting, data)
            self._conditions = setting.conditions
        return self._problem


@functools.cache
def _get_thread_controller() -> ThreadpoolController:
    return ThreadpoolController()


def _compute_metrics(outcome: Outcome) -> dict[str, float]:
    """Return the metrics for a plain Tuner, whose run batches have one instance."""
    if len(outcome.auc) > 1:
        return {}
    from ray_experiments.analysis.statistics.scores import (
        compute_score_columns,
    )  # It imports pandas.

    return {
        name: column.item()
        for name, column in compute_score_columns(outcome.auc, outcome.final).items()
    }
