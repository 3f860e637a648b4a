"""Tables of formatted cells, which the terminal, the page, LaTeX and notebooks render."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

import numpy as np
import pandas as pd

from ray_experiments.analysis.formatting import (
    format_instance_score,
    format_list,
    format_percent,
    format_value,
    format_with_stderr,
    get_symbol,
    pluralize,
)
from ray_experiments.analysis.report import explanations
from ray_experiments.analysis.statistics.inference import compute_interval
from ray_experiments.analysis.statistics.scores import compute_mean_and_stderr
from ray_experiments.analysis.statistics.summary import (
    BASE_LABEL,
    Candidates,
    Row,
    Summary,
    find_joint_winners,
)

MAX_INSTANCES = 12  # in an overview table
MAX_TASKS = 4  # With more, a terminal or a notebook gives each task one row.


def format_mean_score(scores: np.ndarray) -> str:
    """Format the mean of `scores`, of shape (runs,), with its standard error."""
    mean, stderr = compute_mean_and_stderr(scores)
    return format_with_stderr(float(mean), float(stderr))


@dataclass(frozen=True)
class Table:
    """A table whose cells are already text.

    Attributes:
        caption: What it shows, without a full stop.
        rows: Each row's cells by their headings. A cell that a row lacks is empty.
        terms: What the headings and symbols mean, by name.
        records: The same data for CSV, with one exact value in each field. Default: `rows`.
        emphasized: The row index and the heading of each cell that is set in bold.
        label_count: How many leading columns name a row. LaTeX aligns those on the left.
    """

    caption: str
    rows: Sequence[Mapping[str, str]]
    terms: Mapping[str, str] = field(default_factory=dict)
    records: Sequence[Mapping[str, Any]] = ()
    emphasized: Collection[tuple[int, str]] = ()
    label_count: int = 1

    @property
    def headings(self) -> list[str]:
        return list(dict.fromkeys(heading for row in self.rows for heading in row))

    @property
    def cells(self) -> list[list[str]]:
        headings = self.headings
        return [[row.get(heading, "") for heading in headings] for row in self.rows]


def build_candidate_records(summary: Summary, candidates: Candidates) -> list[dict[str, Any]]:
    """Build a CSV record for each candidate, with the column names of `rlsweep export`."""
    records, score = [], summary.score
    for index, row in enumerate(candidates.rows.to_dict("records")):
        scores = candidates.scores[index][~np.isnan(candidates.scores[index])]
        mean, stderr = map(float, compute_mean_and_stderr(scores))
        low, high, _ = compute_interval(scores) or (None, None, "")
        records.append(
            {"algorithm": row["algorithm"], "task": summary.task}
            | {name: row[name] for name in summary.parameters}
            | {"fresh": bool(candidates.fresh[index]), "runs": len(scores), score: mean}
            | {f"{score}_stderr": stderr, f"{score}_low": low, f"{score}_high": high}
        )
    return records


def build_overview_tables(summary: Summary) -> list[Table]:
    """Build a short overview: each algorithm's best instance, the top instances, or both."""
    if summary.instances.empty:
        return []
    several_algorithms = len(summary.algorithms) > 1
    had_choice = len(summary.all_instances) > len(summary.algorithms)
    tables = []
    if summary.leaderboard.fresh.any() or (several_algorithms and had_choice):
        tables.append(_build_best_table(summary))
    has_few_instances = len(summary.instances) <= MAX_INSTANCES
    if not tables or (had_choice and (has_few_instances or not several_algorithms)):
        tables.append(_build_instance_table(summary))
    return tables


def _build_best_table(summary: Summary) -> Table:
    """Tabulate each algorithm's best instance. An algorithm without one keeps its row."""
    leaderboard, rows = summary.leaderboard, []
    for row, scores in zip(leaderboard.rows.to_dict("records"), leaderboard.scores, strict=True):
        cells = {"algorithm": row["algorithm"]}
        tie_suffix = explanations.format_tie_suffix(summary, row["algorithm"])
        cells["best instance"] = summary.format_label(row) + tie_suffix
        cells[format_score_heading(summary, leaderboard)] = format_winner_score(row, scores)
        if leaderboard.fresh.any():
            cells[f"{summary.score} in the sweep"] = format_instance_score(row, summary.score)
        rows.append(cells | format_run_count_cell(summary, scores))
    rows += [
        {"algorithm": name, "best instance": reason}
        for name, reason in find_algorithms_without_winner(summary).items()
    ]
    table = Table("Each algorithm's best instance", rows, get_candidate_terms(summary, leaderboard))
    return add_unstable_column(table, summary)


