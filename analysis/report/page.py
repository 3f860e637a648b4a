"""Rendering of the report page, whose size is bounded however large the studies are."""

import base64
import importlib.util
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
from markupsafe import Markup

from ray_experiments.analysis.formatting import format_list, pluralize
from ray_experiments.analysis.plots.line_styles import DARK_COLORS, SERIES_COLORS
from ray_experiments.analysis.report import downloads, explanations, latex, packing
from ray_experiments.analysis.report.contents import (
    CurveArrays,
    RenderedFigure,
    StudyFigures,
    StudySection,
    TaskPart,
)
from ray_experiments.analysis.report.findings import (
    StudyFindings,
    build_comparison_table,
    build_interval_table,
    build_leaderboard_table,
    build_overall_winner_table,
    build_pair_table,
    describe_overall_winner,
)
from ray_experiments.hashing import compute_digest

MAX_INSTANCES_PER_TASK = 20_000
MAX_INSTANCES = 50_000
CURVE_POINTS = 1_700_000  # in all curves together
MAX_POINTS_PER_CURVE = 500
PRECISE_INSTANCES = 1_000  # Up to this many, curves keep 16 bits for each value.
MAX_FIGURE_BYTES = 8_000_000
MAX_HEADLINE_CURVES = 6  # beside the headline, in a study of one algorithm
MAX_ABLATION_CURVES = 12
ASSIGNMENT = re.compile(r"(\S+ = \S+)")  # such as "α = 0.5,"


class TaskBudget(NamedTuple):
    """Each task's limits: instances on the page, points per curve, and 16-bit precision."""

    instances: int
    points: int
    precise: bool


class PackedStudy(NamedTuple):
    """A study, with the template's variables for each of its tasks, and its overview's tables."""

    study: StudySection
    tasks: list[dict[str, Any]]
    tables: list[downloads.PageTable]


class HeadlineCurve(NamedTuple):
    """A curve beside the headline: its instance, whether of fresh runs, and its legend's suffix."""

    key: int
    fresh: bool
    role: str = ""


def pack_studies(studies: Sequence[StudySection]) -> list[PackedStudy]:
    """Compute the tables and curves of `studies`, which share one page's size budget."""
    parts = [part for study in studies for part in study.tasks]
    budget = _compute_task_budget([len(part.summary.instances) for part in parts])
    packed = []
    for study in studies:
        stems = downloads.format_task_stems(study.name, [part.summary.task for part in study.tasks])
        tasks = [
            _pack_task(part, budget, stem) for part, stem in zip(study.tasks, stems, strict=True)
        ]
        tables = downloads.prepare_overview_tables(study.overview.tables, study.overview.summaries)
        packed.append(PackedStudy(study, tasks, tables))
    return packed


def render_page(studies: Sequence[PackedStudy], figures: Sequence[StudyFigures]) -> str:
    """Render the page. `figures` has an entry for each of `studies`."""
    return (
        _create_environment()
        .get_template("page.html.j2")
        .render(
            studies=studies,
            figures=figures,
            embedded=_select_embedded_figures(studies, figures),
            plotly=Markup(_read_plotly_script()),
            palette={"fallbackColors": SERIES_COLORS, "darkColors": DARK_COLORS},
            latex_rules={
                "replacements": latex.REPLACEMENTS,
                "numericCell": latex.NUMERIC_CELL,
                "mathReplacements": latex.MATH_REPLACEMENTS,
                "frame": latex.FRAME.template,
            },
        )
    )


def _create_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "data_url": _to_data_url,
        "pluralize": pluralize,
        "format_list": format_list,
        "file_stem": downloads.format_file_stem,
    }
    environment.filters["split_at_assignments"] = ASSIGNMENT.split
    environment.globals["explanations"] = explanations
    return environment


