"""A family chooses how many logged runs share a run batch, which changes no result."""

import dataclasses

import numpy as np
import pandas as pd

from ray_experiments.core.work import Worker, WorkerUpdate
from ray_experiments.families.logged_runs import (
    BatchShape,
    combine_run_outcomes,
    create_run_outcome,
)

STUDY = {"hill": 2, "runs": 5, "algorithms": {"Climber": {"rate": [0.1, 0.2, 0.3]}}}


def compute_run(instance, run, fresh):
    """Return an outcome whose log's length and columns depend on the run."""
    heights = instance.parameters["rate"] * np.arange(run + 2) + fresh
    log = {"step": np.arange(1, run + 3), "height": heights}
    if run % 2:
        log["loss"] = np.where(heights > 0.25, -heights, np.nan)
    return create_run_outcome(heights.mean(), heights[-1], log)


@dataclasses.dataclass
class BatchWorker(Worker):
    run_counts: list

    def start_batch(self, run_batch, context):
        self.run_batch = run_batch

    def advance_batch(self):
        batch = self.run_batch
        self.run_counts.append(batch.run_count)
        outcomes = [
            [compute_run(instance, run, batch.fresh) for run in batch.runs]
            for instance in batch.instances
        ]
        outcome = combine_run_outcomes(outcomes) if batch.run_count > 1 else outcomes[0][0]
        return WorkerUpdate(outcome=outcome)


def test_runs_that_share_a_batch_are_read_back_separately(
    toy_family, stored, monkeypatch, tmp_path
):
    family_class, run_counts = toy_family.ToyFamily, []
    monkeypatch.setattr(family_class, "create_worker", lambda _: BatchWorker(run_counts))
    expected = stored(STUDY, tmp_path / "single")
    assert run_counts == [1] * 20
    run_counts.clear()

    monkeypatch.setattr(family_class, "get_max_batch_shape", lambda *_: BatchShape(2, 4))
    actual = stored(STUDY, tmp_path / "batched")
    assert sorted(run_counts) == [1, 1, 2, 4, 4, 8]  # including the winner's five reruns
    pd.testing.assert_frame_equal(actual.runs, expected.runs, check_exact=True)
    for fresh in (False, True):
        curves = [results.curves(fresh=fresh) for results in (actual, expected)]
        assert curves[0]["loss"].notna().any()
        pd.testing.assert_frame_equal(*curves, check_exact=True)
