"""Builds the outcome of a vectorized function's batch from its groups of scored runs."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from ray_experiments.core.work import Outcome, RunBatch
from ray_experiments.families.logged_runs import create_batch_outcome
from ray_experiments.families.user_code.scoring import MetricScores, ScoredRun
from ray_experiments.families.user_code.stored_scores import build_run_arrays


def create_vectorized_outcome(
    run_batch: RunBatch, groups: Sequence[tuple[np.ndarray, ScoredRun]]
) -> Outcome:
    """Return for each run what `create_scored_outcome` would. `groups` is as in `RunFinished`."""
    setting, run_count = run_batch.setting, run_batch.run_count
    parameters = run_batch.instances[0].parameters
    table = np.empty((run_count, len(MetricScores._fields)))
    group_arrays = []
    for indices, scored in groups:
        arrays, table[indices] = build_run_arrays(setting, parameters, scored)
        group_arrays.append(arrays)

    stacked = {}
    for name in group_arrays[0]:
        width = max(arrays[name].shape[-1] for arrays in group_arrays)
        values, lengths = stacked[name] = np.zeros((run_count, width)), np.empty(run_count, int)
        for (indices, _), arrays in zip(groups, group_arrays, strict=True):
            lengths[indices] = length = arrays[name].shape[-1]
            values[indices, :length] = arrays[name]

    scores = MetricScores(*table.T.reshape(-1, len(run_batch.instances), len(run_batch.runs)))
    is_finite = np.isfinite(scores.auc) & np.isfinite(scores.final)
    auc, final = np.where(is_finite, [scores.auc, scores.final], setting.measure.worst_score)
    has_horizon = is_finite & ~np.isnan(scores.end_share)
    own_scores = [scores.own_auc, scores.own_final, scores.end_share]
    return dataclasses.replace(
        create_batch_outcome(auc, final, stacked),
        metric=setting.measure.name,
        own_horizon=np.where(has_horizon, own_scores, np.nan) if has_horizon.any() else None,
    )