def add_unstable_column(table: Table, summary: Summary) -> Table:
    """Add each algorithm's unstable share to `table`, unless every instance is stable."""
    if not summary.instances["unstable"].any():
        return table
    shares = summary.unstable_shares
    rows = [{**row, "unstable": format_percent(shares[row["algorithm"]])} for row in table.rows]
    meaning = f"the share of instances {explanations.describe_instability(summary)}"
    records = [
        {**record, "unstable_share": shares[record["algorithm"]]} for record in table.records
    ]
    return replace(table, rows=rows, terms={**table.terms, "unstable": meaning}, records=records)


def _build_instance_table(summary: Summary) -> Table:
    """Tabulate the top instances on the sweep's runs, with the ineligible ones last."""
    instances = summary.instances
    terms = {"instance": explanations.INSTANCE}
    top = summary.ordered.head(MAX_INSTANCES)
    terms |= _get_label_terms(summary, top)
    terms |= {score: explanations.describe_score(summary, score) for score in ("auc", "final")}
    if instances["runs"].max() > 1:
        terms["±"] = explanations.STANDARD_ERROR
    shares = explanations.get_goal_terms(summary)
    if instances["diverged"].any():
        shares["diverged"] = "the share of runs whose score was not a finite number"
    if instances["unstable"].any():
        terms["unstable"] = f"an instance {explanations.describe_instability(summary)}"
    counts = get_count_terms(summary)
    rows = []
    for row in top.to_dict("records"):
        cells = {"algorithm": row["algorithm"]}
        cells["instance"] = summary.format_label(row)
        cells |= {score: format_instance_score(row, score) for score in ("auc", "final")}
        if has_unequal_run_counts(summary):
            cells["runs"] = str(row["runs"])
        cells |= {name: "" if pd.isna(row[name]) else format_percent(row[name]) for name in shares}
        cells |= {name: str(row[name]) for name in counts}
        if "unstable" in terms:
            cells["unstable"] = "yes" if row["unstable"] else ""
        rows.append(cells)
    caption = "Every instance, on the sweep's runs"
    if not summary.pruned.empty:
        caption = "Every instance that was not pruned, on the sweep's runs"
    if len(instances) > MAX_INSTANCES:
        caption = f"The best {MAX_INSTANCES} of {len(instances):,} instances, on the sweep's runs"
    return Table(caption, rows, terms | shares | counts)


def build_instance_label_tables(summaries: Sequence[Summary]) -> list[Table]:
    """Tabulate the parameters of each algorithm's only instance, or of its base in an ablation.

    There is no table if no algorithm has parameters to name.
    """
    records: dict[str, dict[str, Any]] = {}
    for summary in summaries:
        for key, row in summary.instances.iterrows():
            if summary.changes.get(cast(int, key), BASE_LABEL) == BASE_LABEL:
                names = summary.get_label_parameters(row)
                values = {name: row[name] for name in names if summary.has_value(row, name)}
                records.setdefault(row["algorithm"], values)
    if not any(records.values()):
        return []
    rows = [
        {"parameter": get_symbol(name)}
        | {
            algorithm: format_value(values[name]) if name in values else ""
            for algorithm, values in records.items()
        }
        for name in dict.fromkeys(name for values in records.values() for name in values)
    ]
    caption = "The base instances" if summaries[0].changes else "Each algorithm's parameters"
    if summaries[0].tuned and not summaries[0].changes:
        caption = "Each algorithm's tuned parameters"
    exact_values = [{"algorithm": name, **values} for name, values in records.items()]
    return [Table(caption, rows, records=exact_values)]


def get_count_terms(summary: Summary) -> dict[str, str]:
    """Return the definitions of the run-count columns in `summary.instances`."""
    terms = {
        "failed_runs": "the number of runs that ended with an error",
        "early_exits": "the number of runs that ended before the last tenth of total_steps",
    }
    return {name: meaning for name, meaning in terms.items() if name in summary.instances}


