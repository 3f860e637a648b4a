"""The paired differences between an ablation's base instance and each of its changes."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from ray_experiments.analysis.formatting import format_assignments
from ray_experiments.analysis.statistics import inference
from ray_experiments.analysis.statistics.summary import BASE_LABEL
from ray_experiments.core.masking import mask_value
from ray_experiments.core.plan import Plan, Sweep
from ray_experiments.core.stored import StoredStudy

COLUMNS = (
    *("task", "algorithm", "change", "runs", "score", "base_score"),
    *("difference", "difference_low", "difference_high", "p"),
)


def build_ablation_table(study: StoredStudy) -> pd.DataFrame:
    """Return a row for each changed instance, indexed by its key. Other studies have no rows.

    Each row uses the seeds on which both instances have a score. `p` is that of a paired t test,
    with Holm's correction for the changes to one algorithm on one task.
    """
    plan, rows, keys = study.plan, [], []
    changes = label_ablation_instances(study)
    for sweep in _list_ablation_sweeps(plan):
        _, *variants = instances = sweep.list_instances()
        base_scores, *scores = plan.select_ranking_scores(
            study.scores([instance.key for instance in instances])
        )
        comparisons = [_compare_scores(own_scores, base_scores) for own_scores in scores]
        p_values = inference.apply_holm_correction(np.array([row["p"] for row in comparisons]))
        for variant, comparison, p in zip(variants, comparisons, p_values, strict=True):
            labels = {"task": sweep.setting.task, "algorithm": sweep.setting.algorithm}
            if comparison["runs"]:
                rows.append(labels | {"change": changes[variant.key]} | comparison | {"p": p})
                keys.append(variant.key)
    return pd.DataFrame(rows, pd.Index(keys, "int64", name="instance"), list(COLUMNS))


def label_ablation_instances(study: StoredStudy) -> dict[int, str]:
    """Map each instance's key to its change, or to BASE_LABEL. Other studies have no entries."""
    labels = {}
    for sweep in _list_ablation_sweeps(study.plan):
        base, *variants = sweep.list_instances()
        labels[base.key] = BASE_LABEL
        for variant in variants:
            labels[variant.key] = _describe_change(base.parameters, variant.active_parameters)
    return labels


def _list_ablation_sweeps(plan: Plan) -> list[Sweep]:
    """Return an ablation's sweeps, except selections of instances, which may lack the base."""
    return [sweep for sweep in plan.sweeps if plan.is_ablation and sweep.points is None]


@np.errstate(invalid="ignore")
def _compare_scores(scores: np.ndarray, base_scores: np.ndarray) -> dict[str, Any]:
    is_paired = ~np.isnan(scores) & ~np.isnan(base_scores)
    scores, base_scores = scores[is_paired], base_scores[is_paired]
    if not len(scores):
        return {"runs": 0, "p": math.nan}
    differences = scores - base_scores
    interval = inference.compute_interval(differences)
    return {
        "runs": len(scores),
        "score": scores.mean(),
        "base_score": base_scores.mean(),
        "difference": differences.mean(),
        "difference_low": interval.low if interval else math.nan,
        "difference_high": interval.high if interval else math.nan,
        "p": float(inference.run_paired_test(scores, base_scores).p),
    }


def _describe_change(base: Mapping[str, Any], variant: Mapping[str, Any]) -> str:
    changed = {name: value for name, value in variant.items() if (name, value) not in base.items()}
    return format_assignments(mask_value(changed))
