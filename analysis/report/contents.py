"""The input records of the report page."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ray_experiments.analysis.report.explanations import FRESH_RUNS
from ray_experiments.analysis.report.tables import Table
from ray_experiments.analysis.statistics.summary import Candidates, Summary

CurveArrays = tuple[np.ndarray, np.ndarray, np.ndarray]  # x, the mean over runs, its standard error
CurveReader = Callable[[list[int], bool], Mapping[int, CurveArrays]]  # from keys, and whether fresh


class RenderedFigure(NamedTuple):
    """A finished figure: a PNG to show, and a PDF to download."""

    name: str
    caption: str
    png: bytes
    pdf: bytes


# By task index. Those across tasks are under None, and the first is the headline's.
StudyFigures = Mapping[int | None, Sequence[RenderedFigure]]


@dataclass(frozen=True)
class TaskPart:
    """The part of the page about one task.

    Attributes:
        read_curves: Reads learning curves. It is called only for the embedded instances.
        colors: Each algorithm's colour, as "#rrggbb".
        overall_winners: In a study of several tasks, each algorithm's best instance over all of
            them, with its scores on this one. The study's overall winner is first.
        tables: Any further tables, to follow the leaderboard.
        omissions: Sentences that say why some usual figure is missing.
        advice: Sentences about the grid's edges.
        ablation_findings: In an ablation, the sentences that replace the headline.
    """

    summary: Summary
    read_curves: CurveReader
    colors: Mapping[str, str]
    overall_winners: Candidates | None = None
    tables: Sequence[Table] = ()
    omissions: Sequence[str] = ()
    advice: Sequence[str] = ()
    ablation_findings: Sequence[str] = ()


@dataclass(frozen=True)
class Overview:
    """The results across a study's tasks, which precede the section of each task.

    Attributes:
        summaries: Of every task.
        sentences: The findings. The first is the page's headline, and the second gives its score.
        replaces_task_tables: Whether `tables` give all the results, as in an ablation or a final
            study. The terminal and LaTeX then have no tables for each task.
    """

    summaries: Sequence[Summary] = ()
    sentences: Sequence[str] = ()
    tables: Sequence[Table] = ()
    replaces_task_tables: bool = False

    @property
    def terms(self) -> dict[str, str]:
        """Those of the tables' terms that the headline uses."""
        headline = " ".join(self.sentences[:2])
        terms = {term: meaning for table in self.tables for term, meaning in table.terms.items()}
        terms["fresh runs"] = f"runs {FRESH_RUNS}"
        markers = {"IQM": "IQM", "normalised": "", "fresh runs": "fresh runs", "[a, b]": "]."}
        return {
            term: terms[term]
            for term, text in markers.items()
            if term in terms and text in headline
        }


@dataclass(frozen=True)
class ReproductionBundle:
    """The download and the commands that reproduce a study in an empty directory.

    Attributes:
        file_name, content: The download, which is a study file or a zip archive.
        commands: What to type in that directory.
        texts: The study files that the download holds, by name, for reading on the page.
        other_files: The names of the other files in the archive.
        missing: Sentences that say what else is needed, which the page cannot supply.
        versions: Of the packages that the results were computed with.
        omitted_files: Why each of the study's other files is not in the archive, by its name.
    """

    file_name: str
    content: bytes
    commands: Sequence[str]
    texts: Mapping[str, str]
    other_files: Sequence[str] = ()
    missing: Sequence[str] = ()
    versions: Mapping[str, str] = field(default_factory=dict)
    omitted_files: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class StudySection:
    """One study's section of the page. `overview` is for several tasks, or an ablation."""

    name: str
    description: str
    tasks: Sequence[TaskPart]
    bundle: ReproductionBundle
    overview: Overview = Overview()