def build_task_table(summaries: Sequence[Summary]) -> Table:
    """Tabulate each task's winner."""
    rows, records, terms = [], [], {"instance": explanations.INSTANCE}
    for summary in summaries:
        leaderboard = summary.leaderboard
        cells = {"task": summary.task, "score": "", "best instance": "none", "runs": ""}
        records += build_candidate_records(summary, leaderboard)[:1] or [{"task": summary.task}]
        if len(leaderboard.rows):
            winner, scores = leaderboard.rows.iloc[0], leaderboard.scores[0]
            count = (~np.isnan(scores)).sum()
            cells["score"], cells["best instance"] = (
                format_winner_score(winner, scores),
                summary.format_title(winner),
            )
            if tie_count := len(find_joint_winners(summary)) - 1:
                cells["best instance"] += f" (ties with {tie_count:,} more)"
            cells["runs"] = f"{count} fresh" if leaderboard.fresh[0] else str(count)
            terms |= explanations.get_headline_terms(summary)
        if any(other.length for other in summaries):
            cells["length"] = summary.length
        rows.append(cells)
    meanings = dict.fromkeys(explanations.describe_score(other, other.score) for other in summaries)
    return Table("Each task's own winner", rows, terms | {"score": ", or ".join(meanings)}, records)


def find_algorithms_without_winner(summary: Summary) -> dict[str, str]:
    """Map each algorithm that has no best instance to the reason."""
    reasons = {}
    for name, unstable_share in summary.unstable_shares.drop(summary.best["algorithm"]).items():
        if unstable_share == 1:
            reasons[str(name)] = "none is stable"
        elif summary.goal is not None:
            reasons[str(name)] = "none reaches the goal"
        else:
            reasons[str(name)] = "none is stable with all its runs"
    return reasons


def format_score_heading(summary: Summary, candidates: Candidates) -> str:
    """Format the score's heading, which names the runs if the study has fresh ones."""
    if candidates.fresh.any():
        return f"{summary.score} on fresh runs"
    return f"{summary.score} in the sweep" if summary.leaderboard.fresh.any() else summary.score


def get_candidate_terms(summary: Summary, candidates: Candidates) -> dict[str, str]:
    """Return the definitions of the terms in a table of `candidates`."""
    terms = {"instance": explanations.INSTANCE}
    terms |= _get_label_terms(summary, candidates.rows)
    terms[summary.score] = explanations.describe_score(summary, summary.score)
    if candidates.fresh.any():
        count = (~np.isnan(candidates.scores[candidates.fresh])).sum(axis=1).max()
        terms["fresh runs"] = f"{pluralize(count, 'run')} {explanations.FRESH_RUNS}"
        if len(not_rerun := candidates.rows["algorithm"][~candidates.fresh]):
            terms["fresh runs"] += (
                f". With one instance there is nothing to pick, so for {format_list(not_rerun)} "
                "the sweep's runs stand in"
            )
    if candidates.scores.shape[1] > 1:
        terms["±"] = explanations.STANDARD_ERROR
    return terms


def _get_label_terms(summary: Summary, rows: pd.DataFrame) -> dict[str, str]:
    """Return the descriptions of the parameters in the labels of `rows`."""
    used = {name for row in rows.to_dict("records") for name in summary.get_label_parameters(row)}
    return explanations.get_parameter_terms(
        summary, [name for name in summary.parameters if name in used]
    )


def has_unequal_run_counts(summary: Summary) -> bool:
    """Return whether tables must say how many runs each instance had."""
    return summary.raced or bool((summary.instances["runs"] < summary.scores.shape[1]).any())


def format_run_count_cell(summary: Summary, scores: np.ndarray) -> dict[str, str]:
    """Format the `runs` cell for `scores` of shape (runs,), if the table needs one."""
    return {"runs": str((~np.isnan(scores)).sum())} if has_unequal_run_counts(summary) else {}


def format_winner_score(winner: Row, scores: np.ndarray) -> str:
    """Format a winner's mean score and standard error, or "failed" if a rerun failed."""
    return (
        "failed"
        if winner.get("fresh_failed_runs") and np.isinf(scores).any()
        else format_mean_score(scores)
    )
