"""Selection of the instances of one study to compare, and the tests between them."""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd

from ray_experiments.analysis.formatting import format_value
from ray_experiments.analysis.statistics import inference
from ray_experiments.analysis.statistics.scores import compute_mean_and_stderr, is_tie
from ray_experiments.analysis.statistics.summary import Candidates, Summary

MAX_COMPARED_INSTANCES = 12  # of one algorithm in a comparison


class PairwiseComparison(NamedTuple):
    """Instances that are tested against each other in every pair.

    Attributes:
        subject: The group's description, as in "each algorithm's best instance".
        names: A name for each candidate.
        pairs: The result of `inference.compare_pairs`, and whether the mean scores are `tied`.
        test_count: How many tests the p-values are corrected for.
    """

    subject: str
    candidates: Candidates
    names: list[str]
    pairs: pd.DataFrame
    test_count: int


def compare_instances(summary: Summary) -> list[PairwiseComparison]:
    """Compare the algorithms' best instances, and then a second group if there is one."""
    if summary.best.empty:
        return []
    groups = {"each algorithm's best instance": summary.leaderboard} | _select_second_group(summary)
    unbiased_pairs = sum(
        math.comb(len(group.rows), 2) for group in groups.values() if group.unbiased
    )
    # On the runs that picked them, any two stable instances might have been the ones compared.
    possible_pairs = math.comb(int((~summary.instances["unstable"]).sum()), 2)
    comparisons = []
    for subject, candidates in groups.items():
        names = list(candidates.rows["algorithm"])
        if not candidates.rows["algorithm"].is_unique:
            names = [summary.format_title(row) for row in candidates.rows.to_dict("records")]
        test_count = unbiased_pairs if candidates.unbiased else possible_pairs
        comparisons.append(compare_candidates(subject, candidates, names, test_count))
    return comparisons


def compare_candidates(
    subject: str, candidates: Candidates, names: list[str], test_count: int = 0
) -> PairwiseComparison:
    """Test every pair of `candidates`, correcting for at least `test_count` tests."""
    pairs = inference.compare_pairs(candidates.scores, test_count, candidates.fresh)
    means = compute_mean_and_stderr(candidates.scores)[0]
    pairs["tied"] = is_tie(means[pairs["second"]], means[pairs["first"]])
    return PairwiseComparison(subject, candidates, names, pairs, test_count)


def _select_second_group(summary: Summary) -> dict[str, Candidates]:
    has_winner_per_trace = len(summary.winners) > len(summary.best)
    if has_winner_per_trace and len(summary.algorithms) == 1:
        subject = f"the best instance at each {summary.trace_symbol}"
        candidates = summary.get_candidates(summary.winners.head(MAX_COMPARED_INSTANCES))
    elif has_winner_per_trace:  # Rules differ most where they bootstrap most.
        min_trace = summary.traces[0]
        subject = (
            f"each algorithm's best instance at {summary.trace_symbol} = {format_value(min_trace)}"
        )
        candidates = summary.get_candidates(summary.filter_by_trace(summary.winners, min_trace))
    else:
        leader = summary.leaderboard.rows["algorithm"].iloc[0]
        ranked = summary.instances.loc[summary.ranking]
        subject = f"the best instances of {leader}"
        candidates = summary.get_sweep_candidates(
            ranked[ranked["algorithm"] == leader].head(MAX_COMPARED_INSTANCES)
        )
    return {subject: candidates} if len(candidates.rows) > 1 else {}


def estimate_win_shares(summary: Summary) -> pd.Series:
    """Estimate how often each instance is its algorithm's best when the runs are resampled.

    It is NaN where there was no choice, and where there are too few runs to resample.
    """
    shares = pd.Series(np.nan, summary.instances.index)
    for _, rows in summary.instances.groupby("algorithm"):
        eligible = rows[(rows["runs"] == rows["runs"].max()) & ~rows["unstable"]]
        scores = summary.scores.loc[eligible.index].dropna(axis=1)
        if len(eligible) < 2 or scores.shape[1] < inference.MIN_RUNS:
            continue
        losses = -scores.to_numpy() if summary.higher_is_better else scores.to_numpy()
        if summary.reached is None:
            shares[eligible.index] = inference.compute_win_shares(losses)
        else:
            reached = summary.reached.loc[eligible.index, scores.columns].to_numpy()
            shares[eligible.index] = inference.compute_win_shares(
                losses, reached, _compute_tiers(eligible, summary)
            )
    return shares


def _compute_tiers(rows: pd.DataFrame, summary: Summary) -> np.ndarray:
    """Rank `rows` by the parameters in `summary.prefer` alone. The lowest tier is best."""
    tiers = np.zeros(len(rows))
    for name, direction in summary.prefer.items():
        ranks = rows[name].rank(method="dense", ascending=direction == "min", na_option="bottom")
        tiers = tiers * (ranks.max() + 1) + ranks.to_numpy(float)
    return tiers
