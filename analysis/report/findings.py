"""Statistical comparisons of a study's best instances, as sentences and tables."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ray_experiments.analysis.formatting import (
    format_bounds,
    format_list,
    format_number,
    format_percent,
    format_with_stderr,
    get_symbol,
    pluralize,
)
from ray_experiments.analysis.report import explanations, tables
from ray_experiments.analysis.report.tables import Table, format_mean_score, format_winner_score
from ray_experiments.analysis.statistics import inference
from ray_experiments.analysis.statistics.comparisons import (
    PairwiseComparison,
    compare_candidates,
    compare_instances,
    estimate_win_shares,
)
from ray_experiments.analysis.statistics.summary import (
    Candidates,
    Summary,
    find_joint_winners,
    find_tied_candidates,
)

FEW_RUNS = 10
MAX_NAMED_ALGORITHMS = 10  # in one sentence

DIFFERENCE = (
    "its score minus the first row's, taken seed by seed where they share seeds. That cancels the "
    "luck of the seed, so a difference can be clear even where two scores' errors overlap"
)


class Headline(NamedTuple):
    """The main result of a study.

    Attributes:
        statement: The sentence that names the winner or the tie, or says that there is neither.
        score: The winner's one score with its standard error. Empty without a winner.
        basis: What that score is, as in "mean return over 20 fresh runs".
        details: The sentences that qualify it.
    """

    statement: str
    score: str
    basis: str
    details: list[str]


class StudyFindings:
    """A study's comparisons, and the sentences that describe their results."""

    def __init__(self, summary: Summary) -> None:
        self.summary = summary

    @cached_property
    def comparisons(self) -> list[PairwiseComparison]:
        return compare_instances(self.summary)

    @cached_property
    def win_shares(self) -> pd.Series:
        if self.summary.changes:  # An ablation has no winner.
            return pd.Series(np.nan, self.summary.instances.index)
        return estimate_win_shares(self.summary)

    @cached_property
    def headline(self) -> Headline:
        summary = self.summary
        if summary.best.empty:
            return Headline(explanations.describe_no_winner(summary), "", "", [])
        overall = self.comparisons[0]
        winner, scores = (
            overall.candidates.rows.iloc[0],
            _drop_missing(overall.candidates.scores[0]),
        )
        tests = overall.pairs[(overall.pairs["first"] == 0) & overall.pairs["p"].notna()]
        outcome = "did best" if tests["clear"].all() else "ranks first"
        statement = f"{summary.format_title(winner)} {outcome}."
        if len(summary.all_instances) == 1:
            statement = f"{winner['algorithm']} was run with a single setting."
        runs = explanations.format_run_count(len(scores), overall.candidates.fresh[0])
        basis = f"{'final' if summary.score == 'final' else 'mean'} {summary.measure} over {runs}"
        details = self._describe_goal(winner)
        if tie := explanations.describe_tie(summary):
            statement = tie
            details.insert(
                0, f"That score is from the first of them, {summary.format_title(winner)}."
            )
        if diverged := np.isinf(scores).sum():
            verb = "failed or diverged" if winner.get("fresh_failed_runs") else "diverged"
            details.append(f"But it {verb} in {diverged} of its {runs}.")
        details += self._describe_verdicts(overall)
        if len(summary.algorithms) == 1:
            details += [self._describe_group(comparison) for comparison in self.comparisons[1:]]
        if unstable_algorithms := list(summary.unstable_shares.index[summary.unstable_shares == 1]):
            names = format_list(unstable_algorithms, MAX_NAMED_ALGORITHMS)
            details.append(f"No instance is stable for {names}.")
        return Headline(statement, format_winner_score(winner, scores), basis, details)

    def format_headline(self) -> str:
        """Join the headline's statement, score and details."""
        statement, score, basis, details = self.headline
        scored = [f"Its {basis} is {score}."] if score else []
        return " ".join([statement, *scored, *details])

    def get_sentences(self) -> list[str]:
        """Return all findings as sentences, starting with the headline."""
        warnings = explanations.collect_warnings(self.summary)
        return [self.format_headline(), *warnings, *self.get_details()]

    def get_details(self) -> list[str]:
        """Return the sentences that follow the headline and its warnings."""
        if self.summary.instances.empty:
            return []
        if self.summary.best.empty:
            return [self._describe_stability()]
        groups = []
        if len(self.summary.algorithms) > 1:  # Otherwise they are part of the headline.
            groups = [self._describe_group(comparison) for comparison in self.comparisons[1:]]
        return [
            *self._describe_interval(),
            *groups,
            *explanations.describe_algorithm_ties(self.summary),
            *self._describe_win_share(),
            self._describe_stability(),
            *self._describe_method(),
        ]

    def _describe_goal(self, winner: pd.Series) -> list[str]:
        summary, sentences = self.summary, []
        if summary.goal is None:
            return []
        if summary.prefer:
            superlatives = {"min": "smallest", "max": "largest"}
            preferences = [
                f"the {superlatives[direction]} {get_symbol(name)}"
                for name, direction in summary.prefer.items()
            ]
            sentences.append(
                f"It has {', and then '.join(preferences)}, at which most runs reach the goal."
            )
        reach = (
            f"{format_percent(winner['reached'])} of its runs in the sweep reach {summary.goal:g}"
        )
        if pd.notna(winner.get("stayed")):
            reach += f", and {format_percent(winner['stayed'])} of their later scores stay there"
        return [*sentences, f"{reach}."]

    def _describe_verdicts(self, comparison: PairwiseComparison) -> list[str]:
        """Describe the test of the first candidate against each of the others."""
        pairs = comparison.pairs[comparison.pairs["first"] == 0]
        ahead = (pairs["difference"] > 0) == self.summary.higher_is_better
        tied = pairs["tied"]
        openings = {
            "It ties with": tied,
            "It scores clearly better than": pairs["clear"] & ahead,
            "It scores clearly worse than": pairs["clear"] & ~ahead,
            "There is no clear difference between it and": ~pairs["clear"]
            & pairs["p"].notna()
            & ~tied,
            "Too few runs, or a diverged one, leave no test against": pairs["p"].isna() & ~tied,
        }
        compares_algorithms = comparison.candidates.rows["algorithm"].is_unique
        sentences = []
        for opening, mask in openings.items():
            if names := [comparison.names[index] for index in pairs["second"][mask]]:
                if compares_algorithms or len(names) == 1:
                    sentences.append(f"{opening} {format_list(names, MAX_NAMED_ALGORITHMS)}.")
                elif len(names) == len(pairs):
                    sentences.append(f"{opening} the other {len(names)}.")
                else:
                    sentences.append(f"{opening} {len(names)} of the other {len(pairs)}.")
        return sentences

    def _describe_group(self, comparison: PairwiseComparison) -> str:
        first = comparison.candidates.rows.iloc[0]
        tied = find_tied_candidates(self.summary, comparison.candidates)
        outcome = f"{self.summary.format_title(first)} comes first"
        if len(tied) > 1:
            outcome = f"{self.summary.format_title(first)} shares first place"
        elif find_joint_winners(self.summary).index.tolist() == [first.name]:
            outcome = "the winner comes first"
        runs = "fresh runs" if comparison.candidates.fresh.any() else "the sweep's runs"
        opening = f"Comparing {comparison.subject} on {runs}, {outcome}."
        return " ".join([opening, *self._describe_verdicts(comparison)])

    def _describe_interval(self) -> list[str]:
        scores = _drop_missing(self.summary.leaderboard.scores[0])
        if interval := inference.compute_interval(scores):
            bounds = format_interval(interval)
            return [f"The 95% interval for the headline score is {bounds} ({interval.method})."]
        if len(scores) < inference.MIN_RUNS:
            return [f"There are too few runs for an interval, which needs {inference.MIN_RUNS}."]
        return []

    def _describe_win_share(self) -> list[str]:
        winner = self.summary.leaderboard.rows.iloc[0]
        share = self.win_shares[winner.name]
        if np.isnan(share):
            return []
        sentence = (
            f"When the sweep's runs are resampled, {self.summary.format_title(winner)} is picked "
            f"again as {winner['algorithm']}'s best instance {format_percent(share)} of the time."
        )
        if winner["runs"] < FEW_RUNS:
            sentence += " With so few runs, that figure is rough."
        return [sentence]

    def _describe_stability(self) -> str:
        instances, shares = self.summary.instances, self.summary.unstable_shares
        runs, unstable = instances["runs"].sum(), instances["unstable"]
        if not unstable.any():
            return "No run diverged, and no instance is unstable."
        diverged = round((instances["diverged"] * instances["runs"]).sum())
        failed = (
            f"{instances['failed_runs'].sum():,} failed, " if "failed_runs" in instances else ""
        )
        sentence = (
            f"{diverged:,} of {pluralize(runs, 'run')} diverged "
            f"({format_percent(diverged / runs)}), {failed}and "
            f"{unstable.sum():,} of {pluralize(len(instances), 'instance')} "
            f"{'is' if unstable.sum() == 1 else 'are'} unstable ({format_percent(unstable.mean())})"
        )
        if shares.min() < shares.max():
            sentence += f", from {format_percent(shares.min())} for {shares.idxmin()}"
            sentence += f" to {format_percent(shares.max())} for {shares.idxmax()}"
        return f"{sentence}."

    def _describe_method(self) -> list[str]:
        sentences = []
        tested = [
            comparison for comparison in self.comparisons if comparison.pairs["p"].notna().any()
        ]
        if tested:
            tests = "paired t tests"
            if not all(comparison.pairs["paired"].all() for comparison in tested):
                tests = "t tests (paired where the seeds are the same, and otherwise Welch's)"
            test_counts = dict.fromkeys(
                pluralize(comparison.test_count, "comparison") for comparison in tested
            )
            method = (
                f"Differences are judged by {tests} at the 5% level, with Holm's correction for "
                f"{', and in the second table for '.join(test_counts)}. No clear difference does "
                "not mean equal: more runs may show one."
            )
            runs = len(_drop_missing(tested[0].candidates.scores[0]))
            if runs < FEW_RUNS:
                method += f" With {runs} runs, even a large one is often missed."
            sentences.append(method)
        if not self.summary.leaderboard.unbiased:
            sentences.append(
                "These scores come from the runs that picked the best, so they flatter it."
            )
        return sentences


