"""The text around a study's tables: its design, definitions of terms, and warnings."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from ray_experiments.analysis.formatting import format_list, get_symbol, pluralize
from ray_experiments.analysis.statistics.parameters import find_ineffective_parameters
from ray_experiments.analysis.statistics.summary import (
    Summary,
    find_joint_winners,
    find_tied_with_best,
)

INSTANCE = "one algorithm with one value for each of its parameters"
STANDARD_ERROR = "one standard error of the mean over runs"
FRESH_RUNS = "on new seeds, made after the pick, so that luck does not flatter it"
OVERALL_WINNER = "the one instance with the best mean normalised score over the tasks"
WIN_SHARE = (
    "how often this instance is picked again as its own algorithm's best, when the sweep's runs "
    "are resampled. It says nothing about the other algorithms"
)
MEASURES = {
    "RMSVE": "The root mean squared error of the learned state values, against the true ones.",
    "RMSPBE": "The root mean squared projected Bellman error, which is zero where TD converges.",
    "return": "The total reward of an episode, while learning.",
    "eval_return": "The mean total reward of evaluation episodes, which are not learned from.",
}
MAX_NOTES = 8
MAX_TIED_NAMES = 2  # instances named in a sentence about a tie
_RELATIVE_TOLERANCE = 1e-12


def describe_size(summary: Summary) -> str:
    """Describe a study's size, as in "12 instances × 5 runs of 500 steps"."""
    runs = pluralize(summary.scores.shape[1], "run")
    if summary.raced:
        runs = f"up to {runs}"
    length = f" of {summary.length}" if summary.length else ""
    return f"{pluralize(summary.planned_instances, 'instance')} × {runs}{length}"


def describe_design(summaries: Sequence[Summary]) -> str:
    """Describe a study's design, as in "2 algorithms, 12 instances × 5 runs of 500 steps".

    `summaries` has one summary for each task.
    """
    names = {name for summary in summaries for name in summary.algorithms}
    sizes = list(dict.fromkeys(map(describe_size, summaries)))
    if len(summaries) == 1:
        return f"{pluralize(len(names), 'algorithm')}, {sizes[0]}"
    if len(sizes) == 1:
        return f"{pluralize(len(names), 'algorithm')}, {sizes[0]} on each task"
    return f"{pluralize(len(names), 'algorithm')}; on {summaries[0].task}, {sizes[0]}"


def describe_score(summary: Summary, score: str) -> str:
    """Define `score`, which is "auc" or "final"."""
    part = "the end of a run" if score == "final" else "a whole run"
    return f"the mean {summary.measure} over {part}; {summary.direction}"


def describe_scores(summary: Summary) -> str:
    """Define the scores and their errors, for the caption of a table in a paper."""
    meaning = describe_score(summary, summary.score)
    return f"The score ({summary.score}) is {meaning}. Each ± is {STANDARD_ERROR}"


def format_run_count(count: int, fresh: bool) -> str:
    """Format `count` as in "5 runs" or "5 fresh runs"."""
    return pluralize(count, "fresh run" if fresh else "run")


def describe_instability(summary: Summary) -> str:
    """Define instability, as a phrase that can follow "an instance"."""
    meaning = "with a run that diverged"
    if "failed_runs" in summary.instances:
        meaning += " or failed"
    # `first_error` is the error before learning. It is NaN if the measure is not an error.
    if not np.isnan(summary.first_error):
        meaning += ", or with a mean error no lower than before learning"
    return meaning


def get_goal_terms(summary: Summary) -> dict[str, str]:
    """Return the definitions of the columns that a study with a goal has."""
    if summary.goal is None:
        return {}
    terms = {"reached": f"the share of runs that reach {summary.goal:g}"}
    if "stayed" in summary.instances:
        terms["stayed"] = "the share of their later scores that stay at or beyond the goal"
    return terms


