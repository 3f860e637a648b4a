"""`rlsweep plot`: redraws a study's figures, or draws the learning curves that the user selects."""

import dataclasses
import logging
from argparse import ArgumentParser, Namespace
from pathlib import Path

from ray_experiments.analysis.plots.chart import Chart, Page, get_page
from ray_experiments.cli import flags
from ray_experiments.errors import InputError
from ray_experiments.reporting import course_logs, drawing
from ray_experiments.reporting.charts import describe_omitted_charts, iterate_study_charts
from ray_experiments.reporting.curves import CurveOptions, make_unique
from ray_experiments.reporting.plots import CurveGroup, build_group_plot, load_curve_groups
from ray_experiments.reporting.views import SavedFigure
from ray_experiments.results.instances import filter_instances
from ray_experiments.results.results import StudyResults, load_results
from ray_experiments.storage.filesystem import is_results_directory, to_directory_name

MAX_CURVES = 24  # from one task of one directory
MAX_NAME_LENGTH = 80  # of the part of a file name that describes the selection

log = logging.getLogger(__name__)


def add_flags(command: ArgumentParser) -> None:
    flags.add_directory_arguments(command, multiple=True)
    flags.add_where_flag(command)
    add = command.add_argument
    add("--legend", nargs="+", metavar="NAME", help="a name for each directory, or for each curve")
    add("--value", nargs="+", metavar="COLUMN", help="logged metrics to draw (default: the score)")
    add("--x", metavar="COLUMN", help="such as Iteration, TimestepsSoFar or Time")
    for axis in "xy":
        add(f"--{axis}lim", nargs=2, type=float, metavar=("LOW", "HIGH"), help=f"the {axis} limits")
        add(f"--log-{axis}", action="store_true", help=f"a logarithmic {axis} axis")
    add("--smooth", type=int, default=1, metavar="N", help="a moving average of N points")
    sizes = command.add_mutually_exclusive_group()
    for size, width in (("paper", "one column, 3.5"), ("double-column", "two columns, 7.16")):
        help_text = f"for a journal: {width} inches wide"
        sizes.add_argument(
            f"--{size}", dest="size", action="store_const", const=size, help=help_text
        )
    add("--out", metavar="DIR", help="where figures go (default: DIR/figures; overlays: figures)")


def main(arguments: Namespace) -> None:
    page = get_page(arguments.size or "screen")
    output_directory = Path(arguments.out).expanduser() if arguments.out else None
    sources = _load_sources(arguments)
    is_customised = (
        arguments.where or arguments.legend or _build_curve_options(arguments) != [CurveOptions()]
    )

    # Directories whose runs have logs share one figure. Each other one is drawn separately.
    with_logs = {path: study for path, study in sources.items() if study is None or study.logs_runs}
    figure_sources = [{path: study} for path, study in sources.items() if path not in with_logs]
    if with_logs:
        figure_sources.append(with_logs)

    for number, directories in enumerate(figure_sources, 1):
        only_study = next(iter(directories.values())) if len(directories) == 1 else None
        target = output_directory
        if output_directory and only_study and len(figure_sources) > 1:
            target = output_directory / f"{number}-{to_directory_name(only_study.plan.name)}"
        with page.apply_style():
            if only_study and not is_customised:
                saved = _save_default_figures(only_study, page, target)
            elif only_study and not target:
                saved = drawing.save_chosen_charts(
                    only_study, _build_curve_charts(directories, arguments, page)
                )
            else:
                charts = _build_curve_charts(directories, arguments, page)
                saved = drawing.save_charts(target or Path("figures"), charts, page)
        for figure in saved:
            print(figure.path)


