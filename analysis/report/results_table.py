"""The results table: algorithms by tasks, with intervals and the best marked."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ray_experiments.analysis.formatting import format_bounds, format_list, format_number
from ray_experiments.analysis.report import explanations, tables
from ray_experiments.analysis.report.tables import Table
from ray_experiments.analysis.statistics import inference
from ray_experiments.analysis.statistics.across_tasks import TaskComparison
from ray_experiments.analysis.statistics.comparisons import (
    PairwiseComparison,
    compare_candidates,
    compare_instances,
)
from ray_experiments.analysis.statistics.rankings import get_overall_winners
from ray_experiments.analysis.statistics.scores import compute_mean_and_stderr
from ray_experiments.analysis.statistics.summary import Summary, find_tied_candidates

BEST_MARK, UNCLEAR_MARK, ABSENT = "*", "†", "not run"
BEST = "the best on that task"
UNCLEAR = "no clear difference from the best (t tests at the 5% level, Holm's correction)"
UNTESTED = "too few runs for a test against the best"


class _Cell(NamedTuple):
    """One algorithm on one task: its score, its mark, its CSV row, and the mark's meaning."""

    text: str
    mark: str
    record: dict[str, Any]
    meaning: str = ""


def build_results_tables(
    summaries: Sequence[Summary], comparison: TaskComparison | None
) -> list[Table]:
    """Tabulate each algorithm's best instance on each task, and then its overall winner.

    The second table needs `comparison`, and is omitted if it would repeat the first.
    """
    if all(summary.instances.empty for summary in summaries):
        return []
    columns = [
        _build_cells(
            summary,
            next(iter(compare_instances(summary)), None),
            tables.find_algorithms_without_winner(summary),
        )
        for summary in summaries
    ]
    if all(len(summary.all_instances) == len(summary.algorithms) for summary in summaries):
        return [_build_table("Results by task", summaries, columns)]
    results = [_build_table("Results by task, tuned on each task", summaries, columns)]
    if comparison is not None and comparison.with_winner:
        columns = [_build_overall_winner_cells(comparison, summary) for summary in summaries]
        caption = "Results by task, with one instance for all tasks"
        results.append(_build_table(caption, summaries, columns))
        if results[0].rows == results[1].rows:
            return [replace(results[0], caption="Results by task")]
    return results


def _build_overall_winner_cells(comparison: TaskComparison, summary: Summary) -> dict[str, _Cell]:
    winners, pairs = get_overall_winners(comparison, summary), None
    if len(winners.rows):
        winners = winners.sort_by_score(summary.higher_is_better)
        pairs = compare_candidates("the overall winners", winners, list(winners.rows["algorithm"]))
    return _build_cells(summary, pairs, dict.fromkeys(summary.algorithms, "no overall winner"))


def _build_cells(
    summary: Summary, comparison: PairwiseComparison | None, reasons: dict[str, str]
) -> dict[str, _Cell]:
    """Build one task's cells by algorithm. One that is not in `comparison` gets its `reasons`."""
    cells = {
        name: _Cell(reason, "", {"algorithm": name, "task": summary.task, "note": reason})
        for name, reason in reasons.items()
    }
    if comparison is None:
        return cells
    candidates = comparison.candidates
    best_keys = find_tied_candidates(summary, candidates).index
    # The first candidate has no test against itself.
    tests = comparison.pairs[comparison.pairs["first"] == 0]
    is_clear, is_tested = [True, *tests["clear"]], [True, *tests["p"].notna()]
    for index, record in enumerate(tables.build_candidate_records(summary, candidates)):
        mark, meaning = "", ""
        if len(candidates.rows) > 1 and np.isfinite(record[summary.score]):
            if candidates.rows.index[index] in best_keys:
                mark, meaning = BEST_MARK, BEST
            elif not is_clear[index]:
                mark, meaning = UNCLEAR_MARK, UNCLEAR if is_tested[index] else UNTESTED
        text = _format_score(candidates.scores[index])
        record["best"] = mark == BEST_MARK
        cells[record["algorithm"]] = _Cell(text, mark, record, meaning)
    return cells


def _format_score(scores: np.ndarray) -> str:
    """Format the mean of (runs,) with its 95% interval, if it has one."""
    mean = float(compute_mean_and_stderr(scores)[0])
    if not np.isfinite(mean):
        return "no runs yet" if np.isnan(mean) else "diverged or failed"
    interval = inference.compute_interval(scores[~np.isnan(scores)])
    if interval is None:
        return format_number(mean)
    texts = format_bounds([mean, interval.low, interval.high], (interval.high - interval.low) / 2)
    return "{} [{}, {}]".format(*texts)


def _build_table(
    caption: str, summaries: Sequence[Summary], columns: Sequence[dict[str, _Cell]]
) -> Table:
    """Lay out `columns`, which has each task's cells. Many tasks get rows instead of columns."""
    algorithms = list(dict.fromkeys(name for summary in summaries for name in summary.algorithms))
    tasks = [summary.task for summary in summaries]
    is_transposed = len(tasks) > max(tables.MAX_TASKS, len(algorithms))
    rows = (
        [{"task": task} for task in tasks]
        if is_transposed
        else [{"algorithm": name} for name in algorithms]
    )
    emphasized, records = set(), []
    meanings: dict[str, set[str]] = {BEST_MARK: set(), UNCLEAR_MARK: set(), ABSENT: set()}
    for algorithm_index, algorithm in enumerate(algorithms):
        for task_index, (task, cells) in enumerate(zip(tasks, columns, strict=True)):
            absent = _Cell(ABSENT, "", {"algorithm": algorithm, "task": task, "note": ABSENT})
            text, mark, record, meaning = cells.get(algorithm, absent)
            row, heading = (task_index, algorithm) if is_transposed else (algorithm_index, task)
            rows[row][heading] = f"{text} {mark}".strip()
            records.append(record)
            if mark:
                meanings[mark].add(meaning)
            elif algorithm not in cells:
                meanings[ABSENT].add("the algorithm has no runs on that task")
            if mark == BEST_MARK:
                emphasized.add((row, heading))
    terms = {"each cell": _describe_cell(summaries, records)}
    terms |= {symbol: ", or ".join(sorted(texts)) for symbol, texts in meanings.items() if texts}
    return Table(caption, rows, terms, records, emphasized)


def _describe_cell(summaries: Sequence[Summary], records: Sequence[dict[str, Any]]) -> str:
    """Describe the score, the runs and the interval of the cells."""
    meanings = dict.fromkeys(
        explanations.describe_score(summary, summary.score) for summary in summaries
    )
    run_counts = {(record["runs"], record["fresh"]) for record in records if record.get("runs")}
    runs = format_list(
        (explanations.format_run_count(*entry) for entry in sorted(run_counts)), max_count=3
    ).replace(" and ", " or ")
    has_interval = any(count >= inference.MIN_RUNS for count, _ in run_counts)
    interval = ", with a 95% confidence interval in brackets" if has_interval else ""
    return f"{', or '.join(meanings)}. It is averaged over {runs or 'runs'}{interval}"