def get_parameter_terms(summary: Summary, names: list[str]) -> dict[str, str]:
    """Return the descriptions of the parameters `names`, keyed by their symbols."""
    terms = {}
    for name in names:
        description = summary.parameter_descriptions.get(name, "").rstrip(".")
        if get_symbol(name) != name:
            terms[get_symbol(name)] = (
                f"{name}: {description}" if description else f"the parameter {name}"
            )
        elif description:
            terms[name] = description
    return terms


def get_headline_terms(summary: Summary) -> dict[str, str]:
    """Return the definitions of the terms in the headline."""
    leaderboard = summary.leaderboard
    if leaderboard.rows.empty:
        return {"unstable": f"an instance {describe_instability(summary)}"}
    terms = get_parameter_terms(summary, summary.swept[leaderboard.rows["algorithm"].iloc[0]])
    winner_has_fresh_runs = leaderboard.fresh[0]  # The standings are sorted, best first.
    run_count = leaderboard.scores.shape[1]
    if winner_has_fresh_runs:
        terms["fresh runs"] = f"runs {FRESH_RUNS}"
    if run_count > 1:  # One run has no standard error.
        terms["±"] = STANDARD_ERROR
    return terms


def describe_no_winner(summary: Summary) -> str:
    """Describe why the study has no winner."""
    if summary.instances.empty:
        return "No run is stored yet."
    if summary.instances["unstable"].all():
        return "There is no winner: no instance is stable."
    if summary.goal is not None:
        return f"There is no winner: in no stable instance do most runs reach {summary.goal:g}."
    return "There is no winner: no stable instance has all its runs."


def describe_tie(summary: Summary) -> str:
    """Describe a tie for first place, or return "" if there is none."""
    winners = find_joint_winners(summary)
    if len(winners) < 2:
        return ""
    if len(winners) == len(summary.all_instances):
        return f"There is no winner: all {len(winners):,} instances tie."
    return f"{list_instances(summary, winners)} tie for first place."


def describe_algorithm_ties(summary: Summary) -> list[str]:
    """Describe the algorithms below first place whose best instances tie, if any."""
    leaders = set(find_joint_winners(summary)["algorithm"])
    tied = [
        algorithm
        for algorithm in summary.best["algorithm"]
        if algorithm not in leaders and len(find_tied_with_best(summary, algorithm)) > 1
    ]
    if not tied:
        return []
    return [f"For {format_list(tied)}, several instances tie for best, and the first is shown."]


def list_instances(summary: Summary, rows: pd.DataFrame) -> str:
    """Join the titles of `rows`. A long list ends with a count of the rest."""
    named_count = len(rows) if len(rows) <= MAX_TIED_NAMES + 1 else MAX_TIED_NAMES
    titles = [summary.format_title(row) for row in rows.head(named_count).to_dict("records")]
    if len(rows) > named_count:
        titles.append(pluralize(len(rows) - named_count, "other instance"))
    return format_list(titles)


def format_tie_suffix(summary: Summary, algorithm: str) -> str:
    """Format the table suffix of `algorithm`'s best instance: " (ties with 2 more)", or ""."""
    other_count = len(find_tied_with_best(summary, algorithm)) - 1
    return f" (ties with {other_count:,} more)" if other_count > 0 else ""


def collect_table_notes(summaries: Sequence[Summary]) -> list[str]:
    """Collect the notes under a study's tables. One that holds for some tasks names them."""
    tasks_by_sentence: dict[str, list[str]] = {}
    for summary in summaries:
        sentences = collect_warnings(summary)
        if not summary.changes:  # An ablation has no winner.
            outcome = describe_no_winner(summary) if summary.best.empty else describe_tie(summary)
            sentences = [outcome, *sentences, *describe_algorithm_ties(summary)]
        for sentence in filter(None, sentences):
            tasks_by_sentence.setdefault(sentence, []).append(summary.task)
    notes = [
        sentence if len(tasks) == len(summaries) else f"On {format_list(tasks, 3)}: {sentence}"
        for sentence, tasks in tasks_by_sentence.items()
    ]
    if len(notes) > MAX_NOTES:
        return [*notes[:MAX_NOTES], "The report has more such notes."]
    return notes