def _load_sources(arguments: Namespace) -> dict[Path, StudyResults | None]:
    """Map each directory to its results, or to None if it should hold the course's logs."""
    sources: dict[Path, StudyResults | None] = {}
    for directory in (Path(name).expanduser() for name in arguments.directories):
        if directory.is_file():  # A glob such as data/* also matches files.
            log.warning("Skipping %s, which is not a directory.", directory)
            continue
        if not directory.is_dir():
            raise InputError(f"{directory}: no such directory")
        study = load_results(directory, arguments.all) if is_results_directory(directory) else None
        if study is None and arguments.where:
            raise InputError("--where chooses among stored instances; the course's logs have none")
        if study is not None and study.instances.empty:
            raise InputError(f"{directory} holds no finished run yet")
        sources[directory] = study
    if not sources:
        raise InputError("only files were given. Give a results directory, or a directory of logs")
    return sources


def _build_curve_options(arguments: Namespace) -> list[CurveOptions]:
    """Return the options of a figure for each `--value`."""
    raw_options = {
        field.name: vars(arguments)[field.name] for field in dataclasses.fields(CurveOptions)
    }
    values = dict.fromkeys(arguments.value or [None])
    return [CurveOptions(**raw_options | {"value": value}) for value in values]


def _save_default_figures(
    study: StudyResults, page: Page, output_directory: Path | None
) -> list[SavedFigure]:
    for reason in describe_omitted_charts(study):
        log.warning("%s", reason)
    if output_directory:
        return drawing.save_charts(
            output_directory, (chart for _, chart in iterate_study_charts(study, page)), page
        )
    return drawing.save_figures(study, page, redraw=True)


def _build_curve_charts(
    directories: dict[Path, StudyResults | None], arguments: Namespace, page: Page
) -> list[Chart]:
    """Build a chart for each value and task. Its name includes the selection, to be unique."""
    selectors = [
        directory.resolve().name
        for directory in directories
        if len(directories) > 1 or not directories[directory]
    ]
    selectors += arguments.where
    suffix = [to_directory_name("+".join(selectors))[:MAX_NAME_LENGTH]] if selectors else []
    if page.for_print:
        suffix.append(page.name)

    charts, figures = [], _group_curves(directories, arguments)
    for groups in figures:
        title = groups[0].heading if len(groups) == 1 else ""
        for options in _build_curve_options(arguments):
            name_parts = [options.value or "learning-curves"]
            if options.x:
                name_parts += ["by", options.x]
            if len(figures) > 1:
                name_parts.append(groups[0].title)
            name = to_directory_name("-".join(name_parts + suffix))
            charts.append(
                build_group_plot(groups, arguments.legend, options).to_chart(name, title, page)
            )
    names = make_unique([chart.name for chart in charts], "{}-{}")
    return [chart._replace(name=name) for chart, name in zip(charts, names, strict=True)]


def _group_curves(
    directories: dict[Path, StudyResults | None], arguments: Namespace
) -> list[list[CurveGroup]]:
    """Return the curve groups of each figure. There is one, unless a study has several tasks."""
    studies = {directory: study for directory, study in directories.items() if study is not None}
    names = [study.plan.name for study in studies.values()]
    groups_by_directory: dict[Path, list[CurveGroup]] = {}
    for directory, study in studies.items():
        keys = study.get_keys(filter_instances(study, arguments.where))
        groups = load_curve_groups(study, keys, max_count=MAX_CURVES)
        if len(set(names)) < len(names):  # Directory names distinguish studies of one name.
            groups = [
                group._replace(
                    title=group.title.replace(study.plan.name, directory.resolve().name, 1)
                )
                for group in groups
            ]
        groups_by_directory[directory] = groups

    stored = [
        experiment
        for groups in groups_by_directory.values()
        for group in groups
        for experiment in group.experiments
    ]
    columns = course_logs.get_matching_columns(stored, arguments.x, arguments.value)
    for directory in directories.keys() - studies.keys():
        groups_by_directory[directory] = [
            CurveGroup("", course_logs.read_experiments(directory, columns))
        ]

    groups = [group for directory in directories for group in groups_by_directory[directory]]
    if all(len(study.plan.tasks) == 1 for study in studies.values()):
        return [groups]
    tasks = dict.fromkeys(group.task for group in groups if group.task)
    return [[group for group in groups if group.task in (task, "")] for task in tasks]