def format_interval(interval: inference.ConfidenceInterval) -> str:
    """Format the bounds of `interval`, with enough digits to distinguish them."""
    return " to ".join(format_bounds([interval.low, interval.high], interval.high - interval.low))


def _drop_missing(scores: np.ndarray) -> np.ndarray:
    return scores[~np.isnan(scores)]


def build_comparison_table(summary: Summary, comparison: PairwiseComparison) -> Table:
    """Tabulate the candidates, each with its difference from the first and the verdict."""
    candidates = comparison.candidates
    against_first = comparison.pairs[comparison.pairs["first"] == 0].to_dict("records")
    heading, rows = tables.format_score_heading(summary, candidates), []
    records = tables.build_candidate_records(summary, candidates)
    for index, (_, row) in enumerate(candidates.rows.iterrows()):
        scores = candidates.scores[index]
        cells = {"algorithm": row["algorithm"], heading: format_mean_score(scores)}
        cells["instance"] = summary.format_label(row)
        cells |= tables.format_run_count_cell(summary, scores)
        if against_first:
            pair = against_first[index - 1] if index else None
            cells["difference"] = _format_difference(pair) if pair else ""
            cells["verdict"] = _format_verdict(summary, pair) if pair else ""
            records[index] |= _build_pair_record(summary, pair) if pair else {}
        rows.append(cells)
    terms = tables.get_candidate_terms(summary, candidates)
    if against_first:
        terms["difference"] = DIFFERENCE
    caption = comparison.subject[0].upper() + comparison.subject[1:]
    return Table(caption, rows, terms, records)