def collect_warnings(summary: Summary) -> list[str]:
    """Collect the sentences that limit how far the scores can be trusted."""
    sentences, instances = [], summary.instances
    stored_count = int(instances["runs"].sum())
    if 0 < stored_count < summary.planned_runs:
        sentences.append(
            f"Only {stored_count:,} of {summary.planned_runs:,} runs are stored so far."
        )
    if summary.raced and instances["runs"].nunique() > 1:
        counts = instances["runs"].value_counts().sort_index(ascending=False)
        rounds = format_list(
            f"{count:,} had {pluralize(runs, 'run')}" for runs, count in counts.items()
        )
        opening = "This was a race, in which only the better instances went on"
        if summary.has_budget:
            opening = "The search gave more runs to its better instances"
        sentences.append(f"{opening}: {rounds}.")
    sentences += _describe_ineffective_parameters(summary)
    sentences += _describe_identical_runs(summary)
    return [*sentences, *summary.notices]


def _describe_identical_runs(summary: Summary) -> list[str]:
    """Describe the instances whose runs all have the same scores, by the likely cause."""
    identical = summary.instances[_has_identical_runs(summary.instances)]
    # A return that stays at one integer is at a bound of the task, whatever the seed does.
    is_constant = (identical["auc"] == identical["final"]) & (identical["auc"] % 1 == 0)
    is_zero = is_constant & (identical["auc"] == 0)
    templates = {
        "Every run of {} scores 0 throughout, as when no reward is ever found.": is_zero,
        "Identical runs: every run of {} has one constant score, which may be the task's lowest "
        "or highest.": is_constant & ~is_zero,
        "Identical runs: every seed gave the same scores for {}. If the code ignores its seed, "
        "they count as one run.": ~is_constant,
    }
    sentences = []
    for template, mask in templates.items():
        if mask.any():
            subject = summary.format_title(identical[mask].iloc[0])
            if mask.sum() > 1:
                subject += f" and {pluralize(mask.sum() - 1, 'other instance')}"
            sentences.append(template.format(subject))
    return sentences


def _describe_ineffective_parameters(summary: Summary) -> list[str]:
    """Return a sentence for each set of parameters that had no effect, naming the algorithms."""
    algorithms_by_names: dict[tuple[str, ...], list[str]] = {}
    for algorithm, rows in summary.instances.groupby("algorithm", sort=False):
        run_scores, swept = summary.scores.loc[rows.index].to_numpy(), summary.swept[str(algorithm)]
        if not np.nan_to_num(
            run_scores
        ).any():  # Without a reward, no parameter can show an effect.
            continue
        if names := tuple(find_ineffective_parameters(rows, run_scores, swept)):
            algorithms_by_names.setdefault(names, []).append(str(algorithm))
    sentences = []
    for names, algorithms in algorithms_by_names.items():
        noun, pronoun = ("parameter", "it") if len(names) == 1 else ("parameters", "them")
        sentences.append(
            f"The {noun} {format_list(map(get_symbol, names))} had no effect on "
            f"{format_list(algorithms)}: instances that differ only in {pronoun} "
            "tie on every seed."
        )
        if any(pd.api.types.is_bool(value) for name in names for value in summary.instances[name]):
            sentences[-1] += ' In a script, argparse\'s `type=bool` parses "False" as true.'
    return sentences


def _has_identical_runs(instances: pd.DataFrame) -> pd.Series:
    """Return, for each instance, whether all its runs have the same scores.

    It is false with only one run, or with a diverged one, since there is then no standard error.
    """
    same_auc = instances["auc_stderr"] <= _RELATIVE_TOLERANCE * instances["auc"].abs()
    return same_auc & (instances["final_stderr"] <= _RELATIVE_TOLERANCE * instances["final"].abs())
