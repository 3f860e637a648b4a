"""`rlsweep export`: writes results as CSV, LaTeX or the course's log directories."""

import re
import sys
from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from ray_experiments.cli import flags
from ray_experiments.core.family import SupportsCourseLogs, require_capability
from ray_experiments.errors import InputError
from ray_experiments.results.across import describe_omitted_importance
from ray_experiments.results.csv import write_csv
from ray_experiments.results.instances import filter_instances
from ray_experiments.results.labels import format_instance_names
from ray_experiments.results.results import StudyResults, load_results

TABLE_TYPES = {
    "runs": "a row for each run",
    "curves": "learning curves",
    "weights": "TD: final weights, of the best instances or those chosen",
    "values": "TD: final and true values, likewise",
    "across": "each algorithm's best instance over all tasks, and its sensitivity",
    "importance": "how much each parameter matters",
    "ablation": "each change's paired difference from the base",
    "latex": "the table of best instances, in LaTeX",
}
MAX_CHUNK_ROWS = 500_000  # This bounds memory.
TYPICAL_CURVE_ROWS = 500


def add_flags(command: ArgumentParser) -> None:
    flags.add_directory_arguments(command)
    flags.add_where_flag(command)
    exclusive_group = command.add_mutually_exclusive_group()
    for table_type, help_text in TABLE_TYPES.items():
        exclusive_group.add_argument(
            f"--{table_type}",
            dest="table_type",
            action="store_const",
            const=table_type,
            help=help_text,
        )
    exclusive_group.add_argument(
        "--course-logs", metavar="DIR", help="write the course's log directories there"
    )
    command.add_argument("--fresh", action="store_true", help="the winners' reruns on fresh seeds")
    command.add_argument("--stride", type=int, metavar="N", help="TD: steps between curve points")


def main(arguments: Namespace) -> None:
    results = load_results(arguments.directory, arguments.all)
    if arguments.stride is not None and arguments.stride < 1:
        raise InputError(f"--stride must be at least 1, not {arguments.stride}")
    if arguments.table_type == "across" and any(
        re.match(r"\s*task\W", condition) for condition in arguments.where
    ):
        raise InputError("--across uses every task, so --where cannot choose among them")
    chosen = filter_instances(results, arguments.where)
    if arguments.fresh:
        rerun = results.reruns.index.unique()
        if (
            rerun.empty
            or arguments.table_type not in (None, "runs", "curves", "latex")
            or arguments.course_logs
        ):
            raise InputError("--fresh gives scores and curves of winners that have been rerun")
        chosen = chosen.loc[rerun[rerun.isin(chosen.index)]]

    if arguments.course_logs:
        _write_course_logs(results, chosen, Path(arguments.course_logs))
    elif arguments.table_type == "latex":
        from ray_experiments.reporting.tables import format_latex  # It imports SciPy.

        print(format_latex(results.select_instances(chosen) if arguments.where else results))
    else:
        write_csv(_iter_tables(results, chosen, arguments), sys.stdout.buffer)


def _iter_tables(
    results: StudyResults, chosen: pd.DataFrame, arguments: Namespace
) -> Iterator[pd.DataFrame]:
    if arguments.table_type == "weights":
        yield results.weights(chosen if arguments.where else None)
    elif arguments.table_type == "values":
        yield results.values(chosen if arguments.where else None)
    elif arguments.table_type == "across":
        yield results.compare_across_tasks(chosen if arguments.where else None)
    elif arguments.table_type == "importance":
        subset = results.select_instances(chosen) if arguments.where else results
        for sentence in describe_omitted_importance(subset, subset.scored_instances):
            print(sentence, file=sys.stderr)
        yield subset.importance
    elif arguments.table_type == "ablation":
        if not results.plan.is_ablation:
            raise InputError("--ablation needs a study with `ablate`")
        yield results.ablation[results.ablation.index.isin(chosen.index)]
    elif arguments.table_type == "curves":
        yield from _iter_curves(results, chosen, arguments.fresh, arguments.stride)
    elif arguments.table_type == "runs":
        for chunk in _split_instances(chosen, rows_per_instance=results.plan.runs):
            if arguments.fresh:
                yield results.build_run_table(chunk, fresh=True)
            else:
                yield results.build_status_run_table(chunk)
    else:
        scores = results.compute_score_columns(chosen, arguments.fresh)
        if not arguments.fresh:
            scores |= results.compute_status_columns(chosen)
        yield results.add_labels(pd.DataFrame(scores, chosen.index))


def _iter_curves(
    results: StudyResults, chosen: pd.DataFrame, fresh: bool, stride: int | None
) -> Iterator[pd.DataFrame]:
    logs_runs = {family.logs_runs for family in results.group_by_family(results.get_keys(chosen))}
    if len(logs_runs) > 1:
        raise InputError("TD's curves have other columns than the rest; choose with --where")
    if True in logs_runs:
        yield from _iter_logged_curves(results, chosen, fresh)
        return
    stride = stride or results.plan.sub_sample
    rows_per_instance = TYPICAL_CURVE_ROWS
    if stride and len(chosen):  # A fine stride gives long curves.
        first_per_setting = chosen.drop_duplicates("setting")
        rows_per_instance = (
            results.curves(first_per_setting, fresh, stride).index.value_counts().max()
        )
    for chunk in _split_instances(chosen, rows_per_instance):
        yield results.curves(chunk, fresh, stride)


def _iter_logged_curves(
    results: StudyResults, chosen: pd.DataFrame, fresh: bool
) -> Iterator[pd.DataFrame]:
    """Yield `results.curves` in chunks. Any run may log a column of its own, so it reads twice."""
    keys = [key for group in results.group_by_family(chosen.index).values() for key in group]
    ordered = chosen.loc[sorted(keys, key=lambda key: key in results.pruned_runs.stop_steps)]
    key_by_column: dict[str, int] = {}
    row_counts: Counter[int] = Counter()
    for chunk in _split_instances(ordered, results.get_run_count(fresh) * TYPICAL_CURVE_ROWS):
        for run_id, log in results.read_run_logs(chunk, fresh).items():
            for name in log:
                key_by_column.setdefault(name, run_id.instance)
            row_counts[run_id.instance] += max(map(len, log.values()))
    columns = results.curves(key_by_column.values(), fresh).columns
    for chunk in _split_instances(ordered, max([1, *row_counts.values()])):
        yield results.curves(chunk, fresh).reindex(columns=columns)


def _split_instances(chosen: pd.DataFrame, rows_per_instance: int) -> Iterator[pd.DataFrame]:
    """Yield `chosen` in chunks. There is always one, so that an empty table has a header."""
    size = 1 + MAX_CHUNK_ROWS // rows_per_instance
    for start in range(0, max(1, len(chosen)), size):
        yield chosen.iloc[start : start + size]


def _write_course_logs(results: StudyResults, chosen: pd.DataFrame, directory: Path) -> None:
    """Write EXPERIMENT/SEED/log.txt and params.json, with an experiment for each instance."""
    labels = format_instance_names(
        results.labels, results.planned, with_algorithm=results.labels["algorithm"].nunique() > 1
    )
    files: dict[Path, str] = {}
    for family, keys in results.group_by_family(results.get_keys(chosen)).items():
        names = {key: "_".join([results.plan.name, *labels[key].split()]) for key in keys}
        files |= require_capability(family, SupportsCourseLogs).format_course_logs(results, names)
    for relative_path, text in files.items():
        path = directory / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    run_count = len({path.parent for path in files})
    print(f"{run_count} runs written to {directory}", file=sys.stderr)