def build_leaderboard_table(findings: StudyFindings) -> Table:
    """Tabulate every algorithm's best instance, with its comparison and win share."""
    summary = findings.summary
    table = Table("", [], {"instance": explanations.INSTANCE})
    if findings.comparisons:
        table = build_comparison_table(summary, findings.comparisons[0])
    rows, records = list(map(dict, table.rows)), list(map(dict, table.records))
    terms = dict(table.terms)
    for cells in rows:
        cells["instance"] += explanations.format_tie_suffix(summary, cells["algorithm"])
    shares = findings.win_shares[summary.leaderboard.rows.index]
    if shares.notna().any():
        terms["picked again"] = explanations.WIN_SHARE
        for cells, record, share in zip(rows, records, shares, strict=True):
            cells["picked again"] = "" if math.isnan(share) else format_percent(share)
            record["picked_again"] = share
    for name, reason in tables.find_algorithms_without_winner(summary).items():
        rows.append({"algorithm": name, "instance": reason})
        records.append({"algorithm": name, "task": summary.task, "note": reason})
    is_final = summary.tuned and not summary.has_selection
    caption = "Each algorithm" if is_final else "Each algorithm's best instance"
    table = Table(caption, rows, terms, records)
    return tables.add_unstable_column(table, summary)


def build_overall_winner_table(summary: Summary, winners: Candidates) -> Table:
    """Tabulate the scores on one task of the algorithms' `winners` over all tasks."""
    winners = winners.sort_by_score(summary.higher_is_better)
    names = list(winners.rows["algorithm"])
    comparison = compare_candidates("each algorithm's overall winner", winners, names)
    table = build_comparison_table(summary, comparison)
    return replace(table, terms={"overall winner": explanations.OVERALL_WINNER, **table.terms})


