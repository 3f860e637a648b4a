"""Runs studies: the one code path behind the commands and `ray_experiments.run`."""

import functools
import importlib.metadata
import platform
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ray_experiments.config.loader import StudySource, apply_assignments, load_raw_configs
from ray_experiments.config.raw_config import RawConfig, merge_config
from ray_experiments.config.resolver import resolve_plan
from ray_experiments.core import interrupts
from ray_experiments.core.host import remove_abandoned_temp_directories
from ray_experiments.core.plan import Plan
from ray_experiments.errors import InputError
from ray_experiments.execution import engines, invalidation
from ray_experiments.execution.options import RunOptions
from ray_experiments.execution.planner import check_search
from ray_experiments.execution.ray.session import RaySession
from ray_experiments.execution.scheduler import Scheduler
from ray_experiments.execution.search_state import restore_searches
from ray_experiments.execution.status import StatusPublisher, open_status_publisher
from ray_experiments.from_best import TuningResults
from ray_experiments.integrations.wandb.process import record_study
from ray_experiments.reporting.outputs import preload_modules, remove_stale_outputs, write_outputs
from ray_experiments.results.ranking import Ranker
from ray_experiments.results.rescoring import adopt_stored_keys, check_stored_metrics
from ray_experiments.results.results import StudyResults, warn_of_recomputation
from ray_experiments.search.samplers import find_stopped_searches
from ray_experiments.storage import merging
from ray_experiments.storage.filesystem import is_results_directory, to_directory_name
from ray_experiments.storage.store import Store

LIBRARIES = ("rlsweep", "ray", "numpy", "numba", "torch", "gymnasium", "mujoco")
MAX_REPORTED_CAUSES = 3

# Each study's plan and results directory.
Studies = list[tuple[Plan, Path]]


class TrialsFailed(RuntimeError):
    """Some trials failed, or their scores need `horizon`. All that is stored is in `results`."""

    def __init__(self, causes: Mapping[str, int], results: StudyResults) -> None:
        lines, plan = list(results.horizon_conflicts.values()), results.plan
        if causes:
            lines.append(
                f"{sum(causes.values())} of the trials of {plan.name} failed. The rest are "
                "stored, and the same command runs only what failed or is missing."
            )
            lines += [
                f"The search of {algorithm} stopped early, because every run of its first "
                f"{count} samples failed. Fix the cause, or narrow its ranges."
                for algorithm, count in find_stopped_searches(plan, Ranker(plan, results.store))
            ]
        super().__init__("\n".join([*lines, *list(causes)[:MAX_REPORTED_CAUSES]]).strip())
        self.results = results


def load_plans(
    source: StudySource, changes: Sequence[str] = (), overrides: Mapping[str, Any] | None = None
) -> list[Plan]:
    """Resolve the studies in `source`, applying `overrides` and then the `--set` `changes`.

    A results directory gives the study last run in it, and needs none of that study's files.
    """
    if not isinstance(source, Mapping) and is_results_directory(Path(source).expanduser()):
        if changes or overrides:
            raise InputError(f"{source} is a results directory; to change its study, run the file")
        return [_load_stored_plan(Store(source))]
    raw_configs = [
        merge_config(raw_config, overrides or {}, Path.cwd())
        for raw_config in load_raw_configs(source, assignments=changes)
    ]
    return [_resolve_study(raw_config, changes) for raw_config in raw_configs]


def _resolve_study(raw_config: RawConfig, changes: Sequence[str]) -> Plan:
    """Resolve one study. `from_best` comes before the other `changes`, which may rely on it."""
    first_changes = [
        change for change in changes if change.partition("=")[0].strip() == "from_best"
    ]
    changes = [change for change in changes if change not in first_changes]
    raw_config = apply_assignments(raw_config, first_changes)
    if raw_config.fields.get("from_best") is None:
        return resolve_plan(apply_assignments(raw_config, changes))
    tuning = TuningResults(raw_config)
    raw_config = apply_assignments(tuning.apply_winners(raw_config), changes)
    plan = resolve_plan(tuning.assign_unused_seed(raw_config))
    tuning.warn_of_edits(plan)
    return tuning.annotate_plan(plan)


def assign_directories(plans: list[Plan], out: str | Path | None) -> Studies:
    """Return each plan with its final keys, and its results directory.

    The keys depend on the directory, which records the inputs that the study's runs have read.
    """
    studies = []
    for plan, directory in zip(plans, _select_directories(plans, out), strict=True):
        if plan.tuning_directory and plan.tuning_directory.resolve() == directory.resolve():
            raise InputError(
                f"from_best reads {directory}, so this study needs another results directory. "
                "Give it another `name`, or use --out"
            )
        if plan.home is None and any(sweep.setting.runs_user_code for sweep in plan.sweeps):
            stores = [Store(directory), *open_parent_stores(plan, directory)]
            plan = invalidation.rekey_changed_inputs(adopt_stored_keys(plan, stores), stores)
            check_stored_metrics(plan, stores)
        check_search(plan)
        studies.append((plan, directory))
    return studies


