"""Tables and sentences for the comparison across tasks, and for parameter importance."""

import math
from typing import Any

import pandas as pd

from ray_experiments.analysis.formatting import (
    format_assignments,
    format_list,
    format_number,
    format_percent,
    format_with_stderr,
    get_symbol,
    pluralize,
)
from ray_experiments.analysis.report.explanations import OVERALL_WINNER
from ray_experiments.analysis.report.tables import Table
from ray_experiments.analysis.statistics import metrics
from ray_experiments.analysis.statistics.across_tasks import (
    AlgorithmMetrics,
    Interval,
    TaskComparison,
    describe_normalization,
)
from ray_experiments.analysis.statistics.inference import format_verdict
from ray_experiments.analysis.statistics.rankings import TaskGroup, group_tasks

MAX_IMPROVEMENT_COLUMNS = 6
MAX_RANKED_INSTANCES = 10
MAX_TASK_GROUPS = 4
TUNING_MEASURES = ("tuned_once", "tuned_per_task", "sensitivity")
TERMS = {
    "tuned once": "the mean score over tasks of the one instance that is best on them all",
    "tuned per task": "the mean score when each task gets its own best instance",
    "sensitivity": "the difference between those: what is lost by not tuning on each task",
    "dimensionality": "how many parameters must be tuned on each task to come within 5% of that",
    "tune per task": "those parameters. Their best values differ between tasks, whereas an "
    "important parameter may have one best value on all of them",
    "mean score": "the mean normalised score over the tasks, with one standard error over seeds",
    "difference": "its score minus the first row's, seed by seed. The verdict is from a paired t "
    "test at the 5% level, with Holm's correction for every pair of instances",
    "against the first": "a t test of the mean normalised scores at the 5% level, paired where "
    "the seeds are the same, with Holm's correction",
    "IQM": "the interquartile mean: the mean of the middle half of the runs on all tasks",
    "[a, b]": "a 95% interval, from resampling the runs within each task",
}


def build_across_task_tables(comparison: TaskComparison) -> list[Table]:
    """Tabulate the overall winners, the ranking of instances, and what tuning per task gains."""
    tables = []
    for group in _select_groups(comparison):
        scope = "" if _covers_all_tasks(comparison, group) else f" on {format_list(group.tasks, 3)}"
        if comparison.has_selection or not _is_sole_algorithm(comparison, group):
            tables.append(_build_winners_table(comparison, group, scope))
        if comparison.has_selection and len(ranking := group.rank_instances(group.algorithms)) > 1:
            tables.append(_build_ranking_table(comparison, ranking, scope))
    if comparison.has_selection and not (comparison.raced and comparison.searched):
        tables.append(_build_tuning_table(comparison))
    return tables


def describe_across_tasks(comparison: TaskComparison) -> list[str]:
    """Return the headline, its score, further findings, and notes on what the tables omit."""
    sentences: list[str] = []
    for group in _select_groups(comparison):
        findings = _describe_group(comparison, group)
        sentences += [" ".join(findings)] if sentences else findings
    headline = "No instance is stable on every task, so the study has no overall winner."
    if comparison.with_winner:
        headline = "No algorithm has a winner on several tasks, so the study has no overall winner."
    return [
        *(sentences or [headline]),
        *_describe_parameters_to_tune(comparison),
        *_describe_omissions(comparison),
    ]


def _select_groups(comparison: TaskComparison) -> list[TaskGroup]:
    """Select the sets of tasks to rank on. One task of several has its own results."""
    groups = group_tasks(comparison)
    return [
        group for group in groups if len(group.tasks) > 1 or _covers_all_tasks(comparison, group)
    ][:MAX_TASK_GROUPS]


def _covers_all_tasks(comparison: TaskComparison, group: TaskGroup) -> bool:
    return len(group.tasks) == len(comparison.tasks) - len(comparison.excluded_tasks)


def _is_sole_algorithm(comparison: TaskComparison, group: TaskGroup) -> bool:
    """Return whether only one of the study's several algorithms is run on all of `group`."""
    return len(group.algorithms) == 1 < len(comparison.leaderboard)


