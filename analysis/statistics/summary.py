"""The results of one study on one task, as the DataFrames that tables and figures take."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ray_experiments.analysis.formatting import SYMBOLS, format_assignments
from ray_experiments.analysis.statistics.scores import compute_mean_and_stderr, find_tied_rows

TRACES = ("lmbda", "zeta")  # ABTD's ζ replaces the other rules' λ.

MAX_FIXED_VALUES = 4  # that a table lists for an algorithm that sweeps nothing

BASE_LABEL = "base"  # of the instance that an ablation changes

type Row = pd.Series | Mapping[Any, Any]  # One row of `Summary.instances`.


class Candidates(NamedTuple):
    """Instances to compare, best first, with the runs that they are compared on.

    Attributes:
        rows: Their rows of `Summary.instances`.
        scores: (instances, runs), with NaN for a missing run.
        fresh: (instances,), whether those are its fresh runs rather than the sweep's.
        unbiased: Whether none of these runs was used to select its instance.
    """

    rows: pd.DataFrame
    scores: np.ndarray
    fresh: np.ndarray
    unbiased: bool

    def sort_by_score(self, higher_is_better: bool) -> Candidates:
        """Return a copy in which the best mean score is first. Ties keep their order."""
        means = compute_mean_and_stderr(self.scores)[0]
        order = np.argsort(-means if higher_is_better else means, kind="stable")
        return Candidates(
            self.rows.iloc[order], self.scores[order], self.fresh[order], self.unbiased
        )


@dataclass(eq=False)
class Summary:
    """One study on one task. Every table is indexed by the instances' keys.

    Attributes:
        measure: What is scored, such as "RMSVE" or "return".
        score: The column that ranks instances, `auc` or `final`.
        parameters: The columns of `instances` that hold parameters. A list is JSON text there, and
            `null` is a missing cell, as is a parameter that the algorithm lacks.
        instances: `algorithm`, the parameters, the score columns and `unstable`.
        ranking: The keys of the instances that are eligible to win, best first.
        winners: Each algorithm's best instance, or its best at each λ, best first.
        scores: Each instance's `score` in each run, with NaN for a run that is not stored.
        fresh: The same for the winners' runs on fresh seeds.
        planned_runs, planned_instances: How many the study has in all, once it is finished.
        first_error: The error before any learning, where there is one.
        derived: By algorithm, the parameters that follow from its others, and so are not swept.
        conditional: By algorithm, the parameters whose missing cells are inactive, not `null`.
        tuned: By algorithm, the parameters whose values were selected by an earlier study.
        changes: In an ablation, each instance's change by its key, or BASE_LABEL. Else empty.
        searched: Whether a search picked the instances, rather than a grid.
        raced: Whether only the better instances got all their runs.
        has_budget: Whether that was decided by a search with a budget, rather than by `race`.
        goal: The score that runs must reach, if the best instance is chosen that way.
        prefer: With a `goal`, the parameters whose "min" or "max" comes before the score.
        reached: With a `goal`, whether each run reached it.
        length: How long a run is, such as "20,000 steps". Empty if that is not known.
        description: A line about the study. The next four are lines about its parts.
        notices: Further warnings about these results, as sentences.
        pruned: The instances that early stopping pruned, furthest and best first. No other table
            has them.
    """

    name: str
    task: str
    measure: str
    score: str
    higher_is_better: bool
    parameters: list[str]
    instances: pd.DataFrame
    ranking: pd.Index
    winners: pd.DataFrame
    scores: pd.DataFrame
    fresh: pd.DataFrame
    planned_runs: int
    planned_instances: int
    first_error: float = np.nan
    derived: Mapping[str, Sequence[str]] = field(default_factory=dict)
    conditional: Mapping[str, Sequence[str]] = field(default_factory=dict)
    tuned: Mapping[str, Sequence[str]] = field(default_factory=dict)
    changes: Mapping[int, str] = field(default_factory=dict)
    searched: bool = False
    raced: bool = False
    has_budget: bool = False
    goal: float | None = None
    prefer: Mapping[str, str] = field(default_factory=dict)
    reached: pd.DataFrame | None = None
    length: str = ""
    description: str = ""
    task_description: str = ""
    measure_description: str = ""
    algorithm_descriptions: Mapping[str, str] = field(default_factory=dict)
    parameter_descriptions: Mapping[str, str] = field(default_factory=dict)
    notices: Sequence[str] = ()
    pruned: pd.DataFrame = field(default_factory=pd.DataFrame)

    @cached_property
    def all_instances(self) -> pd.DataFrame:
        """`instances`, followed by the pruned ones."""
        return self.instances if self.pruned.empty else pd.concat([self.instances, self.pruned])

    @cached_property
    def algorithms(self) -> list[str]:
        return list(self.instances["algorithm"].unique())

    @property
    def has_selection(self) -> bool:
        """Whether some algorithm has several instances to select its best from."""
        return self.searched or self.planned_instances > len(self.algorithms)

    @property
    def runs_label(self) -> str:
        """The name of the runs that are not fresh, as a caption gives it."""
        return "the sweep's runs" if self.has_selection and not self.changes else "all runs"

    @cached_property
    def instance_counts(self) -> pd.Series:
        """How many instances each algorithm has."""
        return self.all_instances["algorithm"].value_counts()

    @cached_property
    def unstable_shares(self) -> pd.Series:
        """The share of each algorithm's instances that are unstable."""
        return self.instances.groupby("algorithm", sort=False)["unstable"].mean()

    @cached_property
    def best(self) -> pd.DataFrame:
        """Each algorithm's best instance, in the sweep's order. An algorithm may have none."""
        return self.winners.drop_duplicates("algorithm")

    @cached_property
    def leaderboard(self) -> Candidates:
        """Each algorithm's best instance, ranked on the runs that they are compared on."""
        return self.get_candidates(self.best)

    @cached_property
    def ordered(self) -> pd.DataFrame:
        """Every instance: those that are eligible to win, and then the others, best first."""
        others = self.instances.drop(self.ranking).sort_values(
            ["unstable", "runs", self.score], ascending=[True, False, not self.higher_is_better]
        )
        return self.instances.loc[self.ranking.append(others.index)]

    @cached_property
    def swept(self) -> dict[str, list[str]]:
        """For each algorithm, the parameters that take several values."""
        return {
            str(algorithm): [
                name
                for name in self.parameters
                if name not in self.derived.get(str(algorithm), ())
                and rows[name].nunique(dropna=False) > 1
            ]
            for algorithm, rows in self.all_instances.groupby("algorithm", sort=False)
        }

    @cached_property
    def varied(self) -> list[str]:
        """The parameters that some algorithm sweeps."""
        return [
            name for name in self.parameters if any(name in names for names in self.swept.values())
        ]

    @cached_property
    def displayed_parameters(self) -> list[str]:
        """The parameters that get a column: those that differ between instances, or else all."""
        defined = [name for name in self.parameters if self.instances[name].notna().any()]
        return [
            name for name in defined if name in self.varied or self.instances[name].nunique() > 1
        ] or defined

    @cached_property
    def trace(self) -> pd.Series:
        """Each instance's λ or ζ, or NaN if it has neither."""
        columns = self.instances.reindex(columns=TRACES)
        lmbda, zeta = (pd.to_numeric(columns[name], errors="coerce") for name in TRACES)
        return lmbda.astype(float).fillna(zeta.astype(float))

    @cached_property
    def traces(self) -> list[float]:
        """The grid's values of λ or ζ, in order. A search has no grid."""
        return [] if self.searched else sorted(self.trace.dropna().unique())

    def filter_by_trace(self, table: pd.DataFrame, value: float) -> pd.DataFrame:
        """Select the rows of `table` whose λ or ζ equals `value`, or that have neither."""
        return table[self.trace.loc[table.index].fillna(value) == value]

    @property
    def trace_symbol(self) -> str:
        return " = ".join(SYMBOLS[name] for name in TRACES if name in self.parameters)

    @property
    def score_label(self) -> str:
        """The score as an axis or a column names it."""
        return f"Final {self.measure}" if self.score == "final" else f"Mean {self.measure} (auc)"

    @property
    def direction(self) -> str:
        return "higher is better" if self.higher_is_better else "lower is better"

    def has_fresh(self, keys: Iterable[int]) -> bool:
        """Return whether every instance in `keys` has been rerun."""
        return bool(self.fresh.reindex(list(keys)).notna().any(axis=1).all())

    def get_candidates(self, winners: pd.DataFrame) -> Candidates:
        """Pair `winners` with their fresh runs, or with the sweep's if one was not rerun.

        An algorithm's only instance was not selected from others, so its sweep runs are unbiased.
        """
        fresh = self.fresh.reindex(winners.index)
        rerun = fresh.notna().any(axis=1).to_numpy()
        is_only_instance = (winners["algorithm"].map(self.instance_counts) == 1).to_numpy()
        if not rerun.any() or not (rerun | is_only_instance).all():
            return self.get_sweep_candidates(winners)
        sweep_scores = self.scores.loc[winners.index[~rerun]]
        scores = pd.concat([fresh[rerun], sweep_scores]).loc[winners.index].to_numpy(float)
        candidates = Candidates(winners, scores, rerun, unbiased=True)
        if self.goal is not None:  # With a goal, the score is not what ranks.
            return candidates
        return candidates.sort_by_score(self.higher_is_better)

    def get_sweep_candidates(self, rows: pd.DataFrame) -> Candidates:
        """Pair the instances in `rows`, in their order, with the sweep's runs."""
        is_only_instance = (rows["algorithm"].map(self.instance_counts) == 1).all()
        scores = self.scores.loc[rows.index].to_numpy(float)
        return Candidates(rows, scores, np.zeros(len(rows), bool), unbiased=bool(is_only_instance))

    def has_value(self, row: Row, name: str) -> bool:
        """Return whether the algorithm of `row` has the parameter `name`, even if it is null."""
        return self.is_nullable(row["algorithm"], name) or pd.isna(row[name]) is not True

    def is_nullable(self, algorithm: str, name: str) -> bool:
        """Return whether a missing cell of the parameter `name` means `null` for `algorithm`."""
        return name in self.swept[algorithm] and name not in self.conditional.get(algorithm, ())

    def get_missing_label(self, name: str) -> str:
        """Return the text for the missing cells of the parameter `name`, in a figure."""
        return "inactive" if any(name in names for names in self.conditional.values()) else "null"

    def describe(self, row: Row, names: Iterable[str] | None = None) -> str:
        """Format the values of `names` in `row`. Default: its algorithm's swept parameters."""
        names = self.swept[row["algorithm"]] if names is None else names
        return format_assignments({name: row[name] for name in names if self.has_value(row, name)})

    def get_label_parameters(self, row: Row) -> list[str]:
        """Return the tuned and swept parameters of `row`'s algorithm, or else a few fixed ones."""
        if tuned := self.tuned.get(row["algorithm"]):
            names = {*tuned, *self.swept[row["algorithm"]]}
            return [name for name in self.parameters if name in names]
        fixed = [name for name in self.displayed_parameters if self.has_value(row, name)]
        return self.swept[row["algorithm"]] or (fixed if len(fixed) <= MAX_FIXED_VALUES else [])

    def format_label(self, row: Row) -> str:
        """Format `row`'s parameters, for a table that has a separate algorithm column."""
        return self.describe(row, self.get_label_parameters(row)) or "the only one"

    def format_title(self, row: Row) -> str:
        """Format `row`'s algorithm with the values of its swept parameters."""
        described = self.describe(row)
        return f"{row['algorithm']} ({described})" if described else str(row["algorithm"])


def find_tied_with_best(summary: Summary, algorithm: str) -> pd.DataFrame:
    """Find the best instance of `algorithm` in the sweep, and those that tie with it."""
    keys = summary.ranking[summary.instances["algorithm"][summary.ranking] == algorithm]
    return find_tied_rows(summary.instances.loc[keys], summary.score, summary.prefer)


def find_tied_candidates(summary: Summary, candidates: Candidates) -> pd.DataFrame:
    """Find the first of `candidates` and those that tie with it, on the runs that rank them."""
    rows = candidates.rows
    if summary.goal is None:  # With a goal, the order is the sweep's.
        rows = rows.assign(**{summary.score: compute_mean_and_stderr(candidates.scores)[0]})
    return find_tied_rows(rows, summary.score, summary.prefer)


def find_joint_winners(summary: Summary) -> pd.DataFrame:
    """Find the instances that rank first: one without a tie, and none without a winner."""
    leaders = find_tied_candidates(summary, summary.leaderboard)
    tied = [find_tied_with_best(summary, algorithm) for algorithm in leaders["algorithm"]]
    return pd.concat(tied) if tied else leaders