def describe_overall_winner(summary: Summary, winners: Candidates) -> str:
    """Describe the score on one task of the first of `winners`, which are over all tasks."""
    winner, scores = winners.rows.iloc[0], _drop_missing(winners.scores[0])
    if summary.leaderboard.rows.index[:1].tolist() == [winner.name]:
        return f"{summary.format_title(winner)} is also the overall winner."
    runs = explanations.format_run_count(len(scores), winners.fresh[0])
    score = format_mean_score(scores)
    outcome = "has a failed or diverged run" if np.isinf(scores).any() else f"scores {score}"
    return f"The overall winner, {summary.format_title(winner)}, {outcome} here, over {runs}."


def build_interval_table(summary: Summary, comparison: PairwiseComparison) -> Table:
    """Tabulate each candidate's 95% interval."""
    rows = []
    for name, scores in zip(comparison.names, comparison.candidates.scores, strict=True):
        interval = inference.compute_interval(scores[~np.isnan(scores)])
        missing = "a run diverged" if np.isinf(scores).any() else "too few runs"
        bounds = format_interval(interval) if interval else missing
        rows.append({"name": name, "score": format_mean_score(scores), "95% interval": bounds})
    records = tables.build_candidate_records(summary, comparison.candidates)
    return Table(f"Intervals for {comparison.subject}", rows, records=records)


def build_pair_table(summary: Summary, comparison: PairwiseComparison) -> Table:
    """Tabulate the test of every pair of candidates."""
    rows, records = [], []
    for pair in comparison.pairs.to_dict("records"):
        names = {position: comparison.names[pair[position]] for position in ("first", "second")}
        cells = {
            "second minus first": _format_difference(pair),
            "corrected p": "" if math.isnan(pair["p"]) else format_number(pair["p"], 2),
            "verdict on the second": _format_verdict(summary, pair),
        }
        rows.append(names | cells)
        records.append(names | _build_pair_record(summary, pair))
    return Table(f"Every pair, comparing {comparison.subject}", rows, records=records)


def _build_pair_record(summary: Summary, pair: Mapping[Any, Any]) -> dict[str, Any]:
    """Build the CSV fields of the second candidate's test against the first."""
    return {
        "difference": 0.0 - pair["difference"],
        "difference_stderr": pair["stderr"],
        "corrected_p": pair["p"],
        "verdict": _format_verdict(summary, pair),
    }


def _format_difference(pair: Mapping[Any, Any]) -> str:
    """Format the second score minus the first."""
    return format_with_stderr(0.0 - pair["difference"], pair["stderr"])


def _format_verdict(summary: Summary, pair: Mapping[Any, Any]) -> str:
    """Format the test result of the second candidate against the first."""
    first_is_better = (pair["difference"] > 0) == summary.higher_is_better
    return inference.format_verdict(pair["tied"], pair["p"], first_is_better)