def _describe_parameters_to_tune(comparison: TaskComparison) -> list[str]:
    """Name the parameters whose tuning on each task pays, for the algorithms that have any."""
    algorithms_by_names: dict[str, list[str]] = {}
    for algorithm in comparison.with_winner:
        if names := _list_parameters_to_tune(algorithm):
            algorithms_by_names.setdefault(format_list(map(get_symbol, names)), []).append(
                algorithm.name
            )
    advice = [
        f"{names} for {format_list(algorithms)}"
        for names, algorithms in algorithms_by_names.items()
    ]
    return (
        [f"To come within 5% of the best on each task, tune {'; '.join(advice)}."] if advice else []
    )


def _list_parameters_to_tune(algorithm: AlgorithmMetrics) -> list[str]:
    count = algorithm.dimensionality
    return algorithm.get_tuned_parameters(count) if count else []


def _describe_omissions(comparison: TaskComparison) -> list[str]:
    """Describe what the tables omit, and why."""
    sentences = []
    if comparison.excluded_tasks and len(comparison.excluded_tasks) < len(comparison.tasks):
        sentences.append(
            f"No instance is stable on {format_list(comparison.excluded_tasks)}, so the scores "
            "across tasks leave that out."
        )
    for algorithm in comparison.leaderboard:
        if absent := [comparison.tasks[index] for index in algorithm.runs.absent_tasks]:
            sentences.append(
                f"{algorithm.name} is not run on {format_list(absent, 3)}, so its scores across "
                "tasks leave that out."
            )
    without_winner = [
        algorithm.name for algorithm in comparison.leaderboard if algorithm.winner is None
    ]
    if without_winner and comparison.with_winner:
        sentences.append(f"No instance of {format_list(without_winner)} is stable on every task.")
    if comparison.raced and comparison.searched:  # It has no table of tuning measures.
        return sentences
    if comparison.raced:
        sentences.append(
            "Tuning per task, sensitivity and dimensionality are left out, because in a race most "
            "instances get too few runs to be compared."
        )
    elif any(algorithm.dimensionality is None for algorithm in comparison.with_winner):
        sentences.append("Dimensionality is given only for a full grid.")
    return sentences


def build_importance_table(shares: pd.DataFrame) -> Table:
    """Tabulate `shares`, whose columns are `algorithm`, `parameter` and `importance`."""
    rows = []
    for algorithm, group in shares.groupby("algorithm", sort=False):
        cells = zip(group["parameter"], group["importance"], strict=True)
        rows.append(
            {"algorithm": str(algorithm)} | {get_symbol(n): format_percent(s) for n, s in cells}
        )
    meaning = (
        "the share of the variation in instances' ranks that a parameter explains by itself, "
        "over the values that were tried"
    )
    records = [dict(zip(shares, values, strict=True)) for values in shares.to_numpy()]
    return Table("The importance of each parameter", rows, {"importance": meaning}, records)


