"""The logs of runs that were paused at a step, in one set of parts for each stop step."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ray_experiments.storage.parts import FinishedBatch, Parts, ScoreIndex


class PausedRuns:
    """The subdirectory paused/. A run stays in it after it has been promoted.

    Attributes:
        parts: By stop step. A row's `auc` is infinite if the run diverged, and otherwise 0.
    """

    def __init__(self, results_directory: Path) -> None:
        self._directory = results_directory / "paused"
        self.parts: dict[int, Parts] = {}
        self._indexes: dict[int, ScoreIndex] = {}
        self.refresh()

    def refresh(self) -> None:
        for path in self._directory.glob("*"):
            if path.name.isdecimal():
                self.get_parts(int(path.name)).refresh()

    def get_parts(self, stop_step: int) -> Parts:
        if stop_step not in self.parts:
            self.parts[stop_step] = Parts(self._directory / str(stop_step))
        return self.parts[stop_step]

    def add(self, finished: Sequence[FinishedBatch]) -> None:
        by_stop_step: dict[int, list[FinishedBatch]] = {}
        for batch in finished:
            assert batch.run_batch.stop_step is not None
            auc = np.where(np.isinf(batch.outcome.auc), batch.outcome.auc, 0.0)
            outcome = dataclasses.replace(batch.outcome, auc=auc, final=auc, own_horizon=None)
            batches = by_stop_step.setdefault(batch.run_batch.stop_step, [])
            batches.append(batch._replace(outcome=outcome))
        for stop_step, batches in by_stop_step.items():
            self.get_parts(stop_step).add(batches)

    def get_auc(self, keys: Sequence[int], run_count: int, stop_step: int) -> np.ndarray:
        """Return `auc` as (instances, runs), with NaN for a run not paused at `stop_step`."""
        table = self.get_parts(stop_step).get_score_table()
        if stop_step not in self._indexes or self._indexes[stop_step].table is not table:
            self._indexes[stop_step] = ScoreIndex(table, ["auc"])
        return self._indexes[stop_step].get_scores(keys, run_count, fresh=False)[0]
