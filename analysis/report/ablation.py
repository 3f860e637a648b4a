"""The table and the findings of an ablation: each change's paired difference from the base."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from ray_experiments.analysis.formatting import format_bounds, format_list, format_number, pluralize
from ray_experiments.analysis.report import explanations
from ray_experiments.analysis.report.tables import Table
from ray_experiments.analysis.statistics.inference import CONFIDENCE_LEVEL
from ray_experiments.analysis.statistics.summary import BASE_LABEL, Summary

BETTER, WORSE, UNCLEAR, UNTESTED = "better", "worse", "no clear difference", "cannot be tested"
NOT_FINITE = "diverged or failed"
MAX_HEADLINE_CLAUSES = 4
TERMS = {
    "difference": "the mean of the changed instance's score minus the base's, on the same seeds",
    "95% interval": "of that difference, without correction",
    "effect": "by a paired t test at the 5% level, with Holm's correction for the changes to one "
    "algorithm on one task",
}


def tabulate_ablation(differences: pd.DataFrame, summaries: Sequence[Summary]) -> Table:
    """Format the rows of `results.ablation`, each algorithm's after a row for its base."""
    score, rows = summaries[0].score, []
    has_equal_runs = differences["runs"].nunique() == 1
    for (task, algorithm), group in differences.groupby(["task", "algorithm"], sort=False):
        labels = {"task": str(task)} if len(summaries) > 1 else {}
        labels["algorithm"] = str(algorithm)
        base_score = group["base_score"].iloc[group["runs"].argmax()]
        base_text, *texts = _format_scores([base_score, *group["score"]])
        rows.append(labels | {"change": BASE_LABEL, score: base_text})
        for row, text in zip(group.to_dict("records"), texts, strict=True):
            cells = labels | {"change": row["change"], score: text}
            cells |= _format_difference(row)
            cells["effect"] = _classify_effect(row, summaries[0].higher_is_better)
            rows.append(cells if has_equal_runs else cells | {"runs": str(row["runs"])})
    meanings = dict.fromkeys(explanations.describe_score(summary, score) for summary in summaries)
    meaning = ", or ".join(meanings)
    if has_equal_runs:
        meaning += f". It is averaged over {pluralize(differences['runs'].iloc[0], 'run')}"
    table = Table("The effect of each change", rows, records=differences.to_dict("records"))
    terms = {term: text for term, text in TERMS.items() if term in table.headings}
    return replace(table, terms={score: meaning} | terms, label_count=table.headings.index(score))


def describe_ablation(differences: pd.DataFrame, higher_is_better: bool) -> list[str]:
    """Return a headline with the clear effects in `results.ablation`, and then the other cases."""
    if differences.empty:
        return []
    effects = [_classify_effect(row, higher_is_better) for row in differences.to_dict("records")]
    table = differences.assign(effect=effects)
    clauses = []
    for effect in (WORSE, BETTER):
        for (algorithm, scope), changes in _group_changes(table, effect).items():
            clauses.append(f"{algorithm} does {effect} with {_join_changes(changes)}{scope}")
    if len(clauses) > MAX_HEADLINE_CLAUSES:
        clauses[MAX_HEADLINE_CLAUSES:] = ["The table has further clear effects"]
    headline = ". ".join(clauses) or "No change has a clear effect"
    if set(effects) == {UNTESTED}:
        headline = "No change can be tested"
    sentences = [f"{headline}."]
    if UNCLEAR in effects:
        sentences.append(
            f"There is no clear difference in {effects.count(UNCLEAR):,} of "
            f"{pluralize(len(effects), 'comparison')}. That does not mean equal: more runs may "
            "show one."
        )
    if UNTESTED in effects:
        sentences.append(
            "Too few runs, or a diverged or failed one, leave no test for "
            f"{effects.count(UNTESTED):,} of {pluralize(len(effects), 'comparison')}."
        )
    return sentences


def _group_changes(table: pd.DataFrame, effect: str) -> dict[tuple[str, str], list[str]]:
    """Map each algorithm and phrase of tasks to the changes that have `effect` on those tasks."""
    groups: dict[tuple[str, str], list[str]] = {}
    task_count = table["task"].nunique()
    matching = table[table["effect"] == effect]
    for (algorithm, change), rows in matching.groupby(["algorithm", "change"], sort=False):
        scope = f" on {format_list(rows['task'], 3)}"
        if len(rows) == task_count:
            scope = " on every task" if task_count > 1 else ""
        groups.setdefault((str(algorithm), scope), []).append(str(change))
    return groups


def _join_changes(changes: list[str]) -> str:
    return changes[0] if len(changes) == 1 else f"each of {format_list(changes, 4)}"


def _format_scores(scores: list[float]) -> list[str]:
    """Format `scores` with equal decimals, which give the first finite one four digits."""
    magnitude = next((abs(score) for score in scores if math.isfinite(score)), 0)
    texts = zip(scores, format_bounds(scores, magnitude / 100), strict=True)
    return [text if math.isfinite(score) else NOT_FINITE for score, text in texts]


def _format_difference(row: Mapping[Any, Any]) -> dict[str, str]:
    """Format the difference and its interval, if they exist, with equal decimals."""
    difference, low, high = row["difference"], row["difference_low"], row["difference_high"]
    if math.isnan(low):
        return {"difference": format_number(difference) if math.isfinite(difference) else ""}
    texts = format_bounds([difference, low, high], (high - low) / 2)
    return {"difference": texts[0], "95% interval": f"[{texts[1]}, {texts[2]}]"}


def _classify_effect(row: Mapping[Any, Any], higher_is_better: bool) -> str:
    if math.isnan(row["p"]):
        return UNTESTED
    if row["p"] >= 1 - CONFIDENCE_LEVEL:
        return UNCLEAR
    return BETTER if (row["difference"] > 0) == higher_is_better else WORSE