def _describe_group(comparison: TaskComparison, group: TaskGroup) -> list[str]:
    """Return a sentence that names the group's first winner, and one about its score."""
    best, *others = group.winners
    if not comparison.has_selection and _is_sole_algorithm(comparison, group):
        tasks = format_list(group.tasks, 3)
        return [f"Only {best.algorithm.name} is run on all of {tasks}, so it has no rank."]
    tied = [other for other in others if other.verdict == "tie"]
    tied_names = [_format_winner(other.algorithm) for other in tied]
    if tie_count := sum(winner.algorithm.tie_count for winner in (best, *tied)):
        tied_names.append(pluralize(tie_count, "other instance"))
    unclear, untested = (
        [o.algorithm.name for o in others if o.verdict == verdict and o.iqm > -math.inf]
        for verdict in ("no clear difference", "no test")
    )
    better = [other.algorithm.name for other in others if other.verdict == "clearly better"]
    ranking = group.rank_instances([best.algorithm])
    rivals = ranking[~ranking["clear"] & ~ranking["tied"]]
    if len(rivals) and group.task_indices == best.algorithm.task_indices:
        names = unclear if rivals["p"].notna().any() else untested
        names.append(f"{pluralize(len(rivals), 'other instance')} of {best.algorithm.name}")

    outcome = "ranks first" if unclear or untested or better else "did best"
    if len(group.winners) < len(group.algorithms) and not _covers_all_tasks(comparison, group):
        outcome = "ranks first of the algorithms with an overall winner"  # Others may be better.
    if tied_names:
        outcome = f"ties for first place with {format_list(tied_names)}"
    elif unclear:
        outcome += f", with no clear difference from {format_list(unclear, 4)}"
    tasks = pluralize(len(group.tasks), "task")
    if not _covers_all_tasks(comparison, group):
        tasks = format_list(group.tasks, 3)
    scope = f"With one setting for {tasks}" if comparison.has_selection else f"Across {tasks}"
    statement = f"{scope}, {_format_winner(best.algorithm)} {outcome}."
    if _is_sole_algorithm(comparison, group):
        statement += (
            f" No other algorithm is run on {'all of them' if len(group.tasks) > 1 else 'it'}."
        )
    runs = "fresh runs" if best.algorithm.was_rerun else "the sweep's runs"
    score = _format_with_interval(best.iqm, best.interval)
    basis = f" on {runs}" if comparison.has_selection else ""
    details = f"The IQM of its normalised scores{basis} is {score}."
    if untested:
        details += f" Too few runs leave no test against {format_list(untested, 4)}."
    if tied_names and unclear:
        details += f" There is no clear difference from {format_list(unclear, 4)}."
    if better:
        details += f" But by the mean, it is clearly worse than {format_list(better, 4)}."
    return [statement, details]


def _format_winner(algorithm: AlgorithmMetrics) -> str:
    values = format_assignments(algorithm.winner_values)
    return f"{algorithm.name} ({values})" if values else algorithm.name


def _build_ranking_table(comparison: TaskComparison, ranking: pd.DataFrame, scope: str) -> Table:
    """Tabulate the top of `ranking`, and the best instance of each algorithm below that."""
    is_listed = (ranking.index < MAX_RANKED_INSTANCES) | ~ranking["algorithm"].duplicated()
    has_verdicts = ranking["p"].notna().any() or ranking["tied"][1:].any()
    rows, records = [], []
    for index, row in zip(
        ranking.index[is_listed], ranking[is_listed].to_dict("records"), strict=True
    ):
        name, values = row["algorithm"].name, row["algorithm"].get_values(row["instance"])
        cells = {"rank": str(index + 1), "algorithm": name}
        cells["mean score"] = format_with_stderr(row["score"], row["stderr"])
        cells["instance"] = format_assignments(values) or "the only one"
        record = {"overall_rank": index + 1, "algorithm": name, **values}
        record |= {"normalized_score": row["score"], "normalized_score_stderr": row["stderr"]}
        if index > 0:
            cells["difference"] = format_with_stderr(row["difference"], row["difference_stderr"])
            cells["verdict"] = format_verdict(row["tied"], row["p"], is_worse=True)
            record |= {column: row[column] for column in ("difference", "difference_stderr")}
            record |= {"corrected_p": row["p"], "verdict": cells["verdict"]}
            if not has_verdicts:
                del cells["difference"], cells["verdict"]
        rows.append(cells)
        records.append(record)
    caption = (
        f"The ranking of {len(ranking):,} instances{scope or ' across tasks'}, on the sweep's runs"
    )
    return Table(caption, rows, _get_terms(comparison, rows), records)