def _select_directories(plans: list[Plan], out: str | Path | None) -> list[Path]:
    """Return `out` for a single study, and a subdirectory of it for each of several."""
    if out is not None and len(plans) == 1:
        return [Path(out).expanduser()]
    directories: list[Path] = []
    for plan in plans:
        directory = Path(out or "results").expanduser() / to_directory_name(plan.name)
        if out is None and plan.home:
            directory = plan.home
        if directory in directories:
            raise InputError(f"two studies would share {directory}; give them different names")
        directories.append(directory)
    return directories


def run_studies(
    studies: Studies,
    options: RunOptions,
    on_results: Callable[[StudyResults], None] = lambda results: None,
) -> tuple[list[StudyResults], list[TrialsFailed]]:
    """Run `studies` in one Ray session. `on_results` is called before each one's figures."""
    remove_abandoned_temp_directories()
    finished, failures = [], []
    with RaySession(options.cpus, options.address) as session:
        for plan, directory in studies:
            engines.check_runnable(plan, directory, session, options)
        for index, (plan, directory) in enumerate(studies):
            store = Store(directory)
            with store.hold_lock(), open_status_publisher(store.directory, plan.name) as publisher:
                plan = prepare_store(plan, store, options.reuse)
                with record_study(store.directory, options.wandb) as notify_all_stored:
                    scheduler = _compute_missing_runs(plan, store, session, options, publisher)
                    notify_all_stored()
                    if index == len(studies) - 1:
                        session.close()
                    results = StudyResults(store, scheduler.plan)
                    if not scheduler.failures:  # Otherwise a retry may promote other runs.
                        store.checkpoints.limit_total_size(results.stop_steps)
                    on_results(results)
                    remove_stale_outputs(results)
                    if options.figures:
                        write_outputs(results, options.cpus)
            finished.append(results)
            if scheduler.failures or results.horizon_conflicts:
                failures.append(TrialsFailed(scheduler.failures, results))
    return finished, failures


def prepare_store(plan: Plan, store: Store, reuse: bool = False) -> Plan:
    """Write `plan` to a locked store, copy in its reusable runs, and return the stored plan."""
    plan = restore_searches(plan.replace(versions=get_versions()), store)
    edited_settings = invalidation.find_edited_settings(plan, store)
    with interrupts.defer_interrupts():
        store.write_plan(plan)
        remove_stale_outputs(StudyResults(store, plan))
    for parent in open_parent_stores(plan, store.directory):
        merging.merge_stores(parent, store, settings={sweep.setting.key for sweep in plan.sweeps})
    warn_of_recomputation(plan, store)
    if reuse:
        invalidation.reuse_stored_runs(edited_settings, plan, store)
    else:
        invalidation.warn_of_edits(edited_settings, store)
    invalidation.warn_of_package_changes(plan, store)
    invalidation.migrate_superseded_runs(plan, store)
    return plan


def open_parent_stores(plan: Plan, directory: Path) -> list[Store]:
    """Open the stores of the studies that `plan` extends: beside `directory`, or in results/."""
    roots = dict.fromkeys([directory.resolve().parent, Path("results").resolve()])
    paths = [root / to_directory_name(name) for name in plan.extends for root in roots]
    return [
        Store(path) for path in paths if path != directory.resolve() and is_results_directory(path)
    ]


@functools.cache
def get_versions() -> dict[str, str]:
    """Return the versions of Python and of the libraries that most affect results."""
    installed = {name: importlib.metadata.version(name) for name in LIBRARIES}
    return installed | {"python": platform.python_version()}


def _load_stored_plan(store: Store) -> Plan:
    """Return the store's plan with its data and sources, so that it can run in any directory."""
    plan = invalidation.apply_revisions(store.read_plan())
    settings = {sweep.setting.data: sweep.setting for sweep in plan.sweeps}
    data = {digest: store.read_data(setting) for digest, setting in settings.items() if digest}
    source_contents = {
        digest: content
        for digest in plan.sources.values()
        if digest and (content := store.read_source(digest)) is not None
    }
    return plan.replace(home=store.directory, data=data, source_contents=source_contents)


def _compute_missing_runs(
    plan: Plan, store: Store, session: RaySession, options: RunOptions, publisher: StatusPublisher
) -> Scheduler:
    """Return the finished scheduler, with the failures and the plan with its sampled points."""
    with engines.ProgressDisplay(plan.name, allow_bar=options.engine != "inline") as display:
        scheduler = Scheduler(
            plan, store, session, options.instances_per_trial, display.show_progress
        )
        background_callback = preload_modules if options.figures else None
        with publisher.publish_progress(
            scheduler.tracker, scheduler.list_running_batches, lambda: display.seconds_left
        ):
            engines.run_rounds(scheduler, session, options, background_callback)
    return scheduler
