"""`rlsweep run` and `--dry-run`, and what the other commands that run studies share with it."""

import dataclasses
import math
import sys
from argparse import ArgumentParser, Namespace
from datetime import timedelta
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from ray_experiments import runner
from ray_experiments.analysis.formatting import pluralize
from ray_experiments.cli import flags
from ray_experiments.config.loader import apply_assignments, load_raw_configs
from ray_experiments.config.resolver import resolve_plan
from ray_experiments.core.family import SupportsGpuBatches, SupportsSimd
from ray_experiments.core.host import (
    count_available_cpus,
    create_temp_directory,
    estimate_kernel_slowdown,
)
from ray_experiments.core.plan import Plan
from ray_experiments.core.registry import get_family
from ray_experiments.core.work import RunBatch
from ray_experiments.errors import EXIT_FAILURE, EXIT_SUCCESS
from ray_experiments.execution import engines
from ray_experiments.execution.invalidation import classify_superseded_runs
from ray_experiments.execution.job_queue import TimeEstimator
from ray_experiments.execution.options import RunOptions
from ray_experiments.execution.planner import Planner
from ray_experiments.reporting.tables import print_summary
from ray_experiments.results.results import StudyResults
from ray_experiments.storage.store import Store


def add_flags(command: ArgumentParser) -> None:
    flags.add_study_arguments(command)
    flags.add_run_flags(command)


def main(arguments: Namespace) -> int:
    _, exit_status = execute_studies(load_studies(arguments), arguments)
    return exit_status


def load_studies(arguments: Namespace) -> runner.Studies:
    """Return the plans and results directories of the studies that the command line names."""
    changes, overrides = flags.list_assignments(arguments), {}
    if arguments.rollout_actors is not None:
        overrides["rollout_actors"] = arguments.rollout_actors
    plans = [
        plan.replace(command=plan.command or flags.format_command_line(arguments), **overrides)
        for source in arguments.studies
        for plan in runner.load_plans(source, changes)
    ]
    return runner.assign_directories(plans, arguments.out)


def resolve_flag_config(config: dict[str, Any], arguments: Namespace) -> Plan:
    """Resolve a study's `config` that a command has built from its flags."""
    [raw_config] = load_raw_configs(config | flags.get_supplied_values(arguments, "rollout_actors"))
    raw_config = dataclasses.replace(raw_config, origin="flags")
    plan = resolve_plan(apply_assignments(raw_config, flags.list_assignments(arguments)))
    return plan.replace(command=flags.format_command_line(arguments))


def execute_studies(
    studies: runner.Studies, arguments: Namespace
) -> tuple[list[StudyResults], int]:
    """Run `studies`, or with `--dry-run` describe them. Return the results and the exit status."""
    options = flags.build_options(arguments)
    if arguments.dry_run:
        for plan, directory in studies:
            _print_dry_run(plan, directory, options)
        return [], EXIT_SUCCESS
    finished, failures = runner.run_studies(studies, options, print_summary)
    for failure in failures:
        print(f"rlsweep: {failure}", file=sys.stderr)
    return finished, EXIT_FAILURE if failures else EXIT_SUCCESS


def _print_dry_run(plan: Plan, directory: Path, options: RunOptions) -> None:
    """Print what the study would compute and what that would cost, without changing `directory`."""
    with create_temp_directory() as temp_directory:
        store = _open_prepared_view(plan, directory, temp_directory)
        run_budgets, run_batches = Planner(plan, store).estimate_work()
    missing_count = sum(run_batch.run_count for run_batch in run_batches)
    disk_bytes = sum(
        get_family(run_batch.setting.kind).estimate_disk_bytes(run_batch)
        for run_batch in run_batches
    )
    size = f"{pluralize(len(run_budgets), 'instance')} × {pluralize(plan.runs, 'run')}"
    if plan.search and plan.search.budget:
        size = (
            f"about {pluralize(len(run_budgets), 'instance')}, within "
            f"{pluralize(plan.search.budget, 'full-length run')} for each algorithm and task"
        )
    print(f"{plan.name}: {size}, into {directory}")
    print(f"  stored: {sum(run_budgets.values()) - missing_count:,} runs")
    paused_count = sum(run_batch.run_count for run_batch in run_batches if run_batch.stop_step)
    paused = f", of which {paused_count:,} stop early" if paused_count else ""
    print(f"  to run: {missing_count:,} runs{paused}")
    print(f"  time:   {_describe_duration(run_batches, plan, store, options)}")
    print(f"  disk:   about {decimal(disk_bytes)}")


def _open_prepared_view(plan: Plan, directory: Path, temp_directory: Path) -> Store:
    """Open a store that also reads the runs that `runner.prepare_store` would copy into it."""
    store, migrated = Store(directory), Store(temp_directory)
    for parent in runner.open_parent_stores(plan, directory):
        _link_parts(parent, store)
        store.failures.add_in_memory(parent.failures)
    for sweep in plan.sweeps:
        if unchanged := classify_superseded_runs(sweep, store)[0]:
            migrated.add(unchanged)
    _link_parts(migrated, store)
    return store


def _link_parts(source: Store, store: Store) -> None:
    """Make `store` read the parts of `source` in place, by naming each with an absolute path."""
    for name, table in source.parts.tables.items():
        if name not in store.parts.tables:
            store.parts.tables[str(source.parts.get_path("curves", name).with_suffix(""))] = table


def _estimate_reruns(run_batches: list[RunBatch], plan: Plan) -> list[RunBatch]:
    """Return the reruns of each sweep with missing work. Any instance represents its winner."""
    instances = {run_batch.setting.key: run_batch.instances[:1] for run_batch in run_batches}
    return [
        RunBatch(sweep.setting, instances[sweep.setting.key], range(sweep.fresh_runs), fresh=True)
        for sweep in plan.sweeps
        if sweep.fresh_runs and sweep.setting.key in instances
    ]


def _describe_duration(
    run_batches: list[RunBatch], plan: Plan, store: Store, options: RunOptions
) -> str:
    estimator, cpus = TimeEstimator(store), options.cpus or count_available_cpus()
    slowdown = estimate_kernel_slowdown()
    seconds = max_run_seconds = gpu_seconds = 0.0
    for run_batch in run_batches + _estimate_reruns(run_batches, plan):
        setting, estimate = run_batch.setting, estimator.estimate_seconds(run_batch)
        if estimate is None:
            return f"unknown, since no run of {setting.algorithm} has been timed yet"
        family = get_family(setting.kind)
        if isinstance(family, SupportsGpuBatches):
            gpu_seconds += estimate
            continue
        if isinstance(family, SupportsSimd) and family.uses_simd(setting):
            estimate *= slowdown
        seconds += estimate * max(1, setting.resources.cpus)
        max_run_seconds = max(max_run_seconds, estimate / run_batch.run_count)
    if run_batches and not engines.should_run_inline(run_batches, plan, estimator, options):
        seconds = engines.RAY_START_SECONDS + max(seconds / cpus, max_run_seconds)
    elif run_batches:
        seconds += engines.INLINE_START_SECONDS
    hardware = "one GPU" if gpu_seconds else f"{cpus} CPUs"
    return f"about {timedelta(seconds=math.ceil(max(seconds, gpu_seconds)))} on {hardware}"