def _build_tuning_table(comparison: TaskComparison) -> Table:
    rows, records = [], []
    has_absent = any(algorithm.runs.absent_tasks for algorithm in comparison.leaderboard)
    for algorithm in comparison.leaderboard:
        instance = (
            "none" if algorithm.winner is None else format_assignments(algorithm.winner_values)
        )
        if algorithm.tie_count:
            instance += f" (ties with {algorithm.tie_count:,} more)"
        cells = {"algorithm": algorithm.name, "best instance": instance or "the only one"}
        record: dict[str, Any] = {"algorithm": algorithm.name, **algorithm.winner_values}
        if has_absent:
            record["task_count"] = len(algorithm.task_indices)
            cells["tasks"] = f"{record['task_count']} of {len(comparison.tasks)}"
        for name in TUNING_MEASURES[:1] if comparison.raced else TUNING_MEASURES:
            value, interval = getattr(algorithm, name), algorithm.intervals[name]
            cells[name.replace("_", " ")] = _format_with_interval(value, interval)
            record |= build_interval_fields(name, value, interval)
        if algorithm.dimensionality is not None:
            names = _list_parameters_to_tune(algorithm)
            cells["dimensionality"] = str(algorithm.dimensionality)
            cells["tune per task"] = ", ".join(map(get_symbol, names)) or "nothing"
            record |= {"dimensionality": algorithm.dimensionality, "tune_per_task": " ".join(names)}
        rows.append(cells)
        records.append(record)
    caption = "One instance for all tasks, in normalised scores on the sweep's runs"
    return Table(caption, rows, _get_terms(comparison, rows), records)


def _build_winners_table(comparison: TaskComparison, group: TaskGroup, scope: str) -> Table:
    rows, records = [], []
    for winner in group.winners:
        algorithm, run_count = winner.algorithm, winner.scores.shape[1]
        cells = {
            "algorithm": algorithm.name,
            "IQM": _format_with_interval(winner.iqm, winner.interval),
        }
        if comparison.has_selection:
            cells["instance"] = format_assignments(algorithm.winner_values) or "the only one"
            cells["runs on each task"] = (
                f"{run_count} {'fresh' if algorithm.was_rerun else 'of the sweep'}"
            )
        record = {"algorithm": algorithm.name, **algorithm.winner_values}
        record |= {"fresh": algorithm.was_rerun, "runs": run_count}
        record |= build_interval_fields("iqm", winner.iqm, winner.interval)
        if len(group.winners) > 1:
            cells["against the first"] = record["verdict"] = winner.verdict
            for other in group.winners[:MAX_IMPROVEMENT_COLUMNS]:
                share = metrics.compute_probability_of_improvement(winner.scores, other.scores)
                cells[f"beats {other.algorithm.name}"] = (
                    "" if other is winner else format_percent(share)
                )
                record[f"beats_{other.algorithm.name}"] = None if other is winner else share
        rows.append(cells)
        records.append(record)
    caption, terms = f"Results{scope or ' across tasks'}", _get_terms(comparison, rows)
    if comparison.has_selection:
        caption = f"Each algorithm's overall winner{scope}"
        terms = {"overall winner": OVERALL_WINNER} | terms
    if len(rows) > 1:
        terms["beats"] = (
            "the chance that one of its runs beats one of the other's, on a random task"
        )
    return Table(f"{caption}, in normalised scores", rows, terms, records)


def build_interval_fields(
    name: str, value: float | None, interval: Interval
) -> dict[str, float | None]:
    """Build the columns `name`, `name_low` and `name_high`."""
    low, high = interval or (None, None)
    return {name: value, f"{name}_low": low, f"{name}_high": high}


def _get_terms(comparison: TaskComparison, rows: list[dict[str, str]]) -> dict[str, str]:
    normalization = describe_normalization(comparison)
    terms = {"normalised": f"higher is better. {normalization}"}
    terms |= {term: text for term, text in TERMS.items() if any(term in row for row in rows)}
    if any(cell.endswith("]") for row in rows for cell in row.values()):
        terms["[a, b]"] = TERMS["[a, b]"]
    return terms


def _format_with_interval(value: float | None, interval: Interval) -> str:
    if value is None:
        return "none"
    if not math.isfinite(value):
        return "undefined (runs failed or diverged)"
    if interval is None:
        return _format_score(value)
    return f"{_format_score(value)} [{_format_score(interval[0])}, {_format_score(interval[1])}]"


def _format_score(value: float) -> str:
    """Format a score near 1 to three decimals, and an unnormalized one to four digits."""
    return f"{value:z.3f}" if abs(value) < 10 else format_number(value)