def _compute_task_budget(instance_counts: list[int]) -> TaskBudget:
    max_instances = MAX_INSTANCES_PER_TASK
    if sum(min(count, max_instances) for count in instance_counts) > MAX_INSTANCES:
        max_instances = MAX_INSTANCES // len(instance_counts)
    embedded_count = max(1, sum(min(count, max_instances) for count in instance_counts))
    return TaskBudget(
        max_instances,
        min(MAX_POINTS_PER_CURVE, CURVE_POINTS // embedded_count),
        embedded_count <= PRECISE_INSTANCES,
    )


def _pack_task(part: TaskPart, budget: TaskBudget, file_stem: str) -> dict[str, Any]:
    """Return the template's variables for one task. Its downloads start with `file_stem`."""
    summary, findings = part.summary, StudyFindings(part.summary)
    variables: dict[str, Any] = {"part": part, "summary": summary, "findings": findings}
    variables |= {"file_stem": file_stem, "overall_note": ""}
    if summary.instances.empty:
        return variables
    overall_keys = []
    if part.overall_winners:
        overall_keys = part.overall_winners.rows.index.tolist()
        variables["overall_note"] = describe_overall_winner(summary, part.overall_winners)
    rows = packing.select_embedded_rows(summary, budget.instances, overall_keys)
    keys = rows.index.tolist()
    curves = part.read_curves(keys, False)
    leaders, chart_caption = _pack_headline_chart(part, findings, keys)
    roles = _assign_roles(summary.best.index.tolist(), overall_keys) if overall_keys else {}
    size = explanations.describe_size(summary)
    data = {
        "fileStem": file_stem,
        "caption": f"{summary.name}: instances on {summary.task} ({size})",
        "scoreDescription": explanations.describe_scores(summary),
        "score": summary.score,
        "yLabel": f"{summary.measure} ({summary.direction})",
        "higherIsBetter": summary.higher_is_better,
        "colors": dict(part.colors),
        "table": packing.pack_table(findings, rows, roles),
        "curves": packing.pack_curves(
            [curves.get(key) for key in keys], budget.points, budget.precise
        ),
        "leaders": leaders,
    }
    data["digest"] = compute_digest(
        str(data["table"]), 8
    )  # Saved choices hold for this table only.
    variables |= _prepare_task_tables(part, findings, file_stem)
    return variables | {
        "chart_caption": chart_caption,
        "embedded_count": len(rows),
        "precise": budget.precise,
        "data": data,
    }


def _prepare_task_tables(
    part: TaskPart, findings: StudyFindings, file_stem: str
) -> dict[str, list[downloads.PageTable]]:
    """Return a task's main `tables`, and the `details` that start collapsed."""
    summary, details = part.summary, []
    if summary.changes:  # The overview has the ablation's table.
        return {"tables": [], "details": []}
    tables = [build_leaderboard_table(findings)]
    if part.overall_winners and len(summary.instances) > len(summary.algorithms):
        tables.append(build_overall_winner_table(summary, part.overall_winners))
    for index, comparison in enumerate(findings.comparisons):
        if index > 0:
            tables.append(build_comparison_table(summary, comparison))
        if len(comparison.pairs):
            details.append(build_interval_table(summary, comparison))
            details.append(build_pair_table(summary, comparison))
    leaderboard, *others = downloads.prepare_task_tables(
        [*tables, *part.tables], summary, file_stem
    )
    return {
        "tables": [leaderboard._replace(latex=latex.render_best_instances(summary)), *others],
        "details": downloads.prepare_task_tables(details, summary, file_stem),
    }


def _assign_roles(best_keys: list[int], overall_keys: list[int]) -> dict[int, str]:
    """Map the best instances on one task, and over all tasks, to what they are best on."""
    roles = dict.fromkeys(best_keys, "this task")
    return roles | {
        key: "this and all tasks" if key in roles else "all tasks" for key in overall_keys
    }


def _select_headline_curves(part: TaskPart, findings: StudyFindings) -> list[HeadlineCurve]:
    """Select the instances behind the headline, best first, and the study's overall winner."""
    summary = part.summary
    if summary.changes:
        return [HeadlineCurve(key, False) for key in summary.instances.index[:MAX_ABLATION_CURVES]]
    candidates, max_count = summary.leaderboard, None
    if len(summary.algorithms) == 1 and findings.comparisons:
        candidates, max_count = findings.comparisons[-1].candidates, MAX_HEADLINE_CURVES
    fresh_by_key = dict(zip(candidates.rows.index.tolist(), candidates.fresh.tolist(), strict=True))
    curves = {key: HeadlineCurve(key, fresh_by_key[key]) for key in list(fresh_by_key)[:max_count]}
    others = summary.ordered[~summary.ordered["algorithm"].isin(summary.best["algorithm"])]
    curves |= {key: HeadlineCurve(key, False) for key in others.drop_duplicates("algorithm").index}
    if winners := part.overall_winners:
        key = winners.rows.index[0]
        is_fresh = bool(winners.fresh[0] and candidates.fresh.any())  # as the other curves are
        curves[key] = HeadlineCurve(key, is_fresh, "overall winner")
    return list(curves.values())


def _pack_headline_chart(
    part: TaskPart, findings: StudyFindings, embedded_keys: list[int]
) -> tuple[dict[str, Any], str]:
    """Pack the curves of the runs behind the headline, and return them with a caption."""
    summary = part.summary
    row_by_key = {key: row for row, key in enumerate(embedded_keys)}
    selected = [
        entry for entry in _select_headline_curves(part, findings) if entry.key in row_by_key
    ]
    curves: dict[int, CurveArrays] = {}
    for fresh in (False, True):
        curves |= part.read_curves([entry.key for entry in selected if entry.fresh == fresh], fresh)
    winner_keys = [] if summary.changes else summary.leaderboard.rows.index[:1].tolist()
    leaders = {
        "entries": [
            {"row": row_by_key[key], "role": role, "isWinner": key in winner_keys}
            | {"change": summary.changes.get(key, "")}
            for key, _, role in selected
        ],
        "curves": packing.pack_curves(
            [curves.get(entry.key) for entry in selected], MAX_POINTS_PER_CURVE, True
        ),
    }
    subject = (
        "Each algorithm's best instance" if len(summary.algorithms) > 1 else "The best instances"
    )
    if summary.changes:
        subject = "The base and each change"
    elif not summary.has_selection:
        subject = format_list(summary.algorithms, 3)
    runs = "fresh runs" if any(entry.fresh for entry in selected) else summary.runs_label
    caption = f"{subject} on {summary.task}: the mean over {runs}, with one standard error."
    if len(summary.best) < len(summary.algorithms) and not summary.changes:
        caption += " Where an algorithm has no best, its least bad instance is shown."
    return leaders, caption


def _select_embedded_figures(
    studies: Sequence[PackedStudy], figures: Sequence[StudyFigures]
) -> set[RenderedFigure]:
    """Select up to MAX_FIGURE_BYTES: figures across tasks, then each task's in turn."""
    ranked: list[tuple[int, RenderedFigure]] = []
    for study, study_figures in zip(studies, figures, strict=True):
        ranked += [(-1, figure) for figure in study_figures.get(None, [])]
        for index in range(len(study.tasks)):
            ranked += enumerate(study_figures.get(index, []))
    embedded, total = set(), 0
    for _, figure in sorted(ranked, key=lambda entry: entry[0]):
        size = len(figure.png) + len(figure.pdf)
        if total + size <= MAX_FIGURE_BYTES:
            embedded.add(figure)
            total += size
    return embedded


def _read_plotly_script() -> str:
    """Read plotly.js from the plotly package, without importing the package."""
    spec = importlib.util.find_spec("plotly")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError("the report needs the plotly package")
    return (Path(spec.origin).parent / "package_data" / "plotly.min.js").read_text("utf-8")


def _to_data_url(content: bytes | str, media_type: str) -> Markup:
    data = content.encode(errors="replace") if isinstance(content, str) else content
    return Markup(f"data:{media_type};base64,{base64.b64encode(data).decode()}")
