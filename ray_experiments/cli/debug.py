"""`rlsweep debug`: selects one run, repeats it in this process, and prints its scores."""

import logging
import signal
import sys
from argparse import ArgumentParser, Namespace

import numpy as np

from ray_experiments.analysis.formatting import format_list, pluralize
from ray_experiments.cli import flags
from ray_experiments.core.work import Outcome, RunBatch
from ray_experiments.errors import EXIT_FAILURE, EXIT_SUCCESS, InputError
from ray_experiments.families import debugging
from ray_experiments.results.instances import filter_instances
from ray_experiments.results.results import StudyResults, load_results
from ray_experiments.results.run_names import RunNames
from ray_experiments.storage.run_records import find_cause

MAX_LISTED_INSTANCES = 8

log = logging.getLogger(__name__)


def add_flags(command: ArgumentParser) -> None:
    flags.add_directory_arguments(command)
    flags.add_where_flag(command)
    command.add_argument("--run", type=int, default=0, metavar="N", help="default: 0")
    command.add_argument("--fresh", action="store_true", help="the rerun N, on its fresh seed")


def main(arguments: Namespace) -> int:
    results = load_results(arguments.directory, arguments.all)
    run_batch = _select_run(results, arguments.where, arguments.run, arguments.fresh)
    setting, name = run_batch.setting, RunNames(results.plan).format_batch(run_batch)
    debugging.check_repeatable(setting)
    print(f"Repeating {name}. Nothing is stored.", file=sys.stderr)
    if changed := debugging.list_changed_files(setting, results.store):
        log.warning(
            "Changed since the study ran: %s. This run uses the present version, so it may differ.",
            format_list(changed, 6),
        )
    if missing := debugging.list_missing_files(setting, results.store):
        log.warning(
            "Not found in %s, so the stored copy is used: %s.",
            setting.directory or "the study's directory",
            format_list(missing, 6),
        )
    if not results.get_instance_family(run_batch.first_run.instance).logs_runs:
        log.warning("%s runs as compiled code, where no breakpoint is hit.", setting.algorithm)

    # A debugger continues after Ctrl-C, whereas the command's own handler ends the process.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        update = debugging.repeat_run(run_batch, results.store)
    finally:
        signal.signal(signal.SIGINT, handler)
    if update.outcome is None:
        print(f"{name} failed: {find_cause(update.failure or '')}", file=sys.stderr)
        return EXIT_FAILURE
    print(f"{name}: {_compare_scores(results, run_batch, update.outcome)}")
    return EXIT_SUCCESS


def _select_run(results: StudyResults, conditions: list[str], run: int, fresh: bool) -> RunBatch:
    """Return the one run that the flags select. It need not have started."""
    stored = results.instances
    planned = results.labels.join(stored[stored.columns.difference(results.labels.columns)])
    keys = filter_instances(results, conditions, planned).index.tolist()
    if not keys:
        raise InputError(f"the search in {results.folder} has sampled no instance yet")
    if len(keys) > 1:
        names = "".join(f"\n  {results.instance_names[key]}" for key in keys[:MAX_LISTED_INSTANCES])
        raise InputError(
            f"{pluralize(len(keys), 'instance')} match, and debug repeats one run. "
            f"Add --where NAME=VALUE to select one, such as:{names}"
        )
    run_count = results.plan.fresh_runs if fresh else results.plan.runs
    if not run_count:
        raise InputError("--fresh: this study has no reruns")
    if not 0 <= run < run_count:
        raise InputError(f"--run must be from 0 to {run_count - 1}, not {run}")
    setting, instance = results.planned[keys[0]]
    return RunBatch(setting, [instance], range(run, run + 1), fresh)


def _compare_scores(results: StudyResults, run_batch: RunBatch, outcome: Outcome) -> str:
    """Return the outcome's scores, and how they compare with those of the stored run."""
    (key, run, fresh), measure = run_batch.first_run, run_batch.setting.measure
    scores = np.array([outcome.auc.item(), outcome.final.item()])
    if outcome.own_horizon is not None and measure.horizon == "own":
        scores = outcome.own_horizon.ravel()[:2]
    text = f"auc {scores[0]:.6g}, final {scores[1]:.6g}."
    stored = results.read_scores([key], run + 1, fresh)[:, 0, run]
    if results.find_failed_runs([key], run + 1, fresh)[0, run]:
        return f"{text} The stored run failed."
    if np.isnan(stored).any():
        return f"{text} No complete run is stored."
    if np.array_equal(scores, stored):
        return f"{text} The stored run has the same scores."
    return f"{text} The stored run has auc {stored[0]:.6g}, final {stored[1]:.6g}."
